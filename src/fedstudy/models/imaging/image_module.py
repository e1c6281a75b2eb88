"""The torch module of an image network."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fedstudy.arrays import State
from fedstudy.models.imaging.convolutions import RearrangedInFloat32, mixed_precision
from fedstudy.models.imaging.device import has_fast_bfloat16, keep_freed_memory
from fedstudy.models.imaging.tuning.adapters import Adapter, adapted_weights, adapters_for, run_with

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


@dataclass(frozen=True)
class Backbone:
    """A network without its head, which turns images into maps of features."""

    module: nn.Module
    run: Callable[[nn.Module, Tensor], Tensor]  # runs the module up to its last map
    as_map: Callable[[Tensor], Tensor]  # lays any stage's output out as [row, channel, ...space]
    ends: list[str]  # the submodules whose outputs are its maps, from the shallowest to the deepest
    shape: tuple[int, ...]  # of one image's last map
    mean: tuple[float, ...] = (0.0,)  # of the inputs that it was trained on, by channel
    std: tuple[float, ...] = (1.0,)


class ImageModule(nn.Module):
    """A backbone and a head. The head has layers of `sizes`, inputs first, and no weights until they are loaded."""

    mean: Tensor
    std: Tensor
    width: Tensor

    def __init__(self, backbone: Backbone, sizes: list[int], dropout: float, flattens: bool, width: int) -> None:
        super().__init__()
        head = _head(sizes, dropout)
        self.backbone, self.head, self.ends, self.as_map = backbone.module, head, backbone.ends, backbone.as_map
        self._run, self._flattens, self.adapters = backbone.run, flattens, nn.ModuleDict()
        self.mixed = self.backbone_fixed = False
        self.layout = torch.contiguous_format
        self.baseline: nn.Linear | None = None  # for survival, its weights are the rises of the baseline hazard
        self.columns: nn.Linear | None = None  # adds a record's columns to what the head's first layer sums
        # These are saved with the weights, so that no later release of a library can change what those are shown.
        for name, value in (("mean", backbone.mean), ("std", backbone.std), ("width", width)):
            self.register_buffer(name, torch.tensor(value))

    def adapt(self, rank: int, stages: Sequence[bool]) -> None:
        """Gives the flagged stages' layers adapters, unless the rank is 0."""
        self.adapters = adapters_for(self._layers(stages), rank)

    def merge_adapters(self) -> None:
        """Adds them to their layers' weights, which leaves a network like any other."""
        with torch.no_grad():
            for name, weight in adapted_weights(self.backbone, self.adapters).items():
                self.backbone.get_parameter(name).copy_(weight)
        self.adapters.clear()

    def draw_head(self) -> None:
        """Gives the head random weights from torch's generator, and any adapters their start."""
        for adapter in self._adapters():
            adapter.draw()
        for layer in self.head.to_empty(device="cpu"):
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()

    def last_output(self, images: Tensor) -> Tensor:
        adapted = adapted_weights(self.backbone, self.adapters)
        with self._arithmetic(images.device):
            return run_with(adapted, self.backbone, self._run, images.contiguous(memory_format=self.layout))

    def _adapters(self) -> list[Adapter]:
        return [adapter for adapter in self.adapters.values() if isinstance(adapter, Adapter)]

    def _arithmetic(self, where: torch.device) -> AbstractContextManager[object]:
        if self.mixed:
            return mixed_precision(where)
        learns = self.training and not self.backbone_fixed
        return RearrangedInFloat32() if learns and where.type == "cpu" else nullcontext()

    def embedding(self, last_output: Tensor) -> Tensor:
        last = self.as_map(last_output).float()
        return last.flatten(1) if self._flattens else last.flatten(2).mean(2)

    def embed(self, images: Tensor) -> Tensor:
        return self.embedding(self.last_output(images))

    def forward(self, inputs: Tensor, columns: Tensor | None = None) -> Tensor:
        """Returns logits from images, or from their embeddings. `columns` are the rows' preprocessed ones."""
        return self.logits(inputs if inputs.dim() == 2 else self.embed(inputs), columns)

    def logits(self, embedding: Tensor, columns: Tensor | None = None) -> Tensor:
        """A column is stretched to weigh as all of the embedding does. Else a short training would hardly learn it."""
        values, beside = embedding, self.columns
        for layer in self.head:
            values = layer(values)
            if beside and isinstance(layer, nn.Linear):
                assert columns is not None, "this network is shown columns too"
                values, beside = values + beside(columns.to(values) * layer.in_features**0.5), None
        return values

    def place(self, where: torch.device, mixed: bool) -> None:
        """Moves to the device, in its fastest layout. `mixed` allows bfloat16 where that is fast."""
        self.to(where)
        keep_freed_memory()
        self.mixed = mixed and has_fast_bfloat16(where)
        if where.type != "mps":
            self.layout = torch.channels_last if len(self.mean) > 1 else torch.channels_last_3d
            self.backbone.to(memory_format=self.layout)

    def freeze(self, frozen: Sequence[bool]) -> None:
        """Stops the training of some stages. `frozen` has a flag for each stage, from the input on."""
        self.backbone_fixed = all(frozen)
        for _, layer in self._layers(frozen):
            # In evaluation mode, BatchNorm's running statistics stay as they are too.
            layer.training = False
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)
        if self.adapters:
            self.backbone.requires_grad_(False)
            layers = {name for name, _ in self._layers(frozen)}
            for adapter in self._adapters():
                adapter.requires_grad_(adapter.layer not in layers)

    def keep_statistics(self) -> None:
        """Makes BatchNorm and its kin normalise by the statistics that they have, and leave those as they are."""
        for _, layer in self._with_statistics():
            layer.training = False

    def _with_statistics(self) -> list[tuple[str, nn.Module]]:
        layers = self.backbone.named_modules(prefix="backbone")
        return [(name, layer) for name, layer in layers if getattr(layer, "running_var", None) is not None]

    def statistics(self) -> set[str]:
        """Returns the names of the arrays that `keep_statistics` holds still."""
        return {name for own, layer in self._with_statistics() for name, _ in layer.named_buffers(own, recurse=False)}

    def names_in(self, stages: Sequence[bool]) -> set[str]:
        """Returns the names of the arrays in the flagged stages."""
        layers = {name for name, _ in self._layers(stages)}
        return {f"backbone.{name}" for name in self.backbone.state_dict() if name.rpartition(".")[0] in layers}

    def _layers(self, stages: Sequence[bool]) -> list[tuple[str, nn.Module]]:
        layers = list(self.backbone.named_modules())

        def after(end: str) -> int:
            return max(at for at, (name, _) in enumerate(layers) if f"{name}.".startswith(f"{end}.")) + 1

        # If there are five maps, the stem's joins the first stage. The last stage takes whatever follows it.
        cuts = [0]
        for group in np.array_split([*self.ends[:-1], ""], len(stages)):
            cuts.append(after(group[-1]) if len(group) and group[-1] else len(layers))
        return [layer for first, end in compress(pairwise(cuts), stages) for layer in layers[first:end]]


def _head(sizes: list[int], dropout: float) -> nn.Sequential:
    layers = OrderedDict[str, nn.Module]()
    for at, shape in enumerate(pairwise(sizes[:-1])):
        layers |= {f"dense{at}": nn.Linear(*shape, device="meta"), f"relu{at}": nn.ReLU()}
        layers[f"dropout{at}"] = nn.Dropout(dropout)
    if not layers:
        layers["dropout"] = nn.Dropout(dropout)
    layers["out"] = nn.Linear(sizes[-2], sizes[-1], device="meta")
    return nn.Sequential(layers)


class Buildable(Protocol):
    """What training and scoring need of an image network's settings."""

    def module(self, weights: State) -> ImageModule: ...

    def learner(self, weights: State, freeze: int = 0) -> ImageModule: ...

    def is_fixed(self, freeze: int = 0) -> bool: ...

    def model_dump_json(self) -> str: ...
