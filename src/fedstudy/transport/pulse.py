"""Tells a site that works from one that hangs, by the processor time that it uses.

The FLARE process measures its parent from outside, so this holds when the parent is stopped, and during a long call
that lets no other thread run.
"""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

_WINDOW = 5.0  # seconds
# The share of one core. Threads that only wake to look at a lock use less.
_LEAST = 0.01


class Pulse:
    def __init__(self, process: int, apart: Collection[int] = ()) -> None:
        """`apart` are the ids of that process's threads which do no work for a run."""
        self._process, self._apart = process, apart
        self._mark: tuple[float, float] | None = None  # a time, and the processor time that was used by then
        self._idle = False
        self._waiting: list[bool] = []  # at each look in this window, whether a thread wanted the processor

    def is_idle(self) -> bool:
        """Whether the process did next to nothing in the last whole window since this was first asked."""
        now = time.monotonic()
        self._waiting.append(self._wants_processor())
        if self._mark is None:
            self._mark = now, self._used()
        elif (passed := now - self._mark[0]) >= _WINDOW:
            # On an overloaded machine, a busy site gets little time but is nearly always waiting for more.
            used, starved = self._used(), sum(self._waiting) > len(self._waiting) / 2
            self._idle = not starved and abs(used - self._mark[1]) < _LEAST * passed
            self._mark, self._waiting = (now, used), []
        return self._idle

    def _wants_processor(self) -> bool:
        with suppress(OSError):
            for thread in Path(f"/proc/{self._process}/task").iterdir():
                state = (thread / "stat").read_bytes().rpartition(b") ")[2][:1]
                if state == b"R" and int(thread.name) not in self._apart:
                    return True
        return False

    def _used(self) -> float:
        """Returns the seconds that the process and its helper processes have used."""
        import psutil

        used = 0.0
        with suppress(psutil.Error):
            site = psutil.Process(self._process)
            used -= sum(one.user_time + one.system_time for one in site.threads() if one.id in self._apart)
            for member in (one for one in [site, *site.children(recursive=True)] if one.pid != os.getpid()):
                with suppress(psutil.Error):
                    used += sum(member.cpu_times()[:4])
        return used
