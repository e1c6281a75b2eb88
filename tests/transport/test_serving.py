import json
import shutil
import socket
import ssl
import threading
from contextlib import suppress

import pytest

from fedstudy import transport
from fedstudy.problems import RunError, StudyError
from fedstudy.transport.certificates import HUB_ID, ROOT_KEY, issue
from fedstudy.transport.folders import site_id


def serve(kit):
    transport.serve_site(kit, lambda request, cancelled: request)


@pytest.mark.slow
def test_a_site_waits_for_a_hub_that_is_down_and_can_be_stopped_meanwhile(network):
    site = network.role("site", network.kit("north"))
    site.says("does not answer. Waiting for it.")
    assert site.end() == 0


def test_a_run_waits_only_so_long_for_the_hub(network):
    with pytest.raises(RunError, match="hub is not running"), transport.connect(network.folder, ["north"], wait=0.3):
        pass


def test_an_expired_certificate_stops_a_site_and_a_hub_that_cannot_renew_it(network):
    issue(network.hub.flare, network.hub.flare / "server", HUB_ID, host="localhost", days=-0.5)
    issue(network.hub.flare, network.kit("north") / "flare" / "client", site_id("north"), days=-0.5)
    (network.hub.flare / ROOT_KEY).unlink()
    with pytest.raises(StudyError, match=r"expired on .* hub renew"):
        transport.serve_hub(network.folder)
    with pytest.raises(StudyError, match=r"expired on .* new kit"):
        serve(network.kit("north"))


def test_a_kit_with_mixed_or_missing_files_is_explained(network):
    north, south = network.kit("north") / "flare", transport.add(network.folder, "south").flare
    shutil.copy(south / "client.key", north)
    with pytest.raises(StudyError, match="do not belong together"):
        serve(north.parent)
    shutil.copy(south / "client.crt", north)
    with pytest.raises(StudyError, match="made for someone else"):
        serve(north.parent)
    (north / "client.crt").unlink()
    with pytest.raises(StudyError, match=r"client\.crt: This cannot be used"):
        serve(north.parent)


def test_a_port_that_is_no_hub_is_explained(network):
    def greet():
        with listener.accept()[0] as visitor:
            visitor.recv(4096)
            visitor.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", network.hub.port)) as listener:
        threading.Thread(target=greet, daemon=True).start()
        with pytest.raises(StudyError, match="not a hub"):
            serve(network.kit("north"))


@pytest.mark.slow
def test_a_foreign_kit_and_a_wrong_host_name_are_explained(network, tmp_path):
    network.role("hub", network.folder).says("ready")
    foreign = transport.init(tmp_path / "other", "localhost", network.hub.port, ["north"])
    with pytest.raises(StudyError, match="from another hub"):
        serve(foreign.kit("north").folder)
    kit = network.kit("north") / "kit.json"
    kit.write_text(json.dumps(json.loads(kit.read_text()) | {"host": "127.0.0.1"}))
    with pytest.raises(StudyError, match="for another host name"):
        serve(kit.parent)
    assert not transport.status(network.folder).sites[0].online


@pytest.mark.slow
def test_a_hub_whose_certificate_runs_out_is_explained_at_the_site(network):
    flare = network.hub.flare
    issue(flare, flare / "server", HUB_ID, host="localhost", days=-0.5)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(flare / "server.crt", flare / "server.key")

    def greet():
        with suppress(OSError):
            context.wrap_socket(listener.accept()[0], server_side=True).close()

    with socket.create_server(("127.0.0.1", network.hub.port)) as listener:
        threading.Thread(target=greet, daemon=True).start()
        with pytest.raises(StudyError, match="hub's certificate has expired"):
            serve(network.kit("north"))
