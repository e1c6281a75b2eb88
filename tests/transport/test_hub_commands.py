"""`fedstudy hub`, through the real command."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pydantic
import pytest
from studies import fedstudy
from transport.processes import alive

from fedstudy import transport
from fedstudy.transport import certificates


def hub(*arguments, status=0, cwd=None):
    done = fedstudy("hub", *arguments, cwd=cwd)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


@pytest.mark.slow
def test_init_and_add_take_sites_either_way_and_keep_names_as_text(tmp_path):
    names = ["[red]St. Olav[/]", "東京", ":smile:", "{0}", "a=b", "last"]
    sites = ["--site", *names[:3], "--host", "hub.example.org", "--site", names[3], f"--site={names[4]}", names[5]]
    made = hub("init", "my hub", *sites, cwd=tmp_path).stdout
    assert "Kit for 東京: my hub/kits/東京\n" in made
    assert made.endswith("fedstudy hub start 'my hub'\n")
    assert "Kit for y: my hub/kits/y\n" in hub("add", "my hub", "--site", "x", "y", cwd=tmp_path).stdout
    found = transport.read_hub(tmp_path / "my hub")
    assert (found.host, found.port, list(found.sites)) == ("hub.example.org", 8002, [*names, "x", "y"])

    shown = hub("status", "my hub", cwd=tmp_path)
    assert "is not running" in shown.stdout and shown.stderr == ""
    rows = [line.rsplit(maxsplit=10)[:3] for line in shown.stdout.splitlines() if "offline" in line]
    assert rows == [[name, "offline", f"{end:%Y-%m-%d}"] for name, end in found.sites.items()]


@pytest.mark.slow
def test_mistakes_are_explained(tmp_path):
    told = hub("init", tmp_path / "new", "--host", "https://hub", "--port", 0, "--site", "a", "A", status=2).stderr
    assert "Found 3 problems" in told
    assert list(tmp_path.iterdir()) == []
    for command in (["status"], ["start"], ["renew"], ["add", "--site", "a"], ["remove", "--site", "a"]):
        assert "This is not a hub" in hub(command[0], tmp_path, *command[1:], status=2).stderr


@pytest.mark.slow
def test_status_warns_of_expiry_until_renewal(network):
    flare = network.hub.flare
    certificates.issue(flare, flare / "server", certificates.HUB_ID, host="localhost", days=9.5)
    ended = certificates.issue(flare, network.kit("north") / "flare" / "client", "north", days=-0.5)
    network.hub.model_copy(update={"sites": {"north": ended}}).save()
    warned = hub("status", network.folder).stderr
    assert "the hub's certificate expires within 10 days" in warned and "the certificate of north has expired" in warned
    assert "fedstudy hub renew" in warned
    assert "copies its new kit over the old one" in hub("renew", network.folder).stdout
    assert hub("status", network.folder).stderr == ""


def test_a_root_near_its_end_needs_a_new_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(certificates, "ROOT_DAYS", 20)
    transport.init(tmp_path, "localhost", 8002, ["north"])
    warned = hub("status", tmp_path).stderr
    assert "root certificate expires within 19 days" in warned and "hub init" in warned and "renew" not in warned


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_a_signal_stops_a_busy_site_and_the_hub_and_leaves_no_process(network, how):
    transport.add(network.folder, "south")
    server = network.python("-m", "fedstudy", "hub", "start", network.folder)
    server.says(f"The hub is ready at localhost:{network.hub.port}")
    site = network.role("site", network.kit("north"))
    network.role("caller", network.folder, "north", "hold on")
    site.says("holding on")
    shown = hub("status", network.folder).stdout
    assert "is running" in shown and "north  online" in shown and "south  offline" in shown
    for process in (site, server):
        family = process.family()
        assert len(family) == 2
        assert process.end(how) == 0
        assert not any(map(alive, family))
        assert "Traceback" not in process.output()
    assert "cancelled on" in site.output()


@pytest.mark.slow
def test_a_hub_at_an_address_serves_until_its_flare_process_dies(network):
    shutil.rmtree(network.folder)
    hub("init", network.folder, "--host", "127.0.0.1", "--port", network.hub.port, "--site", "north")
    server = network.python("-m", "fedstudy", "hub", "start", network.folder)
    server.says("The hub is ready")
    network.role("site", network.kit("north")).says("connected")
    server.family()[1].kill()
    server.says("flare.log, and start the hub again.\n")
    assert server.popen.wait() == 1
    assert "Traceback" not in server.output() and "--out" not in server.output()


@pytest.mark.slow
def test_a_port_in_use_is_named(network):
    with socket.create_server(("127.0.0.1", network.hub.port)):
        assert f"port {network.hub.port}\n  Another program" in hub("start", network.folder, status=2).stderr


@pytest.mark.slow
def test_a_missing_extra_gives_one_line_with_the_install_command(tmp_path):
    for package in Path(pydantic.__file__).parents[1].iterdir():
        if not package.name.startswith("nvflare"):
            (tmp_path / package.name).symlink_to(package)
    path = os.pathsep.join([str(Path(transport.__file__).parents[2]), str(tmp_path)])
    command = [sys.executable, "-S", "-m", "fedstudy", "hub", "start", "any"]
    done = subprocess.run(command, capture_output=True, text=True, env={"PYTHONPATH": path})
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert 'pip install ".[deploy]"' in done.stderr
