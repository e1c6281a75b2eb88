"""The first and second derivatives of each row's loss, from which trees grow. They follow XGBoost's objectives."""

import numpy as np

from fedstudy.arrays import Floats
from fedstudy.data.records import Rows
from fedstudy.models.losses.loss import MOST_EXPECTED
from fedstudy.models.trees.forest import TreeSetup
from fedstudy.models.trees.outcome_bands import Bands

_MOST_LOGIT = 30.0  # keeps a sum of relative hazards far from overflowing


class Derivatives:
    """One trial's training rows at one site. Logits, gradients and hessians are [output, row].

    No row's numbers depend on the other rows, even in their rounding.
    """

    def __init__(self, setup: TreeSetup, rows: Rows) -> None:
        values, bands = rows.values, Bands.find(setup.state)
        values = bands.blurred(values) if bands and values is not None else values
        self._setup, self._targets = setup, setup.loss.targets(setup.state, rows.labels, values, rows.patients)
        self._truth = rows.labels == np.arange(len(setup.counts))[-setup.outputs :, None]

    def at(self, logits: Floats, factors: Floats) -> tuple[Floats, Floats]:
        """Returns gradients and hessians before any class weights. `factors` [output, period] multiply the hazard."""
        if self._targets is None:
            return self._of_classes(logits)
        observed, _, expected = self._targets
        if not self._setup.loss.periods:
            return logits - observed.T, np.ones_like(logits)
        means = np.minimum(_relative(logits) * (expected * factors).sum(axis=-1).T, MOST_EXPECTED * (1 + observed.T))
        return means - observed.T, means * self._setup.damping

    def _of_classes(self, logits: Floats) -> tuple[Floats, Floats]:
        if self._setup.outputs == 1:
            risks = 1 / (1 + np.exp(np.minimum(-logits, 700)))
            return risks - self._truth, risks * (1 - risks)
        odds = np.exp(logits - logits.max(axis=0))
        # They are added class by class, since numpy's own order of adding depends on the number of rows.
        risks = odds / sum(odds)
        return risks - self._truth, 2 * risks * (1 - risks)

    def by_period(self, logits: Floats) -> Floats:
        """Returns the events [(observed, expected), output, period], in fixed point. Every factor is taken as 1."""
        assert self._targets is not None
        (observed, period, expected), unit = self._targets, self._setup.unit
        events = [np.bincount(*cause, expected.shape[-1]) for cause in zip(period.T, observed.T, strict=True)]
        each = np.minimum(expected * _relative(logits).T[..., None], 100 * MOST_EXPECTED)
        return np.stack([np.array(events) * unit, np.rint(each * unit).sum(axis=0)])


def _relative(logits: Floats) -> Floats:
    return np.asarray(np.exp(np.minimum(logits, _MOST_LOGIT)))


def best_factors(sums: Floats) -> Floats:
    """Returns the factors [output, period] with which each period expects as many events as it has."""
    observed, expected = sums
    return np.asarray(observed / np.maximum(expected, 1))
