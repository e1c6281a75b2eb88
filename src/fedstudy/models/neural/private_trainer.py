"""DP-SGD (Abadi et al. 2016), in which patients are sampled and clipped, and not records.

A network's own trainer clips and moves. The sampling and the noise are here, and are the same for every network.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask, State, ratio
from fedstudy.cores import side_by_side
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.models.neural.network import Trainer
from fedstudy.models.training import Training
from fedstudy.preprocess.inputs import Inputs
from fedstudy.privacy.budget import DifferentialPrivacy, steps_per_epoch
from fedstudy.privacy.keystream import poisson_draws, uniforms

Keys = Callable[..., bytes]  # gives one trial's secret key for a purpose

# The trials that step together have at most this many parameters and patients in all. No number depends on who does.
_PARAMETERS, _PATIENTS = 20_000, 500_000
_HEAVY = 100_000  # parameters times patients in a step, from which little of it is spent under Python's lock


class PrivateSteps(NamedTuple):
    """The two halves of a step in one trial's epoch. A gradient is one vector of all the parameters that train."""

    # Takes a batch's rows, how many of them each patient in turn has, and the norm to clip to. Returns the sums of the
    # patients' clipped gradients and of their losses. Each is the mean over a patient's rows, so patients weigh alike.
    clipped_sum: Callable[[Ints, Ints, float], tuple[Floats, float]]
    # Moves the parameters by a noised gradient, at a rate. FedProx's and SCAFFOLD's terms are added here, after the
    # clipping, since they come from noised weights.
    move: Callable[[NDArray[np.float32], float], None]


class JointSteps(NamedTuple):
    """The same for several trials, which are the first axis of sums, losses and gradients."""

    # The trials' batches follow one another. The third argument is the number of patients in each.
    clipped_sums: Callable[[Ints, Ints, Ints, float], tuple[Floats, Floats]]
    move: Callable[[NDArray[np.float32], float], None]

    @classmethod
    def of_one(cls, steps: PrivateSteps) -> "JointSteps":
        def clipped_sums(rows: Ints, records: Ints, drawn: Ints, norm: float) -> tuple[Floats, Floats]:
            clipped, loss = steps.clipped_sum(rows, records, norm)
            return clipped[None], np.array([loss])

        return cls(clipped_sums, lambda gradients, rate: steps.move(gradients[0], rate))


@runtime_checkable
class ClippingTrainer(Trainer, Protocol):
    def private_steps(
        self, inputs: Inputs, class_weights: Floats, epoch: int, trial: int, rng: np.random.Generator
    ) -> AbstractContextManager[PrivateSteps]:
        """Prepares one trial for an epoch. `rng` is secret, and is for augmentation and dropout."""


@runtime_checkable
class JointlyClippingTrainer(Trainer, Protocol):
    """Trains networks whose steps take less time than Python's calls, so that several trials share each call."""

    parameters: int

    def joint_steps(self, inputs: Inputs, class_weights: Floats, trials: Ints) -> JointSteps:
        """Prepares some trials for an epoch. Other trials may train on other threads."""


def noised(clipped: Floats, scale: float, step: int, secrets: Sequence[HMAC]) -> NDArray[np.float32]:
    """Returns each trial's sum of clipped gradients plus normal noise whose standard deviation is `scale`."""
    from fedstudy.models.neural.kernels.normal_quantiles import normal_quantiles

    # The same noise on another sum, or at another scale, could be subtracted away. So both are in its key, and it is
    # drawn afresh after any change to the arithmetic: another device, processor or library.
    keys, heading = [], struct.pack("<qd", step, scale)
    for secret, summed in zip(secrets, clipped.view(np.uint8), strict=True):
        key = secret.copy()
        key.update(heading)
        key.update(summed.data)
        keys.append(key.finalize())
    noise = normal_quantiles(uniforms(keys, clipped.shape[1]))
    noise *= scale
    # Added in float64 and then rounded, so that the last bits do not show which sums the noise can reach.
    return np.add(clipped, noise, out=noise).astype(np.float32)


class PrivateTrainer:
    """It takes no generator, as the guarantee rests on the batches that it draws."""

    def __init__(self, trainer: Trainer, training: Training, dp: DifferentialPrivacy, keys: Sequence[Keys]) -> None:
        if not isinstance(trainer, JointlyClippingTrainer | ClippingTrainer):
            raise TypeError("Differential privacy needs a trainer that clips each patient's gradient")
        self._trainer, self._training, self._dp, self._keys = trainer, training, dp, keys
        self._epochs: list[int] = []

    def epoch(self, inputs: Inputs, class_weights: Floats, epoch: int, active: Mask) -> Floats:
        """Returns the mean loss of the patients that each active trial drew, and NaN for the other trials."""
        if not max(self._epochs, default=-1) < epoch < self._training.epochs:
            raise ValueError(f"The privacy budget does not cover epoch {epoch}")
        self._epochs.append(epoch)
        trainer, losses = self._trainer, np.full(len(active), np.nan)
        trials = np.flatnonzero(inputs.sizes * active).tolist()
        if isinstance(trainer, JointlyClippingTrainer):

            def together(some: list[int]) -> None:
                losses[some] = self._take(trainer.joint_steps(inputs, class_weights, np.array(some)), inputs, some)

            heavy = trainer.parameters * min(self._training.batch_size, inputs.sizes.max()) > _HEAVY
            side_by_side(together, _groups(inputs, trials, 1 if heavy else _PARAMETERS // trainer.parameters), heavy)
            return losses
        for trial in trials:
            # These draws go by place in the batch. If they were known, one patient would change the others' parts.
            rng = np.random.default_rng(int.from_bytes(self._keys[trial](self._epochs, "augment")))
            with trainer.private_steps(inputs, class_weights, epoch, trial, rng) as steps:
                losses[[trial]] = self._take(JointSteps.of_one(steps), inputs, [trial])
        return losses

    def _take(self, steps: JointSteps, inputs: Inputs, trials: list[int]) -> Floats:
        """Takes the latest epoch's steps in trials that have as many patients. Returns their mean losses."""
        records, norm = np.stack([inputs.records[trial] for trial in trials]), self._dp.max_grad_norm
        patients, keys = records.shape[1], [partial(self._keys[trial], self._epochs) for trial in trials]
        mechanism, secrets = (
            self._dp.mechanism(patients, self._training),
            [HMAC(key("noise"), SHA256()) for key in keys],
        )
        draws = poisson_draws([key("sampling") for key in keys], patients, steps_per_epoch(patients, self._training))
        counts, ends = records[draws.trials, draws.patients], records.cumsum(axis=1)[draws.trials, draws.patients]
        rows = np.arange(counts.sum()) + np.repeat(ends - counts.cumsum(), counts)
        patient_edges = np.append(0, draws.counts.sum(axis=1).cumsum())
        row_edges, total = np.append(0, counts.cumsum())[patient_edges], np.zeros(len(trials))
        # An empty batch is still a step, of noise alone.
        for step, rate in enumerate(self._training.rates(self._epochs[-1], len(draws.counts)).tolist()):
            stop_if_cancelled()
            batch = rows[row_edges[step] : row_edges[step + 1]], counts[patient_edges[step] : patient_edges[step + 1]]
            clipped, losses = steps.clipped_sums(*batch, draws.counts[step], norm)
            gradients = noised(clipped, mechanism.noise_multiplier * norm, step, secrets)
            # This is the expected size of a batch. Its true size would tell who is in it.
            gradients /= patients * mechanism.sample_rate
            steps.move(gradients, rate)
            total += losses
        return ratio(total, draws.counts.sum(axis=0))

    def weights(self) -> State:
        return self._trainer.weights()

    def optimiser(self) -> State:
        return self._trainer.optimiser()


def _groups(inputs: Inputs, trials: list[int], most: int) -> list[list[int]]:
    """Cuts the trials into groups of up to `most` that have as many patients, and so the same steps and noise scale."""
    alike, groups = defaultdict[int, list[int]](list), []
    for trial in trials:
        alike[len(inputs.records[trial])].append(trial)
    for patients, own in alike.items():
        size = max(min(most, _PATIENTS // patients), 1)
        groups += [own[first : first + size] for first in range(0, len(own), size)]
    return groups
