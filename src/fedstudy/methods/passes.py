"""Fits a `SummedModel` by passes over the training rows, across sites or at one."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Floats, Mask, State, pick, stack
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part, Rows
from fedstudy.federation.failure import RefusedError
from fedstudy.federation.site import Site
from fedstudy.federation.task import Release, Sums, Task
from fedstudy.federation.wire import Message
from fedstudy.methods.gradients import gradient_fits
from fedstudy.methods.gradients.gradient_tasks import may_send_products
from fedstudy.methods.imputed_fits import pooled, rows_of_fits, side_by_side, to_send
from fedstudy.methods.method import Arm, Run, during
from fedstudy.methods.secret_weights import Secrets
from fedstudy.models.predictor import Predictor, Recipe
from fedstudy.models.summed import SummedModel, TrainingRows
from fedstudy.preprocess.pipeline import Pipeline, digest, inputs_slot
from fedstudy.preprocess.step import trials_in

_KEPT_NUMBERS = 25_000_000


def _model_of(recipe: Recipe) -> SummedModel:
    assert isinstance(recipe.model, SummedModel), "the study check refuses any other model"
    return recipe.model


def _is_one_site(site: Site) -> bool:
    """Whether it is not the pool. A model that it fits alone then needs no intercept or key for any other site."""
    return site.place is not None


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
        arm, sums = site.arm(self.arm, Arm), []
        pipeline = arm.pipeline(site.schema)
        inputs = _Inputs(site, pipeline, self.arm, self.cross_fit)
        for at, (trial, fitted, rows) in enumerate(rows_of_fits(pipeline, site, self.predictor, self.trials)):
            if leaving and not may_send_products(site, arm, pipeline, trial, fitted, rows):
                raise RefusedError("outside-study", "The hub asked for sums of products of too few patients.")
            secrets = Secrets(site, arm, trial, rows, fitted, leaving)
            features = inputs.of(trial, fitted, rows)
            places = rows.sites * (leaving or not _is_one_site(site))
            shown = TrainingRows(features, rows.labels, rows.patients, places, secrets.weights)
            shown = shown._replace(values=rows.values, shows_products=secrets.shows_products)
            sums.append(_model_of(arm).summarise(pick(self.predictor.weights, at), shown))
        zeros = {name: np.zeros_like(array) for trial in sums for name, array in trial.items()}
        return Sums(arrays=stack([zeros | trial for trial in sums]))


class _Inputs:
    """Keeps the last pass's inputs for this one, as far as they fit, and one trial's at least."""

    def __init__(self, site: Site, pipeline: Pipeline, arm: str, cross_fit: bool) -> None:
        self._pipeline, self._cross_fit, self._room = pipeline, cross_fit, _KEPT_NUMBERS
        key = arm, cross_fit, pipeline.settings
        # The inputs to score take their place once the fit is done.
        self._kept: dict[tuple[Trial, bytes], Floats] = site.remember(inputs_slot(Part.TRAIN), key, dict)
        self._earlier = dict(self._kept)
        self._kept.clear()

    def of(self, trial: Trial, fitted: State, rows: Rows) -> Floats:
        key = trial, digest(fitted)
        if (inputs := self._earlier.pop(key, None)) is None:
            inputs = self._pipeline.apply(fitted, rows.features, rows.groups if self._cross_fit else None)
        self._room -= inputs.size
        if self._room >= 0 or not self._kept:
            self._kept[key] = inputs
        return inputs


def _one_pass(
    arm: Arm, trials: list[Trial], start: Predictor, total: Callable[[SumRows], State], cross_fit: bool = True
) -> Predictor:
    """Returns the predictor after one pass. Trials that are done are left out of the task, and stay as they are."""
    model, weights = _model_of(arm), start.weights
    states, waiting = [pick(weights, at) for at in range(trials_in(weights))], np.flatnonzero(~weights["done"])
    sent, asked = to_send(start, waiting, model.sums_from)
    sums = total(SumRows(arm=arm.name, trials=[trials[at] for at in asked], predictor=sent, cross_fit=cross_fit))
    for place, at in enumerate(waiting):
        states[at] |= model.update(states[at], pick(sums, place))
    return start.with_weights(stack(states))


def unfitted(arm: Arm, pipeline: Pipeline, preprocessing: State, sites: int) -> Predictor:
    trials = range(trials_in(preprocessing))
    states = [_model_of(arm).start(pipeline, pick(preprocessing, at), sites) for at in trials]
    return side_by_side(arm.model, Predictor(preprocessing=preprocessing, weights=stack(states)))


class _Checkpoint(Message):
    round: int
    predictor: Predictor


def fit_across(run: Run, preprocessing: State) -> Predictor:
    def total(task: SumRows) -> State:
        return run.federation.total(dict.fromkeys(run.sites, task))

    name = f"passes of {run.arm.name}"
    reached = run.checkpoints.find(name, _Checkpoint)
    if not reached and gradient_fits.is_needed_across(run, preprocessing):
        reached = _Checkpoint(round=0, predictor=gradient_fits.fit_across(run, preprocessing))
        run.checkpoints.save(name, reached)
    reached = reached or _Checkpoint(round=0, predictor=unfitted(run.arm, run.pipeline, preprocessing, run.places))
    while not reached.predictor.weights["done"].all():
        with during(run.arm.name, reached.round + 1):
            after = _one_pass(run.arm, run.trials, reached.predictor, total)
        reached = _Checkpoint(round=reached.round + 1, predictor=after)
        run.checkpoints.save(name, reached)
        run.advance(float(after.weights["done"].mean()))
    return pooled(reached.predictor)


def fit_at(site: Site, arm: Arm, trials: list[Trial], preprocessing: State, sites: int) -> Predictor:
    if gradient_fits.is_needed_at(site, arm, trials, preprocessing):
        return gradient_fits.fit_at(site, arm, trials, preprocessing)
    start = unfitted(arm, arm.pipeline(site.schema), preprocessing, 1 if _is_one_site(site) else sites)
    return continued(site, arm, trials, start, 1, ~start.weights["done"], cross_fit=True)


def continued(
    site: Site, arm: Arm, trials: list[Trial], start: Predictor, steps: int, learns: Mask, cross_fit: bool
) -> Predictor:
    """Makes passes until the model is done, which counts as its only step."""
    predictor = start.with_weights(start.weights | {"done": ~learns})
    while not predictor.weights["done"].all():
        predictor = _one_pass(arm, trials, predictor, lambda task: task.summed(site, leaving=False).alone(), cross_fit)
    return pooled(predictor)
