"""Puts scored rows into the cells of `Counts`, and keeps what each row added."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from fedstudy.arrays import Floats, Ints
from fedstudy.cores import cached_property
from fedstudy.outcomes.counts import Counts, Crowd, Entries, Layout, Scored, shared_bins

if TYPE_CHECKING:
    from scipy.sparse import csc_array, csr_array


@dataclass(frozen=True)
class Marks:
    """The amounts that each scored row adds to the cells of `Counts`. These never leave the site."""

    places: Ints  # [row, mark]: one in the confusion matrix, one for each total, then those in the histograms
    amounts: Floats  # [row, mark]
    layout: Layout
    grid: Floats
    bundles: Ints | None = None  # [row]: to be recounted, the rows of one bundle are added up as one

    @classmethod
    def of(
        cls,
        layout: Layout,
        scored: Scored,
        bins: int | None = None,
        shared: bool = False,
        crowd: Crowd | None = None,
        odds: Floats | None = None,
        entries: Entries | None = None,
    ) -> Self:
        """Marks the rows. Each distinct score is a bin unless `bins` merges them, on the `shared` grid if asked.

        `odds` [curve, row] are binned in place of the rows' own scores. `entries` saves finding those again.
        """
        rows, entries = len(scored.labels), entries or layout.entries(scored)
        odds = layout.curve_scores(scored) if odds is None else odds
        if crowd and bins != 0:
            odds = np.array([crowd.merged(scores) for scores in odds])
        if shared and bins is not None:
            binned, grid = bins_of(layout, odds, bins), layout.shared_grid(bins)
        else:
            binned, grid = _by_rank(odds, bins or max(rows, 1))
        first, curves = 1 + len(entries.totals), len(odds)
        marks = first + len(entries.sides) * curves * bool(grid.size)
        places, amounts = np.empty((rows, marks), dtype=np.int64), np.ones((rows, marks))
        places[:, 0] = scored.labels * len(layout.strata) + entries.called
        places[:, 1:first] = np.arange(len(layout.strata) ** 2, layout.sums)
        amounts[:, 1:first] = np.transpose(entries.totals)
        if grid.size:
            cells = layout.sums + (entries.sides * curves + np.arange(curves)[:, None]) * grid.shape[1] + binned
            places[:, first:], amounts[:, first:] = np.concatenate(cells).T, np.concatenate(entries.weights).T
        return cls(places, amounts, layout, grid)

    def in_cells(self, edges: Ints) -> Self:
        """Merges bins into cells that begin at `edges` [curve, cell], and drops the telling totals.

        The cells' scores are left at 0, for whoever chose the edges to fill in.
        """
        layout, first = self.layout, 1 + len(self.layout.totals)
        histogram, bins = np.divmod(self.places[:, first:] - layout.sums, self.grid.shape[1])
        each = enumerate(bins.T)
        cells = np.column_stack([np.searchsorted(edges[at % len(edges)], own, "right") - 1 for at, own in each])
        places, amounts = self.places.copy(), self.amounts.copy()
        places[:, first:] = layout.sums + histogram * edges.shape[1] + np.maximum(cells, 0)
        amounts[:, [1 + layout.totals.index(name) for name in layout.telling]] = 0
        # A row that lies before the first edge counts nowhere.
        amounts *= (cells >= 0).all(axis=1, keepdims=True)
        return replace(self, places=places, amounts=amounts, grid=np.zeros(edges.shape))

    def of_confusion(self) -> Self:
        """Keeps only the marks in the confusion matrix, which are quick to recount. The totals are left at 0."""
        return replace(self, places=self.places[:, :1], amounts=self.amounts[:, :1], grid=self.grid[:, :0])

    @property
    def cells(self) -> int:
        return self.layout.sums + 2 * self.grid.size

    def count(self) -> Counts:
        cells = np.bincount(self.places.ravel(), self.amounts.ravel(), minlength=self.cells)
        return Counts(cells.astype(np.float64), self.layout, self.grid)

    def matrix(self) -> "csr_array[np.float64]":
        """Returns what each row adds to each cell, as a sparse [row, cell]."""
        from scipy.sparse import csr_array

        rows, marks = self.places.shape
        starts = np.arange(rows + 1) * marks
        by_row = csr_array((self.amounts.ravel(), self.places.ravel(), starts), shape=(rows, self.cells))
        return by_row if self.bundles is None else csr_array((np.ones(rows), (self.bundles, np.arange(rows)))) @ by_row

    def recount(self, repeats: Floats) -> Counts:
        """Counts each row as often as `repeats` [replicate, row] says."""
        return Counts(np.asarray(self._by_cell @ repeats.T).T, self.layout, self.grid)

    @cached_property
    def _by_cell(self) -> "csc_array[np.float64]":
        matrix = self.matrix()
        if self.places.shape[1] > self.layout.sums + len(self.grid):
            # These are marks that were `added`, so many of a row's share a cell.
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return matrix.T

    @classmethod
    def added(cls, each: Sequence[Self]) -> Self:
        """Returns marks that count as all these do together. They must be of the same rows, and on one grid."""
        places, amounts = np.hstack([one.places for one in each]), np.hstack([one.amounts for one in each])
        return replace(each[0], places=places, amounts=amounts)


def bins_of(layout: Layout, scores: Floats, bins: int) -> Ints:
    """Returns the bin of the layout's shared grid that each score is in."""
    centre, spread = layout.origin
    return shared_bins((scores - centre) / spread, bins)


def _by_rank(odds: Floats, most: int) -> tuple[Ints, Floats]:
    """Bins neighbouring scores without parting a tie. Returns each row's bin, and each bin's mean score."""
    size = min(most, max(odds.shape[1], 1))
    binned, grid = np.zeros(odds.shape, dtype=np.int64), np.zeros((len(odds), size))
    for curve, scores in enumerate(odds):
        distinct, place = np.unique(scores, return_inverse=True)
        binned[curve] = place * size // len(distinct) if len(distinct) > size else place
        sizes = np.bincount(binned[curve], minlength=size)
        grid[curve] = np.bincount(binned[curve], scores, minlength=size) / np.maximum(sizes, 1)
    return binned, grid
