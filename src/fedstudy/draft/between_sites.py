"""Columns that one site keeps in another unit or coding. A draft has no range or levels yet to tell it by."""

from collections.abc import Mapping

import numpy as np

from fedstudy.data.records import Floats
from fedstudy.draft.text import quoted

_ENOUGH = 15  # values at a site


def differs_at_a_site(by_site: Mapping[str, Floats], is_category: bool) -> str | None:
    """Why the column should be left out, if it should. A category's values are its levels' places."""
    recorded = {site: values[~np.isnan(values)] for site, values in by_site.items()}
    # A column that describes the site itself has one value there.
    varied = {site: values for site, values in recorded.items() if len(values) >= _ENOUGH and np.ptp(values)}
    if len(varied) < 2:
        return None
    by_size = sorted(varied, key=lambda site: (len(varied[site]), site))
    if is_category:
        levels = {site: set(np.unique(values)) for site, values in varied.items()}
        usual = by_size[-1]
        if odd := next((site for site in by_size if levels[site].isdisjoint(levels[usual])), None):
            sites = f"sites {quoted(odd)} and {quoted(usual)}"
            return f"{sites} have no level in common; if they spell them differently, declare it with a `map`"
        return None
    spread = {site: np.quantile(values, [0.1, 0.5, 0.9]) for site, values in varied.items()}
    usual = sorted(by_size, key=lambda site: spread[site][1])[len(by_size) // 2]
    for site in by_size:
        low, high = sorted([spread[site], spread[usual]], key=lambda each: each[1])
        # Pounds are the nearest of the usual other units, at 2.2 to a kilogram.
        if low[2] < high[0] and 0 < 2 * low[1] < high[1]:
            times = f"{high[1] / low[1]:,.0f}-fold between sites {quoted(site)} and {quoted(usual)}"
            return f"it differs {times}; if their units differ, convert one site's values and declare it"
    return None
