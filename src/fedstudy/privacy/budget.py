"""The settings of [privacy] dp, and the noise that they ask of a site."""

import math
from collections.abc import Iterable
from typing import Annotated, Protocol, Self

from pydantic import Field, model_validator

from fedstudy.privacy.accountant import TOLERANCE, Mechanism, calibrated, epsilon_of
from fedstudy.settings import Settings


class Schedule(Protocol):
    """The training settings that decide how much noise is needed."""

    @property
    def batch_size(self) -> int: ...

    @property
    def epochs(self) -> int: ...


class DifferentialPrivacy(Settings):
    """The guarantee that each trained model gives to each patient, with all of their records."""

    epsilon: Annotated[float, Field(gt=0, le=1_000)] = 8.0
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    max_grad_norm: Annotated[float, Field(gt=0)] = 1.0

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        least = math.ceil(100 * (max(epsilon_of([], self.delta), 0) + 2 * TOLERANCE)) / 100
        if self.epsilon < least:
            raise ValueError(f"The accountant cannot show so small an epsilon at this delta. Give at least {least:g}.")
        return self

    def mechanism(self, patients: int, training: Schedule) -> Mechanism:
        """Returns the noise for a site with so many training patients. No method gives it more than `epochs`."""
        steps = steps_per_epoch(patients, training)
        return calibrated(self.epsilon, self.delta, 1 / steps, steps * training.epochs)

    def spent(self, mechanisms: Iterable[Mechanism]) -> float:
        """Returns the epsilon, at `delta`, of one or more mechanisms together."""
        return epsilon_of(mechanisms, self.delta)


def steps_per_epoch(patients: int, training: Schedule) -> int:
    """Returns an epoch's number of steps. Each step takes a patient with a probability of one over that number."""
    return -(-patients // training.batch_size)
