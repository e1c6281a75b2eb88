"""A site's account of its cohort: the patient flow, Table 1, curation, and the sizes of its splits."""

import math
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fedstudy.data.records import Fault, Floats, Part
from fedstudy.data.schema import Column
from fedstudy.data.splits import Trial
from fedstudy.evaluation.curation import Curation, curate
from fedstudy.evaluation.intervals import Tested
from fedstudy.evaluation.small_counts import Count, all_hidden, hidden, hidden_parts
from fedstudy.federation.limits import Limits
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Array, Message

# The quartiles of a handful of patients are those patients' own values.
LEAST_FOR_QUARTILES = 10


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
    tested: Tested
    sizes: Array  # [trial, Part] records
    columns: dict[str, ColumnSummary]
    curation: Curation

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
        by_record = hidden_parts(np.bincount(records.labels, minlength=classes).tolist(), limits)
        hides = None in by_patient + by_record
        if hides:
            by_patient, by_record = all_hidden(by_patient), all_hidden(by_record)
        columns = {
            name: _summary(column, values, faults, limits)
            for (name, column), values, faults in zip(
                site.schema.columns.items(), records.features.T, records.faults.T, strict=True
            )
        }
        gaps_hidden = any(summary.missing is None for summary in columns.values())
        return Description(
            fingerprint=site.cohort.fingerprint(),
            min_count=limits.min_count,
            excluded={reason: hidden(count, limits) for reason, count in site.cohort.excluded.items()},
            size=len(records),
            people=sum(patients),
            records=by_record,
            patients=by_patient,
            # One trial's metrics imply its own classes. Many trials together would give the whole cohort's.
            tested=_tested(site, self.trials[:1] if hides else self.trials),
            sizes=np.array([[len(site.rows(trial, part)) for part in Part] for trial in self.trials]),
            columns=columns,
            curation=curate(records, site.schema).hiding(limits, len(records), gaps_hidden),
        )


def _tested(site: Site, trials: list[Trial]) -> Tested:
    """The patients who are tested in some trial."""
    has_class = np.zeros((len(site.cohort.records), len(site.schema.classes)), dtype=bool)
    for rows in (site.rows(trial, Part.TEST) for trial in trials):
        has_class[rows.patients, rows.labels] = True
    return Tested(int(has_class.any(axis=1).sum()), has_class.sum(axis=0).tolist())


def _summary(column: Column, values: Floats, faults: NDArray[np.int8], limits: Limits) -> ColumnSummary:
    recorded = values[~np.isnan(values)]
    gaps = len(values) - len(recorded)
    counts = np.bincount(recorded.astype(int), minlength=len(column.levels)).tolist() if column.levels else []
    *levels, missing = hidden_parts([*(counts or [len(recorded)]), gaps], limits)

    def among_gaps(fault: Fault) -> Count:
        count = int((faults == fault).sum())
        return count and (None if missing is None else hidden(count, limits, among=gaps))

    return ColumnSummary(
        missing=missing,
        out_of_range=among_gaps(Fault.OUT_OF_RANGE),
        undeclared=among_gaps(Fault.UNDECLARED_LEVEL),
        signed=bool((recorded < 0).any()),
        levels=levels if column.levels else [],
        figures={} if column.levels else _figures(recorded, limits, rounded=missing is None),
    )


def _figures(values: Floats, limits: Limits, rounded: bool) -> dict[str, float]:
    if len(values) < limits.min_rows:
        return {}
    figures = {"mean": float(values.mean())} | ({"sd": float(values.std(ddof=1))} if len(values) > 1 else {})
    if len(values) >= LEAST_FOR_QUARTILES:
        figures |= zip(("q1", "median", "q3"), np.quantile(values, [0.25, 0.5, 0.75]).tolist(), strict=True)
    if limits.min_count == 1:
        return figures
    # Where nearly all have one value, the mean and SD count the few others.
    if limits.small(len(values) - np.unique(values, return_counts=True)[1].max()):
        return {}
    # A quartile with few patients beyond it is as good as an extreme.
    if len(values) < 4 * limits.min_count:
        figures = {name: value for name, value in figures.items() if name in ("mean", "sd")}
    if rounded and figures.get("sd"):
        # All the digits of a mean show what it was divided by.
        digits = 1 - math.floor(math.log10(figures["sd"]))
        figures |= {name: round(figures[name], digits) for name in ("mean", "sd")}
    return figures
