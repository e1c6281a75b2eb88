"""What fills each column's gaps."""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Floats, State
from fedstudy.data.records import Rows
from fedstudy.data.schema import Schema
from fedstudy.preprocess.rare import merged
from fedstudy.preprocess.step import FromSums, Preprocess
from fedstudy.preprocess.steps import declared


@dataclass(frozen=True)
class Count(FromSums):
    """The first pass: classes, recorded values, means and levels."""

    schema: Schema
    settings: Preprocess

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
    """[column], with NaN where a gap stays."""
    if settings.impute == "none":
        return np.full(len(schema.columns), np.nan)
    fill = declared.fill(schema, settings) if settings.impute == "declared" else state["fill"].copy()
    if "middle" in state:
        fill[schema.numbers] = state["middle"].mean(axis=1)
    return fill


def filled(schema: Schema, settings: Preprocess, state: State, features: Floats) -> Floats:
    """With rare levels merged, too."""
    features = merged(schema, state, features)
    return (
        features
        if settings.impute == "none"
        else np.where(np.isnan(features), fill_of(schema, settings, state), features)
    )
