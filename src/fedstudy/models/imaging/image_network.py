"""What networks for pictures and for scans share: a backbone in four stages, and a head.

A study file must load without torch, so the modules that need it are imported only where they are used.
"""

import copy
import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_serializer, field_validator

from fedstudy.arrays import Floats, State, pick
from fedstudy.data.imaging import require_imaging
from fedstudy.models.imaging.device import seeded
from fedstudy.models.losses.loss import EVERY_OUTCOME, loss_of
from fedstudy.models.losses.periods import RISES
from fedstudy.models.neural.network import Network, Start, Trainer, describe_layers
from fedstudy.models.training import Training
from fedstudy.preprocess.images.pixels import Pixels
from fedstudy.preprocess.inputs import Inputs
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.preprocess_settings import Preprocess, uncovered
from fedstudy.problems import Problem, StudyError

if TYPE_CHECKING:
    from fedstudy.models.imaging.image_module import Backbone, ImageModule

STAGES = 4
RANDOM, PRETRAINED, MEDICALNET = "random", "pretrained", "medicalnet"
NAMED_WEIGHTS = (RANDOM, PRETRAINED, MEDICALNET)
COLUMNS = "columns.weight"  # [unit of the head's first layer, input], in a network that is shown columns too
USUAL_RANK = 8
MAX_PARAMETERS = 400_000_000


class ImageNetwork(Network):
    weights: Annotated[str, Field(min_length=1)] = PRETRAINED
    head: Annotated[list[Annotated[int, Field(ge=1, le=8_192)]], Field(max_length=5)] = []
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    freeze: Annotated[int, Field(ge=-STAGES, le=STAGES)] = 0
    adapters: Annotated[int, Field(ge=0, le=256)] = 0
    head_start: Literal["random", "exact"] = "random"
    batch_norm: Literal["batch", "frozen"] | None = None

    outcomes: ClassVar = EVERY_OUTCOME
    starts_at_coordinator: ClassVar = True
    curve_metrics: ClassVar = ("accuracy",)  # imaging studies publish such curves
    draws_heat_maps: ClassVar = True
    flattens: ClassVar[bool] = False  # a dense head sees every cell of the last map, not their mean

    @field_validator("freeze", mode="before")
    @classmethod
    def _all_or_none(cls, given: Any) -> Any:
        return STAGES if given is True or given == "all" else 0 if given is False else given

    @field_validator("adapters", mode="before")
    @classmethod
    def _usual_rank(cls, given: Any) -> Any:
        return USUAL_RANK if given is True else 0 if given is False else given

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

    @property
    def tunes(self) -> bool:
        return self.head_start == "exact"

    @property
    def keeps_statistics(self) -> bool:
        """Whether BatchNorm's statistics stay as they came. A head that was fitted behind them suits no others."""
        return self.batch_norm == "frozen" if self.batch_norm else bool(self.adapters or self.head_start == "exact")

    def problems(self, preprocess: Preprocess, signed: list[str]) -> Iterator[Problem]:
        if self.adapters and self.weights == RANDOM:
            cause = "Adapters change a trained network a little, and this one starts from random weights."
            yield Problem("model.adapters", cause, "Name trained weights under model.weights, or remove this key.")
        if self.adapters and self.is_fixed():
            yield Problem("model.adapters", "Every stage is frozen, so none can be adapted.", "Remove model.freeze.")
        if self.adapters and not self.keeps_statistics:
            yield Problem("model.batch_norm", "Behind adapters the whole backbone is frozen.", "Remove it.")
        if self.head_start == "exact" and self.head:
            cause = "The exact fit is a regression, so it can only start a head with no hidden layer."
            yield Problem("model.head_start", cause, 'Remove model.head, or set this to "random".')

    @abstractmethod
    def backbone(self, width: int) -> "Backbone":
        """Builds it with random weights. A StudyError names the key under [model] or [preprocess] that is at fault."""

    @abstractmethod
    def trained_backbone(self, width: int) -> State:
        """Returns the weights that `weights` names. Raises StudyError if they cannot be had."""

    def template(self, width: int) -> "Backbone":
        """Returns a shared backbone, which must not be changed. Copying it is much faster than building another."""
        usual = {name: field.default for name, field in ImageNetwork.model_fields.items() if name != "type"}
        same_layers = self.model_copy(update=usual | {"weights": RANDOM})
        return _template(type(self), same_layers.model_dump_json(), width)

    def _saved_backbone(self, weights: State) -> "Backbone":
        """Returns the shared backbone that these weights were trained in."""
        return self.template(int(weights["width"]))

    def _head_inputs(self, backbone: "Backbone") -> int:
        return math.prod(backbone.shape) if self.head and self.flattens else backbone.shape[0]

    def _around(self, backbone: "Backbone", width: int, outputs: int) -> "ImageModule":
        from fedstudy.models.imaging.image_module import ImageModule

        sizes = [self._head_inputs(backbone), *self.head, outputs]
        module = ImageModule(backbone, sizes, self.dropout, bool(self.head) and self.flattens, width)
        module.adapt(self.adapters, [not frozen for frozen in self._frozen()])
        return module

    def _outline(self, width: int, outputs: int = 1) -> "ImageModule":
        """Returns a module from which names and shapes can be read. It must not be changed or run."""
        return self._around(self.template(width), width, outputs)

    def _described(self, name: str, *layout: str) -> str:
        """Returns the backbone's name, followed by its first weights, its `layout`, its head and what is frozen."""
        named = {RANDOM: "random weights", PRETRAINED: "pretrained weights", MEDICALNET: "MedicalNet’s weights"}
        start = named.get(self.weights, f"the weights in {Path(self.weights).name}")
        parts = [name, f"started from {start}", *layout]
        parts += [f"with a head of {describe_layers(self.head, 'dense')}"] if self.head else []
        parts += [f"with dropout {self.dropout:g}"] if self.dropout else []
        end = "first" if self.freeze > 0 else "last"
        parts += [f"with the {end} {abs(self.freeze)} of its {STAGES} stages frozen"] if self.freeze else []
        if self.adapters:
            parts.append(
                f"fine-tuned only through adapters of rank {self.adapters} on its linear and convolutional layers, "
                "whose first factor was random and fixed (FFA-LoRA)"
            )
        parts += ["with any BatchNorm statistics frozen"] * (self.keeps_statistics and not self.is_fixed())
        if self.head_start == "exact":
            parts.append(
                "with its head started from the exact fit of a ridge regression on its own embeddings of the training "
                "images (linear probing, then fine-tuning)"
            )
        return ", ".join(parts)

    def describe_pooling(self, training: Training) -> str:
        drawn = f" A step of training drew up to {training.drawn:,} of them at random, and scoring used them all."
        return super().describe_pooling(training) + drawn * (training.augments or not self.is_fixed(0))

    def dp_problems(self, pipeline: Pipeline | None) -> Iterator[Problem]:
        yield from loss_of(pipeline).dp_problems() if pipeline else ()
        if self.head_start == "exact":
            yield uncovered("model.head_start", "The head would be fitted from exact sums", 'Set it to "random".')
        if not (self.is_fixed() or self.keeps_statistics):
            what = "Stages that train can hold layers such as BatchNorm, and those mix the records of a batch"
            remedy = f'Freeze every stage, with freeze = {STAGES}, or set model.adapters, or batch_norm = "frozen".'
            yield uncovered("model.freeze", what, remedy)

    def weight_count(self, width: int, outputs: int) -> int:
        each = self._outline(width, outputs).named_parameters()
        return sum(part.numel() for name, part in each if not (self.adapters and name.startswith("backbone.")))

    def unbuildable(self, width: int, outputs: int) -> Iterator[Problem]:
        require_imaging()
        try:
            parameters = sum(part.numel() for part in self._outline(width, outputs).parameters())
            if parameters > MAX_PARAMETERS:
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
        trained = {} if self.weights == RANDOM else self.trained_backbone(width)
        module = copy.deepcopy(self._outline(width, outputs))
        with seeded(int(rng.integers(2**63))):
            module.draw_head()
            if not trained:
                module.backbone = self.backbone(width).module
        state = {name: part.numpy() for name, part in module.state_dict().items()}
        return state | {f"backbone.{name}": part for name, part in trained.items()}

    def shapes(self, width: int, outputs: int) -> dict[str, tuple[int, ...]]:
        return {name: tuple(part.shape) for name, part in self._outline(width, outputs).state_dict().items()}

    def beside_layers(self, pipeline: Pipeline) -> State:
        """Columns start with no effect, so that the arm starts as one that is shown only the image does."""
        units = [*self.head, pipeline.schema.outcome.outputs][0]
        return {COLUMNS: np.zeros((units, len(pipeline.owners)), np.float32)} if pipeline.settings.shows_columns else {}

    def module(self, weights: State) -> "ImageModule":
        """Returns a module that gives one trial's outputs. Any adapters are merged into its layers."""
        (module := self.learner(weights)).merge_adapters()
        return module

    def learner(self, weights: State, freeze: int = 0) -> "ImageModule":
        """Returns a module to train one trial's weights in. The first `freeze` stages are frozen, besides its own."""
        import torch

        backbone = copy.deepcopy(self._saved_backbone(weights))
        module = self._around(backbone, int(weights["width"]), len(weights["head.out.bias"]))
        if RISES in weights:
            causes, rises = weights[RISES].shape
            module.baseline = torch.nn.Linear(rises, causes, bias=False, device="meta")
        if COLUMNS in weights:
            units, inputs = weights[COLUMNS].shape
            module.columns = torch.nn.Linear(inputs, units, bias=False, device="meta")
        module.load_state_dict({name: torch.tensor(array) for name, array in weights.items()}, assign=True)
        module.freeze(self._frozen(freeze))
        if self.keeps_statistics:
            module.keep_statistics()
        return module

    def trainer(self, start: Start) -> Trainer:
        from fedstudy.models.imaging.image_trainer import ImageTrainer

        return ImageTrainer(self, start)

    def stages(self) -> list[str]:
        return [f"stage {number}" for number in range(1, STAGES + 1)]

    def _frozen(self, first: int = 0) -> list[bool]:
        """Returns whether each stage is frozen: by `freeze`, or as one of the `first` that a method freezes."""
        own = range(self.freeze) if self.freeze >= 0 else range(STAGES + self.freeze, STAGES)
        return [stage in own or stage < first for stage in range(STAGES)]

    def dense_layers(self) -> list[str]:
        return [*(f"head.dense{at}" for at in range(len(self.head))), "head.out"]

    @property
    def trains_backbone(self) -> bool:
        return not self.is_fixed()

    def is_fixed(self, freeze: int = 0) -> bool:
        """Returns whether only the head trains, when a method freezes so many stages."""
        return all(self._frozen(freeze))

    def still(self, weights: State) -> set[str]:
        if not self.has_still_weights:
            return set()
        outline = self._outline(int(weights["width"]))
        if self.adapters:
            return outline.names_in([True] * STAGES) | {name for name, _ in outline.adapters.named_buffers("adapters")}
        return outline.names_in(self._frozen()) | (outline.statistics() if self.keeps_statistics else set())

    @property
    def has_still_weights(self) -> bool:
        return bool(self.freeze) or self.keeps_statistics

    def buffers(self, weights: State) -> set[str]:
        return {name for name, _ in self._outline(int(weights["width"])).named_buffers()}

    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        raise TypeError("This network is shown images")

    def outputs_for(self, states: State, inputs: Inputs) -> Floats:
        from fedstudy.models.imaging.image_scoring import outputs_of

        assert inputs.pixels is not None
        outputs = np.zeros((*inputs.labels.shape, states["head.out.bias"].shape[1]))
        for at, pixels in enumerate(inputs.pixels):
            if len(pixels):
                outputs[at, : len(pixels)] = outputs_of(self, pick(states, at), pixels, inputs.features[at])
        return outputs

    def embedded(self, weights: State, pixels: Pixels) -> NDArray[np.float32]:
        """Returns the embeddings [row, feature] that one trial's backbone gives a head with no hidden layer."""
        from fedstudy.models.imaging.image_scoring import embedded

        if not len(pixels):
            return np.zeros((0, weights["head.out.weight"].shape[1]), np.float32)
        return embedded(self, weights, pixels)


@lru_cache(maxsize=2)
def _template(kind: type[ImageNetwork], settings: str, width: int) -> "Backbone":
    with seeded(0):
        return kind.model_validate_json(settings).backbone(width)
