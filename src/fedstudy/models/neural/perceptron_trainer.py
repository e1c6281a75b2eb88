"""Trains each trial's perceptron with compiled steps. Trials share nothing, so any number can run side by side."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.cores import side_by_side
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.models.neural.flat_trainer import FlatTrainer
from fedstudy.models.neural.kernels.arithmetic import Singles
from fedstudy.models.neural.kernels.backpropagation import Setup, train
from fedstudy.models.neural.kernels.block_arrays import BLOCK, Clipping, Workspace
from fedstudy.models.neural.kernels.clipping import clipped_sums
from fedstudy.models.neural.kernels.optimiser import move_each
from fedstudy.models.neural.network import Start
from fedstudy.models.neural.private_trainer import JointSteps
from fedstudy.preprocess.inputs import Inputs, Targets

# Work is measured in rows times parameters.
_AT_ONCE = 2_000_000_000  # about a quarter of a second, after which a cancellation is noticed
_LITTLE = 1_000_000  # in one trial's epoch; with less, threads would only wait for Python's lock

_OF_CLASSES = Targets.of(np.zeros((0, 0, 0)), np.zeros((0, 0, 0)), np.zeros((0, 0, 0, 0)))


class PerceptronTrainer(FlatTrainer):
    def __init__(self, layers: list[str], start: Start) -> None:
        super().__init__([f"{layer}.{part}" for layer in layers for part in ("weight", "bias")], start)
        shapes, self.parameters = [start.weights[f"{layer}.weight"].shape for layer in layers], self._state.shape[2]
        units = [shapes[0][2], *(shape[1] for shape in shapes)]
        self._workspace = partial(Workspace.of, units, start.freeze, self.parameters)
        self._idle: list[Workspace] = []

    def epoch(
        self, inputs: Inputs, class_weights: Floats, epoch: int, rngs: Sequence[np.random.Generator], active: Mask
    ) -> Floats:
        training, setup, rule = self._start.training, _setup(inputs, class_weights), self._rule(inputs)
        rates_of, losses = cache(partial(training.rates, epoch)), np.full(len(active), np.nan)

        def one(trial: int) -> None:
            state, size, total = self._state[trial], int(inputs.sizes[trial]), 0.0
            order, batch = rngs[trial].permutation(size), min(training.batch_size, size)
            rates, at_once = rates_of(-(-size // batch)), batch * max(_AT_ONCE // (batch * self.parameters), 1)
            try:
                work = self._idle.pop()
            except IndexError:
                work = self._workspace(min(training.batch_size, BLOCK))
            for first in range(0, size, at_once):
                stop_if_cancelled()
                some, steps = order[first : first + at_once], self._steps[trial]
                total += train(state, setup, trial, some, batch, steps, rates[first // batch :], rule, work)
                self._steps[trial] += -(-len(some) // batch)
            self._idle.append(work)
            losses[trial] = total / size

        sizes = inputs.sizes * active
        side_by_side(one, np.flatnonzero(sizes).tolist(), worth_it=sizes.max() * self.parameters > _LITTLE)
        return losses

    def joint_steps(self, inputs: Inputs, class_weights: Floats, trials: Ints) -> JointSteps:
        rule, most = self._rule(inputs), max(int(inputs.records[trial].max()) for trial in trials)
        work = self._workspace(max(min(2 * self._start.training.batch_size, BLOCK), most))

        def move(gradients: Singles, rate: float) -> None:
            move_each(self._state, trials, gradients, self._steps, rate, rule)

        setup = _setup(inputs, class_weights)
        return JointSteps(partial(clipped_sums, self._state, setup, trials, rule, work, Clipping.of(work)), move)


def _setup(inputs: Inputs, class_weights: Floats) -> Setup:
    features, labels = np.ascontiguousarray(inputs.features), np.ascontiguousarray(inputs.labels)
    return Setup(features, labels, np.ascontiguousarray(class_weights), inputs.targets or _OF_CLASSES)
