"""The mean, SD and quartiles of a number in Table 1, where they give no patient away."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedstudy.arrays import Floats, Ints, first_rows
from fedstudy.data.cohort.column_blocks import Rising, counted
from fedstudy.federation.limits import Limits

# The quartiles of a handful of patients are those patients' own values.
LEAST_FOR_QUARTILES = 10
QUARTERS = 4  # each must hold min_count patients
_QUARTILES = {"q1": 0.25, "median": 0.5, "q3": 0.75}


def figures_topic(name: str) -> str:
    return f"figures of {name}"


class Figures(NamedTuple):
    found: dict[str, float]  # those of the mean, SD and quartiles that the limits allow
    signed: bool = False  # whether values are negative, in enough patients to say so


def has_figures(people: int, away: int, limits: Limits) -> bool:
    """Whether a mean and SD may be shown. Where nearly all have one value, they would count the few others."""
    return people >= limits.min_rows and not limits.small(away)


def figures_of(block: Floats, patients: Ints, away: Ints, limits: Limits) -> Iterator[Figures]:
    """Yields the figures of each column of [column, row]. `away` are its patients without the commonest value."""
    rising, firsts = Rising.of(block), first_rows(patients)
    people, negative = counted(~np.isnan(block), firsts).tolist(), counted(block < 0, firsts).tolist()
    moments = np.column_stack(rising.means_and_sds(less=1)).tolist()
    quartiles = rising.quantiles([*_QUARTILES.values()]).tolist()
    for at, (count, others) in enumerate(zip(rising.counts.tolist(), away.tolist(), strict=True)):
        if not count or not has_figures(people[at], others, limits):
            yield Figures({})
            continue
        figures = dict(zip(("mean", "sd")[:count], moments[at], strict=False))
        # A quartile with few patients beyond it is as good as an extreme.
        if count >= LEAST_FOR_QUARTILES and people[at] >= QUARTERS * limits.min_count:
            if limits.min_count > 1:
                # Where each value is another patient's, it does not matter whose.
                whose = patients[np.argsort(block[at], kind="stable")[:count]] if people[at] < count else None
                values, least = rising.values[at, :count], limits.min_count
                quartiles[at] = sorted(_near(values, whose, share, least) for share in _QUARTILES.values())
            figures.update(zip(_QUARTILES, quartiles[at], strict=True))
        yield Figures(figures, negative[at] >= limits.min_count)


def rounded(figures: dict[str, float]) -> dict[str, float]:
    """Rounds figures whose number of gaps is hidden, since all their digits would show how many values they have."""
    if not figures.get("sd"):
        return figures
    digits = 1 - math.floor(math.log10(figures["sd"]))
    return {name: round(value, digits) for name, value in figures.items()}


def released(figures: dict[str, float], gaps_hidden: bool, limits: Limits) -> dict[str, float]:
    """Returns the figures as they may leave. An exact mean and SD can be solved for one unusually precise value."""
    if gaps_hidden:
        return rounded(figures)
    if limits.min_count == 1 or not figures.get("sd"):
        return figures
    digits = 2 - math.floor(math.log10(figures["sd"]))
    return figures | {name: round(figures[name], digits) for name in ("mean", "sd")}


def _near(rising: Floats, patients: Ints | None, share: float, least: int) -> float:
    """Returns the roundest number among the values of the `least` patients who are nearest to a quantile."""

    def people(start: int, end: int) -> int:
        return end - start if patients is None else len(set(patients[start:end].tolist()))

    middle, reach = round(share * (len(rising) - 1)), least // 2
    while people(start := max(middle - reach, 0), end := min(middle + reach + 1, len(rising))) < least:
        reach += 1
    low, value, high = rising.item(start), rising.item(middle), rising.item(end - 1)
    if low == high:
        return low
    may_be_common = value in (low, high) or patients is not None
    if may_be_common and people(int(rising.searchsorted(value)), int(rising.searchsorted(value, "right"))) >= least:
        return value + 0.0
    digits = -math.ceil(math.log10(max(abs(low), abs(high)))) - 1
    # The ends are single patients' values, so only a number between them will do, unless there is none.
    inside = (found for more in range(20) if low < (found := round((low + high) / 2, digits + more)) < high)
    return next(inside, low) + 0.0
