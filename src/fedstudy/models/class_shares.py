"""The model of the method `majority`, which reads no input."""

from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, State
from fedstudy.models.losses.loss import EVERY_OUTCOME
from fedstudy.models.model import Model
from fedstudy.models.training import Training


class ClassShares(Model):
    """Gives every patient the training rows' class shares. Of any other outcome, it leaves the null model as it is."""

    type: str = "class_shares"

    outcomes: ClassVar = EVERY_OUTCOME
    predicts_from: ClassVar = ("logits",)

    def describe(self) -> str:
        return "the null model, which predicts the same for every patient"

    def trained_by(self, training: Training) -> Training:
        return training.model_copy(update={"balance": None})

    def with_inputs_rescaled(self, state: State, factor: Floats, offset: Floats) -> State:
        return state

    def fit(self, counts: Floats, min_count: int) -> State:
        """Fits rows [trial, class], rounded to multiples of `min_count` because exact shares would give them back."""
        commonest = counts == counts.max(axis=1, keepdims=True)
        counts = np.maximum(np.rint(counts / min_count), counts > 0)
        # Rounding must not let another class draw level with the commonest.
        level = ((counts == counts.max(axis=1, keepdims=True)) & ~commonest).any(axis=1, keepdims=True)
        counts = counts + 0.5 * (commonest & level)
        return {"logits": np.log(np.maximum(counts / counts.sum(axis=1, keepdims=True), np.finfo(float).eps))}

    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        return np.repeat(states["logits"][:, None], features.shape[1], axis=1)
