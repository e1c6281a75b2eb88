"""Grad-CAM (Selvaraju et al. 2017) and HiResCAM (Draelos and Carin 2020), with their signs kept.

Both are meant for a network's last map. For a small image that has too few cells, so an earlier map is explained, with
two changes. XGrad-CAM (Fu et al. 2020) stands in for Grad-CAM, whose sign would be left to chance there.
Also, the maps of slightly shifted copies are averaged, since later strides pass gradients to only some of the cells.
"""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn

from fedstudy.arrays import Floats

LEAST_CELLS = 7  # across, as in a ResNet's last map of 224 pixels. A coarser one misses small findings
_SHIFTS = {2: (-3 / 8, -1 / 8, 1 / 8, 3 / 8), 3: (-1 / 2, 1 / 2)}  # by dimensions: in cells, along each axis
_SLIDING = (nn.Conv2d, nn.Conv3d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool2d, nn.AvgPool3d)


class Explainable(Protocol):
    """A network whose outputs are `logits(embedding(last_output(images)))`, as an `ImageModule`'s are."""

    backbone: nn.Module
    ends: list[str]
    as_map: Callable[[Tensor], Tensor]

    def logits(self, embedding: Tensor, columns: Tensor | None = None) -> Tensor: ...

    def last_output(self, images: Tensor) -> Tensor: ...

    def embedding(self, last_output: Tensor) -> Tensor: ...


class Cells(NamedTuple):
    maps: dict[str, Floats]  # by method
    first: Floats  # where on the image the first cell is centred
    step: Floats
    last: bool  # whether they are the network's last map

    def enlarged(self, method: str, space: tuple[int, ...], shift: Floats | float = 0.0) -> Floats:
        """Enlarges a map to the image. Plain resizing would put a padded network's map half a cell off."""
        offset = (shift - self.first) / self.step
        return np.asarray(
            ndimage.affine_transform(self.maps[method], 1 / self.step, offset, space, order=1, mode="nearest")
        )


class HeatMaps(NamedTuple):
    maps: dict[str, Floats]  # by method
    last: bool
    signed: bool = True  # False if every place has the sign of the whole image's effect


# Gives each method's evidence [...space] from the last map's activations and their gradients [channel, ...space].
Weighing = Callable[[Tensor, Tensor], dict[str, Tensor]]


def weighed(activation: Tensor, gradient: Tensor, shares: Tensor | None = None) -> dict[str, Tensor]:
    """Returns each method's evidence. `shares` weigh the cells in the mean gradient of a channel."""
    shares, over = torch.ones_like(activation) if shares is None else shares, [*range(1, gradient.dim())]
    mean = (gradient * shares).sum(over, keepdim=True) / shares.sum(over, keepdim=True).clamp_min(1e-12)
    return {"gradcam": (mean * activation).sum(dim=0), "hirescam": (gradient * activation).sum(dim=0)}


def heat_maps(
    module: Explainable, image: Tensor, label: int | None, columns: Tensor | None = None, weigh: Weighing = weighed
) -> HeatMaps:
    """Returns maps at the size of one image [1, channel, ...space]. Positive values are evidence for the class."""
    found, space = cells_of(module, image, label, columns, weigh), tuple(image.shape[2:])
    if found.last:
        return HeatMaps({method: found.enlarged(method, space) for method in found.maps}, last=True)
    shifts = np.rint(np.array(list(product(_SHIFTS[len(space)], repeat=len(space)))) * found.step)
    values, total = image.cpu().numpy(), {method: np.zeros(space) for method in found.maps}
    for shift in shifts:
        moved = torch.tensor(ndimage.shift(values, (0, 0, *shift), order=0, mode="reflect")).to(image)
        own = cells_of(module, moved, label, columns)
        total = {method: so_far + own.enlarged(method, space, shift) / len(shifts) for method, so_far in total.items()}
    return HeatMaps(total, last=False)


def cells_of(
    module: Explainable, image: Tensor, label: int | None, columns: Tensor | None = None, weigh: Weighing = weighed
) -> Cells:
    """Returns the evidence in the cells of the deepest feature map that is fine enough."""
    maps, space = [], tuple(image.shape[2:])
    grids: dict[tuple[int, ...], tuple[Floats, Floats]] = {space: (np.zeros(len(space)), np.ones(len(space)))}

    def follow(layer: Any, given: tuple[Tensor, ...], output: Tensor) -> None:
        if (before := tuple(given[0].shape[2:])) in grids and not isinstance(layer.padding, str):
            first, step = grids[before]
            reach = (np.array(layer.kernel_size) - 1) * np.array(getattr(layer, "dilation", 1)) / 2
            grids.setdefault(tuple(output.shape[2:]), (first + (reach - layer.padding) * step, step * layer.stride))

    def keep(layer: nn.Module, given: object, output: Any) -> Any:
        # Some stages pass on their class token, or their map's size, after the map.
        own = output[0] if type(output) is tuple else output
        if not _is_map(module, own) or not own.requires_grad:
            return output
        maps.append(own)
        # What follows may work in place.
        return (own.clone(), *output[1:]) if type(output) is tuple else own.clone()

    hooks = [layer.register_forward_hook(follow) for layer in module.backbone.modules() if isinstance(layer, _SLIDING)]
    hooks += [module.backbone.get_submodule(end).register_forward_hook(keep) for end in module.ends[:-1]]
    try:
        with torch.enable_grad():
            # Gradients must flow through frozen stages too.
            maps.append(module.last_output(image.detach().requires_grad_()))
            score = contrast(module.logits(module.embedding(maps[-1]), columns), label).sum()
    finally:
        for hook in hooks:
            hook.remove()
    sides = [max(module.as_map(one).shape[2:]) for one in maps]
    chosen = maps[max(at for at, side in enumerate(sides) if side >= min(LEAST_CELLS, sides[0]))]
    activation, gradient = (module.as_map(one)[0].detach() for one in (chosen, *torch.autograd.grad(score, chosen)))
    found = weigh(activation, gradient) if chosen is maps[-1] else weighed(activation, gradient, activation.abs())
    even = np.array(space) / activation.shape[1:]
    first, step = grids.get(tuple(activation.shape[1:]), ((even - 1) / 2, even))
    return Cells({name: one.cpu().double().numpy() for name, one in found.items()}, first, step, chosen is maps[-1])


def _is_map(module: Explainable, output: Tensor) -> bool:
    """Whether a layer's output is a feature map of the one image."""
    try:
        # TNT's inner tokens make a row of each patch.
        return len(module.as_map(output)) == 1
    except ValueError:
        return False


def contrast(outputs: Tensor, label: int | None) -> Tensor:
    """Returns for each row the log odds of two classes, or with more classes this one's logit less their mean.

    With no class, it is the last output: the number, the log rate or the event's log relative hazard.
    """
    if label is None:
        return outputs[:, -1]
    return outputs[:, 0] * (2 * label - 1) if outputs.shape[1] == 1 else outputs[:, label] - outputs.mean(dim=1)
