import shutil

import numpy as np
import pandas as pd
import pytest
from studies import fedstudy, patients, train, write_study

from fedstudy import StudyError, load_model


@pytest.fixture(scope="module", params=["onehot", "target"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    table = patients()
    table.loc[:200, "sex"] = "m"
    return train(write_study(folder, table, preprocess={"encode": request.param})).folder / "models/main/fedavg"


def test_rows_with_gaps_and_unseen_levels_are_scored_in_order(model, tmp_path):
    (tmp_path / "new.csv").write_text(
        "Stage;Sex;age;dose;patient;comment\nIII;m;80,5;2;Z9;\nIII;other;80,5;2;=A1;\nIII;;80,5;2;007;\n;;;;Z1;none\nI;f;30;2;Z9;\n"
    )
    done = fedstudy("predict", model, tmp_path / "new.csv", "--out", tmp_path / "p.csv")
    assert done.returncode == 0 and "sex: outside the study's levels, so treated as missing, in row 3" in done.stderr
    found = pd.read_csv(tmp_path / "p.csv", dtype={"id": str})
    assert list(found) == ["id", "predicted", "p_no", "p_yes"]
    assert found["id"].tolist() == ["Z9", "'=A1", "007", "Z1", "Z9"]
    np.testing.assert_allclose(found["p_no"] + found["p_yes"], 1)
    # A gap and an unseen level both take the commonest level.
    assert found["p_yes"][0] == found["p_yes"][1] == found["p_yes"][2] > 0.5 > found["p_yes"][4]
    assert found["predicted"][[0, 4]].tolist() == ["yes", "no"]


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
