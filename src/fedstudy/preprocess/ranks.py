"""Finds the k-th smallest value over all sites, exactly, from counts alone.

Floats are searched in the order of their bits. Each pass counts the values below 16 grid points and
keeps one cell, which fixes four more bits. So the answer does not depend on how rows are dealt to sites.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedstudy.data.records import Floats, Rows
from fedstudy.federation.wire import State

_BITS = 4
_SIGN = np.uint64(1 << 63)
_LOWEST, _HIGHEST = np.uint64(0x000F_FFFF_FFFF_FFFF), np.uint64(0xFFF0_0000_0000_0000)  # the infinities

# From each column's last rank to the [column, rank] ranks wanted, counted from 0.
Ranks = Callable[[Floats], Floats]


def _floats(keys: NDArray[np.uint64]) -> Floats:
    keys = np.clip(keys, _LOWEST, _HIGHEST)
    return np.where(keys >= _SIGN, keys ^ _SIGN, ~keys).view(np.float64)


@dataclass(frozen=True)
class RankPass:
    """The last pass leaves [column, rank] values in the state, under `name`."""

    name: str
    columns: list[int]
    ranks: Ranks
    shift: int

    def summarise(self, state: State, rows: Rows) -> State:
        return self.counted(state, self.ordered(rows))

    def ordered(self, rows: Rows) -> Floats:
        """[column, row]. It is the same in every pass."""
        return np.sort(rows.features.T[self.columns])

    def counted(self, state: State, ordered: Floats) -> State:
        grids = _floats(self._grid(state))
        return {"below": np.stack([np.searchsorted(*column) for column in zip(ordered, grids, strict=True)])}

    def update(self, state: State, sums: State) -> State:
        cells = (sums["below"] <= self._wanted(state)[..., None]).sum(axis=-1, keepdims=True) - 1
        keys = np.take_along_axis(self._grid(state), cells, axis=-1)[..., 0]
        return state | {self.name: keys if self.shift else _floats(keys)}

    def _wanted(self, state: State) -> Floats:
        return self.ranks(np.maximum(state["recorded"][self.columns] - 1, 0))

    def _grid(self, state: State) -> NDArray[np.uint64]:
        keys = state.get(self.name, np.zeros(self._wanted(state).shape, dtype=np.uint64))
        return np.asarray(keys[..., None] + (np.arange(1 << _BITS, dtype=np.uint64) << np.uint64(self.shift)))


def middle(last: Floats) -> Floats:
    return np.column_stack([np.floor(last / 2), np.ceil(last / 2)])


def extreme(last: Floats) -> Floats:
    return np.column_stack([np.zeros_like(last), last])


def rank_search(name: str, columns: list[int], ranks: Ranks) -> list[RankPass]:
    return [RankPass(name, columns, ranks, shift) for shift in range(64 - _BITS, -1, -_BITS)] if columns else []
