"""The queue in which runs wait for a hub. A place is a locked file, so the system frees it if its holder dies."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedstudy.transport import Hub

_LOOK_EVERY = 0.25  # seconds


def is_held(lock: Path) -> bool:
    try:
        with FileLock(lock, timeout=0):
            return False
    except Timeout:
        return True


@contextmanager
def turn(hub: Hub, waiting: Callable[[int], None]) -> Iterator[None]:
    """Enters once all who came earlier have left. `waiting` is often told how many those are, and may raise."""
    folder = hub.flare / "queue"
    door = FileLock(folder / "door.lock")

    def taken() -> list[int]:
        places = {int(path.stem): path for path in folder.glob("*.place")}
        for number in [number for number, path in places.items() if not is_held(path)]:
            places.pop(number).unlink(missing_ok=True)
        return list(places)

    with door:
        own = max(taken(), default=0) + 1
        (place := FileLock(folder / f"{own}.place")).acquire()
    try:
        while True:
            with door:
                ahead = sum(number < own for number in taken())
            if not ahead:
                break
            waiting(ahead)
            time.sleep(_LOOK_EVERY)
        yield
    finally:
        with door:
            place.release()
