"""Numbers as people write them, and what to call a value that is not one."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from fedstudy.arrays import Floats, Mask
from fedstudy.cores import side_by_side
from fedstudy.data.cells import EITHER, Cells, Plain, Texts, fitting, floats_of
from fedstudy.data.readers.files.layout import Table

_OTHER = {".": ",", ",": "."}
_NAMES = {".": "point", ",": "comma"}
_FIRST_GROUP = "[+-]?[1-9][0-9]{0,2}"
_FEW_HUNDREDS = 3
_MANY_ROWS = 5_000  # so many are worth a thread

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"

DATE = "|".join(
    [
        r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}(?:[T ].*)?",
        r"\d{1,2}[-/.]\d{1,2}[-/.]\d{2}(?:\d{2})?(?: .*)?",
        r"\d{1,2}:\d\d(?::\d\d.*)?",
        rf"\d{{1,2}}[-/. ]*{_MONTH}(?:[-/., ]*\d{{2,4}}(?:[ :].*)?)?",
        rf"{_MONTH}[-/., ]+\d{{1,4}}(?:[-/., ]+\d{{2,4}})?",
    ]
)
SHEET_ERROR = r"#[¡¿]?\p{Lu}[\p{Lu}/0_.]*[!?]|#{3,}|Err:\d+"  # in any language of Excel


@dataclass(frozen=True)
class Flaw:
    """A kind of value that cannot be used, in words that do not quote it."""

    kind: str
    remedy: str


_MEND = "Correct the file, or give the value under `missing` or `map`."
SHEET_FLAW = Flaw(
    "a spreadsheet error or a formula with no saved result", "Mend the formula and save the workbook again."
)
DATE_FLAW = Flaw("a date or time", "A spreadsheet may have made it from what was typed: restore the value.")
_INFINITE = Flaw("infinity", _MEND)
_FLAWS = {
    r"[<>≤≥].*": Flaw("a value that starts with < or >", "Give the number to use for it under `map`."),
    SHEET_ERROR: SHEET_FLAW,
    r"(?i)[+-]?(inf|infinity|∞)": _INFINITE,
    r"(?i)true|false": Flaw("true or false", "Make it a category, or set `map` = { false = 0, true = 1 }."),
    DATE: DATE_FLAW,
    r"\([\d.,]+\)|[\d.,]+-": Flaw("brackets or a trailing minus", "Write a negative number as -1."),
    r".*[\x{ff10}-\x{ff19}].*": Flaw("full-width digits", "Write them as plain digits."),
    r"[+-]?[\d.,]+ ?[-–/] ?[\d.,]+": Flaw("a range or a pair of numbers", _MEND),
    r"[+-]?[\d.,]*\d ?[^\d\s.,].*": Flaw(
        "a unit or other text after the number", "Remove it from the file; `multiply` converts units."
    ),
    r"[+-]?[\d.,' ]*\d[\d.,' ]*": Flaw("misplaced separators", "Correct the file, or set `decimal`."),
}


def _grouped(thousands: str, decimal: str) -> str:
    return f"{_FIRST_GROUP}(?:[{thousands}][0-9]{{3}})+(?:[{decimal}][0-9]*)?"


@dataclass(frozen=True)
class _Marks:
    """What a column's spellings show of its decimal mark."""

    texts: Texts  # without spaces or apostrophes between thousands
    plain: Mask  # a number, if its mark is the decimal one
    decimal: dict[str, Mask]  # can only be read with this decimal mark
    either: dict[str, Mask]  # 1.234 or 1,234: this mark could be either kind
    grouped: dict[str, Mask]  # has this mark between thousands, beyond doubt

    @classmethod
    def of(cls, cells: Cells, used: Mask) -> "_Marks":
        texts, plain = cells.texts, cells.numeric
        decimal, either, grouped = {}, {}, {}
        odd = used & ~plain
        if odd.any():
            # Only full-width digits, as East Asian keyboards type them. NFKC would also make 102 of 10².
            texts = pc.if_else(
                fitting(texts, "[0-9.+\uff10-\uff19\uff0b\uff0d\uff0e-]+"), pc.utf8_normalize(texts, "NFKC"), texts
            )
            texts = pc.replace_substring_regex(texts, "^[−–]", "-")
            spaced = fitting(texts, _grouped(" '’\u00a0\u202f\u2009", ".,"))
            texts = pc.if_else(spaced, pc.replace_substring_regex(texts, "[^0-9.,+-]", ""), texts)
            plain = Cells(texts, cells.stored, cells.rows).numeric
        for mark, other in _OTHER.items():
            marked = used & plain & ~cells.stored
            if marked.any():
                marked &= pc.match_substring(texts, mark).to_numpy(zero_copy_only=False)
            either[mark] = marked & fitting(texts, EITHER) if marked.any() else marked
            decimal[mark] = marked & ~either[mark]
            grouped[mark] = odd & ~plain & fitting(texts, _grouped(mark, other)) if odd.any() else odd
        return cls(texts, plain, decimal, either, grouped)

    def shown(self) -> set[str]:
        return {mark for mark, other in _OTHER.items() if self.decimal[mark].any() or self.grouped[other].any()}


def decimal_mark(table: Table, columns: Iterable[Cells]) -> str | None:
    """Returns the decimal mark that a file's number columns agree on, for those that do not show their own."""
    shown: set[str] = set()
    columns = list(columns)
    each = side_by_side(lambda cells: cells.plain, columns, worth_it=len(table.lines) > _MANY_ROWS)
    for cells, plain in zip(columns, each, strict=True):
        if plain is None:
            shown |= _Marks.of(cells, np.ones(len(cells.texts), bool)).shown()
        elif plain.mark and plain.sure:
            shown.add(plain.mark)
    if not shown and not table.regional:
        return "."
    return shown.pop() if len(shown) == 1 else None


def is_clear(plain: Plain, given: str | None, usual: str | None) -> bool:
    """Whether `read_numbers` is sure to take a plain column's mark for a decimal one."""
    if plain.mark is None or given:
        return plain.mark in (None, given)
    hundreds = 0 if plain.sure else np.count_nonzero(plain.values[np.abs(plain.values) >= 100] % 1 == 0)
    return plain.mark == usual and bool(hundreds < _FEW_HUNDREDS)


def read_numbers(cells: Cells, used: Mask, given: str | None, usual: str | None) -> tuple[Floats, dict[Flaw, Mask]]:
    """Returns the spellings at `used` as numbers, and marks those that are not numbers by their flaw.

    `given` is the `decimal` key and `usual` the file's `decimal_mark`. Other columns can show that the mark
    in 1,234 is a decimal one, but only the key or this column can show that it marks thousands.
    """
    marks = _Marks.of(cells, used)
    shown = marks.shown()
    flaws: dict[Flaw, Mask] = {}
    if given is None and len(shown) == 2:
        rarer = min(_OTHER, key=lambda each: int(marks.decimal[each][cells.rows].sum()))
        kind = f"a decimal {_NAMES[rarer]}, while other rows have a decimal {_NAMES[_OTHER[rarer]]},"
        mixed = marks.decimal[rarer] | marks.grouped[_OTHER[rarer]]
        flaws[Flaw(kind, "Write one decimal mark throughout the column.")] = mixed
    # Beside 337 and 950, 1.040 is more likely a thousand than 1.04, whatever other columns show.
    hundreds = used & marks.plain & ~marks.either["."] & ~marks.either[","] & (np.abs(cells.values) >= 100)
    mark = given or (shown.pop() if len(shown) == 1 else usual if hundreds.sum() < _FEW_HUNDREDS else None)

    texts, readable = marks.texts, used & marks.plain
    for each, other in _OTHER.items():
        thousands = marks.grouped[each] & (given != each)
        if mark == other and (given or thousands.any()):
            thousands = thousands | marks.either[each]
        elif mark != each:
            kind = f"a {_NAMES[each]} that could mark either decimals or thousands"
            flaws[Flaw(kind, 'Set `decimal` to "." or ",".')] = marks.either[each]
        if given == other:
            kind = f'a decimal {_NAMES[each]}, though `decimal` is "{given}",'
            flaws[Flaw(kind, "Correct the file or `decimal`.")] = marks.decimal[each]
        if thousands.any():
            texts = pc.if_else(thousands, pc.replace_substring(texts, each, ""), texts)
            readable = readable | thousands

    values = np.where(readable, cells.values, np.nan) if texts is cells.texts else floats_of(texts, readable)
    flaws[_INFINITE] = np.isinf(values)
    unread = used & ~readable
    for pattern, flaw in _FLAWS.items() if unread.any() else ():
        found = unread & fitting(cells.texts, pattern)
        flaws[flaw] = flaws.get(flaw, found) | found
        unread = unread & ~found
    flaws[Flaw("text", _MEND)] = unread
    return np.where(np.isinf(values), np.nan, values), {flaw: at for flaw, at in flaws.items() if at.any()}
