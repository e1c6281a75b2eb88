"""Newton's method from sums, for any likelihood.

Each site turns a `Point` into `Derivatives`, and `Newton.after` takes a step from their total. The loop halves a step
that overshoots, applies or tunes the penalties, and finds collinearity, separation and cluster-robust errors.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from fedstudy.arrays import Array, Floats, Mask
from fedstudy.models.regression.derivatives import Derivatives, Point
from fedstudy.models.regression.penalties.cross_validation import best_penalties
from fedstudy.models.regression.penalties.elastic_net import Quadratic
from fedstudy.models.regression.uncertainty import Uncertainty, directions, inverse_root

Penalty = float | Literal["auto"]

_MOST_PASSES = 200
_SETTLED = 1e-6  # twice the gain in log-likelihood that one more step promises
_CONVERGED = 1e-16
_ROUNDING = 1e-12  # a gain below this that has stopped falling is only rounding
_SETTLED_PASSES = 3  # after so many, a variance that still grows shows separation
# Under separation each pass moves some rows' logits by about 1, so the variance along that direction grows by e.
_GROWTH = 1.25


@dataclass(frozen=True)
class Newton(Point, Uncertainty):
    """One trial's fit between two passes."""

    penalised: Mask  # [parameter]
    positive: Mask  # [parameter]: whether it must stay above 0
    l2: Array
    l1: Array
    tunes: Mask  # whether `l2`, and whether `l1`, is chosen from the sums
    given: Floats  # `l2` and `l1`, where they are not chosen
    is_tuning: Array  # whether this is still the pilot fit, at whose end they are chosen
    effective: Array  # the number of parameters, of which a shrunken one counts as less than one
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
        squares: bool = True,
    ) -> Self:
        """Starts from parameters of 0, and these `extras`. `penalised` marks the design's columns that are shrunk.

        With `positive`, no step takes an extra parameter down to 0. Without `squares` its matrices are empty, and it
        only holds a fit that is made another way.
        """
        parameters, extras = np.zeros((outputs, len(penalised))), np.zeros(0) if extras is None else extras
        size, no, zero = parameters.size + len(extras), np.array(False), np.array(0)
        is_extra = np.arange(size) >= parameters.size
        tunes = np.array([l2 == "auto", l1 == "auto"])
        given = np.array([0.0 if size == "auto" else float(size) for size in (l2, l1)])
        # The pilot's ridge expects a linear predictor with an SD of about 1, so that fit is finite and near the last.
        pilot = max(float(penalised.sum()), 1.0)
        return cls(
            **Uncertainty.none(size * squares).arrays(),
            parameters=parameters,
            extras=extras,
            passes=zero,
            clustered=no,
            blurred=no,
            penalised=np.concatenate([np.tile(penalised, outputs), np.zeros(len(extras), dtype=bool)]),
            positive=is_extra & positive,
            l2=np.array(pilot if tunes.any() else given[0]),
            l1=np.array(0.0 if tunes.any() else given[1]),
            tunes=tunes,
            given=given,
            is_tuning=np.array(tunes.any()),
            effective=np.array(0.0),
            penalised_basis=np.zeros((size * squares, size * squares)),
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

    @property
    def residual_df(self) -> float:
        return float(self.rows - self.effective)

    def small_sample_factor(self, parameters: int) -> float:
        """Returns what a sandwich for so many parameters is multiplied by, or 1 if the errors are not robust."""
        rows, patients = float(self.rows), float(self.patients)
        return patients / max(patients - 1, 1) * (rows - 1) / max(rows - parameters, 1) if self.clustered else 1.0

    def after(
        self, sums: Derivatives, other_gain: float = 0.0, steering: Floats | None = None, slack: float = 0.0
    ) -> Self:
        """Returns the fit after one more pass. It is not done while a fit that shares its passes has `other_gain`.

        `steering` takes the Hessian's place in the step. A step is halved if the loss has risen by over `slack`.
        The fit's `covariance` has no factor for a dispersion or a small sample.
        """
        fit = replace(self, passes=np.array(self.passes + 1), accepted=np.array(False))
        loss = fit._penalised_loss(sums)
        # The loss of a million rows has fewer right digits.
        if loss > self.loss + _SETTLED + slack + 1e-13 * abs(self.loss) and fit.passes < _MOST_PASSES:
            return replace(fit.moved(-self.step / 2), step=self.step / 2)
        if fit.passes == 1:
            fit = fit._first_seen(sums)
        root = inverse_root(sums.hessian, fit.basis)
        fit = replace(fit, inverse=root @ root.T)
        if steering is None:
            stepped = fit._stepped(sums, other_gain, None if fit.is_penalised else root)
        else:
            stepped = fit._stepped(replace(sums, hessian=steering), other_gain)
        if fit.passes == 1:
            # Its rows may have had secret weights, so its step may lose a little. It is halved if it loses much.
            return replace(stepped, loss=np.array(loss + len(fit.flat)))
        stepped = replace(stepped._judged(self, sums, root, other_gain), loss=loss, accepted=np.array(True))
        if stepped.done and fit.is_tuning:
            fit = fit._tuned(sums)
            return replace(fit._stepped(sums, other_gain).reopened(), loss=np.array(fit._penalised_loss(sums) + 1))
        if stepped.done and fit.is_penalised:
            quadratic = Quadratic(self.flat, sums.gradient, sums.hessian, self.penalised)
            return replace(stepped, effective=np.array(quadratic.effective_parameters(float(fit.l2), float(fit.l1))))
        return stepped

    def reopened(self) -> Self:
        """Returns the fit as one that must converge again, because its loss has changed."""
        no = np.array(False)
        return replace(self, loss=np.array(np.inf), settled=np.array(0), converged=no, done=no)

    def _penalised_loss(self, sums: Derivatives) -> Array:
        slopes = self.flat[self.penalised]
        return np.array(sums.loss + self.l2 * (slopes**2).sum() / 2 + self.l1 * np.abs(slopes).sum())

    def _first_seen(self, sums: Derivatives) -> Self:
        basis, unknown = directions(sums.hessian)
        fit = replace(self, basis=basis, unknown=unknown)._with_penalised_basis(sums)
        return replace(
            fit,
            clustered=np.array(bool(sums.patients < sums.rows or sums.weighted)),
            rows=np.array(sums.rows, dtype=float),
            patients=np.array(sums.patients, dtype=float),
            effective=np.array(float(fit.rank)),
        )

    def _with_penalised_basis(self, sums: Derivatives) -> Self:
        held = directions(sums.hessian + np.diag(self.l2 * self.penalised))[0] if self.l2 else self.basis
        return replace(self, penalised_basis=held)

    def _tuned(self, sums: Derivatives) -> Self:
        given = (None if tuned else float(size) for size, tuned in zip(self.given, self.tunes, strict=True))
        l2, l1 = best_penalties(self.flat, sums, self.penalised, *given)
        return replace(self, l2=np.array(l2), l1=np.array(l1), is_tuning=np.array(False))._with_penalised_basis(sums)

    def _stepped(self, sums: Derivatives, other_gain: float, root: Floats | None = None) -> Self:
        """Moves to the best point of the penalised quadratic, whose `inverse_root` may be known already."""
        flat, hessian = self.flat, sums.hessian + np.diag(self.l2 * self.penalised)
        if self.l1:
            step = Quadratic(flat, sums.gradient, sums.hessian, self.penalised).step(float(self.l2), float(self.l1))
            gain = step @ hessian @ step
        else:
            root = inverse_root(hessian, self.penalised_basis) if root is None else root
            whitened = root.T @ (sums.gradient - self.l2 * self.penalised * flat)
            step, gain = root @ whitened, whitened @ whitened
        falls = self.positive & (step < -0.9 * flat)
        step = step * (-0.9 * flat[falls] / step[falls]).min(initial=1)
        return replace(self.moved(step), step=step, gain=np.array(gain + other_gain))

    def _judged(self, before: "Newton", sums: Derivatives, root: Floats, other_gain: float) -> Self:
        """Decides whether the fit has converged, and along which directions it has no finite end."""
        settled = (before.settled + 1) * (self.gain < _SETTLED)
        converged, away = bool(self.gain < _CONVERGED), root[:, :0]
        if converged or settled >= _SETTLED_PASSES:
            away = _growing(root, sums.hessian, before.inverse)
            # Fisher's scoring closes in slowly, so a gain is only ignored where it is that of separation.
            rest = self.step - away @ (away.T @ sums.hessian @ self.step)
            finite = other_gain + rest @ (sums.hessian @ rest + self.l2 * self.penalised * rest)
            converged |= bool((away.size and finite < 1e-5 * self.gain) or before.gain <= self.gain < _ROUNDING)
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
