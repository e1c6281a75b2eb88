"""Refuses a workbook that is too large before calamine opens it, since that holds a sheet's whole rectangle."""

import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedstudy.data.readers.files.layout import MAX_BYTES
from fedstudy.data.readers.files.sheet_faults import last_cells, xlsb_cells
from fedstudy.problems import Problem, StudyError

MAX_SHEET_CELLS = 100_000_000
CELL = rb'<(?:\w+:)?c\b[^>]*?\br="([A-Z]+)(\d+)"'

_FILLED = re.compile(CELL + rb"[^>]*(?<!/)>")
_SMALL_SHEET = 2_000_000  # cells
_CELLS_A_BYTE = 5  # a filled cell takes some twenty bytes, so this allows a table with one cell in a hundred filled


def check_extents(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_BYTES:
            cause = f"Unpacked, it is larger than the limit of {MAX_BYTES / 1e9:g} GB."
            raise StudyError(Problem(path.name, cause, "Save the sheet as CSV."))
        for part in archive.infolist():
            most = min(max(_SMALL_SHEET, _CELLS_A_BYTE * part.file_size), MAX_SHEET_CELLS)
            if re.fullmatch(r"xl/worksheets/[^/]*\.xml", part.filename):
                _check(path.name, _xlsx_cells(archive, part, most), most)
            elif re.fullmatch(r"xl/worksheets/sheet[^/]*\.bin", part.filename):
                _check(path.name, xlsb_cells(archive.read(part)), most)
            elif part.filename == "content.xml":
                for cells in last_cells(archive.read(part)):
                    _check(path.name, cells, most)


def column_number(letters: bytes) -> int:
    """Converts a column's letters to its place, so that A is 0 and AA is 26."""
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(letters[::-1])) - 1


def _xlsx_cells(archive: zipfile.ZipFile, part: zipfile.ZipInfo, most: int) -> Iterator[tuple[int, int]]:
    """Yields each column's last filled cell, or nothing if the sheet declares a size that is small enough."""
    with archive.open(part) as file:
        declared = re.search(rb'dimension ref="\w+:([A-Z]+)(\d+)"', file.read(4096))
    if not declared or (column_number(declared[1]) + 1) * int(declared[2]) > most:
        last = {cell[1]: cell[2] for cell in _FILLED.finditer(archive.read(part))}
        yield from ((int(row) - 1, column_number(letters)) for letters, row in last.items())


def _check(name: str, cells: Iterable[tuple[int, int]], most: int) -> None:
    """Refuses a sheet whose filled cells, given by row and column from 0, span more than `most` cells."""
    height = width = 0
    for row, column in cells:
        height, width = max(height, row + 1), max(width, column + 1)
    if height * width > most:
        cause = f"A sheet reaches to row {height:,} and column {width:,}, and so spans more than {most:,} cells."
        raise StudyError(Problem(name, cause, "Delete stray cells far from the table, or save it as CSV."))
