"""The tables of the method `meta`: each site's slopes, and how much they differ."""

from collections.abc import Iterator

import numpy as np
from scipy.special import ndtri

from fedstudy.arrays import Floats, pick
from fedstudy.codes import code
from fedstudy.evaluation.comparison.random_effects import plug_in_reach
from fedstudy.models.mixed.pooled_slopes import MetaAnalysis
from fedstudy.models.regression.estimates import Estimand
from fedstudy.models.regression.regression import Regression
from fedstudy.results.analysis import Analysis
from fedstudy.results.tables.columns import METHOD, Column
from fedstudy.results.tables.result_table import ResultTable, Rows, Sharing


def _analyses(analysis: Analysis) -> Iterator[tuple[str, str, list[Estimand], MetaAnalysis]]:
    """Yields each saved meta-analysis after its arm, what its slopes measure, and their names."""
    for name, result in analysis.results.items():
        arm = analysis.variant.arms[name]
        for fit in result.regressions.values():
            state = pick(fit.weights, 0)
            if (meta := MetaAnalysis.find(state)) and isinstance(model := arm.model, Regression):
                found = model.quantities(arm.pipeline(analysis.variant.schema), pick(fit.preprocessing, 0), state, [])
                slopes = [one.estimand for one in found if one.estimand.kind == "slope"]
                yield name, model.ratio or "difference", slopes, meta


def _on_scale(measure: str, centre: float, *reaches: float) -> Floats:
    """Returns the effect and the ends of each interval, as ratios if the slopes are logarithms."""
    figures = centre + np.array([0, *(side * reach for reach in reaches for side in (-1, 1))])
    with np.errstate(over="ignore"):
        return np.asarray(figures if measure == "difference" else np.exp(figures))


def _heterogeneity(analysis: Analysis) -> Rows:
    for arm, measure, slopes, meta in _analyses(analysis):
        errors = np.sqrt(np.diag(meta.pooled_covariance))
        sure = np.where(meta.sites > 1, plug_in_reach(0 * errors, errors, meta.df), ndtri(0.975) * errors)
        new = np.where(meta.sites > 2, plug_in_reach(meta.tau, errors, meta.df), np.nan)
        for at in np.flatnonzero(meta.sites):
            head = arm, slopes[at].name, slopes[at].outcome, int(meta.sites[at]), meta.pooled[at], errors[at]
            effects = _on_scale(measure, meta.pooled[at], sure[at], new[at])
            yield *head, meta.tau[at], meta.i_squared[at], measure, *effects


def _site_estimates(analysis: Analysis) -> Rows:
    sites = sorted(analysis.summary.training, key=code)
    for arm, measure, slopes, meta in _analyses(analysis):
        for at, place in np.argwhere(np.isfinite(meta.site_estimates.T)):
            value, error = meta.site_estimates[place, at], meta.site_errors[place, at]
            head = arm, sites[place], slopes[at].name, slopes[at].outcome, value, error, meta.site_weights[place, at]
            yield *head, measure, *_on_scale(measure, value, ndtri(0.975) * error)


_TERM = (
    Column("term", str, "A column, or a column's level."),
    Column("class", str, "The class or cause, where the regression has a set of terms for each."),
)
_ESTIMATE = (
    Column("estimate", float, "The coefficient, in the study's units."),
    Column("std_error", float, "Its standard error."),
)
_EFFECT = (
    Column("measure", str, "`odds_ratio`, `hazard_ratio`, `rate_ratio`, or `difference` in the outcome's units."),
    Column("effect", float, "The ratio or the difference."),
    Column("low", float, "The lower end of its 95% interval."),
    Column("high", float, "The upper end of that interval."),
)
_KEEPS_RULES = "It rests on the sites' own slopes, which keep the rules on small numbers"
_SHARING = Sharing(f"{_KEEPS_RULES} in a simulation too.", f"{_KEEPS_RULES}.")

HETEROGENEITY = ResultTable(
    "heterogeneity",
    "For the method `meta`, each pooled slope of the saved fit, and how much it differs between sites.",
    [
        METHOD,
        *_TERM,
        Column("sites", int, "How many sites' estimates are pooled."),
        *_ESTIMATE,
        Column("tau", float, "The standard deviation of the sites' true coefficients."),
        Column("i_squared", float, "The share of the variation between sites that is beyond chance, from 0 to 1."),
        *_EFFECT,
        Column("prediction_low", float, "The lower end of the effect's 95% interval at a new site, from three sites."),
        Column("prediction_high", float, "The upper end of that interval."),
    ],
    _heterogeneity,
    _SHARING,
)
SITE_ESTIMATES = ResultTable(
    "site_estimates",
    "For the method `meta`, the sites' own slopes that the saved fit pools.",
    [
        METHOD,
        Column("site", str, "The site whose own fit it is."),
        *_TERM,
        *_ESTIMATE,
        Column("weight", float, "The site's share of the pooled estimate."),
        *_EFFECT,
    ],
    _site_estimates,
    _SHARING,
)
