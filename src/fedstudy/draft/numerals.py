"""Judges a column's numbers by how they are spread: whether they measure something, and how far they can reach."""

import numpy as np

from fedstudy.arrays import Floats
from fedstudy.draft import names

# So round that a bound is nobody's value.
_ROUND = (1, 1.5, 2, 3, 5, 7, 10)
_FEWEST = 50  # values that show how far a column reaches
_OLDEST = 120


def numbers_rows(name: str, values: Floats) -> bool:
    """Says whether whole numbers count or name the rows, and do not measure them."""
    distinct = np.unique(values)
    if len(distinct) < 5:
        return False
    long = distinct[0] >= 1e5 and len({len(f"{end:.0f}") for end in distinct[[0, -1]]}) == 1
    if long and distinct[0] >= 1e6 and (distinct % 10 != 0).mean() > 0.5:
        return True
    if np.median(distinct) >= 1e4 and len(distinct) >= 30 and (distinct % 10 != 0).mean() > 0.5:
        # Costs and viral loads crowd at their low end, while ids are spread evenly or counted up.
        even = np.linspace(distinct[0], distinct[-1], len(distinct))
        flat = np.abs(distinct - even).max() < 2 * np.ptp(distinct) / np.sqrt(len(distinct))
        if names.is_counter(name) or (flat and len(distinct) >= 100) or (np.diff(distinct) == 1).mean() > 0.75:
            return True
    if len(distinct) < 0.95 * len(values):
        return False
    # A measurement that is this tightly packed would repeat itself.
    packed = (np.diff(distinct) == 1).mean() >= (0.75 if len(distinct) >= 20 else 1)
    return bool(packed or names.is_counter(name) or (long and (distinct % 10 != 0).mean() > 0.5))


def is_dense(values: Floats) -> bool:
    """Says whether values lie close together, as measurements do even where a fixed width pads them with zeros."""
    return len(values) > 12 and bool(np.median(np.diff(values)) <= 2)


def is_scattered(rows: Floats) -> bool:
    """Says whether a few odd numbers at uneven distances hold most rows. A measurement would fill the gaps."""
    values, counts = np.unique(rows, return_counts=True)
    near = [np.where(np.isin(values + step, values), np.roll(counts, -step), 0) for step in (-1, 1)]
    peaks = (counts >= 10) & (counts > 5 * np.minimum(*near)) & (values >= 10)
    if peaks.sum() < 3 or counts[peaks].sum() < 0.5 * len(rows):
        return False
    # Doses and estimates are round, titres double, and values from another unit are evenly spaced.
    steps, ratios = np.diff(values[peaks]), values[peaks][1:] / values[peaks][:-1]
    even = np.median(np.abs(steps - np.median(steps))) <= 0.25 * np.median(steps) and len(steps) > 3
    regular = even or np.ptp(steps) <= 1 or (ratios % 2 == 0).all() or np.gcd.reduce(values[peaks].astype(int)) > 1
    return bool(not regular and (values[peaks] % 5 != 0).mean() > 0.5 and np.median(values[peaks]) >= 100)


def is_unordered(rows: Floats) -> bool:
    """Says whether a few numbers from 0 or 1 have counts that no scale would give: all alike, or with a deep valley."""
    values, counts = np.unique(rows, return_counts=True)
    if values[0] not in (0, 1) or len(values) > 20 or len(rows) < 20 * len(values):
        return False
    rim = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    valley = (rim > 2 * counts) & (rim - counts > 4 * np.sqrt(rim + counts))
    return bool(valley.any() or (len(values) <= 12 and counts.max() < 2 * counts.min()))


def wide_range(name: str, values: Floats) -> list[float] | None:
    """Returns a range wide enough for true values but not for a slipped digit, or None if the values cannot tell."""
    values = values[~np.isnan(values)]
    if len(values) < _FEWEST or values.min() < 0 or not 1e-9 < values.max() < 1e12:
        return None
    if names.is_age(name) and values.max() <= _OLDEST:
        return [0, _OLDEST]
    high, middle = values.max(), np.median(values)
    # As far again as the values span, or for a skewed column as many times again as they reach past their median.
    reach = max(2 * high - values.min(), 1.25 * high, high * high / max(middle, high / 100))
    power = 10.0 ** np.floor(np.log10(reach))
    bound = float(f"{next(step for step in _ROUND if step * power >= reach or step == 10) * power:.2g}")
    return [0, int(bound) if bound.is_integer() else bound]
