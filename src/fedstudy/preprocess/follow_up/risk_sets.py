"""Sums over the rows that are at risk at each time when an event happens, in time proportional to the rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.cores import cached_property

_MANY_CELLS = 50_000  # from here on a sparse product is quicker, for all that it takes to set up


@dataclass(frozen=True)
class RiskSets:
    """One cause's risk sets, which are called steps. A row is at risk in the steps from `first` to before `stop`."""

    steps: int
    first: Ints  # [row]
    stop: Ints  # [row]
    events: Mask  # [row]: whether it has the event, in its last step

    @classmethod
    def at(cls, steps: Floats, times: Floats, entries: Floats, events: Mask) -> Self:
        """Makes them for these rising times. A row is at risk at t if entry < t <= time, and always at its event."""
        stop = steps.searchsorted(times, side="right")
        return cls(len(steps), np.minimum(steps.searchsorted(entries, side="right"), stop - events), stop, events)

    @cached_property
    def event_steps(self) -> Ints:
        """The step of each row that has the event."""
        return self.stop[self.events] - 1

    def at_risk(self, amounts: Floats) -> Floats:
        """Sums amounts [row] over each risk set."""
        changes = np.bincount(self.stop, amounts, self.steps + 1)
        if self.first.any():
            changes -= np.bincount(self.first, amounts, self.steps + 1)
        return changes[:0:-1].cumsum(dtype=np.float64)[::-1]

    def of_events(self, amounts: Floats) -> Floats:
        """Sums amounts [row] over each step's events."""
        return np.bincount(self.event_steps, amounts[self.events], self.steps).astype(np.float64)

    def columns_at_risk(self, amounts: Floats, columns: Floats) -> Floats:
        """Sums columns [row, column], times the amounts, over each risk set."""
        changes = _summed(self.steps - self.stop, self.steps + 1, amounts, columns)
        if self.first.any():
            changes -= _summed(self.steps - self.first, self.steps + 1, amounts, columns)
        return changes.cumsum(axis=0, out=changes)[: self.steps][::-1]

    def columns_of_events(self, amounts: Floats, columns: Floats, steps: Ints) -> Floats:
        """Sums columns [row, column], times the amounts, over the events of each of these steps."""
        places = np.full(self.steps, -1)
        places[steps] = np.arange(len(steps))
        places = places[self.event_steps]
        rows = np.flatnonzero(self.events)[places >= 0]
        return _summed(places[places >= 0], len(steps), amounts[rows], columns[rows])

    def between(self, start: int, stop: int) -> tuple[Ints, "RiskSets"]:
        """Returns the rows that are at risk in some of these steps, and their risk sets in those steps."""
        first, last = self.first.clip(start, stop), self.stop.clip(start, stop)
        rows = np.flatnonzero(first < last)
        events = self.events[rows] & (self.stop[rows] <= stop)
        return rows, RiskSets(stop - start, first[rows] - start, last[rows] - start, events)

    def while_at_risk(self, by_step: Floats) -> Floats:
        """Sums amounts [step, ...] over the steps in which each row is at risk."""
        running = np.concatenate([np.zeros((1, *by_step.shape[1:])), by_step.cumsum(axis=0)])
        return running[self.stop] - running[self.first] if self.first.any() else running[self.stop]


def _summed(groups: Ints, size: int, amounts: Floats, columns: Floats) -> Floats:
    rows, width = columns.shape
    if columns.size < _MANY_CELLS:
        cells = (groups[:, None] * width + np.arange(width)).ravel()
        sums = np.bincount(cells, (amounts[:, None] * columns).ravel(), size * width)
        return sums.astype(np.float64, copy=False).reshape(size, width)
    from scipy.sparse import csc_array

    return np.asarray(csc_array((amounts, groups, np.arange(rows + 1)), shape=(size, rows)) @ columns)
