"""A baseline hazard: Breslow's estimate of it from sums on the grid, and the risks that follow from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.federation.state import TypedState
from fedstudy.outcomes.survival.survival_outcome import ENTRY, TIME, SurvivalOutcome
from fedstudy.preprocess.follow_up.time_grid import ENTRIES, TimeGrid
from fedstudy.preprocess.steps.bisection import roundest

DECLARED_STEPS = 12
MOST_LOGIT = 50.0  # a log relative hazard beyond this changes no risk, and could overflow a sum
_PRECISION = 0.001  # it is saved, so it keeps no more digits of a sum than this
_CELLS_AT_ONCE = 1 << 15  # they stay in the cache
_NO_HAZARD, _MOST_LOG_HAZARD = 1e-200, 690.0


@dataclass(frozen=True)
class Baseline(TypedState):
    """One trial's cumulative hazards at a log relative hazard of 0. They rise evenly from one time to the next.

    The first time is 0, with the hazard of the events at 0. A trial with fewer times than another repeats its last.
    A hazard of NaN between two times means that nothing is known of those in between.
    """

    hazard_times: Floats  # [time], rising
    hazards: Floats  # [cause, time]

    @classmethod
    def declared(cls, outcome: SurvivalOutcome) -> Self:
        """Returns one that rests on no row: constant hazards that add up to a half when follow-up ends."""
        shares = np.linspace(0, 1, DECLARED_STEPS + 1)
        end = outcome.censor_at or max(outcome.horizons, default=1.0)
        return cls(end * shares, np.tile(shares / 2 / outcome.outputs, (outcome.outputs, 1)))

    @classmethod
    def printed(cls, hazards: Mapping[float, float], causes: int) -> Self:
        """Returns one that has the last cause's hazards at these times only. The other causes have none."""
        points = [(0.0, 0.0)]
        for time, hazard in sorted(hazards.items()):
            points += [((points[-1][0] + time) / 2, np.nan), (time, hazard)]
        times, own = np.array(points).T
        return cls(times, np.pad(own[None], [(causes - 1, 0), (0, 0)]))

    @classmethod
    def padded(cls, each: Sequence[Self]) -> Self:
        """Joins single trials into a batch."""
        places = np.arange(max(len(own.hazard_times) for own in each))
        return cls.stack(
            [cls(*(one.take(places, axis=-1, mode="clip") for one in own.arrays().values())) for own in each]
        )

    @property
    def end(self) -> float:
        """The last time that follow-up supports. The hazards stay level after it."""
        return float(self.hazard_times[-1])

    def at(self, times: Floats) -> Floats:
        """Returns the cumulative hazards [time, cause]."""
        return np.stack([np.interp(times, self.hazard_times, own, left=0) for own in self.hazards], axis=-1)

    def over(self, values: Floats) -> Floats:
        """Returns the hazard [row, cause] that builds up while each row is at risk."""
        return self.at(values[:, TIME]) - self.at(values[:, ENTRY])

    def incidence(self, logits: Floats, times: Sequence[float]) -> Floats:
        """Returns the cumulative incidence [row, time, cause], from logits [row, cause], or NaN if unsupported."""
        wanted = np.asarray(times, dtype=np.float64)
        known = ~np.isnan(self.hazards).any(axis=0)
        whole = Baseline(self.hazard_times[known], self.hazards[:, known])
        # A fit that has run away can have huge hazards too. Long before their product overflows, the event is certain.
        most = np.minimum(_MOST_LOG_HAZARD - np.log(whole.hazards.max(axis=1, initial=1)), 4 * MOST_LOGIT)
        risks = whole._incidence(np.exp(np.minimum(logits, most))[:, None], wanted)
        return np.where(self.supports(wanted)[:, None], risks, np.nan)

    def supports(self, times: Floats) -> Mask:
        """Marks the times by which it gives a risk."""
        return np.asarray((times <= self.end) & ~np.isnan(self.at(times)).any(axis=-1))

    def _incidence(self, relative: Floats, wanted: Floats) -> Floats:
        if len(self.hazards) == 1:
            return np.asarray(-np.expm1(-relative * self.at(wanted)))
        ends = np.union1d(self.hazard_times[self.hazard_times < wanted.max(initial=0)], wanted)
        reached = np.vstack([np.zeros(len(self.hazards)), self.at(ends)])
        rises = np.diff(reached, axis=0)
        counted = (ends[:, None] <= wanted)[:, :, None] * rises[:, None]  # [step, time, cause]
        # Equal rows are worked out once, so that no rounding in a product can break their tie.
        distinct, places = np.unique(relative[:, 0], axis=0, return_inverse=True)
        found = []
        for part in np.array_split(distinct, 1 + len(distinct) * len(ends) // _CELLS_AT_ONCE):
            # Those who leave within a step are shared among the causes in proportion to their hazards.
            staying = np.exp(-part @ reached.T)
            shares = (staying[:, :-1] - staying[:, 1:]) / np.maximum(part @ rises.T, _NO_HAZARD)
            found.append(np.tensordot(shares, counted, 1) * part[:, None])
        return np.concatenate(found)[places.ravel()]


@dataclass(frozen=True)
class HazardSums(TypedState):
    """Sums [cause, group] at the middle of each of the cause's groups."""

    events: Floats
    at_risk: Floats  # the relative hazards of the rows at risk
    of_events: Floats  # those of the rows that have the event

    @classmethod
    def on(cls, grid: TimeGrid, labels: Ints, values: Floats, relative: Floats, patients: Ints | None = None) -> Self:
        """Sums one site's rows, whose relative hazards are [row, cause]."""
        sums = np.zeros((3, relative.shape[1], grid.group_ends.shape[1]))
        for cause, sets in enumerate(grid.risk_sets(labels, values, patients)):
            own = relative[:, cause]
            sums[:, cause, : sets.steps] = sets.of_events(np.ones(len(own))), sets.at_risk(own), sets.of_events(own)
        return cls(*sums)

    def rises(self) -> Floats:
        """Returns Breslow's steps, with Efron's correction: a group's events leave the risk set one after another."""
        counts = np.rint(self.events).astype(np.int64).ravel()
        group = np.repeat(np.arange(len(counts)), counts)
        gone = (np.arange(len(group)) - (counts.cumsum() - counts)[group]) / counts[group]
        left = np.maximum(self.at_risk, self.of_events).ravel()[group] - gone * self.of_events.ravel()[group]
        return np.bincount(group, 1 / left, len(counts)).astype(np.float64).reshape(self.events.shape)


@dataclass(frozen=True)
class TimeScale(TypedState):
    """One trial's time, measured by the Kaplan-Meier risk of each cause. Arrays are [cause, group]."""

    scale_ends: Floats
    scale_risks: Floats  # just before the group

    @classmethod
    def from_counts(cls, grids: TimeGrid, sums: HazardSums, rounded: bool) -> Self:
        """Makes a batch from the null model's sums."""
        staying = 1 - sums.events / np.maximum(sums.at_risk, 1)
        risks = 1 - np.concatenate([np.ones_like(staying[..., :1]), staying[..., :-1]], axis=-1).cumprod(axis=-1)
        return cls(grids.group_ends[:, 1:ENTRIES], roundest(risks, _PRECISION * risks) if rounded else risks)

    def at(self, cause: int, times: Floats) -> Floats:
        ends = self.scale_ends[cause]
        return np.asarray(self.scale_risks[cause, ends[: ends.argmax()].searchsorted(times)])


def baselines(outcome: SurvivalOutcome, grids: TimeGrid, sums: HazardSums, rounded: bool) -> Baseline:
    """Returns a batch's baselines. A group's events are spread evenly from its start to its end."""
    rises = sums.rises()
    rises = roundest(rises, _PRECISION * rises) if rounded else rises
    return Baseline.padded([_baseline(outcome, grid, own) for grid, own in zip(grids.trials(), rises, strict=True)])


def _baseline(outcome: SurvivalOutcome, grid: TimeGrid, rises: Floats) -> Baseline:
    end = grid.supported
    bounds = np.concatenate([np.ravel(grid.spans(cause + 1)) for cause in range(len(rises))])
    spans = (grid.spans(cause + 1) for cause in range(len(rises)))
    lasts = [np.linspace(starts[-1], ends[-1], 5) for starts, ends in spans]
    times = np.unique(np.minimum(np.concatenate([bounds, *lasts, [0, *outcome.horizons, end]]), end))
    hazards = np.zeros((len(rises), len(times)))
    for cause, own in enumerate(rises):
        starts, ends = grid.spans(cause + 1)
        reached = np.append(0, own[: len(ends)].cumsum())
        group = np.minimum(ends.searchsorted(times), len(ends) - 1)
        widths = (ends - starts)[group]
        shares = np.divide(times - starts[group], widths, out=np.ones(len(times)), where=widths > 0)
        # Events are spread evenly, so the hazard rises faster as fewer patients are left.
        shares = shares.clip(0, 1)
        with np.errstate(divide="ignore"):
            hazards[cause] = reached[group] + np.minimum(-np.log1p(shares * np.expm1(-own[group])), own[group])
    return Baseline(times, np.maximum.accumulate(hazards, axis=1))
