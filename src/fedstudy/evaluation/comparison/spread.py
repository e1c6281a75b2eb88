"""How much a metric differs between sites, and what a new site can expect."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from fedstudy.evaluation.comparison.intervals import ALPHA, Estimate
from fedstudy.outcomes.metric import Metric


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
    """Returns Hedges' random-effects estimate. Sites weigh equally, since a small site's own variance is noisy."""
    known = [site for site in sites if not np.isnan(site.mean)]
    if len(known) < 2:
        return None
    values, count = np.array([site.mean for site in known]), len(known)
    errors = [site.error**2 for site in known if not np.isnan(site.error)]
    mean, variance = float(values.mean()), float(values.var(ddof=1))
    sampling = float(np.mean(errors)) if errors else np.nan
    between = float(np.maximum(variance - sampling, 0))
    half = _reach(count, variance, sampling) if count > 2 and errors else np.nan
    low, high = np.clip([mean - half, mean + half], *metric.bounds)
    return Spread(count, mean, variance**0.5, values.min(), values.max(), between**0.5, low, high)


def _reach(count: int, variance: float, sampling: float) -> float:
    """Returns half the prediction interval, averaged over every tau by its likelihood: few sites often estimate 0."""
    from scipy.optimize import brentq

    if not variance + sampling:
        return 0
    taus = np.sqrt(variance + sampling) * np.geomspace(1e-4, 1e5, 600)
    total = taus**2 + sampling
    # The prior is flat in tau, and the grid's steps grow with it.
    logs = np.log(taus) - (count - 1) / 2 * (np.log(total) + variance / total)
    weights, sds = np.exp(logs - logs.max()), np.sqrt(taus**2 + total / count)
    return float(brentq(lambda half: np.average(ndtr(-half / sds), weights=weights) - ALPHA / 2, 0, taus[-1]))
