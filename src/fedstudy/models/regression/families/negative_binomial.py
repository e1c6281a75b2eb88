"""Negative binomial regression, in which a count with mean mu has the variance mu + mu^2 / theta.

Its extra parameter is the root of 1 / theta. Counts with no overdispersion have their best fit where that is 0, which
is an ordinary point of the likelihood, and the fit is then Poisson's.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
from numpy.polynomial import Polynomial
from scipy.special import digamma, gammaln, polygamma

from fedstudy.arrays import Floats, State
from fedstudy.models.regression.coefficients import Quantity
from fedstudy.models.regression.derivatives import Derivatives, Likelihood
from fedstudy.models.regression.estimates import Estimand
from fedstudy.models.regression.families.poisson import CountRegression, counts_and_offsets
from fedstudy.models.regression.newton import Newton
from fedstudy.models.summed import TrainingRows
from fedstudy.preprocess.pipeline import Pipeline

_SMALL = 0.01  # below this the closed forms cancel, and series take over
_POISSON = 1e-5  # a root below this is a theta over 1e10
_LOG_RATIO = Polynomial([(-1) ** power / (power + 1) for power in range(10)])  # of log(1 + z) / z
_STIRLING = Polynomial([0, 1 / 12, 0, -1 / 360, 0, 1 / 1260])  # what Stirling's formula leaves of log gamma(1 / z)
_SERIES = [[series, series.deriv(), series.deriv(2)] for series in (_LOG_RATIO, _STIRLING)]


class NegativeBinomial(CountRegression):
    type: str = "negative_binomial"

    title: ClassVar = "a negative binomial regression"
    extras_are_dispersions: ClassVar = True

    def first_extras(self, pipeline: Pipeline) -> Floats:
        return np.array([0.7])

    def likelihood(self, state: State, rows: TrainingRows, linear: Floats, extras: Floats) -> Likelihood:
        (counts, offsets), root = counts_and_offsets(state, rows), float(extras[0])
        # No fit ends at either bound, and within them nothing overflows.
        logs, alpha = np.clip(offsets + linear[:, 0], -700, 40), root**2
        means = np.exp(logs)
        widening, ratio, rising = 1 + alpha * means, _log_ratio(alpha * means), _log_rising(alpha, counts)
        loss = counts * (np.log1p(alpha * means) - logs) + means * ratio[0] - rising[0] + gammaln(counts + 1)
        first = counts * means / widening + means**2 * ratio[1] - rising[1]
        second = -counts * (means / widening) ** 2 + means**3 * ratio[2] - rising[2]
        between = 2 * root * (counts - means) * means / widening**2
        curvatures = [[means * (1 + alpha * counts) / widening**2, between], [between, 2 * first + 4 * alpha * second]]
        scores = np.column_stack([(counts - means) / widening, -2 * root * first])
        return Likelihood(loss, scores, np.array(curvatures).transpose(2, 0, 1))

    def scoring(self, state: State, rows: TrainingRows, linear: Floats, extras: Floats) -> Likelihood:
        """Takes the slopes' expected information, as MASS::glm.nb does. It also shows less, as no count is in it."""
        own = self.likelihood(state, rows, linear, extras)
        means = np.exp(np.clip(counts_and_offsets(state, rows)[1] + linear[:, 0], -700, 40))
        own.curvatures[:, 0, 0] = means / (1 + extras[0] ** 2 * means)
        own.curvatures[:, 0, 1] = own.curvatures[:, 1, 0] = 0
        return own

    def totals(self, state: State, sums: State) -> Derivatives:
        """Keeps the extra parameter's step short and downhill where the loss is not convex in it."""
        totals = super().totals(state, sums)
        hessian, longest = totals.hessian.copy(), abs(state["extras"][0]) / 2 + 0.1
        hessian[-1, -1] = max(abs(hessian[-1, -1]), abs(totals.gradient[-1]) / longest)
        return replace(totals, hessian=hessian)

    def quantities(
        self, pipeline: Pipeline, preprocessing: State, state: State, sites: Sequence[str]
    ) -> list[Quantity]:
        fit, theta = Newton.of(state), Estimand("theta", "extra", note="the variance is mean + mean² / theta")
        found, root = super().quantities(pipeline, preprocessing, state, sites), float(fit.extras[0])
        if abs(root) < _POISSON:
            obstacle = "infinite: the counts vary no more than a Poisson model allows, so the fit is that model's"
            return [*found, Quantity(theta._replace(obstacle=obstacle), np.inf)]
        contrast = -2 / root**3 * (np.arange(len(fit.flat)) == fit.parameters.size)
        return [*found, Quantity(theta, root**-2, contrast)]


def _log_ratio(z: Floats) -> Floats:
    """Returns log(1 + z) / z, and its first two derivatives."""
    small, large = z < _SMALL, np.maximum(z, _SMALL)
    value = np.log1p(large) / large
    first = (1 / (1 + large) - value) / large
    found = np.array([value, first, -(1 / (1 + large) ** 2 + 2 * first) / large])
    found[:, small] = [series(z[small]) for series in _SERIES[0]]
    return found


def _log_rising(alpha: float, counts: Floats) -> Floats:
    """Returns the sum of log(1 + j alpha) over all j below each count, and its first two derivatives by alpha."""
    y, places = np.unique(counts, return_inverse=True)
    if alpha >= _SMALL:
        theta = 1 / alpha
        slope, bend = digamma(y + theta) - digamma(theta), polygamma(1, y + theta) - polygamma(1, theta)
        value = gammaln(y + theta) - gammaln(theta) + y * np.log(alpha)
        found = [value, y * theta - theta**2 * slope, theta**3 * (2 * slope + theta * bend) - y * theta**2]
        return np.array(found)[:, places]
    grown, ratio = 1 + alpha * y, _log_ratio(alpha * y)
    end, start = ([series(z) for series in _SERIES[1]] for z in (alpha / grown, alpha))
    value = (y - 0.5) * np.log1p(alpha * y) + y * (ratio[0] - 1) + end[0] - start[0]
    first = y * (y - 0.5) / grown + y**2 * ratio[1] + end[1] / grown**2 - start[1]
    second = y**3 * ratio[2] - y**2 * (y - 0.5) / grown**2 + end[2] / grown**4 - 2 * y * end[1] / grown**3 - start[2]
    return np.array([value, first, second])[:, places]
