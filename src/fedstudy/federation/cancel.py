"""Lets a long task notice that nobody waits for its reply any more."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fedstudy.federation.failure import RefusedError

_cancelled: ContextVar[Callable[[], bool]] = ContextVar("cancelled", default=lambda: False)


@contextmanager
def cancellable(cancelled: Callable[[], bool]) -> Iterator[None]:
    """Makes `stop_if_cancelled` ask this function, for the length of the block."""
    token = _cancelled.set(cancelled)
    try:
        yield
    finally:
        _cancelled.reset(token)


def stop_if_cancelled() -> None:
    if _cancelled.get()():
        raise RefusedError("cancelled")
