"""Random intercepts equal R's mixed models on the pooled rows."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from clustered import DATA, FORMULA, SIZES, SLOPES, Fit, clustered, random, study_of
from numpy.testing import assert_allclose
from r import r
from scipy.integrate import quad
from scipy.optimize import minimize_scalar
from scipy.special import expit
from scipy.stats import norm
from studies import one, rows, train, write_study

import fedstudy
from fedstudy.data.records import Part
from fedstudy.problems import StudyError

_MIXED = f"outcome ~ {FORMULA} + (1 | hospital)"
_COUNTS = f"{_MIXED} + offset(log(years))"
_TIGHT = "control = glmerControl(optimizer = 'bobyqa', optCtrl = list(rhoend = 1e-9))"
_LME4 = "list(slopes = coef(summary(m))[-1, 1:2], sd = sqrt(VarCorr(m)$hospital[1]))"
_IN_R = {
    "logistic": f"m <- glmer({_MIXED}, d, binomial, nAGQ = 25, {_TIGHT}); {_LME4}",
    "linear": f"m <- lmer({_MIXED}, d); {_LME4}",
    "poisson": f"m <- glmer({_COUNTS}, d, poisson, nAGQ = 25, {_TIGHT}); {_LME4}",
    "negative_binomial": f"""m <- glmmTMB::glmmTMB({_COUNTS}, d, glmmTMB::nbinom2)
        list(slopes = coef(summary(m))$cond[-1, 1:2], sd = sqrt(VarCorr(m)$cond$hospital[1]))""",
    "ordinal": f"""d$outcome <- factor(d$outcome); m <- ordinal::clmm({_MIXED}, data = d, nAGQ = 25)
        list(slopes = coef(summary(m))[-(1:3), 1:2], sd = m$ST[[1]][1])""",
    # With Breslow's rule, a Cox regression is a Poisson one of each patient at each time of an event.
    "cox": f"""times <- sort(unique(d$time[d$outcome == 1]))
        d <- do.call(rbind, lapply(times, function(t)
            transform(d[d$time >= t, ], outcome = outcome * (time == t), step = factor(t, times))))
        m <- glmer({_MIXED} + step, d, poisson, nAGQ = 15, {_TIGHT})
        list(slopes = coef(summary(m))[2:6, 1:2], sd = sqrt(VarCorr(m)$hospital[1]))""",
}


def fitted(folder, family, table, model=None, **changes):
    return Fit(study_of(folder, family, table, model=random(family) | (model or {}), **changes))


@pytest.mark.slow
@pytest.mark.parametrize("family", DATA)
def test_estimates_errors_and_sd_equal_rs(tmp_path, family):
    # glmmTMB has only Laplace's approximation, which needs sites that are not tiny.
    table = clustered(family, dict.fromkeys("abcdefgh", 80) if family == "negative_binomial" else SIZES)
    table = table.assign(age=(table["age"] - 60) / 10, time=table["time"].clip(upper=7))
    fit = fitted(tmp_path, family, table, {"ties": "breslow"} if family == "cox" else {})
    theirs = r(f"library(lme4)\n{_IN_R[family]}", d=table)
    estimates, errors = np.array(theirs["slopes"]).T
    assert_allclose(fit.terms.loc[SLOPES, "estimate"], estimates, atol=1e-3 * errors.min(), rtol=1e-3)
    assert_allclose(fit.terms.loc[SLOPES, "std_error"], errors, rtol=1e-3)
    assert_allclose(fit.sd, theirs["sd"], rtol=1e-3)


@pytest.mark.slow
def test_a_frailty_with_efrons_rule_is_near_coxphs_penalised_fit(tmp_path):
    table = clustered("cox", dict.fromkeys("abcdefgh", 150))
    fit = fitted(tmp_path, "cox", table)
    frailty = f"frailty(hospital, distribution = 'gaussian', theta = {fit.sd**2}, sparse = FALSE)"
    script = f"library(survival); m <- coxph(Surv(time, outcome) ~ {FORMULA} + {frailty}, d)"
    estimates, errors = r(f"{script}; list(coef(m)[1:5], sqrt(diag(m$var))[1:5])", d=table)
    assert_allclose(fit.terms.loc[SLOPES, "estimate"], estimates, atol=1e-3)
    assert_allclose(fit.terms.loc[SLOPES, "std_error"], errors, rtol=3e-3)


def test_the_sd_maximises_the_likelihood_that_scipy_integrates(tmp_path):
    table = clustered("logistic", sd=1.5)
    fit = fitted(tmp_path, "logistic", table)
    inputs = pd.get_dummies(table[["age", "dose", "sex", "stage"]], prefix_sep="=").assign(intercept=1)
    linear = inputs[["intercept", *SLOPES]].to_numpy(float) @ fit.terms.loc[["intercept", *SLOPES], "estimate"]
    sites = [(linear[own.index], 2 * own["outcome"].to_numpy() - 1) for _, own in table.groupby("hospital")]

    def site(own, signs, sd):
        return quad(lambda b: (2 * expit(signs * (own + b))).prod() * np.exp(-((b / sd) ** 2) / 2) / sd, -12, 12)[0]

    best = minimize_scalar(lambda sd: -sum(np.log(site(*own, sd)) for own in sites), bounds=(0.3, 4))
    assert fit.sd == pytest.approx(best.x, abs=1e-4)
    median = fit.terms.loc["median odds ratio", "estimate"]
    assert median == pytest.approx(np.exp(0.9539 * fit.sd), rel=1e-3)


@pytest.mark.parametrize("family", DATA)
@pytest.mark.slow
def test_pooled_equals_exact_in_few_passes_and_one_site_is_the_ordinary_fit(tmp_path, family):
    plain = {"type": "local", "model": {"site_intercepts": False}}
    methods = {"exact": {}, "pooled": {}, "local": {}, "plain": plain}
    study = study_of(tmp_path, family, clustered(family), model=random(family), methods=methods)
    exact, pooled = Fit(study), Fit(study, "pooled")
    columns = ["estimate", "std_error", "low", "high"]
    assert_allclose(exact.terms[columns], pooled.terms[columns], rtol=1e-6)
    assert exact.state["passes"] <= 14 and exact.sd > 0.2
    study = study_of(tmp_path / "one", family, clustered(family, {"a": 80}), model=random(family), methods=methods)
    local, plain = (Fit(study, arm, "a").terms for arm in ("local", "plain"))
    assert_allclose(local.loc[SLOPES, columns], plain.loc[SLOPES, columns])
    assert local.loc["SD of site intercepts", "note"] == "it needs two sites that train"


@pytest.mark.parametrize("family", DATA)
def test_sites_that_are_copies_have_an_sd_of_0_and_the_ordinary_fit(tmp_path, family):
    own = clustered(family, {"a": 60})
    table = pd.concat(own.assign(hospital=name, patient=own["patient"] + name) for name in "abc")
    mixed = fitted(tmp_path / "mixed", family, table)
    plain = fitted(tmp_path / "plain", family, table, {"site_intercepts": False})
    assert_allclose(mixed.terms.loc[SLOPES, "estimate"], plain.terms.loc[SLOPES, "estimate"], rtol=1e-5)
    sd = mixed.terms.loc["SD of site intercepts"]
    assert sd["estimate"] == sd["low"] == 0 < sd["high"] and "no more than by chance" in sd["note"]


def test_sites_of_one_class_each_reach_the_limit_and_say_so(tmp_path):
    table = clustered("logistic", dict.fromkeys("abcdef", 30))
    table["outcome"] = table["hospital"].isin(list("abc")).astype(int)
    assert "may be infinite" in fitted(tmp_path, "logistic", table).terms.loc["SD of site intercepts", "note"]


@pytest.mark.parametrize("family", ["logistic", "linear", "cox"])
@pytest.mark.slow
def test_penalties_shrink_and_splines_fit(tmp_path, family):
    table = clustered(family)
    plain, ridge, lasso, spline = (
        fitted(tmp_path / str(at), family, table, model)
        for at, model in enumerate([{}, {"l2": "auto"}, {"l1": 25}, {"splines": ["age"]}])
    )
    assert 0 < ridge.terms.loc["age", "estimate"] < plain.terms.loc["age", "estimate"]
    assert lasso.terms.loc["dose", "estimate"] == 0 < lasso.terms.loc["age", "estimate"]
    assert spline.terms.loc["age''", "std_error"] > 0
    assert_allclose([ridge.sd, lasso.sd, spline.sd], plain.sd, rtol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["logistic", "linear", "cox"])
def test_a_patients_copied_records_do_not_narrow_the_intervals(tmp_path, family):
    table = clustered(family, dict.fromkeys("abcdefgh", 150))
    once, thrice = (fitted(tmp_path / str(n), family, pd.concat([table] * n)).terms.loc[SLOPES] for n in (1, 3))
    assert_allclose(thrice["std_error"], once["std_error"], rtol=0.12)
    assert thrice["note"].str.contains("cluster-robust").all()


@pytest.fixture(scope="module")
def tested(tmp_path_factory):
    table, folder = clustered("logistic", SIZES | {"new": 60}, sd=1.2), tmp_path_factory.mktemp("tested")
    evaluation = {"repeats": 1, "test": 0.25, "test_sites": ["new"]}
    study = study_of(folder, "logistic", table, guarded=True, model=random("logistic"), evaluation=evaluation)
    results = train(study)
    return table, study, results, results.coefficients.set_index("term")["estimate"]


def _linear(table, terms):
    inputs = pd.get_dummies(table[["age", "dose", "sex", "stage"]], prefix_sep="=")
    return terms["intercept"] + inputs[SLOPES].to_numpy(float) @ terms[SLOPES].to_numpy()


def _loss(risks, table):
    return -np.log(np.where(table["outcome"], risks, 1 - risks)).mean()


def test_a_new_site_and_the_saved_model_get_the_mean_risk_over_sites(tested):
    table, _, results, terms = tested
    new, intercepts = rows(table, hospital="new"), norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    risks = expit(_linear(new, terms)[:, None] + terms["SD of site intercepts"] * intercepts).mean(axis=1)
    assert_allclose(fedstudy.load_model(results.folder / "models/main/exact").predict(new)["p_1"], risks, atol=1e-5)
    assert one(results.metrics, site="new", metric="loss")["value"] == pytest.approx(_loss(risks, new), abs=1e-5)


def test_a_training_site_is_scored_with_its_own_intercept_which_only_large_sites_show(tested):
    table, study, results, terms = tested
    sites = Fit(study).consortium
    parts = (sites.sites["s00"].rows(sites.trials[0], part) for part in (Part.TRAIN, Part.TEST))
    own, held = (table.iloc[part.patients] for part in parts)
    # At its mode, the pull of the site's rows equals that of the other sites.
    residual = (own["outcome"] - expit(_linear(own, terms) + terms["site=s00"])).sum()
    assert residual == pytest.approx(terms["site=s00"] / terms["SD of site intercepts"] ** 2, abs=1e-4)
    loss = _loss(expit(_linear(held, terms) + terms["site=s00"]), held)
    assert one(results.metrics, site="s00", metric="loss")["value"] == pytest.approx(loss, abs=1e-5)
    assert not {f"site={name}" for name, size in SIZES.items() if size < 20} & set(terms.index)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data": {"classes": [0, 1, 2]}}, "one linear predictor"),
        ({"model": {"firth": True}}, "Firth"),
        ({"training": {"balance": {"method": "undersample"}}}, "Balancing"),
    ],
)
def test_what_cannot_be_right_is_refused(tmp_path, changes, cause):
    with pytest.raises(StudyError, match=f"(?s)site_intercepts.*{cause}"):
        fitted(tmp_path, "logistic", clustered("logistic"), **changes)


@pytest.mark.slow
def test_all_337_hospitals_of_the_stroke_trial_give_glmers_result(real_data, tmp_path):
    levels = {"SEX": ["F", "M"], "RCONSC": ["F", "D", "U"]}
    columns = {"AGE": {"type": "number"}} | {name: {"type": "category", "levels": own} for name, own in levels.items()}
    study = write_study(
        tmp_path,
        pd.read_csv(next((real_data / "stroke_ist").glob("*.csv*")), low_memory=False),
        data={"label": "ID14", "classes": [0, 1], "patient": None, "columns": columns},
        simulate={"by": "HOSPNUM"},
        model={"type": "logistic", "hidden": None, "site_intercepts": "random"},
        training=None,
        methods={"exact": {}},
        evaluation={"repeats": 1, "test": 0.0},
    )
    fit = Fit(study)
    assert fit.state["precisions"][0] == 337 and fit.state["rows"] == 15_369
    # This error is glmer's from its whole Hessian, with age in decades. Its shortcut, RX, gives 0.003031.
    assert_allclose(fit.terms.loc["AGE", ["estimate", "std_error"]].astype(float), [0.033263, 0.0030226], rtol=1e-4)
    assert fit.sd == pytest.approx(0.2922, rel=1e-3)


def test_birthweight_gives_lmers_results(real_data, tmp_path):
    columns = {"Group": {"type": "category", "levels": ["C", "T"]}, "Age": {"type": "number"}}
    study = study_of(
        tmp_path,
        "linear",
        pd.read_csv(real_data / "opt_trial" / "opt.csv"),
        guarded=True,
        model=random("linear"),
        data={"label": "Birthweight", "patient": "PID", "columns": columns},
        simulate={"by": "Clinic"},
        methods={"exact": {}, "ml": {"type": "exact", "model": {"reml": False}}},
    )
    reml, ml = Fit(study), Fit(study, "ml")
    assert_allclose(
        reml.terms.loc[["Group=T", "Age", "residual SD"], "estimate"], [35.5258, 2.04496, 681.60], rtol=1e-5
    )
    assert reml.terms.loc["Group=T", "std_error"] == pytest.approx(47.9351, rel=1e-5)
    assert ml.terms.loc["Group=T", "estimate"] == pytest.approx(35.4898, rel=1e-5)
    assert_allclose([reml.sd, ml.sd], [61.79, 47.78], atol=0.006)


@pytest.mark.slow
def test_the_benchmark_of_coverage_runs():
    script = Path(__file__).parents[2] / "benchmarks" / "random_intercepts.py"
    printed = subprocess.run([sys.executable, script, "--studies", "5"], capture_output=True, text=True, check=True)
    covered = [float(share) for share in re.findall(r"covered (\S+),", printed.stdout)]
    assert len(covered) == 8 and np.mean(covered) > 0.8
