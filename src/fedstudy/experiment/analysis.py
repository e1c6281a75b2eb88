"""One variant's scores as estimates and comparisons, for each site, their mean and all rows together."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedstudy.data.records import Ints
from fedstudy.evaluation.compare import Comparison, Contrast, judge
from fedstudy.evaluation.intervals import Estimate, Evidence, Tested, estimate
from fedstudy.experiment.outcome import Outcome
from fedstudy.experiment.survey import Survey
from fedstudy.methods.method import ALL
from fedstudy.study.study import MEAN


@dataclass(frozen=True)
class Analysis:
    survey: Survey
    outcomes: Mapping[str, Outcome]

    @cached_property
    def sites(self) -> list[str]:
        """In the order of the result tables."""
        return [*self.survey.reported, MEAN, ALL] if self.survey.tested else []

    @cached_property
    def available(self) -> list[str]:
        return [arm for arm in self.outcomes if arm not in self.survey.unavailable]

    def evidence(self, arm: str, site: str, metric: str) -> list[Evidence]:
        """One entry for each site behind `site`. A site with no test rows has none."""
        scores = self.outcomes[arm].scores
        return [
            Evidence.of(scores[group], metric, *self._groups[group])
            for group in (self._tested if site == MEAN else [site])
            if group in self._groups and group in scores
        ]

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
            judged = judge(contrasts, variant.evaluation.metric, variant.evaluation.margin)
            found = {(one.site, one.method, one.reference): one for each in judged for one in (each, each.reversed())}
            yield from (found[site, arm, reference] for site in family for arm, reference in wanted)

    def _contrast(self, site: str, arm: str, reference: str) -> Contrast:
        def differences(metric: str) -> list[Evidence]:
            both = zip(self.evidence(arm, site, metric), self.evidence(reference, site, metric), strict=True)
            return [one.minus(other) for one, other in both]

        # Two different models never have the same loss in every trial. An exact fit and the pooled one do, to rounding.
        same_model = not any((np.abs(loss.values) > 1e-8).any() for loss in differences("loss"))
        metric = self.survey.variant.evaluation.metric
        found = self.estimate(differences(metric))
        ahead = self.evidence(arm if found.mean > 0 else reference, site, metric)
        at_chance = metric == "auroc" and any(one.redrawn for one in ahead) and self.estimate(ahead).interval[0] <= 0.5
        return Contrast(site, arm, reference, found, same_model, at_chance)

    @cached_property
    def _repeats(self) -> Ints:
        return self.survey.repeats

    @cached_property
    def _tested(self) -> list[str]:
        return self.survey.tested

    @cached_property
    def _groups(self) -> dict[str, tuple[Tested, tuple[float, float] | None]]:
        members = {site: [site] for site in self._tested} | {ALL: self._tested}
        return {
            group: (self.survey.tested_patients(sites), self.survey.redrawn(sites)) for group, sites in members.items()
        }
