"""A multilayer perceptron with ReLU. With no hidden layer it is a regression, such as the logistic one for classes."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedstudy.arrays import Floats, State, stack
from fedstudy.models.losses.loss import EVERY_OUTCOME, loss_of
from fedstudy.models.model import SCORED_AT_ONCE, FirstLayer
from fedstudy.models.neural.network import Network, Start, Trainer, describe_layers
from fedstudy.preprocess.inputs import Inputs
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import Problem


class Perceptron(Network):
    libraries: ClassVar = ("numba",)

    @property
    def units(self) -> list[int]:
        """The number of units in each hidden layer."""
        return []

    def start(self, width: int, outputs: int, rng: np.random.Generator) -> State:
        weights = {}
        for layer, (inputs, units) in zip(self.dense_layers(), self._shapes(width, outputs), strict=True):
            bound = inputs**-0.5  # PyTorch's default for a linear layer
            weights[f"{layer}.weight"] = rng.uniform(-bound, bound, (units, inputs)).astype(np.float32)
            weights[f"{layer}.bias"] = rng.uniform(-bound, bound, units).astype(np.float32)
        return weights

    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        return self._through(states, features.astype(np.float64), slice(None))

    def scores_of_each(self, each: Sequence[State], inputs: Inputs | NDArray[np.float32]) -> list[Floats]:
        """Every site scores every site's copy. At a small one they go through together, and share Python's calls."""
        features = inputs.features if isinstance(inputs, Inputs) else inputs
        step = SCORED_AT_ONCE // 8 // max(len(features) * features.shape[1], 1)
        if min(step, len(each)) < 2 or type(self).outputs is not Perceptron.outputs:
            return super().scores_of_each(each, inputs)
        stacks = (stack(each[at : at + step]) for at in range(0, len(each), step))
        return [one for some in stacks for one in self.outputs(some, features).astype(np.float32).astype(np.float64)]

    def _through(self, states: State, values: Floats, layers: slice) -> Floats:
        for depth, layer in list(enumerate(self.dense_layers()))[layers]:
            values = np.maximum(values, 0) if depth else values
            values = values @ states[f"{layer}.weight"].mT.astype(np.float64) + states[f"{layer}.bias"][..., None, :]
        return values

    def first_layer(self, states: State, width: int) -> FirstLayer:
        if type(self).outputs is not Perceptron.outputs:  # a plug-in's may be anything
            return super().first_layer(states, width)
        return FirstLayer(
            lambda rows: self._through(states, rows[None].astype(np.float64), slice(1))[0],
            lambda sums: self._through(states, sums[None], slice(1, None))[0],
            states["0.weight"].mT.astype(np.float64),
            np.zeros(width, bool),
        )

    def with_inputs_rescaled(self, state: State, factor: Floats, offset: Floats) -> State:
        weight, bias = state["0.weight"], state["0.bias"] + state["0.weight"] @ offset
        return state | {"0.weight": (weight * factor).astype(np.float32), "0.bias": bias.astype(np.float32)}

    def size(self, width: int, outputs: int) -> tuple[int, int]:
        shapes = self._shapes(width, outputs)
        return sum((inputs + 1) * outputs for inputs, outputs in shapes), sum(outputs for _, outputs in shapes)

    def stages(self) -> list[str]:
        return self.dense_layers()[:-1]

    def dp_problems(self, pipeline: Pipeline | None) -> Iterator[Problem]:
        yield from loss_of(pipeline).dp_problems() if pipeline else ()

    def trainer(self, start: Start) -> Trainer:
        from fedstudy.models.neural.perceptron_trainer import PerceptronTrainer

        return PerceptronTrainer(self.dense_layers(), start)

    def dense_layers(self) -> list[str]:
        # They are named as in a torch Sequential, where a ReLU stands between each two.
        return [str(2 * depth) for depth in range(len(self.units) + 1)]

    def _shapes(self, width: int, outputs: int) -> list[tuple[int, int]]:
        return list(pairwise([width, *self.units, outputs]))


class Mlp(Perceptron):
    type: str = "mlp"
    hidden: Annotated[list[Annotated[int, Field(ge=1, le=8_192)]], Field(max_length=20)] = [16, 10]

    outcomes: ClassVar = EVERY_OUTCOME

    @property
    def units(self) -> list[int]:
        return self.hidden

    def describe(self) -> str:
        if not self.hidden:
            return "a generalised linear model, fitted by gradient descent"
        return f"a perceptron with {describe_layers(self.hidden, 'hidden')}"
