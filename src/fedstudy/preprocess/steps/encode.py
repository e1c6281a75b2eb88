"""Turns categories into numbers. A level's code comes from the study, so it is the same at every site."""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.data.cohort.splits import CROSS_FIT_GROUPS
from fedstudy.data.records import Rows
from fedstudy.data.schema import Schema
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.preprocess.step import FromSums
from fedstudy.preprocess.steps.impute import filled


def widths(schema: Schema, settings: Preprocess) -> list[int]:
    """Returns the number of inputs that each column becomes."""
    coded = schema.outcome.outputs if settings.encode == "target" else 1
    return [
        1 if column.type == "number" else len(column.levels) if settings.encode == "onehot" else coded
        for column in schema.columns.values()
    ]


def one_hot(schema: Schema, settings: Preprocess) -> Mask:
    """Marks the inputs that each stand for one level."""
    hot = [column.type == "category" and settings.encode == "onehot" for column in schema.columns.values()]
    return np.repeat(hot, widths(schema, settings))


def _levels(schema: Schema, features: Floats) -> Ints:
    """Returns each value's place [row, category] in the list of all levels. A gap gets the place after the last."""
    starts = schema.level_starts
    places = features[:, schema.categories] + starts[schema.categories]
    return np.where(np.isnan(places), starts[-1], places).astype(np.int64)


@dataclass(frozen=True)
class TargetCodes(FromSums):
    """Codes each level by its shares of the strata, smoothed towards the overall shares.

    `codes` is [table, level, class]. Table g leaves out cross-fitting group g, so that no training row's
    label is in its own input. The last table uses every training row, and serves all other rows.
    """

    schema: Schema
    settings: Preprocess

    sums = "counts by level and class"

    def summarise(self, state: State, rows: Rows) -> State:
        shape = (CROSS_FIT_GROUPS, self.schema.level_starts[-1] + 1, len(self.schema.outcome.strata))
        levels = _levels(self.schema, filled(self.schema, self.settings, state, rows.features))
        cells = (rows.groups[:, None] * shape[1] + levels) * shape[2] + rows.labels[:, None]
        return {"cases": np.bincount(cells.ravel(), minlength=np.prod(shape)).reshape(shape)}

    def update(self, state: State, sums: State) -> State:
        by_group, smoothing = sums["cases"], self.settings.smoothing
        everyone = by_group.sum(axis=0, keepdims=True)
        counts = np.concatenate([everyone - by_group, everyone])
        counts[:, -1] = 0
        prior = state["strata"] / max(state["strata"].sum(), 1)
        codes = (counts + smoothing * prior) / (counts.sum(axis=-1, keepdims=True) + smoothing)
        return state | {"codes": codes if len(prior) > 2 else codes[..., 1:]}


def encoded(schema: Schema, settings: Preprocess, state: State, features: Floats, groups: Ints | None) -> Floats:
    """Returns unscaled inputs [row, input]. Give `groups` only for the rows that `state` was fitted on."""
    features = filled(schema, settings, state, features)
    if settings.encode == "ordinal" or not schema.categories:
        return features
    sizes = widths(schema, settings)
    starts = np.cumsum([0, *sizes])
    inputs = np.zeros((len(features), starts[-1]))
    inputs[:, starts[schema.numbers]] = features[:, schema.numbers]
    if settings.encode == "onehot":
        levels = features[:, schema.categories]
        row, column = np.nonzero(~np.isnan(levels))
        inputs[row, starts[schema.categories][column] + levels[row, column].astype(int)] = 1
    else:
        places = starts[schema.categories][:, None] + np.arange(state["codes"].shape[-1])
        inputs[:, places] = state["codes"][-1 if groups is None else groups[:, None], _levels(schema, features)]
    if settings.impute == "none":
        # Any number in a gap's place would send it down a tree with some real level.
        inputs[np.repeat(np.isnan(features), sizes, axis=1)] = np.nan
    return inputs
