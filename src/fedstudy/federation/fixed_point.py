"""Numbers as wide integers, in which masks cancel exactly.

An integer is a few limbs of 48 bits along the first axis, the lowest first, with the point in the middle. Each limb
sits in an int64, so thousands can be added before anything is carried.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints

BITS = 48
FULL = (1 << BITS) - 1


def to_limbs(values: NDArray[Any], limbs: int, terms: int) -> Ints:
    """Raises OverflowError unless `terms` such numbers can be added."""
    numbers = np.asarray(values, dtype=np.float64)
    if not (np.abs(numbers) < 2.0 ** (BITS * limbs // 2 - 1) / terms).all():
        raise OverflowError
    rest, wide = np.rint(np.ldexp(numbers, BITS * limbs // 2)), np.empty((limbs, *numbers.shape), dtype=np.int64)
    # Scaling by a power of two and taking off leading bits are both exact.
    for at in reversed(range(limbs)):
        wide[at] = limb = np.trunc(np.ldexp(rest, -BITS * at))
        rest -= np.ldexp(limb, BITS * at)
    return wide


def carried(wide: Ints) -> Ints:
    """In place: the same integers, modulo their width, with every limb from 0 to FULL."""
    for at in range(len(wide) - 1):
        wide[at + 1] += wide[at] >> BITS
    wide &= FULL
    return wide


def from_limbs(wide: Ints) -> Floats:
    sign = np.where(carried(wide)[-1] >> (BITS - 1), -1, 1)
    size, point = carried(wide * sign), BITS * len(wide) // 2
    return np.asarray(sign * sum(np.ldexp(limb.astype(np.float64), BITS * at - point) for at, limb in enumerate(size)))
