"""ONNX Runtime gives what `predict` gives, and refuses the rows that it refuses."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from export.exported import arm, arms, assert_same, awkward, predictions, saved
from images import scan_study, tile_study
from PIL import Image
from plugins.conftest import package, start  # noqa: F401
from studies import patients, train, write_study

from fedstudy import StudyError, load_model
from fedstudy.export.onnx_models import write_onnx
from fedstudy.report.regression.equation import equation_of
from fedstudy.testing.sample_study import OUTCOMES, with_outcome

ARCHIVE = Path(__file__).parents[1] / "predict/models_of_format_1.zip"
with zipfile.ZipFile(ARCHIVE) as _archive:
    OLD = sorted({name.split("/")[0] for name in _archive.namelist()} - {"cnn", "make.py"})


def session_of(model, folder):
    write_onnx(model, folder / "model.onnx")
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(folder / "model.onnx", options)


def run(session, feed):
    return dict(zip([one.name for one in session.get_outputs()], session.run(None, feed), strict=True))


def scored(session, table):
    def column(one):
        own = table[one.name]
        return own.fillna("").to_numpy(object) if one.type == "tensor(string)" else own.to_numpy(float)

    return run(session, {one.name: column(one) for one in session.get_inputs()})


def metadata(session):
    return {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("study", "name"), arms(others=True))
def test_every_model_gives_the_columns_of_predict(study, name, tmp_path):
    model, table = saved(study, name), awkward()
    session, expected = session_of(model, tmp_path), predictions(model, table)
    found = scored(session, table)
    assert list(found) == list(expected) == list(metadata(session)["outputs"])
    assert 1 < expected.select_dtypes(float).iloc[:, 0].isna().sum() < 0.6 * len(table)
    assert_same(found, expected)
    assert_same(scored(session, table[50:51]), expected[50:51])


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    shutil.unpack_archive(ARCHIVE, folder := tmp_path_factory.mktemp("old"))
    return folder


@pytest.mark.parametrize("name", OLD)
def test_a_model_of_format_1_does_too(old, name, tmp_path):
    model, table = load_model(old / name), awkward()
    assert_same(scored(session_of(model, tmp_path), table), predictions(model, table))


def test_the_metadata_says_what_to_give_and_its_limits_are_the_graphs(tmp_path):
    session = session_of(saved("two", "terms"), tmp_path)
    inputs, row = metadata(session)["inputs"], awkward()[45:46]
    assert {"type": "number", "range": [18, 110], "unit": "years", "used": True}.items() <= inputs["age"].items()
    assert inputs["stage"]["levels"] == ["I", "II", "III", "IV"]
    assert "research model" in session.get_modelmeta().description
    highest = inputs["dose"]["accepted"][1]
    doses = pd.concat([row.assign(dose=dose) for dose in (highest - 0.01, highest + 0.01, np.inf)])
    assert np.isnan(scored(session, doses)["p_yes"]).tolist() == [False, True, True]


def test_no_rows_give_no_predictions(tmp_path):
    assert scored(session_of(saved("two", "multiple"), tmp_path), awkward()[:0])["p_yes"].shape == (0,)


def test_a_column_may_have_the_name_of_an_output_or_an_inner_value_or_be_the_exposure(tmp_path):
    table = with_outcome(patients(gaps=0), "count").rename(columns={"age": "rate", "dose": "_0"})
    data = OUTCOMES["count"] | {"columns": {name: {"type": "number"} for name in ("rate", "_0", "years")}}
    keys = {"model": {"type": "poisson", "hidden": None}, "training": None, "evaluation": {"repeats": 1}}
    methods = {"exact": arm("poisson", preprocess={"impute": "none"})}
    model = load_model(
        train(write_study(tmp_path, table, data=data, methods=methods, **keys)).folder / "models/main/exact"
    )
    table.loc[0, "rate"] = np.nan
    found = scored(session_of(model, tmp_path), table)
    assert list(found) == ["rate_", "expected"] and np.isnan(found["rate_"][0])
    assert_same(found, predictions(model, table).rename(columns={"rate": "rate_"}))


PLUGIN = """
from fedstudy.models.regression.families.logistic import Logistic


class Doubled(Logistic):
    type: str = "doubled"

    def logits(self, states, linear):
        return super().logits(states, 2 * linear)
"""


def test_a_plugins_model_is_refused_even_if_it_extends_a_regression(package, start, tmp_path):  # noqa: F811
    start(package("plugin_doubled", PLUGIN, models={"doubled": "Doubled"}))
    keys = {"model": {"type": "doubled", "hidden": None}, "training": None, "evaluation": {"repeats": 1}}
    model = load_model(train(write_study(tmp_path, methods={"exact": {}}, **keys)).folder / "models/main/exact")
    with pytest.raises(StudyError, match=r"plug-in.*fedstudy predict"):
        write_onnx(model, tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists() and equation_of(model) is None


def assert_pictures_agree(model, tiles, folder):
    """Prepares the pictures by the steps in the metadata, with none of fedstudy's code."""
    session, expected = session_of(model, folder), model.predict(tiles)
    side = session.get_inputs()[0].shape[1]
    assert f"{side} × {side} pixels with Pillow's bicubic" in " ".join(metadata(session)["preparation"])
    pictures = [Image.open(tiles / name).convert("RGB").resize((side, side), Image.BICUBIC) for name in expected["id"]]
    assert_same(run(session, {"pixels": np.stack(pictures)}), expected)
    return expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "name", "normalise"),
    [("ensemble", "test_resnet", "network"), ("fedavg", "test_vit", "standard"), ("majority", "test_resnet", "none")],
)
def test_a_network_of_pictures_normalises_them_itself(method, name, normalise, tmp_path):
    study = tile_study(tmp_path, 18, model={"name": name}, methods={method: {}}, preprocess={"normalise": normalise})
    model = load_model(train(study).folder / "models/main" / method)
    expected = assert_pictures_agree(model, tmp_path / "tiles", tmp_path)
    assert (np.ptp(expected["p_blue"]) > 1e-4) == (method != "majority")


@pytest.mark.slow
def test_a_network_of_format_1_does_too(old, tmp_path):
    assert_pictures_agree(load_model(old / "cnn"), old / "cnn/tiles", tmp_path)


@pytest.mark.slow
def test_a_network_of_scans_ignores_what_is_outside_the_mask(tmp_path):
    study = scan_study(tmp_path, 12, preprocess={"spacing": 5, "size": [16, 16, 12]})
    model, manifest = load_model(train(study).folder / "models/main/fedavg"), tmp_path / "phantoms/manifest.csv"
    with model.reading(manifest, None) as reading:
        scans = model.pixels(reading.parsed).batch(slice(None))
    session, expected = session_of(model, tmp_path), model.predict(manifest)
    assert np.isnan(scans).any() and np.ptp(expected["p_high"]) > 1e-4
    assert "16 × 16 × 12 voxels" in " ".join(metadata(session)["preparation"])
    assert_same(run(session, {"pixels": scans}), expected)
