"""Says how alike the weights make the two groups, and how far the groups overlap."""

from collections.abc import Iterator

import numpy as np

from fedstudy.arrays import Floats, Mask, State
from fedstudy.effect.effect_keys import CONTROL, TREATED, EffectKeys, indicator_of
from fedstudy.effect.effect_result import POOR_BALANCE, Balance, OverlapCell
from fedstudy.effect.weight_rules import runs
from fedstudy.effect.weighted_tasks import BINS, FAR_ODDS
from fedstudy.preprocess.fitted import Scaling
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import listing

_MOST_FAR = 0.05  # of a group's patients
_FEWEST_EFFECTIVE = 30


def shown_inputs(pipeline: Pipeline, few: Mask, counts: Floats) -> Mask:
    """Marks the inputs that may be summed in each group. `few` and `counts` are of patients, as [group, input].

    A column's levels add up to its group, so its commonest other level is hidden along with any rare one.
    """
    shown = ~(few[0] | few[1])
    for column in np.unique(pipeline.owners[~shown]):
        if len(rest := np.flatnonzero(shown & (pipeline.owners == column))):
            shown[rest[counts.min(axis=0)[rest].argmax()]] = False
    return np.asarray(shown)


def balance(
    keys: EffectKeys, pipeline: Pipeline, scaling: Scaling, shown: Mask, sums: State, differences: Floats
) -> Iterator[Balance]:
    """Yields the standardised differences. Both are in units of the two groups' pooled SD before weighting."""
    (rows, weights, _), (plain, squares, weighted) = sums["sizes"][..., None], sums["by_group"]
    means, (overall, square) = plain / rows, sums["everyone"] / rows.sum()
    levels = [(name, level) for name, column in pipeline.schema.columns.items() for level in column.levels or [""]]
    gaps = {indicator_of(name) for name in keys.confounders or []}
    for at, (name, level) in enumerate(levels):
        variance, has_two = square[at] - overall[at] ** 2, len(pipeline.schema.columns[name].levels) == 2
        if variance < 1e-12 or (has_two and level == pipeline.schema.columns[name].levels[0]):
            continue
        within = (squares[:, at] / rows[:, 0] - means[:, at] ** 2) * (1 if level else rows[:, 0] / (rows[:, 0] - 1))
        sd = np.sqrt(within.mean() if shown[at] and within.mean() > 1e-12 else variance)
        each = np.array([means[:, at], weighted[:, at] / weights[:, 0]]) / scaling.factor[at] + scaling.centre[at]
        own, weighted_means = each.tolist() if shown[at] else [[None, None]] * 2
        yield Balance(
            confounder=name,
            level="" if name in gaps else level,
            means=own,
            weighted_means=weighted_means,
            before=float((means[TREATED, at] - means[CONTROL, at]) / sd) if shown[at] else None,
            after=float(differences[at] / sd),
        )


def overlap(keys: EffectKeys, patients: Floats, min_count: int) -> Iterator[OverlapCell]:
    """Yields each group's propensity scores in cells of min_count patients, from its patients [group, bin]."""
    for group, own in zip(keys.groups, patients, strict=True):
        for run in runs(own, min_count):
            yield OverlapCell(group=group, low=run.start / BINS, high=run.stop / BINS, share=own[run].sum() / own.sum())


def cautions(keys: EffectKeys, rows: list[Balance], far: Floats, effective: Floats, capped: bool) -> Iterator[str]:
    """Yields each reason to doubt the estimate. `far` [group] is the share with few counterparts in the other."""
    poor = sorted((row for row in rows if abs(row.after) > POOR_BALANCE), key=lambda row: -abs(row.after))
    if poor:
        names = [f"{row.confounder}={row.level}" if row.level else row.confounder for row in poor]
        yield (
            f"Balance is poor: after weighting, the groups still differ by over {POOR_BALANCE:g} SD in "
            f"{listing(names, most=6)}. Some of the effect may be due to that. Add effect.splines or "
            'effect.interactions, or set effect.estimand = "overlap".'
        )
    needed = {"ate": [CONTROL, TREATED], "att": [TREATED], "overlap": []}[keys.estimand]
    if lonely := [f'"{keys.groups[group]}"' for group in needed if far[group] > _MOST_FAR]:
        yield (
            f"Overlap is poor: for over {_MOST_FAR:.0%} of the patients with {listing(lonely)}, that treatment had "
            f"over {FAR_ODDS} times its usual odds, so the other group has few patients like them. Narrow the "
            'cohort, or set effect.estimand = "overlap".'
        )
    if capped:
        yield (
            "A few patients had so much of the weight that the results would have shown their records, so their "
            "weights are capped. That is a sign of poor overlap, and leaves some confounding."
        )
    if effective.min() < _FEWEST_EFFECTIVE:
        yield f"A group's weights amount to under {_FEWEST_EFFECTIVE} patients, so the intervals may be too narrow."
