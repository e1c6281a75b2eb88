"""Tables kept in Excel or OpenDocument workbooks."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from python_calamine import CalamineSheet, CalamineWorkbook, PasswordError, SheetTypeEnum

from fedstudy.arrays import Ints
from fedstudy.codes import code
from fedstudy.data.cells import Cells, as_text, is_number
from fedstudy.data.readers.files import layout
from fedstudy.data.readers.files.layout import LAST_ROWS, TOP_ROWS, Table, Wanted, rows_named
from fedstudy.data.readers.files.sheet_faults import Errors, Span, check_extents, errors_and_merges
from fedstudy.data.source import Place
from fedstudy.problems import Problem, StudyError, listing, suggest


def read_workbook(path: Path, source: Place, wanted: Wanted) -> Table:
    check_extents(path)
    try:
        book = CalamineWorkbook.from_path(path)
    except PasswordError:
        raise StudyError(Problem(path.name, "It has a password.", "Save a copy without one.")) from None
    with book:
        title = _choose(path, book, source, wanted)
        name = path.name if len(book.sheet_names) == 1 else f'{path.name}, sheet "{title}"'
        sheet = book.get_sheet_by_name(title, load_merged_cells=path.suffix.lower() != ".ods")
        others = {each: _top(book, each) for each in _worksheets(book) if each != title and source.sheet is None}
    faulty, spans = errors_and_merges(path, sheet)
    numbered = list(_filled_rows(sheet, faulty))
    if not numbered:
        raise layout.no_rows(name)
    lines, rows = np.array([line for line, _ in numbered]), [row for _, row in numbered]

    top = [list(map(as_text, row)) for row in rows[:TOP_ROWS]]
    given = source.header
    if given is not None:
        filled = [any(row[at] != "" for row in rows) for at in range(len(rows[0]))]
        # A sheet ends with its last filled column.
        given = layout.place_header(name, given, filled + [False] * (len(given) - len(filled)))
        rows = [row + [""] * (len(given) - len(row)) for row in rows]
    header, start, problems = layout.find_start(name, top, lines, wanted, given, _merged_down(top, lines, spans))
    rows, lines, top = rows[start:], lines[start:], top[start:]

    last = [list(map(as_text, row)) for row in rows[-LAST_ROWS:]]
    problems += layout.check_footer(name, top[: len(rows) - LAST_ROWS], last, lines, wanted)
    if more := [f'"{each}"' for each, first in others.items() if _continues(first, top)]:
        cause = f"Its rows seem to go on in sheet {listing(more)}, with no header there."
        remedy = "Put all patients on one sheet, or set `sheet` to read only one."
        problems.append(Problem(name, cause, remedy))
    places = wanted.places(header)
    merged = [
        first + 1
        for (first, left), (_, right) in spans
        if lines[0] <= first + 1 <= lines[-1] and any(left <= at <= right for at in places)
    ]
    if merged:
        cause = f"Cells are merged in {rows_named(sorted(set(merged)))}, so all but one of them read as empty."
        problems.append(Problem(name, cause, "Unmerge them and fill in each cell."))
    columns = {at: Cells.from_objects(row[at] for row in rows) for at in places}
    return Table(name, header, columns, lines, regional=True, problems=problems)


def _continues(other: list[list[str]], rows: list[list[str]]) -> bool:
    """Says whether another sheet's rows have numbers and words where the table's have them."""

    def kinds(row: list[str]) -> set[tuple[int, bool]]:
        return {(at, is_number(cell)) for at, cell in enumerate(row) if cell.strip()}

    usual = set().union(*map(kinds, rows))
    fewest = max(2, 0.75 * min(len(kinds(row)) for row in rows or [[]]))
    alike = [len(kinds(row) & usual) >= max(fewest, 0.9 * len(kinds(row))) for row in other]
    return any(number for _, number in usual) and 2 * sum(alike) > len(alike)


def _worksheets(book: CalamineWorkbook) -> list[str]:
    return [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]


def _top(book: CalamineWorkbook, title: str) -> list[list[str]]:
    return [
        list(map(as_text, row))
        for _, row in islice(_filled_rows(book.get_sheet_by_name(title, load_merged_cells=False), {}), TOP_ROWS)
    ]


def _merged_down(top: list[list[str]], lines: Ints, spans: list[Span]) -> list[list[str]]:
    """Copies a name that is merged over a header's two rows into the lower one."""
    shown = {int(line) - 1: list(row) for line, row in zip(lines, top, strict=False)}
    for (first, left), (last, _) in spans:
        if first in shown and last in shown and left < len(shown[first]):
            shown[last][left] = shown[first][left]
    return list(shown.values())


def _choose(path: Path, book: CalamineWorkbook, source: Place, wanted: Wanted) -> str:
    titles = book.sheet_names
    if source.sheet is not None:
        named = [title for title in titles if isinstance(source.sheet, str) and code(title) == code(source.sheet)]
        if named:
            return source.sheet if source.sheet in named else named[0]
        if str(source.sheet).isdecimal() and 1 <= int(source.sheet) <= len(titles):
            return titles[int(source.sheet) - 1]
        cause = f'`sheet` is "{source.sheet}", but there is no such sheet.'
        raise StudyError(Problem(path.name, cause, suggest(str(source.sheet), titles)))

    titles = _worksheets(book)
    if len(titles) == 1:
        return titles[0]
    found = {}
    for title in titles:
        if fits := [wanted.fit(row)[0] for row in _top(book, title)]:
            found[title] = max(fits)
    if not found:
        raise layout.no_rows(path.name)
    # A codebook names one column in a row. A sheet with most of them may be more patients.
    best = max(found.values())
    likely = [title for title, named in found.items() if named == best or named > max(1, best / 2)]
    if len(likely) > 1:
        cause = f"The table could be on sheet {listing([f'{title!r}' for title in likely], last='or')}."
        raise StudyError(Problem(path.name, cause, "Set `sheet` to its name or number."))
    return likely[0]


def _filled_rows(sheet: CalamineSheet, faulty: Errors) -> Iterator[tuple[int, list[Any]]]:
    """Yields each row that holds anything, from column A on, with its number."""
    if sheet.start is None:
        return
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    width = max([len(rows[0]), *(at + 1 for cells in faulty.values() for at in cells)])
    rows += [[] for _ in range(len(rows), max(faulty, default=0))]
    for line, row in enumerate(rows, start=1):
        row += [""] * (width - len(row))
        for at, error in faulty.get(line, {}).items():
            row[at] = error
        if any(not isinstance(cell, str) or cell.strip() for cell in row):
            yield line, row
