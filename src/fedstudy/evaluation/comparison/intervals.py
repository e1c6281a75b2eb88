"""Means over trials, with intervals that allow for the same patients being used again and again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtri, expit, logit, ndtri, stdtr, stdtrit

from fedstudy.arrays import Floats, Ints, Mask, State, ratio
from fedstudy.evaluation.cohort.describe import Tested
from fedstudy.evaluation.scoring.scores import Scores, defined_mean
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
    """Some metrics of one arm, or their differences between two arms, on one group of test rows."""

    values: Floats  # [metric, trial]
    sizes: Floats  # [metric, trial] test records
    basis: Floats  # [metric]: how many patients it rests on
    redrawn: Redrawn
    deviations: Floats | None  # [metric, replicate] that chance might have given the mean
    bounded: Mask | bool = True  # [metric]
    sites: Floats | None = None  # [metric]: how many were resampled, where that was done to sites and not to patients
    bootstraps: bool = True  # whether a fixed test set's deviations are the bootstrap's

    @classmethod
    def of(
        cls, scores: Scores, outcome: Outcome, metrics: Sequence[str], tested: Tested, redrawn: Redrawn
    ) -> "Evidence":
        patients_a_record = tested.patients / max(scores.sizes.sum(), 1)
        flagged = scores.flagged.sum() * patients_a_record

        def basis(metric: str) -> float:
            its, patients = outcome.metrics[metric], outcome.patients_behind(metric, *tested, flagged)
            if its.horizon is None:
                return patients
            known = scores.known[:, outcome.measured_at.index(its.horizon)].sum(axis=0) * patients_a_record
            behind = {"all": known[FOLLOWED], "cases": known[CASES]}.get(its.rests_on, known[[NON_CASES, CASES]].min())
            return float(min(patients, np.ceil(behind - 1e-9)))

        at = list(map(outcome.place_of, metrics))
        values, bases = scores.values.T[at], np.array(list(map(basis, metrics)), dtype=np.float64)
        bounded = np.array([all(map(math.isfinite, outcome.metrics[metric].bounds)) for metric in metrics])
        sizes, deviations = np.broadcast_to(scores.sizes, values.shape), _deviations(scores.summed, at)
        return cls(values, sizes, bases, redrawn, deviations, bounded, None, outcome.bootstraps)

    @classmethod
    def of_group(
        cls, group: GroupScores, outcome: Outcome, metrics: Sequence[str], tested: Tested, redrawn: Redrawn, size: float
    ) -> "Evidence":
        """Returns the evidence of a group of small sites. Each that has a value weighs `size` test records."""
        at = list(map(outcome.place_of, metrics))
        values = group.values.T[at]
        sites = group.sites.T[at] * ~np.isnan(values)
        # A site with a precision has flagged one patient at least.
        most = sites.max(axis=1)
        basis = np.array([outcome.patients_behind(one, *tested, own) for one, own in zip(metrics, most, strict=True)])
        deviations, resampled = _deviations(group.summed, at), None if redrawn else most
        return cls(values, sites * size, basis, redrawn, deviations, True, resampled, outcome.bootstraps)

    @property
    def resampled(self) -> Floats:
        """How many patients or sites the deviations come from."""
        return self.basis if self.sites is None else np.where(self.sites > 0, self.sites, self.basis)

    @property
    def test(self) -> str:
        return "bootstrap" if self.bootstraps and not self.redrawn else "influence"

    def variance(self, otherwise: Floats) -> Floats:
        """Returns the mean's variance, of which k patients show only (k - 1) / k. One patient gets `otherwise`."""
        seen, resampled = 0 * self.basis if self.deviations is None else _variance(self.deviations), self.resampled
        alone = np.where(self.bounded, np.fmax(seen, otherwise), seen)
        return np.where(resampled >= 2, seen * resampled / np.maximum(resampled - 1, 1), alone)

    def minus(self, other: "Evidence") -> "Evidence":
        paired = None if self.deviations is None or other.deviations is None else self.deviations - other.deviations
        basis = np.minimum(self.basis, other.basis)
        return replace(self, values=self.values - other.values, basis=basis, deviations=paired)

    def apart_from(self, other: "Evidence") -> "Evidence":
        """Returns the difference from a group of other patients at the same site."""
        paired = None
        if self.deviations is not None and other.deviations is not None:
            # Both groups were resampled with the same random numbers, but their patients are independent.
            # So each resample of one group is paired with another resample of the other.
            paired = self.deviations - np.roll(other.deviations, 1, axis=1)
        sizes = ratio(2 * self.sizes * other.sizes, self.sizes + other.sizes)
        return replace(self.minus(other), deviations=paired, sizes=np.nan_to_num(sizes))


@dataclass(frozen=True)
class Estimate:
    """One metric, or one difference."""

    values: Floats  # [trial]
    mean: float = np.nan
    error: float = np.nan
    freedom: float = np.nan
    basis: float = 0
    test: str = ""
    sd: float = np.nan  # between trials
    percentiles: tuple[float, float] | None = None  # of one group's bootstrap, where a normal's would be -1 and 1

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


def estimates(sites: Sequence[Evidence], repeats: Ints) -> list[Estimate]:
    """Estimates each metric's mean over the sites, weighted by test size. A trial uses the sites that have a value."""
    values, sizes = np.array([site.values for site in sites]), np.array([site.sizes for site in sites])
    weights = np.where(np.isnan(values), 0, sizes)  # [site, metric, trial]
    means = ratio(np.nansum(values * weights, axis=0), weights.sum(axis=0))
    mean, shares = defined_mean(means.T), ratio(weights.sum(axis=2), weights.sum(axis=(0, 2)))
    used = shares > 0  # [site, metric]
    basis = np.sum([site.basis for site in sites], axis=0, where=used)
    # A lone patient's variance is their squared distance from the other sites, or else the most possible.
    of_one_patient = np.where(shares < 0.2, ratio(defined_mean(values.T).T - mean, 1 - shares) ** 2, 0.25)
    # Sites' patients are independent, so their variances add.
    parts = np.where(used, shares**2 * list(map(Evidence.variance, sites, of_one_patient)), 0)
    variance = parts.sum(axis=0)
    spread = (parts**2 / np.maximum(np.array([site.resampled for site in sites]) - 1, 1)).sum(axis=0)
    if any(site.redrawn for site in sites):
        test, train = np.transpose([site.redrawn or (0, 0) for site in sites]) @ used
        beyond, freedom = _unexplained(_per_repeat(means, repeats), variance, ratio(test, train))
        variance, spread = variance + beyond, spread + beyond**2 / freedom
    # Satterthwaite's rule.
    freedom = np.where(spread > 0, ratio(variance**2, spread), np.maximum(basis - 1, 1))
    by_test = {name: used[[site.test == name for site in sites]].sum(axis=0) for name in ("influence", "bootstrap")}
    tests = [" + ".join(name for name, own in by_test.items() if own[at]) for at in range(len(means))]
    alone = sites[0].deviations if len(sites) == 1 and sites[0].test == "bootstrap" else None
    ends = [None] * len(means) if alone is None else list(map(tuple, _percentiles(alone).tolist()))
    figures = np.transpose([mean, np.sqrt(variance), freedom, basis, np.sqrt(_variance(means))]).tolist()
    return [
        Estimate(own) if math.isnan(centre) else Estimate(own, centre, error, free, patients, test, sd, percentiles)
        for own, (centre, error, free, patients, sd), test, percentiles in zip(means, figures, tests, ends, strict=True)
    ]


def _per_repeat(values: Floats, repeats: Ints) -> Floats:
    """Returns the means [metric, repeat]. A repeat's folds and seeds share their test rows, so they count once."""
    defined, count = ~np.isnan(values), repeats.max() + 1
    places = (np.arange(len(values))[:, None] * count + repeats).ravel()
    sums = np.bincount(places, np.where(defined, values, 0).ravel())
    return ratio(sums, np.bincount(places, defined.ravel())).reshape(len(values), count)


def _unexplained(repeated: Floats, explained: Floats, test_to_train: Floats) -> tuple[Floats, Floats]:
    """Returns the variance that repeats show beyond what patients can explain, and its degrees of freedom.

    A network's start may matter, for one. The repeats' variance is Nadeau and Bengio's. From few repeats it is so
    uncertain that only a large excess counts.
    """
    count = (~np.isnan(repeated)).sum(axis=1)
    freedom = np.maximum(count - 1.0, 1)
    corrected = _variance(repeated) * (1 / (freedom + 1) + test_to_train)
    beyond = np.maximum(corrected - explained * chdtri(freedom, _RARELY) / freedom, 0)
    return np.where((count > 1) & ~np.isnan(test_to_train), beyond, 0), freedom


def _percentiles(deviations: Floats) -> Floats:
    """Returns the ends of the middle 95% as [metric, end], in units of where a normal distribution has them."""
    # NaN is sorted last.
    rising, last = np.sort(deviations), np.maximum((~np.isnan(deviations)).sum(axis=1, keepdims=True) - 1, 0)
    places = last * np.array([ALPHA / 2, 1 - ALPHA / 2])
    below, above = (np.take_along_axis(rising, near(places).astype(int), axis=1) for near in (np.floor, np.ceil))
    return ratio(below + (above - below) * (places % 1), ndtri(1 - ALPHA / 2) * np.sqrt(_variance(deviations))[:, None])


def metric_interval(found: Estimate, metric: Metric) -> tuple[float, float]:
    lowest, highest = metric.bounds
    if metric.log_scale:
        return _on_log_scale(found, lowest if math.isfinite(lowest) else highest)
    mean, (low, high) = found.mean, found.interval
    if found.percentiles and found.basis >= 2 and found.error > 0 and not found.steady:
        # Percentiles follow the skew that a metric has near its bounds. They are widened as a t interval is.
        low, high = (mean + (high - mean) * end for end in found.percentiles)
    elif math.isfinite(highest) and lowest < mean < highest:
        # A result varies less as it nears a bound, which the logit scale allows for.
        share, span = (mean - lowest) / (highest - lowest), highest - lowest
        half = (high - mean) / span / np.float64(share * (1 - share))
        low, high = (lowest + span * float(expit(logit(share) + end)) for end in (-half, half))
    if highest == 1 and any(abs(mean - end) <= 1e-8 + 1e-5 * abs(end) < math.inf for end in metric.bounds):
        # A perfect score never varies, however few patients are behind it.
        reach = found.unseen_rate * (highest - lowest)
        low, high = mean - reach, mean + reach
    # NaN stays NaN where it comes first.
    return min(max(low, lowest), mean), min(max(high, mean), highest)


def _on_log_scale(found: Estimate, bound: float) -> tuple[float, float]:
    """An error or a ratio varies in proportion to its distance from its bound. At the bound, it shows no spread."""
    if not (away := found.mean - bound):
        return np.nan, np.nan
    half = min((found.interval[1] - found.mean) / abs(away), _WIDEST)
    low, high = sorted(bound + away * math.exp(end) for end in (-half, half))
    return low, high


def _variance(values: Floats) -> Floats:
    """Returns the variance of each row, leaving out NaN."""
    defined = ~np.isnan(values)
    count, values = defined.sum(axis=1), np.where(defined, values, 0)
    away = (values - (values.sum(axis=1) / np.maximum(count, 1))[:, None]) * defined
    return ratio(np.einsum("ij,ij->i", away, away), count - 1)


def _deviations(summed: State, metrics: list[int]) -> Floats | None:
    if "deviations" not in summed:
        return None
    return ratio(summed["deviations"].T[metrics], summed["deviations_defined"].T[metrics])
