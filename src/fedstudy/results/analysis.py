"""Turns one variant's scores into estimates and comparisons, for each site, their mean and all rows together."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from fedstudy.arrays import State
from fedstudy.cores import cached_property
from fedstudy.data.records import Part
from fedstudy.effect.effect_result import EffectResult
from fedstudy.evaluation.cohort.withholding import Withheld
from fedstudy.evaluation.comparison.compare import Comparison, Contrast, judge
from fedstudy.evaluation.comparison.convergence import Ending, ending
from fedstudy.evaluation.comparison.intervals import Estimate, Evidence, estimates
from fedstudy.evaluation.comparison.spread import LEAST_EXPECTED
from fedstudy.evaluation.scoring.small_sites import GroupScores
from fedstudy.evaluation.site_signal.telling_apart import Recognised
from fedstudy.methods.method import ALL
from fedstudy.outcomes.outcome import FOLLOWED
from fedstudy.results.arm_result import ArmResult
from fedstudy.results.site_summary import SiteSummary
from fedstudy.results.survival.cohort_curves import CohortCurves
from fedstudy.study.study import MEAN


class Candidate(NamedTuple):
    """One candidate of a stage of `[select]`, and how it did."""

    stage: int
    method: str
    label: str
    chosen: bool
    validation: float
    note: str
    analysis: "Analysis | None"  # None if it was not tested
    share: float  # of the repeats or left-out sites that chose it, if each makes its own choice


class Analysis:
    """All that a variant's result tables are made from."""

    def __init__(
        self,
        summary: SiteSummary,
        results: Mapping[str, ArmResult],
        candidates: Sequence[Candidate] = (),
        curves: CohortCurves | None = None,
        effect: EffectResult | None = None,
        by_outcome: State | None = None,
        site_signal: Mapping[str, Mapping[str, Recognised]] | None = None,
    ):
        self.summary, self.results, self.candidates, self.effect = summary, results, candidates, effect
        self.by_outcome = by_outcome or {}  # Table 1 for each stratum, as `by_outcome` gives it
        self.site_signal = site_signal or {}  # by arm and site
        self.curves = curves or CohortCurves()  # only a study of survival has any
        self.variant, self.outcome = summary.variant, summary.variant.schema.outcome
        self.trials = self.variant.evaluation.trials()
        self.available = [arm for arm in results if arm not in summary.unavailable]
        # These sites and groups get rows of results, in this order.
        self.sites = [*summary.reported, MEAN, ALL] if summary.tested else []
        self._figures: dict[tuple[str, str], dict[str, Estimate]] = {}
        self._endings: dict[tuple[str, str], Ending | None] = {}
        self._withheld = any(summary.sites[site].withheld for site in summary.counted)
        members = {site: [site] for site in summary.showing} | {ALL: summary.counted}
        self._groups = {group: (summary.tested_patients(own), summary.redrawn(own)) for group, own in members.items()}

    def evidence(self, arm: str, site: str, metrics: Sequence[str]) -> list[Evidence]:
        """Returns an entry for each site behind `site` that shows its results, then one for those that do not.

        A site with no test rows has none. The metrics must have the same `source`.
        """
        scores, summary = self.results[arm].scores, self.summary
        site = self.source(site, metrics[0])
        found = [
            Evidence.of(scores[group], self.outcome, metrics, *self._groups[group])
            for group in (summary.showing if site == MEAN else [site])
            if group in self._groups and group in scores
        ]
        if site == MEAN and summary.group and scores:
            group = self.results[arm].group or GroupScores.empty(len(self.trials), self.outcome)
            found.append(Evidence.of_group(group, self.outcome, metrics, summary.group, *self._small_sites))
        return found

    def source(self, site: str, metric: str) -> str:
        """Returns the group that a figure is taken from. For some metrics, the overall one is that of all records.

        Only sites with a case may have a value of such a metric, so their mean would be of too high a prevalence.
        """
        overall = self.outcome.metrics[metric].overall
        return ALL if site == MEAN and (overall == "records" or (overall == "either" and self._withheld)) else site

    def estimates(self, evidence: list[Evidence]) -> list[Estimate]:
        """Returns each metric's estimate. With no evidence, there is an empty one for each of the outcome's."""
        if not evidence:
            return [Estimate(np.full(len(self.trials), np.nan))] * len(self.outcome.metrics)
        return estimates(evidence, self.summary.repeats)

    def figure(self, arm: str, site: str, metric: str) -> Estimate:
        site = self.source(site, metric)
        if (arm, site) not in self._figures:
            metrics = [name for name in self.outcome.metrics if self.source(site, name) == site]
            found = self.estimates(self.evidence(arm, site, metrics))
            self._figures[arm, site] = dict(zip(metrics, found, strict=False))
        return self._figures[arm, site][metric]

    def large_sites(self, arm: str, metric: str) -> list[str]:
        """Returns the sites whose size lets a metric be pooled. Choosing them by their outcomes would bias it."""
        tested = {site: self._groups[site][0].patients for site in self.summary.showing}
        share = sum(self.figure(arm, site, metric).basis for site in tested) / max(sum(tested.values()), 1)
        return [site for site, patients in tested.items() if share * patients >= LEAST_EXPECTED]

    def comparisons(self) -> Iterator[Comparison]:
        """Yields each arm against each reference. Two references are compared both ways, but count as one test."""
        if not self.summary.tested:
            return
        evaluation, references = self.variant.evaluation, self.summary.references
        wanted = [(arm, reference) for arm in self.available for reference in references if arm != reference]
        pairs = [pair for at, pair in enumerate(wanted) if pair[::-1] not in wanted[:at]]
        # The overall answer is one family of tests, and the hospitals' answers together are another.
        for family in (self.summary.reported, [MEAN]):
            contrasts = [self._contrast(site, *pair) for site in family for pair in pairs]
            judged = judge(contrasts, self.outcome, evaluation.metric, evaluation.margin)
            found = {(one.site, one.method, one.reference): one for each in judged for one in (each, each.reversed())}
            yield from (found[site, arm, reference] for site in family for arm, reference in wanted)

    def _contrast(self, site: str, arm: str, reference: str) -> Contrast:
        def agree(metric: str, site: str, within: float) -> bool:
            apart = self.figure(arm, site, metric).values - self.figure(reference, site, metric).values
            return not (np.abs(apart) > within * self._scale(reference, site, metric)).any()

        # Two different models never have the same loss in every trial. An exact fit and the pooled one do, to rounding.
        # Nothing else shows it, so models are not taken for the same where a site withholds or rounds its loss.
        metric, behind = self.variant.evaluation.metric, self.summary.counted if site == MEAN else [site]
        exact = all(self.summary.sites[one].withheld == Withheld.NOTHING for one in behind)
        same_model = exact and all(agree("loss", one, 1e-8) for one in behind)
        unlike = False
        if (horizon := self.outcome.metrics[metric].horizon) is not None:
            # The loss says nothing of the baselines.
            same_model = same_model and all(agree(metric, one, 1e-8) for one in behind)
            unlike = self.source(site, metric) == ALL and not self._followed_alike(arm, reference, horizon)
        both = zip(self.evidence(arm, site, [metric]), self.evidence(reference, site, [metric]), strict=True)
        found = self.estimates([one.minus(other) for one, other in both])[0]
        short = {one for one, other in permutations((arm, reference)) if self._cut_short(site, one, other)}
        scale = self._scale(reference, site, metric)
        return Contrast(site, arm, reference, found, same_model and not unlike, frozenset(short), scale, unlike)

    def _scale(self, arm: str, site: str, metric: str) -> float:
        """Returns the size that a difference from this arm is judged against."""
        return abs(self.figure(arm, site, metric).mean) if self.outcome.metrics[metric].relative else 1

    def _followed_alike(self, arm: str, other: str, horizon: float) -> bool:
        at = self.outcome.measured_at.index(horizon)
        own, others = (self.results[one].scores[ALL].known[:, at, FOLLOWED] for one in (arm, other))
        return np.allclose(own, others)

    def _cut_short(self, site: str, arm: str, other: str) -> bool:
        """Whether the arm was still improving when it stopped, so that it may not be called worse than the other."""
        if self.variant.arms[arm].model.timid_if_cut_short:
            # It has no training curve. While its risks are clearly too timid, more steps would lower the loss.
            names = [name for name in self.outcome.metrics if name.startswith("calibration_slope")]
            slopes = (self.figure(arm, group, name) for group in {site, MEAN} for name in names)
            return any(slope.interval[0] > 1 for slope in slopes)
        if (own := self._ending(site, arm)) is None:
            return False
        others = self._ending(site, other)
        if others:
            return own.cut_short(others.loss)
        # Only classes are trained on the loss that they are tested by.
        return own.cut_short(self.figure(other, site, "loss").mean if self.outcome.trains_on_loss else -np.inf)

    def _ending(self, site: str, arm: str) -> Ending | None:
        """Returns how training ended for the models that were tested at this site."""
        history, sizes = self.results[arm].history, self.summary.training
        own = ALL if ALL in history else site if site in history else MEAN
        if (arm, own) not in self._endings:
            curves = [(history[name], sizes.get(name, 1)) for name in (history if own == MEAN else [own])]
            self._endings[arm, own] = ending(curves, self.variant.arms[arm].training.rounds)
        return self._endings[arm, own]

    @cached_property
    def _small_sites(self) -> tuple[tuple[float, float] | None, float]:
        sites = self.summary.grouped
        return self.summary.redrawn(sites), self.summary.mean_size(sites, Part.TEST)
