"""`exclude`: a file of patient ids, one to a line, whose rows are dropped before any value is read."""

import re
from pathlib import Path
from typing import NamedTuple

from fedstudy.codes import code
from fedstudy.data.readers.files.layout import rows_named
from fedstudy.data.readers.near_ids import nearly_the_same, same_numbers
from fedstudy.problems import Problem, StudyError, counted

MAX_BYTES = 200_000_000
ROUNDED = r"\d(?:[.,]\d+)?[eE]\+\d+"

# A spreadsheet pads a line with separators and quotes.
_PADDING = " \t,;\"'\x1a\ufeff"
_UNSEEN = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\ufeff"))
# An id may hold spaces, and hyphens, points or slashes.
_BETWEEN = [re.compile(r"[\t,;|\"'#]+"), re.compile(r"[\s,;|\"'#]+"), re.compile(r"[^\w./-]+")]
_PUNCTUATION = re.compile(r"[\W_]+")


class OptOuts(NamedTuple):
    """What a list of opt-outs did. Neither the ids nor their number ever leaves a site."""

    file: str
    listed: int
    found: set[str]  # as codes

    def __str__(self) -> str:
        lists, found = f"Opt-outs: {self.file} lists {counted(self.listed, 'id')}", len(self.found)
        if not found:
            return f"{lists}, and none is in the data, so nobody is left out."
        are = "is" if found == 1 else "are"
        return f"{lists}, of which {found:,} {are} in the data and {are} left out."


def opt_outs(path: Path, patients: set[str]) -> OptOuts:
    """Finds which of these patients, given as codes, the file lists. A line that only may mean one is an error."""
    lines = {number: text for number, line in enumerate(_read(path), 1) if (text := line.strip(_PADDING))}
    # An id that is copied from an email or a web page brings marks with it that nobody can see.
    lines = {number: line if code(line) in patients else line.translate(_UNSEEN) for number, line in lines.items()}
    unmatched = {number: line for number, line in lines.items() if code(line) not in patients}
    problems = []
    if mixed := [number for number, line in unmatched.items() if _holds_an_id(line, patients)]:
        cause = f"A patient's id stands among other text in {rows_named(mixed)}."
        problems.append(Problem(path.name, cause, "Put each id alone on its line."))
    bare = {_bare(patient) for patient in patients} - {""} if unmatched else set()
    if respelt := sorted({number for number, line in unmatched.items() if _bare(line) in bare} - set(mixed)):
        cause = f"An id differs from a patient's only in its punctuation in {rows_named(respelt)}."
        problems.append(Problem(path.name, cause, "Write it as the table does, or delete it if it is someone else's."))
    if errors := [number for number, line in unmatched.items() if re.fullmatch(r"#\S+[!?]|#{3,}|#N/A", line)]:
        cause = f"A spreadsheet error stands in place of an id in {rows_named(errors)}."
        problems.append(Problem(path.name, cause, "Mend the formula, and save the list again."))
    if rounded := [number for number, line in unmatched.items() if re.fullmatch(ROUNDED, line)]:
        cause = f"An id has lost its last digits in {rows_named(rounded)}, as long numbers do in a spreadsheet."
        problems.append(Problem(path.name, cause, "Export the ids as text."))
    listed = set(map(code, lines.values()))
    named = {*mixed, *respelt, *errors, *rounded}
    others = {number: code(line) for number, line in unmatched.items() if number not in named}
    if near := _near(others, patients, listed & patients):
        cause = f"An id would be a patient's but for a prefix, a suffix or leading zeros, in {rows_named(near)}."
        remedy = "Write it as the table does, or that patient stays in the study. If it is someone else's, delete it."
        problems.append(Problem(path.name, cause, remedy))
    if problems:
        raise StudyError(*problems)
    return OptOuts(path.name, len(listed) - _has_heading(list(lines.values()), patients), listed & patients)


def _near(unmatched: dict[int, str], patients: set[str], found: set[str]) -> list[int]:
    """Returns the lines that probably mean a patient who would stay in. Other hospitals' ids may be listed too."""
    near = nearly_the_same(unmatched, patients - found)
    if unmatched and not found:
        # Nothing shows that this list spells ids as the table does, so a fainter likeness counts if it is the rule.
        alike = near | same_numbers(unmatched, patients)
        if 2 * len(alike) >= sum(map(_has_digit, unmatched.values())):
            near = alike
    return sorted(near)


def _has_heading(lines: list[str], patients: set[str]) -> bool:
    return bool(lines) and not _has_digit(lines[0]) and all(map(_has_digit, patients))


def _has_digit(text: str) -> bool:
    return any(map(str.isdecimal, text))


def _holds_an_id(line: str, patients: set[str]) -> bool:
    if line.isalnum():
        return False
    words = {code(word) for between in _BETWEEN for part in between.split(line) for word in (part, part.strip("./-"))}
    # P1/P2 is two patients, but 2019/12 may be another hospital's id, and not patient 12.
    pieces = {code(piece) for piece in _PUNCTUATION.split(line) if piece and not piece.isdecimal()}
    return not patients.isdisjoint(words | pieces)


def _bare(text: str) -> str:
    return code(_PUNCTUATION.sub("", text))


def _read(path: Path) -> list[str]:
    as_text = "Save it as plain UTF-8 text, with one patient id to a line."
    try:
        if path.stat().st_size > MAX_BYTES:
            raise StudyError(Problem(str(path), f"This is over {MAX_BYTES // 1_000_000} MB.", as_text))
        text = path.read_text(encoding="utf-8")
    except OSError as error:
        cause = f"The list of opt-outs cannot be read: {error.strerror}."
        raise StudyError(Problem(str(path), cause, "Mend `exclude`, which is relative to its file.")) from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise StudyError(Problem(str(path), "This is not UTF-8 text.", as_text))
    if text.startswith("{\\rtf"):
        raise StudyError(Problem(str(path), "This is a rich text document.", as_text))
    return text.splitlines()
