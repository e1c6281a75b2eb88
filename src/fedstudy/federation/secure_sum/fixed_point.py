"""Numbers as wide integers, which add up with no rounding, so that masks cancel exactly.

An integer is a few limbs of 48 bits along the first axis, the lowest first, with the point in the middle. Each limb
sits in an int64, so thousands can be added before anything is carried.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, State

BITS = 48
FULL = (1 << BITS) - 1
BLOCK = 1 << 13  # numbers worked on at once, so that they stay in the cache

Shapes = Mapping[str, tuple[int, ...]]


def spans(size: int) -> Iterator[slice]:
    return (slice(start, start + BLOCK) for start in range(0, size, BLOCK))


def blocks(arrays: Sequence[NDArray[Any]]) -> Iterator[tuple[slice, Floats]]:
    """Yields the arrays' numbers a block at a time, each with its place among them all."""
    flat, start = [array.ravel() for array in arrays], 0
    if 0 < sum(map(len, flat)) <= BLOCK:
        flat = [np.concatenate(flat, dtype=np.float64)]
    for numbers in flat:
        for span in spans(len(numbers)):
            block = np.asarray(numbers[span], dtype=np.float64)
            yield slice(start, start := start + len(block)), block


def add_numbers(wide: Ints, numbers: Floats, terms: int) -> None:
    """Rounds the numbers and adds them to `wide`. Raises OverflowError unless `terms` such numbers can be added."""
    point, largest = BITS * len(wide) // 2, float(np.abs(numbers).max())
    if not largest < 2.0 ** (point - 1) / terms:
        raise OverflowError
    # Work starts at the lowest limb whose int64 has room for all the terms' leading bits.
    room = max(62 - terms.bit_length(), BITS - 1)
    top = max(math.ceil((math.frexp(largest)[1] + point - room) / BITS), 0)
    # Scaling by a power of two and taking off the whole part are both exact.
    rest = numbers * 2.0 ** (point - BITS * top)
    for limb in wide[top:0:-1]:
        whole = np.rint(rest)
        limb += whole.astype(np.int64)
        rest -= whole
        rest *= 2.0**BITS
    wide[0] += np.rint(rest, out=rest).astype(np.int64)


def carried(wide: Ints) -> Ints:
    """Carries in place, so that every limb is from 0 to FULL. The integers stay the same, modulo their width."""
    for at in range(len(wide) - 1):
        wide[at + 1] += wide[at] >> BITS
    wide &= FULL
    return wide


def from_limbs(wide: Ints) -> Floats:
    """Returns the numbers that [limb, number] stands for."""
    numbers, point = np.zeros(wide.shape[1]), BITS * len(wide) // 2
    for span in spans(len(numbers)):
        block, out = carried(wide[:, span].copy()), numbers[span]
        sign = 1 - 2 * (block[-1] >> (BITS - 1))
        block *= sign
        for at, limb in enumerate(carried(block)):
            out += limb * 2.0 ** (BITS * at - point)
        out *= sign
    return numbers


def size_of(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def named(numbers: Floats, shapes: Shapes) -> State:
    """Cuts numbers that lie in the order of their names into arrays."""
    names = sorted(shapes)
    starts = dict(zip(names, accumulate((math.prod(shapes[name]) for name in names), initial=0), strict=False))
    return {name: numbers[starts[name] :][: math.prod(shape)].reshape(shape) for name, shape in shapes.items()}
