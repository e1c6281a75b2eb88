"""Finds bin edges for trees, from summed counts below round numbers. Everything is in float32, as scoring is."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.cores import cached_property
from fedstudy.data.records import Rows
from fedstudy.federation.state import TypedState
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.step import Step, Total, trials_in
from fedstudy.preprocess.steps.bisection import Bisection, Cells, roundest

Singles = NDArray[np.float32]

_LIMIT = 1e38  # inputs are clipped to this
BEYOND = np.finfo(np.float32).max  # above every input, so it pads grids and edges

_FEWEST_ROWS = 5  # about the smallest bin, whatever min_count is
_CELLS_A_BIN = 3  # the search ends with about so many cells, which are gathered into bins of about equal size


def singles(inputs: Floats | Singles) -> Singles:
    """Returns the inputs as trees see them, in training and in scoring alike."""
    return np.asarray(np.clip(inputs, -_LIMIT, _LIMIT), dtype=np.float32)


@dataclass(frozen=True)
class Bins(TypedState):
    """One trial's bins. A gap has code 0, and the bins of recorded values count from 1.

    A histogram has one cell for each code of each input, in one row.
    """

    edges: Singles  # [input, edge], padded with BEYOND

    @cached_property
    def sizes(self) -> Ints:
        """Each input's number of codes."""
        return np.asarray((self.edges < BEYOND).sum(axis=1) + 2)

    @cached_property
    def starts(self) -> Ints:
        """Each input's first cell."""
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def cells(self) -> int:
        return int(self.sizes.sum())

    @cached_property
    def floors(self) -> Singles:
        """The smallest value [input, code - 1] with each code, and BEYOND for a code after the last."""
        ends = np.full((len(self.edges), 1), BEYOND)
        return np.hstack([-ends, self.edges, ends])

    def codes(self, inputs: Floats) -> NDArray[np.uint16]:
        """Returns each value's code, as [input, row]."""
        codes = np.empty(inputs.shape[::-1], dtype=np.uint16)
        for at, values in enumerate(np.ascontiguousarray(singles(inputs).T)):
            codes[at] = np.where(np.isnan(values), 0, np.searchsorted(self.floors[at], values, side="right"))
        return codes


def grid_size(bins: int) -> int:
    """Returns about how many numbers a site sends for each input, in one pass of the search."""
    return 8 * _CELLS_A_BIN * bins


def edge_search(pipeline: Pipeline, bins: int) -> list[Step]:
    """Returns the step that adds `Bins` to the fitted preprocessing."""
    return [_Edges(pipeline.rules.min_count, pipeline, bins)]


@dataclass(frozen=True)
class _Edges(Bisection):
    pipeline: Pipeline
    bins: int

    precision = np.float32

    @cached_property
    def _searched(self) -> Ints:
        """The inputs that are not one-hot."""
        return np.flatnonzero(~self.pipeline.one_hot)

    def values(self, state: State, rows: Rows) -> Floats:
        return singles(self.pipeline.apply(state, rows.features, rows.groups)[:, self._searched]).astype(np.float64)

    @property
    def passes(self) -> int:
        return 28

    def wanted(self, cells: Cells) -> Mask:
        return cells.rows > np.maximum(self._full(cells)[:, None] / _CELLS_A_BIN, _FEWEST_ROWS)

    def fit(self, fitted: State, total: Total) -> State:
        return super().fit(fitted, total) if len(self._searched) else fitted | Bins(self._of_levels(fitted)).arrays()

    def found(self, fitted: State, cells: Cells) -> State:
        edges, found = self._of_levels(fitted), np.full((len(cells.mean), self.bins - 1), BEYOND)
        for line, full in enumerate(self._full(cells)):
            own = _between_bins(cells.lows[line], cells.highs[line], cells.rows[line], full)
            found[line, : len(own)] = own
        edges[:, self._searched] = found.reshape(len(edges), -1, self.bins - 1)
        return fitted | Bins(edges).arrays()

    def _of_levels(self, fitted: State) -> Singles:
        """Returns the edges that the inputs would have if all were one-hot."""
        edges = np.full((trials_in(fitted), self.pipeline.width, self.bins - 1), BEYOND)
        edges[..., 0] = 0.5
        return edges

    def _full(self, cells: Cells) -> Floats:
        """Returns the rows [line] that fill a bin, once each cell that holds more has taken a bin for itself."""
        largest = -np.sort(-cells.rows)[:, : self.bins]
        rest = cells.rows.sum(axis=1, keepdims=True) - largest.cumsum(axis=1) + largest
        even = np.where(largest > 0, rest / (self.bins - np.arange(largest.shape[1])), np.inf).min(axis=1)
        return np.asarray(np.maximum(even, max(_FEWEST_ROWS, self.min_count)))


def _between_bins(lows: Floats, highs: Floats, rows: Floats, full: float) -> Singles:
    """Gathers one input's cells into bins. Where no row lies between two, the edge is a round number midway."""
    lows, highs, filled = lows[rows > 0], highs[rows > 0], np.minimum(rows[rows > 0] / full, 1)
    places = np.minimum(np.floor(filled.cumsum() - filled / 2), max(int(filled.sum() + 1e-6), 1) - 1)
    before = np.flatnonzero(np.diff(places))
    low, high = highs[before], lows[before + 1]
    return np.unique(np.where(high > low, roundest((low + high) / 2, (high - low) / 4), high).astype(np.float32))
