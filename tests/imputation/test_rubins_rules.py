"""Regressions on the completed sets, against statsmodels and R's mice."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from gaps import SIZES, Imputed, whole, with_gaps
from r import r
from scipy import stats

from fedstudy.models.regression.terms.joint_tests import joint_tests
from fedstudy.problems import StudyError
from fedstudy.testing.sample_study import OUTCOMES

TERMS = "age + marker + factor(smoker) + factor(stage)"
SURVIVAL = OUTCOMES["survival"] | {"classes": ["no", "yes"]}
FAMILIES = {
    "logistic": ({}, f"glm(label ~ {TERMS}, binomial, own, control = list(epsilon = 1e-14))"),
    "linear": (OUTCOMES["number"] | {"label": "amount"}, f"lm(value ~ {TERMS}, own)"),
    "cox": (SURVIVAL, f"coxph(Surv(value, label) ~ {TERMS} + strata(hospital), own, eps = 1e-11)"),
}


def patients(**changes):
    table = with_gaps(whole(**changes))
    return table.assign(time=np.random.default_rng(2).exponential(np.exp(-0.5 * table["amount"])))


def terms_of(fit):
    return [at for at, one in enumerate(fit.estimands) if one.kind in ("intercept", "slope")]


def test_the_fit_is_rubins_rules_on_statsmodels_fits_of_the_completed_sets(tmp_path):
    study = Imputed(tmp_path, patients())
    formula = "label ~ age + marker + C(smoker) + C(stage)"
    fits = [smf.logit(formula, own).fit(disp=0, tol=1e-12) for _, own in study.sets().groupby("set")]
    order = [0, 4, 5, 1, 2, 3]  # statsmodels puts the levels first
    values = np.array([fit.params.to_numpy()[order] for fit in fits])
    within = np.mean([fit.cov_params().to_numpy()[np.ix_(order, order)] for fit in fits], axis=0)
    added = (1 + 1 / 5) * np.cov(values.T)
    share = np.diag(added) / np.diag(within + added)
    df = 1 / (share**2 / 4 + 1 / (595 / 597 * 594 * (1 - share)))

    fit = study.estimates()
    np.testing.assert_allclose(fit.values, values.mean(axis=0), rtol=1e-7)
    np.testing.assert_allclose(fit.covariance, within + added, rtol=1e-6, atol=1e-12)
    np.testing.assert_allclose(fit.df, df, rtol=1e-6)
    reach = stats.t.ppf(0.975, df) * np.sqrt(np.diag(within + added))
    np.testing.assert_allclose([row.high for row in fit.coefficients()], fit.values + reach, rtol=1e-6)
    assert share[2] > 0.1

    # D1 for the two terms of stage, which have 2 x 4 degrees of freedom between the sets.
    inverse, stage = np.linalg.inv(within[4:, 4:]), fit.values[4:]
    increase = np.trace(added[4:, 4:] @ inverse) / 2
    statistic, large = stage @ inverse @ stage / 2 / (1 + increase), 4 + 4 * (1 + 0.75 / increase) ** 2
    df = 1 / (1 / large + (1 + increase) / (595 / 597 * 594))
    (test,) = joint_tests(fit)
    assert test.wald == pytest.approx((statistic, 2, df, stats.f.sf(statistic, 2, df)), rel=1e-5)


def test_a_study_with_no_gap_is_the_plain_one_and_asks_nothing_more(tmp_path):
    found = []
    for impute in ("median", "multiple"):
        study, asked = Imputed(tmp_path / impute, whole(), preprocess={"impute": impute}), []
        study.tap(lambda site, request, reply, asked=asked: asked.append(len(reply)))
        found.append((study.estimates(), asked))
    (plain, before), (imputed, after) = found
    np.testing.assert_allclose(imputed.values, plain.values, rtol=1e-9)
    np.testing.assert_allclose(imputed.covariance, plain.covariance, rtol=1e-6)
    assert imputed.pooling is None and np.isinf(imputed.df).all() and before == after


@pytest.mark.slow
def test_round_trips_do_not_grow_with_the_imputations_or_the_repeats(tmp_path):
    trips = []
    for count in (2, 8):
        changes = {"preprocess": {"imputations": count}, "evaluation": {"repeats": count // 2, "test": 0.2}}
        study, asked = Imputed(tmp_path / str(count), patients(), **changes), []
        study.tap(lambda site, request, reply, asked=asked: asked.append(site))
        study.fit("exact")
        trips.append(asked.count("west"))
    assert trips[1] <= trips[0] + 3


@pytest.mark.slow
def test_exact_and_pooled_agree_and_a_trial_owes_nothing_to_its_batch(tmp_path):
    changes = {"methods": {"exact": {}, "pooled": {}}, "evaluation": {"repeats": 2, "test": 0.2}}
    study, alone = (Imputed(tmp_path / name, patients(), **changes) for name in ("both", "first"))
    alone.trials = alone.trials[:1]
    exact, pooled, first = study.estimates(), study.estimates("pooled"), alone.estimates()
    for other in (pooled, first):
        np.testing.assert_allclose(other.values, exact.values, rtol=1e-7)
        np.testing.assert_allclose(other.std_errors, exact.std_errors, rtol=1e-6)
    assert exact.pooling.missing_information.max() > 0.1


def test_differential_privacy_refuses_it(tmp_path):
    changes = {"model": {"type": "mlp"}, "methods": {"fedavg": {}}, "privacy": {"dp": {"epsilon": 3}}}
    with pytest.raises(StudyError, match=r"preprocess\.impute.*Under privacy\.dp"):
        Imputed(tmp_path, patients(), **changes)


@pytest.mark.slow
@pytest.mark.parametrize("model", FAMILIES)
def test_the_pooling_equals_that_of_mice_on_the_same_sets(tmp_path, model):
    data, call = FAMILIES[model]
    study = Imputed(tmp_path, patients(), data=data, model={"type": model})
    script = f"""
        library(survival)
        fits <- mice::as.mira(lapply(split(sets, sets$set), function(own) {call}))
        mice::pool(fits, dfcom = {"sum(sets$label[sets$set == 0]) - 5" if model == "cox" else "NULL"})$pooled[-1]
    """
    theirs, fit = pd.DataFrame(r(script, sets=study.sets())), study.estimates()
    ours = {"estimate": fit.values, "t": fit.std_errors**2, "df": fit.df, "fmi": fit.pooling.missing_information}
    for name, values in ours.items():
        np.testing.assert_allclose(values[terms_of(fit)], theirs[name], rtol=1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("model", FAMILIES)
def test_the_results_agree_with_mice_on_the_pooled_rows_within_monte_carlo_error(tmp_path, model):
    (data, call), table, count = FAMILIES[model], patients(), 40
    fit = Imputed(tmp_path, table, data=data, model={"type": model}, preprocess={"imputations": count}).estimates()
    table = table.assign(label=1 * (table["outcome"] == "yes"), value=table["time" if model == "cox" else "amount"])
    outcome = {"logistic": "'label'", "linear": "'value'", "cox": "'label', 'hazard'"}[model]
    script = f"""
        library(survival)
        for (name in c("smoker", "stage", "hospital")) rows[[name]] <- factor(rows[[name]], exclude = "")
        rows$hazard <- mice::nelsonaalen(rows, value, label)
        uses <- mice::make.predictorMatrix(rows)
        uses[, !colnames(uses) %in% c("age", "marker", "smoker", "stage", "hospital", {outcome})] <- 0
        sets <- mice::mice(rows, {count}, predictorMatrix = uses, seed = 1, printFlag = FALSE,
                           defaultMethod = c("norm", "logreg", "polyreg", "polyreg"))
        mice::pool(lapply(mice::complete(sets, "all"), function(own) {call}))$pooled[-1]
    """
    theirs = pd.DataFrame(r(script, rows=table[["age", "marker", "smoker", "stage", "hospital", "label", "value"]]))
    own = terms_of(fit)
    noise = np.hypot(fit.pooling.monte_carlo_errors[own], np.sqrt(theirs["b"] / count))
    assert (np.abs(fit.values[own] - theirs["estimate"]) < 3 * noise).all()
    # Each side's variance between the sets is itself an estimate, with count - 1 degrees of freedom.
    noise = np.hypot(np.diag(fit.pooling.between)[own], theirs["b"]) * np.sqrt(2 / (count - 1))
    assert (np.abs(fit.std_errors[own] ** 2 - theirs["t"]) < 3 * noise + 0.03 * theirs["t"]).all()


@pytest.mark.slow
def test_meta_takes_no_slope_from_a_site_that_never_recorded_the_column_and_random_intercepts_are_pooled(tmp_path):
    table = with_gaps(whole(SIZES | {"east": 150}), ["marker"])
    table.loc[table["hospital"] == "east", "marker"] = np.nan
    methods = {"meta": {}, "mixed": {"type": "exact", "model": {"site_intercepts": "random"}}}
    study = Imputed(tmp_path, table, methods=methods, preprocess={"imputations": 3}, evaluation={"reference": "meta"})
    meta, mixed = study.estimates("meta"), study.estimates("mixed")
    notes = {one.name: one.note for one in meta.estimands}
    assert (notes["age"], notes["marker"]) == ("pooled from 4 sites", "pooled from 3 sites")
    assert meta.values[2] == pytest.approx(mixed.values[2], abs=0.15) and mixed.pooling.missing_information[2] > 0.05
