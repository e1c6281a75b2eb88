"""A group's follow-up as counts by time, and the estimates of Kaplan and Meier and of Aalen and Johansen from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from fedstudy.arrays import Floats, Ints, ratio
from fedstudy.cores import cached_property
from fedstudy.federation.state import TypedState
from fedstudy.outcomes.survival.survival_outcome import ENTRY, FROM_THE_START, TIME
from fedstudy.preprocess.follow_up.time_grid import ENTRIES, TimeGrid

_TOLERANCE = 1e-8  # a curve this near a half is at it


class Curve(NamedTuple):
    """An estimate [time], just after each time of its table."""

    values: Floats
    std_errors: Floats

    @property
    def band(self) -> tuple[Floats, Floats]:
        """The pointwise 95% interval, made on the log scale as R's survfit makes it. A value of 0 has none."""
        reach = np.exp(ndtri(0.975) * ratio(self.std_errors, self.values))
        return self.values / reach, np.minimum(self.values * reach, 1)


@dataclass(frozen=True)
class LifeTable(TypedState):
    times: Floats  # [time], rising
    counts: Floats  # [kind, time]: the records that are censored, that end by each cause, and that enter late

    @classmethod
    def of_rows(cls, labels: Ints, values: Floats, strata: int) -> Self:
        entries = values[values[:, ENTRY] > FROM_THE_START, ENTRY]
        kinds = np.append(labels, np.full(len(entries), strata))
        return cls._gathered(np.append(values[:, TIME], entries), kinds, np.ones(len(kinds)), strata + 1)

    @classmethod
    def rounded(cls, grid: TimeGrid, reached: Floats, min_count: int) -> Self:
        """Makes one from counts [kind, group, (records, patients)] up to each group's end.

        Each running total is rounded to a multiple of min_count, so every difference within or between such tables is
        one too. A kind with fewer patients than that is left out.
        """
        totals = np.rint(reached[..., 0] / min_count) * min_count * (reached[:, -1:, 1] > min_count - 1)
        kinds = np.repeat(np.arange(grid.kinds), totals.shape[1])
        return cls._gathered(grid.group_middles.ravel(), kinds, np.diff(totals, prepend=0).ravel(), grid.kinds)

    @classmethod
    def together(cls, tables: Sequence[Self]) -> Self:
        kinds = len(tables[0].counts)
        times, counts = np.concatenate([one.times for one in tables]), np.hstack([one.counts for one in tables])
        kind, place = np.nonzero(counts)
        return cls._gathered(times[place], kind, counts[kind, place], kinds)

    @classmethod
    def _gathered(cls, times: Floats, kind: Ints, counts: Floats, kinds: int) -> Self:
        distinct, place = np.unique(times[counts > 0], return_inverse=True)
        cells = np.bincount(kind[counts > 0] * len(distinct) + place, counts[counts > 0], kinds * len(distinct))
        return cls(distinct, cells.astype(np.float64).reshape(kinds, len(distinct)))

    @property
    def records(self) -> float:
        return float(self.counts[:ENTRIES].sum())

    @cached_property
    def events(self) -> Floats:
        """The events [time] of all causes."""
        return np.asarray(self.counts[1:ENTRIES].sum(axis=0))

    @cached_property
    def at_risk(self) -> Floats:
        """The records [time] at risk. Rounded entries could otherwise leave fewer than end there."""
        ending = self.counts[:ENTRIES].sum(axis=0)
        return np.asarray(np.maximum((ending - self.counts[ENTRIES])[::-1].cumsum()[::-1], ending))

    @cached_property
    def survival(self) -> Curve:
        """The share with no event of any cause, with Greenwood's errors."""
        values = (1 - self.events / np.maximum(self.at_risk, 1)).cumprod()
        return Curve(values, np.where(values > 0, values * np.sqrt(self._greenwood.cumsum()), np.nan))

    def incidence(self, cause: int) -> Curve:
        """Returns the share that has had one cause, which is a stratum, with errors by the delta method."""
        at_risk, own, before = np.maximum(self.at_risk, 1), self.counts[cause], np.append(1, self.survival.values[:-1])
        values, spread, joint = (before * own / at_risk).cumsum(), self._greenwood, before * own / at_risk**2
        # Each earlier step adds (now - then)² x spread - 2 (now - then) x joint, which is expanded into running sums.
        variances = values**2 * spread.cumsum() - 2 * values * (values * spread + joint).cumsum()
        variances += (values**2 * spread + 2 * values * joint + before * joint * (1 - own / at_risk)).cumsum()
        return Curve(values, np.sqrt(np.maximum(variances, 0)))

    def median(self) -> tuple[float, float, float]:
        """Returns the median time to any event and the ends of its interval, with NaN for one that is not reached."""
        low, high = self.survival.band
        return self._halved(self.survival.values), self._halved(low), self._halved(high)

    def median_follow_up(self) -> float:
        """Returns the median of the reverse Kaplan-Meier curve, in which censoring is the event."""
        return self._halved((1 - self.counts[0] / np.maximum(self.at_risk, 1)).cumprod())

    @cached_property
    def _greenwood(self) -> Floats:
        return np.nan_to_num(ratio(self.events, self.at_risk * (self.at_risk - self.events)))

    def _halved(self, curve: Floats) -> float:
        """Returns when a curve falls to a half. If it then stays at exactly that, it is the middle of that time."""
        reached, passed = self.times[curve < 0.5 + _TOLERANCE], self.times[curve < 0.5 - _TOLERANCE]
        if not len(reached):
            return np.nan
        return float(reached[0] + (passed[0] if len(passed) else self.times[-1])) / 2
