"""Pools the sites' estimates of one quantity, whose true value differs from site to site by a normal distribution."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, stdtrit

from fedstudy.arrays import Floats
from fedstudy.evaluation.comparison.intervals import ALPHA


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
        from scipy.optimize import brentq

        if not self.df:
            return np.nan
        # The likelihood can have two peaks, so a grid finds the higher one before the slope's root is sought.
        taus = np.append(0, self._taus)
        at = int(np.argmax(self._likelihood(taus)))
        low, high = taus[max(at - 1, 0)], taus[at + 1]
        if not self._slope(low) > 0 > self._slope(high):
            return float(taus[at])
        return float(brentq(self._slope, low, high, xtol=1e-14 * high))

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
        from scipy.optimize import brentq

        taus = self._taus
        # The prior is flat in tau, and the grid's steps grow with it.
        logs = np.log(taus) + self._likelihood(taus)
        weights = np.exp(logs - logs.max())
        sds = np.sqrt(taus**2 + 1 / (1 / (self.variances + taus[:, None] ** 2)).sum(axis=1))
        return float(brentq(lambda half: np.average(ndtr(-half / sds), weights=weights) - ALPHA / 2, 0, taus[-1]))

    @cached_property
    def _taus(self) -> Floats:
        return np.asarray(np.sqrt(self.estimates.var(ddof=1) + self.variances.min()) * np.geomspace(1e-4, 1e5, 600))

    def _likelihood(self, taus: Floats) -> Floats:
        """Returns the restricted log-likelihood of each tau, less a constant."""
        weights = 1 / (self.variances + taus[:, None] ** 2)
        total = weights.sum(axis=1)
        squares = weights * (self.estimates - (weights @ self.estimates / total)[:, None]) ** 2
        return np.asarray((np.log(weights).sum(axis=1) - np.log(total) - squares.sum(axis=1)) / 2)

    def _slope(self, tau: float) -> float:
        """Returns twice the derivative of that by tau's square."""
        weights = 1 / (self.variances + tau**2)
        pulls = weights * (self.estimates - weights @ self.estimates / weights.sum())
        return float(pulls @ pulls) - _beside_the_mean(weights)


def _beside_the_mean(weights: Floats) -> float:
    """Returns Σw − Σw² / Σw. It is summed over pairs, since one huge weight would round that difference to 0."""
    return float(2 * weights[1:] @ weights[:-1].cumsum() / weights.sum())


def plug_in_reach(tau: Floats, std_error: Floats, df: Floats) -> Floats:
    """Returns half the prediction interval that meta-analyses report, which takes tau as known."""
    return np.asarray(stdtrit(df, 1 - ALPHA / 2) * np.hypot(tau, std_error))
