"""What calamine does not tell of an OpenDocument sheet: its error cells and merged cells."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

Span = tuple[tuple[int, int], tuple[int, int]]  # the first and last cell's row and column, counted from 0

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_KIND = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"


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
