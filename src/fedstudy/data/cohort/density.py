"""The local outlier factor, for rows with gaps.

It gives scikit-learn's results. Every `check` needs it, and importing scikit-learn would make a small study's check
two-thirds slower.
"""

import numpy as np

from fedstudy.arrays import Floats, Ints

NEIGHBOURS = 20

_REFERENCE_ROWS = 1_000  # neighbours are sought among this many, so that time grows only in step with the rows
_LONG, _REFERENCE_ROWS_IF_LONG = 100_000, 250
_DONORS = 10
_CHUNK = 1_000


def outlier_factors(points: Floats, doubt_above: float) -> Floats:
    """Returns each point's local outlier factor.

    The points must be distinct, centred on their medians, and in an order that makes the first ones a fair sample.
    """
    gappy = points[: _REFERENCE_ROWS if len(points) <= _LONG else _REFERENCE_ROWS_IF_LONG]
    reference = _filled(gappy, gappy)
    own = _neighbours(reference, reference, are_reference=True)
    radii = own[1].max(axis=1)

    def reach(near: Ints, distances: Floats) -> Floats:
        mean: Floats = np.maximum(distances, radii[near]).mean(axis=1) + 1e-10
        return mean

    densities = 1 / reach(*own)

    def factor(near: Ints, distances: Floats) -> Floats:
        ratio: Floats = densities[near].mean(axis=1) * reach(near, distances)
        return ratio

    factors = [factor(*own)]
    for start in range(len(reference), len(points), _CHUNK):
        rows = points[start : start + _CHUNK]
        factors.append(factor(*_neighbours(np.nan_to_num(rows), reference)))
        # The median is a quick filling, but can itself put a row where no patient is. Such rows get a second look.
        doubted = (factors[-1] > doubt_above) & np.isnan(rows).any(axis=1)
        if doubted.any():
            factors[-1][doubted] = factor(*_neighbours(_filled(rows[doubted], gappy), reference))
    return np.concatenate(factors)


def _neighbours(points: Floats, reference: Floats, are_reference: bool = False) -> tuple[Ints, Floats]:
    """Returns the places in `reference` of each point's nearest neighbours, and the distances to them."""
    squares = points @ (-2 * reference.T)
    squares += (reference**2).sum(axis=1)
    if are_reference:
        np.fill_diagonal(squares, np.inf)
    near = np.argpartition(squares, NEIGHBOURS, axis=1)[:, :NEIGHBOURS]
    squares = np.take_along_axis(squares, near, axis=1) + (points**2).sum(axis=1, keepdims=True)
    return near, np.sqrt(np.maximum(squares, 0))


def _filled(points: Floats, reference: Floats) -> Floats:
    """Fills each gap with the mean of the rows that are nearest in the shared columns, or else with the median."""
    filled, rows = points.copy(), np.isnan(points).any(axis=1)
    if rows.any():
        mine, theirs = np.nan_to_num(points[rows]), np.nan_to_num(reference)
        i_have, they_have = (1.0 - np.isnan(each) for each in (points[rows], reference))
        squares, shared = mine**2 @ they_have.T - 2 * mine @ theirs.T + i_have @ theirs.T**2, i_have @ they_have.T
        distances = np.divide(squares, shared, out=np.full(shared.shape, np.inf), where=shared > 0)
        near = np.zeros(distances.shape)
        np.put_along_axis(near, np.argpartition(distances, _DONORS, axis=1)[:, :_DONORS], 1, axis=1)
        filled[rows] = np.where(i_have, mine, near @ theirs / np.maximum(near @ they_have, 1))
    return filled
