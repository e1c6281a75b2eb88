"""Logistic regression, multinomial for more than two classes. Each class after the first has a linear predictor."""

from functools import reduce
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Floats, Mask, State
from fedstudy.models.regression.derivatives import Likelihood
from fedstudy.models.regression.row_regression import RowRegression
from fedstudy.models.summed import TrainingRows
from fedstudy.outcomes.outcome import Outcome
from fedstudy.preprocess.fitted import StrataCounts, prior_shift
from fedstudy.preprocess.pipeline import Pipeline

_ABSENT = 1e-9  # the rows that stand for none


class Logistic(RowRegression):
    type: str = "logistic"

    title: ClassVar = "a logistic regression"
    ratio: ClassVar = "odds_ratio"
    separation: ClassVar = "separation: the classes do not overlap on it, so no estimate is finite"

    def predictors(self, outcome: Outcome) -> list[str]:
        return outcome.strata[1:]

    def likelihood(self, state: State, rows: TrainingRows, linear: Floats, extras: Floats) -> Likelihood:
        total = reduce(np.logaddexp, linear.T, np.zeros(len(linear)))
        truth, risks = rows.labels[:, None] == np.arange(1, linear.shape[1] + 1), np.exp(linear - total[:, None])
        curvatures = risks[:, :, None] * (np.eye(risks.shape[1]) - risks[:, None])
        return Likelihood(total - np.where(truth, linear, 0).sum(axis=1), truth - risks, curvatures)

    def row_losses(self, state: State, rows: TrainingRows, linear: Floats, extras: Floats) -> tuple[Floats, Floats]:
        truth = rows.labels == np.arange(1, linear.shape[1] + 1)[:, None]
        highest = linear.max(axis=1, initial=0)
        odds = np.exp(linear - highest[:, None])
        total = odds.sum(axis=1) + np.exp(-highest)
        return np.log(total) + (highest - (linear * truth).sum(axis=1)), truth - odds / total[:, None]

    def null_intercepts(self, preprocessing: State) -> Floats:
        """A class with no rows starts so far down that it need not move."""
        logs = np.log(np.maximum(StrataCounts.of(preprocessing).seen, _ABSENT))
        return np.asarray(logs[1:, None] - logs[0])

    def contrasts(self, pipeline: Pipeline) -> Floats:
        """A wide fit gives the first class slopes too, as glmnet does, so the classes' order does not change it."""
        own = super().contrasts(pipeline)
        return np.hstack([-np.ones((len(own), 1)), own]) if len(own) > 1 and self.only_gradients(pipeline) else own

    def needs(self, state: State, rows: TrainingRows) -> Mask:
        return np.eye(len(state["parameters"]) + 1, dtype=bool)[rows.labels]

    def logits(self, states: State, linear: Floats) -> Floats:
        return np.concatenate([np.zeros_like(linear[..., :1]), linear], axis=-1)

    def null_model(self, preprocessing: State) -> tuple[Floats, Floats]:
        shift = prior_shift(preprocessing)
        return shift[1:] - shift[0], np.ones(len(shift) - 1)

    def with_inputs_rescaled(self, state: State, factor: Floats, offset: Floats) -> State:
        factor, offset = factor[state["used"]], offset[state["used"]]
        intercept, slopes = np.hsplit(state["parameters"], [1])
        parameters = np.hstack([intercept + (slopes @ offset)[:, None], slopes * factor])
        # A moved intercept's error would need the covariance.
        errors = state["std_errors"] * np.append(np.nan if offset.any() else 1, factor)
        return state | {"parameters": parameters, "std_errors": errors}

    def separation_remarks(self, states: State) -> list[str]:
        if self.l2 or self.l1:
            return ["Some training rows lack a class, so the regression gives that class a risk near 0."]
        return [
            "A feature, level or site separates the classes in some training rows, so the regression has no "
            "finite solution and some of its risks are near 0 or 1. Features with no finite estimate get no odds "
            'ratio and no importance. For features, merge rare levels, or set firth = true or l2 = "auto".'
        ]
