"""Finds the `TimeGrid` from summed counts of times up to round numbers, without seeking any one patient's.

As in any `Bisection`, a cell is cut only while both halves could hold min_count patients. The cuts come from one fixed
tree, whose root is the horizons. So the cells of two trials or arms are nested or apart, and never overlap in a sliver.
"""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State, pick, stack
from fedstudy.data.records import Rows
from fedstudy.outcomes.survival.survival_outcome import ENTRY, FROM_THE_START, TIME, SurvivalOutcome
from fedstudy.preprocess.follow_up.time_grid import TimeGrid
from fedstudy.preprocess.step import Total
from fedstudy.preprocess.steps.bisection import POINTS, Cells, Ordered, Search, count_below, roundest

# Of each kind, so many distinct times can be told apart. Beyond that, only crowded cells are cut.
MOST_TIMES, MOST_TIMES_UNGUARDED = 500, 5_000
_PASSES, _PARTS = 64, 4
_DECIMALS = 4  # times that have up to three decimal places are found exactly


@dataclass(frozen=True)
class GridSearch(Search):
    """A cell holds the times above its low and up to its high. A line is one trial's kind."""

    outcome: SurvivalOutcome
    apart: bool = False  # whether someone can see one site's part of a sum on the grid

    sums: ClassVar = "counts of its events, censorings and entries up to round times"
    is_independent = True

    def _times(self, rows: Rows) -> Floats:
        assert rows.values is not None
        ends = [np.where(rows.labels == at, rows.values[:, TIME], np.nan) for at in range(len(self.outcome.strata))]
        return np.stack([*ends, np.where(rows.values[:, ENTRY] > FROM_THE_START, rows.values[:, ENTRY], np.nan)])

    def ordered(self, state: State, rows: Rows) -> Ordered:
        """A patient is shared among their rows of one kind, so an event counts whole beside their censored rows."""
        values = self._times(rows)
        if np.bincount(rows.patients).max(initial=0) <= 1:
            return Ordered(np.sort(values), None)
        shares = np.zeros((len(values), len(rows) + 1))
        for kind, times in enumerate(values):
            held = np.argsort(times)[: np.count_nonzero(~np.isnan(times))]
            shares[kind, 1 : len(held) + 1] = rows.take(held).shares
        return Ordered(np.sort(values), shares.cumsum(axis=1))

    def counted(self, state: State, ordered: Ordered) -> State:
        """The first pass counts the times that have more than 0, 1, 2 and 3 decimal places.

        The last has several points for each group, and adds up how many of those each time is beyond.
        """
        if POINTS in state and state[POINTS].ndim == 3:
            points = np.nextafter(state[POINTS], np.inf)
            below = count_below(ordered, points.reshape(len(points), -1))[:, :-1, 0].reshape(points.shape)
            return {"rows": np.diff(below[..., -1], prepend=0), "passed": (below[..., -1:] - below).sum(axis=-1)}
        if POINTS in state:
            return {"below": count_below(ordered, np.nextafter(state[POINTS], np.inf))}
        times = ordered.values[~np.isnan(ordered.values)]
        return {"finer": np.array([np.count_nonzero(times.round(places) != times) for places in range(_DECIMALS)])}

    def _wanted(self, cells: Cells) -> Mask:
        guarded = self.min_count > 1
        most, narrowest = (MOST_TIMES, 1e-4) if guarded else (MOST_TIMES_UNGUARDED, 1e-9)
        has_room = np.count_nonzero(cells.rows, axis=1, keepdims=True) <= most
        crowded = cells.rows * most > 2 * cells.rows.sum(axis=1, keepdims=True)
        return np.asarray((has_room | crowded) & (cells.highs > 0) & (cells.lows < cells.highs * (1 - narrowest)))

    def fit(self, fitted: State, total: Total) -> State:
        finer, kinds = total(fitted)["finer"], len(self.outcome.strata) + 1
        # Every time is a whole number of ticks, of which there are so many in a unit. NaN means that there are none.
        ticks = np.repeat(np.where(finer[:, -1] == 0, 10.0 ** np.count_nonzero(finer, axis=1), np.nan), kinds)
        points = np.tile(self._declared, (len(ticks), 1))
        depths = (points == 0).astype(np.int64)
        for depth in range(2, _PASSES + 2):
            below = total(fitted | {POINTS: points.reshape(len(finer), kinds, -1)})["below"]
            cells = Cells(points, below.reshape(len(ticks), -1, 2), ticks)
            line, cell = np.nonzero(self._wanted(cells) & cells.divisible(self.min_count))
            cuts = np.full(cells.rows.shape, np.inf)
            cuts[line, cell] = _cuts(cells.lows[line, cell], cells.highs[line, cell], ticks[line])
            if np.isinf(cuts).all() or depth > _PASSES:
                break
            # A point between two empty cells tells nothing.
            points = np.hstack([np.where(cells.rows[:, 1:] + cells.rows[:, :-1] > 0, points, np.inf), cuts])
            order = np.argsort(points)[:, : np.isfinite(points).sum(axis=1).max()]
            depths = np.take_along_axis(np.hstack([depths, np.full(cuts.shape, depth)]), order, 1)
            points = np.take_along_axis(points, order, 1)
        groups = [_Line.of(cells, at, depths[at], ticks[at], self.min_count).groups() for at in range(len(ticks))]
        grids = TimeGrid.padded(groups, len(finer), self.min_count if self.apart else 1)
        if np.isnan(grids.group_middles).any():
            sums = total(fitted | {POINTS: _points_within(grids)})
            grids = _centred(grids, sums["passed"] / np.maximum(sums["rows"], 1), ticks.reshape(-1, kinds, 1))
        return fitted | grids.arrays()

    def alone(self, trials: Sequence[Rows]) -> TimeGrid:
        """Returns the grids of rows that are all in one place."""
        return TimeGrid.of(self.fit({}, self.total_alone(trials)))

    def total_alone(self, trials: Sequence[Rows]) -> Total:
        ordered = [self.ordered({}, rows) for rows in trials]
        return lambda fitted: stack([self.counted(pick(fitted, at), own) for at, own in enumerate(ordered)])

    @property
    def _declared(self) -> Floats:
        return np.unique([0.0, *self.outcome.horizons, self.outcome.censor_at or 0.0])


def _cuts(lows: Floats, highs: Floats, ticks: Floats) -> Floats:
    """Returns a round number that parts the times in each cell, or infinity if the cell can hold only one."""
    is_open = np.isinf(highs)
    ends = np.where(is_open, lows + 1, highs)
    tens = 10.0 ** np.floor(np.log10(np.maximum(lows, 0.1)) + 1 + 1e-9)
    cuts = np.where(is_open, tens, roundest((lows + ends) / 2, (ends - lows) / 4))
    first, last = _whole(lows * ticks) + 1, _whole(highs * ticks)
    on_a_tick = np.where(first < last, np.clip(_whole(cuts * ticks), first, last - 1) / ticks, np.inf)
    return np.where(np.isnan(ticks), cuts, on_a_tick)


def _points_within(grids: TimeGrid) -> Floats:
    """Returns [trial, kind, group, point]: the middle of each of a group's quarters, and then its end."""
    starts, ends = grids.group_starts[..., None], grids.group_ends[..., None]
    inner = starts + (ends - starts) * (np.arange(_PARTS) + 0.5) / _PARTS
    return np.concatenate([inner, np.where(ends < ends[:, :, -1:], ends, np.inf)], axis=-1)


def _centred(grids: TimeGrid, passed: Floats, ticks: Floats) -> TimeGrid:
    """Gives the groups that have no middle yet their mean time, as nearly as times in quarters can tell it."""
    starts, ends = grids.group_starts, grids.group_ends
    # It is rounded, so that its digits are not counts.
    means = starts + (ends - starts) * np.maximum(np.rint(_PARTS * passed), 1) / _PARTS**2
    on_a_tick = np.clip(np.rint(means * ticks), _whole(starts * ticks) + 1, _whole(ends * ticks)) / ticks
    means = np.where(np.isnan(ticks), np.minimum(means, ends), on_a_tick)
    return replace(grids, group_middles=np.where(np.isnan(grids.group_middles), means, grids.group_middles))


def _whole(ticks: Floats) -> Floats:
    return np.floor(ticks + 1e-6)


@dataclass(frozen=True)
class _Line:
    """The cells of one kind that hold anyone, as arrays [cell]."""

    lows: list[float]
    highs: list[float]
    patients: list[float]  # before each cell, and then in all
    between: list[tuple[int, float]]  # after each cell: the depth and the time of the earliest cut before the next
    ticks: float
    min_count: int

    @classmethod
    def of(cls, cells: Cells, line: int, depths: Ints, ticks: float, min_count: int) -> "_Line":
        held = np.flatnonzero(cells.rows[line])
        lows, highs = np.maximum(cells.lows[line, held], 0), cells.highs[line, held]
        cuts = list(zip(depths.tolist(), cells.points[line].tolist(), strict=True))
        return cls(
            lows=lows.tolist(),
            # The open cell is given an end, which says nothing of the times in it.
            highs=np.where(np.isinf(highs), np.maximum(2 * lows, 1), highs).tolist(),
            patients=[0.0, *cells.patients[line, held].cumsum().tolist()],
            between=[min(cuts[before:after]) for before, after in pairwise(held.tolist())],
            ticks=ticks,
            min_count=min_count,
        )

    def groups(self) -> Floats:
        """Returns [(start, middle, end), group]. Cuts are kept in the order they were made, if both sides allow it."""
        if not self.lows:
            return np.zeros((3, 1))
        bounds = [0, len(self.lows)]
        for after in sorted(range(1, len(self.lows)), key=lambda cell: self.between[cell - 1]):
            place = bisect(bounds, after)
            if self._has_enough(bounds[place - 1], after) and self._has_enough(after, bounds[place]):
                bounds.insert(place, after)
        return np.array([self._group(first, stop) for first, stop in pairwise(bounds)]).T

    def _has_enough(self, first: int, stop: int) -> bool:
        return self.patients[stop] - self.patients[first] > self.min_count - 1

    def _group(self, first: int, stop: int) -> tuple[float, float, float]:
        """An outer cell bounds its group only if it has enough patients. Otherwise the bound would be one patient's."""
        start = self.between[first - 1][1] if first else 0.0
        start = self.lows[first] if self._has_enough(first, first + 1) else start
        middle, end = self._middle(first, stop), self.highs[stop - 1]
        if self._has_enough(stop - 1, stop):
            return start, middle, end
        if stop < len(self.lows):
            return start, middle, self.between[stop - 1][1]
        backed = max((cell for cell in range(first, stop) if self._has_enough(cell, stop)), default=first)
        return start, middle, min(max(self.highs[backed], self._reach(start, first, stop)), end)

    def _median_cell(self, first: int, stop: int) -> int:
        return min(bisect(self.patients, (self.patients[first] + self.patients[stop]) / 2), stop) - 1

    def _reach(self, start: float, first: int, stop: int) -> float:
        """Returns where a group would end if its times were spread evenly about their median."""
        cell = self._median_cell(first, stop)
        return self.lows[cell] + self.highs[cell] - start

    def _middle(self, first: int, stop: int) -> float:
        """Returns the median if it is a time that many share, which is a crowded cell's high, and otherwise NaN."""
        cell = self._median_cell(first, stop)
        high, inside = self.highs[cell], self.patients[cell + 1] - self.patients[cell]
        if high > 0 and inside <= 2 * (self.min_count - 1):
            return np.nan
        return high if np.isnan(self.ticks) else float(_whole(np.array(high * self.ticks)) / self.ticks)
