"""The C-index of all sites' records, whose pairs reach across sites.

A simulation compares the rows themselves. Real sites add up a coarse table under a mask.
"""

from typing import ClassVar, Self

import numpy as np

from fedstudy.arrays import Array, Floats, Ints, ratio
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part
from fedstudy.evaluation.scoring.influence import (
    bucketing,
    cohort_size,
    contrasts_of,
    drawn,
    multipliers,
    with_patients,
)
from fedstudy.evaluation.scoring.pair_table import MOST_BANDS, MOST_CELLS, Placed, from_table, searched_bins
from fedstudy.evaluation.scoring.score_cells import Cells, cells_of
from fedstudy.evaluation.scoring.score_histograms import CountRanges, Histograms, OfScores
from fedstudy.evaluation.scoring.scores import Held, opened, scored_rows
from fedstudy.federation.failure import RefusedError
from fedstudy.federation.limits import Limits
from fedstudy.federation.site import Site
from fedstudy.federation.task import Sums, Task
from fedstudy.federation.wire import Message
from fedstudy.models.predictor import Recipe
from fedstudy.outcomes.concordance import Ranked, pairs
from fedstudy.outcomes.counts import FINE, Scored
from fedstudy.outcomes.outcome import Outcome
from fedstudy.seeds import generator


class Ranks(Message):
    """A simulated site's test rows. Each list is by trial."""

    scores: list[Array]  # [predictor, row]
    outcomes: list[Array]  # [(time, entry, event), row]
    patients: list[Array]
    contrasts: list[Array]
    cohort: int  # patients

    @classmethod
    def of(cls, site: Site, trials: list[Trial], scored: list[list[Scored]], fixed: bool) -> Self:
        by_trial = [list(map(site.schema.outcome.ranked, each)) for each in zip(*scored, strict=True)]
        tested = with_patients(site, trials, scored[:1])
        return cls(
            scores=[np.array([rows.scores for rows in each]) for each in by_trial],
            outcomes=[np.array(each[0][1:]) for each in by_trial],
            patients=[one.patients for one in tested],
            contrasts=[contrasts_of(site, [one], fixed) for one in tested],
            cohort=cohort_size(site),
        )


class ListRanks(Task[Ranks]):
    """Asks for the rows themselves, so only a simulated site answers."""

    release: ClassVar = "summary"
    leaves: ClassVar = "nothing, since only a simulated site answers it"

    arm: str
    trials: list[Trial]
    predictors: list[Held]
    fixed: bool

    def within(self, site: Site) -> bool:
        return not site.is_real and site.limits == Limits()

    def run(self, site: Site) -> Ranks:
        if not self.within(site):
            raise RefusedError("outside-study")
        recipe = site.arm(self.arm, Recipe)
        scored = [scored_rows(site, recipe, self.trials, opened(site, held), Part.TEST) for held in self.predictors]
        return Ranks.of(site, self.trials, scored, self.fixed)


def exact_c_index(histograms: Histograms, fixed: bool) -> tuple[Floats, Floats]:
    """Returns each trial's C-index, and draws of how chance might move their sum."""
    asked = {
        site: ListRanks(arm=task.arm, trials=task.trials, predictors=task.predictors, fixed=fixed)
        for site, task in histograms.tasks.items()
    }
    return of_ranks(list(histograms.federation.ask(asked).values()))


def of_ranks(sites: list[Ranks]) -> tuple[Floats, Floats]:
    """Compares all these sites' rows. Where a site has several predictors, the result is the mean over those."""
    firsts, values, moved = np.cumsum([0, *(site.cohort for site in sites)]), [], []
    for trial in range(len(sites[0].scores)):
        times, entries, events = np.hstack([site.outcomes[trial] for site in sites])
        scores, each = [site.scores[trial] for site in sites], []
        for at in range(max(map(len, scores))):
            each.append(pairs(Ranked(np.hstack([own[at % len(own)] for own in scores]), times, entries, events > 0)))
        concordant, comparable = np.mean(each, axis=0)
        values.append(float(ratio(concordant.sum(), comparable.sum())))
        # This is exactly what leaving the row out would change.
        moved.append(np.nan_to_num(ratio(concordant - values[-1] * comparable, comparable.sum() / 2 - comparable)))
    order = [(site, first, trial) for trial in range(len(values)) for site, first in zip(sites, firsts, strict=False)]
    patients = np.concatenate([first + site.patients[trial] for site, first, trial in order])
    contrasts = np.concatenate([site.contrasts[trial] for site, _, trial in order])
    rng = generator(0, "influence", "of all pairs")
    summing = bucketing(rng, patients, int(firsts[-1]), np.ones(len(patients)), contrasts)
    return np.array(values), drawn(rng, summing @ np.concatenate(moved))


class CountPairRanges(CountRanges):
    leaves: ClassVar = (
        "counts of its test patients in wide bands of score, and apart from those, of their events or classes in "
        "wide bands"
    )

    def within(self, site: Site) -> bool:
        return self.part == Part.TEST

    def bins(self, outcome: Outcome, scored: Scored) -> Ints:
        return searched_bins(outcome.ranked(scored))


class _OfTable(OfScores):
    edges: Array  # [trial, (scores, times), cell or band]
    centres: Array

    def within(self, site: Site) -> bool:
        cells, bands = np.moveaxis((self.edges < FINE).sum(axis=-1), 1, 0)
        return self.part == Part.TEST and cells.max() <= MOST_CELLS and bands.max() <= MOST_BANDS

    def placed(self, site: Site, scored: list[list[Scored]]) -> list[list[Placed]]:
        """Returns the rows' places, as [predictor, trial]."""
        ranked = site.schema.outcome.ranked
        return [list(map(Placed.of, map(ranked, each), self.edges, self.centres)) for each in scored]


class CountPairs(_OfTable):
    """Gives its part of the `table` [trial, 2, band, cell], and of the pairs `within_bands` [trial, 3]."""

    leaves: ClassVar = (
        f"for the C-index, counts of its test patients by up to {MOST_CELLS} bands of score and up to {MOST_BANDS} "
        "bands of time or class, each of {min_count} patients or more"
    )

    def run(self, site: Site) -> Sums:
        placed = self.placed(site, self.scored(site))
        table = np.mean([[one.table() for one in each] for each in placed], axis=0)
        within = np.mean([[one.within_bands() for one in each] for each in placed], axis=0)
        return Sums(arrays={"table": table, "within_bands": within})


class AddPairInfluence(_OfTable):
    """Gives `draws` [draw] of its patients' influence on the sum of the trials' C-indices."""

    exact: ClassVar = False
    leaves: ClassVar = "its part of how the C-index of all sites together varies by chance"

    effects: Array  # [trial, 2, band, cell]
    fixed: bool

    def run(self, site: Site) -> Sums:
        scored, rng = self.scored(site), multipliers(site, "of all pairs")
        moved = [row for each in self.placed(site, scored) for row in map(Placed.influences, each, self.effects)]
        tested = with_patients(site, self.trials, scored)
        patients, contrasts = np.concatenate([one.patients for one in tested]), contrasts_of(site, tested, self.fixed)
        summing = bucketing(rng, patients, cohort_size(site), np.ones(len(patients)), contrasts)
        return Sums(arrays={"draws": drawn(rng, summing @ np.concatenate(moved)) / len(scored)})


def tabled_c_index(histograms: Histograms, fixed: bool) -> tuple[Floats, Floats]:
    """Returns what `exact_c_index` does, nearly, from masked totals."""
    ranges, federation = histograms.ranges(CountPairRanges, 2), histograms.federation
    places = table_cells(ranges, histograms.least)._asdict()
    total = federation.total({site: task.asked_like(CountPairs, **places) for site, task in histograms.tasks.items()})
    values, effects = map(np.array, zip(*map(from_table, total["table"], total["within_bands"]), strict=True))
    tasks = {
        site: task.asked_like(AddPairInfluence, **places, effects=effects, fixed=fixed)
        for site, task in histograms.tasks.items()
    }
    return values, federation.total(tasks)["draws"]


def table_cells(ranges: Floats, least: int) -> Cells:
    """Joins the ranges [2, trial, (scores, times), bin] into cells and bands, padded to one length."""
    found = Cells(*(np.full((ranges.shape[1], 2, MOST_CELLS), unused) for unused in (FINE, FINE - 1)))
    for at, most in enumerate((MOST_CELLS, MOST_BANDS)):
        for whole, own in zip(found, cells_of(ranges[:, :, at : at + 1], least, most), strict=True):
            whole[:, at, : own.shape[-1]] = own[:, 0]
    return found
