"""How many cores a run may use, and work that runs on them side by side.

No number may depend on the cores. So work is cut into the same pieces on any machine, each piece stays on one thread,
and the results come back in the pieces' order.
"""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from typing import Any, TypeVar, cast

from threadpoolctl import ThreadpoolController

from fedstudy.problems import Problem, StudyError

Piece = TypeVar("Piece")
Done = TypeVar("Done")

LARGE = 200_000  # rows times columns, from which most work is in compiled code, and so threads are worth it
VARIABLE = "FEDSTUDY_JOBS"
_MOST = 16  # more threads would only wait for Python's lock
# This is no context variable, because a site answers on another thread than the one that was told.
_asked: list[int] = []


@contextmanager
def using_jobs(jobs: int | None) -> Iterator[None]:
    if jobs is not None and jobs < 1:
        raise StudyError(Problem("--jobs", f"{jobs} is too few.", "Give 1 or more."))
    _asked.append(jobs or _usual())
    try:
        with one_blas_thread():
            yield
    finally:
        _asked.pop()


def job_count() -> int:
    return _asked[-1] if _asked else _usual()


def _usual() -> int:
    if text := os.environ.get(VARIABLE, "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise StudyError(Problem(VARIABLE, f'"{text}" is not a number of cores.', "Give 1 or more, or unset it."))
        return int(text)
    # Only Linux can say which cores this process may use, and elsewhere all of them count.
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, _MOST)


@functools.cache
def _libraries() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  Numba multiplies with its BLAS

    return ThreadpoolController()


def one_blas_thread() -> AbstractContextManager[object]:
    """Keeps each matrix product on one thread, so that its rounding does not depend on the number of cores."""
    return cast(AbstractContextManager[object], _libraries().limit(limits=1, user_api="blas"))


class cached_property(functools.cached_property[Done]):  # noqa: TID251
    """Python 3.11 holds one lock for all instances while it works out the value, so threads would take turns.

    A strand that waited for the sites in there would block the others for good.
    """

    def __init__(self, work: Callable[[Any], Done]) -> None:
        super().__init__(work)
        self.lock = nullcontext()


class _Lent:
    """Counts the cores that are in use beside the main thread's, so that nested work shares them."""

    def __init__(self) -> None:
        self._lock, self._count = threading.Lock(), 0
        self.elsewhere = 0  # the cores that the run's other processes have

    def borrow(self) -> bool:
        with self._lock:
            is_free = self._count + self.elsewhere + 1 < job_count()
            self._count += is_free
            return is_free

    def add(self, cores: int) -> None:
        with self._lock:
            self._count += cores


lent = _Lent()
_threads = ThreadPoolExecutor(1_024, "fedstudy")  # it starts a thread only when none is idle


def side_by_side(work: Callable[[Piece], Done], pieces: Sequence[Piece], worth_it: bool = True) -> list[Done]:
    """Does each piece of work, and several at once if that is `worth_it` and cores are free. It may be nested."""
    if not worth_it or len(pieces) < 2:
        return list(map(work, pieces))
    waiting, done, others = deque(enumerate(pieces)), dict[int, Done](), list[Future[None]]()

    def take_turns(before_each: Callable[[], None] = lambda: None) -> None:
        try:
            while turn := _next(waiting):
                before_each()
                done[turn[0]] = work(turn[1])
        finally:
            # After an error or Ctrl-C, the others take no further piece.
            waiting.clear()

    def help_out() -> None:
        try:
            take_turns()
        finally:
            lent.add(-1)

    def call_for_help() -> None:
        for _ in range(len(waiting)):
            if not lent.borrow():
                return
            others.append(_threads.submit(copy_context().run, help_out))

    try:
        take_turns(call_for_help)
    finally:
        # While this thread waits, its core is free for the work inside the others' pieces.
        lent.add(-1)
        try:
            wait(others)
        finally:
            lent.add(1)
    for other in others:
        other.result()
    return [done[at] for at in range(len(pieces))]


def _next(waiting: deque[Piece]) -> Piece | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None
