"""The documented commands and settings do what their pages say. tests/docs/ checks the reference and the site."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from images import TINY, scan_study, tile_study
from private import accountant, private_study
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from studies import fedstudy, one, patients, rows, train, write_study

import fedstudy as package
from fedstudy.draft.demo.generated import write_phantoms, write_tiles
from fedstudy.privacy.budget import DifferentialPrivacy

ROOT = Path(__file__).parent.parent
ADMISSIONS = pd.read_csv(ROOT / "examples" / "data" / "admissions.csv")


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text(page), re.DOTALL)


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    return tmp_path


def follow(page, checkout):
    """Runs a page's commands and programs. Returns what the programs print."""
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("fedstudy "):
            done = fedstudy(*shlex.split(line, comments=True)[1:], cwd=checkout)
            assert done.returncode == 0, f"{line}\n{done.stderr}"
    commands = ([sys.executable, "-c", program] for program in blocks(page, "python"))
    return "".join(subprocess.check_output(command, cwd=checkout, text=True) for command in commands)


def aurocs(results, site="mean"):
    return rows(results.summary, site=site, metric="auroc").set_index("method")["mean"]


def reported(folder):
    """The folder's results, once its report is seen to give each arm's AUROC."""
    results, page = package.load_results(folder), (folder / "report.html").read_text(encoding="utf-8")
    assert [name for name, auroc in aurocs(results).items() if f"{auroc:.3f}" not in page] == []
    return results


def regression(new=ADMISSIONS, columns=slice("age", "diabetes")):
    """The risks that scikit-learn's logistic regression on all admissions gives."""
    inputs = pd.get_dummies(pd.concat([ADMISSIONS.loc[:, columns], new.loc[:, columns]]), dtype=float)
    inputs = ((inputs - inputs.mean()) / inputs.std()).fillna(0).to_numpy()
    fit = LogisticRegression().fit(inputs[: len(ADMISSIONS)], ADMISSIONS["readmitted"])
    return fit.predict_proba(inputs[len(ADMISSIONS) :])[:, 1]


def assert_the_drafted_study_ran(results):
    """Four hospitals, five arms and 20 splits, with the AUROC that these patients allow."""
    scores = rows(results.metrics, method="fedavg", metric="auroc").query("site not in ['mean', 'all']")
    assert scores["site"].value_counts().to_dict() == dict.fromkeys(ADMISSIONS["hospital"], 20)
    found, best = aurocs(results), roc_auc_score(ADMISSIONS["readmitted"], regression())
    assert found.index.tolist() == ["local", "pooled", "exact", "fedavg", "trees"]
    assert found[["exact", "fedavg"]].tolist() == pytest.approx([best, best], abs=0.04) and found["trees"] > 0.75
    assert 0.7 < found["local"] < found["exact"] == pytest.approx(found["pooled"], abs=1e-4)


def assert_the_demo_helps_its_smallest_hospital(results):
    """The README quotes these figures."""
    assert aurocs(results).index.tolist() == ["local", "pooled", "fedavg"] and (aurocs(results) > 0.75).all()
    assert aurocs(results, "island")[["local", "fedavg"]].tolist() == pytest.approx([0.61, 0.77], abs=0.01)
    assert one(results.comparisons, site="island", method="fedavg", reference="local")["verdict"] == "better"


def test_the_readmes_commands_train_models_that_learn(checkout):
    follow("README.md", checkout)
    assert_the_demo_helps_its_smallest_hospital(reported(checkout / "fedstudy-demo"))
    assert package.load_study(checkout / "fedstudy-demo/study.toml").name.startswith("Death after intensive care")
    assert_the_drafted_study_ran(reported(checkout / "results"))


@pytest.mark.slow
def test_the_tutorial_gives_what_it_says(checkout):
    printed = follow("docs/tutorials/first-study.md", checkout)
    assert_the_drafted_study_ran(reported(checkout / "results"))

    island = reported(checkout / "results-island")
    assert "island" not in set(island.history["site"]) and aurocs(island, "island")[["transfer", "fedavg"]].min() > 0.75
    new = pd.read_csv(checkout / "examples/data/new_patients.csv")
    risks = pd.read_csv(checkout / "predictions.csv")["p_yes"]
    assert np.corrcoef(risks, regression(new))[0, 1] > 0.8 and np.abs(risks - regression(new)).mean() < 0.08

    explained = pd.read_csv(checkout / "explanations/explanations.csv").groupby("row")
    np.testing.assert_allclose(expit(explained["baseline"].first() + explained["contribution"].sum()), risks, atol=1e-4)
    assert "ejection_fraction" in (checkout / "explanations/explanations.html").read_text(encoding="utf-8")

    # The hospital with its own columns, codes and units does as well as it does in the common file.
    own_files = reported(checkout / "results-python")
    lakeside = ADMISSIONS["hospital"] == "lakeside"
    expected = roc_auc_score(ADMISSIONS["readmitted"][lakeside], regression()[lakeside])
    assert aurocs(own_files, "lakeside")["fedavg"] == pytest.approx(expected, abs=0.08)
    assert str(package.load_model(checkout / "results-python/models/main/fedavg").predict_proba(new)) in printed


@pytest.mark.slow
def test_the_guides_commands_and_programs_do_what_they_say(checkout):
    follow("docs/how-to/draft-a-study.md", checkout)
    package.run(checkout / "study.toml", checkout / "results", changes={"evaluation.repeats": 2})
    follow("docs/how-to/predict.md", checkout)
    assert list(pd.read_csv(checkout / "predictions.csv")) == ["id", "predicted", "p_no", "p_yes", "filled", "reason"]
    assert "auroc" in follow("docs/reference/result-tables.md", checkout)
    follow("docs/how-to/harmonise.md", checkout)
    assert "DECIDE" in (checkout / "source.toml").read_text(encoding="utf-8")

    printed = follow("docs/how-to/python.md", checkout)
    assert "How good is the model?" in printed and (checkout / "calibration.pdf").exists()
    assert "Stopping in" in printed and "Resumed into" in printed
    assert (checkout / "watched/metrics.csv").read_bytes() == (checkout / "quick/metrics.csv").read_bytes()
    assert '"Readmission" can be run' in printed and aurocs(package.load_results(checkout / "framed"))["exact"] > 0.6

    auroc, results = follow("docs/how-to/test-predictions.md", checkout), package.load_results(checkout / "tested")
    expected = one(results.metrics, site="city", method="fedavg", repeat=0, metric="auroc")["value"]
    assert float(auroc) == pytest.approx(expected)


@pytest.mark.slow
def test_the_plugin_pages_package_installs_and_its_metric_is_right(checkout, monkeypatch):
    page, package_folder = "docs/how-to/write-a-plugin.md", checkout / "acme"
    package_folder.mkdir()
    (package_folder / "acme.py").write_text(blocks(page, "python")[0], encoding="utf-8")
    (package_folder / "pyproject.toml").write_text(blocks(page, "toml")[0], encoding="utf-8")
    options = "--quiet", "--no-index", "--no-build-isolation", "--target", checkout / "installed"
    subprocess.run([sys.executable, "-m", "pip", "install", *options, package_folder], check=True)
    monkeypatch.setenv("PYTHONPATH", str(checkout / "installed"), prepend=os.pathsep)
    follow(page, checkout)

    # Of the records that were called controls, the share that are, from the mean confusion matrix.
    tables = {name: pd.read_csv(checkout / f"with-npv/{name}.csv") for name in ("summary", "confusion", "comparisons")}
    cleared = rows(tables["confusion"], method="fedavg", site="all", part="test", predicted="no").set_index("true")
    found = one(tables["summary"], method="fedavg", site="all", metric="npv")["mean"]
    assert found == pytest.approx(cleared["count"]["no"] / cleared["count"].sum(), abs=0.005)
    assert set(tables["comparisons"]["metric"]) == {"npv"}


def example(page, at=0):
    return tomllib.loads(blocks(f"docs/{page}.md", "toml")[at])


def test_the_pictures_pages_settings_build_the_network_and_explanations_that_they_name(tmp_path):
    study = tile_study(tmp_path, 0, simulate={"sites": 3})
    settings = {"model": example("reference/pictures")["model"]} | example("explanation/heat-maps")
    (variant,) = package.load_study(study, settings).variants
    shapes = variant.arms["fedavg"].model.model_copy(update={"weights": "random"}).shapes(32, 1)
    assert (shapes["backbone.layer4.2.conv3.weight"], shapes["head.dense0.weight"][0]) == ((2048, 512, 1, 1), 1024)
    assert variant.arms["fedavg"].model.dropout == 0.2
    assert (variant.explain.methods, variant.explain.examples) == (["gradcam", "hirescam", "lime"], 2)


def test_the_scenarios_pages_variants_skew_the_labels_and_shift_the_scanners(tmp_path):
    study = scan_study(tmp_path, 0, simulate={"sites": 3})
    variants = package.load_study(study, example("how-to/scenarios")).variants
    skewed, shifted = (variant.origin.simulate for variant in variants)
    assert (skewed.split, skewed.ks, not skewed.histogram_shift) == ("label-skew", 0.4, True)
    assert (shifted.split, shifted.histogram_shift) == ("iid", [0, 10, 5])


def validating_study(folder, changes):
    evaluation = {"repeats": 1, "validation": 0.2}
    return write_study(
        folder, **{"model": {"hidden": [8, 4]}, "methods": {"fedprox": {}}} | changes, evaluation=evaluation
    )


def test_the_selection_pages_stages_each_choose_their_best_candidate(tmp_path):
    tried = train(validating_study(tmp_path, example("how-to/select-settings"))).selection
    assert tried.groupby(["stage", "method"]).size().to_dict() == {(1, "pooled"): 4, (2, "fedprox"): 2}
    assert tried.query("stage == 1")["validation"].nunique() > 1
    best = tried.groupby("stage")["validation"].max().tolist()
    assert tried.query("chosen == 1")["validation"].tolist() == best and min(best) > 0.7


def test_the_ensemble_pages_copies_vote_by_their_scores_and_a_new_site_joins(tmp_path):
    results = train(validating_study(tmp_path, example("how-to/ensemble")), tmp_path / "results")
    votes = rows(results.ensemble, site="north")
    np.testing.assert_allclose(votes["weight"], votes["score"] / votes["score"].sum())
    assert len(votes) == 3 and aurocs(results)["ensemble"] > 0.7

    table = pd.concat([patients(), patients({"east": 70}, seed=1).assign(patient=lambda new: "E" + new["patient"])])
    joined = train(validating_study(tmp_path, example("how-to/ensemble", 1) | {"table": table}))
    assert set(joined.ensemble["copy"]) == set(table["hospital"])


@pytest.mark.slow
def test_the_demo_learns_and_can_be_run_again(tmp_path):
    assert [fedstudy("demo", "table", "--out", tmp_path).returncode for _ in range(2)] == [0, 0]
    assert_the_demo_helps_its_smallest_hospital(package.load_results(tmp_path))


@pytest.mark.parametrize(("name", "changes"), [("registry", {"evaluation.repeats": 4}), ("scenarios", {})])
@pytest.mark.slow
def test_the_other_examples_learn(tmp_path, name, changes):
    results = package.run(package.load_study(ROOT / "examples" / f"{name}.toml", changes), tmp_path)
    assert rows(results.summary, method="fedavg", site="mean", metric="auroc")["mean"].min() > 0.7


@pytest.mark.slow
def test_the_cohorts_example_learns_the_generated_risk_factors(tmp_path):
    results = train(ROOT / "examples" / "cohorts.toml", tmp_path, {"evaluation.seeds": 1})
    assert rows(results.summary, method="exact_logistic", site="mean", metric="auroc")["mean"].item() > 0.7
    # Of the columns, only sex has no part in the generated outcome.
    assert rows(results.importance, method="exact_logistic", kind="shap")["feature"].iloc[-1] == "sex"


@pytest.mark.parametrize("name", ["cells", "tissue", "scans"])
def test_the_published_imaging_protocols_are_sound_studies(tmp_path, name):
    whole = re.sub(r"(?m)^# (?=\[\[select|method|over)", "", text(f"examples/{name}.toml"))
    (tmp_path / "study.toml").write_text(whole, encoding="utf-8")
    variants = package.load_study(tmp_path / "study.toml").variants
    stages = {len(variant.selection.stages) if variant.selection else 0 for variant in variants}
    assert (len(variants), stages) == {"cells": (3, {0}), "tissue": (1, {1}), "scans": (3, {6})}[name]


@pytest.mark.parametrize("name", ["cells_frozen", "scans_frozen"])
def test_the_examples_with_a_frozen_network_are_sound_studies(name):
    (variant,) = package.load_study(ROOT / "examples" / f"{name}.toml").variants
    assert variant.embeds and variant.arms["exact"].model.type == "logistic"


def shrunk(name, folder, changes):
    """A published protocol's results, on generated images and with less to train."""
    shutil.copy(ROOT / "examples" / f"{name}.toml", folder)
    with chdir(folder):
        return train(folder / f"{name}.toml", changes=changes)


TILES = {"data.classes": ["blue", "brown"], "source.path": "tiles", "source.patient_pattern": r"^P\d+"}
TILES |= {"preprocess.size": 32, "model.weights": "random", "training.batch_size": 8, "training.learning_rate": 0.003}


@pytest.mark.slow
def test_the_cells_protocol_learns_generated_pictures_with_both_networks(tmp_path):
    write_tiles(tmp_path / "tiles", 120, 2)
    changes = {"model.name": TINY["name"], "methods.densenet.model.name": "test_efficientnet", "training.rounds": 4}
    results = shrunk("cells", tmp_path, TILES | changes | {"evaluation.seeds": 1, "vary": {"simulate.sites": [4]}})
    assert aurocs(results).index.tolist() == ["resnet", "densenet"] and aurocs(results).min() > 0.9


@pytest.mark.slow
def test_the_tissue_protocol_trains_the_network_that_won(tmp_path):
    write_tiles(tmp_path / "tiles", 200, 1)
    select = {"over": {"model.name": [TINY["name"], "test_efficientnet"]}, "set": {"training.rounds": 2}}
    changes = {f"select.{key}": value for key, value in select.items()} | {"training.local_epochs": 3}
    results = shrunk("tissue", tmp_path, TILES | changes | {"training.rounds": 6, "explain.methods": []})
    winner = one(results.selection, chosen=1)
    assert winner["validation"] == results.selection["validation"].max()
    assert re.search(r"test_\w+", winner["candidate"])[0] in text(results.folder / "models/main/fedavg/model.json")
    assert aurocs(results, "all")["fedavg"] > 0.9


@pytest.mark.slow
def test_the_scans_protocol_tests_every_arm_of_every_scenario_on_one_holdout(tmp_path):
    write_phantoms(tmp_path / "meningioma", 60)
    manifest = pd.read_csv(tmp_path / "meningioma/manifest.csv")
    manifest.replace({"grade": {"low": "1", "high": "3"}}).to_csv(tmp_path / "meningioma/manifest.csv", index=False)
    changes = {"model.weights": "random", "preprocess.spacing": 4, "simulate.holdout": 12, "explain.methods": []}
    changes |= {"training.rounds": 1, "methods.ensemble.training.rounds": 1, "methods.ensemble.epochs": 1}
    results = shrunk("scans", tmp_path, changes | {"evaluation.folds": 2, "evaluation.seeds": 1})
    scores = rows(results.metrics, site="holdout", metric="f1_macro")
    assert len(scores.dropna(subset="value")) == 3 * 5 * 2 and set(scores["n"]) == {12}
    # Six of each grade, all given one: an F1 of 2/3 for that grade and 0 for the other.
    assert rows(scores, method="majority")["value"].tolist() == pytest.approx([1 / 3] * 6)


@pytest.mark.slow
def test_the_references_example_learns_what_its_two_columns_hold(checkout):
    (checkout / "study.toml").write_text(blocks("docs/reference/study-file.md", "toml")[0], encoding="utf-8")
    assert fedstudy("check", "study.toml", cwd=checkout).returncode == 0
    found = aurocs(train(checkout / "study.toml", changes={"evaluation.repeats": 10}))
    best = roc_auc_score(ADMISSIONS["readmitted"], regression(columns=["age", "nyha"]))
    assert found.index.tolist() == ["local", "fedavg", "slow"] and found["fedavg"] == pytest.approx(best, abs=0.04)


def test_the_differential_privacy_pages_setting_is_the_default_and_spends_its_epsilon(tmp_path):
    study = private_study(tmp_path, **example("how-to/differential-privacy"), methods={"fedavg": {}})
    assert package.load_study(study).variants[0].arms["fedavg"].dp == DifferentialPrivacy()
    spent = one(train(study).privacy, site="north")
    assert 7.99 <= accountant((spent["noise_multiplier"], spent["sample_rate"], spent["steps"])) <= 8


@pytest.mark.slow
def test_the_drafted_study_of_survival_finds_the_generated_effects(checkout):
    follow("docs/how-to/outcomes.md", checkout)
    results = package.load_results(checkout / "survival")
    assert (rows(results.summary, site="mean", metric="c_index")["mean"] > 0.62).all()
    assert one(results.coefficients, method="exact", term="age")["estimate"] == pytest.approx(1 / 20, abs=0.015)
    assert "Kaplan" in (checkout / "survival/report.html").read_text(encoding="utf-8")


def test_the_guide_to_validation_gives_the_formulas_own_results(checkout):
    study, survival, updates = blocks("docs/how-to/validate-a-model.md", "toml")
    (checkout / "study.toml").write_text(study, encoding="utf-8")
    fraction, diabetes = ADMISSIONS["ejection_fraction"].fillna(40), ADMISSIONS["diabetes"] == "yes"
    risks = expit(-1.5 + 0.04 * ADMISSIONS["age"] - 0.06 * fraction + 0.5 * diabetes)
    found = one(package.run(checkout / "study.toml", checkout / "out").summary, site="all", metric="observed_expected")
    assert found["mean"] == pytest.approx((ADMISSIONS["readmitted"] == "yes").sum() / risks.sum())

    columns = {"age": {"type": "number"}, "apache_risk": {"type": "number"}}
    columns["sex"] = {"type": "category", "levels": ["female", "male"]}
    for block, data in ((survival, {"outcome": "survival", "time": "time"}), (updates, {})):
        keys = tomllib.loads(block)
        loaded = package.load_study(write_study(checkout, data={"columns": columns} | data, model=None, **keys))
        assert list(loaded.variants[0].arms) == list(keys["methods"])
