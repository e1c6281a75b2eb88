"""Minimises Newton's quadratic under a ridge and a lasso penalty, at the coordinator.

Repeated in each pass, this is the proximal Newton method, and it ends at the exact penalised fit.
"""

import numpy as np

from fedstudy.arrays import Floats, Mask

_PULL = 1e-9  # a slight pull towards the present slopes makes the step unique, and vanishes as the fit converges


class Quadratic:
    """The loss as a quadratic in the penalised slopes, with the other parameters at their best for any slopes."""

    def __init__(self, parameters: Floats, gradient: Floats, hessian: Floats, penalised: Mask) -> None:
        free, self._penalised, self._slopes = ~penalised, penalised, parameters[penalised]
        diagonal = np.where(np.diag(hessian) > 0, np.diag(hessian), 1)
        scale = np.sqrt(np.outer(diagonal[free], diagonal[free]))
        inverse = np.linalg.pinv(hessian[np.ix_(free, free)] / scale, 1e-12, hermitian=True) / scale
        self.free_rank = round(float((inverse * hessian[np.ix_(free, free)]).sum()))
        self._through, self._free_step = inverse @ hessian[np.ix_(free, penalised)], inverse @ gradient[free]
        self._gradient = gradient[penalised] - self._through.T @ gradient[free]
        self._pull = _PULL * diagonal[penalised]
        self.curvature = hessian[np.ix_(penalised, penalised)] - hessian[np.ix_(penalised, free)] @ self._through
        self.target = self._gradient + self.curvature @ self._slopes  # the gradient where all slopes are 0

    def of_slopes(self, covariance: Floats) -> Floats:
        """Returns the covariance of the slopes' gradient, from that of the whole gradient."""
        taken = np.eye(len(covariance))[self._penalised]
        taken[:, ~self._penalised] = -self._through.T
        return np.asarray(taken @ covariance @ taken.T)

    def held(self, l2: float) -> Floats:
        """Returns the curvature under a ridge. It has an inverse even with no ridge."""
        return np.asarray(self.curvature + np.diag(self._pull + l2))

    def rise(self, slopes: Floats) -> float:
        """Returns how much higher the loss is at these slopes than at the present ones, without any penalty."""
        change = slopes - self._slopes
        return float(change @ (self.curvature @ change / 2 - self._gradient))

    def effective_parameters(self, l2: float, l1: float) -> float:
        """Returns the degrees of freedom of the present fit, if it is the one under these penalties."""
        free = (self._slopes != 0) | (l1 == 0)
        active = np.ix_(free, free)
        return self.free_rank + float((np.linalg.inv(self.held(l2)[active]) * self.curvature[active]).sum())

    def step(self, l2: float, l1: float) -> Floats:
        """Returns the step [parameter] to the penalised minimum."""
        change, step = self.slopes(l2, l1, self._slopes) - self._slopes, np.zeros(len(self._penalised))
        step[self._penalised], step[~self._penalised] = change, self._free_step - self._through @ change
        return step

    def slopes(self, l2: float, l1: float, start: Floats) -> Floats:
        """Returns the penalised slopes, by an active set that begins with those that are not 0 in `start`."""
        curvature, target = self.held(l2), self.target + self._pull * self._slopes
        slopes, signs = start.copy(), np.sign(start)
        # The loss falls in each turn, so no set comes twice. The limit only guards against rounding.
        for _ in range(20 * len(start) + 1):
            active, best = signs != 0, np.zeros(len(start))
            best[active] = np.linalg.solve(curvature[np.ix_(active, active)], (target - l1 * signs)[active])
            if len(crossing := np.flatnonzero(best * signs < 0)):
                shares = slopes[crossing] / (slopes - best)[crossing]
                slopes += shares.min() * (best - slopes)
                slopes[crossing[shares.argmin()]] = signs[crossing[shares.argmin()]] = 0
                continue
            slopes, pulls = best, np.where(active, 0, target - curvature @ best)
            if (strongest := np.abs(pulls).max(initial=0)) <= l1 * (1 + 1e-8):
                break
            # Of two copies of a column the first enters, whatever the rounding.
            entering = np.argmax(np.abs(pulls) >= strongest * (1 - 1e-9))
            signs[entering] = np.sign(pulls[entering])
        return slopes
