"""Warm-up and cosine decay, against torch's schedulers."""

import numpy as np
import pytest
import torch
from consortium import Consortium, flat
from plain import built, optimiser_of, row_losses
from studies import write_study
from torch.optim.lr_scheduler import ConstantLR, CosineAnnealingLR, LinearLR, SequentialLR

from fedstudy.arrays import pick, stack
from fedstudy.methods.method import first_weights
from fedstudy.models.neural.mlp import Mlp
from fedstudy.models.neural.network import Start
from fedstudy.models.neural.private_trainer import PrivateTrainer
from fedstudy.models.training import Training
from fedstudy.preprocess.inputs import Inputs
from fedstudy.privacy.budget import DifferentialPrivacy

SCHEDULE = {"schedule": "cosine", "warmup": 0.25}


def scheduler_of(optimiser, warming, total, cosine=True):
    after = CosineAnnealingLR(optimiser, total - warming) if cosine else ConstantLR(optimiser, 1.0)
    if not warming:
        return after
    return SequentialLR(optimiser, [LinearLR(optimiser, 1 / warming, total_iters=warming - 1), after], [warming])


def torchs_rates(rate, warming, total, cosine=True):
    optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=rate)
    scheduler, rates = scheduler_of(optimiser, warming, total, cosine), []
    for _ in range(total):
        rates.append(optimiser.param_groups[0]["lr"])
        optimiser.step()
        scheduler.step()
    return np.array(rates)


@pytest.mark.parametrize(
    ("schedule", "warmup", "warming"), [("cosine", 0.0, 0), ("cosine", 0.3, 9), ("constant", 0.1, 3)]
)
def test_the_rates_are_torchs_and_lr_decay_multiplies_them(schedule, warmup, warming):
    training = Training(rounds=3, local_epochs=2, learning_rate=0.1, schedule=schedule, warmup=warmup, lr_decay=0.9)
    expected = torchs_rates(0.1, warming, 30, schedule == "cosine") * 0.9 ** (np.arange(30) // 5)
    np.testing.assert_allclose(np.concatenate([training.rates(epoch, 5) for epoch in range(6)]), expected)


def test_a_training_of_one_step_takes_it_at_the_full_rate():
    for warmup in (0.0, 0.4, 0.9):
        assert Training(rounds=1, local_epochs=1, schedule="cosine", warmup=warmup).rates(0, 1).tolist() == [0.001]


def problem():
    rng, model = np.random.default_rng(0), Mlp(hidden=[6])
    x, y = rng.normal(size=(1, 24, 5)).astype(np.float32), rng.integers(3, size=(1, 24))
    return model, Inputs(x, y, np.array([24]), patients=np.arange(24)[None]), stack([model.start(5, 3, rng)])


def test_the_compiled_trainer_follows_a_pytorch_loop_with_its_schedulers():
    model, inputs, weights = problem()
    training = Training(rounds=2, local_epochs=2, batch_size=8, learning_rate=0.05, optimizer="adamw", **SCHEDULE)
    trainer, module = model.trainer(Start(weights, training)), built(model, pick(weights, 0), 0)
    scheduler = scheduler_of(optimiser := optimiser_of(module, training), 3, 12)
    for epoch in range(4):
        trainer.epoch(inputs, np.ones((1, 3)), epoch, [np.random.default_rng(epoch)], np.array([True]))
        for rows in np.random.default_rng(epoch).permutation(24).reshape(3, 8):
            optimiser.zero_grad()
            logits = module(torch.tensor(inputs.features[0, rows]))
            row_losses(logits, torch.tensor(inputs.labels[0, rows]), training).mean().backward()
            optimiser.step()
            scheduler.step()
    for name, expected in module.state_dict().items():
        np.testing.assert_allclose(trainer.weights()[name][0], expected, atol=1e-5)


def test_private_steps_follow_the_schedule(monkeypatch):
    """With a gradient of 1 at every step, plain descent moves each weight by the sum of the rates."""
    monkeypatch.setattr("fedstudy.models.neural.private_trainer.noised", lambda sums, *_: np.full_like(sums, 8, "f4"))
    model, inputs, weights = problem()
    training = Training(rounds=4, local_epochs=1, batch_size=8, learning_rate=0.05, optimizer="sgd", **SCHEDULE)
    trainer = PrivateTrainer(
        model.trainer(Start(weights, training)), training, DifferentialPrivacy(), [lambda *_: bytes(32)]
    )
    for epoch, so_far in enumerate(torchs_rates(0.05, 3, 12).cumsum()[2::3]):
        trainer.epoch(inputs, np.ones((1, 3)), epoch, np.array([True]))
        np.testing.assert_allclose(flat(weights) - flat(trainer.weights()), so_far, atol=1e-6)


def test_whole_batches_under_a_schedule_make_fedavg_and_scaffold_the_pooled_model(tmp_path):
    training = {"rounds": 8, "local_epochs": 1, "batch_size": 10_000, "optimizer": "sgd", "learning_rate": 0.5}
    methods = {"pooled": {}, "fedavg": {}, "scaffold": {}, "flat": {"type": "pooled", "training": {"warmup": 0.0}}}
    sites = Consortium(write_study(tmp_path, training=training | SCHEDULE, methods=methods))
    pooled = flat(sites.fit("pooled").shared.weights)
    np.testing.assert_allclose(flat(sites.weights("fedavg")), pooled, atol=1e-5)
    np.testing.assert_allclose(flat(sites.weights("scaffold")), pooled, atol=1e-5)
    assert np.abs(flat(sites.weights("flat")) - pooled).max() > 1e-3
    arm = sites.variant.arms["fedavg"]
    assert np.abs(flat(first_weights(arm, sites.variant.schema, 0, sites.trials)) - pooled).max() > 0.01
    assert "warm-up over the first 25% of the steps, falling to 0" in arm.training.describe(
        sites.variant.schema.outcome
    )


def test_an_ensembles_copies_run_the_whole_schedule_in_their_own_epochs():
    tuning = Training(rounds=20, **SCHEDULE).lasting(4)
    np.testing.assert_allclose(np.concatenate([tuning.rates(at, 3) for at in range(4)]), torchs_rates(0.001, 3, 12))
