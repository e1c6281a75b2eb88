"""Cox regression across sites, against statsmodels and R on the pooled rows."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from follow_up import CoxFit, followed, survival_study
from r import r
from statsmodels.duration.hazard_regression import PHReg

from fedstudy.models.survival.partial_likelihood import strata
from fedstudy.preprocess.follow_up.risk_sets import RiskSets
from fedstudy.preprocess.follow_up.time_grid import TimeGrid
from fedstudy.problems import StudyError
from fedstudy.study.loading.load import load_study

TERMS = ["age", "dose", "sex=m", "stage=II", "stage=III"]
BASELINES = ["by-site", "shared"]


def pooled(table, baseline, ties="efron", cause=1):
    """It takes a row to be at risk at its entry, so entries are put off a little."""
    columns = pd.get_dummies(table[["age", "dose", "sex", "stage"]], prefix_sep="=", dtype=float)[TERMS]
    sites = table["hospital"].to_numpy() if baseline == "by-site" else None
    entries = np.where(table["entry"] > 0, table["entry"] + 1e-9, 0)
    model = PHReg(table["time"], columns, table["outcome"] == cause, entry=entries, strata=sites, ties=ties)
    return model.fit(tol=1e-12)


def assert_equal(terms, estimates, errors):
    assert terms["estimate"].to_numpy() == pytest.approx(np.asarray(estimates), rel=1e-6)
    assert terms["std_error"].to_numpy() == pytest.approx(np.asarray(errors), rel=1e-6)


@pytest.mark.parametrize("baseline", BASELINES)
@pytest.mark.parametrize(("ties", "tick", "late"), [("efron", None, False), ("efron", 2, True), ("breslow", 2, True)])
def test_it_equals_the_pooled_fit(tmp_path, baseline, ties, tick, late):
    table = followed(tick=tick, late=late)
    fit = CoxFit(survival_study(tmp_path, table, model={"baseline": baseline, "ties": ties}))
    expected = pooled(table, baseline, ties)
    assert_equal(fit.terms.loc[TERMS], expected.params, expected.bse)


@pytest.mark.parametrize("arm", ["exact", "pooled"])
def test_under_the_rules_a_shared_baseline_is_the_pooled_fit_on_the_grids_times(tmp_path, arm):
    table = followed(causes=2, late=True)
    fit = CoxFit(survival_study(tmp_path, table, True, model={"baseline": "shared"}, methods={arm: {}}), arm)
    values = np.column_stack([table["time"], table["entry"].where(table["entry"] > 0, -1)])
    times, entries = TimeGrid.of(fit.preprocessing).moved(table["outcome"].to_numpy(), values).T
    moved = table.assign(time=times, entry=entries)
    for cause in (1, 2):
        expected = pooled(moved, "shared", cause=cause)
        assert_equal(fit.terms[fit.terms["outcome"] == str(cause)], expected.params, expected.bse)
    for groups in (moved.groupby(["outcome", "time"]), moved[entries > 0].groupby("entry")):
        for _, group in groups:
            elsewhere = len(group) - group["hospital"].value_counts().max()
            assert len(group) >= 5 and not 0 < elsewhere < 5


@pytest.mark.parametrize("arm", ["exact", "pooled"])
def test_times_of_zero_and_sites_with_no_event_or_two_patients_count_in_full(tmp_path, arm):
    table = followed({"a": 110, "b": 70, "no event": 30, "one event": 20, "two patients": 2}, tick=1)
    table.loc[:7, "time"] = 0
    table.loc[table["hospital"].str.endswith("event"), "outcome"] = 0
    table.loc[[215, 230], ["outcome", "time"]] = 1, 0.5
    expected = pooled(table, "by-site")
    assert_equal(
        CoxFit(survival_study(tmp_path, table, True, methods={arm: {}}), arm).terms, expected.params, expected.bse
    )


@pytest.mark.slow
@pytest.mark.parametrize("baseline", BASELINES)
def test_a_level_with_no_event_has_no_estimate_and_leaves_the_others_right(tmp_path, baseline):
    table = followed(tick=1)
    table.loc[table["stage"] == "III", "outcome"] = 0
    fit = CoxFit(survival_study(tmp_path, table, model={"baseline": baseline}))
    assert np.isnan(fit.terms.loc["stage=III", "estimate"]) and "no event" in fit.terms.loc["stage=III", "note"]
    without = CoxFit(survival_study(tmp_path / "b", table[table["stage"] != "III"], model={"baseline": baseline}))
    assert_equal(fit.terms.iloc[:4], *without.terms.iloc[:4][["estimate", "std_error"]].to_numpy().T)
    assert fit.tests["df"].to_dict() == {"age": 1, "dose": 1, "sex": 1, "stage": 1, "GLOBAL": 4}


def test_collinear_and_site_level_columns_say_why_they_have_no_estimate(tmp_path):
    table = followed().assign(twice=lambda own: 2 * own["dose"], beds=lambda own: own["hospital"].map(ord) / 7)
    columns = {name: {"type": "number"} for name in ("age", "dose", "twice", "beds")}
    terms = CoxFit(survival_study(tmp_path, table, data={"columns": columns})).terms
    assert terms.loc["dose", "note"] == "collinear with twice" and "at any one site" in terms.loc["beds", "note"]
    expected = PHReg(table["time"], table[["age", "dose"]], table["outcome"], strata=table["hospital"]).fit()
    assert_equal(terms.loc[["age"]], expected.params[:1], expected.bse[:1])


def test_a_cause_that_is_too_rare_counts_as_censoring_and_says_so(tmp_path):
    table = followed()
    table["outcome"] = np.where(np.arange(len(table)) < 3, 1, 2 * table["outcome"])
    terms, expected = CoxFit(survival_study(tmp_path, table, True)).terms, pooled(table, "by-site", cause=2)
    assert terms[terms["outcome"] == "1"]["note"].str.contains("too few").all()
    assert_equal(terms[terms["outcome"] == "2"], expected.params, expected.bse)


@pytest.mark.parametrize("late", [False, True])
def test_risk_sets_keep_their_digits_when_relative_hazards_span_any_range(late):
    rng = np.random.default_rng(0)
    times, columns = np.arange(1.0, 41), np.column_stack([np.arange(40.0), rng.normal(size=40)])
    entries, linear = times - 4.5 if late else np.full(40, -1), columns @ [30 if late else -30, 20]
    sets = RiskSets.at(times, times, entries, np.ones(40, dtype=bool))
    found = [stratum for *_, stratum in strata(sets, columns, np.ones(40), linear, efron=True)]
    logs = np.where((entries < times[:, None]) & (times[:, None] <= times), linear, -np.inf)
    totals = np.logaddexp.reduce(logs, axis=1)
    assert sum(one.loss_of_events + one.ties.loss for one in found) == pytest.approx((totals - linear).sum())
    expected = (columns - np.exp(logs - totals[:, None]) @ columns).sum(axis=0)
    assert sum(one.gradient() for one in found) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("model", "key"), [({"site_intercepts": True}, "site_intercepts"), ({"baseline": "shared", "firth": True}, "firth")]
)
def test_settings_that_cannot_go_together_are_refused(tmp_path, model, key):
    with pytest.raises(StudyError, match=rf"(?s){key}.*baseline = "):
        load_study(survival_study(tmp_path, followed(), model=model), {})


@pytest.mark.slow
@pytest.mark.parametrize("baseline", BASELINES)
@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_robust_errors_and_the_test_of_proportional_hazards_equal_r(tmp_path, baseline, ties):
    table = followed(causes=2, tick=1, late=True)
    table["patient"] = table["hospital"] + (table.index // 2).astype(str)
    model = {"baseline": baseline, "ties": ties, "interactions": [["age", "sex"]]}
    fit = CoxFit(survival_study(tmp_path, table, model=model))
    script = f"""library(survival)
    fit <- coxph(Surv(entry, time, outcome == 2) ~ age + dose + sex + stage + age:sex
                 {"+ strata(hospital)" * (baseline == "by-site")}, d, cluster = patient, ties = "{ties}", eps = 1e-11)
    list(estimate = unname(coef(fit)), error = unname(sqrt(diag(vcov(fit)))), tests = unname(cox.zph(fit)$table))"""
    expected = r(script, d=table)
    assert_equal(fit.terms[fit.terms["outcome"] == "2"], expected["estimate"], expected["error"])
    tests = fit.tests[fit.tests["cause"] == "2"]
    assert list(tests.index) == ["age", "dose", "sex", "stage", "age * sex", "GLOBAL"]
    assert tests[["chi_square", "df", "p"]].to_numpy() == pytest.approx(np.array(expected["tests"]), rel=1e-6)


@pytest.mark.slow
def test_firths_correction_maximises_the_penalised_partial_likelihood(tmp_path):
    table = followed({"a": 40, "b": 30, "c": 20}, tick=1)
    table.loc[table["stage"] == "III", "outcome"] = 0
    terms = CoxFit(survival_study(tmp_path, table, model={"firth": True})).terms
    script = """library(survival)
    penalised <- function(at) {
      fit <- coxph(Surv(time, outcome) ~ age + dose + sex + stage + strata(hospital), d, init = at, iter.max = 0)
      fit$loglik[1] - determinant(fit$var)$modulus[1] / 2
    }
    at <- found$estimate
    sapply(1:5, function(one) (penalised(at + 1e-5 * (1:5 == one)) - penalised(at - 1e-5 * (1:5 == one))) / 2e-5)"""
    assert r(script, d=table, found=terms[["estimate"]]) == pytest.approx(np.zeros(5), abs=1e-4)


@pytest.mark.slow
def test_the_speed_benchmarks_two_sides_fit_the_same_model():
    script = Path(__file__).parents[2] / "benchmarks" / "cox_speed.py"
    r("1")  # skips the test where there is no R
    printed = subprocess.check_output([sys.executable, script, "--rows", "2000", "--columns", "3", "--days"], text=True)
    assert float(printed.split()[-1]) < 1e-6 and "times R's" in printed
