"""`exclude`: a file of patient ids, one to a line, whose rows are dropped before any value is read."""

import re
from pathlib import Path
from typing import NamedTuple

from fedstudy.data.codes import code
from fedstudy.data.layout import rows_named
from fedstudy.problems import Problem, StudyError

MAX_BYTES = 200_000_000
ROUNDED = r"\d(?:[.,]\d+)?[eE]\+\d+"

# A spreadsheet pads a line with separators and quotes.
_PADDING = " \t,;\"'\x1a\ufeff"
_BETWEEN = re.compile(r"[\s,;|\"'#]+")


class OptOuts(NamedTuple):
    listed: int
    found: set[str]  # as codes


def opt_outs(path: Path, patients: set[str]) -> OptOuts:
    """Which of these patients, given as codes, the file lists. A line that may or may not mean one is an error."""
    lines = {number: text for number, line in enumerate(_read(path), 1) if (text := line.strip(_PADDING))}
    unmatched = {number: line for number, line in lines.items() if code(line) not in patients}
    problems = []
    if mixed := [number for number, line in unmatched.items() if patients & set(map(code, _BETWEEN.split(line)))]:
        cause = f"A patient's id stands among other text in {rows_named(mixed)}."
        problems.append(Problem(path.name, cause, "Put each id alone on its line."))
    if rounded := [number for number, line in unmatched.items() if re.fullmatch(ROUNDED, line)]:
        cause = f"An id has lost its last digits in {rows_named(rounded)}, as long numbers do in a spreadsheet."
        problems.append(Problem(path.name, cause, "Export the ids as text."))
    if problems:
        raise StudyError(*problems)
    listed = set(map(code, lines.values()))
    return OptOuts(len(listed), listed & patients)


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
    return text.splitlines()
