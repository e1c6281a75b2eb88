"""Generated stays in intensive care, whose true risk of death is known.

As in real patients, a vital sign is dangerous when it is too high and when it is too low. The distributions and odds
ratios are plausible but invented, and are no evidence about anyone.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from fedstudy.seeds import generator


class Measurement(NamedTuple):
    unit: str
    median: float
    spread: float  # the SD of its logarithm
    decimals: int
    low: float  # the odds ratio for each SD below the median
    high: float  # and for each SD above it


# Each hospital's number of patients, and their median age.
HOSPITALS = {"university": (5_000, 62), "city": (2_000, 65), "county": (800, 68), "island": (500, 70)}
MEASUREMENTS = {
    "heart_rate": Measurement("/min", 88, 0.22, 0, 2.4, 2.8),
    "mean_pressure": Measurement("mmHg", 80, 0.2, 0, 3.4, 2.2),
    "respiratory_rate": Measurement("/min", 19, 0.3, 0, 2.4, 2.8),
    "temperature": Measurement("Cel", 37, 0.027, 1, 3.0, 2.4),
    "sodium": Measurement("mmol/L", 139, 0.04, 0, 2.4, 2.8),
    "potassium": Measurement("mmol/L", 4.1, 0.16, 1, 2.2, 2.6),
    "glucose": Measurement("mmol/L", 7.2, 0.35, 1, 2.6, 2.2),
    "white_cells": Measurement("10^9/L", 10, 0.5, 1, 2.8, 2.4),
    "creatinine": Measurement("umol/L", 95, 0.5, 0, 1.0, 1.6),
    "lactate": Measurement("mmol/L", 1.7, 0.6, 1, 1.0, 2.0),
}
# The share of patients with each, and its odds ratio.
FINDINGS = {"ventilated": (0.4, 2.0), "emergency": (0.7, 1.8), "cancer": (0.15, 1.8), "diabetes": (0.25, 1.0)}
_USUAL_RISK, _RATIO_FOR_TEN_YEARS = 0.13, 1.35


def stays(seed: int = 0) -> pd.DataFrame:
    """Returns a row for each patient of every hospital. The hospitals share one true model, but not their ages."""
    rng = generator(seed, "stays")
    sizes, ages = zip(*HOSPITALS.values(), strict=True)
    age = rng.normal(np.repeat(ages, sizes), 13).clip(18, 95).round()
    table = pd.DataFrame({"hospital": np.repeat(list(HOSPITALS), sizes), "age": age})
    log_odds = np.log(_RATIO_FOR_TEN_YEARS) * age / 10
    for name, one in MEASUREMENTS.items():
        score = rng.normal(size=len(table)).clip(-3, 3)
        table[name] = (one.median * np.exp(one.spread * score)).round(one.decimals)
        log_odds += np.log(np.where(score < 0, one.low, one.high)) * np.abs(score)
    for name, (share, ratio) in FINDINGS.items():
        present = rng.random(len(table)) < share
        table[name] = np.where(present, "yes", "no")
        log_odds += np.log(ratio) * present
    died = rng.random(len(table)) < expit(log_odds - log_odds.mean() + logit(_USUAL_RISK))
    return table.assign(died=np.where(died, "yes", "no")).convert_dtypes()
