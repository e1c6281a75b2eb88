"""Boosting under each method, through whole studies."""

import json
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xgboost
from consortium import Consortium
from sklearn.metrics import roc_auc_score
from studies import NO_RULES, one, patients, rows, scorable, train, write_study

import fedstudy
from fedstudy.arrays import pick
from fedstudy.models.trees import booster
from fedstudy.preprocess.steps.bins import Bins
from fedstudy.results.run_record import read_record

TWO, THREE = ("no", "yes"), ("low", "middle", "high")
SIZES = {"north": 400, "south": 250, "west": 150}
DART = {"dropout": 0.3}
ARMS = {name: {} for name in ("local", "pooled", "transfer", "incremental", "exact")} | {
    "dart": {"type": "incremental", "model": DART, "cycles": 2},
}


def study_of(folder, table, classes=TWO, model=None, evaluation=None, methods=ARMS, **changes):
    return write_study(
        folder,
        table,
        data={"classes": list(classes)},
        model={"type": "boosting", "hidden": None, "trees": 6, "learning_rate": 0.3} | (model or {}),
        methods=methods,
        evaluation={"repeats": 1, "test": 0} | (evaluation or {}),
        **changes,
    )


def saved(results, arm):
    return fedstudy.load_model(results.folder / "models/main" / arm)


def trees(model):
    return booster.in_state(model.predictor.weights)[0]


def notices(results):
    return " ".join(notice.text for notice in read_record(results.folder).variants["main"].notices)


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "weighted"), [(TWO, False), (THREE, True)])
def test_exact_trees_are_the_same_bytes_however_the_rows_are_dealt(tmp_path, classes, weighted):
    table, found = patients(SIZES, classes=classes), set()
    dealings = {
        "one": "only",
        "even": np.resize(list("abcdefg"), len(table)),
        "by_class": table["outcome"],
        "by_age": pd.cut(table["age"], [0, 40, 62, 200], labels=list("abc")).astype(object).fillna("gaps"),
    }
    for name, hospital in dealings.items():
        study = study_of(
            tmp_path / name,
            table.assign(hospital=hospital),
            classes,
            {"depth": 5},
            methods={"exact": {}, "pooled": {}},
            training={"class_weights": weighted},
        )
        sites = Consortium(study)
        found |= {booster.in_state(sites.weights(arm))[0] for arm in ("exact", "pooled")}
    assert len(found) == 1 and booster.splits(found.pop())["splits"].sum() > 60


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_incremental_trees_are_those_of_one_booster_that_xgboost_keeps_training(tmp_path, dropout):
    # XGBoost differs in where it sends a gap that a tree never saw. So only the first site has gaps.
    table = patients(SIZES)
    table = table[(table["hospital"] == "north") | table.notna().all(axis=1)]
    changes = {"methods": {"incremental": {}}, "privacy": NO_RULES}
    sites = Consortium(study_of(tmp_path, table, model={"dropout": dropout}, **changes))
    predictor, run = sites.predictors("incremental")["shared"], sites.run("incremental")
    fitted = pick(predictor.preprocessing, 0)
    inputs = {site: run.pipeline.apply(fitted, sites.training_rows(site).features) for site in SIZES}
    codes = {site: Bins(fitted["edges"]).codes(inputs[site]).T for site in SIZES}
    given = {
        site: xgboost.DMatrix(np.where(codes[site], codes[site], np.nan), sites.training_rows(site).labels, nthread=1)
        for site in SIZES
    }
    share = (table["outcome"] == "yes").mean()
    settings = {"objective": "binary:logistic", "base_score": share, "max_depth": 3, "eta": 0.3, "nthread": 1}
    settings |= {"booster": "dart", "rate_drop": dropout, "seed_per_iteration": True} if dropout else {}
    theirs = xgboost.Booster(settings, list(given.values()))
    for visit, site in enumerate(SIZES):
        theirs.set_param("seed", int(sites.sites[site].rng(sites.trials[0], "dropout").integers(2**31)))
        for number in range(6):
            theirs.update(given[site], 6 * visit + number)
    (ours,) = booster.in_state(predictor.weights)
    for site in SIZES:
        expected, whole = theirs.predict(given[site], output_margin=True), codes[site].all(axis=1)
        np.testing.assert_allclose(booster.logits(ours, inputs[site])[whole, 0], expected[whole], atol=1e-5)
    if not dropout:
        first = booster.load(ours)[:6].inplace_predict(inputs["north"], predict_type="margin")
        np.testing.assert_allclose(first, theirs[:6].predict(given["north"], output_margin=True), atol=1e-5)
    weights = json.loads(booster.load(ours).save_raw("json"))["learner"]["gradient_booster"].get("weight_drop", [1])
    assert (min(weights) < 0.5) == bool(dropout)


@pytest.fixture(scope="module", params=[TWO, THREE], ids=["two", "three"])
def hard(request, tmp_path_factory):
    """Balanced, with a site that so has no row, and a site short of controls.

    With two classes, each site is left out in turn.
    """
    classes, table = request.param, patients(SIZES | {"healthy": 40}, classes=request.param)
    table.loc[table["hospital"] == "healthy", "outcome"] = classes[0]
    table = table[(table["hospital"] == "west") | (table["outcome"] != classes[-1]) | (table.index % 3 == 0)]
    study = study_of(
        tmp_path_factory.mktemp("hard"),
        table,
        classes,
        {"trees": 3},
        evaluation={"leave_one_site_out": True} if classes == TWO else {"test": 0.3, "repeats": 2, "final_fit": True},
        training={"balance": {"ratio": 2, "match": ["sex"]}, "class_weights": True},
        explain={"methods": ["importance"]},
        # Leaving sites out shows each one's part, so under the rules they would train on other rows than the pool.
        privacy=NO_RULES if classes == TWO else {},
    )
    return train(study), table


@pytest.mark.slow
def test_every_method_learns_from_balanced_rows_and_names_what_fell_short(hard):
    results, table = hard
    for arm in ARMS:
        assert one(results.summary, method=arm, site="south", metric="auroc")["mean"] > 0.6, arm
        unscored = one(results.metrics, method=arm, site="healthy", metric="auroc", repeat=0)
        assert np.isnan(unscored["value"]) and unscored["note"]
        assert rows(results.importance, method=arm, kind="gain", rank=1)["feature"].tolist() == ["age"]
    for cause in ("It skips healthy", "At healthy: In some trial the trees found no split", "too few controls"):
        assert cause in notices(results)
    assert trees(saved(results, "exact")) == trees(saved(results, "pooled"))
    assert saved(results, "local/healthy").predict_proba(table)[:, 0].min() > 0.95


def test_trees_are_counted_as_the_manual_says(hard):
    expected = {"exact": 3, "local/south": 3, "transfer/north": 3, "transfer/south": 6, "incremental": 9, "dart": 9}
    assert {arm: booster.load(trees(saved(hard[0], arm))).num_boosted_rounds() for arm in expected} == expected


def test_a_left_out_site_is_scored_by_the_trees_of_a_study_without_it(tmp_path):
    table, methods = patients(SIZES), {"exact": {}, "incremental": {}}
    results = train(study_of(tmp_path / "a", table, evaluation={"leave_one_site_out": True}, methods=methods))
    without = train(study_of(tmp_path / "b", table.query("hospital != 'north'"), methods=methods))
    north = table.query("hospital == 'north'")
    for arm in methods:
        expected = roc_auc_score(north["outcome"], saved(without, arm).predict_proba(north)[:, 1])
        assert one(results.metrics, method=arm, site="north", metric="auroc")["value"] == pytest.approx(expected)


def test_the_final_fit_has_every_row(tmp_path):
    table, methods = patients(SIZES), {"exact": {}, "incremental": {}}
    final = train(study_of(tmp_path / "a", table, evaluation={"test": 0.3, "final_fit": True}, methods=methods))
    whole = train(study_of(tmp_path / "b", table, methods=methods))
    assert [trees(saved(final, arm)) for arm in methods] == [trees(saved(whole, arm)) for arm in methods]


def test_the_prior_correction_gives_trees_the_true_share_of_cases(tmp_path):
    table = patients({"north": 3_000, "south": 2_000})
    table = table[(table["outcome"] == "no") | (table.index % 8 == 0)]
    methods = {"exact": {}, "incremental": {}}
    results = train(study_of(tmp_path, table, model={"trees": 20}, training={"balance": {}}, methods=methods))
    for arm in methods:
        risks = saved(results, arm).predict_proba(scorable(table))[:, 1]
        assert risks.mean() == pytest.approx((table["outcome"] == "yes").mean(), abs=0.05)


KILLED = """
import os, pathlib, signal, sys
from fedstudy.runner.planning.plan import plan_file
from fedstudy.runner.variant_run import run_plan
from fedstudy.federation.serving import ServingSite
from fedstudy.federation.site import Site
handle, left = ServingSite.handle, int(sys.argv[2])
def dying(site, request):
    global left
    reply = handle(site, request)
    left -= sys.argv[1].encode() in request
    if not left:
        os.kill(os.getpid(), signal.SIGKILL)
    return reply
ServingSite.handle = dying
run_plan(plan_file(pathlib.Path("study.toml"), {}), pathlib.Path("out"))
"""


@pytest.mark.slow
def test_a_run_killed_within_a_tree_and_between_sites_resumes_to_the_same_bytes(tmp_path):
    methods = {"exact": {"model": {"trees": 30, "depth": 4}}, "dart": ARMS["dart"]}
    study = study_of(tmp_path, patients(SIZES), evaluation={"test": 0.3, "repeats": 2}, methods=methods)
    unbroken = train(study, tmp_path / "unbroken")
    # The first falls after a checkpoint, which is every 60 passes over the three sites.
    for task, replies in (("SumGradients", 3 * 70 + 1), ("SumAlone", 5)):
        killed = subprocess.run([sys.executable, "-c", KILLED, task, str(replies)], cwd=tmp_path, check=False)
        assert killed.returncode == -signal.SIGKILL
    resumed = train(study)
    pd.testing.assert_frame_equal(resumed.metrics, unbroken.metrics, check_exact=True)
    assert [trees(saved(resumed, arm)) for arm in methods] == [trees(saved(unbroken, arm)) for arm in methods]


@pytest.mark.parametrize(("encode", "rare"), [("onehot", "f"), ("onehot", "m"), ("target", "m")])
def test_a_gap_that_training_never_saw_goes_with_most_patients(tmp_path, encode, rare):
    """A tenth of the patients have the rare level, a tenth a high dose and a tenth a low age. Only they are cases."""
    table, usual = patients(SIZES, gaps=0).assign(stage="I"), {"f": "m", "m": "f"}[rare]
    group = table.index % 10
    table = table.assign(sex=np.where(group == 0, rare, usual), dose=np.where(group == 1, 9.0, 1.0))
    table = table.assign(age=np.where(group == 2, 20.0, 60.0), outcome=np.where(group < 3, "yes", "no"))
    methods = {arm: ARMS[arm] for arm in ("exact", "incremental", "dart")}
    results = train(study_of(tmp_path, table, methods=methods, preprocess={"encode": encode}))
    for arm in methods:
        model, typical = saved(results, arm), table[9:10]
        risks = [model.predict_proba(typical.assign(**{name: np.nan}))[0, 1] for name in ("sex", "dose", "age")]
        assert risks == pytest.approx([model.predict_proba(typical)[0, 1]] * 3, abs=0.02) and risks[0] < 0.2, arm


def test_exact_refuses_dropout(tmp_path):
    with pytest.raises(fedstudy.StudyError, match="exact does not grow trees with dropout"):
        train(study_of(tmp_path, patients(), model=DART, methods={"exact": {}}))
