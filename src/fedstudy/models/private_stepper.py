"""DP-SGD (Abadi et al. 2016) through Opacus, one trial after another."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fedstudy.data.records import Floats, Ints, Mask
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.models.device import seeded
from fedstudy.models.image_stepper import shown
from fedstudy.models.keystream import Keystream
from fedstudy.models.loss import row_losses
from fedstudy.models.module_stepper import Learner, Learners, mixing_layers
from fedstudy.models.network import Network, Start
from fedstudy.models.privacy import DifferentialPrivacy, steps_per_epoch, using_opacus
from fedstudy.preprocess.pipeline import Inputs

with using_opacus():
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer
    from opacus.validators import ModuleValidator

# One trial's secret key for a purpose.
Keys = Callable[..., bytes]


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

    stream: Keystream

    def add_noise(self) -> None:
        sizes = [parameter.numel() for parameter in self.params]
        noise = torch.from_numpy(self.stream.normal(sum(sizes)) * (self.noise_multiplier * self.max_grad_norm))
        for parameter, part in zip(self.params, torch.split(noise, sizes), strict=True):
            # Added in float64 and then rounded, so that the last bits do not show which sums the noise can reach.
            noised = parameter.summed_grad.cpu().double() + part.view_as(parameter)
            parameter.grad = noised.to(parameter)


class _PrivateLearner:
    """One trial at one site."""

    def __init__(self, learner: Learner, start: Start, dp: DifferentialPrivacy, rows: int) -> None:
        if mixing := mixing_layers(learner.module):
            raise ValueError(f"Differential privacy cannot cover the layers {mixing}")
        ModuleValidator.validate(learner.module, strict=True)
        self._learner, self._training = learner, start.training
        mechanism = dp.mechanism(rows, start.training)
        self._module: nn.Module = GradSampleModule(learner.module, loss_reduction="sum")
        self._optimiser = _KeyedOptimizer(
            learner.torch_optimiser,
            noise_multiplier=mechanism.noise_multiplier,
            max_grad_norm=dp.max_grad_norm,
            # The batch's true size would tell who is in it.
            expected_batch_size=rows * mechanism.sample_rate,
        )

    def epoch(self, show: Callable[[Ints], Tensor], labels: Tensor, weights: Tensor, rate: float, keys: Keys) -> float:
        """The mean loss of the rows that were drawn."""
        batches = Keystream(keys("sampling")).poisson_batches(len(labels), steps_per_epoch(len(labels), self._training))
        self._optimiser.stream = Keystream(keys("noise"))
        total = 0.0
        for rows in batches:
            stop_if_cancelled()
            self._optimiser.zero_grad(set_to_none=True)
            if len(rows):
                logits = self._module(show(rows)).cpu()
                loss = (row_losses(logits, labels[rows], self._training) * weights[rows]).sum()
                torch.autograd.backward(loss)
                total += loss.item()
            else:
                # It is still a step, of noise alone. Not every layer can be run on no rows.
                for parameter in self._optimiser.params:
                    parameter.grad_sample = parameter.new_zeros(0, *parameter.shape)
            self._optimiser.pre_step()
            # FedProx's and SCAFFOLD's terms come from noised weights, so they are added after clipping.
            self._learner.move(rate)
        drawn = sum(map(len, batches))
        return total / drawn if drawn else np.nan


class PrivateStepper(Learners):
    """It is given no generator: the guarantee rests on the rows that it draws for itself."""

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
                rows = int(inputs.sizes[trial])
                if trial not in self._private:
                    self._private[trial] = _PrivateLearner(self._learners[trial], self._start, self._dp, rows)
                labels, keys = inputs.labels[trial, :rows], partial(self._keys[trial], self._epochs)
                # Draws go by a record's place in its batch. Were they known, one record would change the others' parts.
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

    def _shown(self, inputs: Inputs, trial: int, rng: np.random.Generator) -> Callable[[Ints], Tensor]:
        if inputs.pixels:
            return shown(self._learners[trial].module, inputs.pixels[trial], self._start.training, rng)
        return lambda rows: torch.from_numpy(inputs.features[trial, rows])
