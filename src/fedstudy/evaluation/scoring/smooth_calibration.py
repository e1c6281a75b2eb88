"""A smooth calibration curve: the regression of the outcome on a restricted cubic spline of the model's score."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from fedstudy.arrays import Floats
from fedstudy.models.regression.terms.spline_basis import knot_quantiles, pieces
from fedstudy.outcomes.outcome import Outcome

SHARES = np.concatenate([[0.005, 0.01], np.arange(1, 50) / 50, [0.99, 0.995]])  # of the records, below each point
FEWEST_EVENTS = 15  # five for each parameter of the simplest curve
_STEPS, _FARTHEST = 50, 15


class SmoothCurve(NamedTuple):
    """Its points lie at the quantiles SHARES of the predictions."""

    predicted: Floats
    observed: Floats
    low: Floats
    high: Floats
    outcome_below: Floats  # the share of the cases, or of the outcome's sum, that is below each point


def knots_for(events: float) -> int:
    return 3 if events < 100 else 4 if events < 500 else 5


def smooth_curve(outcome: Outcome, groups: Floats, events: float, inflation: float) -> SmoothCurve | None:
    """Fits the curve to `risk_groups`, or returns None if they do not bear one.

    `inflation` multiplies the variance, for a dispersion and for patients who are in the sums several times.
    """
    rows, _, observed, scores = groups[:, groups[0] > 0]
    order = np.argsort(scores / rows, kind="stable")
    rows, observed, scores = rows[order], observed[order], (scores / rows)[order]
    if events < FEWEST_EVENTS or len(np.unique(scores.round(9))) < 3:
        return None
    below = (rows.cumsum() - rows / 2) / rows.sum()
    knots, points = (np.interp(shares, below, scores) for shares in (knot_quantiles(knots_for(events)), SHARES))
    centre, spread = np.average(scores, weights=rows), np.ptp(scores)

    def design(at: Floats) -> Floats:
        bends = pieces(at, knots, max(len(np.unique(knots)) - 2, 0))
        return np.column_stack([np.ones(len(at)), (at - centre) / spread, bends / spread])

    columns = design(scores)
    parameters = np.append(centre, np.zeros(columns.shape[1] - 1))
    for _ in range(_STEPS):
        means = outcome.mean_of(columns @ parameters)
        covariance = np.linalg.pinv(columns.T * (rows * outcome.variance_of(means)) @ columns, hermitian=True)
        move = covariance @ columns.T @ (observed - rows * means)
        # A long step would overshoot, unless the regression is linear.
        reach = 0 if outcome.in_units else np.abs(columns @ move).max()
        parameters = parameters + move / max(reach / 2, 1)
        if reach < 1e-9:
            break
    at = design(points)
    linear, errors = at @ parameters, np.sqrt(np.maximum(inflation * (at @ covariance * at).sum(axis=1), 0))
    if reach >= 1e-9 or (not outcome.in_units and errors.max() > _FARTHEST):
        return None
    ends = (outcome.mean_of(linear + sign * ndtri(0.975) * errors) for sign in (0, -1, 1))
    held = np.interp(SHARES, np.append(0, rows.cumsum() / rows.sum()), np.append(0, observed.cumsum()))
    return SmoothCurve(outcome.mean_of(points), next(ends), next(ends), next(ends), held / (observed.sum() or np.nan))
