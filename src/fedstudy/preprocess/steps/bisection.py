"""Finds where a column's values lie, over all sites, without seeking any one patient's.

Sites count their values below some round numbers, which cut the line into cells. A cell is cut in two only while both
halves could hold min_count patients. The search starts at the mean and works outwards, and the outermost cells have
no far end, so an extreme is never bounded. Counts add up exactly, so how rows are dealt to sites changes nothing.

Most columns are recorded to a few decimal places, which the digits of their sums show and the sites confirm. Once a
cell has room for only one such value, the count below a further cut is known already, and is not asked for.

A search may look ahead, and ask in one pass for the cuts that several would make. It finds the same as it would
without. A part may then turn out to hold one patient. So it looks ahead only in a cell that has min_count patients for
each part and as many beyond each end, and leaves every part room for min_count recorded values.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.cores import cached_property
from fedstudy.data.records import Rows
from fedstudy.preprocess.step import Step, Total

POINTS, _MEAN, _PLACES = "search_points", "search_mean", "search_places"
ROUNDING = 1e-12  # a spread this small beside the mean is no variation
_LONG = 20_000  # rows
_TICKS = 10.0 ** np.arange(4)  # to a unit, in columns with 0 to 3 decimal places


@dataclass(frozen=True)
class Cells:
    """Arrays are [line, cell], where a line is one trial's column. Empty cells at infinity pad the shorter lines."""

    points: Floats  # [line, point], rising
    below: Floats  # [line, point, (rows, patients)], with everyone as one more point
    mean: Floats  # [line]

    @cached_property
    def lows(self) -> Floats:
        return np.pad(self.points, [(0, 0), (1, 0)], constant_values=-np.inf)

    @cached_property
    def highs(self) -> Floats:
        return np.pad(self.points, [(0, 0), (0, 1)], constant_values=np.inf)

    @cached_property
    def rows(self) -> Floats:
        return np.diff(self.below[..., 0], prepend=0)

    @cached_property
    def patients(self) -> Floats:
        return np.diff(self.below[..., 1], prepend=0)

    def divisible(self, min_count: int) -> Mask:
        return self.patients > 2 * (min_count - 1)


class _Cuts(NamedTuple):
    """Arrays are [cut]. Each cut parts a stretch from a low to a high, which lies in that cell of that line."""

    line: Ints
    cell: Ints
    lows: Floats
    highs: Floats
    at: Floats


class Ordered(NamedTuple):
    """A site's sorted values, from which it counts in every pass."""

    values: Floats  # [column, row], rising, with gaps last
    patients: Floats | None  # [column, row + 1]: the shares of the rows before, unless each row is a patient


@dataclass(frozen=True)
class Search(Step):
    """A step that makes many passes over the same sorted values, which a site may keep between them."""

    min_count: int

    @abstractmethod
    def ordered(self, state: State, rows: Rows) -> Ordered: ...

    @abstractmethod
    def counted(self, state: State, ordered: Ordered) -> State: ...

    def summarise(self, state: State, rows: Rows) -> State:
        return self.counted(state, self.ordered(state, rows))


@dataclass(frozen=True)
class Bisection(Search):
    sums: ClassVar = (
        "counts of values below round numbers (with the values' sum, the sum of their squares, and whether any has "
        "more decimal places than the sum)"
    )
    precision: ClassVar[type[np.floating]] = np.float64

    @property
    def halvings_at_once(self) -> int:
        return 1

    @abstractmethod
    def values(self, state: State, rows: Rows) -> Floats:
        """Returns the values [row, column] to search among, with NaN for a gap."""

    @property
    @abstractmethod
    def passes(self) -> int:
        """The most times to cut a line. With no limit, a value that many patients share would be narrowed for ever."""

    @abstractmethod
    def wanted(self, cells: Cells) -> Mask:
        """Marks the cells that are worth cutting."""

    @abstractmethod
    def found(self, fitted: State, cells: Cells) -> State:
        """Returns the state with what the search found added."""

    def ordered(self, state: State, rows: Rows) -> Ordered:
        values, shares = self.values(state, rows).T.astype(np.float64, order="C"), rows.shares
        if (shares == 1).all():
            values.sort()
            return Ordered(values, None)
        order = np.argsort(values)
        return Ordered(np.take_along_axis(values, order, 1), np.pad(shares[order].cumsum(axis=1), [(0, 0), (1, 0)]))

    def counted(self, state: State, ordered: Ordered) -> State:
        """The first pass sums the values, the second their squares, and the others count."""
        values = ordered.values
        # Long lines go one at a time, so that no step copies them all.
        some = [slice(at, at + 1) for at in range(len(values))] if values.size > _LONG * len(values) else [slice(None)]
        if _MEAN not in state:
            sums = np.concatenate([np.nansum(values[lines], axis=1) for lines in some])
            return {"sum": sums, "below": count_below(ordered, np.zeros((len(values), 0)))}
        if POINTS not in state:
            squares = [np.nansum((values[lines] - state[_MEAN][lines, None]) ** 2, axis=1) for lines in some]
            finer = [_finer(values[lines], state[_PLACES][lines]) for lines in some]
            return {"squares": np.concatenate(squares), "finer": np.concatenate(finer).astype(np.int64)}
        return {"below": count_below(ordered, state[POINTS])}

    def fit(self, fitted: State, total: Total) -> State:
        first = total(fitted)
        shape, recorded = first["sum"].shape, np.maximum(first["below"][..., 0, 0], 1)
        mean = first["sum"] / recorded
        places = _places(first["sum"])
        second = total(fitted | {_MEAN: mean, _PLACES: places})
        sd, ticks = np.sqrt(second["squares"] / recorded).ravel(), _ticks(places, second["finer"]).ravel()
        cells = Cells(np.zeros((mean.size, 0)), first["below"].reshape(mean.size, 1, 2), mean.ravel())
        varies = sd > ROUNDING * np.abs(cells.mean)
        # These are coarse, and off any round number, so that the last digits of a sum cannot move a cut.
        unit = 2.0 ** np.ceil(np.log2(np.where(varies, sd, 1) * 0.9371))
        origin = np.floor(cells.mean / unit * 8 + 0.4637) * unit / 8
        counted, left = cells, np.where(varies, self.passes, 0)
        while True:
            line, cell = np.nonzero(self.wanted(cells) & cells.divisible(self.min_count) & (left > 0)[:, None])
            cuts = self._cut(line, cell, cells.lows[line, cell], cells.highs[line, cell], origin, unit)
            if not len(cuts.line):
                return self.found(fitted, cells)
            below = _known_below(cuts, cells, counted, ticks)
            # A line goes on for as long as its counts are known, and the sites are asked once no line can.
            if (goes_on := ~np.isin(cuts.line, cuts.line[np.isnan(below[:, 0])])).any():
                cells = _with_points(cells, cuts.line[goes_on], cuts.at[goes_on], below[goes_on])
                left[np.unique(cuts.line[goes_on])] -= 1
                continue
            ahead = self._looking_ahead(cuts, cells, left, origin, unit, ticks)
            asked = np.hstack([(one.line, one.at) for one in ahead])
            points = _with_points(cells, asked[0].astype(np.int64), asked[1], np.zeros((asked.shape[1], 2))).points
            sums = total(fitted | {_MEAN: mean, POINTS: points.reshape(*shape, -1)})
            counted = Cells(points, sums["below"].reshape(mean.size, -1, 2), cells.mean)

    def _cut(self, line: Ints, cell: Ints, lows: Floats, highs: Floats, origin: Floats, unit: Floats) -> _Cuts:
        at = _cuts(lows, highs, origin[line], unit[line]).astype(self.precision).astype(np.float64)
        inside = (lows < at) & (at < highs)
        return _Cuts(line[inside], cell[inside], lows[inside], highs[inside], at[inside])

    def _looking_ahead(
        self, cuts: _Cuts, cells: Cells, left: Ints, origin: Floats, unit: Floats, ticks: Floats
    ) -> Iterator[_Cuts]:
        """Yields these cuts, and then those that may follow them in crowded cells that are far from any extreme."""
        yield cuts
        through, everyone = cells.below[..., 1], cells.below[:, -1:, 1]
        is_inner = np.minimum(through - cells.patients, everyone - through) >= self.min_count
        for halvings in range(2, self.halvings_at_once + 1):
            allowed = is_inner & (cells.patients >= 2**halvings * self.min_count) & (left >= halvings)[:, None]
            line, cell, lows, highs, at = (part[allowed[cuts.line, cuts.cell]] for part in cuts)
            halves = np.tile(line, 2), np.tile(cell, 2), np.append(lows, at), np.append(at, highs)
            cuts = self._cut(*halves, origin, unit)
            is_narrow = np.minimum(cuts.at - cuts.lows, cuts.highs - cuts.at) * ticks[cuts.line] < self.min_count
            yield (cuts := _Cuts._make(part[~is_narrow] for part in cuts))


def _places(sums: Floats) -> Ints:
    """Returns the decimal places that each sum has, or len(_TICKS) for more. Some value has at least as many."""
    scaled = sums[..., None] * _TICKS
    return np.asarray(np.count_nonzero(np.abs(scaled - np.rint(scaled)) > 1e-6 + 1e-13 * np.abs(scaled), axis=-1))


def _finer(values: Floats, places: Ints) -> Mask:
    """Says, as [column, places], whether any value has more decimal places, from those of its column's sum on.

    So the answer is no throughout, unless the last digits happened to cancel in the sum.
    """
    finer = np.zeros((len(values), len(_TICKS)), dtype=bool)
    for at, ticks in enumerate(_TICKS):
        asked = (places == at) | finer[:, at - 1]
        own = values[asked]
        finer[asked, at] = (np.abs(np.rint(own * ticks) / ticks - own) > 0).any(axis=1)
    return finer


def _ticks(places: Ints, finer: Floats) -> Floats:
    """Returns so many ticks to a unit that every value of a column is on one, or NaN if there are none."""
    return np.asarray(np.append(_TICKS, np.nan)[places + np.count_nonzero(finer, axis=-1)])


def _holds_no_tick(lows: Floats, highs: Floats, ticks: Floats) -> Mask:
    """Marks the stretches, from a low up to but without a high, in which no value can lie."""
    before, near, after = ((np.rint(lows * ticks) + step) / ticks for step in (-1, 0, 1))
    return np.asarray((before < lows) & (after >= highs) & ((near < lows) | (near >= highs)))


def _known_below(cuts: _Cuts, cells: Cells, counted: Cells, ticks: Floats) -> Floats:
    """Returns [cut, (rows, patients)] below each cut, or NaN unless it has been `counted` or can part nobody."""
    line, cell, lows, highs, at = cuts
    # Complex numbers are sorted by their real part first, so one search serves every line.
    lines = np.broadcast_to(np.arange(len(counted.highs))[:, None], counted.highs.shape)
    keys = np.stack([lines, counted.highs], axis=-1).view(np.complex128).ravel()
    found = keys.searchsorted(line + 1j * at)
    below = np.where((keys[found].imag == at)[:, None], counted.below.reshape(-1, 2)[found], np.nan)
    before = np.where(cell[:, None] > 0, cells.below[line, cell - 1], 0)
    below = np.where(_holds_no_tick(at, highs, ticks[line])[:, None], cells.below[line, cell], below)
    return np.where(_holds_no_tick(lows, at, ticks[line])[:, None], before, below)


def _with_points(cells: Cells, line: Ints, at: Floats, below: Floats) -> Cells:
    """Adds points to the lines, with the counts [point, (rows, patients)] below them."""
    order, everyone = np.argsort(line, kind="stable"), cells.below[:, -1:]
    line, at, below = line[order], at[order], below[order]
    place = np.arange(len(line)) - line.searchsorted(line)
    new = np.full((len(cells.mean), place.max() + 1, 3), np.inf)
    new[line, place] = np.column_stack([at, below])
    # A point between two empty cells tells nothing.
    points = np.hstack([np.where(cells.rows[:, 1:] + cells.rows[:, :-1] > 0, cells.points, np.inf), new[..., 0]])
    rising = np.argsort(points)[:, : np.isfinite(points).sum(axis=1).max()]
    points = np.take_along_axis(points, rising, 1)
    below = np.take_along_axis(np.hstack([cells.below[:, :-1], new[..., 1:]]), rising[..., None], 1)
    return Cells(points, np.hstack([np.where(np.isinf(points)[..., None], everyone, below), everyone]), cells.mean)


def settled(fitted: State) -> State:
    """Returns the part of a state that stays the same throughout a search."""
    return {name: array for name, array in fitted.items() if name not in (POINTS, _MEAN, _PLACES)}


def count_below(ordered: Ordered, points: Floats) -> Floats:
    """Returns a site's part of `Cells.below`, for points [column, point]."""
    ends = np.hstack([points, np.full((len(points), 1), np.inf)])
    rows = np.array([values.searchsorted(own) for values, own in zip(ordered.values, ends, strict=True)])
    patients = rows if ordered.patients is None else np.take_along_axis(ordered.patients, rows, 1)
    return np.stack([rows, patients], axis=-1, dtype=np.float64)


def _cuts(lows: Floats, highs: Floats, origin: Floats, unit: Floats) -> Floats:
    """Returns a round number inside each cell. A cell that spans powers of ten is cut on a log scale."""
    whole, bounded = np.isinf(lows) & np.isinf(highs), np.isfinite(lows) & np.isfinite(highs)
    lows, highs = np.where(whole, origin - unit / 2, lows), np.where(whole, origin + unit / 2, highs)
    lows = np.where(np.isinf(lows), highs - np.maximum(unit, origin - highs), lows)
    highs = np.where(np.isinf(highs), lows + np.maximum(unit, lows - origin), highs)
    near, far = np.minimum(np.abs(lows), np.abs(highs)), np.maximum(np.abs(lows), np.abs(highs))
    between = np.where(near > 0, np.sqrt(near) * np.sqrt(far), far / 8) * np.sign(lows + highs)
    wide = bounded & (far > 8 * near)
    cuts = roundest(np.where(wide, between, (lows + highs) / 2), np.where(wide, np.abs(between), highs - lows) / 4)
    return np.where(bounded & (lows < 0) & (highs > 0), 0, cuts)


def roundest(middles: Floats, reach: Floats) -> Floats:
    """Returns the number with the fewest digits within `reach` of each, as it would be read from a file."""
    powers = np.floor(np.log10(np.maximum(reach, np.maximum(np.abs(middles) * 1e-17, 1e-300))))
    found = middles
    for step in (1, 5, 10, 100):
        multiples = np.rint(middles / 10.0**powers / step) * step
        # Dividing by a power of ten rounds as reading a decimal does. Multiplying by its inverse does not.
        offered = multiples * 10.0 ** np.maximum(powers, 0) / 10.0 ** np.maximum(-powers, 0)
        found = np.where(np.abs(offered - middles) <= reach, offered, found)
    return found + 0.0
