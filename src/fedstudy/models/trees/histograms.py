"""A site's half of growing trees: follows its rows down the forest, and sums their gradients by node and bin.

Gradients and hessians are integers, and shares of patients are multiples of a power of two. So every sum is exact.

Neighbouring bins are joined into cells before their sums leave. A patient's gradient is the same under every input.
If it stood alone in a cell, it would pick out that patient's bin in each of them, and so the whole record.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.compiling.compiler import compiled
from fedstudy.data.records import Rows
from fedstudy.models.trees.forest import Forest, TreeSetup
from fedstudy.models.trees.gradients import Derivatives
from fedstudy.models.trees.row_loops import add_leaves, histograms_of, in_fixed_point, part_rows


class BinnedRows:
    """One trial's training rows. What it keeps between calls only saves time: replies depend on the forest alone."""

    def __init__(self, setup: TreeSetup, rows: Rows) -> None:
        """Bins rows whose features are already the model's inputs."""
        self._setup, self._by_input = setup, setup.bins.codes(rows.features)
        # Compiled code checks no index.
        if (
            len(self._by_input) != len(setup.bins.sizes)
            or (self._by_input.max(axis=1, initial=0) >= setup.bins.sizes).any()
        ):
            raise ValueError("The edges do not rise, or are of other inputs")
        self._by_row = np.ascontiguousarray(self._by_input.T)
        self._starts = np.append(setup.bins.starts, setup.bins.cells)
        self.size = rows.features.size
        self._derivatives = Derivatives(setup, rows)
        self._weights = setup.weights[rows.labels] * setup.unit
        self._figures = np.zeros((setup.outputs, len(rows), 3))
        self._figures[..., 2] = rows.shares
        self._seen: Forest | None = None

    def histograms(self, forest: Forest, nodes: Ints) -> Floats:
        """Returns [node, bin, (gradient, hessian, patients)] for leaves of the round that is growing."""
        self._follow(forest)
        return histograms_of(self._spans[nodes], self._order, self._by_row, self._starts, self._figures)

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
            self._logits = np.full(self._figures.shape[:2], self._setup.prior[:, None])
            self._begin_round()
        for number in range(len(seen.ends), len(forest.ends) + 1):
            splits, nodes = forest.span(number, self._setup.outputs)
            self._descend(forest.splits[splits][max(len(seen.splits) - splits.start, 0) :].astype(np.int64))
            if number < len(forest.ends):
                values = forest.values[nodes].astype(np.float64).reshape(len(self._spans))
                add_leaves(self._logits, values, self._spans, self._order)
                self._begin_round()
        if afresh or len(forest.ends) > len(seen.ends):
            in_fixed_point(self._figures, *self._derivatives.at(self._logits, forest.factors), self._weights)
        self._seen = forest

    def _begin_round(self) -> None:
        """Puts every row back at the roots."""
        outputs, rows = self._logits.shape
        self._order = np.tile(np.arange(rows, dtype=np.uint32), outputs)
        # By node: where its rows start and stop in the order, and its output. A node that is split has no rows.
        self._spans = np.array([(output * rows, (output + 1) * rows, output) for output in range(outputs)], np.int64)

    def _descend(self, splits: Ints) -> None:
        """Moves the rows through more of the round's splits."""
        known = len(self._spans)
        for number, (node, column, _, _) in enumerate(splits.tolist()):
            if not (0 <= node < known + 2 * number and 0 <= column < len(self._by_input)):
                raise ValueError("A split names a node or an input that does not exist")
        self._spans = np.concatenate([self._spans, np.empty((2 * len(splits), 3), np.int64)])
        part_rows(splits, known, self._spans, self._order, self._by_input, np.empty(len(self._weights), np.uint32))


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
