"""Scores predictors where the rows are. Metrics, curves and counts leave; no row's score does."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import ClassVar, Self

import numpy as np

from fedstudy.arrays import Array, Floats, Ints, State, ratio
from fedstudy.cores import cached_property
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part
from fedstudy.evaluation.cohort.withholding import Withheld, withheld_at
from fedstudy.evaluation.scoring.bootstrap import site_deviations
from fedstudy.evaluation.scoring.influence import Scale, ScoredPatients, as_deviations, influence, with_patients
from fedstudy.federation.site import Site
from fedstudy.federation.task import NotFiniteError, Task
from fedstudy.federation.wire import Message
from fedstudy.models.mixed.own_intercept import with_own_intercept
from fedstudy.models.predictor import Predictor, Recipe
from fedstudy.models.survival.site_baseline import with_site_baseline
from fedstudy.outcomes.classes.class_outcome import ClassOutcome
from fedstudy.outcomes.counts import COARSE, Counts, Crowd, Scored
from fedstudy.outcomes.marks import Marks
from fedstudy.outcomes.outcome import Outcome
from fedstudy.preprocess.inputs import Inputs
from fedstudy.privacy.small_counts import any_small

# A predictor, or the name of one in the site's own store.
Held = Predictor | str


def added(states: Iterable[State]) -> State:
    total: State = {}
    for state in states:
        total |= {name: total.get(name, 0) + part for name, part in state.items()}
    return total


def defined_mean(values: Floats) -> Floats:
    """Returns the mean over the first axis, leaving out NaN."""
    return ratio(np.nansum(values, axis=0), (~np.isnan(values)).sum(axis=0))


class ByTrial(Message):
    """Results whose arrays have the trial as their first axis."""

    summed: State  # over trials: any curves, and the deviations that chance might have given the metrics

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        by_trial = (name for name in cls.model_fields if name != "summed")
        joined = {name: np.concatenate([getattr(batch, name) for batch in batches]) for name in by_trial}
        return cls(**joined, summed=added(batch.summed for batch in batches))


class Scores(ByTrial):
    """One arm's test results for one group of rows."""

    values: Array  # [trial, metric]
    confusion: Array  # [trial, Part, true class, predicted class]; NaN for a part with a count that the site hides
    sizes: Array  # [trial] test records
    flagged: Array  # [trial]: those predicted to be of the last class
    holds: Array  # [trial, class]: whether the test rows have any
    thresholds: Array  # [trial]: of two classes, the risk from which a case is predicted
    known: Array  # [trial, horizon, 3], as `Outcome.known` counts the test records
    limited: Array  # [trial]: whether the site pulled in an extreme outcome of its cohort

    @classmethod
    def of(
        cls,
        values: Floats,
        confusion: Floats,
        thresholds: Floats,
        summed: State,
        known: Floats | None = None,
        limited: bool = False,
    ) -> Self:
        tested = confusion[:, Part.TEST]
        return cls(
            values=values,
            confusion=confusion,
            sizes=np.rint(tested.sum(axis=(1, 2))),
            flagged=tested[..., -1].sum(axis=1),
            holds=tested.sum(axis=2) > 0,
            thresholds=thresholds,
            known=np.zeros((len(values), 0, 3)) if known is None else known,
            limited=np.full(len(values), limited),
            summed=summed,
        )

    @classmethod
    def empty(cls, trials: int, outcome: Outcome) -> Self:
        """Returns the scores of a model that could not be tested here."""
        nothing, strata = np.full((trials, len(outcome.metrics)), np.nan), len(outcome.strata)
        known = np.zeros((trials, len(outcome.measured_at), 3))
        return cls.of(nothing, np.zeros((trials, len(Part), strata, strata)), nothing[:, 0], {}, known)


def opened(site: Site, held: Held) -> Predictor:
    return site.store.read(held, Predictor) if isinstance(held, str) else held


def logits_of(site: Site, recipe: Recipe, trials: Sequence[Trial], held: Held, part: Part) -> tuple[Floats, Inputs]:
    predictor = opened(site, held)
    inputs = recipe.pipeline(site.schema).inputs(site, predictor.preprocessing, trials, part)
    logits = predictor.logits(recipe.model, inputs, site.place)
    if not np.isfinite(logits).all():
        raise NotFiniteError
    return logits, inputs


def by_trial(logits: Floats, inputs: Inputs, bars: Floats, risks: Floats | None = None) -> list[Scored]:
    """Returns each trial's scored rows, without the padding."""

    def own(array: Floats | None, at: int) -> Floats | None:
        return None if array is None else array[at, : inputs.sizes[at]]

    return [
        Scored(logits[at, :size], inputs.labels[at, :size], bars[at], own(inputs.values, at), own(risks, at))
        for at, size in enumerate(inputs.sizes)
    ]


def as_used_at(site: Site, recipe: Recipe, trials: Sequence[Trial], predictor: Predictor) -> Predictor:
    """Gives the predictor the site's own intercept, and its own baseline if risks are wanted, where it has them."""
    predictor = with_own_intercept(site, recipe, trials, predictor)
    return with_site_baseline(site, recipe, trials, predictor) if site.schema.outcome.measured_at else predictor


def risks_of(outcome: Outcome, predictor: Predictor, logits: Floats) -> Floats | None:
    """Returns the event's risks [trial, row, horizon], if the outcome has horizons."""
    return predictor.incidence(logits, outcome.measured_at)[..., -1] if outcome.measured_at else None


def shown_values(site: Site, values: Floats | None) -> Floats | None:
    """Returns the outcomes that a site's test results are of. A real site pulls in extreme ones."""
    cohort = site.cohort.records.values
    if values is None or cohort is None or site.limits.min_count == 1:
        return values
    return site.schema.outcome.limited(values, cohort, site.limits.min_count)


def is_limited(site: Site) -> bool:
    values = site.cohort.records.values
    return values is not None and bool(np.any(values != shown_values(site, values)))


def scored_rows(site: Site, recipe: Recipe, trials: Sequence[Trial], predictor: Predictor, part: Part) -> list[Scored]:
    return _scored_as_used(site, recipe, trials, as_used_at(site, recipe, trials, predictor), part)


def _scored_as_used(site: Site, recipe: Recipe, trials: Sequence[Trial], used: Predictor, part: Part) -> list[Scored]:
    logits, inputs = logits_of(site, recipe, trials, used, part)
    each = by_trial(logits, inputs, used.bars(recipe.threshold), risks_of(site.schema.outcome, used, logits))
    return [one._replace(values=shown_values(site, one.values)) for one in each] if part == Part.TEST else each


def crowd_of(outcome: Outcome, patients: Ints, least: int) -> Crowd:
    return Crowd(patients, max(least, len(np.unique(patients)) // outcome.most_cells))


@dataclass(frozen=True)
class Scoring:
    """Scores a site's rows with some predictors, and keeps the result for each figure that needs it."""

    site: Site
    arm: str
    trials: Sequence[Trial]
    predictors: Sequence[Held]

    @cached_property
    def outcome(self) -> Outcome:
        return self.site.schema.outcome

    @cached_property
    def parts(self) -> list[list[list[Scored]]]:
        """The scored rows, as [Part, predictor, trial]."""
        recipe, each = self.site.arm(self.arm, Recipe), [opened(self.site, held) for held in self.predictors]
        each = [as_used_at(self.site, recipe, self.trials, one) for one in each]
        tested = [_scored_as_used(self.site, recipe, self.trials, one, Part.TEST) for one in each]

        def scored(part: Part) -> list[list[Scored]]:
            if any(len(self.site.rows(trial, part)) for trial in self.trials):
                return [_scored_as_used(self.site, recipe, self.trials, one, part) for one in each]
            return [[rows.take(rows.labels[:0]) for rows in own] for own in tested]

        return [tested if part == Part.TEST else scored(part) for part in Part]

    @cached_property
    def counts(self) -> list[list[Counts]]:
        """The counts of the test rows, as [predictor, trial]."""
        each = [Marks.of(self.outcome, one.scored, entries=one.entries).count() for one in self.tested]
        return [each[first : first + len(self.trials)] for first in range(0, len(each), len(self.trials))]

    @property
    def values(self) -> Floats:
        """The metrics, as [trial, metric]. With several predictors, they are the mean of their results."""
        values = self.outcome.measure_each(list(chain(*self.counts)))
        return defined_mean(values.reshape(len(self.counts), len(self.trials), -1))

    @cached_property
    def tested(self) -> list[ScoredPatients]:
        each = with_patients(self.site, self.trials, self.parts[Part.TEST])
        return [one._replace(entries=self.outcome.entries(one.scored)) for one in each]

    @cached_property
    def scale(self) -> Scale:
        """Each model's scale is taken from all rows, since those are the same in every trial."""
        models = zip(*(chain(*part) for part in self.parts), strict=True)
        return Scale.of_rows(self.outcome, map(Scored.join, models))

    def deviations(self, fixed: bool, tested: Sequence[ScoredPatients] | None = None) -> State:
        """Returns how chance might move the metrics of the `tested` rows, which may be the same in every trial."""
        tested = tested or self.tested
        held = [one for one in tested if len(one.patients)]
        if not held:
            return {}
        if fixed and self.outcome.bootstraps:
            marks = [Marks.of(self.outcome, one.scored, COARSE) for one in held]
            return site_deviations(self.site, marks, held[0].patients, len(self.predictors))
        return as_deviations(influence(self.site, tested, self.scale, "own", fixed=fixed), len(held))


class Score(Task[Scores]):
    """Tests predictors at a site. With several, it gives the mean of their results."""

    release: ClassVar = "summary"
    leaves: ClassVar = (
        "a model's threshold and the number of test records; with enough patients also its metrics, confusion "
        "matrices and curves, and how the metrics vary by chance"
    )

    arm: str
    trials: list[Trial]
    predictors: list[Held]
    bootstrap: bool  # whether the test rows are the same in every trial
    # What the site said of all the study's trials, of which these may be a few.
    withheld: Withheld = Withheld.NOTHING
    covering: bool = False  # whether it hides its classes for another site's sake

    def held(self, reply: Scores) -> str:
        tested = "a model's threshold and the number of test records"
        if np.isnan(reply.values).all():
            return f"{tested}, but no result"
        return f"{tested}, with its metrics, confusion matrices and curves, and how the metrics vary by chance"

    def run(self, site: Site) -> Scores:
        withheld = max(self.withheld, withheld_at(site, self.trials, self.covering))
        thresholds = self._thresholds(site, hiding=self.covering or withheld == Withheld.RESULTS)
        if withheld == Withheld.RESULTS:
            nothing = Scores.empty(len(self.trials), site.schema.outcome)
            sizes = np.array([len(site.rows(trial, Part.TEST)) for trial in self.trials], dtype=np.float64)
            shown = {"sizes": sizes, "thresholds": thresholds}
            return nothing.model_copy(update=shown | {"confusion": nothing.confusion * np.nan})
        scoring = Scoring(site, self.arm, self.trials, self.predictors)
        values, confusion, summed = self._scored(scoring)
        if withheld == Withheld.RISKS:
            telling = np.array([metric.needs_risks for metric in site.schema.outcome.metrics.values()])
            values = np.where(telling, np.nan, values)
            summed |= {name: part * ~telling for name, part in summed.items() if name.startswith("deviations")}
        if site.limits.min_count > 1:
            # The test rows' matrix follows from the metrics, so it is shown with them.
            cautious = site.limits.for_records(site.cohort.records.patients)
            for part in (Part.TRAIN, Part.VALIDATION):
                if confusion[:, part].any() and (self.covering or any_small(confusion[:, part], cautious)):
                    confusion[:, part] = np.nan
        known = np.mean([list(map(scoring.outcome.known, each)) for each in scoring.counts], axis=0)
        return Scores.of(values, confusion, thresholds, summed, known, is_limited(site))

    def _thresholds(self, site: Site, hiding: bool) -> Floats:
        """Returns the risk from which a case is called. After balancing, it would show a site's own share of cases."""
        recipe, outcome = site.arm(self.arm, Recipe), site.schema.outcome
        if not isinstance(outcome, ClassOutcome):
            return np.full(len(self.trials), np.nan)
        bars = [opened(site, held).bars(recipe.threshold) for held in self.predictors]
        thresholds: Floats = np.mean([outcome.threshold(own) for own in bars], axis=0)
        telling = recipe.training.balance and any(isinstance(held, str) for held in self.predictors)
        return thresholds * np.nan if hiding and telling else thresholds

    def _scored(self, scoring: Scoring) -> tuple[Floats, Floats, State]:
        site, outcome, strata = scoring.site, scoring.outcome, len(scoring.outcome.strata)
        confusion = np.zeros((len(self.trials), len(Part), strata, strata))
        confusion[:, Part.TEST] = np.sum([[one.confusion for one in each] for each in scoring.counts], axis=0)
        if isinstance(outcome, ClassOutcome):
            for part in (Part.TRAIN, Part.VALIDATION):
                for at, rows in chain(*map(enumerate, scoring.parts[part])):
                    cells = rows.labels * strata + outcome.called(rows.logits, rows.bars)
                    confusion[at, part] += np.bincount(cells, minlength=strata**2).reshape(strata, strata)
        each = zip(scoring.parts[Part.TEST], scoring.counts, strict=True)
        summed = added(outcome.curve_sums(trial) for own in each for trial in self._for_curves(site, *own))
        total = {name: part / len(self.predictors) for name, part in summed.items()}
        return scoring.values, confusion / len(self.predictors), total | scoring.deviations(self.bootstrap)

    def _for_curves(self, site: Site, scored: list[Scored], exact: list[Counts]) -> list[Counts]:
        if site.limits.min_count == 1:
            return exact
        outcome, least = site.schema.outcome, site.limits.min_count
        crowds = (crowd_of(outcome, site.rows(trial, Part.TEST).patients, least) for trial in self.trials)
        merged = (Marks.of(outcome, rows, crowd=crowd).count() for rows, crowd in zip(scored, crowds, strict=True))
        return [outcome.blurred(counts, site.cohort.records.values, least) for counts in merged]
