"""Runs a site in the foreground. Only this process has the handler, so no FLARE process holds data or an error."""

import queue
import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedstudy.problems import Problem, RunError, StudyError
from fedstudy.transport import frames
from fedstudy.transport.certificates import protect_keys
from fedstudy.transport.child import Child, Stop, require_flare, stop_on_signal
from fedstudy.transport.enrolment.site_keys import RENEWAL, Renewer
from fedstudy.transport.folders import Kit, alone, read_kit
from fedstudy.transport.proxy import NoWayError, Proxy, dial, proxy_for
from fedstudy.transport.reaching import knock

# The event is set once nobody waits for the reply. What the handler then returns is dropped.
Handler = Callable[[bytes, threading.Event], bytes]

_HANDLER_GRACE = 10.0
_FALSE_STARTS = 3


@dataclass(frozen=True)
class Notice:
    """A message for the site's staff. An `error` holds the handler's traceback, which may quote patients' values."""

    kind: Literal["connected", "waiting", "renewed", "refused", "error"]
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
    proxy, renewer = proxy_for(kit.host, kit.port), Renewer(kit, lambda text: on_notice(Notice("renewed", text)))

    def by_post(letter: bytes, cancelled: threading.Event) -> bytes:
        return renewer.answer(letter) if letter.startswith(RENEWAL) else handle_post(letter, cancelled)

    busy = Problem(str(folder), "This site is running already.", "Use that one, or stop it first.")
    with (
        alone(kit.flare / "serve.lock", busy),
        stop_on_signal() as stop,
        closing(_Worker(handle, on_notice)) as worker,
        closing(_Worker(by_post, on_notice)) as post,
    ):
        protect_keys(kit.flare)
        known, false_starts = False, 0
        while _await_hub(kit, proxy, known, stop, on_notice):
            known, false_starts = True, false_starts + 1
            if false_starts > _FALSE_STARTS:
                raise RunError(f"The hub answers, but FLARE cannot sign in to it. See {kit.log}.")
            with closing(Child(kit, apart=[threading.get_native_id(), post.thread_id])) as child:
                for kind, text, call in child.reports(stop):
                    if call and kind == "dial":
                        if not _hand_over(kit, proxy, call):
                            false_starts -= 1
                            break
                    elif call:
                        (post if kind == "post" else worker).take(call)
                    elif kind == "refused":
                        on_notice(Notice("refused", text))
                    else:
                        false_starts, way = 0, f", through the proxy at {proxy}" if proxy else ""
                        on_notice(Notice("connected", f"Connected to the hub at {kit.host}:{kit.port}{way}."))


def _hand_over(kit: Kit, proxy: Proxy | None, asker: socket.socket) -> bool:
    """Gives FLARE's process an open connection, so that it needs neither the proxy's password nor a local port."""
    try:
        with asker, dial(kit.host, kit.port, proxy) as line:
            socket.send_fds(asker, [b"."], [line.fileno()])
    except OSError:
        return False
    return True


def _await_hub(kit: Kit, proxy: Proxy | None, known: bool, stop: Stop, on_notice: Callable[[Notice], None]) -> bool:
    said = ""
    while not stop:
        try:
            knock(kit, proxy)
            return not stop
        except NoWayError as fault:
            # A way that has worked before is suffering an outage.
            if fault.remedy and not known:
                raise StudyError(Problem(f"{kit.host}:{kit.port}", fault.cause, fault.remedy)) from None
            if said != (said := fault.cause):
                on_notice(Notice("waiting", f"{said} Waiting for it."))
        # A proxy logs every attempt.
        stop.wait(3 if proxy else 1)
    return False


class _Worker:
    """Hands requests to the handler one at a time, and watches each for being abandoned."""

    def __init__(self, handle: Handler, on_notice: Callable[[Notice], None]) -> None:
        self._handle, self._on_notice = handle, on_notice
        self._queue: queue.SimpleQueue[tuple[socket.socket, bytes, threading.Event] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="handler", daemon=True)
        self._thread.start()
        self.thread_id = self._thread.native_id or 0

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
