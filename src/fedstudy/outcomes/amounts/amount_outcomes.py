"""Studies that predict a number or a count. All records are in one stratum."""

from dataclasses import dataclass
from typing import ClassVar

from fedstudy.outcomes.classes.class_outcome import ClassOutcome
from fedstudy.outcomes.outcome import OutcomeKind

EVERYONE = ["all"]
AMOUNT, EXPOSURE = 0, 1  # the columns of a record's values; only a count has an exposure


@dataclass(frozen=True)
class AmountOutcome(ClassOutcome):
    unit: str | None = None
    range: tuple[float, float] | None = None  # as the study declares it

    @property
    def outputs(self) -> int:
        return 1

    @property
    def width(self) -> int:
        return 1


class NumberOutcome(AmountOutcome):
    """A record's one logit is its expected number."""

    kind: ClassVar[OutcomeKind] = "number"


@dataclass(frozen=True)
class CountOutcome(AmountOutcome):
    """A record's one logit is the log of its expected count for an exposure of 1."""

    kind: ClassVar[OutcomeKind] = "count"

    exposure: str | None = None  # the column; without one, every record's exposure is 1
