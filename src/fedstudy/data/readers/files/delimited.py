"""Tables kept as text: CSV, TSV and their kin."""

import codecs
import csv
import re
from collections import Counter
from functools import cache
from pathlib import Path
from statistics import median_high
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedstudy.arrays import Ints, Mask
from fedstudy.cores import side_by_side
from fedstudy.data.cells import Cells, Texts, fitting, holding, texts_of
from fedstudy.data.readers.files import layout
from fedstudy.data.readers.files.layout import LAST_ROWS, TOP_ROWS, Table, Wanted, rows_named
from fedstudy.data.source import Place
from fedstudy.problems import Problem, StudyError, counted

_SEPARATORS = "\t;|,"  # the comma comes last, since it may be a decimal mark
_ONE_COLUMN = "\x1f"
_MAX_LINE = 8_000_000
_PIECE = 2**20  # characters
_BATCH = 2**24  # bytes
_INSIDE_QUOTES = r'(?:[^"]|"")*'


def read_delimited(path: Path, source: Place, wanted: Wanted) -> Table:
    name = path.name
    lines, announced = _lines(path, source.encoding or "utf-8")
    separator = source.separator or announced or _separator(name, lines, source, wanted)
    records, numbers = _records(name, lines, separator)
    del lines
    if not len(records):
        raise layout.no_rows(name)

    top = [_fields(record, separator) for record in records[:TOP_ROWS].to_pylist()]
    layout.check_size(name, columns=Counter(map(len, top)).most_common(1)[0][0])
    header, start, problems = layout.find_start(name, top, numbers, wanted, source.header, top)
    records, numbers, top = records[start:], numbers[start:], top[start:]
    layout.check_size(name, len(records), len(header), len(records) * len(wanted.places(header)))

    quoted = holding(records, '"')
    widths = _widths(records, quoted, separator)
    width = int(np.bincount(widths).argmax())
    layout.check_size(name, columns=width)
    if source.header is not None and width != len(header):
        table = _columns(records.filter(widths == width), separator, width, list(range(width)))
        header = layout.place_header(name, header, [not fitting(cells, r"\s*").all() for cells in table])
    elif width != len(header):
        header, width = _fit_header(header, width, records.filter(widths == width), separator)

    last = [_fields(record, separator) for record in records[-LAST_ROWS:].to_pylist()]
    problems += layout.check_footer(name, top[: len(records) - LAST_ROWS], last, numbers, wanted)
    if (ragged := widths != width).any():
        cause = f"The header has {counted(width, 'column')}, but {rows_named(numbers[ragged])} "
        cause += f"{'has' if ragged.sum() == 1 else 'have'} more or fewer."
        remedy = "Put quotes round a value that holds the separator, fill up short rows and delete notes; "
        problems.append(Problem(name, cause, remedy + "or set `separator`."))
        records, quoted, numbers = records.filter(~ragged), quoted[~ragged], numbers[~ragged]

    places = wanted.places(header)
    marked = quoted if separator == "," else holding(records, ",")
    regional = separator in ";\t" or _has_decimal_commas(_only(records, marked), separator)
    columns = map(Cells.from_arrow, _columns(records, separator, width, places))
    if quoted.any() and holding(records, '="').any():
        columns = map(_unwrapped, columns)
    return Table(name, header, dict(zip(places, columns, strict=True)), numbers, regional, problems)


def _only(lines: Texts, where: Mask) -> Texts:
    """Filters the lines, with no copy of a large file if all are kept."""
    ends = np.flatnonzero(where)[[0, -1]] if where.any() else (0, -1)
    between = where[ends[0] : ends[1] + 1]
    return lines[ends[0] : ends[1] + 1] if between.all() else lines.filter(where)


def _has_decimal_commas(records: Texts, separator: str) -> bool:
    """Looks for decimal commas in every column, since one that the study does not read shows them too."""
    sep, quote = f"\\x{ord(separator):02x}", '"' if separator == "," else '"?'
    number = r"[+-]?(?:0,\d+|[\d.]+,(?:\d\d?|\d{4,}))"
    return bool(holding(records, f"(?:^|{sep}){quote} *{number} *{quote}(?:{sep}|$)").any())


def _unwrapped(cells: Cells) -> Cells:
    """Turns ="007" into 007. Exports write the former so that a spreadsheet keeps the zeros."""
    if not pc.any(pc.starts_with(cells.texts, '="')).as_py():
        return cells
    return Cells(pc.replace_substring_regex(cells.texts, r'^="\s*([^"]*?)\s*"$', r"\1"), cells.stored, cells.rows)


def _lines(path: Path, encoding: str) -> tuple[Texts, str | None]:
    """Returns the file's lines, and the separator if Excel's `sep=;` line gives it."""
    text = _as_utf8(path, encoding)
    if announced := re.match(rb'"?sep=([\t -!#-~])"?[,;\t ]*\n', bytes(text[:_MAX_LINE]), re.IGNORECASE):
        del text[: announced.end() - 1]
    whole = pa.LargeStringArray.from_buffers(1, pa.py_buffer(np.array([0, len(text)], np.int64)), pa.py_buffer(text))
    lines = pc.split_pattern(whole, "\n").flatten()
    _check_length(path.name, pc.max(pc.binary_length(lines)).as_py())
    return lines, announced[1].decode() if announced else None


def _as_utf8(path: Path, encoding: str) -> bytearray:
    """Reads the text piece by piece, since as one string it could take four times the memory."""
    remedy = 'Set `encoding`: "cp1252" for most Windows exports, "utf-16" for Excel\'s Unicode text.'
    text, rows = bytearray(), 0
    try:
        with path.open(encoding=encoding) as file:
            while piece := file.read(_PIECE).encode():
                text += piece
                rows += int(np.count_nonzero(np.frombuffer(piece, np.uint8) == ord("\n")))
                layout.check_size(path.name, rows=rows - TOP_ROWS, so_far=True)
                if len(text) - len(piece) <= 2 * _MAX_LINE < len(text):
                    _check_start(path.name, bytes(text))
    except (UnicodeError, LookupError):
        raise StudyError(Problem(path.name, f"It is not {encoding} text.", remedy)) from None
    del text[: len(codecs.BOM_UTF8) * text.startswith(codecs.BOM_UTF8)]
    del text[len(text) - text.endswith(b"\x1a") :]
    if 0 in text and (0 in text[:32] or b"\0\0" in text):  # one NUL in a note does no harm
        raise StudyError(Problem(path.name, f"It is damaged, or is not {encoding} text.", remedy))
    return text


def _check_start(name: str, text: bytes) -> None:
    """Refuses a large file whose first lines are too long or too wide, before the rest is read."""
    lines = text.split(b"\n", TOP_ROWS)[:TOP_ROWS]
    _check_length(name, max(map(len, lines)))
    for separator in _SEPARATORS.encode():
        layout.check_size(name, columns=median_high(line.count(separator) + 1 for line in lines))


def _check_length(name: str, longest: int) -> None:
    if longest > _MAX_LINE:
        cause = f"It has a line of more than {_MAX_LINE:,} characters."
        raise StudyError(Problem(name, cause, "Export it as a table with one row on each line."))


def _separator(name: str, lines: Texts, source: Place, wanted: Wanted) -> str:
    """Returns the separator under which the first lines show the expected columns."""
    filled = lines.take(np.flatnonzero(~fitting(lines, r'[\s,;|"]*'))[:TOP_ROWS]).to_pylist()
    if not filled:
        return ","

    @cache
    def fit(separator: str) -> tuple[int, ...]:
        rows = [_fields(line, separator) for line in filled]
        width = Counter(map(len, rows)).most_common(1)[0][0]
        layout.check_size(name, columns=width if separator != " " else 0)
        if source.header is not None:
            return width >= len(source.header), width == len(source.header), width > 1
        fits = list(map(wanted.fit, rows))
        naming = [len(row) for row, (named, _) in zip(rows, fits, strict=True) if named]
        return (*max(fits), max(naming)) if naming else (0, width)

    best = max((_ONE_COLUMN, *(each for each in _SEPARATORS if any(each in line for line in filled))), key=fit)
    found = fit(best)
    shows_columns = found[0] and (source.header is not None or found[1] > 1 or found[2] > 1)
    return " " if not shows_columns and fit(" ")[0] > found[0] else best


def _fields(record: str, separator: str) -> list[str]:
    if '"' not in record:
        return record.split() if separator == " " else record.split(separator)
    try:
        return next(csv.reader([record], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # a value longer than the csv module takes
        return record.split(separator)


def _records(name: str, lines: Texts, separator: str) -> tuple[Texts, Ints]:
    """Returns the rows that hold anything, and the line on which each starts."""
    sep = f"\\x{ord(separator):02x}"
    if separator == " ":
        lines = pc.replace_substring_regex(pc.utf8_trim_whitespace(lines), " +", " ")
    numbers = np.arange(1, len(lines) + 1)
    if (quoted := holding(lines, '"')).any():
        if holding(lines, ' "').any():
            lines = pc.replace_substring_regex(lines, f'(^|{sep}) +"', r'\1"')
        lines, numbers = _join_quoted(name, lines, quoted, separator)
    filled = ~fitting(lines, rf'[\s\x{{a0}}"{sep}]*')
    return _only(lines, filled), numbers[filled]


def _join_quoted(name: str, lines: Texts, quoted: Mask, separator: str) -> tuple[Texts, Ints]:
    """Joins the lines of a quoted value. A stray quote would swallow rows, so it is refused."""
    sep = f"\\x{ord(separator):02x}"
    value = f'(?:"{_INSIDE_QUOTES}"(?:[^"{sep}][^{sep}]*)?|[^"{sep}][^{sep}]*|)'
    whole = ~quoted
    whole[quoted] = fitting(_only(lines, quoted), f"{value}(?:{sep}{value})*")
    if whole.all():
        return lines, np.arange(1, len(lines) + 1)
    closes = fitting(lines, f'{_INSIDE_QUOTES}" *(?:{sep}{value})*')
    reopens = fitting(lines, f'{_INSIDE_QUOTES}" *(?:{sep}{value})*{sep}"{_INSIDE_QUOTES}')
    stops = np.flatnonzero(~(fitting(lines, _INSIDE_QUOTES) | reopens))
    starts = np.ones(len(lines), bool)
    for first in np.flatnonzero(~whole):
        if not starts[first]:
            continue
        after = np.searchsorted(stops, first, side="right")
        stray = after == len(stops) or not closes[stops[after]]
        if not stray:
            spanned = lines[first : stops[after] + 1].to_pylist()
            # Two stray quotes can pair up. Then each line between them is as wide as a row.
            width = len(_fields("\n".join(spanned), separator))
            stray = width > 1 and all(line.count(separator) == width - 1 for line in spanned if line)
        if stray:
            cause = f"A quotation mark in {rows_named([int(first) + 1])} is not closed."
            raise StudyError(Problem(name, cause, "Close it or remove it."))
        starts[first + 1 : stops[after] + 1] = False
    offsets = np.append(np.flatnonzero(starts), len(lines))
    return _joined(lines, offsets), offsets[:-1] + 1


def _joined(lines: Texts, offsets: Ints) -> Texts:
    return pc.binary_join(pa.LargeListArray.from_arrays(offsets, lines), pa.scalar("\n", lines.type))


def _widths(records: Texts, quoted: Mask, separator: str) -> Ints:
    sep = f"\\x{ord(separator):02x}"
    counts = side_by_side(lambda some: pc.count_substring(some, separator).to_numpy(), _batches(records))
    widths: Ints = np.concatenate(counts) + 1
    # Only a row with the separator inside quotes needs them taken out.
    plain = f'(?:"[^"{sep}]*"|[^"{sep}]*)'
    inside = quoted.copy()
    inside[quoted] = ~fitting(_only(records, quoted), f"{plain}(?:{sep}{plain})*")
    if inside.any():
        bare = pc.replace_substring_regex(records.filter(inside), f'(^|{sep})"{_INSIDE_QUOTES}"', r"\1")
        widths[inside] = pc.count_substring(bare, separator).to_numpy() + 1
    return widths


def _fit_header(header: list[str], width: int, records: Texts, separator: str) -> tuple[list[str], int]:
    """Allows for separators that trail only the header, or only the data."""
    if width < len(header) and not "".join(header[width:]).strip():
        return header[:width], width
    trailing = rf"(?s:.*)(?:\x{ord(separator):02x} *){{{width - len(header)}}}"
    if 0 < width - len(header) <= 1_000 and fitting(records, trailing).all():
        return header + [""] * (width - len(header)), width
    return header, len(header)


def _columns(records: Texts, separator: str, width: int, places: list[int]) -> list[Any]:
    if not places or not len(records):
        return [texts_of([]) for _ in places]
    names = [str(at) for at in places]
    options = (
        pyarrow.csv.ReadOptions(use_threads=False, block_size=2 * _MAX_LINE, column_names=list(map(str, range(width)))),
        pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(include_columns=names, column_types=dict.fromkeys(names, pa.string())),
    )

    def read(some: Texts) -> Any:
        text = _joined(pa.concat_arrays([some, texts_of([""])]), np.array([0, len(some) + 1]))
        return pyarrow.csv.read_csv(pa.BufferReader(text[0].as_buffer()), *options)

    return list(pa.concat_tables(side_by_side(read, _batches(records))).columns)


def _batches(records: Texts) -> list[Texts]:
    """Cuts the records into batches that are split side by side, and whose copies take little memory."""
    step = max(len(records) * _BATCH // max(records.nbytes, 1), 1)
    return [records[start : start + step] for start in range(0, max(len(records), 1), step)]
