"""Whole studies under differential privacy."""

import json
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from itertools import chain

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from consortium import Consortium, flat
from hospitals import Hospitals
from private import DP, RANGED, accountant, other_arithmetic, private_study, with_visits
from studies import arm, one, patients, rows, train
from typer.testing import CliRunner

import fedstudy
from fedstudy.cli.main import app
from fedstudy.data.cohort.splits import Trial
from fedstudy.federation.failure import Failure
from fedstudy.federation.wire import decode, encode
from fedstudy.hospital import ledger
from fedstudy.methods.method import first_weights
from fedstudy.methods.network.fedavg import TrainRound
from fedstudy.methods.network.scaffold import ScaffoldRound
from fedstudy.methods.network.site_training import SiteTraining
from fedstudy.models.neural import perceptron_trainer, private_trainer
from fedstudy.models.neural.network import Network
from fedstudy.models.predictor import Predictor
from fedstudy.preprocess.fit_pipeline import CountClasses, Summarise
from fedstudy.problems import StudyError
from fedstudy.results.run_record import read_record, write_record
from fedstudy.runner.planning.plan import plan_file
from fedstudy.runner.variant_run import run_plan
from fedstudy.study.catalogue import METHODS
from fedstudy.study.loading.load import load_study

SITES = ["north", "south", "west"]
NETWORK_ARMS = {
    name: arm(name) for name, kind in METHODS.items() if issubclass(Network, kind.needs) and name != "ensemble"
}
NETWORK_ARMS["incremental"] |= {"order": SITES, "cycles": 2}


@pytest.fixture
def steps_taken(monkeypatch):
    """By arm and site, then trial: how often noise was added, by multiplier and expected share of the patients."""
    taken, place, last = defaultdict(lambda: defaultdict(Counter)), [], {}
    epoch, noised, move = SiteTraining.epoch, private_trainer.noised, perceptron_trainer.move_each

    def watched_epoch(self, *arguments):
        place[:] = [self]
        return epoch(self, *arguments)

    def watched_noise(clipped, scale, *arguments):
        gradient = noised(clipped, scale, *arguments)
        last.update(multiplier=scale / DP["max_grad_norm"], norm=np.linalg.norm(gradient))
        return gradient

    def watched_move(state, trials, gradient, *arguments):
        (trial,), size = place[0].trials, len(set(place[0].inputs.patients[0].tolist()))
        steps = size * np.linalg.norm(gradient) / last.pop("norm")
        assert steps == pytest.approx(round(steps), rel=1e-5)
        taken[place[0].recipe.name, place[0].site.name][trial][last["multiplier"], round(1 / round(steps), 12)] += 1
        move(state, trials, gradient, *arguments)

    monkeypatch.setattr(SiteTraining, "epoch", watched_epoch)
    monkeypatch.setattr(private_trainer, "noised", watched_noise)
    monkeypatch.setattr(perceptron_trainer, "move_each", watched_move)
    return taken


@pytest.mark.slow
def test_reported_epsilon_is_opacus_s_for_the_steps_that_every_method_took(tmp_path, steps_taken):
    # Transfer would otherwise find its source's model trained by `local`.
    methods = NETWORK_ARMS | {"transfer": {"training": {"learning_rate": 0.01}}}
    evaluation = {"leave_one_site_out": True, "final_fit": True, "validation": 0.25}
    data, training = with_visits({"north": 12, "south": 120, "west": 8}), {"batch_size": 36}
    # The sites are too small for `majority`, which has no noise and so keeps the disclosure rules.
    settings = {"evaluation": evaluation, "training": training, "privacy": {"min_count": 1, "min_rows": 1}}
    table = train(private_study(tmp_path, data, methods=methods, **settings)).privacy
    assert set(table["method"]) == set(methods) - {"majority"} and len(table) == len(steps_taken) == 25
    for (name, site), models in steps_taken.items():
        row = one(table, method=name, site="all" if site == "pooled" else site)
        runs = [[(*mechanism, steps) for mechanism, steps in model.items()] for model in models.values()]
        shown = row["noise_multiplier"], row["sample_rate"], row["steps"]
        assert row["models"] == len(runs) and row["delta"] == 1e-5
        assert row["epsilon"] == pytest.approx(max(accountant(*run) for run in set(map(tuple, runs))), rel=1e-9)
        assert row["epsilon"] == pytest.approx(accountant(shown), rel=1e-9)
        assert row["total_epsilon"] == pytest.approx(accountant(*sorted(chain(*runs))), rel=1e-9)
        assert 7.99 <= row["epsilon"] <= 8 < row["total_epsilon"]


def test_the_table_counts_patients_and_their_records(tmp_path):
    table = with_visits({"north": 30, "south": 20, "west": 10})
    study = private_study(tmp_path, table, evaluation={"test": 0}, training={"batch_size": 30})
    spent, records = train(study).privacy, table["hospital"].value_counts().to_dict() | {"all": len(table)}
    for name, site, people, steps in [("fedavg", "north", 30, 1), ("local", "west", 10, 1), ("pooled", "all", 60, 2)]:
        row = one(spent, method=name, site=site)
        assert (row["patients"], row["sample_rate"], row["steps"]) == (people, 1 / steps, 2 * steps)
        assert row["rows"] == records[site] > 2 * people


def first_round(sites, name, kind=TrainRound, **fields):
    recipe, schema = sites.variant.arms[name], sites.variant.schema
    weights = first_weights(recipe, schema, 0, sites.trials)
    shared = Predictor(preprocessing=sites.run(name).shared_preprocessing(), weights=weights)
    return kind(arm=name, trials=sites.trials, round=1, shared=shared, chosen=np.array([True]), **fields)


def test_a_site_is_weighed_and_its_steps_are_counted_by_its_patients(tmp_path):
    """By its records, one patient could scale the site's whole update."""
    settings = {"evaluation": {"test": 0}, "training": {"batch_size": 15}, "methods": {"scaffold": arm("scaffold")}}
    sites = Consortium(private_study(tmp_path, with_visits(dict.fromkeys(SITES, 30)), **settings))
    sums = first_round(sites, "scaffold", ScaffoldRound, control={}).run(sites.sites["north"]).arrays
    assert sums["share"] == sums["share of everyone"] == 30
    # The first variate is the mean gradient of the round's two steps, at a rate of 0.2.
    np.testing.assert_allclose(sums["control/0.weight"], -sums["0.weight"] / (2 * 0.2))


def test_a_round_that_is_repeated_on_another_processor_gives_its_first_update(tmp_path):
    study = private_study(tmp_path, methods={"fedavg": {}})

    def update(work):
        sites = Consortium(study, work=work)
        return encode(first_round(sites, "fedavg").run(sites.sites["north"]))

    first = update("work")
    with other_arithmetic():
        assert update("work") == first != update("elsewhere")


def test_a_real_site_repeats_a_round_until_the_run_ends_and_its_updates_are_gone(tmp_path):
    settings = {"data": {"columns": RANGED}, "privacy": {"dp": DP, "secure_sum": False}, "evaluation": {"repeats": 1}}
    settings |= {"methods": {"fedavg": {}}, "training": {"batch_size": 1_000}}
    hospitals = Hospitals(tmp_path, policy="require_secure_sum = false", **settings).approve()
    rounds = []

    def repeat(site, request, reply):
        if site == "north" and b"TrainRound" in request:
            rounds.append(request)
            with other_arithmetic():
                assert hospitals.handlers[site].handle(request) == reply

    hospitals.listen = repeat
    hospitals.run()
    assert [decode(hospitals.handlers["north"].handle(one), [Failure]).code for one in rounds] == ["extra-round"] * 3


def test_results_that_were_trained_record_by_record_still_say_so(tmp_path):
    folder = train(private_study(tmp_path, methods={"fedavg": {}})).folder
    pd.read_csv(folder / "privacy.csv").drop(columns="patients").to_csv(folder / "privacy.csv", index=False)
    record = read_record(folder)
    write_record(folder, record.model_copy(update={"digests": record.digests | {"privacy.csv": ""}}))
    assert CliRunner().invoke(app, ["report", str(folder)], catch_exceptions=False).exit_code == 0
    page = " ".join((folder / "report.html").read_text(encoding="utf-8").split())
    for words in ("each record’s gradient", "For one record and", "Training rows", "for each model and record"):
        assert words in page
    assert "For one patient" not in page


def test_a_ledger_says_what_was_spent_record_by_record(tmp_path):
    charge = {"study": "s", "run": "r", "variant": "main", "arm": "fedavg", "epsilon": 3.0, "delta": 1e-5}
    recipe = load_study(private_study(tmp_path)).variants[0].arms["fedavg"]
    kits = old, new = tmp_path / "old", tmp_path / "new"
    for kit in kits:
        kit.mkdir()
    (old / "ledger.json").write_text(json.dumps({"format": 1, "charges": [charge | {"trials": [[0, 0, 0, -1]]}]}))
    assert ledger.statement(new) == ""
    for kit in kits:
        ledger.charge(kit, "t", "r", "main", recipe, [Trial(0, 0, 0)], most=11)
    assert ledger.statement(new) == "Privacy budget spent: epsilon 8, delta 1e-05."
    assert "epsilon 11, delta 2e-05. Of that epsilon, 3 was spent on each record" in ledger.statement(old)


@pytest.mark.slow
def test_a_run_that_is_killed_in_round_5_of_10_ends_the_same(tmp_path):
    methods, training = {"scaffold": arm("scaffold"), "local": {}}, {"rounds": 10, "batch_size": 8}
    study = private_study(tmp_path, patients(dict.fromkeys(SITES, 60)), methods=methods, training=training)
    killed = f"""
import os, signal, pathlib, fedstudy
from fedstudy.methods.network.site_training import SiteTraining
epoch = SiteTraining.epoch
def dying(self, trainer, number, active):
    loss = epoch(self, trainer, number, active)
    if (number, self.site.name) == (4, "south"):
        os.kill(os.getpid(), signal.SIGKILL)
    return loss
SiteTraining.epoch = dying
fedstudy.run({str(study)!r}, {str(tmp_path / "broken")!r})
"""
    assert subprocess.run([sys.executable, "-c", killed], check=False).returncode == -signal.SIGKILL

    def stop(variant, name, done):
        if name == "local" and done > 0.45:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_plan(plan_file(study, {}), tmp_path / "broken", stop)

    def files(results):
        paths = [results.folder / "privacy.csv", *results.folder.glob("models/**/*.safetensors")]
        return {path.relative_to(results.folder): path.read_bytes() for path in paths}

    resumed = files(train(study, tmp_path / "broken"))
    assert len(resumed) == 5 and resumed == files(train(study, tmp_path / "whole"))


@pytest.mark.slow
def test_real_sites_spend_the_same_but_with_noise_of_their_own(tmp_path):
    methods, training = {"pooled": {}, "fedavg": {}}, {"batch_size": 1_000}
    settings = {"data": {"columns": RANGED}, "privacy": {"dp": DP}, "evaluation": {"repeats": 1}}
    hospitals = Hospitals(tmp_path, methods=methods, training=training, **settings).approve()
    real, simulated = hospitals.run(), train(hospitals.study)
    assert real.privacy.equals(rows(simulated.privacy, method="fedavg").reset_index(drop=True))
    models = [
        flat(fedstudy.load_model(one.folder / "models/main/fedavg").predictor.weights) for one in (real, simulated)
    ]
    assert np.abs(models[0] - models[1]).mean() > 0.005


def test_no_statistic_of_the_rows_is_asked_for_or_kept(tmp_path):
    def fitted(folder, table):
        sites, kinds = Consortium(private_study(folder, table, methods=NETWORK_ARMS | {"majority": False})), set()
        sites.tap(lambda _, request, __: kinds.add(json.loads(bytes(safetensors.numpy.load(request)["json"]))["kind"]))
        predictors = [predictor for name in sites.variant.arms for predictor in sites.predictors(name).values()]
        assert "TrainRound" in kinds and not kinds & {"Summarise", "CountClasses"}
        return sites, {encode(predictor.model_copy(update={"weights": {}})) for predictor in predictors}

    other = patients({"north": 50, "south": 70, "west": 30}, seed=1, gaps=0.3).assign(dose=np.nan)
    (sites, kept), (_, other_kept) = fitted(tmp_path / "a", patients()), fitted(tmp_path / "b", other)
    assert len(kept) == 1 and kept == other_kept
    about = {"arm": "fedavg", "trials": sites.trials}
    for task in (Summarise(**about, step=0, fitted={}), CountClasses(**about)):
        assert decode(sites.wires["north"](encode(task)), [Failure]).code == "outside-study"


def test_the_majority_holds_class_counts_and_nothing_else_of_the_rows(tmp_path):
    def fitted(folder, table):
        return Consortium(private_study(folder, table, methods={"majority": {}})).fit("majority").shared

    usual = fitted(tmp_path / "a", patients())
    assert encode(usual) == encode(fitted(tmp_path / "b", patients().assign(age=np.nan, dose=1, sex="f", stage="I")))
    assert usual.preprocessing["strata"].sum() == 0.8 * 260


def test_incremental_trains_at_a_site_of_one_class_too(tmp_path):
    table = patients()
    table.loc[table["hospital"] == "south", "outcome"] = "no"
    fitted = Consortium(private_study(tmp_path, table, methods={"incremental": {"order": SITES}})).fit("incremental")
    assert list(fitted.history) == SITES and np.isfinite(fitted.history["south"]["train/loss"]).all()


@pytest.mark.parametrize(
    ("encode", "expected"),
    [
        ("onehot", [[-3, 3, 1, 0, 0, 0, 1], [1.5, -2, 0, 1, 1, 0, 0], [-3, 0, 0, 0, 0, 0, 1]]),
        ("ordinal", [[-3, 3, -3, 3], [1.5, -2, 3, -3], [-3, 0, 0, 3]]),
    ],
)
def test_a_saved_model_scales_and_fills_by_the_declared_ranges(tmp_path, encode, expected):
    settings = {"methods": {"fedavg": {}}, "model": {"hidden": []}, "explain": {"methods": ["shap", "importance"]}}
    results = train(private_study(tmp_path, preprocess={"encode": encode}, **settings))
    folder = results.folder / "models/main/fedavg"
    new = pd.DataFrame([[20, 60, "f", "III"], [80, 10, "m", "I"], [20, None, None, "III"]], columns=list(RANGED))
    risks = fedstudy.load_model(folder).predict_proba(new)[:, 1]
    weights = decode((folder / "weights.safetensors").read_bytes(), [Predictor]).weights
    logits = np.array(expected) @ weights["0.weight"][0, 0] + weights["0.bias"][0]
    np.testing.assert_allclose(risks, 1 / (1 + np.exp(-logits)), atol=1e-6)
    assert len(results.importance.dropna(subset="value")) == 8


@pytest.mark.slow
def test_a_private_model_learns(tmp_path):
    training = {"rounds": 2, "local_epochs": 10, "learning_rate": 0.05}
    table = patients(dict.fromkeys(SITES, 500))
    variants = {"noised": {}, "plain": {"privacy.dp": False}}
    summary = train(
        private_study(tmp_path, table, methods={"fedavg": {}}, training=training, variants=variants)
    ).summary
    noised, plain = rows(summary, site="mean", metric="auroc")["mean"]
    assert noised > plain - 0.05 > 0.7


@pytest.mark.parametrize(
    ("changes", "key", "remedy"),
    [
        ({"data": {"columns": RANGED | {"age": {"type": "number"}}}}, "data.columns.age.range", "Add range"),
        ({"preprocess": {"encode": "target"}}, "preprocess.encode", "onehot"),
        ({"preprocess": {"impute": "median"}}, "preprocess.impute", "declared"),
        ({"preprocess": {"scale": "minmax"}}, "preprocess.scale", "declared"),
        ({"preprocess": {"outliers": ["iqr"]}}, "preprocess.outliers", "ranges"),
        ({"preprocess": {"drop_correlated": 0.9}}, "preprocess.drop_correlated", "data.columns"),
        ({"training": {"class_weights": True}}, "training.class_weights", "focal_alpha"),
        ({"training": {"balance": {"ratio": 1}}}, "training.balance", "focal_alpha"),
        ({"training": {"keep_best": "f1"}, "evaluation": {"validation": 0.2}}, "training.keep_best", "rounds"),
        ({"training": {"patience": 2}, "evaluation": {"validation": 0.2}}, "training.patience", "rounds"),
        ({"evaluation": {"threshold": "youden"}}, "evaluation.threshold", "Give a risk"),
        ({"methods": {"incremental": {}}}, "methods.incremental.order", "List them"),
        ({"methods": {"local": {"training": {"class_weights": True}}}}, "methods.local.training.class_weights", "Rem"),
        ({"methods": {"exact": arm("exact", "logistic")}}, "methods.exact.model.type", "hidden = []"),
        ({"model": {"type": "boosting", "hidden": None}, "methods": {"local": {}}}, "model.type", "mlp or svm"),
        ({"privacy": {"dp": {"epsilon": 0.1}}}, "privacy.dp", "at least 0.13"),
        (
            {"privacy": {"dp": False}, "preprocess": {"scale": "declared"}, "methods": {"x": arm("exact", "logistic")}},
            "preprocess.scale",
            "Remove it",
        ),
    ],
)
def test_what_cannot_be_covered_is_refused_with_a_remedy(tmp_path, changes, key, remedy):
    with pytest.raises(StudyError) as error:
        load_study(private_study(tmp_path, **changes))
    (problem,) = error.value.problems
    assert problem.where == key and remedy in problem.remedy


@pytest.mark.parametrize("epsilon", [0.13, 1_000])
def test_the_most_and_least_epsilon_allowed_can_be_met(tmp_path, epsilon):
    study = private_study(tmp_path, methods={"pooled": {}}, privacy={"dp": DP | {"epsilon": epsilon}})
    assert epsilon - 0.01 <= train(study).privacy["epsilon"].item() <= epsilon
