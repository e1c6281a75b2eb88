"""Preprocessing that rests on the study's ranges and levels, and on no row."""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Floats, State
from fedstudy.data.records import Rows
from fedstudy.data.schema import Schema
from fedstudy.preprocess.step import FromSums, Preprocess

# A range becomes -3 to 3, as if it held the mean and three standard deviations on either side.
REACH = 3


def bounds(schema: Schema) -> Floats:
    """[column, (lowest, highest)]. A category's are its first and last level's places."""
    return np.array([column.range or [0, len(column.levels) - 1] for column in schema.columns.values()], dtype=float)


def fill(schema: Schema, settings: Preprocess) -> Floats:
    """The middle of each column. One-hot levels have none, so there a gap stays and lights no level."""
    middle: Floats = bounds(schema).mean(axis=1)
    if settings.encode != "ordinal":
        middle[schema.categories] = np.nan
    return middle


def state(schema: Schema, settings: Preprocess) -> State:
    """In place of a fitted one: every column is used, and classes and levels are taken to be equally common."""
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
    """All that is left to fit, for class weights and the majority's shares."""

    schema: Schema

    def summarise(self, state: State, rows: Rows) -> State:
        return {"strata": np.bincount(rows.labels, minlength=len(self.schema.outcome.strata))}

    def update(self, state: State, sums: State) -> State:
        return state | sums
