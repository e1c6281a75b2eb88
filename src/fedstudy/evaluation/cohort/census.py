"""The counts of the patient flow and Table 1, for one site or for all, with the small ones hidden.

A site first tallies its records. Tallies add up over sites, so the same rules hide a site's counts and the total's.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedstudy.arrays import Ints, columns_of
from fedstudy.data.cohort.admission import Cohort
from fedstudy.data.records import Fault, Part, Records
from fedstudy.data.schema import Schema
from fedstudy.federation.limits import Limits
from fedstudy.federation.site import Site
from fedstudy.federation.wire import Message
from fedstudy.privacy.small_counts import Count, all_hidden, hidden_parts, patients_by_group

# By "TOPIC/TABLE": [(records, patients), cell]. The tables of one topic give each other away, and are hidden together.
Tallies = dict[str, Ints]
Tables = dict[str, list[Count]]

STRATA = "strata"
_INELIGIBLE = "criteria/records"
_STRATUM_TABLES = ("records", "patients", "trainable")


def column_topic(name: str) -> str:
    return f"column {name}"


def topic_of(table: str) -> str:
    return table.rpartition("/")[0]


class Hiding(Message):
    """What a site hides beyond its own small counts, so that no total gives one away."""

    rare: dict[str, list[int]] = {}  # by table: the cells that are hidden in the total, and so at every site
    covered: list[str] = []  # the topics that it hides whole, for another site's sake
    empty: dict[str, list[int]] = {}  # by table: the cells that no site has, which need no cover


class ColumnSummary(Message):
    missing: Count  # includes the next two
    out_of_range: Count
    undeclared: Count
    levels: list[Count]
    figures: dict[str, float] = {}  # of a number: mean, sd and quartiles, where it has them
    signed: bool = False  # whether values are negative, in enough patients to say so


class Census(Message):
    excluded: dict[str, Count]
    records: list[Count]  # by class
    patients: list[Count]  # by class
    trainable: list[Count]  # records by class, without those that a split column marks as test
    columns: dict[str, ColumnSummary]


def described(site: Site) -> tuple[Cohort, Schema]:
    """Returns the cohort and the study as Table 1 sees them, in which a time, number or count is one more column."""
    cohort, schema, records = site.cohort, site.schema, site.cohort.records
    if records.values is None:
        return cohort, schema
    added = records.values[:, [at for at, name in enumerate(schema.value_names) if name not in schema.columns]]
    faults = np.hstack([records.faults, np.zeros(added.shape, np.int8)])
    records = replace(records, features=np.hstack([records.features, added]), faults=faults)
    return replace(cohort, records=records), schema.described


def tally(groups: Ints, size: int, patients: Ints, limits: Limits) -> Ints:
    """Counts each group as [(records, patients), group]. Patients are counted only where a limit needs them."""
    records = np.bincount(groups, minlength=size)
    return np.array([records, records if limits.min_count == 1 else patients_by_group(groups, size, patients)])


def stratum_tallies(records: Records, strata: int, limits: Limits) -> Tallies:
    free = slice(None) if records.parts is None else records.parts != Part.TEST
    return {
        f"{STRATA}/records": tally(records.labels, strata, records.patients, limits),
        f"{STRATA}/patients": np.tile(np.bincount(records.patient_strata(), minlength=strata), (2, 1)),
        f"{STRATA}/trainable": tally(records.labels[free], strata, records.patients[free], limits),
    }


def tallies_of(cohort: Cohort, schema: Schema, limits: Limits) -> Tallies:
    records = cohort.records
    tallies = stratum_tallies(records, len(schema.outcome.strata), limits)
    # Rows that were left out have no patient, so each patient is taken to have had as many as any has.
    most = int(np.bincount(records.patients).max(initial=1))
    for reason in schema.exclusions:
        rows = cohort.excluded.get(reason, 0)
        tallies[f"excluded {reason}/records"] = np.array([[rows], [-(-rows // most)]])
    if reasons := list(schema.criteria_words):
        # One table, so that a small count hides a large one too. Another study may show what they add up to.
        counts = cohort.excluded, cohort.ineligible
        tallies[_INELIGIBLE] = np.array([[each.get(reason, 0) for reason in reasons] for each in counts])
    for at, ((name, column), values) in enumerate(
        zip(schema.columns.items(), columns_of(records.features), strict=True)
    ):
        faults, topic = records.faults[:, at], column_topic(name)
        gaps, width = np.isnan(values), len(column.levels) or 1
        levels = np.where(gaps, width, values if column.levels else 0).astype(int)
        tallies[f"{topic}/levels"] = tally(levels, width + 1, records.patients, limits)
        tallies[f"{topic}/gaps"] = tally(faults[gaps].astype(int), len(Fault), records.patients[gaps], limits)
    return tallies


def shown_tables(tallies: Mapping[str, Ints], limits: Limits, hiding: Hiding) -> Tables:
    """Returns the records in each cell, or None if hidden. A site of under min_rows patients hides even its zeros."""
    few, covered = 0 < tallies[f"{STRATA}/patients"][0].sum() < limits.min_rows, set(hiding.covered)
    tables: Tables = {}
    for name, counts in tallies.items():
        if few or topic_of(name) in covered:
            empty = [] if few else hiding.empty.get(name, [])
            tables[name] = [0 if at in empty else None for at in range(counts.shape[1])]
        else:
            tables[name] = _cells(counts, limits, hiding.rare.get(name, []))
    strata = [f"{STRATA}/{name}" for name in _STRATUM_TABLES]
    following = strata if any(None in tables[name] for name in strata) else []
    following += [f"{topic_of(name)}/gaps" for name in tables if name.endswith("/levels") and tables[name][-1] is None]
    return tables | {name: all_hidden(tables[name]) for name in following}


def _cells(counts: Ints, limits: Limits, rare: list[int]) -> list[Count]:
    """Hides small cells. The rare ones count as one, so that what else is hidden says nothing of any of them."""
    rest = [at for at in range(counts.shape[1]) if at not in rare]
    records = [int(counts[0, rare].sum()), *counts[0, rest].tolist()]
    patients = [int(counts[1, rare].max(initial=0)), *counts[1, rest].tolist()]
    found = dict(zip(rest, hidden_parts(records, limits, patients)[1:], strict=True))
    return [found.get(at) for at in range(counts.shape[1])]


def census_of(tables: Tables, schema: Schema) -> Census:
    """Arranges the tables as a census. The means and quartiles of its numbers are added later."""
    columns = {}
    for name, column in schema.columns.items():
        (*levels, missing), causes = (tables[f"{column_topic(name)}/{table}"] for table in ("levels", "gaps"))
        columns[name] = ColumnSummary(
            missing=missing,
            out_of_range=causes[Fault.OUT_OF_RANGE],
            undeclared=causes[Fault.UNDECLARED_LEVEL],
            levels=levels if column.levels else [],
        )
    return Census(
        excluded=dict(zip(schema.criteria_words, tables.get(_INELIGIBLE, []), strict=True))
        | {reason: tables[f"excluded {reason}/records"][0] for reason in schema.exclusions},
        columns=columns,
        **{name: tables[f"{STRATA}/{name}"] for name in _STRATUM_TABLES},
    )
