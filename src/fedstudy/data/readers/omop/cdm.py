"""The tables of one site's CDM, in a database or in a folder of Parquet or CSV files.

A study supplies only whole numbers, which are bound as parameters. Every table's and column's name is fedstudy's own.
"""

import csv
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from fedstudy.arrays import Ints
from fedstudy.data.cells import USUAL_GAPS, Cells, fitting
from fedstudy.data.readers.database import BATCH, cells_of, connected
from fedstudy.data.readers.files.layout import Table, check_size
from fedstudy.data.source import Source
from fedstudy.problems import Problem, StudyError, listing

if TYPE_CHECKING:
    from sqlalchemy import Connection

_VOCABULARY = ("concept", "concept_ancestor")
_MOST_BOUND = 900  # Oracle takes 1,000 values in a list, and SQL Server 2,100 in a statement
_PARQUET, _TEXT = (".parquet", ".pq"), (".csv", ".tsv", ".txt")

Among = Mapping[str, Ints]  # by column, the ids that a row must have


def whole_numbers(cells: Cells, where: str) -> Ints:
    """Returns a column of ids, with 0 for a gap. They never pass through a float, which would round a long one."""
    whole = fitting(cells.texts, r"-?\d{1,19}(?:[.,]0{0,2}|\.0{4,})?")
    if not (whole | cells.among(USUAL_GAPS)).all():
        raise StudyError(Problem(where, "It has an id that is no whole number.", "Export the ids with every digit."))
    digits = pc.if_else(whole, pc.replace_substring_regex(cells.texts, r"[.,]0*$", ""), "0")
    ids: Ints = digits.cast(pa.int64()).to_numpy()
    return ids[cells.rows]


class Cdm(ABC):
    @abstractmethod
    def _batches(self, table: str, columns: Sequence[str], among: Among) -> Iterator[dict[str, Cells]]:
        """Yields those of the columns that the table has, for at least the rows that are `among` the ids."""

    def read(self, table: str, columns: Sequence[str], among: Among, optional: Collection[str] = ()) -> Table:
        """Returns the rows that are `among` the ids. An `optional` column that the table lacks is empty."""
        header = list(dict.fromkeys([*among, *columns, *optional]))
        pieces: list[list[Cells]] = [[] for _ in header]
        # Each set is hashed once. Sorting all the persons again for each batch would take their number squared.
        count, known = 0, {name: pd.Index(ids).unique() for name, ids in among.items()}
        for batch in self._batches(table, header, among):
            if lacking := [name for name in header if name not in batch and name not in optional]:
                cause = f"It lacks {listing(lacking)}."
                raise StudyError(Problem(f"OMOP table {table}", cause, "Give a table of version 5.3 or 5.4."))
            ids = {name: whole_numbers(batch[name], f"OMOP table {table}, {name}") for name in among}
            places = np.array([known[name].get_indexer(pd.Index(ids[name])) for name in among])
            rows = np.flatnonzero((places >= 0).all(axis=0))
            count += len(rows)
            check_size(f"What the study needs of the OMOP table {table}", count)
            for own, name in zip(pieces, header, strict=True):
                own.append(batch[name].take(rows) if name in batch else Cells.from_objects([None]).take(0 * rows))
        found = dict(enumerate(map(Cells.join, pieces)))
        return Table(f"OMOP table {table}", header, found, np.arange(1, count + 1))


class _Database(Cdm):
    def __init__(self, connection: "Connection", source: Source) -> None:
        self._connection, self._source = connection, source

    def _batches(self, table: str, columns: Sequence[str], among: Among) -> Iterator[dict[str, Cells]]:
        import sqlalchemy as sql

        schema = (table in _VOCABULARY and self._source.vocabulary_schema) or self._source.cdm_schema
        inspector = sql.inspect(self._connection)
        names = [*inspector.get_table_names(schema), *inspector.get_view_names(schema)]
        held = sql.table(next((name for name in names if name.lower() == table), table), schema=schema)
        nothing = self._connection.execute(sql.select(sql.text("*")).select_from(held).where(sql.false()))
        with nothing:
            spelt = {name.lower(): name for name in nothing.keys() if name.lower() in columns}  # noqa: SIM118
        yield {name: Cells.from_objects([]) for name in spelt}
        query: Any = sql.select(*map(sql.column, spelt.values())).select_from(held)
        # The database filters by the first set of ids, in as many statements as that takes, and by any other short one.
        (first, ids), *others = among.items()
        for name, own in others:
            query = query.where(sql.column(spelt[name]).in_(own.tolist())) if len(own) <= _MOST_BOUND else query
        for start in range(0, len(ids), _MOST_BOUND):
            some = query.where(sql.column(spelt[first]).in_(ids[start : start + _MOST_BOUND].tolist()))
            with self._connection.execute(some, execution_options={"yield_per": BATCH}) as result:
                for batch in result.partitions(BATCH):
                    yield {name: cells_of(row[at] for row in batch) for at, name in enumerate(spelt)}


class _Folder(Cdm):
    def __init__(self, source: Source) -> None:
        self._folder, self._source = Path(str(source.path)), source

    def _batches(self, table: str, columns: Sequence[str], among: Among) -> Iterator[dict[str, Cells]]:
        for file in self._files(table):
            try:
                read = self._parquet if file.suffix.lower() in _PARQUET else self._text
                for batch in read(file, columns):
                    yield {name.strip().lower(): Cells.from_arrow(batch[name]) for name in batch.schema.names}
            except (pa.ArrowException, OSError, UnicodeError, csv.Error):
                # The error's own text may quote a row.
                remedy = "Export it again, with one header row and nothing but data below it; or set `encoding`."
                raise StudyError(Problem(str(file), "It cannot be read as a table.", remedy)) from None

    def _files(self, table: str) -> list[Path]:
        """Returns the table's file, or the parts in its folder."""
        found = [path for path in self._folder.iterdir() if path.stem.lower() == table]
        found = [path for path in found if path.is_dir() or path.suffix.lower() in _PARQUET + _TEXT]
        parts = [part for path in found for part in (sorted(path.rglob("[!._]*")) if path.is_dir() else [path])]
        parts = [part for part in parts if part.is_file() and part.suffix.lower() in _PARQUET + _TEXT]
        if len(found) != 1 or not parts:
            cause = f"It has {'several files' if found[1:] else 'no file'} for the OMOP table {table}."
            raise StudyError(Problem(str(self._folder), cause, f"Keep one, such as {table}.parquet or {table}.csv."))
        return parts

    def _parquet(self, file: Path, columns: Sequence[str]) -> Iterator[Any]:
        with pyarrow.parquet.ParquetFile(file) as opened:
            names = [name for name in opened.schema_arrow.names if name.strip().lower() in columns]
            yield opened.schema_arrow.empty_table().select(names)
            yield from opened.iter_batches(columns=names)

    def _text(self, file: Path, columns: Sequence[str]) -> Iterator[Any]:
        encoding = self._source.encoding or "utf-8"
        with file.open(encoding=encoding, newline="") as text:
            first = text.readline(100_000).removeprefix("\ufeff")
        # The vocabulary comes with tabs and no quoting, whatever the other tables have.
        separator = max(",\t;|" + (self._source.separator or ""), key=first.count)
        quote = '"' if separator != "\t" or '"' in first else False
        header = next(csv.reader([first], delimiter=separator), [])
        names = [name for name in header if name.strip().lower() in columns]
        types = dict.fromkeys(names, pa.string())
        yield pa.schema(types).empty_table()
        with pyarrow.csv.open_csv(
            file,
            pyarrow.csv.ReadOptions(encoding=encoding),
            pyarrow.csv.ParseOptions(
                delimiter=separator, quote_char=quote, newlines_in_values=True, invalid_row_handler=_if_blank
            ),
            pyarrow.csv.ConvertOptions(column_types=types, include_columns=names),
        ) as batches:
            yield from batches


def _if_blank(row: Any) -> str:
    return "error" if row.text.strip() else "skip"


@contextmanager
def opened_cdm(source: Source) -> Iterator[Cdm]:
    if source.query or bool(source.url) == bool(source.path) or (source.path and not Path(source.path).is_dir()):
        raise StudyError(
            Problem("source.omop", "This needs one CDM.", "Give `url`, or a folder as `path`, and no query.")
        )
    if source.path:
        yield _Folder(source)
    else:
        with connected(source) as connection:
            yield _Database(connection, source)
