"""Intervals for redrawn test sets, against formulas and against libraries' weighted metrics."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit, softmax
from sklearn import metrics
from studies import marks_of, one, patients, train, write_study

import fedstudy
from fedstudy.evaluation.comparison.intervals import Evidence, estimates
from fedstudy.evaluation.scoring.influence import evening
from fedstudy.outcomes.classes.class_metrics import METRICS
from fedstudy.outcomes.metric import gradient
from fedstudy.runner import batches


def calibration(labels, logits, weights, **offset):
    inputs = np.ones(len(labels)) if offset else sm.add_constant(logits)
    return sm.GLM(labels, inputs, sm.families.Binomial(), freq_weights=weights, **offset).fit(tol=1e-13).params[-1]


WEIGHTED = {
    "auroc": lambda y, x, w: metrics.roc_auc_score(y, x, sample_weight=w),
    "auprc": lambda y, x, w: metrics.average_precision_score(y, x, sample_weight=w),
    "brier": lambda y, x, w: metrics.brier_score_loss(y, expit(x), sample_weight=w),
    "loss": lambda y, x, w: metrics.log_loss(y, expit(x), sample_weight=w),
    "f1": lambda y, x, w: metrics.f1_score(y, x >= 0, sample_weight=w),
    "mcc": lambda y, x, w: metrics.matthews_corrcoef(y, x >= 0, sample_weight=w),
    "calibration_slope": calibration,
    "calibration_intercept": lambda y, x, w: calibration(y, x, w, offset=x),
}


def assert_influences(logits, labels, metric, weighted):
    marks = marks_of(logits, labels, np.zeros(logits.shape[1]))
    found = marks.matrix() @ gradient(METRICS.values(), marks.count())[:, list(METRICS).index(metric)]
    expected = [(weighted(1 + step) - weighted(1 - step)) / 2e-4 for step in 1e-4 * np.eye(len(labels))[:12]]
    np.testing.assert_allclose(found[:12], expected, atol=1e-7)


@pytest.mark.parametrize("metric", WEIGHTED)
def test_a_rows_influence_is_what_more_weight_on_it_would_change(metric):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=60).round(1)
    labels = (scores + rng.logistic(size=60) > 0.5).astype(int)
    assert_influences(np.outer(scores, [0, 1]), labels, metric, lambda w: WEIGHTED[metric](labels, scores, w))


def test_so_it_is_with_three_classes():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(60, 3)), rng.integers(3, size=60)
    risks = softmax(logits, axis=1)
    assert_influences(
        logits, labels, "auroc", lambda w: metrics.roc_auc_score(labels, risks, sample_weight=w, multi_class="ovr")
    )


def error(results, site, metric, method="exact"):
    row = one(results.summary, method=method, site=site, metric=metric)
    return (row["high"] - row["low"]) / 2 / 1.96


def large_study(folder, **changes):
    """So many patients that every repeat fits nearly the same model."""
    table = patients({"north": 1_500, "south": 900}, gaps=0)
    model = {"type": "logistic", "hidden": None}
    return table, write_study(folder, table, model=model, training=None, methods={"exact": {}}, **changes)


@pytest.mark.slow
@pytest.mark.parametrize("repeats", [2, 3, 20])
def test_with_a_steady_model_the_error_is_that_of_the_patients_who_were_tested(tmp_path, repeats):
    table, study = large_study(tmp_path, evaluation={"repeats": repeats})
    results = train(study)
    risks = fedstudy.load_model(results.folder / "models" / "main" / "exact").predict_proba(table)[:, 1]
    cases, north = (table["outcome"] == "yes").to_numpy(), (table["hospital"] == "north").to_numpy()
    # A mean over J draws of a fifth of the patients has 1 + 4/J times the variance of a mean over all of them.
    more = np.sqrt(1 + 4 / repeats)
    assert error(results, "mean", "brier") == pytest.approx(more * stats.sem((risks - cases) ** 2), rel=0.12)
    wins = risks[north & cases, None] > risks[north & ~cases]
    delong = np.hypot(stats.sem(wins.mean(axis=0)), stats.sem(wins.mean(axis=1)))
    assert error(results, "north", "auroc") == pytest.approx(more * delong, rel=0.15)


def noise(folder, **changes):
    table = patients({"north": 400}, gaps=0).assign(outcome=np.resize(["no", "yes"], 400))
    methods = {"exact": {"model": {"type": "logistic"}}, "majority": {}}
    return write_study(folder, table, methods=methods, evaluation={"repeats": 20}, **changes)


@pytest.mark.slow
def test_a_model_of_noise_gets_more_than_the_error_of_a_fixed_score_in_any_batches(tmp_path, monkeypatch):
    whole = train(noise(tmp_path / "whole"))
    mann_whitney = np.sqrt(401 / (12 * 200 * 200))
    assert 1.15 * mann_whitney < error(whole, "north", "auroc") < 2.2 * mann_whitney
    assert error(whole, "north", "auroc", "majority") < 1e-9
    monkeypatch.setattr(batches, "BATCH_BYTES", 1)
    apart = train(noise(tmp_path / "apart"))
    assert error(apart, "north", "auroc") == pytest.approx(error(whole, "north", "auroc"), rel=0.15)


def test_repeats_that_differ_by_more_than_patients_explain_widen_the_interval():
    def found(values):
        draws = 0.01 * stats.zscore(np.arange(400.0), ddof=1)
        evidence = Evidence(np.array([values]), np.full((1, 3), 200.0), np.array([10_000]), (200, 800), draws[None])
        return estimates([evidence], np.arange(3))[0]

    assert found([0.8, 0.8001, 0.8002]).error == pytest.approx(0.01, rel=1e-3)
    assert found([0.78, 0.8, 0.82]).error == pytest.approx(0.01, rel=1e-3)
    failed = found([0.5, 0.8, 0.82])
    assert failed.error == pytest.approx(np.std([0.5, 0.8, 0.82], ddof=1) * np.sqrt(1 / 3 + 1 / 4), rel=0.02)
    assert failed.freedom == pytest.approx(2, rel=0.02)


def test_patients_who_are_tested_unequally_often_show_as_much_of_their_variance_as_equals_would():
    patients, labels = np.array([0, 0, 0, 0, 1, 2, 2, 3, 4]), np.array([1, 1, 1, 1, 1, 1, 1, 0, 0])
    factors = evening(patients, labels)
    values = np.random.default_rng(0).normal(size=(200_000, 3))[:, patients[:7]]
    shown = ((values - values.mean(axis=1, keepdims=True)) * factors[:7]).var(axis=0)
    np.testing.assert_allclose(shown, 2 / 3, atol=0.01)
    np.testing.assert_allclose(factors[7:], 1)
