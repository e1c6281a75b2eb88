"""The tables of a treatment's effect: the estimates, the balance of the confounders, and the groups' overlap."""

from collections.abc import Iterable
from typing import Any

from fedstudy.effect.effect_keys import indicator_of
from fedstudy.effect.effect_result import Figure
from fedstudy.results.analysis import Analysis
from fedstudy.results.tables.cohort_table import cohort_rows, hidden_columns
from fedstudy.results.tables.columns import Column
from fedstudy.results.tables.result_table import ResultTable, Rows, Sharing

WEIGHTED, UNADJUSTED = "weighted", "unadjusted"

_RULED = "It has figures for all sites together, which keep the rules on small numbers"
_SHARING = Sharing(f"{_RULED} in a simulation too.", f"{_RULED}.")
_ANALYSIS = Column("analysis", str, "`weighted`, or `unadjusted` for the same patients without weights.")
_INTERVAL = (
    Column("low", float, "The lower end of the 95% interval."),
    Column("high", float, "The upper end of the 95% interval."),
)


def _analysis(figure: Figure) -> str:
    return WEIGHTED if figure.weighted else UNADJUSTED


def _effects(analysis: Analysis) -> Rows:
    if not (result := analysis.effect):
        return
    doubts = " ".join(caution.split(". ")[0].removesuffix(".") + "." for caution in result.cautions)
    for one in result.figures:
        note = one.note or doubts * (one.weighted and not one.group)
        errors = one.std_error, one.known_weights_error
        yield (
            _analysis(one),
            one.measure,
            one.group,
            one.of,
            one.time,
            one.estimate,
            one.low,
            one.high,
            one.p,
            *errors,
            note,
        )


def _balance(analysis: Analysis) -> Rows:
    hidden = hidden_confounders(cohort_rows(analysis.summary)) if analysis.effect else set()
    for one in analysis.effect.balance if analysis.effect else ():
        figures = [None] * 5 if one.confounder in hidden else [*one.means, *one.weighted_means, one.before]
        yield one.confounder, one.level, *figures, one.after


def hidden_confounders(cohort: Iterable[tuple[Any, ...]]) -> set[str]:
    """Returns those whose shares in the two groups would give back a count that Table 1 hides."""
    return {name for column in hidden_columns(cohort) for name in (column, indicator_of(column))}


def _overlap(analysis: Analysis) -> Rows:
    return ((one.group, one.low, one.high, one.share) for one in (analysis.effect.overlap if analysis.effect else ()))


def _curves(analysis: Analysis) -> Rows:
    for one in analysis.effect.curves if analysis.effect else ():
        yield _analysis(one), one.group, one.time, one.estimate, one.low, one.high


EFFECTS = ResultTable(
    "effect",
    "With `[effect]`, the treatment's effect, and each group's outcome and size.",
    [
        _ANALYSIS,
        Column(
            "measure",
            str,
            "A contrast such as `risk_difference` or `hazard_ratio`, or a group's `risk`, `mean`, `rate` or "
            "`patients`. Weighted `patients` are the effective sample size.",
        ),
        Column("group", str, "The treatment's level. It is empty for a contrast of the treated with the controls."),
        Column("class", str, "The class or event that the measure is about."),
        Column("time", float, "For a risk of an event, the horizon."),
        Column("estimate", float, "The measure's value."),
        *_INTERVAL,
        Column("p", float, "The p-value of a contrast."),
        Column("std_error", float, "A contrast's standard error. For a ratio it is that of the logarithm."),
        Column("std_error_known_weights", float, "The same with the weights taken as known, as most programs give it."),
        Column("note", str, "Why a value is missing, or why it may not be trusted."),
    ],
    _effects,
    _SHARING,
)
BALANCE = ResultTable(
    "balance",
    "With `[effect]`, each confounder in the two groups. Its means are withheld if few of a group differ in it, "
    "or if Table 1 hides a count of it.",
    [
        Column("confounder", str, "The column, or `COLUMN (missing)` for its gaps."),
        Column("level", str, "A category's level."),
        Column("control", float, "The controls' mean, or their share with the level."),
        Column("treated", float, "The same for the treated."),
        Column("control_weighted", float, "The controls' weighted mean or share."),
        Column("treated_weighted", float, "The same for the treated."),
        Column("before", float, "The treated less the controls, in units of the groups' pooled SD."),
        Column("after", float, "The weighted difference, in the same units."),
    ],
    _balance,
    _SHARING,
)
OVERLAP = ResultTable(
    "overlap",
    "With `[effect]`, the spread of each group's propensity scores, in cells of `min_count` patients or more.",
    [
        Column("group", str, "The treatment's level."),
        Column("low", float, "The chance of treatment at which the cell starts."),
        Column("high", float, "The chance at which it ends."),
        Column("share", float, "The share of the group's patients that it holds."),
    ],
    _overlap,
    _SHARING,
)
WEIGHTED_CURVES = ResultTable(
    "weighted_curves",
    "With `[effect]` in a study of survival, each group's cumulative incidence of the event.",
    [
        _ANALYSIS,
        Column("group", str, "The treatment's level."),
        Column("time", float, "A time on the group's grid."),
        Column("risk", float, "The risk of the event by then. Without competing events it is 1 less the survival."),
        *_INTERVAL,
    ],
    _curves,
    _SHARING,
)
