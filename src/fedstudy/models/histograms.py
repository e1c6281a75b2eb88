"""A site's half of growing trees: follows its rows down the forest, and sums their gradients by node and bin.

A gradient and its hessian are held as one complex number, so that one sweep adds both. Each is an integer.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

from fedstudy.data.records import Floats, Ints
from fedstudy.models.forest import Forest, Ground

Pairs = NDArray[np.complex128]

_BLOCK = 1 << 17  # values added in one call: enough to pay for the call, and few enough to stay in the cache
_NO_CODE = np.iinfo(np.uint16).max


class BinnedRows:
    """One trial's training rows. What it keeps between calls only saves time: replies depend on the forest alone."""

    def __init__(self, ground: Ground, inputs: Floats, labels: Ints) -> None:
        self._ground, self._codes = ground, ground.bins.codes(inputs)
        self._cells = np.ascontiguousarray(self._codes.T) + ground.bins.starts.astype(np.int32)
        self._gappy = not self._codes.all()
        self._truth = labels == np.arange(len(ground.counts))[-ground.outputs :, None]
        self._weights = ground.weights[labels] * ground.unit
        self._rows = np.arange(len(labels))
        self._seen: Forest | None = None

    def histograms(self, forest: Forest, nodes: Ints) -> Floats:
        """[node, cell, (gradient, hessian)] for leaves of the round that is growing."""
        self._follow(forest)
        outputs, cells = self._ground.outputs, self._ground.bins.cells
        splits, _ = forest.span(len(forest.ends), outputs)
        slots = np.full(outputs + 2 * (splits.stop - splits.start), len(nodes), dtype=np.min_scalar_type(len(nodes)))
        slots[nodes] = np.arange(len(nodes))
        sums = np.zeros((len(nodes), cells), dtype=np.complex128)
        for at, gradients in zip(self._at, self._gradients, strict=True):
            of_row = slots.take(at)
            rows = np.flatnonzero(of_row < len(nodes))
            if len(nodes) > 1:
                rows = rows.take(np.argsort(of_row.take(rows), kind="stable"))
            self._add(sums, rows, of_row.take(rows), gradients.take(rows))
        return sums.view(np.float64).reshape(len(nodes), cells, 2)

    def _add(self, sums: Pairs, rows: Ints, slots: Ints, gradients: Pairs) -> None:
        """A sparse matrix with a 1 for each of a row's cells, times the gradients. `slots` rise."""
        width, cells = self._cells.shape[1], sums.shape[1]
        blocks = -(-len(rows) * width // max(_BLOCK, 4 * cells))
        ones = np.ones(-(-len(rows) // max(blocks, 1)) * width, dtype=np.complex128)
        for start, stop in pairwise(len(rows) * np.arange(blocks + 1) // max(blocks, 1)):
            first, last = int(slots[start]), int(slots[stop - 1])
            places = self._cells.take(rows[start:stop], axis=0)
            if last > first:
                places += (slots[start:stop, None].astype(np.int32) - first) * cells
            ends = np.arange(0, places.size + 1, width, dtype=np.int32)
            shape = ((last + 1 - first) * cells, stop - start)
            matrix = csc_array((ones[: places.size], places.ravel(), ends), shape=shape)
            sums[first : last + 1] += np.asarray(matrix @ gradients[start:stop]).reshape(-1, cells)

    def _follow(self, forest: Forest) -> None:
        # Forgotten meanwhile, in case a faulty forest stops this half-way.
        seen, self._seen = self._seen, None
        if seen is None or not forest.extends(seen):
            seen = Forest.bare()
            self._logits = np.repeat(self._ground.prior[:, None], len(self._rows), axis=1)
            self._begin_round()
        for number in range(len(seen.ends), len(forest.ends) + 1):
            splits, nodes = forest.span(number, self._ground.outputs)
            self._descend(forest.splits[splits], max(len(seen.splits) - splits.start, 0))
            if number < len(forest.ends):
                self._logits += forest.values[nodes].astype(np.float64).take(self._at)
                self._begin_round()
        self._seen = forest

    def _begin_round(self) -> None:
        """The derivatives of the log loss, as XGBoost takes them."""
        if self._ground.outputs == 1:
            risks = 1 / (1 + np.exp(np.minimum(-self._logits, 700)))
            curvatures = risks * (1 - risks)
        else:
            odds = np.exp(self._logits - self._logits.max(axis=0))
            # Class by class, since numpy's own order of adding depends on the number of rows.
            risks = odds / sum(odds)
            curvatures = 2 * risks * (1 - risks)
        self._gradients = np.empty(risks.shape, dtype=np.complex128)
        self._gradients.real = np.rint((risks - self._truth) * self._weights)
        # Never 0, so that only an empty cell has no hessian.
        self._gradients.imag = np.maximum(np.rint(curvatures * self._weights), 1)
        self._at: Ints = np.repeat(np.arange(len(risks))[:, None], len(self._rows), axis=1)

    def _descend(self, splits: Ints, done: int) -> None:
        """Moves the rows through one round's splits after the first `done`, a level at a time."""
        while done < len(splits):
            known = self._ground.outputs + 2 * done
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
