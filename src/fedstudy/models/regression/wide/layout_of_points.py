"""How a regression's parameters lie in the points that a fit from gradients moves through."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedstudy.arrays import Floats, Mask, State
from fedstudy.models.regression.regression import Regression
from fedstudy.preprocess.pipeline import Pipeline

_MOST_LOG = 30.0


@dataclass(frozen=True)
class Layout:
    """A point holds each set of an intercept and slopes, and then the extra parameters."""

    contrasts: Floats  # [linear predictor, set]
    intercepts: int
    slopes: int
    extras: int
    logs: bool  # the extras must stay above 0, so a point holds their logarithms

    @classmethod
    def of(cls, model: Regression, pipeline: Pipeline, state: State) -> Self:
        intercepts, columns = int(model.has_intercept), state["parameters"].shape[1]
        return cls(
            model.contrasts(pipeline), intercepts, columns - intercepts, len(state["extras"]), model.positive_extras
        )

    def with_slopes(self, slopes: int) -> Self:
        return replace(self, slopes=slopes)

    @property
    def is_slope(self) -> Mask:
        own = np.tile(np.arange(self.intercepts + self.slopes) >= self.intercepts, self.contrasts.shape[1])
        return np.append(own, np.zeros(self.extras, dtype=bool))

    @property
    def is_extra(self) -> Mask:
        size = len(self.is_slope)
        return np.asarray(np.arange(size) >= size - self.extras)

    def null_point(self, state: State) -> Floats:
        """Returns the point that has the state's intercepts and extras, and slopes of 0."""
        intercepts = np.linalg.pinv(self.contrasts) @ state["parameters"][:, : self.intercepts]
        sets = np.pad(intercepts, [(0, 0), (0, self.slopes)])
        return np.append(sets, np.log(state["extras"]) if self.logs else state["extras"])

    def split(self, points: Floats) -> tuple[Floats, Floats]:
        """Returns the parameters [fit, linear predictor, column] and the extras [fit, extra] of some points."""
        sets, extras = np.hsplit(points, [points.shape[1] - self.extras])
        parameters = self.contrasts @ sets.reshape(len(points), self.contrasts.shape[1], self.intercepts + self.slopes)
        return parameters, np.exp(np.clip(extras, -_MOST_LOG, _MOST_LOG)) if self.logs else extras

    def gradient(self, by_parameters: Floats, by_extras: Floats, extras: Floats) -> Floats:
        """Returns derivatives by the points, from those by what `split` gives."""
        sets = (self.contrasts.T @ by_parameters).reshape(len(extras), -1)
        return np.hstack([sets, by_extras * extras if self.logs else by_extras])
