"""Keeps what several tasks need, so that it is worked out once."""

from collections.abc import Callable, Hashable
from typing import TypeVar, cast

T = TypeVar("T")


class Memory:
    """Keeps one result in each slot, so that memory does not grow."""

    def __init__(self) -> None:
        self._slots: dict[str, tuple[Hashable, object]] = {}

    def remember(self, slot: str, key: Hashable, build: Callable[[], T]) -> T:
        """Returns what `build` gives, which is kept until the slot is asked for another key."""
        kept = self._slots.get(slot)
        if kept is None or kept[0] != key:
            # The earlier result is let go first, since it may be large.
            del kept
            self._slots.pop(slot, None)
            kept = self._slots[slot] = key, build()
        return cast(T, kept[1])
