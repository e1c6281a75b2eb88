"""Speeds up a fit whose Hessian is only near the loss's own, as with Fisher's scoring or Firth's correction."""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Floats
from fedstudy.federation.state import TypedState

_KEPT = 5


@dataclass(frozen=True)
class Secants(TypedState):
    """The last few points with their gradients, the oldest first."""

    earlier_points: Floats  # [pass, parameter]
    earlier_gradients: Floats

    @staticmethod
    def none(parameters: int) -> "Secants":
        return Secants(np.zeros((_KEPT, parameters)), np.zeros((_KEPT, parameters)))

    def after(self, point: Floats, gradient: Floats) -> "Secants":
        is_first = not self.earlier_gradients.any()
        each = ((self.earlier_points, point), (self.earlier_gradients, gradient))
        return Secants(*(np.tile(new, (_KEPT, 1)) if is_first else np.vstack([old[1:], new]) for old, new in each))

    def steering(self, hessian: Floats) -> Floats:
        """Returns the Hessian after a BFGS update by each recent step.

        A step counts if it was short and its curvature near the Hessian's, which rules out mere rounding.
        """
        steps, changes = np.diff(self.earlier_points, axis=0), -np.diff(self.earlier_gradients, axis=0)
        for step, change in zip(steps, changes, strict=True):
            pushed = hessian @ step
            expected, found = step @ pushed, step @ change
            if 0 < expected < 0.25 and expected / 10 < found < expected * 10:
                hessian = hessian + np.outer(change, change) / found - np.outer(pushed, pushed) / expected
        return hessian
