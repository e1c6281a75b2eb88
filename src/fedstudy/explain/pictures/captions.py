"""Says what a model made of each image and what was true of it, and chooses the images that a gallery shows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy.special import xlogy

from fedstudy.arrays import Floats, Ints
from fedstudy.cores import cached_property
from fedstudy.models.predictor import Predictor
from fedstudy.outcomes.amounts.amount_outcomes import AMOUNT, EXPOSURE, CountOutcome, NumberOutcome
from fedstudy.outcomes.classes.class_outcome import ClassOutcome
from fedstudy.outcomes.outcome import Outcome
from fedstudy.outcomes.survival.survival_outcome import TIME, SurvivalOutcome


@dataclass(frozen=True)
class Captions(ABC):
    """One trial's scored rows."""

    outcome: Outcome
    predictor: Predictor
    logits: Floats
    bars: Floats
    labels: Ints
    values: Floats  # with no column for classes

    @abstractmethod
    def said(self, row: int) -> str: ...

    @abstractmethod
    def truth(self, row: int) -> str: ...

    @abstractmethod
    def telling(self) -> dict[str, list[int]]:
        """Returns the rows that are most worth a look, first to last, by the title of their line in the gallery."""

    def explained_for(self, row: int) -> int | None:
        """Returns the class that a heat map gives evidence for, or None for a higher prediction."""
        return None

    def groups(self) -> list[tuple[int, str, Ints]]:
        """Returns the groups from which examples are drawn: the stratum, the name and the rows of each."""
        return [(at, name, np.flatnonzero(self.labels == at)) for at, name in enumerate(stratum_names(self.outcome))]


class _OfClasses(Captions):
    outcome: ClassOutcome

    @cached_property
    def _risks(self) -> Floats:
        return self.outcome.risks(self.logits)

    @cached_property
    def _called(self) -> Ints:
        return self.outcome.called(self.logits, self.bars)

    def said(self, row: int) -> str:
        return f"called {self.outcome.strata[self._called[row]]} ({self._risks[row, self._called[row]]:.0%})"

    def truth(self, row: int) -> str:
        return self.outcome.strata[int(self.labels[row])]

    def telling(self) -> dict[str, list[int]]:
        surest = np.argsort(-self._risks.max(axis=1), kind="stable")
        right = (self._called == self.labels)[surest]
        return {"Hits": self._in_turn(surest[right]), "Misses": self._in_turn(surest[~right])}

    def _in_turn(self, rows: Ints) -> list[int]:
        """Takes rows from each class in turn, since the surest would otherwise all be of the easiest class."""
        labels = self.labels
        turns = np.array([(labels[rows[:at]] == labels[row]).sum() for at, row in enumerate(rows[:2_000])])
        return [int(row) for row in rows[np.argsort(turns, kind="stable")]]

    def explained_for(self, row: int) -> int:
        return int(self.labels[row])


class _OnAScale(Captions):
    @abstractmethod
    def errors(self) -> Floats:
        """Returns how far each row's outcome is from its prediction."""

    def telling(self) -> dict[str, list[int]]:
        rising, half = np.argsort(self.logits[:, -1], kind="stable").tolist(), len(self.labels) // 2
        misses = np.argsort(-self.errors(), kind="stable").tolist()
        return {"Highest": rising[half:][::-1], "Lowest": rising[:half], "Misses": misses[:half]}


class _OfNumbers(_OnAScale):
    def said(self, row: int) -> str:
        return f"predicted {_number(self.logits[row, 0])}"

    def truth(self, row: int) -> str:
        return _number(self.values[row, AMOUNT])

    def errors(self) -> Floats:
        return np.asarray(np.abs(self.values[:, AMOUNT] - self.logits[:, 0]))

    def groups(self) -> list[tuple[int, str, Ints]]:
        low, high = np.array_split(np.argsort(self.values[:, AMOUNT], kind="stable"), 2)
        return [(0, "a low value", low), (0, "a high value", high)]


class _OfCounts(_OfNumbers):
    @cached_property
    def _expected(self) -> Floats:
        return np.asarray(np.exp(self.logits[:, 0]) * self.values[:, EXPOSURE])

    def said(self, row: int) -> str:
        return f"predicted {_number(self._expected[row])}"

    def errors(self) -> Floats:
        return _deviances(self.values[:, AMOUNT], self._expected)


class _OfTimes(_OnAScale):
    def said(self, row: int) -> str:
        return f"relative hazard {_number(np.exp(self.logits[row, -1]))}"

    def truth(self, row: int) -> str:
        return f"{stratum_names(self.outcome)[self.labels[row]]} at {_number(self.values[row, TIME])}"

    def errors(self) -> Floats:
        expected = np.exp(self.logits[:, -1]) * self.predictor.baseline.pick(0).over(self.values)[:, -1]
        return _deviances(1.0 * (self.labels == self.outcome.outputs), expected)


def _deviances(observed: Floats, expected: Floats) -> Floats:
    return np.asarray(xlogy(observed, observed / np.maximum(expected, 1e-9)) - observed + expected)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def stratum_names(outcome: Outcome) -> list[str]:
    """Returns the strata as a gallery names them. A status such as 0 would say nothing beside a picture."""
    if not isinstance(outcome, SurvivalOutcome):
        return outcome.strata
    return ["censored", *(f"competing event {name}" for name in outcome.strata[1:-1]), "event"]


def captions_kind(outcome: Outcome) -> type[Captions]:
    kinds: dict[type, type[Captions]] = {NumberOutcome: _OfNumbers, CountOutcome: _OfCounts, SurvivalOutcome: _OfTimes}
    return next((captions for kind, captions in kinds.items() if isinstance(outcome, kind)), _OfClasses)
