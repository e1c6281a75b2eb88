"""Fills the gaps in each column."""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Floats, State
from fedstudy.data.records import Rows
from fedstudy.data.schema import Schema
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.preprocess.rare import merged
from fedstudy.preprocess.step import FromSums
from fedstudy.preprocess.steps import declared


@dataclass(frozen=True)
class Count(FromSums):
    """The first pass, which counts strata, levels and recorded values, and finds each column's mean or usual level."""

    schema: Schema
    settings: Preprocess

    sums = "counts of classes, levels and gaps"

    def summarise(self, state: State, rows: Rows) -> State:
        recorded = ~np.isnan(rows.features)
        levels = {
            f"levels_{at}": np.bincount(rows.features[recorded[:, at], at].astype(int), minlength=len(column.levels))
            for at, column in enumerate(self.schema.columns.values())
            if column.type == "category"
        }
        return levels | {
            "strata": np.bincount(rows.labels, minlength=len(self.schema.outcome.strata)),
            "recorded": recorded.sum(axis=0),
            "sum": np.nansum(rows.features, axis=0),
        }

    def update(self, state: State, sums: State) -> State:
        recorded = sums["recorded"]
        fill = sums["sum"] / np.maximum(recorded, 1)
        for at, column in enumerate(self.schema.columns.values()):
            if column.type == "category":
                levels = sums[f"levels_{at}"]
                by_median = column.ordered and self.settings.impute == "median"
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
