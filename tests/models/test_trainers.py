"""A perceptron's compiled gradients and optimiser, against autograd and torch.optim."""

import numpy as np
import pytest
import torch
from consortium import flat
from plain import Autograd
from sklearn.utils.class_weight import compute_class_weight

from fedstudy.arrays import pick, stack
from fedstudy.cores import using_jobs
from fedstudy.models.imaging.torch_losses import row_losses
from fedstudy.models.neural import perceptron_trainer
from fedstudy.models.neural.kernels.row_losses import class_losses
from fedstudy.models.neural.mlp import Mlp
from fedstudy.models.neural.network import Start
from fedstudy.models.training import Training
from fedstudy.preprocess.inputs import Inputs

SIZES = np.array([41, 17, 8, 33])  # so trials run out of batches at different steps


def problem(classes, hidden):
    rng, model = np.random.default_rng(0), Mlp(hidden=hidden)
    inputs = Inputs(rng.normal(size=(4, 41, 5)).astype(np.float32), rng.integers(classes, size=(4, 41)), SIZES)
    return model, inputs, stack([model.start(5, classes if classes > 2 else 1, rng) for _ in SIZES])


def epochs(trainer, training, inputs, classes, numbers, active=(True,) * 4):
    weights = training.weights_of_classes(np.tile(np.arange(1.0, classes + 1), (4, 1)))
    rngs = {number: [np.random.default_rng([number, trial]) for trial in range(4)] for number in numbers}
    return np.array([trainer.epoch(inputs, weights, number, rngs[number], np.array(active)) for number in numbers])


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    ("hidden", "settings", "start"),
    [
        ([16, 10], {}, {}),
        ([], {}, {}),
        ([1, 4], {"optimizer": "sgd", "weight_decay": 0.1}, {}),
        ([7], {"optimizer": "adamw", "weight_decay": 0.3, "lr_decay": 0.7}, {}),
        ([7], {"weight_decay": 0.1, "class_weights": True}, {}),
        ([7, 5], {"loss": "focal"}, {}),
        ([7], {"loss": "focal", "focal_gamma": 0.5}, {}),
        ([], {"loss": "hinge"}, {}),
        ([7, 5], {}, {"freeze": 1}),
        ([7, 5], {}, {"freeze": 2}),
        ([7], {"optimizer": "sgd"}, {"pull": 3}),
    ],
)
def test_compiled_training_equals_autograds(classes, hidden, settings, start):
    model, inputs, weights = problem(classes, hidden)
    training = Training(batch_size=8, learning_rate=0.02, **settings)
    compiled, plain = (
        model.trainer(Start(weights, training, **start)),
        Autograd(model, Start(weights, training, **start)),
    )
    losses = [epochs(trainer, training, inputs, classes, range(4)) for trainer in (compiled, plain)]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    np.testing.assert_allclose(flat(compiled.weights()), flat(plain.weights()), atol=2e-5)
    for name, after in compiled.weights().items():
        assert np.array_equal(after, weights[name]) == (name.split(".")[0] in model.stages()[: start.get("freeze", 0)])


@pytest.mark.parametrize("batch", [1, 50, 150])
@pytest.mark.parametrize(("width", "hidden", "classes"), [(37, [], 2), (1, [17, 33, 2], 2), (16, [8], 11)])
def test_any_shape_of_layers_and_batches_equals_autograd(width, hidden, classes, batch):
    """Products go by tiles and batches by blocks, so these sizes end within one, or just at its edge."""
    rng, model, sizes = np.random.default_rng(0), Mlp(hidden=hidden), np.array([4, 1, 2, 3]) * batch + batch // 3
    features = rng.normal(size=(4, sizes[0], width)).astype(np.float32)
    inputs = Inputs(features, rng.integers(classes, size=features.shape[:2]), sizes)
    weights = stack([model.start(width, classes if classes > 2 else 1, rng) for _ in sizes])
    start = Start(weights, Training(batch_size=batch, optimizer="sgd", learning_rate=0.02))
    compiled, plain = model.trainer(start), Autograd(model, start)
    np.testing.assert_allclose(*(epochs(one, start.training, inputs, classes, [0]) for one in (compiled, plain)), 1e-5)
    np.testing.assert_allclose(flat(compiled.weights()), flat(plain.weights()), atol=1e-6)


def test_the_logistic_loss_and_its_slope_are_exact_at_any_margin():
    logits = np.linspace(-60, 60, 2_001, dtype=np.float32)
    slopes, losses, labels = logits[None].copy(), np.empty(2_001), np.arange(2_001) % 2
    class_losses(slopes, labels, np.ones(2), np.arange(2_001), False, 0.0, 1.0, losses)
    margins = (2 * labels - 1) * logits.astype(float)
    np.testing.assert_allclose(losses, np.logaddexp(0, -margins), rtol=2e-9, atol=1e-17)
    np.testing.assert_allclose(slopes[0], (1 - 2 * labels) / (1 + np.exp(margins)), rtol=2e-7, atol=1e-15)


def test_the_loop_equals_a_textbook_pytorch_loop():
    model, inputs, weights = problem(2, [6])
    training = Training(batch_size=8, learning_rate=0.02, lr_decay=0.5)
    trainer = model.trainer(Start(weights, training))
    epochs(trainer, training, inputs, 2, range(3))

    network = torch.nn.Sequential(torch.nn.Linear(5, 6), torch.nn.ReLU(), torch.nn.Linear(6, 1))
    network.load_state_dict({name: torch.tensor(array[1]) for name, array in weights.items()})
    optimiser = torch.optim.Adam(network.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.5)
    features, labels = torch.tensor(inputs.features[1]), torch.tensor(inputs.labels[1]).float()
    for epoch in range(3):
        for batch in torch.tensor(np.random.default_rng([epoch, 1]).permutation(17)).split(8):
            optimiser.zero_grad()
            torch.nn.BCEWithLogitsLoss()(network(features[batch])[:, 0], labels[batch]).backward()
            optimiser.step()
        schedule.step()
    for name, expected in network.state_dict().items():
        np.testing.assert_allclose(trainer.weights()[name][1], expected, atol=1e-5)
    scores = model.scores(trainer.weights(), inputs.features)[1]
    np.testing.assert_allclose(scores[:, 0], network(features)[:, 0].detach(), atol=1e-5)


def test_a_trainer_carries_on_exactly_where_another_stopped():
    model, inputs, weights = problem(3, [6])
    training, resting = Training(batch_size=8), (True, False, True, True)
    whole, first = model.trainer(Start(weights, training)), model.trainer(Start(weights, training))
    for trainer in (whole, first):
        assert np.isnan(epochs(trainer, training, inputs, 3, [0], resting)[0]).tolist() == [False, True, False, False]
    np.testing.assert_array_equal(flat(first.weights())[1], flat(weights)[1])
    second = model.trainer(Start(first.weights(), training, first.optimiser()))
    for trainer in (whole, second):
        epochs(trainer, training, inputs, 3, [1, 2])
    np.testing.assert_array_equal(flat(second.weights()), flat(whole.weights()))


def test_neither_threads_nor_pauses_change_a_bit(monkeypatch):
    def trained(jobs):
        model, inputs, weights = problem(3, [40, 30])
        trainer = model.trainer(Start(weights, training := Training(batch_size=4)))
        with using_jobs(jobs):
            return epochs(trainer, training, inputs, 3, range(3)).round(12).tobytes(), flat(trainer.weights()).tobytes()

    alone = trained(1)
    monkeypatch.setattr(perceptron_trainer, "_LITTLE", 0)
    monkeypatch.setattr(perceptron_trainer, "_AT_ONCE", 1)
    assert trained(3) == alone


def test_focal_loss_on_paper():
    # A case given probability 0.8: (1 - 0.8)^2 x -ln 0.8. A control given the same: 0.8^2 x -ln 0.2.
    expected = [0.04 * -np.log(0.8), 0.64 * -np.log(0.2)]
    np.testing.assert_allclose(
        row_losses(torch.tensor([[4.0], [4.0]]).log(), torch.tensor([1, 0]), Training(loss="focal")), expected, 1e-5
    )
    three = torch.tensor([[0.1, 0.1, 0.8], [0.2, 0.7, 0.1]]).log()
    np.testing.assert_allclose(row_losses(three, torch.tensor([2, 0]), Training(loss="focal")), expected, 1e-5)


@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
def test_a_certain_model_stays_finite(gamma):
    model, inputs, weights = problem(2, [])
    training = Training(loss="focal", focal_gamma=gamma)
    trainer = model.trainer(Start({name: array * 1e4 for name, array in weights.items()}, training))
    assert np.isfinite(epochs(trainer, training, inputs, 2, [0])).all() and np.isfinite(flat(trainer.weights())).all()
    assert pick(trainer.weights(), 0)["0.weight"].shape == (1, 5)


def test_class_weights_equal_scikit_learns_and_alpha_weighs_the_cases():
    expected = compute_class_weight("balanced", classes=np.array([0, 2]), y=[0] * 30 + [2] * 10)
    found = Training(class_weights=True).weights_of_classes(np.array([[30.0, 0, 10]]))
    np.testing.assert_allclose(found[0, [0, 2]], expected)
    assert Training(loss="focal", focal_alpha=0.75).weights_of_classes(np.ones((1, 2))).tolist() == [[0.25, 0.75]]
