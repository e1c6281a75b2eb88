"""A site's half of one trial's fit from gradients."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedstudy.arrays import Array, Floats, State
from fedstudy.cores import cached_property
from fedstudy.data.cohort.splits import CROSS_FIT_GROUPS as FOLDS
from fedstudy.data.records import Rows
from fedstudy.federation.state import TypedState
from fedstudy.models.regression.derivatives import blur
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.regression.regression import Regression
from fedstudy.models.regression.wide.descent import Answer, Ask
from fedstudy.models.regression.wide.disguise import Disguise
from fedstudy.models.regression.wide.folds import Folds
from fedstudy.models.regression.wide.layout_of_points import Layout
from fedstudy.models.regression.wide.losses import LossesAt
from fedstudy.models.summed import SecretWeights, TrainingRows
from fedstudy.preprocess.fitted import Scaling
from fedstudy.preprocess.pipeline import Pipeline


def origin_of(state: State, preprocessing: State) -> Floats:
    """Returns the slopes' columns for a typical patient. From there, slopes and intercepts hardly move each other."""
    return np.asarray(Design.of(state).slope_columns(Scaling.of(preprocessing).typical[None])[0])


@dataclass(frozen=True)
class Sizes(TypedState):
    """Three sums that size the first step and place the grid of penalties. None is of one column."""

    rows: Array
    squared_inputs: Array
    squared_residuals: Array  # of the null model


@dataclass(frozen=True)
class WideRows:
    """One trial's training rows, with the model's first state."""

    model: Regression
    layout: Layout
    state: State
    rows: Rows  # their features are the slopes' columns, less their origin
    secret_weights: SecretWeights

    @classmethod
    def of(cls, model: Regression, pipeline: Pipeline, preprocessing: State, rows: Rows, secret: SecretWeights) -> Self:
        state = model.start_without_squares(pipeline, preprocessing)
        slopes = Design.of(state).slope_columns(pipeline.apply(preprocessing, rows.features, rows.groups))
        slopes -= origin_of(state, preprocessing)
        return cls(model, Layout.of(model, pipeline, state), state, replace(rows, features=slopes), secret)

    @property
    def shown(self) -> TrainingRows:
        rows = self.rows
        return TrainingRows(
            rows.features[:, :0], rows.labels, rows.patients, rows.sites, self.secret_weights, rows.values
        )

    def sizes(self) -> Sizes:
        state, rows, slopes = self.state, len(self.rows), self.rows.features.ravel(order="K")
        linear = np.repeat(state["parameters"][:, : self.layout.intercepts].sum(axis=1)[None, :, None], rows, axis=2)
        residuals = self.model.losses(self.shown, np.ones((1, rows)))(state, linear, state["extras"][None]).residuals
        return Sizes(np.array(rows), np.array(slopes @ slopes), np.array((residuals**2).sum() / linear.shape[1]))


class SiteGradients:
    """Answers each pass of one trial. It keeps the disguised columns, so that a pass is two matrix products."""

    def __init__(self, own: WideRows, folds: Folds, disguise: Disguise) -> None:
        self._model, self._state, self._rows, self._disguise = own.model, own.state, own.shown, disguise
        self._left_out, slopes = folds.left_out(own.rows), own.rows.features.T

        def columns(slopes: Floats) -> Floats:
            return np.vstack([np.ones((own.layout.intercepts, len(own.rows))), disguise.turned(slopes)])

        self._columns = columns(slopes)  # [column, row]
        is_same = folds.common_slopes.all() or not self._model.tunes
        self._fold_columns = self._columns if is_same else columns(slopes * folds.common_slopes[:, None])
        self.layout = own.layout.with_slopes(len(self._columns) - own.layout.intercepts)

    @cached_property
    def _of_folds(self) -> LossesAt:
        """Each fit has its own secret weights, or two fits' sums would differ by just the patients of their folds."""
        weights = np.array([blur(self._rows, fold + 1) for fold in range(FOLDS)])
        return self._model.losses(self._rows, weights * ~self._left_out)

    @cached_property
    def _of_all(self) -> LossesAt:
        return self._model.losses(self._rows, np.ones((1, len(self._rows.labels))))

    def answer(self, ask: Ask, is_first: bool) -> Answer:
        """Returns the site's part. At the null model all rows weigh alike, so that pass has secret weights too."""
        if len(ask.points) > 1:
            columns, losses = self._fold_columns, self._of_folds
        else:
            first = self._model.losses(self._rows, blur(self._rows, 0)[None]) if is_first else None
            columns, losses = self._columns, first or self._of_all
        parameters, extras = self.layout.split(ask.points)
        fits, predictors, width = parameters.shape
        linear = (parameters.reshape(fits * predictors, width) @ columns).reshape(fits, predictors, columns.shape[1])
        own = losses(self._model.widened(self._state, ask.widenings), linear, extras)
        pulls = (own.residuals.reshape(fits * predictors, columns.shape[1]) @ columns.T).reshape(parameters.shape)
        return Answer(own.loss, -self.layout.gradient(pulls, own.extras, extras), own.held_out, own.beyond)

    def plain_slopes(self, point: Floats) -> Floats:
        """Returns a point's slopes [linear predictor, slope] without their disguise."""
        slopes = self.layout.split(point[None])[0][0, :, self.layout.intercepts :]
        return self._disguise.turned_back(slopes.T).T
