"""Steps any module with autograd and torch's own optimisers, one trial after another."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedstudy.arrays import State, pick, stack
from fedstudy.models.imaging.image_module import ImageModule
from fedstudy.models.neural.loss import row_losses
from fedstudy.models.neural.network import Network, Start

_OPTIMISERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
}


def built(network: Network, weights: State, freeze: int = 0) -> nn.Module:
    """With one trial's weights, and its first stages frozen."""
    module = network.module(weights)
    module.load_state_dict({name: torch.tensor(array) for name, array in weights.items()}, assign=True)
    network.fix(module, freeze)
    return module


def mixing_layers(module: nn.Module) -> list[str]:
    """Those that take statistics over a batch. Opacus's validator overlooks the ones without trained parameters."""
    return [
        name
        for name, layer in module.named_modules()
        if (isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None))
        or (layer.training and getattr(layer, "track_running_stats", False))
    ]


def _as_it_lies(tensor: Tensor, channels_last: bool) -> Tensor:
    """The same memory, with its axes in that order. The fused optimiser would copy any other at every step."""
    return tensor.detach().movedim(1, -1) if channels_last and tensor.dim() > 3 else tensor


def _array(tensor: Tensor) -> NDArray[Any]:
    return tensor.cpu().contiguous().numpy()


class Learner:
    """One trial's module and optimiser."""

    def __init__(self, network: Network, start: Start, trial: int) -> None:
        self.module, self._start = built(network, pick(start.weights, trial), start.freeze), start
        large, self._channels_last = isinstance(self.module, ImageModule), False
        if isinstance(self.module, ImageModule):
            # Cached embeddings are also scored, so they are in float32.
            cached = self.module.backbone_fixed and not start.training.augments
            self.module.place(mixed=start.training.precision != "float32" and not cached)
            self._channels_last = self.module.layout != torch.contiguous_format
        self._trained: dict[str, nn.Parameter] = {
            name: parameter for name, parameter in self.module.named_parameters() if parameter.requires_grad
        }
        self._anchors = [parameter.detach().clone() for parameter in self._trained.values() if start.pull]
        offsets = pick(start.offset or {}, trial)
        self._offset = {
            name: torch.tensor(offsets[name]).to(own) for name, own in self._trained.items() if name in offsets
        }
        self._stepped = {name: _as_it_lies(own, self._channels_last) for name, own in self._trained.items()}
        self.torch_optimiser = _OPTIMISERS[start.training.optimizer](
            self._stepped.values(),
            lr=start.training.learning_rate,
            weight_decay=start.training.decay,
            fused=large or None,
        )
        for key, array in pick(start.optimiser or {}, trial).items():
            slot, name = key.split("/", 1)
            stepped = self._stepped[name]
            self.torch_optimiser.state[stepped][slot] = torch.tensor(array, device=stepped.device)

    def step(self, features: Tensor, labels: Tensor, shares: Tensor, rate: float) -> Tensor:
        self.module.zero_grad()
        logits: Tensor = self.module(features)
        torch.autograd.backward((row_losses(logits, labels, self._start.training) * shares).sum())
        self.move(rate)
        return logits.detach()

    def move(self, rate: float) -> None:
        """By the gradients as they stand, and their corrections."""
        if self._start.pull:
            for parameter, anchor in zip(self._trained.values(), self._anchors, strict=True):
                if parameter.grad is not None:
                    parameter.grad += self._start.pull * (parameter.detach() - anchor)
        for name, parameter in self._trained.items():
            if name in self._offset and parameter.grad is not None:
                parameter.grad += self._offset[name]
            self._stepped[name].grad = (
                None if parameter.grad is None else _as_it_lies(parameter.grad, self._channels_last)
            )
        self.torch_optimiser.param_groups[0]["lr"] = rate
        self.torch_optimiser.step()

    def optimiser(self) -> State:
        return {
            f"{slot}/{name}": _array(value)
            for name, stepped in self._stepped.items()
            for slot, value in self.torch_optimiser.state[stepped].items()
        }


class Learners:
    def __init__(self, network: Network, start: Start) -> None:
        trials = len(next(iter(start.weights.values())))
        self._learners = [Learner(network, start, trial) for trial in range(trials)]

    def weights(self) -> State:
        states = [learner.module.state_dict() for learner in self._learners]
        return stack([{name: _array(tensor) for name, tensor in state.items()} for state in states])

    def optimiser(self) -> State:
        states = [learner.optimiser() for learner in self._learners]
        # A trial that has not stepped yet has no state, which is the same as zeros.
        zeros = {name: np.zeros_like(array) for name, array in max(states, key=len).items()}
        return stack([zeros | state for state in states])
