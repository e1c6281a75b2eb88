"""The losses of numbers, counts and survival: against statsmodels, autograd and XGBoost."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm
import torch
import xgboost
from consortium import Consortium, flat
from plain import built, optimiser_of
from studies import NO_RULES, patients, write_study

from fedstudy.arrays import pick, stack
from fedstudy.data.records import Rows
from fedstudy.models.imaging.torch_losses import target_losses
from fedstudy.models.losses.loss import STEEPEST
from fedstudy.models.losses.periods import PERIODS, RISES, levels_of_rises, time_at_risk
from fedstudy.models.neural.mlp import Mlp
from fedstudy.models.neural.network import Start
from fedstudy.models.training import Training
from fedstudy.models.trees import booster
from fedstudy.models.trees.outcome_bands import Bands
from fedstudy.preprocess.follow_up.baseline_hazard import Baseline
from fedstudy.preprocess.inputs import Inputs, Targets
from fedstudy.preprocess.steps.bins import Bins
from fedstudy.testing.sample_study import OUTCOMES, with_outcome

ROWS = 37
TREES = {"type": "boosting", "hidden": None, "trees": 6, "learning_rate": 0.3, "min_child_weight": 8}


def problem(outputs, periods, hidden=(7,)):
    """One trial's rows and first weights. The first row expects so many events that its mean is on the tangent."""
    rng, model = np.random.default_rng(0), Mlp(hidden=list(hidden))
    observed = rng.poisson(1, (ROWS, outputs)) if periods else 3 * rng.normal(size=(ROWS, outputs))
    expected, period = (
        rng.exponential(0.2, (ROWS, outputs, periods)),
        rng.integers(max(periods, 1), size=observed.shape),
    )
    observed[1], expected[1], expected[0] = 0, 0, expected[0] * 1e4
    targets = Targets.of(observed[None], period[None], expected[None])
    features, labels = rng.normal(size=(1, ROWS, 4)).astype(np.float32), np.zeros((1, ROWS), dtype=np.int64)
    rises = {RISES: rng.normal(0, 0.2, (outputs, periods - 1)).astype(np.float32)} if periods > 1 else {}
    inputs = Inputs(features, labels, np.array([ROWS]), targets=targets)
    return model, inputs, stack([model.start(4, outputs, rng) | rises])


def in_torch(model, weights):
    """Returns a function from inputs and rows to their losses, and the module that holds every parameter."""
    layers, baseline = built(model, model.for_prediction(pick(weights, 0))), None
    if RISES in weights:
        baseline = torch.nn.Linear(*weights[RISES].shape[:0:-1], bias=False)
        baseline.weight.data = torch.tensor(weights[RISES][0])

    def losses(inputs, rows):
        return target_losses(
            layers(torch.tensor(inputs.features[0, rows])), inputs.targets.pick(0).pick(rows), baseline
        )

    return losses, torch.nn.ModuleList(filter(None, [layers, baseline]))


def test_the_poisson_loss_is_half_the_deviance_of_each_rows_periods():
    _, inputs, weights = problem(1, PERIODS)
    targets, outputs = inputs.targets.pick(0).pick(slice(2, None)), np.linspace(-1, 1, ROWS - 2)[:, None]
    baseline = torch.nn.Linear(PERIODS - 1, 1, bias=False)
    baseline.weight.data = torch.tensor(weights[RISES][0])
    levels = np.append(0, weights[RISES].cumsum())
    means = targets.expected[:, 0] * np.exp(outputs + levels - levels.mean())
    events = targets.observed * (targets.period == np.arange(PERIODS))
    expected = [sm.families.Poisson().deviance(*row) / 2 for row in zip(events, means, strict=True)]
    np.testing.assert_allclose(target_losses(torch.tensor(outputs).float(), targets, baseline).detach(), expected, 1e-4)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize(("outputs", "periods"), [(1, 0), (1, 1), (1, PERIODS), (3, PERIODS)])
def test_compiled_training_equals_autograds(outputs, periods, optimizer):
    model, inputs, weights = problem(outputs, periods)
    training = Training(batch_size=8, learning_rate=0.02, optimizer=optimizer)
    trainer, (losses, module) = model.trainer(Start(weights, training)), in_torch(model, weights)
    optimiser = optimiser_of(module, training)
    for epoch in range(3):
        ours, total = trainer.epoch(inputs, np.ones((1, 1)), epoch, [np.random.default_rng(epoch)], np.ones(1, bool)), 0
        for rows in np.split(np.random.default_rng(epoch).permutation(ROWS), range(8, ROWS, 8)):
            optimiser.zero_grad()
            (loss := losses(inputs, rows).mean()).backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), STEEPEST if optimizer == "sgd" else np.inf)
            optimiser.step()
            total += loss.item() * len(rows) / ROWS
        assert ours.item() == pytest.approx(total, rel=1e-4)
    for ours, theirs in zip(trainer.weights().values(), module.parameters(), strict=True):
        np.testing.assert_allclose(ours[0], theirs.detach(), atol=2e-5)


def test_a_patients_clipped_gradient_includes_the_baselines():
    model, inputs, weights = problem(2, PERIODS)
    (losses, module), records, expected = in_torch(model, weights), np.array([3, 1, 5, 2]), 0
    for rows in np.split(np.arange(records.sum()), records.cumsum()[:-1]):
        gradient = torch.cat(
            [one.flatten() for one in torch.autograd.grad(losses(inputs, rows).mean(), module.parameters())]
        )
        expected = expected + gradient * min(1, 0.5 / gradient.norm())
    inputs = replace(inputs, patients=np.arange(ROWS)[None])
    steps = model.trainer(Start(weights, Training())).joint_steps(inputs, np.ones((1, 1)), np.array([0]))
    (found,), _ = steps.clipped_sums(np.arange(records.sum()), records, np.array([4]), 0.5)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_wild_output_does_not_overflow(optimizer):
    model, inputs, weights = problem(1, PERIODS)
    wild, trainer = (
        replace(inputs, features=inputs.features * 1e4),
        model.trainer(Start(weights, Training(optimizer=optimizer))),
    )
    loss = trainer.epoch(wild, np.ones((1, 1)), 0, [np.random.default_rng(0)], np.ones(1, bool))
    assert np.isfinite(loss).all() and np.isfinite(flat(trainer.weights())).all()


def test_time_at_risk_under_a_declared_baseline_on_paper():
    # Twelve steps of one month, in each of which the hazard is 0.1.
    state = Baseline(np.arange(13.0), np.arange(13.0)[None] / 10).arrays()
    found = time_at_risk(
        state, np.array([1, 0, 1, 1]), np.array([[2.5, -1], [4, 1.5], [30, -1], [0, -1]]), np.arange(4)
    )
    np.testing.assert_allclose(found.expected[:2, 0, :5], [[0.1, 0.1, 0.05, 0, 0], [0, 0.05, 0.1, 0.1, 0]], atol=1e-7)
    assert found.observed[:, 0].tolist() == [1, 0, 0, 1] and found.period[[0, 3], 0].tolist() == [2, 0]
    assert found.expected[2].sum() == pytest.approx(1.2) and 0 < found.expected[3].sum() < 1e-5
    np.testing.assert_allclose(np.diff(levels_of_rises(4) @ [1, 2, 4]), [1, 2, 4])


class Trees:
    """Exact trees on three sites, with all their training rows."""

    def __init__(self, folder, kind, table=None, privacy=NO_RULES, arm="exact", **model):
        table = with_outcome(patients({"north": 700, "south": 400, "west": 200}), kind) if table is None else table
        changes = {"methods": {arm: {}}, "evaluation": {"repeats": 1, "test": 0}, "privacy": privacy}
        sites = Consortium(write_study(folder, table, data=OUTCOMES[kind], model=TREES | model, **changes))
        self.predictor, self.model = sites.predictors(arm)["shared"], sites.variant.arms[arm].model
        self.rows, self.state = (
            Rows.join(list(map(sites.training_rows, sites.sites))),
            pick(self.predictor.preprocessing, 0),
        )
        self.inputs = sites.run(arm).pipeline.apply(self.state, self.rows.features).astype(np.float32)
        self.logits = self.predictor.logits(self.model, self.inputs[None])[0]

    def xgboosts(self, label, margin, **settings):
        codes = Bins.of(self.state).codes(self.inputs).T
        rows = xgboost.DMatrix(np.where(codes, codes, np.nan), label, base_margin=margin, nthread=1)
        usual = self.model.model_copy(update={"dropout": 0}).xgboost_settings() | {"max_bin": 2_000, "nthread": 1}
        return xgboost.train(usual | settings, rows, self.model.trees).predict(rows, output_margin=True)


def test_exact_trees_of_a_number_are_xgboosts(tmp_path):
    fit = Trees(tmp_path, "number")
    theirs = fit.xgboosts(
        fit.rows.values[:, 0], np.full(len(fit.rows), fit.state["shift"]), objective="reg:squarederror"
    )
    np.testing.assert_allclose(fit.logits[:, 0], theirs, atol=0.01)
    assert fit.logits.std() > 200


@pytest.mark.parametrize("arm", ["exact", "pooled"])
def test_trees_of_a_count_are_xgboosts(tmp_path, arm):
    # With a little dropout, XGBoost grows them from fedstudy's derivatives.
    fit = Trees(tmp_path, "count", arm=arm, dropout=1e-9 * (arm == "pooled"))
    counts, offsets = fit.rows.values[:, 0], np.log(fit.rows.values[:, 1])
    theirs = fit.xgboosts(counts, offsets + fit.state["shift"], objective="count:poisson")
    np.testing.assert_allclose(fit.logits[:, 0], theirs - offsets, atol=1e-5)
    assert fit.logits.std() > 0.2


def test_each_cause_has_its_own_trees_whose_shap_values_add_up(tmp_path):
    fit = Trees(tmp_path, "survival", privacy=None, trees=20)
    values = fit.model.attributions(pick(fit.model.for_prediction(fit.predictor.weights), 0), fit.inputs)
    np.testing.assert_allclose(values.sum(axis=1), fit.logits, atol=1e-5)
    ages = np.nan_to_num(fit.inputs[:, 0], nan=60)
    competing, event = (np.polyfit(ages, own, 1)[0] * 7 for own in fit.logits.T)
    assert abs(competing) < 0.2 and event == pytest.approx(0.6, abs=0.1)
    assert booster.load(booster.in_state(fit.predictor.weights)[0]).num_boosted_rounds() == 20


@pytest.mark.parametrize("kind", ["number", "count"])
def test_bands_hold_min_count_patients_keep_the_total_and_cost_little(tmp_path, kind):
    table = with_outcome(patients({"north": 700, "south": 400, "west": 200}), kind)
    if kind == "number":
        table["outcome"] = np.exp((table["outcome"] - 3_000) / 400)
    fit = Trees(tmp_path, kind, table, privacy=None)
    bands, values = Bands.of(fit.state), fit.rows.values
    assert min(np.unique(line, return_counts=True)[1].min() for line in bands.places(values)) >= 5
    blurred = bands.blurred(values)
    np.testing.assert_allclose(blurred.sum(axis=0), values.sum(axis=0), rtol=0.01)
    assert blurred[:, 0].max() < values[:, 0].max() and np.corrcoef(blurred[:, 0], values[:, 0])[0, 1] > 0.85


@pytest.mark.slow
def test_the_benchmark_finds_networks_and_trees_as_good_as_their_peers():
    found = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/learner_losses.py"))["measure"](1_000, 1.6)
    for ours, theirs in (("mlp, fedavg", "Cox regression"), ("trees, exact", "XGBoost, survival:cox")):
        assert found.loc[ours, "c_index"] == pytest.approx(found.loc[theirs, "c_index"], abs=0.01)
        assert found.loc[ours, "slope"] == pytest.approx(found.loc[theirs, "slope"], abs=0.15)
