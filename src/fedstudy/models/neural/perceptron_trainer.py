"""Trains each trial's perceptron with compiled steps. Trials share nothing, so any number can run side by side."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from fedstudy.arrays import Floats, Mask
from fedstudy.cores import one_blas_thread, side_by_side
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.models.neural.compiled import Setup, Singles, clipped_sum, move, train
from fedstudy.models.neural.flat_trainer import FlatTrainer
from fedstudy.models.neural.network import Start
from fedstudy.models.neural.private_trainer import PrivateSteps
from fedstudy.preprocess.inputs import Inputs, Targets

# Work is measured in rows times parameters.
_AT_ONCE = 2_000_000_000  # about a quarter of a second, after which a cancellation is noticed
_LITTLE = 2_000_000  # not worth starting a thread for

_OF_CLASSES = Targets(np.zeros((0, 0), np.float32), np.zeros((0, 0), np.int32), np.zeros((0, 0, 0), np.float32))


class PerceptronTrainer(FlatTrainer):
    def __init__(self, layers: list[str], start: Start) -> None:
        super().__init__([f"{layer}.{part}" for layer in layers for part in ("weight", "bias")], start)
        shapes = [start.weights[f"{layer}.weight"].shape for layer in layers]
        self._units = np.array([shapes[0][2], *(shape[1] for shape in shapes)])

    def _setup(self, inputs: Inputs, class_weights: Floats, trial: int) -> Setup:
        features, labels = np.ascontiguousarray(inputs.features[trial]), np.ascontiguousarray(inputs.labels[trial])
        targets = inputs.targets.pick(trial) if inputs.targets else _OF_CLASSES
        return Setup(
            self._units, self._start.freeze, features, labels, np.ascontiguousarray(class_weights[trial]), targets
        )

    def epoch(
        self, inputs: Inputs, class_weights: Floats, epoch: int, rngs: Sequence[np.random.Generator], active: Mask
    ) -> Floats:
        rule, parameters, losses = self._rule(inputs), self._state.shape[2], np.full(len(active), np.nan)

        def one(trial: int) -> None:
            size, setup, total = int(inputs.sizes[trial]), self._setup(inputs, class_weights, trial), 0.0
            order, batch = rngs[trial].permutation(size), min(self._start.training.batch_size, size)
            at_once = batch * max(_AT_ONCE // (batch * parameters), 1)
            rates = self._start.training.rates(epoch, -(-size // batch))
            for first in range(0, size, at_once):
                stop_if_cancelled()
                some = order[first : first + at_once]
                total += train(
                    self._state[trial], setup, some, batch, self._steps[trial], rates[first // batch :], rule
                )
                self._steps[trial] += -(-len(some) // batch)
            losses[trial] = total / size

        sizes = inputs.sizes * active
        side_by_side(one, np.flatnonzero(sizes).tolist(), worth_it=sizes.sum() * parameters > _LITTLE)
        return losses

    @contextmanager
    def private_steps(
        self, inputs: Inputs, class_weights: Floats, epoch: int, trial: int, rng: np.random.Generator
    ) -> Iterator[PrivateSteps]:
        state, setup, rule = self._state[trial], self._setup(inputs, class_weights, trial), self._rule(inputs)

        def step(gradient: Singles, rate: float) -> None:
            self._steps[trial] += 1
            move(state, gradient, self._steps[trial], rate, rule)

        with one_blas_thread():
            yield PrivateSteps(partial(clipped_sum, state[0], setup, rule), step)
