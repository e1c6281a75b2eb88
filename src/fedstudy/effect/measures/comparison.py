"""What the effect needs to know of an outcome.

Sites add their rows' weights into a small table [group, cell], and every measure is a function of that table. A row's
influence on a measure then follows from the function's gradient, so one sandwich serves every outcome.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.federation.limits import Rules
from fedstudy.outcomes.outcome import Outcome

Scale = Literal["plain", "log", "logit"]


class Observed(NamedTuple):
    """One site's compared rows."""

    groups: Ints
    kinds: Ints  # what each row's outcome counts as, such as its class
    values: Floats  # [row, value]: the rest of the outcome
    patients: Ints


class Measure(NamedTuple):
    name: str
    scale: Scale  # the scale of `value`, on which its interval is symmetric
    value: float
    gradient: Floats  # [group, cell]
    group: int | None = None  # None for a contrast of the treated with the controls
    of: str = ""  # the class or event that it is about
    time: float | None = None  # a measure at a time takes the weights as known
    on_curve: bool = False
    note: str = ""


class Cells(Protocol):
    """The linear map from one site's weights to its table."""

    def table(self, weights: Floats) -> Floats:
        """Returns [group, cell]."""

    def influence(self, gradient: Floats) -> Floats:
        """Returns a measure's derivative by each row's weight."""


@dataclass(frozen=True)
class Comparer(ABC):
    outcome: Outcome
    rules: Rules

    @property
    @abstractmethod
    def kind_count(self) -> int:
        """How many kinds `kinds` can give."""

    @abstractmethod
    def kinds(self, groups: Ints, labels: Ints, values: Floats, patients: Ints) -> Ints:
        """Sorts rows into the kinds whose patients are counted before anything is summed."""

    @abstractmethod
    def homes(self, common: Mask) -> Ints | None:
        """Returns what each [group, kind] counts as, if only those marked have enough patients. None leaves nothing."""

    @abstractmethod
    def needs(self) -> str:
        """Says what each group must have, to follow "min_count patients"."""

    def remarks(self, homes: Ints) -> Iterator[str]:
        """Yields what was merged."""
        yield from ()

    def search(self, total: Callable[[State], State]) -> State:
        """Returns whatever else the cells rest on. `total` adds the sites' answers to `searched`."""
        return {}

    def searched(self, rows: Observed) -> Callable[[State], State]:
        """Returns the function with which a site answers each pass of `search`."""
        return lambda asked: {}

    @abstractmethod
    def cells(self, rows: Observed, found: State) -> Cells: ...

    @abstractmethod
    def measures(self, table: Floats, unweighted: Floats, homes: Ints, found: State) -> Iterator[Measure]:
        """Yields the same measures for any table of these patients."""


def contrasts(own: list[Measure], *wanted: tuple[str, Scale]) -> Iterator[Measure]:
    """Yields the two groups' measures, and then their difference on each named scale. `own` are on the plain one."""
    yield from (rescaled(one._replace(scale="plain"), one.scale) for one in own)
    for name, scale in wanted:
        control, treated = (rescaled(one._replace(scale="plain"), scale) for one in own)
        value, gradient = treated.value - control.value, treated.gradient - control.gradient
        yield treated._replace(
            name=name,
            scale="plain" if scale == "plain" else "log",
            value=value,
            gradient=gradient,
            group=None,
            note=treated.note or control.note,
        )


def rescaled(plain: Measure, scale: Scale) -> Measure:
    """Returns the measure on another scale. A value that has none there becomes NaN."""
    value = plain.value
    if scale == "plain":
        return plain
    if not value > 0 or (scale == "logit" and value > 1 - 1e-12):
        return plain._replace(scale=scale, value=np.nan, gradient=0 * plain.gradient)
    rest = 1 - value if scale == "logit" else 1.0
    return plain._replace(scale=scale, value=float(np.log(value / rest)), gradient=plain.gradient / (value * rest))
