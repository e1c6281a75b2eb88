"""Fits a `SummedModel` by passes over the training rows, across sites or at one."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Floats, Mask, State, pick, stack
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Rows
from fedstudy.federation.site import Site
from fedstudy.federation.task import Release, Sums, Task
from fedstudy.federation.wire import Message
from fedstudy.methods.method import Arm, Run, during
from fedstudy.models.predictor import Predictor, Recipe
from fedstudy.models.summed import SummedModel, TrainingRows
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.step import trials_in


def _model_of(recipe: Recipe) -> SummedModel:
    assert isinstance(recipe.model, SummedModel), "the study check refuses any other model"
    return recipe.model


class SumRows(Task[Sums]):
    """Makes one pass over the training rows, for the trials that are not done."""

    release: ClassVar[Release] = "sum"
    leaves: ClassVar = "sums over its patients for fitting the model"
    needs: ClassVar = SummedModel

    arm: str
    trials: list[Trial]
    predictor: Predictor
    cross_fit: bool = True

    def run(self, site: Site) -> Sums:
        return self.summed(site, leaving=True)

    def summed(self, site: Site, leaving: bool) -> Sums:
        """Returns the sums. Those that are not `leaving` the site need no secret weights."""
        recipe, sums = site.arm(self.arm, Recipe), []
        pipeline, secret = recipe.pipeline(site.schema), leaving and recipe.rules.min_count > 1
        for at, rows in enumerate(pipeline.training_rows(site, self.predictor.preprocessing, self.trials)):
            fitted = pick(self.predictor.preprocessing, at)
            features = pipeline.apply(fitted, rows.features, rows.groups if self.cross_fit else None)
            weights = partial(_secret_weights, site if secret else None, self.trials[at], rows, fitted)
            shown = TrainingRows(features, rows.labels, rows.patients, rows.sites, weights, rows.values)
            sums.append(_model_of(recipe).summarise(pick(self.predictor.weights, at), shown))
        zeros = {name: np.zeros_like(array) for trial in sums for name, array in trial.items()}
        return Sums(arrays=stack([zeros | trial for trial in sums]))


def _secret_weights(site: Site | None, trial: Trial, rows: Rows, fitted: State, draw: int = 0) -> Floats:
    """Draws weights that change whenever the rows do, here or, as the shared preprocessing shows, at any other site.

    So no site's rows cancel when one run's total is taken from another's. With no site, they are all 1.
    """
    if site is None:
        return np.ones(len(rows))
    digest = hashlib.sha256()
    values = [] if rows.values is None else [rows.values]
    for array in (rows.features, rows.labels, *values, *(fitted[name] for name in sorted(fitted))):
        digest.update(array.tobytes())
    return site.rng(trial, "secret weights", digest.hexdigest(), draw).uniform(0.25, 1.75, len(rows))


def _one_pass(
    arm: Arm, trials: list[Trial], start: Predictor, total: Callable[[SumRows], State], cross_fit: bool = True
) -> Predictor:
    """Returns the predictor after one pass. Trials that are done are left out of the task, and stay as they are."""
    model, weights = _model_of(arm), start.weights
    states, waiting = [pick(weights, at) for at in range(len(trials))], np.flatnonzero(~weights["done"])
    sent = start.with_weights({name: weights[name] for name in model.sums_from}).of_trials(waiting)
    sums = total(SumRows(arm=arm.name, trials=[trials[at] for at in waiting], predictor=sent, cross_fit=cross_fit))
    for place, at in enumerate(waiting):
        states[at] = model.update(states[at], pick(sums, place))
    return start.with_weights(stack(states))


def unfitted(arm: Arm, pipeline: Pipeline, preprocessing: State, sites: int) -> Predictor:
    trials = range(trials_in(preprocessing))
    states = [_model_of(arm).start(pipeline, pick(preprocessing, at), sites) for at in trials]
    return Predictor(preprocessing=preprocessing, weights=stack(states))


class _Checkpoint(Message):
    round: int
    predictor: Predictor


def fit_across(run: Run, preprocessing: State) -> Predictor:
    def total(task: SumRows) -> State:
        return run.federation.total(dict.fromkeys(run.sites, task))

    name, start = f"passes of {run.arm.name}", unfitted(run.arm, run.pipeline, preprocessing, run.places)
    reached = run.checkpoints.find(name, _Checkpoint) or _Checkpoint(round=0, predictor=start)
    while not reached.predictor.weights["done"].all():
        with during(run.arm.name, reached.round + 1):
            after = _one_pass(run.arm, run.trials, reached.predictor, total)
        reached = _Checkpoint(round=reached.round + 1, predictor=after)
        run.checkpoints.save(name, reached)
        run.advance(float(after.weights["done"].mean()))
    return reached.predictor


def fit_at(site: Site, arm: Arm, trials: list[Trial], preprocessing: State, sites: int) -> Predictor:
    start = unfitted(arm, arm.pipeline(site.schema), preprocessing, sites)
    return continued(site, arm, trials, start, 1, ~start.weights["done"], cross_fit=True)


def continued(
    site: Site, arm: Arm, trials: list[Trial], start: Predictor, steps: int, learns: Mask, cross_fit: bool
) -> Predictor:
    """Makes passes until the model is done, which counts as its only step."""
    predictor = start.with_weights(start.weights | {"done": ~learns})
    while not predictor.weights["done"].all():
        predictor = _one_pass(arm, trials, predictor, lambda task: task.summed(site, leaving=False).alone(), cross_fit)
    return predictor
