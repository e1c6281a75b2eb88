"""Fits the steps in order, at one site or across many, and turns rows into a model's inputs."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fedstudy.data.records import Floats, Ints, Mask, Part
from fedstudy.data.schema import Schema
from fedstudy.data.splits import Trial
from fedstudy.federation.site import Site
from fedstudy.federation.task import Federation, Sums, Task
from fedstudy.federation.wire import State, pick, stack
from fedstudy.preprocess.encode import TargetCodes, encoded, widths
from fedstudy.preprocess.impute import Count
from fedstudy.preprocess.ranks import extreme, middle, rank_search
from fedstudy.preprocess.scale import Moment, centre_and_factor, unbounded
from fedstudy.preprocess.step import FromSums, Preprocess, Preprocessed


@dataclass(frozen=True)
class Inputs:
    """One part's rows for a batch of trials, padded with zeros to the longest."""

    features: NDArray[np.float32]  # [trial, row, input]
    labels: Ints  # [trial, row]
    sizes: Ints  # [trial]

    @property
    def present(self) -> Mask:
        return np.arange(self.labels.shape[1]) < self.sizes[:, None]


@dataclass(frozen=True)
class Pipeline:
    schema: Schema
    settings: Preprocess

    @property
    def width(self) -> int:
        return sum(widths(self.schema, self.settings))

    def steps(self) -> list[FromSums]:
        schema, settings = self.schema, self.settings
        steps: list[FromSums] = [Count(schema, settings)]
        if settings.impute == "median":
            steps += rank_search("middle", schema.numbers, middle)
        if settings.encode == "target" and schema.categories:
            steps.append(TargetCodes(schema, settings))
        if settings.scale == "standard":
            steps += [Moment(schema, settings, 1), Moment(schema, settings, 2)]
        if settings.scale == "minmax":
            steps += rank_search("extreme", unbounded(schema), extreme)
        return steps

    def apply(self, state: State, features: Floats, groups: Ints | None = None) -> Floats:
        inputs = encoded(self.schema, self.settings, state, features, groups)
        centre, factor = centre_and_factor(self.schema, self.settings, state)
        return (inputs - centre) * factor

    def names(self) -> list[str]:
        """Of the inputs."""
        names = []
        for (name, column), width in zip(self.schema.columns.items(), widths(self.schema, self.settings), strict=True):
            if column.type == "number" or self.settings.encode == "ordinal":
                names.append(name)
            elif self.settings.encode == "onehot":
                names += [f"{name}={level}" for level in column.levels]
            else:
                names += [f"{name} (share of {label})" for label in self.schema.classes[-width:]]
        return names

    def fit_across(self, federation: Federation, sites: Iterable[str], arm: str, trials: Sequence[Trial]) -> State:
        return self._fit(lambda task: federation.total(dict.fromkeys(sites, task)), arm, trials)

    def fit_at(self, site: Site, arm: str, trials: Sequence[Trial]) -> State:
        """From one site's rows. Nothing leaves it."""
        return self._fit(
            lambda task: task.run(site).alone(),
            arm,
            trials,
        )

    def _fit(self, total: Callable[["Summarise"], State], arm: str, trials: Sequence[Trial]) -> State:
        fitted: State = {}
        for at, step in enumerate(self.steps()):
            sums = total(Summarise(arm=arm, trials=list(trials), step=at, fitted=fitted))
            fitted = stack([step.update(pick(fitted, trial), pick(sums, trial)) for trial in range(len(trials))])
        return fitted

    def inputs(self, site: Site, fitted: State, trials: Sequence[Trial], part: Part, cross_fit: bool = False) -> Inputs:
        """`cross_fit` is for the training rows that `fitted` was fitted on."""

        def build() -> Inputs:
            sizes = np.array([len(site.rows(trial, part)) for trial in trials])
            features = np.zeros((len(trials), sizes.max(), self.width), dtype=np.float32)
            labels = np.zeros(features.shape[:2], dtype=np.int64)
            for at, trial in enumerate(trials):
                rows = site.rows(trial, part)
                labels[at, : len(rows)] = rows.labels
                features[at, : len(rows)] = self.apply(
                    pick(fitted, at), rows.features, rows.groups if cross_fit else None
                )
            return Inputs(features, labels, sizes)

        digest = hashlib.sha256(b"".join(fitted[name].tobytes() for name in sorted(fitted))).digest()
        return site.remember(f"inputs of {part.name}", (self.settings, digest, tuple(trials), cross_fit), build)


class Summarise(Task[Sums]):
    release: ClassVar = "sum"

    arm: str
    trials: list[Trial]
    step: int
    fitted: State

    def run(self, site: Site) -> Sums:
        step = Pipeline(site.schema, site.arm(self.arm, Preprocessed).preprocess).steps()[self.step]
        sums = [
            step.summarise(pick(self.fitted, at), site.rows(trial, Part.TRAIN)) for at, trial in enumerate(self.trials)
        ]
        return Sums(arrays=stack(sums))
