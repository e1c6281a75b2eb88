"""Rows told apart by their values alone, so that a sample of them owes nothing to their order."""

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints
from fedstudy.data.cohort.column_blocks import column_blocks

_ODD, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)
_ROWS_AT_ONCE = 8_192


def canonical(values: Floats) -> Floats:
    """Gives every zero one bit pattern and every gap another, so that equal values have equal bytes."""
    return np.where(np.isnan(values), np.nan, values + 0.0)


def digests(values: Floats) -> NDArray[np.uint64]:
    """Hashes each row to 64 bits. Equal rows, gaps included, get equal hashes, whose order is as good as random."""
    found = np.zeros(len(values), dtype=np.uint64)
    for top in range(0, len(values), _ROWS_AT_ONCE):
        own, rows = found[top : top + _ROWS_AT_ONCE], values[top : top + _ROWS_AT_ONCE]
        for _, block in column_blocks(rows, range(values.shape[1])):
            for column in canonical(block).view(np.uint64):
                own += column
                for _ in range(2):
                    own ^= own >> _HALF
                    own *= _ODD
                own += _ODD
    return found


def sampled(hashes: NDArray[np.uint64], most: int) -> Ints:
    """Picks at most `most` rows by their `digests`, spread evenly over those so that tied rows keep their share."""
    if len(hashes) <= most:
        return np.arange(len(hashes))
    return np.argsort(hashes)[np.arange(most) * len(hashes) // most]
