"""The sum of a batch's gradients, each clipped patient by patient, for differential privacy."""

import numpy as np

from fedstudy.arrays import Floats, Ints
from fedstudy.compiling.lanes import LANES, cell
from fedstudy.models.neural.kernels.arithmetic import Singles, compiled, part
from fedstudy.models.neural.kernels.backpropagation import Setup, backpropagate, block_gradient
from fedstudy.models.neural.kernels.block_arrays import Clipping, Workspace
from fedstudy.models.neural.kernels.optimiser import Rule, factor_within


@compiled
def clipped_sums(
    states: Singles,
    setup: Setup,
    trials: Ints,
    rule: Rule,
    work: Workspace,
    clipping: Clipping,
    rows: Ints,
    records: Ints,
    drawn: Ints,
    max_norm: float,
) -> tuple[Floats, Floats]:
    """Returns the sums of the patients' clipped gradients and of their losses, as `PrivateSteps` describes."""
    gradient, room = clipping.gradient[work.starts[work.frozen] : -LANES], work.values.shape[1]
    sums, losses = np.zeros((len(trials), len(gradient))), np.zeros(len(trials))
    row = patient = 0
    for at in range(len(trials)):
        last = patient + drawn[at]
        while patient < last:
            # A block holds whole patients.
            end, size = patient + 1, records[patient]
            if size > room:
                raise ValueError("A patient has more records than the workspace holds")
            while end < last and size + records[end] <= room:
                end, size = end + 1, size + records[end]
            backpropagate(states[trials[at], 0], setup, trials[at], rows[row : row + size], rule, 1.0, work)
            losses[at] += _clip(size, records[patient:end], max_norm, work, clipping)
            for parameter in range(len(gradient)):
                sums[at, parameter] += gradient[parameter]
            row, patient = row + size, end
    return sums, losses


@part
def _clip(size: int, records: Ints, max_norm: float, work: Workspace, clipping: Clipping) -> float:
    """Finds the sum of the clipped gradients of a block's patients, and returns that of their losses."""
    slopes, by_row, gradient, norms, factors = clipping
    trained, loss, first = work.places[work.frozen + 1], 0.0, 0
    for row in range(size):
        factors[row] = 1
        for place in range(by_row.shape[1]):
            by_row[row, place] = work.by_row[row, place]
    if len(records) < size:
        _scale(slopes[trained:], work.slopes[trained:], factors[:size])
    _squared_norms(size, work, norms)
    for count in records:
        squares = norms[0, first]
        if count > 1:
            block_gradient(gradient, slopes, by_row, first, count, work)
            squares, own = 0.0, gradient[work.starts[work.frozen] : -LANES]
            for at in range(len(own)):
                squares += own[at] * own[at]
        factor = factor_within(squares / (count * count), max_norm) / count
        for row in range(first, first + count):
            factors[row], loss = factor, loss + work.losses[row] / count
        first += count
    _scale(slopes[trained:], work.slopes[trained:], factors[:size])
    block_gradient(gradient, slopes, by_row, 0, size, work)
    return loss


@part
def _squared_norms(size: int, work: Workspace, norms: Floats) -> None:
    """Puts the squared length of each row's gradient in the first row of `norms`. The second is spare.

    A layer's gradient is the outer product of its slopes and its inputs, so its length is the product of theirs
    (Goodfellow 2015, arXiv:1510.01799). A bias has the input 1.
    """
    units, places, layers = work.units, work.places, len(work.units) - 1
    _column_squares(norms[0], work.slopes[places[-1] :], size)
    for at in range(work.frozen, layers):
        _column_squares(norms[1], work.slopes[places[at + 1] : places[at + 1] + units[at + 1]], size)
        for row in range(size):
            inputs, squares = cell(work.by_row, (row, places[at])), 1.0
            for unit in range(units[at]):
                squares += np.float64(inputs[unit]) * np.float64(inputs[unit])
            norms[0, row] += squares * norms[1, row]


@part
def _column_squares(squares: Floats, matrix: Singles, columns: int) -> None:
    for column in range(columns):
        squares[column] = 0
    for row in range(len(matrix)):
        for column in range(columns):
            squares[column] += np.float64(matrix[row, column]) * np.float64(matrix[row, column])


@part
def _scale(target: Floats, source: Singles, factors: Floats) -> None:
    for row in range(len(source)):
        for column in range(len(factors)):
            target[row, column] = source[row, column] * factors[column]
