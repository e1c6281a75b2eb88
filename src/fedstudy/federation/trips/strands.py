"""Runs independent pieces of the coordinator's work so that they share their round trips.

Each piece is a strand, which is ordinary code on a thread of its own. Only one strand runs at a time, until it waits
for the sites. When all of them wait, what they have asked goes out as one bundle to each site. So they need no locks,
and together they take as many round trips as the longest would alone.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from fedstudy.federation.task import Federation
from fedstudy.federation.trips.bundle import bundled, unbundled

T = TypeVar("T")
U = TypeVar("U")


class Line(Protocol):
    def exchange(self, requests: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
        """Yields each site's reply as it arrives."""


def together(federation: Federation | None, works: Iterable[Callable[[], T]], at_once: int | None = None) -> list[T]:
    """Returns the result of each piece of work. None may need another's, except through `one_at_a_time`.

    At real sites they share their round trips, up to `at_once` of them, and if one raises, the others are stopped.
    In a simulation, or with no federation, they run in order.
    """
    if federation is None or federation.simulated or at_once == 1 or len(works := list(works)) < 2:
        return [work() for work in works]
    parent = _running.get()
    scheduler, own = parent.scheduler if parent else _Scheduler(), list[_Strand]()
    wait, path = (parent.wait, parent.path) if parent else (scheduler.run, "")

    def has_failed() -> bool:
        return any(strand.error for strand in own)

    def live() -> int:
        return sum(not strand.done for strand in own)

    try:
        for at, work in enumerate(works):
            if at_once:
                wait(lambda: has_failed() or live() < at_once)
            if not has_failed():
                own.append(_Strand(scheduler, work, f"{path}/{at or ''}"))
        wait(lambda: has_failed() or not live())
    finally:
        for strand in own:
            strand.stop()
        if not parent:
            scheduler.close()
    for strand in own:
        if strand.error:
            raise strand.error
    return [strand.result for strand in own]


def both(federation: Federation, first: Callable[[], T], second: Callable[[], U]) -> tuple[T, U]:
    """Does two pieces of work `together`, whose results differ in kind."""
    works: list[Callable[[], Any]] = [first, second]
    one, other = together(federation, works)
    return one, other


def one_at_a_time(*name: Hashable) -> AbstractContextManager[None]:
    """Makes a strand wait while another is in a block of this name, as when both need the same fit."""
    return taking(name, 1)


@contextmanager
def taking(name: Hashable, share: float) -> Iterator[None]:
    """Makes a strand wait until there is room for its share of something, such as memory. Do not nest one name."""
    if not (strand := _running.get()):
        yield
        return
    taken = strand.scheduler.taken.setdefault(name, [])
    strand.wait(lambda: not taken or sum(taken) + share <= 1)
    taken.append(share)
    try:
        yield
    finally:
        taken.remove(share)


def exchange(line: Line, requests: Mapping[str, bytes]) -> Generator[tuple[str, bytes]]:
    """Yields each site's reply as it arrives. A strand's requests go with the next shared round trip."""
    if not requests:
        return
    if not (strand := _running.get()):
        yield from line.exchange(requests)
        return
    # A first strand carries on in its parent's lane, where the sites still have its rows at hand.
    post, scheduler = _Post(line, strand.path.rstrip("/"), requests), strand.scheduler
    scheduler.posts.append(post)
    try:
        for _ in requests:
            strand.wait(lambda: bool(post.replies))
            yield post.replies.popleft()
    finally:
        if post in scheduler.posts:
            scheduler.posts.remove(post)


@dataclass(eq=False)
class _Post:
    """What one strand asks of the sites."""

    line: Line
    lane: str
    requests: Mapping[str, bytes]
    replies: deque[tuple[str, bytes]] = field(default_factory=deque)


class _Scheduler:
    """Gives the strands their turns. It alone uses the line, on the thread that first called `together`."""

    def __init__(self) -> None:
        self.strands, self.posts = list[_Strand](), list[_Post]()
        self.taken: dict[Hashable, list[float]] = {}
        self._trips = self._deliveries()

    def run(self, until: Callable[[], bool]) -> None:
        while not until():
            if ready := next((strand for strand in self.strands if strand.is_ready()), None):
                ready.resume()
            else:
                next(self._trips)

    def close(self) -> None:
        """Cancels what the sites are still working on."""
        self._trips.close()

    def _deliveries(self) -> Generator[None]:
        """Makes one round trip after another, and pauses at each site's reply so that few are held at once."""
        while True:
            posts, self.posts = {post.lane: post for post in self.posts}, []
            assert posts, "Every strand waits for another."
            parts: dict[str, dict[str, bytes]] = {}
            for lane, post in posts.items():
                for site, request in post.requests.items():
                    parts.setdefault(site, {})[lane] = request
            line = next(iter(posts.values())).line
            requests = {site: own[""] if own.keys() == {""} else bundled(own) for site, own in parts.items()}
            with closing(exchange(line, requests)) as replies:
                for site, reply in replies:
                    # A site that cannot open a bundle gives one refusal, which then goes to all its strands.
                    answers = unbundled(reply)
                    for lane in parts[site]:
                        posts[lane].replies.append((site, answers.get(lane, reply)))
                    yield


class _Stopped(BaseException):
    """Unwinds a strand whose result nobody waits for."""


class _Strand:
    result: Any

    def __init__(self, scheduler: _Scheduler, work: Callable[[], object], path: str) -> None:
        self.scheduler, self.path, self.done, self._stopped = scheduler, path, False, False
        self.error: BaseException | None = None
        self.is_ready: Callable[[], bool] = lambda: True
        self._turn, self._resting = threading.Semaphore(0), threading.Event()
        self._resting.set()
        threading.Thread(target=copy_context().run, args=(self._live, work), name="strand", daemon=True).start()
        scheduler.strands.append(self)

    def resume(self) -> None:
        """Lets it run until it waits again, or ends."""
        self._resting.clear()
        self._turn.release()
        self._resting.wait()

    def wait(self, until: Callable[[], bool]) -> None:
        if until():
            return
        if not self._stopped:
            self.is_ready = until
            self._resting.set()
            self._turn.acquire()
        if self._stopped:
            raise _Stopped

    def stop(self) -> None:
        self._stopped = True
        # After Ctrl-C it may still be having its turn.
        self._resting.wait()
        if not self.done:
            self.resume()

    def _live(self, work: Callable[[], object]) -> None:
        self._turn.acquire()
        _running.set(self)
        try:
            self.result = None if self._stopped else work()
        except _Stopped:
            pass
        except BaseException as error:
            self.error = error
        finally:
            self.done = True
            self.scheduler.strands.remove(self)
            self._resting.set()


_running: ContextVar[_Strand | None] = ContextVar("strand", default=None)
