"""metrics.csv, summary.csv and spread.csv: the test results by trial, over trials and between sites."""

import math
from collections.abc import Iterator
from itertools import compress, product

import numpy as np

from fedstudy.data.records import Part
from fedstudy.evaluation.cohort.withholding import Withheld
from fedstudy.evaluation.comparison.intervals import metric_interval
from fedstudy.evaluation.comparison.spread import on_scale, scale_of, spread
from fedstudy.methods.method import ALL
from fedstudy.outcomes.concordance import C_INDEX
from fedstudy.outcomes.outcome import FOLLOWED
from fedstudy.problems import listing
from fedstudy.results.analysis import Analysis
from fedstudy.results.tables.columns import ESTIMATE, METHOD, METRIC, NOTE, SITE_OR_MEAN, TRIAL, VALUE, Column
from fedstudy.results.tables.result_table import SITE_RESULTS, ResultTable, Rows
from fedstudy.study.study import MEAN

APPROXIMATE = "approximate: scores were merged into groups of min_count patients"
BANDED = "approximate: scores and outcomes were merged into groups of min_count patients"
WITHIN_SITES = "only pairs within a site, since pairs across sites need a masked sum among three sites"
LIMITED = "an extreme outcome was pulled in, since the result would show it"
PARTLY_FOLLOWED = "only the sites whose follow-up and risks reach this horizon"
WITHHELD = "withheld, since the site’s own results could give a patient away"
RISKS_WITHHELD = "withheld, since it would show the predictions for the few test patients with a rare outcome"
NO_RESULTS = "withheld, since the tested sites have too few patients even together"
SMALL_SITES = "the small sites"


def _metrics(analysis: Analysis) -> Rows:
    for arm, site in product(analysis.results, analysis.sites):
        figures = {metric: _by_trial(analysis, arm, site, metric) for metric in analysis.outcome.metrics}
        for (at, draw), (metric, own) in product(enumerate(trial.draw for trial in analysis.trials), figures.items()):
            yield arm, site, *draw, metric, *own[at]


def _by_trial(analysis: Analysis, arm: str, site: str, metric: str) -> list[tuple[float, int, str]]:
    """Returns each trial's value, the number of records behind it, and its note."""
    summary, group, outcome = analysis.summary, analysis.source(site, metric), analysis.outcome
    values, scores = analysis.figure(arm, site, metric).values.tolist(), analysis.results[arm].scores.get(group)
    reason = summary.unavailable.get(arm) or summary.lacks(analysis.variant.arms[arm], group)
    reason = reason or _withheld(analysis, group, metric)
    if group == MEAN and not reason:
        return list(_over_sites(analysis, arm, metric, values))
    if reason or scores is None or not (group == ALL or summary.sites[group].has(Part.TEST)):
        return [(value, 0, reason or "no test rows") for value in values]
    left_out, caveats = summary.uncounted, []
    if group == ALL:
        caveats = _approximations(analysis, metric) + [f"without {listing(left_out)}"] * bool(left_out)
    sizes = followed = list(map(round, scores.sizes.tolist()))
    if (horizon := outcome.metrics[metric].horizon) is not None:
        followed = list(map(round, scores.known[:, outcome.measured_at.index(horizon), FOLLOWED].tolist()))
    each = zip(values, sizes, followed, scores.limited.tolist(), strict=True)
    return [
        (value, rows, outcome.why_undefined(metric, scores.holds[at], scores.known[at]))
        if math.isnan(value)
        else (value, known, "; ".join(caveats + [LIMITED] * limited + [PARTLY_FOLLOWED] * (known < rows)))
        for at, (value, rows, known, limited) in enumerate(each)
    ]


def _over_sites(analysis: Analysis, arm: str, metric: str, values: list[float]) -> Iterator[tuple[float, int, str]]:
    """Yields the same for the sites' mean."""
    summary, behind = analysis.summary, analysis.evidence(arm, MEAN, [metric])
    members, shape = [*summary.showing, *[SMALL_SITES] * bool(summary.group)], (len(behind), len(values))
    lacking = np.isnan(np.reshape([one.values for one in behind], shape))
    rows = np.reshape([one.sizes for one in behind], shape).sum(axis=0, where=~lacking)
    none = "too few sites have a value" if summary.group else "no site has a value"
    for value, size, own in zip(values, rows, lacking.T, strict=True):
        gaps = [*compress(members, own), *summary.uncounted]
        yield value, round(size), none if math.isnan(value) else f"without {listing(gaps)}" if gaps else ""


def _approximations(analysis: Analysis, metric: str) -> list[str]:
    """Says how a figure over all real sites' records differs from the exact one."""
    summary, outcome = analysis.summary, analysis.outcome
    if metric == C_INDEX and summary.real and len(summary.counted) > 1:
        return [BANDED if summary.approximate and summary.masks(summary.counted) else WITHIN_SITES]
    its = outcome.metrics[metric]
    return [APPROXIMATE] * (summary.approximate and bool(its.gradient or (its.needs_risks and outcome.telling)))


def _withheld(analysis: Analysis, site: str, metric: str) -> str:
    """Says why real sites withhold this figure, or returns "" if they do not."""
    summary = analysis.summary
    if not summary.real:
        return ""
    if site in (MEAN, ALL):
        if not summary.counted:
            return NO_RESULTS
        return _withheld(analysis, summary.counted[0], metric) if len(summary.counted) == 1 else ""
    withheld = summary.sites[site].withheld if summary.sites[site].has(Part.TEST) else Withheld.NOTHING
    if withheld == Withheld.RISKS:
        return RISKS_WITHHELD if analysis.outcome.metrics[metric].needs_risks else ""
    return WITHHELD if withheld else ""


def _summary(analysis: Analysis) -> Rows:
    for arm, site, (name, metric) in product(analysis.results, analysis.sites, analysis.outcome.metrics.items()):
        found = analysis.figure(arm, site, name)
        yield arm, site, name, found.mean, found.sd, *metric_interval(found, metric), found.error


def _spread(analysis: Analysis) -> Rows:
    for arm, (name, metric) in product(analysis.available, analysis.outcome.metrics.items()):
        sites, large = analysis.summary.showing, set(analysis.large_sites(arm, name))
        if found := spread(
            [analysis.figure(arm, site, name) for site in sites], [site in large for site in sites], metric
        ):
            yield arm, name, *found


def _pooled_sites(analysis: Analysis) -> Rows:
    for arm, (name, metric) in product(analysis.available, analysis.outcome.metrics.items()):
        sites, scale = analysis.large_sites(arm, name), scale_of(metric)
        scaled = on_scale([analysis.figure(arm, site, name) for site in sites], metric).tolist()
        each = [(site, figures) for site, figures in zip(sites, scaled, strict=True) if not math.isnan(figures[0])]
        yield from ((arm, name, site, scale, *figures) for site, figures in each if len(each) > 1)


_SCALE = Column("scale", str, "The scale that the metric is pooled on: `logit`, `log` or `identity`.")

METRICS = ResultTable(
    "metrics",
    "Each trial's test results, for every arm, site and metric.",
    [METHOD, SITE_OR_MEAN, *TRIAL, METRIC, VALUE, Column("n", int, "The test records behind the value."), NOTE],
    _metrics,
    SITE_RESULTS,
)
SUMMARY = ResultTable(
    "summary",
    "The test results over all trials, with their intervals.",
    [METHOD, SITE_OR_MEAN, METRIC, *ESTIMATE, Column("std_error", float, "The standard error of the mean.")],
    _summary,
    SITE_RESULTS,
)
SPREAD = ResultTable(
    "spread",
    "How much each metric differs between sites, and its pooled value, where two or more sites have one.",
    [
        METHOD,
        METRIC,
        Column("sites", int, "How many sites have a value."),
        Column("mean", float, "The mean of their values. Each counts once, whatever its size."),
        Column("sd", float, "The standard deviation of their values."),
        Column("lowest", float, "The lowest site's value."),
        Column("highest", float, "The highest site's value."),
        Column("tau", float, "The standard deviation between sites beyond sampling error, on `scale`."),
        Column("low", float, "The lower end of the 95% prediction interval for a new site. It needs three sites."),
        Column("high", float, "The upper end of that interval."),
        _SCALE,
        Column("pooled_sites", int, "How many sites are pooled, which `pooled_sites.csv` lists."),
        Column("pooled", float, "Their mean by random effects."),
        Column("pooled_low", float, "The lower end of its 95% interval, by Hartung and Knapp."),
        Column("pooled_high", float, "The upper end of that interval."),
        Column("i_squared", float, "The share of the variance between sites that is not sampling error."),
        Column(
            "plug_in_low", float, "The lower end of the prediction interval that takes `tau` as known, as metafor does."
        ),
        Column("plug_in_high", float, "The upper end of that interval."),
    ],
    _spread,
    SITE_RESULTS,
)
POOLED_SITES = ResultTable(
    "pooled_sites",
    "The sites' results as they are pooled in `spread.csv`.",
    [
        METHOD,
        METRIC,
        Column("site", str, "The site."),
        _SCALE,
        Column("estimate", float, "The site's result on that scale."),
        Column("std_error", float, "Its standard error there."),
    ],
    _pooled_sites,
    SITE_RESULTS,
)
