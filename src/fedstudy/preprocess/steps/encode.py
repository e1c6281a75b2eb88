"""Fills gaps and turns categories into numbers. Levels come from the study, so all sites code them alike."""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State, sum_of_blocks
from fedstudy.data.cohort.splits import CROSS_FIT_GROUPS
from fedstudy.data.records import Rows
from fedstudy.data.schema import Schema
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.preprocess.rare import merged
from fedstudy.preprocess.step import FromSums
from fedstudy.preprocess.steps import declared


def widths(schema: Schema, settings: Preprocess) -> list[int]:
    """Returns the number of inputs that each column becomes."""
    coded = schema.outcome.outputs if settings.encode == "target" else 1
    levels = np.diff(schema.level_starts)
    return list(np.where(levels, levels if settings.encode == "onehot" else coded, 1).tolist())


def one_hot(schema: Schema, settings: Preprocess) -> Mask:
    """Marks the inputs that each stand for one level."""
    return np.repeat((np.diff(schema.level_starts) > 0) & (settings.encode == "onehot"), widths(schema, settings))


@dataclass(frozen=True)
class ColumnStep(FromSums):
    schema: Schema
    settings: Preprocess


class Count(ColumnStep):
    """The first pass, which counts strata, levels and recorded values, and finds each column's mean or usual level."""

    sums = "counts of classes, levels and gaps"

    def summarise(self, state: State, rows: Rows) -> State:
        return sum_of_blocks(lambda block: self._counts(rows.features[block], rows.labels[block]), len(rows))

    def _counts(self, features: Floats, labels: Ints) -> State:
        recorded = ~np.isnan(features)
        levels = np.bincount(_levels(self.schema, features).ravel(), minlength=self.schema.level_starts[-1] + 1)
        return {
            "levels": levels[:-1],
            "strata": np.bincount(labels, minlength=len(self.schema.outcome.strata)),
            "recorded": recorded.sum(axis=0),
            "sum": np.where(recorded, features, 0).sum(axis=0),
        }

    def update(self, state: State, sums: State) -> State:
        recorded = sums["recorded"]
        fill = sums["sum"] / np.maximum(recorded, 1)
        starts = self.schema.level_starts
        for at, column in enumerate(self.schema.columns.values()):
            if column.type == "category":
                levels = sums["levels"][starts[at] : starts[at + 1]]
                by_median = column.ordered and self.settings.finds_medians
                fill[at] = np.searchsorted(levels.cumsum(), recorded[at] / 2) if by_median else levels.argmax()
        return state | {"strata": sums["strata"], "recorded": recorded, "fill": fill}


def fill_of(schema: Schema, settings: Preprocess, state: State) -> Floats:
    """Returns the value that fills each column's gaps, or NaN where a gap stays."""
    if settings.impute == "none":
        return np.full(len(schema.columns), np.nan)
    fill = declared.fill(schema, settings) if settings.impute == "declared" else state["fill"].copy()
    if "middle" in state:
        fill[schema.numbers] = state["middle"].mean(axis=1)
    return fill


def filled(schema: Schema, settings: Preprocess, state: State, features: Floats) -> Floats:
    """Merges rare levels and fills gaps."""
    features = merged(schema, state, features)
    if settings.impute == "none":
        return features
    return np.where(np.isnan(features), fill_of(schema, settings, state), features)


def _levels(schema: Schema, features: Floats) -> Ints:
    """Returns each value's place [row, category] in the list of all levels. A gap gets the place after the last."""
    starts = schema.level_starts
    places = features[:, schema.categories] + starts[schema.categories]
    return np.where(np.isnan(places), starts[-1], places).astype(np.int64)


class TargetCodes(ColumnStep):
    """Codes each level by its shares of the strata, smoothed towards the overall shares.

    `codes` is [table, level, class]. Table g leaves out cross-fitting group g, so that no training row's
    label is in its own input. The last table uses every training row, and serves all other rows.
    """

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
