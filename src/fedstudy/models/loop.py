"""The one training loop. It decides which rows each step sees, and a stepper does the rest."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from fedstudy.data.records import Floats, Ints, Mask
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.models.loss import row_losses
from fedstudy.models.network import Minibatch, Stepper
from fedstudy.models.training import Training
from fedstudy.preprocess.pipeline import Inputs


@contextmanager
def one_core() -> Iterator[None]:
    """Small steps gain little from threads, and their rounding must not depend on the number of cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    # A dead unit's moments decay into subnormal numbers, on which some processors crawl.
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


@dataclass(frozen=True)
class Loop:
    training: Training
    class_weights: Floats  # [trial, class]

    def epoch(
        self, stepper: Stepper, inputs: Inputs, epoch: int, rngs: Sequence[np.random.Generator], active: Mask
    ) -> Floats:
        """Shows each active trial its rows once. Returns their mean loss on the way, NaN for the others."""
        sizes = inputs.sizes * active
        if not sizes.any():
            return np.full(len(sizes), np.nan)
        batch = min(self.training.batch_size, int(sizes.max()))
        steps = -(-int(sizes.max()) // batch)
        order = np.zeros((len(sizes), steps * batch), dtype=np.int64)
        for trial in np.flatnonzero(sizes).tolist():
            order[trial, : sizes[trial]] = rngs[trial].permutation(sizes[trial])
        order += np.arange(len(sizes))[:, None] * inputs.labels.shape[1]
        labels = inputs.labels.take(order)
        weights = self._weights(labels, np.arange(steps * batch) < sizes[:, None])
        counts = np.clip(sizes - batch * np.arange(steps)[:, None], 0, batch)

        features, rate = torch.from_numpy(inputs.features).flatten(0, 1), self.training.rate(epoch)
        with one_core():
            rows, targets, shares = (
                torch.from_numpy(array).view(-1, steps, batch).transpose(0, 1).contiguous()
                for array in (order, labels, weights)
            )
            divided = shares / torch.from_numpy(np.maximum(counts, 1))[..., None]
            logits = []
            for at, *rest in zip(rows.flatten(1), targets, divided, counts, strict=True):
                stop_if_cancelled()
                shown = torch.unflatten(features.index_select(0, at), 0, (-1, batch))
                logits.append(stepper.step(Minibatch(shown, *rest), rate))
            losses = (row_losses(torch.stack(logits), targets, self.training) * shares).sum((0, 2))
        return np.where(sizes > 0, losses.numpy() / np.maximum(sizes, 1), np.nan)

    def loss(self, logits: Floats, inputs: Inputs, thinning: Floats) -> Floats:
        """Each trial's mean of the loss that is trained on, NaN where it has no rows."""
        with one_core():
            # Of two classes, the network's own output is the second logit.
            outputs = logits[..., 1:] - logits[..., :1] if logits.shape[-1] == 2 else logits
            losses = row_losses(torch.from_numpy(outputs), torch.from_numpy(inputs.labels), self.training)
        weights = self._weights(inputs.labels, inputs.present) * np.take_along_axis(thinning, inputs.labels, axis=1)
        total = (losses.numpy() * weights).sum(axis=1)
        return np.where(inputs.sizes > 0, total / np.maximum(inputs.sizes, 1), np.nan)

    def _weights(self, labels: Ints, present: Mask) -> NDArray[np.float32]:
        if (self.class_weights == 1).all():
            return present.astype(np.float32)
        return np.take_along_axis(self.class_weights.astype(np.float32), labels, axis=1) * present
