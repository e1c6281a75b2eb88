"""Pools a metric across sites by random effects: how much it differs between them, and what a new site can expect."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit, logit, stdtrit

from fedstudy.arrays import Floats
from fedstudy.evaluation.comparison.intervals import ALPHA, Estimate
from fedstudy.evaluation.comparison.random_effects import RandomEffects, plug_in_reach
from fedstudy.outcomes.metric import Metric

PoolingScale = Literal["logit", "log", "identity"]
LEAST_EXPECTED = 5  # the patients that a site's result can be expected to rest on, for it to be pooled
_Function = Callable[[Floats], Floats]
# Each scale, its inverse, and the inverse's slope at a value.
SCALES: dict[PoolingScale, tuple[_Function, _Function, _Function]] = {
    "logit": (logit, expit, lambda values: values * (1 - values)),
    "log": (np.log, np.exp, np.asarray),
    "identity": (np.asarray, np.asarray, np.ones_like),
}


class Spread(NamedTuple):
    sites: int
    mean: float
    sd: float
    lowest: float
    highest: float
    tau: float = np.nan  # the SD between sites on the scale, beyond their sampling errors
    low: float = np.nan  # of the prediction interval
    high: float = np.nan
    scale: str = ""
    pooled_sites: int = 0
    pooled: float = np.nan
    pooled_low: float = np.nan
    pooled_high: float = np.nan
    i_squared: float = np.nan
    plug_in_low: float = np.nan  # of the prediction interval that takes tau as known
    plug_in_high: float = np.nan


def scale_of(metric: Metric) -> PoolingScale:
    """Returns the scale on which sites' true values are nearest to a normal distribution (Snell et al. 2018)."""
    return "logit" if metric.bounds == (0, 1) else "log" if metric.log_scale and not metric.bounds[0] else "identity"


def on_scale(sites: Sequence[Estimate], metric: Metric) -> Floats:
    """Returns [site, (value, standard error)] on the pooling scale. Both are NaN for a site that has none there."""
    forward, _, slope = SCALES[scale_of(metric)]
    means, errors, steady = np.reshape([(site.mean, site.error, site.steady) for site in sites], (-1, 3)).T
    with np.errstate(divide="ignore", invalid="ignore"):
        found = np.column_stack([forward(means), errors / slope(means)])
    found[~np.isfinite(found).all(axis=1) | (steady > 0)] = np.nan
    return found


def spread(sites: Sequence[Estimate], large: Sequence[bool], metric: Metric) -> Spread | None:
    """Describes all sites that have a value, and pools those that are `large`.

    A small site's variance follows its value too closely to weigh it by.
    """
    scaled = on_scale(sites, metric)[np.array(large, dtype=bool)]
    return spread_of(np.array([site.mean for site in sites]), scaled[~np.isnan(scaled[:, 0])], metric)


def spread_of(values: Floats, scaled: Floats, metric: Metric) -> Spread | None:
    """Takes every site's value, and the estimate and standard error on the pooling scale of each that is pooled."""
    values, (estimates, errors) = values[~np.isnan(values)], scaled.T
    if len(values) < 2:
        return None
    found = Spread(len(values), values.mean(), values.std(ddof=1), values.min(), values.max())
    if len(estimates) < 2:
        return found
    fit, scale = RandomEffects(estimates, errors**2), scale_of(metric)

    def ends(reach: float | Floats) -> Floats:
        with np.errstate(over="ignore"):
            return np.clip(SCALES[scale][1](fit.mean + np.array([-1, 1]) * reach), *metric.bounds)

    unknown = np.nan if fit.df < 2 else 1
    mean, new = ends(float(stdtrit(fit.df, 1 - ALPHA / 2)) * fit.std_error), ends(np.nan if fit.df < 2 else fit.reach())
    plug_in = ends(unknown * plug_in_reach(*np.array([fit.tau, fit.std_error, fit.df])))
    i_squared = fit.tau**2 / (fit.tau**2 + fit.within)
    return Spread._make([*found[:5], fit.tau, *new, scale, len(estimates), ends(0)[0], *mean, i_squared, *plug_in])
