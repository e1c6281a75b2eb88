"""The coordinator's half of testing: one arm's predictors for a batch of trials, at every site that it serves."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedstudy.arrays import Floats, State
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part
from fedstudy.evaluation.cohort.describe import Description
from fedstudy.evaluation.scoring.pairs_across import exact_c_index, tabled_c_index
from fedstudy.evaluation.scoring.score_histograms import CountScores, Histograms
from fedstudy.evaluation.scoring.scores import Held, Score, Scores, added
from fedstudy.evaluation.scoring.small_sites import AddResults, GroupScores, group_scores
from fedstudy.federation.task import Federation
from fedstudy.federation.trips.strands import both
from fedstudy.outcomes.concordance import C_INDEX
from fedstudy.outcomes.counts import FINE, Counts
from fedstudy.outcomes.outcome import Outcome


@dataclass(frozen=True)
class Testing:
    federation: Federation
    arm: str
    trials: Mapping[str, list[Trial]]  # by site; they differ only in which site is left out
    outcome: Outcome
    predictors: Mapping[str, list[Held]]
    fixed: set[str]  # the sites whose test rows are the same in every trial
    sites: Mapping[str, Description]

    def _fields(self, site: str) -> dict[str, Any]:
        """Returns the fields that every task of testing has."""
        return {"arm": self.arm, "trials": self.trials[site], "predictors": self.predictors[site]}

    def by_site(self) -> dict[str, Scores]:
        def task(site: str) -> Score:
            withheld, covering = self.sites[site].withheld, self.sites[site].covers_strata
            return Score(**self._fields(site), bootstrap=site in self.fixed, withheld=withheld, covering=covering)

        return self.federation.ask({site: task(site) for site, held in self.predictors.items() if held})

    def group(self, sites: list[str]) -> GroupScores:
        """Returns the mean result of sites that withhold their own."""
        if not any(metric.overall == "sites" for metric in self.outcome.metrics.values()):
            return GroupScores.empty(len(self.trials[sites[0]]), self.outcome)
        fixed = self.fixed.issuperset(sites)
        tasks = {site: AddResults(**self._fields(site), members=len(sites), bootstrap=fixed) for site in sites}
        return group_scores(self.federation, tasks)

    def overall(self, by_site: Mapping[str, Scores], sites: list[str], least: int) -> Scores:
        """Scores these sites' test records as one group, in shared cells of `least` patients if that is over 1."""
        confusion = np.sum([scores.confusion for scores in by_site.values()], axis=0)
        if len(sites) == 1:
            # That site's exact figures are better than binned ones.
            confusion[:, Part.TEST] = by_site[sites[0]].confusion[:, Part.TEST]
            return by_site[sites[0]].model_copy(update={"confusion": confusion})
        tasks = {site: CountScores(**self._fields(site), part=Part.TEST, bins=FINE) for site in sites}
        histograms = Histograms(self.federation, tasks, self.outcome, least).centred()
        merged, fixed = max(self.sites[site].min_count for site in sites), self.fixed.issuperset(sites)
        simulated = self.federation.simulated and merged == 1

        def counted() -> tuple[Counts, State]:
            total, resampled = histograms.counts(), fixed and self.outcome.bootstraps
            return total, histograms.deviations() if resampled else histograms.influence(total, fixed)

        def of_pairs() -> tuple[Floats, Floats] | None:
            # Without a mask, no times may be counted. The C-index then keeps to the pairs within each site.
            if not (self.outcome.has_pairs and (simulated or least > 1)):
                return None
            return (exact_c_index if simulated else tabled_c_index)(histograms, fixed)

        of_scores, c_index = both(self.federation, counted, of_pairs)
        total, deviations = of_scores
        # Only equal scores fill a cell further than this.
        counts = [Counts(cells, self.outcome, total.grid, 5 * merged * (merged > 1)) for cells in total.cells]
        summed = added(map(self.outcome.curve_sums, counts)) | deviations
        values = self.outcome.measure_each(counts)
        if c_index:
            at = self.outcome.place_of(C_INDEX)
            values[:, at], summed["deviations"][:, at] = c_index
            summed["deviations_defined"][:, at] = np.count_nonzero(~np.isnan(values[:, at]))
        confusion[:, Part.TEST] = total.confusion
        known, limited = (
            np.array(list(map(self.outcome.known, counts))),
            any(by_site[one].limited.any() for one in sites),
        )
        return Scores.of(values, confusion, np.full(len(values), np.nan), summed, known, limited)
