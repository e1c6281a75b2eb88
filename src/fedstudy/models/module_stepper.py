"""Steps any module with autograd and torch's own optimisers, one trial after another."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedstudy.federation.wire import State, pick, stack
from fedstudy.models.loss import row_losses
from fedstudy.models.network import Minibatch, Network, Start

_OPTIMISERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
}


def built(network: Network, weights: State, freeze: int = 0) -> nn.Module:
    """With one trial's weights, and its first stages frozen."""
    module = network.module(weights)
    module.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    for stage in network.stages()[: max(freeze, network.frozen())]:
        # In evaluation mode, BatchNorm's running statistics stay as they are too.
        module.get_submodule(stage).requires_grad_(False).eval()
    return module


def mixing_layers(module: nn.Module) -> list[str]:
    """Those that take statistics over a batch. Opacus's validator overlooks the ones without trained parameters."""
    return [
        name
        for name, layer in module.named_modules()
        if (isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None))
        or (layer.training and getattr(layer, "track_running_stats", False))
    ]


class Learner:
    """One trial's module and optimiser."""

    def __init__(self, network: Network, start: Start, trial: int) -> None:
        self.module, self._start = built(network, pick(start.weights, trial), start.freeze), start
        self._trained: dict[str, nn.Parameter] = {
            name: parameter for name, parameter in self.module.named_parameters() if parameter.requires_grad
        }
        self._anchors = [parameter.detach().clone() for parameter in self._trained.values() if start.correction]
        self._offset = {name: torch.tensor(array).float() for name, array in pick(start.offset or {}, trial).items()}
        self.torch_optimiser = _OPTIMISERS[start.training.optimizer](
            self._trained.values(), lr=start.training.learning_rate, weight_decay=start.training.decay
        )
        for key, array in pick(start.optimiser or {}, trial).items():
            slot, name = key.split("/", 1)
            self.torch_optimiser.state[self._trained[name]][slot] = torch.tensor(array)

    def step(self, features: Tensor, labels: Tensor, shares: Tensor, rate: float) -> Tensor:
        self.torch_optimiser.zero_grad()
        logits: Tensor = self.module(features)
        torch.autograd.backward((row_losses(logits, labels, self._start.training) * shares).sum())
        self.move(rate)
        return logits.detach()

    def move(self, rate: float) -> None:
        """By the gradients as they stand, and their corrections."""
        if self._start.correction:
            for parameter, anchor in zip(self._trained.values(), self._anchors, strict=True):
                assert parameter.grad is not None
                parameter.grad += self._start.correction(parameter.detach() - anchor)
        for name, parameter in self._trained.items():
            if name in self._offset and parameter.grad is not None:
                parameter.grad += self._offset[name]
        self.torch_optimiser.param_groups[0]["lr"] = rate
        self.torch_optimiser.step()

    def optimiser(self) -> State:
        return {
            f"{slot}/{name}": value.numpy().copy()
            for name, parameter in self._trained.items()
            for slot, value in self.torch_optimiser.state[parameter].items()
        }


class Learners:
    def __init__(self, network: Network, start: Start) -> None:
        trials = len(next(iter(start.weights.values())))
        self._learners = [Learner(network, start, trial) for trial in range(trials)]

    def weights(self) -> State:
        states = [learner.module.state_dict() for learner in self._learners]
        return stack([{name: tensor.numpy() for name, tensor in state.items()} for state in states])

    def optimiser(self) -> State:
        states = [learner.optimiser() for learner in self._learners]
        # A trial that has not stepped yet has no state, which is the same as zeros.
        zeros = {name: np.zeros_like(array) for name, array in max(states, key=len).items()}
        return stack([zeros | state for state in states])


class ModuleStepper(Learners):
    def step(self, batch: Minibatch, rate: float) -> Tensor:
        stepped = {
            trial: learner.step(
                batch.features[trial, :size], batch.labels[trial, :size], batch.shares[trial, :size], rate
            )
            for trial, (learner, size) in enumerate(zip(self._learners, batch.sizes, strict=True))
            if size
        }
        logits = torch.zeros(*batch.labels.shape, next(iter(stepped.values())).shape[-1])
        for trial, outputs in stepped.items():
            logits[trial, : len(outputs)] = outputs
        return logits
