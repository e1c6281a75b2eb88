"""A site whose only way out is a real proxy, in network namespaces. This needs root, iproute2 and tinyproxy.

ward 10.77.1.2 ── 10.77.1.1 proxy 10.77.2.1 ── 10.77.2.2 hub, with the other two sites
"""

import base64
import os
import secrets
import shutil
import signal
import subprocess
from contextlib import ExitStack, closing

import pytest
from hospitals import write_sites
from pandas.testing import assert_frame_equal
from studies import train
from transport.processes import PATIENCE, Network, eventually

from fedstudy import api
from fedstudy.hospital.consent.review import review
from fedstudy.hospital.post.returns import returned

pytestmark = pytest.mark.slow

HOST, PASSWORD = "hub.fedstudy.test", f"pw-{secrets.token_hex(8)}"
EXACT = {"model": {"type": "logistic", "hidden": None}, "training": None, "methods": {"exact": {}}}


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@pytest.fixture
def inside(tmp_path):
    """By namespace, the words that run a program there. Only the proxy's and the hub's know the hub's name."""
    if os.geteuid() or not (shutil.which("ip") and shutil.which("tinyproxy")):
        pytest.skip("this needs root, iproute2 and tinyproxy")
    ward, proxy, hub = names = [f"fedstudy-{os.getpid()}-{name}" for name in ("ward", "proxy", "hub")]
    (hosts := tmp_path / "hosts").write_text(f"127.0.0.1 localhost\n10.77.2.2 {HOST}\n")
    with ExitStack() as made:
        for name in names:
            ip(f"netns add {name}")
            made.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link set lo up")
        for number, other in ((1, ward), (2, hub)):
            ip(f"-n {proxy} link add line{number} type veth peer name line{number} netns {other}")
            for end, name in ((1, proxy), (2, other)):
                ip(f"-n {name} address add 10.77.{number}.{end}/24 dev line{number}")
                ip(f"-n {name} link set line{number} up")
        # `ip netns exec` gives each program its own mounts, so the machine's file stays as it is.
        knowing = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', str(hosts)]
        yield {name.split("-")[-1]: ["ip", "netns", "exec", name, *knowing * (name != ward)] for name in names}


def test_a_site_behind_a_proxy_with_a_password_finishes_a_study_through_the_proxys_restart(inside, tmp_path):
    study = write_sites(tmp_path / "study", evaluation={"repeats": 1}, **EXACT)
    (home := tmp_path / "network").mkdir()
    with closing(Network(home, ["north", "south", "west"], HOST)) as network, ExitStack() as running:
        settings = tmp_path / "tinyproxy.conf"
        rules = f"Port 3128\nListen 10.77.1.1\nBasicAuth anna {PASSWORD}\nConnectPort {network.hub.port}\n"
        settings.write_text(rules)

        def start_proxy():
            command = [*inside["proxy"], "tinyproxy", "-d", "-c", settings]
            started = running.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
            running.callback(started.kill)
            return started

        def command(place, *arguments, password=PASSWORD, **more):
            clean = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
            env = clean | {"HTTPS_PROXY": f"http://anna:{password}@10.77.1.1:3128"} | more
            return network.python("-m", "fedstudy", *arguments, prefix=inside[place], env=env)

        routes = subprocess.check_output([*inside["ward"], "ip", "route"], text=True)
        assert [line.split()[0] for line in routes.splitlines()] == ["10.77.1.0/24"]
        north = command("ward", "site", "start", network.kit("north"), password="wrong")
        north.says("The proxy at 10.77.1.1:3128 does not answer. Waiting")
        proxy = start_proxy()
        north.says("does not accept the user name and password")
        assert north.popen.wait(PATIENCE) == 2

        north = command("ward", "site", "start", network.kit("north"))
        north.says(f"cannot reach the hub at {HOST}")
        command("hub", "hub", "start", network.folder)
        others = [command("hub", "site", "start", network.kit(site), NO_PROXY=HOST) for site in ("south", "west")]
        for site in network.hub.sites:
            review(kit := network.kit(site), site, study, [], study.with_name(f"{site}.toml"), None).draft.give(kit)
        north.says("through the proxy at 10.77.1.1:3128")
        for other in others:
            other.says(f"Connected to the hub at {HOST}:{network.hub.port}.")
        parent, flare = north.family()
        assert PASSWORD not in str([parent.cmdline(), flare.cmdline(), flare.environ()])
        assert subprocess.check_output([*inside["ward"], "ss", "-Hlntu"]) == b""

        restarted = []

        def watch(event):
            if isinstance(event, api.Progress) and proxy.poll() is None:
                assert event.overall < 1
                proxy.send_signal(signal.SIGKILL)
                proxy.wait()
            elif isinstance(event, api.Waiting) and event.offline == ("north",) and not restarted:
                north.says("The proxy at 10.77.1.1:3128 does not answer")
                restarted.append(start_proxy())

        results = api.run(study, tmp_path / "out", hub=network.folder, on_event=watch)
        assert restarted and north.output().count("through the proxy") == 2
        eventually(lambda: returned(network.kit("north")))
    assert_frame_equal(results.coefficients, train(study).coefficients, check_exact=True)
    told = PASSWORD.encode(), base64.b64encode(f"anna:{PASSWORD}".encode())
    stored = [path for path in tmp_path.rglob("*") if path.is_file() and any(one in path.read_bytes() for one in told)]
    assert stored == [settings]
