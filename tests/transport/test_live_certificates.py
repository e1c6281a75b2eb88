"""Renewal and removal in a hub that keeps running."""

import shutil
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from transport.processes import PATIENCE, eventually

from fedstudy import transport
from fedstudy.hospital.peers import own_fingerprint
from fedstudy.problems import RunError
from fedstudy.transport.certificates import HUB_ID, ROOT_KEY, issue
from fedstudy.transport.enrolment.site_keys import site_credentials
from fedstudy.transport.folders import site_id

pytestmark = pytest.mark.slow


def asked(network, request):
    with transport.connect(network.folder, ["north"], wait=PATIENCE) as link:
        return dict(link.exchange({"north": request}))["north"]


def test_a_site_renews_during_a_task_and_no_copy_of_its_kit_outlives_its_removal(network, tmp_path):
    kit = transport.read_kit(network.kit("north"))
    network.role("hub", network.folder).says("ready")
    issue(network.hub.flare, kit.flare / "client", site_id("north"), days=100)
    copied, before = shutil.copytree(kit.folder, tmp_path / "copied"), transport.kit_certificate(kit)
    with ThreadPoolExecutor(1) as pool:
        # While the hub's folder is being changed, the renewal has to wait, and so it falls within the task.
        with transport.provision.changing(network.folder):
            site = network.role("site", kit.folder)
            reply = pool.submit(asked, network, b"hold renewal")
            site.says("holding renewal")
        site.says("renewed This site has a new key")
        (kit.folder / "renewal").touch()
        assert reply.result(PATIENCE) == b"hold renewal"
        assert [site.output().count(word) for word in ("connected", "holding")] == [1, 1]
        after = transport.kit_certificate(kit)
        assert after.fingerprint != before.fingerprint
        eventually(lambda: transport.status(network.folder).sites[0].fingerprint == after.fingerprint)
        site.family()[1].kill()
        site.says("connected", times=2)

        reply = pool.submit(asked, network, b"hold removal")
        site.says("holding removal")
        transport.remove(network.folder, "north")
        assert transport.online(network.hub, ["north"]) == []
        with pytest.raises(RunError, match="Site north is removed from the hub"):
            reply.result(PATIENCE)
    site.says("stopped localhost")
    assert site.popen.wait(PATIENCE) == 2 and "has removed site north" in site.output()

    signed = transport.sign(network.folder, transport.request(kit.folder, None, own_fingerprint)[1])
    transport.install(kit.folder, transport.SiteCertificate.read(signed))
    site.start()
    network.role("site", copied).says("has removed site north")
    assert asked(network, b"name") == b"north"


def test_a_running_hub_renews_its_certificate_and_signs_sites_in_after_the_old_has_expired(network):
    flare, kit = network.hub.flare, transport.read_kit(network.kit("north"))

    def shown():
        with socket.create_connection(("localhost", network.hub.port)) as plain:
            end = site_credentials(kit).wrap_socket(plain, server_hostname="localhost")
            with end:
                return ssl.DER_cert_to_PEM_cert(end.getpeercert(True))

    # Without the root's key, it has to start with a certificate that has only seconds left.
    ends = issue(flare, flare / "server", HUB_ID, host="localhost", days=45 / 86400)
    brief, away = (flare / "server.crt").read_text(), (flare / ROOT_KEY).rename(network.scratch / ROOT_KEY)
    hub = network.python("-m", "fedstudy", "hub", "start", network.folder)
    hub.says("A certificate cannot be renewed")
    hub.says("The hub is ready")
    site = network.role("site", kit.folder)
    site.says("connected")
    assert shown() == brief
    away.rename(flare / ROOT_KEY)
    hub.says("The hub's certificate now lasts until")
    assert datetime.now(UTC) > ends and transport.status(network.folder).expires - ends > timedelta(days=359)
    assert shown() == (flare / "server.crt").read_text()
    assert asked(network, b"name") == b"north" and site.output().count("connected") == 1
    site.family()[1].kill()
    site.says("connected", times=2)
    assert asked(network, b"name") == b"north"
