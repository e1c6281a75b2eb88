"""The pipeline that shows a model for tables each image as a row of features, after any columns.

The features are no columns of the study. They join a row only once the columns have been screened and filtered, so
the rules and steps for columns never see them, and a study can be checked before any image is embedded.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import partial

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, Objects, State, pick
from fedstudy.cores import cached_property
from fedstudy.data.records import Rows
from fedstudy.preprocess.fitted import Scaling
from fedstudy.preprocess.images.bag_inputs import EmbeddedBags, LoneImages, evened
from fedstudy.preprocess.images.feature_steps import (
    CENTRE,
    SPREAD,
    USED,
    FeatureMoments,
    FeatureStep,
    ScreenFeatures,
    copied,
    without_rare_values,
)
from fedstudy.preprocess.images.pixels import Pixels
from fedstudy.preprocess.inputs import Inputs
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.step import Step
from fedstudy.preprocess.steps.declared import ClassCounts
from fedstudy.preprocess.steps.null_model import declared_null_model

IMAGE = "(image)"  # stands for all its features wherever columns are named


@dataclass(frozen=True)
class EmbeddedPipeline(Pipeline):
    """Its schema is a table's if the model is shown the columns. Otherwise any that the rows hold are ignored."""

    embed: Callable[..., Floats] = field(kw_only=True)  # gives features [row, feature] of images, or of a `copy`
    holds_bags: bool = False  # whether a record can have several images

    @cached_property
    def columns(self) -> Pipeline | None:
        """The pipeline of the columns alone, if the model is shown them."""
        own = {one.name: getattr(self, one.name) for one in fields(Pipeline)}
        return Pipeline(**own) if self.settings.shows_columns else None

    @property
    def features(self) -> int:
        """The number of an image's features. Until the network is pinned, one stands in for them."""
        return self.settings.network.features if self.settings.network else 1

    @property
    def width(self) -> int:
        return self.features + (self.columns.width if self.columns else 0)

    @property
    def sources(self) -> list[str]:
        return [*self.schema.predictors, IMAGE]

    @property
    def owners(self) -> Ints:
        own = np.full(self.features, len(self.schema.predictors))
        return np.concatenate([self.columns.owners, own]) if self.columns else own

    @property
    def one_hot(self) -> Mask:
        return np.pad(self.columns.one_hot if self.columns else np.zeros(0, dtype=bool), (0, self.features))

    def names(self) -> list[str]:
        return [*(self.columns.names() if self.columns else ()), *[IMAGE] * self.features]

    @property
    def by_row(self) -> bool:
        """Whether each image's features are standardised among themselves, which bounds them with no statistic.

        Under any other `scale`, they are standardised by the training rows.
        """
        return self.settings.scale == "declared"

    @property
    def weight(self) -> float:
        """Beside columns, all the features together weigh as one. A common penalty would else drown the columns."""
        return self.features**-0.5 if self.columns else 1.0

    def spreads(self, state: State, features: Floats) -> tuple[Floats, Floats]:
        """Returns each feature's mean and SD in training. Where those are not known, one image's features stand in."""
        scaling, own = Scaling.of(state), slice(-self.features, None)
        known, sds = (scaling.factor[own] > 0) & (not self.by_row), np.full(self.features, features.std() or 1.0)
        sds[known] = self.weight / scaling.factor[own][known]
        return np.where(known, scaling.centre[own], features), sds

    def input_steps(self) -> list[Step]:
        steps: list[Step] = self.columns.input_steps() if self.columns else [ClassCounts(self.schema)]
        if self.rules.min_count > 1 and not self.rules.strata_only:
            steps.append(ScreenFeatures(len(self.schema.outcome.strata), self.rules, self.screened))
        return steps + [FeatureMoments()] * (not self.by_row)

    def unfitted(self) -> State:
        outcome = self.schema.outcome
        if self.columns:
            return self.columns.unfitted()
        return {"strata": np.ones(len(outcome.strata))} | declared_null_model(outcome)

    def finished(self, state: State) -> State:
        centre, spread = state.get(CENTRE, np.zeros(self.features)), state.get(SPREAD, np.ones(self.features))
        varies = state.get(USED, True) & (spread > 0)
        factor = np.divide(self.weight, spread, out=np.zeros(self.features), where=varies)
        own = Scaling(np.zeros(0), centre * varies, factor, np.zeros(self.features)).arrays()
        state = {name: array for name, array in state.items() if name not in (USED, CENTRE, SPREAD)}
        state = self.columns.finished(state) if self.columns else state
        return state | {name: np.concatenate([state.get(name, []), array]) for name, array in own.items()}

    def for_columns(self, state: State) -> tuple[Pipeline, State]:
        assert self.columns
        return self.columns, self._columns_state(state)

    def _columns_state(self, state: State) -> State:
        return state | {name: state[name][: -self.features] for name in ("centre", "factor", "typical")}

    def apply(self, state: State, features: Floats, groups: Ints | None = None) -> Floats:
        columns, own = np.split(features, [len(self.schema.columns)], axis=1)
        if own.shape[1] != self.features:
            raise ValueError("These rows lack their images' features, which `with_images` adds")
        if not self.columns:
            return self._scaled(state, own)
        return np.hstack([self.columns.apply(self._columns_state(state), columns, groups), self._scaled(state, own)])

    def _scaled(self, state: State, own: Floats) -> Floats:
        if self.by_row:
            own = own - own.mean(axis=1, keepdims=True)
            own /= np.maximum(own.std(axis=1, keepdims=True), 1e-12)
        scaling = Scaling.of(state)
        return np.asarray((own - scaling.centre[-self.features :]) * scaling.factor[-self.features :])

    def padded(self, fitted: State, each: Callable[[], Iterator[Rows]], cross_fit: bool) -> Inputs:
        inputs, bags = super().padded(fitted, each, cross_fit), []
        for at, rows in enumerate(each() if self.holds_bags else ()):
            assert rows.images is not None
            columns, means = inputs.features[at, :, : -self.features], rows.features[:, -self.features :]
            scaled = partial(self._for_attention, pick(fitted, at))
            bags.append(EmbeddedBags(rows.images, columns, means, self.embed, scaled))
        return replace(inputs, bags=bags or None)

    def _for_attention(self, state: State, own: Floats) -> Floats:
        return self._evened(state, self._scaled(state, own))

    def _evened(self, state: State, scaled: Floats) -> Floats:
        return evened(scaled, Scaling.of(state).factor[-self.features :], self.weight)

    def as_lone_images(self, state: State, inputs: Floats) -> Inputs:
        """Returns what `apply` gave for single images, in a form that a model of bags takes too."""
        columns, own = np.split(inputs, [-self.features], axis=1)
        bags = LoneImages(np.hstack([columns, self._evened(state, own)], dtype=np.float32))
        labels = np.zeros((1, len(inputs)), dtype=np.int64)
        return Inputs(inputs.astype(np.float32)[None], labels, np.array([len(inputs)]), bags=[bags])

    def of_columns(self, state: State, columns: Floats) -> Floats:
        """Gives each row the typical image."""
        inputs = self.columns.apply(self._columns_state(state), columns) if self.columns else columns[:, :0]
        return np.pad(inputs, [(0, 0), (0, self.features)])

    def pixels(self, state: State, images: Objects) -> Pixels:
        return Pixels.to_embed(images, self.settings)

    def _embedded(self, rows: Rows) -> Rows:
        assert rows.images is not None
        return replace(rows, features=self.embed(rows.images))

    def with_images(self, rows: Rows) -> Rows:
        return replace(rows, features=np.hstack([rows.features, self._embedded(rows).features]))

    def _guarded(self, rows: Rows) -> Rows:
        """Returns rows of only features. Where the site's part can be seen by itself, none has a rare value."""
        own, rules = self._embedded(rows), self.rules
        if not (self.screened and (rules.apart or rules.sampled)) or rules.min_count == 1:
            return own
        return without_rare_values(own, len(self.schema.outcome.strata), rules.min_count, rules.by_stratum)

    def _to_learn_from(self, rows: Rows) -> Rows:
        """Adds the images' features. Each row is followed by any copies, so a patient's rows stay together."""
        own, each = self._guarded(rows), [] if self.given else self.settings.each_copy
        copies = [self._copied(own, self.embed(rows.images, copy=copy)) for copy in each]
        rows = rows.take(np.arange(len(rows)).repeat(1 + len(copies))) if copies else rows
        features = np.stack([own.features, *copies], axis=1).reshape(-1, self.features) if copies else own.features
        return replace(rows, features=np.hstack([rows.features, features]))

    def _copied(self, own: Rows, features: Floats) -> Floats:
        strata, rules = len(self.schema.outcome.strata), self.rules
        return features if rules.min_count == 1 else copied(own, features, strata, rules.min_count, rules.by_stratum)

    def shown_to(self, step: Step, rows: Rows) -> Rows:
        if isinstance(step, FeatureStep):
            return self._guarded(rows)
        return self._to_learn_from(rows) if type(step) in map(type, self.model_steps(self)) else rows
