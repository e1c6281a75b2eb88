"""training_rows.csv, and what a reader must be told where balancing fell short."""

from collections.abc import Iterator, Mapping

import numpy as np

from fedstudy.arrays import State, ratio
from fedstudy.evaluation.cohort.filtered_rows import MANY_OUTLIERS, matched_terms
from fedstudy.evaluation.scoring.scores import added, defined_mean
from fedstudy.methods.method import ALL, Arm
from fedstudy.problems import listing
from fedstudy.results.analysis import Analysis
from fedstudy.results.tables.columns import METHOD, SITE, Column
from fedstudy.results.tables.result_table import SITE_COUNTS, ResultTable, Rows

_DIFFERENCES = ("before", "after")


def _arm_rows(analysis: Analysis, method: str) -> Rows:
    arm, schema, sites = analysis.variant.arms[method], analysis.variant.schema, analysis.results[method].filtered
    balance = arm.training.balance
    counts = [("outliers", "records", "split", "curated")] if arm.preprocess.outliers else []
    counts += [("balance", "records", "curated", "balanced")] if balance else []
    counts += [("balance", "distinct_records", "curated", "distinct")] if balance else []
    for site, figures in (sites | ({ALL: _overall(sites)} if sites else {})).items():
        means = {name: defined_mean(values.astype(np.float64)) for name, values in figures.items()}
        for step, statistic, before, after in counts:
            for at, name in enumerate(schema.outcome.strata):
                yield arm.name, site, step, schema.label, name, statistic, means[before][at], means[after][at]
        for at, term in enumerate(matched_terms(schema, balance) if balance else []):
            differences = (means[when][at] for when in _DIFFERENCES)
            yield arm.name, site, "balance", *term, "standardised_difference", *differences


def _overall(sites: Mapping[str, State]) -> State:
    """Adds up the sites' records. Matching is within sites, so differences are averaged, weighted by balanced rows."""
    overall = added({name: own[name] for name in own if name not in _DIFFERENCES} for own in sites.values())
    for when in _DIFFERENCES if "balanced" in overall else ():
        values = np.array([figures[when] for figures in sites.values()])
        weights = np.array([figures["balanced"].sum(axis=1, keepdims=True) for figures in sites.values()])
        overall[when] = ratio(np.nansum(values * weights, axis=0), (~np.isnan(values) * weights).sum(axis=0))
    return overall


def shortfalls(arm: Arm, sites: Mapping[str, State]) -> Iterator[str]:
    wanted = arm.training.balance.ratio if arm.training.balance else 0
    causes = {
        "many_outliers": f"preprocess.outliers removes over {MANY_OUTLIERS:.0%} of the training rows. "
        "Unusual need not mean wrong.",
        "one_class": "the training rows hold one class and cannot be balanced. A shared model learns nothing from "
        "them, and the site's own model trains on them as they are.",
        "lonely": "a class has one training row, and SMOTE needs two to make more.",
        "few_controls": f"there are too few controls to draw {wanted:g} for each case, so all are kept and none is "
        "matched. Lower training.balance.ratio, or set replace = true.",
    }
    for name, cause in causes.items():
        if found := [site for site, figures in sites.items() if name in figures and figures[name].any()]:
            yield f"At {listing(found, most=20)}, in some or all trials, {cause}"


TRAINING_ROWS = ResultTable(
    "training_rows",
    "With `preprocess.outliers` or `training.balance`, what they did to the training rows, as means per trial.",
    [
        METHOD,
        SITE,
        Column("step", str, "`outliers` or `balance`."),
        Column("item", str, "The label, or a column that is matched on."),
        Column("level", str, "A class, or a level of that column."),
        Column("statistic", str, "`records`, `distinct_records` or `standardised_difference`."),
        Column("before", float, "The value before the step."),
        Column("after", float, "The value after it."),
    ],
    lambda analysis: (row for arm in analysis.results for row in _arm_rows(analysis, arm)),
    SITE_COUNTS,
)
