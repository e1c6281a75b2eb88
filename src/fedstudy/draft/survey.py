"""Looks through the files that a study is drafted from: its label, patient id and features."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedstudy.data.cells import fitting, is_number
from fedstudy.data.codes import code
from fedstudy.data.layout import Table, check_unsplit, is_header
from fedstudy.data.numbers import DATE, decimal_mark
from fedstudy.draft import names
from fedstudy.draft.columns import (
    FEW,
    PAIRS,
    Guess,
    Seen,
    count_levels,
    gap_codes,
    guess_column,
    is_numeric,
    with_labels,
)
from fedstudy.draft.text import quoted
from fedstudy.problems import Problem, StudyError, counted, nearest

MOST_CLASSES = 30


@dataclass(frozen=True)
class File:
    table: Table
    decimal: str | None
    columns: dict[str, Seen]  # by the code of the name
    spellings: dict[str, str]  # of those names, and of the doubled ones
    doubled: set[str]

    @classmethod
    def of(cls, table: Table) -> "File":
        named = {at: code(name) for at, name in enumerate(table.header) if code(name)}
        doubled = {key for key, count in Counter(named.values()).items() if count > 1}
        cells = {key: with_labels(table.columns[at]) for at, key in named.items() if key not in doubled}
        decimal = decimal_mark(table, [each for each in cells.values() if 2 * each.numeric.sum() > len(each.texts)])
        columns = {key: Seen(each, decimal) for key, each in cells.items()}
        return cls(table, decimal, columns, {key: table.header[at] for at, key in named.items()}, doubled)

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
        if unsplit := check_unsplit(self.table.name, self.table.header, [name]):
            return unsplit
        if not is_header(self.table.header):
            remedy = "If the file has no header row, add one that names the columns."
        elif match := nearest(name, self.spellings.values()):
            remedy = f"Did you mean {quoted(match)}?"
        else:
            remedy = "Give the name as the file's header row has it."
        return [Problem(where, f"The file has no such column for {option}.", remedy)]


def guess_label(name: str, files: Sequence[File]) -> Guess:
    """The label's classes, with the reason for their order as its first check."""
    seen = [file.columns[code(name)] for file in files]
    where = f"The label {quoted(name)}"
    many = max(int(each.filled.sum()) for each in seen) > 10 * MOST_CLASSES
    # Beside two classes, "unknown" is a gap and not a third class.
    measured = not many and (is_numeric(seen) or len(count_levels(seen, measured=True)) == 2)
    measured &= is_numeric(seen) or not any(each.among({"none"}).any() for each in seen)
    counts = {} if many else count_levels(seen, measured)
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

    classes = list(counts)
    checks = [f"It has {len(classes)} classes; `map` under [source.columns] can merge them."]
    if len(classes) == 2:
        codes = [code(level) for level in classes]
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
    return Guess(name, classes, gap_codes(seen, measured), checks)


def guess_patient(files: Sequence[File], taken: set[str]) -> Guess | None:
    """The column that looks like a patient id and has patients with several rows."""
    spellings = {key: name for file in reversed(files) for key, name in file.spellings.items()}
    ranked = sorted(spellings.items(), key=lambda named: -names.patient_rank(named[1]))
    for key, name in ranked:
        if key in taken or not names.patient_rank(name):
            continue
        seen = [file.columns[key] for file in files if key in file.columns]
        # Five ids among 500 rows are groups of some other kind.
        if not any(each.filled.sum() > max(2, len(each.cells.rows) / 100) for each in seen):
            continue
        if all(each.counts[each.filled].max(initial=0) < 2 for each in seen):
            if names.patient_rank(name) == 2:
                return None
            continue
        unusable = [~each.filled | fitting(each.cells.texts, r".*[eE]\+\d+|#.*!|(?i:none)") for each in seen]
        if len(seen) < len(files) or any(map(np.any, unusable)):
            reason = "it looks like a patient id with repeats, but not every row has one. Fill it in and set "
            return Guess(name, left_out=reason + "`patient`, or a patient can be in both training and test")
        return Guess(name, checks=["It repeats, so it is taken as the patient id: a patient's rows stay together."])
    return None


def guess_features(files: Sequence[File], taken: set[str]) -> list[Guess]:
    spellings: dict[str, str] = {}
    for file in files:
        spellings |= {key: name for key, name in file.spellings.items() if key not in spellings}
    guesses = []
    for key, name in spellings.items():
        if key in taken:
            continue
        seen = [file.columns[key] for file in files if key in file.columns]
        if any(key in file.doubled for file in files):
            guess = Guess(name, left_out="several columns have this name")
        else:
            guess = guess_column(name, seen)
        if not guess.left_out and len(files) > 1 and len(seen) <= len(files) / 2:
            reason = f"it is in only {len(seen)} of the {len(files)} files; `from` can match other names"
            guess = replace(guess, left_out=reason)
        guesses.append(guess)
    return guesses
