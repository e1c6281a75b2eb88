"""A model that is fitted from sums, so `exact`, `local` and `pooled` can train it."""

from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedstudy.extend import Floats, Ints, Pipeline, State, SummedModel, TrainingRows


def class_sums(features: Floats, labels: Ints, strata: int) -> State:
    members = np.eye(strata)[labels].T
    return {"rows": members.sum(axis=1), "sums": members @ features, "squares": (features**2).sum(axis=0)}


class Centroids(SummedModel):
    """Diagonal linear discriminant analysis: each class has its own means, and all share each input's variance."""

    # A field is a key of [model].
    ridge: Annotated[float, Field(gt=0)] = 0.01  # added to each variance, so that a constant input does no harm

    predicts_from: ClassVar = ("slopes", "intercepts")  # only these arrays are saved
    sums_from: ClassVar = ("intercepts",)  # only these are sent to a site for `summarise`
    sums_by_class: ClassVar = True  # so the disclosure rules hold within each class
    risk_caution: ClassVar = "Diagonal discriminant analysis"  # the report warns that its risks may be distorted

    def describe(self) -> str:
        return f"diagonal linear discriminant analysis with a ridge of {self.ridge:g}"

    def discloses(self) -> str:
        return "Centroids are fitted from each class's count and sums of the inputs, and the sums of their squares."

    def start(self, pipeline: Pipeline, preprocessing: State, sites: int) -> State:
        strata = len(pipeline.schema.outcome.strata)
        return {"slopes": np.zeros((strata, pipeline.width)), "intercepts": np.zeros(strata), "done": np.array(False)}

    def summarise(self, state: State, rows: TrainingRows) -> State:
        return class_sums(rows.features, rows.labels, len(state["intercepts"]))

    def update(self, state: State, sums: State) -> State:
        return self.discriminant(sums) | {"done": np.array(True)}

    def discriminant(self, sums: State) -> State:
        rows = np.maximum(sums["rows"], 0.5)  # a class that has no row counts as half of one
        means = sums["sums"] / rows[:, None]
        variances = np.maximum(sums["squares"] - rows @ means**2, 0) / rows.sum() + self.ridge
        slopes = means / variances
        intercepts = np.log(rows) - (means * slopes).sum(axis=1) / 2
        # Only differences between classes matter, and they hold no class's count.
        return {"slopes": slopes - slopes[0], "intercepts": intercepts - intercepts[0]}

    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        """Here each array has the trial as its first axis."""
        return np.asarray(features @ states["slopes"].mT + states["intercepts"][:, None])
