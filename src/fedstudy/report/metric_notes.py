"""What the rows of metrics.csv say of the values behind a mean over trials."""

from collections import Counter

import pandas as pd

from fedstudy.cores import cached_property
from fedstudy.methods.method import ALL
from fedstudy.report.table import rows_of
from fedstudy.report.words import grouped
from fedstudy.results.tables.metric_tables import LIMITED, PARTLY_FOLLOWED, WITHIN_SITES
from fedstudy.study.study import MEAN

# The footnotes for those notes of metrics.csv that change what a value means.
_DOUBTS = {
    LIMITED: "An extreme outcome was pulled in before it was scored, since the result would show it.",
    PARTLY_FOLLOWED: "It counts a site only in the trials in which its follow-up and its risks reach this horizon.",
    WITHIN_SITES: "It has only the pairs within a site, since pairs across sites need a masked sum among three sites.",
}


class MetricNotes:
    def __init__(self, metrics: pd.DataFrame) -> None:
        self._metrics = metrics

    @cached_property
    def records(self) -> dict[tuple[str, str, str], int]:
        """The mean number of test records behind a value, by arm, MEAN or ALL, and metric."""
        overall = self._metrics[self._metrics["site"].isin([MEAN, ALL])]
        means = overall.groupby(["method", "site", "metric"])["n"].mean().reset_index()
        return {(arm, site, metric): round(n) for arm, site, metric, n in rows_of(means, *means.columns)}

    @cached_property
    def gaps(self) -> dict[tuple[str, str, str], Counter[str]]:
        """How many trials lack a value for each reason, by arm, site and metric."""
        lacking = self._metrics[self._metrics["value"].isna()]
        notes = grouped((row[:3], row[3]) for row in rows_of(lacking, "method", "site", "metric", "note"))
        return {key: Counter(own) for key, own in notes.items()}

    @cached_property
    def doubts(self) -> dict[tuple[str, str, str], list[str]]:
        """The sentences that qualify a value in some trial, by arm, site and metric."""
        noted = self._metrics[self._metrics["note"] != ""]
        rows = dict.fromkeys(rows_of(noted, "method", "site", "metric", "note"))
        return grouped(
            dict.fromkeys((row[:3], text) for row in rows for note, text in _DOUBTS.items() if note in row[3])
        )
