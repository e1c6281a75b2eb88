"""What a site is told of a regression in each pass, and what it answers."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fedstudy.arrays import Array, Floats, first_rows, row_blocks
from fedstudy.federation.state import TypedState
from fedstudy.models.summed import TrainingRows


class Likelihood(NamedTuple):
    """Each row's part of a likelihood. Its arguments are the linear predictors, and then the extra parameters."""

    loss: Floats  # [row]: the negative log-likelihood
    scores: Floats  # [row, argument]: the log-likelihood's derivatives
    curvatures: Floats  # [row, argument, argument]: the loss's second derivatives

    def weighted(self, weights: Floats | None) -> "Likelihood":
        if weights is None:
            return self
        return Likelihood(self.loss * weights, self.scores * weights[:, None], self.curvatures * weights[:, None, None])


@dataclass(frozen=True)
class Derivatives(TypedState):
    """The sums of one pass. Their parameters are in the order of `Point.flat`."""

    loss: Array  # the negative log-likelihood
    gradient: Floats  # [parameter]: the log-likelihood's
    hessian: Floats  # [parameter, parameter]: the loss's
    rows: Array
    patients: Array
    meat: Floats | None = None  # the sum of each patient's score times its transpose, if the point is `clustered`
    weighted: Array | None = None  # is positive if the rows have weights, and so need robust errors
    pearson: Array | None = None  # the sum of squared Pearson residuals, if the dispersion is not known to be 1


@dataclass(frozen=True)
class Point(TypedState):
    """All that a site is told of one trial's fit."""

    parameters: Floats  # [linear predictor, column]
    extras: Floats  # [extra]: parameters that belong to no column, such as a dispersion
    passes: Array
    clustered: Array  # whether errors are robust, because some patient has several rows or the rows have weights
    blurred: Array  # whether the Hessian keeps secret weights after the first pass

    @property
    def flat(self) -> Floats:
        """All parameters, in the order of every gradient and matrix."""
        return np.concatenate([self.parameters.ravel(), self.extras])

    def moved(self, step: Floats) -> Self:
        """Returns the point after a step [parameter]."""
        own, extras = np.split(self.flat + step, [self.parameters.size])
        return replace(self, parameters=own.reshape(self.parameters.shape), extras=extras)

    def row_scores(self, columns: Floats, scores: Floats) -> Floats:
        """Returns each row's part of the gradient [row, parameter], from a `Likelihood`'s scores."""
        own, extras = np.hsplit(scores, [len(self.parameters)])
        return np.hstack([(own[:, :, None] * columns[:, None]).reshape(len(columns), self.parameters.size), extras])

    def derivatives(self, columns: Floats, rows: TrainingRows, likelihood: Likelihood) -> Derivatives:
        """Sums a likelihood that has one term for each row of `columns` [row, column]."""
        exact = likelihood.weighted(rows.weights)
        # In the first pass all rows have one curvature, so the Hessian would be a multiple of X'X. Two of those differ
        # by exactly the records that only one of them holds. Weights change the first step, and not where the fit ends.
        shown = exact if self.passes else exact.weighted(rows.secret_weights())
        if self.passes and self.blurred:
            shown = exact._replace(curvatures=exact.curvatures * blur(rows, 0)[:, None, None])
        scores = self.row_scores(columns, exact.scores) if self.clustered else None
        gradient, hessian = self.gradient(columns, shown.scores), self.hessian(columns, shown.curvatures)
        return summed(rows, float(exact.loss.sum()), gradient, hessian, scores)

    def gradient(self, columns: Floats, scores: Floats) -> Floats:
        own, extras = np.hsplit(scores, [len(self.parameters)])
        return np.concatenate([(own.T @ columns).ravel(), extras.sum(axis=0)])

    def hessian(self, columns: Floats, curvatures: Floats) -> Floats:
        return np.asarray(sum(self._hessian(columns[rows], curvatures[rows]) for rows in row_blocks(len(columns))))

    def _hessian(self, columns: Floats, curvatures: Floats) -> Floats:
        first = len(self.parameters)
        own = np.block([[columns.T * curvatures[:, a, b] @ columns for b in range(first)] for a in range(first)])
        if not self.extras.size:
            return own
        between = np.vstack([columns.T @ curvatures[:, a, first:] for a in range(first)])
        return np.block([[own, between], [between.T, curvatures[:, first:, first:].sum(axis=0)]])


def blur(rows: TrainingRows, draw: int) -> Floats:
    """Returns secret weights [row] that are near enough to 1 for Newton's steps to close in under them."""
    return (1 + rows.secret_weights(draw=draw + 1)) / 2


def summed(rows: TrainingRows, loss: float, gradient: Floats, hessian: Floats, scores: Floats | None) -> Derivatives:
    """Completes a site's sums. `scores` [row, parameter] are the rows' parts of the gradient, if errors are robust."""
    firsts = first_rows(rows.patients)
    by_patient = None if scores is None else np.add.reduceat(scores, firsts)
    return Derivatives(
        loss=np.array(loss),
        gradient=gradient,
        hessian=hessian,
        rows=np.array(len(rows.patients)),
        patients=np.array(len(firsts)),
        meat=None if by_patient is None else by_patient.T @ by_patient,
        weighted=None if rows.weights is None else np.array(1),
    )
