"""Gated attention's gradients, optimiser and clipping, against a torch module that is written from the paper."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from plain import optimiser_of, trained
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import nn

from fedstudy.arrays import pick, stack
from fedstudy.models.attention.attention_model import Attention
from fedstudy.models.imaging.torch_losses import row_losses, target_losses
from fedstudy.models.losses.loss import STEEPEST
from fedstudy.models.losses.periods import RISES
from fedstudy.models.neural.network import Start
from fedstudy.models.training import Training
from fedstudy.preprocess.inputs import Inputs, Targets

MODEL, WIDTH, SIZES = Attention(units=6, attention_units=4), 5, np.array([7, 3])
# By outcome: the network's outputs, and the periods of its targets.
OUTCOMES = {"two": (1, None), "three": (3, None), "number": (1, 0), "count": (1, 1), "survival": (2, 3)}


class Listed(list):
    of = list.__getitem__


class Ilse(nn.Module):
    def __init__(self, weights):
        super().__init__()
        for name in (name for name in weights if name.endswith(".weight")):
            layer = name.removesuffix(".weight")
            self.add_module(layer, nn.Linear(*weights[name].shape[::-1], bias=f"{layer}.bias" in weights))
        self.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})

    def attend(self, bag):
        h = self.image(torch.tensor(bag)).relu()
        return h, self.score(self.tanh(h).tanh() * self.gate(h).sigmoid()).softmax(0)

    def forward(self, bag):
        h, a = self.attend(bag)
        return self.out((a * h).sum(0))

    def loss(self, inputs, weights, training, trial, rows):
        outputs = torch.stack([self(inputs.bags[trial][row]) for row in rows])
        if inputs.targets:
            return target_losses(outputs, inputs.targets.pick(trial).pick(rows), getattr(self, "baseline", None)).mean()
        labels = inputs.labels[trial, rows]
        return (row_losses(outputs, torch.tensor(labels), training) * torch.tensor(weights[trial, labels])).mean()


def problem(outcome):
    rng, (outputs, periods) = np.random.default_rng(0), OUTCOMES[outcome]
    bags = [Listed(rng.normal(size=(1 + 2 * row, WIDTH)).astype(np.float32) for row in range(size)) for size in SIZES]
    inputs = Inputs(np.zeros((2, 7, WIDTH), np.float32), rng.integers(max(outputs, 2), size=(2, 7)), SIZES, bags=bags)
    # Larger than at the start, so that attention is far from even.
    weights = {name: 3 * array for name, array in stack([MODEL.start(WIDTH, outputs, rng) for _ in SIZES]).items()}
    if periods is not None:
        shape = (2, 7, outputs)
        observed, when = rng.integers(2, size=shape), rng.integers(max(periods, 1), size=shape)
        inputs = replace(inputs, targets=Targets.of(observed, when, rng.uniform(0.1, 0.5, (*shape, periods))))
    if outcome == "survival":
        weights[RISES] = rng.normal(size=(2, outputs, periods - 1)).astype(np.float32)
    return inputs, weights, np.tile([1.0, 2.0, 0.5], (2, 1))


def test_outputs_and_attention_equal_torchs_in_any_order_of_the_images():
    inputs, weights, _ = problem("three")
    module, outputs = Ilse(pick(weights, 0)), MODEL.outputs_for(weights, inputs)
    for row, bag in enumerate(inputs.bags[0]):
        np.testing.assert_allclose(outputs[0, row], module(bag[::-1].copy()).detach(), atol=1e-5)
        np.testing.assert_allclose(
            MODEL.attention(pick(weights, 0), bag), module.attend(bag)[1].detach()[:, 0], atol=1e-5
        )


@pytest.mark.parametrize(
    ("outcome", "settings", "freeze"),
    [
        *((outcome, {"optimizer": "sgd"}, 0) for outcome in OUTCOMES),
        ("two", {"loss": "focal", "optimizer": "adamw"}, 0),
        ("three", {"weight_decay": 0.1}, 1),
        ("survival", {}, 2),
    ],
)
def test_training_equals_autograds(outcome, settings, freeze):
    (inputs, weights, of_classes), training = problem(outcome), Training(batch_size=3, learning_rate=0.03, **settings)
    trainer = MODEL.trainer(Start(weights, training, freeze=freeze))
    rngs, both = [np.random.default_rng(trial) for trial in range(2)], np.ones(2, bool)
    losses = [trainer.epoch(inputs, of_classes, epoch, rngs, both) for epoch in range(3)]
    for trial, size in enumerate(SIZES):
        module, rng = Ilse(pick(weights, trial)), np.random.default_rng(trial)
        for layer in [[], ["image"], ["image", "tanh", "gate", "score"]][freeze]:
            module.get_submodule(layer).requires_grad_(False)
        optimiser = optimiser_of(module, training)
        for epoch in range(3):
            total = 0
            for rows in np.split(rng.permutation(size), range(3, size, 3)):
                optimiser.zero_grad()
                (loss := module.loss(inputs, of_classes, training, trial, rows)).backward()
                if inputs.targets and training.optimizer == "sgd":
                    nn.utils.clip_grad_norm_(module.parameters(), STEEPEST)
                optimiser.step()
                total += loss.item() * len(rows) / size
            assert losses[epoch][trial] == pytest.approx(total, rel=1e-3)
        for name, expected in module.state_dict().items():
            np.testing.assert_allclose(trainer.weights()[name][trial], expected, atol=2e-4, err_msg=name)


@pytest.mark.parametrize("outcome", ["two", "survival"])
def test_each_patients_whole_gradient_is_clipped(outcome):
    (inputs, weights, of_classes), training, patients = problem(outcome), Training(), [[0], [1, 2, 3], [5, 6]]
    module, trainer = Ilse(pick(weights, 0)), MODEL.trainer(Start(weights, training))
    parameters = [trained(module)[name] for name in trainer.weights()]
    each = (torch.autograd.grad(module.loss(inputs, of_classes, training, 0, rows), parameters) for rows in patients)
    gradients = torch.stack([torch.cat([part.flatten() for part in own]) for own in each])
    norm = float(gradients.norm(dim=1).sort().values[:2].mean())
    with trainer.private_steps(inputs, of_classes, 0, 0, None) as steps:
        summed, _ = steps.clipped_sum(np.concatenate(patients), np.array(list(map(len, patients))), norm)
        assert not steps.clipped_sum(np.zeros(0, int), np.zeros(0, int), norm)[0].any()
    np.testing.assert_allclose(summed, (norm / gradients.norm(dim=1)).clamp(max=1) @ gradients, atol=1e-4)


@pytest.mark.slow
def test_it_beats_the_mean_where_few_images_tell_and_finds_them():
    rng, labels = np.random.default_rng(0), np.arange(600) % 2
    bags = rng.normal(size=(600, 100, 16)).astype(np.float32)
    bags[labels == 1, :2, 0] += 5
    model, training = Attention(), Training(batch_size=16)
    train, test = (
        Inputs(bags[rows].mean(axis=1)[None], labels[None, rows], np.array([300]), bags=[Listed(bags[rows])])
        for rows in (slice(300), slice(300, None))
    )
    trainer = model.trainer(Start(stack([model.start(16, 1, rng)]), training))
    for epoch in range(20):
        trainer.epoch(train, np.ones((1, 2)), epoch, [rng], np.ones(1, bool))
    mean = LogisticRegression().fit(train.features[0], train.labels[0]).decision_function(test.features[0])
    aurocs = [roc_auc_score(test.labels[0], own) for own in (mean, model.outputs_for(trainer.weights(), test)[0, :, 0])]
    assert aurocs[0] < 0.8 and aurocs[1] > 0.95
    assert np.mean([model.attention(pick(trainer.weights(), 0), bag).argmax() < 2 for bag in bags[301::2]]) > 0.95
