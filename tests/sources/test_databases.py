"""A query gives what the same rows in a file give, writes nothing, and keeps its password to itself."""

import shutil
import tomllib
from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sql
import tomlkit
from databases import PASSWORD, cohort_of, load, parsed_of, refusal, sqlite
from hospitals import Hospitals
from pandas.testing import assert_frame_equal
from studies import COLUMNS, patients, scorable, train, write_study
from typer.testing import CliRunner

import fedstudy
from fedstudy.cli.main import app
from fedstudy.data.readers import database as reading
from fedstudy.data.readers.files import layout
from fedstudy.data.schema import Schema
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.hospital.log import audit
from fedstudy.hospital.log.runs import account
from fedstudy.study.loading.source_file import load_source

SCHEMA = Schema(label="outcome", classes=["no", "yes"], patient="patient", columns=COLUMNS)
EXACT = {"model": {"type": "logistic", "hidden": None}, "methods": {"exact": {}}, "evaluation": {"repeats": 1}}


def test_values_as_a_database_returns_them_give_the_files_fingerprint(database, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BATCH", 7)
    rng, count = np.random.default_rng(0), 40
    starts = [date(2020, 1, 1) + timedelta(int(days)) for days in rng.integers(300, size=count)]
    table = pd.DataFrame(
        {
            "ID": 2**60 + np.arange(count),
            "Dose": [Decimal(int(one)).scaleb(-3) for one in rng.integers(9_000, size=count)],
            "Single": rng.choice([0.1, 70.3, 1234.1, np.nan], count).astype(np.float32),
            "Stage": rng.choice(["I    ", "II   ", None], count),
            "Smoker": pd.array(rng.choice([True, False, None], count), "boolean"),
            "Died": rng.random(count) < 0.5,
            "Start": starts,
            "Seen": pd.to_datetime(starts) + pd.to_timedelta(rng.integers(9_000, size=count), "h"),
        }
    )
    table.to_csv(tmp_path / "data.csv", index=False)
    url, keys = database
    types = {"Dose": sql.Numeric(9, 3), "Single": sql.REAL, "Stage": sql.CHAR(5), "Start": sql.Date}
    load(url, types=types, typed=table[::-1])
    columns = {"dose": {"type": "number"}, "single": {"type": "number", "range": [0.1, 1234.1]}}
    columns |= {"stage": COLUMNS["stage"], "smoker": {"type": "category", "levels": [False, True]}}
    outcome = {"outcome": "survival", "label": "died", "time": {"from": "start", "to": "seen"}}
    schema = Schema.model_validate(outcome | {"classes": [False, True], "patient": "id", "columns": columns})
    query = """-- every row\nSELECT * FROM typed WHERE 'a:b' LIKE '%:b';"""
    ours, theirs = cohort_of(schema, **keys, query=query), cohort_of(schema, path=str(tmp_path / "data.csv"))
    assert len(ours.records) == count and ours.fingerprint() == theirs.fingerprint()
    assert ours.records.features[:, 0].tolist() == list(map(float, table["Dose"]))
    assert set(ours.records.features[:, 1][table["Single"].notna()]) == {0.1, 70.3, 1234.1}
    numbered = Schema.model_validate(schema.model_dump() | {"classes": [0, 1]})
    assert cohort_of(numbered, **keys, query=query).records.labels.tolist() == table["Died"].astype(int).tolist()


def queried(sites, database):
    """Gives each site a query in place of its file, and returns the same sources as changes for a simulation."""
    (url, keys), changes = database, {}
    load(url, cohort=pd.read_csv(sites.folder / "data.csv").sample(frac=1, random_state=0))
    for name in sites.kits:
        source = keys | {"query": f"SELECT * FROM cohort WHERE hospital = '{name}'", "salt": f"the salt of {name}"}
        (sites.folder / f"{name}.toml").write_text(tomlkit.dumps(source))
        changes[f"sites.{name}"] = source
    return changes


@pytest.mark.slow
def test_a_query_gives_the_files_numbers_in_a_simulation_and_at_real_sites(database, tmp_path):
    files, sites = (Hospitals(tmp_path / name, **EXACT) for name in ("files", "queries"))
    changes = queried(sites, database)
    said = disclosure(sites.review("west"))["What will be read"]
    assert said[:2] == [f"Database: {database[1]['url']}", "Query: SELECT * FROM cohort WHERE hospital = 'west'"]
    simulated = train(files.study), train(sites.study, changes=changes)
    for ours, theirs in (simulated, (files.approve().run(), sites.approve().run())):
        assert ours.metrics["value"].notna().sum() > 30
        for name in ("metrics", "coefficients", "cohort"):
            assert_frame_equal(getattr(ours, name), getattr(theirs, name), check_exact=True)
    assert all(line in "\n".join(account(sites.kits["west"], last_run(sites))) for line in said[:2])
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in written if b"w/0rd" in path.read_bytes() or b"w%2F0rd" in path.read_bytes()] == []


def last_run(sites):
    return [entry.run for entry in audit.entries(sites.kits["west"]) if entry.run][-1]


@pytest.mark.slow
def test_a_site_asks_again_for_each_run_and_never_resumes_on_other_rows(database, tmp_path):
    sites = Hospitals(tmp_path, **EXACT)
    queried(sites, database)
    before = sites.approve().plan().summaries[0]
    load(database[0], cohort=pd.read_csv(tmp_path / "data.csv")[:-20])
    sites.restart("west")
    with pytest.raises(fedstudy.StudyError, match="data or opt-outs have changed"):
        sites.plan().deployment.begin([before], "a" * 32)
    assert before.sites["west"].size == 60
    load(database[0], cohort=pd.read_csv(tmp_path / "data.csv")[:-30])
    assert sites.plan().summaries[0].sites["west"].size == 30


WRITES = [
    "DELETE FROM cohort",
    "SELECT 1; COMMIT; DELETE FROM cohort",
    "WITH gone AS (SELECT 1) DELETE FROM cohort RETURNING *",
    "WITH gone AS (DELETE FROM cohort RETURNING *) SELECT * FROM gone",
    "SELECT * INTO copied FROM cohort",
    "SELECT emptied() AS age",
]


def test_a_query_cannot_write_though_its_account_may(database, tmp_path):
    (url, keys), file = database, tmp_path / "source.toml"
    engine = sql.create_engine(load(url, cohort=patients()), poolclass=sql.NullPool)
    if engine.name == "postgresql":
        with engine.begin() as connection:
            body = "DELETE FROM cohort RETURNING 1"
            connection.exec_driver_sql(f"CREATE OR REPLACE FUNCTION emptied() RETURNS int AS '{body}' LANGUAGE sql")
    said = []
    for query in WRITES:
        file.write_text(tomlkit.dumps(keys | {"query": query}))
        said.append(refusal(lambda: parsed_of(SCHEMA, **load_source(file, SCHEMA).model_dump())))
    assert "Start it with SELECT" in said[0] and "several statements" in said[1] and "word INTO" in said[4]
    assert ("read-only transaction" in said[-1]) if engine.name == "postgresql" else ("readonly" in said[2])
    with engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM cohort").scalar() == 260
        assert not sql.inspect(connection).has_table("copied")


def test_a_database_with_no_read_only_mode_is_never_sent_a_word_that_writes():
    said = refusal(parsed_of, SCHEMA, url="unknown://", query="SELECT 1 DELETE FROM cohort COMMIT")
    assert "has the word DELETE" in said
    assert "cannot be opened" in refusal(parsed_of, SCHEMA, url="unknown://", query="SELECT last_update FROM cohort")


@pytest.mark.parametrize(
    "keys",
    [
        {"url": "postgresql://reader:hunter2@server/records"},
        {"url": "postgresql://:hunter2@server/records"},
        {"url": "postgresql://server/records?password=hunter2"},
        {"url": "mssql:///?odbc_connect=PWD%3Dhunter2"},
        {"url": "reader/hunter2@server"},
        {"password_from": "hunter2"},
        {"password": "hunter2"},
    ],
)
def test_a_password_in_a_file_is_refused_and_not_repeated(tmp_path, keys):
    (tmp_path / "source.toml").write_text(tomlkit.dumps(keys))
    assert "hunter2" not in refusal(load_source, tmp_path / "source.toml", SCHEMA)
    ((key, value),) = keys.items()
    study = write_study(tmp_path, vary={f"source.{key}": [value, "sqlite:///a.db"]})
    assert "hunter2" not in refusal(fedstudy.load_study, study)


@pytest.mark.slow
def test_a_failure_quotes_neither_a_password_nor_a_value(server, monkeypatch):
    url, keys = server
    load(url, cohort=patients())
    assert "FEDSTUDY_TEST_PASSWORD is not set" in refusal(parsed_of, SCHEMA, **keys, query="SELECT 1")
    monkeypatch.setenv("FEDSTUDY_TEST_PASSWORD", "hunter2")
    said = refusal(parsed_of, SCHEMA, **keys, query="SELECT 1")
    assert "password authentication failed" in said and "hunter2" not in said
    monkeypatch.setenv("FEDSTUDY_TEST_PASSWORD", PASSWORD)
    said = refusal(parsed_of, SCHEMA, **keys, query="SELECT patient::int FROM cohort")
    assert "22P02" in said and "P00000" not in said
    assert 'column "agee" does not exist' in refusal(parsed_of, SCHEMA, **keys, query="SELECT agee FROM cohort")


def test_an_endless_result_stops_at_the_limit_and_a_wrong_name_is_said(tmp_path, monkeypatch):
    url = sqlite(tmp_path / "a.db", cohort=patients())
    monkeypatch.setattr(layout, "MAX_ROWS", 1_000)
    endless = "WITH RECURSIVE n(age) AS (SELECT 1 UNION ALL SELECT age + 1 FROM n) SELECT * FROM n"
    assert "the limit is 1,000" in refusal(parsed_of, SCHEMA, url=url, query=endless)
    assert "no such table: cohrt" in refusal(parsed_of, SCHEMA, url=url, query="SELECT * FROM cohrt")
    assert "It gives no rows" in refusal(parsed_of, SCHEMA, url=url, query="SELECT * FROM cohort WHERE age < 0")
    assert "There is no file" in refusal(parsed_of, SCHEMA, url=f"{url}x", query="SELECT 1")
    assert not (tmp_path / "a.dbx").exists()


def command(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


@pytest.mark.slow
def test_the_commands_draft_from_a_query_check_it_and_predict_its_rows(tmp_path):
    table, query = scorable(patients()), tmp_path / "query.toml"
    sqlite(tmp_path / "records.db", cohort=table)
    query.write_text('url = "sqlite:///records.db"\nquery = """\nSELECT *\nFROM "cohort"\n"""')
    drafted = tmp_path / "drafts" / "study.toml"
    drafted.parent.mkdir()
    command("init", query, "--label", "outcome", "--site-column", "hospital", "--out", drafted)
    assert tomllib.loads(drafted.read_text())["source"]["url"] == "sqlite:///../records.db"
    assert "No problem found" in command("check", drafted)

    study, source = write_study(tmp_path, table, **EXACT), tmp_path / "source.toml"
    command("harmonise", study, query, "--out", source)
    model = shutil.copytree(train(study).folder / "models/main/exact", tmp_path / "model")
    command("predict", model, "--source", source, "--out", tmp_path / "queried.csv")
    command("predict", model, tmp_path / "data.csv", "--out", tmp_path / "filed.csv")
    assert (tmp_path / "queried.csv").read_bytes() == (tmp_path / "filed.csv").read_bytes()
    # A file takes the query's place, and a study file's query is never run.
    table[:9].to_csv(tmp_path / "few.csv", index=False)
    assert len(fedstudy.load_model(model).predict(tmp_path / "few.csv", source)) == 9
    assert "No records are named" in refusal(fedstudy.load_model(model).predict, source=drafted)
