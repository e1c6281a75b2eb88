"""A perceptron's training steps, compiled by Numba.

At these sizes a library call costs more than its arithmetic, so the backward pass and the optimiser are written out.
Parameters are one vector, with each layer's weights and then its biases. Activations are [unit, row], and
inputs [row, input].
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar, cast

import numpy as np
from numba import njit
from numpy.typing import NDArray

from fedstudy.arrays import Ints

Singles = NDArray[np.float32]

Function = TypeVar("Function", bound=Callable[..., object])

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8  # torch.optim.Adam's defaults
# A dead unit's moments would decay into subnormal numbers, on which some processors crawl.
_TINY = 1e-30


def compiled(function: Function) -> Function:
    """Sums may be reordered, and NaN still spreads. Machine code is kept beside this file, or in the user's cache."""
    compiler = partial(njit, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
    try:
        return cast(Function, compiler(cache=True)(function))
    except RuntimeError:
        # A service may be able to write to neither.
        return cast(Function, compiler()(function))


class Rule(NamedTuple):
    """How a step is taken."""

    hinge: bool
    gamma: float  # of the focal loss; 0 is cross-entropy
    adam: bool
    rate: float
    decay: float  # added to the gradient, times the parameter
    shrink: float  # multiplies the parameter, as in AdamW
    pull: float  # added to the gradient, times the way from the start


@compiled
def row_loss(logits: Singles, row: int, label: int, hinge: bool, gamma: float, share: float) -> float:
    """Of logits [output, row], whose column becomes the loss's gradient times `share`. One output is class 1's."""
    outputs, loss = len(logits), 0.0
    if hinge:
        for at in range(outputs):
            sign = 1.0 if label == at + (outputs == 1) else -1.0
            short = 1 - sign * logits[at, row]
            loss += 0.0 if short <= 0 else short
            logits[at, row] = 0.0 if short <= 0 else -sign * share
        return loss
    if outputs == 1:
        sign = 2.0 * label - 1
        margin = sign * logits[0, row]
        odds = math.exp(-abs(margin))
        loss, miss = max(-margin, 0.0) + math.log(1 + odds), (odds if margin > 0 else 1.0) / (1 + odds)
        logits[0, row] = -sign * miss
    else:
        top, total = float(logits[0, row]), 0.0
        for at in range(outputs):
            top = max(top, logits[at, row])
        loss = top - logits[label, row]
        for at in range(outputs):
            logits[at, row] = math.exp(logits[at, row] - top)
            total += logits[at, row]
        loss, miss = loss + math.log(total), 1 - logits[label, row] / total
        for at in range(outputs):
            logits[at, row] = -miss if at == label else logits[at, row] / total
    if gamma:
        # The floor keeps the slope finite when gamma is below 1.
        miss = max(miss, 1e-12)
        power = miss if gamma == 2 else miss ** (gamma - 1)
        loss, share = loss * power * miss, share * power * (miss + gamma * (1 - miss) * loss)
    for at in range(outputs):
        slope = logits[at, row] * share
        logits[at, row] = 0.0 if abs(slope) < 1e-15 else slope
    return loss


@compiled
def row_losses(logits: Singles, labels: Ints, hinge: bool, gamma: float) -> NDArray[np.float64]:
    """Overwrites the logits [output, row]."""
    losses = np.empty(len(labels))
    for row in range(len(labels)):
        losses[row] = row_loss(logits, row, labels[row], hinge, gamma, 1.0)
    return losses


@compiled
def _move(state: Singles, gradient: Singles, first: int, step: float, rule: Rule) -> None:
    """`state` has the rows: parameters, Adam's two moments, the start, and an offset to the gradient."""
    own, mean, square = state[0, first:], state[1, first:], state[2, first:]
    start, offset, slopes = state[3, first:], state[4, first:], gradient[first:]
    single = np.float32
    decay, pull, shrink, rate = single(rule.decay), single(rule.pull), single(rule.shrink), single(rule.rate)
    for at in range(len(own)):
        slopes[at] += pull * (own[at] - start[at]) + offset[at] + decay * own[at]
    if not rule.adam:
        for at in range(len(own)):
            own[at] -= rate * slopes[at]
        return
    rate, scale = single(rule.rate / (1 - _BETA_1**step)), single(1 / math.sqrt(1 - _BETA_2**step))
    for at in range(len(own)):
        moment = single(_BETA_1) * mean[at] + single(1 - _BETA_1) * slopes[at]
        mean[at] = single(0) if abs(moment) < single(_TINY) else moment
    for at in range(len(own)):
        moment = single(_BETA_2) * square[at] + single(1 - _BETA_2) * slopes[at] * slopes[at]
        square[at] = single(0) if moment < single(_TINY) else moment
    for at in range(len(own)):
        own[at] = shrink * own[at] - rate * mean[at] / (np.sqrt(square[at]) * scale + single(_EPSILON))


@compiled
def _matrix(vector: Singles, start: int, rows: int, columns: int) -> Singles:
    return vector[start : start + rows * columns].reshape(rows, columns)


@compiled
def train(
    state: Singles,
    units: Ints,
    frozen: int,
    features: Singles,
    labels: Ints,
    class_weights: NDArray[np.float64],
    order: Ints,
    batch: int,
    steps: float,
    rule: Rule,
) -> float:
    """Shows the rows in `order`, after `steps` earlier steps. Returns the sum of their weighted losses on the way.

    `units` are the inputs and then each layer's size, and the first `frozen` layers stay as they are.
    """
    layers, parameters, total = len(units) - 1, state[0], 0.0
    starts, places = np.zeros(layers + 1, np.int64), np.zeros(layers + 2, np.int64)
    for at in range(layers + 1):
        places[at + 1] = places[at] + units[at] * batch
        starts[at] = starts[at - 1] + (units[at - 1] + 1) * units[at] if at else 0
    values, gradient = np.empty(places[-1], np.float32), np.empty(len(parameters), np.float32)
    spare = np.empty(places[-1] - places[1], np.float32)

    for first in range(0, len(order), batch):
        size = min(batch, len(order) - first)
        below = shown = _matrix(values, 0, size, units[0])
        for row in range(size):
            source = order[first + row]
            for unit in range(units[0]):
                shown[row, unit] = features[source, unit]
        for at in range(layers):
            above, biases = _matrix(values, places[at + 1], units[at + 1], size), starts[at + 1] - units[at + 1]
            weights = _matrix(parameters, starts[at], units[at + 1], units[at])
            if at:
                np.dot(weights, below, above)
            else:
                np.dot(weights, shown.T, above)
            floor = np.float32(0 if at + 1 < layers else -np.inf)
            for unit in range(units[at + 1]):
                bias = parameters[biases + unit]
                for row in range(size):
                    value = above[unit, row] + bias
                    above[unit, row] = floor if value < floor else value
            below = above

        slopes = below
        for row in range(size):
            label = labels[order[first + row]]
            weight = class_weights[label]
            total += weight * row_loss(slopes, row, label, rule.hinge, rule.gamma, weight / size)
        for at in range(layers - 1, frozen - 1, -1):
            below, biases = _matrix(values, places[at], units[at], size), starts[at + 1] - units[at + 1]
            change = _matrix(gradient, starts[at], units[at + 1], units[at])
            if at:
                np.dot(slopes, below.T, change)
            else:
                np.dot(slopes, shown, change)
            for unit in range(units[at + 1]):
                summed = np.float32(0)
                for row in range(size):
                    summed += slopes[unit, row]
                gradient[biases + unit] = summed
            if at > frozen:
                back = _matrix(spare, 0, units[at], size)
                np.dot(_matrix(parameters, starts[at], units[at + 1], units[at]).T, slopes, back)
                for unit in range(units[at]):
                    for row in range(size):
                        below[unit, row] = back[unit, row] if below[unit, row] > 0 else np.float32(0)
                slopes = below
        _move(state, gradient, starts[frozen], steps + first // batch + 1, rule)
    return total
