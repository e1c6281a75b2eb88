"""The tables of the cohort's Kaplan-Meier and cumulative incidence curves, their medians, and log-rank tests."""

import numpy as np

from fedstudy.arrays import Floats
from fedstudy.evaluation.curves.life_table import Curve, LifeTable
from fedstudy.outcomes.outcome import Outcome
from fedstudy.outcomes.survival.survival_outcome import SurvivalOutcome
from fedstudy.preprocess.follow_up.time_grid import ENTRIES
from fedstudy.results.analysis import Analysis
from fedstudy.results.tables.columns import NOTE, SITE, Column
from fedstudy.results.tables.result_table import ResultTable, Rows, Sharing

MOST_POINTS = 1_000
_MOST_TICKS = 8
_UNCOMPARED = "no test: no two levels are at risk together at a site when an event happens"
_REPEATED = "approximate: it takes a patient's records to be independent"


def _ticks(end: float, unit: str | None) -> Floats:
    """Returns evenly spaced round times from 0, in whole years where the unit and the span suit."""
    steps = np.outer(10.0 ** np.arange(-6, 12), [1, 2, 5]).ravel()
    year = {"day": 365, "week": 52, "month": 12}.get((unit or "").lower().removesuffix("s"))
    if year and end >= 3 * year:
        steps = year * steps[steps >= 1]
    step = steps[(end / steps < _MOST_TICKS).argmax()]
    return np.asarray((step * np.arange(int(end / step + 1e-9) + 1)).round(9))


def _curves(analysis: Analysis) -> Rows:
    outcome, groups = analysis.outcome, [(one, one.table) for one in analysis.curves.groups if one.table]
    assert isinstance(outcome, SurvivalOutcome)
    ticks = _ticks(max((table.times.max(initial=0) for _, table in groups), default=0), outcome.unit)
    for group, table in groups:
        for row in _points(outcome, table, ticks) if table.records else ():
            yield group.site, group.column, group.level, *row


def _points(outcome: SurvivalOutcome, table: LifeTable, ticks: Floats) -> Rows:
    """Yields one group's curves. A row's events are those since the row before, so leaving times out loses none."""
    marked = np.union1d(ticks, outcome.horizons)
    marked, ending = marked[marked <= table.times[-1]], table.counts[:ENTRIES].any(axis=0)
    curves: list[tuple[str, str, Curve, Floats]] = [("survival", "", table.survival, table.events)]
    for cause in range(1, len(outcome.strata)) if outcome.outputs > 1 else ():
        curves.append(("incidence", outcome.strata[cause], table.incidence(cause), table.counts[cause]))
    for name, cause_name, curve, events in curves:
        own = table.times[ending if name == "survival" else events > 0]
        thinned = own[:: max(-(-len(own) // MOST_POINTS), 1)]
        times = np.unique(np.concatenate([thinned, marked, table.times[-1:]]))
        passed, start = table.times.searchsorted(times, side="right"), float(name == "survival")
        counts = (np.diff(np.append(0, one.cumsum())[passed], prepend=0) for one in (events, table.counts[0]))
        firsts = zip((start, 0, start or np.nan, start or np.nan), (*curve, *curve.band), strict=True)
        figures = (np.append(first, values)[passed] for first, values in firsts)
        at_risk, landmarks = table.at_risk[table.times.searchsorted(times)], np.isin(times, ticks).astype(int)
        columns = (one.tolist() for one in (times, at_risk, *counts, *figures, landmarks))
        yield from ((name, cause_name, *row) for row in zip(*columns, strict=True))


def _medians(analysis: Analysis) -> Rows:
    for site, column, level, table, note in analysis.curves.groups:
        figures = (
            (table.records, table.events.sum(), *table.median(), table.median_follow_up()) if table else [np.nan] * 6
        )
        yield site, column, level, *figures, note


def _tests(analysis: Analysis) -> Rows:
    outcome, repeated = analysis.outcome, any(site.people < site.size for site in analysis.summary.sites.values())
    for column, sums, note in analysis.curves.tests:
        for cause, name in enumerate(outcome.strata[1:]):
            chi_square, df, p = sums.test(cause)
            notes = "; ".join(filter(None, [note, _REPEATED * repeated])) if df else _UNCOMPARED
            yield column, name * (outcome.outputs > 1), chi_square, df, p, notes


def _is_survival(outcome: Outcome) -> bool:
    return isinstance(outcome, SurvivalOutcome)


_GROUP = (
    SITE,
    Column("column", str, "A column of `evaluation.subgroups`, or nothing for all of the site's records."),
    Column("level", str, "The subgroup."),
)
_ROUNDED = "Its times are those of groups of patients, and its counts are rounded to multiples of `min_count`."

SURVIVAL_CURVES = ResultTable(
    "survival_curves",
    "For survival, the Kaplan-Meier curves of all records, and each cause's cumulative incidence if several compete.",
    [
        *_GROUP,
        Column("curve", str, "`survival` for the share with no event of any cause, or `incidence`."),
        Column("class", str, "The cause of an incidence."),
        Column("time", float, f"The time. A curve keeps about {MOST_POINTS:,} at most, with every horizon."),
        Column("at_risk", float, "The records at risk at that time."),
        Column("events", float, "The curve's events since the row before."),
        Column("censored", float, "The records that were censored since the row before."),
        Column("estimate", float, "The curve's value, once that time's events have happened."),
        Column("std_error", float, "Its standard error."),
        Column("low", float, "The lower end of its 95% interval, which is made on the log scale."),
        Column("high", float, "The upper end."),
        Column("tick", int, "1 for the round times at which a figure gives the numbers at risk."),
    ],
    _curves,
    Sharing("It has single patients' times, by site and by subgroup. Do not share it as it is.", _ROUNDED),
    _is_survival,
)
SURVIVAL_MEDIANS = ResultTable(
    "survival_medians",
    "For survival, each curve's size and median, or why a group has no curve.",
    [
        *_GROUP,
        Column("records", float, "The group's records."),
        Column("events", float, "Their events, of any cause."),
        Column("median", float, "The time by which half have had an event. It is empty if that is not reached."),
        Column("low", float, "The lower end of its 95% interval."),
        Column("high", float, "The upper end."),
        Column("follow_up", float, "The median follow-up, by the reverse Kaplan-Meier method."),
        NOTE,
    ],
    _medians,
    Sharing("It has small counts, and a median is one patient's time. Review it before you share it.", _ROUNDED),
    _is_survival,
)
LOG_RANK = ResultTable(
    "log_rank",
    "For survival, a log-rank test between the levels of each of `evaluation.subgroups`, stratified by site.",
    [
        Column("column", str, "The column whose levels are compared."),
        Column("class", str, "The cause whose hazards are compared, if several compete."),
        Column("chi_square", float, "The statistic."),
        Column("df", int, "Its degrees of freedom."),
        Column("p", float, "Its p-value."),
        NOTE,
    ],
    _tests,
    Sharing(*["It holds no time and no count."] * 2),
    _is_survival,
)
