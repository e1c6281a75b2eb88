"""Finds the quantiles that splines and interactions rest on, as nearly as the disclosure rules allow."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Floats, State
from fedstudy.data.schema import Schema
from fedstudy.federation.state import TypedState
from fedstudy.models.regression.terms.spline_basis import knot_quantiles
from fedstudy.models.regression.terms.term_keys import Spline, TermKeys
from fedstudy.preprocess.steps.bisection import Cells
from fedstudy.preprocess.steps.quantiles import Bounds

LANDMARKS = 5
LOWEST, LOWER_QUARTILE, MEDIAN, UPPER_QUARTILE, HIGHEST = range(LANDMARKS)
_TAIL = 0.025  # a spline's curve leaves out this share of the rows at either end
# With under so many values, rms puts the outer knots at the fifth smallest and the fifth largest.
_FEW_VALUES, _FIFTH = 100, 4


@dataclass(frozen=True)
class Knots(TypedState):
    """The part of a fitted preprocessing that is found here. Both arrays are in the columns' own units."""

    knots: Floats  # [spline, knot], rising. A knot that repeats counts once
    landmarks: Floats  # [column of `searched_columns`, landmark]: a low end, the quartiles and a high end


def searched_columns(keys: TermKeys, schema: Schema) -> list[str]:
    """Returns the splined columns, and then the other numbers that are in an interaction."""
    paired = (name for pair in keys.interactions for name in pair if not schema.columns[name].levels)
    return list(dict.fromkeys([*(spline.column for spline in keys.splines), *paired]))


@dataclass(frozen=True)
class KnotSearch(Bounds):
    """Adds `Knots`, from the recorded values. No knot or landmark is nearer to an end than min_count patients."""

    splines: list[Spline]  # those of the first columns

    name: ClassVar = "quantiles"

    def ranks(self, cells: Cells) -> Floats:
        positions = self._positions(cells)
        return np.stack([np.floor(positions), np.ceil(positions)], axis=-1).reshape(len(positions), -1)

    def found(self, fitted: State, cells: Cells) -> State:
        positions = self._positions(cells)
        below, above = super().found(fitted, cells)[self.name].reshape(-1, 2).T
        values = (below + (above - below) * (positions.ravel() % 1)).reshape(-1, len(self.columns), positions.shape[1])
        knots = np.sort(values[:, : len(self.splines), LANDMARKS:])
        for at, spline in enumerate(self.splines):
            if isinstance(spline.knots, list):
                knots[:, at] = np.pad(spline.knots, (0, knots.shape[-1] - spline.count), "edge")
        return fitted | Knots(knots, np.sort(values[..., :LANDMARKS])).arrays()

    def _positions(self, cells: Cells) -> Floats:
        """Returns the place [line, quantile] of each wanted value among the sorted ones, counted from 0."""
        rows, patients = cells.below[:, -1].T[..., None]
        last, shares = np.maximum(rows - 1, 0), np.tile(self._shares(), (len(rows) // len(self.columns), 1))
        positions, outer = shares * last, np.minimum(_FIFTH, last // 4)
        knots, few = shares[:, LANDMARKS:], rows < _FEW_VALUES
        np.copyto(positions[:, LANDMARKS:], outer, where=few & (knots < 0.5) & (knots == knots[:, :1]))
        np.copyto(positions[:, LANDMARKS:], last - outer, where=few & (knots > 0.5) & (knots == knots[:, -1:]))
        inside = np.minimum(np.floor((self.min_count - 1) * rows / np.maximum(patients, 1)), last // 2)
        # Under the rules a quantile is a round number, and the mean of two would show the number of rows.
        return np.asarray(np.clip(positions if self.min_count == 1 else np.rint(positions), inside, last - inside))

    def _shares(self) -> Floats:
        """Returns the quantiles [column, each landmark and then each knot]. The median stands where none is needed."""
        shares = np.full((len(self.columns), LANDMARKS + max((one.count for one in self.splines), default=0)), 0.5)
        shares[:, :LANDMARKS] = np.linspace(0, 1, LANDMARKS)
        for own, spline in zip(shares, self.splines, strict=False):
            own[[LOWEST, HIGHEST]] = _TAIL, 1 - _TAIL
            if isinstance(spline.knots, int):
                own[LANDMARKS:] = np.pad(knot_quantiles(spline.count), (0, len(own) - LANDMARKS - spline.count), "edge")
        return shares
