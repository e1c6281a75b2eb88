"""The patients in numbers: the flow, Table 1, and the events that the models were trained on."""

import math
from collections.abc import Iterator
from functools import cached_property

from fedstudy.data.modalities import REASONS
from fedstudy.data.schema import Column
from fedstudy.evaluation.cohort.number_figures import LEAST_FOR_QUARTILES, QUARTERS
from fedstudy.methods.method import ALL
from fedstudy.problems import counted, listing
from fedstudy.report.section import Section
from fedstudy.report.table import HIDDEN, Cell, Row, Table, count_cell, rows_of, undefined
from fedstudy.report.words import count, grouped, measured, percent, site_name
from fedstudy.runner.planning.sample_size import LEAST_IMAGES, LEAST_PER_PARAMETER, least_events

_SITES_ACROSS = 7
_FEATURES_SHOWN = 40
_MOST_ENTRIES = 20_000  # sites times features: a browser crawls on many more
_REASONS = {
    "no_site": "No site given",
    "other_sites": "At a site outside the study",
    "no_label": "No outcome",
    "too_many_gaps": "Too many missing values",
    "duplicate": "Duplicate row",
    **REASONS,
}
_PARTS = {"train": "Training", "validation": "Validation", "test": "Test"}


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


class PatientFlow(Section):
    id, heading, reads = "flow", "Patient flow", "cohort"

    @cached_property
    def _counts(self) -> dict[tuple[str, ...], float]:
        rows = rows_of(self.table[self.table["section"] == "flow"], "site", "item", "statistic", "value")
        return {row[:-1]: row[-1] for row in rows}

    def count(self, step: str, site: str = ALL, unit: str = "records") -> float:
        """Returns NaN where a site hides it. The reasons for leaving out an image are written only where they occur."""
        return self._counts.get((site, step, unit), 0) if step in REASONS else self._counts[site, step, unit]

    @property
    def patients(self) -> float:
        return self.count("included", unit="patients")

    @property
    def has_repeats(self) -> bool:
        """Whether some patients have several records."""
        return self.count("included") > self.patients

    def exclusions(self) -> dict[str, float]:
        return {words: self.count(reason) for reason, words in _REASONS.items() if self.count(reason)}

    def parts(self) -> dict[str, float]:
        return {words: self.count(part) for part, words in _PARTS.items() if self.count(part)}

    def by_site(self) -> Table:
        steps = {"Read": ("read", "records")}
        steps |= {words: (reason, "records") for reason, words in _REASONS.items() if self.count(reason)}
        steps["Included"] = ("included", "records")
        if self.count("included") != self.patients:
            steps["Patients"] = ("included", "patients")
        steps |= {words: (part, "records") for part, words in _PARTS.items() if self.count(part)}
        rows = [
            Row(
                site_name(site),
                [count_cell(self.count(item, site, unit)) for item, unit in steps.values()],
                "total" if site == ALL else "",
            )
            for site in (*self.view.record.sites, ALL)
        ]
        return Table("Site", list(steps), rows)


class EventCounts(Section):
    id, heading = "size", "Sample size"
    least_images, least_per_parameter = LEAST_IMAGES, LEAST_PER_PARAMETER

    @property
    def has_repeats(self) -> bool:
        return PatientFlow(self.view).has_repeats

    def by_site(self) -> Table:
        size, rows = self.view.record.size, []
        for site, events in (size.events | {ALL: size.known}).items():
            cells, is_floor = [HIDDEN] * (1 + bool(size.parameters)), site == ALL and not size.exact
            if events is not None:
                texts = [f"{events:,}", *[size.per_parameter(events)] * bool(size.parameters)]
                cells = [Cell("≥ " * is_floor + text) for text in texts]
            warning = Cell("perhaps too few" if events is None or is_floor else "too few", style="strong")
            cells.append(warning if (events or 0) < least_events(size) else Cell(""))
            rows.append(Row(site_name(site), cells, "total" if site == ALL else ""))
        return Table("Trained at", ["Events", *["Per parameter"] * bool(size.parameters), "Warning"], rows)

    def network_sizes(self) -> str:
        arms = grouped((weights, arm) for arm, weights in self.view.record.size.weights.items())
        each = [f"{counted(weights, 'weight')} in {self.view.named(names)}" for weights, names in arms.items()]
        return f"The network has {listing(each, most=20)}." if each else ""
