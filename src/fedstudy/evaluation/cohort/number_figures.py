"""The mean, SD and quartiles of a number in Table 1, where they give no patient away."""

import math

import numpy as np

from fedstudy.arrays import Floats, Ints, count_distinct
from fedstudy.federation.limits import Limits

# The quartiles of a handful of patients are those patients' own values.
LEAST_FOR_QUARTILES = 10
QUARTERS = 4  # each must hold min_count patients
_QUARTILES = {"q1": 0.25, "median": 0.5, "q3": 0.75}


def figures_topic(name: str) -> str:
    return f"figures of {name}"


def variety(values: Floats, patients: Ints) -> Ints:
    """Counts the patients who have a value, and those who have another than the commonest."""
    distinct, counts = np.unique(values, return_counts=True)
    away = patients[values != distinct[counts.argmax()]] if len(values) else patients
    return np.array([count_distinct(patients), count_distinct(away)])


def has_figures(people: int, away: int, limits: Limits) -> bool:
    """Whether a mean and SD may be shown. Where nearly all have one value, they would count the few others."""
    return people >= limits.min_rows and not limits.small(away)


def figures_of(values: Floats, patients: Ints, limits: Limits) -> dict[str, float]:
    """Returns those of the mean, SD and quartiles that the limits allow."""
    if not len(values):
        return {}
    figures = {"mean": float(values.mean())} | ({"sd": float(values.std(ddof=1))} if len(values) > 1 else {})
    people, away = (len(values), 0) if limits == Limits() else variety(values, patients).tolist()
    if not has_figures(people, away, limits):
        return {}
    # A quartile with few patients beyond it is as good as an extreme.
    if len(values) < LEAST_FOR_QUARTILES or people < QUARTERS * limits.min_count:
        return figures
    if limits.min_count == 1:
        return figures | dict(zip(_QUARTILES, np.quantile(values, [*_QUARTILES.values()]).tolist(), strict=True))
    if (patients[1:] > patients[:-1]).all():
        # Each value is another patient's, so it does not matter whose.
        values = np.sort(values)
    else:
        order = np.argsort(values, kind="stable")
        values, patients = values[order], patients[order]
    near = [_near(values, patients, share, limits.min_count) for share in _QUARTILES.values()]
    return figures | dict(zip(_QUARTILES, sorted(near), strict=True))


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


def _near(rising: Floats, patients: Ints, share: float, least: int) -> float:
    """Returns the roundest number among the values of the `least` patients who are nearest to a quantile."""
    middle, reach = round(share * (len(rising) - 1)), least // 2
    while len(set(patients[cell := slice(max(middle - reach, 0), middle + reach + 1)].tolist())) < least:
        reach += 1
    low, high = rising[cell][[0, -1]].tolist()
    if low == high:
        return float(low)
    digits = -math.ceil(math.log10(max(abs(low), abs(high)))) - 1
    # The ends are single patients' values, so only a number between them will do, unless there is none.
    inside = (found for more in range(20) if low < (found := round((low + high) / 2, digits + more)) < high)
    tied = rising[middle] if len(set(patients[rising == rising[middle]].tolist())) >= least else None
    return float(next(inside, low) if tied is None else tied) + 0.0
