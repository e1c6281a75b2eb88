"""What a batch of trials remembers between rounds: its best weights so far, and its figures for the curves."""

from collections.abc import Collection

import numpy as np

from fedstudy.arrays import Array, Floats, Mask, State
from fedstudy.federation.wire import Message
from fedstudy.models.training import Training
from fedstudy.outcomes.outcome import Outcome


def where_trials(chosen: Mask, these: State, others: State) -> State:
    """Takes the chosen trials from `these`, and the rest from `others`."""
    if chosen.all():
        return these
    return {
        name: np.where(chosen.reshape(-1, *[1] * (array.ndim - 1)), array, others[name])
        for name, array in these.items()
    }


class Best(Message):
    """The weights that each trial will keep."""

    weights: State
    score: Array  # [trial], signed so that more is better
    loss: Array  # [trial]
    epoch: Array  # [trial]
    active: Array  # [trial]: whether it still trains

    @classmethod
    def before_training(cls, weights: State, trials: int) -> "Best":
        return cls(
            weights=weights,
            score=np.full(trials, -np.inf),
            loss=np.full(trials, np.inf),
            epoch=np.zeros(trials, dtype=np.int64),
            active=np.ones(trials, dtype=bool),
        )

    def after(self, epoch: int, weights: State, figures: State, training: Training, outcome: Outcome) -> "Best":
        """Considers one more model, given its validation figures.

        The loss breaks ties, as when F1 stays 0 on a rare outcome, and stands in for an undefined metric.
        With nothing to watch or no validation rows, the latest model is kept.
        """
        watched, loss = training.watched, figures["validation/loss"]
        score: Floats = self.score
        improved = self.active
        if watched:
            signed = figures[f"validation/{watched}"] * outcome.metrics[watched].direction
            score = np.nan_to_num(signed, nan=-np.inf, neginf=-np.inf)
            improved = improved & ((score > self.score) | ((score == self.score) & ~(loss >= self.loss)))
        kept = np.where(improved, epoch, self.epoch)
        return Best(
            weights=where_trials(improved, weights, self.weights),
            score=np.where(improved, score, self.score),
            loss=np.where(improved, loss, self.loss),
            epoch=kept,
            active=self.active & (epoch - kept < (training.patience or np.inf)),
        )


def extended(history: State, figures: State, active: Mask) -> State:
    """Adds one round to arrays [round, trial]. A trial that had stopped gets NaN."""
    latest = {name: np.where(active, values, np.nan)[None] for name, values in figures.items()}
    return {name: np.concatenate([history[name], row]) if history else row for name, row in latest.items()}


def part_of(figure: str) -> str:
    return figure.partition("/")[0]


def of_parts(figures: State, parts: Collection[str]) -> State:
    """Puts NaN in place of the other parts' figures."""
    return {name: own if part_of(name) in parts else np.full(own.shape, np.nan) for name, own in figures.items()}
