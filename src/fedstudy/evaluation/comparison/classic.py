"""The tests that published studies use. They take trials for independent samples, which they are not."""

import warnings
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from fedstudy.arrays import Floats
from fedstudy.evaluation.comparison.intervals import ALPHA

CLASSIC_METRICS = ("accuracy", "precision", "recall", "f1")
BONFERRONI, DUNN = "Bonferroni", "Dunn"
_LEAST_TRIALS = 3  # for Shapiro-Wilk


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

    from scipy import stats  # slow to import

    pairs = [(later, earlier) for earlier, later in combinations(samples, 2)]
    tests, corrected = [], []
    with warnings.catch_warnings():
        # Constant samples give NaN, which is the right answer.
        warnings.simplefilter("ignore")
        for one, other in pairs:
            differences = by_arm[one] - by_arm[other]
            paired = _test("one-sample t", stats.ttest_1samp(differences[~np.isnan(differences)], 0), one, other)
            apart = _test("two-sample t", stats.ttest_ind(samples[one], samples[other]), one, other)
            tests += [paired, apart]
            corrected.append(apart._replace(test=BONFERRONI, p=min(apart.p * len(pairs), 1)))
        if all(np.ptp(values) and stats.shapiro(values).pvalue >= ALPHA for values in samples.values()):
            return [*tests, _test("ANOVA", stats.f_oneway(*samples.values())), *corrected]
        return [*tests, _test("Kruskal-Wallis", stats.kruskal(*samples.values())), *_dunn(samples, pairs)]


def _test(name: str, result: Any, method: str = "", reference: str = "") -> ClassicTest:
    return ClassicTest(name, method, reference, float(result.statistic), float(result.pvalue))


def _dunn(samples: Mapping[str, Floats], pairs: list[tuple[str, str]]) -> Iterator[ClassicTest]:
    from scipy import stats

    pooled = stats.rankdata(np.concatenate(list(samples.values())))
    ranks = dict(zip(samples, np.split(pooled, np.cumsum([len(own) for own in samples.values()])[:-1]), strict=True))
    for one, other in pairs:
        # The ranks' own variance allows for ties.
        error = np.sqrt(pooled.var(ddof=1) * (1 / len(ranks[one]) + 1 / len(ranks[other])))
        p = 2 * float(stats.norm.sf(abs(ranks[one].mean() - ranks[other].mean()) / error))
        yield ClassicTest(DUNN, one, other, np.nan, min(p * len(pairs), 1))
