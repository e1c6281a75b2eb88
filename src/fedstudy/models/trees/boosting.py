"""Gradient-boosted trees on shared bins. XGBoost is imported only once some are trained or used."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedstudy.arrays import Floats, Ints, State, pick
from fedstudy.models.losses.loss import EVERY_OUTCOME
from fedstudy.models.model import Continuing
from fedstudy.models.summed import Summable
from fedstudy.models.training import Training
from fedstudy.models.trees import booster
from fedstudy.models.trees.outcome_bands import band_search
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.step import Step
from fedstudy.preprocess.steps.bins import BEYOND, Singles, edge_search, grid_size
from fedstudy.problems import Problem, StudyError

_CELLS_AT_ONCE = 700_000  # the most in one trial's reply, at up to 24 bytes each


class Boosting(Summable, Continuing):
    type: str = "boosting"
    trees: Annotated[int, Field(ge=1, le=10_000)] = 100
    depth: Annotated[int, Field(ge=1, le=16)] = 3
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 0.1
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    bins: Annotated[int, Field(ge=2, le=1_024)] = 256
    l2: Annotated[float, Field(ge=0, le=1e9)] = 1.0
    min_child_weight: Annotated[float, Field(ge=0, le=1e9)] = 1.0
    min_gain: Annotated[float, Field(ge=0, le=1e9)] = 0.0

    outcomes: ClassVar = EVERY_OUTCOME
    takes_gaps: ClassVar = True
    uses_class_weights: ClassVar = True
    timid_if_cut_short: ClassVar = True
    libraries: ClassVar = ("xgboost", "numba")

    def describe(self) -> str:
        return self._described(f"{self.trees:,}")

    def describe_visiting(self) -> str:
        return self._described(f"{self.trees:,} at each site")

    def _described(self, trees: str) -> str:
        dart = f", DART with dropout {self.dropout:g}" if self.dropout else ""
        return f"gradient-boosted trees ({trees} of depth {self.depth}, learning rate {self.learning_rate:g}{dart})"

    @property
    def step_count(self) -> int:
        return self.trees

    def exact_problems(self) -> Iterator[Problem]:
        if self.dropout:
            remedy = "Give this arm model = { dropout = 0 }, or use the method incremental."
            yield Problem("model.dropout", "exact does not grow trees with dropout (DART).", remedy)

    def unbuildable(self, width: int, outputs: int) -> Iterator[Problem]:
        try:
            booster.library()
        except StudyError as error:
            yield from error.problems

    def usual_preprocess(self) -> dict[str, Any]:
        return {"impute": "none", "scale": "none"}

    def steps(self, pipeline: Pipeline) -> list[Step]:
        return edge_search(pipeline, self.bins) + band_search(pipeline)

    def preparation(self) -> str:
        return f"{self.bins} bins"

    def trained_by(self, training: Training) -> Training:
        return training.model_copy(update={"loss": "cross_entropy"})

    def xgboost_settings(self) -> dict[str, Any]:
        return {
            "max_depth": self.depth,
            "eta": self.learning_rate,
            "lambda": self.l2,
            "min_child_weight": self.min_child_weight,
            "gamma": self.min_gain,
        } | ({"rate_drop": self.dropout} if self.dropout else {})

    def nodes_at_once(self, cells: int) -> int:
        return max(_CELLS_AT_ONCE // cells, 1)

    def size(self, width: int, outputs: int) -> tuple[int, int]:
        cells = width * (self.bins + 1)
        level = outputs * cells << max(self.depth - 2, 0)
        # This allows for a reply and its copies, and the parents that wait at each depth.
        histograms = min(level, max(_CELLS_AT_ONCE, cells)) * (3 + self.depth) // 4
        nodes = self.trees * outputs << (self.depth + 1)
        return max(histograms, width * grid_size(self.bins) // 3) + 2 * nodes, 4 * max(outputs, 2)

    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        pairs = zip(booster.in_state(states), features, strict=True)
        return np.stack([booster.logits(trees, rows) for trees, rows in pairs])

    def for_prediction(self, states: State) -> State:
        return booster.as_state(list(map(booster.without_sums, booster.in_state(states))))

    def with_inputs_rescaled(self, state: State, factor: Floats, offset: Floats) -> State:
        def moved(inputs: Ints, thresholds: Singles) -> Floats:
            # A split that only parts gaps from recorded values has a threshold beyond every number.
            return np.where(np.abs(thresholds) < BEYOND, (thresholds - offset[inputs]) / factor[inputs], thresholds)

        return pick(booster.as_state([booster.with_thresholds(booster.in_state(state)[0], moved)]), 0)

    def attributions(self, state: State, features: NDArray[np.float32]) -> Floats:
        return booster.shap_values(booster.in_state(state)[0], features)

    def splits(self, state: State) -> State:
        return booster.splits(booster.in_state(state)[0])

    def remarks(self, states: State) -> list[str]:
        if all(booster.splits(trees)["splits"].any() for trees in booster.in_state(states)):
            return []
        return [
            "In some trial the trees found no split, so they predict the same for every patient. The training rows "
            "have the same outcome, or are too few for min_child_weight and min_gain."
        ]
