"""Hides small counts, with any count that would give them away. None is a hidden count, which can be zero."""

import math
from collections.abc import Sequence

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.federation.limits import Limits

Count = int | None


def hidden(count: int, limits: Limits, among: int = 0) -> Count:
    """Hides a count that is small, or that leaves a small rest of the known total `among`."""
    return None if limits.small(count) or limits.small(among - count) else count


def hidden_parts(counts: Sequence[int], limits: Limits, patients: Sequence[int] | None = None) -> list[Count]:
    """Returns the counts of one table, with None for those that `hidden_cells` hides."""
    records, behind = np.array(counts, np.int64), np.array(patients or counts, np.int64)
    secret = hidden_cells(records, behind, np.array([0, len(counts)]), limits)
    return [None if hide else count for count, hide in zip(counts, secret.tolist(), strict=True)]


def hidden_cells(counts: Ints, patients: Ints, starts: Ints, limits: Limits) -> Mask:
    """Marks the small counts of tables whose totals are known. A count is judged by the `patients` behind it.

    Large ones go too, until a table's hidden total says little. They are taken in the given order, since taking the
    smallest would bound it by those that are left. The tables follow each other, from `starts` to its last entry.
    """
    small = (patients > 0) & (patients < limits.min_count)
    if not small.any():
        return small
    first, end = (np.repeat(each, np.diff(starts)) for each in (starts[:-1], starts[1:]))
    large = ~small & (counts != 0)
    few, many, earlier = (np.cumsum(np.append(0, each)) for each in (patients * small, patients * large, large))
    hidden_few = few[end] - few[first]
    too_few = hidden_few + many[:-1] - many[first] < 3 * limits.min_count
    return np.asarray(small | (large & (hidden_few > 0) & (too_few | (earlier[:-1] == earlier[first]))))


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
