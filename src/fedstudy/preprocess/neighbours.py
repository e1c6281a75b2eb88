"""Finds the rows that are near a row, for SMOTE, without comparing every pair."""

import numpy as np

from fedstudy.arrays import Floats, Ints

# No index helps an exact search in many columns, so more points than this are searched in groups of similar ones.
MOST_COMPARED = 20_000

_ROUNDING = 1e-9  # squared distances that come from dot products are good to this share of the squared lengths
_CHUNK_CELLS = 500_000


def similar_groups(points: Floats, most: int) -> list[Ints]:
    """Halves the points along the axis that varies most, as a k-d tree does, until no group has more than `most`."""
    groups = [np.arange(len(points))]
    while max(map(len, groups)) > most:
        axes = (points[group].var(axis=0).argmax() for group in groups)
        orders = (group[np.argsort(points[group, at], kind="stable")] for group, at in zip(groups, axes, strict=True))
        groups = [half for order in orders for half in np.array_split(order, 2)]
    return groups


def nearest_others(points: Floats, count: int) -> Ints:
    """Returns each point's `count` nearest others [point, neighbour], the nearest first."""
    found = np.empty((len(points), count + 1), dtype=np.int64)
    for group in similar_groups(points, MOST_COMPARED):
        found[group] = group[_nearest(points[group], count + 1)]
    # A point is not its own neighbour, but among equal points it need not come first.
    itself_last = np.argsort(found == np.arange(len(points))[:, None], axis=1, kind="stable")
    return np.take_along_axis(found, itself_last, axis=1)[:, :count]


def _nearest(points: Floats, count: int) -> Ints:
    """Compares every pair by dot products. Where those tie, or their rounding could matter, a k-d tree decides."""
    from scipy.spatial import KDTree

    lengths, looked = (points**2).sum(axis=1), min(count + 1, len(points))
    ours, theirs = np.column_stack([points, np.ones(len(points))]), np.vstack([-2 * points.T, lengths])
    found, is_tied = np.empty((len(points), count), dtype=np.int64), np.empty(len(points), dtype=bool)
    for rows in np.array_split(np.arange(len(points)), -(-(len(points) ** 2) // _CHUNK_CELLS)):
        squares = ours[rows] @ theirs  # less the point's own squared length
        near = np.argpartition(squares, looked - 1, axis=1)[:, :looked]
        squares = np.take_along_axis(squares, near, axis=1)
        found[rows] = np.take_along_axis(near, squares.argsort(axis=1), axis=1)[:, :count]
        is_tied[rows] = np.diff(np.sort(squares, axis=1), axis=1).min(axis=1) <= _ROUNDING * lengths.max()
    if is_tied.any():
        found[is_tied] = KDTree(points).query(points[is_tied], count)[1]
    return found
