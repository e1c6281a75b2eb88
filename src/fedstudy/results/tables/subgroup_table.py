"""subgroups.csv: each level's metrics at each tested site, and their mean over sites."""

from collections.abc import Mapping
from itertools import product

import numpy as np

from fedstudy.arrays import Mask
from fedstudy.data.records import Part
from fedstudy.evaluation.cohort.describe import Description, Tested
from fedstudy.evaluation.comparison.compare import LEAST_FOR_VERDICT
from fedstudy.evaluation.comparison.intervals import Evidence, metric_interval
from fedstudy.evaluation.scoring.subgroup_scores import MISSING, LevelScores, levels_of
from fedstudy.outcomes.outcome import Outcome
from fedstudy.problems import listing
from fedstudy.results.analysis import Analysis
from fedstudy.results.tables.columns import ESTIMATE, METHOD, METRIC, NOTE, Column
from fedstudy.results.tables.metric_tables import LIMITED
from fedstudy.results.tables.result_table import ResultTable, Rows, Sharing
from fedstudy.study.study import MEAN

WITHHELD = "withheld by the site: too few patients in this level or in the rest"
SELECTIVE = "no mean, since it would rest only on the sites with the right outcomes in this level"
FEW = f"rests on under {LEAST_FOR_VERDICT} patients"
_ANY_SITES = {"sensitivity", "recall", "specificity", "balanced_accuracy", "recall_weighted"}


def _subgroups(analysis: Analysis) -> Rows:
    variant = analysis.variant
    for arm, result in analysis.results.items():
        for at, level in enumerate(levels_of(variant.evaluation.subgroups, variant.schema)):
            found = {site: own[at] for site, own in result.subgroups.items()}
            if found and (level.name != MISSING or any(one.patients.any() for one in found.values())):
                for site in (*found, MEAN):
                    sites = found if site == MEAN else {site: found[site]}
                    yield from ((arm, site, *level, *row) for row in _rows(analysis, sites))


def _evidence(analysis: Analysis, sites: Mapping[str, LevelScores]) -> tuple[list[Evidence], Mask]:
    """Returns each site's evidence in one level, and the metrics whose mean would be of sites chosen by outcome."""
    summary, outcome, metrics = analysis.summary, analysis.outcome, list(analysis.outcome.metrics)
    evidence = [
        Evidence.of(
            one.scores, outcome, metrics, _over_repeats(one.tested, summary.sites[site]), summary.redrawn([site])
        )
        for site, one in sites.items()
    ]
    of_records = [its.overall == "records" and name not in _ANY_SITES for name, its in outcome.metrics.items()]
    return evidence, _selective(sites, evidence, outcome) & of_records & (len(sites) > 1)


def _differences(analysis: Analysis) -> Rows:
    """Sets each level against its column's first, within the sites that have a value in both."""
    levels = list(enumerate(levels_of(analysis.variant.evaluation.subgroups, analysis.variant.schema)))
    firsts = {level.column: (at, level) for at, level in reversed(levels)}
    for (arm, result), (at, level) in product(analysis.results.items(), levels):
        (place, first), sites = firsts[level.column], result.subgroups
        if at == place or level.name == MISSING or not sites:
            continue
        (own, selective), (other, also) = (
            _evidence(analysis, {site: each[one] for site, each in sites.items()}) for one in (at, place)
        )
        apart = analysis.estimates(list(map(Evidence.apart_from, own, other)))
        for metric, found, unfit in zip(analysis.outcome.metrics, apart, selective | also, strict=True):
            if not (unfit or np.isnan(found.mean)):
                few = found.basis < LEAST_FOR_VERDICT
                yield (
                    arm,
                    *level,
                    first.name,
                    metric,
                    found.mean,
                    *found.interval,
                    np.nan if few else found.p,
                    FEW * few,
                )


def _rows(analysis: Analysis, sites: Mapping[str, LevelScores]) -> Rows:
    evidence, selective = _evidence(analysis, sites)
    lacking = np.isnan([one.values for one in evidence])  # [site, metric, trial]
    records = np.sum([one.sizes for one in evidence], axis=0, where=~lacking)
    limited = any(one.scores.limited.any() for one in sites.values())
    each = zip(analysis.outcome.metrics.items(), analysis.estimates(evidence), strict=True)
    for at, ((metric, its), found) in enumerate(each):
        if selective[at]:
            yield metric, *[np.nan] * 5, SELECTIVE
            continue
        known = ~np.isnan(found.values)
        size = records[at, known].mean() if known.any() else np.nan
        notes = [FEW] if known.any() and found.basis < LEAST_FOR_VERDICT else []
        notes += [LIMITED] * limited
        notes += _gaps(sites, dict(zip(sites, lacking[:, at], strict=True)), metric, analysis.outcome)
        yield metric, found.mean, found.sd, *metric_interval(found, its), size, "; ".join(notes)


def _over_repeats(fullest: Tested, site: Description) -> Tested:
    """Estimates a level's patients over all repeats, by scaling its fullest trial as the whole site's patients grow."""
    if site.tested is None:
        return fullest
    growth = max(site.tested.patients / max(site.patients_in[:, Part.TEST].max(), 1), 1)
    return Tested(round(fullest.patients * growth), [round(count * growth) for count in fullest.by_stratum])


def _selective(sites: Mapping[str, LevelScores], evidence: list[Evidence], outcome: Outcome) -> Mask:
    """Marks the metrics for which a site has records in a level, but in some trial no value or not every class."""
    each = zip((one.scores.holds[:, outcome.needed] for one in sites.values()), evidence, strict=True)
    lacking = [(own.sizes > 0) & (np.isnan(own.values) | ~holds.all(axis=1)) for holds, own in each]
    return np.asarray(np.any(lacking, axis=(0, 2)))


def _gaps(sites: Mapping[str, LevelScores], gaps: Mapping[str, Mask], metric: str, outcome: Outcome) -> list[str]:
    """Says why some trials or sites have no value."""
    by_cause: dict[str, list[str]] = {}
    for site, one in sites.items():
        if gaps[site].any():
            first = int(gaps[site].argmax())
            hidden = np.isnan(one.patients[first, 0])
            cause = (
                WITHHELD if hidden else outcome.why_undefined(metric, one.scores.holds[first], one.scores.known[first])
            )
            by_cause.setdefault(cause if gaps[site].all() else f"in some trials, {cause}", []).append(site)
    return [f"{cause} ({listing(names)})" if len(sites) > 1 else cause for cause, names in by_cause.items()]


SUBGROUPS = ResultTable(
    "subgroups",
    "With `evaluation.subgroups`, the test results within each level of those columns.",
    [
        METHOD,
        Column("site", str, "A site, or `mean` for the mean over sites."),
        Column("column", str, "The column that defines the subgroups."),
        Column("level", str, "The subgroup."),
        METRIC,
        *ESTIMATE,
        Column("n", float, "The subgroup's test records in a trial."),
        NOTE,
    ],
    _subgroups,
    Sharing(
        "It has every subgroup's results at every site, even those of one patient. Review it before you share it.",
        "It has each site's subgroups, except small ones and those from which a small one could be worked out.",
    ),
)
SUBGROUP_DIFFERENCES = ResultTable(
    "subgroup_differences",
    "With `evaluation.subgroups`, each level's result less that of its column's first level, as a mean over sites.",
    [
        METHOD,
        Column("column", str, "The column that defines the subgroups."),
        Column("level", str, "The subgroup."),
        Column("reference", str, "The subgroup that it is set against."),
        METRIC,
        Column("difference", float, "The level's result less the reference's, at the sites that have both."),
        Column("low", float, "The lower end of the difference's 95% interval."),
        Column("high", float, "The upper end of that interval."),
        Column("p", float, "The p-value, which is not adjusted."),
        NOTE,
    ],
    _differences,
    SUBGROUPS.sharing,
)
