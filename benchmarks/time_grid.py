"""Measures what the grid of times costs a Cox regression with a shared baseline, on generated patients.

    python benchmarks/time_grid.py [--studies 200]

Each study is fitted on its exact times and on the grid's, with the default min_count. The true log hazard ratio is 0.7.
"""

import argparse

import numpy as np

from fedstudy.data.records import Rows
from fedstudy.federation.limits import MIN_COUNT
from fedstudy.models.survival.partial_likelihood import strata
from fedstudy.outcomes.survival.survival_outcome import FROM_THE_START, SurvivalOutcome
from fedstudy.preprocess.follow_up.grid_search import GridSearch
from fedstudy.preprocess.follow_up.risk_sets import RiskSets

TRUTH = 0.7
# The patients, their mean time to the event, and whether they enter late.
SCENES = {"common": (200, 300, False), "rare": (600, 6_000, False), "late entry": (200, 300, True)}


def generated(rng, size, scale, late):
    column, entries = rng.normal(size=(size, 1)), rng.uniform(1, 500, size) * late
    event, censored = rng.exponential(scale * np.exp(-TRUTH * column[:, 0])), rng.uniform(0, 1_000, size)
    values = np.column_stack([entries + np.minimum(event, censored), np.where(late, entries, FROM_THE_START)])
    nothing = np.zeros(size, dtype=np.int64)
    return Rows(column, (event < censored).astype(np.int64), np.arange(size), nothing, nothing, values=values)


def fitted(rows, values):
    """Returns the estimate and its standard error."""
    events, slope = rows.labels == 1, 0.0
    sets = RiskSets.at(np.unique(values[events, 0]), *values.T, events)
    for _ in range(5):
        parts = [
            part for *_, part in strata(sets, rows.features, np.ones(len(rows)), rows.features[:, 0] * slope, True)
        ]
        information = sum((part.squares() - part.means.T @ part.means).item() for part in parts)
        slope += sum(part.gradient().item() for part in parts) / information
    return slope, information**-0.5


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=200)
    count, search = parser.parse_args().studies, GridSearch(MIN_COUNT, SurvivalOutcome("status", ["0", "1"], {}))
    for name, scene in SCENES.items():
        studies = [generated(np.random.default_rng(seed), *scene) for seed in range(count)]
        pairs = zip(studies, search.alone(studies).trials(), strict=True)
        found = [[fitted(own, own.values), fitted(own, grid.moved(own.labels, own.values))] for own, grid in pairs]
        estimates, errors = np.transpose(found)
        moves, covered = (estimates[1] - estimates[0]) / errors[0], (np.abs(estimates - TRUTH) < 1.96 * errors).mean(1)
        print(
            f"{name}: the grid moves the estimate by {moves.mean():.2f} standard errors, with an SD of "
            f"{moves.std():.2f}. Intervals cover {covered[0]:.1%} on exact times and {covered[1]:.1%} on the grid."
        )


if __name__ == "__main__":
    main()
