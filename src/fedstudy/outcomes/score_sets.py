"""One metric of the same rows under many sets of scores, as when each of thousands of columns is shuffled."""

import numpy as np

from fedstudy.arrays import Floats
from fedstudy.outcomes.concordance import C_INDEX, c_indices
from fedstudy.outcomes.counts import Counts, Scored
from fedstudy.outcomes.marks import Marks
from fedstudy.outcomes.outcome import Outcome


def measure_sets(outcome: Outcome, name: str, scored: Scored) -> Floats:
    """Returns the metric of each set. The labels and values are given once, and the logits and risks set after set."""
    rows, metric = len(scored.labels), outcome.metrics[name]
    sets = len(scored.logits) // rows
    every = scored._replace(
        labels=np.tile(scored.labels, sets), values=None if scored.values is None else np.tile(scored.values, (sets, 1))
    )
    if name == C_INDEX:
        ranked = outcome.ranked(every)
        return c_indices(ranked.scores.reshape(sets, rows), ranked.take(np.arange(rows)))
    if metric.gradient:
        return metric.of(_histograms(outcome, every.take(np.arange(rows)), outcome.curve_scores(every)))
    if outcome.relates_rows:
        return np.array([outcome.score(name, every.take(own)) for own in np.arange(sets * rows).reshape(sets, rows)])
    marks = Marks.of(outcome, every, bins=0, shared=True)
    places = marks.places + np.repeat(np.arange(sets) * marks.cells, rows)[:, None]
    cells = np.bincount(places.ravel(), marks.amounts.ravel(), minlength=sets * marks.cells)
    return metric.of(Counts(np.asarray(cells, np.float64).reshape(sets, -1), outcome, marks.grid))


def _histograms(outcome: Outcome, first: Scored, scores: Floats) -> Counts:
    """Returns counts with only their histograms, in which each distinct score of a set is a bin.

    `scores` are [curve, row], set after set. What a row adds to its bin is the same as in the `first` set.
    """
    entries, curves, rows = outcome.entries(first), len(scores), len(first.labels)
    scores = scores.reshape(curves, -1, rows).swapaxes(0, 1)
    order, sets = np.argsort(scores), len(scores)
    rising, bins = np.take_along_axis(scores, order, axis=-1), np.zeros(scores.shape, np.int64)
    np.cumsum(rising[..., 1:] != rising[..., :-1], axis=-1, out=bins[..., 1:])
    bins += rows * np.arange(sets * curves).reshape(sets, curves, 1)
    grid, order = np.zeros(scores.size), order + rows * np.arange(curves)[:, None]
    grid[bins] = rising
    weights = ((entries.weights * (entries.sides == side)).sum(axis=0) for side in (0, 1))
    sides = (np.bincount(bins.ravel(), own.take(order).ravel(), grid.size) for own in weights)
    cells = np.hstack([np.zeros((sets, outcome.sums)), *(side.reshape(sets, -1) for side in sides)])
    return Counts(np.asarray(cells, np.float64), outcome, grid.reshape(scores.shape))
