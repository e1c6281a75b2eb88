"""What calamine does not tell of a sheet in .xls, .xlsb or .ods: its error cells, its merged cells and its extent."""

import io
import re
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import xlrd

# Record types of [MS-XLSB].
_ROW, _CELL_ERROR, _FORMULA_ERROR, _SHEET, _MERGE = 0, 3, 11, 156, 176
_VALUES = range(2, 12)
Span = tuple[tuple[int, int], tuple[int, int]]  # the first and last cell's row and column, counted from 0

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_KIND = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"


def xls_errors(path: Path, title: str) -> dict[int, dict[int, str]]:
    """Returns a sheet's error cells, by row number and column."""
    errors: dict[int, dict[int, str]] = {}
    with xlrd.open_workbook(path, logfile=io.StringIO(), on_demand=True, ragged_rows=True) as book:
        sheet = book.sheet_by_name(title)
        for row in range(sheet.nrows):
            for at, kind in enumerate(sheet.row_types(row)):
                if kind == xlrd.XL_CELL_ERROR:
                    errors.setdefault(row + 1, {})[at] = _error(int(sheet.cell_value(row, at)))
    return errors


def xlsb_errors_and_merges(path: Path, title: str) -> tuple[dict[int, dict[int, str]], list[Span]]:
    with zipfile.ZipFile(path) as archive:
        sheets = (_strings(body[8:]) for kind, body in _records(archive.read("xl/workbook.bin")) if kind == _SHEET)
        link = next(link for link, name in sheets if name == title)
        content = linked_part(archive, "xl/_rels/workbook.bin.rels", link)
    errors: dict[int, dict[int, str]] = {}
    spans: list[Span] = []
    row = 0
    for kind, body in _records(content):
        if kind == _ROW:
            row = int.from_bytes(body[:4], "little")
        elif kind in (_CELL_ERROR, _FORMULA_ERROR):
            errors.setdefault(row + 1, {})[int.from_bytes(body[:4], "little")] = _error(body[8])
        elif kind == _MERGE:
            first, last, left, right = struct.unpack_from("<4I", body)
            spans.append(((first, left), (last, right)))
    return errors, spans


def xlsb_cells(content: bytes) -> Iterator[tuple[int, int]]:
    """Yields the row and column of each filled cell of a sheet, counted from 0."""
    row = 0
    for kind, body in _records(content):
        if kind == _ROW:
            row = int.from_bytes(body[:4], "little")
        elif kind in _VALUES:
            yield row, int.from_bytes(body[:4], "little")


def linked_part(archive: zipfile.ZipFile, links: str, link: str) -> bytes:
    """Returns the part of a workbook that the part `links` lists under the id `link`."""
    target = next(
        each.attrib["Target"] for each in ElementTree.fromstring(archive.read(links)) if each.get("Id") == link
    )
    return archive.read("xl/" + target.removeprefix("/").removeprefix("xl/"))


def _error(number: int) -> str:
    return str(xlrd.error_text_from_code.get(number, "#VALUE!"))


def _records(content: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(content):
        kind, at = _varint(content, at)
        size, at = _varint(content, at)
        yield kind, content[at : at + size]
        at += size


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


def errors_and_merges(path: Path, title: str) -> tuple[dict[int, dict[int, str]], list[Span]]:
    """Returns a sheet's error cells by row number and column, and its merged cells."""
    with zipfile.ZipFile(path) as archive:
        xml = archive.read("content.xml")
    errors: dict[int, dict[int, str]] = {}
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


def last_cells(xml: bytes) -> Iterator[list[tuple[int, int]]]:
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
