"""Leaving one site out, the spread between sites, chosen thresholds and decision curves."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from consortium import in_fives
from scipy import stats
from scipy.special import expit, logit
from sklearn.metrics import precision_recall_curve, recall_score, roc_auc_score, roc_curve
from studies import every_method, one, outcome_of, patients, rows, train, write_study

import fedstudy
from fedstudy.evaluation.comparison.intervals import Estimate
from fedstudy.evaluation.comparison.random_effects import RandomEffects
from fedstudy.evaluation.comparison.spread import spread
from fedstudy.evaluation.scoring import borrowed_models

SIZES = {"east": 150, "north": 200, "south": 120, "west": 90}
SIMPLE = {
    "data": {"columns": {"age": {"type": "number"}, "dose": {"type": "number"}}},
    "model": {"type": "logistic", "hidden": None},
}


def risks(trained, tested):
    fit = sm.Logit(trained["outcome"] == "yes", sm.add_constant(trained[["age", "dose"]])).fit(disp=False)
    return fit.predict(sm.add_constant(tested[["age", "dose"]]))


@pytest.fixture(scope="module")
def left_out(tmp_path_factory):
    table = patients(SIZES, gaps=0)
    evaluation = {"repeats": 1, "leave_one_site_out": True, "test_sites": ["west"]}
    methods = {"exact": {}, "pooled": {}, "local": {}}
    return train(
        write_study(tmp_path_factory.mktemp("left"), table, methods=methods, evaluation=evaluation, **SIMPLE)
    ), table


@pytest.mark.parametrize("site", SIZES)
def test_each_site_is_tested_whole_on_a_fit_without_it(left_out, site):
    results, table = left_out
    tested, others = table[table["hospital"] == site], table[~table["hospital"].isin([site, "west"])]
    truth = tested["outcome"] == "yes"
    for arm in ("exact", "pooled"):
        found = one(results.metrics, method=arm, site=site, metric="auroc")
        assert (
            found["value"] == pytest.approx(roc_auc_score(truth, risks(others, tested))) and found["n"] == SIZES[site]
        )
    alone = [roc_auc_score(truth, risks(own, tested)) for _, own in others.groupby("hospital")]
    assert one(results.metrics, method="local", site=site, metric="auroc")["value"] == pytest.approx(np.mean(alone))


@pytest.mark.slow
def test_among_many_models_a_site_is_scored_with_some_and_never_with_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(borrowed_models, "LEAST_MODELS", 2)
    monkeypatch.setattr(borrowed_models, "VISITS", 1)
    table = patients(dict.fromkeys("abcde", 120), gaps=0)
    evaluation = {"repeats": 1, "leave_one_site_out": True}
    results = train(write_study(tmp_path, table, methods={"local": {}}, evaluation=evaluation, **SIMPLE))
    sites = dict(iter(table.groupby("hospital")))
    for site, tested in sites.items():
        others = [own for name, own in sites.items() if name != site]
        alone = [roc_auc_score(tested["outcome"] == "yes", risks(own, tested)) for own in others]
        found = one(results.metrics, method="local", site=site, metric="auroc")["value"]
        assert np.isclose(found, np.mean(list(combinations(alone, 2)), axis=1)).any()


def test_the_saved_fit_has_every_training_site_and_the_spread_is_reported(left_out):
    results, table = left_out
    saved = fedstudy.load_model(results.folder / "models/main/exact").predict_proba(table)[:, 1]
    np.testing.assert_allclose(saved, risks(table[table["hospital"] != "west"], table), atol=1e-6)
    values = rows(results.summary, method="exact", metric="auroc").set_index("site")["mean"][list(SIZES)]
    found = one(results.spread, method="exact", metric="auroc")
    assert found[["sites", "mean", "sd", "lowest", "highest"]].tolist() == pytest.approx(
        [4, *values.agg(["mean", "std", "min", "max"])]
    )
    assert rows(results.confusion, method="exact", site="all").groupby("part")["count"].sum().to_dict() == {
        "test": 560,
        "train": 470,
    }


def pooled(logits, error):
    """Pools AUROCs that are given, with their one standard error, on the logit scale."""
    sites = [Estimate(np.array([]), mean, error * mean * (1 - mean)) for mean in expit(logits)]
    return spread(sites, [True] * len(sites), outcome_of().metrics["auroc"])


def test_the_spread_allows_for_sampling_error():
    # The variance of 0.6, 0.7, 0.8 and 0.9 is 1/60, of which 0.05 squared is sampling.
    found = pooled([0.6, 0.7, 0.8, 0.9, np.nan], 0.05)
    assert (found.tau, found.pooled) == pytest.approx(((1 / 60 - 0.0025) ** 0.5, expit(0.75)))


def test_without_sampling_error_a_new_sites_interval_is_a_t_interval():
    values = np.array([0.7, 0.72, 0.75, 0.71, 0.74, 0.76])
    found, scale = pooled(values, 1e-6), np.sqrt(values.var(ddof=1) * 5 / 4 * (1 + 1 / 6))
    assert logit([found.low, found.high]) == pytest.approx(stats.t.interval(0.95, 4, values.mean(), scale), abs=1e-5)


@pytest.mark.parametrize("sites", [4, 8, 20])
def test_a_new_sites_interval_covers_it_where_sampling_error_hides_the_spread(sites):
    true = np.random.default_rng(0).normal(0.4, 0.16, (400, sites + 1))
    found = [pooled(logits, 0.2) for logits in true[:, 1:] + np.random.default_rng(1).normal(0, 0.2, (400, sites))]
    assert np.mean([one.low <= new <= one.high for one, new in zip(found, expit(true[:, 0]), strict=True)]) >= 0.93


@pytest.mark.slow
def test_no_method_lets_a_left_out_sites_labels_reach_its_own_model(tmp_path):
    table, found = patients({"a": 60, "b": 50, "c": 40}), []
    methods = every_method(validating=True) | {
        "adjusted": {"type": "exact", "model": {"type": "logistic", "site_intercepts": True}}
    }
    methods["transfer"] |= {"source": "a"}
    evaluation = {"repeats": 1, "leave_one_site_out": True, "threshold": "youden", "validation": 0.2}
    flipped = table["outcome"].mask(table["hospital"] == "a", table["outcome"].map({"no": "yes", "yes": "no"}))
    for name, outcome in (("plain", table["outcome"]), ("flipped", flipped)):
        study = write_study(tmp_path / name, table.assign(outcome=outcome), methods=methods, evaluation=evaluation)
        found.append(rows(train(study).metrics, site="a", metric="accuracy")["value"].to_numpy())
    np.testing.assert_allclose(found[0], 1 - found[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.split": "part"}, "already decides the test rows"),
        ({"simulate.only": ["north"]}, "Only one site trains"),
        ({"evaluation.threshold": "yoden"}, 'neither a risk nor a rule.*"youden"'),
        ({"evaluation.threshold": 1}, "neither a risk nor a rule"),
    ],
)
def test_what_cannot_be_done_is_named(tmp_path, changes, message):
    study = write_study(tmp_path, patients().assign(part="train"), evaluation={"leave_one_site_out": True})
    with pytest.raises(fedstudy.StudyError, match=message):
        train(study, changes=changes)


@pytest.fixture(scope="module")
def chosen(tmp_path_factory):
    table = patients({"north": 600, "south": 300}, gaps=0)
    table["part"] = np.resize(["train", "validation", "test"], len(table))
    study = write_study(
        tmp_path_factory.mktemp("youden"),
        table,
        methods={"exact": {}, "local": {}},
        evaluation={"repeats": 1, "threshold": "youden"},
        **(SIMPLE | {"data": SIMPLE["data"] | {"split": "part"}}),
    )
    return train(study), table, study


@pytest.mark.parametrize(("arm", "sites"), [("exact", ["north", "south"]), ("local", ["south"])])
def test_youdens_threshold_is_the_best_on_validation_rows(chosen, arm, sites):
    results, table, _ = chosen
    parts = dict(list(table[table["hospital"].isin(sites)].groupby("part")))
    threshold = one(results.thresholds, method=arm, site="south")["threshold"]
    truth, risk = parts["validation"]["outcome"] == "yes", risks(parts["train"], parts["validation"])
    risk = expit(pd.Series(logit(risk), truth.index).groupby(parts["validation"]["hospital"]).transform(in_fives))
    false, true, _ = roc_curve(truth, risk)
    assert (risk[truth] >= threshold).mean() - (risk[~truth] >= threshold).mean() == pytest.approx(max(true - false))
    tested = parts["test"].query("hospital == 'south'")
    called = risks(parts["train"], tested) >= threshold
    reported = one(results.metrics, method=arm, site="south", metric="sensitivity")["value"]
    assert reported == pytest.approx(recall_score(tested["outcome"] == "yes", called))
    model = fedstudy.load_model(results.folder / "models/main" / arm / ("south" if arm == "local" else ""))
    assert (model.predictions(tested, None).table["predicted"] == "yes").tolist() == called.tolist()


def test_the_final_fit_keeps_the_trials_threshold(chosen, tmp_path):
    results, table, study = chosen
    model = fedstudy.load_model(train(study, tmp_path, {"evaluation.final_fit": True}).folder / "models/main/exact")
    threshold, found = (
        one(results.thresholds, method="exact", site="south")["threshold"],
        model.predictions(table, None).table,
    )
    assert abs(threshold - 0.5) > 0.01 and ((found["p_yes"] >= threshold) == (found["predicted"] == "yes")).all()


def test_precision_recall_and_net_benefit(chosen):
    results, table, _ = chosen
    tested = table.query("part == 'test' and hospital == 'north'")
    truth, risk = (tested["outcome"] == "yes").to_numpy(), risks(table.query("part == 'train'"), tested).to_numpy()
    lines = {
        kind: part.set_index("x")["y"]
        for kind, part in rows(results.curves, method="exact", site="north").groupby("curve")
    }
    precision, recall, _ = precision_recall_curve(truth, risk)
    for at in (0.1, 0.5, 0.83, 1.0):
        assert lines["pr"][at] == pytest.approx(precision[recall >= at - 1e-9][-1])
    for at in (0.05, 0.3, 0.7):
        flagged, odds = risk >= at, at / (1 - at)
        assert lines["net_benefit"][at] == pytest.approx((flagged & truth).mean() - (flagged & ~truth).mean() * odds)
        assert lines["treat_all"][at] == pytest.approx(truth.mean() - (1 - truth.mean()) * odds)


def test_one_site_with_almost_no_variance_leaves_a_typical_variance():
    # With weights w, 1000 and 500, Σw − Σw² / Σw tends to twice 1500 as w grows.
    assert RandomEffects(np.array([0, 0.5, 0.4]), np.array([1e-22, 0.001, 0.002])).within == pytest.approx(2 / 3_000)
