"""Counts and figures of many columns at once, in blocks that suit both wide tables and long ones."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, first_rows, ratio

_BLOCK_CELLS, _TILE_CELLS = 2**16, 2**12
_LONG = 2_000  # rows
_LEAST_TURNED = 8  # columns, which share a line of the processor's cache
_TURNED_CELLS = 2**19  # more columns where they are short, since a row is fetched quicker in long stretches


def column_blocks(
    table: Floats, places: Sequence[int] | Ints, rows: Ints | None = None
) -> Iterator[tuple[slice, Floats]]:
    """Yields these columns of [row, column] as new arrays [column, row], each with its part of `places`."""
    wanted, count = np.asarray(places, np.int64), len(table if rows is None else rows)
    step = max(_BLOCK_CELLS // max(count, 1), 1)
    at_once = step * max(-(-_LEAST_TURNED // step), _TURNED_CELLS // (step * max(count, 1)))
    for start in range(0, len(wanted), at_once):
        some = wanted[start : start + at_once]
        # A slice is read several times quicker than a list of columns.
        columns = slice(some[0], some[-1] + 1) if (np.diff(some) == 1).all() else some
        turned, tile = np.empty((len(some), count)), max(_TILE_CELLS // len(some), 128)
        for part in (slice(top, top + tile) for top in range(0, count, tile)):
            own = part if rows is None else rows[part] if isinstance(columns, slice) else rows[part, None]
            turned[:, part] = table[own, columns].T
        for first in range(0, len(some), step):
            block = turned[first : first + step]
            yield slice(start + first, start + first + len(block)), block


class Rising(NamedTuple):
    """Each column's values in order, followed by its gaps."""

    values: Floats  # [column, row]
    counts: Ints  # of recorded values

    @classmethod
    def of(cls, block: Floats) -> Self:
        return cls(np.sort(block, axis=1), block.shape[1] - counted(np.isnan(block)))

    def at(self, ranks: Ints) -> Floats:
        """Returns the values at these ranks [column, rank], or NaN for a column that has none."""
        if not self.values.size:
            return np.full(ranks.shape, np.nan)
        return np.take_along_axis(self.values, np.maximum(ranks, 0), axis=1)

    def quantiles(self, shares: Sequence[float]) -> Floats:
        """Returns [column, share], as `np.quantile` does."""
        ranks = np.outer(self.counts - 1, shares)
        low, high = (self.at(each.astype(np.int64)) for each in (np.floor(ranks), np.ceil(ranks)))
        part = ranks % 1
        return np.where(part < 0.5, low + (high - low) * part, high - (high - low) * (1 - part))

    def means_and_sds(self, less: int = 0) -> tuple[Floats, Floats]:
        """The variance is over the number of values `less` this."""
        total = np.sum if (self.counts == self.values.shape[1]).all() else np.nansum
        means = ratio(total(self.values, axis=1), self.counts)
        return means, np.sqrt(ratio(total((self.values - means[:, None]) ** 2, axis=1), self.counts - less))

    def commonest(self) -> Floats:
        """Returns each column's commonest value, and the least if several are."""
        columns, rows = self.values.shape
        tied = np.zeros((columns, rows + 1), bool)
        np.equal(self.values[:, 1:], self.values[:, :-1], out=tied[:, 1:rows])
        starts, ends = np.flatnonzero(tied[:, 1:] != tied[:, :-1]).reshape(-1, 2).T
        best = np.full(columns, rows - 1)
        np.maximum.at(best, starts // rows, (ends - starts + 1) * rows - 1 - starts % rows)
        return self.at(rows - 1 - best[:, None] % max(rows, 1))[:, 0]


def counted(marked: Mask, firsts: Ints | None = None) -> Ints:
    """Counts the marked rows of each column in [column, row] or, given where each patient's begin, the patients."""
    if firsts is not None and len(firsts) < marked.shape[1]:
        marked = np.logical_or.reduceat(marked, firsts, axis=1)
    if marked.shape[1] < _LONG:
        return np.asarray(marked.sum(axis=1, dtype=np.int16), np.int64)
    # Without an axis, counting is many times quicker.
    return np.fromiter(map(np.count_nonzero, marked), np.int64, len(marked))


class Variety(NamedTuple):
    """By number column: its commonest value, and counts of patients."""

    usual: Floats
    having: Ints  # the usual value
    away: Ints  # with another
    lacking: Ints  # with a gap
    people: Ints  # with any value


def variety_of(features: Floats, places: Sequence[int], patients: Ints, rows: Ints | None = None) -> Variety:
    """Counts among these `rows`, or among all. A patient's rows must lie together."""
    firsts = first_rows(patients if rows is None else patients[rows])
    usual, counts = np.empty(len(places)), np.empty((4, len(places)), np.int64)
    for own, block in column_blocks(features, places, rows):
        usual[own] = Rising.of(block).commonest()
        gaps, having = np.isnan(block), block == usual[own, None]
        counts[:, own] = [counted(marked, firsts) for marked in (having, ~(having | gaps), gaps, ~gaps)]
    return Variety(usual, *counts)


def cell_counts(
    features: Floats, levels: Ints, patients: Ints, rows: Ints | None = None, homes: Ints | None = None
) -> Ints:
    """Counts [(records, patients), cell]. A column's cells are its `levels`, or one for a number, and then its gaps.

    `homes` gives the cell that each counts as, which must be of its own column.
    """
    widths, patients = np.maximum(levels, 1), patients if rows is None else patients[rows]
    starts, firsts = np.cumsum([0, *(widths + 1)]), first_rows(patients)
    counts, repeats = np.zeros((2, starts[-1]), np.int64), len(firsts) < len(patients)
    for own, block in column_blocks(features, range(len(levels)), rows):
        begins, (first, end) = starts[own], starts[[own.start, own.stop]]
        gaps = np.isnan(block)
        if not levels[own].any() and (homes is None or (homes[first:end] == np.arange(first, end)).all()):
            for offset, marked in enumerate((~gaps, gaps)):
                counts[0, begins + offset] = counted(marked)
                counts[1, begins + offset] = counted(marked, firsts)
            continue
        block[levels[own] == 0] = 0
        cells = np.where(gaps, widths[own, None], block).astype(np.int64) + begins[:, None]
        cells = (cells if homes is None else homes[cells]) - first
        counts[:, first:end] = np.bincount(cells.ravel(), minlength=end - first)
        if repeats:
            pairs = np.sort(patients * (end - first) + cells, axis=1)
            distinct = pairs[np.diff(pairs, prepend=-1) > 0]
            counts[1, first:end] = np.bincount(distinct % (end - first), minlength=end - first)
    return counts
