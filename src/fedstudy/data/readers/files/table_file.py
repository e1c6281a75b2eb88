"""Reads the wanted columns of a table, in whichever format the hospital keeps it."""

import codecs
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet

from fedstudy.codes import code
from fedstudy.data.cells import Cells, as_text
from fedstudy.data.readers.database import read_query
from fedstudy.data.readers.files import layout, redcap
from fedstudy.data.readers.files.delimited import read_delimited
from fedstudy.data.readers.files.layout import MAX_BYTES, Table, Wanted
from fedstudy.data.readers.files.statistical import STATISTICAL, read_statistical
from fedstudy.data.readers.files.workbooks import read_workbook
from fedstudy.data.source import Place
from fedstudy.problems import Problem, StudyError, nearest

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PARQUET = (".parquet", ".pq")

# Only for saying why a file could not be read.
_SIGNATURES = {
    b"PK\x03\x04": ("a workbook or a zip archive", (".xlsx", ".xlsm", ".xlsb", ".ods")),
    b"\xd0\xcf\x11\xe0": ("an Excel workbook", (".xls", ".xlsx")),
    b"PAR1\x15": ("a Parquet file", _PARQUET),  # with the next byte, since a header may start with the gene PAR1
    b"$FL": ("an SPSS file", (".sav", ".zsav")),
    b"<stata_dta>": ("a Stata file", (".dta",)),
    b"HEADER RECORD*": ("a SAS transport file", (".xpt",)),
    b"\x1f\x8b": ("a compressed file", ()),
    b"%PDF": ("a PDF document", ()),
    b"{\\rtf": ("a rich text document", ()),
    # Many record systems export these under the name .xls.
    **dict.fromkeys([b"<html", b"<HTML", b"<!DOCTYPE", b"<!doctype", b"<table", b"<TABLE"], ("a web page", ())),
    b"<?xml": ("an XML document", ()),
}


def read_table(source: Place, wanted: Wanted) -> Table:
    """Reads a file or the result of a query, with a row for each record."""
    table = read_rows(source, replace(wanted, companions=redcap.companions))
    if table.from_database:
        return redcap.as_records(table, wanted)
    return redcap.as_records(replace(table, problems=table.problems or layout.check_totals(table)), wanted)


def read_rows(source: Place, wanted: Wanted) -> Table:
    """Reads the rows as they stand."""
    if source.query:
        return read_query(source, wanted)
    if source.path is None and source.url:
        raise StudyError(Problem("source.query", "Nothing is asked of the database.", "Add a query, or omop = true."))
    if source.path is None:
        raise StudyError(Problem("source.path", "No data file is named.", "Set `path` to the table."))
    path = Path(source.path)
    suffix = path.suffix.lower()
    try:
        _check_file(path)
        if suffix in _WORKBOOKS:
            return read_workbook(path, source, wanted)
        if suffix in _PARQUET:
            return _read_parquet(path, wanted)
        if suffix in STATISTICAL:
            return read_statistical(path, source, wanted)
        return read_delimited(path, source, wanted)
    except PermissionError:
        remedy = "Close it in other programs, and check that you may read it."
        raise StudyError(Problem(str(path), "It cannot be opened.", remedy)) from None
    except (StudyError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException:
        # Each library fails in its own ways, calamine with a BaseException, and may quote the file's values.
        cause = f"It cannot be read as a {suffix or 'text'} file: it is damaged, or of another format."
        remedy = "Export it again, or correct the end of its name (.csv for text)."
        if suffix in STATISTICAL:
            remedy += " If it is from an old program, set `encoding`."
        raise StudyError(Problem(path.name, cause, remedy)) from None


def frame_table(frame: pd.DataFrame, wanted: Wanted, name: str = "The DataFrame") -> Table:
    return redcap.as_records(_cells_of(frame, wanted, name), wanted)


def read_frame_as_file(frame: pd.DataFrame, wanted: Wanted, name: str) -> Table:
    """Returns what `read_table` would, had the frame been saved as a CSV file."""
    layout.check_size(name, *frame.shape)
    table = _cells_of(frame, wanted, name)
    empty = np.ones(len(frame), dtype=bool)
    for cells in table.columns.values():
        empty &= cells.empty_rows()
    for at in range(frame.shape[1]):
        if empty.any():  # the other columns are read only in the few rows that may be empty
            empty[empty.copy()] = Cells.from_series(frame.iloc[:, at][empty]).empty_rows()
    if empty.all():
        raise StudyError(Problem(name, "It has no rows of data.", "Check how it was filtered."))
    table = table.without(empty) if empty.any() else table
    return redcap.as_records(replace(table, problems=layout.check_totals(table)), wanted)


def _cells_of(frame: pd.DataFrame, wanted: Wanted, name: str) -> Table:
    """A named index counts as a column, unless a column has that name. Rows are counted from 1."""
    if frame.columns.nlevels > 1:
        raise StudyError(Problem(name, "Its columns have several levels of names.", "Give each column one name."))
    header = [as_text(column).strip() for column in frame.columns]
    taken, width = {"", *map(code, header)}, len(header)
    levels = [at for at, level in enumerate(frame.index.names) if code(as_text(level)) not in taken]
    header += [as_text(frame.index.names[at]).strip() for at in levels]
    columns = {
        at: Cells.from_series(
            frame.iloc[:, at] if at < width else frame.index.get_level_values(levels[at - width]).to_series()
        )
        for at in replace(wanted, companions=redcap.companions).places(header)
    }
    return Table(name, header, columns, np.arange(1, len(frame) + 1))


def _check_file(path: Path) -> None:
    if path.is_dir():
        raise StudyError(Problem(str(path), "It is a folder, not a table.", "Set `path` to a file in it."))
    if not path.is_file() and any(re.fullmatch("[A-Za-z]:", part) for part in path.parts[1:]):
        cause = "It is a path on a Windows drive, which this computer does not have."
        raise StudyError(Problem(str(path), cause, "Give the file's path here, or one relative to the study."))
    if not path.is_file():
        others = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
        match = nearest(path.name, set(others) - {path.name})
        remedy = f'Did you mean "{match}"?' if match else "Correct `path`."
        raise StudyError(Problem(str(path), "There is no such file.", remedy))
    if path.stat().st_size > MAX_BYTES:
        cause = f"It is larger than the limit of {MAX_BYTES / 1e9:g} GB."
        raise StudyError(Problem(path.name, cause, "Export only the study's patients and columns."))
    with path.open("rb") as file:
        start = file.read(32)
    if not start:
        raise StudyError(Problem(path.name, "It is empty.", "Export it again, or correct `path`."))
    for signature, (kind, suffixes) in _SIGNATURES.items():
        if start.removeprefix(codecs.BOM_UTF8).startswith(signature) and path.suffix.lower() not in suffixes:
            remedy = f"End its name with {suffixes[0]}." if suffixes else "Give the table itself, as CSV."
            raise StudyError(Problem(path.name, f"It is {kind}, which its name does not say.", remedy))


def _read_parquet(path: Path, wanted: Wanted) -> Table:
    with pyarrow.parquet.ParquetFile(path) as file:
        header, rows = file.schema_arrow.names, file.metadata.num_rows
        places = wanted.places(header)
        layout.check_size(path.name, rows, len(header), rows * len(places))
        if not rows:
            raise layout.no_rows(path.name)
        table = file.read(list(dict.fromkeys(header[at] for at in places)))
    table.validate(full=True)  # so that damaged text is refused here
    read = dict(zip(table.column_names, table.columns, strict=True))
    columns = {at: Cells.from_arrow(read[header[at]]) for at in places}
    return Table(path.name, header, columns, np.arange(1, rows + 1))
