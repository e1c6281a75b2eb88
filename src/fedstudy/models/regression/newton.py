"""Newton's method from sums, for any likelihood.

Each site turns a `Point` into `Derivatives`, and `Newton.after` takes a step from their total. The loop halves a step
that overshoots, applies or tunes the penalties, and finds collinearity, separation and cluster-robust errors.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from fedstudy.arrays import Array, Floats, Mask
from fedstudy.models.regression.derivatives import Derivatives, Point
from fedstudy.models.regression.penalties.elastic_net import Quadratic
from fedstudy.models.regression.ridge import best_penalty
from fedstudy.models.regression.uncertainty import Uncertainty

Penalty = float | Literal["auto"]

_MOST_PASSES = 100
_TUNING_PASSES = 15  # after so many, a penalty that still swings between two neighbours stays as it is
_COLLINEAR = 1e-10  # times the largest eigenvalue, with columns on one scale
_SETTLED = 1e-6  # twice the gain in log-likelihood that one more step promises
_CONVERGED = 1e-16
_ROUNDING = 1e-12  # a gain below this that has stopped falling is only rounding
_SETTLED_PASSES = 3  # after so many, a variance that still grows shows separation
# Under separation each pass moves some rows' logits by about 1, so the variance along that direction grows by e.
_GROWTH = 1.25
_FLAT = 1e-15  # a curvature this small, against the first pass's, is only rounding


@dataclass(frozen=True)
class Newton(Point, Uncertainty):
    """One trial's fit between two passes."""

    penalised: Mask  # [parameter]
    positive: Mask  # [parameter]: whether it must stay above 0
    l2: Array
    l1: Array
    tunes: Mask  # whether `l2`, and whether `l1`, is chosen from the sums
    penalised_basis: Floats  # as `basis`, with the directions that only the penalty determines
    step: Floats  # [parameter]: the last change
    loss: Array  # at the last accepted point, with the penalty
    gain: Array  # twice the gain in log-likelihood that the last step promised
    rows: Array
    patients: Array
    accepted: Array  # whether the last pass had exact sums, and did not overshoot
    settled: Array  # counts the passes in a row that promised almost no gain
    converged: Array
    done: Array

    @classmethod
    def start(
        cls,
        outputs: int,
        penalised: Mask,
        l2: Penalty = 0.0,
        l1: Penalty = 0.0,
        extras: Floats | None = None,
        positive: bool = False,
    ) -> Self:
        """Starts from parameters of 0, and these `extras`. `penalised` marks the design's columns that are shrunk.

        With `positive`, no step takes an extra parameter down to 0.
        """
        parameters, extras = np.zeros((outputs, len(penalised))), np.zeros(0) if extras is None else extras
        size, no, zero = parameters.size + len(extras), np.array(False), np.array(0)
        is_extra = np.arange(size) >= parameters.size
        return cls(
            **Uncertainty.none(size).arrays(),
            parameters=parameters,
            extras=extras,
            passes=zero,
            clustered=no,
            penalised=np.concatenate([np.tile(penalised, outputs), np.zeros(len(extras), dtype=bool)]),
            positive=is_extra & positive,
            l2=np.array(1.0 if l2 == "auto" else float(l2)),
            l1=np.array(1.0 if l1 == "auto" else float(l1)),
            tunes=np.array([l2 == "auto", l1 == "auto"]),
            penalised_basis=np.zeros((size, size)),
            step=np.zeros(size),
            loss=np.array(np.inf),
            gain=np.array(np.inf),
            rows=np.array(0.0),
            patients=np.array(0.0),
            accepted=no,
            settled=zero,
            converged=no,
            done=no,
        )

    @property
    def is_penalised(self) -> bool:
        return bool(self.l2 or self.l1)

    def small_sample_factor(self, parameters: int) -> float:
        """Returns what a sandwich for so many parameters is multiplied by, or 1 if the errors are not robust."""
        rows, patients = float(self.rows), float(self.patients)
        return patients / max(patients - 1, 1) * (rows - 1) / max(rows - parameters, 1) if self.clustered else 1.0

    def after(self, sums: Derivatives, other_gain: float = 0.0) -> Self:
        """Returns the fit after one more pass. It is not done while a fit that shares its passes has `other_gain`.

        Its `covariance` has no factor for a dispersion or a small sample.
        """
        fit = replace(self, passes=np.array(self.passes + 1), accepted=np.array(False))
        # The loss of a million rows has fewer right digits.
        if fit._penalised_loss(sums) > self.loss + _SETTLED + 1e-13 * abs(self.loss) and fit.passes < _MOST_PASSES:
            return replace(fit.moved(-self.step / 2), step=self.step / 2)
        if self.tunes[0] and fit.passes <= _TUNING_PASSES:
            fit = replace(fit, l2=np.array(best_penalty(self.flat, sums.gradient, sums.hessian, self.penalised)))
        hessian, loss = sums.hessian + np.diag(fit.l2 * self.penalised), fit._penalised_loss(sums)
        if fit.passes == 1:
            basis, unknown = _directions(sums.hessian)
            # The lasso leaves no slope infinite, as a ridge does not.
            held = hessian + np.diag(fit.l1 * self.penalised)
            fit = replace(fit, basis=basis, unknown=unknown, penalised_basis=_directions(held)[0])
        root = inverse_root(sums.hessian, fit.basis)
        step, gain = fit._step(sums, hessian, root)
        fit = replace(fit.moved(step), step=step, inverse=root @ root.T, gain=np.array(gain + other_gain))
        if fit.passes == 1:
            # Its rows may have had secret weights, so its step may lose a little. It is halved if it loses much.
            robust = bool(sums.patients < sums.rows or sums.weighted)
            counts = {"rows": np.array(sums.rows, dtype=float), "patients": np.array(sums.patients, dtype=float)}
            return replace(fit, clustered=np.array(robust), loss=np.array(loss + len(step)), **counts)
        return replace(fit._judged(self, sums, root), loss=loss, accepted=np.array(True))

    def _penalised_loss(self, sums: Derivatives) -> Array:
        slopes = self.flat[self.penalised]
        return np.array(sums.loss + self.l2 * (slopes**2).sum() / 2 + self.l1 * np.abs(slopes).sum())

    def _step(self, sums: Derivatives, hessian: Floats, root: Floats) -> tuple[Floats, float]:
        """Returns the step to the best point of the penalised quadratic, and twice the gain that it promises."""
        flat = self.flat
        if self.l1:
            step = Quadratic(flat, sums.gradient, sums.hessian, self.penalised).step(float(self.l2), float(self.l1))
            gain = step @ hessian @ step
        else:
            gradient = sums.gradient - self.l2 * self.penalised * flat
            root = inverse_root(hessian, self.penalised_basis) if self.l2 else root
            step = root @ (root.T @ gradient)
            gain = step @ gradient
        falls = self.positive & (step < -0.9 * flat)
        return step * (-0.9 * flat[falls] / step[falls]).min(initial=1), float(gain)

    def _judged(self, before: "Newton", sums: Derivatives, root: Floats) -> Self:
        """Decides whether the fit has converged, and along which directions it has no finite end."""
        settled = (before.settled + 1) * (self.gain < _SETTLED)
        converged, away = bool(self.gain < _CONVERGED), root[:, :0]
        if converged or settled >= _SETTLED_PASSES:
            away = _growing(root, sums.hessian, before.inverse)
            # Fisher's scoring closes in slowly, so a gain is only ignored where it is that of separation.
            finite = self.gain - ((away.T @ sums.hessian @ self.step) ** 2).sum()
            converged |= bool(finite < 1e-5 * self.gain or before.gain <= self.gain < _ROUNDING)
        given_up = bool(self.passes >= _MOST_PASSES)
        converged |= given_up and bool(settled >= _SETTLED_PASSES)
        # A fit that never converges vouches for no term.
        away = away if converged else root if given_up else root[:, :0]
        covariance, collapsed = _robust(root, sums) if self.clustered else (self.inverse, self.collapsed)
        return replace(
            self,
            covariance=covariance,
            collapsed=collapsed,
            separation=away @ away.T,
            settled=np.array(settled),
            converged=np.array(converged),
            done=np.array(converged or given_up),
        )


def _directions(hessian: Floats) -> tuple[Floats, Floats]:
    """Returns `basis` and `unknown` from the first pass's Hessian, in which every row weighs about the same."""
    scale = np.sqrt(np.where(np.diag(hessian) > 0, np.diag(hessian), 1))
    values, vectors = np.linalg.eigh(hessian / np.outer(scale, scale))
    known, vectors = values > _COLLINEAR * values.max(initial=0), vectors / scale[:, None]
    return vectors * known / np.sqrt(np.where(known, values, 1)), vectors * ~known


def inverse_root(hessian: Floats, basis: Floats) -> Floats:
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
    """Returns the sandwich covariance, and `collapsed`."""
    assert sums.meat is not None, "sites send it for a point that is clustered"
    spreads, axes = np.linalg.eigh(root.T @ sums.meat @ root)
    axes = root @ axes
    return (axes * spreads) @ axes.T, (axes * (spreads < 1e-4 * spreads.max(initial=0))) @ axes.T
