"""A site's account of its cohort: the patient flow, Table 1, curation, and the sizes of its splits."""

import math
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fedstudy.data.records import Fault, Floats, Ints, Part
from fedstudy.data.schema import Column
from fedstudy.data.splits import Trial
from fedstudy.evaluation.copies import copies_at
from fedstudy.evaluation.curation import Curation, curate
from fedstudy.evaluation.intervals import Tested
from fedstudy.evaluation.small_counts import Count, all_hidden, hidden, hidden_parts
from fedstudy.federation.limits import Limits
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Array, Message

# The quartiles of a handful of patients are those patients' own values.
LEAST_FOR_QUARTILES = 10
QUARTERS = 4  # each must hold min_count patients


class ColumnSummary(Message):
    missing: Count  # includes the next two
    out_of_range: Count
    undeclared: Count
    signed: bool  # whether any value is negative
    levels: list[Count]
    figures: dict[str, float]  # of a number: mean, sd and quartiles, where it has them


class Description(Message):
    fingerprint: str
    min_count: int
    excluded: dict[str, Count]
    size: int  # records
    people: int
    records: list[Count]  # by class
    patients: list[Count]  # by class
    trainable: list[Count]  # records by class, without those that a split column marks as test
    trainable_size: int
    tested: Tested
    sizes: Array  # [trial, Part] records
    patients_in: Array  # [trial, Part] patients
    columns: dict[str, ColumnSummary]
    curation: Curation
    masks: bool = False  # whether its scans have them

    def has(self, part: Part) -> bool:
        return bool(self.sizes[:, part].any())

    @property
    def holds(self) -> list[bool]:
        """Whether it has a record of each class."""
        return [count != 0 for count in self.records]


class Describe(Task[Description]):
    release: ClassVar = "summary"

    trials: list[Trial]

    def run(self, site: Site) -> Description:
        records, classes, limits = site.cohort.records, len(site.schema.classes), site.limits
        patients = np.bincount(records.patient_classes(), minlength=classes).tolist()
        by_patient = hidden_parts(patients, limits)
        by_record = records_by_group(records.labels, classes, records.patients, limits)
        free = slice(None) if records.parts is None else records.parts != Part.TEST
        trainable = records_by_group(records.labels[free], classes, records.patients[free], limits)
        hides = None in by_patient + by_record
        if hides:
            by_patient, by_record, trainable = map(all_hidden, (by_patient, by_record, trainable))
        columns = {
            name: _summary(column, values, faults, records.patients, limits)
            for (name, column), values, faults in zip(
                site.schema.columns.items(), records.features.T, records.faults.T, strict=True
            )
        }
        gaps_hidden = any(summary.missing is None for summary in columns.values())
        cautious = limits.for_records(records.patients)
        curation = curate(records, site.schema, copies_at(site, self.trials))
        parts = [[site.rows(trial, part).patients for part in Part] for trial in self.trials]
        return Description(
            fingerprint=site.cohort.fingerprint(),
            min_count=limits.min_count,
            excluded={reason: hidden(count, cautious) for reason, count in site.cohort.excluded.items()},
            size=len(records),
            people=sum(patients),
            records=by_record,
            patients=by_patient,
            trainable=trainable,
            trainable_size=len(records.labels[free]),
            # One trial's metrics imply its own classes. Many trials together would give the whole cohort's.
            tested=_tested(site, self.trials[:1] if hides else self.trials),
            sizes=np.array([[len(part) for part in trial] for trial in parts]),
            patients_in=np.array([[len(np.unique(part)) for part in trial] for trial in parts]),
            columns=columns,
            curation=curation.hiding(cautious, len(records), gaps_hidden),
            masks=records.has_masks,
        )


def _tested(site: Site, trials: list[Trial]) -> Tested:
    """The patients who are tested in some trial."""
    has_class = np.zeros((len(site.cohort.records), len(site.schema.classes)), dtype=bool)
    for rows in (site.rows(trial, Part.TEST) for trial in trials):
        has_class[rows.patients, rows.labels] = True
    return Tested(int(has_class.any(axis=1).sum()), has_class.sum(axis=0).tolist())


def records_by_group(groups: Ints, size: int, patients: Ints, limits: Limits) -> list[Count]:
    """The records in each group."""
    counts: list[int] = np.bincount(groups, minlength=size).tolist()
    if limits.min_count == 1:
        return [*counts]
    return hidden_parts(
        counts, limits, np.bincount(np.unique(patients * size + groups) % size, minlength=size).tolist()
    )


def _summary(column: Column, values: Floats, faults: NDArray[np.int8], patients: Ints, limits: Limits) -> ColumnSummary:
    gaps, width = np.isnan(values), len(column.levels) or 1
    recorded = values[~gaps]
    *levels, missing = records_by_group(
        np.where(gaps, width, values if column.levels else 0).astype(int), width + 1, patients, limits
    )
    causes = records_by_group(faults[gaps].astype(int), len(Fault), patients[gaps], limits)
    causes = all_hidden(causes) if missing is None else causes
    return ColumnSummary(
        missing=missing,
        out_of_range=causes[Fault.OUT_OF_RANGE],
        undeclared=causes[Fault.UNDECLARED_LEVEL],
        signed=bool((recorded < 0).any()),
        levels=levels if column.levels else [],
        figures={} if column.levels else _allowed(recorded, patients[~gaps], limits, rounded=missing is None),
    )


def _figures(values: Floats) -> dict[str, float]:
    if not len(values):
        return {}
    figures = {"mean": float(values.mean())} | ({"sd": float(values.std(ddof=1))} if len(values) > 1 else {})
    if len(values) >= LEAST_FOR_QUARTILES:
        figures |= zip(("q1", "median", "q3"), np.quantile(values, [0.25, 0.5, 0.75]).tolist(), strict=True)
    return figures


def _allowed(values: Floats, patients: Ints, limits: Limits, rounded: bool) -> dict[str, float]:
    figures = _figures(values)
    if limits == Limits():
        return figures
    people = len(np.unique(patients))
    if people < limits.min_rows:
        return {}
    distinct, counts = np.unique(values, return_counts=True)
    # Where nearly all have one value, the mean and SD count the few others.
    if limits.small(len(np.unique(patients[values != distinct[counts.argmax()]]))):
        return {}
    # A quartile with few patients beyond it is as good as an extreme.
    if people < QUARTERS * limits.min_count:
        figures = {name: value for name, value in figures.items() if name in ("mean", "sd")}
    if rounded and figures.get("sd"):
        # All the digits of a figure show how many values are behind it.
        digits = 1 - math.floor(math.log10(figures["sd"]))
        figures = {name: round(value, digits) for name, value in figures.items()}
    return figures
