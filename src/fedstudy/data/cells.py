"""One column of a table, whatever format it came from."""

import datetime
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.codes import LAST_ZERO, code, padded_code
from fedstudy.cores import cached_property, side_by_side

Texts = Any  # a pyarrow array of strings with no nulls

NUMBER = r"[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]{1,3})?"
USUAL_GAPS = frozenset(
    ["", ".", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "(null)", "#null!", "none", "\\n"]
) | {"#nv", "#n/d", "#n/b", "#i/t", "#saknas!", "#puuttuu!", "#\u043d/\u0434"}  # Excel's #N/A in other languages
EITHER = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"  # 1.234 or 1,234, whose mark could be one of decimals or of thousands
_NUMBER, _EITHER = re.compile(NUMBER), re.compile(EITHER)
# The usual gaps, as programs spell them.
_PLAIN_GAPS = frozenset(["", ".", "NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N"])
_PLAIN_GAP_TEXTS = pa.array(sorted(_PLAIN_GAPS))
MANY_TEXTS = 100_000  # so many are worth a thread
_FIRST_CELLS = 8
_FEW_SPELLINGS = 20
_EXACT_BELOW = 1e15  # a spreadsheet keeps 15 digits
_PADDING = " \t\r\n\v\f\u00a0\u2007\u2009\u200b\u200e\u200f\u202f\u3000\ufeff"


def texts_of(strings: Iterable[str]) -> Texts:
    return pa.array(strings, pa.large_string())


def fitting(texts: Texts, pattern: str) -> Mask:
    """Marks the texts that match `pattern` from end to end."""
    return holding(texts, f"^(?:{pattern})$")


def holding(texts: Texts, pattern: str) -> Mask:
    """Marks the texts that hold a match. Even plain text is found many times faster as a pattern."""
    found = np.zeros(len(texts), bool)

    def match(start: int) -> None:
        some = pc.match_substring_regex(texts[start : start + MANY_TEXTS], pattern)
        found[start : start + MANY_TEXTS] = some.to_numpy(zero_copy_only=False)

    side_by_side(match, range(0, len(texts), MANY_TEXTS))
    return found


def floats_of(texts: Texts, where: Mask) -> Floats:
    """Converts the texts at `where`, which must fit NUMBER, with either decimal mark. The others become NaN."""
    values = np.full(len(texts), np.nan)
    values[where] = pc.replace_substring(texts.filter(where), ",", ".").cast(pa.float64()).to_numpy()
    values += 0.0  # -0 is 0
    return values


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text.strip()) is not None


def number_code(text: str) -> str:
    """Returns `code`, except that 1,5 and 15e-1 also become 1.5."""
    return code(f"{Decimal(text.strip().replace(',', '.')):f}") if is_number(text) else code(text)


def as_text(value: object) -> str:
    """Writes a stored value as a person would have typed it."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, float | np.floating):
        if value != value:
            return ""
        if abs(float(value)) >= _EXACT_BELOW:  # the exponent shows that digits are lost, which matters for an id
            return np.format_float_scientific(value, trim="-")
        return str(int(value)) if value.is_integer() else str(value)
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


class Plain(NamedTuple):
    """A column in which every cell is a number or a usual gap, and no two numbers have different marks."""

    values: Floats  # by row, with the mark taken as a decimal one
    mark: str | None  # unless none is written, or the numbers are stored as such
    sure: bool  # some cell shows that the mark is not one between thousands


class Cells:
    """A column as its distinct spellings, so that work grows with them and not with the rows."""

    def __init__(
        self, texts: Texts, stored: Mask, rows: NDArray[np.int32], labels: Mapping[str, str] | None = None
    ) -> None:
        self._spelled = texts, stored, rows
        self.labels = labels or {}  # SPSS and Stata value labels, by code

    @property
    def texts(self) -> Texts:
        """The spellings. They are trimmed, so not always distinct, and an empty cell is ""."""
        return self._spelled[0]

    @property
    def stored(self) -> Mask:
        """Where the file holds a number or date, and not text. A point in it is a decimal point."""
        return self._spelled[1]

    @property
    def rows(self) -> NDArray[np.int32]:
        """Each row's place in `texts`."""
        return self._spelled[2]

    @cached_property
    def plain(self) -> Plain | None:
        """The column's numbers, if they can be read without looking at each spelling."""
        return None

    def empty_rows(self) -> Mask:
        return self.rows_fitting("")

    def text_at(self, row: int) -> str:
        return str(self.texts[self.rows[row]].as_py())

    @staticmethod
    def from_arrow(column: Any) -> "Cells":
        kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        if pa.types.is_float16(kind) or not _casts_to_text(kind):
            return Cells.from_objects(column.to_pylist())
        return _ArrowCells(column if column.type == kind else column.cast(kind))

    @classmethod
    def from_objects(cls, values: Iterable[object]) -> Self:
        places: dict[tuple[type, Any], int] = {}
        # With the type in the key, True is not 1 and text is not a stored number.
        keys = ((type(value), value if type(value) in (str, float) else as_text(value)) for value in values)
        rows = np.fromiter((places.setdefault(key, len(places)) for key in keys), np.int32)
        texts = texts_of([as_text(value).strip(_PADDING) for _, value in places])
        return cls(texts, np.array([not issubclass(kind, str | bytes) for kind, _ in places], bool), rows)

    @classmethod
    def from_series(cls, series: "pd.Series[Any]") -> "Cells":
        numeric = series.dtype.kind in "biuf" and not isinstance(series.dtype, pd.SparseDtype)
        if numeric or isinstance(series.dtype, pd.StringDtype):
            return cls.from_arrow(pa.array(series))
        return cls.from_objects(series.array)

    @classmethod
    def join(cls, pieces: Sequence["Cells"]) -> Self:
        """Returns one column from the batches in which it was read."""
        texts = pa.concat_arrays([texts_of([]), *(piece.texts for piece in pieces)]).dictionary_encode()
        places, starts = texts.indices.to_numpy(), np.cumsum([0, *(len(piece.texts) for piece in pieces)])
        stored, rows = np.ones(len(texts.dictionary), bool), [np.zeros(0, np.int32)]
        for piece, start in zip(pieces, starts, strict=False):
            stored[places[start : start + len(piece.texts)][~piece.stored]] = False
            rows.append(places[start + piece.rows])
        return cls(texts.dictionary, stored, np.concatenate(rows))

    def with_truths(self, names: Collection[str]) -> "Cells":
        """Spells stored booleans as false and true if `names` has those, and else as 0 and 1.

        One database returns a boolean where another returns a number.
        """
        truths = fitting(self.texts, "0|1|false|true")
        if not (truths & self.stored | fitting(self.texts, "")).all():
            return self
        no, yes = ("0", "1") if {"false", "true"}.isdisjoint(map(code, names)) else ("false", "true")
        texts = [text and (yes if text in ("1", "true") else no) for text in self.texts.to_pylist()]
        return Cells(texts_of(texts), self.stored, self.rows)

    @cached_property
    def numeric(self) -> Mask:
        """Which spellings are a number with at most one mark."""
        return fitting(self.texts, NUMBER)

    @cached_property
    def values(self) -> Floats:
        """Each spelling as a number, with its mark taken as a decimal one, or NaN."""
        return floats_of(self.texts, self.numeric)

    def take(self, rows: Ints) -> "Cells":
        """Returns the cells of these rows, with an empty one for -1, and without the spellings that none uses."""
        wanted = np.where(rows < 0, len(self.texts), self.rows[rows])
        is_used = np.bincount(wanted) > 0
        used, places = np.flatnonzero(is_used), (is_used.cumsum() - 1)[wanted]
        texts = pa.concat_arrays([self.texts, texts_of([""])]).take(used)
        return Cells(texts, np.append(self.stored, False)[used], places.astype(np.int32), self.labels)

    def by_row(self) -> NDArray[Any]:
        """Returns each row's text."""
        texts: NDArray[Any] = self.texts.to_numpy(zero_copy_only=False)
        return texts[self.rows]

    def rows_fitting(self, pattern: str) -> Mask:
        return fitting(self.texts, pattern)[self.rows]

    def spellings(self, where: Mask) -> dict[int, str]:
        return dict(zip(np.flatnonzero(where).tolist(), self.texts.filter(where).to_pylist(), strict=True))

    def find(self, codes: Collection[str], comma: bool) -> dict[int, str]:
        """Returns the code of each spelling that is one of `codes`, by the spelling's place.

        `comma` says that the file has decimal commas, so that 1,000 is the code 1 and 1.000 is not.
        """
        if not codes:
            return {}
        found = {}
        for at, text in self._likely(codes).items():
            if comma and not self.stored[at] and re.fullmatch(r"[+-]?[1-9]\d{0,2}\.\d{3}", text):
                continue
            if code(text) in codes:
                found[at] = code(text)
            elif number_code(text) in codes and (comma or not re.search(r",\d{3}$", text)):
                found[at] = number_code(text)
        return found

    def _likely(self, codes: Collection[str]) -> dict[int, str]:
        """Sieves the spellings, so that a million distinct numbers or ids need no million calls of `code`."""
        if len(self.texts) <= _FEW_SPELLINGS:
            return dict(enumerate(self.texts.to_pylist()))
        numbers = [float(key.replace(",", ".")) for key in codes if is_number(key)]
        likely, (squeezed, odd) = np.isin(self.values, numbers), self._words
        if len(squeezed):
            likely[~self.numeric] = odd | pc.is_in(squeezed, texts_of(list(codes))).to_numpy(zero_copy_only=False)
        return self.spellings(likely) if likely.any() else {}

    @cached_property
    def _words(self) -> tuple[Texts, Mask]:
        """The spellings that are no number, as their codes, and a mark for those whose code may be another."""
        squeezed = pc.replace_substring(pc.ascii_lower(self.texts.filter(~self.numeric)), " ", "")
        return squeezed, ~fitting(squeezed, r"[!-~]*[!-*,/:-~][!-~]*")

    def among(self, codes: Collection[str], comma: bool = False) -> Mask:
        """Marks the spellings that `find` finds."""
        found = np.zeros(len(self.texts), bool)
        found[list(self.find(codes, comma))] = True
        return found

    def find_labelled(self, codes: Collection[str]) -> dict[int, str]:
        """Does as `find` does, but goes by the spellings' value labels."""
        named = {key: code(label) for key, label in self.labels.items() if code(label) in codes}
        return {at: named[key] for at, key in self.find(named, comma=False).items()}


class _ArrowCells(Cells):
    """Finds its spellings only when asked. Most numbers are plain, and finding theirs would be most of the work."""

    def __init__(self, column: Any) -> None:
        self._column, self.labels = column, {}
        self._is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)

    @cached_property
    def _spelled(self) -> tuple[Texts, Mask, NDArray[np.int32]]:
        column = self._column.cast(pa.large_string()) if self._is_text else self._column
        whole = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        encoded = whole.dictionary_encode(null_encoding="encode")
        texts = _spelled_out(encoded.dictionary)
        return texts, np.full(len(texts), not self._is_text), encoded.indices.to_numpy()

    @cached_property
    def plain(self) -> Plain | None:
        column, kind = self._column, self._column.type
        if self._is_text:
            return _plain_texts(column)
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            return None
        values = _as_floats(column.cast(pa.string()) if pa.types.is_float32(kind) else column)
        return None if np.isinf(values).any() else Plain(values, None, sure=False)

    def empty_rows(self) -> Mask:
        if self.plain is None:
            return super().empty_rows()
        empty = np.isnan(self.plain.values)
        if self._is_text and empty.any():
            empty[empty.copy()] = np.asarray(pc.equal(_spelled_out(self._column.filter(empty)), ""))
        return empty

    def text_at(self, row: int) -> str:
        return str(_spelled_out(self._column[row : row + 1])[0].as_py())


def _spelled_out(values: Any) -> Texts:
    # A float is written with the fewest digits that give it back, so a float32 0.1 is 0.1.
    texts = values.cast(pa.large_string())
    if pa.types.is_floating(values.type):
        numbers = texts.cast(pa.float64()).to_numpy(zero_copy_only=False)
        integer = (np.abs(numbers) < _EXACT_BELOW) & (numbers == np.trunc(numbers))
        digits = pa.array(np.where(integer, numbers, 0).astype(np.int64), mask=~integer)
        texts = pc.coalesce(digits.cast(texts.type), pc.if_else(np.isnan(numbers), None, texts))
    return pc.utf8_trim(texts.fill_null(""), _PADDING)


def _as_floats(column: Any) -> Floats:
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) + 0.0)  # -0 is 0


def _plain_texts(column: Any) -> Plain | None:
    """Reads a column of text in one pass. Its first cells say whether that is worth trying, and with which mark."""
    first = [text for text in column[:_FIRST_CELLS].to_pylist() if text is not None and text not in _PLAIN_GAPS]
    if not all(map(is_number, first)):
        return None
    column = pc.utf8_trim(column, _PADDING) if any(text != text.strip() for text in first) else column
    gaps = pc.is_in(column, _PLAIN_GAP_TEXTS)
    column = pc.if_else(gaps, pa.scalar(None, column.type), column) if pc.any(gaps).as_py() else column
    mark = "," if any("," in text for text in first) else "."
    if mark == "," and _holds(column, "."):
        return None
    try:
        values = _as_floats(column if mark == "." else pc.replace_substring(column, ",", "."))
    except pa.ArrowInvalid:
        return None
    if np.isfinite(values).sum() + column.null_count < len(values):
        return None
    if any(mark in text and not _EITHER.fullmatch(text.strip()) for text in first):
        return Plain(values, mark, sure=True)
    if not (marked := _holds(column, mark)):
        return Plain(values, None, sure=False)
    return Plain(values, mark, sure=bool(pc.sum(pc.match_substring_regex(column, f"^{EITHER}$")).as_py() < marked))


def _holds(column: Any, mark: str) -> int:
    """Counts the cells that have this mark."""
    return int(pc.sum(pc.match_substring(column, mark), min_count=0).as_py())


def zero_twins(cells: Cells, sites: Ints | None = None) -> set[int]:
    """Finds the spellings that differ from another at their site only in leading zeros or a last decimal zero."""
    padded = fitting(cells.texts, rf"0\d+\.?\d*|{LAST_ZERO}")
    if not padded.any():
        return set()
    alike: dict[str, dict[str, list[int]]] = {}
    for at, text in cells.spellings(np.isin(cells.values, cells.values[padded])).items():
        alike.setdefault(code(text), {}).setdefault(padded_code(text), []).append(at)
    twins = set()
    for spellings in (each for each in alike.values() if len(each) > 1):
        if sites is not None:
            users = np.concatenate([np.unique(sites[np.isin(cells.rows, places)]) for places in spellings.values()])
            if len(np.unique(users)) == len(users):
                continue
        twins |= {at for places in spellings.values() for at in places}
    return twins


def _casts_to_text(kind: Any) -> bool:
    tests = ("string", "large_string", "integer", "floating", "boolean", "date", "timestamp")
    return any(getattr(pa.types, f"is_{test}")(kind) for test in tests)
