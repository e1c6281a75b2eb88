"""Real databases for tests: SQLite files, and a PostgreSQL server on a Unix socket of its own."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import sqlalchemy as sql

from fedstudy.data.cohort.admission import admit
from fedstudy.data.readers.reader import read_source
from fedstudy.data.source import Source
from fedstudy.problems import StudyError

PASSWORD = "p@ss:w/0rd%41"


def load(url, schema=None, types=None, **tables):
    """Writes each DataFrame as a table, and returns the URL."""
    engine = sql.create_engine(url, poolclass=sql.NullPool)
    with engine.begin() as connection:
        if schema:
            connection.exec_driver_sql(f"CREATE SCHEMA IF NOT EXISTS {schema}")
        for name, frame in tables.items():
            frame.to_sql(name, connection, schema=schema, index=False, if_exists="replace", dtype=types)
    return url


def sqlite(path, **tables):
    return load(f"sqlite:///{path}", **tables)


def parsed_of(schema, **keys):
    return read_source(schema, Source.model_validate(keys)).parsed


def cohort_of(schema, **keys):
    return admit(parsed_of(schema, **keys), schema, Path("data"))


def refusal(action, *arguments, **keys):
    with pytest.raises(StudyError) as caught:
        action(*arguments, **keys)
    return str(caught.value)


@contextmanager
def postgresql():
    """Yields a URL that has the password, for loading tables, and the keys of a source that reads them."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not found:
        pytest.skip("PostgreSQL is not installed")
    # A socket's path must be short, and the server refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        user = {"user": "nobody"} if os.getuid() == 0 else {}
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, **user)

        def run(program, *arguments):
            command = [Path(found).with_name(program), "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, timeout=300, **user)

        run("initdb", "--no-sync", "-U", "owner", "-A", "scram-sha-256", "-E", "UTF8", "--pwfile", "password")
        run("pg_ctl", "start", "-l", "log", "-t", "240", "-o", f"-c listen_addresses='' -c fsync=off -k {folder}")
        try:
            url = f"postgresql+psycopg://owner@/postgres?host={folder}"
            yield sql.make_url(url).set(password=PASSWORD), {"url": url, "password_from": "FEDSTUDY_TEST_PASSWORD"}
        finally:
            run("pg_ctl", "stop", "-m", "immediate")
