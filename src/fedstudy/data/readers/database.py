"""Reads from a database through SQLAlchemy, in one read-only transaction that is always rolled back."""

import os
import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedstudy.data.cells import Cells, as_text
from fedstudy.data.database_keys import sqlite_file
from fedstudy.data.readers.files.layout import Table, Wanted, check_size
from fedstudy.data.source import Place
from fedstudy.problems import Problem, StudyError

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine

BATCH = 20_000  # rows

_NAME = "The query"
_READ_ONLY = {
    "postgresql": "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",
    "mysql": "START TRANSACTION READ ONLY",
    "mariadb": "START TRANSACTION READ ONLY",
    "oracle": "SET TRANSACTION READ ONLY",
    "sqlite": "BEGIN",  # its file is opened read-only
}
# SQL Server, for one, has no read-only transaction, and needs no semicolon between statements.
_WRITES = re.compile(
    r"(?<![a-z_])(insert|update|delete|merge|create|alter|drop|truncate|grant|revoke|deny|exec|execute|call|commit"
    r"|rollback|dbcc|backup|restore|kill|shutdown)\b",
    re.IGNORECASE,
)
_OF_THE_QUERY = re.compile(
    r"no such (table|column|function)|near .*syntax error|ambiguous column|file is not a database|attempt to write"
)


def read_query(place: Place, wanted: Wanted) -> Table:
    """Returns what `read_rows` would, had the result been saved as a CSV file."""
    assert place.query
    if place.path or not place.url:
        cause = "A query needs `url`, and takes the place of `path`."
        raise StudyError(Problem("source.query", cause, "Give `url` and `query`, or `path` alone."))
    if re.split("[+:]", place.url)[0] not in _READ_ONLY and (word := _WRITES.search(place.query)):
        cause = f"This database has no read-only transaction, and the query has the word {word[0].upper()}."
        raise StudyError(Problem("source.query", cause, "Remove it, or select from a view."))
    with connected(place) as connection:
        # As the driver's own text with no parameters, a % or a colon in it stays as it was typed.
        result = connection.exec_driver_sql(place.query, execution_options={"no_parameters": True, "yield_per": BATCH})
        with result:
            header = [str(name).strip() for name in result.keys()]  # noqa: SIM118
            pieces: dict[int, list[Cells]] = {at: [] for at in wanted.places(header)}
            count, lines = 0, []
            for batch in result.partitions(BATCH):
                check_size(_NAME, count + len(batch), len(header), (count + len(batch)) * len(pieces))
                filled = [at for at, row in enumerate(batch) if any(as_text(value).strip() for value in row)]
                for at, own in pieces.items():
                    own.append(cells_of(batch[row][at] for row in filled))
                lines.append(np.array(filled, dtype=np.int64) + count + 1)
                count += len(batch)
    if not sum(map(len, lines)):
        raise StudyError(Problem(_NAME, "It gives no rows.", "Check its conditions, and what this account may see."))
    columns = {at: Cells.join(own) for at, own in pieces.items()}
    return Table(_NAME, header, columns, np.concatenate(lines), from_database=True)


def cells_of(values: Iterable[object]) -> Cells:
    return Cells.from_objects(map(_as_entered, values))


def _as_entered(value: object) -> object:
    """Many drivers widen a single-precision 0.1 to 0.10000000149011612, which would fall beyond a bound of 0.1."""
    if type(value) is float and abs(value) < 1e7 and float(f"{value:.12g}") != value == float(np.float32(value)):
        return float(str(np.float32(value)))
    return bytes(value) if isinstance(value, memoryview) else value


@contextmanager
def connected(place: Place) -> Iterator["Connection"]:
    """Gives a connection that cannot write. Any failure becomes a StudyError with no password or value in it."""
    if not find_spec("sqlalchemy"):
        remedy = 'In the checkout, run: pip install ".[database]"'
        raise StudyError(Problem("source.url", "A database needs the extra `database`.", remedy))
    password, connection = _password(place), None
    try:
        with _engine(str(place.url), password).connect() as connection:
            try:
                if statement := _READ_ONLY.get(connection.dialect.name):
                    connection.exec_driver_sql(statement)
                yield connection
            finally:
                connection.rollback()
    except (StudyError, MemoryError):
        raise
    except Exception as error:
        cause: Any = getattr(error, "orig", None) or error
        raise StudyError(_unreachable(cause, password) if connection is None else _failed(cause)) from None


def _password(place: Place) -> str | None:
    if place.password_from and not os.environ.get(place.password_from):
        cause = f"The environment variable {place.password_from} is not set."
        raise StudyError(Problem("source.password_from", cause, "Set it for this command, and for the site's service."))
    return os.environ[place.password_from] if place.password_from else None


def _engine(url: str, password: str | None) -> "Engine":
    from sqlalchemy import NullPool, create_engine, make_url

    if url.startswith("sqlite"):
        if not (file := Path(sqlite_file(url) or "")).is_file():
            raise StudyError(Problem("source.url", f"There is no file {file}.", 'Write it as "sqlite:///FILE".'))
        address = f"{file.absolute().as_uri()}?mode=ro"
        return create_engine("sqlite://", creator=lambda: sqlite3.connect(address, uri=True), poolclass=NullPool)
    return create_engine(make_url(url).set(password=password), poolclass=NullPool, hide_parameters=True)


def _unreachable(error: Exception, password: str | None) -> Problem:
    if isinstance(error, ImportError):
        return Problem("source.url", f"Its driver, {error.name}, is not installed.", "Install it with pip.")
    said = "" if password and password in str(error) else _first_line(error)
    cause = f"The database cannot be opened: {said or type(error).__name__}."
    return Problem("source.url", cause, "Check `url` and `password_from`, and that the server accepts this machine.")


def _failed(error: Exception) -> Problem:
    """A fault in a value is reported with that value, so only faults in the query's own text are quoted."""
    state = str(getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or "")
    if state.startswith(("42", "25", "0A")) or (isinstance(error, sqlite3.Error) and _OF_THE_QUERY.match(str(error))):
        return Problem(_NAME, f"The database refuses it: {_first_line(error)}.", "Mend it, or this account's rights.")
    codes: Sequence[object] = [state, *(one for one in error.args[:1] if isinstance(one, int))]
    cause = f"It failed with {' '.join(map(str, filter(None, [type(error).__name__, *codes])))}."
    return Problem(_NAME, cause, "Run it in your database's own program, whose message may quote a patient's values.")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(". ")
