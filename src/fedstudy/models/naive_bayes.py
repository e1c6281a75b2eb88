"""Naive Bayes, from each class's counts and sums. More rows are simply added on.

It predicts from a discriminant: for each class, an intercept, and a slope and a curvature along each input. These are
stored as differences between the classes, so that they hold no class's counts or moments.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedstudy.arrays import Array, Floats, Mask, State
from fedstudy.federation.state import TypedState
from fedstudy.models.model import Continuing, FirstLayer
from fedstudy.models.summed import SummedModel, TrainingRows
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.problems import Problem, listing

_VARIANCE_FLOOR = 1e-9  # times the largest variance, as in scikit-learn
_HUGE = 1e4
_UNSEEN = 50.0  # how far a class with no training row scores below the lowest other


@dataclass(frozen=True)
class _Counts(TypedState):
    """What the model has seen so far. Inputs are measured from `origin`."""

    origin: Floats  # [input]
    rows: Floats  # [class]
    sums: Floats  # [class, input]
    squares: Floats  # [class, input]
    done: Array

    def moments(self) -> tuple[Floats, Floats, Floats]:
        """Returns the classes' means and variances [class, input], and the variances over all rows [input]."""
        means, variances = _moments(self.rows[:, None], self.sums, self.squares)
        return means, variances, _moments(self.rows.sum(), self.sums.sum(axis=0), self.squares.sum(axis=0))[1]


@dataclass(frozen=True)
class _Discriminant(TypedState):
    origin: Floats  # [input]
    seen: Mask  # [class]: whether it has a training row
    intercepts: Floats  # [class]
    slopes: Floats  # [class, input]
    curvatures: Floats  # [class, input]

    def joint(self, features: NDArray[np.float32]) -> Floats:
        """Returns each class's log density [trial, row, class], but for a constant."""
        away = features - self.origin[:, None]
        return np.asarray(self.intercepts[:, None] + away @ self.slopes.mT + away**2 @ self.curvatures.mT)

    def relative(self, joint: Floats) -> Floats:
        joint = np.where(self.seen[:, None], joint, joint.min(axis=2, keepdims=True) - _UNSEEN)
        return np.asarray(joint - joint.max(axis=2, keepdims=True))


class NaiveBayes(SummedModel, Continuing):
    type: str = "naive_bayes"
    kind: Literal["multinomial", "gaussian"] = "multinomial"
    alpha: Annotated[float, Field(gt=0)] = 1.0

    sums_by_class: ClassVar = True
    risk_caution: ClassVar = "Naive Bayes"
    predicts_from: ClassVar = ("origin", "seen", "intercepts", "slopes", "curvatures")
    scores_from: ClassVar = ("unbounded",)
    sums_from: ClassVar = ("origin", "seen")

    def describe(self) -> str:
        return f"{'Gaussian' if self.kind == 'gaussian' else 'multinomial'} naive Bayes"

    def discloses(self) -> str:
        squares = " and of its square" * (self.kind == "gaussian")
        return f"Naive Bayes is fitted from each class's count of records, and its sums of each input{squares}."

    def usual_preprocess(self) -> dict[str, Any]:
        return {"scale": "minmax" if self.kind == "multinomial" else "none"}

    def problems(self, preprocess: Preprocess, signed: list[str]) -> Iterator[Problem]:
        centred = preprocess.scale in ("standard", "declared")
        if self.kind == "multinomial" and preprocess.embedding:
            cause = "Multinomial naive Bayes takes no negative input, and an embedding has some."
            yield Problem("model.kind", cause, 'Set it to "gaussian".')
        elif self.kind == "multinomial" and (centred or (preprocess.scale == "none" and signed)):
            found = f"{preprocess.scale} scaling makes some" if centred else f"{listing(signed)} has some"
            cause = f"Multinomial naive Bayes takes no negative input, and {found}."
            yield Problem("preprocess.scale", cause, 'Use "minmax", or kind = "gaussian".')

    def size(self, width: int, outputs: int) -> tuple[int, int]:
        classes = max(outputs, 2)
        return 2 * width * classes, width + classes

    def start(self, pipeline: Pipeline, preprocessing: State, sites: int) -> State:
        classes, gaps = len(pipeline.schema.outcome.strata), np.full((1, len(pipeline.schema.columns)), np.nan)
        # Squares are taken about a typical row, since raw ones would cancel for large values.
        typical = np.nan_to_num(pipeline.of_columns(preprocessing, gaps)[0])
        zeros = np.zeros((classes, pipeline.width))
        origin = typical * (self.kind == "gaussian")
        return self.fitted(_Counts(origin, np.zeros(classes), zeros, zeros, done=np.array(False)).arrays())

    def summarise(self, state: State, rows: TrainingRows) -> State:
        members, away = np.eye(len(state["seen"]))[rows.labels].T, rows.features - state["origin"]
        if self.kind == "multinomial":
            # Behind another site's scaling, a value can lie below the lowest. No count is less than 0.
            away = np.maximum(away, 0)
        squares = {"squares": members @ away**2} if self.kind == "gaussian" else {}
        return {"rows": members.sum(axis=1), "sums": members @ away} | squares

    def update(self, state: State, sums: State) -> State:
        counts = _Counts.of(state | {name: state[name] + part for name, part in sums.items()})
        return self.fitted(replace(counts, done=np.array(True)).arrays())

    def fitted(self, state: State) -> State:
        """Adds to one trial's counts and sums the discriminant that they give."""
        counts = _Counts.of(state)
        seen, intercepts, constant = counts.rows > 0, np.log(np.maximum(counts.rows, 1)), False
        if self.kind == "multinomial":
            smoothed = counts.sums + self.alpha
            slopes, curvatures = np.log(smoothed / smoothed.sum(axis=1, keepdims=True)), np.zeros_like(smoothed)
        else:
            means, variances, overall = counts.moments()
            # Where an input varies, but not within some class, the floor alone decides how unlikely other values are.
            constant = bool((variances[seen] < _VARIANCE_FLOOR * overall).any())
            variances += _VARIANCE_FLOOR * max(overall.max(), _VARIANCE_FLOOR)
            # An input with one value in all rows tells no class from another, though its terms would be huge.
            varies = overall > 0
            slopes, curvatures = means / variances * varies, -0.5 / variances * varies
            intercepts = intercepts - 0.5 * (means * slopes + np.log(variances) * varies).sum(axis=1)
        terms = (((term - term[counts.rows.argmax()]).T * seen).T for term in (intercepts, slopes, curvatures))
        # One input's huge terms would drown the others' in rounding, so all count as unbounded.
        unbounded = np.full(len(counts.origin), constant)
        return state | _Discriminant(counts.origin, seen, *terms).arrays() | {"unbounded": unbounded}

    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        fit = _Discriminant.of(states)
        return fit.relative(fit.joint(features))

    def first_layer(self, states: State, width: int) -> FirstLayer:
        fit = _Discriminant.of(states)
        weights = np.concatenate([fit.slopes - 2 * fit.origin[:, None] * fit.curvatures, fit.curvatures]).mT
        # Huge terms would not cancel.
        tangled = (np.abs(weights) > _HUGE).any(axis=(0, 2))
        return FirstLayer(
            lambda rows: fit.joint(rows[None])[0], lambda joint: fit.relative(joint[None])[0], weights, tangled
        )

    def with_inputs_rescaled(self, state: State, factor: Floats, offset: Floats) -> State:
        fit = _Discriminant.of(state)
        origin = (fit.origin - offset) / factor
        return replace(fit, origin=origin, slopes=fit.slopes * factor, curvatures=fit.curvatures * factor**2).arrays()

    def about(self, state: State, origin: Floats) -> State:
        """Rewrites one trial's discriminant about another origin."""
        fit = _Discriminant.of(state)
        way = origin - fit.origin
        intercepts = fit.intercepts + fit.slopes @ way + fit.curvatures @ way**2
        return replace(fit, origin=origin, intercepts=intercepts, slopes=fit.slopes + 2 * fit.curvatures * way).arrays()

    def remarks(self, states: State) -> list[str]:
        if not states["unbounded"].any():
            return []
        return [
            "A feature or level does not vary within one class in some training rows, so Gaussian naive Bayes takes "
            "any other value as impossible there, and some of its risks are 0 or 1. Such a fit gives no column an "
            'importance. Merge rare levels, or use kind = "multinomial".'
        ]


def _moments(rows: Floats, sums: Floats, squares: Floats) -> tuple[Floats, Floats]:
    means = sums / np.maximum(rows, 1)
    return means, np.maximum(squares / np.maximum(rows, 1) - means**2, 0)
