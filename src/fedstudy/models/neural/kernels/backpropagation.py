"""A perceptron's forward and backward passes, and its loop over batches.

Parameters are one vector, with each layer's weights and then its biases, and last any baseline hazard's rises. A batch
passes through in blocks of rows, which stay in the processor's cache.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints
from fedstudy.compiling.lanes import LANES, add, cell, load, prefetch, store, where_positive
from fedstudy.models.neural.kernels.arithmetic import Singles, compiled, part
from fedstudy.models.neural.kernels.block_arrays import Workspace
from fedstudy.models.neural.kernels.matrices import product, row_sums, transpose
from fedstudy.models.neural.kernels.optimiser import Rule, move, shortening
from fedstudy.models.neural.kernels.row_losses import class_losses, target_losses
from fedstudy.preprocess.inputs import Targets


class Setup(NamedTuple):
    """The training rows of a batch of trials."""

    features: Singles
    labels: Ints
    class_weights: Floats
    targets: Targets  # with no output for classes


@compiled
def train(
    state: Singles,
    setup: Setup,
    trial: int,
    order: Ints,
    batch: int,
    steps: float,
    rates: Floats,
    rule: Rule,
    work: Workspace,
) -> float:
    """Shows a trial's rows in `order`, after `steps` earlier steps, with a rate for each batch.

    Returns the sum of their weighted losses on the way.
    """
    room, total, trained = work.values.shape[1], 0.0, work.starts[work.frozen]
    gradient, addend = work.gradients[0, trained:-LANES], work.gradients[1, trained:-LANES]
    for step in range(-(-len(order) // batch)):
        rows = order[step * batch : (step + 1) * batch]
        for first in range(0, len(rows), room):
            block = rows[first : first + room]
            # The next block's rows lie far apart. They are asked for early, and a few at a time.
            ahead, third = order[step * batch + first + len(block) :][: len(block)], len(block) // 3
            _fetch(setup, trial, ahead[:third])
            backpropagate(state[0], setup, trial, block, rule, 1 / len(rows), work)
            _fetch(setup, trial, ahead[third : 2 * third])
            block_gradient(work.gradients[min(first, 1)], work.slopes, work.by_row, 0, len(block), work)
            _fetch(setup, trial, ahead[2 * third :])
            for at in range(len(gradient) if first else 0):
                gradient[at] += addend[at]
            for row in range(len(block)):
                total += work.losses[row]
        if rule.steepest:
            factor = np.float32(shortening(gradient, rule.steepest))
            for at in range(len(gradient)):
                gradient[at] *= factor
        move(state, gradient, steps + step + 1, rates[step], rule)
    return total


@part
def _fetch(setup: Setup, trial: int, rows: Ints) -> None:
    features, (observed, period, expected) = setup.features, setup.targets
    for row in rows:
        prefetch(cell(features, (trial, row, 0)))
        prefetch(cell(features, (trial, row, min(LANES, features.shape[2] - 1))))
        prefetch(cell(features, (trial, row, features.shape[2] - 1)))
        if not observed.shape[2]:
            prefetch(cell(setup.labels, (trial, row)))
            continue
        prefetch(cell(observed, (trial, row, 0)))
        prefetch(cell(period, (trial, row, 0)))
        prefetch(cell(expected, (trial, row, 0, 0)))
        prefetch(cell(expected, (trial, row, 0, expected.shape[3] - 1)))


@part
def backpropagate(
    parameters: Singles, setup: Setup, trial: int, rows: Ints, rule: Rule, share: float, work: Workspace
) -> None:
    """Fills the workspace with a block's losses and activations, and with the losses' slopes times `share`."""
    _forward(parameters, setup.features[trial], rows, work)
    outputs, of_rises = work.slopes[work.places[-2] : work.places[-2] + work.units[-1]], work.slopes[work.places[-1] :]
    observed, period, expected = setup.targets
    if observed.shape[2]:
        targets, rises = Targets(observed[trial], period[trial], expected[trial]), parameters[work.starts[-1] :]
        target_losses(outputs, targets, rows, rises, of_rises, share, work.losses)
    else:
        labels, class_weights = setup.labels[trial], setup.class_weights[trial]
        class_losses(outputs, labels, class_weights, rows, rule.hinge, rule.gamma, share, work.losses)
    _backward(parameters, len(rows), work)


@part
def _forward(parameters: Singles, features: Singles, rows: Ints, work: Workspace) -> None:
    """Fills the inputs and activations of a block of rows, and leaves the outputs in place of their slopes."""
    units, starts, places, values, by_row = work.units, work.starts, work.places, work.values, work.by_row
    layers, size, room = len(units) - 1, len(rows), values.shape[1]
    for row in range(size):
        source, target = cell(features, (rows[row], 0)), cell(by_row, (row, 0))
        for unit in range(units[0]):
            target[unit] = source[unit]
    if layers == units[1] == 1:
        # A linear model's one row of weights would fill no tile.
        for row in range(size):
            total = np.float32(0)
            for unit in range(units[0]):
                total += parameters[unit] * by_row[row, unit]
            work.slopes[places[1], row] = total + parameters[units[0]]
        return
    transpose(values, by_row, (0, size), (0, units[0]))
    for at in range(layers):
        hidden, biases = at + 1 < layers, cell(parameters, (starts[at + 1] - units[at + 1],))
        above, below = cell(values if hidden else work.slopes, (places[at + 1], 0)), cell(values, (places[at], 0))
        weights = cell(parameters, (starts[at],)), units[at], 1
        product((above, room), weights, (below, room), (units[at + 1], units[at], size))
        for unit in range(units[at + 1]):
            for first in range(unit * room, unit * room + size, LANES):
                value = add(biases[unit], load(above, first))
                store(above, first, where_positive(value, value) if hidden else value)
    transpose(by_row, values, (places[1], places[layers]), (0, size))


@part
def _backward(parameters: Singles, size: int, work: Workspace) -> None:
    """Carries the slopes of a block's outputs back to the first layer that trains."""
    units, places, room = work.units, work.places, work.values.shape[1]
    spare = cell(work.spare, (0, 0))
    for at in range(len(units) - 2, work.frozen, -1):
        above, below = cell(work.slopes, (places[at + 1], 0)), cell(work.slopes, (places[at], 0))
        weights, values = (cell(parameters, (work.starts[at],)), 1, units[at]), cell(work.values, (places[at], 0))
        product((spare, room), weights, (above, room), (units[at], units[at + 1], size))
        for unit in range(units[at]):
            for first in range(unit * room, unit * room + size, LANES):
                store(below, first, where_positive(load(values, first), load(spare, first)))


@part
def block_gradient(
    gradient: NDArray[Any], slopes: NDArray[Any], by_row: NDArray[Any], first: int, size: int, work: Workspace
) -> None:
    """Finds the gradient of `size` of a block's rows, from the `first` on, in the precision of the arrays."""
    units, starts, places, layers = work.units, work.starts, work.places, len(work.units) - 1
    for at in range(work.frozen, layers):
        above = cell(slopes, (places[at + 1], first)), slopes.shape[1], 1
        below = cell(by_row, (first, places[at])), by_row.shape[1]
        product((cell(gradient, (starts[at],)), units[at]), above, below, (units[at + 1], size, units[at]))
        row_sums(gradient[starts[at + 1] - units[at + 1] : starts[at + 1]], above[0], above[1], size)
    row_sums(gradient[starts[-1] : -LANES], cell(slopes, (places[-1], first)), slopes.shape[1], size)
