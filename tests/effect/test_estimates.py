"""A treatment's effect against statsmodels, a numerical sandwich and R, all on the pooled rows."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm
from r import r
from scipy.special import expit, logit
from statsmodels.tools.numdiff import approx_fprime
from studies import NO_RULES, one, rows
from treated import design_of, estimated, figure, treated_patients

WEIGHTS = {
    "ate": lambda given, p: given / p + (1 - given) / (1 - p),
    "att": lambda given, p: given + (1 - given) * p / (1 - p),
    "overlap": lambda given, p: np.abs(given - p),
}


def stacked(table, outcome, estimand="ate", by_site=True, exposure=1.0):
    """Returns the weights, the two groups' means, and their covariance from the stacked estimating equations."""
    design, given = design_of(table, by_site).to_numpy(), (table["drug"] == "new").to_numpy() * 1.0
    groups, y, exposure = (
        np.column_stack([1 - given, given]),
        table[[outcome]].to_numpy(),
        np.reshape(exposure, (-1, 1)),
    )
    fit = sm.Logit(given, design).fit(disp=0, tol=1e-12)
    weights = WEIGHTS[estimand](given, fit.predict())[:, None]
    means = (weights * groups * y).sum(axis=0) / (weights * groups * exposure).sum(axis=0)

    def equations(parameters):
        p = expit(design @ parameters[2:])
        own = WEIGHTS[estimand](given, p)[:, None] * groups * (y - parameters[:2] * exposure)
        return np.hstack([own, (given - p)[:, None] * design])

    at = np.append(means, fit.params)
    bread = np.linalg.inv(approx_fprime(at, lambda parameters: equations(parameters).sum(axis=0), centered=True))
    each = np.array([own.sum(axis=0) for own in np.split(equations(at), np.unique(table["patient"], True)[1][1:])])
    return weights[:, 0], means, (bread @ each.T @ each @ bread.T)[:2, :2] * len(each) / (len(each) - 1)


def assert_contrast(found, link, slopes, means, covariance):
    value = found["estimate"] if link is float else np.log(found["estimate"])
    gradient = np.array([-1, 1]) * slopes
    wanted = link(means[1]) - link(means[0]), np.sqrt(gradient @ covariance @ gradient)
    np.testing.assert_allclose([value, found["std_error"]], wanted, rtol=1e-6)


@pytest.mark.parametrize(("estimand", "by_site"), [("ate", True), ("att", True), ("overlap", True), ("ate", False)])
def test_risks_and_their_errors_equal_the_stacked_equations(tmp_path, estimand, by_site):
    table = treated_patients()
    results = estimated(tmp_path, table, "class", {"estimand": estimand, "adjust_for_site": by_site})
    weights, means, covariance = stacked(table, "died", estimand, by_site)
    assert_contrast(figure(results, "risk_difference"), float, 1, means, covariance)
    assert_contrast(figure(results, "risk_ratio"), np.log, 1 / means, means, covariance)
    assert_contrast(figure(results, "odds_ratio"), logit, 1 / (means * (1 - means)), means, covariance)
    treated = table["drug"] == "new"
    effective = weights[treated].sum() ** 2 / (weights[treated] ** 2).sum()
    assert figure(results, "patients", group="new")["estimate"] == pytest.approx(effective)
    raw = table["died"][treated].mean() - table["died"][~treated].mean()
    assert figure(results, "risk_difference", "unadjusted")["estimate"] == pytest.approx(raw)


def test_a_mean_difference_allows_for_patients_with_several_records(tmp_path):
    table = treated_patients(dict.fromkeys(["north", "south", "west"], 240)).assign(patient=np.arange(720) // 2)
    assert_contrast(
        figure(estimated(tmp_path, table, "number"), "mean_difference"), float, 1, *stacked(table, "score")[1:]
    )


def test_a_rate_ratio_allows_for_exposure(tmp_path):
    table = treated_patients()
    _, rates, covariance = stacked(table, "visits", exposure=table["years"].to_numpy())
    assert_contrast(figure(estimated(tmp_path, table, "count"), "rate_ratio"), np.log, 1 / rates, rates, covariance)


def test_balance_and_overlap_are_those_of_the_weighted_rows(tmp_path):
    table = treated_patients()
    results, (weights, _, _) = estimated(tmp_path, table), stacked(table, "died")
    groups = [table["drug"] == level for level in ("old", "new")]
    for name, level, values in (("age", "", table["age"]), ("stage", "III", 1.0 * (table["stage"] == "III"))):
        found = one(results.balance, confounder=name, level=level)
        sd = np.sqrt(np.mean([values[own].var(ddof=int(not level)) for own in groups]))
        plain = [values[own].mean() for own in groups]
        weighted = [np.average(values[own], weights=weights[own]) for own in groups]
        wanted = [*plain, *weighted, np.diff(plain)[0] / sd, np.diff(weighted)[0] / sd]
        np.testing.assert_allclose(found["control":].astype(float), wanted, rtol=1e-6)
        assert abs(found["after"]) < 0.1 < found["before"]
    cells, scores = rows(results.overlap, group="new"), 1 / weights[groups[1]]
    counts = np.histogram(scores, [*cells["low"], 1])[0]
    np.testing.assert_allclose(cells["share"], counts / len(scores))
    assert counts.min() >= 5
    assert figure(results, "risk_ratio")["note"] == ""


def test_overlap_weights_balance_a_splined_confounder_exactly(tmp_path):
    effect = {"estimand": "overlap", "splines": ["age"], "interactions": [["age", "sex"]]}
    results = estimated(tmp_path, treated_patients(), "number", effect)
    plain = stacked(treated_patients(), "score", "overlap")[1]
    assert results.balance["after"].abs().max() < 1e-8
    assert 1e-4 < abs(figure(results, "mean_difference")["estimate"] - np.diff(plain)[0]) < 0.5


def test_times_on_the_groups_grids_stay_close_to_the_exact_ones(tmp_path):
    table, horizons = treated_patients(), {"horizons": [30, 500], "repeats": None}
    ruled = estimated(tmp_path / "a", table, "survival", evaluation=horizons)
    exact = estimated(tmp_path / "b", table, "survival", evaluation=horizons, privacy=NO_RULES)
    for measure, wanted in (("hazard_ratio", {}), ("risk_difference", {"time": 30})):
        found, other = (figure(results, measure, **wanted) for results in (ruled, exact))
        assert abs(found["estimate"] - other["estimate"]) < (other["high"] - other["low"]) / 10
        assert found["std_error"] == pytest.approx(other["std_error"], rel=0.05)
    treated = table["drug"] == "new"
    weights = stacked(table, "died")[0][treated]
    curve = sm.SurvfuncRight(table["days"][treated], table["died"][treated], freq_weights=weights)
    assert figure(exact, "risk", group="new", time=30)["estimate"] == pytest.approx(
        1 - curve.surv_prob[curve.surv_times <= 30][-1]
    )
    assert "followed for so long" in figure(ruled, "risk_difference", time=500)["note"]
    steps = np.diff(rows(ruled.weighted_curves, analysis="unadjusted", group="new")["risk"], prepend=0)
    assert steps[steps > 0].min() > 4.99 / treated.sum()


@pytest.mark.slow
def test_every_outcome_equals_r(tmp_path):
    table = treated_patients()
    table = table.assign(days=np.ceil(table["days"]) + 1, cause=table["died"] * (1 + (table["dose"] > 3)))
    table["entry"] = np.floor(table["days"] * (table["age"] % 1) / 2)
    wanted = r(
        """suppressMessages({library(survey); library(survival)})
        d$a <- as.numeric(d$drug == "new"); tight <- list(epsilon = 1e-13)
        model <- glm(a ~ age + dose + sex + stage + hospital, binomial, d, control = tight)
        p <- fitted(model); d$w <- d$a / p + (1 - d$a) / (1 - p); n <- nrow(d)
        design <- svydesign(~patient, weights = ~w, data = d)
        of <- function(fit, scale = 1) unname(c(coef(fit)["a"], sqrt(vcov(fit)["a", "a"] * scale)))
        cox <- coxph(Surv(entry, days, cause == 2) ~ a, d, weights = w, robust = TRUE, id = patient, eps = 1e-11)
        own <- residuals(cox, "dfbeta", weighted = FALSE); x <- model.matrix(model)
        slopes <- crossprod(x, own * (1 - 2 * d$a) * (d$w - 1))
        influence <- d$w * own + (d$a - p) * x %*% vcov(model) %*% slopes
        curves <- summary(survfit(Surv(days, factor(cause)) ~ a, d, weights = w, id = patient), times = 20)
        list(class = of(svyglm(died ~ a, design, family = quasibinomial, control = tight)),
             number = of(svyglm(score ~ a, design)),
             count = of(svyglm(visits ~ a + offset(log(years)), design,
                               family = quasipoisson, control = tight)),
             ordinal = of(svyolr(factor(grade) ~ a, design, control = list(reltol = 1e-15))),
             survival = of(cox, n / (n - 1)), stacked = sqrt(sum(influence^2) * n / (n - 1)),
             risks = curves$pstate[, 3], errors = curves$std.err[, 3] * sqrt(n / (n - 1)))""",
        d=table,
    )
    measures = {"class": "odds_ratio", "number": "mean_difference", "count": "rate_ratio", "ordinal": "odds_ratio"}
    causes = {"label": "cause", "classes": [0, 1, 2]}
    for kind, measure in (measures | {"survival": "hazard_ratio"}).items():
        data = causes | {"entry": "entry"} if kind == "survival" else {}
        found = figure(estimated(tmp_path / kind, table, kind, data=data, privacy=NO_RULES), measure)
        value = found["estimate"] if kind == "number" else np.log(found["estimate"])
        # svyolr differences its Hessian numerically.
        tolerance = 1e-4 if kind == "ordinal" else 1e-6
        np.testing.assert_allclose([value, found["std_error_known_weights"]], wanted[kind], rtol=tolerance)
    assert found["std_error"] == pytest.approx(wanted["stacked"], rel=1e-6)
    results = estimated(
        tmp_path / "risks",
        table,
        "survival",
        data=causes,
        privacy=NO_RULES,
        evaluation={"horizons": [20], "repeats": None},
    )
    found = figure(results, "risk_difference")[["estimate", "std_error"]].astype(float)
    np.testing.assert_allclose(found, [np.diff(wanted["risks"])[0], np.hypot(*wanted["errors"])], rtol=1e-6)


@pytest.mark.slow
def test_the_benchmark_of_coverage_runs():
    script = Path(__file__).parents[2] / "benchmarks" / "effect_coverage.py"
    arguments = [sys.executable, script, "--studies", "2", "--population", "20000"]
    lines = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.splitlines()[2:]
    truths, means = np.array([line.split()[-4:-2] for line in lines], dtype=float).T
    assert len(lines) == 8
    np.testing.assert_allclose(means, truths, rtol=0.6)
