import re
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from studies import COLUMNS, arm, fedstudy, outcome_of, patients, train, write_study

from fedstudy import StudyError, load_model
from fedstudy.predict.explanation import explanations
from fedstudy.report.explanations import write_explanations


@pytest.fixture(scope="module", params=["onehot", "target"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    table = patients()
    table.loc[:200, "sex"] = "m"
    return train(write_study(folder, table, preprocess={"encode": request.param})).folder / "models/main/fedavg"


def test_rows_are_scored_in_order_and_an_empty_or_impossible_one_is_not(model, tmp_path):
    (tmp_path / "new.csv").write_text(
        "Stage;Sex;age;dose;patient;comment\nIII;m;80,5;2;Z9;\nIII;man;80,5;2;=A1;\nIII;;80,5;2;007;\n;;;;Z1;none\nI;f;30;2;Z9;\n"
    )
    done = fedstudy("predict", model, tmp_path / "new.csv", "--out", tmp_path / "p.csv")
    assert done.returncode == 0 and "No risk for row 3. sex is not f or m." in done.stderr
    assert "Wrote 3 predictions" in done.stdout and "2 more rows with no risk" in done.stdout
    found = pd.read_csv(tmp_path / "p.csv", dtype={"id": str})
    assert list(found) == ["id", "predicted", "p_no", "p_yes", "filled", "reason"]
    assert found["id"].tolist() == ["Z9", "'=A1", "007", "Z1", "Z9"]
    np.testing.assert_allclose(found["p_no"] + found["p_yes"], [1, np.nan, 1, np.nan, 1])
    assert found["p_yes"][0] == found["p_yes"][2] > 0.5 > found["p_yes"][4]
    assert found["predicted"].fillna("").tolist() == ["yes", "", "yes", "", "no"]
    assert found["filled"].fillna("").tolist() == ["", "", "sex = m", "", ""]
    assert found["reason"].notna().tolist() == [False, True, False, True, False]
    assert "no usable value in 4 of the model's 4 columns" in found["reason"][3]


TYPICAL = {"age": 60, "dose": 5, "sex": "f", "stage": "II", "ward": "b", "unit": 7}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`unit` never varies, so no model uses it."""
    columns = COLUMNS | {
        "dose": {"type": "number", "range": [0, 50], "unit": "mg"},
        "ward": {"type": "category", "levels": ["a", "b", "c"]},
        "unit": {"type": "number"},
    }
    table = patients(gaps=0).assign(ward=list("aabc") * 65, unit=7)
    methods = {
        "exact": arm("exact", "logistic"),
        "strict": arm("exact", "logistic") | {"preprocess": {"impute": "none"}},
        "trees": arm("exact") | {"model": {"type": "boosting", "trees": 3}},
    }
    folder = tmp_path_factory.mktemp("triage")
    study = write_study(folder, table, data={"columns": columns}, methods=methods, evaluation={"repeats": 1})
    home = train(study).folder / "models/main"
    return {name: load_model(home / name) for name in methods}


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("exact", {"dose": 600}, "dose is outside 0 to 50 mg."),
        ("trees", {"dose": -1}, "dose is outside 0 to 50 mg."),
        ("exact", {"stage": "IV", "sex": "w"}, "sex is not f or m. stage is not I, II or III."),
        ("exact", {"age": 720}, "age is far from what the model was trained on"),
        ("trees", {"age": 720}, "age is far from what the model was trained on"),
        ("trees", {"age": 1e300}, "age is far from what the model was trained on"),
        ("exact", {"age": None, "dose": None, "ward": "z"}, "3 of the model's 5 columns, and the limit is 2."),
        ("trees", dict.fromkeys(["age", "dose", "sex", "stage", "ward"]), "Too little is recorded"),
        ("strict", {"age": None}, "This model fills no gaps, and there is one in age."),
    ],
)
def test_a_row_gets_no_risk_and_a_reason_and_the_others_keep_theirs(models, name, changes, reason):
    model, rows = models[name], pd.DataFrame([TYPICAL | changes, TYPICAL])
    with pytest.warns(UserWarning, match="No risk for row 1"):
        found, risks, alone = model.predict(rows), model.predict_proba(rows), model.predict_proba(rows[:1])
    assert reason in found["reason"][0] and found["reason"][1] == found["predicted"][0] == found["filled"][0] == ""
    assert np.isnan(risks[0]).all() and np.isnan(alone).all()
    np.testing.assert_allclose(risks[1:], model.predict_proba(rows[1:]))


@pytest.mark.parametrize("name", ["exact", "trees"])
def test_a_rare_but_real_value_gets_its_risk(models, name):
    assert np.isfinite(models[name].predict_proba(pd.DataFrame([TYPICAL | {"age": age} for age in (2, 115)]))).all()


@pytest.mark.filterwarnings("ignore:ward")
def test_typing_in_what_was_filled_in_gives_the_same_risk(models):
    rows = pd.DataFrame([TYPICAL | {"age": None, "ward": "z", "unit": None}])
    (found,) = models["exact"].predict(rows).itertuples()
    age = re.fullmatch(r"age = (\S+); ward = a \(its level is not one of the study's\)", found.filled)[1]
    assert float(age) == pytest.approx(patients(gaps=0)["age"].median(), abs=2)
    assert models["exact"].predict_proba(rows.assign(age=age, ward="a"))[0, 1] == pytest.approx(found.p_yes)
    assert models["trees"].predict(rows.assign(ward="a", unit=7))["filled"][0] == "age taken as missing"


@pytest.mark.parametrize("name", ["exact", "trees"])
def test_explain_gives_no_risk_where_predict_gives_none(models, tmp_path, name):
    rows = pd.DataFrame([TYPICAL | {"dose": 600}, TYPICAL | {"ward": None}, TYPICAL])
    rows.to_csv(tmp_path / "new.csv", index=False)
    table = explanations(models[name], tmp_path / "new.csv", None).table
    each = table.groupby("row").agg({"risk": "max", "baseline": "max", "contribution": "sum", "reason": "max"})
    np.testing.assert_allclose(each["risk"], models[name].predictions(rows, None).table["p_yes"])
    np.testing.assert_allclose(expit(each["baseline"] + each["contribution"]), each["risk"], rtol=1e-5)
    assert table["contribution"].isna().tolist() == [True] * 6 + [False] * 12
    write_explanations(table, outcome_of(), "New", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "This record gets no risk. dose is outside 0 to 50 mg." in page and page.count("The risk of") == 2
    assert ("Filled in: ward = a." in page) == (name == "exact")

    rows[:1].to_csv(tmp_path / "new.csv", index=False)
    assert explanations(models[name], tmp_path / "new.csv", None).table["risk"].isna().all()


def test_a_row_scores_the_same_alone_in_a_frame_and_from_a_hospitals_own_file(model, tmp_path):
    table, loaded = patients(seed=5, gaps=0.02), load_model(model)
    expected = loaded.predict_proba(table)
    assert expected.shape == (260, 2) and loaded.classes == ["no", "yes"]
    np.testing.assert_allclose(loaded.predict_proba(table.iloc[[7]]), expected[[7]], rtol=1e-6)

    own = table.assign(months=table["age"] * 12, sex=table["sex"].map({"f": 0, "m": 1})).drop(columns="age")
    own.to_excel(tmp_path / "own.xlsx", index=False)
    (tmp_path / "source.toml").write_text(
        f'[columns]\nage = {{ from = "months", multiply = {1 / 12} }}\nsex = {{ map = {{ 0 = "f", 1 = "m" }} }}\n'
    )
    np.testing.assert_allclose(
        loaded.predict_proba(tmp_path / "own.xlsx", tmp_path / "source.toml"), expected, rtol=1e-5
    )
    with pytest.raises(StudyError, match="age"):
        loaded.predict_proba(tmp_path / "own.xlsx")


def test_units_converted_in_training_are_not_forgotten_in_silence(tmp_path):
    study = write_study(tmp_path, source={"columns": {"dose": {"multiply": 1000}}})
    loaded = load_model(train(study).folder / "models/main/pooled")
    with pytest.warns(UserWarning, match="converted the units or codes of dose"):
        raw = loaded.predict_proba(patients(gaps=0))
    assert not np.allclose(raw, loaded.predict_proba(patients(gaps=0), source=study))


def test_swapped_codes_are_not_forgotten_in_silence(tmp_path):
    columns = {"stage": {"map": {"I": "III", "III": "I"}}, "sex": {"map": {"w": "f"}}}
    loaded = load_model(train(write_study(tmp_path, source={"columns": columns})).folder / "models/main/pooled")
    with pytest.warns(UserWarning, match=r"codes of stage\. "):
        loaded.predict_proba(patients(gaps=0))


def test_an_empty_row_between_numbered_ones_is_pointed_out(model, tmp_path):
    (tmp_path / "new.csv").write_text("age,dose,sex,stage\n50,1,f,I\n,,,\n60,1,f,I\n")
    found = load_model(model).predictions(tmp_path / "new.csv", None)
    assert found.table["id"].tolist() == [1, 2] and "what follows row 2" in found.notices[0]


def test_a_study_whose_sites_spell_alike_serves_as_the_source_file(model, tmp_path):
    patients(gaps=0).assign(age="?").to_csv(tmp_path / "own.csv", index=False)
    sites = {name: {"path": f"{name}.csv", "columns": {"age": {"missing": ["?"]}}} for name in "ab"}
    assert len(load_model(model).predict_proba(tmp_path / "own.csv", write_study(tmp_path, sites=sites))) == 260
    sites["b"]["decimal"] = ","
    with pytest.raises(StudyError, match="in different ways"):
        load_model(model).predict_proba(tmp_path / "own.csv", write_study(tmp_path, sites=sites))


def test_predictions_replace_only_earlier_predictions(model, tmp_path):
    data = tmp_path / "new.csv"
    patients().drop(columns="patient").to_csv(data, index=False)
    found, before = load_model(model).predictions(data, None), data.read_bytes()
    (tmp_path / "p.csv").write_text("id,predicted,p_no,p_yes\n1,no,0.6,0.4\n")  # as 0.1.0 wrote it
    found.write(tmp_path / "p.csv")
    found.write(tmp_path / "p.csv")
    assert pd.read_csv(tmp_path / "p.csv")["id"].tolist() == list(range(1, 261))
    for taken in (data, tmp_path):
        with pytest.raises(StudyError, match="--out"):
            found.write(taken)
    assert data.read_bytes() == before


def test_a_wrong_or_damaged_model_folder_is_explained(model, tmp_path):
    with pytest.raises(StudyError, match=r"local.north, .*local.south or .*local.west"):
        load_model(model.parent / "local")
    copy = shutil.copytree(model, tmp_path / "copy")
    np.testing.assert_array_equal(*(load_model(folder).predict_proba(patients()) for folder in (copy, model)))
    (copy / "weights.safetensors").write_bytes(b"cut")
    with pytest.raises(StudyError, match="damaged"):
        load_model(copy)
