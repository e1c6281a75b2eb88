"""Rows told apart by their values alone, so that a sample of them owes nothing to their order."""

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints

_ODD = np.uint64(0x9E3779B97F4A7C15)


def canonical(values: Floats) -> Floats:
    """Gives every zero one bit pattern and every gap another, so that equal values have equal bytes."""
    return np.where(np.isnan(values), np.nan, values + 0.0)


def digests(values: Floats) -> NDArray[np.uint64]:
    """Hashes each row to 64 bits. Equal rows, gaps included, get equal hashes, whose order is as good as random."""
    found = np.zeros(len(values), dtype=np.uint64)
    for column in values.T:
        found += canonical(column).view(np.uint64)
        for _ in range(2):
            found ^= found >> np.uint64(32)
            found *= _ODD
        found += _ODD
    return found


def sampled(values: Floats, most: int) -> Ints:
    """Picks at most `most` rows, spread evenly over their hashes so that tied rows keep their share."""
    if len(values) <= most:
        return np.arange(len(values))
    return np.argsort(digests(values))[np.arange(most) * len(values) // most]
