"""The model of a printed formula. A column of risks is the formula whose one term is their log odds."""

from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, State
from fedstudy.models.formula.formula_terms import Factor
from fedstudy.models.model import Model


class Formula(Model):
    """Its inputs are its `columns` as they were read. Its `parameters` are an intercept and then one for each term."""

    type: str = "formula"
    columns: list[str]
    terms: dict[str, list[Factor]]  # by their printed names
    causes: int = 1  # of survival. The formula is for the last, and every patient has the same hazard of the others

    outcomes: ClassVar = ("class", "survival")
    predicts_from: ClassVar = ("parameters",)

    @property
    def is_column(self) -> bool:
        return any(factor.shape in ("logit", "cloglog") for term in self.terms.values() for factor in term)

    def describe(self) -> str:
        return f"the risks in the column {self.columns[0]}" if self.is_column else "a printed formula"

    def term_values(self, features: NDArray[np.floating]) -> Floats:
        """Returns [..., term], from inputs [..., column]."""
        inputs = dict(zip(self.columns, np.moveaxis(features.astype(np.float64), -1, 0), strict=True))
        # Padding is 0, which has no logarithm.
        with np.errstate(divide="ignore", invalid="ignore"):
            terms = [np.prod([one.of(inputs[one.column]) for one in term], axis=0) for term in self.terms.values()]
        return np.where(features.any(axis=-1, keepdims=True) | np.isfinite(np.stack(terms, -1)), np.stack(terms, -1), 0)

    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        intercept, slopes = np.split(states["parameters"][..., None], [1], axis=1)
        return np.pad(self.term_values(features) @ slopes + intercept, [(0, 0), (0, 0), (self.causes - 1, 0)])
