"""A perceptron's training steps, compiled by Numba.

At these sizes a library call costs more than its arithmetic, so the backward pass and the optimiser are written out.
Parameters are one vector, with each layer's weights and then its biases, and last any baseline hazard's rises.
Activations are [unit, row], and inputs [row, input].
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar, cast

import numpy as np
from numba import njit
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints
from fedstudy.models.losses.loss import MOST_EXPECTED
from fedstudy.preprocess.inputs import Targets

Singles = NDArray[np.float32]

Function = TypeVar("Function", bound=Callable[..., object])

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8  # torch.optim.Adam's defaults
# A dead unit's moments would decay into subnormal numbers, on which some processors crawl.
_TINY = 1e-30
_NORM_GUARD = 1e-6  # added to a gradient's norm before dividing by it, as Opacus does


def compiled(function: Function) -> Function:
    """Compiles a function so that sums may be reordered and NaN still spreads. The machine code is cached on disk."""
    compiler = partial(njit, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
    try:
        return cast(Function, compiler(cache=True)(function))
    except RuntimeError:
        # A service may be unable to write both beside this file and in the user's cache.
        return cast(Function, compiler()(function))


class Setup(NamedTuple):
    """One trial's network and training rows."""

    units: Ints  # the number of inputs, and then each layer's size
    frozen: int  # how many of the first layers stay as they are
    features: Singles
    labels: Ints
    class_weights: Floats
    targets: Targets  # with no output for classes


class Rule(NamedTuple):
    """How a step is taken."""

    hinge: bool
    gamma: float  # of the focal loss; 0 is cross-entropy
    adam: bool
    decay: float  # this times the parameter is added to the gradient
    shrink: float  # this times the rate is the share of the parameter that is taken off it, as in AdamW
    pull: float  # this times the parameter's distance from its start is added to the gradient
    steepest: float  # a longer gradient of a batch is shortened to this; 0 sets no limit


class Workspace(NamedTuple):
    starts: Ints  # where each layer begins among the parameters
    places: Ints  # where the inputs and each layer's activations begin among the values
    values: Singles
    spare: Singles
    gradient: Singles


@compiled
def row_loss(logits: Singles, row: int, label: int, hinge: bool, gamma: float, share: float) -> float:
    """Returns one row's loss, and replaces its column of logits [output, row] by the gradient times `share`.

    A single output is the second class's.
    """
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
def row_losses(logits: Singles, labels: Ints, hinge: bool, gamma: float) -> Floats:
    """Returns each row's loss. It overwrites the logits [output, row]."""
    losses = np.empty(len(labels))
    for row in range(len(labels)):
        losses[row] = row_loss(logits, row, labels[row], hinge, gamma, 1.0)
    return losses


@compiled
def target_losses(outputs: Singles, targets: Targets, rows: Ints, rises: Singles, of_rises: Singles) -> float:
    """Returns the sum of the rows' losses, which `Loss` defines, and replaces `outputs` by the gradient of their mean.

    The outputs are [output, row]. The gradient of the baseline's `rises` goes into `of_rises`.
    """
    observed, period, expected = targets
    periods, size, total = expected.shape[2], len(rows), 0.0
    levels, slopes = np.zeros(periods), np.zeros(periods)
    for at in range(len(outputs)):
        first = at * (periods - 1)
        for later in range(1, periods):
            levels[later] = levels[later - 1] + rises[first + later - 1]
        factors, slopes[:] = np.exp(levels - levels.sum() / max(periods, 1)), 0
        for row in range(size):
            source, output = rows[row], float(outputs[at, row])
            seen, when, null = observed[source, at], period[source, at], 0.0
            if not periods:
                total, outputs[at, row] = total + (output - seen) ** 2 / 2, (output - seen) / size
                continue
            for one in range(periods):
                null += factors[one] * expected[source, at, one]
            mean, most = math.exp(min(output, 300.0)) * null, MOST_EXPECTED * (1 + seen)
            total += most * (1 + output + math.log(null / most)) if mean > most else mean
            mean = min(mean, most)
            if seen:
                total -= seen * (1 + output + math.log(factors[when] * expected[source, at, when] / seen))
                slopes[when] -= seen
            for one in range(periods if null else 0):
                slopes[one] += mean * factors[one] * expected[source, at, one] / null
            outputs[at, row] = 0.0 if abs(mean - seen) < 1e-15 else (mean - seen) / size
        for later in range(1, periods):
            of_rises[first + later - 1] = (slopes[later:].sum() - slopes.sum() * (periods - later) / periods) / size
    return total


@compiled
def move(state: Singles, slopes: Singles, step: float, full_rate: float, rule: Rule) -> None:
    """Moves the last parameters by their gradient `slopes`, which it overwrites. Any before those are frozen.

    The rows of `state` are the parameters, Adam's two moments, the start, and an offset to the gradient.
    """
    first = state.shape[1] - len(slopes)
    own, mean, square = state[0, first:], state[1, first:], state[2, first:]
    start, offset = state[3, first:], state[4, first:]
    single = np.float32
    decay, pull = single(rule.decay), single(rule.pull)
    shrink, rate = single(1 - full_rate * rule.shrink), single(full_rate)
    for at in range(len(own)):
        slopes[at] += pull * (own[at] - start[at]) + offset[at] + decay * own[at]
    if not rule.adam:
        for at in range(len(own)):
            own[at] -= rate * slopes[at]
        return
    rate, scale = single(full_rate / (1 - _BETA_1**step)), single(1 / math.sqrt(1 - _BETA_2**step))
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
def _workspace(units: Ints, parameters: int, rows: int) -> Workspace:
    """Allocates room for batches of up to so many rows."""
    starts, places = np.zeros(len(units), np.int64), np.zeros(len(units) + 1, np.int64)
    for at in range(len(units)):
        places[at + 1] = places[at] + units[at] * rows
        starts[at] = starts[at - 1] + (units[at - 1] + 1) * units[at] if at else 0
    values, spare = np.empty(places[-1], np.float32), np.empty(places[-1] - places[1], np.float32)
    return Workspace(starts, places, values, spare, np.empty(parameters, np.float32))


@compiled
def _backpropagate(parameters: Singles, setup: Setup, rows: Ints, rule: Rule, workspace: Workspace) -> float:
    """Returns the sum of the rows' weighted losses, and leaves the gradient of their mean in the workspace."""
    units, frozen, features, labels, class_weights, targets = setup
    starts, places, values, spare, gradient = workspace
    layers, size, total = len(units) - 1, len(rows), 0.0
    below = shown = _matrix(values, 0, size, units[0])
    for row in range(size):
        source = rows[row]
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
    if targets.observed.shape[1]:
        total = target_losses(slopes, targets, rows, parameters[starts[-1] :], gradient[starts[-1] :])
    else:
        for row in range(size):
            label = labels[rows[row]]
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
    return total


@compiled
def train(state: Singles, setup: Setup, order: Ints, batch: int, steps: float, rates: Floats, rule: Rule) -> float:
    """Shows the rows in `order`, after `steps` earlier steps, with a rate for each batch.

    Returns the sum of their weighted losses on the way.
    """
    workspace, total = _workspace(setup.units, state.shape[1], batch), 0.0
    gradient = workspace.gradient[workspace.starts[setup.frozen] :]
    for first in range(0, len(order), batch):
        total += _backpropagate(state[0], setup, order[first : first + batch], rule, workspace)
        if rule.steepest:
            gradient *= np.float32(shortening(gradient, rule.steepest))
        move(state, gradient, steps + first // batch + 1, rates[first // batch], rule)
    return total


@compiled
def shortening(gradient: Singles, max_norm: float) -> float:
    """Returns the factor, of at most 1, that brings the gradient within this length."""
    squares = 0.0
    for at in range(len(gradient)):
        squares += np.float64(gradient[at]) ** 2
    return min(max_norm / (math.sqrt(squares) + _NORM_GUARD), 1.0)


@compiled
def clipped_sum(
    parameters: Singles, setup: Setup, rule: Rule, rows: Ints, records: Ints, max_norm: float
) -> tuple[Floats, float]:
    """Returns the sums of the patients' clipped gradients and of their losses, as `PrivateSteps` describes."""
    workspace = _workspace(setup.units, len(parameters), records.max() if len(records) else 0)
    gradient = workspace.gradient[workspace.starts[setup.frozen] :]
    summed, loss, first = np.zeros(len(gradient)), 0.0, 0
    for count in records:
        loss += _backpropagate(parameters, setup, rows[first : first + count], rule, workspace) / count
        first, factor = first + count, shortening(gradient, max_norm)
        for at in range(len(gradient)):
            summed[at] += factor * gradient[at]
    return summed, loss
