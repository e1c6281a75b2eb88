"""Table 1: the outcome and each column, overall and at each site."""

import math
from collections.abc import Iterator
from functools import cached_property

from fedstudy.data.schema import Column
from fedstudy.evaluation.cohort.number_figures import LEAST_FOR_QUARTILES, QUARTERS
from fedstudy.methods.method import ALL
from fedstudy.report.section import Section
from fedstudy.report.table import HIDDEN, Cell, Row, Table, count_cell, rows_of, undefined
from fedstudy.report.words import count, measured, percent, site_name

_SITES_ACROSS = 7
_FEATURES_SHOWN = 40
_MOST_ENTRIES = 20_000  # sites times features: a browser crawls on many more


class TableOne(Section):
    id, heading, reads = "table-1", "Table 1: the patients", "cohort"

    @cached_property
    def _values(self) -> dict[tuple[str, ...], float]:
        rows = rows_of(self.table, "site", "section", "item", "level", "statistic", "value")
        return {row[:-1]: row[-1] for row in rows}

    @cached_property
    def _sites(self) -> list[str]:
        sites = list(self.view.record.sites)
        return [ALL, *sites] if len(sites) > 1 else sites

    def _records(self, site: str) -> float:
        return self._values[site, "flow", "included", "", "records"]

    @cached_property
    def _features(self) -> list[str]:
        return list(self.view.schema.columns)[: _MOST_ENTRIES // len(self._sites)]

    @property
    def features_left_out(self) -> int:
        return len(self.view.schema.columns) - len(self._features)

    @property
    def features_folded(self) -> int:
        return len(self._features[_FEATURES_SHOWN:])

    def first(self) -> list[Table]:
        """Returns the rows of the outcome and the first features, a few sites to a table."""
        label = self.view.outcome.label
        rows = [
            Row("Records", [Cell(count(self._records(site))) for site in self._sites], "total"),
            Row(f"Outcome ({label})", []),
            *self._levels("label", label, self.view.outcome.strata),
        ]
        return self._tables(rows, self._features[:_FEATURES_SHOWN])

    def rest(self) -> list[Table]:
        return self._tables([], self._features[_FEATURES_SHOWN:])

    def _tables(self, first: list[Row], features: list[str]) -> list[Table]:
        rows = first + [row for name in features for row in self._feature(name, self.view.schema.columns[name])]
        return Table("", [site_name(site) for site in self._sites], rows).narrowed(_SITES_ACROSS)

    def _feature(self, name: str, column: Column) -> Iterator[Row]:
        yield Row(f"{name}, {column.unit}" if column.unit else name, [])
        if column.levels:
            yield from self._levels("feature", name, column.levels)
        else:
            yield Row("Mean (SD)", [self._mean(site, name) for site in self._sites], "inner")
            yield Row("Median (quartiles)", [self._median(site, name) for site in self._sites], "inner")
        if self._values[ALL, "feature", name, "", "missing"]:
            cells = [
                self._share(site, self._values[site, "feature", name, "", "missing"], self._records(site))
                for site in self._sites
            ]
            yield Row("Missing", cells, "inner quiet")

    def _levels(self, section: str, item: str, levels: list[str]) -> Iterator[Row]:
        counts = {site: [self._values[site, section, item, level, "count"] for level in levels] for site in self._sites}
        gaps = {site: self._values.get((site, section, item, "", "missing"), 0) for site in counts}
        recorded = {site: self._records(site) - gaps[site] for site in counts}
        for at, level in enumerate(levels):
            yield Row(level, [self._share(site, counts[site][at], recorded[site]) for site in counts], "inner")

    def _share(self, site: str, part: float, whole: float) -> Cell:
        if math.isnan(part) or math.isnan(whole):
            return count_cell(part)
        return Cell(f"{count(part)} ({percent(part, whole)})") if whole else self._nothing(site)

    def _mean(self, site: str, name: str) -> Cell:
        mean, sd = (self._values.get((site, "feature", name, "", figure)) for figure in ("mean", "sd"))
        if mean is None:
            return self._no_figure(site, name)
        if sd is None:
            return Cell(measured(mean), note="One value has no SD.")
        return Cell(f"{measured(mean)} ({measured(sd)})")

    def _median(self, site: str, name: str) -> Cell:
        if (site, "feature", name, "", "median") in self._values:
            median, q1, q3 = (
                measured(self._values[site, "feature", name, "", figure]) for figure in ("median", "q1", "q3")
            )
            return Cell(median, f"{q1} to {q3}")
        if site == ALL:
            return undefined("Sites share only summaries, and quartiles cannot be combined from those.")
        if (site, "feature", name, "", "mean") in self._values:
            least = max(LEAST_FOR_QUARTILES, QUARTERS * self.view.record.sites[site].min_count)
            return undefined(f"Of fewer than {least} values, quartiles would show single patients.")
        return self._no_figure(site, name)

    def _no_figure(self, site: str, name: str) -> Cell:
        all_missing = self._values[site, "feature", name, "", "missing"] == self._records(site)
        return self._nothing(site) if all_missing else HIDDEN

    def _nothing(self, site: str) -> Cell:
        return undefined("No value is recorded." if self._records(site) else "The site has no records.")
