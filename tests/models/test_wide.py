"""Penalised regressions that are fitted from gradients, against other libraries and against Newton's method."""

import re

import numpy as np
import pandas as pd
import pytest
from consortium import Consortium
from regressions import KINDS, terms
from scipy.special import expit, softmax
from sklearn.linear_model import ElasticNet, LogisticRegression, Ridge
from studies import NO_RULES, rows, train, write_study
from wide_tables import scaled, wide_study, wide_table

import fedstudy
from fedstudy.models.regression.wide.losses import BY_GRADIENTS

BOTH = {"exact": {}, "pooled": {}}


def fitted(folder, family, table, model, data, **changes):
    return train(write_study(folder, table, **wide_study(family, model, data, **changes)))


def sites_of(folder, family, table, model, data, **changes):
    return Consortium(write_study(folder, table, **wide_study(family, model, data, **changes)))


def slopes(results, table, names, method="exact"):
    return terms(results, method).loc[names, "estimate"].to_numpy() * table[names].std(ddof=0).to_numpy()


def test_a_ridge_with_more_columns_than_patients_equals_scikit_learn_and_claims_no_error(tmp_path):
    table, names, data = wide_table("logistic", columns=90)
    results = fitted(tmp_path, "logistic", table, {"l2": 7}, data)
    reference = LogisticRegression(C=1 / 7, solver="newton-cholesky", tol=1e-13)
    reference.fit(scaled(table, names), table["outcome"])
    np.testing.assert_allclose(slopes(results, table, names), reference.coef_[0], atol=1e-7)
    found = terms(results)
    linear = found.loc["intercept", "estimate"] + table[names] @ found.loc[names, "estimate"]
    np.testing.assert_allclose(linear, reference.decision_function(scaled(table, names)), atol=1e-6)
    assert found[["std_error", "p"]].isna().all(axis=None) and found["note"].str.contains("l2 shrinks").all()


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [{"l2": 5}, {"l1": 2}, {"l1": 1, "l2": 3}], ids=str)
@pytest.mark.parametrize("family", KINDS)
def test_gradients_end_where_newtons_method_does(tmp_path, family, penalty):
    table, _, data = wide_table(family, patients=90)
    model = penalty | {"splines": [{"column": "x0", "knots": [-1, 0, 1]}], "interactions": [["x1", "x2"]]}
    ours = terms(fitted(tmp_path / "gradients", family, table, model, data))
    newton = terms(fitted(tmp_path / "newton", family, table, model, data, privacy=NO_RULES))
    unknown = ours["note"].str.contains("effective number")
    assert list(ours.index) == list(newton.index) and unknown.sum() == (family in ("linear", "poisson"))
    np.testing.assert_allclose(ours["estimate"][~unknown], newton["estimate"][~unknown], rtol=2e-5, atol=1e-6)
    assert ((ours["estimate"] == 0) == (newton["estimate"] == 0)).all() and ours["std_error"].isna().all()


@pytest.mark.slow
@pytest.mark.parametrize("l1", [0, 3])
def test_a_wide_linear_fit_equals_scikit_learn(tmp_path, l1):
    table, names, data = wide_table("linear", columns=384)
    results = fitted(tmp_path, "linear", table, {"l1": l1, "l2": 9}, data, methods=BOTH)
    reference = ElasticNet(12 / 71, l1_ratio=0.25, tol=1e-14, max_iter=100_000) if l1 else Ridge(9)
    reference.fit(scaled(table, names), table["outcome"] / 400)
    for method in BOTH:
        np.testing.assert_allclose(slopes(results, table, names, method) / 400, reference.coef_, atol=1e-7)


@pytest.mark.slow
def test_a_wide_multinomial_ridge_equals_scikit_learn_and_a_site_may_lack_a_class(tmp_path):
    table, names, data = wide_table("logistic", 120, 100, classes=list("abcd"))
    table.loc[(table["hospital"] == "west") & (table["outcome"] == "a"), "hospital"] = "north"
    results = fitted(tmp_path, "logistic", table, {"l2": 20}, data, methods={"exact": {}, "local": {}})
    for method, site, own in (("exact", "all", table), ("local", "west", table.query("hospital == 'west'"))):
        reference = LogisticRegression(C=1 / 20, solver="newton-cholesky", tol=1e-13)
        expected = reference.fit(scaled(own, names), own["outcome"]).predict_proba(scaled(own, names))
        found = rows(results.coefficients, method=method, site=site).pivot(columns="class", index="term")["estimate"]
        logits = np.pad(own[names] @ found.loc[names] + found.loc["intercept"], [(0, 0), (1, 0)])
        np.testing.assert_allclose(softmax(logits, axis=1)[:, -expected.shape[1] :], expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("model", [{"l2": "auto"}, {"l1": "auto"}, {"l1": "auto", "l2": "auto"}], ids=str)
@pytest.mark.parametrize("family", KINDS)
def test_exact_chooses_and_fits_as_pooled_does_in_every_trial(tmp_path, family, model):
    table, _, data = wide_table(family, patients=100, columns=50)
    sites = sites_of(tmp_path, family, table, model, data, methods=BOTH, evaluation={"test": 0.2, "repeats": 3})
    exact, pooled = map(sites.weights, BOTH)
    assert BY_GRADIENTS in pooled and exact["converged"].all() and not exact["is_tuning"].any()
    assert (exact["l2"] == pooled["l2"]).all() and (exact["l1"] == pooled["l1"]).all()
    np.testing.assert_allclose(exact["parameters"], pooled["parameters"], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("records", [1, 6])
def test_auto_predicts_new_patients_nearly_as_well_as_the_best_ridge(tmp_path, records):
    # A patient's records are nearly copies, so folds that split a patient would choose almost no penalty.
    table, names, data = wide_table("logistic", 1_150, 260, records)
    known, new = table[: 150 * records], table[150 * records :]
    sites = sites_of(tmp_path, "logistic", known, {"l2": "auto"}, data)
    inputs = ((new[names] - known[names].mean()) / known[names].std(ddof=0)).to_numpy()

    def loss(l2):
        ridge = LogisticRegression(C=1 / l2, solver="newton-cholesky").fit(scaled(known, names), known["outcome"])
        return -np.log(expit(np.where(new["outcome"] == "yes", 1, -1) * ridge.decision_function(inputs))).mean()

    losses = list(map(loss, np.logspace(0, 4, 9)))
    assert loss(sites.weights("exact")["l2"][0]) < 1.04 * min(losses) < 0.9 * max(losses)


@pytest.mark.parametrize(("patients", "by_gradients"), [(32, True), (33, False)])
def test_three_patients_to_a_coefficient_decide_which_sums_leave(tmp_path, patients, by_gradients):
    table, _, data = wide_table("logistic", patients, 10, records=2)
    sites = sites_of(tmp_path, "logistic", table, {"l2": 3}, data, methods=BOTH)
    assert [BY_GRADIENTS in sites.weights(method) for method in BOTH] == [by_gradients] * 2


def test_an_unpenalised_fit_that_is_too_wide_is_refused_with_the_remedy(tmp_path):
    table, _, data = wide_table("logistic")
    with pytest.raises(fedstudy.StudyError, match=r'41 parameters need 123 training patients(.|\n)*l2 = "auto"'):
        fitted(tmp_path, "logistic", table, {}, data)


def test_gradients_of_a_handful_of_patients_are_refused(tmp_path):
    table, _, data = wide_table("logistic", patients=19)
    with pytest.raises(fedstudy.StudyError, match=r"Even its gradients .* needs 20 training patients"):
        fitted(tmp_path, "logistic", table, {"l2": 3}, data)


def test_without_enough_cases_for_folds_a_usual_penalty_is_taken_and_named(tmp_path):
    table, _, data = wide_table("logistic")
    table["outcome"] = np.where(table.index < 5, "yes", "no")
    found = terms(fitted(tmp_path, "logistic", table, {"l2": "auto"}, data)).loc["l2"]
    assert found["estimate"] == pytest.approx(10**1.5) and "too few patients" in found["note"]


@pytest.mark.slow
def test_a_poisson_fit_lifts_its_bound_on_an_overshoot(tmp_path):
    table, names, data = wide_table("poisson", patients=90)
    # Twins with counts of 0 and 900 must share one rate, which is far beyond the first's bound.
    table.loc[1, names], table.loc[:1, ["outcome", "years"]] = table.loc[0, names], [[0, 1], [900, 1]]
    each = ({}, {"privacy": NO_RULES})
    ours, newton = (sites_of(tmp_path / str(len(own)), "poisson", table, {"l2": 5}, data, **own) for own in each)
    assert newton.weights("exact")["reach"] > 10
    np.testing.assert_allclose(*(own.weights("exact")["parameters"][..., 1:] for own in (ours, newton)), atol=1e-6)


@pytest.mark.slow
def test_a_whole_study_reports_and_its_saved_model_predicts(tmp_path):
    table, names, data = wide_table("logistic", columns=384)
    evaluation = {"test": 0.2, "repeats": 2, "final_fit": True}
    changes = wide_study("logistic", {"l2": "auto"}, data, methods=BOTH | {"local": {}}, evaluation=evaluation)
    results = fedstudy.run(write_study(tmp_path, table, **changes), out=tmp_path / "out")
    exact, pooled = (rows(results.metrics, method=method)["value"] for method in BOTH)
    np.testing.assert_allclose(exact, pooled, atol=1e-5)
    found = terms(results)
    assert "cross-validation over 5 folds" in found.loc["l2", "note"]
    risks = fedstudy.load_model(results.folder / "models" / "main" / "exact").predict(table)
    expected = expit(found.loc["intercept", "estimate"] + table[names] @ found.loc[names, "estimate"])
    np.testing.assert_allclose(pd.DataFrame(risks).filter(like="yes").iloc[:, 0], expected, atol=1e-5)


@pytest.mark.slow
def test_the_report_of_a_very_wide_fit_lists_its_largest_terms_whatever_their_units(tmp_path):
    table, names, data = wide_table("logistic", columns=1_100)
    table[names[::2]] *= 1_000
    changes = wide_study("logistic", {"l2": 100.0}, data, methods={"exact": {}})
    results = fedstudy.run(write_study(tmp_path, table, **changes), out=tmp_path / "out")
    section = (results.folder / "report.html").read_text(encoding="utf-8").split('id="coefficients"')[1]
    listed = [word for word in re.findall(r">([^<>]+)</th>", section.split("</table>")[0]) if word in names]
    assert listed == [names[at] for at in np.argsort(-np.abs(slopes(results, table, names)))[:100]]
    assert "Of 1,100 terms, these are the 100 with the largest effects" in section
