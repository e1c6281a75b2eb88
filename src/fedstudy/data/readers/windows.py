"""Makes one value for each record from its patient's dated rows. Long tables and OMOP's columns share it."""

from typing import NamedTuple

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.data.history_keys import Take
from fedstudy.data.readers.files.layout import check_size


class Dated(NamedTuple):
    """Whose each row is, and when it was."""

    patients: Ints
    days: Floats  # NaN where there is no date
    clock: Floats  # seconds after the midnight of that date, less any time zone; NaN where there is no time

    def take(self, rows: Ints | Mask) -> "Dated":
        return Dated(self.patients[rows], self.days[rows], self.clock[rows])


class Window(NamedTuple):
    """Pairs of a record and a row in its window."""

    records: Ints
    rows: Ints


def pairs_between(index: Dated, events: Dated, first: int, last: int) -> Window:
    """Pairs each record with its patient's rows from `first` to `last` days after its own date."""

    def keys(dated: Dated, later: int = 0) -> Floats:
        return dated.patients * 2.0**21 + dated.days + later  # no window and no date reach a million days

    dated = np.flatnonzero(~np.isnan(events.days))
    order = dated[np.argsort(keys(events)[dated], kind="stable")]
    # A record with no date sorts past every row, so its window is empty.
    starts = np.searchsorted(keys(events)[order], keys(index, first), side="left")
    counts = np.searchsorted(keys(events)[order], keys(index, last), side="right") - starts
    check_size("The rows in all records' windows", cells=int(counts.sum()))
    records = np.repeat(np.arange(len(counts)), counts)
    return Window(records, order[np.arange(len(records)) + (starts - np.cumsum(counts) + counts)[records]])


def before(index: Dated, events: Dated, look_back: int, same_day: bool) -> Window:
    """Pairs each record with the rows that came before it.

    Where both have a time, that decides. Otherwise a row of the index date counts only with `same_day`.
    """
    records, rows = pairs_between(index, events, -look_back, 0)
    days = events.days[rows] - index.days[records]
    later = days * 86_400 + events.clock[rows] - index.clock[records]
    kept = np.where(np.isnan(later), (days < 0) | same_day, (later < 0) | (same_day & (later == 0)))
    return Window(records[kept], rows[kept])


def has_any(window: Window, count: int) -> Mask:
    return np.bincount(window.records, minlength=count) > 0


def chosen(window: Window, events: Dated, values: Floats, take: Take, count: int) -> tuple[Floats, Floats]:
    """Returns the lowest and the highest of the values that tie for each record's choice, or NaN if it has none."""
    records, rows = (part[~np.isnan(values[window.rows])] for part in window)
    if take in ("first", "last"):
        # A row with no time may be any of its day's, so the day decides first and such a row always ties.
        for when in (events.days, events.clock):
            own, best = when[rows] * (1 if take == "first" else -1), np.full(count, np.nan)
            np.fmin.at(best, records, own)
            tied = ~(own > best[records])
            records, rows = records[tied], rows[tied]
    low, high = np.full((2, count), np.nan)
    np.fmin.at(low, records, values[rows])
    np.fmax.at(high, records, values[rows])
    return (low, low) if take == "lowest" else (high, high) if take == "highest" else (low, high)


def midway(low: Floats, high: Floats) -> Floats:
    return np.where(low == high, low, low / 2 + high / 2)


def converted(values: Floats, factors: Floats) -> Floats:
    """Multiplies, and drops the last bits: 1.1 x 100 is a hair above 110, and must not fall beyond a bound there."""
    distinct, places = np.unique(np.where(factors == 1, 0, values * factors), return_inverse=True)
    return np.where(factors == 1, values, np.array([float(f"{one:.15g}") for one in distinct.tolist()])[places])
