"""`exclude`: a file of patient ids, one to a line, whose rows are dropped before any value is read.

An id that would be a patient's with another prefix, suffix or number of zeros is refused, or they would stay in.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from fedstudy.codes import code
from fedstudy.data.readers.files.layout import rows_named
from fedstudy.problems import Problem, StudyError, counted

MAX_BYTES = 200_000_000
ROUNDED = r"\d(?:[.,]\d+)?[eE]\+\d+"

# A spreadsheet pads a line with separators and quotes.
_PADDING = " \t,;\"'\x1a\ufeff"
_UNSEEN = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\ufeff"))
# An id may hold spaces, and hyphens, points or slashes.
_BETWEEN = [re.compile(r"[\t,;|\"'#]+"), re.compile(r"[\s,;|\"'#]+"), re.compile(r"[^\w./-]+")]
_PUNCTUATION = re.compile(r"[\W_]+")
# An id's runs of letters and its numbers: "p-0042" is ("p", "42").
Parts = tuple[str, ...]

_PART = re.compile(r"0*(\d+)|([^\W\d_]+)")
_MOST_AFFIXED = 3  # parts, as in "MRN-01-P"
_FEWEST_DIGITS = 4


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
    has_heading = bool(lines) and not _has_digit(lines[min(lines)]) and all(map(_has_digit, patients))
    return OptOuts(path.name, len(listed) - has_heading, listed & patients)


def _near(unmatched: dict[int, str], patients: set[str], found: set[str]) -> list[int]:
    """Returns the lines that probably mean a patient who would stay in. Other hospitals' ids may be listed too."""
    near = nearly_the_same(unmatched, patients - found)
    if unmatched and not found:
        # Nothing shows that this list spells ids as the table does, so a fainter likeness counts if it is the rule.
        alike = near | same_numbers(unmatched, patients)
        if 2 * len(alike) >= sum(map(_has_digit, unmatched.values())):
            near = alike
    return sorted(near)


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


def nearly_the_same(ids: Mapping[int, str], patients: Collection[str]) -> set[int]:
    """Returns the keys of ids that are a patient's but for zeros, a lost start or end, or letters in front."""
    numbered = _numbered(ids)
    whole = set(map(_parts, patients if numbered else ()))
    wanted = set(numbered.values())
    within = {form for parts in whole for form in _shortened(parts) if form in wanted}
    # Never both at once, so S7 is not taken for N7.
    return {key for key, parts in numbered.items() if parts in within or not whole.isdisjoint(_unlettered(parts))}


def same_numbers(ids: Mapping[int, str], patients: Collection[str]) -> set[int]:
    """Returns the keys of ids with a patient's numbers under any letters. Another hospital's can match by chance."""
    known = {_numbers(_parts(patient)) for patient in patients}
    numbered = {key: _numbers(parts) for key, parts in _numbered(ids).items()}
    # A hospital's code may be digits too, or end in one, as in "RJ1" before "01003".
    ends = {end for numbers in known if numbers for end in _ends(numbers[-1])}
    return {
        key
        for key, numbers in numbered.items()
        if not known.isdisjoint([*_shortened(numbers), *((end,) for end in _ends(numbers[-1]))]) or numbers[-1] in ends
    }


def _ends(number: str) -> list[str]:
    """Returns the number without two or more of its first digits, while it is long enough to be no accident."""
    return [number[cut:].lstrip("0") for cut in range(2, len(number) - _FEWEST_DIGITS + 1)]


def _parts(text: str) -> Parts:
    return tuple(number or letters for number, letters in _PART.findall(text))


def _numbers(parts: Parts) -> Parts:
    return tuple(filter(str.isdecimal, parts))


def _numbered(ids: Mapping[int, str]) -> dict[int, Parts]:
    """Returns the ids that have a number, in parts. A line with none, such as a heading, is near nobody."""
    return {key: parts for key, text in ids.items() if _numbers(parts := _parts(text))}


def _shortened(parts: Parts) -> Iterator[Parts]:
    """Yields an id as it is, and then without some of its start or its end."""
    yield parts
    for cut in range(1, min(len(parts), _MOST_AFFIXED + 1)):
        yield from (parts[cut:], parts[:-cut])


def _unlettered(parts: Parts) -> Iterator[Parts]:
    """Yields an id without more and more of the letters before its first number."""
    while not parts[0].isdecimal():
        parts = parts[1:]
        yield parts
