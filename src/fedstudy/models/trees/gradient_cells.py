"""Joins neighbouring bins into cells, so that no sum of gradients rests on too few patients.

A patient's gradient is the same under every input. If it stood alone in a cell, it would pick out that patient's bin
in each of them, and so the whole record.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.models.neural.compiled import compiled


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
