"""Tells a site that has another unit or coding from one that has a few stray values."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from fedstudy.arrays import count_distinct
from fedstudy.data.cohort.admission import Cohort
from fedstudy.data.records import Fault, Records
from fedstudy.data.schema import Column, Schema
from fedstudy.problems import Problem, StudyError

STRAY_PATIENTS = 4
STRAY_SHARE = 0.1


class MismatchError(StudyError):
    """Much of a column would become gaps."""

    def __init__(self, *problems: Problem, patients: Mapping[str, int] | None = None) -> None:
        super().__init__(*problems)
        self.patients = patients or {}  # by column, those whose value does not fit


def refuse_mismatches(cohorts: Mapping[str, Cohort], schema: Schema, one_file: bool = False) -> None:
    """Raises if much of a column does not fit the study. With `one_file`, no key can convert one site alone."""
    problems, patients, columns = [], {}, schema.read_columns
    for site, cohort in cohorts.items():
        found = list(_mismatches(as_read(cohort), list(schema.columns.items())))
        if cohort.judged is not None:
            found += _mismatches(cohort.judged, [(one.column, columns[one.column]) for one in schema.criteria])
        for name, affected, faulty, recorded in found:
            column = columns[name]
            cause = f"{faulty:,} of its {recorded:,} values are outside the study's "
            cause += "levels, so it seems to have other codes." if column.levels else _other_unit(column)
            where = f'{site}, column "{name}"'
            problems.append(Problem(where, cause, _remedy(name, column, one_file)))
            patients[name] = affected
    if problems:
        raise MismatchError(*problems, patients=patients)


def as_read(cohort: Cohort) -> Records:
    """Returns the columns of the cohort, and of the rows that it lost for their gaps."""
    records = replace(cohort.records, parts=None, images=None, values=None, lines=None, ids=None)
    return Records.join([records, cohort.sparse]) if cohort.sparse else records


def _mismatches(records: Records, columns: list[tuple[str, Column]]) -> Iterator[tuple[str, int, int, int]]:
    """Yields each such column's name, and its numbers of misfit patients, misfit values and recorded values."""
    for at in np.flatnonzero(records.faults.any(axis=0)):
        (name, column), values = columns[at], records.features[:, at]
        faulty, fitting = records.faults[:, at] != Fault.NONE, values[~np.isnan(values)]
        patients, count = count_distinct(records.patients[faulty]), int(faulty.sum())
        share = count / (count + len(fitting))
        # A rare level that is spelt another way is lost whole, though it is a small part of the column.
        lost_level = len(np.unique(fitting)) < len(column.levels)
        allowed = STRAY_SHARE / 5 if lost_level else STRAY_SHARE
        if (patients > STRAY_PATIENTS and share > allowed) or (patients > 2 and share > 0.5):
            yield name, patients, count, count + len(fitting)


def _other_unit(column: Column) -> str:
    low, high = column.range or (-np.inf, np.inf)
    unit = f" {column.unit}" if column.unit else ""
    return f"range of {low:g} to {high:g}{unit}, so it seems to have another unit."


def _remedy(name: str, column: Column, one_file: bool) -> str:
    if column.levels:
        return f"Translate them with `map` in source.columns.{name}, list them under `missing`, or add them as levels."
    convert = f"Set `multiply` in source.columns.{name}"
    if one_file:
        convert = "Convert this site's values in the file, or give each site a file and set `multiply`"
    return f"{convert}. If they are a code for a gap, list it under `missing`; if they are right, widen the range."
