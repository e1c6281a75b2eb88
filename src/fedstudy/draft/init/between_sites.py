"""Columns that one site keeps in another unit or coding. A draft has no range or levels yet to tell it by."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from fedstudy.arrays import Floats
from fedstudy.draft.toml_text import quoted

_FEWEST = 5  # values at a site
_ENOUGH = 15  # to trust a small difference
_PERCENTILES = np.array([10, 25, 50, 75, 90])


def other_codes(by_site: Mapping[str, Floats]) -> tuple[str, str] | None:
    """Returns, in quotes, two sites that seem to spell a category differently. Values are the levels' places."""
    varied = {site: Counter(values.tolist()) for site, values in _varied(by_site).items() if len(values) >= _ENOUGH}
    by_size = sorted(varied, key=lambda site: (varied[site].total(), site))
    for site in by_size[:-1]:
        own, usual = varied[site], varied[by_size[-1]]
        # 0 and 1 at one site and 1 and 2 at the other have a level in common.
        shifted = len(own) == len(usual) and _lacks_much_of(own, usual) and _lacks_much_of(usual, own)
        if shifted or own.keys().isdisjoint(usual):
            return quoted(site), quoted(by_size[-1])
    return None


def differs_at_a_site(by_site: Mapping[str, Floats], is_category: bool) -> str | None:
    """Returns why a feature should be left out, if one site seems to have other codes or another unit."""
    if is_category:
        sites, remedy = other_codes(by_site), "if they mean the same, declare it with a `map`"
        return f"sites {sites[0]} and {sites[1]} have other levels; {remedy}" if sites else None
    times = other_unit(by_site)
    return times and f"it differs {times}; if their units differ, convert one site's values and declare it"


def other_unit(by_site: Mapping[str, Floats]) -> str | None:
    """Says by how much a number differs between which two sites, if one seems to have another unit."""
    varied = _varied(by_site)
    spread = {site: np.sort(values)[_PERCENTILES * len(values) // 100] for site, values in varied.items()}
    by_median = sorted(varied, key=lambda site: (spread[site][2], site))
    for site in sorted(varied, key=lambda site: (len(varied[site]), site)):
        usual = by_median[len(by_median) // 2]
        low, high = sorted([spread[site], spread[usual]], key=lambda each: each[2])
        if low[2] > 0 and _is_rescaled(low, high, min(len(varied[site]), len(varied[usual]))):
            return f"{round(high[2] / low[2], 1):,g}-fold between sites {quoted(site)} and {quoted(usual)}"
    return None


def _is_rescaled(low: Floats, high: Floats, size: int) -> bool:
    """Says whether two sites' percentiles lie further apart than their patients could explain."""
    ratio, apart = high[2] / low[2], low[-1] < high[0]
    if size < _ENOUGH:
        return bool(ratio > 10 and 5 * low[-1] < high[0])
    # Another unit stretches the spread with the median. An older case mix does not.
    stretched = 2 / 3 * ratio * np.ptp(low) < np.ptp(high) < 1.5 * ratio * np.ptp(low)
    # Haemoglobin's units are the nearest, at 1.6. Skewed values overlap even at tenfold.
    skewed = ratio > 6 and low[-2] < high[1]
    return bool((apart and (ratio > 2 or (ratio > 1.45 and stretched))) or skewed)


def _varied(by_site: Mapping[str, Floats]) -> dict[str, Floats]:
    """Returns the recorded values of the sites where they vary. A column that describes the site itself does not."""
    recorded = {site: values[~np.isnan(values)] for site, values in by_site.items()}
    return {site: values for site, values in recorded.items() if len(values) >= _FEWEST and np.ptp(values)}


def _lacks_much_of(own: Counter[float], other: Counter[float]) -> bool:
    """Says whether a site has no row of a level of which it should have many, going by the other site."""
    share = max((rows / other.total() for level, rows in other.items() if level not in own), default=0)
    return share * own.total() >= 10
