"""Unusual values and rows, among the number columns of one site."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from fedstudy.arrays import Floats, Mask
from fedstudy.data.cohort.density import NEIGHBOURS, outlier_factors
from fedstudy.data.cohort.sample import digests
from fedstudy.data.schema import Schema

Detector = Literal["iqr", "zscore", "density"]

LEAST_VALUES = 10  # fewer say nothing of what is usual
SDS = 3.0
IQRS = 1.5
FACTOR = 2.0  # the local outlier factor above which a row is flagged

_FAR = 1e4  # in interquartile ranges; a farther value would drown other distances in rounding


def outlying(schema: Schema, features: Floats, kinds: Sequence[Detector]) -> Mask:
    """Marks the rows that any of these detectors flags."""
    flagged = isolated(schema, features) if "density" in kinds else np.zeros(len(features), dtype=bool)
    if set(kinds) - {"density"}:
        for at in schema.numbers:
            for kind, values in unusual(features[:, at]).items():
                if kind in kinds:
                    flagged |= values
    return flagged


def unusual(column: Floats) -> dict[Detector, Mask]:
    """Marks the values of one column that each rule flags. A gap is never flagged."""
    column = np.ascontiguousarray(column)
    values, heaps = _without_heaps(column)
    if len(values) < LEAST_VALUES:
        return {kind: np.zeros(len(column), dtype=bool) for kind in ("zscore", "iqr")}
    mean, sd = values.mean(), values.std()
    first, third = np.quantile(values, [0.25, 0.75])
    fences: dict[Detector, tuple[float, float]] = {
        "zscore": (mean - SDS * sd, mean + SDS * sd),
        "iqr": (first - IQRS * (third - first), third + IQRS * (third - first)),
    }
    return {
        kind: (column < min([low, *heaps])) | (column > max([high, *heaps])) for kind, (low, high) in fences.items()
    }


def _without_heaps(column: Floats) -> tuple[Floats, list[float]]:
    """Returns the sorted values without their heaps, and the heaps.

    A heap is one value that makes up half of those left. By the spread of a count that is mostly zero, even 1 would be
    an outlier.
    """
    values, heaps = np.sort(column[~np.isnan(column)]), []
    while len(values):
        middles = values[[(len(values) - 1) // 2, len(values) // 2]]
        counts = np.searchsorted(values, middles, side="right") - np.searchsorted(values, middles)
        if 2 * counts.max() < len(values):
            break
        heaps.append(float(middles[counts.argmax()]))
        values = values[values != heaps[-1]]
    return values, heaps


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
    columns = []
    for at in schema.numbers:
        column = np.ascontiguousarray(features[:, at])
        values, heaps = _without_heaps(column)
        if len(values) >= LEAST_VALUES and not heaps:
            first, median, third = np.quantile(values, [0.25, 0.5, 0.75])
            columns.append(np.clip((column - median) / (third - first), -_FAR, _FAR))
    return np.array(columns).reshape(len(columns), len(features)).T
