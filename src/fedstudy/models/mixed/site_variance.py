"""The variance of the sites' intercepts: how it moves from pass to pass, and its interval."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import chdtri

from fedstudy.arrays import Array, Floats
from fedstudy.federation.state import TypedState
from fedstudy.models.mixed.quadrature import VarianceSums
from fedstudy.models.regression.derivatives import Derivatives

_FLATTEST = 0.2  # the least curvature that a step relies on, as a share of the expected one


class Move(NamedTuple):
    """A change to the variance, which may depend on the step that the other parameters take."""

    alone: float
    gain: float  # twice the gain in log-likelihood that it promises
    ties: Floats  # [parameter]: how much less it is for each unit of their step

    def profiled(self, sums: Derivatives, cross: Floats) -> Derivatives:
        """Returns the other parameters' derivatives when the variance follows them, so their errors allow for it."""
        gradient = sums.gradient - cross * self.alone * self.ties.any()
        return replace(sums, gradient=gradient, hessian=sums.hessian - np.outer(cross, self.ties))


@dataclass(frozen=True)
class SiteVariance(TypedState):
    """One trial's variance between two passes. It starts at 0, where the model is the ordinary one."""

    site_variance: Array
    variance_step: Array  # the last change
    precisions: Floats  # the total of those in `VarianceSums`

    @classmethod
    def start(cls) -> Self:
        return cls(np.array(0.0), np.array(0.0), np.zeros(3))

    @property
    def sites(self) -> int:
        """The number of sites that have training rows."""
        return round(float(self.precisions[0]))

    def move(self, sums: VarianceSums, inverse: Floats, most: float) -> Move:
        """Chooses a change that keeps it between 0 and `most`. `inverse` inverts the other parameters' Hessian.

        Far from the maximum the likelihood is nothing like a parabola. Fisher's scoring takes the step there, since it
        is exact for sites of equal size. Newton's method takes over within a standard error.
        """
        variance, score, cross = float(self.site_variance), float(sums.variance_score), sums.variance_cross
        expected, explained = sums.precisions[2] / 2, float(cross @ inverse @ cross)
        if self.sites < 2 or not expected > 0:
            return Move(0.0, 0.0, 0 * cross)
        curvature = max(float(sums.variance_curvature) - explained, _FLATTEST * expected)
        if score**2 < expected and 0 < variance + score / curvature < most:
            curvature += explained
            return Move(score / curvature, score**2 / curvature, cross / curvature)
        change = float(np.clip(variance + score / expected, 0, min(10 * variance + most / 25, most))) - variance
        return Move(change, change * score, 0 * cross)

    def moved(self, change: float, most: float) -> Self:
        variance = np.array(np.clip(self.site_variance + change, 0, most))
        return replace(self, site_variance=variance, variance_step=np.array(variance - self.site_variance))

    def halved(self) -> Self:
        half = self.variance_step / 2
        return replace(self, site_variance=np.array(self.site_variance - half), variance_step=np.array(half))

    def interval(self, restricted: bool) -> Floats:
        """Returns the ends of an approximate 95% interval, which is skewed and can reach 0.

        The sites count as so many of equal size as would give the same information. The variance plus their sampling
        variance then follows a chi-squared distribution. Unless it is `restricted`, one of them goes to the mean.
        """
        _, first, second = self.precisions
        alike, total = first**2 / second, first / second
        df = max(alike - (not restricted), 1)
        squares = total * (df + (not restricted))
        return np.asarray(np.maximum(squares / chdtri(df, [0.025, 0.975]) - (total - self.site_variance), 0))
