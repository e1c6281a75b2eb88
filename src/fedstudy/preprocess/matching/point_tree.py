"""A k-d tree of points, some of which may have been taken out. Equal points share one leaf, however many they are."""

from typing import NamedTuple

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.compiling.compiler import compiled

LEAF = 16  # the most points in a leaf, unless they are all equal
_SAMPLE = 32  # the points that choose a node's cut


class PointTree(NamedTuple):
    """Each point has a slot, and a node holds a run of slots. The root is node 0."""

    points: Floats  # [slot, axis]
    origins: Ints  # [slot]: the point's place among those that were given
    leaves: Ints  # [slot]
    starts: Ints  # [node]
    ends: Ints
    parents: Ints  # -1 at the root
    children: Ints  # the first of two in a row, or 0 at a leaf
    low: Floats  # [node, axis]: the box around its points
    high: Floats
    held: Ints  # [node]: how many of its points are still in
    is_in: Mask  # [slot]


def tree_of(points: Floats) -> PointTree:
    origins, starts, ends, parents, children = _cut_up(points)
    points, sizes, leaves = points[origins], ends - starts, np.flatnonzero(children == 0)
    leaves = leaves[starts[leaves].argsort()]
    low, high = np.empty((2, len(starts), points.shape[1]))
    low[leaves], high[leaves] = (bound.reduceat(points, starts[leaves]) for bound in (np.minimum, np.maximum))
    _join_boxes(children, low, high)
    by_slot, is_in = leaves.repeat(sizes[leaves]), np.ones(len(points), dtype=bool)
    return PointTree(points, origins, by_slot, starts, ends, parents, children, low, high, sizes, is_in)


@compiled
def _cut_up(points: Floats) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    order, nodes = np.arange(len(points)), np.zeros((4, 2 * len(points)), dtype=np.int64)
    starts, ends, parents, children = nodes[0], nodes[1], nodes[2], nodes[3]
    ends[0], parents[0], node, count = len(points), -1, 0, 1
    while node < count:
        start, end = starts[node], ends[node]
        if end - start > LEAF:
            axis, cut = _widest(points, order, start, end, (end - start) // _SAMPLE + 1)
            if axis < 0:
                axis, cut = _widest(points, order, start, end, 1)
            if axis >= 0:
                middle = start
                for at in range(start, end):
                    if points[order[at], axis] <= cut:
                        order[at], order[middle] = order[middle], order[at]
                        middle += 1
                starts[count], ends[count], starts[count + 1], ends[count + 1] = start, middle, middle, end
                children[node], parents[count], parents[count + 1] = count, node, node
                count += 2
        node += 1
    return order, starts[:count], ends[:count], parents[:count], children[:count]


@compiled
def _widest(points: Floats, order: Ints, start: int, end: int, step: int) -> tuple[int, float]:
    """Returns the axis along which these points spread most, or -1 if they are equal, and the middle of the spread."""
    widest, spread, cut = -1, 0.0, 0.0
    for axis in range(points.shape[1]):
        low, high = np.inf, -np.inf
        for at in range(start, end, step):
            low, high = min(low, points[order[at], axis]), max(high, points[order[at], axis])
        if high - low > spread:
            middle = (low + high) / 2
            widest, spread, cut = axis, high - low, middle if middle < high else low
    return widest, cut


@compiled
def _join_boxes(children: Ints, low: Floats, high: Floats) -> None:
    for node in range(len(children) - 1, -1, -1):
        first = children[node]
        if first:
            for axis in range(low.shape[1]):
                low[node, axis] = min(low[first, axis], low[first + 1, axis])
                high[node, axis] = max(high[first, axis], high[first + 1, axis])


@compiled
def square_to(point: Floats, low: Floats, high: Floats, row: int) -> float:
    """Returns the squared distance to a box, or with `low` as `high` to a point.

    Rounding decides which distances tie, so the squares are added as NumPy adds up to 128 numbers.
    """

    def square(axis: int) -> float:
        gap: float = max(low[row, axis] - point[axis], point[axis] - high[row, axis], 0.0)
        return gap * gap

    whole = len(point) // 8 * 8
    a = b = c = d = e = f = g = h = 0.0
    for at in range(0, whole, 8):
        a, b, c, d = a + square(at), b + square(at + 1), c + square(at + 2), d + square(at + 3)
        e, f, g, h = e + square(at + 4), f + square(at + 5), g + square(at + 6), h + square(at + 7)
    total = ((a + b) + (c + d)) + ((e + f) + (g + h))
    for at in range(whole, len(point)):
        total += square(at)
    return total


@compiled
def least_square(tree: PointTree, point: Floats, enough: float, stack: Ints) -> float:
    """Returns the squared distance to the nearest point that is still in, or `enough` if that is more."""
    points, low, high = tree.points, tree.low, tree.high
    least, depth, stack[0] = np.inf, 1, 0
    while depth and least > enough:
        depth -= 1
        node = stack[depth]
        if not tree.held[node] or square_to(point, low, high, node) >= least:
            continue
        first = tree.children[node]
        if first:
            second_is_nearer = square_to(point, low, high, first + 1) < square_to(point, low, high, first)
            stack[depth], stack[depth + 1] = first + 1 - second_is_nearer, first + second_is_nearer
            depth += 2
        elif tree.ends[node] - tree.starts[node] > LEAF:
            least = square_to(point, low, high, node)
        else:
            for slot in range(tree.starts[node], tree.ends[node]):
                if tree.is_in[slot]:
                    least = min(least, square_to(point, points, points, slot))
    return max(least, enough)


@compiled
def nodes_within(tree: PointTree, point: Floats, reach: float, size: int, stack: Ints, found: Ints) -> Ints:
    """Returns nodes that hold all points within this squared distance. Each is a leaf, or has at most `size` slots."""
    low, high = tree.low, tree.high
    count, depth, stack[0] = 0, 1, 0
    while depth:
        depth -= 1
        node = stack[depth]
        if not tree.held[node] or square_to(point, low, high, node) > reach:
            continue
        if tree.children[node] and tree.ends[node] - tree.starts[node] > size:
            stack[depth], stack[depth + 1] = tree.children[node], tree.children[node] + 1
            depth += 2
        else:
            found[count] = node
            count += 1
    return found[:count]


@compiled
def take_out(tree: PointTree, slot: int) -> None:
    tree.is_in[slot], node = False, tree.leaves[slot]
    while node >= 0:
        tree.held[node] -= 1
        node = tree.parents[node]
