"""Runs a site in the foreground. Only this process has the handler, so no FLARE process holds data or an error."""

import queue
import socket
import ssl
import threading
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedstudy.problems import Problem, RunError, StudyError
from fedstudy.transport import frames
from fedstudy.transport.certificates import credentials, protect_keys
from fedstudy.transport.child import Child, Stop, require_flare, stop_on_signal
from fedstudy.transport.folders import Kit, alone, read_kit, site_id

# The event is set once nobody waits for the reply. What the handler then returns is dropped.
Handler = Callable[[bytes, threading.Event], bytes]

_NEW_KIT = "Ask the hub's team for a new kit, and copy it over this one."
_HANDLER_GRACE = 10.0
_FALSE_STARTS = 3
# OpenSSL's reasons for rejecting a certificate.
_NOT_YET_VALID, _EXPIRED, _WRONG_NAME, _WRONG_ADDRESS = 9, 10, 62, 64


@dataclass(frozen=True)
class Notice:
    """A message for the site's staff. An `error` holds the handler's traceback, which may quote patients' values."""

    kind: Literal["connected", "waiting", "refused", "error"]
    text: str


def serve_site(
    folder: Path,
    handle: Handler,
    on_notice: Callable[[Notice], None] = lambda _: None,
    handle_post: Handler = lambda request, cancelled: b"",
) -> None:
    """Serves until Ctrl-C or SIGTERM. Call it from the main thread.

    `handle` is called on one other thread, one request at a time, and `handle_post` on another. `on_notice` may be
    called while they run.
    """
    require_flare()
    kit = read_kit(folder)
    busy = Problem(str(folder), "This site is running already.", "Use that one, or stop it first.")
    with (
        alone(kit.flare / "serve.lock", busy),
        stop_on_signal() as stop,
        closing(_Worker(handle, on_notice)) as worker,
        closing(_Worker(handle_post, on_notice)) as post,
    ):
        protect_keys(kit.flare)
        known, false_starts = False, 0
        while _await_hub(kit, known, stop, on_notice):
            known, false_starts = True, false_starts + 1
            if false_starts > _FALSE_STARTS:
                raise RunError(f"The hub answers, but FLARE cannot sign in to it. See {kit.log}.")
            with closing(Child(kit)) as child:
                for kind, text, call in child.reports(stop):
                    if call:
                        (post if kind == "post" else worker).take(call)
                    elif kind == "refused":
                        on_notice(Notice("refused", text))
                    else:
                        false_starts = 0
                        on_notice(Notice("connected", f"Connected to the hub at {kit.host}:{kit.port}."))


def _await_hub(kit: Kit, known: bool, stop: Stop, on_notice: Callable[[Notice], None]) -> bool:
    said = False
    while not stop:
        if _hub_answers(kit, known):
            return not stop
        if not said:
            on_notice(Notice("waiting", f"The hub at {kit.host}:{kit.port} does not answer. Waiting for it."))
            said = True
        stop.wait(1)
    return False


def _hub_answers(kit: Kit, known: bool) -> bool:
    """Tries the TLS handshake that FLARE will make. Raises if waiting would not help."""
    context = credentials(kit.flare / "client", site_id(kit.site), _NEW_KIT)
    try:
        with socket.create_connection((kit.host, kit.port), timeout=5) as plain:
            context.wrap_socket(plain, server_hostname=kit.host).close()
        return True
    except ssl.SSLCertVerificationError as error:
        cause, remedy = _explain(error.verify_code)
    except (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError):
        return False
    except ssl.SSLError:
        cause, remedy = "What answers here is not a hub.", "Check the port with the hub's team, and any firewall."
    except OSError as error:
        # A name that has worked before is suffering an outage.
        if known or not isinstance(error, socket.gaierror) or error.errno == socket.EAI_AGAIN:
            return False
        cause, remedy = "This machine knows no host of that name.", "Check its DNS, and the name with the hub's team."
    raise StudyError(Problem(f"{kit.host}:{kit.port}", cause, remedy))


def _explain(reason: int) -> tuple[str, str]:
    if reason == _EXPIRED:
        return "The hub's certificate has expired.", "Ask its team to run `fedstudy hub renew` and restart it."
    if reason == _NOT_YET_VALID:
        return "The hub's certificate is not valid yet.", "Check this machine's clock."
    if reason in (_WRONG_NAME, _WRONG_ADDRESS):
        return "The hub's certificate is for another host name.", _NEW_KIT
    return "This kit is from another hub, or a firewall is intercepting TLS.", _NEW_KIT


class _Worker:
    """Hands requests to the handler one at a time, and watches each for being abandoned."""

    def __init__(self, handle: Handler, on_notice: Callable[[Notice], None]) -> None:
        self._handle, self._on_notice = handle, on_notice
        self._queue: queue.SimpleQueue[tuple[socket.socket, bytes, threading.Event] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="handler", daemon=True)
        self._thread.start()

    def take(self, call: socket.socket) -> None:
        threading.Thread(target=self._watch, args=[call], daemon=True).start()

    def close(self) -> None:
        """Waits a while for the handler. The child has ended by now, which cancels every call."""
        self._queue.put(None)
        self._thread.join(_HANDLER_GRACE)

    def _watch(self, call: socket.socket) -> None:
        cancelled = threading.Event()
        with call, suppress(OSError, MemoryError):
            request = frames.receive_exactly(call, frames.receive_head(call)[1])
            # The handler's thread gets its own descriptor, so that closing this one cannot redirect a reply.
            self._queue.put((call.dup(), request, cancelled))
            del request
            call.recv(1)
        cancelled.set()

    def _work(self) -> None:
        while waiting := self._queue.get():
            self._answer(*waiting)
            del waiting

    def _answer(self, call: socket.socket, request: bytes, cancelled: threading.Event) -> None:
        reply, error = b"", None
        try:
            if not cancelled.is_set():
                reply = self._handle(request, cancelled)
                if not isinstance(reply, bytes) or len(reply) > frames.LARGEST:
                    raise ValueError(f"A reply must be bytes, and at most {frames.LARGEST:,} of them")
        except BaseException:
            reply, error = b"", traceback.format_exc()
        with call:
            if not cancelled.is_set():
                if error:
                    # The hub must hear of the failure even if this site cannot record it.
                    with suppress(Exception):
                        self._on_notice(Notice("error", error))
                with suppress(OSError):
                    frames.send(call, reply, failed=error is not None)
            frames.hang_up(call)
