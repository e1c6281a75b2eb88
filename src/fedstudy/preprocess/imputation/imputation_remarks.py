"""Says where the imputation fell back on something simpler. No remark gives a count."""

from collections.abc import Iterator

import numpy as np

from fedstudy.arrays import Mask, State
from fedstudy.federation.limits import Rules
from fedstudy.preprocess.imputation.model_choice import Omissions
from fedstudy.preprocess.imputation.predictor_layout import ImputationPlan, PredictorLayout
from fedstudy.preprocess.imputation.set_guard import Restraints
from fedstudy.problems import listing

_SOME = "In some or all fits"
_PLAIN = "those gaps take the median or the commonest level"


def model_remarks(layout: PredictorLayout, rules: Rules, fitted: State) -> Iterator[str]:
    """Yields the remarks on a batch's imputation models."""
    omissions = Omissions.of(fitted)
    if names := _names(layout, omissions.too_few_gaps):
        few = f"under {rules.min_count} training patients" + " at each site" * rules.moments_apart
        yield f"{_SOME}, {few} lack {names}. A model of so few gaps would show them, so {_PLAIN}."
    if names := _names(layout, omissions.too_few_values):
        yield f"{_SOME}, too few patients have a value of {names} for an imputation model, so {_PLAIN}."
    if names := _names(layout, omissions.short_model):
        yield (
            f"{_SOME}, too few patients have a value of {names} for its imputation model to hold the outcome and "
            "every other column. Its association with those that are left out is weakened."
        )
    if rules.moments_apart and ImputationPlan.of(fitted).imputed.any():
        yield (
            f"A site's part can be seen by itself, so where under {rules.min_count} of its training patients lack a "
            f"column, {_PLAIN}."
        )


def set_remarks(layout: PredictorLayout, rules: Rules, fitted: State, varies: Mask) -> Iterator[str]:
    """Yields the remarks on a batch's completed sets. `varies` [trial, column] marks where those can differ."""
    plan, restraints = ImputationPlan.of(fitted), Restraints.of(fitted)
    narrow = "Intervals leave out the doubt about those values, and are a little too narrow."
    closed = restraints.closed_levels & (plan.level_shares > 0)
    levels = [
        f'"{level}" of {name}'
        for (name, column), own in zip(layout.schema.columns.items(), layout.own, strict=True)
        for place, level in enumerate(column.levels)
        if closed[:, own.start + place].any()
    ]
    if levels:
        yield (
            f"{_SOME}, too few patients would be imputed as {listing(levels, most=30)} to be hidden in a sum, so they "
            "are given the column's usual level."
        )
    is_open = (plan.level_shares > 0) & ~closed
    drawn = np.column_stack([is_open[:, own].sum(axis=1) != 1 for own in layout.own])
    drawn[:, layout.schema.numbers] = True
    if names := _names(layout, plan.imputed & drawn & ~varies):
        yield (
            f"{_SOME}, too few patients lack {names} for the completed sets to differ without showing them, so every "
            f"set has the same imputed values. {narrow}"
        )
    held = np.column_stack([restraints.held_levels[:, own].any(axis=1) for own in layout.own])
    if names := _names(layout, varies & (restraints.rare_cells.any(axis=2) | held)):
        yield (
            f"{_SOME}, patients whose level is rare among those who lack {names} have the same imputed value in "
            f"every completed set, so that the sets do not differ by their records. {narrow}"
        )
    if rules.apart and rules.min_count > 1 and varies.any():
        yield (
            "A site's part can be seen by itself, so one with few gaps in a column has the same imputed values in "
            "every completed set. If most gaps are at such sites, intervals are too narrow."
        )


def _names(layout: PredictorLayout, marks: Mask) -> str:
    """Lists the columns that are marked in any trial."""
    return listing([name for at, name in enumerate(layout.schema.columns) if marks[:, at].any()], 30)
