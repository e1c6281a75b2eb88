"""What networks for pictures and for scans share: a backbone in four stages, and a head."""

from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_serializer, field_validator

from fedstudy.arrays import Floats, State, pick
from fedstudy.data.imaging import require_imaging
from fedstudy.models.model import uncovered
from fedstudy.models.neural.network import Network, Start, Trainer, describe_layers
from fedstudy.preprocess.pipeline import Inputs, Pipeline
from fedstudy.problems import Problem, StudyError

if TYPE_CHECKING:
    from torch import nn

    from fedstudy.models.imaging.image_module import Backbone, ImageModule

STAGES = 4
RANDOM, PRETRAINED, MEDICALNET = "random", "pretrained", "medicalnet"
NAMED_WEIGHTS = (RANDOM, PRETRAINED, MEDICALNET)
MAX_PARAMETERS = 400_000_000


class ImageNetwork(Network):
    weights: Annotated[str, Field(min_length=1)] = PRETRAINED
    head: Annotated[list[Annotated[int, Field(ge=1, le=8_192)]], Field(max_length=5)] = []
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    freeze: Annotated[int, Field(ge=-STAGES, le=STAGES)] = 0

    starts_at_coordinator: ClassVar = True
    draws_heat_maps: ClassVar = True
    flattens: ClassVar[bool] = False  # a dense head sees every cell of the last map, not their mean

    @field_validator("freeze", mode="before")
    @classmethod
    def _all_or_none(cls, given: Any) -> Any:
        return STAGES if given is True or given == "all" else 0 if given is False else given

    @field_validator("head", mode="before")
    @classmethod
    def _no_head(cls, given: Any) -> Any:
        return [] if given is False else given

    @field_serializer("weights", when_used="json")
    def _without_its_folder(self, weights: str) -> str:
        """Only the coordinator has the file, and the study's hash must be the same everywhere."""
        return Path(weights).name

    @property
    def weights_file(self) -> Path | None:
        return None if self.weights in NAMED_WEIGHTS else Path(self.weights)

    @abstractmethod
    def backbone(self, width: int) -> "Backbone":
        """With random weights. Raises StudyError, by the key under [model] or [preprocess] that is at fault."""

    @abstractmethod
    def trained_backbone(self, width: int) -> State:
        """The weights that `weights` names. Raises StudyError if they cannot be had."""

    def architecture(self) -> "ImageNetwork":
        """Equal for models whose backbones have the same layers."""
        return self.model_copy(update={"weights": RANDOM, "head": [], "dropout": 0.0, "freeze": 0})

    def _described(self, name: str, *layout: str) -> str:
        """Returns the backbone's name, followed by its first weights, its `layout`, its head and what is frozen."""
        named = {RANDOM: "random weights", PRETRAINED: "pretrained weights", MEDICALNET: "MedicalNet’s weights"}
        start = named.get(self.weights, f"the weights in {Path(self.weights).name}")
        parts = [name, f"started from {start}", *layout]
        parts += [f"with a head of {describe_layers(self.head, 'dense')}"] if self.head else []
        parts += [f"with dropout {self.dropout:g}"] if self.dropout else []
        end = "first" if self.freeze > 0 else "last"
        parts += [f"with the {end} {abs(self.freeze)} of its {STAGES} stages frozen"] if self.freeze else []
        return ", ".join(parts)

    def dp_problems(self, pipeline: Pipeline | None) -> Iterator[Problem]:
        if len(self.frozen_stages()) < STAGES:
            what = "Stages that train can hold layers such as BatchNorm, and those mix the records of a batch"
            yield uncovered("model.freeze", what, f"Freeze every stage, with freeze = {STAGES}.")

    def weight_count(self, width: int, outputs: int) -> int:
        from fedstudy.models.imaging.image_module import parameters_of

        return parameters_of(self, width, outputs)

    def unbuildable(self, width: int, outputs: int) -> Iterator[Problem]:
        require_imaging()
        try:
            if (parameters := self.weight_count(width, outputs)) > MAX_PARAMETERS:
                cause = f"The network would have {parameters:,} weights, and the limit is {MAX_PARAMETERS:,}."
                yield Problem("model", cause, "Use a smaller head, size or network.")
        except StudyError as error:
            yield from error.problems

    def unfetchable(self, width: int) -> Iterator[Problem]:
        try:
            if self.weights != RANDOM:
                self.trained_backbone(width)
        except StudyError as error:
            yield from error.problems

    def start(self, width: int, outputs: int, rng: np.random.Generator) -> State:
        from fedstudy.models.imaging.image_module import first_state

        return first_state(self, width, outputs, int(rng.integers(2**63)))

    def shapes(self, width: int, outputs: int) -> dict[str, tuple[int, ...]]:
        from fedstudy.models.imaging.image_module import assembled

        return {name: tuple(part.shape) for name, part in assembled(self, width, outputs).state_dict().items()}

    def module(self, weights: State) -> "ImageModule":
        from fedstudy.models.imaging.image_module import assembled

        return assembled(self, int(weights["width"]), max(len(weights["head.out.bias"]), 2))

    def trainer(self, start: Start) -> Trainer:
        from fedstudy.models.imaging.image_trainer import ImageTrainer

        return ImageTrainer(self, start)

    def stages(self) -> list[str]:
        return [f"stage {number}" for number in range(1, STAGES + 1)]

    def frozen_stages(self, also: int = 0) -> set[int]:
        """`also` counts from the input, as a method's own `freeze` does."""
        return {*(range(self.freeze) if self.freeze >= 0 else range(STAGES + self.freeze, STAGES)), *range(also)}

    def fix(self, module: "nn.Module", also: int) -> None:
        from fedstudy.models.imaging.image_module import ImageModule

        assert isinstance(module, ImageModule)
        module.fix(self.frozen_stages(also))

    def still(self, weights: State) -> set[str]:
        return self.module(weights).names_in(self.frozen_stages()) if self.freeze else set()

    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        raise TypeError("This network is shown images")

    def outputs_for(self, states: State, inputs: Inputs) -> Floats:
        from fedstudy.models.imaging.image_scoring import outputs_of

        assert inputs.pixels is not None
        outputs = np.zeros((*inputs.labels.shape, states["head.out.bias"].shape[1]))
        for at, pixels in enumerate(inputs.pixels):
            if len(pixels):
                outputs[at, : len(pixels)] = outputs_of(self, pick(states, at), pixels)
        return outputs
