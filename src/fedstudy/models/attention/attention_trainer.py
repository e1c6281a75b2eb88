"""Trains attention a bag at a time, with a perceptron's losses and optimiser. Only one bag is ever in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.cores import side_by_side
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.models.attention.gated_pooling import STAGES, add_gradient, forward
from fedstudy.models.losses.periods import RISES
from fedstudy.models.neural.flat_trainer import FlatTrainer
from fedstudy.models.neural.kernels.arithmetic import Singles
from fedstudy.models.neural.kernels.optimiser import move, shortening
from fedstudy.models.neural.kernels.row_losses import class_losses, target_losses
from fedstudy.models.neural.network import Start
from fedstudy.models.neural.private_trainer import PrivateSteps
from fedstudy.preprocess.inputs import Inputs


class AttentionTrainer(FlatTrainer):
    def __init__(self, start: Start) -> None:
        stages = list(STAGES.values())
        super().__init__([name for stage in stages for name in stage], start)
        self._frozen = sum(start.weights[name][0].size for stage in stages[: start.freeze] for name in stage)
        self._ends = np.cumsum([start.weights[name][0].size for name in self._names]).tolist()

    def _views(self, flat: Singles) -> State:
        each = zip(self._names, [0, *self._ends], self._ends, strict=False)
        return {name: flat[first:end].reshape(self._start.weights[name].shape[1:]) for name, first, end in each}

    def _gradient(self, inputs: Inputs, class_weights: Floats, trial: int, rows: Ints) -> tuple[Singles, float]:
        """Returns the gradient of these bags' mean weighted loss in the parameters that train, and that loss."""
        assert inputs.bags
        flat, training, total = np.zeros_like(self._state[trial, 0]), self._start.training, 0.0
        weights, gradient = self._views(self._state[trial, 0]), self._views(flat)
        rises = weights.get(RISES, np.zeros(0, np.float32)).ravel()
        labels, by_class, loss = np.ascontiguousarray(inputs.labels[trial]), class_weights[trial].copy(), np.empty(1)
        for row in rows.tolist():
            stop_if_cancelled()
            made = forward(weights, inputs.bags[trial].of(row))
            # Each loss replaces the outputs by its slopes in them.
            slopes, own = made.outputs[:, None].astype(np.float32), np.array([row])
            if inputs.targets:
                of_rises = np.empty((len(rises), 1), np.float32)
                target_losses(slopes, inputs.targets.pick(trial), own, rises, of_rises, 1.0, loss)
                flat[len(flat) - len(rises) :] += of_rises[:, 0]
            else:
                class_losses(slopes, labels, by_class, own, training.loss == "hinge", float(training.gamma), 1.0, loss)
            total += loss.item()
            add_gradient(weights, made, slopes[:, 0], gradient)
        return flat[self._frozen :] / np.float32(len(rows)), total / len(rows)

    def _step(self, inputs: Inputs, trial: int, gradient: Singles, rate: float) -> None:
        self._steps[trial] += 1
        move(self._state[trial], gradient, self._steps[trial], rate, self._rule(inputs))

    def epoch(
        self, inputs: Inputs, class_weights: Floats, epoch: int, rngs: Sequence[np.random.Generator], active: Mask
    ) -> Floats:
        training, steepest, losses = self._start.training, self._rule(inputs).steepest, np.full(len(active), np.nan)

        # Weights that overflow are refused after the epoch, with advice on the learning rate.
        @np.errstate(over="ignore", invalid="ignore")
        def one(trial: int) -> None:
            order, total = rngs[trial].permutation(int(inputs.sizes[trial])), 0.0
            batches = np.split(order, range(training.batch_size, len(order), training.batch_size))
            for rows, rate in zip(batches, training.rates(epoch, len(batches)).tolist(), strict=True):
                gradient, loss = self._gradient(inputs, class_weights, trial, rows)
                if steepest:
                    gradient *= np.float32(shortening(gradient, steepest))
                self._step(inputs, trial, gradient, rate)
                total += loss * len(rows)
            losses[trial] = total / len(order)

        side_by_side(one, np.flatnonzero(inputs.sizes * active).tolist(), worth_it=True)
        return losses

    @contextmanager
    def private_steps(
        self, inputs: Inputs, class_weights: Floats, epoch: int, trial: int, rng: np.random.Generator
    ) -> Iterator[PrivateSteps]:
        def clipped_sum(rows: Ints, records: Ints, norm: float) -> tuple[Floats, float]:
            summed, total = np.zeros(self._ends[-1] - self._frozen), 0.0
            for count, end in zip(records, records.cumsum(), strict=True):
                gradient, loss = self._gradient(inputs, class_weights, trial, rows[end - count : end])
                summed += shortening(gradient, norm) * gradient.astype(np.float64)
                total += loss
            return summed, total

        with np.errstate(over="ignore", invalid="ignore"):
            yield PrivateSteps(clipped_sum, lambda gradient, rate: self._step(inputs, trial, gradient, rate))
