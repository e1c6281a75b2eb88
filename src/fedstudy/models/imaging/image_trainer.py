"""Trains image networks, one trial after another. Only one batch of images is ever in memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.models.imaging.device import seeded
from fedstudy.models.imaging.feed import fed
from fedstudy.models.imaging.image_module import ImageModule
from fedstudy.models.imaging.image_scoring import embeddings
from fedstudy.models.neural.loss import row_losses
from fedstudy.models.neural.module_trainer import Learners
from fedstudy.models.neural.network import Network, Start
from fedstudy.models.training import Training
from fedstudy.preprocess.images.pixels import Pixels
from fedstudy.preprocess.pipeline import Inputs

_MOMENTUM = 0.1  # torch's own


def shown(module: nn.Module, pixels: Pixels, training: Training, rng: np.random.Generator) -> Callable[[Ints], Tensor]:
    """Gives what the module is trained on for some rows: embeddings, if its backbone is frozen."""
    assert isinstance(module, ImageModule)
    augmenting = (training.augment, rng) if training.augments and training.augment else None
    if module.backbone_fixed and not augmenting:
        return embeddings(module, pixels)

    def images(rows: Ints) -> Tensor:
        batch = fed(module, pixels.batch(rows), pixels.settings, augmenting)
        return module.embed(batch) if module.backbone_fixed else batch

    return images


class ImageTrainer(Learners):
    def __init__(self, network: Network, start: Start) -> None:
        super().__init__(network, start)
        self._training = start.training

    def epoch(
        self, inputs: Inputs, class_weights: Floats, epoch: int, rngs: Sequence[np.random.Generator], active: Mask
    ) -> Floats:
        assert inputs.pixels is not None
        training, losses = self._training, np.full(len(active), np.nan)
        for trial in np.flatnonzero(inputs.sizes * active).tolist():
            learner, rng, size = self._learners[trial], rngs[trial], int(inputs.sizes[trial])
            order, total = rng.permutation(size), 0.0
            show = shown(learner.module, inputs.pixels[trial], training, rng)
            norms = [one for one in learner.module.modules() if isinstance(one, _BatchNorm) and one.training]
            with seeded(int(rng.integers(2**63))):
                # Even batches, since BatchNorm on the last two or three images would undo much of an epoch.
                for rows in np.array_split(order, -(-size // training.batch_size)):
                    stop_if_cancelled()
                    batch, own = show(rows), inputs.labels[trial, rows]
                    labels, weights = (
                        torch.tensor(own).to(batch.device),
                        torch.tensor(class_weights[trial, own]).to(batch),
                    )
                    _forget_the_start(norms)
                    with _bearing_single_values(norms if len(rows) == 1 else []):
                        logits = learner.step(batch, labels, weights / len(rows), training.rate(epoch))
                    total += float((row_losses(logits, labels, training) * weights).sum())
            losses[trial] = total / size
        return losses


def _forget_the_start(layers: list[_BatchNorm]) -> None:
    """Running statistics begin as a plain mean. Else their first values would last for dozens of steps."""
    if layers and layers[0].num_batches_tracked is not None:
        momentum = max(_MOMENTUM, 1 / (int(layers[0].num_batches_tracked) + 1))
        for layer in layers:
            layer.momentum = momentum


@contextmanager
def _bearing_single_values(layers: list[_BatchNorm]) -> Iterator[None]:
    """One small image leaves a deep BatchNorm one value a channel. That layer then uses its running statistics."""

    def choose(layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        layer.training = given[0].numel() > given[0].shape[1]

    hooks = [layer.register_forward_pre_hook(choose) for layer in layers]
    try:
        yield
    finally:
        for layer, hook in zip(layers, hooks, strict=True):
            hook.remove()
            layer.training = True
