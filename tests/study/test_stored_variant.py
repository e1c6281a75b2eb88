"""The settings in run.json give back the variant that was run."""

import json
import zipfile
from pathlib import Path

import pytest
from studies import every_pair, write_study

from fedstudy.problems import StudyError
from fedstudy.results.run_record import read_record
from fedstudy.study.loading.load import load_study
from fedstudy.study.stored_variant import stored_variant

ROOT = Path(__file__).parents[2]


def stored(variant):
    return json.loads(json.dumps(variant.resolved()))


def test_every_method_and_model_comes_back_typed_and_with_the_same_settings(tmp_path):
    changes = {"model": {"hidden": None}, "evaluation": {"repeats": 1, "validation": 0.1, "threshold": 0.3}}
    select = {"method": "fedavg-mlp", "over": {"training.rounds": [1, 2]}}
    (variant,) = load_study(write_study(tmp_path, methods=every_pair(), select=select, **changes)).variants
    again = stored_variant(variant.name, stored(variant))
    assert again.resolved() == variant.resolved()
    assert (again.schema, again.evaluation, again.privacy) == (variant.schema, variant.evaluation, variant.privacy)
    for name, arm in variant.arms.items():
        assert (again.arms[name].method, again.arms[name].model) == (arm.method, arm.model)
    assert again.arms["fedavg-mlp"] == variant.arms["fedavg-mlp"]
    assert list(again.selection.stages[0].candidates) == ["training.rounds=1", "training.rounds=2"]


@pytest.mark.parametrize("name", ["simulated", "real", "selected"])
def test_the_first_releases_settings_come_back(tmp_path, name):
    with zipfile.ZipFile(ROOT / "tests/stored/0.1.0.zip") as archive:
        archive.extract(f"{name}/run.json", tmp_path)
    for key, settings in read_record(tmp_path / name).study["variants"].items():
        variant = stored_variant(key, settings)
        assert variant.privacy.min_count == 1
        assert [arm.method.type for arm in variant.arms.values()] == [
            arm["method"]["type"] for arm in settings["methods"].values()
        ]
        assert bool(variant.selection) == (name == "selected")


def test_damaged_settings_and_a_missing_plugin_are_told_apart(tmp_path):
    settings = stored(load_study(write_study(tmp_path)).variants[0])
    with pytest.raises(StudyError, match="variant main cannot be read"):
        stored_variant("main", settings | {"evaluation": {"repeats": "many"}})
    with pytest.raises(StudyError, match=r'model "lda" of the plug-in acme 2\.1 is needed, and is not installed'):
        stored_variant("main", settings | {"plugins": {"acme": {"version": "2.1", "model": ["lda"]}}})
