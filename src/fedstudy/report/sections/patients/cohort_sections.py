"""The patients in numbers: the flow, Table 1, and the events that the models were trained on."""

import math
from collections.abc import Iterator

from fedstudy.data.imaging.slides.tiling import NO_TISSUE
from fedstudy.data.modalities import REASONS
from fedstudy.data.schema import Column
from fedstudy.evaluation.cohort.number_figures import LEAST_FOR_QUARTILES, QUARTERS
from fedstudy.methods.method import ALL
from fedstudy.problems import counted, listing
from fedstudy.report.section import Section
from fedstudy.report.table import HIDDEN, Cell, Row, Table, count_cell, site_row, undefined
from fedstudy.report.view import View
from fedstudy.report.words import capital, count, grouped, mean_and_sd, measured, percent, site_name
from fedstudy.results.run_record import LEAST_IMAGES, WITHOUT_THE_IMAGE

_SITES_ACROSS = 7
_FEATURES_SHOWN = 40
_MOST_ENTRIES = 20_000  # sites times features: a browser crawls on many more
_UNDEALT = {"no_site": "No site given", "other_sites": "At a site outside the study"}
_REASONS = {
    "no_label": "No outcome",
    "incomplete": "No value in a required column",
    "too_many_gaps": "Too many missing values",
    "duplicate": "Duplicate row",
    **REASONS,
    NO_TISSUE: "No tissue on the slide",
}
_PARTS = {"train": "Training", "validation": "Validation", "test": "Test"}


class TableOne(Section):
    id, heading = "table-1", "Table 1 at each site"
    needs_arms = False

    def __init__(self, view: View) -> None:
        super().__init__(view)
        sites, self.sites_left_out = view.in_full(list(view.record.sites), "cohort.csv")
        columns = list(view.schema.columns)
        self._sites = [ALL, *sites] if len(sites) > 1 else sites
        self._records = {site: view.flow("included", site) for site in self._sites}
        self._features = columns[: _MOST_ENTRIES // len(self._sites)]
        self.features_left_out = len(columns) - len(self._features)
        self.features_folded = len(self._features[_FEATURES_SHOWN:])

    def _figure(self, site: str, section: str, name: str, statistic: str) -> float | None:
        return self.view.cohort.get((site, section, name, "", statistic))

    def first(self) -> list[Table]:
        """Returns the rows of the outcome and the first features, a few sites to a table."""
        schema, text = self.view.schema, self.outcome_text
        rows = [Row("Records", [Cell(count(self._records[site])) for site in self._sites], "total")]
        if schema.named_strata:
            levels = self._levels("label", schema.label, schema.named_strata)
            rows += [
                Row(f"Outcome ({schema.title(schema.label)})", []),
                *(row._replace(label=text.level(row.label)) for row in levels),
            ]
        for name, heading in zip(schema.value_names, text.value_headings(), strict=True):
            rows += [Row(heading, []), *self._figures("outcome", name)]
        return self._tables(rows, self._features[:_FEATURES_SHOWN])

    def rest(self) -> list[Table]:
        return self._tables([], self._features[_FEATURES_SHOWN:])

    def _tables(self, first: list[Row], features: list[str]) -> list[Table]:
        rows = first + [row for name in features for row in self._feature(name, self.view.schema.columns[name])]
        return Table("", [site_name(site) for site in self._sites], rows).narrowed(_SITES_ACROSS)

    def _feature(self, name: str, column: Column) -> Iterator[Row]:
        yield Row(self.view.schema.title(name, unit=True), [])
        if column.levels:
            rows = self._levels("feature", name, column.levels)
            yield from (row._replace(label=self.view.schema.level_title(name, row.label)) for row in rows)
        else:
            yield from self._figures("feature", name)
        gaps = {site: self.view.cohort[site, "feature", name, "", "missing"] for site in (ALL, *self._sites)}
        if gaps[ALL]:
            cells = [self._share(site, gaps[site], self._records[site]) for site in self._sites]
            yield Row("Missing", cells, "inner quiet")

    def _figures(self, section: str, name: str) -> Iterator[Row]:
        yield Row("Mean (SD)", [self._mean(site, section, name) for site in self._sites], "inner")
        yield Row("Median (quartiles)", [self._median(site, section, name) for site in self._sites], "inner")

    def _levels(self, section: str, item: str, levels: list[str]) -> Iterator[Row]:
        values, sites = self.view.cohort, self._sites
        recorded = {site: self._records[site] - values.get((site, section, item, "", "missing"), 0) for site in sites}
        for level in levels:
            cells = [self._share(site, values[site, section, item, level, "count"], recorded[site]) for site in sites]
            yield Row(level, cells, "inner")

    def _share(self, site: str, part: float, whole: float) -> Cell:
        if math.isnan(part) or math.isnan(whole):
            return count_cell(part)
        return Cell(f"{count(part)} ({percent(part, whole)})") if whole else self._nothing(site)

    def _mean(self, site: str, section: str, name: str) -> Cell:
        mean, sd = self._figure(site, section, name, "mean"), self._figure(site, section, name, "sd")
        if mean is None:
            return self._no_figure(site, section, name)
        if sd is None:
            return Cell(measured(mean), note="One value has no SD.")
        return Cell(mean_and_sd(mean, sd))

    def _median(self, site: str, section: str, name: str) -> Cell:
        median, q1, q3 = (self._figure(site, section, name, figure) for figure in ("median", "q1", "q3"))
        if median is not None and q1 is not None and q3 is not None:
            return Cell(measured(median), f"{measured(q1)} to {measured(q3)}")
        if site == ALL:
            return undefined("Sites share only summaries, and quartiles cannot be combined from those.")
        if self._figure(site, section, name, "mean") is not None:
            least = max(LEAST_FOR_QUARTILES, QUARTERS * self.view.record.sites[site].min_count)
            return undefined(f"Of fewer than {least} values, quartiles would show single patients.")
        return self._no_figure(site, section, name)

    def _no_figure(self, site: str, section: str, name: str) -> Cell:
        return self._nothing(site) if self._figure(site, section, name, "missing") == self._records[site] else HIDDEN

    def _nothing(self, site: str) -> Cell:
        return undefined("No value is recorded." if self._records[site] else "The site has no records.")


class PatientFlow(Section):
    id, heading = "flow", "Patient flow at each site"
    needs_arms = False

    def exclusions(self) -> dict[str, float]:
        return {words: self.view.flow(reason) for reason, words in self._reasons().items()}

    def _reasons(self) -> dict[str, str]:
        """Returns the words for each inclusion criterion, and for each other reason that left a record out."""
        criteria = {reason: f"Did not meet “{words}”" for reason, words in self.view.schema.criteria_words.items()}
        every = _UNDEALT | criteria | _REASONS
        return {reason: words for reason, words in every.items() if reason in criteria or self.view.flow(reason)}

    def parts(self) -> dict[str, float]:
        return {words: records for part, words in _PARTS.items() if (records := self.view.flow(part))}

    def by_site(self) -> Table:
        view, steps = self.view, {"read": "Read", **self._reasons(), "included": "Included"}
        columns = {words: (step, "records") for step, words in steps.items()}
        columns |= {"Patients": ("included", "patients")} if view.has_repeats else {}
        columns |= {words: (part, "records") for part, words in _PARTS.items() if view.flow(part)}
        rows = [
            site_row(site, [count_cell(view.flow(step, site, unit)) for step, unit in columns.values()])
            for site in (*view.record.sites, ALL)
        ]
        return Table("Site", list(columns), rows)


class EventCounts(Section):
    id, heading = "size", "Sample size"
    least_images = LEAST_IMAGES

    @property
    def applies(self) -> bool:
        return bool(self.view.training)

    def required(self) -> str:
        """Says what Riley's criteria ask for, or returns "" if they do not apply."""
        size = self.view.record.size
        if (required := size.required) is None:
            return ""
        guess = ", a cautious guess" * required.assumed
        image = f" {WITHOUT_THE_IMAGE}" * bool(self.view.arms_where(lambda arm: arm.preprocess.shows_image))
        return (
            f"For {counted(size.parameters or 0, 'parameter')} and an R² of {required.r2:.2g}{guess}, the criteria of "
            f"Riley et al. (2020) ask for {required.records:,} training records. There were {size.records:,}.{image}"
        )

    def criteria(self) -> Table:
        required = self.view.record.size.required
        each = required.criteria.items() if required else ()
        return Table("Criterion", ["Records"], [Row(capital(name), [Cell(count(records))]) for name, records in each])

    def by_site(self) -> Table:
        size, rows = self.view.record.size, []
        for site, events in (size.events | {ALL: size.known}).items():
            cells, is_floor = [HIDDEN] * (1 + bool(size.parameters)), site == ALL and not size.exact
            if events is not None:
                texts = [f"{events:,}", *[size.per_parameter(events)] * bool(size.parameters)]
                cells = [Cell("≥ " * is_floor + text) for text in texts]
            warning = Cell("perhaps too few" if events is None or is_floor else "too few", style="strong")
            cells.append(warning if (events or 0) < size.least else Cell(""))
            rows.append(site_row(site, cells))
        return Table(
            "Trained at",
            [capital(self.outcome_text.events), *["Per parameter"] * bool(size.parameters), "Warning"],
            rows,
        )

    def network_sizes(self) -> str:
        arms = grouped((weights, arm) for arm, weights in self.view.record.size.weights.items())
        each = [f"{counted(weights, 'weight')} in {self.view.named(names)}" for weights, names in arms.items()]
        return f"The network has {listing(each, most=20)}." if each else ""
