"""Unusual values and rows, among the number columns of one site.

The local outlier factor here gives scikit-learn's results. Importing that would make a small `check` two-thirds slower.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.data.cohort.column_blocks import Rising, column_blocks, counted
from fedstudy.data.cohort.sample import digests
from fedstudy.data.schema import Schema

Detector = Literal["iqr", "zscore", "density"]

LEAST_VALUES = 10  # fewer say nothing of what is usual
SDS = 3.0
IQRS = 1.5
FACTOR = 2.0  # the local outlier factor above which a row is flagged

_FAR = 1e4  # in interquartile ranges; a farther value would drown other distances in rounding
NEIGHBOURS = 20

_REFERENCE_ROWS = 1_000  # neighbours are sought among this many, so that time grows only in step with the rows
_LONG, _REFERENCE_ROWS_IF_LONG = 100_000, 250
_DONORS = 10
_CHUNK = 1_000


def outlying(schema: Schema, features: Floats, kinds: Sequence[Detector]) -> Mask:
    """Marks the rows that any of these detectors flags."""
    flagged = isolated(schema, features) if "density" in kinds else np.zeros(len(features), dtype=bool)
    if set(kinds) - {"density"}:
        for kind, (rows, _) in unusual(schema, features).items():
            flagged |= rows & (kind in kinds)
    return flagged


def unusual(schema: Schema, features: Floats) -> dict[Detector, tuple[Mask, Ints]]:
    """For each rule, marks the rows with a value that it flags, and counts those in each number column."""
    numbers = schema.numbers
    found: dict[Detector, tuple[Mask, Ints]] = {
        kind: (np.zeros(len(features), bool), np.zeros(len(numbers), np.int64)) for kind in ("zscore", "iqr")
    }
    for own, block in column_blocks(features, numbers):
        rising, heaps = _without_heaps(block)
        (mean, sd), (first, third) = rising.means_and_sds(), rising.quantiles([0.25, 0.75]).T
        fences = (mean - SDS * sd, mean + SDS * sd), (first - IQRS * (third - first), third + IQRS * (third - first))
        for (rows, counts), (low, high) in zip(found.values(), fences, strict=True):
            flagged = (block < np.fmin(low, heaps[:, 0])[:, None]) | (block > np.fmax(high, heaps[:, 1])[:, None])
            flagged[rising.counts < LEAST_VALUES] = False
            rows |= flagged.any(axis=0)
            counts[own] = counted(flagged)
    return found


def _without_heaps(block: Floats) -> tuple[Rising, Floats]:
    """Returns the sorted values without their heaps, and each column's least and greatest heap, or NaN.

    A heap is one value that makes up half of those left. By the spread of a count that is mostly zero, even 1 would be
    an outlier.
    """
    rising, heaps = Rising.of(block), np.full((len(block), 2), np.nan)
    while True:
        middles = rising.at(np.column_stack([(rising.counts - 1) // 2, rising.counts // 2]))
        lower, upper = (counted(rising.values == middle[:, None]) for middle in middles.T)
        heaped = np.flatnonzero((2 * np.maximum(lower, upper) >= rising.counts) & (rising.counts > 0))
        if not len(heaped):
            return rising, heaps
        heap, values = np.where(lower >= upper, *middles.T)[heaped], rising.values[heaped]
        heaps[heaped] = np.column_stack([np.fmin(heaps[heaped, 0], heap), np.fmax(heaps[heaped, 1], heap)])
        rising.values[heaped], rising.counts[heaped] = Rising.of(np.where(values == heap[:, None], np.nan, values))


def isolated(schema: Schema, features: Floats) -> Mask:
    """Marks the rows that lie much farther from their neighbours than those do from their own."""
    points = _scaled(schema, features)
    # Tied rows are at distance 0 from each other, which would make all rows near them outliers.
    _, first, places, copies = np.unique(digests(points), return_index=True, return_inverse=True, return_counts=True)
    judged = ~np.isnan(points[first]).all(axis=1)
    flagged = np.zeros(len(first), dtype=bool)
    if judged.sum() > 2 * NEIGHBOURS:
        flagged[judged] = outlier_factors(points[first[judged]], FACTOR) > FACTOR
    rows: Mask = (flagged & (copies <= NEIGHBOURS))[places]
    return rows


def _scaled(schema: Schema, features: Floats) -> Floats:
    """Returns the number columns that have no heap, in interquartile ranges from their medians."""
    columns = [np.zeros((0, len(features)))]
    for _, block in column_blocks(features, schema.numbers):
        rising, heaps = _without_heaps(block)
        used = (rising.counts >= LEAST_VALUES) & np.isnan(heaps[:, 0])
        first, median, third = rising.quantiles([0.25, 0.5, 0.75])[used].T[..., None]
        columns.append(np.clip((block[used] - median) / (third - first), -_FAR, _FAR))
    return np.concatenate(columns).T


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
