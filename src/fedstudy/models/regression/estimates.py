"""A finished regression in the study's own units. Coefficients, joint tests and pooled estimates all start here."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from fedstudy.arrays import Floats
from fedstudy.cores import cached_property
from fedstudy.models.model import Coefficient, Ratio, TermKind
from fedstudy.models.regression.design_matrix import Term
from fedstudy.models.regression.pooling.rubin import Pooling


class Estimand(NamedTuple):
    """One thing that a regression estimates. Its name and outcome together tell it from the others."""

    name: str
    kind: TermKind
    outcome: str = ""  # the class or cause, where the regression has a set of terms for each
    term: Term | None = None  # the design's term, with the study's columns that it is made of
    obstacle: str = ""  # why it has no estimate
    doubt: str = ""  # why it has no standard error
    note: str = ""


@dataclass(frozen=True)
class Estimates:
    """One fit, or several pooled. Change it with `dataclasses.replace`."""

    estimands: Sequence[Estimand]
    values: Floats  # [estimand], with NaN for one that has an obstacle
    covariance: Floats  # [estimand, estimand], with NaN in the row and column of one that has no standard error
    df: Floats  # [estimand]: the degrees of freedom of its t distribution, or infinity for a normal one
    ratio: Ratio | None  # what a slope is the logarithm of
    pooling: Pooling | None = None  # how they varied over the completed sets of a multiple imputation
    from_spread: bool = False  # the whole covariance is that of df + 1 sites' estimates, and not only its scale

    @cached_property
    def std_errors(self) -> Floats:
        return np.sqrt(np.maximum(np.diag(self.covariance), 0))

    def coefficients(self) -> Iterator[Coefficient]:
        """Yields a row for each estimand, with Wald's interval and test."""
        for estimand, value, error, df in zip(self.estimands, self.values, self.std_errors, self.df, strict=True):
            yield coefficient(estimand, value, error, self.ratio, df)


def coefficient(estimand: Estimand, value: float, error: float, ratio: Ratio | None, df: float = np.inf) -> Coefficient:
    """Returns one row with Wald's interval and test, or with no number at all if there is an obstacle."""
    value = np.nan if estimand.obstacle else value
    error = np.nan if estimand.obstacle or estimand.doubt else error
    tested = np.nan if estimand.kind == "extra" else error
    reach: Any = np.nan
    tail: Any = np.nan
    if not math.isnan(tested):
        with np.errstate(divide="ignore", invalid="ignore"):
            distance = -np.abs(np.divide(value, tested))
        reach, tail = (ndtri(0.975), ndtr(distance)) if np.isinf(df) else (stdtrit(df, 0.975), stdtr(df, distance))
    note = estimand.obstacle or "; ".join(filter(None, [estimand.doubt, estimand.note]))
    low, high, kind = float(value - reach * tested), float(value + reach * tested), estimand.kind
    ratio = None if kind in ("threshold", "extra") else ratio
    return Coefficient(estimand.name, value, error, low, high, 2 * tail, estimand.outcome, note, kind, ratio)
