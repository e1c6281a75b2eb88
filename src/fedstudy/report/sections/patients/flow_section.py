"""The patient flow: how many records were read, left out, included and split."""

from functools import cached_property

from fedstudy.data.modalities import REASONS
from fedstudy.methods.method import ALL
from fedstudy.report.section import Section
from fedstudy.report.table import Row, Table, count_cell, rows_of
from fedstudy.report.words import site_name

_REASONS = {
    "no_site": "No site given",
    "other_sites": "At a site outside the study",
    "no_label": "No outcome",
    "too_many_gaps": "Too many missing values",
    "duplicate": "Duplicate row",
    **REASONS,
}
_PARTS = {"train": "Training", "validation": "Validation", "test": "Test"}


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
