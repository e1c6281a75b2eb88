"""The hinge loss and the focal loss, (1 - p_true)^gamma x cross-entropy, with their gradients."""

import torch
from torch import Tensor
from torch.nn import functional

from fedstudy.models.training import Training

# Keeps a power of (1 - p_true) and its slope finite when gamma is below 1.
_LEAST_MISS = 1e-12


def row_losses(logits: Tensor, labels: Tensor, training: Training) -> Tensor:
    """From logits [..., output] and labels [...]."""
    if training.loss == "hinge":
        return (1 - _signs(labels[..., None], logits.shape[-1], -1) * logits).relu().sum(-1)
    gamma = training.gamma
    if logits.shape[-1] == 1:
        log_true = functional.logsigmoid(logits[..., 0] * (2 * labels - 1))
    else:
        log_true = logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
    return -log_true * (-log_true.expm1()).clamp_min(_LEAST_MISS) ** gamma if gamma else -log_true


def slopes(logits: Tensor, labels: Tensor, training: Training) -> Tensor:
    """The gradient of `row_losses`, worked out by hand. Logits and result are [trial, output, row]."""
    labels, gamma = labels[:, None], training.gamma
    if training.loss == "hinge":
        signs = _signs(labels, logits.shape[1], 1)
        return -signs * (signs * logits < 1)
    binary = logits.shape[1] == 1
    if binary:
        errors = logits.sigmoid().sub_(labels)
    else:
        errors = logits.softmax(1).scatter_add_(1, labels, torch.full(labels.shape, -1.0))
    if not gamma:
        return errors
    miss = (errors if binary else errors.gather(1, labels)).abs().clamp_min_(_LEAST_MISS)
    true = 1 - miss
    return errors.mul_(miss.pow(gamma - 1).mul_(miss.sub_(torch.xlogy(true, true), alpha=gamma)))


def _signs(labels: Tensor, outputs: int, axis: int) -> Tensor:
    """1 for an output's own class and -1 for the rest. A single output is the second class's."""
    shape = [1] * labels.dim()
    shape[axis] = outputs
    return torch.where(labels == torch.arange(outputs, device=labels.device).view(shape) + (outputs == 1), 1.0, -1.0)
