"""A site's account of its cohort: the patient flow, Table 1, curation, and the sizes of its splits."""

from typing import ClassVar, NamedTuple

import numpy as np

from fedstudy.arrays import Array, count_distinct
from fedstudy.data.cohort.column_blocks import column_blocks
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.imaging.copies import count_copies
from fedstudy.data.records import Part
from fedstudy.evaluation.cohort.census import (
    STRATA,
    Census,
    Hiding,
    census_of,
    column_topic,
    described,
    number_names,
    shown_tables,
    tallies_at,
    varieties_at,
)
from fedstudy.evaluation.cohort.curation import Curation, curate
from fedstudy.evaluation.cohort.number_figures import Figures, figures_of, figures_topic
from fedstudy.evaluation.cohort.withholding import Withheld, withheld_at
from fedstudy.federation.limits import Limits
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task


class Tested(NamedTuple):
    """The patients who are tested in some trial."""

    patients: int
    by_stratum: list[int]  # those with a record of the class


class Description(Census):
    fingerprint: str
    min_count: int
    min_rows: int
    size: int  # records
    people: int
    trainable_size: int
    sizes: Array  # [trial, Part] records
    patients_in: Array  # [trial, Part] patients
    hiding: Hiding
    withheld: Withheld  # of its test results
    tested: Tested | None  # unless it withholds its results. Where it covers the classes, `by_stratum` is an estimate
    curation: Curation
    masks: bool = False  # whether its scans have them

    def has(self, part: Part) -> bool:
        return bool(self.sizes[:, part].any())

    @property
    def holds(self) -> list[bool]:
        """Whether it has a record of each class, or may have."""
        return [count != 0 for count in self.records]

    @property
    def too_small(self) -> bool:
        """Whether it says nothing but its size."""
        return 0 < self.people < self.min_rows

    @property
    def hidden(self) -> list[str]:
        """The topics of Table 1 in which it hides anything."""
        topics = [STRATA] * (None in self.records)
        topics += [column_topic(name) for name, one in self.columns.items() if None in (*one.levels, one.missing)]
        return topics + [figures_topic(name) for name, one in self.columns.items() if not (one.levels or one.figures)]

    @property
    def covers_strata(self) -> bool:
        return STRATA in self.hiding.covered


class Describe(Task[Description]):
    release: ClassVar = "summary"
    before_run: ClassVar = True
    leaves: ClassVar = (
        "its numbers of patients and records, also in each part of each split, and a salted fingerprint of its data; "
        "with {min_rows} patients or more also its patient flow, Table 1 and curation findings, without small counts"
    )

    trials: list[Trial]
    hiding: Hiding = Hiding()

    def held(self, reply: Description) -> str:
        sizes = self.leaves.partition(";")[0]
        tables = "its patient flow, Table 1 and curation findings, without small counts"
        return f"{sizes}; {'no Table 1' if reply.too_small else tables}"

    def run(self, site: Site) -> Description:
        records, limits, covering = site.cohort.records, site.limits, STRATA in self.hiding.covered
        tables = shown_tables(tallies_at(site), limits, self.hiding)
        census = census_of(tables, site.schema.described, limits, self._figures(site))
        columns = census.columns
        people, withheld = count_distinct(records.patients), withheld_at(site, self.trials, covering)
        parts = [[site.rows(trial, part).patients for part in Part] for trial in self.trials]
        # That a column is constant, or follows another, would give away what Table 1 hides of it.
        silent = {
            name for name, one in columns.items() if (None in one.levels if one.levels else "mean" not in one.figures)
        }
        splits = ([site.rows(trial, part) for part in Part] for trial in self.trials if not trial.seed)
        curation = curate(site.cohort, site.schema, count_copies(records, splits), silent)
        gaps_hidden = any(summary.missing is None for summary in columns.values())
        return Description(
            **dict(census),
            fingerprint=site.cohort.memory.remember("fingerprint", None, site.cohort.fingerprint),
            min_count=limits.min_count,
            min_rows=limits.min_rows,
            size=len(records),
            people=people,
            trainable_size=len(records) if records.parts is None else int((records.parts != Part.TEST).sum()),
            sizes=np.array([[len(part) for part in trial] for trial in parts]),
            patients_in=np.array([[count_distinct(part) for part in trial] for trial in parts]),
            hiding=self.hiding,
            withheld=withheld,
            tested=None if withheld == Withheld.RESULTS else self._tested(site, covering),
            curation=curation.hiding(limits, records, site.schema, gaps_hidden, silent),
            masks=records.has_masks,
        )

    def _figures(self, site: Site) -> dict[str, Figures]:
        (cohort, schema), covered = described(site), set(self.hiding.covered)
        records, names = cohort.records, number_names(schema)
        away = np.zeros(len(names), np.int64) if site.limits == Limits() else varieties_at(site).away
        blocks = column_blocks(records.features, schema.numbers)
        each = (one for own, block in blocks for one in figures_of(block, records.patients, away[own], site.limits))
        return {name: one for name, one in zip(names, each, strict=True) if figures_topic(name) not in covered}

    def _tested(self, site: Site, covering: bool) -> Tested:
        tested = tested_at(site, self.trials)
        if not covering:
            return tested
        # One trial's metrics imply its own classes. Many trials together would give the whole cohort's.
        first = tested_at(site, self.trials[:1])
        scaled = [count * tested.patients // max(first.patients, 1) for count in first.by_stratum]
        return Tested(tested.patients, scaled)


def tested_at(site: Site, trials: list[Trial]) -> Tested:
    has_class = np.zeros((len(site.cohort.records), len(site.schema.outcome.strata)), dtype=bool)
    for rows in (site.rows(trial, Part.TEST) for trial in trials):
        has_class[rows.patients, rows.labels] = True
    return Tested(int(has_class.any(axis=1).sum()), has_class.sum(axis=0).tolist())
