"""One variant's scores as estimates and comparisons, for each site, their mean and all rows together."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

import numpy as np

from fedstudy.arrays import Ints
from fedstudy.data.records import Part
from fedstudy.evaluation.cohort.describe import Tested
from fedstudy.evaluation.cohort.withholding import Withheld
from fedstudy.evaluation.comparison.compare import Comparison, Contrast, judge
from fedstudy.evaluation.comparison.convergence import Ending, ending
from fedstudy.evaluation.comparison.intervals import Estimate, Evidence, estimate
from fedstudy.evaluation.scoring.small_sites import GroupScores
from fedstudy.methods.method import ALL
from fedstudy.models.trees.boosting import Boosting
from fedstudy.outcomes.outcome import Outcome
from fedstudy.results.arm_result import ArmResult
from fedstudy.results.site_summary import SiteSummary
from fedstudy.study.study import MEAN


@dataclass(frozen=True)
class Analysis:
    survey: SiteSummary
    outcomes: Mapping[str, ArmResult]

    @cached_property
    def outcome(self) -> Outcome:
        return self.survey.variant.schema.outcome

    @cached_property
    def sites(self) -> list[str]:
        """In the order of the result tables."""
        return [*self.survey.reported, MEAN, ALL] if self.survey.tested else []

    @cached_property
    def available(self) -> list[str]:
        return [arm for arm in self.outcomes if arm not in self.survey.unavailable]

    def evidence(self, arm: str, site: str, metric: str) -> list[Evidence]:
        """One entry for each site behind `site` that shows its results, then one for the group of those that do not.

        A site with no test rows has none.
        """
        scores, survey = self.outcomes[arm].scores, self.survey
        site = self.source(site, metric)
        found = [
            Evidence.of(scores[group], self.outcome, metric, *self._groups[group])
            for group in (self._showing if site == MEAN else [site])
            if group in self._groups and group in scores
        ]
        if site == MEAN and survey.group and scores:
            group = self.outcomes[arm].group or GroupScores.empty(len(self._repeats), self.outcome)
            found.append(Evidence.of_group(group, self.outcome, metric, survey.group, *self._small_sites))
        return found

    def source(self, site: str, metric: str) -> str:
        """The group that gives a figure. Overall, that is all records, unless every site's value can stand for its own.

        The sites that have a value are otherwise those with a case, so their mean would be of too high a prevalence.
        """
        overall = self.outcome.metrics[metric].overall
        return ALL if site == MEAN and (overall == "records" or (overall == "either" and self._withheld)) else site

    def estimate(self, evidence: list[Evidence]) -> Estimate:
        return estimate(evidence, self._repeats) if evidence else Estimate(np.full(len(self._repeats), np.nan))

    def comparisons(self) -> Iterator[Comparison]:
        """Two references are compared both ways round, but count as one test."""
        if not self.survey.tested:
            return
        variant = self.survey.variant
        wanted = [
            (arm, reference) for arm in self.available for reference in self.survey.references if arm != reference
        ]
        pairs = [pair for at, pair in enumerate(wanted) if pair[::-1] not in wanted[:at]]
        # The overall answer is one family of tests, and the hospitals' answers together are another.
        for family in (self.survey.reported, [MEAN]):
            contrasts = [self._contrast(site, *pair) for site in family for pair in pairs]
            judged = judge(contrasts, self.outcome, variant.evaluation.metric, variant.evaluation.margin)
            found = {(one.site, one.method, one.reference): one for each in judged for one in (each, each.reversed())}
            yield from (found[site, arm, reference] for site in family for arm, reference in wanted)

    def _contrast(self, site: str, arm: str, reference: str) -> Contrast:
        def differences(metric: str, site: str = site) -> list[Evidence]:
            both = zip(self.evidence(arm, site, metric), self.evidence(reference, site, metric), strict=True)
            return [one.minus(other) for one, other in both]

        # Two different models never have the same loss in every trial. An exact fit and the pooled one do, to rounding.
        # Nothing else shows it, so models are not taken for the same where a site withholds or rounds its loss.
        behind = self.survey.counted if site == MEAN else [site]
        same_model = all(self.survey.sites[one].withheld == Withheld.NOTHING for one in behind) and not any(
            (np.abs(loss.values) > 1e-8).any() for one in behind for loss in differences("loss", one)
        )
        found = self.estimate(differences(self.survey.variant.evaluation.metric))
        short = {one for one, other in permutations((arm, reference)) if self._cut_short(site, one, other)}
        return Contrast(site, arm, reference, found, same_model, frozenset(short))

    def _cut_short(self, site: str, arm: str, other: str) -> bool:
        if isinstance(self.survey.variant.arms[arm].model, Boosting):
            # Trees have no curve. While their risks are clearly too timid, more of them would lower the loss.
            slopes = (self.estimate(self.evidence(arm, group, "calibration_slope")) for group in {site, MEAN})
            return any(slope.interval[0] > 1 for slope in slopes)
        if (own := self._ending(site, arm)) is None:
            return False
        others = self._ending(site, other)
        return own.cut_short(others.loss if others else self.estimate(self.evidence(other, site, "loss")).mean)

    def _ending(self, site: str, arm: str) -> Ending | None:
        """Of the models that were tested there."""
        history, sizes = self.outcomes[arm].history, self.survey.training
        names = [ALL] if ALL in history else [site] if site in history else list(history)
        rounds = self.survey.variant.arms[arm].training.rounds
        return ending([(history[name], sizes.get(name, 1)) for name in names], rounds)

    @cached_property
    def _repeats(self) -> Ints:
        return self.survey.repeats

    @cached_property
    def _showing(self) -> list[str]:
        return self.survey.showing

    @cached_property
    def _withheld(self) -> bool:
        return any(self.survey.sites[site].withheld for site in self.survey.counted)

    @cached_property
    def _small_sites(self) -> tuple[tuple[float, float] | None, float]:
        sites = self.survey.grouped
        return self.survey.redrawn(sites), self.survey.mean_size(sites, Part.TEST)

    @cached_property
    def _groups(self) -> dict[str, tuple[Tested, tuple[float, float] | None]]:
        members = {site: [site] for site in self._showing} | {ALL: self.survey.counted}
        return {
            group: (self.survey.tested_patients(sites), self.survey.redrawn(sites)) for group, sites in members.items()
        }
