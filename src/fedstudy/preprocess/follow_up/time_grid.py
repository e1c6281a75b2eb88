"""The times that sites share, so that no sum by time is over a few patients.

Records end in one of several kinds of way: by censoring, or by each cause. Late entries are one more kind. The times
of each kind are gathered into groups of at least min_count patients, and a group's times are all moved to its middle.
So any two risk sets differ by whole groups. Times that enough patients share are a group, and do not move.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedstudy.arrays import Floats, Ints
from fedstudy.federation.state import TypedState
from fedstudy.outcomes.survival.survival_outcome import ENTRY, FROM_THE_START, TIME
from fedstudy.preprocess.follow_up.risk_sets import RiskSets

ENTRIES = -1  # the kind that follows the outcome's strata


@dataclass(frozen=True)
class TimeGrid(TypedState):
    """One trial's groups, as arrays [kind, group]. A kind with fewer groups than another repeats its last."""

    group_starts: Floats  # its times lie after this, or at it if that is 0
    group_middles: Floats
    group_ends: Floats  # its times are up to this, but the last group also holds any later ones

    @classmethod
    def padded(cls, groups: Sequence[Floats], trials: int) -> Self:
        """Makes a batch from the arrays [(start, middle, end), group] of each trial's kinds in turn."""
        places = np.arange(max(own.shape[1] for own in groups))
        lines = np.stack([own.take(places, axis=1, mode="clip") for own in groups], axis=1)
        return cls(*lines.reshape(3, trials, -1, len(places)))

    def groups(self, kind: int) -> Floats:
        """Returns one kind's array [(start, middle, end), group], without the repeats."""
        size = int(self.group_ends[kind].argmax()) + 1
        return np.stack([self.group_starts[kind], self.group_middles[kind], self.group_ends[kind]])[:, :size]

    def moved(self, labels: Ints, values: Floats) -> Floats:
        """Returns the rows' values, with each time and each late entry moved to the middle of its group."""
        moved, late = values.copy(), values[:, ENTRY] > FROM_THE_START
        for kind in range(len(self.group_ends) - 1):
            moved[labels == kind, TIME] = self._middles(kind, values[labels == kind, TIME])
        moved[late, ENTRY] = self._middles(ENTRIES, values[late, ENTRY])
        return moved

    def risk_sets(self, labels: Ints, values: Floats) -> list[RiskSets]:
        """Returns each cause's risk sets, at the middles of its groups."""
        moved, causes = self.moved(labels, values), range(1, len(self.group_ends) - 1)
        return [RiskSets.at(self.groups(at)[1], moved[:, TIME], moved[:, ENTRY], labels == at) for at in causes]

    def _middles(self, kind: int, times: Floats) -> Floats:
        _, middles, ends = self.groups(kind)
        return np.asarray(middles[ends[:-1].searchsorted(times)])
