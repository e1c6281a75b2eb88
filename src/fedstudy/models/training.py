"""The settings of [training], and their words for a paper's methods."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from fedstudy.arrays import Floats
from fedstudy.models.losses.loss import loss_kind
from fedstudy.outcomes.metric import Metric
from fedstudy.outcomes.outcome import Outcome
from fedstudy.preprocess.balance import Balance
from fedstudy.preprocess.images.augment import Augment
from fedstudy.problems import Problem, counted
from fedstudy.settings import Settings

Count = Annotated[int, Field(ge=1, le=100_000)]
Fraction = Annotated[float, Field(gt=0, lt=1)]

_OPTIMISERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "stochastic gradient descent"}


class Training(Settings):
    rounds: Count = 20
    local_epochs: Count = 5
    batch_size: Annotated[int, Field(ge=1)] = 32
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    learning_rate: Annotated[float, Field(gt=0)] = 0.001
    lr_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    schedule: Literal["constant", "cosine"] = "constant"
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.0
    weight_decay: Annotated[float, Field(ge=0)] | None = None
    loss: Literal["cross_entropy", "focal", "hinge"] = "cross_entropy"
    focal_gamma: Annotated[float, Field(ge=0)] = 2.0
    focal_alpha: Fraction | None = None
    class_weights: bool = False
    keep_best: str | None = None
    patience: Count | None = None
    balance: Balance | None = None
    keep_best_local: str | None = None
    images_per_record: Count | None = None
    augment: Augment | None = None
    precision: Literal["auto", "float32"] | None = None

    @property
    def augments(self) -> bool:
        return self.augment is not None and self.augment.probability > 0

    @property
    def drawn(self) -> int:
        """The most images of one bag that pass through a backbone in a step of training."""
        return self.images_per_record or 8

    @property
    def epochs(self) -> int:
        return self.rounds * self.local_epochs

    @property
    def gamma(self) -> float:
        """The exponent of the focal loss. It is 0 for cross-entropy, which is the same loss without the factor."""
        return self.focal_gamma if self.loss == "focal" else 0.0

    @property
    def decay(self) -> float:
        default = 0.01 if self.optimizer == "adamw" else 0.0
        return default if self.weight_decay is None else self.weight_decay

    @property
    def watched(self) -> str | None:
        """The validation figure that picks the model to keep."""
        return self.keep_best or ("loss" if self.patience else None)

    def rates(self, epoch: int, steps: int) -> Floats:
        """Returns the learning rate of each step of an epoch, which is counted from 0 across rounds.

        It follows the share of the training that is done, so sites of any size keep pace with each other.
        """
        step, total = epoch * steps + np.arange(steps), self.epochs * steps
        warming = round(self.warmup * total)
        after = np.ones(steps)
        if self.schedule == "cosine":
            after = (1 + np.cos(np.pi * (step - warming) / max(total - warming, 1))) / 2
        factors = np.where(step < warming, (step + 1) / max(warming, 1), after)
        return np.asarray(self.learning_rate * self.lr_decay**epoch * factors)

    def lasting(self, epochs: int) -> "Training":
        """Returns these settings with the schedule spread over so many epochs."""
        return self if epochs == self.epochs else self.model_copy(update={"rounds": epochs, "local_epochs": 1})

    def weights_of_classes(self, counts: Floats) -> Floats:
        """Returns weights from counts [trial, class]. Inverse frequencies are scaled so that the mean row weighs 1."""
        weights = np.ones_like(counts)
        if self.class_weights:
            seen = (counts > 0).sum(axis=1, keepdims=True)
            weights = np.divide(counts.sum(axis=1, keepdims=True), seen * counts, out=weights, where=counts > 0)
        if self.loss == "focal" and self.focal_alpha:
            weights = weights * [1 - self.focal_alpha, self.focal_alpha]
        return weights

    def idle_keys(self) -> set[str]:
        """Returns the keys that have no effect with these settings."""
        return set() if self.loss == "focal" else {"focal_gamma", "focal_alpha"}

    def class_problems(self, named: str) -> Iterator[Problem]:
        """Yields the settings that cannot go with the `named` outcome, which is not one of unordered classes."""
        if self.class_weights:
            yield Problem("training.class_weights", f"These are for classes, and not for {named}.", "Remove them.")
        if self.loss != "cross_entropy":
            cause = f"The {self.loss} loss is for classes, and not for {named}."
            yield Problem("training.loss", cause, "Remove it. The outcome decides the loss.")

    def describe(self, outcome: Outcome) -> str:
        """Returns sentences on how a model that trains in rounds was trained."""
        alpha = f", alpha {self.focal_alpha:g}" if self.focal_alpha else ""
        loss = {"focal": f"focal loss (gamma {self.focal_gamma:g}{alpha})", "hinge": "hinge loss"}
        title = loss_kind(outcome).title or loss.get(self.loss, "cross-entropy")
        details = [f"learning rate {self.learning_rate:g}"]
        details += [f"reached by linear warm-up over the first {self.warmup * 100:g}% of the steps"] * bool(self.warmup)
        details += ["falling to 0 along half a cosine"] * (self.schedule == "cosine")
        details += [f"multiplied by {self.lr_decay:g} each epoch"] if self.lr_decay != 1 else []
        details += [f"weight decay {self.decay:g}"] if self.decay else []
        text = (
            f"It was trained on the {title} by {_OPTIMISERS[self.optimizer]} "
            f"({', '.join(details)}) in batches of {self.batch_size:,}, for {counted(self.rounds, 'round')} of "
            f"{counted(self.local_epochs, 'epoch')}; a method without rounds had as many epochs in all."
        )
        return f"{text} {self.augment.describe()}" if self.augment and self.augments else text

    def describe_choice(self, metrics: Mapping[str, Metric], in_rounds: bool) -> str:
        """Returns sentences on which epoch's weights were kept. `in_rounds` says that the method averages rounds."""
        titles = {name: metric.title for name, metric in metrics.items()} | {"loss": "loss"}
        text = "The weights at the end of training were kept."
        if self.watched:
            wait = self.patience and counted(self.patience, "epoch")
            stop = f", and training stopped after {wait} without a gain" if wait else ""
            text = f"The weights with the best validation {titles[self.watched]} were kept{stop}."
        if in_rounds and self.keep_best_local and self.local_epochs > 1:
            text += f" Within a round, each site sent its best epoch by validation {titles[self.keep_best_local]}."
        return text
