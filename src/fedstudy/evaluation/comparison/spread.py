"""How much a metric differs between sites, and what a new site can expect."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedstudy.evaluation.comparison.intervals import Estimate
from fedstudy.evaluation.comparison.random_effects import RandomEffects
from fedstudy.outcomes.metric import Metric

_LEAST_VARIANCE = 1e-30  # a metric that chance cannot move would have an infinite weight


class Spread(NamedTuple):
    sites: int
    mean: float
    sd: float
    lowest: float
    highest: float
    tau: float  # the SD between sites, beyond their sampling errors
    low: float  # of the prediction interval
    high: float


def spread(sites: Sequence[Estimate], metric: Metric) -> Spread | None:
    """Returns a random-effects estimate. Sites weigh equally, since a small site's own variance is noisy."""
    known = [site for site in sites if not np.isnan(site.mean)]
    if len(known) < 2:
        return None
    values, count = np.array([site.mean for site in known]), len(known)
    errors = [site.error**2 for site in known if not np.isnan(site.error)]
    mean, sd, tau, half = float(values.mean()), float(values.std(ddof=1)), np.nan, np.nan
    if errors:
        pooled = RandomEffects(values, np.full(count, max(np.mean(errors), _LEAST_VARIANCE)))
        tau, half = pooled.tau, (pooled.reach() if sd or any(errors) else 0) if count > 2 else np.nan
    low, high = np.clip([mean - half, mean + half], *metric.bounds)
    return Spread(count, mean, sd, values.min(), values.max(), tau, low, high)
