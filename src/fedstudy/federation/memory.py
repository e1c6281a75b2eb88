"""What a site keeps between tasks."""

from collections.abc import Callable, Hashable
from typing import TypeVar, cast

T = TypeVar("T")


class Memory:
    def __init__(self) -> None:
        self._slots: dict[str, tuple[Hashable, object]] = {}

    def remember(self, slot: str, key: Hashable, build: Callable[[], T]) -> T:
        """What `build` gives, kept until the slot is asked for another key. Memory so stays flat."""
        if slot not in self._slots or self._slots[slot][0] != key:
            self._slots.pop(slot, None)
            self._slots[slot] = (key, build())
        return cast(T, self._slots[slot][1])
