"""What calamine does not tell of a sheet: its extent before it is opened, its error cells and its merged cells."""

import io
import re
import struct
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree import ElementTree

import xlrd
from python_calamine import CalamineSheet

from fedstudy.data.readers.files.layout import MAX_BYTES
from fedstudy.problems import Problem, StudyError

Errors = dict[int, dict[int, str]]  # by row number and column
Span = tuple[tuple[int, int], tuple[int, int]]  # the first and last cell's row and column, counted from 0

MAX_SHEET_CELLS = 100_000_000
_SMALL_SHEET = 2_000_000  # cells
_CELLS_A_BYTE = 5  # a filled cell takes some twenty bytes, so this allows a table with one cell in a hundred filled

_CELL = rb'<(?:\w+:)?c\b[^>]*?\br="([A-Z]+)(\d+)"'
_FILLED = re.compile(_CELL + rb"[^>]*(?<!/)>")
_ERROR = re.compile(_CELL + rb'[^>]*?\bt="e"[^>]*(?<!/)>.*?v>(#[^<]*)<', re.DOTALL)
_UNCALCULATED = re.compile(_CELL + rb'(?![^>]*\bt="str")[^>]*(?<!/)><f\b[^>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>')

# Record types of [MS-XLSB].
_ROW, _CELL_ERROR, _FORMULA_ERROR, _SHEET, _MERGE = 0, 3, 11, 156, 176
_VALUES = range(2, 12)

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_KIND = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"


def check_extents(path: Path) -> None:
    """Refuses a workbook that is too large before calamine opens it, since that holds a sheet's whole rectangle."""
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
                _check(path.name, (cell for kind, cell, _ in _records(archive.read(part)) if kind in _VALUES), most)
            elif part.filename == "content.xml":
                for cells in _ods_cells(archive.read(part)):
                    _check(path.name, cells, most)


def _check(name: str, cells: Iterable[tuple[int, int]], most: int) -> None:
    """Refuses a sheet whose filled cells, given by row and column from 0, span more than `most` cells."""
    height = width = 0
    for row, column in cells:
        height, width = max(height, row + 1), max(width, column + 1)
    if height * width > most:
        cause = f"A sheet reaches to row {height:,} and column {width:,}, and so spans more than {most:,} cells."
        raise StudyError(Problem(name, cause, "Delete stray cells far from the table, or save it as CSV."))


def errors_and_merges(path: Path, sheet: CalamineSheet) -> tuple[Errors, list[Span]]:
    suffix = path.suffix.lower()
    if suffix == ".ods":
        return _ods_faults(path, sheet.name)
    if suffix == ".xlsb":
        return _xlsb_faults(path, sheet.name)
    errors = _xls_errors if suffix == ".xls" else _xlsx_errors
    return errors(path, sheet.name), sheet.merged_cell_ranges or []


def _column_number(letters: bytes) -> int:
    """Converts a column's letters to its place, so that A is 0 and AA is 26."""
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(letters[::-1])) - 1


def _xlsx_cells(archive: zipfile.ZipFile, part: zipfile.ZipInfo, most: int) -> Iterator[tuple[int, int]]:
    """Yields each column's last filled cell, or nothing if the sheet declares a size that is small enough."""
    with archive.open(part) as file:
        declared = re.search(rb'dimension ref="\w+:([A-Z]+)(\d+)"', file.read(4096))
    if not declared or (_column_number(declared[1]) + 1) * int(declared[2]) > most:
        last = {cell[1]: cell[2] for cell in _FILLED.finditer(archive.read(part))}
        yield from ((int(row) - 1, _column_number(letters)) for letters, row in last.items())


def _xlsx_errors(path: Path, title: str) -> Errors:
    """Finds errors and formulas with no saved result, which calamine reads as empty."""
    with zipfile.ZipFile(path) as archive:
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        sheet = next(sheet for sheet in book.iterfind(".//{*}sheet") if sheet.get("name") == title)
        link = next(value for key, value in sheet.items() if key.endswith("}id"))
        xml = _linked_part(archive, "xl/_rels/workbook.xml.rels", link)
    faulty: Errors = {}
    for cell in _ERROR.finditer(xml) if b't="e"' in xml else ():
        faulty.setdefault(int(cell[2]), {})[_column_number(cell[1])] = cell[3].decode()
    # XlsxWriter, which pandas uses, saves 0 as every formula's result and asks Excel to work them out.
    if book.find("{*}calcPr[@fullCalcOnLoad='1']") is not None and not re.search(rb"</f><v>(?!0?</v>)", xml):
        xml = xml.replace(b"</f><v>0</v>", b"</f>")
    for cell in _UNCALCULATED.finditer(xml) if b"<f" in xml else ():
        faulty.setdefault(int(cell[2]), {})[_column_number(cell[1])] = "#FORMULA!"
    return faulty


def _xls_errors(path: Path, title: str) -> Errors:
    errors: Errors = {}
    with xlrd.open_workbook(path, logfile=io.StringIO(), on_demand=True, ragged_rows=True) as book:
        sheet = book.sheet_by_name(title)
        for row in range(sheet.nrows):
            for at, kind in enumerate(sheet.row_types(row)):
                if kind == xlrd.XL_CELL_ERROR:
                    errors.setdefault(row + 1, {})[at] = _error(int(sheet.cell_value(row, at)))
    return errors


def _xlsb_faults(path: Path, title: str) -> tuple[Errors, list[Span]]:
    with zipfile.ZipFile(path) as archive:
        sheets = (_strings(body[8:]) for kind, _, body in _records(archive.read("xl/workbook.bin")) if kind == _SHEET)
        link = next(link for link, name in sheets if name == title)
        content = _linked_part(archive, "xl/_rels/workbook.bin.rels", link)
    errors: Errors = {}
    spans: list[Span] = []
    for kind, (row, column), body in _records(content):
        if kind in (_CELL_ERROR, _FORMULA_ERROR):
            errors.setdefault(row + 1, {})[column] = _error(body[8])
        elif kind == _MERGE:
            first, last, left, right = struct.unpack_from("<4I", body)
            spans.append(((first, left), (last, right)))
    return errors, spans


def _linked_part(archive: zipfile.ZipFile, links: str, link: str) -> bytes:
    """Returns the part of a workbook that the part `links` lists under the id `link`."""
    targets = {each.get("Id"): each.attrib["Target"] for each in ElementTree.fromstring(archive.read(links))}
    return archive.read("xl/" + targets[link].removeprefix("/").removeprefix("xl/"))


def _error(number: int) -> str:
    return str(xlrd.error_text_from_code.get(number, "#VALUE!"))


def _records(content: bytes) -> Iterator[tuple[int, tuple[int, int], bytes]]:
    """Yields each record of a part of an .xlsb file: its type, its row and column if it is a cell, and its body."""
    at = row = 0
    while at < len(content):
        kind, at = _varint(content, at)
        size, at = _varint(content, at)
        body, at = content[at : at + size], at + size
        number = int.from_bytes(body[:4], "little")
        row = number if kind == _ROW else row
        yield kind, (row, number), body


def _varint(content: bytes, at: int) -> tuple[int, int]:
    """Reads a number of seven bits to a byte, and returns it with the place where it ends."""
    value = shift = 0
    while content[at] & 0x80:
        value, shift, at = value | (content[at] & 0x7F) << shift, shift + 7, at + 1
    return value | content[at] << shift, at + 1


def _strings(body: bytes) -> list[str]:
    """Reads two strings, each of which is its length in four bytes and then UTF-16."""
    found = []
    for _ in range(2):
        end = 4 + 2 * int.from_bytes(body[:4], "little")
        found.append(body[4:end].decode("utf-16-le"))
        body = body[end:]
    return found


def _ods_faults(path: Path, title: str) -> tuple[Errors, list[Span]]:
    with zipfile.ZipFile(path) as archive:
        xml = archive.read("content.xml")
    errors: Errors = {}
    spans: list[Span] = []
    if not re.search(rb'-spanned=|value-type="error"', xml):
        return errors, spans
    sheets = ElementTree.fromstring(xml).iter(f"{_TABLE}table")
    sheet, down = next(each for each in sheets if each.get(f"{_TABLE}name") == title), 0
    for row in sheet.iter(f"{_TABLE}table-row"):
        across = 0
        for cell in row:
            height, width = _count(cell, "rows-spanned"), _count(cell, "columns-spanned")
            if height * width > 1:
                spans.append(((down, across), (down + height - 1, across + width - 1)))
            if cell.get(_KIND) == "error":
                errors.setdefault(down + 1, {})[across] = "".join(cell.itertext()).strip()
            across += _count(cell, "columns-repeated")
        down += _count(row, "rows-repeated")
    return errors, spans


def _ods_cells(xml: bytes) -> Iterator[list[tuple[int, int]]]:
    """Yields, for each sheet, the row and column of each row's last filled cell, counted from 0."""
    for sheet in re.split(rb"<table:table ", xml)[1:]:
        cells, down = [], 0
        for row in re.split(rb"<table:table-row\b", sheet)[1:]:
            down += int(repeated[1]) if (repeated := re.match(rb'[^>]*rows-repeated="(\d+)"', row)) else 1
            if (end := row.rfind(b"office:value-type=")) >= 0:
                filled = row[: row.index(b">", end)]
                more = sum(int(count) - 1 for count in re.findall(rb'columns-repeated="(\d+)"', filled))
                cells.append((down - 1, len(re.findall(rb"<table:(?:covered-)?table-cell", filled)) + more - 1))
        yield cells


def _count(element: ElementTree.Element, what: str) -> int:
    return int(element.get(f"{_TABLE}number-{what}", 1))
