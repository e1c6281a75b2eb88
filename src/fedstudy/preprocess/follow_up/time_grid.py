"""The times that sites share, so that no sum by time is over a few patients.

Records end in one of several kinds of way: by censoring, or by each cause. Late entries are one more kind. The times
of each kind are gathered into groups of at least min_count patients, and a group's times are all moved to its middle.
So any two risk sets differ by whole groups. Times that enough patients share are a group, and do not move.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, count_distinct
from fedstudy.federation.state import TypedState
from fedstudy.outcomes.survival.survival_outcome import ENTRY, FROM_THE_START, TIME
from fedstudy.preprocess.follow_up.risk_sets import RiskSets

ENTRIES = -1  # the kind that follows the outcome's strata
SPREAD = np.linspace(-0.8, 0.8, 5)
_ONE_TIME = 1.001  # a group that ends so near its middle is of one time


@dataclass(frozen=True)
class TimeGrid(TypedState):
    """One trial's groups, as arrays [kind, group]. A kind with fewer groups than another repeats its last."""

    group_starts: Floats  # its times lie after this, or at it if that is 0
    group_middles: Floats
    group_ends: Floats  # its times are up to this, but the last group also holds any later ones
    # Where someone could work out one site's part of a sum, these are min_count. Otherwise they are 1.
    least_in_group: Ints  # [kind]: a site gathers its own times further, until each has so many patients
    least_in_kind: Ints  # [kind]: a site that has fewer such patients in all leaves them out

    @classmethod
    def padded(cls, groups: Sequence[Floats], trials: int, least: int = 1) -> Self:
        """Makes a batch from the arrays [(start, middle, end), group] of each trial's kinds in turn."""
        places = np.arange(max(own.shape[1] for own in groups))
        lines = np.stack([own.take(places, axis=1, mode="clip") for own in groups], axis=1)
        starts, middles, ends = lines.reshape(3, trials, -1, len(places))
        return cls(starts, middles, ends, *np.full((2, *ends.shape[:2]), least))

    @property
    def kinds(self) -> int:
        return len(self.group_ends)

    def groups(self, kind: int) -> Floats:
        """Returns one kind's array [(start, middle, end), group], without the repeats."""
        size = int(self.group_ends[kind].argmax()) + 1
        return np.stack([self.group_starts[kind], self.group_middles[kind], self.group_ends[kind]])[:, :size]

    def spans(self, kind: int) -> tuple[Floats, Floats]:
        """Returns where one kind's groups start and end. The last has no true end, so its middle is taken as such."""
        starts, middles, ends = self.groups(kind)
        return starts, np.append(ends[:-1], min(ends[-1], 2 * middles[-1] - starts[-1]))

    @property
    def supported(self) -> float:
        """The last time to which enough patients were followed for a risk."""
        starts, middles, ends = np.array([self.groups(kind)[:, -1] for kind in range(self.kinds - 1)]).T
        # Of a last group that is not one time, about three quarters are still followed halfway to its middle.
        return float(np.where(ends <= _ONE_TIME * middles, ends, (starts + middles) / 2).max())

    def spread(self, labels: Ints, values: Floats) -> Floats:
        """Returns copies [copy, row, value] of one site's values, which between them spread each group over its times.

        A sum over all the copies says no more than one over the groups does.
        """
        moved = self.moved(labels, values)
        copies = np.tile(moved, (len(SPREAD), 1, 1))
        for kind in range(self.kinds - 1):
            rows, groups = self.members(labels, moved, kind)
            copies[:, rows, TIME] = self.spread_times(kind)[:, groups]
        return copies

    def spread_times(self, kind: int) -> Floats:
        """Returns times [copy, group] that lie evenly about each group's middle."""
        starts, middles, ends = self.groups(kind)
        reach: Floats = np.minimum(middles - starts, ends - middles) * (ends > _ONE_TIME * middles)
        return np.asarray(middles + SPREAD[:, None] * reach)

    def moved(self, labels: Ints, values: Floats, patients: Ints | None = None) -> Floats:
        """Returns one site's values, with each time and late entry moved to the middle of a group.

        A row that is left out has NaN. Without `patients`, each row is one.
        """
        moved, patients = np.empty_like(values), np.arange(len(labels)) if patients is None else patients
        late = values[:, ENTRY] > FROM_THE_START
        for kind in range(self.kinds - 1):
            rows = labels == kind
            moved[rows, TIME] = self._middles(kind, values[rows, TIME], patients[rows])
        moved[:, ENTRY] = FROM_THE_START
        if late.any():
            entries = self._middles(ENTRIES, values[late, ENTRY], patients[late])
            # A row that would now enter after it ends joins an earlier group, and not a time of its own.
            earlier = np.append(FROM_THE_START, np.unique(entries))
            moved[late, ENTRY] = np.minimum(entries, earlier[earlier.searchsorted(moved[late, TIME]) - 1])
        moved[np.isnan(moved[:, TIME] + moved[:, ENTRY])] = np.nan
        return moved

    def risk_sets(self, labels: Ints, values: Floats, patients: Ints | None = None) -> list[RiskSets]:
        """Returns each cause's risk sets at one site, at the middles of the cause's groups."""
        return self.risk_sets_of(labels, self.moved(labels, values, patients))

    def risk_sets_of(self, labels: Ints, moved: Floats) -> list[RiskSets]:
        """Returns each cause's risk sets from values that have been moved."""
        kept = ~np.isnan(moved[:, TIME])
        times, entries = np.where(kept, moved.T, FROM_THE_START)[[TIME, ENTRY]]
        causes = range(1, self.kinds - 1)
        return [RiskSets.at(self.groups(cause)[1], times, entries, kept & (labels == cause)) for cause in causes]

    def members(self, labels: Ints, moved: Floats, kind: int) -> tuple[Mask, Ints]:
        """Marks the rows of one kind, and returns the group of each of those."""
        if kind == self.kinds - 1:
            rows, column = moved[:, ENTRY] > FROM_THE_START, ENTRY
        else:
            rows, column = (labels == kind) & ~np.isnan(moved[:, TIME]), TIME
        return rows, self.groups(kind)[1].searchsorted(moved[rows, column])

    def _middles(self, kind: int, times: Floats, patients: Ints) -> Floats:
        _, middles, ends = self.groups(kind)
        groups = ends[:-1].searchsorted(times)
        if self.least_in_kind[kind] > 1 and count_distinct(patients) < self.least_in_kind[kind]:
            return np.full(len(times), np.nan)
        least = int(self.least_in_group[kind])
        return np.asarray(middles[_gathered(groups, patients, least) if least > 1 else groups])


def _gathered(groups: Ints, patients: Ints, least: int) -> Ints:
    """Joins neighbouring groups until each run has so many patients, and moves a run's rows to its median group."""
    order, moved = np.argsort(groups, kind="stable"), groups.copy()
    runs, seen = [0], set[int]()
    for stop in (*(np.flatnonzero(np.diff(groups[order])) + 1).tolist(), len(groups)):
        seen.update(patients[order[runs[-1] : stop]].tolist())
        if len(seen) >= least:
            runs, seen = [*runs, stop], set()
    for run in np.split(order, runs[1:-1]):
        moved[run] = groups[run[len(run) // 2]]
    return moved
