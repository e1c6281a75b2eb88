"""Proportional odds regression of ordered classes: the log odds of a class or lower are its threshold less x'b.

The lowest threshold is the intercept, with its sign turned. The extra parameters are the widths of the inner classes,
which set the other thresholds. A class that no training row has takes no width, and so no probability.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar

import numpy as np
from scipy.special import expit, log_expit

from fedstudy.arrays import Floats, Mask, State
from fedstudy.models.regression.coefficients import INTERCEPTS, Quantity
from fedstudy.models.regression.derivatives import Likelihood
from fedstudy.models.regression.row_regression import RowRegression
from fedstudy.models.summed import TrainingRows
from fedstudy.preprocess.fitted import StrataCounts
from fedstudy.preprocess.pipeline import Pipeline

_ABSENT = -20.0  # the log probability of a class that was not learnt, which keeps a test row's loss finite
_NARROWEST = 1e-12


class Ordinal(RowRegression):
    type: str = "ordinal"

    outcomes: ClassVar = ("ordinal",)
    title: ClassVar = "a proportional odds regression"
    ratio: ClassVar = "odds_ratio"
    separation: ClassVar = "separation: the classes do not overlap on it, so no estimate is finite"
    positive_extras: ClassVar = True
    predicts_from: ClassVar = (*RowRegression.predicts_from, "extras", "present")
    sums_from: ClassVar = (*RowRegression.sums_from, "present")

    def first_extras(self, pipeline: Pipeline) -> Floats:
        classes = len(pipeline.schema.outcome.strata)
        return np.full(classes - 2, 2 / classes)

    def constants(self, pipeline: Pipeline, preprocessing: State) -> State:
        return {"present": StrataCounts.of(preprocessing).seen > 0}

    def null_model(self, preprocessing: State) -> tuple[Floats, Floats]:
        return np.zeros(1), np.ones(1)

    def likelihood(self, state: State, rows: TrainingRows, linear: Floats, extras: Floats) -> Likelihood:
        present, labels = state["present"], rows.labels
        (has_lower, has_upper), (lower, upper) = _neighbours(present), _cuts(present, extras)
        below, above = expit(lower[labels] - linear[:, 0]), expit(linear[:, 0] - upper[labels])
        # The derivatives [class, argument] of each class's lower end, upper end and width.
        widths = np.eye(len(present), len(present) - 1) * (has_lower & has_upper & present)[:, None]
        widths = np.pad(widths, [(0, 0), (0, len(extras) + 1 - widths.shape[1])])
        uppers = widths.cumsum(axis=0) - np.eye(1, widths.shape[1])
        by_lower, by_upper, by_width = (uppers - widths)[labels], uppers[labels], widths[labels]
        odds = _width_odds(upper - lower)[labels]
        scores = above[:, None] * by_upper - below[:, None] * by_lower + odds[:, None] * by_width
        parts = (below * (1 - below), by_lower), (above * (1 - above), by_upper), (odds * (1 + odds), by_width)
        curvatures = np.sum([size[:, None, None] * way[:, :, None] * way[:, None] for size, way in parts], axis=0)
        return Likelihood(-_log_between(lower[labels], upper[labels], linear[:, 0]), scores, curvatures)

    def needs(self, state: State, rows: TrainingRows) -> Mask:
        return np.column_stack(_neighbours(state["present"]))[rows.labels]

    def logits(self, states: State, linear: Floats) -> Floats:
        lower, upper = _cuts(states["present"], states["extras"])
        logs = _log_between(lower[:, None], upper[:, None], linear)
        return np.where(states["present"][:, None], logs, _ABSENT)

    def quantities(
        self, pipeline: Pipeline, preprocessing: State, state: State, sites: Sequence[str]
    ) -> list[Quantity]:
        """Gives the thresholds, named as MASS::polr names them, in place of each intercept."""
        found, present = [], np.flatnonzero(state["present"])
        for one in super().quantities(pipeline, preprocessing, state, sites):
            if len(present) < 2:
                found.append(one._replace(estimand=one.estimand._replace(obstacle="the training rows have one class")))
            else:
                found += _thresholds(one, pipeline, state) if one.estimand.kind == "intercept" else [one]
        return found


def _thresholds(intercept: Quantity, pipeline: Pipeline, state: State) -> list[Quantity]:
    """Returns one for each pair of neighbouring classes. Those that a missing class would bound have an obstacle."""
    assert intercept.contrast is not None
    present, names, first = state["present"], pipeline.schema.outcome.strata, state["parameters"].size
    (has_lower, has_upper), thresholds = _neighbours(present), []
    inner = (has_lower & has_upper & present)[1:-1]
    where = intercept.estimand.name.removeprefix(INTERCEPTS[0])
    for at, (low, high) in enumerate(pairwise(names)):
        estimand = intercept.estimand._replace(name=f"{low}|{high}{where}", kind="threshold")
        widths, contrast = inner & (np.arange(len(inner)) < at), -intercept.contrast
        contrast[first : first + len(inner)] = widths
        if pipeline.balance:
            estimand = estimand._replace(obstacle="the classes were balanced, so it is not the patients' baseline")
        elif not (present[at] and has_upper[at]):
            lacking = high if present[at] else low
            estimand = estimand._replace(obstacle=f"class {lacking} has too few training patients to be learnt")
        thresholds.append(Quantity(estimand, float(state["extras"][: len(inner)] @ widths) - intercept.value, contrast))
    return thresholds


def _neighbours(present: Mask) -> tuple[Mask, Mask]:
    """Marks the classes [..., class] that have a class with training rows below them, and those with one above."""
    up_to = present.cumsum(axis=-1)
    return up_to > present, up_to < up_to[..., -1:]


def _cuts(present: Mask, extras: Floats) -> tuple[Floats, Floats]:
    """Returns each class's lower and upper end [..., class] on the scale of the linear predictor."""
    (has_lower, has_upper), widths = _neighbours(present), np.zeros(present.shape)
    widths[..., 1:-1] = np.maximum(extras[..., : present.shape[-1] - 2], _NARROWEST)
    widths *= has_lower & has_upper & present
    upper = widths.cumsum(axis=-1)
    return np.where(has_lower, upper - widths, -np.inf), np.where(has_upper, upper, np.inf)


def _width_odds(widths: Floats) -> Floats:
    widths = np.maximum(widths, _NARROWEST)
    return np.asarray(np.exp(-widths) / -np.expm1(-widths))


def _log_between(lower: Floats, upper: Floats, linear: Floats) -> Floats:
    """Returns the log probability of a class as a sum of three terms, none of which cancels."""
    return np.asarray(log_expit(upper - linear) + log_expit(linear - lower) - np.log1p(_width_odds(upper - lower)))
