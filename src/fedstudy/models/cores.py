"""How many cores a run may use, and trials that run on them side by side."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache

from threadpoolctl import ThreadpoolController

from fedstudy.problems import Problem, StudyError

_MOST = 16  # more would wait for Python's lock
# Not a context variable, for the reason that the device is not.
_asked: list[int | None] = [None]


@contextmanager
def using_jobs(jobs: int | None) -> Iterator[None]:
    if jobs is not None and jobs < 1:
        raise StudyError(Problem("--jobs", f"{jobs} is too few.", "Give 1 or more."))
    _asked.append(jobs)
    try:
        yield
    finally:
        _asked.pop()


def _cores() -> int:
    """Those that this process may use, where the system says."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _libraries() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  Numba multiplies with its BLAS

    return ThreadpoolController()


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


def side_by_side(work: Callable[[int], None], trials: Sequence[int], worth_it: bool) -> None:
    """Each on one thread, so that its rounding owes nothing to the number of cores."""
    jobs = min(_asked[-1] or min(_cores(), _MOST), len(trials)) if worth_it else 1
    waiting = list(trials)

    def take_turns() -> None:
        try:
            for trial in turns:
                work(trial)
        finally:
            # After an error or Ctrl-C, the others take no further trial.
            waiting.clear()

    turns = iter(waiting)
    with _libraries().limit(limits=1, user_api="blas"):
        others = [_pool(jobs - 1).submit(copy_context().run, take_turns) for _ in range(jobs - 1)]
        try:
            take_turns()
        finally:
            wait(others)
        for other in others:
            other.result()
