"""A site's half of growing trees: follows its rows down the forest, and sums their gradients by node and bin.

Gradients and hessians are integers, and shares of patients are multiples of a power of two. So every sum is exact.

Neighbouring bins are joined into cells before their sums leave. A patient's gradient is the same under every input.
If it stood alone in a cell, it would pick out that patient's bin in each of them, and so the whole record.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.data.records import Rows
from fedstudy.models.neural.compiled import compiled
from fedstudy.models.trees.forest import Forest, TreeSetup
from fedstudy.models.trees.gradients import Derivatives

_NO_CODE = np.iinfo(np.uint16).max


@compiled
def _add(
    sums: Floats, slots: Ints, bins: NDArray[np.int32], gradients: Floats, hessians: Floats, shares: Floats
) -> None:
    """Adds each row to its bins [row, input], in its slot of `sums`. A row with the slot -1 is passed over."""
    for row in range(len(slots)):
        if slots[row] >= 0:
            node, gradient, hessian, share = sums[slots[row]], gradients[row], hessians[row], shares[row]
            for place in bins[row]:
                node[place, 0] += gradient
                node[place, 1] += hessian
                node[place, 2] += share


class BinnedRows:
    """One trial's training rows. What it keeps between calls only saves time: replies depend on the forest alone."""

    def __init__(self, setup: TreeSetup, rows: Rows) -> None:
        """Bins rows whose features are already the model's inputs."""
        labels, self._shares = rows.labels, rows.shares
        self._setup, self._codes = setup, setup.bins.codes(rows.features)
        # Compiled code checks no index.
        if (self._codes >= setup.bins.sizes[:, None]).any():
            raise ValueError("The edges do not rise")
        self._bins = (self._codes.T + setup.bins.starts).astype(np.int32, order="C")
        self._gappy = not self._codes.all()
        self._derivatives = Derivatives(setup, rows)
        self._weights = setup.weights[labels] * setup.unit
        self._rows = np.arange(len(labels))
        self._seen: Forest | None = None

    def histograms(self, forest: Forest, nodes: Ints) -> Floats:
        """Returns [node, bin, (gradient, hessian, patients)] for leaves of the round that is growing."""
        self._follow(forest)
        splits, _ = forest.span(len(forest.ends), self._setup.outputs)
        slots = np.full(self._setup.outputs + 2 * (splits.stop - splits.start), -1)
        slots[nodes] = np.arange(len(nodes))
        sums = np.zeros((len(nodes), self._setup.bins.cells, 3))
        for at, gradients, hessians in zip(self._at, self._gradients, self._hessians, strict=True):
            _add(sums, slots.take(at), self._bins, gradients, hessians, self._shares)
        return sums

    def by_period(self, forest: Forest) -> Floats:
        """Returns the events that each period has and that the finished rounds expect, as `Derivatives` sums them."""
        self._follow(forest)
        return self._derivatives.by_period(self._logits)

    def _follow(self, forest: Forest) -> None:
        if forest is self._seen:
            return
        # The last forest is forgotten meanwhile, in case a faulty forest stops this half-way.
        seen, self._seen = self._seen, None
        afresh = seen is None or not forest.extends(seen)
        if seen is None or afresh:
            seen = Forest.bare(self._setup)
            self._logits = np.repeat(self._setup.prior[:, None], len(self._rows), axis=1)
            self._begin_round()
        for number in range(len(seen.ends), len(forest.ends) + 1):
            splits, nodes = forest.span(number, self._setup.outputs)
            self._descend(forest.splits[splits], max(len(seen.splits) - splits.start, 0))
            if number < len(forest.ends):
                self._logits += forest.values[nodes].astype(np.float64).take(self._at)
                self._begin_round()
        if afresh or len(forest.ends) > len(seen.ends):
            self._differentiate(forest)
        self._seen = forest

    def _begin_round(self) -> None:
        """Puts every row back at the roots."""
        self._at: Ints = np.repeat(np.arange(self._setup.outputs)[:, None], len(self._rows), axis=1)

    def _differentiate(self, forest: Forest) -> None:
        gradients, hessians = self._derivatives.at(self._logits, forest.factors)
        self._gradients = np.rint(gradients * self._weights)
        # A hessian is never 0, so that only an empty cell has no hessian.
        self._hessians = np.maximum(np.rint(hessians * self._weights), 1)

    def _descend(self, splits: Ints, done: int) -> None:
        """Moves the rows through one round's splits after the first `done`, a level at a time."""
        while done < len(splits):
            known = self._setup.outputs + 2 * done
            count = int(np.logical_and.accumulate(splits[done:, 0] < known).sum())
            if not count:
                raise ValueError("A split names a node that does not exist")
            nodes, inputs, cuts, gaps_left = splits[done : done + count].astype(np.int64).T
            left, start = np.arange(known), np.zeros(known, dtype=np.int64)
            cut, gaps_right = np.full(known, _NO_CODE, dtype=np.uint16), np.zeros(known, dtype=bool)
            left[nodes], start[nodes] = known + 2 * np.arange(count), inputs * len(self._rows)
            cut[nodes], gaps_right[nodes] = cuts, gaps_left == 0
            codes = self._codes.take(start.take(self._at) + self._rows)
            right = codes >= cut.take(self._at)
            if self._gappy:
                right |= (codes == 0) & gaps_right.take(self._at)
            self._at = left.take(self._at) + right
            done += count


@compiled
def cell_ends(own: Floats, sibling: Floats, parent_ends: Mask, starts: Ints, sizes: Ints, least: int) -> Mask:
    """Marks the last bin of each cell, from two sibling nodes' patients by bin. Gaps count as an input's first bin.

    One sibling's sums and their parent's give the other's. So the two share their cells, which are made of whole
    cells of the parent, and each has in every cell either nobody or at least `least` patients.
    """
    ends = np.zeros(len(own), dtype=np.bool_)
    for at in range(len(starts)):
        start, stop = starts[at], starts[at] + sizes[at]
        own_after, sibling_after = own[start:stop].sum(), sibling[start:stop].sum()
        own_within = sibling_within = 0.0
        for place in range(start, stop):
            own_within, own_after = own_within + own[place], own_after - own[place]
            sibling_within, sibling_after = sibling_within + sibling[place], sibling_after - sibling[place]
            few = 0 < own_within < least or 0 < sibling_within < least
            if parent_ends[place] and not (few or 0 < own_after < least or 0 < sibling_after < least):
                ends[place] = True
                own_within = sibling_within = 0.0
        ends[stop - 1] = True
    return ends


def by_cell(histograms: NDArray[Any], ends: Mask) -> NDArray[Any]:
    """Turns sums [node, bin, ...] into sums [cell, ...], with the cells of one node after another."""
    firsts = np.concatenate([[0], np.flatnonzero(ends)[:-1] + 1])
    return np.add.reduceat(histograms.reshape(ends.size, -1), firsts)
