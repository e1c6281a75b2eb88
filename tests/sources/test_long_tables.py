"""Long tables give each record the value that a loop over its patient's rows gives."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomlkit
from databases import load, parsed_of, refusal
from hospitals import Hospitals
from studies import patients

from fedstudy.data.records import Fault
from fedstudy.data.schema import Schema
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.study.loading.source_file import load_source

NUMBER = {"type": "number", "range": [0, 1_000]}
LEVELS = {"type": "category", "levels": ["neg", "pos"]}
TAKES = ["first", "last", "lowest", "highest", "any"]


def schema_of(**columns):
    return Schema(label="y", classes=[0, 1], patient="id", columns=columns)


def test_each_choice_is_that_of_a_plain_loop_from_a_file_or_a_query(database, tmp_path):
    rng, start = np.random.default_rng(1), pd.Timestamp("2021-03-01")

    def moments(count):
        return start + pd.to_timedelta(rng.integers(20, size=count) * 24 + rng.choice([0, 0, 8, 15], count), "h")

    main = pd.DataFrame({"id": rng.integers(30, size=60), "admitted": moments(60), "y": rng.integers(2, size=60)})
    labs = pd.DataFrame({"mrn": rng.integers(35, size=900), "taken": moments(900), "test": rng.choice([*"AB"], 900)})
    labs["result"] = rng.choice([*range(40), np.nan], 900)

    def timed(moment):
        return moment != moment.normalize()

    def expected(record):
        rows = []
        for row in labs[(labs["mrn"] == record.id) & (labs["test"] == "A")].itertuples():
            days = (record.admitted.date() - row.taken.date()).days
            if 0 < days <= 5 or (not days and timed(row.taken) and row.taken < record.admitted):
                rows.append(row)
        known, found = [row for row in rows if row.result == row.result], []
        for end in (min, max) if known else ():
            day = [row for row in known if row.taken.date() == end(one.taken.date() for one in known)]
            best = end((row.taken for row in day if timed(row.taken)), default=None)
            tied = [row.result for row in day if row.taken == best or not timed(row.taken)]
            found.append((min(tied) + max(tied)) / 2)
        values = [row.result for row in known]
        return [*([*found, min(values), max(values)] if known else [np.nan] * 4), bool(rows)]

    main.to_csv(tmp_path / "main.csv", index=False)
    labs.to_csv(tmp_path / "labs.csv", index=False)
    load(database[0], labs=labs[::-1])
    columns = {take: {"take": take, "look_back": 5, "where": {"test": "A"}} for take in TAKES}
    table = {"patient": "mrn", "date": "taken", "value": "result", "columns": columns}
    wanted = np.array([expected(record) for record in main.itertuples()], dtype=float)
    assert 0.5 < wanted[:, -1].mean() < 1 and (wanted[:, 0] % 1 == 0.5).any()
    for place in ({"path": str(tmp_path / "labs.csv")}, {"query": "SELECT * FROM labs"}):
        source = {"path": str(tmp_path / "main.csv"), "index_date": "admitted", "tables": {"labs": table | place}}
        found = parsed_of(schema_of(**dict.fromkeys(TAKES, NUMBER)), **source, **database[1])
        np.testing.assert_array_equal(found.features, wanted)


def test_the_manuals_example(tmp_path):
    page = (Path(__file__).parents[2] / "docs/how-to/long-tables.md").read_text(encoding="utf-8")
    (tmp_path / "source.toml").write_text(re.findall(r"(?ms)^```toml\n(.*?)^```", page)[0])
    (tmp_path / "admissions.csv").write_text("id,admitted,y\n7,2021-03-10,1\n8,2021-03-10,0\n")
    (tmp_path / "labs.csv").write_text("mrn,taken,test,result,unit\n7,2021-03-01,CREA,2,mg/dL\n8,2021-03-09,UC,none,\n")
    schema = schema_of(creatinine=NUMBER, cultured=LEVELS)
    found = parsed_of(schema, **load_source(tmp_path / "source.toml", schema).model_dump())
    np.testing.assert_array_equal(found.features, [[176.8, 0], [np.nan, 1]])


@pytest.fixture
def joined(tmp_path):
    def read(rows, column=NUMBER, admitted="2021-03-10 12:00", rule=None, table=None, **asked):
        """Returns the one record, whose patient has these rows of a date, a value and a unit."""
        (tmp_path / "main.csv").write_text(f"id,admitted,y\nP1,{admitted},1\n")
        (tmp_path / "labs.csv").write_text("id,taken,result,unit\n" + "".join(f"P1,{row}\n" for row in rows))
        labs = {"path": "labs.csv", "date": "taken", "value": "result", "unit": "unit"} | (table or {})
        labs["columns"] = {"x": {"take": "last", "look_back": 30} | asked}
        source = {"path": "main.csv", "index_date": "admitted", "tables": {"labs": labs}, "columns": {"x": rule or {}}}
        (tmp_path / "source.toml").write_text(tomlkit.dumps(source))
        schema = schema_of(x=column)
        parsed = parsed_of(schema, **load_source(tmp_path / "source.toml", schema).model_dump())
        return Fault(parsed.faults.item()) or np.nan_to_num(parsed.features, nan=-1).item()

    return read


def test_nothing_after_the_index_counts_and_its_own_day_only_when_asked(joined):
    assert joined(["2021-02-08,1,u", "2021-02-07,2,u"], take="first") == 1
    untimed = ["2021-03-09,1,u", "2021-03-10,2,u", "2021-03-11,haemolysed,u"]
    assert (joined(untimed), joined(untimed, same_day=True)) == (1, 2)
    timed = ["2021-03-10 11:59 AM,1,u", "2021-03-10 12:01 PM,2,u"]
    assert (joined(timed), joined(timed, same_day=True), joined(timed, admitted="2021-03-10")) == (1, 1, -1)
    zoned = ["2021-03-10T10:30:00Z,1,u", "2021-03-10T11:30:00Z,2,u"]
    assert joined(zoned, admitted="2021-03-10T12:00+01:00") == 1
    assert "has a time zone" in refusal(joined, zoned)
    assert joined(["2021-03-10,1,11:00", "2021-03-10,2,13:00"], table={"time": "unit", "unit": False}) == 1
    assert joined(["2021-03-09,1,u"], admitted="", take="any") == -1


def test_units_are_converted_and_codes_are_read_before_the_choice(joined):
    rows = ["2021-03-01,1.1,mg/dL", "2021-03-02,90,umol/l", "2021-03-03,999,", "2021-03-04,5000,umol/L"]
    asked = {"take": "highest", "rule": {"missing": [999]}}
    assert joined(rows, units={"mg/dL": 100, "umol/L": 1}, **asked) == 110
    assert "are in “mg/dL” and" in refusal(joined, rows, **asked)
    assert "Give each one's factor" in refusal(joined, rows, units={"mg/dL": 100}, **asked)
    assert joined(rows[3:]) is Fault.OUT_OF_RANGE
    assert "starts with < or >" in refusal(joined, ["2021-03-01,<5,u"])
    assert joined(["2021-03-01,<5,u"], rule={"map": {"<5": 2.5}, "multiply": 2}) == 5
    assert joined(rows[1:2], LEVELS, rule={"cuts": [89]}) == 1


def test_what_cannot_be_decided_is_asked(joined):
    tied = ["2021-03-01,pos,", "2021-03-01,neg,"]
    assert "Different levels tie" in refusal(joined, tied, LEVELS)
    assert (joined(tied, LEVELS, ties="highest"), joined(tied, LEVELS, ties="lowest")) == (1, 0)
    assert "have no order" in refusal(joined, tied, LEVELS, take="highest")
    undated = ["2021-03-01,1,u", ",2,u"]
    assert "no date in row 3" in refusal(joined, undated)
    assert joined(undated, table={"missing": [""]}) == 1
    assert "which part is the day" in refusal(joined, ["01/03/2021,1,u"])
    assert joined(["01/03/2021,1,u"], table={"date_order": "dmy"}) == 1
    assert "None of its ids" in refusal(joined, undated, table={"patient": "unit"})
    assert 'column "when": There is no such' in refusal(joined, undated, table={"date": "when"})


@pytest.mark.slow
def test_a_site_shows_its_long_tables_and_notices_when_one_changes(tmp_path):
    table = patients(gaps=0).assign(admitted="2021-03-10")
    sites = Hospitals(tmp_path, table)
    before = sites.approve().plan().summaries[0]
    labs = table[["patient", "dose"]].assign(taken="2021-03-01")
    labs.to_csv(tmp_path / "labs.csv", index=False)
    keys = {"path": "labs.csv", "date": "taken", "value": "dose", "columns": {"dose": {"take": "last", "look_back": 9}}}
    with (tmp_path / "west.toml").open("a") as source:
        source.write(tomlkit.dumps({"index_date": "admitted", "tables": {"labs": keys}}))
    said = disclosure(sites.review("west"))["What will be read"]
    assert 'From labs, dose: the last "dose", in the 9 days before the index date.' in said
    deployment = sites.approve().plan().deployment
    deployment.begin([before], "a" * 32)
    labs.assign(dose=labs["dose"] + 1).to_csv(tmp_path / "labs.csv", index=False)
    assert "data or opt-outs have changed" in refusal(deployment.begin, [before], "a" * 32)
