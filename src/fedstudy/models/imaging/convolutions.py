"""The same convolutions, arranged so that a CPU trains them faster."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Measured on ResNets in float32. Past either, oneDNN is as fast.
_FEW_OUTPUTS, _FEW_ROWS = 8, 256


def is_plain(maps: Tensor, weight: Tensor, *rest: Any) -> bool:
    """A layer's call, with a stride and a padding for each axis, and neither dilation nor groups."""
    return (
        len(rest) == 5
        and np.shape(rest[1]) == np.shape(rest[2]) == (maps.dim() - 2,)
        and np.max(rest[3]) == rest[4] == 1
    )


def as_product(maps: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> Tensor:
    """One matrix product, which takes channels-last weights as they lie. oneDNN would reorder them at each step."""
    patches = functional.pad(maps, [side for pad in reversed(padding) for side in (pad, pad)]).movedim(1, -1)
    for axis, (size, step) in enumerate(zip(weight.shape[2:], stride, strict=True), 1):
        patches = patches.unfold(axis, size, step)
    rows = patches.movedim(maps.dim() - 1, -1).flatten(maps.dim() - 1)
    return functional.linear(rows, weight.movedim(1, -1).flatten(1), bias).movedim(-1, 1)


def _with_last_axis_as_channels(
    scans: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any
) -> Tensor:
    """oneDNN is slow on one channel, so each voxel's neighbours along the last axis stand in as several."""
    windows = functional.pad(scans[:, 0], (padding[2],) * 2).unfold(3, weight.shape[4], stride[2])
    kernel = weight.transpose(1, 4).contiguous(memory_format=torch.channels_last_3d)
    return torch.conv3d(windows.contiguous().movedim(-1, 1), kernel, bias, (*stride[:2], 1), (*padding[:2], 0))


def _is_deep(maps: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> bool:
    """With so few outputs, moving the weights is most of the work."""
    axes = zip(maps.shape[2:], weight.shape[2:], stride, padding, strict=True)
    outputs = prod((side + 2 * pad - kernel) // step + 1 for side, kernel, step, pad in axes)
    return bool(outputs <= _FEW_OUTPUTS and len(maps) * outputs <= _FEW_ROWS)


class RearrangedInFloat32(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.conv2d, torch.conv3d) and not kwargs and is_plain(*args):
            if _is_deep(*args[:5]):
                return as_product(*args[:5])
            if func is torch.conv3d and args[0].shape[1] == 1:
                return _with_last_axis_as_channels(*args[:5])
        return func(*args, **kwargs or {})
