"""The example package adds a model, a method, a metric and a reader, and is described truly."""

import html
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hospitals import Hospitals
from sklearn.metrics import fbeta_score
from studies import NO_RULES, one, patients, write_study

import fedstudy
from fedstudy import StudyError
from fedstudy.cli.main import app
from fedstudy.hospital.consent.approval_status import studies
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.hospital.log.runs import account
from fedstudy.runner.planning.deployment import Deployment
from fedstudy.runner.planning.plan import plan_deployed

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
STUDY = {
    "model": {"type": "centroids", "hidden": None},
    "training": None,
    "methods": {"exact": {}, "one_shot": {}},
    "evaluation": {"metric": "f2", "repeats": 2},
}
ALLOWED = 'plugins = ["Fedstudy_Example"]'
MODEL = "diagonal linear discriminant analysis with a ridge of 0.01"
METHOD = "one-shot averaging of the sites’ own fits, weighted by their records"


def as_json_lines(table, path):
    path.write_text("".join(f'{{"row": {row.to_json()}}}\n' for _, row in table.iterrows()), encoding="utf-8")
    return {"path": path.name, "reader": "json_lines", "options": {"within": "row"}}


def read_by_plugin(sites, site):
    as_json_lines(patients().query("hospital == @site"), sites.folder / "own.jsonl")
    source = f'path = "own.jsonl"\nreader = "json_lines"\nsalt = "the salt of {site}"\noptions.within = "row"\n'
    (sites.folder / f"{site}.toml").write_text(source)


def test_a_study_of_all_four_gives_the_right_numbers_and_words(tmp_path, start, example):
    start(example)
    table = patients(gaps=0)
    table["part"] = np.resize(["train", "train", "test"], len(table))
    numbers = {name: {"type": "number"} for name in ("age", "dose")}
    changes = {
        "data": {"split": "part", "columns": numbers},
        "source": as_json_lines(table, tmp_path / "data.jsonl"),
        "preprocess": {"scale": "none"},
        "evaluation": {"metric": "f2", "repeats": 1},
        "privacy": NO_RULES,
    }
    results = fedstudy.run(write_study(tmp_path, **(STUDY | changes)), tmp_path / "out")

    tested = table.query("part == 'test' and hospital == 'north'")

    def log_odds(rows):
        groups = rows.groupby("outcome")[list(numbers)]
        variances = ((rows[list(numbers)] - groups.transform("mean")) ** 2).mean() + 0.01
        away = {name: ((tested[list(numbers)] - own.mean()) ** 2 / variances).sum(axis=1) for name, own in groups}
        return np.log(groups.size()["yes"] / groups.size()["no"]) + (away["no"] - away["yes"]) / 2

    trained = table.query("part == 'train'")
    averaged = sum(log_odds(own) * len(own) for _, own in trained.groupby("hospital")) / len(trained)
    for arm, expected in {"exact": log_odds(trained), "one_shot": averaged}.items():
        risks = fedstudy.load_model(results.folder / "models/main" / arm).predict_proba(tested)
        np.testing.assert_allclose(np.log(risks[:, 1] / risks[:, 0]), expected, atol=1e-4)
        f2 = fbeta_score(tested["outcome"] == "yes", expected >= 0, beta=2)
        assert one(results.metrics, method=arm, site="north", metric="f2")["value"] == pytest.approx(f2)

    page = html.unescape(re.sub(r"\s+", " ", (results.folder / "report.html").read_text(encoding="utf-8")))
    for words in (MODEL, METHOD, "each hospital fits the model once", "a missed case weighs four times"):
        assert words in page
    assert 'the method "one_shot" of the plug-in fedstudy-example 1.0' in page
    assert not re.search("federated averaging|neural network|multilayer perceptron|logistic regression was", page)
    record = json.loads((results.folder / "run.json").read_text(encoding="utf-8"))
    parts = {"version": "1.0", "model": ["centroids"], "method": ["one_shot"], "metric": ["f2"]}
    assert record["study"]["variants"]["main"]["plugins"] == {"fedstudy-example": parts}

    start()
    with pytest.raises(StudyError, match=r"plug-in fedstudy-example 1\.0 is needed") as missing:
        fedstudy.load_model(results.folder / "models/main/exact")
    assert "damaged" not in str(missing.value)
    with pytest.raises(StudyError, match=r"plug-in fedstudy-example 1\.0 is needed"):
        app(["report", str(results.folder)], standalone_mode=False)


@pytest.mark.parametrize("part", ["study", "reader"])
def test_a_site_imports_no_plugin_until_its_policy_names_it(tmp_path, start, example, part):
    start(example)
    sites = Hospitals(tmp_path, **(STUDY if part == "study" else {}))
    if part == "reader":
        read_by_plugin(sites, "north")
    with pytest.raises(StudyError, match=r'fedstudy-example 1\.0 is not allowed by .*list "fedstudy-example" under'):
        sites.review("north")
    assert "fedstudy_example" not in sys.modules

    for kit in sites.kits.values():
        (kit / "policy.toml").write_text(ALLOWED)
    study = fedstudy.load_study(sites.approve().study)
    plan_deployed(Deployment(study, sites))

    # The policy holds at once, whatever was approved, and also for a site that starts afresh.
    (sites.kits["north"] / "policy.toml").write_text("")
    with pytest.raises(StudyError, match=r"north refused: its policy does not allow a plug-in.*fedstudy-example"):
        plan_deployed(Deployment(study, sites))
    start(example)
    assert "does not list under plugins" in "".join(studies(sites.kits["north"]))
    assert "fedstudy_example" not in sys.modules


@pytest.mark.slow
def test_the_approval_and_the_log_say_what_runs_and_what_leaves(tmp_path, start, example):
    start(example)
    sites = Hospitals(tmp_path, policy=ALLOWED, **STUDY)
    read_by_plugin(sites, "north")
    text = disclosure(sites.review("north"))
    said = dict(re.findall(r"It runs the (\w+) .* fedstudy-example 1\.0: (.*)\.", "\n".join(text["Plug-ins"])))
    assert (said["model"], said["method"]) == (MODEL, METHOD)
    assert "a missed case weighs" in said["metric"] and "opens only the file" in said["reader"]
    leaves = "\n".join(text["What will leave this site"])
    assert re.search("For one_shot: the slopes and intercepts .* only in a total over 3 sites", leaves)
    assert "About exact: Centroids are fitted from" in leaves and "About one_shot: A site that lacks" in leaves
    assert "json_lines" not in str(disclosure(sites.review("south")))

    real, simulated = sites.approve().run(), fedstudy.run(sites.study, tmp_path / "simulated")
    own = (results.metrics.query("site == 'north' and metric == 'f2'")["value"] for results in (real, simulated))
    np.testing.assert_array_equal(*(found := list(own)))
    assert found[0].notna().sum() == 4
    log = "\n".join(account(sites.kits["north"], ""))
    assert 'It ran the reader "json_lines" of the plug-in fedstudy-example 1.0.' in log
    assert re.search(r"The slopes and intercepts .*\(for one_shot\)\. 1 reply, masked", log)


def test_an_approval_is_for_one_version(tmp_path, start, example, upgraded):
    start(upgraded)
    sites = Hospitals(tmp_path, policy=ALLOWED, **STUDY)
    newer = fedstudy.load_study(sites.study)
    start(example)
    older = fedstudy.load_study(sites.approve().study)
    refusal = r"version of a plug-in.*fedstudy-example, of which it approved 1\.0"

    with pytest.raises(StudyError, match=refusal):
        plan_deployed(Deployment(newer, sites))
    assert "Refused: The hub has 1.1 of the plug-in fedstudy-example, and this site approved 1.0." in sites.told

    start(upgraded)
    for study in (older, newer):
        with pytest.raises(StudyError, match=refusal):
            plan_deployed(Deployment(study, sites))
        assert "the version now installed is 1.1. Approve it again." in sites.told[-1]
    changed = disclosure(sites.review("north"))["What has changed"]
    assert 'plugins.fedstudy-example.version was "1.0", and is now "1.1".' in changed
    plan_deployed(Deployment(newer, sites.approve()))


def failures(tests, *folders):
    """Runs a package's tests as its author would. Returns how many passed, and the names of those that did not."""
    path = os.pathsep.join([*map(str, folders), os.environ.get("PYTHONPATH", "")])
    options = "-q", "-rfE", "--tb=line", "-p", "no:cacheprovider", "--basetemp", folders[-1].with_suffix(".tests")
    done = subprocess.run(
        [sys.executable, "-B", "-m", "pytest", *options, *tests],
        env=os.environ | {"PYTHONPATH": path, "COLUMNS": "300"},
        capture_output=True,
        text=True,
        check=False,
    )
    print(done.stdout, done.stderr)
    passed = re.search(r"(\d+) passed", done.stdout)
    return int(passed[1]) if passed else 0, set(re.findall(r"^(?:FAILED|ERROR) \S*::(\S+)", done.stdout, re.M))


@pytest.mark.slow
def test_it_passes_both_suites(example):
    assert failures([EXAMPLE], example) == (38, set())


FAULTY = """
from typing import ClassVar
import numpy as np
from fedstudy.data.records import Part
from fedstudy.extend import Sums
from fedstudy_example.method import FitOnce, OneShot
from fedstudy_example.model import Centroids

class Idle(Centroids):
    def update(self, state, sums):
        return state | {"done": np.array(True)}

class Leaky(Centroids):
    def summarise(self, state, rows):
        return super().summarise(state, rows) | {"example": rows.features[0] * (rows.sites[0] == 0)}

class Peek(FitOnce):
    def run(self, site):
        highest = [np.nanmax(site.rows(trial, Part.TRAIN).features, axis=0) for trial in self.trials]
        return Sums(arrays={"highest": np.array(highest)})

class Peeking(OneShot):
    tasks: ClassVar = (FitOnce, Peek)

    def fit(self, run):
        task = Peek(arm=run.arm.name, trials=run.trials, preprocessing={})
        run.federation.total(dict.fromkeys(run.sites, task))
        return super().fit(run)
"""
FAULTY_TESTS = """
from fedstudy.testing import Contract, Reconstruction, arms_with

class TestContract(Contract):
    arms = arms_with("idle", "exact") | arms_with("centroids", "exact")

class TestReconstruction(Reconstruction):
    arms = arms_with("leaky", "exact") | arms_with("centroids", "peeking") | arms_with("centroids", "exact")
"""


@pytest.mark.slow
def test_the_suites_catch_a_model_that_does_not_learn_and_a_model_or_method_that_leaks(example, package):
    folder = package("plugin_faulty", FAULTY, models={"idle": "Idle", "leaky": "Leaky"}, methods={"peeking": "Peeking"})
    (folder / "test_faulty.py").write_text(FAULTY_TESTS)
    passed, failed = failures([folder / "test_faulty.py", "-k", "not two and not unguarded"], example, folder)
    assert passed > 5
    assert failed == {
        "test_it_learns[three-exact-idle]",
        "test_the_one_value_of_a_nearly_constant_column_stays[peeking-centroids-guarded]",
        "test_no_patients_own_value_of_an_ordinary_column_leaves[exact-leaky]",
    }


def test_a_site_that_is_upgraded_and_not_restarted_says_so(tmp_path, start, example, upgraded):
    start(upgraded)
    sites = Hospitals(tmp_path, policy=ALLOWED, **STUDY)
    newer = fedstudy.load_study(sites.approve().study)
    start(example)
    fedstudy.load_study(sites.study)
    sys.path[0] = str(upgraded)
    with pytest.raises(StudyError, match="fedstudy-example, for which it must be restarted"):
        plan_deployed(Deployment(newer, sites))
