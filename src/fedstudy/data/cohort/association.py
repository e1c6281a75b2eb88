"""How nearly each column repeats each other, from sums over the rows that record both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints
from fedstudy.data.schema import Column

LEAST_SHARED = 20
ROWS_A_LEVEL = 5  # with fewer, unrelated categories of many levels agree by chance

_CONSTANT = 1e-10  # a variance this small beside the squares that it came from is rounding
_CHUNK_CELLS = 4_000_000


@dataclass(frozen=True)
class Association:
    """Measures the association between every two columns.

    Two categories get Cramér's V over the larger number of levels, so only a relabelling reaches 1.
    A number gets |Pearson's r| with a number, and with the levels' positions in a binary or ordered category.
    """

    columns: Sequence[Column]

    @property
    def cells(self) -> int:
        """How many numbers `sums` gives."""
        return 4 * len(self._lines()) ** 2 + int(self._starts()[-1]) ** 2

    def sums(self, features: Floats, centre: Floats) -> dict[str, NDArray[Any]]:
        """Returns sums that add up over sites that use one `centre`, without which large squares would cancel."""
        lines, categories, starts = self._lines(), self._categories(), self._starts()
        sums = {name: np.zeros((len(lines), len(lines))) for name in ("shared", "sum", "squares", "products")}
        sums["tables"] = np.zeros((starts[-1], starts[-1]))
        step = max(_CHUNK_CELLS // max(len(lines), int(starts[-1]), 1), 1)
        for start in range(0, len(features), step):
            rows = features[start : start + step]
            values = rows[:, lines] - centre[lines]
            recorded = (~np.isnan(values)).astype(np.float64)
            # With no gap, one column stands for all, and only one of the four products is left to make.
            recorded, values = (recorded[:, :1], values) if recorded.all() else (recorded, np.nan_to_num(values))
            sums["shared"] += recorded.T @ recorded
            sums["sum"] += values.T @ recorded
            sums["squares"] += (values**2).T @ recorded
            sums["products"] += values.T @ values

            levels = rows[:, categories] + starts[:-1]
            known = ~np.isnan(levels)
            hot = np.zeros((len(rows), starts[-1]), dtype=np.float32)  # exact for a chunk's counts
            hot[np.nonzero(known)[0], levels[known].astype(np.int64)] = 1
            sums["tables"] += hot.T @ hot
        return sums

    def strengths(self, sums: Mapping[str, NDArray[Any]]) -> tuple[Floats, Floats]:
        """Returns each pair's association from 0 to 1, or 0 if it is unknown, and the rows that it rests on."""
        strength, shared = np.zeros((2, len(self.columns), len(self.columns)))
        lines, categories = np.ix_(self._lines(), self._lines()), np.ix_(self._categories(), self._categories())
        strength[lines], shared[lines] = _pearson(sums), sums["shared"]
        if self._categories():
            strength[categories], shared[categories] = _cramer(sums["tables"], self._starts())
        # Rounded, so that a true duplicate is exactly 1.
        return np.where(shared >= LEAST_SHARED, np.minimum(strength.round(9), 1), 0), shared

    def _lines(self) -> list[int]:
        """Returns the columns that can be correlated. If none is a number, cross-tables serve for them all."""
        if all(column.levels for column in self.columns):
            return []
        return [at for at, column in enumerate(self.columns) if column.ordered or len(column.levels) <= 2]

    def _categories(self) -> list[int]:
        return [at for at, column in enumerate(self.columns) if column.levels]

    def _starts(self) -> Ints:
        return np.cumsum([0, *(len(column.levels) for column in self.columns if column.levels)])


def _pearson(sums: Mapping[str, NDArray[Any]]) -> Floats:
    total, means = sums["sum"], sums["sum"] / np.maximum(sums["shared"], 1)
    squares = sums["squares"] - total * means
    spread = np.sqrt(np.where(squares > _CONSTANT * sums["squares"], squares, 0))
    return _ratio(np.abs(sums["products"] - total * means.T), spread * spread.T)


def _cramer(tables: Floats, starts: Ints) -> tuple[Floats, Floats]:
    """Returns Cramér's V and the shared rows for each pair.

    `tables` holds every pair's cross-table as one block. Levels that a pair's rows lack do not count.
    """
    firsts = starts[:-1]
    margins = np.add.reduceat(tables, firsts, axis=1)  # [level, the other column]
    shared = np.add.reduceat(margins, firsts, axis=0)
    seen = np.add.reduceat((margins > 0).astype(np.float64), firsts, axis=0)
    by_cell = np.repeat(margins, np.diff(starts), axis=1)
    terms = _ratio(tables**2, by_cell * by_cell.T)
    phi_squared = np.add.reduceat(np.add.reduceat(terms, firsts, axis=1), firsts, axis=0) - 1
    levels = np.maximum(seen, seen.T)
    strength = np.sqrt(_ratio(np.maximum(phi_squared, 0), levels - 1))
    return np.where(shared >= ROWS_A_LEVEL * levels, strength, 0), shared


def _ratio(top: Floats, bottom: Floats) -> Floats:
    ratio: Floats = np.divide(top, bottom, out=np.zeros(top.shape), where=bottom > 0)
    return ratio
