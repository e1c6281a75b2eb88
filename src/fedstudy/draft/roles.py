"""Looks through the files that a study is drafted from: its label and features."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fedstudy.arrays import Ints
from fedstudy.codes import code
from fedstudy.data.cells import is_number
from fedstudy.data.readers.files.layout import Table, check_unsplit, is_header
from fedstudy.data.readers.files.redcap import AT, bookkeeping, choice_of_event
from fedstudy.data.readers.numbers import DATE, decimal_mark
from fedstudy.data.site_names import site_of_rows
from fedstudy.draft.column_types import (
    FEW,
    PAIRS,
    Guess,
    Seen,
    count_levels,
    gap_codes,
    guess_column,
    is_numeric,
    with_blank_as_level,
    with_blank_as_no,
    with_labels,
)
from fedstudy.draft.dictionary import Field, as_described, field_of, labelled
from fedstudy.draft.toml_text import quoted
from fedstudy.problems import Problem, StudyError, counted, nearest

MOST_CLASSES = 30


@dataclass(frozen=True)
class File:
    table: Table
    decimal: str | None
    columns: dict[str, Seen]  # by the code of the name
    spellings: dict[str, str]  # of those names, and of the doubled ones
    doubled: set[str]
    sites: Ints | None = None  # of the rows, if the file has several

    @classmethod
    def of(cls, table: Table) -> "File":
        named = {at: code(name) for at, name in enumerate(table.header) if code(name)}
        doubled = {key for key, count in Counter(named.values()).items() if count > 1}
        cells = {key: with_labels(table.columns[at]) for at, key in named.items() if key not in doubled}
        decimal = decimal_mark(table, [each for each in cells.values() if 2 * each.numeric.sum() > len(each.texts)])
        columns = {key: Seen(each, decimal) for key, each in cells.items()}
        return cls(table, decimal, columns, {key: table.header[at] for at, key in named.items()}, doubled)

    def divided_by(self, site_column: str) -> "File":
        sites = site_of_rows(self.columns[code(site_column)].cells)
        return replace(
            self, sites=sites, columns={key: replace(seen, sites=sites) for key, seen in self.columns.items()}
        )

    def lacks(self, name: str, option: str) -> list[Problem]:
        where = f"{self.table.name}, column {quoted(name)}"
        if code(name) in self.doubled:
            return [Problem(where, "Several columns have this name.", "Rename all but one.")]
        if code(name) in self.columns:
            seen = self.columns[code(name)]
            if is_header(self.table.header) or seen.counts[seen.among({code(name)})].sum() < len(self.table.lines) / 10:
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


def guess_label(name: str, files: Sequence[File], fields: Mapping[str, Field] | None = None) -> Guess:
    """The label's classes, with the reason for their order as its first check."""
    seen = [file.columns[code(name)] for file in files]
    where = f"The label {quoted(name)}"
    if (typed := with_blank_as_no(Guess(name), _typed_by_hand(files, code(name)))).no:
        return replace(typed, checks=[f"The last class, {quoted(typed.levels[-1])}, is the positive one."])
    many = max(int(each.filled.sum()) for each in seen) > 10 * MOST_CLASSES
    # Beside two classes, "unknown" is a gap and not a third class.
    measured = not many and (is_numeric(seen) or len(count_levels(seen, measured=True)) == 2)
    measured &= is_numeric(seen) or not any(each.among({"none"}).any() for each in seen)
    counts = {} if many else count_levels(seen, measured, zeros=False)
    if not many and len(counts) < 2:
        cause = "It has only one class." if counts else "It is empty."
        raise StudyError(Problem(where, cause, "Choose a column with at least two classes, or add such patients."))
    fractions = any(is_number(level) and "." in level for level in counts) and len(counts) > 4
    thin = len(counts) > 2 and sum(counts.values()) < 3 * len(counts)
    if many or fractions or thin or len(counts) > (FEW if is_numeric(seen) else MOST_CLASSES):
        cause = "It has too many different values for classes: it looks like a measurement, an id or free text."
        raise StudyError(Problem(where, cause, "Choose another column, or add one that groups it into classes."))
    if any(re.fullmatch(DATE, level) for level in counts):
        raise StudyError(Problem(where, "It holds dates.", "Add a column that says yes or no, and choose that."))

    named = labelled(Guess(name, list(counts)), field_of(name, fields or {}))
    counts = dict(zip(named.levels, counts.values(), strict=True))
    classes = list(counts)
    checks = [f"It has {len(classes)} classes; `map` under [source.columns] can merge them."]
    if len(classes) == 2:
        codes = [code(level) for level in classes]
        if codes[::-1] in PAIRS:
            classes, codes = classes[::-1], codes[::-1]
        if not (codes in PAIRS or all(level[0].isdigit() or is_number(level) for level in classes)):
            classes.sort(key=lambda level: -counts[level])
            checks = [f"The last class, {quoted(classes[1])}, is the positive one because it is the rarer."]
        else:
            checks = [f"The last class, {quoted(classes[1])}, is the positive one."]
        checks[0] += " Swap them if that is wrong."
    if few := [level for level in classes if counts[level] < 10]:
        checks.append(f"{counted(len(few), 'class has', 'classes have')} under 10 rows, too few to judge a model by.")
    spelt = [set(map(code, count_levels([each], measured))) for each in seen]
    if any(len(one) > 1 and other and one.isdisjoint(other) for one in spelt for other in spelt):
        checks.append("Some sites have no class in common; if they spell them differently, set `map`.")
    return Guess(name, classes, gap_codes(seen, measured), checks, map=named.map)


def _typed_by_hand(files: Sequence[File], key: str) -> list[Seen]:
    """In REDCap a blank is never an answer."""
    return [file.columns[key] for file in files if key in file.columns and not file.table.from_redcap]


def guess_features(files: Sequence[File], taken: set[str], fields: Mapping[str, Field]) -> list[Guess]:
    spellings: dict[str, str] = {}
    own = {code(file.table.header[at]) for file in files for at in bookkeeping(file.table.header)}
    for file in files:
        spellings |= {key: name for key, name in file.spellings.items() if key not in spellings}
    guesses = []
    for key, name in spellings.items():
        if key in taken:
            continue
        seen = [file.columns[key] for file in files if key in file.columns]
        if any(key in file.doubled for file in files):
            guess = Guess(name, left_out="several columns have this name")
        elif key in own:
            guess = Guess(name, left_out="it is REDCap's own, and says nothing of the patient")
        elif any(key in file.table.later for file in files):
            guess = Guess(name, left_out="it is from a later visit, so it may not be known beforehand")
        else:
            guess = as_described(guess_column(name, seen), field_of(name, fields), seen)
            typed = _typed_by_hand(files, key)
            guess = with_blank_as_level(with_blank_as_no(guess, typed), typed)
        if not guess.left_out and len(files) > 1 and len(seen) <= len(files) / 2:
            reason = f"it is in only {len(seen)} of the {len(files)} files; `from` can match other names"
            guess = replace(guess, left_out=reason)
        guesses.append(guess)
    return guesses
