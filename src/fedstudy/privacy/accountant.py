"""The Rényi accountant of DP-SGD: how much epsilon its steps spend, and how much noise keeps them within a budget.

A step is the sampled Gaussian mechanism of Mironov, Talwar and Zhang (2019, arXiv:1908.10530). Rényi divergences add
up over steps, and Theorem 21 of Balle et al. (2020, arXiv:1905.09982) turns their sum into an epsilon.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fedstudy.arrays import Floats

# Any order gives a true bound, and the best of them is reported. These are Opacus's, so its figures are the same.
_ORDERS: Floats = np.concatenate([np.arange(11, 110) / 10, np.arange(12, 64)])
TOLERANCE = 0.01  # the most of its epsilon that a calibrated mechanism leaves unspent
_TAIL = 10  # standard deviations, beyond which a normal density adds less than rounding does


class Mechanism(NamedTuple):
    """DP-SGD as one site runs it for one model. `steps` is the most that it takes."""

    noise_multiplier: float
    sample_rate: float
    steps: int


def epsilon_of(mechanisms: Iterable[Mechanism], delta: float) -> float:
    """Returns the epsilon of all the mechanisms together. With none, it is the least that can ever be shown."""
    divergences = sum(one.steps * _divergences(one.noise_multiplier, one.sample_rate) for one in mechanisms)
    return float(np.min(divergences + np.log1p(-1 / _ORDERS) - np.log(delta * _ORDERS) / (_ORDERS - 1)))


@lru_cache(maxsize=4_096)
def calibrated(epsilon: float, delta: float, sample_rate: float, steps: int) -> Mechanism:
    """Returns a mechanism that spends at most `epsilon`, and at most TOLERANCE less. It is found by bisection."""

    def spent(noise: float) -> float:
        return epsilon_of([Mechanism(noise, sample_rate, steps)], delta)

    if epsilon <= epsilon_of([], delta):
        raise ValueError(f"No amount of noise gives an epsilon of {epsilon:g} at a delta of {delta:g}")
    # Another start would end at slightly other noise, and so change what existing studies report.
    too_little, enough = 0.0, 20.0
    while spent(enough) > epsilon:
        enough *= 2
    while spent(enough) < epsilon - TOLERANCE:
        middle = (too_little + enough) / 2
        too_little, enough = (too_little, middle) if spent(middle) < epsilon else (middle, enough)
    return Mechanism(enough, sample_rate, steps)


@lru_cache(maxsize=4_096)
def _divergences(noise: float, sample_rate: float) -> Floats:
    """Returns one step's Rényi divergence at each order.

    At order a it is log(A) / (a - 1). A is the mean, over the noise alone, of the a-th power of the ratio between the
    step's density with a patient and without. The integrand is smooth and has normal tails, so the trapezoidal rule
    converges exponentially. At this spacing its error is below that of rounding.
    """
    if sample_rate == 1:
        return _ORDERS / (2 * noise**2)
    spacing = min(noise, 1) / 3
    # In standard deviations of the noise. The integrand has its mass between 0 and order / noise.
    points = np.arange(-_TAIL / spacing, (_ORDERS[-1] / noise + _TAIL) / spacing) * spacing
    log_weights = math.log(spacing / math.sqrt(2 * math.pi)) - points**2 / 2
    log_ratios = np.logaddexp(math.log1p(-sample_rate), math.log(sample_rate) + (points - 0.5 / noise) / noise)
    # Each order's terms follow the last one's.
    counts = np.searchsorted(points, _ORDERS / noise + _TAIL)
    starts = counts.cumsum() - counts
    at = np.arange(counts.sum()) - starts.repeat(counts)
    terms = log_weights[at] + _ORDERS.repeat(counts) * log_ratios[at]
    tops = np.maximum.reduceat(terms, starts)
    # The floor adds nothing that rounding keeps, and the exponential is slow where it underflows.
    log_means = tops + np.log(np.add.reduceat(np.exp(np.maximum(terms - tops.repeat(counts), -700)), starts))
    return np.asarray(np.maximum(log_means, 0) / (_ORDERS - 1), np.float64)
