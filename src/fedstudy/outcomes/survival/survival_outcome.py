"""A study that predicts the time to an event."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Ints, Mask
from fedstudy.outcomes.classes.class_outcome import ClassOutcome
from fedstudy.outcomes.outcome import OutcomeKind

# The columns of a record's values. It is at risk at t if ENTRY < t <= TIME.
TIME, ENTRY = 0, 1
FROM_THE_START = -1.0  # the entry of a record that did not enter late, so that it is at risk at time 0


@dataclass(frozen=True)
class SurvivalOutcome(ClassOutcome):
    """The first stratum is censoring, the last is the event, and any between them compete with it.

    A model gives each cause, that is each stratum after the first, a log relative hazard.
    """

    kind: ClassVar[OutcomeKind] = "survival"

    unit: str | None = None
    horizons: tuple[float, ...] = ()
    censor_at: float | None = None
    enters_late: bool = False

    @property
    def outputs(self) -> int:
        return len(self.strata) - 1

    @property
    def width(self) -> int:
        return self.outputs

    @property
    def guarded(self) -> Mask:
        """No sum is over the censored alone."""
        return np.arange(len(self.strata)) > 0

    def stand_ins(self, learnt: Mask) -> Ints:
        """A rare cause counts as censoring, which leaves the other causes' hazards as they are."""
        return np.where(learnt, np.arange(len(learnt)), 0)
