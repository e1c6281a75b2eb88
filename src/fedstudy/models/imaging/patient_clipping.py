"""Clips each patient's gradient in a torch module: for a head from Opacus's gradients by record, and else in turn."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedstudy.arrays import Floats, Ints
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.models.imaging.image_module import BatchNorm

# Importing Opacus sets up the whole program's logging, unless it has a handler already.
logging.root.addHandler(_placeholder := logging.NullHandler())
from opacus import GradSampleModule  # noqa: E402
from opacus.validators import ModuleValidator  # noqa: E402

logging.root.removeHandler(_placeholder)


def require_apart(module: nn.Module) -> None:
    """Refuses a module in which one record could change another's gradient, or any array but by its gradient."""
    # Opacus's validator overlooks the layers that take statistics over a batch but have no trained parameters.
    mixing = [
        name
        for name, layer in module.named_modules()
        if (isinstance(layer, BatchNorm) and (layer.training or layer.running_mean is None))
        or (layer.training and getattr(layer, "running_var", None) is not None)
    ]
    if mixing:
        raise ValueError(f"Differential privacy cannot cover the layers {mixing}")


@contextmanager
def by_record(module: nn.Module) -> Iterator[None]:
    """Makes a backward pass leave each record's gradient in the parameters' `grad_sample`."""
    ModuleValidator.validate(module, strict=True)
    hooked = GradSampleModule(module, loss_reduction="sum")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            yield
    finally:
        hooked.cleanup()


def clipped_sum(
    parameters: list[Any], losses_of: Callable[[Ints], Tensor], at_once: int, rows: Ints, records: Ints, norm: float
) -> tuple[Floats, float]:
    """Returns the sums of the patients' clipped gradients and of their losses, as `PrivateSteps` describes."""
    owners, total = torch.from_numpy(np.repeat(np.arange(len(records)), records)), 0.0
    shares = 1 / torch.from_numpy(records)[owners]
    # These are on the CPU, where sums by index are always taken in the same order.
    gradients = torch.zeros(len(records), sum(parameter.numel() for parameter in parameters))
    # One patient can have thousands of records, and each record's gradient is as large as the head.
    for piece in (slice(first, first + at_once) for first in range(0, len(rows), at_once)):
        stop_if_cancelled()
        loss = (losses_of(rows[piece]).cpu() * shares[piece]).sum()
        torch.autograd.backward(loss)
        total += loss.item()
        samples = torch.cat([parameter.grad_sample.flatten(1) for parameter in parameters], dim=1)
        gradients.index_add_(0, owners[piece], samples.to(gradients))
        for parameter in parameters:
            parameter.grad_sample = None
    factors = (norm / (gradients.norm(dim=1) + 1e-6)).clamp(max=1)
    return (factors @ gradients).double().numpy(), total


def clipped_one_by_one(
    parameters: list[Any], losses_of: Callable[[Ints], Tensor], at_once: int, rows: Ints, records: Ints, norm: float
) -> tuple[Floats, float]:
    """Does as `clipped_sum` does, with a backward pass for each patient.

    That is right for any backbone. Opacus takes each layer's first axis for the records, which in some it is not.
    """
    summed, total = torch.zeros(sum(parameter.numel() for parameter in parameters), dtype=torch.float64), 0.0
    for end, count in zip(records.cumsum().tolist(), records.tolist(), strict=True):
        gradient = torch.zeros_like(summed)
        for first in range(end - count, end, at_once):
            stop_if_cancelled()
            loss = losses_of(rows[first : min(first + at_once, end)]).sum() / count
            parts = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
            gradient += torch.cat([part.flatten() for part in parts]).cpu()
            total += loss.item()
        summed += gradient * (norm / (gradient.norm() + 1e-6)).clamp(max=1)
    return summed.numpy(), total
