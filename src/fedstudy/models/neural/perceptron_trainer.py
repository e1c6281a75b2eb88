"""Trains each trial's perceptron with compiled steps. Trials share nothing, so any number can run side by side."""

from collections.abc import Sequence

import numpy as np

from fedstudy.arrays import Floats, Mask, State
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.models.cores import side_by_side
from fedstudy.models.neural.compiled import Rule, train
from fedstudy.models.neural.network import Start
from fedstudy.preprocess.pipeline import Inputs

# In rows times parameters: about a quarter of a second, and what is not worth a thread.
_AT_ONCE, _LITTLE = 2_000_000_000, 2_000_000


class PerceptronTrainer:
    def __init__(self, layers: list[str], start: Start) -> None:
        self._start = start
        self._names = [f"{layer}.{part}" for layer in layers for part in ("weight", "bias")]
        shapes = [start.weights[name].shape for name in self._names[::2]]
        self._units = np.array([shapes[0][2], *(shape[1] for shape in shapes)])
        flat = self._flat(start.weights)
        # [trial, row, parameter], as `train` takes it.
        self._state = np.zeros((len(flat), 5, flat.shape[1]), np.float32)
        self._state[:, 0] = self._state[:, 3] = flat
        self._steps = np.zeros(len(flat))
        if start.offset:
            self._state[:, 4] = self._flat(start.offset)
        if start.optimiser:
            self._state[:, 1:3], self._steps[:] = start.optimiser["moments"], start.optimiser["steps"]

    def _flat(self, state: State) -> Floats:
        return np.hstack([state[name].reshape(len(state[name]), -1) for name in self._names])

    def epoch(
        self, inputs: Inputs, class_weights: Floats, epoch: int, rngs: Sequence[np.random.Generator], active: Mask
    ) -> Floats:
        start, training, losses = self._start, self._start.training, np.full(len(active), np.nan)
        rate, apart, parameters = training.rate(epoch), training.optimizer == "adamw", self._state.shape[2]
        rule = Rule(
            hinge=training.loss == "hinge",
            gamma=float(training.gamma),
            adam=training.optimizer != "sgd",
            rate=float(rate),
            decay=float(0 if apart else training.decay),
            shrink=float(1 - rate * training.decay if apart else 1),
            pull=float(start.pull),
        )

        def one(trial: int) -> None:
            size, total = int(inputs.sizes[trial]), 0.0
            order, batch = rngs[trial].permutation(size), min(training.batch_size, size)
            features, labels, weights = (
                np.ascontiguousarray(part[trial]) for part in (inputs.features, inputs.labels, class_weights)
            )
            at_once = batch * max(_AT_ONCE // (batch * parameters), 1)
            for some in (order[first : first + at_once] for first in range(0, size, at_once)):
                stop_if_cancelled()
                state, steps = self._state[trial], self._steps[trial]
                total += train(state, self._units, start.freeze, features, labels, weights, some, batch, steps, rule)
                self._steps[trial] += -(-len(some) // batch)
            losses[trial] = total / size

        sizes = inputs.sizes * active
        side_by_side(one, np.flatnonzero(sizes).tolist(), worth_it=sizes.sum() * parameters > _LITTLE)
        return losses

    def weights(self) -> State:
        before = [self._start.weights[name] for name in self._names]
        parts = np.split(self._state[:, 0], np.cumsum([array[0].size for array in before])[:-1], axis=1)
        return {
            name: part.reshape(old.shape).copy() for name, part, old in zip(self._names, parts, before, strict=True)
        }

    def optimiser(self) -> State:
        return {"moments": self._state[:, 1:3].copy(), "steps": self._steps.copy()}
