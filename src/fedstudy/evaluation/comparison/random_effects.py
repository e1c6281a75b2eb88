"""Pools the sites' estimates of one quantity, whose true value differs from site to site by a normal distribution."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, stdtrit

from fedstudy.arrays import Floats
from fedstudy.cores import cached_property
from fedstudy.evaluation.comparison.intervals import ALPHA

_GRID = np.append(0, np.geomspace(1e-4, 1e5, 600))  # of tau, in units of the estimates' own spread
_STEPS = 200


@dataclass(frozen=True)
class RandomEffects:
    """A meta-analysis by restricted maximum likelihood (REML), with Hartung and Knapp's standard error.

    One site gives its own estimate and error, and no tau.
    """

    estimates: Floats  # [site]
    variances: Floats  # [site]: the squares of their standard errors, which must be above 0

    @property
    def df(self) -> int:
        return len(self.estimates) - 1

    @cached_property
    def tau(self) -> float:
        """The SD of the sites' true values."""
        if not self.df:
            return np.nan
        # The likelihood can have two peaks, so a grid finds the higher one before the slope's root is sought.
        taus, at = self._taus, int(np.argmax(self._likelihoods))
        low, high = taus[max(at - 1, 0)], taus[at + 1]
        if not self._slope(low**2) > 0 > self._slope(high**2):
            return float(taus[at])
        return float(np.sqrt(_root(self._slope, low**2, high**2)))

    @cached_property
    def weights(self) -> Floats:
        """Each site's share of the mean."""
        weights: Floats = 1 / (self.variances + np.nan_to_num(self.tau) ** 2)
        return np.asarray(weights / weights.sum())

    @property
    def mean(self) -> float:
        return float(self.weights @ self.estimates)

    @property
    def deviations(self) -> Floats:
        """Each site's part of the mean's error. Their squares add up to its variance."""
        if not self.df:
            return np.sqrt(self.variances)
        return np.asarray(np.sqrt(self.weights / self.df) * (self.estimates - self.mean))

    @property
    def std_error(self) -> float:
        return float(np.linalg.norm(self.deviations))

    @property
    def within(self) -> float:
        """A typical site's sampling variance, as Higgins and Thompson define it for I-squared."""
        return self.df / _beside_the_mean(1 / self.variances) if self.df else np.nan

    def reach(self) -> float:
        """Returns half a prediction interval that averages over every tau by its likelihood. It needs three sites."""
        # The prior is flat in tau, and the grid's steps grow with it.
        taus = self._taus[1:]
        logs = np.log(taus) + self._likelihoods[1:]
        weights = np.exp(logs - logs.max())
        weights, sds = weights / weights.sum(), np.sqrt(taus**2 + 1 / self._precisions[1:].sum(axis=1))
        # The share that lies beyond a reach is convex in it, so Newton's steps rise to the root from 0.
        half = 0.0
        for _ in range(_STEPS):
            density = weights @ (np.exp(-((half / sds) ** 2) / 2) / sds) / np.sqrt(2 * np.pi)
            half += (step := float((weights @ ndtr(-half / sds) - ALPHA / 2) / density))
            if step <= 1e-8 * half:
                break
        return half

    @cached_property
    def _taus(self) -> Floats:
        return np.asarray(np.sqrt(self.estimates.var(ddof=1) + self.variances.min()) * _GRID)

    @cached_property
    def _precisions(self) -> Floats:
        """The sites' weights, as [tau, site]."""
        return np.asarray(1 / (self.variances + self._taus[:, None] ** 2))

    @cached_property
    def _likelihoods(self) -> Floats:
        """The restricted log-likelihood of each tau, less a constant."""
        weights = self._precisions
        total = weights.sum(axis=1)
        squares = weights * (self.estimates - (weights @ self.estimates / total)[:, None]) ** 2
        return np.asarray((np.log(weights).sum(axis=1) - np.log(total) - squares.sum(axis=1)) / 2)

    def _slope(self, between: float) -> float:
        """Returns twice the derivative of that by tau's square, which is the variance `between` sites."""
        weights = 1 / (self.variances + between)
        pulls = weights * (self.estimates - weights @ self.estimates / weights.sum())
        return float(pulls @ pulls) - _beside_the_mean(weights)


def _root(function: Callable[[float], float], one: float, other: float) -> float:
    """Finds a root between two ends by the Illinois method. Importing scipy.optimize would slow a small study."""
    at_one, at_other, enough = function(one), function(other), 1e-14 * other
    for _ in range(_STEPS):
        middle = other - at_other * (other - one) / (at_other - at_one)
        if abs(middle - other) <= enough or not (at_middle := function(middle)):
            break
        one, at_one = (other, at_other) if (at_middle > 0) != (at_other > 0) else (one, at_one / 2)
        other, at_other = middle, at_middle
    return middle


def _beside_the_mean(weights: Floats) -> float:
    """Returns Σw − Σw² / Σw. It is summed over pairs, since one huge weight would round that difference to 0."""
    return float(2 * weights[1:] @ weights[:-1].cumsum() / weights.sum())


def plug_in_reach(tau: Floats, std_error: Floats, df: Floats) -> Floats:
    """Returns half the prediction interval that meta-analyses report, which takes tau as known."""
    return np.asarray(stdtrit(df, 1 - ALPHA / 2) * np.hypot(tau, std_error))
