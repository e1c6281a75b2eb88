"""Pooled results against metafor, smooth calibration curves against rms, and the stroke trial's own model."""

import numpy as np
import pytest
import statsmodels.api as sm
from published import COLUMN, HORIZON, followed_with_risks, keys_for, with_risks
from r import r
from scipy.special import expit, logit
from studies import one, rows, train, write_study

SIZES = {"a": 300, "b": 250, "c": 200, "d": 150, "e": 120, "f": 100, "tiny": 6}


def unlike_sites():
    """The published risks are too extreme, and too high at some sites."""
    table = with_risks(SIZES)
    linear = 1.3 * table["linear"] + table["hospital"].map(
        dict(zip(SIZES, [0, 1, -0.8, 0.5, 1.5, -0.3, 0], strict=True))
    )
    return table.assign(linear=linear, risk=expit(linear))


TABLE = unlike_sites()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return train(write_study(tmp_path_factory.mktemp("unlike"), TABLE, **keys_for(TABLE, {"column": COLUMN})))


def test_sites_are_pooled_on_their_metrics_scale_with_their_own_errors(results):
    assert set(rows(results.pooled_sites, metric="auroc")["site"]) == set(SIZES) - {"tiny"}
    site, found = rows(TABLE, hospital="a"), rows(results.pooled_sites, site="a").set_index("metric")
    cases, controls = (rows(site, y=y)["risk"].to_numpy() for y in (1, 0))
    wins = (np.sign(cases[:, None] - controls) + 1) / 2
    auroc, delong = wins.mean(), np.sqrt(sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1)))
    slope = sm.Logit(site["y"], sm.add_constant(site["linear"])).fit(disp=False, cov_type="HC0")
    ratio = site["y"].sum() / site["risk"].sum()
    expected = {
        "auroc": ("logit", logit(auroc), delong / auroc / (1 - auroc)),
        "observed_expected": ("log", np.log(ratio), np.linalg.norm(site["y"] - ratio * site["risk"]) / site["y"].sum()),
        "calibration_slope": ("identity", slope.params["linear"], slope.bse["linear"]),
    }
    for metric, (scale, estimate, error) in expected.items():
        assert found.loc[metric, ["scale", "estimate"]].tolist() == [scale, pytest.approx(estimate, abs=1e-3)]
        assert found.loc[metric, "std_error"] == pytest.approx(error, rel=0.12), metric


@pytest.mark.slow
def test_pooling_equals_metafors(results):
    script = """lapply(split(sites, sites$metric), function(own) {
        fit <- metafor::rma(own$estimate, sei = own$std_error, test = "knha", control = list(threshold = 1e-12))
        back <- switch(own$scale[1], logit = plogis, log = exp, identity = identity)
        new <- predict(fit)
        list(tau = sqrt(fit$tau2), i_squared = fit$I2 / 100, pooled = back(new$pred), pooled_low = back(new$ci.lb),
             pooled_high = back(new$ci.ub), plug_in_low = back(new$pi.lb), plug_in_high = back(new$pi.ub))
    })"""
    metrics = ["auroc", "brier", "observed_expected", "calibration_slope", "calibration_intercept"]
    answers = r(script, sites=results.pooled_sites[results.pooled_sites["metric"].isin(metrics)])
    assert len(answers) == len(metrics) and answers["observed_expected"]["tau"] > 0.1
    for metric, expected in answers.items():
        found = one(results.spread, metric=metric)
        assert found[list(expected)].to_dict() == pytest.approx(expected, abs=1e-6), metric
        assert found["low"] <= found["plug_in_low"] < found["plug_in_high"] <= found["high"]


@pytest.mark.slow
@pytest.mark.parametrize(("site", "knots"), [("all", 5), ("a", 4), ("e", 3)])
def test_a_smooth_curve_and_its_band_agree_with_rms(results, site, knots):
    script = f"""library(rms)
    fit <- lrm(y ~ rcs(linear, {knots}), data = own)
    found <- predict(fit, data.frame(linear = qlogis(curve$predicted)), se.fit = TRUE)
    plogis(unname(found$linear.predictors + outer(found$se.fit, c(0, -1, 1) * qnorm(0.975))))"""
    own, curve = TABLE if site == "all" else rows(TABLE, hospital=site), rows(results.calibration, site=site)
    expected = r(script, own=own[["y", "linear"]], curve=curve[["predicted"]])
    np.testing.assert_allclose(curve[["observed", "low", "high"]], expected, atol=0.01)


def test_the_curve_says_how_the_risks_are_spread(results):
    curve = rows(results.calibration, site="all")
    below = TABLE["risk"].to_numpy() < curve["predicted"].to_numpy()[:, None]
    np.testing.assert_allclose(curve["records_below"], below.mean(axis=1), atol=0.004)
    np.testing.assert_allclose(curve["cases_below"], below[:, TABLE["y"] == 1].mean(axis=1), atol=0.006)
    assert "tiny" not in set(results.calibration["site"])


def test_repeats_do_not_narrow_a_band_beyond_what_the_patients_allow(results, tmp_path):
    keys = keys_for(TABLE, {"column": COLUMN, "majority": {}}, evaluation={"repeats": 12, "test": 0.5})
    repeated = train(write_study(tmp_path, TABLE, **keys))
    widths = [
        rows(run.calibration, method="column", site="all").eval("high - low").mean() for run in (repeated, results)
    ]
    assert 0.95 < widths[0] / widths[1] < 1.15


def test_a_curve_of_survival_follows_the_true_risk_by_its_horizon(tmp_path):
    table = followed_with_risks({"north": 1500})
    true = -np.expm1(-HORIZON / 20 * np.exp((table["age"] - 60) / 20 + 0.5 * (table["stage"] == "III")))
    table = table.assign(risk=expit(logit(true) - 1))
    curve = rows(train(write_study(tmp_path, table, **keys_for(table, {"it": COLUMN}))).calibration, site="all")[3:-3]
    expected = expit(logit(curve["predicted"]) + 1)
    assert (
        np.abs(curve["observed"] - expected).max() < 0.07 and expected.between(curve["low"], curve["high"]).mean() > 0.8
    )


@pytest.mark.slow
def test_the_stroke_trials_own_model_gives_the_reference_results(real_data, tmp_path):
    data = {"label": "ID14", "classes": [0, 1], "patient": None, "columns": {"EXPD14": {"type": "number"}}}
    keys = keys_for(TABLE, {"published": COLUMN | {"column": "EXPD14"}}, data, simulate={"by": "COUNTRY"})
    results = train(write_study(tmp_path, source={"path": str(real_data / "stroke_ist/ist.csv")}, **keys))
    found = rows(results.metrics, site="all").set_index("metric")
    expected = {
        "auroc": 0.8057,
        "observed_expected": 1.0094,
        "calibration_intercept": 0.0118,
        "calibration_slope": 1.0264,
    }
    assert found["value"][list(expected)].to_dict() == pytest.approx(expected, abs=1e-4)
    assert set(found["n"]) == {15_369} and set(results.thresholds["threshold"].round(9)) == {0.09}
