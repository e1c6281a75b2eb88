"""`keep_best` and `patience`, for a batch of trials."""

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
            score = np.nan_to_num(
                figures[f"validation/{watched}"] * outcome.metrics[watched].direction, nan=-np.inf, neginf=-np.inf
            )
            improved = improved & ((score > self.score) | ((score == self.score) & ~(loss >= self.loss)))
        kept = np.where(improved, epoch, self.epoch)
        return Best(
            weights=where_trials(improved, weights, self.weights),
            score=np.where(improved, score, self.score),
            loss=np.where(improved, loss, self.loss),
            epoch=kept,
            active=self.active & (epoch - kept < (training.patience or np.inf)),
        )
