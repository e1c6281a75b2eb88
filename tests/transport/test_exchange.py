"""One hub and two sites serve all of these tests. Each test leaves them running."""

import asyncio
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import aiohttp
import psutil
import pytest
from transport.processes import PATIENCE, Network, alive, eventually
from transport.roles import SECRET

from fedstudy import transport
from fedstudy.problems import RunError, StudyError
from fedstudy.transport.certificates import credentials
from fedstudy.transport.folders import site_id
from fedstudy.transport.relay import PIECE, SILENCE

pytestmark = pytest.mark.slow

NORTH, SOUTH = SITES = ("St. Olav-Nord", "Zürich Süd")


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    # The path is longer than a Unix socket's may be.
    folder = tmp_path_factory.mktemp("transport") / ("a long name " * 10)
    folder.mkdir()
    with closing(Network(folder, SITES)) as network:
        # One kit is used away from the hub, and brings settings that must be ignored.
        network.kits = {NORTH: network.kit(NORTH), SOUTH: folder.parent / "hospital"}
        shutil.move(network.kit(SOUTH), network.kits[SOUTH])
        planted = network.kits[SOUTH] / "flare" / "work" / "local"
        planted.mkdir(parents=True)
        (planted / "resources.json").write_text('{"components": [{"id": "x", "path": "no.Such"}]}')
        (planted / "privacy.json").write_text("not JSON")
        for key in [network.hub.flare / "rootCA.key", network.kits[SOUTH] / "flare" / "client.key"]:
            key.chmod(0o644)
        network.server = network.role("hub", network.folder)
        network.sites = {site: network.role("site", kit) for site, kit in network.kits.items()}
        yield network


@pytest.fixture
def shown():
    return []


@pytest.fixture
def link(net, shown):
    with transport.connect(net.folder, SITES, wait=90, on_wait=lambda *whom: shown.append(whom)) as connected:
        shown.clear()
        yield connected


@pytest.fixture
def later():
    pool = ThreadPoolExecutor(1)
    yield pool.submit
    # After a failure, the exchange may end only when the network does.
    pool.shutdown(wait=False)


@contextmanager
def killed(process):
    family = process.family()
    process.end(signal.SIGKILL)
    try:
        eventually(lambda: not any(map(alive, family)))
        yield
    finally:
        process.start()


@contextmanager
def frozen(processes):
    """A frozen process closes no connection, like a machine that has lost its power."""
    try:
        for process in processes:
            process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def test_bytes_of_any_size_come_back_whole(link):
    for size in (0, 1, PIECE - 9, PIECE, PIECE + 1, 5 * PIECE + 3, 25 * PIECE):
        requests = {site: os.urandom(size) for site in SITES}
        assert dict(link.exchange(requests)) == requests
    assert list(link.exchange({})) == []


def test_each_request_reaches_its_own_site_under_any_spelling(link):
    replies = dict(link.exchange({"st.olav-nord": b"name", SOUTH: b"name"}))
    assert replies == {"st.olav-nord": NORTH.encode(), SOUTH: SOUTH.encode()}
    with pytest.raises(StudyError, match=f'Did you mean "{SOUTH}"'):
        list(link.exchange({"Zurich Sud": b""}))


def test_sites_work_in_parallel_and_leaving_early_cancels_the_rest(net, link):
    with closing(link.exchange({NORTH: b"hold early", SOUTH: b"quick"})) as replies:
        assert next(replies) == (SOUTH, b"quick")
        net.sites[NORTH].says("holding early")
    # The handler is still winding down, and fails if it is entered twice.
    assert dict(link.exchange({NORTH: b"next"})) == {NORTH: b"next"}
    assert "cancelled early" in net.sites[NORTH].output()


def test_an_errors_text_stays_at_the_site(net, link):
    with pytest.raises(RunError, match=f"Site {SOUTH} failed") as raised:
        list(link.exchange({SOUTH: b"raise"}))
    assert SECRET in net.sites[SOUTH].output()
    assert dict(link.exchange({SOUTH: b"on"})) == {SOUTH: b"on"}
    files = [*net.folder.rglob("*"), net.server.log, *(net.kits[SOUTH] / "flare").rglob("*")]
    for text in [str(raised.value).encode(), *(path.read_bytes() for path in files if path.is_file())]:
        assert b"patient-4711" not in text


def test_only_the_hubs_one_port_is_open(net, link):
    def listening(process):
        ends = [end for member in process.family() for end in member.net_connections("all")]
        return [end.laddr.port for end in ends if end.status == "LISTEN"]

    assert listening(net.server) == [net.hub.port]
    for site in net.sites.values():
        assert listening(site) == []
        assert [end.laddr for member in site.family() for end in member.net_connections("unix") if end.laddr] == []


def test_nothing_is_connected_to_but_the_hub(net, link):
    for site in net.sites.values():
        ends = [end for member in site.family() for end in member.net_connections("inet")]
        assert [tuple(end.raddr) for end in ends] == [("127.0.0.1", net.hub.port)]


def test_every_private_key_is_its_owners_alone_once_started(net, link):
    keys = [*net.folder.rglob("*.key"), *net.kits[SOUTH].rglob("*.key")]
    assert len(keys) >= 7
    assert {key.stat().st_mode & 0o777 for key in keys} == {0o600}


def test_the_hub_hangs_up_on_an_enormous_frame_and_outlives_garbage(net, link):
    async def send():
        context = credentials(net.kits[NORTH] / "flare" / "client", site_id(NORTH), "")
        address = f"wss://localhost:{net.hub.port}/f3"
        async with aiohttp.ClientSession() as session, session.ws_connect(address, ssl=context) as line:
            await line.send_bytes(b"garbage" * 100)
            with suppress(ConnectionError):
                await line.send_bytes(bytes(10 * PIECE))
            return (await line.receive(30)).type

    assert asyncio.run(send()).name in ("CLOSE", "CLOSED", "ERROR")
    assert dict(link.exchange({NORTH: b"unharmed"})) == {NORTH: b"unharmed"}


def test_a_second_hub_site_or_run_is_turned_away(net, link):
    for arguments, message in [
        (["hub", net.folder], "hub is running already"),
        (["site", net.kits[NORTH]], "site is running already"),
        (["caller", net.folder, NORTH, "hello"], "Another run is using this hub"),
    ]:
        net.role(*arguments).says(message)
    assert dict(link.exchange({NORTH: b"unharmed"})) == {NORTH: b"unharmed"}


def test_a_site_added_to_a_running_hub_is_named_while_late_and_then_joins(net):
    kit = transport.add(net.folder, "late")
    with pytest.raises(RunError, match="Site late is offline"), transport.connect(net.folder, ["late"], wait=0.2):
        pass
    site = net.role("site", kit.folder)
    with transport.connect(net.folder, ["late", *SITES], wait=90) as link:
        assert dict(link.exchange({"late": b"name"})) == {"late": b"late"}
    status = transport.status(net.folder)
    assert status.running
    assert [site.online for site in status.sites] == [True] * 3
    site.end()
    eventually(lambda: not transport.status(net.folder).sites[2].online)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_ending_the_caller_cancels_its_request(net, how):
    caller = net.role("caller", net.folder, NORTH, f"hold {how.name}")
    net.sites[NORTH].says(f"holding {how.name}")
    caller.end(how)
    net.sites[NORTH].says(f"cancelled {how.name}")
    with transport.connect(net.folder, SITES, wait=90) as link:
        assert dict(link.exchange({NORTH: b"again"})) == {NORTH: b"again"}


def test_a_killed_site_is_asked_again_and_the_others_are_not(net, link, shown, later):
    (net.kits[SOUTH] / "resent").touch()
    replies = later(dict, link.exchange(dict.fromkeys(SITES, b"hold resent")))
    for site in net.sites.values():
        site.says("holding resent")
    with killed(net.sites[NORTH]):
        eventually(lambda: ((NORTH,), (NORTH,), ()) in shown)
    (net.kits[NORTH] / "resent").touch()
    assert replies.result(PATIENCE) == dict.fromkeys(SITES, b"hold resent")
    assert net.sites[SOUTH].output().count("holding resent") == 1
    assert shown[-1] == ((), (), ())


def test_a_killed_hub_comes_back_with_renewed_certificates(net, link, shown, later):
    south = net.sites[SOUTH]
    waits = south.output().count("waiting")
    replies = later(dict, link.exchange({SOUTH: b"hold hub"}))
    south.says("holding hub")
    transport.renew(net.folder)
    with killed(net.server):
        south.says("cancelled hub")
        south.says("waiting", times=waits + 1)
        eventually(lambda: ((SOUTH,), (transport.HUB,), ()) in shown)
    (net.kits[SOUTH] / "hub").touch()
    assert replies.result(PATIENCE) == {SOUTH: b"hold hub"}
    assert south.output().count("waiting") == waits + 1


def test_a_silent_site_is_named_in_time_while_busy_sites_go_on(net, shown, later):
    """NORTH is dead, SOUTH has a long task, and the third is too busy even to read its request."""
    swamped = net.role("site", transport.add(net.folder, "swamped").folder)
    requests = {NORTH: b"hold silent", SOUTH: b"hold long", "swamped": os.urandom(3 * PIECE)}
    with transport.connect(net.folder, requests, wait=90):
        pass
    with (
        transport.connect(net.folder, requests, wait=0, on_wait=lambda *whom: shown.append(whom)) as impatient,
        frozen(net.sites[NORTH].family()),
    ):
        start = time.monotonic()
        with closing(transport.Link(transport.read_hub(net.folder), 90, lambda *whom: shown.append(whom))) as link:
            with frozen(swamped.family()[:1]):
                replies = link.exchange(requests)
                answered = later(lambda: dict([next(replies), next(replies)]))
                eventually(lambda: (tuple(requests), (NORTH,)) in [whom[:2] for whom in shown])
                assert time.monotonic() - start < 30
                time.sleep(max(0, start + SILENCE + 2 - time.monotonic()))
            (net.kits[SOUTH] / "long").touch()
            assert answered.result(PATIENCE) == {site: requests[site] for site in (SOUTH, "swamped")}
        with pytest.raises(RunError, match=f"Site {NORTH} is offline, after a wait of 0 seconds"):
            list(impatient.exchange({NORTH: b"anyone"}))
    assert {absent for _, absent, _ in shown} == {(), (NORTH,)}
    assert net.sites[SOUTH].output().count("holding long") == 1
    with transport.connect(net.folder, SITES, wait=90) as link:
        assert dict(link.exchange({NORTH: b"thawed"})) == {NORTH: b"thawed"}
    assert swamped.output().count("connected") == 1
    swamped.end()
