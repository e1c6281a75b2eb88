"""The predictors of the imputation models, side by side in one matrix, and the decisions on which each model uses."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fedstudy.arrays import Array, Floats, Ints, Mask
from fedstudy.cores import cached_property
from fedstudy.data.schema import Column, Schema
from fedstudy.federation.state import TypedState
from fedstudy.preprocess.imputation.outcome_predictors import amount_count, cause_count

Pairs = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Units(TypedState):
    """A number enters as (value - origin) / unit. One with a unit of 0 does not vary, and enters as 0."""

    fill: Floats  # [column]: the median or the commonest level, which is also a number's origin
    number_units: Floats  # [column]

    def coded(self, column: Column, at: int, values: Floats) -> Floats:
        """Returns [..., input]: a number in its units, or an indicator for every level. A gap is all zeros."""
        if column.levels:
            return np.asarray(values[..., None] == np.arange(len(column.levels)), dtype=np.float64)
        away = np.where(np.isnan(values), 0, values - self.fill[at])
        return np.asarray(away[..., None] / (self.number_units[at] or np.inf))

    def decoded(self, column: Column, at: int, inputs: Floats) -> Floats:
        """Returns a number as the study gives it, within any declared range."""
        low, high = column.range or (-np.inf, np.inf)
        return np.asarray(np.clip(self.fill[at] + self.number_units[at] * inputs, low, high))

    def inputs(self, schema: Schema, features: Floats) -> Floats:
        return np.hstack([self.coded(one, at, features[:, at]) for at, one in enumerate(schema.columns.values())])


@dataclass(frozen=True)
class ImputationPlan(TypedState):
    """What one trial's counts decided."""

    imputed: Mask  # [column]: whether it has a model. Any other column's gaps take its `fill`
    repeated: Mask  # [column]: whether enough patients have it in several rows to show how alike those are
    per_patient: Mask  # [column]: whether all of a patient's rows have one value
    active: Mask  # [column, predictor]: whether the column's model uses it
    level_shares: Floats  # [predictor]: a level's rough share of the recorded values, or 0 if it is never imputed
    sums_products: Array  # whether there are enough patients for sums of the products of all inputs
    amount_means: Floats  # [amount] of the outcome
    amount_units: Floats
    joint_seed: Array  # the sum of a secret number from each site, which changes whenever any site's rows do


@dataclass(frozen=True)
class PredictorLayout:
    """The matrix has an intercept, each column's inputs, the outcome, and products of the outcome with inputs.

    A column has such products if the regression crosses it with another. Only that other's model uses them, since
    without them its imputed values would weaken the interaction.
    """

    schema: Schema
    crossed: Pairs = ()

    @cached_property
    def columns(self) -> list[Column]:
        return list(self.schema.columns.values())

    @cached_property
    def own(self) -> list[slice]:
        """Each column's inputs."""
        ends = np.cumsum([1, *(len(column.levels) or 1 for column in self.columns)]).tolist()
        return [slice(*pair) for pair in pairwise(ends)]

    @property
    def inputs(self) -> slice:
        return slice(1, self.own[-1].stop)

    @property
    def strata(self) -> slice:
        count = len(self.schema.outcome.strata)
        return slice(self.inputs.stop, self.inputs.stop + count * (count > 1))

    @property
    def amounts(self) -> slice:
        return slice(self.strata.stop, self.strata.stop + amount_count(self.schema.outcome))

    @cached_property
    def outcome(self) -> slice:
        return slice(self.strata.start, self.amounts.stop)

    @cached_property
    def products(self) -> dict[int, slice]:
        """By column: its inputs times the outcome's predictors."""
        columns, terms = sorted({at for pair in self.crossed for at in pair}), self.outcome.stop - self.outcome.start
        ends = np.cumsum([self.outcome.stop, *(terms * (len(self.columns[at].levels) or 1) for at in columns)])
        return {at: slice(*pair) for at, pair in zip(columns, pairwise(ends.tolist()), strict=True)}

    @cached_property
    def excess(self) -> slice:
        """Each cause's excess hazard, which is written anew for each column's model."""
        start = max([self.outcome.stop, *(own.stop for own in self.products.values())])
        return slice(start, start + cause_count(self.schema.outcome))

    @property
    def width(self) -> int:
        return int(self.excess.stop)

    @cached_property
    def is_number(self) -> Mask:
        """Marks the predictors, before any product, that are numbers and not indicators."""
        marks = np.zeros(self.width, dtype=bool)
        marks[[self.own[at].start for at in self.schema.numbers]] = marks[self.amounts] = True
        return marks

    @property
    def coefficients(self) -> int:
        """The number of coefficients of a regression on every column."""
        return int(self.inputs.stop) - len(self.schema.categories)

    def partners(self, at: int) -> list[int]:
        """Returns the columns that this one is crossed with."""
        return [pair[1 - pair.index(at)] for pair in self.crossed if at in pair]

    def matrix(self, inputs: Floats, labels: Ints, amounts: Floats) -> Floats:
        """Returns [row, predictor]."""
        matrix = np.zeros((len(inputs), self.width))
        matrix[:, 0] = 1
        matrix[:, self.inputs], matrix[:, self.amounts] = inputs, amounts
        matrix[:, self.strata] = labels[:, None] == np.arange(self.strata.stop - self.strata.start)
        return self._with_products(matrix)

    def put(self, matrices: Floats, at: int, rows: Mask, inputs: Floats) -> None:
        """Writes a column's inputs [chain, row, input] into these rows of each chain's matrix."""
        matrices[:, rows, self.own[at]] = inputs
        if at in self.products:
            matrices[:, rows, self.products[at]] = outer(inputs, matrices[:, rows, self.outcome])

    def cells(self, matrix: Floats) -> Mask:
        """Marks the rows that each predictor's sums rest on: those with the level, or away from the usual number."""
        usual = np.zeros(self.width)
        if len(matrix):
            usual[self.is_number] = np.median(matrix[:, self.is_number], axis=0)
        return np.asarray(self._with_products((matrix != usual).astype(np.float64)) > 0)

    def _with_products(self, matrix: Floats) -> Floats:
        for at, own in self.products.items():
            matrix[:, own] = outer(matrix[:, self.own[at]], matrix[:, self.outcome])
        return matrix


def outer(first: Floats, second: Floats) -> Floats:
    """Returns every product of the two last axes, as one last axis."""
    products = first[..., :, None] * second[..., None, :]
    return products.reshape(*products.shape[:-2], first.shape[-1] * second.shape[-1])
