"""The torch module of an image network."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from fedstudy.arrays import State
from fedstudy.models.imaging.convolutions import RearrangedInFloat32
from fedstudy.models.imaging.device import device, keep_freed_memory, seeded
from fedstudy.models.imaging.image_network import RANDOM, STAGES, ImageNetwork
from fedstudy.models.imaging.mixed import has_fast_bfloat16, mixed_precision


@dataclass(frozen=True)
class Backbone:
    module: nn.Module
    run: Callable[[nn.Module, Tensor], Tensor]  # up to its last map
    as_map: Callable[[Tensor], Tensor]  # any stage's output as [row, channel, ...space]
    ends: list[str]  # submodules whose outputs are ever deeper maps
    shape: tuple[int, ...]  # of one image's last map
    mean: tuple[float, ...] = (0.0,)  # of the inputs that it was trained on, by channel
    std: tuple[float, ...] = (1.0,)


class ImageModule(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, head: nn.Sequential, flattens: bool, width: int) -> None:
        super().__init__()
        self.backbone, self.head, self.ends, self.as_map = backbone.module, head, backbone.ends, backbone.as_map
        self._run, self._flattens = backbone.run, flattens
        self.mixed = self.backbone_fixed = False
        self.layout = torch.contiguous_format
        # Saved with the weights, so that no later release of a library can change what they are shown.
        for name, value in (("mean", backbone.mean), ("std", backbone.std), ("width", width)):
            self.register_buffer(name, torch.tensor(value))

    def last_output(self, images: Tensor) -> Tensor:
        with self._arithmetic(images.device):
            return self._run(self.backbone, images.contiguous(memory_format=self.layout))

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

    def forward(self, inputs: Tensor) -> Tensor:
        """From images, or from their embeddings."""
        logits: Tensor = self.head(inputs if inputs.dim() == 2 else self.embed(inputs))
        return logits

    def place(self, mixed: bool) -> None:
        self.to(device())
        keep_freed_memory()
        self.mixed = mixed and has_fast_bfloat16(device())
        if device().type != "mps":
            self.layout = torch.channels_last if len(self.mean) > 1 else torch.channels_last_3d
            self.backbone.to(memory_format=self.layout)

    def fix(self, stages: Collection[int]) -> None:
        self.backbone_fixed = len(stages) == STAGES
        for _, layer in self._layers(stages):
            # In evaluation mode, BatchNorm's running statistics stay as they are too.
            layer.training = False
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)

    def names_in(self, stages: Collection[int]) -> set[str]:
        layers = {name for name, _ in self._layers(stages)}
        return {f"backbone.{name}" for name in self.backbone.state_dict() if name.rpartition(".")[0] in layers}

    def _layers(self, stages: Collection[int]) -> list[tuple[str, nn.Module]]:
        layers = list(self.backbone.named_modules())

        def after(end: str) -> int:
            return max(at for at, (name, _) in enumerate(layers) if f"{name}.".startswith(f"{end}.")) + 1

        # Of five maps, the stem's joins the first stage. The last stage takes whatever follows it.
        cuts = [0]
        for group in np.array_split([*self.ends[:-1], ""], STAGES):
            cuts.append(after(group[-1]) if len(group) and group[-1] else len(layers))
        return [layer for at in sorted(stages) for layer in layers[cuts[at] : cuts[at + 1]]]


@lru_cache(maxsize=2)
def _template(kind: type[ImageNetwork], settings: str, width: int) -> Backbone:
    with seeded(0):
        return kind.model_validate_json(settings).backbone(width)


def template(network: ImageNetwork, width: int) -> Backbone:
    """Copying a backbone is several times faster than building one. Nothing may change this one."""
    return _template(type(network), network.architecture().model_dump_json(), width)


def _sizes(network: ImageNetwork, backbone: Backbone, outputs: int) -> list[int]:
    inputs = int(np.prod(backbone.shape)) if network.head and network.flattens else backbone.shape[0]
    return [inputs, *network.head, outputs]


def parameters_of(network: ImageNetwork, width: int, outputs: int) -> int:
    backbone = template(network, width)
    head = sum((inputs + 1) * outputs for inputs, outputs in pairwise(_sizes(network, backbone, outputs)))
    return head + sum(part.numel() for part in backbone.module.parameters())


def assembled(network: ImageNetwork, width: int, outputs: int, backbone: Backbone | None = None) -> ImageModule:
    """Its head is not filled in."""
    backbone = backbone or copy.deepcopy(template(network, width))
    layers, sizes = OrderedDict[str, nn.Module](), _sizes(network, backbone, outputs)
    for at, shape in enumerate(pairwise(sizes[:-1])):
        layers |= {f"dense{at}": nn.Linear(*shape, device="meta"), f"relu{at}": nn.ReLU()}
        layers[f"dropout{at}"] = nn.Dropout(network.dropout)
    if not network.head:
        layers["dropout"] = nn.Dropout(network.dropout)
    layers["out"] = nn.Linear(sizes[-2], sizes[-1], device="meta")
    return ImageModule(backbone, nn.Sequential(layers), bool(network.head) and network.flattens, width)


def first_state(network: ImageNetwork, width: int, outputs: int, seed: int) -> State:
    trained = {} if network.weights == RANDOM else network.trained_backbone(width)
    module = assembled(network, width, outputs)
    with seeded(seed):
        for layer in module.head.to_empty(device="cpu"):
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()
        if not trained:
            module.backbone = network.backbone(width).module
    state = {name: part.numpy() for name, part in module.state_dict().items()}
    return state | {f"backbone.{name}": part for name, part in trained.items()}
