"""Models that commit 925ed46 saved from generated patients, with the risks that it gave. See make.py in the archive."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from consortium import flat
from hospitals import write_sites
from studies import patients, train
from typer.testing import CliRunner

from fedstudy import StudyError, load_model
from fedstudy.cli.main import app
from fedstudy.predict.explanation import explanations
from fedstudy.predict.scrubbing import scrub

ARCHIVE = Path(__file__).with_name("models_of_format_1.zip")
with zipfile.ZipFile(ARCHIVE) as _archive:
    TABLES = sorted({name.split("/")[0] for name in _archive.namelist()} - {"cnn", "make.py"})
OLDEST, YOUNGEST = 104.37, 17.61
NEW = patients({"new": 30}, seed=1, gaps=0.1)


def unpacked(folder):
    shutil.unpack_archive(ARCHIVE, folder)
    return folder


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return unpacked(tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="module")
def scrubbed(tmp_path_factory):
    folder = unpacked(tmp_path_factory.mktemp("scrubbed"))
    assert len(scrub(folder).rewritten) == len(TABLES) + 1
    return folder


def holds(folder, value):
    arrays = (array for file in folder.glob("*.safetensors") for array in safetensors.numpy.load_file(file).values())
    return any(np.isclose(array, value, rtol=1e-6, atol=0).any() for array in arrays if array.dtype.kind == "f")


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", TABLES)
def test_an_old_model_gives_the_risks_that_it_gave(old, name):
    np.testing.assert_allclose(load_model(old / name).predict_proba(NEW), np.loadtxt(old / name / "risks.txt"), 1e-6)


@pytest.mark.slow
def test_an_old_image_model_does_too_before_and_after_scrubbing(old, scrubbed):
    expected = np.log(np.loadtxt(old / "cnn/risks.txt")[:, 1])
    assert np.ptp(expected) > 1
    for folder in (old, scrubbed):
        risks = load_model(folder / "cnn").predict_proba(old / "cnn/tiles")
        np.testing.assert_allclose(np.log(risks[:, 1]), expected, rtol=1e-4)


@pytest.mark.parametrize("name", TABLES)
def test_scrubbing_keeps_risks_classes_and_explanations_and_moves_rows_with_gaps_little(old, scrubbed, name, tmp_path):
    before, after, whole = load_model(old / name), load_model(scrubbed / name), NEW.notna().all(axis=1)
    risks, expected = after.predict_proba(NEW), np.loadtxt(old / name / "risks.txt")
    np.testing.assert_allclose(risks[whole], expected[whole], atol=1e-6)
    np.testing.assert_allclose(risks, expected, atol=0.03)
    NEW[whole].to_csv(tmp_path / "new.csv", index=False)
    was, now = (explanations(model, tmp_path / "new.csv", None).table for model in (before, after))
    assert now["predicted"].tolist() == was["predicted"].tolist()
    np.testing.assert_allclose(now["contribution"], was["contribution"], atol=0.15)
    assert json.loads((scrubbed / name / "model.json").read_text())["format"] == 2


@pytest.mark.parametrize("name", TABLES)
def test_scrubbing_removes_extremes_medians_and_counts(old, scrubbed, name):
    minmax = json.loads((old / name / "model.json").read_text())["preprocess"]["scale"] == "minmax"
    assert holds(old / name, OLDEST) == holds(old / name, YOUNGEST) == minmax
    span, doses = OLDEST - YOUNGEST, patients()["dose"].dropna().sort_values()
    dose = doses.iloc[len(doses) // 2]
    for value in (OLDEST, YOUNGEST, span, 1 / span, YOUNGEST / span, dose, doses.median(), 130):
        assert not holds(scrubbed / name, value), value
    if name == "logistic":
        assert holds(old / name, dose) and holds(old / name, 130)


def test_the_command_says_what_it_did_and_has_nothing_to_do_a_second_time(tmp_path):
    said = CliRunner().invoke(app, ["scrub", str(unpacked(tmp_path))], catch_exceptions=False).stdout
    assert f"{tmp_path / 'multinomial'}: removed its counts, sums, extremes and exact medians." in said
    assert f"{tmp_path / 'trees'}: removed its counts and sums." in said
    for words in ("can move slightly", "a leaf of fewer than 5 patients", "a level that one or two patients have"):
        assert said.count(words) == 1
    before = files(tmp_path)
    said = CliRunner().invoke(app, ["scrub", str(tmp_path)], catch_exceptions=False).stdout
    assert said == f"Rewrote 0 models, and {len(TABLES) + 1} needed nothing.\n" and files(tmp_path) == before


@pytest.mark.parametrize("rewritten", [["base"], ["base", "weights"]])
def test_a_scrub_that_was_cut_short_leaves_a_working_model_and_can_be_finished(old, scrubbed, tmp_path, rewritten):
    folder = shutil.copytree(old / "ensemble", tmp_path / "ensemble")
    for name in rewritten:
        shutil.copy(scrubbed / f"ensemble/{name}.safetensors", folder)
    whole = NEW.dropna()
    np.testing.assert_allclose(*(load_model(one).predict_proba(whole) for one in (folder, old / "ensemble")), atol=1e-6)
    scrub(folder)
    assert files(folder) == files(scrubbed / "ensemble")


def test_a_damaged_model_is_named_and_the_others_are_still_scrubbed(tmp_path):
    (unpacked(tmp_path) / "gaussian/weights.safetensors").write_bytes(b"cut")
    done = scrub(tmp_path)
    assert [problem.where for problem in done.problems] == [str(tmp_path / "gaussian")]
    assert len(done.rewritten) == len(TABLES)
    with pytest.raises(StudyError, match="no saved model here"):
        scrub(tmp_path / "cnn/tiles")


def test_a_site_joins_an_old_ensemble_which_hands_on_no_extreme(old, scrubbed, tmp_path):
    table = patients()
    table.loc[[0, 1, 2], "age"], table.loc[[3, 4, 5], "age"] = OLDEST, YOUNGEST
    study = write_sites(
        tmp_path,
        table,
        methods={"ensemble": {"extends": str(old / "ensemble")}},
        preprocess={"scale": "minmax"},
        training={"class_weights": True},
        evaluation={"repeats": 1, "validation": 0.25},
    )
    results = train(study)
    home = results.folder / "models/main/ensemble"
    assert set(results.history["site"]) == {"west"} and not holds(home, YOUNGEST)
    before, after = (load_model(folder).predictor.copies for folder in (scrubbed / "ensemble", home))
    assert len(after) == 3 and all((flat(a) == flat(b)).all() for a, b in zip(before, after[:2], strict=True))
