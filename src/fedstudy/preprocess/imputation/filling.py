"""Fills gaps with their expected values given a row's other columns. It never reads the outcome.

It serves every row that is scored, and the training rows of any model that is not a regression. Each column has a ridge
regression on the others, fitted on the completed training rows. A row with several gaps solves those together.
"""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.data.schema import Schema
from fedstudy.preprocess.imputation.predictor_layout import PredictorLayout, Units
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.preprocess.rare import merged
from fedstudy.preprocess.steps.encode import encoded, widths

_LEAST_RIDGE = 0.02  # on the scale of correlations. It keeps the equations of a row's gaps far from singular
_DIGITS = 3
_FARTHEST = 10.0  # in a number's units
# A filled value is a function of the patient's record, so a sum that held all its digits could be solved for that.
_STEP = 0.05
_NUMBERS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Filling(Units):
    """One trial's regressions, on the inputs that `Units` gives. They rest on secret weights, and are no moments."""

    filled_columns: Mask  # [column]. The others' gaps take their `fill`
    filling_means: Floats  # [input]
    filling_slopes: Floats  # [input, input]: of the first on the second, which is of another column

    @classmethod
    def fitted(cls, layout: PredictorLayout, units: Units, products: Floats) -> "Filling":
        """Fits it from the weighted sums of products of an intercept and the inputs. They are 0 if none could leave."""
        rows, slopes = max(products[0, 0], 1), np.zeros_like(products[1:, 1:])
        means = products[0, 1:] / rows
        covariance = products[1:, 1:] / rows - np.outer(means, means)
        varies = np.diag(covariance) > 1e-9
        sd = np.sqrt(np.where(varies, np.diag(covariance), np.inf))
        ridge = max(_LEAST_RIDGE, len(means) / rows)
        precision = np.linalg.inv(covariance / np.outer(sd, sd) + ridge * np.eye(len(means)))
        columns = [slice(own.start - 1, own.stop - 1) for own in layout.own]
        for own in columns:
            slopes[own] = -np.linalg.solve(precision[own, own], precision[own])
            slopes[own, own] = 0
        slopes *= np.where(varies, sd, 0)[:, None] / sd
        filled = np.array([varies[own].any() for own in columns])
        return cls(units.fill, units.number_units, filled, means.round(_DIGITS) + 0.0, slopes.round(_DIGITS) + 0.0)

    def expected(self, schema: Schema, features: Floats) -> Floats:
        """Returns inputs [row, input], with the expected value in place of each gap's."""
        owners = np.repeat(np.arange(len(schema.columns)), [len(one.levels) or 1 for one in schema.columns.values()])
        gaps = (np.isnan(features) & self.filled_columns)[:, owners]
        away = np.where(np.isnan(features)[:, owners], 0, self.inputs(schema, features) - self.filling_means)
        from_recorded, sizes = away @ self.filling_slopes.T, gaps.sum(axis=1)
        for size in np.unique(sizes[sizes > 0]).tolist():
            alike = np.flatnonzero(sizes == size)
            for rows in np.array_split(alike, 1 + len(alike) * size**2 // _NUMBERS_AT_ONCE):
                places = np.nonzero(gaps[rows])[1].reshape(-1, size)
                among = np.eye(size) - self.filling_slopes[places[:, :, None], places[:, None]]
                solved = np.linalg.solve(among, from_recorded[rows[:, None], places, None])
                away[rows[:, None], places] = solved[..., 0]
        return np.asarray(np.rint(np.clip(away + self.filling_means, -_FARTHEST, _FARTHEST) / _STEP) * _STEP)

    def encoded(
        self, schema: Schema, settings: Preprocess, state: State, features: Floats, groups: Ints | None
    ) -> Floats:
        """Returns unscaled inputs as `encoded` does. A category's gap gets the expected code of its level."""
        inputs = encoded(schema, settings, state, features, groups)
        gaps = np.isnan(features) & self.filled_columns
        if not len(rows := np.flatnonzero(gaps.any(axis=1))):
            return inputs
        expected = self.expected(schema, merged(schema, state, features[rows]))
        starts, levels, layout = np.cumsum([0, *widths(schema, settings)]), schema.level_starts, PredictorLayout(schema)
        for at in np.flatnonzero(gaps.any(axis=0)).tolist():
            column, lacking = layout.columns[at], gaps[rows, at]
            own = expected[lacking, layout.own[at].start - 1 : layout.own[at].stop - 1]
            if not column.levels:
                own = self.decoded(column, at, own)
            else:
                own = np.clip(own, 0, 1)
                own[~own.any(axis=1), int(self.fill[at])] = 1
                own /= own.sum(axis=1, keepdims=True)
                if settings.encode == "ordinal":
                    own = own @ np.arange(len(column.levels), dtype=np.float64)[:, None]
                elif settings.encode == "target":
                    tables = -1 if groups is None else groups[rows[lacking]]
                    own = (own[:, None] @ state["codes"][tables, levels[at] : levels[at + 1]])[:, 0]
            inputs[rows[lacking], starts[at] : starts[at + 1]] = own
        return inputs
