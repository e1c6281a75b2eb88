"""Cox's loss and its first derivatives where each site has its own baseline, for a fit from gradients."""

from typing import NamedTuple

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State, distinct_numbers
from fedstudy.models.regression.wide.losses import Losses
from fedstudy.models.summed import TrainingRows
from fedstudy.models.survival.partial_likelihood import strata
from fedstudy.outcomes.survival.survival_outcome import ENTRY, TIME
from fedstudy.preprocess.follow_up.risk_sets import RiskSets


class _Part(NamedTuple):
    """The risk sets of one cause at one site."""

    cause: int
    rows: Ints
    sets: RiskSets


class CoxLosses:
    """Rows that are left out are scored by what they add to the others' loss (Verweij and van Houwelingen 1993).

    Their own few risk sets would say too little.
    """

    def __init__(self, rows: TrainingRows, weights: Floats, efron: bool) -> None:
        self._weights, self._efron = weights, efron
        self._all, self._each = (
            _parts(rows, np.ones(len(rows.labels), dtype=bool)),
            [_parts(rows, own > 0) for own in weights],
        )

    def __call__(self, state: State, linear: Floats, extras: Floats) -> Losses:
        loss, held_out, residuals = 0.0, 0.0, np.zeros_like(linear)
        for parts, weights, own, found in zip(self._each, self._weights, linear, residuals, strict=True):
            loss += self._loss(parts, weights, own, found)
            if not weights.all():
                ones = np.ones(len(weights))
                held_out += self._loss(self._all, ones, own) - self._loss(parts, ones, own)
        return Losses(loss, held_out, residuals, np.zeros_like(extras))

    def _loss(self, parts: list[_Part], weights: Floats, linear: Floats, residuals: Floats | None = None) -> float:
        """Returns the loss at linear predictors [cause, row], and fills in any `residuals`."""
        loss = 0.0
        for cause, rows, sets in parts:
            for inner, _, own in strata(
                sets, np.zeros((len(rows), 0)), weights[rows], linear[cause, rows], self._efron
            ):
                loss += own.loss_of_events + own.ties.loss
                if residuals is not None:
                    residuals[cause, rows[inner]] += own.residuals()
        return loss


def _parts(rows: TrainingRows, kept: Mask) -> list[_Part]:
    assert rows.values is not None
    parts = []
    for place in distinct_numbers(rows.sites[kept]):
        own = np.flatnonzero(kept & (rows.sites == place))
        (times, entries), labels = rows.values[own].T[[TIME, ENTRY]], rows.labels[own]
        for label in np.unique(labels[labels > 0]).tolist():
            events = labels == label
            parts.append(_Part(label - 1, own, RiskSets.at(np.unique(times[events]), times, entries, events)))
    return parts
