"""Puts inputs on one scale: (input - centre) x factor. One-hot inputs stay 0 or 1."""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Floats, Mask, State, sum_of_blocks
from fedstudy.data.records import Rows
from fedstudy.data.schema import Schema
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.preprocess.steps import declared
from fedstudy.preprocess.steps.bisection import ROUNDING
from fedstudy.preprocess.steps.correlated import KEPT
from fedstudy.preprocess.steps.encode import ColumnStep, encoded, one_hot, widths


@dataclass(frozen=True)
class Moment(ColumnStep):
    """Finds the mean (power 1), then the variance about it (power 2). Raw squares would cancel for large values."""

    power: int

    sums = "sums of the inputs and of their squares"

    def summarise(self, state: State, rows: Rows) -> State:
        def summed(block: slice) -> State:
            inputs = encoded(self.schema, self.settings, state, rows.features[block], rows.groups[block])
            powers = inputs if self.power == 1 else (inputs - state["moment_1"]) ** 2
            if not np.isnan(sums := powers.sum(axis=0)).any():
                return {"count": np.full(len(sums), len(powers)), "sum": sums}
            return {"count": (~np.isnan(powers)).sum(axis=0), "sum": np.nansum(powers, axis=0)}

        return sum_of_blocks(summed, len(rows))

    def update(self, state: State, sums: State) -> State:
        return state | {f"moment_{self.power}": sums["sum"] / np.maximum(sums["count"], 1)}


def unbounded(schema: Schema) -> list[int]:
    """Returns the number columns with no declared range. Only their bounds are looked for in the data."""
    columns = list(schema.columns.values())
    return [at for at in schema.numbers if columns[at].range is None]


def centre_and_factor(schema: Schema, settings: Preprocess, state: State) -> tuple[Floats, Floats]:
    sizes = widths(schema, settings)
    if settings.scale == "standard":
        centre, spread = state["moment_1"], np.sqrt(state["moment_2"])
    elif settings.scale == "minmax":
        centre, top = np.repeat(_bounds(schema, settings, state), sizes, axis=0).T
        spread = top - centre
        if "moment_2" in state:
            # Bounds that stop short of the extremes can meet, though the column varies.
            spread = np.where(spread > 0, spread, np.sqrt(state["moment_2"]))
    elif settings.scale == "declared":
        lowest, highest = np.repeat(_bounds(schema, settings, state), sizes, axis=0).T
        centre, spread = (lowest + highest) / 2, (highest - lowest) / (2 * declared.REACH)
    else:
        centre, spread = np.zeros(sum(sizes)), np.ones(sum(sizes))
    hot = one_hot(schema, settings)
    centre, spread = np.where(hot, 0, centre), np.where(hot, 1, spread)
    used = (state["recorded"] > 0) & (state.get("dropped_for", KEPT) == KEPT)
    # What never varied in training has untrained weights, so it must not vary later either.
    varies: Mask = np.repeat(used, sizes) & (spread > ROUNDING * np.abs(centre))
    return np.where(varies, centre, 0), np.divide(1, spread, out=np.zeros_like(spread), where=varies)


def _bounds(schema: Schema, settings: Preprocess, state: State) -> Floats:
    """Returns [column, (lowest, highest)], declared where there is a range and else fitted."""
    bounds, starts = declared.bounds(schema), schema.level_starts
    if found := unbounded(schema):
        bounds[found] = state["bounds"]
    if settings.encode == "target":
        for at in schema.categories:
            codes = state["codes"][:, starts[at] : starts[at + 1]]
            bounds[at] = codes.min(), codes.max()
    return bounds
