"""Low-rank adapters (Hu et al. 2022), which add `up` x `down` to a frozen layer's weights.

The average of the sites' products is not the product of their averaged factors. So `down` is random, the same
everywhere and never trained, as in FFA-LoRA (Sun et al. 2024). The change is then linear in `up`, whose average is
exact, and the noise of differential privacy is never multiplied by other noise.
"""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedstudy.seeds import generator

_ADAPTED = nn.Linear, nn.Conv2d, nn.Conv3d


class Adapter(nn.Module):
    """It has no numbers until they are drawn or loaded. A convolution's kernels count as one row for each output."""

    down: Tensor

    def __init__(self, layer: str, weight: Tensor, rank: int) -> None:
        super().__init__()
        self.layer, inputs = layer, weight[0].numel()
        self.up = nn.Parameter(torch.empty(len(weight), min(rank, inputs), device="meta"))
        self.register_buffer("down", torch.empty(min(rank, inputs), inputs, device="meta"))

    def draw(self) -> None:
        """Starts it as no change. `down` is the same in every trial, so that a site is sent it once."""
        rank, inputs = self.down.shape
        self.up = nn.Parameter(torch.zeros(len(self.up), rank))
        self.down = torch.tensor(generator(0, "adapter", self.layer).normal(0, inputs**-0.5, (rank, inputs))).float()


def adapters_for(layers: Iterable[tuple[str, nn.Module]], rank: int) -> nn.ModuleDict:
    """Returns one for each linear layer and convolution. A key cannot hold a dot."""
    adapted = ((name, layer) for name, layer in layers if isinstance(layer, _ADAPTED) and rank)
    return nn.ModuleDict({name.replace(".", "-"): Adapter(name, layer.weight, rank) for name, layer in adapted})


def adapted_weights(backbone: nn.Module, adapters: nn.ModuleDict) -> dict[str, Tensor]:
    """Returns the adapted layers' weights by name. Some layers only lend theirs to another, so no hook would do."""
    found = {}
    for adapter in adapters.values():
        assert isinstance(adapter, Adapter)
        weight = backbone.get_parameter(name := f"{adapter.layer}.weight")
        found[name] = weight + (adapter.up @ adapter.down).view(weight.shape)
    return found


class _Running(nn.Module):
    def __init__(self, backbone: nn.Module, run: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.backbone, self._run = backbone, run

    def forward(self, images: Tensor) -> Tensor:
        return self._run(self.backbone, images)


def run_with(
    weights: Mapping[str, Tensor], backbone: nn.Module, run: Callable[[nn.Module, Tensor], Tensor], images: Tensor
) -> Tensor:
    """Runs the backbone with these weights in place of its own."""
    named = {f"backbone.{name}": weight for name, weight in weights.items()}
    last: Tensor = functional_call(_Running(backbone, run), named, (images,)) if named else run(backbone, images)
    return last
