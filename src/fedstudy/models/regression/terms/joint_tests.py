"""Wald's tests of several terms at once, as `anova` gives them in rms."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc

from fedstudy.models.regression.design_matrix import Factor
from fedstudy.models.regression.estimates import Estimates
from fedstudy.problems import listing

Hypothesis = Literal["overall", "nonlinear", "interaction"]
_SINGULAR = 1e-10


class Wald(NamedTuple):
    statistic: float = np.nan  # chi-squared, or F if there is a `denominator_df`
    df: float = np.nan
    denominator_df: float = np.nan
    p: float = np.nan


class JointTest(NamedTuple):
    subject: str  # a column, or an interaction as "A * B"
    hypothesis: Hypothesis
    outcome: str  # the class or cause, or "" for all of them together
    wald: Wald
    note: str


def joint_tests(fit: Estimates) -> Iterator[JointTest]:
    """Yields the tests for each class or cause, and then for all together if there are several."""
    outcomes = list(dict.fromkeys(one.outcome for one in fit.estimands if one.term and one.term.parts))
    for outcome in outcomes + [""] * (len(outcomes) > 1):
        parts = {
            at: one.term.parts
            for at, one in enumerate(fit.estimands)
            if one.term and one.term.parts and outcome in ("", one.outcome)
        }
        for subject, hypothesis, places in _hypotheses(parts):
            yield JointTest(subject, hypothesis, outcome, *_tested(fit, places))


def _hypotheses(parts: dict[int, tuple[Factor, ...]]) -> Iterator[tuple[str, Hypothesis, list[int]]]:
    """Yields the places of the terms that each hypothesis sets to 0. A column's include the products that it is in."""
    columns = {at: tuple(part.column for part in own) for at, own in parts.items()}
    having: dict[str, list[int]] = {}
    for at, own in columns.items():
        for column in dict.fromkeys(own):
            having.setdefault(column, []).append(at)
    for subject in dict.fromkeys(columns.values()):
        places = [at for at in having[subject[0]] if set(subject) <= set(columns[at])]
        curved = [at for at in places if any(part.nonlinear and part.column in subject for part in parts[at])]
        if len(subject) > 1 or len(places) > 1:
            yield " * ".join(subject), "interaction" if len(subject) > 1 else "overall", places
        if curved:
            yield " * ".join(subject), "nonlinear", curved


def _tested(fit: Estimates, places: list[int]) -> tuple[Wald, str]:
    """Tests those of the terms that have a standard error, and names the others."""
    errors = fit.std_errors
    known, lacking = [at for at in places if errors[at] > 0], [at for at in places if not errors[at] > 0]
    if not known:
        first = fit.estimands[places[0]]
        return Wald(), first.obstacle or first.doubt
    correlations = fit.covariance[np.ix_(known, known)] / np.outer(errors[known], errors[known])
    too_few = fit.from_spread and len(known) > fit.df[known].min()
    if too_few or not np.isfinite(correlations).all() or np.linalg.eigvalsh(correlations).min() < _SINGULAR:
        return Wald(), "no test: too few patients or sites give the covariance of so many terms"
    several = len({fit.estimands[at].outcome for at in places}) > 1
    named = (fit.estimands[at] for at in lacking)
    names = list(dict.fromkeys(one.name + f" for {one.outcome}" * several for one in named))
    return wald(fit, known), f"without {listing(names)}, for want of an estimate or its error" if names else ""


def wald(fit: Estimates, places: Sequence[int]) -> Wald:
    """Tests that these estimands are all 0."""
    if fit.pooling:
        return Wald(*fit.pooling.d1(fit.values, places))
    errors, count, df = fit.std_errors[places], len(places), float(fit.df[places].min())
    distances = fit.values[places] / errors
    correlations = fit.covariance[np.ix_(places, places)] / np.outer(errors, errors)
    squared = float(distances @ np.linalg.solve(correlations, distances))
    if np.isinf(df):
        return Wald(squared, count, np.nan, float(chdtrc(count, squared)))
    # A covariance that comes from the sites' spread makes this Hotelling's test.
    denominator = df - (count - 1) * fit.from_spread
    statistic = squared / count * denominator / df
    return Wald(statistic, count, denominator, float(fdtrc(count, denominator, statistic)))
