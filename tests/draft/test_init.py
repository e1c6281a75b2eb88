"""`fedstudy init` drafts a study that reads its data, and says what it left out."""

import tomllib

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from fedstudy.data.readers.reader import read_source
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.draft.init.outcome_guess import Asked
from fedstudy.draft.init.table_study import draft_study
from fedstudy.problems import StudyError

ROWS = 240


def cohort(seed=0, **columns):
    """Generated patients, a quarter of whom die."""
    rng = np.random.default_rng(seed)
    made = {
        "age": rng.integers(20, 90, ROWS),
        "creat": rng.uniform(0.4, 3, ROWS).round(2),
        "sex": rng.choice(["male", "female"], ROWS),
        "died": np.resize(["yes", "no", "no", "no"], ROWS),
    }
    return pd.DataFrame(made | columns)


def cycle(*values):
    """Values that say nothing of the label."""
    return np.random.default_rng(1).permutation(np.resize(np.array(values, object), ROWS))


def read_as_drafted(study, folder):
    schema, sites = Schema(**study["data"]), {}
    for name, keys in study.get("sites", {"only": {}}).items():
        keys = study.get("source", {}) | keys
        sites[name] = read_source(schema, Source(**keys | {"path": str(folder / keys["path"])})).parsed
    return sites


@pytest.fixture
def drafted(tmp_path):
    def draft(frame, label="died", **options):
        frame.to_csv(tmp_path / "ward.csv", index=False)
        made = draft_study([tmp_path / "ward.csv"], label, tmp_path / "study.toml", **options)
        study = tomllib.loads(made.text)
        assert len(read_as_drafted(study, tmp_path)["only"].labels) == len(frame)
        return study, made

    return draft


def test_numbers_and_categories(drafted):
    frame = cohort(
        smoker=cycle(1, 0, "1.0", ""),
        stage=cycle("T10", "t2", "T2 ", "T2", "T1", "?"),
        pain=cycle("None", "mild", "NA"),
        status=cycle("married", "single"),
        nodes=cycle(*range(15), "-"),
    )
    study, made = drafted(frame, label="DIED")
    assert study["data"] == {
        "label": "died",
        "classes": ["no", "yes"],
        "columns": {
            "age": {"type": "number", "range": [0, 120]},
            "creat": {"type": "number", "range": [0, 7]},
            "sex": {"type": "category", "levels": ["female", "male"]},
            "smoker": {"type": "category", "levels": [0, 1]},
            "stage": {"type": "category", "levels": ["T1", "T2", "T10"]},
            "pain": {"type": "category", "levels": ["mild", "None"]},
            "status": {"type": "category", "levels": ["married", "single"]},
            "nodes": {"type": "number", "range": [0, 30]},
        },
    }
    assert study["source"]["columns"] == {"stage": {"missing": ["?"]}, "nodes": {"missing": ["-"]}}
    assert study["simulate"] == {"sites": 4, "split": "iid"}
    assert drafted(frame[::-1], label="DIED")[1] == made


def test_a_small_file_gets_fewer_sites(drafted):
    assert drafted(cohort()[:90])[0]["simulate"]["sites"] == 2


@pytest.mark.parametrize(
    ("common", "rare", "classes"),
    [
        ("Yes", "No", ["No", "Yes"]),
        (1, 0, [0, 1]),
        (True, False, ["False", "True"]),
        ("case", "control", ["control", "case"]),
        ("dead", "alive", ["alive", "dead"]),
        ("stable", "relapse", ["stable", "relapse"]),
        ("G3", "G2", ["G2", "G3"]),
    ],
)
def test_the_positive_class_comes_last(drafted, common, rare, classes):
    study, made = drafted(cohort(died=cycle(common, common, common, rare, "unknown")))
    assert study["data"]["classes"] == classes
    assert f'The last class, "{classes[1]}", is the positive one' in made.text


DIED = cohort().died == "yes"
LEFT_OUT = {
    "row": (np.arange(ROWS), "identifier"),
    "chart": (np.arange(ROWS) * 7919 + 10_000_019, "identifier"),
    "ref": ([f"Zed{at // 6:03}" for at in range(ROWS)], "identifier"),
    "surname": (cycle("Zeder", "Zedlitz"), "identifies a person"),
    "history": ([f"Zed said {at} things" for at in range(ROWS)], "free text"),
    "comment": (cycle("ok", "call Zed"), "free text"),
    "seen": (cycle("2024-01-02", "2024-03-04"), "dates"),
    "day": (cycle(*range(20240101, 20240125)), "dates"),
    "unit": ("ICU", "only one value"),
    "spare": ("", "empty"),
    "crp": (cycle(*range(30), "<5"), "starts with < or >"),
    "cells": (cycle(*range(30), "1,234"), "decimals or thousands"),
    "copy": (np.where(DIED, "gone", "home"), "values nearly determine the label"),
    "days": (np.where(DIED, 0, 30) + cycle(*range(29)), "values nearly determine the label"),
    "autopsy": (np.where(DIED, cycle("done", "refused"), ""), "whether it is recorded"),
    "organ": (np.where(DIED, cycle("heart", "nil", "nil"), "nil"), "only one class"),
    "rarely": (cycle(1.5, 2.5, *[""] * 18), "recorded in only 10% of rows"),
}


@pytest.mark.parametrize("name", LEFT_OUT)
def test_what_is_no_fair_feature_is_left_out_with_its_reason(drafted, name):
    values, reason = LEFT_OUT[name]
    study, made = drafted(cohort(**{name: values}))
    assert list(study["data"]["columns"]) == ["age", "creat", "sex"]
    assert f"# {name}: " in made.text
    assert any(remark.startswith(f'Left out "{name}"') and reason in remark for remark in made.remarks)
    assert "Zed" not in made.text + "".join(made.remarks)


def test_one_patient_s_words_are_not_a_level(drafted):
    study, made = drafted(cohort(home=["with Zed", *cycle("alone", "family")[1:]]))
    assert study["data"]["columns"]["home"]["levels"] == ["alone", "family"]
    assert "Zed" not in made.text
    assert any('"home"' in remark and "becomes a gap" in remark for remark in made.remarks)


def test_sentinels_are_gaps(drafted):
    frame = cohort(weight=cycle(*range(50, 99), 999, -99), pulse=cycle(*range(60, 120)))
    study, made = drafted(frame)
    assert study["source"]["columns"] == {"weight": {"missing": ["-99", "999"]}}
    assert any('"weight"' in remark and "Read as a gap" in remark for remark in made.remarks)


def test_a_number_that_is_labelled_as_refused_is_a_gap(tmp_path):
    frame = cohort(income=cycle(*range(20, 70), 77).astype(float))
    pyreadstat.write_sav(
        frame, tmp_path / "ward.sav", variable_value_labels={"income": {20: "20 or less", 77: "Refused"}}
    )
    study = tomllib.loads(draft_study([tmp_path / "ward.sav"], "died", tmp_path / "study.toml").text)
    read = read_as_drafted(study, tmp_path)["only"].features[:, -1]
    np.testing.assert_array_equal(read, frame.income.replace(77, np.nan))


def test_a_repeated_id_is_the_patient(drafted):
    ids = np.arange(ROWS) // 2
    study, _ = drafted(cohort(PatientID=ids, site=np.where(ids < 60, "A", "B")), site_column="site")
    assert study["data"]["patient"] == "PatientID"
    assert study["simulate"] == {"by": "site"}
    assert list(study["data"]["columns"]) == ["age", "creat", "sex"]

    study, made = drafted(cohort(who=ids, site=cycle("A", "B")), site_column="site", patient="who")
    assert study["simulate"] == {"by": "site", "repeated_ids": "different-patients"}
    assert "one-patient" in made.text

    study, made = drafted(cohort(mrn=["", *ids[1:]]))
    assert "patient" not in study["data"]
    assert any("not every row has one" in remark for remark in made.remarks)


def test_hospitals_that_each_count_from_one_keep_their_own_patients(drafted):
    rows = range(len(cohort()))
    study, _ = drafted(cohort(who=[at // 4 for at in rows], site=cycle("A", "B")), site_column="site", patient="who")
    assert study["simulate"]["repeated_ids"] == "different-patients"
    study, _ = drafted(cohort(who=[1, *rows[1:]], site=cycle("A", "B")), site_column="site", patient="who")
    assert study["simulate"]["repeated_ids"] == "one-patient"


def test_a_split_column_is_no_feature(drafted):
    study, made = drafted(cohort(part=cycle("Train", "train", "test")))
    assert "part" not in study["data"]["columns"] and any('split = "part"' in remark for remark in made.remarks)


def test_several_files_are_sites(tmp_path):
    (tmp_path / "data").mkdir()
    paths = [tmp_path / "data" / name for name in ("all.csv", "St. Mary.csv", "st_mary.sav")]
    cohort(0, extra=cycle(1.5, 2.5)).to_csv(paths[0], index=False)
    cohort(1).rename(columns=str.upper).to_csv(paths[1], index=False, sep=";", decimal=",")
    coded = cohort(2, sex=np.resize([1, 2, 2], ROWS)).drop(columns="creat")
    pyreadstat.write_sav(coded, paths[2], variable_value_labels={"sex": {1: "Female", 2: "Male"}})

    study = tomllib.loads(draft_study(paths, "died", tmp_path / "study.toml").text)
    assert study["sites"] == {
        "all_2": {"path": "data/all.csv"},
        "St_Mary": {"path": "data/St. Mary.csv", "decimal": ","},
        "st_mary_2": {"path": "data/st_mary.sav", "columns": {"creat": {"absent": True}}},
    }
    assert "simulate" not in study
    sites = read_as_drafted(study, tmp_path)
    assert sites["St_Mary"].features[:, 1].tolist() == cohort(1).creat.tolist()
    assert sites["st_mary_2"].features[:, 2].tolist() == (coded.sex - 1).tolist()


def test_odd_names_stay_names(drafted):
    kept, dropped = 'a.b "c" \\e \x1b[2J \x7f 😀', "x\n[privacy]\nsecure_sum = true\u2028"
    study, made = drafted(cohort(**{kept: cycle('say "hi"', "back\\slash"), dropped: "same"}))
    assert study["data"]["columns"][kept]["levels"] == ["back\\slash", 'say "hi"']
    assert "privacy" not in study
    assert all(line.isprintable() for line in made.text.split("\n") + made.remarks)


@pytest.mark.parametrize(
    ("frame", "options", "says"),
    [
        (cohort(), {"label": "deid"}, "no such column for --label"),
        (cohort(), {"label": "dies"}, 'Did you mean "died"?'),
        (cohort(row=range(ROWS)), {"label": "row"}, "looks like an id"),
        (cohort(), {"label": "creat", "asked": Asked("class")}, "too many different values for classes"),
        (cohort(), {"label": "creat", "asked": Asked("count")}, "not a whole number"),
        (cohort(died="no"), {}, "only one class"),
        (cohort()[["died"]], {}, "no column but the label"),
        (cohort(), {"site_column": "Died"}, "the same column"),
        (cohort(site="A"), {"site_column": "site"}, "1 different value"),
        (cohort(who=cycle("", "a")), {"patient": "who"}, "no patient id"),
        (cohort(), {"encoding": "klingon"}, "no such encoding"),
    ],
)
def test_bad_input_is_refused(drafted, frame, options, says):
    with pytest.raises(StudyError) as caught:
        drafted(frame, **options)
    assert says in str(caught.value)


def test_the_indomethacin_trial(real_data, tmp_path):
    made = draft_study([real_data / "indo_rct" / "indo_rct.csv"], "outcome", tmp_path / "study.toml", "site")
    study = tomllib.loads(made.text)
    assert {"id", "bleed", "site"}.isdisjoint(study["data"]["columns"])
    assert {"age", "risk", "rx"} <= set(study["data"]["columns"])
    assert np.bincount(read_as_drafted(study, tmp_path)["only"].labels).tolist() == [523, 79]


@pytest.mark.parametrize(
    ("content", "label", "says"),
    [
        (cohort().to_csv(index=False, header=False).encode(), "yes", "no header row"),
        (cohort().to_csv(index=False, header=False).encode(), "died", "no header row"),
        (cohort().to_csv(index=False).replace("\n", "\nyears,mg/dl,,\n", 1).encode(), "died", "units or more names"),
        (cohort(ward="Süd").to_csv(index=False).encode("cp1252"), "died", "Set --encoding"),
        (b'"age,died"\n"61,no"\n"47,yes"\n', "died", "all in one cell"),
    ],
    ids=["a value as the label", "no header", "units", "cp1252", "one column"],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, content, label, says):
    (tmp_path / "ward.csv").write_bytes(content)
    with pytest.raises(StudyError, match=says):
        draft_study([tmp_path / "ward.csv"], label, tmp_path / "study.toml")
