"""What FLARE can be told to do stays switched off. These tests fail if an upgrade reopens a door."""

import ast
import asyncio
import json
import shlex
from argparse import Namespace
from importlib.metadata import version
from pathlib import Path

import aiohttp
import pytest
from nvflare.apis.shareable import Shareable
from nvflare.fuel.f3.cellnet.defs import CellChannel, CellChannelTopic, Encoding, MessageType
from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey as Key
from nvflare.fuel.f3.message import Message
from nvflare.fuel.utils import fobs
from nvflare.fuel.utils.fobs.datum import Datum
from nvflare.private.fed.client.client_req_processors import ClientRequestProcessors
from nvflare.private.fed.utils.fed_utils import nvflare_fobs_initialize
from transport import stock

from fedstudy import transport
from fedstudy.transport.certificates import HUB_ID, credentials
from fedstudy.transport.child import FLARE_VERSION
from fedstudy.transport.flare import admit_at_hub, admit_at_site
from fedstudy.transport.folders import site_id

CHANNELS = [value for name, value in vars(CellChannel).items() if name.isupper()] + ["_net_manager", "sm__STREAM"]


def message(kind, channel, topic, payload=b"", origin="server", to="site1", **more):
    headers = {Key.MSG_TYPE: kind, Key.CHANNEL: channel, Key.TOPIC: topic, Key.PAYLOAD_ENCODING: Encoding.FOBS}
    return Message(headers | {Key.ORIGIN: origin, Key.FROM_CELL: origin, Key.DESTINATION: to} | more, payload)


def test_flare_is_the_version_whose_doors_are_known_and_one_file_knows_them():
    assert version("nvflare") == FLARE_VERSION
    private = set()
    for path in Path(transport.__file__).parents[1].rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(("nvflare.private", "nvflare.fuel")):
                private.add(path.name)
    assert private == {"flare.py"}


def test_every_command_that_a_stock_site_obeys_becomes_a_refusal_without_being_decoded():
    commands = [topic for processor in ClientRequestProcessors.request_processors for topic in processor.get_topics()]
    assert len(commands) > 15
    for channel in CHANNELS:
        for command in commands:
            admitted = admit_at_site(
                message(MessageType.REQ, channel, command, command.encode() + b"words"), HUB_ID, "site1"
            )
            assert (admitted.get_header(Key.CHANNEL), admitted.get_header(Key.TOPIC)) == ("fedstudy", "refused")
            assert admitted.get_header(Key.PAYLOAD_ENCODING) == Encoding.BYTES
            assert admitted.payload.startswith("The hub sent")
            assert "words" not in admitted.payload
        for kind in (MessageType.REPLY, MessageType.RETURN):
            assert admit_at_site(message(kind, channel, "any"), HUB_ID, "site1") is None


def test_a_piece_stays_bytes_and_its_headers_cannot_send_a_site_elsewhere():
    extra = {Key.CONN_URL: "tcp://localhost:1", Key.SECURE: True}
    admitted = admit_at_site(
        message(MessageType.REQ, "fedstudy", "piece", b"abc", "site2", "site3", **extra), HUB_ID, "site1"
    )
    assert admitted.payload == b"abc"
    assert admitted.headers == message(MessageType.REQ, "fedstudy", "piece").headers | {
        Key.PAYLOAD_ENCODING: Encoding.BYTES
    }


def test_a_site_hears_only_the_holder_of_the_hubs_certificate():
    for peer in (site_id("south"), stock.ADMIN, "N/A"):
        assert admit_at_site(message(MessageType.REQ, "fedstudy", "piece", b"abc"), peer, "site1") is None


def test_a_sites_headers_give_the_hub_no_orders():
    orders = {Key.CONN_URL: "tcp://localhost:1", Key.SECURE: True, Key.ENCRYPTED: True, Key.ROUTE: 7}
    plain, ordering = (
        admit_at_hub(message(MessageType.REPLY, "fedstudy", "piece", b"", "site1", "server", **more), "site1")
        for more in ({}, orders)
    )
    assert ordering.headers == plain.headers
    assert plain.get_header(Key.PAYLOAD_ENCODING) == Encoding.BYTES


def test_signing_in_carries_plain_values_and_no_file_or_object(tmp_path):
    def admitted(payload):
        signing_in = (CellChannel.SERVER_MAIN, CellChannelTopic.Register, payload)
        at_site = admit_at_site(message(MessageType.REPLY, *signing_in), HUB_ID, "site1")
        at_hub = admit_at_hub(message(MessageType.REQ, *signing_in, "site1", "server"), "site1")
        return [at_site is not None, at_hub is not None]

    nvflare_fobs_initialize()
    (tmp_path / "file").write_text("FLARE would save this at the other end")
    plain, *others = (
        fobs.dumps(Shareable({"token": value}))
        for value in ("abc", Datum.file_datum(str(tmp_path / "file")), [Namespace(any="thing")])
    )
    assert admitted(plain) == [True, True]
    for payload in [*others, plain + plain, plain[:-1], plain[:10] + b"\xc1" * (len(plain) - 10), b""]:
        assert admitted(payload) == [False, False]


@pytest.mark.parametrize(
    ("kind", "channel", "origin", "to", "admitted"),
    [
        (MessageType.REPLY, "fedstudy", "site1", "server", True),
        (MessageType.REPLY, "fedstudy", "site2", "server", False),
        (MessageType.REPLY, "fedstudy", "site1", "site2", False),
        (MessageType.REQ, "fedstudy", "site1", "server", False),
        (MessageType.REQ, "_net_manager", "site1", "server", False),
    ],
)
def test_a_site_speaks_only_for_itself_and_only_to_the_hub(kind, channel, origin, to, admitted):
    assert (admit_at_hub(message(kind, channel, "piece", b"", origin, to), "site1") is not None) == admitted


@pytest.mark.slow
def test_a_site_refuses_the_jobs_and_commands_of_a_stock_hub_and_says_why(network, tmp_path):
    workspaces, north = stock.provision(network), site_id("north")
    network.python(stock.__file__, "start", workspaces, HUB_ID)
    site = network.role("site", network.kit("north"))
    site.says("connected")

    ran = tmp_path / "the code ran"
    workflow = {"path": "nvflare.app_common.workflows.fedavg.FedAvg"}
    custom = stock.write_job(tmp_path / "custom", workflow, {"path": "brought.In"}, f"open({str(ran)!r}, 'w')")
    plain = stock.write_job(tmp_path / "plain", workflow, {"path": "nvflare.app_common.np.np_trainer.NPTrainer"})
    (network.kit("north") / "flare" / "work" / "notes.txt").write_text("for the hospital only")
    jobs = [f"submit_job {shlex.quote(job)}" for job in (custom, plain)]
    commands = [f"cat {north} notes.txt", f"sys_info client {north}", f"report_env {north}", *jobs]
    admin = network.python(stock.__file__, "command", workspaces, 60, *commands)
    admin.says("answer", times=len(commands))

    site.says("refused The hub sent a shell command")
    site.says("refused The hub sent a FLARE command", times=2)
    site.says("refused The hub sent a FLARE job", times=2)
    assert admin.output().count("Submitted job") == 2
    assert "for the hospital only" not in admin.output()
    assert not ran.exists()
    assert not list(network.kit("north").rglob("config_fed_client.json"))
    assert len(site.family()) == 2


@pytest.mark.slow
def test_a_removed_certificate_loses_an_open_line_and_gets_no_other_whatever_program_holds_it(network):
    async def connect():
        context = credentials(network.kit("north") / "flare" / "client", site_id("north"), "")
        address = f"wss://localhost:{network.hub.port}/f3"
        async with aiohttp.ClientSession() as session, session.ws_connect(address, ssl=context) as line:
            # It stays silent, so nothing of its own makes the hub look at it again.
            await asyncio.to_thread(transport.remove, network.folder, "north")
            assert (await line.receive(60)).type.name in ("CLOSED", "ERROR")
            with pytest.raises(aiohttp.WSServerHandshakeError, match="410"):
                await session.ws_connect(address, ssl=context)

    network.role("hub", network.folder).says("ready")
    asyncio.run(connect())


@pytest.mark.slow
def test_no_admin_can_sign_in_to_the_hub(network):
    workspaces = stock.provision(network)
    settings = workspaces / stock.ADMIN / "startup" / "fed_admin.json"
    content = json.loads(settings.read_text())
    content["admin"]["authenticate_msg_timeout"] = 2
    settings.write_text(json.dumps(content))
    network.role("hub", network.folder).says("ready")
    admin = network.python(stock.__file__, "command", workspaces, 30, "check_status server")
    admin.says("failed")
    # It got as far as a connection, over which its first message went unanswered.
    assert "failed to challenge server: timeout" in admin.output()
    assert "answer" not in admin.output()
