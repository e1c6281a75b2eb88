"""Weights that let the patients whose state at a horizon is known stand for everyone.

A patient's weight is their step of the Kaplan-Meier curve. Without late entry, that equals the inverse of their
chance of being still uncensored, where an event comes before a censoring at the same time.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask

# The columns of a record's values. It is at risk at t if ENTRY < t <= TIME.
TIME, ENTRY = 0, 1


def ended_by(labels: Ints, values: Floats, horizon: float) -> Mask:
    """Marks the rows that have had an event of any cause."""
    return (labels > 0) & (values[:, TIME] <= horizon)


def followed_past(labels: Ints, values: Floats, horizon: float, closing: bool) -> Mask:
    """Marks the rows that are still followed. Where follow-up is `closing` then, those censored on the day count."""
    past = (values[:, TIME] >= horizon) & (labels == 0) if closing else values[:, TIME] > horizon
    return past & (values[:, ENTRY] < horizon)


@dataclass(frozen=True)
class Censoring:
    """Some rows' course up to a horizon. It has a step for each time of an event, and a last one for the horizon."""

    horizon: float
    closing: bool  # whether nobody is followed beyond the horizon
    times: Floats  # of the events
    at_risk: Floats  # [step]
    ending: Floats  # [step]
    rows: int

    @classmethod
    def of(cls, labels: Ints, values: Floats, horizon: float) -> Self | None:
        """Returns None if the rows do not show how many would be free of events at the horizon."""
        ended, closing = ended_by(labels, values, horizon), not followed_past(labels, values, horizon, False).any()
        times, past = np.unique(values[ended, TIME]), followed_past(labels, values, horizon, closing)
        if not past.any() and not (len(ended) and ended.all()):
            return None
        first, end, steps = *_steps(times, values, past), len(times) + 1
        at_risk = (np.bincount(first, minlength=steps + 1) - np.bincount(end, minlength=steps + 1)).cumsum()[:-1]
        ending = np.bincount(end[ended | past] - 1, minlength=steps)
        # With late entry, the curve can fall to 0 while others are yet to enter.
        if (ending == at_risk)[: len(times) - (not past.any())].any():
            return None
        return cls(horizon, closing, times, np.maximum(at_risk, 1.0), ending.astype(np.float64), len(labels))

    def weights(self, labels: Ints, values: Floats) -> Floats:
        """Returns the weights of these rows, or of some of them. Over all of them, the mean is 1."""
        _, end, known = self._place(labels, values)
        surviving = np.append(1, np.cumprod(1 - self.ending / self.at_risk)[:-1])
        return np.asarray(known * (self.rows * surviving / self.at_risk)[end - 1])

    def with_own_luck(self, labels: Ints, values: Floats, weighted: Floats) -> Floats:
        """Adds to `weighted` [sum, row] how each row moves the sum through everyone's weights. No sum changes.

        Each row's part is then its whole influence, so intervals allow for the weights' being estimated.
        """
        first, end, known = self._place(labels, values)
        steps, own = len(self.at_risk), np.maximum(end - 1, 0)
        by_step = np.array([np.bincount(own, part, steps) for part in weighted])
        later = by_step.sum(axis=1, keepdims=True) - by_step.cumsum(axis=1)
        lost = later / np.maximum(self.at_risk - self.ending, 1)
        gained = np.pad(((lost * self.ending - by_step) / self.at_risk).cumsum(axis=1), [(0, 0), (1, 0)])
        moved = gained[:, end] - gained[:, first] - known * lost[:, own]
        return np.asarray(weighted + moved + weighted.mean(axis=1, keepdims=True))

    def _place(self, labels: Ints, values: Floats) -> tuple[Ints, Ints, Mask]:
        past = followed_past(labels, values, self.horizon, self.closing)
        return *_steps(self.times, values, past), past | ended_by(labels, values, self.horizon)


def _steps(times: Floats, values: Floats, past: Mask) -> tuple[Ints, Ints]:
    """Returns the first step at which each row is at risk, and the first at which it no longer is."""
    return np.searchsorted(times, values[:, ENTRY], "right"), np.searchsorted(times, values[:, TIME], "right") + past
