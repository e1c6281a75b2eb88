"""[training]."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from fedstudy.arrays import Floats
from fedstudy.preprocess.balance import Balance
from fedstudy.preprocess.images.augment import Augment
from fedstudy.settings import Settings

Count = Annotated[int, Field(ge=1, le=100_000)]
Fraction = Annotated[float, Field(gt=0, lt=1)]


class Training(Settings):
    rounds: Count = 20
    local_epochs: Count = 5
    batch_size: Annotated[int, Field(ge=1)] = 32
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    learning_rate: Annotated[float, Field(gt=0)] = 0.001
    lr_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    weight_decay: Annotated[float, Field(ge=0)] | None = None
    loss: Literal["cross_entropy", "focal", "hinge"] = "cross_entropy"
    focal_gamma: Annotated[float, Field(ge=0)] = 2.0
    focal_alpha: Fraction | None = None
    class_weights: bool = False
    keep_best: str | None = None
    patience: Count | None = None
    balance: Balance | None = None
    keep_best_local: str | None = None
    augment: Augment | None = None
    precision: Literal["auto", "float32"] | None = None

    @property
    def augments(self) -> bool:
        return self.augment is not None and self.augment.probability > 0

    @property
    def epochs(self) -> int:
        return self.rounds * self.local_epochs

    @property
    def gamma(self) -> float:
        """Cross-entropy is the focal loss with gamma 0."""
        return self.focal_gamma if self.loss == "focal" else 0.0

    @property
    def decay(self) -> float:
        default = 0.01 if self.optimizer == "adamw" else 0.0
        return default if self.weight_decay is None else self.weight_decay

    @property
    def watched(self) -> str | None:
        """The validation figure that picks the model to keep."""
        return self.keep_best or ("loss" if self.patience else None)

    def rate(self, epoch: int) -> float:
        return self.learning_rate * self.lr_decay**epoch

    def weights_of_classes(self, counts: Floats) -> Floats:
        """From training rows [trial, class]. Inverse frequencies are scaled so that the mean row weighs 1."""
        weights = np.ones_like(counts)
        if self.class_weights:
            seen = (counts > 0).sum(axis=1, keepdims=True)
            weights = np.divide(counts.sum(axis=1, keepdims=True), seen * counts, out=weights, where=counts > 0)
        if self.loss == "focal" and self.focal_alpha:
            weights = weights * [1 - self.focal_alpha, self.focal_alpha]
        return weights
