"""Draws a control for each case in turn, from its close matches or else from its nearest controls.

The free controls stand in a shuffled list. A case first looks for close matches at `FIRST_LOOK` random places of it.
Only if it finds none is the whole list searched, through a tree.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.compiling.compiler import compiled
from fedstudy.preprocess.matching.point_tree import (
    LEAF,
    PointTree,
    least_square,
    nodes_within,
    square_to,
    take_out,
    tree_of,
)

# Controls this near a case, in standard deviations, are all close matches.
CALIPER = 0.2
FIRST_LOOK = 2_000

_REGION_BITS = 8  # slots are cut into at most 256 regions, by which the first look passes over far controls


class _Free(NamedTuple):
    """The list of free controls. It is cut into pages, so that many equal controls are counted without a visit."""

    slots: Ints  # [place]: the control's slot in the tree
    # [place]: the first slot of its equals. The first look reads at random, and this keeps it in the cache.
    alike: NDArray[np.int32]
    places: Ints  # [slot]
    page: int  # the places to a page
    crowds: Ints  # [node]: for a leaf of many equal controls, its row of `on_pages`, and otherwise -1
    on_pages: Ints  # [crowd, page]


def matches(cases: Floats, controls: Floats, reuse: bool, rng: np.random.Generator) -> Ints:
    tree = tree_of(np.ascontiguousarray(controls))
    slots = tree.origins.argsort()[rng.permutation(len(controls))]
    page = math.isqrt(len(controls)) // 4 + 1
    pages = len(controls) // page + 1
    is_crowd = (tree.children == 0) & (tree.held > max(pages, LEAF))
    crowds, on_pages = np.where(is_crowd, is_crowd.cumsum() - 1, -1), np.zeros((is_crowd.sum(), pages), dtype=np.int64)
    leaves = tree.leaves[slots]
    crowded = np.flatnonzero(is_crowd[leaves])
    np.add.at(on_pages, (crowds[leaves[crowded]], crowded // page), 1)
    alike = np.where(tree.held[leaves] > LEAF, tree.starts[leaves], slots).astype(np.int32)
    free = _Free(slots, alike, slots.argsort(), page, crowds, on_pages)
    shift = max(len(controls).bit_length() - _REGION_BITS, 0)
    return tree.origins[_drawn(np.ascontiguousarray(cases), tree, free, reuse, FIRST_LOOK, shift, rng)]


@compiled
def _drawn(
    cases: Floats, tree: PointTree, free: _Free, reuse: bool, first_look: int, shift: int, rng: np.random.Generator
) -> Ints:
    """Returns each case's control as a slot. A region has 2 ** `shift` slots."""
    chosen, left = np.empty(len(cases), dtype=np.int64), len(free.slots)
    stack, nodes = np.empty(len(tree.starts) + 1, dtype=np.int64), np.empty(len(tree.starts), dtype=np.int64)
    is_near, counts = np.empty(2**_REGION_BITS, dtype=np.bool_), np.empty(free.on_pages.shape[1], dtype=np.int64)
    for turn in range(len(cases)):
        case, close = cases[turn], chosen[:0]
        if left > first_look:
            is_near[:] = False
            for node in nodes_within(tree, case, CALIPER**2, 1 << shift, stack, nodes):
                is_near[tree.starts[node] >> shift : ((tree.ends[node] - 1) >> shift) + 1] = True
            close = _close_among(rng.integers(0, left, first_look), case, tree.points, free, is_near, shift)
        if len(close):
            place = close[rng.integers(0, len(close))]
        else:
            reach = least_square(tree, case, CALIPER**2, stack)
            total = _count_by_page(nodes_within(tree, case, reach, 0, stack, nodes), case, reach, tree, free, counts)
            place = _place_of(int(rng.integers(0, total)), case, reach, tree.points, free, counts)
        chosen[turn] = free.slots[place]
        if not reuse:
            left -= 1
            _remove(place, left, tree, free)
    return chosen


@compiled
def _close_among(places: Ints, case: Floats, points: Floats, free: _Free, is_near: Mask, shift: int) -> Ints:
    """Moves the close matches to the front, and returns them. Loops with no branch let many reads wait at once."""
    alike, near, close = free.alike, 0, 0
    for at in range(len(places)):
        places[near] = place = places[at]
        near += is_near[alike[place] >> shift]
    for at in range(near):
        places[close] = place = places[at]
        close += square_to(case, points, points, alike[place]) <= CALIPER**2
    return places[:close]


@compiled
def _count_by_page(leaves: Ints, case: Floats, reach: float, tree: PointTree, free: _Free, counts: Ints) -> int:
    """Fills `counts` with each page's free controls that are within reach, and returns their total."""
    points, total = tree.points, 0
    counts[:] = 0
    for leaf in leaves:
        crowd = free.crowds[leaf]
        if crowd >= 0:
            total += tree.held[leaf]
            for page in range(len(counts)):
                counts[page] += free.on_pages[crowd, page]
        else:
            for slot in range(tree.starts[leaf], tree.ends[leaf]):
                if tree.is_in[slot] and square_to(case, points, points, slot) <= reach:
                    total += 1
                    counts[free.places[slot] // free.page] += 1
    return total


@compiled
def _place_of(rank: int, case: Floats, reach: float, points: Floats, free: _Free, counts: Ints) -> int:
    """Returns the place of the control within reach that has `rank` such controls before it in the list."""
    page = 0
    while rank >= counts[page]:
        rank -= counts[page]
        page += 1
    place = page * free.page - 1
    while rank >= 0:
        place += 1
        rank -= square_to(case, points, points, free.alike[place]) <= reach
    return place


@compiled
def _remove(place: int, last: int, tree: PointTree, free: _Free) -> None:
    """Moves the last free control to this place."""
    taken, moved = free.slots[place], free.slots[last]
    for slot, at, change in ((taken, place, -1), (moved, last, -1), (moved, place, 1)):
        crowd = free.crowds[tree.leaves[slot]]
        if crowd >= 0:
            free.on_pages[crowd, at // free.page] += change
    free.slots[place], free.alike[place], free.places[moved] = moved, free.alike[last], place
    take_out(tree, taken)
