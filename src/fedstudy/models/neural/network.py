"""Models that learn by gradient steps. Torch and Numba are imported only once one is trained."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from fedstudy.arrays import Floats, Mask, State
from fedstudy.models.losses.periods import RISES
from fedstudy.models.model import Continuing
from fedstudy.models.training import Training
from fedstudy.preprocess.inputs import Inputs
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.preprocess_settings import uncovered
from fedstudy.problems import Problem, counted, listing


@dataclass(frozen=True)
class Start:
    """Where a trainer begins, for a batch of trials."""

    weights: State
    training: Training
    optimiser: State | None = None  # as an earlier trainer of the same kind left it
    freeze: int = 0  # how many stages stay as they are, counted from the input
    pull: float = 0.0  # FedProx's mu: this times a parameter's distance from its start is added to its gradient
    offset: State | None = None  # SCAFFOLD's correction, which is added to each parameter's gradient at every step


class Trainer(Protocol):
    """Holds the weights and the optimiser's state of a batch of trials while they are trained."""

    def epoch(
        self, inputs: Inputs, class_weights: Floats, epoch: int, rngs: Sequence[np.random.Generator], active: Mask
    ) -> Floats:
        """Shows each active trial its rows once. Returns their mean loss on the way, and NaN for the other trials."""

    def weights(self) -> State: ...

    def optimiser(self) -> State: ...


class Network(Continuing):
    trains_in_rounds: ClassVar = True
    uses_class_weights: ClassVar = True
    curve_metrics: ClassVar[tuple[str, ...]] = ()  # the validation metrics that its curves show beside the loss
    starts_at_coordinator: ClassVar[bool] = False  # a site is sent the first weights, so it need not download any

    @abstractmethod
    def start(self, width: int, outputs: int, rng: np.random.Generator) -> State:
        """Returns one trial's first weights, for rows of `width` inputs."""

    @abstractmethod
    def trainer(self, start: Start) -> Trainer: ...

    def for_prediction(self, states: State) -> State:
        """Keeps the layers. A baseline hazard that was learnt beside them has been replaced by then."""
        return {name: array for name, array in states.items() if name != RISES}

    def dense_layers(self) -> list[str]:
        """Returns the names of the dense layers that it ends in, from the input on."""
        return []

    @property
    def trains_backbone(self) -> bool:
        """Whether anything trains below its dense layers."""
        return False

    def still(self, weights: State) -> set[str]:
        """Returns the names of the arrays that training never changes, so that no update need carry them."""
        return set()

    def buffers(self, weights: State) -> set[str]:
        """Returns the names of the arrays that hold running statistics and counters, and not parameters."""
        return set()

    def shapes(self, width: int, outputs: int) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.start(width, outputs, np.random.default_rng(0)).items()}

    def weight_count(self, width: int, outputs: int) -> int:
        return sum(map(math.prod, self.shapes(width, outputs).values()))

    def dp_problems(self, pipeline: Pipeline | None) -> Iterator[Problem]:
        """Refuses differential privacy. A network whose trainer is a `ClippingTrainer` overrides this."""
        yield uncovered("model.type", f"The model {self.type} does not clip each patient's gradient", "Use mlp or svm.")


def describe_layers(units: list[int], kind: str) -> str:
    return f"{counted(len(units), f'{kind} layer')} of {listing(units, most=20)} ReLU units"
