"""Integrates one site's likelihood over its own intercept, by adaptive Gauss-Hermite quadrature.

The intercept is the SD times a standard normal z. The log of an integral has as its gradient the posterior mean of the
scores, and as its curvature their mean curvature less their posterior variance.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedstudy.arrays import Array, Floats, Ints, Mask
from fedstudy.federation.state import TypedState
from fedstudy.models.regression.derivatives import Derivatives, Likelihood, Point, blur, summed
from fedstudy.models.summed import TrainingRows

# It takes intercepts [node], and returns the likelihood of all rows under the first, then under the second, and so on.
Shifted = Callable[[Floats], Likelihood]

NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(21)
SHARES = _WEIGHTS / _WEIGHTS.sum()  # a standard normal's mean of any smooth function is SHARES @ its values at NODES
_LEAST_SD = 1e-5  # stands in for 0, since derivatives by the variance are divided by the SD
_MOST_STEPS = 100
_CELLS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class VarianceSums(TypedState):
    """The derivatives by the intercepts' variance."""

    variance_score: Array  # the log-likelihood's first
    variance_curvature: Array  # the loss's second
    variance_cross: Floats  # [parameter]: the loss's second, by the variance and each parameter
    # [3]: the powers 0, 1 and 2 of a site's precision, which is 1 / (the variance + its own sampling variance)
    precisions: Floats


def averaged(function: Callable[[Floats], Floats], logits: Floats, variance: float) -> Floats:
    """Returns the mean of a function of the logits, over a normal intercept with this variance."""
    if not variance:
        return function(logits)
    return np.asarray(sum(share * function(logits + variance**0.5 * z) for z, share in zip(NODES, SHARES, strict=True)))


def tiled(likelihood: Callable[[TrainingRows, Floats], Likelihood], rows: TrainingRows, linear: Floats) -> Shifted:
    """Returns a likelihood of rows and their linear predictors [row, 1] as a function of the site's intercept."""

    def shifted(intercepts: Floats) -> Likelihood:
        copies = rows._replace(features=rows.features[:, :0])
        copies = taken(copies, np.tile(np.arange(len(linear)), len(intercepts))) if len(intercepts) > 1 else copies
        return likelihood(copies, (intercepts[:, None, None] + linear).reshape(-1, 1)).weighted(copies.weights)

    return shifted


def taken(rows: TrainingRows, chosen: Mask | Ints) -> TrainingRows:
    arrays: dict[str, Any] = {name: own[chosen] for name, own in rows._asdict().items() if isinstance(own, np.ndarray)}
    return rows._replace(**arrays, secret_weights=lambda draw=0: rows.secret_weights(draw)[chosen])


def within(columns: Floats, weights: Floats) -> Floats:
    """Returns a site's columns less their weighted means."""
    return np.asarray(columns - weights @ columns / (weights.sum() or 1))


def blurring(columns: Floats, rows: TrainingRows, curvatures: Floats) -> Floats:
    """Returns what secret weights add to the Hessian. They spare the site's mean, of which little is left in it."""
    centred = within(columns, curvatures)
    return np.asarray(centred.T * (curvatures * (blur(rows, 0) - 1)) @ centred)


def mode(shifted: Shifted, variance: float) -> tuple[float, float]:
    """Returns a site's most probable intercept, and its rows' information about the intercept there."""
    intercept, longest, last = 0.0, 1.0, 0.0
    for _ in range(_MOST_STEPS):
        rows = shifted(np.array([intercept]))
        information = float(rows.curvatures[:, 0, 0].sum())
        step = float(variance * rows.scores[:, 0].sum() - intercept) / (1 + variance * information)
        if not step**2 * (1 + variance * information) > 1e-14 * variance:
            break
        # Far from the mode a whole step can overshoot, so steps are cut short, and more so after each turn.
        longest *= 0.5 if step * last < 0 else 1.2
        last = float(np.clip(step, -longest, longest))
        intercept += last
    return intercept, information


def placed(shifted: Shifted, sd: float) -> tuple[Floats, Floats, float]:
    """Returns values of z around the mode, the logs of their weights, and the rows' information at the mode.

    The mode comes first. It has the highest density, so the others' are safe to take relative to it.
    """
    centre, information = mode(shifted, sd**2)
    width, order = (1 + sd**2 * information) ** -0.5, np.argsort(np.abs(NODES), kind="stable")
    nodes = centre / sd + width * NODES[order]
    return nodes, np.log(SHARES[order] * width) + (NODES[order] ** 2 - nodes**2) / 2, information


def integrated(
    shifted: Shifted, point: Point, columns: Floats, rows: TrainingRows, variance: float
) -> tuple[Derivatives, VarianceSums]:
    """Returns the derivatives of one site's marginal likelihood."""
    sd, size, arguments = max(variance**0.5, _LEAST_SD), len(columns), 1 + len(point.extras)
    nodes, logs, information = placed(shifted, sd)
    kept = 1 / (1 + sd**2 * information)
    gradients, scores = np.zeros((len(nodes), len(point.flat))), np.zeros((size, arguments))
    curvatures = np.zeros((3, size, arguments, arguments))  # weighted by the powers 0, 1 and 2 of z
    pulls = np.zeros(len(nodes))
    blocks = min(1 + len(nodes) * curvatures[0].size // _CELLS_AT_ONCE, len(nodes))
    for block in np.array_split(np.arange(len(nodes)), blocks):
        loss, own, bends = (part.reshape(len(block), size, *part.shape[1:]) for part in shifted(sd * nodes[block]))
        logs[block] -= loss.sum(axis=1)
        weights, totals = np.exp(logs[block] - logs[0]), own.sum(axis=1)
        gradients[block], pulls[block] = np.hstack([own[..., 0] @ columns, totals[:, 1:]]), totals[:, 0]
        scores += np.tensordot(weights, own, 1)
        curvatures += np.tensordot(weights * nodes[block] ** np.arange(3)[:, None], bends, 1)
    total = np.exp(logs - logs[0]).sum()
    weights, scores, curvatures = np.exp(logs - logs[0]) / total, scores / total, curvatures / total

    # The SD is the last parameter here. It is the slope of z.
    each = np.column_stack([gradients, nodes * pulls])
    gradient = weights @ each
    spread = (each - gradient).T * weights @ (each - gradient)
    hessian = point.hessian(columns, curvatures[0]) - spread[:-1, :-1]
    if point.blurred:
        hessian[: columns.shape[1], : columns.shape[1]] += blurring(columns, rows, curvatures[0, :, 0, 0])
    cross = point.gradient(columns, curvatures[1, :, 0]) - spread[-1, :-1]
    curvature = curvatures[2, :, 0, 0].sum() - spread[-1, -1]
    by_variance = VarianceSums(
        np.array(gradient[-1] / (2 * sd)),
        np.array((curvature + gradient[-1] / sd) / (4 * sd**2)),
        cross / (2 * sd),
        np.array([1, information * kept, (information * kept) ** 2]),
    )
    marginal = -float(logs[0] + np.log(total))
    if not point.clustered:
        return summed(rows, marginal, gradient[:-1], hessian, None), by_variance
    ties = point.gradient(columns, curvatures[0, :, 0]) * sd * kept
    swept = point.row_scores(columns, scores) - scores[:, :1] * ties * sd
    return with_prior(summed(rows, marginal, gradient[:-1], hessian, swept), ties), by_variance


def with_prior(sums: Derivatives, ties: Floats) -> Derivatives:
    """Adds to the patients' scores the variance that the site's own draw gives. `ties` [parameter] are for one SD."""
    assert sums.meat is not None
    return Derivatives.of(sums.arrays() | {"meat": sums.meat + np.outer(ties, ties)})
