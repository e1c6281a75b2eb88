"""The coordinator's half of growing trees: chooses splits from summed histograms, by XGBoost's rules."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.models.trees.boosting import Boosting
from fedstudy.models.trees.forest import Forest, Grown, TreeSetup
from fedstudy.models.trees.gradients import best_factors
from fedstudy.models.trees.histograms import by_cell, cell_ends

# A gradient and its hessian are held as one complex number, so that one sweep adds both.
Pairs = NDArray[np.complex128]

_LEAST_GAIN = 1e-6  # XGBoost's
_BLOCK = 1 << 15  # bins searched at once, so that the work stays in the cache


class _Histogram(NamedTuple):
    """One node's sums, by bin."""

    patients: Floats
    ends: Mask  # the last bin of each cell. Only there can the node be split
    sums: Pairs  # a cell's sum stands in its last bin


class _Open(NamedTuple):
    """A node whose histogram is wanted. Its sibling's is their parent's less its own."""

    node: int
    sibling: int | None = None
    parent: _Histogram | None = None


class Grower:
    """Grows one trial's trees.

    Until `done`: count the patients of the nodes that are `wanted` under `forest`, `join` their bins into cells, and
    `absorb` the gradients' sums by those cells. Before that, `refit` the baseline hazard whenever it `wants_periods`.

    A pass takes a whole level where that fits `Boosting.nodes_at_once`. Otherwise it takes the deepest nodes
    first, so that few parents' histograms are held.
    """

    def __init__(self, model: Boosting, setup: TreeSetup, grown: Grown) -> None:
        self._model, self._setup, self.grown = model, setup, grown
        self._room = model.nodes_at_once(setup.bins.cells)
        self._l2, self._lightest = model.l2 * setup.unit, max(model.min_child_weight * setup.unit, 1)
        self._input_of_cell = np.repeat(np.arange(len(setup.bins.sizes)), setup.bins.sizes)
        self._open: list[_Open]
        self._factors: Floats | None  # the next round's, once this round's sums by period have come
        self._joined: tuple[Floats, Mask]
        self._begin_round()

    @property
    def rounds(self) -> int:
        return len(self.grown.forest.ends)

    @property
    def done(self) -> bool:
        return self.rounds >= self._model.trees

    @property
    def forest(self) -> Forest:
        finished, growing = self.grown.forest, np.array(self._splits, dtype=np.int32).reshape(-1, 4)
        return finished.model_copy(update={"splits": np.concatenate([finished.splits, growing])})

    def wanted(self) -> Ints:
        return np.array([entry.node for entry in self._open[-self._room :]], dtype=np.int64)

    @property
    def wants_periods(self) -> bool:
        """Whether a round has begun whose baseline hazard is yet to be fitted."""
        return self._setup.learns_baseline and self._factors is None

    def refit(self, sums: Floats) -> None:
        """Takes the sums by period, and fits the next round's baseline. So it needs no round trip of its own.

        The baseline keeps its level. This round's trees correct that, and both together would overshoot.
        """
        observed, expected = sums.sum(axis=2, keepdims=True)[0], self.grown.forest.factors * sums[1]
        self._factors = best_factors(sums) * expected.sum(axis=1, keepdims=True) / np.maximum(observed, 1)

    def join(self, patients: Floats) -> Mask:
        """Takes the wanted nodes' patients [node, bin], and marks the last bin of each of their cells."""
        bins, least = self._setup.bins, self._setup.min_count
        patients, ends = np.ascontiguousarray(patients), np.ones(patients.shape, dtype=bool)
        for at, entry in enumerate(self._open[-self._room :] if least > 1 else []):
            sibling = entry.parent.patients - patients[at] if entry.parent else np.zeros(bins.cells)
            above = entry.parent.ends if entry.parent else ends[at]
            ends[at] = cell_ends(patients[at], sibling, above, bins.starts, bins.sizes, least)
        self._joined = patients, ends
        return ends

    def absorb_bins(self, histograms: Floats) -> None:
        """Does both steps at once from [node, bin, (gradient, hessian, patients)], for whoever may see those."""
        self.absorb(by_cell(histograms, self.join(histograms[..., 2]))[:, :2])

    def absorb(self, cells: Floats) -> None:
        """Takes [cell, (gradient, hessian)], for the cells that `join` has just made."""
        asked, self._open = self._open[-self._room :], self._open[: -self._room]
        patients, ends = self._joined
        sums = np.zeros(ends.shape, dtype=np.complex128)
        sums[ends] = np.ascontiguousarray(cells).view(np.complex128)[:, 0]
        found: dict[int, _Histogram] = {}
        for entry, own in zip(asked, map(_Histogram, patients, ends, sums), strict=True):
            found[entry.node] = own
            if entry.sibling is None or entry.parent is None:
                self._totals[entry.node] = complex(own.sums[: self._setup.bins.sizes[0]].sum())
            else:
                others = np.zeros_like(own.sums)
                others[own.ends] = by_cell(entry.parent.sums - own.sums, own.ends)[:, 0]
                found[entry.sibling] = _Histogram(entry.parent.patients - own.patients, own.ends, others)
        nodes, step = sorted(filter(self._can_split, found)), max(_BLOCK // self._setup.bins.cells, 1)
        for start in range(0, len(nodes), step):
            self._split(nodes[start : start + step], found)
        if not self._open:
            self._end_round()

    def _begin_round(self) -> None:
        roots = range(self._setup.outputs)
        self._open = [_Open(root) for root in roots]
        self._totals: list[complex] = [0j for _ in roots]
        self._depths = [0 for _ in roots]
        self._splits: list[tuple[int, int, int, bool]] = []
        self._gains: list[float] = []
        self._factors = None

    def _end_round(self) -> None:
        totals, earlier, splits = np.array(self._totals), self.grown, self.forest.splits
        steps = np.where(totals.imag >= self._lightest, -totals.real / np.maximum(totals.imag + self._l2, 1), 0)
        steps = steps.clip(-longest, longest) if (longest := self._setup.longest_step) else steps
        self.grown = Grown(
            forest=Forest(
                splits=splits,
                ends=np.append(earlier.forest.ends, np.int32(len(splits))),
                values=np.append(earlier.forest.values, (self._model.learning_rate * steps).astype(np.float32)),
                factors=earlier.forest.factors if self._factors is None else self._factors,
            ),
            gains=np.append(earlier.gains, self._gains),
            covers=np.append(earlier.covers, totals.imag / self._setup.unit),
        )
        self._begin_round()

    def _can_split(self, node: int) -> bool:
        return self._depths[node] < self._model.depth and self._totals[node].imag >= 2 * self._lightest

    def _split(self, nodes: list[int], found: dict[int, _Histogram]) -> None:
        """Splits each node at its best cut. A tie goes to the first input, the lowest cut, and gaps going left."""
        starts, totals = self._setup.bins.starts, np.array([self._totals[node] for node in nodes])[:, None]
        lefts = np.array([found[node].sums for node in nodes])
        gaps = lefts[:, starts]
        # Each input's cells add up to the total, so taking that off restarts the running sum.
        lefts[:, starts[1:]] -= totals
        np.cumsum(lefts, axis=1, out=lefts)
        scores = with_gaps = self._scores(lefts, totals)
        if gaps.any():
            scores = np.maximum(with_gaps, self._scores(lefts - gaps[:, self._input_of_cell], totals))
        scores = scores * np.array([found[node].ends for node in nodes])
        for at, (node, cell) in enumerate(zip(nodes, scores.argmax(axis=1), strict=True)):
            total, feature = self._totals[node], self._input_of_cell[cell]
            gain = (scores[at, cell] - float(self._fit(np.array(total.real), total.imag + self._l2))) / self._setup.unit
            if gain <= _LEAST_GAIN or gain < self._model.min_gain:
                continue
            gaps_left = with_gaps[at, cell] == scores[at, cell]
            left = complex(lefts[at, cell] - (0 if gaps_left else gaps[at, feature]))
            heavier_left = 2 * left.imag >= total.imag
            # Where no training row had a gap, a later one goes with most. Too few are in the first cell, and go left.
            gaps_left = gaps_left if found[node].patients[starts[feature]] else heavier_left
            children = len(self._totals), len(self._totals) + 1
            self._splits.append((node, feature, cell - starts[feature] + 1, gaps_left))
            self._gains.append(gain)
            self._totals += [left, total - left]
            self._depths += [self._depths[node] + 1] * 2
            if any(map(self._can_split, children)):
                lighter, heavier = children[::-1] if heavier_left else children
                self._open.append(_Open(lighter, heavier, found[node]))

    def _scores(self, lefts: Pairs, totals: Pairs) -> Floats:
        """Returns how well the two sides fit if they part after each [node, cell], or 0 if one is too light."""
        gradients, hessians = lefts.real.copy(), lefts.imag.copy()
        others = totals.imag - hessians
        allowed = np.minimum(hessians, others) >= self._lightest
        # The floor only keeps an empty side from dividing by zero.
        l2 = max(self._l2, 1e-30)
        return (self._fit(gradients, hessians + l2) + self._fit(totals.real - gradients, others + l2)) * allowed

    def _fit(self, gradients: Floats, curvatures: Floats | float) -> Floats:
        """Returns twice the loss that a leaf saves with its best step, within the longest that is allowed."""
        if not (longest := self._setup.longest_step):
            return gradients**2 / curvatures
        steps = np.minimum(np.abs(gradients) / curvatures, longest)
        return np.asarray(steps * (2 * np.abs(gradients) - steps * curvatures))
