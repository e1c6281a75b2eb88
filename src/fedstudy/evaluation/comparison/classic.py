"""The tests that published studies use. They take trials for independent samples, which they are not.

They are written out because scipy.stats takes longer to import than a small study takes to train.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy.special import chdtrc, fdtrc, ndtr, ndtri, stdtr

from fedstudy.arrays import Floats
from fedstudy.evaluation.comparison.intervals import ALPHA

CLASSIC_METRICS = ("accuracy", "precision", "recall", "f1")
BONFERRONI, DUNN = "Bonferroni", "Dunn"
_LEAST_TRIALS = 3  # for Shapiro-Wilk
# Royston's polynomials: what the last two weights gain, and the mean and the log of the SD of the transformed W.
_END_WEIGHTS = (
    (0, 0.042981, -0.293762, -1.752461, 5.682633, -3.582633),
    (0, 0.221157, -0.147981, -2.071190, 4.434685, -2.706056),
)
_OF_FEW = [0.544, -0.39978, 0.025054, -6.714e-4], [1.3822, -0.77857, 0.062767, -0.0020322]
_OF_MANY = [-1.5861, -0.31082, -0.083751, 0.0038915], [-0.4803, -0.082676, 0.0030302]


class ClassicTest(NamedTuple):
    test: str
    method: str  # empty for a test of all arms at once
    reference: str
    statistic: float
    p: float


def classic_tests(by_arm: Mapping[str, Floats]) -> list[ClassicTest]:
    """Runs the tests on each arm's [trial] values of one metric at one site."""
    samples = {arm: values[~np.isnan(values)] for arm, values in by_arm.items()}
    samples = {arm: values for arm, values in samples.items() if len(values) >= _LEAST_TRIALS}
    if len(samples) < 2 or not np.ptp(np.concatenate(list(samples.values()))):
        return []

    pairs = [(later, earlier) for earlier, later in combinations(samples, 2)]
    tests, corrected = [], []
    # Constant samples give NaN, which is the right answer.
    with np.errstate(divide="ignore", invalid="ignore"):
        for one, other in pairs:
            differences = by_arm[one] - by_arm[other]
            paired = ClassicTest("one-sample t", one, other, *_t_test(differences[~np.isnan(differences)]))
            apart = ClassicTest("two-sample t", one, other, *_t_test(samples[one], samples[other]))
            tests += [paired, apart]
            corrected.append(apart._replace(test=BONFERRONI, p=min(apart.p * len(pairs), 1)))
        if all(np.ptp(values) and shapiro_wilk(values) >= ALPHA for values in samples.values()):
            return [*tests, _anova(list(samples.values())), *corrected]
        return [*tests, *_by_ranks(samples, pairs)]


def _within(samples: Sequence[Floats]) -> tuple[np.float64, int]:
    """Returns the pooled variance about each sample's own mean, and its degrees of freedom."""
    freedom = sum(len(own) - 1 for own in samples)
    return np.sum([own.var() * len(own) for own in samples]) / freedom, freedom


def _between(samples: Sequence[Floats]) -> np.float64:
    overall = np.concatenate(samples).mean()
    return np.float64(sum(len(own) * (own.mean() - overall) ** 2 for own in samples))


def _t_test(*samples: Floats) -> tuple[float, float]:
    """Returns Student's t and its p, for one sample's mean against 0 or against a second sample's."""
    if len(samples[0]) < 2:
        return np.nan, np.nan
    (variance, freedom), difference = _within(samples), samples[0].mean() - sum(own.mean() for own in samples[1:])
    t = difference / np.sqrt(variance * sum(1 / len(own) for own in samples))
    return float(t), 2 * float(stdtr(freedom, -abs(t)))


def _anova(samples: list[Floats]) -> ClassicTest:
    variance, freedom = _within(samples)
    f = float(_between(samples) / (len(samples) - 1) / variance)
    return ClassicTest("ANOVA", "", "", f, float(fdtrc(len(samples) - 1, freedom, f)))


def _by_ranks(samples: Mapping[str, Floats], pairs: list[tuple[str, str]]) -> Iterator[ClassicTest]:
    _, places, ties = np.unique(np.concatenate(list(samples.values())), return_inverse=True, return_counts=True)
    pooled = (ties.cumsum() - (ties - 1) / 2)[places]
    ranks = dict(zip(samples, np.split(pooled, np.cumsum([len(own) for own in samples.values()])[:-1]), strict=True))
    # The ranks' own variance allows for ties.
    variance = pooled.var(ddof=1)
    h = float(_between(list(ranks.values())) / variance)
    yield ClassicTest("Kruskal-Wallis", "", "", h, float(chdtrc(len(ranks) - 1, h)))
    for one, other in pairs:
        error = np.sqrt(variance * (1 / len(ranks[one]) + 1 / len(ranks[other])))
        p = 2 * float(ndtr(-abs(ranks[one].mean() - ranks[other].mean()) / error))
        yield ClassicTest(DUNN, one, other, np.nan, min(p * len(pairs), 1))


def shapiro_wilk(values: Floats) -> float:
    """Returns the p of the hypothesis that three or more values are normal, by algorithm AS R94 (Royston 1995)."""
    size = len(values)
    weights = ndtri((np.arange(size) + 0.625) / (size + 0.25))
    weights /= np.linalg.norm(weights)
    if size > 3:
        ends = 1 + (size > 5)
        outer = weights[-ends:] + [polyval(size**-0.5, terms) for terms in _END_WEIGHTS[-ends:]]
        inner = weights[ends:-ends] * np.sqrt(1 - 2 * outer @ outer) / np.linalg.norm(weights[ends:-ends])
        weights = np.concatenate([-outer[::-1], inner, outer])
    w = min((weights @ np.sort(values - values.mean())) ** 2 / (size * values.var()), 1 - 1e-15)
    if size == 3:
        return float(max(6 / np.pi * np.arcsin(np.sqrt(w)) - 2, 0))
    if size > 11:
        shown, at, centre, spread = np.log(1 - w), np.log(size), *_OF_MANY
    else:
        shown, at, centre, spread = -np.log(0.459 * size - 2.273 - np.log(1 - w)), size, *_OF_FEW
    return float(ndtr((polyval(at, centre) - shown) / np.exp(polyval(at, spread))))
