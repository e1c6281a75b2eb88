"""calibration.csv: smooth calibration curves with their bands, and the spread of the predictions."""

import numpy as np

from fedstudy.evaluation.scoring.scores import Scores, defined_mean
from fedstudy.evaluation.scoring.smooth_calibration import FEWEST_EVENTS, SHARES, smooth_curve
from fedstudy.methods.method import ALL
from fedstudy.outcomes.outcome import CASES, FOLLOWED, NON_CASES
from fedstudy.results.analysis import Analysis
from fedstudy.results.tables.class_tables import scored_groups
from fedstudy.results.tables.columns import METHOD, SITE, Column
from fedstudy.results.tables.result_table import SITE_RESULTS, ResultTable, Rows


def _calibration(analysis: Analysis) -> Rows:
    outcome = analysis.outcome
    for arm, site, scores in scored_groups(analysis):
        metrics = dict(zip(outcome.metrics, defined_mean(scores.values).tolist(), strict=True))
        for at, name in enumerate(outcome.curve_names):
            groups, times = scores.summed["risk_groups"][at], _times_counted(analysis, site, scores, at)
            cases, rows = groups[2].sum(), groups[0].sum()
            events = (min(cases, rows - cases) if len(outcome.strata) > 1 else scores.sizes.sum() / 5) / times
            inflation = times * outcome.dispersion(metrics)
            if np.isfinite(inflation) and (curve := smooth_curve(outcome, groups, events, inflation)):
                yield from ((arm, site, name, *point) for point in zip(*curve, SHARES, strict=True))


def _times_counted(analysis: Analysis, site: str, scores: Scores, curve: int) -> float:
    """Returns how often a typical patient is in the sums over trials. Weights for censoring count as repeats."""
    summary, evaluation = analysis.summary, analysis.variant.evaluation
    sites = summary.counted if site == ALL else [site]
    share = 1 if summary.fixed & set(sites) else evaluation.test
    described = [summary.sites[name] for name in sites]
    records = sum(one.size for one in described) / max(sum(one.people for one in described), 1)
    times = records * evaluation.folds * evaluation.seeds * (1 + (evaluation.repeats - 1) * share)
    if not analysis.outcome.measured_at:
        return times
    known = scores.known[:, curve].sum(axis=0)
    return times * float(max(known[FOLLOWED], 1) / max(known[NON_CASES] + known[CASES], 1))


CALIBRATION = ResultTable(
    "calibration",
    f"Smooth calibration curves with their bands, where {FEWEST_EVENTS} cases and as many non-cases are tested.",
    [
        METHOD,
        SITE,
        Column("class", str, "The class set against the rest, the classes above a cut, the horizon or the label."),
        Column("predicted", float, "A predicted risk, number or rate."),
        Column("observed", float, "The mean outcome of records with that prediction."),
        Column("low", float, "The lower end of its 95% interval."),
        Column("high", float, "The upper end of that interval."),
        Column("cases_below", float, "The share of the cases, or of the outcome's sum, with a lower prediction."),
        Column("records_below", float, "The share of the records with a lower prediction."),
    ],
    _calibration,
    SITE_RESULTS,
)
