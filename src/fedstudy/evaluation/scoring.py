"""Scores predictors where the rows are. Metrics, curves and counts leave; no row's score does."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from scipy.special import expit

from fedstudy.data.records import Floats, Ints, Part
from fedstudy.data.splits import Trial
from fedstudy.evaluation.bootstrap import REPLICATES, deviations, resamples, site_deviations
from fedstudy.evaluation.counts import COARSE, FINE, Counts, Crowd, Marks, predicted, shared_grid
from fedstudy.evaluation.curves import curves
from fedstudy.evaluation.metrics import METRICS, measure, ratio
from fedstudy.federation.site import Site
from fedstudy.federation.task import Federation, NotFiniteError, Release, Sums, Task
from fedstudy.federation.wire import Array, Message, State
from fedstudy.models.model import Predictor, Recipe
from fedstudy.preprocess.pipeline import Inputs

# A predictor, or the name of one in the site's own store.
Held = Predictor | str
# Patients to a bin, where a histogram chooses a model or threshold. Simulated and masked ones are merged too, so that
# the choice is the same as at real sites with the default min_count.
CROWD_FOR_CHOICE = 5


def added(states: Iterable[State]) -> State:
    total: State = {}
    for state in states:
        total |= {name: total.get(name, 0) + part for name, part in state.items()}
    return total


def defined_mean(values: Floats) -> Floats:
    """Over the first axis, of what is not NaN."""
    return ratio(np.nansum(values, axis=0), (~np.isnan(values)).sum(axis=0))


class Scores(Message):
    """One arm's test results for one group of rows."""

    values: Array  # [trial, metric]
    confusion: Array  # [trial, Part, true class, predicted class]; NaN for a part with a count that the site hides
    sizes: Array  # [trial] test records
    flagged: Array  # [trial]: those predicted to be of the last class
    holds: Array  # [trial, class]: whether the test rows have any
    thresholds: Array  # [trial]: of two classes, the risk from which a case is predicted
    summed: State  # over trials: curves and, for a fixed test set, bootstrap deviations

    @classmethod
    def of(cls, values: Floats, confusion: Floats, thresholds: Floats, summed: State) -> Self:
        tested = confusion[:, Part.TEST]
        return cls(
            values=values,
            confusion=confusion,
            sizes=np.rint(tested.sum(axis=(1, 2))),
            flagged=tested[..., -1].sum(axis=1),
            holds=tested.sum(axis=2) > 0,
            thresholds=thresholds,
            summed=summed,
        )

    @classmethod
    def empty(cls, trials: int, classes: int) -> Self:
        """Of a model that could not be scored here."""
        nothing = np.full((trials, len(METRICS)), np.nan)
        return cls.of(nothing, np.zeros((trials, len(Part), classes, classes)), nothing[:, 0], {})

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        by_trial = (name for name in cls.model_fields if name != "summed")
        joined = {name: np.concatenate([getattr(batch, name) for batch in batches]) for name in by_trial}
        return cls(**joined, summed=added(batch.summed for batch in batches))


def opened(site: Site, held: Held) -> Predictor:
    return site.store.read(held, Predictor) if isinstance(held, str) else held


def logits_of(site: Site, recipe: Recipe, trials: Sequence[Trial], held: Held, part: Part) -> tuple[Floats, Inputs]:
    predictor = opened(site, held)
    inputs = recipe.pipeline(site.schema).inputs(site, predictor.preprocessing, trials, part)
    logits = predictor.logits(recipe.model, inputs, site.place)
    if not np.isfinite(logits).all():
        raise NotFiniteError
    return logits, inputs


def by_trial(logits: Floats, inputs: Inputs, bars: Floats) -> list[tuple[Floats, Ints, Floats]]:
    """Each trial's logits, labels and bars, without the padding."""
    return [(logits[at, :size], inputs.labels[at, :size], bars[at]) for at, size in enumerate(inputs.sizes)]


def scored_rows(
    site: Site, recipe: Recipe, trials: Sequence[Trial], predictor: Predictor, part: Part
) -> list[tuple[Floats, Ints, Floats]]:
    return by_trial(*logits_of(site, recipe, trials, predictor, part), predictor.bars(recipe.threshold))


class Score(Task[Scores]):
    """With several predictors, gives the mean of their results."""

    release: ClassVar = "summary"

    arm: str
    trials: list[Trial]
    predictors: list[Held]
    bootstrap: bool

    def run(self, site: Site) -> Scores:
        recipe, classes = site.arm(self.arm, Recipe), len(site.schema.classes)
        confusion = np.zeros((len(self.trials), len(Part), classes, classes))
        values, summed, resampled, thresholds = [], [], [], []
        for predictor in (opened(site, held) for held in self.predictors):
            thresholds.append(expit(np.diff(predictor.bars(recipe.threshold))[:, -1]))
            for part in Part:
                scored = scored_rows(site, recipe, self.trials, predictor, part)
                for at, (logits, labels, bars) in enumerate(scored):
                    np.add.at(confusion[at, part], (labels, predicted(logits, bars)), 1)
                if part == Part.TEST:
                    counts = [Marks.of(*rows).count() for rows in scored]
                    values.append([measure(trial) for trial in counts])
                    summed.append(added(map(curves, self._for_curves(site, scored, counts))))
                if part == Part.TEST and self.bootstrap:
                    coarse = [Marks.of(*rows, COARSE) for rows in scored]
                    resampled.append(site_deviations(site, coarse, site.rows(self.trials[0], part).patients))
        total = {name: part / len(self.predictors) for name, part in added(summed).items()}
        total |= added(resampled)
        confusion /= len(self.predictors)
        scores = Scores.of(defined_mean(np.array(values)), confusion, np.mean(thresholds, axis=0), total)
        if site.limits.min_count == 1:
            return scores
        least = site.limits.for_records(site.cohort.records.patients).min_count
        small = np.asarray(((confusion > 0) & (confusion < least)).any(axis=(0, 2, 3)))
        return scores.model_copy(update={"confusion": np.where(small[:, None, None], np.nan, confusion)})

    def _for_curves(self, site: Site, scored: list[tuple[Floats, Ints, Floats]], exact: list[Counts]) -> list[Counts]:
        if site.limits.min_count == 1:
            return exact
        crowds = (Crowd(site.rows(trial, Part.TEST).patients, site.limits.min_count) for trial in self.trials)
        return [Marks.of(*rows, crowd=crowd).count() for rows, crowd in zip(scored, crowds, strict=True)]


class CountScores(Task[Sums]):
    """`cells` [trial, cell] on the shared grid. With `bootstrap`, one trial's `replicates` [replicate, cell] too."""

    release: ClassVar[Release] = "sum"

    arm: str
    trials: list[Trial]
    predictors: list[Held]
    part: Part
    bins: int
    bootstrap: int | None = None  # the trial's place in `trials`
    resample: bool = False  # a site whose test set is redrawn adds the same counts to every replicate

    def within(self, site: Site) -> bool:
        return self.bins in (0, COARSE, FINE)

    @property
    def unmasked(self) -> Release:
        return "summary" if self.part == Part.TEST else "sum"

    def run(self, site: Site) -> Sums:
        return self.counted(site, self._crowd)

    def in_clear(self, site: Site) -> Sums:
        return self.counted(site, max(self._crowd, site.limits.min_count))

    @property
    def _crowd(self) -> int:
        return 1 if self.part == Part.TEST else CROWD_FOR_CHOICE

    def counted(self, site: Site, crowd: int) -> Sums:
        """With at least `crowd` patients to a bin."""
        each = added(self._count(site, predictor, crowd) for predictor in self.predictors)
        return Sums(arrays={name: part / len(self.predictors) for name, part in each.items()})

    def _count(self, site: Site, held: Held, crowd: int) -> State:
        recipe, trials = site.arm(self.arm, Recipe), self.trials
        if self.bootstrap is not None:
            one = slice(self.bootstrap, self.bootstrap + 1)
            held, trials = opened(site, held).of_trials(one), trials[one]
        scored = scored_rows(site, recipe, trials, opened(site, held), self.part)
        crowds = (Crowd(site.rows(trial, self.part).patients, crowd) if crowd > 1 else None for trial in trials)
        marks = [Marks.of(*rows, self.bins, True, one) for rows, one in zip(scored, crowds, strict=True)]
        if self.bootstrap is not None and crowd > 1:
            # Many replicates of exact errors could be solved for a patient who is alone in a cell.
            marks = [one.with_errors_of_bins() for one in marks]
        sums = {"cells": np.array([trial.count().cells for trial in marks])}
        if self.bootstrap is not None and self.resample:
            blocks = resamples(site, site.rows(trials[0], self.part).patients, marks[0].cells, "of all sites")
            sums["replicates"] = np.concatenate([marks[0].recount(repeats).cells for _, repeats in blocks])
        elif self.bootstrap is not None:
            sums["replicates"] = np.repeat(sums["cells"], REPLICATES, axis=0)
        return sums


@dataclass(frozen=True)
class Testing:
    """The coordinator's half: one arm's predictors for a batch of trials, at every site that it serves."""

    federation: Federation
    arm: str
    trials: Mapping[str, list[Trial]]  # by site; they differ only in which site is left out
    classes: int
    predictors: Mapping[str, list[Held]]
    fixed: set[str]  # the sites whose test rows are the same in every trial
    tested: set[str]

    def by_site(self) -> dict[str, Scores]:
        return self.federation.ask(
            {
                site: Score(arm=self.arm, trials=self.trials[site], predictors=held, bootstrap=site in self.fixed)
                for site, held in self.predictors.items()
                if held
            }
        )

    def overall(self, by_site: Mapping[str, Scores]) -> Scores:
        """Every test record as one group."""
        confusion = np.sum([scores.confusion for scores in by_site.values()], axis=0)
        if len(self.tested) == 1:
            # That site's exact figures are better than binned ones.
            return by_site[min(self.tested)].model_copy(update={"confusion": confusion})
        counts = [self._counts(cells, FINE) for cells in self._total(FINE)["cells"]]
        summed = added(map(curves, counts))
        if self.fixed:
            totals = (self._total(COARSE, trial) for trial in range(len(counts)))
            summed |= added(
                deviations(self._counts(total["replicates"], COARSE), self._counts(total["cells"][0], COARSE))
                for total in totals
            )
        values = np.array([measure(trial) for trial in counts])
        confusion[:, Part.TEST] = [trial.confusion for trial in counts]
        return Scores.of(values, confusion, np.full(len(values), np.nan), summed)

    def _counts(self, cells: Floats, bins: int) -> Counts:
        return Counts(cells, self.classes, shared_grid(self.classes, bins))

    def _total(self, bins: int, bootstrap: int | None = None) -> State:
        return self.federation.total(
            {
                site: CountScores(
                    arm=self.arm,
                    trials=self.trials[site],
                    predictors=held,
                    part=Part.TEST,
                    bins=bins,
                    bootstrap=bootstrap,
                    resample=site in self.fixed,
                )
                for site, held in self.predictors.items()
                # The others' zeros would only make a masked sum look wider than it is.
                if site in self.tested
            }
        )
