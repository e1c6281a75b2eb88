"""Minimises Newton's quadratic under a ridge and a lasso penalty, at the coordinator.

Repeated in each pass, this is the proximal Newton method, and it ends at the exact penalised fit.
"""

import numpy as np

from fedstudy.arrays import Floats, Mask

_PULL = 1e-9  # a slight pull towards the present slopes makes the step unique, and vanishes as the fit converges


class Quadratic:
    """The loss as a quadratic in the penalised slopes, with the other parameters at their best for any slopes."""

    def __init__(self, parameters: Floats, gradient: Floats, hessian: Floats, penalised: Mask) -> None:
        free = ~penalised
        self._penalised, self._free_inverse = penalised, _pseudo_inverse(hessian[np.ix_(free, free)])
        self._through = self._free_inverse @ hessian[np.ix_(free, penalised)]
        self._free_step = self._free_inverse @ gradient[free]
        self._slopes = parameters[penalised]
        self._curvature = hessian[np.ix_(penalised, penalised)] - hessian[np.ix_(penalised, free)] @ self._through
        self._gradient = gradient[penalised] - self._through.T @ gradient[free]
        self._pull = _PULL * np.where(np.diag(hessian) > 0, np.diag(hessian), 1)[penalised]

    def step(self, l2: float, l1: float) -> Floats:
        """Returns the step [parameter] to the penalised minimum."""
        change, step = self.slopes(l2, l1, self._slopes) - self._slopes, np.zeros(len(self._penalised))
        step[self._penalised], step[~self._penalised] = change, self._free_step - self._through @ change
        return step

    def slopes(self, l2: float, l1: float, start: Floats) -> Floats:
        """Returns the penalised slopes, by an active set that begins with those that are not 0 in `start`."""
        pulled = self._curvature + np.diag(self._pull)
        curvature, target = pulled + l2 * np.eye(len(start)), self._gradient + pulled @ self._slopes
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
            # Of two copies of a column the first enters, whatever the rounding.
            strongest = np.abs(pulls).max(initial=0)
            if strongest <= l1 * (1 + 1e-8):
                break
            entering = np.argmax(np.abs(pulls) >= strongest * (1 - 1e-9))
            signs[entering] = np.sign(pulls[entering])
        return slopes


def _pseudo_inverse(hessian: Floats) -> Floats:
    scale = np.sqrt(np.where(np.diag(hessian) > 0, np.diag(hessian), 1))
    return np.asarray(np.linalg.pinv(hessian / np.outer(scale, scale), 1e-12, hermitian=True) / np.outer(scale, scale))
