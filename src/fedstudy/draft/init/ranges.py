"""A drafted range: wide enough for any true value, and too narrow for a slipped digit or sign."""

import numpy as np

from fedstudy.arrays import Floats
from fedstudy.draft.names import is_age

# So round that a bound is nobody's value.
_ROUND = (1, 1.5, 2, 3, 5, 7, 10)
_FEWEST = 50  # values that show how far a column reaches
_OLDEST = 120


def wide_range(name: str, values: Floats) -> list[float] | None:
    """Returns a range for a column, or None if it has values below zero or too few to tell."""
    values = values[~np.isnan(values)]
    if len(values) < _FEWEST or values.min() < 0 or not 1e-9 < values.max() < 1e12:
        return None
    if is_age(name) and values.max() <= _OLDEST:
        return [0, _OLDEST]
    high, middle = values.max(), np.median(values)
    # As far again as the values span, or for a skewed column as many times again as they reach past their median.
    reach = max(2 * high - values.min(), 1.25 * high, high * high / max(middle, high / 100))
    power = 10.0 ** np.floor(np.log10(reach))
    bound = float(f"{next(step for step in _ROUND if step * power >= reach or step == 10) * power:.2g}")
    return [0, int(bound) if bound.is_integer() else bound]
