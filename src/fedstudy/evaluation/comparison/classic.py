"""The tests that published studies use. They take trials for independent samples, which they are not."""

import warnings
from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple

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
    from scipy import stats

    samples = {arm: values[~np.isnan(values)] for arm, values in by_arm.items()}
    samples = {arm: values for arm, values in samples.items() if len(values) >= _LEAST_TRIALS}
    if len(samples) < 2 or not np.ptp(np.concatenate(list(samples.values()))):
        return []
    pairs = [(later, earlier) for earlier, later in combinations(samples, 2)]
    tests = []
    with warnings.catch_warnings():
        # Constant samples give NaN, which is the right answer.
        warnings.simplefilter("ignore")
        for one, other in pairs:
            differences = by_arm[one] - by_arm[other]
            paired = stats.ttest_1samp(differences[~np.isnan(differences)], 0)
            apart = stats.ttest_ind(samples[one], samples[other])
            tests.append(ClassicTest("one-sample t", one, other, float(paired.statistic), float(paired.pvalue)))
            tests.append(ClassicTest("two-sample t", one, other, float(apart.statistic), float(apart.pvalue)))
        normal = all(np.ptp(values) and stats.shapiro(values).pvalue >= ALPHA for values in samples.values())
        return tests + (_anova if normal else _kruskal)(samples, pairs)


def _anova(samples: Mapping[str, Floats], pairs: list[tuple[str, str]]) -> list[ClassicTest]:
    from scipy import stats

    overall = stats.f_oneway(*samples.values())
    tests = [ClassicTest("ANOVA", "", "", float(overall.statistic), float(overall.pvalue))]
    for one, other in pairs:
        apart = stats.ttest_ind(samples[one], samples[other])
        tests.append(
            ClassicTest(BONFERRONI, one, other, float(apart.statistic), min(float(apart.pvalue) * len(pairs), 1))
        )
    return tests


def _kruskal(samples: Mapping[str, Floats], pairs: list[tuple[str, str]]) -> list[ClassicTest]:
    from scipy import stats

    overall, pooled = stats.kruskal(*samples.values()), stats.rankdata(np.concatenate(list(samples.values())))
    ranks = dict(zip(samples, np.split(pooled, np.cumsum([len(own) for own in samples.values()])[:-1]), strict=True))
    tests = [ClassicTest("Kruskal-Wallis", "", "", float(overall.statistic), float(overall.pvalue))]
    for one, other in pairs:
        # Dunn's test. The ranks' own variance allows for ties.
        error = np.sqrt(pooled.var(ddof=1) * (1 / len(ranks[one]) + 1 / len(ranks[other])))
        p = 2 * float(stats.norm.sf(abs(ranks[one].mean() - ranks[other].mean()) / error))
        tests.append(ClassicTest(DUNN, one, other, np.nan, min(p * len(pairs), 1)))
    return tests
