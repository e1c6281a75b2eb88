"""Models that learn by gradient steps. Torch is imported only once one is trained."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

import numpy as np

from fedstudy.data.records import Ints
from fedstudy.federation.wire import State
from fedstudy.models.model import Continuing
from fedstudy.models.training import Training

if TYPE_CHECKING:
    from torch import Tensor, nn

# From how far the parameters have moved since the stepper began, to what is added to their gradient.
Correction = Callable[["Tensor"], "Tensor"]


@dataclass(frozen=True)
class Start:
    """Where a stepper begins, for a batch of trials."""

    weights: State
    training: Training
    optimiser: State | None = None  # as an earlier stepper of the same kind left it
    freeze: int = 0  # stages, from the input
    correction: Correction | None = None
    offset: State | None = None  # by parameter: added to its gradient at every step


class Minibatch(NamedTuple):
    features: "Tensor"  # [trial, row, input]
    labels: "Tensor"  # [trial, row]
    shares: "Tensor"  # [trial, row]: the row's weight in the loss, 0 for padding
    sizes: Ints  # [trial]; a trial with no rows must not move at all


class Stepper(Protocol):
    def step(self, batch: Minibatch, rate: float) -> "Tensor":
        """One optimiser step. Returns the [trial, row, output] logits from before it."""

    def weights(self) -> State: ...

    def optimiser(self) -> State: ...


class Network(Continuing):
    starts_at_coordinator: ClassVar[bool] = False  # a site is sent the first weights, and need fetch none

    @abstractmethod
    def start(self, width: int, classes: int, rng: np.random.Generator) -> State:
        """One trial's first weights, named as the module's state_dict names them."""

    @abstractmethod
    def module(self, weights: State) -> "nn.Module":
        """A module with the shapes of one trial's weights."""

    @abstractmethod
    def stages(self) -> list[str]:
        """The names of the submodules that can be frozen, from the input on."""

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

    def shapes(self, width: int, classes: int) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.start(width, classes, np.random.default_rng(0)).items()}

    def mixing_layers(self, width: int, classes: int) -> list[str]:
        """The layers, such as an unfrozen BatchNorm, through which one record changes another's gradient."""
        from fedstudy.models.module_stepper import built, mixing_layers

        return mixing_layers(built(self, self.start(width, classes, np.random.default_rng(0))))

    def buffers(self, weights: State) -> set[str]:
        """The names that hold running statistics and counters, not parameters."""
        return {name for name, _ in self.module(weights).named_buffers()}

    def stepper(self, start: Start) -> Stepper:
        from fedstudy.models.module_stepper import ModuleStepper

        return ModuleStepper(self, start)
