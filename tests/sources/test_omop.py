"""A cohort from the OMOP data model, on a few generated people and on OHDSI's Eunomia."""

import copy
import re
import tomllib
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sql
import tomlkit
from databases import cohort_of, load, parsed_of, refusal
from hospitals import Hospitals
from studies import one, train, write_study

import fedstudy
from fedstudy.data.readers.omop import cdm
from fedstudy.data.schema import Schema
from fedstudy.hospital.consent.approval_text import disclosure

PAGE = (Path(__file__).parents[2] / "docs/how-to/omop.md").read_text(encoding="utf-8")
GIBLEED = tomllib.loads(re.findall(r"(?ms)^```toml\n(.*?)^```", PAGE)[0])["data"]
NUMBER, INDEX = {"type": "number"}, date(2020, 6, 15)
DATA = {
    "label": "y",
    "classes": ["no", "yes"],
    "patient": "person_id",
    "columns": {"age": NUMBER, "sex": {"type": "category", "levels": ["m", "f"]}, "ulcer": NUMBER, "lab": NUMBER},
    "omop": {
        "index": {"domain": "drug", "concepts": [10]},
        "look_back": 100,
        "outcome": {"domain": "condition", "concepts": [30], "within": 50},
        "age": "age",
        "sex": "sex",
        "columns": {
            "ulcer": {"domain": "condition", "concepts": [20], "without": [22]},
            "lab": {"domain": "measurement", "concepts": [40], "take": "last", "units": {"1": 1, "2": 10}},
        },
    },
}
BIG = 2**60


def generated():
    """Person 1 has the event on the last day, 2 a day later, 3 is lost, 4 dies, and 5 has it after being lost.

    6 was observed too briefly beforehand, 7 has two periods that touch, 8 has no index event, and 9 is nobody.
    """

    def table(columns, *rows):
        frame = pd.DataFrame(rows, columns=columns.split())
        for name in frame.filter(regex="_date$"):
            frame[name] = [INDEX + timedelta(days) for days in frame[name]]
        return frame.assign(person_id=frame["person_id"] + BIG) if "person_id" in frame else frame

    born = [(1, 8507, 1950, 6, 15), (2, 8532, 1950, 6, 16), (3, 0, 1950, None, None)]
    periods = [(1, -100, 50), (2, -900, 900), (3, -900, 49), (4, -900, 20), (5, -900, 9), (6, -99, 900)]
    domains = {10: "Drug", 20: "Condition", 22: "Condition", 30: "Condition", 40: "Measurement"}
    return {
        "person": table(
            "person_id gender_concept_id year_of_birth month_of_birth day_of_birth",
            *born,
            *((person, 8507, 2000, 1, 1) for person in range(4, 9)),
        ),
        "observation_period": table(
            "person_id observation_period_start_date observation_period_end_date", *periods, (7, -200, -5), (7, -4, 70)
        ),
        "drug_exposure": table(
            "person_id drug_concept_id drug_exposure_start_date",
            *((person, 10 + person % 2, 0) for person in (*range(1, 8), 9)),
            *[(1, 10, 30), (1, 11, 0), (8, 12, 0)],
        ),
        "condition_occurrence": table(
            "person_id condition_concept_id condition_start_date",
            *[(1, 30, 50), (2, 30, 51), (2, 30, 0), (5, 30, 10), (7, 30, 1), (7, 30, 9)],
            *[(1, 21, -100), (2, 20, -101), (2, 20, 0), (3, 23, -1), (4, 20, -1), (5, 20, 1)],
        ),
        "measurement": table(
            "person_id measurement_concept_id measurement_date value_as_number unit_concept_id",
            *[(1, 40, -9, 7, 1), (1, 40, -2, 1.1, 2), (1, 40, -1, None, None), (1, 40, 1, 99, 1)],
            *[(2, 40, -3, 4, 1), (2, 40, -3, 6, 1), (3, 40, -3, 4, 77)],
        ),
        "death": table("person_id death_date", (4, 20)),
        "concept": table(
            "concept_id domain_id standard_concept", *((*one, "S") for one in domains.items()), (5, "", "")
        ),
        "concept_ancestor": table(
            "ancestor_concept_id descendant_concept_id", (10, 11), (20, 21), (20, 22), (20, 23), (22, 23)
        ),
    }


def folder_of(folder, tables):
    folder.mkdir(exist_ok=True)
    for name, table in tables.items():
        table.to_parquet(folder / f"{name}.parquet", index=False)
    return {"path": str(folder), "omop": True}


def schema_of(data=DATA, omop=None, **keys):
    return Schema.model_validate(data | keys | {"omop": data["omop"] | (omop or {})})


def test_each_rule_on_generated_people(tmp_path):
    source = folder_of(tmp_path, generated())
    parsed, gap = parsed_of(schema_of(), **source), np.nan
    assert [int(one) - BIG for one in parsed.ids] == [1, 2, 3, 4, 5, 6, 7]
    assert parsed.labels.tolist() == [1, 0, -1, 0, -1, -1, 1]
    assert parsed.unmet.tolist() == [-1, -1, -1, -1, -1, 0, -1]
    wanted = [[70, 69, 69, 20, 20, 20, 20], [0, 1, gap, 0, 0, 0, 0], [1, 0, 0, 1, 0, gap, 0], [11, 5, *[gap] * 5]]
    np.testing.assert_array_equal(parsed.features.T, wanted)

    timed = {"outcome": "survival", "time": "days"}
    for classes, labels in (
        (["censored", "event"], [1, 0, 0, 0, 0, 1]),
        (["censored", "died", "event"], [2, 0, 0, 1, 0, 2]),
    ):
        records = cohort_of(schema_of(**timed, classes=classes), **source).records
        assert (records.labels.tolist(), records.values[:, 0].tolist()) == (labels, [50, 50, 49, 20, 9, 1])
    dying = schema_of(omop={"outcome": {"domain": "death", "within": 50}})
    assert parsed_of(dying, **source).labels.tolist() == [0, 0, -1, 1, -1, -1, 0]


def test_a_database_and_a_folder_of_text_give_what_parquet_gives(database, tmp_path, monkeypatch):
    monkeypatch.setattr(cdm, "_MOST_BOUND", 3)
    tables, (url, keys) = generated(), database
    wanted = cohort_of(schema_of(), **folder_of(tmp_path / "parquet", tables)).fingerprint()
    (tmp_path / "text").mkdir()
    for name, table in tables.items():
        options = {"sep": "\t"} if "concept" in name else {"encoding": "utf-8-sig", "lineterminator": "\r\n"}
        table[::-1].rename(columns=str.upper).to_csv(tmp_path / "text" / f"{name.upper()}.csv", index=False, **options)
    with (tmp_path / "text" / "PERSON.csv").open("a") as person:
        person.write("  \n")
    assert cohort_of(schema_of(), path=str(tmp_path / "text"), omop=True).fingerprint() == wanted

    schemas = {} if "sqlite" in keys["url"][:6] else {"cdm_schema": "cdm", "vocabulary_schema": "words"}
    for name, table in generated().items():
        load(url, schemas.get("vocabulary_schema" if "concept" in name else "cdm_schema"), **{name: table})
    statements = []

    def note(connection, cursor, statement, *more):
        statements.append(statement)

    sql.event.listen(sql.Engine, "before_cursor_execute", note)
    try:
        assert cohort_of(schema_of(), **keys, **schemas, omop=True).fingerprint() == wanted
    finally:
        sql.event.remove(sql.Engine, "before_cursor_execute", note)
    assert any("drug_concept_id IN" in one for one in statements)
    assert not any(re.search(r"\b(10|20|30|40|ulcer|lab)\b", one) for one in statements)


def test_a_fault_of_the_definition_or_of_the_cdm_is_named(tmp_path):
    tables = generated()
    source = folder_of(tmp_path / "cdm", tables)
    for index, cause in (({"concepts": [20]}, "another domain: 20"), ({"concepts": [5]}, "not standard: 5")):
        assert cause in refusal(parsed_of, schema_of(omop={"index": {"domain": "drug"} | index}), **source)
    folder_of(tmp_path / "cdm", {"measurement": pd.concat([tables["measurement"]] * 5)})
    assert "in the units 77" in refusal(parsed_of, schema_of(), **source)
    folder_of(tmp_path / "cdm", {"measurement": tables["measurement"].drop(columns="unit_concept_id")})
    assert "It lacks unit_concept_id" in refusal(parsed_of, schema_of(), **source)
    folder_of(tmp_path / "cdm", tables)
    (tmp_path / "cdm" / "death.parquet").unlink()
    assert "no file for the OMOP table death" in refusal(parsed_of, schema_of(), **source)
    data = DATA | {"columns": DATA["columns"] | {"ulcer": {"type": "category", "levels": ["yes", "no"]}, "bmi": NUMBER}}
    said = refusal(fedstudy.load_study, write_study(tmp_path, data=data))
    assert 'how the column "bmi" is made' in said and 'with "no" first' in said


@pytest.fixture(scope="module")
def eunomia(real_data):
    return {path.stem: pd.read_parquet(path) for path in (real_data / "omop_gibleed").glob("*.parquet")}


@pytest.mark.slow
def test_eunomia_has_the_reference_counts(real_data):
    source = {"path": str(real_data / "omop_gibleed"), "omop": True}

    def counts(**keys):
        cohort = cohort_of(schema_of(GIBLEED, **keys, include=[]), **source)
        return len(cohort.records), int(cohort.records.labels.sum()), {k: n for k, n in cohort.excluded.items() if n}

    assert counts(omop={"observation_periods": False}) == (1_844, 355, {})
    assert counts(outcome="survival", time="days") == (1_800, 355, {"criterion_1": 44})
    # By SQL on the same files, 33 people are observed for under a year after the index date and have no bleed.
    assert counts() == (1_800 - 33, 355, {"criterion_1": 44, "no_label": 33})


@pytest.mark.slow
def test_nothing_from_the_index_date_on_reaches_a_predictor(eunomia, tmp_path):
    data = copy.deepcopy(GIBLEED)
    added = {
        "bled": {"domain": "condition", "concepts": [192671]},
        "treated": {"domain": "drug", "concepts": [1118084]},
    }
    concept = int(eunomia["measurement"]["measurement_concept_id"].mode()[0])
    lab = {"domain": "measurement", "concepts": [concept], "units": {"0": 1}, "look_back": 9_000}
    added |= {take: lab | {"take": take} for take in ("first", "last", "lowest", "highest")}
    data["omop"]["columns"] |= added
    data["columns"] |= dict.fromkeys(added, NUMBER)
    measured = eunomia["measurement"].assign(value_as_number=lambda table: np.arange(len(table)) % 97)
    tables = eunomia | {"measurement": measured}
    whole = parsed_of(schema_of(data), **folder_of(tmp_path / "whole", tables))

    drugs = eunomia["drug_exposure"].query("drug_concept_id == 1118084")
    index = drugs.groupby("person_id")["drug_exposure_start_date"].min()
    dates = {
        "drug_exposure": "drug_exposure_start",
        "condition_occurrence": "condition_start",
        "measurement": "measurement",
    }
    for name, start in dates.items():
        table = tables[name]
        tables[name] = table[pd.to_datetime(table[f"{start}_date"]) < pd.to_datetime(table["person_id"].map(index))]
    earlier = tables["drug_exposure"]
    tables["drug_exposure"] = pd.concat([earlier, drugs])
    cut = parsed_of(schema_of(data), **folder_of(tmp_path / "cut", tables))
    np.testing.assert_array_equal(whole.features, cut.features)
    assert (whole.labels == 1).sum() == 355 and not (cut.labels == 1).any()

    found = pd.DataFrame(whole.features, whole.ids.astype(int), list(data["columns"]))[whole.unmet < 0]
    ulcers = tables["condition_occurrence"].query("condition_concept_id == 4027663")["person_id"]
    assert set(found.index[found["ulcer"] == 1]) == set(ulcers) & set(found.index) and found["ulcer"].sum() > 500
    family = eunomia["concept_ancestor"].query("ancestor_concept_id == 1125315")["descendant_concept_id"]
    taken = earlier[earlier["drug_concept_id"].isin(family)]
    days = pd.to_datetime(taken["person_id"].map(index)) - pd.to_datetime(taken["drug_exposure_start_date"])
    recent = taken[(days.dt.days <= 365) & taken["person_id"].isin(found.index)]
    assert set(found.index[found["paracetamol"] == 1]) == set(recent["person_id"])
    assert recent["drug_concept_id"].nunique() > 1 and found["last"].nunique() > 20 and not found["treated"].any()


@pytest.mark.slow
def test_real_sites_with_a_cdm_each_give_the_simulations_numbers(eunomia, database, tmp_path):
    keys = {"model": {"type": "logistic", "hidden": None}, "methods": {"exact": {}}, "evaluation": {"repeats": 1}}
    sites, changes = Hospitals(tmp_path, data=GIBLEED, **keys), {}
    for at, name in enumerate(sites.kits):
        own = {
            key: table[table["person_id"] % 3 == at] if "person_id" in table else table
            for key, table in eunomia.items()
        }
        changes[f"sites.{name}"] = source = folder_of(tmp_path / name, own) | {"salt": name}
        if name == "west":
            load(database[0], **own)
            source = database[1] | {"omop": True, "salt": name}
        (tmp_path / f"{name}.toml").write_text(tomlkit.dumps(source))
    said = " ".join(disclosure(sites.review("west"))["What will be read"])
    assert "first drug of concept 1118084 (with descendants)" in said and "is at least 365 days" in said
    real, simulated = sites.approve().run(), train(sites.study, changes=changes)
    pd.testing.assert_frame_equal(real.coefficients, simulated.coefficients, rtol=1e-6)
    flow = {
        item: one(real.cohort, site="all", item=item, statistic="records")["value"] for item in ("read", "criterion_1")
    }
    assert flow == {"read": 1_844, "criterion_1": 44}
    model = fedstudy.load_model(simulated.folder / "models/main/exact")
    with pytest.warns(UserWarning):
        predicted = model.predict(source=tmp_path / "west.toml")
        assert len(predicted) > 500 and predicted.equals(model.predict(tmp_path / "west", tmp_path / "north.toml"))
