"""The two ends of the relay, which run inside the FLARE processes.

The hub sends a request in pieces, then asks for the reply's pieces, and the site answers each message. So neither
process holds more than a piece for each site, and a site sends nothing unasked. While its handler works, the site
answers with an empty piece each second, and likewise while it is too busy to take a piece in. That tells a busy site
from a dead one. An empty piece also says whether the site is using its processor, which tells it from one that hangs.

Each piece costs a round trip, so on a line that carries them quickly the pieces of a large message grow.

Beside a run's call, a site takes one call by post. Proposals and decisions travel so, and never wait for a run.
"""

import enum
import os
import secrets
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedstudy.transport import frames
from fedstudy.transport.child import report
from fedstudy.transport.pulse import Pulse

PIECE = 2**20
# A piece doubles so often at most, and all sites' pieces together stay under _ALL_PIECES once they have grown.
DOUBLINGS, _ALL_PIECES = 3, 64 * PIECE
# Seconds of silence after which the other side counts as gone.
SILENCE = 20.0

_LABEL = struct.Struct("!16sB")  # which call a piece belongs to, and its steps
_SIZE_BITS = 4  # the bits of the steps from here up say how often the answer's piece may be doubled
# An answer's first byte: the piece was taken, the reply ends here, or the piece is still being taken.
_MORE, _END, _BUSY = b"+", b".", b"~"
# What a site that does no work says in place of an empty answer.
_IDLE = {_MORE: b"z", _BUSY: b"Z"}
_MEANT = {idle: plain for plain, idle in _IDLE.items()}


class _Step(enum.IntFlag):
    OPEN = 1
    LISTEN = 2
    DROP = 4
    POST = 8


class HubRelay:
    """The hub's end. `ask` takes a piece to a site, and returns its answer if one comes.

    `refresh` is called before anyone is told who is online.
    """

    def __init__(self, ask: Callable[[str, bytes], bytes | None], refresh: Callable[[], None] = lambda: None) -> None:
        self._ask, self._refresh = ask, refresh
        self._idle: dict[socket.socket, float] = {}  # since when a call's site has done no work on it
        self._heard: dict[str, float] = {}
        self._runs: dict[tuple[str, bool], socket.socket] = {}  # each site's newest call, and its newest by post

    def heard(self, site: str) -> None:
        self._heard[site] = time.monotonic()

    def lost(self, site: str) -> None:
        self._heard.pop(site, None)
        # Its call would otherwise wait out the silence, even if the site is back by then.
        for by_post in (False, True):
            if run := self._runs.get((site, by_post)):
                frames.hang_up(run)

    def listen(self, flare: Path) -> None:
        listener = socket.socket(socket.AF_UNIX)
        with frames.hub_address(flare) as address:
            listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._serve, args=[listener.accept()[0]], daemon=True).start()

    def _serve(self, run: socket.socket) -> None:
        with run, suppress(OSError):
            if (address := frames.receive_json(run)) is None:
                frames.send_json(run, self._online())
                return
            site, by_post = address
            call, lane, self._runs[site, by_post] = secrets.token_bytes(16), _Step(_Step.POST * by_post), run
            try:
                self._carry(run, site, call, lane)
            except OSError:
                frames.hang_up(run)
                self._ask(site, _LABEL.pack(call, lane | _Step.DROP))
            finally:
                self._idle.pop(run, None)

    def _online(self) -> dict[str, float]:
        """Returns each site that is online, with the seconds for which it has left a run's call untouched."""
        self._refresh()
        now, idle = time.monotonic(), self._idle.copy()
        since = {site: idle[run] for (site, by_post), run in self._runs.copy().items() if run in idle and not by_post}
        return {site: now - since.get(site, now) for site, when in self._heard.copy().items() if when > now - SILENCE}

    def _carry(self, run: socket.socket, site: str, call: bytes, lane: _Step) -> None:
        _, left = frames.receive_head(run)
        piece, steps, busy = frames.HEAD.pack(False, left), _Step.OPEN, False
        head, passed = b"", 0  # of the reply
        gone, doublings = select.poll(), 0
        gone.register(run, select.POLLRDHUP)
        while not gone.poll(0):
            size = 0 if busy else min(left, PIECE << doublings)
            piece, left = piece + frames.receive_exactly(run, size), left - size
            steps, began = lane | (steps if left else steps | _Step.LISTEN), time.monotonic()
            answer = self._ask(site, _LABEL.pack(call, int(steps) | doublings << _SIZE_BITS) + piece)
            doublings = self._grown(doublings, max(size, len(answer or b"")), time.monotonic() - began)
            # A call that the run has given up says nothing about a site that has come back since.
            if gone.poll(0):
                break
            if (answer := answer or b"") in _MEANT:
                answer = _MEANT[answer]
                self._idle.setdefault(run, time.monotonic())
            else:
                self._idle.pop(run, None)
            head, passed = head + answer[1 : 1 + frames.HEAD.size - len(head)], passed + len(answer) - 1
            # A reply ends short when its site is killed. FLARE's process lives a moment longer.
            if not answer or (answer[:1] == _END and not frames.is_whole(head, passed)):
                self.lost(site)
                break
            # On a slow line, heartbeats queue behind pieces.
            self.heard(site)
            # The run reads only after it has sent, so passing on an early reply would block both for ever.
            if answer not in (_MORE, _BUSY) and (left or answer[:1] not in (_MORE, _END)):
                break
            if len(answer) > 1:
                run.sendall(memoryview(answer)[1:])
            if answer[:1] == _END:
                return
            piece, steps, busy = b"", _Step(0), answer == _BUSY
        raise ConnectionError("The run or the site has gone")

    def _grown(self, doublings: int, size: int, seconds: float) -> int:
        """Returns the next piece's doublings, after one of this size. No piece may come near to the time of silence."""
        if seconds > SILENCE / 5:
            return 0
        has_room = doublings < DOUBLINGS and 2 * (PIECE << doublings) * len(self._heard) <= _ALL_PIECES
        return doublings + (has_room and size >= PIECE << doublings and seconds < SILENCE / 20)


@dataclass
class _Call:
    label: bytes
    end: socket.socket
    pulse: Pulse
    unsent: bytes | memoryview = b""

    def takes(self, piece: memoryview) -> bool:
        """Whether the site has now taken all that it was sent. Gives up after an idle second."""
        if piece and self.unsent:
            raise ConnectionError("The hub did not wait")
        self.unsent = piece or self.unsent
        room = select.poll()
        room.register(self.end, select.POLLOUT)
        while self.unsent and room.poll(1000):
            self.unsent = self.unsent[self.end.send(self.unsent, socket.MSG_DONTWAIT) :]
        return not self.unsent


class SiteRelay:
    """The site's end. It has one call at a time of each kind, and a new one ends the last."""

    def __init__(self, parent: socket.socket, apart: Collection[int] = ()) -> None:
        self._parent, self._apart = parent, apart
        self._lock = threading.Lock()
        self._calls: dict[bool, _Call] = {}  # by whether it came by post

    def answer(self, message: bytes) -> bytes:
        """Returns the answer to one of the hub's pieces, which is empty if the call is not open."""
        try:
            label, steps = _LABEL.unpack_from(message)
            call = self._find(label, steps)
            if steps & _Step.DROP:
                frames.hang_up(call.end)
                return b""
            if not call.takes(memoryview(message)[_LABEL.size :]):
                answer = _BUSY
            elif steps & _Step.LISTEN:
                answer = _gather(call.end, PIECE << min(steps >> _SIZE_BITS, DOUBLINGS))
            else:
                return _MORE
            return _IDLE[answer] if answer in _IDLE and not steps & _Step.POST and call.pulse.is_idle() else answer
        except (OSError, struct.error):
            return b""

    def _find(self, label: bytes, steps: int) -> _Call:
        by_post = bool(steps & _Step.POST)
        with self._lock:
            if steps & _Step.OPEN:
                if by_post in self._calls:
                    # Not closed, since another thread may be reading it.
                    frames.hang_up(self._calls[by_post].end)
                ours, theirs = socket.socketpair()
                with theirs:
                    report(self._parent, "post" if by_post else "call", call=theirs)
                self._calls[by_post] = _Call(label, ours, Pulse(os.getppid(), self._apart))
            if by_post not in self._calls or self._calls[by_post].label != label:
                raise ConnectionError("A newer call has ended this one")
            return self._calls[by_post]


def _gather(end: socket.socket, room: int) -> bytes:
    """Returns the next piece of the reply, or as much of it as comes within a second."""
    ready = select.poll()
    ready.register(end, select.POLLIN)
    parts = [_MORE]
    while room and ready.poll(1000):
        parts.append(end.recv(min(room, PIECE)))
        if not parts[-1]:
            parts[0] = _END
            break
        room -= len(parts[-1])
    return b"".join(parts)
