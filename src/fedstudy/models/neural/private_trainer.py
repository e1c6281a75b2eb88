"""DP-SGD (Abadi et al. 2016), in which patients are sampled and clipped, and not records.

A network's own trainer clips and moves. The sampling and the noise are here, and are the same for every network.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.models.neural.network import Trainer
from fedstudy.models.training import Training
from fedstudy.preprocess.inputs import Inputs
from fedstudy.privacy.budget import DifferentialPrivacy, steps_per_epoch
from fedstudy.privacy.keystream import Keystream

Keys = Callable[..., bytes]  # gives one trial's secret key for a purpose


class PrivateSteps(NamedTuple):
    """The two halves of a step in one trial's epoch. A gradient is one vector of all the parameters that train."""

    # Takes a batch's rows, how many of them each patient in turn has, and the norm to clip to. Returns the sums of the
    # patients' clipped gradients and of their losses. Each is the mean over a patient's rows, so patients weigh alike.
    clipped_sum: Callable[[Ints, Ints, float], tuple[Floats, float]]
    # Moves the parameters by a noised gradient, at a rate. FedProx's and SCAFFOLD's terms are added here, after the
    # clipping, since they come from noised weights.
    move: Callable[[NDArray[np.float32], float], None]


@runtime_checkable
class ClippingTrainer(Trainer, Protocol):
    def private_steps(
        self, inputs: Inputs, class_weights: Floats, epoch: int, trial: int, rng: np.random.Generator
    ) -> AbstractContextManager[PrivateSteps]:
        """Prepares one trial for an epoch. `rng` is secret, and is for augmentation and dropout."""


def records_by_patient(inputs: Inputs, trial: int) -> Ints:
    """Returns how many of a trial's training rows each patient has. A patient's rows follow one another."""
    assert inputs.patients is not None
    return np.unique(inputs.patients[trial, : inputs.sizes[trial]], return_counts=True)[1]


def noised(clipped: Floats, scale: float, keys: Keys) -> NDArray[np.float32]:
    """Returns a sum of clipped gradients plus normal noise whose standard deviation is `scale`."""
    # The same noise on another sum, or at another scale, could be subtracted away. So both are in its key, and it is
    # drawn afresh after any change to the arithmetic: another device, processor or library.
    stream = Keystream(keys("noise", scale, hashlib.sha256(clipped.data).hexdigest()))
    # Added in float64 and then rounded, so that the last bits do not show which sums the noise can reach.
    return (clipped + scale * stream.normal(len(clipped))).astype(np.float32)


class PrivateTrainer:
    """Trains one trial after another. It takes no generator, as the guarantee rests on the batches that it draws."""

    def __init__(self, trainer: Trainer, training: Training, dp: DifferentialPrivacy, keys: Sequence[Keys]) -> None:
        if not isinstance(trainer, ClippingTrainer):
            raise TypeError("Differential privacy needs a trainer that clips each patient's gradient")
        self._trainer, self._training, self._dp, self._keys = trainer, training, dp, keys
        self._epochs: list[int] = []

    def epoch(self, inputs: Inputs, class_weights: Floats, epoch: int, active: Mask) -> Floats:
        """Returns the mean loss of the patients that each active trial drew, and NaN for the other trials."""
        if not max(self._epochs, default=-1) < epoch < self._training.epochs:
            raise ValueError(f"The privacy budget does not cover epoch {epoch}")
        self._epochs.append(epoch)
        losses = np.full(len(active), np.nan)
        for trial in np.flatnonzero(inputs.sizes * active).tolist():
            keys = partial(self._keys[trial], self._epochs)
            # These draws go by place in the batch. If they were known, one patient would change the others' parts.
            rng = np.random.default_rng(int.from_bytes(keys("augment")))
            with self._trainer.private_steps(inputs, class_weights, epoch, trial, rng) as steps:
                losses[trial] = self._take(steps, records_by_patient(inputs, trial), epoch, keys)
        return losses

    def _take(self, steps: PrivateSteps, records: Ints, epoch: int, keys: Keys) -> float:
        patients, norm, total = len(records), self._dp.max_grad_norm, 0.0
        mechanism, ends = self._dp.mechanism(patients, self._training), records.cumsum()
        batches = Keystream(keys("sampling")).poisson_batches(patients, steps_per_epoch(patients, self._training))
        rates = self._training.rates(epoch, len(batches)).tolist()
        # An empty batch is still a step, of noise alone.
        for step, batch in enumerate(batches):
            stop_if_cancelled()
            counts = records[batch]
            rows = np.arange(counts.sum()) + np.repeat(ends[batch] - counts.cumsum(), counts)
            clipped, loss = steps.clipped_sum(rows, counts, norm)
            gradient = noised(clipped, mechanism.noise_multiplier * norm, partial(keys, step))
            # This is the expected size of a batch. Its true size would tell who is in it.
            gradient /= patients * mechanism.sample_rate
            steps.move(gradient, rates[step])
            total += loss
        drawn = sum(map(len, batches))
        return total / drawn if drawn else np.nan

    def weights(self) -> State:
        return self._trainer.weights()

    def optimiser(self) -> State:
        return self._trainer.optimiser()
