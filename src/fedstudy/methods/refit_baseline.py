"""Fits a trained model's baseline hazard to the training rows, whatever the model and the method."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Array, Floats, State, stack
from fedstudy.data.cohort.splits import Trial
from fedstudy.federation.site import Site
from fedstudy.federation.task import NotFiniteError, Sums, Task
from fedstudy.federation.wire import Message
from fedstudy.methods.method import POOL, Arm, Fitted, Run
from fedstudy.models.losses.periods import learnt_baseline
from fedstudy.models.mixed.own_intercept import with_own_intercept
from fedstudy.models.predictor import Predictor
from fedstudy.outcomes.outcome import Outcome
from fedstudy.outcomes.survival.survival_outcome import SurvivalOutcome
from fedstudy.preprocess.follow_up.baseline_hazard import MOST_LOGIT, Baseline, HazardSums, baselines
from fedstudy.preprocess.follow_up.grid_search import GridSearch
from fedstudy.preprocess.follow_up.time_grid import TimeGrid
from fedstudy.preprocess.inputs import Inputs
from fedstudy.preprocess.pipeline import digest

# Relative hazards are rounded to multiples of this. A sum with all its digits could be matched to its patients' inputs.
_UNIT = 2.0**-10


def with_baselines(run: Run, fitted: Fitted) -> Fitted:
    """Gives each predictor of survival its baseline: from totals if it is shared, and otherwise inside its site."""
    outcome, arm, predictor = run.schema.outcome, run.arm, fitted.shared
    if not (isinstance(outcome, SurvivalOutcome) and arm.method.trains):
        return fitted
    tasks = {site: FitOwnBaseline(arm=arm.name, trials=run.trials, name=name) for site, name in fitted.own.items()}
    fitted = fitted.model_copy(update={"own": {site: own.name for site, own in run.federation.ask(tasks).items()}})
    if predictor is None:
        return fitted

    def total(task: SumHazards) -> State:
        if run.pool and arm.method.is_pooled:
            return run.pool.total({POOL: task})
        return run.federation.total(dict.fromkeys(run.sites, task))

    sent = predictor.for_scoring(arm, run.schema).model_copy(update={"preprocessing": predictor.preprocessing})
    sent = predictor if arm.dp else sent  # then nothing is sent, and the baseline is among the weights
    return fitted.model_copy(update={"shared": predictor.with_baseline(_fitted(outcome, arm, run.trials, sent, total))})


def refits_baseline(outcome: Outcome, arm: Arm) -> bool:
    """Whether sites add to totals for the arm's baseline. Under differential privacy they cannot."""
    return isinstance(outcome, SurvivalOutcome) and not arm.dp


class SumHazards(Task[Sums]):
    """Sums the training rows' logits, and once it is told their mean, their relative hazards on the grid."""

    release: ClassVar = "sum"
    leaves: ClassVar = (
        "for the baseline hazard, counts of events and sums of rounded relative hazards, in steps of time that each "
        "hold {min_count} patients of all the sites"
    )

    arm: str
    trials: list[Trial]
    predictor: Predictor
    centres: Array | None = None  # [trial, cause]

    def within(self, site: Site) -> bool:
        return refits_baseline(site.schema.outcome, site.arm(self.arm, Arm))

    def run(self, site: Site) -> Sums:
        arm, predictor, sums = site.arm(self.arm, Arm), self.predictor, []
        inputs = arm.pipeline(site.schema).training_inputs(site, predictor.preprocessing, self.trials, cross_fit=False)
        logits = self._logits(site, arm, inputs)
        if self.centres is None:
            return Sums(arrays={"logits": (logits * inputs.present[..., None]).sum(axis=1), "rows": inputs.sizes})
        assert inputs.values is not None and inputs.patients is not None
        for at, grid in enumerate(TimeGrid.of(predictor.preprocessing).trials()):
            size = inputs.sizes[at]
            relative = np.exp(np.clip(logits[at, :size] - self.centres[at], -MOST_LOGIT, MOST_LOGIT))
            if arm.rules.min_count > 1:
                relative = np.maximum(np.rint(relative / _UNIT), 1) * _UNIT
            labels, values, patients = inputs.labels[at, :size], inputs.values[at, :size], inputs.patients[at, :size]
            sums.append(HazardSums.on(grid, labels, values, relative, patients).arrays())
        return Sums(arrays=stack(sums))

    def _logits(self, site: Site, arm: Arm, inputs: Inputs) -> Floats:
        """Keeps them for the second pass, since images take long to score."""
        predictor = with_own_intercept(site, arm, self.trials, self.predictor)
        parts = map(digest, [predictor.preprocessing, predictor.weights, predictor.votes, *predictor.copies])
        key = (self.arm, tuple(self.trials), *parts)
        logits = site.remember("hazards", key, lambda: predictor.logits(arm.model, inputs, site.place))
        if not np.isfinite(logits).all():
            raise NotFiniteError
        return logits


class Refitted(Message):
    name: str  # of the predictor that now has its baseline


class FitOwnBaseline(Task[Refitted]):
    """Fits the baseline of a site's own model, from the site's own rows."""

    release: ClassVar = "summary"
    leaves: ClassVar = "word that its own model has been given a baseline hazard"

    arm: str
    trials: list[Trial]
    name: str

    def run(self, site: Site) -> Refitted:
        outcome, name = site.schema.outcome, f"{self.name}, with a baseline"
        assert isinstance(outcome, SurvivalOutcome), "it is a duty only in a study of survival"
        predictor, arm = site.store.read(self.name, Predictor), site.arm(self.arm, Arm)
        others_grid = (arm.method.passes_models or arm.method.personalises) and not arm.dp
        own = self._on_own_grid(site, outcome, arm, predictor) if others_grid else predictor
        baseline = _fitted(outcome, arm, self.trials, own, lambda task: task.run(site).alone())
        # A site that sat out uses a transferred model as it came.
        each = zip(baseline.trials(), predictor.baseline.trials(), strict=True)
        baseline = Baseline.padded([fitted if fitted.hazards.any() else given for fitted, given in each])
        site.store.add(name, predictor.with_baseline(baseline))
        return Refitted(name=name)

    def _on_own_grid(self, site: Site, outcome: SurvivalOutcome, arm: Arm, predictor: Predictor) -> Predictor:
        """A model that came from another site has that site's grid, in whose groups this site may have few patients."""
        rows = arm.pipeline(site.schema).training_rows(site, predictor.preprocessing, self.trials)
        grid = GridSearch(arm.rules.min_count, outcome).alone(list(rows))
        return predictor.model_copy(update={"preprocessing": predictor.preprocessing | grid.arrays()})


def _fitted(
    outcome: SurvivalOutcome, arm: Arm, trials: list[Trial], predictor: Predictor, total: Callable[[SumHazards], State]
) -> Baseline:
    if arm.dp:
        return learnt_baseline(predictor.preprocessing, predictor.weights)
    task = SumHazards(arm=arm.name, trials=trials, predictor=predictor)
    first = total(task)
    centres = np.rint(first["logits"] / np.maximum(first["rows"], 1)[:, None])
    sums = HazardSums.of(total(task.model_copy(update={"centres": centres})))
    found = baselines(outcome, TimeGrid.of(predictor.preprocessing), sums, rounded=arm.rules.min_count > 1)
    return replace(found, hazards=found.hazards * np.exp(-centres.clip(-600, 600))[..., None])
