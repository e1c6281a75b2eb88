"""Scores predictors where the rows are. Metrics, curves and counts leave; no row's score does."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from scipy.special import expit

from fedstudy.data.records import Floats, Ints, Part
from fedstudy.data.splits import Trial
from fedstudy.evaluation.bootstrap import REPLICATES, deviations, resamples, site_deviations
from fedstudy.evaluation.counts import COARSE, FINE, Counts, Marks, predicted, shared_grid
from fedstudy.evaluation.curves import curves
from fedstudy.evaluation.metrics import measure, ratio
from fedstudy.federation.site import Site
from fedstudy.federation.task import Federation, NotFiniteError, Sums, Task
from fedstudy.federation.wire import Array, Message, State
from fedstudy.models.model import Predictor, Recipe
from fedstudy.preprocess.pipeline import Inputs

# A predictor, or the name of one in the site's own store.
Held = Predictor | str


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
    confusion: Array  # [trial, Part, true class, predicted class]
    thresholds: Array  # [trial]: of two classes, the risk from which a case is predicted
    summed: State  # over trials: curves and, for a fixed test set, bootstrap deviations

    @property
    def sizes(self) -> Floats:
        return np.asarray(np.rint(self.confusion[:, Part.TEST].sum(axis=(1, 2))))

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        return cls(
            values=np.concatenate([batch.values for batch in batches]),
            confusion=np.concatenate([batch.confusion for batch in batches]),
            thresholds=np.concatenate([batch.thresholds for batch in batches]),
            summed=added(batch.summed for batch in batches),
        )


def opened(site: Site, held: Held) -> Predictor:
    return site.store.read(held, Predictor) if isinstance(held, str) else held


def logits_of(site: Site, recipe: Recipe, trials: Sequence[Trial], held: Held, part: Part) -> tuple[Floats, Inputs]:
    predictor = opened(site, held)
    inputs = recipe.pipeline(site.schema).inputs(site, predictor.preprocessing, trials, part)
    logits = predictor.logits(recipe.model, inputs.features, site.place)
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
                    summed.append(added(map(curves, counts)))
                if part == Part.TEST and self.bootstrap:
                    coarse = [Marks.of(*rows, COARSE) for rows in scored]
                    resampled.append(site_deviations(site, coarse, site.rows(self.trials[0], part).patients))
        total = {name: part / len(self.predictors) for name, part in added(summed).items()}
        total |= added(resampled)
        return Scores(
            values=defined_mean(np.array(values)),
            confusion=confusion / len(self.predictors),
            thresholds=np.mean(thresholds, axis=0),
            summed=total,
        )


class CountScores(Task[Sums]):
    """`cells` [trial, cell] on the shared grid. With `bootstrap`, one trial's `replicates` [replicate, cell] too."""

    release: ClassVar = "sum"

    arm: str
    trials: list[Trial]
    predictors: list[Held]
    part: Part
    bins: int
    bootstrap: int | None = None  # the trial's place in `trials`
    resample: bool = False  # a site whose test set is redrawn adds the same counts to every replicate

    def run(self, site: Site) -> Sums:
        each = added(self._count(site, predictor) for predictor in self.predictors)
        return Sums(arrays={name: part / len(self.predictors) for name, part in each.items()})

    def _count(self, site: Site, held: Held) -> State:
        recipe, trials = site.arm(self.arm, Recipe), self.trials
        if self.bootstrap is not None:
            one = slice(self.bootstrap, self.bootstrap + 1)
            held, trials = opened(site, held).of_trials(one), trials[one]
        scored = scored_rows(site, recipe, trials, opened(site, held), self.part)
        marks = [Marks.of(*rows, self.bins, shared=True) for rows in scored]
        sums = {"cells": np.array([trial.count().cells for trial in marks])}
        if self.bootstrap is not None and self.resample:
            blocks = resamples(site, site.rows(trials[0], self.part).patients, marks[0].cells)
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
        return Scores(values=values, confusion=confusion, thresholds=np.full(len(values), np.nan), summed=summed)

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
            }
        )
