"""Preprocessing that uses only the ranges and levels that the study declares, and no patient's row."""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Floats, State
from fedstudy.data.records import Rows
from fedstudy.data.schema import Schema
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.preprocess.step import FromSums

# A range becomes -3 to 3, as if it held the mean and three standard deviations on either side.
REACH = 3


def bounds(schema: Schema) -> Floats:
    """Returns [column, (lowest, highest)]. A category runs from its first level's place to its last level's."""
    return np.array([column.range or [0, len(column.levels) - 1] for column in schema.columns.values()], dtype=float)


def fill(schema: Schema, settings: Preprocess) -> Floats:
    """Returns the middle of each column. One-hot levels have no middle, so a gap there sets no level."""
    middle: Floats = bounds(schema).mean(axis=1)
    if settings.encode != "ordinal":
        middle[schema.categories] = np.nan
    return middle


def state(schema: Schema, settings: Preprocess) -> State:
    """Returns a state that needs no fit. Every column is used, and strata and levels count as equally common."""
    middles = [
        np.full(len(column.levels), 1 / len(column.levels)) if np.isnan(middle) else [middle]
        for column, middle in zip(schema.columns.values(), fill(schema, settings), strict=True)
    ]
    return {
        "strata": np.ones(len(schema.outcome.strata)),
        "recorded": np.ones(len(schema.columns)),
        "moment_1": np.concatenate(middles),
    }


@dataclass(frozen=True)
class ClassCounts(FromSums):
    """Counts the rows of each stratum, for class weights and the majority baseline."""

    schema: Schema

    sums = "counts by class"

    def summarise(self, state: State, rows: Rows) -> State:
        return {"strata": np.bincount(rows.labels, minlength=len(self.schema.outcome.strata))}

    def update(self, state: State, sums: State) -> State:
        return state | sums
