"""Joins a source's long tables to its records, by patient and in a window before each record's index date."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.codes import code
from fedstudy.data.cells import fitting
from fedstudy.data.history_keys import LongColumn
from fedstudy.data.readers.dates import clock_of, days_of
from fedstudy.data.readers.files.layout import Table, Wanted, rows_named
from fedstudy.data.readers.files.table_file import read_rows
from fedstudy.data.readers.numbers import decimal_mark
from fedstudy.data.readers.opt_outs import ROUNDED, nearly_the_same
from fedstudy.data.readers.recode import UNDECLARED, Recoder
from fedstudy.data.readers.windows import Dated, Window, before, chosen, converted, has_any, midway
from fedstudy.data.records import Fault
from fedstudy.data.schema import Column
from fedstudy.data.source import LongTable, Source, SourceColumn
from fedstudy.problems import Problem, StudyError, listing

# Each record's value in the study's terms, and its Fault.
Values = tuple[Floats, NDArray[np.int8]]

_NOBODY = -1


def joined_columns(
    source: Source, columns: Mapping[str, Column], patient: str, ids: Recoder, dates: Recoder, remarks: list[str]
) -> dict[str, Values]:
    """Returns those of `columns` that the long tables give, for the records with these ids and index dates."""
    known: dict[str, int] = {}
    written = ids.names()
    places = [known.setdefault(code(text), len(known)) for text in written.texts.to_pylist()]
    (days,), (clock, zoned) = days_of([dates], source.date_order), clock_of(dates)
    index = Dated(np.array(places)[written.rows], np.where(written.rows_fitting(""), np.nan, days), clock)
    known.pop("", None)
    if problems := ids.problems + dates.problems:
        raise StudyError(*problems)
    if np.isnan(index.days).any():
        rows = rows_named(dates.lines[np.isnan(index.days)])
        remarks.append(f"{dates.where}: with no index date or id in {rows}, the long tables give those no values.")
    found = {}
    for name in dict.fromkeys(table for column, table in source.joined.items() if column in columns):
        join = _Join.read(name, source, patient, known, index, zoned, remarks)
        for column in (column for column in join.keys.columns if column in columns):
            found[column] = join.values(column, columns[column], source.rule(column))
        problems += join.problems
    if problems:
        raise StudyError(*problems)
    return found


@dataclass
class _Join:
    keys: LongTable
    table: Table  # only the rows of the records' patients
    patients: Ints
    index: Dated
    zoned: bool | None  # whether the index dates' times have a zone, or None if there are no times
    problems: list[Problem]
    remarks: list[str]

    @classmethod
    def read(
        cls,
        name: str,
        source: Source,
        patient: str,
        known: Mapping[str, int],
        index: Dated,
        zoned: bool | None,
        remarks: list[str],
    ) -> "_Join":
        keys = source.place_of(name)
        own_id, tests = keys.patient or source.origin(patient), [one.where for one in keys.columns.values()]
        names = [own_id, keys.date, keys.time, keys.value, keys.unit, *(column for one in tests for column in one)]
        codes = {code(each) for one in tests for listed in one.values() for each in listed}
        try:
            table = read_rows(keys, Wanted({code(one) for one in names if one}, levels=codes))
        except StudyError as error:
            raise StudyError(*(replace(one, where=f"tables.{name}, {one.where}") for one in error.problems)) from None
        table = replace(table, name=f"tables.{name}")
        ids = Recoder("", table.find(own_id), table.lines, source.rule(patient), [], None, None).names()
        spelt = [code(text) for text in ids.texts.to_pylist()]
        patients = np.array([known.get(one, _NOBODY) for one in spelt], dtype=np.int64)[ids.rows]
        problems = [*table.problems, *_id_problems(f'{table.name}, column "{own_id}"', spelt, known)]
        if fitting(ids.texts, ROUNDED).any():
            problems.append(Problem(table.name, "Some ids have lost their last digits.", "Export them as text."))
        ours = patients != _NOBODY
        return cls(keys, table.without(~ours), patients[ours], index, zoned, problems, remarks)

    def values(self, name: str, column: Column, rule: SourceColumn) -> Values:
        asked, count = self.keys.columns[name], len(self.index.days)
        where, faults = f"{self.table.name}.columns.{name}", np.zeros(count, np.int8)
        matching = self._matching(where, asked)
        table = self.table.without(~matching)
        events = self._dated(table, self.patients[matching])
        window = before(self.index, events, asked.look_back, asked.same_day)
        if asked.take == "any":
            self._refuse_undated(table, events, np.ones(len(table.lines), bool))
            return np.where(np.isnan(self.index.days), np.nan, has_any(window, count)), faults
        self._refuse_undated(table, events, ~table.find(str(self.keys.value)).rows_fitting(""))
        # A value that no window holds is never interpreted, so it cannot stop the study.
        used, places = np.unique(window.rows, return_inverse=True)
        table, events = table.without(~np.isin(np.arange(len(table.lines)), used)), events.take(used)
        window = Window(window.records, places)
        is_number = not column.levels or rule.cuts is not None
        values, faulty = self._numbers(table, asked, column, rule) if is_number else self._levels(table, column, rule)
        low, high = chosen(window, events, values, asked.take, count)
        if not (is_number or asked.ties) and (low < high).any():
            rows = rows_named(table.lines[np.unique(window.rows[(low < high)[window.records]])])
            cause = f"Different levels tie for the {asked.take}, among {rows}."
            self.problems.append(Problem(where, cause, 'Set ties = "highest" for the later level, or "lowest".'))
        found = low if asked.ties == "lowest" else high if asked.ties else midway(low, high)
        if rule.cuts is not None:
            found = np.where(np.isnan(found), np.nan, np.searchsorted(rule.cuts, found, side="left"))
        # A record with only faulty values has a fault, so that another unit or coding is noticed.
        faults[window.records[faulty[window.rows]]] = Fault.OUT_OF_RANGE if is_number else Fault.UNDECLARED_LEVEL
        return found, (faults * np.isnan(found)).astype(np.int8)

    def _recoder(self, table: Table, name: str, rule: SourceColumn | None = None) -> Recoder:
        where, rule = f'{table.name}, column "{name}"', rule or SourceColumn()
        return Recoder(where, table.find(name), table.lines, rule, self.keys.missing, None, None, None, self.problems)

    def _matching(self, where: str, asked: LongColumn) -> Mask:
        matching = np.ones(len(self.patients), bool)
        for name, codes in asked.where.items():
            recoder = self._recoder(self.table, name)
            matching &= self._with_truths(recoder, codes).levels(codes) >= 0
        if not matching.any():
            self.remarks.append(f"{where}: no row of these patients matches. Check the codes under `where`.")
        return matching

    def _with_truths(self, recoder: Recoder, names: Collection[str]) -> Recoder:
        return replace(recoder, cells=recoder.cells.with_truths(names)) if self.table.from_database else recoder

    def _dated(self, table: Table, patients: Ints) -> Dated:
        if not len(patients):
            return Dated(patients, np.zeros(0), np.zeros(0))
        dates = self._recoder(table, self.keys.date)
        (days,) = days_of([dates], self.keys.date_order)
        clock, zoned = clock_of(self._recoder(table, self.keys.time), alone=True) if self.keys.time else clock_of(dates)
        if {zoned, self.zoned} == {True, False}:
            cause = "Only one of this column and the index date has a time zone, so their order is unknown."
            self.problems.append(Problem(dates.where, cause, "Write both in local time, or both with their zones."))
        return Dated(patients, days, clock)

    def _refuse_undated(self, table: Table, events: Dated, telling: Mask) -> None:
        undated = np.isnan(events.days) & telling & table.find(self.keys.date).rows_fitting("")
        if undated.any() and "" not in self.keys.missing:
            cause = (
                f"It has no date in {rows_named(table.lines[undated])}, which may be before the index date or after."
            )
            remedy = f'Fill it in. To pass over such rows, set missing = [""] in {table.name}.'
            self.problems.append(Problem(f'{table.name}, column "{self.keys.date}"', cause, remedy))

    def _numbers(self, table: Table, asked: LongColumn, column: Column, rule: SourceColumn) -> tuple[Floats, Mask]:
        recoder = self._with_truths(self._recoder(table, str(self.keys.value), rule), rule.map)
        recoder.rule, recoder.decimal = rule.model_copy(update={"multiply": None}), self.keys.decimal
        recoder.usual_decimal = self.keys.decimal or decimal_mark(table, [self.table.find(str(self.keys.value))])
        values = recoder.numbers(None)[0]
        values = converted(values, self._factors(table, asked, ~np.isnan(values)) * (rule.multiply or 1))
        low, high = column.range or (-np.inf, np.inf)
        outside = (values < low) | (values > high)
        return np.where(outside, np.nan, values), outside

    def _factors(self, table: Table, asked: LongColumn, recorded: Mask) -> Floats:
        if not self.keys.unit:
            return np.ones(len(recorded))
        cells, factors = table.find(self.keys.unit), {code(unit): factor for unit, factor in asked.units.items()}
        units: NDArray[Any] = cells.texts.to_numpy(zero_copy_only=False)
        found = {code(unit): unit for unit in units[np.unique(cells.rows[recorded])]}
        if found.keys() - factors.keys() and (factors or len(found) > 1):
            cause = f"The values of one column are in {listing([f'“{unit}”' for unit in sorted(found.values())])}."
            remedy = 'Give each one\'s factor to the study\'s unit, as in units = { "mg/dL" = 88.4, "umol/L" = 1 }.'
            self.problems.append(Problem(f'{table.name}, column "{self.keys.unit}"', cause, remedy))
        return np.array([factors.get(code(unit), 1.0) for unit in units], dtype=np.float64)[cells.rows]

    def _levels(self, table: Table, column: Column, rule: SourceColumn) -> tuple[Floats, Mask]:
        recoder = self._with_truths(self._recoder(table, str(self.keys.value), rule), [*column.levels, *rule.map])
        places = recoder.levels(column.levels)
        return np.where(places < 0, np.nan, places), places == UNDECLARED


def _id_problems(where: str, spelt: list[str], known: Collection[str]) -> Iterator[Problem]:
    """A table may hold other patients too. One that spells ids in another way would give every record a gap."""
    others, without_rows = set(spelt).difference(known, [""]), set(known).difference(spelt)
    remedy = "Name the column of the same ids under `patient`, and write them alike in both tables."
    if known and len(without_rows) == len(known):
        yield Problem(where, "None of its ids is that of a record.", remedy)
    elif 2 * len(nearly_the_same(dict(enumerate(others)), without_rows)) > max(len(without_rows), 8):
        yield Problem(where, "Many of its ids are a record's but for a prefix, a suffix or leading zeros.", remedy)
