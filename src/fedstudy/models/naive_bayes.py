"""Naive Bayes, from each class's counts and sums. More rows are simply added on.

It predicts from a discriminant: for each class, an intercept, and a slope and a curvature along each input. These are
kept as differences between the classes, so that they hold no class's counts or moments.
"""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.models.model import Continuing
from fedstudy.models.summed import Design, SummedModel
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.step import Preprocess
from fedstudy.problems import Problem, listing

_VARIANCE_FLOOR = 1e-9  # of the largest variance, as in scikit-learn
_UNSEEN = 50.0  # how far a class with no training row scores below the lowest other


class NaiveBayes(SummedModel, Continuing):
    type: str = "naive_bayes"
    kind: Literal["multinomial", "gaussian"] = "multinomial"
    alpha: Annotated[float, Field(gt=0)] = 1.0

    sums_by_class: ClassVar = True
    risk_caution: ClassVar = "Naive Bayes"
    predicts_from: ClassVar = ("origin", "seen", "intercepts", "slopes", "curvatures")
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
        if self.kind == "multinomial" and (centred or (preprocess.scale == "none" and signed)):
            found = f"{preprocess.scale} scaling makes some" if centred else f"{listing(signed)} has some"
            cause = f"Multinomial naive Bayes takes no negative input, and {found}."
            yield Problem("preprocess.scale", cause, 'Use "minmax", or kind = "gaussian".')

    def size(self, width: int, outputs: int) -> tuple[int, int]:
        classes = max(outputs, 2)
        return 2 * width * classes, width + classes

    def start(self, pipeline: Pipeline, preprocessing: State, sites: int) -> State:
        classes, gaps = len(pipeline.schema.classes), np.full((1, len(pipeline.schema.columns)), np.nan)
        # Squares are taken about a typical row, since raw ones would cancel for large values.
        typical = np.nan_to_num(pipeline.apply(preprocessing, gaps)[0])
        sums = {
            "origin": typical * (self.kind == "gaussian"),
            "rows": np.zeros(classes),
            "sums": np.zeros((classes, pipeline.width)),
            "squares": np.zeros((classes, pipeline.width)),
            "done": np.array(False),
        }
        return self.fitted(sums)

    def summarise(self, state: State, rows: Design) -> State:
        members, away = np.eye(len(state["seen"]))[rows.labels].T, rows.features - state["origin"]
        if self.kind == "multinomial":
            # Behind another site's scaling, a value can lie below the lowest. No count is less than 0.
            away = np.maximum(away, 0)
        squares = {"squares": members @ away**2} if self.kind == "gaussian" else {}
        return {"rows": members.sum(axis=1), "sums": members @ away} | squares

    def update(self, state: State, sums: State) -> State:
        return self.fitted(state | {name: state[name] + part for name, part in sums.items()} | {"done": np.array(True)})

    def fitted(self, state: State) -> State:
        """One trial's counts and sums, with the discriminant that they give."""
        rows, sums, squares = state["rows"], state["sums"], state["squares"]
        # One input's huge terms would drown the others' in rounding, so all are marked.
        unbounded = np.full(sums.shape[1], self.kind == "gaussian" and _constant(state).any())
        return state | self._discriminant(rows, sums, squares) | {"seen": rows > 0, "unbounded": unbounded}

    def _discriminant(self, rows: Floats, sums: Floats, squares: Floats) -> State:
        intercepts = np.log(np.maximum(rows, 1))
        if self.kind == "multinomial":
            counts = sums + self.alpha
            slopes, curvatures = np.log(counts / counts.sum(axis=1, keepdims=True)), np.zeros_like(sums)
        else:
            means, variances = _moments(rows[:, None], sums, squares)
            overall = _moments(rows.sum(), sums.sum(axis=0), squares.sum(axis=0))[1]
            variances += _VARIANCE_FLOOR * max(overall.max(), _VARIANCE_FLOOR)
            # An input with one value in all rows tells no class from another, though its terms would be huge.
            varies = overall > 0
            slopes, curvatures = means / variances * varies, -0.5 / variances * varies
            intercepts = intercepts - 0.5 * (means * slopes + np.log(variances) * varies).sum(axis=1)
        terms = {"intercepts": intercepts, "slopes": slopes, "curvatures": curvatures}
        return {name: ((term - term[rows.argmax()]).T * (rows > 0)).T for name, term in terms.items()}

    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        away, seen = features - states["origin"][:, None], states["seen"][:, None]
        joint = states["intercepts"][:, None] + away @ states["slopes"].mT + away**2 @ states["curvatures"].mT
        joint = np.where(seen, joint, joint.min(axis=2, keepdims=True) - _UNSEEN)
        logits: Floats = joint - joint.max(axis=2, keepdims=True)
        return logits

    def with_inputs_rescaled(self, state: State, factor: Floats, offset: Floats) -> State:
        origin = (state["origin"] - offset) / factor
        return state | {
            "origin": origin,
            "slopes": state["slopes"] * factor,
            "curvatures": state["curvatures"] * factor**2,
        }

    def about(self, state: State, origin: Floats) -> State:
        """One trial's discriminant, written about another origin."""
        way, slopes, curvatures = origin - state["origin"], state["slopes"], state["curvatures"]
        intercepts = state["intercepts"] + slopes @ way + curvatures @ way**2
        return state | {"origin": origin, "intercepts": intercepts, "slopes": slopes + 2 * curvatures * way}

    def for_scoring(self, states: State) -> State:
        return super().for_scoring(states) | {"unbounded": states["unbounded"]}

    def unbounded(self, state: State) -> Ints:
        return np.flatnonzero(state["unbounded"])

    def remarks(self, states: State) -> list[str]:
        if not states["unbounded"].any():
            return []
        return [
            "A feature or level does not vary within one class in some training rows, so Gaussian naive Bayes takes "
            "any other value as impossible there, and some of its risks are 0 or 1. Such a fit gives no column an "
            'importance. Merge rare levels, or use kind = "multinomial".'
        ]


def _constant(state: State) -> Mask:
    """[class, input]."""
    rows, sums, squares = state["rows"][:, None], state["sums"], state["squares"]
    within, overall = _moments(rows, sums, squares)[1], _moments(rows.sum(), sums.sum(0), squares.sum(0))[1]
    return np.asarray((rows > 0) & (within < _VARIANCE_FLOOR * overall))


def _moments(rows: Floats, sums: Floats, squares: Floats) -> tuple[Floats, Floats]:
    means = sums / np.maximum(rows, 1)
    return means, np.maximum(squares / np.maximum(rows, 1) - means**2, 0)
