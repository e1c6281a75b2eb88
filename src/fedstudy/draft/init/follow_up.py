"""Finds the follow-up that goes with a status: a column of times, or the dates on which it starts and ends."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from fedstudy.arrays import Floats, Ints
from fedstudy.data.readers.dates import readings_of
from fedstudy.draft.column_types import DATES, Guess, Seen, guess_column, is_numeric
from fedstudy.draft.harmonise.units import factor, split_unit
from fedstudy.draft.init import leaks
from fedstudy.draft.names import words_of
from fedstudy.draft.whole_tables import File, seen_in

_STARTS = (
    r"start|begin\w*|entry|enrol\w*|rand\w*|baseline|index|inclusion|recruit\w*|diagnos\w+|dx|admi\w+|surgery|operation"
    r"|op|transplant\w*|first"
)
_EVENTS = r"death|died|dead|dod|event|relapse|recur\w*|progression|failure"
_ENDS = r"last|end|exit|stop|censor\w*|follow ?up|fu|outcome|status"
_STATUS = rf"(\w+ )*(status|e|cens\w*|cnsr|delta|fustat|{_EVENTS})"
# In each unit, the times at which papers give risks.
_USUAL_HORIZONS = {
    "days": (7, 14, 30, 90, 180, 365, 730, 1095, 1825, 3650),
    "months": (1, 3, 6, 12, 24, 36, 60, 120),
    "years": (1, 2, 3, 5, 10, 20),
}


def are_times(files: Sequence[File], columns: Sequence[str]) -> bool:
    """Whether the columns hold times, of which a row has one, and not the dates of a start and its ends."""
    return len(columns) == 1 or all(guess_column(name, seen_in(files, name)).left_out != DATES for name in columns)


def is_entry(name: str) -> bool:
    return bool(re.fullmatch(leaks.ENTRY, words_of(name)))


def times_of(files: Sequence[File], columns: Sequence[str]) -> Floats:
    """Returns all files' follow-up by row, from columns of times, or from a date of start and dates of end."""

    def days(seen: Seen) -> Floats:
        # Dates that could be read in two orders are asked about when the draft is tried.
        return next(iter(readings_of(seen.cells.texts.to_pylist()).values()))

    def column(name: str, read: Callable[[Seen], Floats]) -> Floats:
        return np.concatenate([read(seen)[seen.cells.rows] for seen in seen_in(files, name)])

    if are_times(files, columns):
        start, ends = np.zeros(1), [column(name, lambda seen: seen.numbers[0]) for name in columns]
    else:
        start, *ends = (column(name, days) for name in columns)
    return reduce(lambda first, other: np.where(np.isnan(first), other, first), ends) - start


def candidates(label: str, statuses: Ints, others: Sequence[Guess], files: Sequence[File]) -> list[list[str]]:
    """Returns the likeliest sets of columns for a status's follow-up. `statuses` are by row, with -1 for a gap."""
    others = [guess for guess in others if len(seen_in(files, guess.name)) == len(files)]
    known, found = statuses >= 0, []
    for name in (guess.name for guess in others if guess.left_out != DATES and len(guess.levels) != 2):
        times = times_of(files, [name])[known]
        if is_numeric(seen_in(files, name)) and leaks.is_follow_up(name, label, times, np.minimum(statuses[known], 1)):
            # A hospital stay ends with discharge, which is no censoring.
            found += [] if leaks.is_stay(name) else [[name]]
    found = [columns for columns in found if not is_entry(columns[0])]
    # The time of death may be in one column, and that of the last contact in another.
    ends = sorted((name for (name,) in found), key=lambda name: not leaks.has_word(_EVENTS, words_of(name)))
    if len(ends) == 2 and np.isnan(times_of(files, ends[:1])[statuses == 0]).mean() > 0.8:
        found = [ends]
    found = found or _spans([guess.name for guess in others if guess.left_out == DATES])
    found = [columns for columns in found if _is_censored(times_of(files, columns)[known], statuses[known])]
    best = max((likeness(columns[-1], label) for columns in found), default=0)
    return [columns for columns in found if likeness(columns[-1], label) == best]


def _spans(dates: list[str]) -> list[list[str]]:
    """Returns each start with the ends: the event's date if there is one, and then the last contact."""
    events = [name for name in dates if leaks.has_word(_EVENTS, words_of(name))]
    ends = [name for name in dates if name not in events and leaks.has_word(_ENDS, words_of(name))]
    starts = [name for name in dates if name not in events + ends and leaks.has_word(_STARTS, words_of(name))]
    if len(ends) > 1:
        return []
    return [[start, *event, *ends] for start in starts for event in [[one] for one in events] or [[]] if event or ends]


def _is_censored(times: Floats, statuses: Ints) -> bool:
    """Says whether these can be times to an event. A status such as death in 14 days was cut from its time instead."""
    without, events = times[statuses == 0], times[statuses > 0]
    if not all(len(own) and (own >= 0).mean() > 0.8 for own in (without, events)):
        return False
    return bool(1.2 * np.nanmax(events) > np.nanmedian(without) or (without < np.nanmax(events)).mean() > 0.1)


def likeness(time: str, status: str) -> int:
    """Rates whether two names go together, as os_months does with os_status, and less surely dtime with death."""
    if set(words_of(time).split()) & set(words_of(status).split()):
        return 2
    return int(bool(re.fullmatch(r".time", words_of(time))) and words_of(time)[0] == words_of(status)[:1])


def without_other_events(columns: Sequence[Guess]) -> list[Guess]:
    """Leaves out the status of each follow-up that is left out, such as a relapse in a study of death."""
    times = [one.name for one in columns if one.left_out == leaks.FOLLOW_UP]
    statuses = {name for name in status_beside(columns) if any(likeness(time, name) for time in times)}
    reason = "it looks like an event during follow-up, which is not known beforehand"
    return [replace(one, left_out=one.left_out or reason) if one.name in statuses else one for one in columns]


def status_beside(others: Sequence[Guess]) -> list[str]:
    """Returns the columns that are named like the status of a time."""
    return [one.name for one in others if 2 <= len(one.levels) <= 3 and re.fullmatch(_STATUS, words_of(one.name))]


def unit_of(name: str) -> str | None:
    given = split_unit(name, "days")[1] or words_of(name)
    return next((unit for unit in _USUAL_HORIZONS if factor(given, unit, []) == 1), None)


def horizon(times: Floats, unit: str | None) -> float | None:
    """Returns a usual time for a risk, beyond which a good share of the patients are still followed."""
    reach = np.nanquantile(times, 0.7)
    rounds = [step * 10**power if power >= 0 else step / 10**-power for power in range(-3, 7) for step in (1, 2, 5)]
    return max((time for time in _USUAL_HORIZONS.get(unit or "", rounds) if time < reach), default=None)
