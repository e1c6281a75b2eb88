"""Risks by time, from a trained model and its baseline hazard."""

import numpy as np
import pytest
import statsmodels.api as sm
from follow_up import CoxFit, followed, grid_of, outcome_of, rows_of, survival_study
from r import r

from fedstudy.data.records import Part
from fedstudy.methods.refit_baseline import with_baselines
from fedstudy.models.survival.site_baseline import own_baseline, with_site_baseline
from fedstudy.preprocess.follow_up.baseline_hazard import Baseline, HazardSums, baselines
from fedstudy.preprocess.follow_up.time_grid import TimeGrid

HORIZONS = [5.0, 12.0]


def risks_at(fit, name):
    """Returns a site's training rows, and their risks [row, horizon, cause] as the site would score them."""
    sites, run = fit.consortium, fit.consortium.run("exact")
    site = sites.sites[name]
    predictor = with_baselines(run, sites.fit("exact")).shared.for_scoring(run.arm, run.schema)
    predictor = with_site_baseline(site, run.arm, sites.trials, predictor)
    inputs = run.pipeline.inputs(site, predictor.preprocessing, sites.trials, Part.TRAIN)
    return inputs, predictor.incidence(predictor.logits(fit.model, inputs), HORIZONS)[0]


def test_the_rules_move_a_risk_by_under_half_the_standard_error_of_a_share(tmp_path):
    table, keys = followed(causes=2), {"model": {"baseline": "shared"}, "evaluation": {"horizons": HORIZONS}}
    exact, guarded = (CoxFit(survival_study(tmp_path / str(own), table, own, **keys)) for own in (False, True))
    assert np.abs(risks_at(exact, "a")[1] - risks_at(guarded, "a")[1]).mean() < np.sqrt(0.25 / len(table)) / 2


def test_a_site_with_few_events_keeps_the_shared_shape_at_nearly_its_own_level():
    shared = Baseline(np.array([0.0, 4, 10]), np.array([[0, 0.1, 0.5]]))
    labels, values = np.arange(40) < 9, np.tile([10.0, -1], (40, 1))
    found = own_baseline(shared, labels.astype(int), values, np.zeros((40, 1)), least=20)
    assert found.hazards == pytest.approx(shared.hazards * (9 + 2) / (40 * 0.5 + 2))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("causes", [1, 2])
def test_hazards_too_large_to_multiply_give_a_certain_event(causes):
    baseline = Baseline(np.array([0.0, 10]), np.tile([0, np.exp(600)], (causes, 1)))
    risks = baseline.incidence(np.array([[-600.0] * causes, [190.0] * causes]), [5.0])[:, 0]
    assert risks == pytest.approx(np.array([[-np.expm1(-causes / 2)] * causes, [1] * causes]) / causes)


def test_after_a_sites_follow_up_its_baseline_rises_as_the_shared_one_does():
    shared, values = Baseline(np.array([0.0, 4, 10]), np.array([[0, 0.1, 0.5]])), np.array([[1.0, -1], [4, -1]])
    found = own_baseline(shared, np.array([1, 0]), values, np.zeros((2, 1)), least=1)
    assert found.hazards[0] == pytest.approx([0, 0.5, 0.9])


@pytest.mark.slow
@pytest.mark.parametrize(("baseline", "guarded"), [("by-site", True), ("shared", False)])
def test_risks_equal_those_of_rs_survfit(tmp_path, baseline, guarded):
    table, keys = followed(tick=1, late=True), {"model": {"baseline": baseline}, "evaluation": {"horizons": HORIZONS}}
    _, risks = risks_at(CoxFit(survival_study(tmp_path, table, guarded, **keys)), "b")
    script = f"""library(survival)
    fit <- coxph(Surv(entry, time, outcome) ~ age + dose + sex + stage {"+ strata(hospital)" * guarded}, d)
    own <- d[d$hospital == "b", ]
    sapply(c(5, 12), function(at) 1 - predict(fit, transform(own, entry = 0, time = at), type = "survival"))"""
    assert risks[..., 0] == pytest.approx(np.array(r(script, d=table)), rel=1e-5)


def on_a_grid(seed):
    """Returns generated rows whose mean time to the event is 400, and their baseline."""
    rng = np.random.default_rng(seed)
    event, end = rng.exponential(400, 230), rng.uniform(0, 1_100, 230)
    rows = rows_of(np.ceil(np.minimum(event, end)), (event < end) * 1)
    grid = grid_of(rows, 5)
    sums = HazardSums.stack([HazardSums.on(grid, rows.labels, rows.values, np.ones((230, 1)))])
    return rows, baselines(outcome_of(), TimeGrid.stack([grid]), sums, rounded=True).pick(0)


def test_a_baselines_risks_are_as_near_to_the_truth_as_kaplan_and_meiers():
    errors = []
    for rows, baseline in map(on_a_grid, range(40)):
        times, curve = np.linspace(0, baseline.end, 12)[1:], sm.SurvfuncRight(rows.values[:, 0], rows.labels)
        exact = [1 - curve.surv_prob[curve.surv_times <= time][-1] for time in times]
        errors.append(np.add([baseline.incidence(np.zeros((1, 1)), times)[0, :, 0], exact], np.expm1(-times / 400)))
    ours, theirs = np.swapaxes(errors, 0, 1)
    assert np.abs((ours - theirs).mean(axis=0)).max() < 0.02 and np.abs(ours - theirs)[:, :5].max() < 0.03
    assert np.linalg.norm(ours) < 1.1 * np.linalg.norm(theirs)


def test_a_baseline_ends_when_few_are_left():
    rows, baseline = on_a_grid(0)
    assert np.sort(rows.values[:, 0])[-20] < baseline.end < rows.values[:, 0].max()
