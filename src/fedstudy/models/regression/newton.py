"""Newton's method from sums, for any likelihood.

Each site turns a `Point` into `Derivatives`, and `Newton.after` takes a step from their total. The loop halves a step
that overshoots, applies or tunes a ridge penalty, and finds collinearity, separation and cluster-robust errors.
"""

from dataclasses import dataclass, fields, replace
from typing import Literal, Self

import numpy as np

from fedstudy.arrays import Array, Floats, Mask
from fedstudy.federation.state import TypedState
from fedstudy.models.regression.ridge import best_penalty
from fedstudy.models.regression.uncertainty import Uncertainty
from fedstudy.models.summed import TrainingRows

_MOST_PASSES = 100
_TUNING_PASSES = 15  # after so many, a penalty that still swings between two neighbours stays as it is
_COLLINEAR = 1e-10  # times the largest eigenvalue, with columns on one scale
_SETTLED = 1e-6  # twice the gain in log-likelihood that one more step promises
_CONVERGED = 1e-16
_SETTLED_PASSES = 3  # enough for a finite solution, since each pass then squares that gain
# Under separation each pass moves some rows' logits by about 1, so the variance along that direction grows by e.
_GROWTH = 1.25
_FLAT = 1e-15  # a curvature this small, against the first pass's, is only rounding


@dataclass(frozen=True)
class Derivatives(TypedState):
    """The sums of one pass. Their parameters are in the order of `Point.parameters.ravel()`."""

    loss: Array  # the negative log-likelihood
    gradient: Floats  # [parameter]: the log-likelihood's
    hessian: Floats  # [parameter, parameter]: the loss's
    rows: Array
    patients: Array
    meat: Floats | None = None  # the sum of each patient's score times its transpose, if the point is `clustered`


@dataclass(frozen=True)
class Point(TypedState):
    """All that a site is told of one trial's fit."""

    parameters: Floats  # [output, column]
    passes: Array
    clustered: Array  # whether some patient has several rows

    def derivatives(
        self, columns: Floats, rows: TrainingRows, loss: float, residuals: Floats, curvatures: Floats
    ) -> Derivatives:
        """Sums a likelihood that has one term for each row of `columns` [row, column].

        `residuals` [row, output] are the log-likelihood's derivatives by the linear predictors, and `curvatures`
        [row, output, output] are the loss's second derivatives.
        """
        # In the first pass all rows have one curvature, so the Hessian would be a multiple of X'X. Two of those differ
        # by exactly the records that only one of them holds. Weights change the first step, and not where the fit ends.
        weighted = columns if self.passes else columns * rows.secret_weights()[:, None]
        outputs, firsts = range(len(self.parameters)), np.flatnonzero(np.diff(rows.patients, prepend=-1))
        meat = None
        if self.clustered:
            scores = (residuals[:, :, None] * columns[:, None]).reshape(len(columns), self.parameters.size)
            by_patient = np.add.reduceat(scores, firsts)
            meat = by_patient.T @ by_patient
        return Derivatives(
            loss=np.array(loss),
            gradient=(residuals.T @ weighted).ravel(),
            hessian=np.block([[weighted.T * curvatures[:, a, b] @ columns for b in outputs] for a in outputs]),
            rows=np.array(len(columns)),
            patients=np.array(len(firsts)),
            meat=meat,
        )


@dataclass(frozen=True)
class Newton(Point, Uncertainty):
    """One trial's fit between two passes."""

    penalised: Mask  # [output, column]
    l2: Array
    tunes: Array  # whether `l2` is chosen from the sums
    penalised_basis: Floats  # as `basis`, with the directions that only the penalty determines
    step: Floats  # the last change to the parameters
    loss: Array  # at the last accepted point, with the penalty
    accepted: Array  # whether the last pass had exact sums, and did not overshoot
    settled: Array  # counts the passes in a row that promised almost no gain
    done: Array

    @classmethod
    def start(cls, outputs: int, penalised: Mask, l2: float | Literal["auto"]) -> Self:
        """Starts from parameters of 0. `penalised` marks the design's columns that `l2` shrinks."""
        parameters = np.zeros((outputs, len(penalised)))
        square, no = np.zeros((parameters.size, parameters.size)), np.array(False)
        return cls(
            **{field.name: square for field in fields(Uncertainty)},
            parameters=parameters,
            passes=np.array(0),
            clustered=no,
            penalised=np.tile(penalised, (outputs, 1)),
            l2=np.array(1.0 if l2 == "auto" else l2),
            tunes=np.array(l2 == "auto"),
            penalised_basis=square,
            step=parameters,
            loss=np.array(np.inf),
            accepted=no,
            settled=np.array(0),
            done=no,
        )

    def after(self, sums: Derivatives, other_gain: float = 0.0) -> Self:
        """Returns the fit after one more pass. It is not done while a fit that shares its passes has `other_gain`."""
        fit = replace(self, passes=np.array(self.passes + 1), accepted=np.array(False))
        if fit._penalised_loss(sums) > self.loss + _SETTLED and fit.passes < _MOST_PASSES:
            return replace(fit, parameters=self.parameters - self.step / 2, step=self.step / 2)
        if self.tunes and fit.passes <= _TUNING_PASSES:
            chosen = best_penalty(self.parameters.ravel(), sums.gradient, sums.hessian, self.penalised.ravel())
            fit = replace(fit, l2=np.array(chosen))

        penalty, loss = fit.l2 * self.penalised, fit._penalised_loss(sums)
        gradient = sums.gradient - (penalty * self.parameters).ravel()
        hessian = sums.hessian + np.diag(penalty.ravel())
        if fit.passes == 1:
            basis, unknown = _directions(sums.hessian)
            fit = replace(fit, basis=basis, unknown=unknown, penalised_basis=_directions(hessian)[0])
        penalised_root = _root(hessian, fit.penalised_basis)
        step = (penalised_root @ (penalised_root.T @ gradient)).reshape(self.parameters.shape)
        root = _root(sums.hessian, fit.basis) if fit.l2 else penalised_root
        fit = replace(fit, parameters=self.parameters + step, step=step, inverse=root @ root.T)
        if fit.passes == 1:
            # Its rows may have had secret weights, so it says nothing of the loss or of convergence.
            return replace(fit, clustered=np.array(sums.patients < sums.rows))

        gain = other_gain + step.ravel() @ gradient
        settled = (self.settled + 1) * (gain < _SETTLED)
        converged, given_up = gain < _CONVERGED or settled >= _SETTLED_PASSES, fit.passes >= _MOST_PASSES
        # A fit that never converges vouches for no term.
        away = _growing(root, sums.hessian, self.inverse) if converged else root if given_up else root[:, :0]
        covariance, collapsed = _robust(root, sums) if self.clustered else (fit.inverse, self.collapsed)
        return replace(
            fit,
            covariance=covariance,
            collapsed=collapsed,
            separation=away @ away.T,
            loss=loss,
            accepted=np.array(True),
            settled=np.array(settled),
            done=np.array(converged or given_up),
        )

    def _penalised_loss(self, sums: Derivatives) -> Array:
        return np.array(sums.loss + self.l2 * ((self.parameters[self.penalised] ** 2).sum() / 2))


def _directions(hessian: Floats) -> tuple[Floats, Floats]:
    """Returns `basis` and `unknown` from the first pass's Hessian, in which every row weighs about the same."""
    scale = np.sqrt(np.where(np.diag(hessian) > 0, np.diag(hessian), 1))
    values, vectors = np.linalg.eigh(hessian / np.outer(scale, scale))
    known, vectors = values > _COLLINEAR * values.max(), vectors / scale[:, None]
    return vectors * known / np.sqrt(np.where(known, values, 1)), vectors * ~known


def _root(hessian: Floats, basis: Floats) -> Floats:
    """Returns a matrix that, times its own transpose, is the Hessian's inverse within the basis."""
    basis = basis[:, basis.any(axis=0)]
    curvatures, axes = np.linalg.eigh(basis.T @ hessian @ basis)
    root: Floats = basis @ axes / np.sqrt(np.maximum(curvatures, _FLAT))
    # Beside large curvatures, a skewed input's small one has few right digits. Once all are near 1, it has them all.
    curved = curvatures > 100 * _FLAT
    curvatures, axes = np.linalg.eigh(root[:, curved].T @ hessian @ root[:, curved])
    root[:, curved] = root[:, curved] @ axes / np.sqrt(np.maximum(curvatures, 0.1))
    return root


def _growing(root: Floats, hessian: Floats, earlier_inverse: Floats) -> Floats:
    """Returns the directions whose variance still grows though the likelihood has levelled off: those that separate.

    How far it has grown says nothing: a skewed input's also grows a millionfold, and then stops.
    """
    dual = hessian @ root
    shares, axes = np.linalg.eigh(dual.T @ earlier_inverse @ dual)
    return np.asarray(root @ axes[:, shares < 1 / _GROWTH])


def _robust(root: Floats, sums: Derivatives) -> tuple[Floats, Floats]:
    """Returns the cluster-robust covariance, with the usual small-sample factor, and `collapsed`."""
    assert sums.meat is not None, "sites send it for a point that is clustered"
    rows, patients = float(sums.rows), float(sums.patients)
    factor = patients / max(patients - 1, 1) * (rows - 1) / max(rows - root.shape[1], 1)
    spreads, axes = np.linalg.eigh(root.T @ sums.meat @ root)
    axes = root @ axes
    return factor * (axes * spreads) @ axes.T, (axes * (spreads < 1e-4)) @ axes.T
