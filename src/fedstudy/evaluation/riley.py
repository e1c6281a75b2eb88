"""How many patients a prediction model needs, by the criteria of Riley et al. (2019, 2020), as in R's pmsampsize."""

import math
from bisect import bisect_left
from collections.abc import Callable
from itertools import combinations

import numpy as np
from scipy.special import entr, expit, logit, ndtri, stdtrit

from fedstudy.arrays import Floats

SHRINKAGE = 0.9  # the least that the coefficients may be expected to need
OPTIMISM = 0.05  # the most by which the apparent R² may exceed the true one, as a share of the highest possible
CAUTIOUS_R2 = 0.15  # the share of the highest possible R² that is assumed where nothing is known
_MARGIN, _RELATIVE_MARGIN = 0.05, 0.1  # of the overall risk, and of a number's mean
_FOR_THE_SD = 234  # patients give a residual SD to within a tenth

Criteria = dict[str, int]  # the patients that each criterion asks for


def highest_r2(share: float, survival: bool = False) -> float:
    """Returns the Cox-Snell R² of a perfect model, where this share of the patients have the event."""
    likelihood = share * math.log(share) - share if survival else -float(entr([share, 1 - share]).sum())
    return -math.expm1(2 * likelihood)


def r2_of_auroc(auroc: float, share: float) -> float:
    """Returns the Cox-Snell R² of a score that is normal in each class, with one variance (Riley et al. 2021)."""
    apart, (points, weights) = math.sqrt(2) * ndtri(auroc), np.polynomial.hermite_e.hermegauss(80)
    gain = 0.0
    for case, part in ((0, 1 - share), (1, share)):
        odds = logit(share) + apart * (points + case * apart) - apart**2 / 2
        gain += part * float(np.log(expit(odds * (2 * case - 1)) / part) @ weights / weights.sum())
    return -math.expm1(-2 * gain)


def _of_fit(parameters: int, r2: float, highest: float) -> dict[str, float]:
    def needed(shrinkage: float) -> float:
        return parameters / ((shrinkage - 1) * math.log1p(-r2 / shrinkage))

    return {"shrinkage": needed(SHRINKAGE), "optimism": needed(r2 / (r2 + OPTIMISM * highest))}


def for_classes(parameters: int, shares: Floats, r2_of: Callable[[float], float]) -> Criteria:
    """Of more than two classes, each pair must meet the criteria by itself (Pate et al. 2023).

    `r2_of` gives the expected Cox-Snell R² from a pair's share of cases.
    """
    needed = {"overall risk": float((1.96 / _MARGIN) ** 2 * (shares * (1 - shares)).max())}
    for one, other in combinations(shares[shares > 0].tolist(), 2):
        share = other / (one + other)
        for name, patients in _of_fit(parameters, r2_of(share), highest_r2(share)).items():
            needed[name] = max(needed.get(name, 0), patients / (one + other))
    return {name: math.ceil(needed[name] - 1e-9) for name in ("shrinkage", "optimism", "overall risk")}


def for_survival(parameters: int, share: float, r2: float) -> Criteria:
    """The share of patients with the event is the rate times the mean follow-up."""
    return {name: math.ceil(one) for name, one in _of_fit(parameters, r2, highest_r2(share, survival=True)).items()}


def for_a_number(parameters: int, r2: float, mean: float, sd: float) -> Criteria:
    def shrinks_little(patients: int) -> bool:
        apparent = (r2 * (patients - parameters - 1) + parameters) / (patients - 1)
        return 1 + (parameters - 2) / (patients * math.log1p(-apparent)) >= SHRINKAGE

    def knows_the_mean(patients: int) -> bool:
        reach = stdtrit(patients - parameters - 1, 0.975) * sd * math.sqrt((1 - r2) / patients)
        return bool(reach <= _RELATIVE_MARGIN * abs(mean))

    needed = {
        "shrinkage": _least(shrinks_little, parameters + 2),
        "optimism": math.ceil(1 + parameters * (1 - r2) / OPTIMISM - 1e-9),
        "residual SD": _FOR_THE_SD + parameters,
    }
    # No sample gives a mean of about 0 to within a tenth of itself.
    return needed | ({"mean": _least(knows_the_mean, parameters + 2)} if abs(mean) >= sd / 2 else {})


def _least(suffices: Callable[[int], bool], start: int) -> int:
    return start + bisect_left(range(start, 10**9), True, key=suffices)
