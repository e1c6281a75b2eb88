"""Runs FLARE's server or client with all but the relay switched off. Every private name of FLARE's is in this file.

A stock site runs a job's code and an admin's shell commands. Here a gate sees each message before FLARE decodes it,
and lets through only the relay's pieces, signing in and heartbeats. FLARE's own safeguards are set behind the gate.
"""

import asyncio
import json
import os
import shutil
import socket
import ssl
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partialmethod
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import aiohttp
import msgpack
from aiohttp import web
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.fuel.f3.cellnet.core_cell import CoreCell
from nvflare.fuel.f3.cellnet.defs import (
    CELLNET_PREFIX,
    CellChannel,
    CellChannelTopic,
    Encoding,
    MessageType,
    ReturnCode,
)
from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey as Key
from nvflare.fuel.f3.cellnet.utils import make_reply
from nvflare.fuel.f3.drivers import aio_http_driver
from nvflare.fuel.f3.drivers.driver_params import DriverParams
from nvflare.fuel.f3.message import Message
from nvflare.fuel.utils.fobs.fobs import FOBS_TYPE
from nvflare.fuel.utils.fobs.lobs import HEADER_LEN, HEADER_STRUCT, MARKER_MAIN
from nvflare.private.defs import SysCommandTopic, TrainingTopic
from nvflare.private.fed import authenticator

from fedstudy.transport import frames
from fedstudy.transport.certificates import HUB_ID, ROOT
from fedstudy.transport.child import report
from fedstudy.transport.enrolment.roll import Roll
from fedstudy.transport.relay import DOUBLINGS, PIECE, SILENCE, HubRelay, SiteRelay

_SERVER, _PROJECT = "server", "fedstudy"
_LARGEST_FRAME = (PIECE << DOUBLINGS) + PIECE
_PIECE, _REFUSED = (_PROJECT, "piece"), (_PROJECT, "refused")
_HEARTBEAT = (CellChannel.SERVER_MAIN, CellChannelTopic.HEART_BEAT)
_SIGN_IN = [(CellChannel.SERVER_MAIN, CellChannelTopic.Challenge), (CellChannel.SERVER_MAIN, CellChannelTopic.Register)]
_SIGN_IN_TYPES = ("nvflare.apis.shareable.Shareable", "nvflare.apis.fl_context.FLContext")
_KEPT_HEADERS = (Key.MSG_TYPE, Key.REQ_ID, Key.REPLY_EXPECTED, Key.RETURN_CODE, Key.ERROR)

_JOB = "The hub sent a FLARE job. This site runs no job, with or without custom code."
_REASONS = {
    TrainingTopic.CHECK_RESOURCE: _JOB,
    TrainingTopic.DEPLOY: _JOB,
    TrainingTopic.START_JOB: _JOB,
    SysCommandTopic.SHELL: "The hub sent a shell command. This site runs none.",
}
_OTHER = "The hub sent a FLARE command that is no part of a study. This site obeys none."

_RESOURCES = {
    "format_version": 2,
    "class_list_enforcement_mode": "enforce",
    "class_allow_list": [],
    "allow_log_streaming": False,
    # With no launcher, scheduler or resource manager, neither side has the means to start a job.
    "components": [{"id": "started", "path": f"{__name__}.Started"}],
}
_RIGHTS = ("submit_job", "manage_job", "download_job", "view", "operate", "shell_commands", "byoc")
_LOCAL = {
    "authorization.json": {"format_version": "1.0", "permissions": {"lead": dict.fromkeys(_RIGHTS, "none")}},
    "comm_config.json": {"allow_adhoc_conns": False},
    "log_config.json": {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
        "loggers": {
            "root": {"level": "WARNING", "handlers": ["stderr"]},
            # It reports as an error that it cannot run jobs.
            "nvflare.private.fed.server.job_runner": {"level": "CRITICAL"},
        },
    },
}


class Started(FLComponent):  # type: ignore[misc]
    """FLARE builds this from `resources.json`. It hands over the process's cell, which sends and receives."""

    then: ClassVar[Callable[[Any], None]]
    engine: ClassVar[Any]

    def handle_event(self, event_type: str, fl_ctx: Any) -> None:
        if event_type == EventType.SYSTEM_BOOTSTRAP:
            Started.engine = fl_ctx.get_engine()
            Started.then(Started.engine.get_cell().core_cell)


def run_hub(flare: Path, address: str, parent: socket.socket) -> None:
    from nvflare.private.fed.app.server import server_train

    server = _tls("server") | {"name": _PROJECT, "service": {"target": address, "scheme": "http"}}
    server["max_num_clients"] = 1000
    work = _workspace(flare, "server", {"servers": [server]})
    door = _Door(flare)

    def start(cell: Any) -> None:
        def ask(site: str, piece: bytes) -> bytes | None:
            reply = cell.send_request(*_PIECE, site, Message(payload=piece), timeout=SILENCE, optional=True)
            return bytes(reply.payload or b"") if reply.get_header(Key.RETURN_CODE) == ReturnCode.OK else None

        def refresh() -> None:
            door.reload_certificate()
            for site in door.drop_removed():
                relay.lost(site)

        relay = HubRelay(ask, refresh)
        cell.set_cell_disconnected_cb(lambda agent: relay.lost(agent.get_fqcn()))
        cell.add_incoming_request_filter(*_HEARTBEAT, lambda message: relay.heard(message.get_header(Key.ORIGIN)))
        relay.listen(flare)
        report(parent, "ready")

    # A site could otherwise make the hub hold 2 GB at a time.
    _replace(aio_http_driver, "MAX_FRAME_SIZE", _LARGEST_FRAME)
    _restrict(admit_at_hub, start)
    server_train.main(Namespace(workspace=str(work), fed_server="fed_server.json", set=_settings()))


class _Door:
    """The hub's port. No frame passes to or from a certificate that is shut out, from the moment that it is."""

    def __init__(self, flare: Path) -> None:
        self._flare, self._roll = flare, Roll(flare.parent)
        self._shown = (flare / "work" / "startup" / "server.crt").read_bytes()
        self._drivers: list[Any] = []
        driver, line = aio_http_driver.AioHttpDriver, aio_http_driver.WsConnection
        listen, welcome, made = driver.listen, driver._websocket_handler, line.__init__

        def listening(own: Any, connector: Any) -> None:
            self._drivers.append(own)
            listen(own, connector)

        async def welcoming(own: Any, request: Any) -> Any:
            # The site's own process knocks first, and learns from this status that it was removed.
            if self._roll.shuts_out(request.get_extra_info("peercert")):
                raise web.HTTPGone
            return await welcome(own, request)

        def making(own: Any, websocket: Any, *more: Any) -> None:
            made(own, websocket, *more)
            own.certificate, own.socket = map(websocket.get_extra_info, ("peercert", "socket"))

        def guarded(carry: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
            return lambda connection, frame: None if self._drops(connection) else carry(connection, frame)

        _replace(driver, "listen", listening)
        _replace(driver, "_websocket_handler", welcoming)
        _replace(line, "__init__", making)
        for name in ("send_frame", "process_frame"):
            _replace(line, name, guarded(getattr(line, name)))

    def _drops(self, connection: Any) -> bool:
        if not self._roll.shuts_out(connection.certificate):
            return False
        # A polite close would wait for the other side.
        frames.hang_up(connection.socket)
        return True

    def drop_removed(self) -> set[str]:
        """Returns the sites that this leaves with no connection."""
        kept: dict[str, bool] = {}
        for connection in (one for driver in self._drivers for one in list(driver.connections.values())):
            site = connection.get_conn_properties().get(DriverParams.PEER_CN.value, "")
            kept[site] = not self._drops(connection) or kept.get(site, False)
        return {site for site, has_one in kept.items() if not has_one}

    def reload_certificate(self) -> None:
        """Shows a renewed certificate to those who connect from now on. Open connections stay as they are."""
        path, key = self._flare / "server.crt", self._flare / "work" / "startup" / "server.key"
        with suppress(OSError):
            contexts = [driver.ssl_context for driver in self._drivers if driver.ssl_context]
            if contexts and (newest := path.read_bytes()) != self._shown:
                # A spare context finds out whether it is for the key in use, since a failure spoils the context.
                for context in (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), *contexts):
                    context.load_cert_chain(path, key)
                # FLARE shows the certificate once more when a site signs in.
                _replace(Started.engine.server._get_id_asserter(), "cert_data", newest)
                self._shown = newest


def _dial_through(parent: socket.socket) -> None:
    """Makes FLARE speak TLS over a connection that the parent opens, which may lead through a proxy."""

    class Handed(aiohttp.BaseConnector):
        async def _create_connection(self, req: Any, traces: Any, timeout: Any) -> Any:
            ours, theirs = socket.socketpair()
            with ours:
                with theirs:
                    report(parent, "dial", call=theirs)
                _, (handed,), _, _ = await asyncio.to_thread(socket.recv_fds, ours, 1, 1)
            line, loop = socket.socket(fileno=handed), asyncio.get_running_loop()
            return (await loop.create_connection(self._factory, sock=line, ssl=req.ssl, server_hostname=req.host))[1]

    session = aiohttp.ClientSession
    _replace(session, "ws_connect", partialmethod(session.ws_connect, max_msg_size=_LARGEST_FRAME))
    _replace(aiohttp, "ClientSession", lambda: session(connector=Handed()))


def run_site(flare: Path, address: str, name: str, parent: socket.socket, apart: Collection[int]) -> None:
    from nvflare.private.fed.app.client import client_train
    from nvflare.private.fed.client.client_req_processors import ClientRequestProcessors

    server = {"name": _PROJECT, "identity": HUB_ID, "service": {"target": address, "scheme": "http"}}
    client = _tls("client") | {"fqsn": name, "is_leaf": True, "client_register_interval": 0.1}
    work = _workspace(flare, "client", {"servers": [server], "client": client})
    relay, heard, ready = SiteRelay(parent, apart), threading.Event(), threading.Event()

    def admit(message: Any, peer: str) -> Any:
        if admitted := admit_at_site(message, peer, name):
            heard.set()
            if _topic(admitted) == _HEARTBEAT and not ready.is_set():
                ready.set()
                report(parent, "ready")
        return admitted

    def refuse(message: Any) -> Any:
        report(parent, "refused", message.payload)
        return make_reply(ReturnCode.INVALID_REQUEST, error=message.payload)

    def start(cell: Any) -> None:
        cell.register_request_cb(*_PIECE, lambda message: Message(payload=relay.answer(message.payload or b"")))
        cell.register_request_cb(*_REFUSED, refuse)
        # FLARE would retry for ever without saying why. The parent finds out why, and starts afresh.
        cell.set_cell_disconnected_cb(lambda _: os._exit(0))

    def watch() -> None:
        while heard.wait(SILENCE):
            heard.clear()
            time.sleep(1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
    ClientRequestProcessors.request_processors.clear()
    # FLARE's start-up would sleep a whole second between its steps.
    _replace(client_train, "time", SimpleNamespace(sleep=lambda long: time.sleep(long if ready.is_set() else 0.05)))
    _dial_through(parent)
    _restrict(admit, start)
    settings = _settings(f"uid={name}", "heart_beat_interval=2")
    client_train.main(Namespace(workspace=str(work), fed_client="fed_client.json", set=settings, local_rank=0))


def admit_at_site(message: Any, peer: str, name: str) -> Any:
    """Returns what FLARE may see of the hub's message, or None. `peer` is the name in the sender's certificate."""
    # FLARE checks no host name, so another hospital's certificate would get this far.
    if peer != HUB_ID:
        return None
    kind, topic = message.get_header(Key.MSG_TYPE), _topic(message)
    if kind == MessageType.REPLY and topic in _SIGN_IN and _is_plain(message):
        payload, encoding = message.payload, message.get_header(Key.PAYLOAD_ENCODING)
    elif kind == MessageType.REPLY and topic == _HEARTBEAT:
        payload, encoding = None, Encoding.NONE
    elif kind == MessageType.REQ and topic == _PIECE:
        payload, encoding = message.payload, Encoding.BYTES
    elif kind == MessageType.REQ and topic != (CellChannel.CELLNET, CellChannelTopic.Bye):
        # The reason is found without decoding the command, and repeats nothing that the hub wrote.
        content = bytes(message.payload or b"")
        payload = next((reason for command, reason in _REASONS.items() if command.encode() in content), _OTHER)
        topic, encoding = _REFUSED, Encoding.BYTES
    else:
        return None
    return Message(_headers(message, _SERVER, name, topic, encoding), payload)


def admit_at_hub(message: Any, peer: str) -> Any:
    """Returns what FLARE may see of a site's message, or None. A site speaks only for itself, and only to the hub.

    No admin can sign in.
    """
    route = [message.get_header(key) for key in (Key.ORIGIN, Key.FROM_CELL, Key.DESTINATION)]
    if route != [peer, peer, _SERVER] or not peer.startswith("site"):
        return None
    kind, topic = message.get_header(Key.MSG_TYPE), _topic(message)
    if kind == MessageType.REPLY and topic == _PIECE:
        encoding = Encoding.BYTES
    elif kind == MessageType.REQ and topic in [*_SIGN_IN, _HEARTBEAT] and _is_plain(message):
        encoding = message.get_header(Key.PAYLOAD_ENCODING)
    else:
        return None
    # These say who is signing in, or has. They do not steer the message.
    identity = {key: value for key, value in message.headers.items() if not str(key).startswith(CELLNET_PREFIX)}
    return Message(identity | _headers(message, peer, _SERVER, topic, encoding), message.payload)


def _headers(message: Any, origin: str, destination: str, topic: tuple[Any, Any], encoding: Any) -> dict[str, Any]:
    """Builds a message's headers afresh, since headers too can give orders."""
    kept = {key: message.headers[key] for key in _KEPT_HEADERS if key in message.headers}
    route = {Key.ORIGIN: origin, Key.FROM_CELL: origin, Key.DESTINATION: destination}
    return kept | route | {Key.CHANNEL: topic[0], Key.TOPIC: topic[1], Key.PAYLOAD_ENCODING: encoding}


def _is_plain(message: Any) -> bool:
    """Whether decoding it only builds values. FLARE's format can also write files, import classes and download."""
    if message.get_header(Key.PAYLOAD_ENCODING) != Encoding.FOBS:
        return True
    content = bytes(message.payload or b"")
    body = content[HEADER_LEN:]
    if content[:HEADER_LEN] != HEADER_STRUCT.pack(MARKER_MAIN, 0, len(body)):
        return False
    values: list[dict[object, object]] = []
    try:
        msgpack.unpackb(body, object_hook=values.append)
    except (ValueError, msgpack.UnpackException):
        return False
    return all(value[FOBS_TYPE] in _SIGN_IN_TYPES for value in values if FOBS_TYPE in value)


def hide_own_address() -> None:
    """Stops FLARE from looking up this machine's address inside the hospital and telling the hub."""
    _replace(authenticator, "_get_client_ip", lambda: "hidden")


def _restrict(admit: Callable[[Any, str], Any], start: Callable[[Any], None]) -> None:
    receive = CoreCell.process_message

    def gate(cell: Any, endpoint: Any, connection: Any, app_id: int, message: Any) -> None:
        peer = connection.get_conn_properties().get(DriverParams.PEER_CN.value, "")
        if message.headers and (admitted := admit(message, peer)):
            receive(cell, endpoint, connection, app_id, admitted)

    _replace(CoreCell, "process_message", gate)
    # This is a clear-text port on loopback, for the processes of jobs.
    _replace(CoreCell, "_create_internal_listener", lambda _: None)
    hide_own_address()
    Started.then = start


def _replace(owner: object, name: str, value: object) -> None:
    if not hasattr(owner, name):
        raise RuntimeError(f"FLARE has no {name}, so it cannot be made safe")
    setattr(owner, name, value)


def _topic(message: Any) -> tuple[Any, Any]:
    return message.get_header(Key.CHANNEL), message.get_header(Key.TOPIC)


def _tls(side: str) -> dict[str, Any]:
    files = {"ssl_private_key": f"{side}.key", "ssl_cert": f"{side}.crt", "ssl_root_cert": ROOT}
    return files | {"connection_security": "mtls"}


def _settings(*more: str) -> list[str]:
    return ["secure_train=true", f"org={_PROJECT}", "config_folder=", *more]


def _workspace(flare: Path, side: str, startup: Mapping[str, object]) -> Path:
    """Writes FLARE's workspace afresh at each start. Only keys and certificates come from the kit."""
    work = flare / "work"
    if work.is_symlink():
        work.unlink()
    elif work.exists():
        shutil.rmtree(work)
    for folder in (work, work / "startup", work / "local"):
        folder.mkdir(mode=0o700)
    for name in (ROOT, f"{side}.crt", f"{side}.key"):
        shutil.copyfile(flare / name, work / "startup" / name)
    (work / "startup" / f"fed_{side}.json").write_text(json.dumps({"format_version": 2, **startup}))
    for name, content in {**_LOCAL, "resources.json": _RESOURCES}.items():
        (work / "local" / name).write_text(json.dumps(content))
    return work
