"""The hinge loss and the focal loss, (1 - p_true)^gamma x cross-entropy, for autograd."""

import torch
from torch import Tensor
from torch.nn import functional

from fedstudy.models.training import Training

# Keeps a power of (1 - p_true) and its slope finite when gamma is below 1.
_LEAST_MISS = 1e-12


def row_losses(logits: Tensor, labels: Tensor, training: Training) -> Tensor:
    """From logits [..., output] and labels [...]."""
    if training.loss == "hinge":
        return (1 - _signs(labels, logits.shape[-1]) * logits).relu().sum(-1)
    gamma = training.gamma
    if logits.shape[-1] == 1:
        log_true = functional.logsigmoid(logits[..., 0] * (2 * labels - 1))
    else:
        log_true = logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
    return -log_true * (-log_true.expm1()).clamp_min(_LEAST_MISS) ** gamma if gamma else -log_true


def _signs(labels: Tensor, outputs: int) -> Tensor:
    """1 for an output's own class and -1 for the rest. A single output is the second class's."""
    return torch.where(labels[..., None] == torch.arange(outputs, device=labels.device) + (outputs == 1), 1.0, -1.0)
