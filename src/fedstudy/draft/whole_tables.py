"""Reads the tables that a study is drafted from, and judges which of their columns can be features."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedstudy.arrays import Ints
from fedstudy.codes import code
from fedstudy.data.database_keys import SQLITE
from fedstudy.data.readers.files.layout import Table, Wanted, check_unsplit, is_header
from fedstudy.data.readers.files.redcap import AT, bookkeeping, choice_of_event
from fedstudy.data.readers.files.table_file import read_table
from fedstudy.data.readers.numbers import decimal_mark
from fedstudy.data.site_names import site_of_rows
from fedstudy.data.source import Source
from fedstudy.draft.column_types import Guess, Seen, guess_column, with_blank_as_level, with_blank_as_no, with_labels
from fedstudy.draft.dictionary import Field, as_described, field_of
from fedstudy.draft.toml_text import quoted
from fedstudy.problems import Problem, StudyError, nearest
from fedstudy.study.loading.source_file import load_query


@dataclass(frozen=True)
class File:
    """A whole table, with its columns ready to be judged."""

    table: Table
    decimal: str | None
    columns: dict[str, Seen]  # by the code of the name
    spellings: dict[str, str]  # each name as it is written, by its code
    doubled: set[str]  # the codes of names that several columns have
    sites: Ints | None = None  # each row's site, if the file has several
    guesses: dict[str, Guess] = field(default_factory=dict, init=False)  # of the files that this is the first of

    @classmethod
    def of(cls, table: Table) -> "File":
        named = {at: code(name) for at, name in enumerate(table.header) if code(name)}
        doubled = {key for key, count in Counter(named.values()).items() if count > 1}
        cells = {key: with_labels(table.columns[at]) for at, key in named.items() if key not in doubled}
        decimal = decimal_mark(table, [each for each in cells.values() if 2 * each.numeric.sum() > len(each.texts)])
        columns = {key: Seen(each, decimal) for key, each in cells.items()}
        return cls(table, decimal, columns, {key: table.header[at] for at, key in named.items()}, doubled)

    @property
    def decimal_key(self) -> dict[str, Any]:
        """The source's `decimal`, wherever the evidence for it might lie in a column that the study leaves out."""
        stated = self.decimal == "," or (self.decimal is not None and self.table.regional)
        return {"decimal": self.decimal} if stated else {}

    def divided_by(self, site_column: str) -> "File":
        sites = site_of_rows(self.columns[code(site_column)].cells)
        columns = {key: replace(seen, sites=sites) for key, seen in self.columns.items()}
        return replace(self, sites=sites, columns=columns)

    def lacks(self, name: str, option: str) -> list[Problem]:
        where = f"{self.table.name}, column {quoted(name)}"
        if code(name) in self.doubled:
            return [Problem(where, "Several columns have this name.", "Rename all but one.")]
        if code(name) in self.columns:
            seen, rows = self.columns[code(name)], len(self.table.lines)
            if is_header(self.table.header) or seen.counts[seen.cells.among({code(name)})].sum() < rows / 10:
                return []
            cause = f"The file seems to have no header row: {option} names one of this column's values."
            return [Problem(where, cause, "Add a row that names the columns.")]
        if readings := [each for key, each in self.spellings.items() if key.startswith(code(name) + AT)]:
            return [choice_of_event(self.table.name, name, readings, option)]
        if unsplit := check_unsplit(self.table.name, self.table.header, [name]):
            return unsplit
        if not is_header(self.table.header):
            remedy = "If the file has no header row, add one that names the columns."
        elif match := nearest(name, self.spellings.values()):
            remedy = f"Did you mean {quoted(match)}?"
        else:
            remedy = "Give the name as the file's header row has it."
        return [Problem(where, f"The file has no such column for {option}.", remedy)]


def seen_in(files: Sequence[File], name: str) -> list[Seen]:
    """Returns a column from each of the files that have it."""
    return [file.columns[code(name)] for file in files if code(name) in file.columns]


def guessed(files: Sequence[File], name: str) -> Guess:
    """Returns what a column's values show it to be. Both the outcome and the features ask."""
    if name not in files[0].guesses:
        files[0].guesses[name] = guess_column(name, seen_in(files, name))
    return deepcopy(files[0].guesses[name])


def typed_by_hand(files: Sequence[File], name: str) -> list[Seen]:
    """Returns a column from the files in which a blank could be an answer. In a REDCap export it never is."""
    return seen_in([file for file in files if not file.table.from_redcap], name)


def guess_features(files: Sequence[File], taken: set[str], fields: Mapping[str, Field]) -> list[Guess]:
    spellings: dict[str, str] = {}
    own = {code(file.table.header[at]) for file in files for at in bookkeeping(file.table.header)}
    for file in files:
        spellings |= {key: name for key, name in file.spellings.items() if key not in spellings}
    guesses = []
    for key, name in spellings.items():
        if key in taken:
            continue
        seen = seen_in(files, key)
        if any(key in file.doubled for file in files):
            guess = Guess(name, left_out="several columns have this name")
        elif key in own:
            guess = Guess(name, left_out="it is REDCap's own, and says nothing of the patient")
        elif any(key in file.table.later for file in files):
            guess = Guess(name, left_out="it is from a later visit, so it may not be known beforehand")
        else:
            guess = as_described(guessed(files, name), field_of(name, fields), seen)
            typed = typed_by_hand(files, key)
            guess = with_blank_as_level(with_blank_as_no(guess, typed), typed)
        if not guess.left_out and len(files) > 1 and len(seen) <= len(files) / 2:
            reason = f"it is in only {len(seen)} of the {len(files)} files; `from` can match other names"
            guess = replace(guess, left_out=reason)
        guesses.append(guess)
    return guesses


def reading_keys(encoding: str | None, sheet: str | None, faults: Iterable[Problem]) -> dict[str, Any]:
    """Returns the keys of [source] that the options give, or raises their faults with the command's other `faults`."""
    problems = list(faults)
    try:
        Source(encoding=encoding)
    except ValidationError:
        problems.append(Problem("--encoding", "There is no such encoding.", 'Try "cp1252" or "utf-16".'))
    if problems:
        raise StudyError(*problems)
    return ({"encoding": encoding} if encoding else {}) | ({"sheet": sheet} if sheet else {})


def read_files(
    data: Sequence[Path],
    reading: dict[str, Any],
    likely: Iterable[str],
    needed: Mapping[str, str],
    most_others: int | None = None,
) -> list[File]:
    """Reads the files, finding each header by the `likely` names. `needed` maps options to the columns they name."""
    files: list[File] = []
    problems: list[Problem] = []
    wanted = Wanted(set(map(code, likely)), everything=True, most_others=most_others)
    for path in data:
        try:
            files.append(File.of(read_table(_place(path, reading), wanted)))
        except StudyError as error:
            problems += map(_with_options, error.problems)
            continue
        problems += files[-1].table.problems
        problems += [problem for option, name in needed.items() for problem in files[-1].lacks(name, option)]
    if problems:
        raise StudyError(*problems)
    return files


def _place(path: Path, reading: dict[str, Any]) -> Source:
    return load_query(path) if path.suffix.lower() == ".toml" else Source(path=str(path.absolute()), **reading)


def place_keys(path: Path, out: Path) -> dict[str, Any]:
    """Returns the keys by which a draft in `out` names this table, or the query in this source file."""
    if (place := _place(path, {})).query is None:
        return {"path": relative(path, out)}
    keys = place.model_dump(exclude_defaults=True)
    found = SQLITE.fullmatch(keys["url"])
    return keys | ({"url": found[1] + relative(Path(found[2]), out)} if found else {})


def _with_options(problem: Problem) -> Problem:
    """Names options in place of keys, since there is no study file yet to set keys in."""
    cause, remedy = (re.sub("`(encoding|sheet)`", r"--\1", text) for text in (problem.cause, problem.remedy))
    return Problem(problem.where, cause, remedy)


def relative(path: Path, out: Path) -> str:
    whole = path.parent.resolve() / path.name
    try:
        return Path(os.path.relpath(whole, out.parent.resolve())).as_posix()
    except ValueError:  # on another drive
        return whole.as_posix()
