"""Naive Bayes, from each class's counts and sums. More rows are simply added on."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedstudy.data.records import Floats, Mask
from fedstudy.federation.wire import State, pick
from fedstudy.models.model import Continuing
from fedstudy.models.runaway import FEW, MayRunAway
from fedstudy.models.summed import Design, SummedModel
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.step import Preprocess
from fedstudy.problems import Problem, listing

_VARIANCE_FLOOR = 1e-9  # of the largest variance, as in scikit-learn
_UNSEEN = 50.0  # how far a class with no training row scores below the lowest other


class NaiveBayes(SummedModel, Continuing, MayRunAway):
    type: str = "naive_bayes"
    kind: Literal["multinomial", "gaussian"] = "multinomial"
    alpha: Annotated[float, Field(gt=0)] = 1.0

    def usual_preprocess(self) -> dict[str, Any]:
        return {"scale": "minmax" if self.kind == "multinomial" else "none"}

    def problems(self, preprocess: Preprocess, signed: list[str]) -> Iterator[Problem]:
        centred = preprocess.scale in ("standard", "declared")
        if self.kind == "multinomial" and (centred or (preprocess.scale == "none" and signed)):
            found = f"{preprocess.scale} scaling makes some" if centred else f"{listing(signed)} has some"
            cause = f"Multinomial naive Bayes takes no negative input, and {found}."
            yield Problem("preprocess.scale", cause, 'Use "minmax", or kind = "gaussian".')

    def size(self, width: int, classes: int) -> tuple[int, int]:
        return 2 * width * classes, width + classes

    def start(self, pipeline: Pipeline, preprocessing: State, sites: int) -> State:
        classes, gaps = len(pipeline.schema.classes), np.full((1, len(pipeline.schema.columns)), np.nan)
        # Squares are taken about a typical row, since raw ones would cancel for large values.
        typical = np.nan_to_num(pipeline.apply(preprocessing, gaps)[0])
        return {
            "origin": typical * (self.kind == "gaussian"),
            "rows": np.zeros(classes),
            "sums": np.zeros((classes, pipeline.width)),
            "squares": np.zeros((classes, pipeline.width)),
            "done": np.array(False),
        }

    def summarise(self, state: State, rows: Design) -> State:
        members, away = np.eye(len(state["rows"]))[rows.labels].T, rows.features - state["origin"]
        if self.kind == "multinomial":
            # Behind another site's scaling, a value can lie below the lowest. No count is less than 0.
            away = np.maximum(away, 0)
        return {"rows": members.sum(axis=1), "sums": members @ away, "squares": members @ away**2}

    def update(self, state: State, sums: State) -> State:
        return state | {name: state[name] + part for name, part in sums.items()} | {"done": np.array(True)}

    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        rows, away = states["rows"], features - states["origin"][:, None]
        if self.kind == "multinomial":
            counts = states["sums"] + self.alpha
            likelihood = away @ np.log(counts / counts.sum(axis=2, keepdims=True)).mT
        else:
            means, variances = _moments(rows[..., None], states["sums"], states["squares"])
            overall = _moments(rows.sum(axis=1)[:, None], states["sums"].sum(axis=1), states["squares"].sum(axis=1))[1]
            variances += _VARIANCE_FLOOR * np.maximum(overall.max(axis=1), _VARIANCE_FLOOR)[:, None, None]
            by_class = [
                ((away - means[:, None, at]) ** 2 / variances[:, None, at] + np.log(variances[:, None, at])).sum(axis=2)
                for at in range(rows.shape[1])
            ]
            likelihood = -0.5 * np.stack(by_class, axis=2)
        seen, joint = rows[:, None] > 0, likelihood + np.log(np.maximum(rows, 1))[:, None]
        joint = np.where(seen, joint, np.where(seen, joint, 0).min(axis=2, keepdims=True) - _UNSEEN)
        logits: Floats = joint - joint.max(axis=2, keepdims=True)
        return logits

    def unbounded(self, state: State) -> Mask | None:
        """Inputs that vary, but not within some class. The floor alone then decides how unlikely other values are."""
        return np.asarray(_constant(state).any(axis=0)) if self.kind == "gaussian" else None

    def bounded(self, state: State) -> State:
        shares, marked = state["rows"][:, None] / state["rows"].sum(), _constant(state).any(axis=0)
        return state | {
            name: np.where(marked, shares * state[name].sum(0), state[name]) for name in ("sums", "squares")
        }

    def decisive(self, state: State) -> Mask:
        rows, sums, squares = state["rows"], state["sums"].sum(axis=0), state["squares"].sum(axis=0)
        values = state["sums"] / np.maximum(rows, 1)[:, None]
        # The first squared over the second counts the rows with another value, exactly so for a level.
        first, second = sums - rows.sum() * values, squares - 2 * values * sums + rows.sum() * values**2
        return np.asarray((_constant(state) & (first**2 > FEW * rows[rows > 0].min() * second)).any(axis=0))

    def remarks(self, states: State) -> list[str]:
        each = (self.unbounded(pick(states, at)) for at in range(len(states["rows"])))
        if not any(inputs is not None and inputs.any() for inputs in each):
            return []
        return [
            "A feature or level does not vary within one class in some training rows, so Gaussian naive Bayes takes "
            "any other value as impossible there, and some of its risks are 0 or 1. SHAP importance leaves that "
            'effect out. Merge rare levels, or use kind = "multinomial".'
        ]


def _constant(state: State) -> Mask:
    """[class, input]."""
    rows, sums, squares = state["rows"][:, None], state["sums"], state["squares"]
    within, overall = _moments(rows, sums, squares)[1], _moments(rows.sum(), sums.sum(0), squares.sum(0))[1]
    return np.asarray((rows > 0) & (within < _VARIANCE_FLOOR * overall))


def _moments(rows: Floats, sums: Floats, squares: Floats) -> tuple[Floats, Floats]:
    means = sums / np.maximum(rows, 1)
    return means, np.maximum(squares / np.maximum(rows, 1) - means**2, 0)
