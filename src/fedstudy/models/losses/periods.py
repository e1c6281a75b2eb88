"""Cuts follow-up into periods, in each of which a model multiplies the null model's hazard by a factor of its own.

The null model's hazard falls as the frail die, which no one patient's does. If the baseline were held at it, the log
relative hazards would come out too small, by up to a half where effects are strong and few are censored.
"""

from dataclasses import replace

import numpy as np

from fedstudy.arrays import Floats, Ints, State, pick
from fedstudy.outcomes.survival.survival_outcome import ENTRY, TIME
from fedstudy.preprocess.follow_up.baseline_hazard import DECLARED_STEPS, Baseline
from fedstudy.preprocess.follow_up.time_grid import TimeGrid
from fedstudy.preprocess.inputs import Targets

PERIODS = DECLARED_STEPS
# Names a network's array [cause, period - 1] of the rises in the factor's logarithm from one period to the next.
RISES = "baseline.weight"
_LEAST_HAZARD = 1e-6  # is given to an event that happens as soon as its row is at risk


def levels_of_rises(periods: int) -> Floats:
    """Returns the matrix [period, rise] that adds rises up to logarithms of factors, whose mean is 0."""
    sums = np.tri(periods, periods - 1, -1)
    return np.asarray(sums - sums.mean(axis=0))


def time_at_risk(state: State, labels: Ints, values: Floats, patients: Ints) -> Targets:
    """Returns each row's events, and the null model's hazard over its time at risk in each period."""
    null, bounds = Baseline.of(state), _bounds(state)
    events = labels[:, None] == np.arange(1, len(bounds) + 1)
    if grid := TimeGrid.find(state):
        entered, left = np.zeros((2, *events.shape))
        each = zip(grid.risk_sets(labels, values, patients), _steps(grid, null), strict=True)
        for cause, (sets, reached) in enumerate(each):
            events[:, cause] = sets.events
            # A step's events leave it one after another, as in Efron's rule for ties.
            left[:, cause] = (reached[sets.stop] + reached[sets.stop - sets.events]) / 2
            entered[:, cause] = reached[sets.first]
    else:
        entered, left = null.at(values[:, ENTRY]), null.at(values[:, TIME])
        events &= values[:, [TIME]] <= null.end
    left = np.minimum(np.maximum(left, entered + _LEAST_HAZARD * events), bounds[:, -1])
    expected = np.diff(np.clip(bounds, entered[..., None], left[..., None]))
    period = (left[..., None] > bounds[:, 1:-1]).sum(axis=-1)
    # A cause that the null model never saw has no hazard to multiply.
    return Targets.of(events & (left > entered), period, expected)


def learnt_baseline(preprocessing: State, weights: State) -> Baseline:
    """Returns the baseline hazards that a batch of networks has learnt, or the null model's for any other model."""
    null = Baseline.of(preprocessing)
    if RISES not in weights:
        return null
    hazards, factors = np.empty_like(null.hazards), np.exp(weights[RISES] @ levels_of_rises(PERIODS).T)
    for trial in range(len(hazards)):
        for cause, bounds in enumerate(_bounds(pick(preprocessing, trial))):
            reached = np.append(0, np.cumsum(np.diff(bounds) * factors[trial, cause]))
            hazards[trial, cause] = np.interp(null.hazards[trial, cause], bounds, reached)
    return replace(null, hazards=hazards)


def _steps(grid: TimeGrid, null: Baseline) -> list[Floats]:
    """Returns for each cause the null model's cumulative hazard at the start, and then after each step."""
    return [np.append(0, null.at(grid.groups(cause + 1)[2])[:, cause]) for cause in range(len(null.hazards))]


def _bounds(state: State) -> Floats:
    """Returns the null model's cumulative hazards [cause, period + 1] between periods.

    Periods are made of equally many whole steps of the grid, so each has min_count events or none. Under differential
    privacy there is no grid, and they are the steps of the declared baseline.
    """
    null, grid = Baseline.of(state), TimeGrid.find(state)
    each = _steps(grid, null) if grid else null.hazards
    return np.stack([own[np.rint(np.linspace(0, len(own) - 1, PERIODS + 1)).astype(np.int64)] for own in each])
