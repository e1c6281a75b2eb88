"""What trainers share whose parameters are one vector, which the compiled `move` takes a step on."""

import numpy as np

from fedstudy.arrays import Floats, State
from fedstudy.models.losses.loss import STEEPEST
from fedstudy.models.losses.periods import RISES
from fedstudy.models.neural.kernels.optimiser import Rule
from fedstudy.models.neural.network import Start
from fedstudy.preprocess.inputs import Inputs


class FlatTrainer:
    def __init__(self, names: list[str], start: Start) -> None:
        """`names` are those of the layers' arrays, from the input on. Any baseline hazard's rises follow them."""
        self._start, self._names = start, names + [RISES] * (RISES in start.weights)
        flat = self._flat(start.weights)
        # [trial, row, parameter], with the rows that `move` takes.
        self._state = np.zeros((len(flat), 5, flat.shape[1]), np.float32)
        self._state[:, 0] = self._state[:, 3] = flat
        self._steps = np.zeros(len(flat))
        if start.offset:
            self._state[:, 4] = self._flat(start.offset)
        if start.optimiser:
            self._state[:, 1:3], self._steps[:] = start.optimiser["moments"], start.optimiser["steps"]

    def _flat(self, state: State) -> Floats:
        return np.hstack([state[name].reshape(len(state[name]), -1) for name in self._names])

    def _rule(self, inputs: Inputs) -> Rule:
        training = self._start.training
        decoupled = training.optimizer == "adamw"
        return Rule(
            hinge=training.loss == "hinge",
            gamma=float(training.gamma),
            adam=training.optimizer != "sgd",
            decay=float(0 if decoupled else training.decay),
            shrink=float(training.decay if decoupled else 0),
            pull=float(self._start.pull),
            steepest=STEEPEST if inputs.targets and training.optimizer == "sgd" else 0.0,
        )

    def weights(self) -> State:
        weights, end = {}, 0
        for name in self._names:
            before = self._start.weights[name]
            start, end = end, end + before[0].size
            weights[name] = self._state[:, 0, start:end].reshape(before.shape).copy()
        return weights

    def optimiser(self) -> State:
        return {"moments": self._state[:, 1:3].copy(), "steps": self._steps.copy()}
