"""The propensity model, a logistic regression of the treatment on the confounders, and the weights that it gives.

Each site finds its own intercept in every pass, and sends the derivatives of the likelihood with that maximised out.
The fit equals one with an indicator for each site, but no total has a row for a site, and no intercept leaves.
"""

from dataclasses import dataclass, fields
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from fedstudy.arrays import Floats, Ints, State
from fedstudy.effect.effect_keys import Target
from fedstudy.models.regression.derivatives import Derivatives, Likelihood, Point
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.regression.newton import Newton
from fedstudy.models.regression.terms.designed import Designed
from fedstudy.models.summed import TrainingRows
from fedstudy.preprocess.pipeline import Pipeline

MOST_LOGIT = 20.0  # a weight stops growing here, far beyond any that is not capped


class Weights(NamedTuple):
    values: Floats  # [row]
    slopes: Floats  # [row]: their derivatives by the log odds of treatment


@dataclass(frozen=True)
class Scores:
    """One site's rows under a fitted propensity model."""

    groups: Ints  # [row]
    logits: Floats  # [row]: the log odds of treatment
    columns: Floats  # [row, parameter]: the logits' derivatives, allowing for the site's own intercept following

    @property
    def residuals(self) -> Floats:
        return np.asarray(np.where(self.groups, expit(-self.logits), -expit(self.logits)))

    @property
    def variances(self) -> Floats:
        return np.asarray(expit(self.logits) * expit(-self.logits))

    def weights(self, estimand: Target) -> Weights:
        signs = np.where(self.groups, 1.0, -1.0)
        against = np.exp(np.clip(-signs * self.logits, -MOST_LOGIT, MOST_LOGIT))  # the odds of the other treatment
        match estimand:
            case "ate":
                return Weights(1 + against, -signs * against)
            case "att":
                return Weights(np.where(self.groups, 1, against), np.where(self.groups, 0, against))
            case "overlap":
                return Weights(against / (1 + against), -signs * self.variances)


class Propensity(Designed):
    type: str = "propensity"
    by_site: bool

    predicts_from: ClassVar = (*Design.ARRAYS, "parameters")
    sums_from: ClassVar = (*Design.ARRAYS, *(field.name for field in fields(Point)))

    def describe(self) -> str:
        return "a logistic regression of the treatment on the confounders"

    def discloses(self) -> str:
        own = " This site's own intercept is found here, and stays here." * self.by_site
        return f"The propensity model is fitted from weighted sums of the confounders and of their products.{own}"

    def second_moments(self, pipeline: Pipeline) -> int:
        """The schema's last column is always 0, and stands for the intercept."""
        return self.slopes(pipeline)

    def start(self, pipeline: Pipeline, preprocessing: State, sites: int) -> State:
        design = self.design(pipeline, preprocessing)
        return design.arrays() | Newton.start(1, design.is_slope).arrays()

    def scores_of(self, state: State, features: Floats, groups: Ints) -> Scores:
        columns = Design.of(state).matrix(features, np.zeros(len(features), dtype=np.int64))
        if not (self.by_site and len(groups)):
            return Scores(groups, columns @ state["parameters"][0], columns)
        # A column that is constant here must become exactly 0, or its rounding would be fitted.
        columns = columns - columns[0]
        logits = columns @ state["parameters"][0]
        scores = Scores(groups, logits + _intercept(logits, groups), columns)
        shares = scores.variances / max(scores.variances.sum(), 1e-300)
        return Scores(groups, scores.logits, columns - shares @ columns)

    def summarise(self, state: State, rows: TrainingRows) -> State:
        own = self.scores_of(state, rows.features, rows.labels)
        loss = np.logaddexp(0, np.where(rows.labels, -own.logits, own.logits))
        likelihood = Likelihood(loss, own.residuals[:, None], own.variances[:, None, None])
        # The model's own errors are never shown, so no sum by patient is needed.
        rows = rows._replace(patients=np.arange(len(loss)))
        return Point.of(state).derivatives(own.columns, rows, likelihood).arrays()

    def update(self, state: State, sums: State) -> State:
        return state | Newton.of(state).after(Derivatives.of(sums)).arrays()

    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        """Returns the log odds of treatment, without any site's own intercept."""
        intercept, slopes = np.split(states["parameters"], [1], axis=-1)
        return np.asarray(Design.of(states).slope_columns(features) @ slopes.mT + intercept.mT)


def _intercept(logits: Floats, groups: Ints) -> float:
    """Returns the intercept under which the rows expect as many treated as they have. They hold both groups."""
    from scipy.optimize import brentq  # slow to import

    def excess(intercept: float) -> float:
        return float(Scores(groups, logits + intercept, logits).residuals.sum())

    even = logit(groups.mean())
    return float(brentq(excess, even - logits.max() - 1, even - logits.min() + 1, xtol=1e-14, maxiter=500))
