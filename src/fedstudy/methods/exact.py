"""Sites send only sums, and the result equals training on the pooled rows."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from fedstudy.data.splits import Trial
from fedstudy.federation.site import Site
from fedstudy.federation.task import Release, Sums, Task
from fedstudy.federation.wire import Message, State, pick, stack
from fedstudy.methods.history import during
from fedstudy.methods.method import Fitted, Method, Run
from fedstudy.models.model import Predictor, Recipe
from fedstudy.models.summed import Design, SummedModel
from fedstudy.preprocess.pipeline import Pipeline


def summed_model(recipe: Recipe) -> SummedModel:
    assert isinstance(recipe.model, SummedModel), "the study check refuses any other model"
    return recipe.model


class SumRows(Task[Sums]):
    """One pass over the training rows, for the trials that are not done."""

    release: ClassVar[Release] = "sum"

    arm: str
    trials: list[Trial]
    predictor: Predictor
    cross_fit: bool = True

    def run(self, site: Site) -> Sums:
        recipe, sums = site.arm(self.arm, Recipe), []
        pipeline = recipe.pipeline(site.schema)
        for at, rows in enumerate(pipeline.training_rows(site, self.predictor.preprocessing, self.trials)):
            fitted = pick(self.predictor.preprocessing, at)
            features = pipeline.apply(fitted, rows.features, rows.groups if self.cross_fit else None)
            design = Design(features, rows.labels, rows.patients, rows.sites)
            sums.append(summed_model(recipe).summarise(pick(self.predictor.weights, at), design))
        return Sums(arrays=stack(sums))


def first_states(recipe: Recipe, pipeline: Pipeline, preprocessing: State, sites: int) -> State:
    trials = range(len(preprocessing["classes"]))
    return stack([summed_model(recipe).start(pipeline, pick(preprocessing, at), sites) for at in trials])


def one_pass(model: SummedModel, task: SumRows, total: Callable[[SumRows], State]) -> State:
    """The states after it. Trials that are done are left out of the task, and stay as they are."""
    weights = task.predictor.weights
    states, waiting = [pick(weights, at) for at in range(len(task.trials))], np.flatnonzero(~weights["done"])
    trials = [task.trials[at] for at in waiting]
    sums = total(task.model_copy(update={"trials": trials, "predictor": task.predictor.of_trials(waiting)}))
    for place, at in enumerate(waiting):
        states[at] = model.update(states[at], pick(sums, place))
    return stack(states)


class _Checkpoint(Message):
    round: int
    weights: State


class Exact(Method):
    needs: ClassVar = SummedModel
    tasks: ClassVar = (SumRows,)

    def fit(self, run: Run) -> Fitted:
        preprocessing, name = run.shared_preprocessing(), f"passes of {run.arm.name}"
        reached = run.checkpoints.find(name, _Checkpoint) or _Checkpoint(
            round=0, weights=first_states(run.arm, run.pipeline, preprocessing, run.places)
        )
        while not reached.weights["done"].all():
            predictor = Predictor(preprocessing=preprocessing, weights=reached.weights)
            task = SumRows(arm=run.arm.name, trials=run.trials, predictor=predictor)
            with during(run.arm.name, reached.round + 1):
                weights = one_pass(
                    summed_model(run.arm), task, lambda task: run.federation.total(dict.fromkeys(run.sites, task))
                )
            reached = _Checkpoint(round=reached.round + 1, weights=weights)
            run.checkpoints.save(name, reached)
            run.advance(float(weights["done"].mean()))
        shared = Predictor(preprocessing=preprocessing, weights=reached.weights)
        return Fitted(shared=shared)
