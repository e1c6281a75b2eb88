"""A plug-in's reader only fetches rows, and gets the recoding and the checks that a file gets."""

import sqlite3
import sys

import numpy as np
import pandas as pd
import pytest
import tomlkit

import fedstudy
from fedstudy.data.readers.reader import read_source, read_unlabelled
from fedstudy.data.records import Fault
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.problems import StudyError

PLUGIN = """
import sqlite3
from contextlib import closing

import pandas as pd

from fedstudy.extend import TableReader


class Sqlite(TableReader):
    table: str
    database: str | None = None

    def fetch(self, path, columns):
        with closing(sqlite3.connect(self.database or path)) as database:
            return pd.read_sql(f"select {', '.join(columns)} from {self.table}", database)
"""
COLUMNS = {"age": {"type": "number", "range": [18, 110]}, "sex": {"type": "category", "levels": ["female", "male"]}}
SCHEMA = Schema(label="died", classes=["no", "yes"], patient="id", columns=COLUMNS)
ROWS = {"id": ["a", "b", "c", "d"], "months": [600, None, 12, 840], "sex": list("wmmw"), "died": [0, 1, 0, 1]}
SPELLING = {
    "age": {"from": "months", "multiply": 1 / 12},
    "sex": {"map": {"w": "female", "m": "male"}},
    "died": {"map": {"0": "no", "1": "yes"}},
}


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Installs a package with a reader of SQLite files, and returns a function that makes sources for it."""
    about = tmp_path / "packages" / "wards_sqlite-1.0.dist-info"
    about.mkdir(parents=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: wards-sqlite\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("[fedstudy.readers]\nwards = wards_sqlite:Sqlite\n")
    (about.parent / "wards_sqlite.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(about.parent)
    database = sqlite3.connect(tmp_path / "wards.db")
    pd.DataFrame(ROWS).to_sql("stays", database)
    pd.DataFrame(ROWS)[:0].to_sql("none", database)
    database.close()
    keys = {"path": str(tmp_path / "wards.db"), "reader": "wards", "options": {"table": "stays"}, "columns": SPELLING}
    yield lambda **changes: Source.model_validate(keys | changes)
    sys.modules.pop("wards_sqlite", None)


def test_its_rows_are_recoded_and_checked_and_opt_outs_are_left_out(source, tmp_path):
    (tmp_path / "out.txt").write_text("d\n")
    parsed = read_source(SCHEMA, source(exclude=str(tmp_path / "out.txt"))).parsed
    np.testing.assert_allclose(parsed.features, [[50, 0], [np.nan, 1], [np.nan, 1]])
    assert parsed.labels.tolist() == [0, 1, 0] and parsed.ids.tolist() == ["a", "b", "c"]
    assert parsed.faults[:, 0].tolist() == [Fault.NONE, Fault.NONE, Fault.OUT_OF_RANGE]


def test_it_reads_new_patients_for_a_prediction(source):
    parsed = read_unlabelled(SCHEMA, source(path=None), source().path).parsed
    assert parsed.ids.tolist() == ROWS["id"] and parsed.features[3].tolist() == [70, 0]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"options": {}}, r"source.options.table.*Field required.*Its keys are table and database"),
        ({"options": {"table": "stays", "password": "hunter2"}}, r"source.options.password"),
        ({"options": {"table": "hunter2"}}, r'wards.db.*The reader "wards" failed with DatabaseError'),
        ({"options": {"table": "none"}}, r"wards.db.*no rows"),
        ({"reader": "ward"}, r'No installed plug-in has a reader called "ward"'),
        ({"reader": None}, r"source.options.table.*set `reader`"),
    ],
)
def test_a_fault_is_named_without_quoting_an_option_or_the_readers_own_error(source, changes, said):
    with pytest.raises(StudyError, match=said) as caught:
        read_source(SCHEMA, source(**changes))
    assert "hunter2" not in str(caught.value)


def test_it_is_refused_for_images(source):
    with pytest.raises(StudyError, match="this study has 2D images"):
        read_source(Schema(kind="image", classes=["no", "yes"]), source())


@pytest.mark.slow
def test_a_study_whose_source_has_no_path_gives_the_results_of_the_same_rows_in_a_file(source, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.integers(30, 90, 300), "sex": rng.choice(["female", "male"], 300)})
    table = table.assign(id=range(300), died=np.where(rng.logistic(60, 10, 300) < table["age"], "yes", "no"))
    table.to_csv(tmp_path / "all.csv", index=False)
    database = sqlite3.connect(tmp_path / "all.db")
    table.to_sql("stays", database)
    database.close()
    study = {
        "name": "Generated patients",
        "data": {"label": "died", "classes": ["no", "yes"], "patient": "id", "columns": COLUMNS},
        "simulate": {"sites": 2},
        "model": {"type": "logistic"},
        "methods": {"exact": {}},
    }
    options, found = {"table": "stays", "database": str(tmp_path / "all.db")}, []
    for at, keys in enumerate([{"path": "all.csv"}, {"reader": "wards", "options": options}]):
        (tmp_path / "study.toml").write_text(tomlkit.dumps(study | {"source": keys}))
        found.append(fedstudy.run(tmp_path / "study.toml", tmp_path / str(at)).metrics)
    pd.testing.assert_frame_equal(*found)
    assert not any(b"all.db" in path.read_bytes() for path in (tmp_path / "1").rglob("*") if path.is_file())
