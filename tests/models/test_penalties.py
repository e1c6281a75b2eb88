"""Ridge, lasso, their automatic choice and Firth's correction, against other implementations and sums on paper."""

import numpy as np
import pandas as pd
import pytest
from consortium import Consortium
from regressions import SLOPES, TERMS, assert_terms, fit, generated, study_of, terms
from scipy.optimize import minimize
from scipy.special import expit, rel_entr
from sklearn.linear_model import ElasticNet, LogisticRegression, Ridge
from studies import COLUMNS, write_study

from fedstudy.models.regression.derivatives import Derivatives
from fedstudy.models.regression.penalties.cross_validation import best_penalties

UNSCALED = {"preprocess": {"scale": "none"}}
BOTH = {"exact": {}, "pooled": {}}


def inputs_of(table):
    return pd.get_dummies(table[list(COLUMNS)], drop_first=True).astype(float)


@pytest.mark.parametrize("l2", [0, 30])
def test_a_linear_elastic_net_equals_scikit_learn_on_the_standardised_outcome(tmp_path, l2):
    table = generated("linear")
    # An SD of 400 is one that rounding leaves as it is.
    table["outcome"] *= 400 / table["outcome"].std(ddof=0)
    found = terms(fit(tmp_path, "linear", table, {"l1": 12, "l2": l2}, **UNSCALED))
    reference = ElasticNet((12 + l2) / 260, l1_ratio=12 / (12 + l2), tol=1e-14, max_iter=10_000)
    reference.fit(inputs_of(table), table["outcome"] / 400)
    assert 0 < (reference.coef_ == 0).sum() < 5
    assert_terms(found, 400 * np.append(reference.intercept_, reference.coef_))
    assert found.loc[TERMS, "std_error"].isna().all() and found.loc[TERMS, "note"].str.contains("l1").all()


def test_a_logistic_lasso_meets_the_conditions_of_its_minimum_with_a_copied_column(tmp_path):
    table = generated("logistic").assign(copy=lambda table: table["dose"])
    data = {"columns": COLUMNS | {"copy": {"type": "number"}}}
    once = terms(fit(tmp_path, "logistic", table, {"l1": 4}, **UNSCALED)).loc[TERMS, "estimate"].to_numpy()
    columns = np.column_stack([np.ones(260), inputs_of(table)])
    gradient = columns.T @ ((table["outcome"] == "yes") - expit(columns @ once))
    assert 0 < (once == 0).sum() < 5 and (np.abs(gradient[once == 0]) < 4).all()
    np.testing.assert_allclose(gradient[once != 0], (4 * np.sign(once) * (np.arange(6) > 0))[once != 0], atol=1e-5)
    twice = terms(fit(tmp_path / "twice", "logistic", table, {"l1": 4}, data=data, **UNSCALED))
    assert_terms(twice, np.delete(once, 2), names=np.delete(TERMS, 2))


@pytest.mark.parametrize("spread", [0.1, 0.3, 1.0])
def test_for_least_squares_the_choice_minimises_the_textbook_criterion(spread):
    rng = np.random.default_rng(0)
    columns = np.column_stack([np.ones(60), rng.normal(1, 1, (60, 12))])
    outcome, slopes = 3 + columns[:, 1:] @ rng.normal(0, spread, 12) + rng.normal(size=60), np.arange(13) > 0

    def criterion(l2):
        hat = columns @ np.linalg.solve(columns.T @ columns + np.diag(l2 * slopes), columns.T)
        return ((outcome - hat @ outcome) ** 2).sum() / (60 - np.trace(hat)) ** 2

    start = rng.normal(size=13)
    start[0] += (outcome - columns @ start).mean()
    residuals = outcome - columns @ start
    sums = Derivatives(0, columns.T @ residuals, columns.T @ columns, 60, 60, pearson=residuals @ residuals)
    best = min(10 ** (np.arange(-30, 29) / 10), key=criterion)
    assert best_penalties(start, sums, slopes, None, 0) == pytest.approx((best, 0))


def wide(spread, signals=30, records=1):
    """1,500 rows of 30 columns. With several `records`, each patient's are copies of one."""
    rng, names = np.random.default_rng(0), [f"x{at}" for at in range(30)]
    table = pd.DataFrame(rng.normal(size=(1500 // records, 30)), columns=names)
    linear = table.to_numpy() @ (spread * rng.choice([-1, 1], 30) * (np.arange(30) < signals)) - 1
    table = table.assign(outcome=np.where(rng.random(len(table)) < expit(linear), "yes", "no"), patient=table.index)
    table = table.assign(hospital=np.resize(list("abc"), len(table)), amount=linear + rng.normal(0, 3, len(table)))
    table["risk"] = expit(linear)
    data = {"columns": {name: {"type": "number"} for name in names}, "drop_duplicates": False}
    return pd.concat([table] * records), names, data


@pytest.mark.parametrize("spread", [0.15, 0.5])
def test_auto_predicts_as_well_as_knowing_the_slopes_variance_and_the_fit_is_that_ridge(tmp_path, spread):
    table, names, data = wide(spread)
    results = fit(tmp_path, "logistic", table, {"l2": "auto"}, data=data, methods=BOTH, **UNSCALED)
    l2 = terms(results).loc["l2", "estimate"]
    ridge, knowing = (
        LogisticRegression(C=variance, solver="newton-cholesky", tol=1e-12).fit(table[names], table["outcome"])
        for variance in (1 / l2, spread**2)
    )
    risks = np.column_stack([1 - table["risk"], table["risk"]])
    ours, theirs = (rel_entr(risks, one.predict_proba(table[names])).sum() for one in (ridge, knowing))
    assert ours < 1.1 * theirs
    for method in BOTH:
        assert_terms(
            terms(results, method), [*ridge.intercept_, *ridge.coef_[0], l2], names=["intercept", *names, "l2"]
        )


def test_auto_shrinks_noise_hard_but_not_to_nothing(tmp_path):
    table, _, data = wide(0)
    assert 300 < terms(fit(tmp_path, "logistic", table, {"l2": "auto"}, data=data)).loc["l2", "estimate"] < 1e4


def test_auto_leaves_out_whole_patients(tmp_path):
    table, _, data = wide(0.15, records=5)
    # Five copies make the likelihood five times as sure, so the penalty must be five times 1 / 0.15².
    assert 0.4 < terms(fit(tmp_path, "logistic", table, {"l2": "auto"}, data=data)).loc["l2", "estimate"] / 222 < 2.5


@pytest.mark.slow
@pytest.mark.parametrize("model", [{"l1": "auto"}, {"l1": "auto", "l2": "auto"}])
def test_the_automatic_lasso_keeps_the_signals_and_drops_most_noise(tmp_path, model):
    table, names, data = wide(0.8, signals=3)
    results = fit(tmp_path, "logistic", table, model, data=data, methods=BOTH)
    found = terms(results)
    assert (found.loc[names[:3], "estimate"].abs() > 0.5).all() and (found.loc[names[3:], "estimate"] == 0).sum() > 13
    assert_terms(terms(results, "pooled"), found["estimate"], names=found.index)


def test_an_automatic_linear_ridge_does_not_depend_on_the_outcomes_units(tmp_path):
    table, names, data = wide(0.15)
    results = fit(
        tmp_path, "linear", table.assign(outcome=1e4 * table["amount"]), {"l2": "auto"}, data=data, **UNSCALED
    )
    found = terms(results)
    assert 0.4 < found.loc["l2", "estimate"] * (0.15 / 3) ** 2 < 2.5
    ridge = Ridge(found.loc["l2", "estimate"]).fit(table[names], 1e4 * table["amount"])
    assert_terms(found, ridge.coef_, names=names)


def test_firth_adds_half_a_patient_to_each_cell_of_a_table_with_an_empty_one(tmp_path):
    table = generated("logistic")
    table.loc[table["sex"] == "m", "outcome"] = "yes"
    found = terms(fit(tmp_path, "logistic", table, {"firth": True}, data={"columns": {"sex": COLUMNS["sex"]}}))
    cells = pd.crosstab(table["sex"], table["outcome"]) + 0.5
    odds = np.log(cells["yes"] / cells["no"])
    assert_terms(found, [odds["f"], odds["m"] - odds["f"]], names=["intercept", "sex=m"])


def test_firth_adds_half_an_event_to_a_level_with_none(tmp_path):
    table = generated("poisson")
    table.loc[table["sex"] == "m", "outcome"] = 0
    found = terms(fit(tmp_path, "poisson", table, {"firth": True}, data={"columns": {"sex": COLUMNS["sex"]}}))
    sums = table.groupby("sex")[["outcome", "years"]].sum()
    rates = np.log((sums["outcome"] + 0.5) / sums["years"])
    assert_terms(found, [rates["f"], rates["m"] - rates["f"]], names=["intercept", "sex=m"])


def test_firth_is_the_maximum_under_complete_separation(tmp_path):
    table = generated("logistic").assign(outcome=lambda table: np.where(table["age"] > 60, "yes", "no"))
    results = fit(tmp_path, "logistic", table, {"firth": True}, methods=BOTH)
    columns, case = np.column_stack([np.ones(260), inputs_of(table)]), (table["outcome"] == "yes").to_numpy()

    def loss(estimates):
        linear = columns @ estimates
        information = columns.T * expit(linear) * expit(-linear) @ columns
        return (np.logaddexp(0, linear) - case * linear).sum() - np.linalg.slogdet(information)[1] / 2

    found = terms(results).loc[TERMS, "estimate"].to_numpy()
    assert loss(found) < minimize(loss, found * 0.9, method="Powell").fun + 1e-9
    assert terms(results).loc[SLOPES, "std_error"].notna().all()
    assert_terms(terms(results, "pooled"), found)


@pytest.mark.slow
def test_exact_and_pooled_choose_alike_in_every_trial_of_a_linear_regression(tmp_path):
    changes = study_of("linear", {"l2": "auto"}, methods=BOTH, evaluation={"test": 0.2, "repeats": 12})
    sites = Consortium(write_study(tmp_path, generated("linear"), **changes))
    exact, pooled = map(sites.weights, BOTH)
    assert exact["blurred"][1:].all() and len(set(exact["l2"])) > 1
    for name in ("l2", "parameters", "inverse"):
        np.testing.assert_allclose(exact[name], pooled[name], atol=1e-9)
