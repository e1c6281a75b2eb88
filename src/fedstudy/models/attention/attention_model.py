"""Attention-based multiple-instance learning: a network that learns which of a record's images matter."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedstudy.arrays import Floats, State, pick
from fedstudy.cores import one_blas_thread
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.models.attention.gated_pooling import STAGES, forward
from fedstudy.models.losses.loss import EVERY_OUTCOME, loss_of
from fedstudy.models.neural.network import Network, Start, Trainer
from fedstudy.models.training import Training
from fedstudy.preprocess.inputs import Inputs
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import Problem

Units = Annotated[int, Field(ge=1, le=8_192)]


class Attention(Network):
    type: str = "attention"
    units: Units = 128
    attention_units: Units = 64

    outcomes: ClassVar = EVERY_OUTCOME
    libraries: ClassVar = ("numba",)
    takes_bags: ClassVar = True

    def describe(self) -> str:
        return (
            f"a multiple-instance network with a layer of {self.units:,} ReLU units for each image, and gated "
            f"attention of {self.attention_units:,} units (Ilse et al. 2018)"
        )

    def describe_pooling(self, training: Training) -> str:
        return (
            "It pooled all of a record’s images by a weighted mean, and learnt the weights from the outcomes alone. "
            "For it, each image’s features were brought to one length, in place of any scaling of each feature."
        )

    def shapes(self, width: int, outputs: int) -> dict[str, tuple[int, ...]]:
        gates = self.attention_units, self.units
        layers = {"image": (self.units, width), "tanh": gates, "gate": gates, "out": (outputs, self.units)}
        shapes: dict[str, tuple[int, ...]] = {f"{layer}.weight": shape for layer, shape in layers.items()}
        shapes |= {f"{layer}.bias": shape[:1] for layer, shape in layers.items()}
        return shapes | {"score.weight": (1, self.attention_units)}

    def start(self, width: int, outputs: int, rng: np.random.Generator) -> State:
        shapes, weights = self.shapes(width, outputs), {}
        for name, shape in shapes.items():
            bound = shapes[name.replace("bias", "weight")][1] ** -0.5  # PyTorch's default for a linear layer
            weights[name] = rng.uniform(-bound, bound, shape).astype(np.float32)
        return weights

    def size(self, width: int, outputs: int) -> tuple[int, int]:
        return self.weight_count(width, outputs), max(outputs, 2)

    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        raise TypeError("This network is shown bags, and not their means")

    def outputs_for(self, states: State, inputs: Inputs) -> Floats:
        outputs = np.zeros((*inputs.labels.shape, states["out.bias"].shape[1]))
        with one_blas_thread():
            for trial in np.flatnonzero(inputs.sizes).tolist():
                assert inputs.bags
                weights = pick(states, trial)
                for row in range(inputs.sizes[trial]):
                    stop_if_cancelled()
                    outputs[trial, row] = forward(weights, inputs.bags[trial].of(row)).outputs
        return outputs

    def attention(self, state: State, images: NDArray[np.float32]) -> Floats:
        return forward(state, images).shares.astype(np.float64)

    def stages(self) -> list[str]:
        return list(STAGES)[:-1]

    def dense_layers(self) -> list[str]:
        return ["image", "out"]

    def dp_problems(self, pipeline: Pipeline | None) -> Iterator[Problem]:
        yield from loss_of(pipeline).dp_problems() if pipeline else ()

    def trainer(self, start: Start) -> Trainer:
        from fedstudy.models.attention.attention_trainer import AttentionTrainer

        return AttentionTrainer(start)
