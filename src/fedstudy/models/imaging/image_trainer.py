"""Trains image networks with autograd, one trial after another. Only one batch of images is ever in memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedstudy.arrays import Floats, Ints, Mask, State, pick, stack
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.models.imaging.device import device_for, seeded
from fedstudy.models.imaging.feed import blank, blank_columns, fed
from fedstudy.models.imaging.image_module import BatchNorm, Buildable
from fedstudy.models.imaging.image_scoring import embeddings
from fedstudy.models.imaging.mean_pooling import of_drawn_images, through_backbone
from fedstudy.models.imaging.torch_losses import row_losses, target_losses
from fedstudy.models.losses.loss import STEEPEST
from fedstudy.models.neural.network import Start
from fedstudy.models.neural.private_trainer import PrivateSteps
from fedstudy.preprocess.inputs import Inputs

_OPTIMISERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
_MOMENTUM = 0.1  # torch's default for BatchNorm


class _Learner:
    """One trial's module and optimiser."""

    def __init__(self, network: Buildable, start: Start, trial: int, where: torch.device) -> None:
        self.module = module = network.learner(pick(start.weights, trial), start.freeze)
        self._training, self._pull, self._trial = start.training, start.pull, trial
        self._cached = _is_cached(network, start)
        module.place(where, _is_mixed(network, start))
        self.trained = {name: own for name, own in module.named_parameters() if own.requires_grad}
        self._anchors = {name: own.detach().clone() for name, own in self.trained.items() if start.pull}
        offsets = pick(start.offset or {}, trial)
        self._offsets = {
            name: torch.tensor(offsets[name]).to(own) for name, own in self.trained.items() if name in offsets
        }
        self._stepped = {name: self._in_memory_order(own) for name, own in self.trained.items()}
        self._optimiser = _OPTIMISERS[start.training.optimizer](
            self._stepped.values(), weight_decay=start.training.decay, fused=True
        )
        for key, array in pick(start.optimiser or {}, trial).items():
            slot, name = key.split("/", 1)
            stepped = self._stepped[name]
            self._optimiser.state[stepped][slot] = torch.tensor(array, device=stepped.device)

    def _in_memory_order(self, tensor: Tensor) -> Tensor:
        """Returns a view whose axes are in the order of the memory. The fused optimiser would copy any other."""
        channels_last = self.module.layout != torch.contiguous_format
        return tensor.detach().movedim(1, -1) if channels_last and tensor.dim() > 3 else tensor

    def losses(self, inputs: Inputs, class_weights: Floats, rng: np.random.Generator) -> Callable[..., Tensor]:
        """Returns a function from some rows to their weighted losses, divided by `among`, for autograd to follow."""
        assert inputs.pixels is not None
        module, training, trial, pixels = self.module, self._training, self._trial, inputs.pixels[self._trial]
        augmenting = (training.augment, rng) if training.augments and training.augment else None
        cached = embeddings(module, pixels) if self._cached else None
        if pixels.are_bags and not cached:
            cached = of_drawn_images(pixels, through_backbone(module, pixels, augmenting), training.drawn, rng)

        def of(rows: Ints, among: int = 1) -> Tensor:
            shown = cached(rows) if cached else fed(module, pixels.batch(rows), pixels.settings, augmenting)
            logits = module(shown, torch.from_numpy(inputs.features[trial, rows]))
            if inputs.targets:
                return target_losses(logits, inputs.targets.pick(trial).pick(rows), module.baseline) / among
            labels = inputs.labels[trial, rows]
            weights = torch.tensor(class_weights[trial, labels]).to(logits) / among
            return row_losses(logits, torch.tensor(labels, device=logits.device), training) * weights

        return of

    def rehearse(self) -> float:
        """Takes a step on blank images, which spoils the weights. Returns a number that rests on all of it."""
        images = blank(self.module, self._training.augment if self._training.augments else None)
        torch.autograd.backward(self.module(images, blank_columns(self.module)).logsumexp(1).sum())
        self.move(self._training.learning_rate)
        return float(sum(parameter.detach().sum() for parameter in self.trained.values()))

    def move(self, rate: float) -> None:
        """Takes a step by the parameters' gradients, after adding FedProx's and SCAFFOLD's terms to them."""
        for name, parameter in self.trained.items():
            gradient, parameter.grad = parameter.grad, None
            if gradient is not None and self._pull:
                gradient += self._pull * (parameter.detach() - self._anchors[name])
            if gradient is not None and name in self._offsets:
                gradient += self._offsets[name]
            self._stepped[name].grad = None if gradient is None else self._in_memory_order(gradient)
        self._optimiser.param_groups[0]["lr"] = rate
        self._optimiser.step()
        self._optimiser.zero_grad()

    def optimiser(self) -> State:
        return {
            f"{slot}/{name}": _array(value)
            for name, stepped in self._stepped.items()
            for slot, value in self._optimiser.state[stepped].items()
        }


class ImageTrainer:
    def __init__(self, network: Buildable, start: Start) -> None:
        sides, self._training = start.weights["width"], start.training
        kind = network.model_dump_json(), int(sides[0]), start.training.digest(), start.freeze
        where = device_for(
            "training", kind, lambda on: _Learner(network, start, 0, on).rehearse(), _is_mixed(network, start)
        )
        self._learners = [_Learner(network, start, trial, where) for trial in range(len(sides))]
        self._batch_size, self._plain_steps = start.training.batch_size, start.training.optimizer == "sgd"

    def epoch(
        self, inputs: Inputs, class_weights: Floats, epoch: int, rngs: Sequence[np.random.Generator], active: Mask
    ) -> Floats:
        means = np.full(len(active), np.nan)
        for trial in np.flatnonzero(inputs.sizes * active).tolist():
            learner, rng, size = self._learners[trial], rngs[trial], int(inputs.sizes[trial])
            order, losses_of, total = rng.permutation(size), learner.losses(inputs, class_weights, rng), 0.0
            norms = [one for one in learner.module.modules() if isinstance(one, BatchNorm) and one.training]
            with seeded(int(rng.integers(2**63))):
                # The batches are even, since BatchNorm on a last two or three images would undo much of an epoch.
                batches = np.array_split(order, -(-size // self._batch_size))
                for rows, rate in zip(batches, self._training.rates(epoch, len(batches)).tolist(), strict=True):
                    stop_if_cancelled()
                    _forget_the_start(norms)
                    with _bearing_single_values(norms if len(rows) == 1 else []):
                        loss = losses_of(rows, among=len(rows)).sum()
                    torch.autograd.backward(loss)
                    if inputs.targets and self._plain_steps:
                        nn.utils.clip_grad_norm_(learner.trained.values(), STEEPEST)
                    learner.move(rate)
                    total += loss.item() * len(rows)
            means[trial] = total / size
        return means

    @contextmanager
    def private_steps(
        self, inputs: Inputs, class_weights: Floats, epoch: int, trial: int, rng: np.random.Generator
    ) -> Iterator[PrivateSteps]:
        from fedstudy.models.imaging.patient_clipping import by_record, clipped_one_by_one, clipped_sum, require_apart

        learner = self._learners[trial]
        parameters = list(learner.trained.values())

        def step(gradient: NDArray[np.float32], rate: float) -> None:
            parts = torch.split(torch.from_numpy(gradient), [parameter.numel() for parameter in parameters])
            for parameter, part in zip(parameters, parts, strict=True):
                parameter.grad = torch.empty_like(parameter).copy_(part.view(parameter.shape))
            learner.move(rate)

        require_apart(learner.module)
        only_head = learner.module.backbone_fixed
        clipped = clipped_sum if only_head else clipped_one_by_one
        with seeded(int(rng.integers(2**63))), by_record(learner.module) if only_head else nullcontext():
            losses_of = learner.losses(inputs, class_weights, rng)
            yield PrivateSteps(partial(clipped, parameters, losses_of, 2 * self._batch_size), step)

    def weights(self) -> State:
        states = [learner.module.state_dict() for learner in self._learners]
        return stack([{name: _array(tensor) for name, tensor in state.items()} for state in states])

    def optimiser(self) -> State:
        states = [learner.optimiser() for learner in self._learners]
        # A trial that has not stepped yet has no state, which is the same as zeros.
        zeros = {name: np.zeros_like(array) for name, array in max(states, key=len).items()}
        return stack([zeros | state for state in states])


def _is_cached(network: Buildable, start: Start) -> bool:
    """Returns whether each image need pass through the backbone only once."""
    return network.is_fixed(start.freeze) and not start.training.augments


def _is_mixed(network: Buildable, start: Start) -> bool:
    """Returns whether it may train in bfloat16. Cached embeddings are also scored, so they are in float32."""
    return start.training.precision != "float32" and not _is_cached(network, start)


def _array(tensor: Tensor) -> NDArray[Any]:
    return tensor.cpu().contiguous().numpy()


def _forget_the_start(layers: list[BatchNorm]) -> None:
    """Makes running statistics begin as a plain mean. Otherwise their first values would last for dozens of steps."""
    if layers and layers[0].num_batches_tracked is not None:
        momentum = max(_MOMENTUM, 1 / (int(layers[0].num_batches_tracked) + 1))
        for layer in layers:
            layer.momentum = momentum


@contextmanager
def _bearing_single_values(layers: list[BatchNorm]) -> Iterator[None]:
    """Makes a BatchNorm use its running statistics when one small image leaves it a single value for each channel."""

    def choose(layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        layer.training = given[0].numel() > given[0].shape[1]

    hooks = [layer.register_forward_pre_hook(choose) for layer in layers]
    try:
        yield
    finally:
        for layer, hook in zip(layers, hooks, strict=True):
            hook.remove()
            layer.training = True
