"""Mixed precision: bfloat16 for the backbone's arithmetic, and float32 for its weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedstudy.models.imaging.convolutions import as_product, is_plain

_FEW_CELLS = 64  # on a map so small, moving the weights is most of the work


def has_fast_bfloat16(where: torch.device) -> bool:
    """Elsewhere it is emulated, and slower than float32."""
    if where.type == "cuda":
        return torch.cuda.get_device_capability(where)[0] >= 8
    return where.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


@contextmanager
def mixed_precision(where: torch.device) -> Iterator[None]:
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
        if func is torch.conv3d and not kwargs and is_plain(*args) and args[0][0, 0].numel() <= _FEW_CELLS:
            return as_product(*args[:5])
        if func in (torch.conv2d, torch.conv3d) and not _is_ordinary(*args, **kwargs or {}):
            with torch.autocast("cpu", enabled=False):
                return func(args[0].float(), *args[1:], **kwargs or {})
        return func(*args, **kwargs or {})
