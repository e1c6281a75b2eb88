"""Whether a site is running and connected, for another program to see."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

_RUNNING, _CONNECTED = ".running", ".connected"

Presence = Literal["stopped", "waiting", "connected"]


def presence(kit: Path) -> Presence:
    # The system frees a lock when its holder dies, so a site that was killed does not seem to run.
    try:
        with FileLock(kit / _RUNNING, timeout=0.2):
            return "stopped"
    except Timeout:
        return "connected" if (kit / _CONNECTED).exists() else "waiting"


@contextmanager
def announced(kit: Path) -> Iterator[Callable[[bool], None]]:
    """Yields the function by which the running site says whether it is connected."""
    lock = FileLock(kit / _RUNNING, thread_local=False)
    with ExitStack() as held:

        def announce(connected: bool) -> None:
            if connected:
                (kit / _CONNECTED).touch()
            else:
                (kit / _CONNECTED).unlink(missing_ok=True)
            # It is taken only now, since a second start of the same site is refused before it says anything.
            if not lock.is_locked:
                held.enter_context(lock)

        yield announce
