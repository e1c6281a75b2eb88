"""How a backbone's convolutions are computed while it trains: in mixed precision, or rearranged for a CPU.

In float32 on a CPU, the rearranged ones save about a quarter of a step on small pictures and on scans.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# On maps this small, moving the weights is most of the work. Beyond these sizes, oneDNN was as fast on ResNets.
_FEW_OUTPUTS, _FEW_ROWS = 8, 256  # in float32
_FEW_CELLS = 64  # in bfloat16


def _is_plain(maps: Tensor, weight: Tensor, *rest: Any) -> bool:
    """Returns whether a convolution has a stride and a padding for each axis, and neither dilation nor groups."""
    return (
        len(rest) == 5
        and np.shape(rest[1]) == np.shape(rest[2]) == (maps.dim() - 2,)
        and np.max(rest[3]) == rest[4] == 1
    )


def _as_product(maps: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> Tensor:
    """Convolves by one matrix product, which takes channels-last weights as they are. oneDNN would reorder them."""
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
    """Returns whether the layer has so few outputs that a matrix product is faster."""
    axes = zip(maps.shape[2:], weight.shape[2:], stride, padding, strict=True)
    outputs = prod((side + 2 * pad - kernel) // step + 1 for side, kernel, step, pad in axes)
    return bool(outputs <= _FEW_OUTPUTS and len(maps) * outputs <= _FEW_ROWS)


class RearrangedInFloat32(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.conv2d, torch.conv3d) and not kwargs and _is_plain(*args):
            if _is_deep(*args[:5]):
                return _as_product(*args[:5])
            if func is torch.conv3d and args[0].shape[1] == 1:
                return _with_last_axis_as_channels(*args[:5])
        return func(*args, **kwargs or {})


@contextmanager
def mixed_precision(where: torch.device) -> Iterator[None]:
    """Does the arithmetic in bfloat16, while the weights stay in float32."""
    with (
        torch.autocast(where.type, torch.bfloat16),
        _OddConvolutionsInFloat32() if where.type == "cpu" else nullcontext(),
    ):
        yield


def _is_ordinary(
    maps: Tensor,
    weight: Tensor,
    bias: object = None,
    stride: Any = 1,
    padding: object = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> bool:
    kernel = (np.array(weight.shape[2:]) - 1) * dilation + 1
    return bool((kernel % 2).all() and (maps.shape[2:] >= kernel + (kernel > 3)).all() and np.max(stride) <= 2)


class _OddConvolutionsInFloat32(TorchFunctionMode):
    """On a map no larger than the kernel, oneDNN's bfloat16 gradient is read from memory that it never wrote.

    That is often NaN, and sometimes only wrong. Even kernels and long strides have faults of their own.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv3d and not kwargs and _is_plain(*args) and args[0][0, 0].numel() <= _FEW_CELLS:
            return _as_product(*args[:5])
        if func in (torch.conv2d, torch.conv3d) and not _is_ordinary(*args, **kwargs or {}):
            with torch.autocast("cpu", enabled=False):
                return func(args[0].float(), *args[1:], **kwargs or {})
        return func(*args, **kwargs or {})
