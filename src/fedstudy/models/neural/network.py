"""Models that learn by gradient steps. Torch and Numba are imported only once one is trained."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Protocol

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.models.model import Continuing, uncovered
from fedstudy.models.training import Training
from fedstudy.preprocess.pipeline import Inputs, Pipeline
from fedstudy.problems import Problem, counted, listing

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Start:
    """Where a trainer begins, for a batch of trials."""

    weights: State
    training: Training
    optimiser: State | None = None  # as an earlier trainer of the same kind left it
    freeze: int = 0  # stages, from the input
    pull: float = 0.0  # times how far a parameter has moved from here, is added to its gradient
    offset: State | None = None  # by parameter: added to its gradient at every step


class Trainer(Protocol):
    def epoch(
        self, inputs: Inputs, class_weights: Floats, epoch: int, rngs: Sequence[np.random.Generator], active: Mask
    ) -> Floats:
        """Shows each active trial its rows once. Returns their mean loss on the way, NaN for the others."""

    def weights(self) -> State: ...

    def optimiser(self) -> State: ...


class Network(Continuing):
    trains_in_rounds: ClassVar = True
    uses_class_weights: ClassVar = True
    starts_at_coordinator: ClassVar[bool] = False  # a site is sent the first weights, and need fetch none

    @abstractmethod
    def start(self, width: int, outputs: int, rng: np.random.Generator) -> State:
        """One trial's first weights, named as the module's state_dict names them."""

    @abstractmethod
    def module(self, weights: State) -> "nn.Module":
        """A module with the shapes of one trial's weights."""

    @abstractmethod
    def stages(self) -> list[str]:
        """The names of the submodules that can be frozen, from the input on."""

    def for_prediction(self, states: State) -> State:
        """A network's state is its layers, and nothing else."""
        return states

    def frozen(self) -> int:
        """How many of the stages it never trains, whatever the method."""
        return 0

    def fix(self, module: "nn.Module", also: int) -> None:
        """Freezes its own stages, and the first `also`."""
        for stage in self.stages()[: max(also, self.frozen())]:
            # In evaluation mode, BatchNorm's running statistics stay as they are too.
            module.get_submodule(stage).requires_grad_(False).eval()

    def still(self, weights: State) -> set[str]:
        """Names that training never changes, so that no update need carry them."""
        return set()

    def shapes(self, width: int, outputs: int) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.start(width, outputs, np.random.default_rng(0)).items()}

    def weight_count(self, width: int, outputs: int) -> int:
        return sum(map(math.prod, self.shapes(width, outputs).values()))

    def dp_problems(self, pipeline: Pipeline | None) -> Iterator[Problem]:
        if pipeline and (mixing := self.mixing_layers(pipeline.width, pipeline.schema.outcome.outputs)):
            what = f"Layers such as BatchNorm ({listing(mixing, most=3)}) mix the records of a batch"
            yield uncovered("model", what, "Freeze the stages that hold them, or use a network without them.")

    def mixing_layers(self, width: int, outputs: int) -> list[str]:
        """The layers, such as an unfrozen BatchNorm, through which one record changes another's gradient."""
        from fedstudy.models.neural.module_trainer import built, mixing_layers

        return mixing_layers(built(self, self.start(width, outputs, np.random.default_rng(0))))

    def buffers(self, weights: State) -> set[str]:
        """The names that hold running statistics and counters, not parameters."""
        return {name for name, _ in self.module(weights).named_buffers()}

    @abstractmethod
    def trainer(self, start: Start) -> Trainer: ...


def describe_layers(units: list[int], kind: str) -> str:
    return f"{counted(len(units), f'{kind} layer')} of {listing(units, most=20)} ReLU units"


def records_by_patient(inputs: Inputs, trial: int) -> Ints:
    """How many of a trial's training rows each patient has. A patient's rows follow one another."""
    assert inputs.patients is not None
    return np.unique(inputs.patients[trial, : inputs.sizes[trial]], return_counts=True)[1]
