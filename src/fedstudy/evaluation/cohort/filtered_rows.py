"""A site's account of what outlier removal and balancing did to its training rows."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Floats, Ints, State, count_distinct, ratio, stack
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part, Rows
from fedstudy.data.schema import Schema
from fedstudy.evaluation.cohort.census import STRATA, column_topic
from fedstudy.evaluation.cohort.number_figures import figures_topic
from fedstudy.evaluation.cohort.withholding import hides_strata
from fedstudy.federation.limits import Limits
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Message
from fedstudy.models.predictor import Recipe
from fedstudy.preprocess.balance import Balance, case_class
from fedstudy.privacy.small_counts import any_small

MANY_OUTLIERS = 0.2


class FilteredRows(Message):
    """What is left of a site's training rows after each step.

    `split`, `curated`, `balanced` and `distinct` count records [trial, class]. `before` and `after` are the matched
    terms' standardised differences [trial, term]. `many_outliers`, `one_class`, `lonely` and `few_controls` mark the
    trials in which a step fell short.
    """

    figures: State


def matched_terms(schema: Schema, balance: Balance) -> list[tuple[str, str]]:
    """Returns each number that is matched on, and each level of a category."""
    return [(name, level) for name in dict.fromkeys(balance.match) for level in schema.columns[name].levels or [""]]


class DescribeFiltering(Task[FilteredRows]):
    release: ClassVar = "summary"
    leaves: ClassVar = (
        "the training records of each class before and after outlier removal and balancing, and how far cases and "
        "controls differ in the matched columns, unless a count behind them is small or hidden"
    )

    arm: str
    trials: list[Trial]
    # The topics that the site hides in Table 1, for its own sake or another's.
    hidden: list[str] = []

    def run(self, site: Site) -> FilteredRows:
        pipeline = site.arm(self.arm, Recipe).pipeline(site.schema)
        # That a site sits out, or recodes rare values, is said elsewhere and is no shortfall of these steps.
        row_filter, each = replace(pipeline, screened=False).row_filter(site), []

        def counts(labels: Ints) -> Ints:
            return np.bincount(labels, minlength=len(site.schema.outcome.strata))

        for at, curated in enumerate(row_filter.curated(self.trials)):
            figures: State = {
                "split": counts(site.rows(self.trials[at], Part.TRAIN).labels),
                "curated": counts(curated.labels),
            }
            short = {"many_outliers": len(curated) < (1 - MANY_OUTLIERS) * figures["split"].sum()}
            if pipeline.balance:
                rows, origins = row_filter.balanced(self.trials)[at]
                terms, case = matched_terms(site.schema, pipeline.balance), case_class(figures["curated"])
                (before, variance), (after, _) = (_apart(one, pipeline.schema, terms, case) for one in (curated, rows))
                # One denominator for both, so that a change is a change of the means.
                figures |= {"before": ratio(before, variance**0.5), "after": ratio(after, variance**0.5)}
                figures |= {"balanced": counts(rows.labels), "distinct": counts(curated.labels[np.unique(origins)])}
                short |= _shortfalls(pipeline.balance, figures["curated"], figures["balanced"])
            each.append(figures | {name: np.asarray(found) for name, found in short.items()})
        return FilteredRows(figures=self._hiding(site, stack(each), pipeline.balance))

    def _hiding(self, site: Site, figures: State, balance: Balance | None) -> State:
        """Applies the site's limits. These counts follow from one another, so one small count hides them all."""
        if site.limits == Limits():
            return figures
        patients = site.cohort.records.patients
        counts = [figures[name] for name in ("split", "curated", "balanced", "distinct") if name in figures]
        telling = np.array([*counts, figures["split"] - figures["curated"]])
        if STRATA in self.hidden or hides_strata(site) or any_small(telling, site.limits.for_records(patients)):
            # The shortfalls of balancing bound a class's count, and the more so over many trials.
            many = figures["many_outliers"] & (count_distinct(patients) >= site.limits.min_rows)
            nothing = {
                name: np.zeros_like(part) if part.dtype == bool else np.full(part.shape, np.nan)
                for name, part in figures.items()
            }
            return nothing | {"many_outliers": many}
        if not balance:
            return figures
        # A level's difference follows from its counts, and a number's from a few patients if the rest share a value.
        hidden = [
            (column_topic(name) if level else figures_topic(name)) in self.hidden
            for name, level in matched_terms(site.schema, balance)
        ]
        return figures | {when: np.where(hidden, np.nan, figures[when]) for when in ("before", "after")}


def _shortfalls(balance: Balance, before: Ints, after: Ints) -> dict[str, bool]:
    smote, case = balance.method == "smote", case_class(before)
    others = np.delete(after, case)
    return {
        "one_class": not after.any(),
        "lonely": bool(smote and after.any() and (before == 1).any() and before.max() / balance.ratio >= 1.5),
        "few_controls": bool(not smote and (others[others > 0] < round(balance.ratio * after[case])).any()),
    }


def _apart(rows: Rows, schema: Schema, terms: list[tuple[str, str]], case: int) -> tuple[Floats, Floats]:
    """For each term, gives the cases' mean less the others', and the mean of the two groups' variances."""
    values = np.zeros((len(rows), len(terms)))
    for at, (name, level) in enumerate(terms):
        column = rows.features[:, list(schema.columns).index(name)]
        values[:, at] = (
            np.where(np.isnan(column), np.nan, column == schema.columns[name].levels.index(level)) if level else column
        )
    means, variances = [], []
    for group in (values[rows.labels == case], values[rows.labels != case]):
        recorded = (~np.isnan(group)).sum(axis=0)
        means.append(ratio(np.nansum(group, axis=0), recorded))
        variances.append(ratio(np.nansum((group - means[-1]) ** 2, axis=0), recorded - 1))
    return means[0] - means[1], np.mean(variances, axis=0)
