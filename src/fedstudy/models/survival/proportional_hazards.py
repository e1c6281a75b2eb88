"""Grambsch and Therneau's score test of whether a term's effect changes with time, as R's cox.zph makes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
from scipy.special import chdtrc

from fedstudy.arrays import Floats, Mask, State
from fedstudy.federation.state import TypedState
from fedstudy.models.regression.design_matrix import Term
from fedstudy.preprocess.pipeline import Pipeline

GLOBAL = "GLOBAL"
_NONE = 1e-8  # the share of a direction's information below which the other terms leave it none


@dataclass(frozen=True)
class TrendSums(TypedState):
    """The derivatives of a model that also has each column times a trend in time, with no effect of those."""

    trend_scores: Floats  # [cause, (columns, products), column]
    trend_information: Floats  # [cause, the trend's power from 0 to 2, column, column]

    @classmethod
    def none(cls, causes: int, width: int) -> Self:
        return cls(np.zeros((causes, 2, width)), np.zeros((causes, 3, width, width)))


class TrendTest(NamedTuple):
    cause: str
    term: str  # a column of the study with all its levels or pieces, a product of two, or GLOBAL
    chi_square: float
    df: int
    p: float


def trend_tests(sums: TrendSums, causes: Sequence[str], terms: Sequence[Term], finite: Mask) -> Iterator[TrendTest]:
    """Yields the tests of these slopes. `finite` [cause, term] marks those that have a finite estimate."""
    if not terms:
        return
    # A product's term is a different direction in the study's units than among the centred columns.
    directions = np.linalg.pinv(np.array([term.contrast for term in terms]), rtol=0)
    names = np.array([" * ".join(part.column for part in term.parts) for term in terms])
    for at, cause in enumerate(causes):
        (plain, product), (own, between, trended) = sums.trend_scores[at], sums.trend_information[at]
        # Taking out what the columns themselves explain keeps the test valid for estimates that a penalty has moved.
        root = _inverse_root(own, np.diag(own))
        explained = between @ root
        scores, variance = product - explained @ (root.T @ plain), trended - explained @ explained.T
        groups = [(name, names == name) for name in dict.fromkeys(names.tolist())]
        for name, members in (*groups, (GLOBAL, np.ones(len(terms), dtype=bool))):
            tested = directions[:, members & finite[at]]
            whitening = _inverse_root(tested.T @ variance @ tested, np.diag(tested.T @ trended @ tested))
            df = whitening.shape[1]
            chi_square = float(((scores @ tested @ whitening) ** 2).sum()) if df else np.nan
            yield TrendTest(cause, name, chi_square, df, float(chdtrc(df, chi_square)))


def _inverse_root(matrix: Floats, sizes: Floats) -> Floats:
    """Returns a root of the matrix's inverse, with a column for each direction that matters beside `sizes`."""
    scale = np.divide(1, np.sqrt(np.abs(sizes)), out=np.zeros(len(sizes)), where=sizes > 0)
    values, vectors = np.linalg.eigh(matrix * np.outer(scale, scale))
    return np.asarray(scale[:, None] * vectors[:, values > _NONE] / np.sqrt(values[values > _NONE]))


@runtime_checkable
class Proportional(Protocol):
    """A model whose fit holds what is needed to test that its hazards are proportional."""

    def trend_tests(self, pipeline: Pipeline, preprocessing: State, state: State) -> Iterator[TrendTest]: ...
