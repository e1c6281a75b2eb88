"""What every format is read into, its limits, and where a table starts and ends among loose rows."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse

import numpy as np

from fedstudy.arrays import Ints, Mask
from fedstudy.codes import code
from fedstudy.cores import cached_property, side_by_side
from fedstudy.data.cells import MANY_TEXTS, USUAL_GAPS, Cells, is_number
from fedstudy.problems import Problem, StudyError, counted, listing

MAX_BYTES = 2_000_000_000
MAX_ROWS = 20_000_000
MAX_FILE_COLUMNS = 100_000
MAX_CELLS = 500_000_000  # in the columns that are read

TOP_ROWS = 50  # the header is looked for in this many rows
LAST_ROWS = 5  # and a footer in this many
_MOST_COLUMNS = 50  # these many show a row of totals, however wide the table
_MANY_TERMS = 10  # no patient's value is by chance the sum of so many others

_TOTAL = re.compile(
    r"(grand |sub)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt|mean|average|median|mittelwert"
    r"|moyenne|count|gesamtergebnis|gesamtsumme|ergebnis|insgesamt|durchschnitt|total g[eé]n[eé]ral|total geral"
    r"|totale complessivo|eindtotaal|gemiddelde|promedio|somma|soma|summa|totalt|i alt|yhteensä|razem|celkem|toplam"
    r"|итого|合计|总计|合計|総計|합계)\s*(:|\(.*\))?",
    re.IGNORECASE,
)
_DIGITS = re.compile(r"[-.0-9]+")
_NOTE = re.compile(r"[#*(].*[a-z].*|.*[a-z]: .*|\S+\s+\S+\s+\S.*|\d+ (rows|records)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Wanted:
    """What a reader is asked for."""

    names: Collection[str]  # codes of column names; the header is the row that has most of them
    everything: bool = False  # read the other columns too
    most_others: int | None = None  # and refuse a table that has more of them than this
    levels: Collection[str] = ()  # codes that are known to be data, even if they read like "total"
    # Finds the other columns that are needed to read the named ones.
    companions: Callable[[Sequence[str], Collection[str]], set[int]] = lambda header, names: set()

    def places(self, header: Sequence[str]) -> list[int]:
        return sorted({*self.own_places(header), *self.companions(header, self.names)})

    def own_places(self, header: Sequence[str]) -> list[int]:
        if self.most_others is not None and (others := len(header) - len(self.names)) > self.most_others:
            cause = f"It has {others:,} columns that could be features, and the limit is {self.most_others:,}."
            raise StudyError(Problem("DATA", cause, "Export fewer columns."))
        return [at for at, name in enumerate(header) if self.everything or code(name) in self.names]

    def fit(self, row: Sequence[str]) -> tuple[int, int]:
        """Scores a row, so that the likeliest header scores highest."""
        filled = list(filter(str.strip, row))
        # The rows of a wide table hold millions of numbers, which can only be names if some name is a number.
        words = filled if self._has_numbers else filterfalse(_DIGITS.fullmatch, filled)
        return len({name for name in map(code, words) if name in self.names}), len(filled)

    @cached_property
    def _has_numbers(self) -> bool:
        return any(map(_DIGITS.fullmatch, self.names))


@dataclass(frozen=True)
class Table:
    """The wanted columns of a file, without its empty rows."""

    name: str  # for messages
    header: list[str]
    columns: dict[int, Cells]  # by place in the header
    lines: Ints  # each row's number as the user's own program shows it
    regional: bool = False  # laid out as programs do where the point may mark thousands
    problems: list[Problem] = field(default_factory=list)  # about rows that were left out of `columns`
    from_redcap: bool = False
    from_database: bool = False
    ids: Cells | None = None  # the ids of records that were joined from several rows
    later: Collection[str] = ()  # codes of the columns that the file shows to be of a later visit

    def without(self, rows: Mask) -> "Table":
        others = np.flatnonzero(~rows)
        columns = {at: cells.take(others) for at, cells in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[others])

    def find(self, name: str) -> Cells:
        """Returns the one column of this name, in any letter case."""
        found = [cells for at, cells in self.columns.items() if code(self.header[at]) == code(name)]
        if len(found) != 1:
            cause = "Several columns have this name." if found else "There is no such column."
            raise StudyError(Problem(f'{self.name}, column "{name}"', cause, "Mend the name, here or in the source."))
        return found[0]


def rows_named(lines: Sequence[int] | Ints) -> str:
    """Names rows for a message, as in 'row 3' or 'rows 3, 4 and 9'."""
    return f"{'row' if len(lines) == 1 else 'rows'} {listing(np.asarray(lines).tolist(), most=5)}"


def check_size(name: str, rows: int = 0, columns: int = 0, cells: int = 0, so_far: bool = False) -> None:
    """Refuses a table that is too large, or whose part that has been seen `so_far` is."""
    limits = ((rows, MAX_ROWS, "rows"), (columns, MAX_FILE_COLUMNS, "columns"), (cells, MAX_CELLS, "values"))
    for size, limit, noun in limits:
        if size > limit:
            cause = f"It has {'at least ' * so_far}{size:,} {noun}, and the limit is {limit:,}."
            raise StudyError(Problem(name, cause, "Export only the study's patients and columns."))


def no_rows(name: str) -> StudyError:
    return StudyError(Problem(name, "It has no rows of data.", "Export it again, or correct `path`."))


def find_start(
    name: str, top: list[list[str]], lines: Ints, wanted: Wanted, given: list[str] | None, shown: list[list[str]]
) -> tuple[list[str], int, list[Problem]]:
    """Returns the header, the place of the first patient's row, and what is wrong with the rows above that.

    `top` are the first rows, and `shown` the same as a spreadsheet shows them. `given` is the `header` key.
    """
    if given is None:
        at = _find_header(shown, wanted)
        header, start, problems = shown[at], at + 1, _check_title(name, top[:at], lines, shown[at], wanted)
    else:
        header, start, problems = given, int(list(map(code, top[0])) == list(map(code, given))), []
    if start >= len(lines):
        raise no_rows(name)
    subheader = _check_subheader(name, top[start:], lines[start:], wanted)
    return [cell.strip() for cell in header], start + bool(subheader), problems + subheader


def _find_header(top: Sequence[Sequence[str]], wanted: Wanted) -> int:
    """Returns which of the first rows names the columns. The rows above it are a title."""
    fits = [wanted.fit(row) for row in top]
    if max(fits)[0]:
        return fits.index(max(fits))
    widest = max(filled for _, filled in fits)
    return next(at for at, (_, filled) in enumerate(fits) if 2 * filled > widest or not widest)


def is_header(row: Sequence[str]) -> bool:
    """Says whether a row reads as names and not as a patient's values."""
    filled = [cell for cell in row if cell.strip()]
    return not any(map(is_number, filled)) and len(set(filled)) > 0.9 * len(filled)


def _check_title(
    name: str, above: Sequence[Sequence[str]], lines: Ints, header: Sequence[str], wanted: Wanted
) -> list[Problem]:
    """Looks above the header for more names, and for patients whom sorting has moved there."""
    lacking = set(wanted.names) - set(map(code, header))
    if above and any(code(over) in lacking and not code(cell) for over, cell in zip(above[-1], header, strict=False)):
        cause = f"The columns' names are spread over {rows_named(lines[len(above) - 1 : len(above) + 1])}."
        return [Problem(name, cause, "Put each column's name in the lower row.")]
    width = sum(bool(cell.strip()) for cell in header)
    full = [
        line
        for line, row in zip(lines, above, strict=False)
        if any(map(is_number, row)) and sum(bool(cell.strip()) for cell in row) >= max(3, 0.75 * width)
    ]
    if not full:
        return []
    cause = f"There seems to be data above the header, in {rows_named(full)}."
    return [Problem(name, cause, "Move the header above all the data, or delete what is not data.")]


def _check_subheader(name: str, top: Sequence[Sequence[str]], lines: Ints, wanted: Wanted) -> list[Problem]:
    """Looks for units or more names in the first row of data: words above numbers that no patient has."""
    words = {at: code(cell) for at, cell in enumerate(top[0]) if code(cell) not in USUAL_GAPS}
    if any(is_number(word) or word in wanted.levels for word in words.values()):
        return []
    over_numbers = 0
    for at, word in words.items():
        below = {code(row[at]) for row in top[1:] if at < len(row)} - USUAL_GAPS
        if word in below:
            return []
        over_numbers += bool(below) and all(map(is_number, below))
    if over_numbers < 2:
        return []
    cause = f"There seem to be units or more names, and no patient, in {rows_named(lines[:1])}."
    return [Problem(name, cause, "Put each column's name in one row, and delete the other.")]


def check_unsplit(name: str, header: Sequence[str], lacking: Collection[str]) -> list[Problem]:
    """Looks for the `lacking` columns in a single one, as when a spreadsheet opens another region's CSV file."""
    named = [cell for cell in header if cell]
    if len(named) != 1 or set(map(code, lacking)).isdisjoint(map(code, re.split(r'[,;\t|"]', named[0]))):
        return []
    remedy = "Use the file as it was before a spreadsheet saved it, or split it with Text to Columns. "
    return [Problem(name, "Each row is all in one cell.", remedy + "If `separator` is set, check it.")]


def check_footer(
    name: str, top: Sequence[Sequence[str]], last: Sequence[Sequence[str]], lines: Ints, wanted: Wanted
) -> list[Problem]:
    """Looks for totals or notes in `last`, the rows that end at `lines[-1]`. `top` are some rows before them."""
    usual = {code(cell) for row in top for cell in row[:3]}
    footer = 0
    for count, row in enumerate(last[::-1], start=1):
        filled = [cell.strip() for cell in row if cell.strip()]
        if not filled or code(filled[0]) in usual or code(filled[0]) in wanted.levels:
            break
        # Below a mean come rows with any name, such as SD and Max.
        note = footer == count - 1 and len(filled) == 1 < len(row) and _NOTE.fullmatch(filled[0])
        if note or _TOTAL.fullmatch(filled[0]):
            footer = count
    if not footer:
        return []
    cause = f"It seems to end with totals or a note, in {rows_named(lines[-footer:])}."
    return [Problem(name, cause, "Delete what lies below the last patient.")]


def check_totals(table: Table) -> list[Problem]:
    """Looks for a row of totals or means that has no label, and is known by its arithmetic."""
    count = len(table.lines)
    rows = range(max(count - LAST_ROWS, 2), count)
    columns = list(table.columns.values())[: _MOST_COLUMNS * bool(rows)]
    found = side_by_side(lambda cells: _last_cells(cells, rows), columns, worth_it=count > MANY_TEXTS)
    for row, cells in zip(rows, map(Counter, zip(*found, strict=True)), strict=False):
        summing = cells["sum"] + cells["mean"] > max(cells["number"], 1)
        if cells["sure sum"] or (summing and cells["unusual gap"] and not cells["word"]):
            cause = f"It seems to end with totals or means of the rows above, in {rows_named([table.lines[row]])}."
            return [Problem(table.name, cause, "Delete what lies below the last patient.")]
    return []


def _last_cells(cells: Cells, rows: range) -> list[str]:
    """Says what a column holds in each of these rows, as compared with all the rows above it."""
    values = cells.values[cells.rows] if cells.plain is None else cells.plain.values
    known = np.isfinite(values)
    above = values[: rows[0]][known[: rows[0]]]
    kinds, count, terms = [], len(above), np.count_nonzero(above)
    with np.errstate(over="ignore", invalid="ignore"):
        total, least, most = above.sum(), above.min(initial=np.inf), above.max(initial=-np.inf)
        for row in rows:
            text, value = cells.text_at(row), values[row]
            decimals = len(text.replace(",", ".").partition(".")[2])
            rounding = 0.5001 * 10.0 ** -min(decimals, 8)
            if not text:
                filled = count > 0.9 * row or (~cells.empty_rows()[:row]).mean() > 0.9
                kinds.append("unusual gap" if filled else "gap")
            elif np.isnan(value):
                kinds.append("word")
            elif terms > 1 and value > most and least >= 0 and abs(total - value) <= rounding:
                kinds.append("sure sum" if terms >= _MANY_TERMS and value > 3 * most and value >= 100 else "sum")
            elif terms > 1 and decimals and abs(total / count - value) <= rounding and value not in values[:row]:
                kinds.append("mean")
            else:
                kinds.append("number")
            if known[row]:
                count, terms, total = count + 1, terms + (value != 0), total + value
                least, most = min(least, value), max(most, value)
    return kinds


def place_header(name: str, given: Sequence[str], filled: Sequence[bool]) -> list[str]:
    """Lays the names of the `header` key over a file's columns, of which `filled` says which hold anything."""
    used = np.flatnonzero(filled)
    spare = len(filled) - len(given)
    starts = [at for at in range(spare + 1) if not len(used) or at <= used[0] <= used[-1] < at + len(given)]
    if len(starts) != 1 and starts[:1] != [0]:
        cause = f"`header` names {counted(len(given), 'column')}, but the file has {len(filled):,}."
        raise StudyError(Problem(name, cause, "Name every column in `header`, or set `separator`."))
    if len(starts) > 1:
        cause = "It has more columns than `header` names, and empty ones at both ends."
        raise StudyError(Problem(name, cause, "Name every column in `header`, the empty ones too."))
    return [*[""] * starts[0], *given, *[""] * (spare - starts[0])]
