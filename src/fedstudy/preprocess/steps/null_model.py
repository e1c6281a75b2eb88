"""Fits the null model, which predicts alike for everyone. Every model learns how a record differs from it.

So outputs of 0 are a fair start, and one learning rate suits an outcome in grams as well as one in kilograms.
"""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import State
from fedstudy.data.records import Rows
from fedstudy.federation.limits import Rules
from fedstudy.outcomes.amounts.amount_outcomes import AMOUNT, EXPOSURE, CountOutcome, NumberOutcome
from fedstudy.outcomes.outcome import Outcome
from fedstudy.outcomes.survival.survival_outcome import SurvivalOutcome
from fedstudy.preprocess.follow_up.baseline_hazard import Baseline, HazardSums, TimeScale, baselines
from fedstudy.preprocess.follow_up.grid_search import GridSearch
from fedstudy.preprocess.follow_up.time_grid import TimeGrid
from fedstudy.preprocess.step import FromSums, Step, Total
from fedstudy.preprocess.steps.bisection import ROUNDING, roundest
from fedstudy.preprocess.steps.declared import REACH

_PRECISION = 0.001  # it is saved, so it keeps no more digits of a sum than this


def null_model_steps(outcome: Outcome, rules: Rules) -> list[Step]:
    if isinstance(outcome, NumberOutcome):
        return [MeanAndSd()]
    if isinstance(outcome, SurvivalOutcome):
        return [GridSearch(rules.min_count, outcome, rules.moments_apart), NullHazard(rules.min_count, outcome)]
    return [OverallRate()] if isinstance(outcome, CountOutcome) else []


def declared_null_model(outcome: Outcome) -> State:
    """Returns the null model that rests on no row. The steps replace it, except under differential privacy."""
    if isinstance(outcome, NumberOutcome):
        low, high = outcome.range or (-REACH, REACH)
        return {"shift": np.array([(low + high) / 2]), "stretch": np.array([(high - low) / 2 / REACH])}
    if isinstance(outcome, SurvivalOutcome):
        return {"shift": np.zeros(outcome.width)} | Baseline.declared(outcome).arrays()
    if isinstance(outcome, CountOutcome):
        # Counts are skewed, so this is the middle of their range on a log scale.
        return {"shift": np.log(np.maximum(outcome.range or (1, 1), 0.5)).mean(keepdims=True)}
    return {}


@dataclass(frozen=True)
class MeanAndSd(FromSums):
    sums = "the sum of the outcome and of its squares"
    is_independent = True

    def summarise(self, state: State, rows: Rows) -> State:
        assert rows.values is not None
        return {"powers": (rows.values[:, [AMOUNT]] ** np.arange(3)).sum(axis=0)}

    def update(self, state: State, sums: State) -> State:
        mean, square = sums["powers"][1:, None] / max(sums["powers"][0], 1)
        sd = np.where(square - mean**2 > ROUNDING * square, np.sqrt(np.abs(square - mean**2)), 1)
        return state | {"shift": roundest(mean, _PRECISION * sd), "stretch": roundest(sd, _PRECISION * sd)}


@dataclass(frozen=True)
class OverallRate(FromSums):
    sums = "the sums of the counts and of their exposures"
    is_independent = True

    def summarise(self, state: State, rows: Rows) -> State:
        assert rows.values is not None
        return {"totals": rows.values.sum(axis=0)}

    def update(self, state: State, sums: State) -> State:
        # Half an event keeps the rate's logarithm finite.
        rate = max(sums["totals"][AMOUNT], 0.5) / (sums["totals"][EXPOSURE] or 1)
        return state | {"shift": roundest(np.log([rate]), np.array([_PRECISION]))}


@dataclass(frozen=True)
class NullHazard(Step):
    """Adds the `Baseline` of a model that gives everyone one hazard, which is Nelson and Aalen's, and a `TimeScale`."""

    min_count: int
    outcome: SurvivalOutcome

    sums = "counts of the events and of those at risk in each step of time"

    def summarise(self, state: State, rows: Rows) -> State:
        assert rows.values is not None
        alike = np.ones((len(rows), self.outcome.outputs))
        return HazardSums.on(TimeGrid.of(state), rows.labels, rows.values, alike, rows.patients).arrays()

    def fit(self, fitted: State, total: Total) -> State:
        grids, sums, rounded = TimeGrid.of(fitted), HazardSums.of(total(fitted)), self.min_count > 1
        scale = TimeScale.from_counts(grids, sums, rounded)
        return fitted | baselines(self.outcome, grids, sums, rounded).arrays() | scale.arrays()
