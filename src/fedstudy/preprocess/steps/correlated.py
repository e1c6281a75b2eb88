"""Finds the columns that nearly duplicate an earlier one in the training rows."""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import State
from fedstudy.data.cohort.association import Association
from fedstudy.data.records import Rows
from fedstudy.data.schema import Schema
from fedstudy.preprocess.step import FromSums

KEPT = -1


@dataclass(frozen=True)
class Correlated(FromSums):
    """Adds `dropped_for` [column], which is KEPT or the column that stands in. It runs on raw rows, after `Count`."""

    schema: Schema
    threshold: float

    sums = "sums of products of pairs of columns"

    @property
    def association(self) -> Association:
        return Association(list(self.schema.columns.values()))

    def summarise(self, state: State, rows: Rows) -> State:
        # Sums over the rows that record a column, less those over all rows, are of the patients who lack it.
        few = np.isnan(rows.features) & state.get("few_gaps", False)
        return self.association.sums(np.where(few, state["fill"], rows.features), centre=state["fill"])

    def update(self, state: State, sums: State) -> State:
        strength, shared = self.association.strengths(sums)
        # A column that is mostly gaps cannot stand in for a full one, however well they agree.
        strength = np.where(2 * shared >= state["recorded"][:, None], strength, 0)
        dropped_for = np.full(len(strength), KEPT, dtype=np.int64)
        for at in range(1, len(strength)):
            earlier = np.where(dropped_for[:at] == KEPT, strength[at, :at], 0)
            if earlier.any() and earlier.max() >= self.threshold:
                dropped_for[at] = earlier.argmax()
        return state | {"dropped_for": dropped_for}
