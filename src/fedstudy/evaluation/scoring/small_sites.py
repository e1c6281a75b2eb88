"""The mean result of the sites that are too small to show their own, from masked totals.

Each is weighted by its test records if all have a value. Otherwise they count alike, since the sum of their weights
would show which of them had a case among its test rows. So would all the digits of a fraction, so they round.
"""

import hashlib
from collections.abc import Mapping
from typing import ClassVar, Self

import numpy as np

from fedstudy.arrays import Array, Floats, State, ratio
from fedstudy.codes import code
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part
from fedstudy.evaluation.cohort.describe import Tested, tested_at
from fedstudy.evaluation.cohort.withholding import MaskedTotal
from fedstudy.evaluation.scoring.bootstrap import REPLICATES, in_secret_order
from fedstudy.evaluation.scoring.influence import DRAWS, influence
from fedstudy.evaluation.scoring.scores import ByTrial, Held, Scoring
from fedstudy.federation.limits import Limits
from fedstudy.federation.secure_sum import LEAST_SITES
from fedstudy.federation.site import Site
from fedstudy.federation.task import Federation, Release, Sums
from fedstudy.federation.wire import Message, encode
from fedstudy.outcomes.outcome import Outcome
from fedstudy.preprocess.rare import differing
from fedstudy.privacy.small_counts import any_small
from fedstudy.seeds import generator

DIGITS = 2  # that a site keeps of each value


class _GroupTotal(MaskedTotal):
    trials: list[Trial]

    @property
    def unmasked(self) -> Release:
        """It is a figure about test rows, so it is masked only among three sites or more, whatever the arm does."""
        return "summary"


class CountTested(_GroupTotal):
    before_run: ClassVar = True
    exact: ClassVar = True
    leaves: ClassVar = (
        "if it is too small to show results, its part of the number of patients of each class who are tested, "
        "or whose number or count is not the commonest"
    )

    def run(self, site: Site) -> Sums:
        tested = tested_at(site, self.trials)
        unusual = [differing(site.rows(trial, Part.TEST), site.schema.outcome) for trial in self.trials]
        return Sums(
            arrays={"patients": np.array([tested.patients, *tested.by_stratum]), "differing": np.array(unusual)}
        )


def tested_together(federation: Federation, trials: Mapping[str, list[Trial]], limits: Limits) -> Tested | None:
    """Counts these sites' test patients, or gives None if a class has too few to be shown even together."""
    total = federation.total({site: CountTested(trials=own) for site, own in trials.items()})
    patients, *by_stratum = np.rint(total["patients"]).astype(int).tolist()
    return None if any_small(np.append(by_stratum, total["differing"]), limits) else Tested(patients, by_stratum)


class _Results(Message):
    values: Array  # [trial, metric]
    influence: Array | None  # [draw, metric], if its test set is redrawn and has two patients of each class


class AddResults(_GroupTotal):
    """A small site's part of the group's mean result. It is asked three times, and replies [trial or draw, metric].

    First `sites` says which values the site has. Then `values` has those that enough `sites` have, times its weight.
    Then, given their `means` and the total `weights`, `deviations` has its part of how chance might move the mean.
    That is its patients' influence or, where that is unknown, its distance from the mean times secret random numbers.
    """

    leaves: ClassVar = (
        "if it is too small to show results, its part of the mean AUROC or C-index of such sites, and of how that "
        "varies by chance"
    )

    arm: str
    predictors: list[Held]
    members: int  # the sites in the group
    bootstrap: bool  # whether their test sets are all fixed
    sites: Array | None = None  # how many of them have each value, or 0 where it is not wanted
    means: Array | None = None
    weights: Array | None = None

    def run(self, site: Site) -> Sums:
        results = self._results(site)
        values = results.values
        if self.sites is None:
            return Sums(arrays={"sites": 1.0 * ~np.isnan(values)})
        records = np.array([[len(site.rows(trial, Part.TEST))] for trial in self.trials])
        weights = np.where(self.sites == self.members, records, self.sites > 0) * ~np.isnan(values)
        if self.means is None or self.weights is None:
            return Sums(arrays={"values": (np.nan_to_num(values) * weights).round(DIGITS), "weights": weights})
        if results.influence is not None:
            return Sums(arrays={"deviations": results.influence * np.nansum(ratio(weights, self.weights), axis=0)})
        away = np.nan_to_num(ratio((values - self.means) * weights, self.weights)).sum(axis=0)
        rng = generator(site.seed_of(site.place), "bootstrap", code(site.name), "of small sites")
        draws = REPLICATES if self.bootstrap and site.schema.outcome.bootstraps else DRAWS
        return Sums(arrays={"deviations": in_secret_order(site, rng.normal(size=(draws, 1)) * away)})

    def _results(self, site: Site) -> _Results:
        """Scores the rows once for all three questions, since scoring images is slow."""
        first = self.model_copy(update=dict.fromkeys(("sites", "means", "weights")))
        name = f"results {hashlib.sha256(encode(first)).hexdigest()}"
        found = site.store.find(name, _Results)
        if found is None:
            scoring, draws = Scoring(site, self.arm, self.trials, self.predictors), None
            rarest = scoring.outcome.patients_ranked(tested_at(site, self.trials).by_stratum)
            if rarest > 1 and not self.bootstrap:
                draws = influence(site, scoring.tested, scoring.scale, "own") * np.sqrt(rarest / (rarest - 1))
            # The other metrics come from the histogram of all records.
            within = [metric.overall == "sites" for metric in scoring.outcome.metrics.values()]
            found = _Results(values=np.where(within, scoring.values, np.nan), influence=draws)
            site.store.add(name, found)
        return found


class GroupScores(ByTrial):
    """One arm's test results at the sites that withhold their own."""

    values: Array  # [trial, metric]: the mean over the sites with a value; NaN where those are too few
    sites: Array  # [trial, metric]: how many they are, or 0 where they are too few

    @classmethod
    def empty(cls, trials: int, outcome: Outcome) -> Self:
        """Returns the scores of a model that could not be tested there."""
        sites = np.zeros((trials, len(outcome.metrics)))
        return cls(values=sites * np.nan, sites=sites, summed={})


def group_scores(federation: Federation, tasks: Mapping[str, AddResults]) -> GroupScores:
    def total(**fields: Floats) -> State:
        return federation.total({site: task.model_copy(update=fields) for site, task in tasks.items()})

    first = total()
    wanted = first["sites"] >= LEAST_SITES
    sites = first["sites"] * wanted
    second = total(sites=sites)
    means = ratio(second["values"], second["weights"])
    summed = total(sites=sites, means=np.nan_to_num(means), weights=second["weights"])
    summed["deviations_defined"] = wanted.sum(axis=0, keepdims=True)
    return GroupScores(values=means, sites=sites, summed=summed)
