"""Means over trials, with intervals that allow for the same patients being used again and again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtri, expit, logit, ndtri, stdtr, stdtrit

from fedstudy.arrays import Floats, Ints, State, ratio
from fedstudy.evaluation.cohort.describe import Tested
from fedstudy.evaluation.scoring.scores import Scores
from fedstudy.evaluation.scoring.small_sites import GroupScores
from fedstudy.outcomes.metric import Metric
from fedstudy.outcomes.outcome import CASES, FOLLOWED, NON_CASES, Outcome

ALPHA = 0.05
_WIDEST = 20  # half of an interval on the log scale, which keeps its ends finite
_RARELY = 0.01  # how often repeats may differ by more than patients explain, by chance alone

# The mean numbers of test and training records, if repeats redraw the test set.
Redrawn = tuple[float, float] | None


@dataclass(frozen=True)
class Evidence:
    """One metric of one arm, or the difference between two arms, on one group of test rows."""

    values: Floats  # [trial]
    sizes: Floats  # [trial] test records
    basis: float  # how many patients it rests on
    redrawn: Redrawn
    deviations: Floats | None  # [replicate] that chance might have given the mean
    bounded: bool = True
    sites: int = 0  # how many were resampled, where that was done to sites and not to patients
    bootstraps: bool = True  # whether a fixed test set's deviations are the bootstrap's

    @classmethod
    def of(cls, scores: Scores, outcome: Outcome, metric: str, tested: Tested, redrawn: Redrawn) -> "Evidence":
        at, its = outcome.place_of(metric), outcome.metrics[metric]
        patients_a_record = tested.patients / max(scores.sizes.sum(), 1)
        basis = outcome.patients_behind(metric, *tested, scores.flagged.sum() * patients_a_record)
        if its.horizon is not None:
            known = scores.known[:, outcome.measured_at.index(its.horizon)].sum(axis=0) * patients_a_record
            behind = {"all": known[FOLLOWED], "cases": known[CASES]}.get(its.rests_on, known[[NON_CASES, CASES]].min())
            basis = min(basis, np.ceil(behind - 1e-9))
        deviations, bounded = _deviations(scores.summed, at), bool(np.isfinite(its.bounds).all())
        return cls(scores.values[:, at], scores.sizes, basis, redrawn, deviations, bounded, 0, outcome.bootstraps)

    @classmethod
    def of_group(
        cls, group: GroupScores, outcome: Outcome, metric: str, tested: Tested, redrawn: Redrawn, size: float
    ) -> "Evidence":
        """Returns the evidence of a group of small sites. Each that has a value weighs `size` test records."""
        at = outcome.place_of(metric)
        sites = group.sites[:, at] * ~np.isnan(group.values[:, at])
        # A site with a precision has flagged one patient at least.
        basis = outcome.patients_behind(metric, *tested, flagged=sites.max())
        deviations, resampled = _deviations(group.summed, at), 0 if redrawn else int(sites.max())
        return cls(group.values[:, at], sites * size, basis, redrawn, deviations, True, resampled, outcome.bootstraps)

    @property
    def resampled(self) -> float:
        """How many patients or sites the deviations come from."""
        return self.sites or self.basis

    def variance(self, otherwise: float) -> float:
        """Returns the mean's variance, of which k patients show only (k - 1) / k. One patient gets `otherwise`."""
        seen = 0.0 if self.deviations is None else _variance(self.deviations[~np.isnan(self.deviations)])
        if self.resampled >= 2:
            return seen * self.resampled / (self.resampled - 1)
        return float(np.fmax(seen, otherwise)) if self.bounded else seen

    def minus(self, other: "Evidence") -> "Evidence":
        paired = None if self.deviations is None or other.deviations is None else self.deviations - other.deviations
        return replace(self, values=self.values - other.values, basis=min(self.basis, other.basis), deviations=paired)

    def apart_from(self, other: "Evidence") -> "Evidence":
        """Returns the difference from a group of other patients at the same site."""
        paired = None
        if self.deviations is not None and other.deviations is not None:
            # Both groups were resampled with the same random numbers, but their patients are independent.
            # So each resample of one group is paired with another resample of the other.
            paired = self.deviations - np.roll(other.deviations, 1)
        sizes = ratio(2 * self.sizes * other.sizes, self.sizes + other.sizes)
        return replace(self.minus(other), deviations=paired, sizes=np.nan_to_num(sizes))


@dataclass(frozen=True)
class Estimate:
    values: Floats  # [trial]
    mean: float = np.nan
    error: float = np.nan
    freedom: float = np.nan
    basis: float = 0
    test: str = ""

    @property
    def sd(self) -> float:
        defined = self.values[~np.isnan(self.values)]
        return float(defined.std(ddof=1)) if len(defined) > 1 else np.nan

    @property
    def interval(self) -> tuple[float, float]:
        half = float(stdtrit(self.freedom, 1 - ALPHA / 2)) * self.error
        return self.mean - half, self.mean + half

    @property
    def steady(self) -> bool:
        """Whether no repeat or resample moved it."""
        return self.error < 1e-12

    @property
    def unseen_rate(self) -> float:
        """The exact upper bound on the rate of something that none of the patients showed."""
        return float(1 - (ALPHA / 2) ** (1 / max(self.basis, 1)))

    @property
    def p(self) -> float:
        if self.steady:
            # The sign test's answer when every patient points one way.
            return 1.0 if abs(self.mean) < 1e-12 else min(2 * 0.5 ** (self.basis * min(abs(self.mean), 1)), 1.0)
        return float(2 * stdtr(self.freedom, -abs(self.mean) / self.error))


def per_repeat(values: Floats, repeats: Ints) -> Floats:
    """Returns each repeat's mean. Its folds and seeds share their test rows, so they count once."""
    defined = ~np.isnan(values)
    means = ratio(np.bincount(repeats, np.where(defined, values, 0)), np.bincount(repeats, defined))
    return means[~np.isnan(means)]


def estimate(sites: Sequence[Evidence], repeats: Ints) -> Estimate:
    """Estimates the sites' mean, weighted by test size. Each trial uses the sites that have a value in it."""
    values, sizes = np.array([site.values for site in sites]), np.array([site.sizes for site in sites])
    weights = np.where(np.isnan(values), 0, sizes)
    means = ratio(np.nansum(values * weights, axis=0), weights.sum(axis=0))
    if np.isnan(means).all():
        return Estimate(means)
    shares = weights.sum(axis=1) / weights.sum()
    used = [(site, share) for site, share in zip(sites, shares, strict=True) if share]
    basis = sum(site.basis for site, _ in used)
    mean = float(np.nanmean(means))

    def of_one_patient(site: Evidence, share: float) -> float:
        """Returns a lone patient's variance: their squared distance from the other sites, or else the most possible."""
        return float((np.nanmean(site.values) - mean) / (1 - share)) ** 2 if share < 0.2 else 0.25

    # Sites' patients are independent, so their variances add.
    parts = [share**2 * site.variance(of_one_patient(site, share)) for site, share in used]
    freedoms = [max(site.resampled - 1, 1) for site, _ in used]
    if redrawn := [site.redrawn for site, _ in used if site.redrawn]:
        repeated = per_repeat(means, repeats)
        parts.append(_unexplained(repeated, sum(parts), *np.sum(redrawn, axis=0)))
        freedoms.append(max(len(repeated) - 1, 1))
    # Satterthwaite's rule.
    variance, spread = sum(parts), (np.square(parts) / freedoms).sum()
    freedom = variance**2 / spread if spread > 0 else max(basis - 1, 1)
    tests = {"bootstrap" if site.bootstraps and not site.redrawn else "influence" for site, _ in used}
    return Estimate(means, mean, float(np.sqrt(variance)), freedom, basis, " + ".join(sorted(tests, reverse=True)))


def _unexplained(repeated: Floats, explained: float, test: float, train: float) -> float:
    """Returns the variance that repeats show beyond what patients can explain, as when a network's start matters.

    Theirs is Nadeau and Bengio's. From few repeats it is so uncertain that only a large excess counts.
    """
    if (freedom := len(repeated) - 1) < 1:
        return 0
    corrected = _variance(repeated) * (1 / len(repeated) + test / train)
    return max(corrected - explained * float(chdtri(freedom, _RARELY)) / freedom, 0)


def metric_interval(found: Estimate, sites: Sequence[Evidence], metric: Metric) -> tuple[float, float]:
    lowest, highest = metric.bounds
    low, high = found.interval
    if metric.log_scale:
        return _on_log_scale(found, lowest if np.isfinite(lowest) else highest)
    deviations = sites[0].deviations if found.test == "bootstrap" and len(sites) == 1 else None
    if deviations is not None and found.basis >= 2 and found.error > 0 and not found.steady:
        # Percentiles follow the skew that a metric has near its bounds. They are widened as a t interval is.
        widening = (high - found.mean) / (ndtri(1 - ALPHA / 2) * np.nanstd(deviations, ddof=1))
        low, high = found.mean + widening * np.nanquantile(deviations, [ALPHA / 2, 1 - ALPHA / 2])
    elif np.isfinite(highest) and lowest < found.mean < highest:
        # A result varies less as it nears a bound, which the logit scale allows for.
        share, span = (found.mean - lowest) / (highest - lowest), highest - lowest
        half = (high - found.mean) / span / (share * (1 - share))
        low, high = lowest + span * expit(logit(share) + np.array([-half, half]))
    if highest == 1 and np.isclose(found.mean, [lowest, highest]).any():
        # A perfect score never varies, however few patients are behind it.
        reach = found.unseen_rate * (highest - lowest)
        low, high = found.mean - reach, found.mean + reach
    return float(np.clip(low, lowest, found.mean)), float(np.clip(high, found.mean, highest))


def _on_log_scale(found: Estimate, bound: float) -> tuple[float, float]:
    """An error or a ratio varies in proportion to its distance from its bound. At the bound, it shows no spread."""
    if not (away := found.mean - bound):
        return np.nan, np.nan
    half = min((found.interval[1] - found.mean) / abs(away), _WIDEST)
    low, high = np.sort(bound + away * np.exp([-half, half]))
    return float(low), float(high)


def _variance(values: Floats) -> float:
    return float(values.var(ddof=1)) if len(values) > 1 else np.nan


def _deviations(summed: State, metric: int) -> Floats | None:
    if "deviations" not in summed:
        return None
    return ratio(summed["deviations"][:, metric], summed["deviations_defined"][:, metric])
