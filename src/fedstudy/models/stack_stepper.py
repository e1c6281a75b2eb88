"""Steps a whole stack of small perceptrons as one computation.

At these sizes a call costs more than its arithmetic, so the backward pass and the optimiser are written
out, on one [trial, parameter] matrix. Activations are [trial, unit, row], the fastest layout for `bmm`.
"""

import numpy as np
import torch
from torch import Tensor

from fedstudy.data.records import Mask
from fedstudy.federation.wire import State
from fedstudy.models.loss import slopes
from fedstudy.models.network import Minibatch, Start

_BETAS, _EPSILON = np.array([0.9, 0.999]), 1e-8  # torch.optim.Adam's defaults


class StackStepper:
    def __init__(self, layers: list[str], start: Start) -> None:
        self._start = start
        arrays = {name: start.weights[name] for layer in layers for name in (f"{layer}.weight", f"{layer}.bias")}
        sizes = [array[0].size for array in arrays.values()]
        flat = torch.from_numpy(np.hstack([array.reshape(len(array), -1) for array in arrays.values()]))
        self._views = {
            name: part.view(array.shape)
            for (name, array), part in zip(arrays.items(), torch.split(flat, sizes, 1), strict=True)
        }
        self._layers = [(self._views[f"{layer}.weight"], self._views[f"{layer}.bias"][..., None]) for layer in layers]
        self._trained = flat[:, sum(sizes[: 2 * start.freeze]) :]
        self._anchor = self._trained.clone()
        offsets = [start.offset[name].reshape(len(flat), -1) for name in arrays] if start.offset else []
        self._offset = torch.from_numpy(np.hstack(offsets[2 * start.freeze :])).float() if offsets else None
        earlier = start.optimiser or {
            "moments": np.zeros((len(flat), 2, self._trained.shape[1]), dtype=np.float32),
            "steps": np.zeros(len(flat)),
        }
        self._mean, self._square = (torch.tensor(earlier["moments"][:, at]).contiguous() for at in (0, 1))
        self._steps = earlier["steps"].copy()

    def step(self, batch: Minibatch, rate: float) -> Tensor:
        inputs = [batch.features.mT]
        for weight, bias in self._layers[:-1]:
            inputs.append(torch.baddbmm(bias, weight, inputs[-1]).relu_())
        weight, bias = self._layers[-1]
        logits = torch.baddbmm(bias, weight, inputs[-1])

        slope = slopes(logits, batch.labels, self._start.training).mul_(batch.shares[:, None])
        gradients: list[Tensor] = []
        for depth in range(len(self._layers) - 1, self._start.freeze - 1, -1):
            gradients[:0] = torch.bmm(slope, inputs[depth].mT).flatten(1), slope.sum(2)
            if depth > self._start.freeze:
                back = self._layers[depth][0].mT
                # With one output this is an outer product, which broadcasting does several times faster.
                slope = (back * slope if slope.shape[1] == 1 else torch.bmm(back, slope)).mul_(inputs[depth].sign())
        self._update_only(batch.sizes > 0, torch.cat(gradients, 1), rate)
        return logits.mT

    def weights(self) -> State:
        return {name: view.numpy().copy() for name, view in self._views.items()}

    def optimiser(self) -> State:
        return {"moments": torch.stack([self._mean, self._square], 1).numpy(), "steps": self._steps.copy()}

    def _update_only(self, moving: Mask, gradient: Tensor, rate: float) -> None:
        self._steps += moving
        if moving.all():
            self._update(gradient, rate)
            return
        # A zero gradient is not enough: Adam's momentum and weight decay would still move the trial.
        resting = torch.from_numpy(np.flatnonzero(~moving))
        held = [(tensor, tensor[resting]) for tensor in (self._trained, self._mean, self._square)]
        self._update(gradient, rate)
        for tensor, before in held:
            tensor[resting] = before

    def _update(self, gradient: Tensor, rate: float) -> None:
        training, trained = self._start.training, self._trained
        if self._start.correction:
            gradient += self._start.correction(trained - self._anchor)
        if self._offset is not None:
            gradient += self._offset
        if training.decay and training.optimizer == "adamw":
            trained.mul_(1 - rate * training.decay)
        elif training.decay:
            gradient.add_(trained, alpha=training.decay)
        if training.optimizer == "sgd":
            trained.sub_(gradient, alpha=rate)
            return
        self._mean.lerp_(gradient, 1 - _BETAS[0])
        self._square.mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
        # Each trial has its own step count, so its own bias corrections. Both go into the denominator.
        first, second = 1 - _BETAS[:, None] ** np.maximum(self._steps, 1)
        scale, offset = torch.from_numpy(
            np.array([first / np.sqrt(second), first * _EPSILON], dtype=np.float32)[..., None]
        )
        trained.addcdiv_(self._mean, self._square.sqrt().mul_(scale).add_(offset), value=-rate)
