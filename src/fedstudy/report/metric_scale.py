"""How the report writes the values of one metric, which may be in the outcome's unit and of any size."""

import math
import statistics
from typing import NamedTuple

import pandas as pd

from fedstudy.outcomes.amounts.amount_outcomes import AmountOutcome
from fedstudy.outcomes.outcome import Outcome
from fedstudy.report import words
from fedstudy.study.study import MEAN


class Scale(NamedTuple):
    places: int = words.PLACES
    unit: str = ""

    def score(self, value: float) -> str:
        # The far end of a wide interval needs no decimals.
        return words.score(value, self.places if abs(value) < 10 ** (6 - self.places) else 0)

    def signed(self, value: float) -> str:
        return words.signed(value, self.places)

    def interval(self, low: float, high: float) -> str:
        return "" if math.isnan(low) else f"{self.score(low)} to {self.score(high)}"

    @property
    def bracketed(self) -> str:
        """The unit as it follows a name, with a space before it."""
        return self.unit and f" ({self.unit})"

    def in_unit(self, text: str) -> str:
        return f"{text}\N{NO-BREAK SPACE}{self.unit}" if self.unit else text


def scales_of(outcome: Outcome, summary: pd.DataFrame) -> dict[str, Scale]:
    """Gives each metric the places that suit its overall results. Those in the outcome's unit all have the same."""
    overall, unit = summary[summary["site"] == MEAN], outcome.unit if isinstance(outcome, AmountOutcome) else None

    def places(metric: str) -> int:
        means = overall.loc[overall["metric"] == metric, "mean"].dropna().tolist()
        return words.places_for(statistics.median(means) if means else math.nan)

    error = next((name for name, one in outcome.metrics.items() if one.in_unit and one.relative), "")
    return {
        name: Scale(places(error), unit or "") if one.in_unit else Scale(places(name)) if one.relative else Scale()
        for name, one in outcome.metrics.items()
    }
