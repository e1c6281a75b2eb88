"""Each row's loss, for autograd to follow."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedstudy.models.losses.loss import MOST_EXPECTED
from fedstudy.models.losses.periods import levels_of_rises
from fedstudy.models.training import Training
from fedstudy.preprocess.inputs import Targets

_LEAST_MISS = 1e-12  # keeps a power of (1 - p_true) and its slope finite when gamma is below 1


def row_losses(logits: Tensor, labels: Tensor, training: Training) -> Tensor:
    """Returns each row's hinge loss, or its focal loss: (1 - p_true)^gamma x cross-entropy.

    The logits are [row, output]. A single output is the second class's.
    """
    outputs = logits.shape[1]
    if training.loss == "hinge":
        own = labels[:, None] == torch.arange(outputs, device=labels.device) + (outputs == 1)
        return (1 - torch.where(own, logits, -logits)).relu().sum(1)
    if outputs == 1:
        log_true = functional.logsigmoid(logits[:, 0] * (2 * labels - 1))
    else:
        log_true = logits.log_softmax(1).gather(1, labels[:, None])[:, 0]
    return -log_true * (-log_true.expm1()).clamp_min(_LEAST_MISS) ** training.gamma if training.gamma else -log_true


def target_losses(outputs: Tensor, targets: Targets, baseline: nn.Linear | None) -> Tensor:
    """Returns each row's loss as `Loss` defines it, from outputs [row, output]. `baseline` holds any rises."""
    observed, period, expected = (torch.tensor(part, device=outputs.device) for part in targets)
    if not expected.shape[2]:
        return (outputs - observed).square().sum(1) / 2
    if baseline:
        # Each row goes through the layer, since that is how Opacus finds a row's own gradient.
        sums = torch.tensor(levels_of_rises(expected.shape[2]), dtype=outputs.dtype, device=outputs.device)
        expected = expected * baseline(sums.expand(len(outputs), -1, -1)).exp().mT
    null, most = expected.sum(2), MOST_EXPECTED * (1 + observed)
    logs = outputs + torch.where(null > 0, null / most, 1).log()
    means = most * (logs.clamp(max=0).exp() + logs.relu()) * (null > 0)
    share = torch.where(observed > 0, expected.gather(2, period.long()[..., None])[..., 0], 1)
    return (means - observed * (1 + outputs + share.log()) + observed.xlogy(observed)).sum(1)
