"""How many cores a run may use, and trials that run on them side by side."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from functools import cache
from typing import cast

from threadpoolctl import ThreadpoolController

from fedstudy.problems import Problem, StudyError

_MOST = 16  # more threads would only wait for Python's lock
# This is no context variable, because a site answers on another thread than the one that was told.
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
    """Returns how many cores this process may use. Only Linux can say so, and elsewhere all of them count."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _libraries() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  Numba multiplies with its BLAS

    return ThreadpoolController()


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


def one_blas_thread() -> AbstractContextManager[object]:
    """Keeps each matrix product on one thread, so that its rounding does not depend on the number of cores."""
    return cast(AbstractContextManager[object], _libraries().limit(limits=1, user_api="blas"))


def side_by_side(work: Callable[[int], None], trials: Sequence[int], worth_it: bool) -> None:
    """Does the work of each trial on one thread, and several trials at once if that is `worth_it`."""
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
    with one_blas_thread():
        others = [_pool(jobs - 1).submit(copy_context().run, take_turns) for _ in range(jobs - 1)]
        try:
            take_turns()
        finally:
            wait(others)
        for other in others:
            other.result()
