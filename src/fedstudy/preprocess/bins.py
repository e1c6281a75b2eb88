"""Bin edges for trees, from summed counts on grids of round numbers.

Three passes narrow the grid to where the rows are, and a fourth moves each edge off any value that a patient has.
Counts are integers, so the edges do not depend on how rows are dealt to sites. Everything is in float32, as scoring is.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedstudy.data.records import Floats, Ints, Rows
from fedstudy.federation.wire import State
from fedstudy.preprocess.encode import widths
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.step import FromSums

Singles = NDArray[np.float32]

_LIMIT = 1e38  # inputs are clipped to this
BEYOND = np.finfo(np.float32).max  # above every input, so it pads grids and edges

_FEWEST_ROWS = 5  # about the smallest bin: finer ones would draw single patients
_POINTS_EACH, _POINTS_SHARED = 10, 2_000  # a finer grid's points: for every bin, and to share out by rows
_ENDS = 3  # more points for each stretch of it: its two ends, and one for rounding
_POWERS = np.array([float(f"1e{power}") for power in range(-46, 39)])
_STEPS = np.outer(_POWERS, [1, 2, 5]).ravel()
_DIGITS = np.outer(_POWERS[_POWERS >= 1e-37], np.arange(1, 10)).ravel()
_FIRST_GRID = np.concatenate([-_DIGITS[_DIGITS <= _LIMIT][::-1], [0], _DIGITS[_DIGITS <= 2 * _LIMIT]])
_NUDGES = np.array([0, 0.5, 0.05, 0.005, 0.0005])  # how far down an edge may move, in units of its last digit


def singles(inputs: Floats | Singles) -> Singles:
    """As trees see them, in training and in scoring alike."""
    return np.asarray(np.clip(inputs, -_LIMIT, _LIMIT), dtype=np.float32)


@dataclass(frozen=True)
class Bins:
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
        """[input, code - 1]: the smallest value with that code. BEYOND for a code after the last."""
        ends = np.full((len(self.edges), 1), BEYOND)
        return np.hstack([-ends, self.edges, ends])

    def codes(self, inputs: Floats) -> NDArray[np.uint16]:
        """[input, row]."""
        codes = np.empty(inputs.shape[::-1], dtype=np.uint16)
        for at, values in enumerate(np.ascontiguousarray(singles(inputs).T)):
            codes[at] = np.where(np.isnan(values), 0, np.searchsorted(self.floors[at], values, side="right"))
        return codes


def grid_size(bins: int) -> int:
    return (_POINTS_EACH + _ENDS) * bins + _POINTS_SHARED


def edge_search(pipeline: Pipeline, bins: int) -> list[FromSums]:
    """The last pass leaves [input, edge] in the state, under "edges"."""
    schema, settings = pipeline.schema, pipeline.settings
    hot = [column.type == "category" and settings.encode == "onehot" for column in schema.columns.values()]
    searched = np.flatnonzero(~np.repeat(hot, widths(schema, settings)))
    narrow, clear = _Narrow(pipeline, searched, bins), _Clear(pipeline, searched, bins)
    return [narrow, narrow, _Choose(pipeline, searched, bins), clear] if len(searched) else [clear]


@dataclass(frozen=True)
class _Pass:
    pipeline: Pipeline
    searched: Ints  # the inputs that are not one-hot
    bins: int

    def _ordered(self, state: State, rows: Rows) -> Singles:
        """[searched input, row], with gaps last."""
        inputs = singles(self.pipeline.apply(state, rows.features, rows.groups))
        return np.sort(inputs.T[self.searched])


class _Count(_Pass):
    def summarise(self, state: State, rows: Rows) -> State:
        below = [np.searchsorted(*pair) for pair in zip(self._ordered(state, rows), self._grids(state), strict=True)]
        return {"below": np.array(below, dtype=np.int32)}

    def _grids(self, state: State) -> Singles:
        first = np.broadcast_to(_FIRST_GRID.astype(np.float32), (len(self.searched), len(_FIRST_GRID)))
        return state.get("grids", first)

    def _found(self, state: State, sums: State) -> list["_Found"]:
        return [_Found(*pair, self.bins) for pair in zip(self._grids(state), sums["below"], strict=True)]


class _Narrow(_Count):
    def update(self, state: State, sums: State) -> State:
        grids = np.full((len(self.searched), grid_size(self.bins)), BEYOND)
        for grid, found in zip(grids, self._found(state, sums), strict=True):
            points = found.finer_grid()
            grid[: len(points)] = points
        return state | {"grids": grids}


class _Choose(_Count):
    def update(self, state: State, sums: State) -> State:
        offers = np.full((len(self.searched), self.bins - 1, len(_NUDGES)), BEYOND)
        for offer, found in zip(offers, self._found(state, sums), strict=True):
            edges = found.offered_edges()
            offer[: len(edges)] = edges
        return state | {"grids": offers}


class _Clear(_Pass):
    """Of the places offered for an edge, takes the first that is no row's value."""

    def summarise(self, state: State, rows: Rows) -> State:
        offers = self._offers(state)
        hits = [
            np.searchsorted(values, offer, side="right") - np.searchsorted(values, offer)
            for values, offer in zip(self._ordered(state, rows), offers, strict=True)
        ]
        return {"hits": np.array(hits, dtype=np.int32).reshape(offers.shape)}

    def update(self, state: State, sums: State) -> State:
        edges = np.full((self.pipeline.width, self.bins - 1), BEYOND)
        edges[:, 0] = 0.5
        edges[self.searched] = BEYOND
        chosen = np.take_along_axis(self._offers(state), sums["hits"].argmin(axis=2, keepdims=True), axis=2)
        for at, points in zip(self.searched, map(np.unique, chosen), strict=True):
            edges[at, : len(points)] = points
        return {name: part for name, part in state.items() if name != "grids"} | {"edges": edges}

    def _offers(self, state: State) -> Singles:
        return state.get("grids", np.empty((0, self.bins - 1, len(_NUDGES)), dtype=np.float32))


class _Found:
    """One input's occupied grid cells, gathered into bins of about equal rows. A crowded cell counts as one bin."""

    def __init__(self, grid: Singles, below: Floats, bins: int) -> None:
        occupied = np.flatnonzero(np.diff(below))
        self._lows, self._highs = grid[occupied].astype(np.float64), grid[occupied + 1].astype(np.float64)
        self._rows = np.diff(below)[occupied]
        # The rows to a bin, once the cells that hold more than that have each taken one.
        largest = np.sort(self._rows)[::-1][:bins]
        even = (self._rows.sum() - largest.cumsum() + largest) / (bins - np.arange(len(largest)))
        full = max(even.min(initial=np.inf), _FEWEST_ROWS)
        filled = np.minimum(self._rows / full, 1)
        places = np.minimum(np.floor(filled.cumsum() - filled / 2), max(int(filled.sum() + 1e-6), 1) - 1)
        self._first = np.flatnonzero(np.diff(places, prepend=-1))
        self._last = np.flatnonzero(np.diff(places, append=bins))
        self._crowded, self._bins = np.flatnonzero(filled == 1), bins

    def finer_grid(self) -> Singles:
        # A crowded cell is divided by itself, or a far neighbour in its bin would thin its points.
        bounds = np.unique(np.concatenate([self._first, self._last + 1, self._crowded, self._crowded + 1]))
        lows, highs = self._lows[bounds[:-1]], self._highs[bounds[1:] - 1]
        rows = np.diff(self._rows.cumsum()[bounds[1:] - 1], prepend=0)
        each = min((_POINTS_EACH + _ENDS) * self._bins // max(len(rows), 1) - _ENDS, _POINTS_EACH)
        parts = np.minimum(each + _POINTS_SHARED * rows // self._rows.sum(), 2 * rows)
        steps = _STEPS[np.searchsorted(_STEPS, (highs - lows) / parts * (1 - 1e-6))]
        first = np.ceil(lows / steps)
        counts = np.maximum(np.ceil(highs / steps) - first, 0).astype(np.int64)
        multiples = np.repeat(first - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        return np.unique(np.concatenate([lows, highs, multiples * np.repeat(steps, counts)]).astype(np.float32))

    def offered_edges(self) -> Singles:
        """[edge, place]. Where no row lies between two bins, the edge is a round number near the middle."""
        before, after = self._last[:-1], self._first[1:]
        low, high = self._highs[before], self._lows[after]
        apart = high > low
        room = np.where(apart, high - low, low - self._lows[before])
        units = _POWERS[np.searchsorted(_POWERS, np.where(apart, 0.9, 1.01) * room) - 1]
        edges = np.where(apart, np.rint((low + high) / 2 / units) * units, high)
        return np.asarray(edges[:, None] - units[:, None] * _NUDGES, dtype=np.float32)
