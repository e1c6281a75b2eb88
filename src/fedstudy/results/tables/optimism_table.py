"""optimism.csv: the performance of a model that every row trained, before and after correcting it."""

import numpy as np
from scipy.special import ndtri

from fedstudy.outcomes.concordance import C_INDEX
from fedstudy.results.analysis import Analysis
from fedstudy.results.tables.columns import METHOD, METRIC, NOTE, Column
from fedstudy.results.tables.metric_tables import APPROXIMATE
from fedstudy.results.tables.result_table import OVERALL, ResultTable, Rows

_WITHIN = "only pairs within a site"


def _optimism(analysis: Analysis) -> Rows:
    for arm, result in ((arm, one) for arm, one in analysis.results.items() if one.optimism):
        for at, (name, metric) in enumerate(analysis.outcome.metrics.items()):
            apparent, (trained, tested) = result.optimism["apparent"][at], result.optimism["resamples"][:, :, at].T
            known = np.isfinite(trained - tested)
            if np.isnan(apparent) or known.sum() < 2:
                continue
            optimism = (trained - tested)[known]
            # Chance moves both how well these patients can be fitted, and by how much that flatters.
            reach = ndtri(0.975) * max(trained[known].std(ddof=1), optimism.std(ddof=1))
            corrected = apparent - optimism.mean()
            figures = np.clip([corrected, corrected - reach, corrected + reach], *metric.bounds)
            yield arm, name, apparent, optimism.mean(), *figures, int(known.sum()), _note(analysis, name)


def _note(analysis: Analysis, metric: str) -> str:
    summary, its = analysis.summary, analysis.outcome.metrics[metric]
    merged = summary.limits.min_count > 1 and bool(its.gradient or its.needs_risks or its.needs_scores)
    return "; ".join([APPROXIMATE] * merged + [_WITHIN] * (metric == C_INDEX and len(summary.training) > 1))


OPTIMISM = ResultTable(
    "optimism",
    "Where every row trains, the performance on all records together, corrected for optimism by the bootstrap.",
    [
        METHOD,
        METRIC,
        Column("apparent", float, "The result on the rows that the model was trained on."),
        Column("optimism", float, "The mean by which a resample's model does better on its resample than on all rows."),
        Column("corrected", float, "The apparent result less the optimism."),
        Column("low", float, "The lower end of its approximate 95% interval."),
        Column("high", float, "The upper end of that interval."),
        Column("bootstraps", int, "The resamples that gave a value."),
        NOTE,
    ],
    _optimism,
    OVERALL,
)
