"""The counts of the patient flow and Table 1, for one site or for all, with the small ones hidden.

A site first tallies its records. Tallies add up over sites, so the same rules hide a site's counts and the total's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress, pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from fedstudy.arrays import Ints, Mask
from fedstudy.data.cohort.admission import Cohort
from fedstudy.data.cohort.column_blocks import Variety, cell_counts, variety_of
from fedstudy.data.records import Fault, Part, Records
from fedstudy.data.schema import Schema
from fedstudy.evaluation.cohort.number_figures import Figures, released
from fedstudy.federation.limits import Limits
from fedstudy.federation.site import Site
from fedstudy.federation.wire import Message
from fedstudy.privacy.small_counts import Count, all_hidden, hidden_cells, patients_by_group

# By "TOPIC/TABLE". The tables of one topic give each other away, and are hidden together.
Tables = dict[str, list[Count]]

T = TypeVar("T")

STRATA = "strata"
_INELIGIBLE = "criteria/records"
_FAULTS = len(Fault)
_STRATUM_TABLES = ("records", "patients", "trainable")


class Tallies(NamedTuple):
    """The counts of several tables, one after another."""

    sizes: dict[str, int]  # each table's number of cells
    counts: Ints  # [(records, patients), cell]

    @property
    def starts(self) -> Ints:
        return np.cumsum([0, *self.sizes.values()])

    def by_table(self, cells: Sequence[T]) -> dict[str, list[T]]:
        """Cuts what is known of each cell into the tables."""
        each = zip(self.sizes, pairwise(self.starts.tolist()), strict=True)
        return {name: list(cells[start:end]) for name, (start, end) in each}

    def marked(self, cells: Mapping[str, list[int]]) -> Mask:
        """Marks these cells, which are given by table."""
        marks = np.zeros(self.counts.shape[1], bool)
        each = zip(self.sizes.items(), self.starts.tolist(), strict=False) if cells else ()
        marks[[start + at for (name, size), start in each for at in cells.get(name, ()) if 0 <= at < size]] = True
        return marks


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


def varieties_at(site: Site) -> Variety:
    """Returns the variety of each number of Table 1."""

    def found() -> Variety:
        cohort, schema = described(site)
        return variety_of(cohort.records.features, schema.numbers, cohort.records.patients)

    return site.cohort.memory.remember("varieties", None, found)


def number_names(schema: Schema) -> list[str]:
    return [name for name, column in schema.columns.items() if not column.levels]


def tally(groups: Ints, size: int, patients: Ints, limits: Limits) -> Ints:
    """Counts each group as [(records, patients), group]. Patients are counted only where a limit needs them."""
    records = np.bincount(groups, minlength=size)
    return np.array([records, records if limits.min_count == 1 else patients_by_group(groups, size, patients)])


def stratum_tallies(records: Records, strata: int, limits: Limits) -> Tallies:
    free = slice(None) if records.parts is None else records.parts != Part.TEST
    counts = [
        tally(records.labels, strata, records.patients, limits),
        np.tile(np.bincount(records.patient_strata(), minlength=strata), (2, 1)),
        tally(records.labels[free], strata, records.patients[free], limits),
    ]
    return Tallies({f"{STRATA}/{name}": strata for name in _STRATUM_TABLES}, np.hstack(counts))


def table_sizes(schema: Schema) -> dict[str, int]:
    sizes = {f"{STRATA}/{name}": len(schema.outcome.strata) for name in _STRATUM_TABLES}
    sizes |= {f"excluded {reason}/records": 1 for reason in schema.exclusions}
    # One table, so that a small count hides a large one too. Another study may show what they add up to.
    sizes |= {_INELIGIBLE: len(schema.criteria)} if schema.criteria else {}
    for name, column in schema.columns.items():
        sizes[f"{column_topic(name)}/levels"] = (len(column.levels) or 1) + 1
        sizes[f"{column_topic(name)}/gaps"] = _FAULTS
    return sizes


def tallies_at(site: Site) -> Tallies:
    return site.cohort.memory.remember("tallies", None, lambda: _tallies(*described(site)))


def _tallies(cohort: Cohort, schema: Schema) -> Tallies:
    # Another site's limits may need the patients behind each count, even if this site's do not.
    records, levels = cohort.records, np.diff(schema.level_starts)
    strata = stratum_tallies(records, len(schema.outcome.strata), Limits(min_count=2)).counts
    # Rows that were left out have no patient, so each patient is taken to have had as many as any has.
    most = int(np.bincount(records.patients).max(initial=1))
    left = np.array([cohort.excluded.get(reason, 0) for reason in schema.exclusions], np.int64)
    failing = [[each.get(one, 0) for one in schema.criteria_words] for each in (cohort.excluded, cohort.ineligible)]
    cells = cell_counts(records.features, levels, records.patients)
    ends = np.cumsum(np.maximum(levels, 1) + 1)
    columns = np.insert(cells, np.repeat(ends, _FAULTS), _causes_of_gaps(records, cells[:, ends - 1]), axis=1)
    counts = np.hstack([strata, [left, -(-left // most)], np.array(failing, np.int64), columns])
    return Tallies(table_sizes(schema), counts)


def _causes_of_gaps(records: Records, gaps: Ints) -> Ints:
    """Splits each column's `gaps` [(records, patients), column] by their Fault."""
    causes = np.zeros((*gaps.shape, _FAULTS), np.int64)
    causes[..., Fault.NONE] = gaps
    for at in np.flatnonzero(records.faults.any(axis=0)):
        own = np.isnan(records.features[:, at])
        faults = records.faults[own, at].astype(np.int64)
        causes[:, at] = tally(faults, _FAULTS, records.patients[own], Limits(min_count=2))
    return causes.reshape(2, -1)


def shown_tables(tallies: Tallies, limits: Limits, hiding: Hiding) -> Tables:
    """Returns the records in each cell, or None if hidden. A site of under min_rows patients hides even its zeros."""
    strata = tallies.sizes[f"{STRATA}/records"]
    secret = _small_cells(tallies, limits, tallies.marked(hiding.rare))
    records = tallies.counts[0]
    if covered := set(hiding.covered):
        whole = np.repeat([topic_of(name) in covered for name in tallies.sizes], list(tallies.sizes.values()))
        secret, records = np.where(whole, ~tallies.marked(hiding.empty), secret), records * ~whole
    secret |= 0 < tallies.counts[0, strata : 2 * strata].sum() < limits.min_rows
    tables: Tables = tallies.by_table(np.where(secret, np.array(None), records).tolist())
    following = [f"{STRATA}/{name}" for name in _STRATUM_TABLES] if secret[: 3 * strata].any() else []
    gappy = compress(tables, secret[tallies.starts[1:] - 1].tolist())
    following += [f"{topic_of(name)}/gaps" for name in gappy if name.endswith("/levels")]
    return tables | {name: all_hidden(tables[name]) for name in following}


def _small_cells(tallies: Tallies, limits: Limits, rare: Mask) -> Mask:
    """Marks what to hide. A table's rare cells count as one, so that what else is hidden says nothing of them."""
    starts, (records, patients) = tallies.starts, tallies.counts
    joint = [np.add.reduceat(records * rare, starts[:-1]), np.maximum.reduceat(patients * rare, starts[:-1])]
    led, firsts = np.insert(tallies.counts * ~rare, starts[:-1], joint, axis=1), starts + np.arange(len(starts))
    return np.asarray(np.delete(hidden_cells(led[0], led[1], firsts, limits), firsts[:-1]) | rare)


def census_of(tables: Tables, schema: Schema, limits: Limits, numbers: Mapping[str, Figures]) -> Census:
    """Arranges the tables as a census, with the figures of its `numbers` as they may leave."""
    columns = {}
    for name, column in schema.columns.items():
        (*levels, missing), causes = tables[f"{column_topic(name)}/levels"], tables[f"{column_topic(name)}/gaps"]
        figures, signed = numbers.get(name) or Figures({})
        columns[name] = ColumnSummary(
            missing=missing,
            out_of_range=causes[Fault.OUT_OF_RANGE],
            undeclared=causes[Fault.UNDECLARED_LEVEL],
            levels=levels if column.levels else [],
            figures=released(figures, missing is None, limits),
            signed=signed,
        )
    return Census(
        excluded=dict(zip(schema.criteria_words, tables.get(_INELIGIBLE, []), strict=True))
        | {reason: tables[f"excluded {reason}/records"][0] for reason in schema.exclusions},
        columns=columns,
        **{name: tables[f"{STRATA}/{name}"] for name in _STRATUM_TABLES},
    )
