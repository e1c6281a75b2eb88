"""DP-SGD (Abadi et al. 2016) through Opacus, one trial after another. Patients are sampled and clipped, not records."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.models.imaging.device import seeded
from fedstudy.models.imaging.image_trainer import shown
from fedstudy.models.neural.loss import row_losses
from fedstudy.models.neural.module_trainer import Learner, Learners, mixing_layers
from fedstudy.models.neural.network import Network, Start, records_by_patient
from fedstudy.preprocess.pipeline import Inputs
from fedstudy.privacy.budget import DifferentialPrivacy, steps_per_epoch, using_opacus
from fedstudy.privacy.keystream import Keystream

with using_opacus():
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer
    from opacus.validators import ModuleValidator

# One trial's secret key for a purpose.
Keys = Callable[..., bytes]
Show = Callable[[Ints], Tensor]


@contextmanager
def _one_core() -> Iterator[None]:
    """Small steps gain little from threads, and their rounding must not depend on the number of cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _KeyedOptimizer(DPOptimizer):  # type: ignore[misc]
    """Opacus would draw the noise from torch's Mersenne Twister, whose seed has 32 bits."""

    keys: Keys  # of the coming step

    def add_noise(self) -> None:
        # Added in float64 and then rounded, so that the last bits do not show which sums the noise can reach.
        clipped = torch.cat([parameter.summed_grad.flatten() for parameter in self.params]).double().numpy()
        scale = self.noise_multiplier * self.max_grad_norm
        # The same noise on another sum, or at another scale, could be subtracted away. So both are in its key, and
        # it is drawn afresh after any change to the arithmetic: another device, processor or library.
        stream = Keystream(self.keys("noise", scale, hashlib.sha256(clipped.data).hexdigest()))
        noised = torch.from_numpy(clipped + scale * stream.normal(len(clipped)))
        sizes = [parameter.numel() for parameter in self.params]
        for parameter, part in zip(self.params, torch.split(noised, sizes), strict=True):
            parameter.grad = part.view_as(parameter).to(parameter)


class _PrivateLearner:
    """One trial at one site. A patient's gradient is the mean of their records', so each patient weighs the same."""

    def __init__(self, learner: Learner, start: Start, dp: DifferentialPrivacy, records: Ints) -> None:
        if mixing := mixing_layers(learner.module):
            raise ValueError(f"Differential privacy cannot cover the layers {mixing}")
        ModuleValidator.validate(learner.module, strict=True)
        self._learner, self._training = learner, start.training
        self._records, self._first_rows = records, records.cumsum() - records  # by patient
        mechanism = dp.mechanism(len(records), start.training)
        self._module: nn.Module = GradSampleModule(learner.module, loss_reduction="sum")
        self._optimiser = _KeyedOptimizer(
            learner.torch_optimiser,
            noise_multiplier=mechanism.noise_multiplier,
            max_grad_norm=dp.max_grad_norm,
            # The batch's true size would tell who is in it.
            expected_batch_size=len(records) * mechanism.sample_rate,
        )

    def epoch(self, show: Show, labels: Tensor, weights: Tensor, rate: float, keys: Keys) -> float:
        """The mean loss of the patients that were drawn."""
        patients, total = len(self._records), 0.0
        batches = Keystream(keys("sampling")).poisson_batches(patients, steps_per_epoch(patients, self._training))
        for step, batch in enumerate(batches):
            self._optimiser.zero_grad(set_to_none=True)
            total += self._find_gradients(batch, show, labels, weights)
            self._optimiser.keys = partial(keys, step)
            # An empty batch is still a step, of noise alone.
            self._optimiser.pre_step()
            # FedProx's and SCAFFOLD's terms come from noised weights, so they are added after clipping.
            self._learner.move(rate)
        drawn = sum(map(len, batches))
        return total / drawn if drawn else np.nan

    def _find_gradients(self, batch: Ints, show: Show, labels: Tensor, weights: Tensor) -> float:
        """Leaves one gradient for each patient of the batch, for Opacus to clip. Returns the sum of their losses."""
        records, parameters, total = self._records[batch], self._optimiser.params, 0.0
        owners = np.repeat(np.arange(len(batch)), records)
        rows = np.arange(len(owners)) + (self._first_rows[batch] - (records.cumsum() - records))[owners]
        shares = weights[rows] / torch.from_numpy(records[owners])
        # On the CPU, where sums by index are always taken in the same order.
        gradients = [torch.zeros(len(batch), *parameter.shape) for parameter in parameters]
        # One patient can have thousands of records, and each record's gradient is as large as the model.
        at_once = 2 * self._training.batch_size
        for piece in (slice(first, first + at_once) for first in range(0, len(rows), at_once)):
            stop_if_cancelled()
            logits = self._module(show(rows[piece])).cpu()
            loss = (row_losses(logits, labels[rows[piece]], self._training) * shares[piece]).sum()
            torch.autograd.backward(loss)
            total += loss.item()
            for parameter, gradient in zip(parameters, gradients, strict=True):
                gradient.index_add_(0, torch.from_numpy(owners[piece]), parameter.grad_sample.to(gradient))
                parameter.grad_sample = None
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad_sample = gradient
        return total


class PrivateTrainer(Learners):
    """It is given no generator: the guarantee rests on the patients that it draws for itself."""

    def __init__(self, network: Network, start: Start, dp: DifferentialPrivacy, keys: Sequence[Keys]) -> None:
        super().__init__(network, start)
        self._start, self._dp, self._keys = start, dp, keys
        self._private: dict[int, _PrivateLearner] = {}
        self._epochs: list[int] = []

    def epoch(self, inputs: Inputs, class_weights: Floats, epoch: int, active: Mask) -> Floats:
        """Each active trial's mean loss on the way, NaN for the others."""
        training, losses = self._start.training, np.full(len(active), np.nan)
        if not max(self._epochs, default=-1) < epoch < training.epochs:
            raise ValueError(f"The privacy budget does not cover epoch {epoch}")
        self._epochs.append(epoch)
        with nullcontext() if inputs.pixels else _one_core(), using_opacus():
            for trial in np.flatnonzero(inputs.sizes * active).tolist():
                if trial not in self._private:
                    self._private[trial] = _PrivateLearner(
                        self._learners[trial], self._start, self._dp, records_by_patient(inputs, trial)
                    )
                labels, keys = inputs.labels[trial, : inputs.sizes[trial]], partial(self._keys[trial], self._epochs)
                # Draws go by place in the batch. Were they known, one patient would change the others' parts.
                rng = np.random.default_rng(int.from_bytes(keys("augment")))
                with seeded(int(rng.integers(2**63))):
                    losses[trial] = self._private[trial].epoch(
                        self._shown(inputs, trial, rng),
                        torch.from_numpy(labels),
                        torch.from_numpy(class_weights[trial, labels]).float(),
                        training.rate(epoch),
                        keys,
                    )
        return losses

    def _shown(self, inputs: Inputs, trial: int, rng: np.random.Generator) -> Show:
        if inputs.pixels:
            return shown(self._learners[trial].module, inputs.pixels[trial], self._start.training, rng)
        return lambda rows: torch.from_numpy(inputs.features[trial, rows])
