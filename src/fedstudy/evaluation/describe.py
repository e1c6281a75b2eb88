"""A site's account of its cohort: the patient flow, Table 1, curation, and the sizes of its splits."""

from typing import ClassVar

import numpy as np

from fedstudy.data.records import Fault, Floats, Part
from fedstudy.data.splits import Trial
from fedstudy.evaluation.curation import Curation, curate
from fedstudy.evaluation.intervals import Tested
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Array, Message

# The quartiles of a handful of patients are those patients' own values.
LEAST_FOR_QUARTILES = 10


class ColumnSummary(Message):
    missing: int  # includes the next two
    out_of_range: int
    undeclared: int
    signed: bool  # whether any value is negative
    levels: list[int]
    figures: dict[str, float]  # of a number: mean, sd and quartiles, where it has them


class Description(Message):
    fingerprint: str
    excluded: dict[str, int]
    records: list[int]  # by class
    patients: list[int]  # by class
    tested: Tested
    sizes: Array  # [trial, Part] records
    columns: dict[str, ColumnSummary]
    curation: Curation

    def has(self, part: Part) -> bool:
        return bool(self.sizes[:, part].any())


class Describe(Task[Description]):
    release: ClassVar = "summary"

    trials: list[Trial]

    def run(self, site: Site) -> Description:
        records, classes = site.cohort.records, len(site.schema.classes)
        patient_classes = records.patient_classes()
        tested, sizes = np.zeros(len(patient_classes), dtype=bool), []
        for trial in self.trials:
            parts = [site.rows(trial, part) for part in Part]
            tested[parts[Part.TEST].patients] = True
            sizes.append([len(rows) for rows in parts])

        has_class = np.zeros((len(tested), classes), dtype=bool)
        has_class[records.by_patient()[1], records.labels] = True

        columns = {}
        for (name, column), values, faults in zip(
            site.schema.columns.items(), records.features.T, records.faults.T, strict=True
        ):
            recorded = values[~np.isnan(values)]
            columns[name] = ColumnSummary(
                missing=len(values) - len(recorded),
                out_of_range=int((faults == Fault.OUT_OF_RANGE).sum()),
                undeclared=int((faults == Fault.UNDECLARED_LEVEL).sum()),
                signed=bool((recorded < 0).any()),
                levels=np.bincount(recorded.astype(int), minlength=len(column.levels)).tolist()
                if column.levels
                else [],
                figures={} if column.levels else _figures(recorded),
            )
        return Description(
            fingerprint=site.cohort.fingerprint(),
            excluded=site.cohort.excluded,
            records=np.bincount(records.labels, minlength=classes).tolist(),
            patients=np.bincount(patient_classes, minlength=classes).tolist(),
            tested=Tested(int(tested.sum()), has_class[tested].sum(axis=0).tolist()),
            sizes=np.array(sizes),
            columns=columns,
            curation=curate(records, site.schema),
        )


def _figures(values: Floats) -> dict[str, float]:
    if not len(values):
        return {}
    figures = {"mean": float(values.mean())} | ({"sd": float(values.std(ddof=1))} if len(values) > 1 else {})
    if len(values) >= LEAST_FOR_QUARTILES:
        figures |= zip(("q1", "median", "q3"), np.quantile(values, [0.25, 0.5, 0.75]).tolist(), strict=True)
    return figures
