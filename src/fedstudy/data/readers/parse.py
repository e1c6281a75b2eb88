"""Turns a site's table into the study's terms, or says everything that is wrong with it."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.codes import LAST_ZERO, code
from fedstudy.cores import cached_property
from fedstudy.data.cells import USUAL_GAPS, Cells, fitting, is_number, zero_twins
from fedstudy.data.readers.blanks import blank_may_mean_no
from fedstudy.data.readers.files.layout import Table, Wanted, check_size, check_unsplit, is_header, rows_named
from fedstudy.data.readers.long_tables import Values, joined_columns
from fedstudy.data.readers.numbers import Flaw, decimal_mark
from fedstudy.data.readers.opt_outs import ROUNDED, OptOuts, opt_outs
from fedstudy.data.readers.outcome_values import outcome_values
from fedstudy.data.readers.recode import GAP, UNDECLARED, Recoder
from fedstudy.data.records import NO_LABEL, Fault, Parsed, Part
from fedstudy.data.schema import Column, Schema
from fedstudy.data.site_names import site_of_rows
from fedstudy.data.source import Source
from fedstudy.problems import Problem, StudyError, counted, listing, nearest

_MOST_GUESSES = 100  # each is a search of the whole header
_TILE = 256

_ROUNDED_ID = Flaw(
    "ids that have lost their last digits, as long numbers do in a spreadsheet,",
    "Export the ids as text: different patients could share what is left.",
)


class Reading(NamedTuple):
    """What a reader found in a source."""

    parsed: Parsed
    opt_outs: OptOuts | None
    remarks: list[str]  # they name files, so they are only for those who hold them


@dataclass
class Parser:
    """Parses one table. It gathers the problems that it finds, and raises them all together."""

    schema: Schema
    source: Source
    site_column: str | None
    labelled: bool
    problems: list[Problem] = field(default_factory=list)
    opted_out: OptOuts | None = None
    remarks: list[str] = field(default_factory=list)

    def reading(self, table: Table) -> Reading:
        return Reading(self.parse(table), self.opted_out, self.remarks)

    @cached_property
    def columns(self) -> dict[str, Column]:
        """The columns that are read. A prediction needs none for the inclusion criteria."""
        judged = {one.column for one in self.schema.criteria if self.labelled}
        return self.schema.columns | {name: one for name, one in self.schema.read_columns.items() if name in judged}

    def wanted(self) -> Wanted:
        levels = [level for column in self.columns.values() for level in column.levels]
        levels += [*self.schema.named_strata, *(key for rule in self.source.columns.values() for key in rule.map)]
        levels += [*self.source.missing, *(key for rule in self.source.columns.values() for key in rule.missing)]
        return Wanted(set(map(code, self.origins())), levels=set(map(code, levels)))

    def origins(self) -> list[str]:
        """Returns the source's own names for the columns that are read."""
        return list(dict.fromkeys(map(self.source.origin, self._needed())))

    def parse(self, table: Table) -> Parsed:
        self.problems += table.problems
        places = self._locate(table)
        table = self._without_repeated_header(table, set(places.values()))
        if self.labelled and self.source.exclude and self.schema.patient in places:
            table = self._without_opt_outs(table, places, Path(self.source.exclude))
        recoders = self._recoders(table, places)
        schema, count = self.schema, len(table.lines)
        check_size(table.name, cells=count * len(schema.columns))
        read = self._joined(recoders)
        for name, column in self.columns.items():
            read[name] = read.get(name) or _values(recoders.get(name), column, count)
        meets, judged, judged_faults = self._judged(read)
        eligible = np.ones(count, bool) if meets is None else np.asarray(meets.all(axis=1))

        labels, ids, parts, sites = np.full(count, NO_LABEL), None, None, None
        values = None
        if self.labelled and schema.named_strata and schema.label in recoders:
            labels = self._labels(recoders[schema.label], eligible)
        if self.labelled and recoders.keys() >= set(schema.outcome_columns.values()):
            labels, values = outcome_values(schema, recoders, labels, self.source.date_order)
            labels = np.where(eligible, labels, NO_LABEL)
        elif not self.labelled and schema.exposure in recoders:
            exposures = recoders[schema.exposure].numbers(None)[0]
            values = np.column_stack([np.full(count, np.nan), np.where(exposures > 0, exposures, np.nan)])
        if schema.patient in recoders:
            ids = self._ids(recoders[schema.patient])
        elif table.ids and not self.labelled:  # records that were joined from several rows need their ids
            ids = table.ids.by_row()
        pools = self._pools(recoders[schema.pool_column]) if schema.pool_column in recoders else None
        if self.labelled and schema.split in recoders:
            parts = self._parts(recoders[schema.split])
        if self.site_column in recoders:
            sites = self._sites(recoders[self.site_column], labels)
        if self.labelled and not table.from_redcap:
            self._ask_about_blanks(recoders)
        if problems := self.problems + [each for one in recoders.values() for each in one.problems]:
            raise StudyError(*problems)
        features = _as_table([read[name][0] for name in schema.columns], count, np.float64)
        faults = _as_table([read[name][1] for name in schema.columns], count, np.int8)
        parsed = Parsed(features, faults, labels, table.lines, ids, parts, sites, values=values)
        return replace(parsed, meets=meets, judged=judged, judged_faults=judged_faults, pools=pools)

    def _joins(self) -> dict[str, Column]:
        joined = self.source.joined
        return {name: one for name, one in self.columns.items() if name in joined and not self.source.rule(name).absent}

    def _joined(self, recoders: dict[str, Recoder]) -> dict[str, Values]:
        if self.labelled and (unused := [name for name in self.source.joined if name not in self.columns]):
            self.remarks.append(f"The long tables give {listing(unused)}, which the study does not read.")
        if not (columns := self._joins()):
            return {}
        patient, index = str(self.schema.patient), str(self.source.index_date)
        if not recoders.keys() >= {patient, index}:
            cause = "A long table joins by each record's patient id and index date."
            lacking = Problem("source.tables", cause, "Give both columns, and name the second as `index_date`.")
            raise StudyError(*self.problems or [lacking])
        return joined_columns(self.source, columns, patient, recoders[patient], recoders[index], self.remarks)

    def _judged(self, read: dict[str, Values]) -> tuple[Mask | None, Floats | None, NDArray[np.int8] | None]:
        """Returns `meets`, `judged` and `judged_faults`. A value that the study does not declare meets no criterion."""
        if not (criteria := self.schema.criteria if self.labelled else []):
            return None, None, None
        values, faults = (np.column_stack([read[one.column][part] for one in criteria]) for part in (0, 1))
        met = [one.met(read[one.column][0], self.columns[one.column].levels) for one in criteria]
        meets = np.column_stack(met) & (faults == Fault.NONE)
        reached = np.cumsum(~meets, axis=1) == ~meets
        return meets, np.where(reached, values, np.nan), (faults * reached).astype(np.int8)

    def _needed(self) -> list[str]:
        joins = self._joins()
        names = [*(name for name in self.columns if name not in joins), self.schema.patient, self.schema.pool_column]
        names += [self.schema.exposure] * (not self.labelled) + [self.source.index_date] * bool(joins)
        names += [*self.schema.outcome_columns.values(), self.schema.split, self.site_column] if self.labelled else []
        return [name for name in dict.fromkeys(names) if name is not None and not self.source.rule(name).absent]

    def _recoders(self, table: Table, places: dict[str, int]) -> dict[str, Recoder]:
        columns = {name: table.columns[at] for name, at in places.items()}
        levels = {self.schema.label: self.schema.named_strata}
        levels |= {name: column.levels for name, column in self.columns.items()}
        for own in levels.keys() & columns.keys() if table.from_database else ():
            columns[own] = columns[own].with_truths([*levels[own], *self.source.rule(own).map])
        numeric = {name for name, column in self.columns.items() if not column.levels}
        numeric |= set(self.schema.outcome_numbers)
        numbers = (cells for name, cells in columns.items() if name in numeric or self.source.rule(name).cuts)
        usual = self.source.decimal or decimal_mark(table, numbers)
        for name in (self.schema.split, self.site_column, self.schema.pool_column):
            if self.labelled and name is not None and self.source.rule(name).absent:
                cause = f'"{name}" is marked `absent`, but every row needs it.'
                self.problems.append(Problem(table.name, cause, "Add the column, and remove `absent`."))
        recoders = {}
        for name, cells in columns.items():
            # Patient 999 is a patient, though 999 is a gap elsewhere.
            is_id = name in (self.schema.patient, self.schema.pool_column)
            missing = [key for key in self.source.missing if not (is_id and is_number(key))]
            where, rule = f'{table.name}, column "{table.header[places[name]]}"', self.source.rule(name)
            recoders[name] = Recoder(where, cells, table.lines, rule, missing, self.source.decimal, usual)
        if self.site_column in recoders:
            sites = site_of_rows(recoders[self.site_column].names(by_label=True))
            recoders = {name: replace(recoder, sites=sites) for name, recoder in recoders.items()}
        return recoders

    def _locate(self, table: Table) -> dict[str, int]:
        """Returns the place in the header of each needed column."""
        by_code: dict[str, list[int]] = {}
        for at in table.columns:
            by_code.setdefault(code(table.header[at]), []).append(at)
        places, lacking = {}, []
        for name in self._needed():
            found = by_code.get(code(self.source.origin(name)), [])
            exact = [at for at in found if table.header[at] == self.source.rule(name).origin]
            if len(found) == 1 or len(exact) == 1:
                places[name] = (exact or found)[0]
            elif found:
                cause = f"Columns {listing([at + 1 for at in found])} all have this name."
                remedy = "Rename all but one; if their letter case differs, give the exact name under `from`."
                self.problems.append(Problem(f'{table.name}, column "{self.source.origin(name)}"', cause, remedy))
            elif self.labelled or name in self.schema.columns:
                lacking.append(name)
        self._refuse_lacking(table, lacking)
        return places

    def _refuse_lacking(self, table: Table, lacking: list[str]) -> None:
        others = [name for at, name in enumerate(table.header) if at not in table.columns and name]
        # What was taken for the header may be a patient's row, and must then not be repeated.
        trusted = self.source.header is not None or len(table.columns) > 1 or is_header(table.header)
        trusted |= table.from_database
        if unsplit := check_unsplit(table.name, table.header, list(map(self.source.origin, lacking))):
            self.problems += unsplit
            return
        if len(lacking) > 1 and not table.columns:
            cause = f"It has none of the columns {listing([self.source.origin(name) for name in lacking])}."
            remedy = "If it has no header row, list its columns under `header`. If it names them otherwise, "
            remedy += "set `from` for each under [source.columns]. Else check `path`, `sheet` and `separator`."
            self.problems.append(Problem(table.name, cause, remedy))
            return
        for at, name in enumerate(lacking):
            guessed = trusted and table.columns and at < _MOST_GUESSES
            match = nearest(self.source.origin(name), others) if guessed else None
            key = f"source.columns.{name}"
            remedy = f'Did you mean "{match}"? Then set' if match else "If it has another name, set"
            remedy += f" `from` in {key}."
            if name in self.schema.columns:
                remedy += " If it was never recorded, set `absent` = true there."
            if not trusted:
                remedy += " If the file has no header row, list its columns under `header`."
            where = f'{table.name}, column "{self.source.origin(name)}"'
            self.problems.append(
                Problem(where, f"The {'result' if table.from_database else 'file'} has no such column.", remedy)
            )

    def _without_repeated_header(self, table: Table, places: set[int]) -> Table:
        """Refuses a second header once, rather than as text in each column."""
        if len(places) < 2:
            return table
        repeated = np.ones(len(table.lines), bool)
        for at in places:
            cells, heading = table.columns[at], code(table.header[at])
            if is_number(heading) or (cells.plain and heading not in USUAL_GAPS):
                return table
            repeated &= cells.among({heading})[cells.rows]
            if not repeated.any():
                return table
        cause = f"The header comes again in {rows_named(table.lines[repeated])}, as when files are joined."
        self.problems.append(Problem(table.name, cause, "Check that the columns match, and delete it there."))
        return table.without(repeated)

    def _without_opt_outs(self, table: Table, places: dict[str, int], path: Path) -> Table:
        patient = str(self.schema.patient)
        cells = table.columns[places[patient]]
        renamed = {code(old): code(new) for old, new in self.source.rule(patient).map.items()}
        written = [code(text) for text in cells.texts.to_pylist()]
        self.opted_out = opt_outs(path, {*written, *renamed.values()} - {""})
        # A patient with two ids is left out under both, whichever is listed.
        found = {renamed.get(one, one) for one in self.opted_out.found}
        return table.without(np.array([renamed.get(one, one) in found for one in written], dtype=bool)[cells.rows])

    def _labels(self, recoder: Recoder, eligible: Mask) -> Ints:
        places = np.where(eligible, recoder.levels(self.schema.outcome.strata), GAP)
        if (unknown := places == UNDECLARED).any():
            rows = rows_named(recoder.lines[unknown])
            self.problems.append(Problem(recoder.where, *self.schema.outcome.unknown_label(rows)))
        return np.where(places == GAP, NO_LABEL, places)

    def _ids(self, recoder: Recoder) -> NDArray[Any]:
        ids = recoder.names()
        recoder.refuse(_ROUNDED_ID, fitting(ids.texts, ROUNDED))
        if self.labelled:
            remedy = "Fill it in or delete the row: without it, a patient could be in both training and test."
            recoder.refuse(Flaw("no patient id", remedy), fitting(ids.texts, ""))
        return ids.by_row()

    def _pools(self, recoder: Recoder) -> NDArray[Any]:
        names = recoder.names()
        recoder.refuse(_ROUNDED_ID, fitting(names.texts, ROUNDED))
        recoder.refuse(Flaw("no value", "Fill it in, since data.pool joins images by it."), fitting(names.texts, ""))
        return names.by_row()

    def _sites(self, recoder: Recoder, labels: Ints) -> NDArray[Any]:
        names = recoder.names(by_label=True)
        self._refuse_unclear_sites(recoder, names)
        blank = recoder.cells.rows_fitting("") & (labels != NO_LABEL)
        if not recoder.says_what_blank_means and blank.sum() > max(4, len(blank) / 10):
            cause = f"It names no site in {counted(int(blank.sum()), 'row')}: {rows_named(recoder.lines[blank])}."
            remedy = "If a site is named only on the first row of its block, fill it down. To leave those rows out, "
            remedy += f'set `blank` = "" in source.columns.{self.site_column}.'
            self.problems.append(Problem(recoder.where, cause, remedy))
        return names.by_row()

    def _refuse_unclear_sites(self, recoder: Recoder, names: Cells) -> None:
        for at in zero_twins(names):
            if re.fullmatch(LAST_ZERO, text := names.texts[at].as_py()):
                cause = f'"{text}" and "{code(text)}" may be two sites or one.'
                remedy = "Spell one site one way, or give one of the two another name, in the file or with `map`."
                self.problems.append(Problem(recoder.where, cause, remedy))
        listed = "na" in map(code, (*recoder.missing, *recoder.rule.missing, *recoder.rule.map))
        unnamed = fitting(names.texts, "")
        if not listed and fitting(names.texts, "[A-Z]{2,3}|").all():
            remedy = f'In source.columns.{self.site_column}, set `map` = {{ NA = "NA" }} or `missing` = ["NA"]; or '
            flaw = Flaw('"NA", which may be a site or a gap,', remedy + "respell it in the file.")
            recoder.refuse(flaw, unnamed & fitting(recoder.cells.texts, "NA"))

    def _ask_about_blanks(self, recoders: dict[str, Recoder]) -> None:
        for name in (self.schema.label, *self.columns):
            recoder = recoders.get(name)
            if recoder and not recoder.says_what_blank_means and blank_may_mean_no(recoder.cells, recoder.sites):
                cause = 'It has mostly "yes" or a blank, so a blank may mean "no".'
                remedy = f'Set `blank` in source.columns.{name} to the value that means no, or to "" for not recorded.'
                self.problems.append(Problem(recoder.where, cause, remedy))

    def _parts(self, recoder: Recoder) -> Ints:
        parts = recoder.levels([part.name for part in Part])
        if (parts < 0).any():
            cause = f"It is not train, validation or test in {rows_named(recoder.lines[parts < 0])}."
            remedy = f"Fill it in, or translate it with `map` in source.columns.{self.schema.split}."
            self.problems.append(Problem(recoder.where, cause, remedy))
        return parts


def _values(recoder: Recoder | None, column: Column, count: int) -> Values:
    if recoder is None:
        return np.full(count, np.nan), np.zeros(count, np.int8)
    if column.type == "number":
        return recoder.numbers(column.range)
    levels = recoder.levels(column.levels)
    return np.where(levels < 0, np.nan, levels), ((levels == UNDECLARED) * Fault.UNDECLARED_LEVEL).astype(np.int8)


def _as_table(columns: list[NDArray[Any]], count: int, kind: type) -> NDArray[Any]:
    """Returns [row, column]. It is filled in tiles that fit the cache, since writing down a column is slow."""
    table: NDArray[Any] = np.empty((count, len(columns)), kind)
    for left in range(0, len(columns), _TILE):
        some = columns[left : left + _TILE]
        step = _TILE**2 * 4 // len(some)
        for top in range(0, count, step):
            table[top : top + step, left : left + _TILE] = np.array([one[top : top + step] for one in some]).T
    return table
