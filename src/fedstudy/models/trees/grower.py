"""The coordinator's half of growing trees: chooses splits from summed histograms, by XGBoost's rules."""

from typing import NamedTuple

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.models.trees.best_cuts import Rule, best_cut
from fedstudy.models.trees.boosting import Boosting
from fedstudy.models.trees.forest import Forest, Grown, TreeSetup
from fedstudy.models.trees.gradients import best_factors
from fedstudy.models.trees.histograms import cell_ends

_LEAST_GAIN = 1e-6  # XGBoost's


class _Histogram(NamedTuple):
    """One node's sums, by bin."""

    sums: Floats  # [bin, (gradient, hessian, patients)]
    ends: Mask  # the last bin of each cell. Only there can the node be split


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
        self._rule = Rule(float(self._l2), float(self._lightest), float(setup.longest_step))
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
            sibling = entry.parent.sums[:, 2] - patients[at] if entry.parent else np.zeros(bins.cells)
            above = entry.parent.ends if entry.parent else ends[at]
            ends[at] = cell_ends(patients[at], sibling, above, bins.starts, bins.sizes, least)
        self._joined = patients, ends
        return ends

    def absorb_bins(self, histograms: Floats) -> None:
        """Does both steps at once from [node, bin, (gradient, hessian, patients)], for whoever may see those."""
        self._take(np.ascontiguousarray(histograms), self.join(histograms[..., 2]))

    def absorb(self, cells: Floats) -> None:
        """Takes [cell, (gradient, hessian)], for the cells that `join` has just made."""
        patients, ends = self._joined
        histograms = np.zeros((*ends.shape, 3))
        histograms[ends, :2], histograms[..., 2] = cells, patients
        self._take(histograms, ends)

    def _take(self, histograms: Floats, ends: Mask) -> None:
        asked, self._open = self._open[-self._room :], self._open[: -self._room]
        found: dict[int, _Histogram] = {}
        for entry, own in zip(asked, map(_Histogram, histograms, ends), strict=True):
            found[entry.node] = own
            if entry.sibling is None or entry.parent is None:
                self._totals[entry.node] = complex(*own.sums[: self._setup.bins.sizes[0], :2].sum(axis=0))
            else:
                found[entry.sibling] = _Histogram(entry.parent.sums - own.sums, own.ends)
        for node in sorted(filter(self._can_split, found)):
            self._split(node, found[node])
        if not self._open:
            self._end_round()

    def _begin_round(self) -> None:
        roots = range(self._setup.outputs)
        self._open = [_Open(root) for root in roots]
        # A gradient and its hessian are held as one complex number.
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

    def _split(self, node: int, histogram: _Histogram) -> None:
        bins, total = self._setup.bins, self._totals[node]
        gain, column, cut, gaps_left, left = best_cut(*histogram, bins.starts, bins.sizes, total, self._rule)
        if (gain := gain / self._setup.unit) <= _LEAST_GAIN or gain < self._model.min_gain:
            return
        heavier_left = 2 * left.imag >= total.imag
        # Where no training row had a gap, a later one goes with most. Too few are in the first cell, and go left.
        gaps_left = gaps_left if histogram.sums[bins.starts[column], 2] else heavier_left
        children = len(self._totals), len(self._totals) + 1
        self._splits.append((node, column, cut, gaps_left))
        self._gains.append(gain)
        self._totals += [left, total - left]
        self._depths += [self._depths[node] + 1] * 2
        if any(map(self._can_split, children)):
            lighter, heavier = children[::-1] if heavier_left else children
            self._open.append(_Open(lighter, heavier, histogram))
