"""Quick learners for generated studies. Given `trained` [trial, row], each returns what scores rows by trial."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

L2 = 1.0


def with_ones(inputs):
    return np.column_stack([np.ones(len(inputs)), inputs])


@dataclass(frozen=True)
class Regressions:
    weights: np.ndarray  # [trial, intercept then columns]

    def __call__(self, inputs, trials=slice(None)):
        return self.weights[trials] @ with_ones(inputs).T


def logistic(inputs, labels, trained, rng):
    """By Newton's method."""
    rows = with_ones(inputs)
    width = rows.shape[1]
    squares, penalty = (rows[:, :, None] * rows[:, None]).reshape(len(rows), -1), L2 * (np.arange(width) > 0)
    weights = np.zeros((len(trained), width))
    for _ in range(50):
        risks = expit(weights @ rows.T)
        gradient = (trained * (labels - risks)) @ rows - penalty * weights
        hessian = ((trained * risks * (1 - risks)) @ squares).reshape(-1, width, width) + np.diag(penalty)
        step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
        weights += step
        if np.abs(step).max() < 1e-4:
            return Regressions(weights)
    raise ArithmeticError("The regression did not converge.")


def network(inputs, labels, trained, rng, units=8, steps=50, rate=0.03):
    """One hidden layer, trained by Adam on all rows at once, from a start of each trial's own."""
    rows, shares = with_ones(inputs).astype(np.float32), (trained / trained.sum(axis=1)[:, None]).astype(np.float32)
    shapes = [(units, rows.shape[1]), (1, units), (1, 1)]
    weights = [rng.uniform(-0.4, 0.4, (len(trained), *shape)).astype(np.float32) for shape in shapes]
    first, second, bias = weights
    moments = [np.zeros((2, *part.shape), np.float32) for part in weights]
    for step in range(1, steps + 1):
        hidden = np.maximum(first @ rows.T, 0)
        error = (expit(second @ hidden + bias) - labels.astype(np.float32)) * shares[:, None]
        gradients = [(second.mT * error * (hidden > 0)) @ rows, error @ hidden.mT, error.sum(axis=2, keepdims=True)]
        for part, gradient, (mean, square) in zip(weights, gradients, moments, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            part -= rate * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return lambda new, at=slice(None): (second[at] @ np.maximum(first[at] @ with_ones(new).T, 0) + bias[at])[:, 0]


def trees(inputs, labels, trained, rng):
    import xgboost

    settings = {"objective": "binary:logistic", "max_depth": 3, "eta": 0.2, "max_bin": 32, "nthread": 1}
    each = (xgboost.DMatrix(inputs[own], labels[own], nthread=1) for own in trained > 0)
    boosters = [xgboost.train(settings, rows, 20) for rows in each]
    return lambda new, at=slice(None): np.array(
        [one.inplace_predict(new, predict_type="margin") for one in boosters[at]], dtype=np.float64
    )


LEARNERS = {"logistic": logistic, "network": network, "trees": trees}
