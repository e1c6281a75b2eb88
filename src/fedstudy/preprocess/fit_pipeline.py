"""Fits a pipeline's steps in order, at one site or across many, and holds the tasks that sites answer for it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Ints, State, pick, stack
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part, Rows
from fedstudy.federation.site import Site
from fedstudy.federation.task import Federation, Sums, Task
from fedstudy.federation.trips.strands import together
from fedstudy.preprocess.fitted import Balancing
from fedstudy.preprocess.pipeline import Pipeline, Preprocessed, digest
from fedstudy.preprocess.screening import PatientCounts
from fedstudy.preprocess.step import Step, Total
from fedstudy.preprocess.steps.bisection import Search, settled

# Returns the total of the sites' replies to a task.
TaskTotal = Callable[[Task[Sums]], State]


def fit_across(
    pipeline: Pipeline, federation: Federation, sites: Iterable[str], arm: str, trials: Sequence[Trial]
) -> State:
    return _fit(pipeline, lambda task: federation.total(dict.fromkeys(sites, task)), arm, list(trials), federation)


def fit_at(pipeline: Pipeline, site: Site, arm: str, trials: Sequence[Trial]) -> State:
    """Fits the pipeline to one site's rows. Nothing leaves the site."""
    return _fit(pipeline, lambda task: task.run(site).alone(), arm, list(trials))


def imputed_at(pipeline: Pipeline, site: Site, arm: str, trials: Sequence[Trial], fitted: State) -> State:
    """Returns a shared preprocessing with imputation models of this site's own. Nothing leaves the site.

    Shared ones would pull the sites' own estimates together, so that their spread said too little of their errors.
    """
    if not (step := pipeline.imputation):
        return fitted
    place = len(pipeline.steps()) - 1

    def summed(state: State) -> State:
        return Summarise(arm=arm, trials=list(trials), step=place, fitted=state).run(site).alone()

    return step.fit(step.unfitted(fitted), summed)


def with_own_shares(pipeline: Pipeline, site: Site, arm: str, trials: Sequence[Trial], fitted: State) -> State:
    """Returns another site's fitted preprocessing, with the prior correction that this site's rows need."""
    if not pipeline.balance:
        return fitted
    counts = CountClasses(arm=arm, trials=list(trials)).run(site).alone()
    own = _balancing(counts, pipeline.balance.prior_correction)
    for at in np.flatnonzero(~own.trained.any(axis=1)):
        # A site that sits out uses the model as it came.
        given = Balancing.of(fitted)
        own.shift[at], own.trained[at] = given.shift[at], given.trained[at]
    return fitted | own.arrays()


def count_patients(total: TaskTotal, arm: str, trials: Sequence[Trial]) -> list[PatientCounts]:
    """Counts, for each trial, the patients whose rows the model would learn from."""
    sums, found = total(CountPatients(arm=arm, trials=list(trials))), []
    for own in (pick(sums, at) for at in range(len(trials))):
        stage = "balanced " if own.get("balanced patients") else "curated "
        found.append(PatientCounts.of({name.removeprefix(stage): part for name, part in own.items()}))
    return found


def _fit(
    pipeline: Pipeline, total: TaskTotal, arm: str, trials: list[Trial], federation: Federation | None = None
) -> State:
    def summed(step: int, fitted: State) -> State:
        return total(Summarise(arm=arm, trials=trials, step=step, fitted=fitted))

    fitted = stack([pipeline.unfitted()] * len(trials))
    if screening := pipeline.screening:
        fitted |= stack([screening.decided(counts) for counts in count_patients(total, arm, trials)])
    steps, inputs = list(enumerate(pipeline.steps())), 0 if pipeline.given else len(pipeline.input_steps())
    early = {at: step for at, step in steps if step.is_independent or at == 0 < inputs}
    works = [partial(_added_by, step, fitted, partial(summed, at)) for at, step in early.items()]
    added = dict(zip(early, together(federation, works), strict=True))

    def after(fitted: State, at: int, step: Step) -> State:
        return fitted | added[at] if at in added else step.fit(fitted, partial(summed, at))

    for at, step in steps[:inputs]:
        fitted = after(fitted, at, step)
    if not pipeline.given:
        fitted = stack([pipeline.finished(pick(fitted, trial)) for trial in range(len(trials))])
    if pipeline.balance:
        fitted |= _balancing(total(CountClasses(arm=arm, trials=trials)), pipeline.balance.prior_correction).arrays()
    for at, step in steps[inputs:]:
        fitted = after(fitted, at, step)
    return fitted


def _added_by(step: Step, fitted: State, total: Total) -> State:
    """Returns only the arrays that the step adds or changes."""
    each = step.fit(fitted, total).items()
    return {name: own for name, own in each if name not in fitted or not np.array_equal(own, fitted[name], True)}


def _balancing(counts: State, corrects: bool) -> Balancing:
    possible = counts["balanced"].sum(axis=1) > 0
    trained = np.where(possible[:, None], counts["balanced"], counts["true"])
    shift = np.log(np.divide(counts["true"], trained, out=np.ones_like(trained), where=trained > 0))
    return Balancing(possible, trained, shift * corrects)


class _PipelineTask(Task[Sums]):
    release: ClassVar = "sum"

    arm: str
    trials: list[Trial]

    def pipeline(self, site: Site) -> Pipeline:
        return site.arm(self.arm, Preprocessed).pipeline(site.schema)


class CountPatients(_PipelineTask):
    leaves: ClassVar = (
        "counts of its patients by class and level, which decide what is too rare to sum and are not kept"
    )
    before_run: ClassVar = True
    exact: ClassVar = True

    def within(self, site: Site) -> bool:
        return self.pipeline(site).screening is not None

    def run(self, site: Site) -> Sums:
        pipeline = self.pipeline(site)
        screening, row_filter = pipeline.screening, pipeline.row_filter(site)
        assert screening
        stages = {"curated ": map(screening.counts, row_filter.curated(self.trials))}
        stages["validation_"] = map(screening.strata, (site.rows(trial, Part.VALIDATION) for trial in self.trials))
        # SMOTE keeps every patient, and the rows that it makes would only flatter the counts.
        if pipeline.balance and pipeline.balance.method != "smote":
            stages["balanced "] = map(screening.counts, (rows for rows, _ in row_filter.balanced(self.trials)))
        return Sums(
            arrays={stage + name: part for stage, each in stages.items() for name, part in stack([*each]).items()}
        )


class Summarise(_PipelineTask):
    """Asks for one pass of one step."""

    leaves: ClassVar = "counts and sums over its patients, from which gaps are filled and inputs are coded and scaled"

    step: int
    fitted: State

    def within(self, site: Site) -> bool:
        return 0 <= self.step < len(self.pipeline(site).steps())

    def run(self, site: Site) -> Sums:
        pipeline = self.pipeline(site)
        step, states = pipeline.steps()[self.step], [pick(self.fitted, at) for at in range(len(self.trials))]

        def screened() -> Iterator[tuple[State, Rows]]:
            screening, each = pipeline.screening, pipeline.row_filter(site).curated
            if step.of_learnt_rows:
                each = partial(pipeline.chosen_rows, site, self.fitted)
            for state, rows in zip(states, each(self.trials), strict=True):
                yield state, pipeline.shown_to(step, screening.rows(state, rows) if screening else rows)

        # A search makes many passes over the same sorted values. The next step frees them.
        if isinstance(step, Search):
            key = (self.arm, self.step, tuple(self.trials), digest(settled(self.fitted)))
            ordered = site.remember("ordered", key, lambda: [step.ordered(*trial) for trial in screened()])
            return Sums(arrays=stack([step.counted(*trial) for trial in zip(states, ordered, strict=True)]))
        site.remember("ordered", None, list)
        each = zip(self.trials, screened(), strict=True)
        return Sums(arrays=stack([step.at(site, trial).summarise(*own) for trial, own in each]))


class CountClasses(_PipelineTask):
    """Counts the training rows [trial, stratum], before and after balancing."""

    leaves: ClassVar = "counts of its training records by class, before and after balancing"
    exact: ClassVar = True

    def within(self, site: Site) -> bool:
        return self.pipeline(site).balance is not None

    def run(self, site: Site) -> Sums:
        row_filter, strata = self.pipeline(site).row_filter(site), len(site.schema.outcome.strata)

        def counted(each: Iterable[Rows]) -> Ints:
            return np.array([np.bincount(rows.labels, minlength=strata) for rows in each])

        balanced = (rows for rows, _ in row_filter.balanced(self.trials))
        return Sums(arrays={"true": counted(row_filter.curated(self.trials)), "balanced": counted(balanced)})
