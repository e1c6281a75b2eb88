"""Hides small counts, with any count that would give them away. None is a hidden count, which can be zero."""

import math
from collections.abc import Sequence

import numpy as np

from fedstudy.arrays import Floats, Ints
from fedstudy.federation.limits import Limits

Count = int | None


def hidden(count: int, limits: Limits, among: int = 0) -> Count:
    """Hides a count that is small, or that leaves a small rest of the known total `among`."""
    return None if limits.small(count) or limits.small(among - count) else count


def hidden_parts(counts: Sequence[int], limits: Limits, patients: Sequence[int] | None = None) -> list[Count]:
    """Hides the small ones among counts whose total is known. A count is judged by the `patients` behind it.

    Large ones go too, until the hidden total says little. They are taken in the given order, since taking the
    smallest would bound it by those that are left.
    """
    behind = patients or counts
    shown = [None if limits.small(few) else count for count, few in zip(counts, behind, strict=True)]
    total, covered = sum(filter(limits.small, behind)), None not in shown
    for at, count in enumerate(behind):
        if shown[at] and not covered:
            shown[at], total = None, total + count
            covered = total >= 3 * limits.min_count
    return shown


def all_hidden(counts: Sequence[Count]) -> list[Count]:
    return [0 if count == 0 else None for count in counts]


def patients_by_group(groups: Ints, size: int, patients: Ints) -> Ints:
    """How many patients have a record in each of `size` groups."""
    if (patients[1:] > patients[:-1]).all():
        return np.bincount(groups, minlength=size)
    # On numbers that are nearly in order, np.unique is many times slower.
    pairs = np.sort(patients * size + groups)
    return np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] % size, minlength=size)


def any_small(counts: Ints | Floats, limits: Limits) -> bool:
    return bool(((counts > 0) & (counts < limits.min_count)).any())


def as_numbers(counts: Sequence[Count]) -> Floats:
    """Turns hidden counts into NaN, so that no total of them looks known."""
    return np.array([np.nan if count is None else count for count in counts], dtype=np.float64)


def shown(count: float | None) -> str:
    return "hidden" if count is None or math.isnan(count) else f"{count:,.0f}"
