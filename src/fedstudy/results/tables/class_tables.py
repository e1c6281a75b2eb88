"""The curves of every outcome, and the tables that only classes have: thresholds, confusion and validation."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from fedstudy.arrays import Floats, State
from fedstudy.data.records import Part
from fedstudy.evaluation.scoring.scores import Scores
from fedstudy.methods.method import ALL
from fedstudy.outcomes.classes.class_outcome import ClassOutcome
from fedstudy.outcomes.classes.curves import RATES, RISK_THRESHOLDS, net_benefit
from fedstudy.outcomes.counts import Counts
from fedstudy.outcomes.outcome import Outcome
from fedstudy.results.analysis import Analysis
from fedstudy.results.tables.columns import METHOD, METRIC, SITE, TRIAL, VALUE, Column
from fedstudy.results.tables.result_table import OVERALL, SITE_COUNTS, SITE_RESULTS, ResultTable, Rows, Sharing

_GROUPS = 10  # of a calibration curve


def _is_class(outcome: Outcome) -> bool:
    return isinstance(outcome, ClassOutcome)


def scored_groups(analysis: Analysis) -> Iterator[tuple[str, str, Scores]]:
    for arm, result in analysis.results.items():
        yield from ((arm, site, scores) for site, scores in result.scores.items() if scores.summed)


def _curves(analysis: Analysis) -> Rows:
    for arm, site, scores in scored_groups(analysis):
        size = float(scores.sizes.mean())
        for curve, name in enumerate(analysis.outcome.curve_names):
            sums = {key: part[curve] for key, part in scores.summed.items() if not key.startswith("deviations")}
            for kind, xs, ys in _lines(sums, site == ALL):
                for x, y in zip(xs.round(3).tolist(), ys.tolist(), strict=True):
                    yield arm, site, kind, name, x, y, size
            for rows, expected, observed in sums["risk_groups"][:3].reshape(3, _GROUPS, -1).sum(axis=2).T:
                if rows:
                    yield arm, site, "calibration", name, expected / rows, observed / rows, rows / len(scores.values)


def _lines(sums: State, overall: bool) -> Iterator[tuple[str, Floats, Floats]]:
    if "roc" not in sums:
        return
    if sums["mixed"]:
        yield "roc", np.append(0, RATES), np.append(0, sums["roc"] / sums["mixed"])
        yield "pr", RATES, sums["precision"] / sums["mixed"]
    if rows := sums["rows"].sum():
        yield "net_benefit", RISK_THRESHOLDS, net_benefit(sums["flagged"], rows)
        yield "treat_all", RISK_THRESHOLDS, net_benefit(sums["rows"], rows)
    if overall and sums["rows"].all():
        controls, cases = sums["flagged"] / sums["rows"][:, None]
        yield "sensitivity", RISK_THRESHOLDS, cases
        yield "specificity", RISK_THRESHOLDS, 1 - controls


def _thresholds(analysis: Analysis) -> Rows:
    for (arm, result), site in product(analysis.results.items(), analysis.summary.tested):
        if not analysis.summary.lacks(analysis.variant.arms[arm], site):
            for trial, threshold in zip(analysis.trials, result.scores[site].thresholds, strict=True):
                if not np.isnan(threshold):
                    yield arm, site, *trial.draw, round(threshold, 12)


def _confusion(analysis: Analysis) -> Rows:
    for (arm, site, scores), part in product(scored_groups(analysis), Part):
        matrix = scores.confusion[:, part].mean(axis=0)
        if matrix.any() and not np.isnan(matrix).any():
            cells = zip(product(analysis.outcome.strata, repeat=2), matrix.ravel(), strict=True)
            yield from ((arm, site, part.name.lower(), *pair, count) for pair, count in cells)


def _validation(analysis: Analysis) -> Rows:
    for arm, site, scores in scored_groups(analysis):
        matrices = scores.confusion[:, Part.VALIDATION]
        if site == ALL and matrices.any() and not np.isnan(matrices).any():
            counts = Counts(matrices.reshape(len(matrices), -1), analysis.outcome, np.zeros((0, 0)))
            for name, metric in analysis.outcome.metrics.items():
                if metric.direction > 0 and metric.needs_threshold:
                    each = zip(analysis.trials, metric.compute(counts), strict=True)
                    yield from ((arm, *trial.draw, name, value) for trial, value in each)


CURVES = ResultTable(
    "curves",
    "The points of the calibration curve and, for risks, of the ROC, precision-recall and decision curves. "
    "They are means over trials.",
    [
        METHOD,
        SITE,
        Column("curve", str, "`roc`, `pr`, `calibration`, `net_benefit`, `treat_all`, `sensitivity` or `specificity`."),
        Column("class", str, "The class set against the rest, the classes above a cut, the horizon or the label."),
        Column("x", float, "The false positive rate, recall, mean prediction or risk threshold."),
        Column("y", float, "The sensitivity, precision, mean outcome, net benefit or specificity."),
        Column("n", float, "The records behind the point, or a count's exposure, per trial."),
    ],
    _curves,
    SITE_RESULTS,
)
CONFUSION = ResultTable(
    "confusion",
    "For classes, the confusion matrices, as mean counts in a trial.",
    [
        METHOD,
        SITE,
        Column("part", str, "`train`, `validation` or `test`."),
        Column("true", str, "The records' class."),
        Column("predicted", str, "The class that the model called."),
        Column("count", float, "The mean number of such records in a trial."),
    ],
    _confusion,
    SITE_COUNTS,
    _is_class,
)
THRESHOLDS = ResultTable(
    "thresholds",
    "For two classes, the threshold that was used at each tested site.",
    [
        METHOD,
        Column("site", str, "The tested site."),
        *TRIAL,
        Column("threshold", float, "The risk from which a record is called a case."),
    ],
    _thresholds,
    Sharing(
        "It has no counts, but a site's own chosen threshold can rest on few patients.",
        "It has no counts. A site that hides its share of cases withholds a threshold that would show it.",
    ),
    lambda outcome: outcome.has_threshold,
)
VALIDATION = ResultTable(
    "validation",
    "For classes, the metrics of all sites' validation rows together that follow from the confusion matrix.",
    [METHOD, *TRIAL, METRIC, VALUE],
    _validation,
    OVERALL,
    _is_class,
)
