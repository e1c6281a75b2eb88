"""What every model can do, and what an arm trains."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import SerializeAsAny

from fedstudy.data.records import Floats, Ints
from fedstudy.federation.wire import Message, State, pick
from fedstudy.models.training import Training
from fedstudy.preprocess.step import Preprocess, Preprocessed
from fedstudy.problems import Problem
from fedstudy.settings import Settings


class Model(Settings):
    type: str

    @abstractmethod
    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        """[trial, row, output] logits. Two classes may share one output, the second's."""

    def usual_preprocess(self) -> dict[str, Any]:
        """Its defaults for [preprocess], where they differ."""
        return {}

    def trained_by(self, training: Training) -> Training:
        return training

    def problems(self, preprocess: Preprocess, signed: list[str]) -> Iterator[Problem]:
        """Why it cannot take these inputs. `signed` are the columns known to hold negative numbers."""
        yield from ()

    def at_site(self, states: State, place: int | None) -> State:
        """As it is used at one of the training sites, or with None anywhere else."""
        return states

    def remarks(self, states: State) -> list[str]:
        """What a reader must be told about these fits."""
        return []

    def size(self, width: int, classes: int) -> tuple[int, int]:
        """How many numbers it holds, and how many it makes for each row. Batches are cut by these."""
        return classes, classes

    def scores(self, states: State, features: NDArray[np.float32]) -> Floats:
        """[trial, row, class] logits."""
        # Rounded, so that equal rows tie wherever they stand in the matrix.
        logits = self.outputs(states, features).astype(np.float32).astype(np.float64)
        return np.concatenate([np.zeros_like(logits), logits], axis=-1) if logits.shape[-1] == 1 else logits


class Continuing(Model):
    """A model that one site can take over from another, and train further."""


class ClassShares(Model):
    """Gives every patient the training rows' class shares."""

    type: str = "class_shares"

    def fit(self, counts: Floats) -> State:
        return {"logits": np.log(np.maximum(counts / counts.sum(axis=1, keepdims=True), np.finfo(float).eps))}

    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        return np.repeat(states["logits"][:, None], features.shape[1], axis=1)


class Recipe(Preprocessed):
    """An arm without its method."""

    model: SerializeAsAny[Model]
    training: Training
    threshold: float


class Predictor(Message):
    """Weights never travel without the preprocessing that they were trained behind."""

    preprocessing: State
    weights: State

    def of_trials(self, trials: slice | Ints) -> "Predictor":
        return Predictor(preprocessing=pick(self.preprocessing, trials), weights=pick(self.weights, trials))
