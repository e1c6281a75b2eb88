"""A step of Adam, AdamW or gradient descent, on parameters that are one vector."""

import math
from typing import NamedTuple

import numpy as np

from fedstudy.arrays import Floats, Ints
from fedstudy.compiling.lanes import (
    cell,
)
from fedstudy.models.neural.kernels.arithmetic import Singles, compiled, part

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8  # torch.optim.Adam's defaults
# A dead unit's moments would decay into subnormal numbers, on which some processors crawl.
_TINY = 1e-30
_NORM_GUARD = 1e-6  # added to a gradient's norm before dividing by it, as Opacus does


class Rule(NamedTuple):
    """How a step is taken."""

    hinge: bool
    gamma: float  # of the focal loss; 0 is cross-entropy
    adam: bool
    decay: float  # this times the parameter is added to the gradient
    shrink: float  # this times the rate is the share of the parameter that is taken off it, as in AdamW
    pull: float  # this times the parameter's distance from its start is added to the gradient
    steepest: float  # a longer gradient of a batch is shortened to this; 0 sets no limit


@compiled
def move(state: Singles, slopes: Singles, step: float, full_rate: float, rule: Rule) -> None:
    """Moves the last parameters by their gradient `slopes`, which it overwrites. Any before those are frozen.

    The rows of `state` are the parameters, Adam's two moments, the start, and an offset to the gradient.
    """
    first, single = state.shape[1] - len(slopes), np.float32
    own, mean, square = cell(state, (0, first)), cell(state, (1, first)), cell(state, (2, first))
    start, offset = cell(state, (3, first)), cell(state, (4, first))
    decay, pull = single(rule.decay), single(rule.pull)
    shrink, rate = single(1 - full_rate * rule.shrink), single(full_rate)
    for at in range(len(slopes)):
        slopes[at] += pull * (own[at] - start[at]) + offset[at] + decay * own[at]
    if not rule.adam:
        for at in range(len(slopes)):
            own[at] -= rate * slopes[at]
        return
    rate, scale = single(full_rate / (1 - _BETA_1**step)), single(1 / math.sqrt(1 - _BETA_2**step))
    for at in range(len(slopes)):
        drift = single(_BETA_1) * mean[at] + single(1 - _BETA_1) * slopes[at]
        spread = single(_BETA_2) * square[at] + single(1 - _BETA_2) * slopes[at] * slopes[at]
        mean[at] = drift = single(0) if abs(drift) < single(_TINY) else drift
        square[at] = spread = single(0) if spread < single(_TINY) else spread
        own[at] = shrink * own[at] - rate * drift / (math.sqrt(spread) * scale + single(_EPSILON))


@compiled
def move_each(states: Singles, trials: Ints, gradients: Singles, steps: Floats, rate: float, rule: Rule) -> None:
    """Takes a step in each of these trials, and counts it in `steps`."""
    for at in range(len(trials)):
        steps[trials[at]] += 1
        move(states[trials[at]], gradients[at], steps[trials[at]], rate, rule)


@compiled
def shortening(gradient: Singles, max_norm: float) -> float:
    """Returns the factor, of at most 1, that brings the gradient within this length."""
    squares = 0.0
    for at in range(len(gradient)):
        squares += np.float64(gradient[at]) * np.float64(gradient[at])
    return factor_within(squares, max_norm)


@part
def factor_within(squares: float, max_norm: float) -> float:
    return min(max_norm / (math.sqrt(squares) + _NORM_GUARD), 1.0)
