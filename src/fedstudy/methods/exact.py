"""Sites send only sums, and the result equals training on the pooled rows."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Floats, State, pick, stack
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Rows
from fedstudy.federation.site import Site
from fedstudy.federation.task import Release, Sums, Task
from fedstudy.federation.wire import Message
from fedstudy.methods.method import Fitted, Method, Run
from fedstudy.methods.network.history import during
from fedstudy.methods.trees import TREE_TASKS, grow_across
from fedstudy.models.model import Model, Predictor, Recipe
from fedstudy.models.summed import Summable, SummedModel, TrainingRows
from fedstudy.models.trees.boosting import Boosting
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import Problem


def summed_model(recipe: Recipe) -> SummedModel:
    assert isinstance(recipe.model, SummedModel), "the study check refuses any other model"
    return recipe.model


class SumRows(Task[Sums]):
    """One pass over the training rows, for the trials that are not done."""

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
        """Sums that never leave the site need no secret weights."""
        recipe, sums = site.arm(self.arm, Recipe), []
        pipeline, secret = recipe.pipeline(site.schema), leaving and recipe.rules.min_count > 1
        for at, rows in enumerate(pipeline.training_rows(site, self.predictor.preprocessing, self.trials)):
            fitted = pick(self.predictor.preprocessing, at)
            features = pipeline.apply(fitted, rows.features, rows.groups if self.cross_fit else None)
            weights = partial(_secret_weights, site, self.trials[at], rows, fitted)
            design = TrainingRows(
                features, rows.labels, rows.patients, rows.sites, weights if secret else partial(np.ones, len(rows))
            )
            sums.append(summed_model(recipe).summarise(pick(self.predictor.weights, at), design))
        zeros = {name: np.zeros_like(array) for trial in sums for name, array in trial.items()}
        return Sums(arrays=stack([zeros | trial for trial in sums]))


def _secret_weights(site: Site, trial: Trial, rows: Rows, fitted: State) -> Floats:
    """They are drawn afresh if the rows change, here or, as the shared preprocessing shows, at any other site.

    So no site's rows cancel when one run's total is taken from another's.
    """
    digest = hashlib.sha256()
    for array in (rows.features, rows.labels, *(fitted[name] for name in sorted(fitted))):
        digest.update(array.tobytes())
    return site.rng(trial, "secret weights", digest.hexdigest()).uniform(0.25, 1.75, len(rows))


def first_states(recipe: Recipe, pipeline: Pipeline, preprocessing: State, sites: int) -> State:
    trials = range(len(preprocessing["strata"]))
    return stack([summed_model(recipe).start(pipeline, pick(preprocessing, at), sites) for at in trials])


def one_pass(model: SummedModel, task: SumRows, total: Callable[[SumRows], State]) -> State:
    """The states after it. Trials that are done are left out of the task, and stay as they are."""
    weights = task.predictor.weights
    states, waiting = [pick(weights, at) for at in range(len(task.trials))], np.flatnonzero(~weights["done"])
    trials = [task.trials[at] for at in waiting]
    needed = {name: weights[name] for name in model.sums_from}
    predictor = task.predictor.model_copy(update={"weights": needed}).of_trials(waiting)
    sums = total(task.model_copy(update={"trials": trials, "predictor": predictor}))
    for place, at in enumerate(waiting):
        states[at] = model.update(states[at], pick(sums, place))
    return stack(states)


class _Checkpoint(Message):
    round: int
    weights: State


class Exact(Method):
    needs: ClassVar = Summable
    tasks: ClassVar = (SumRows, *TREE_TASKS)

    def describe(self) -> str:
        return "exact federated fitting from sums"

    def summary(self) -> str:
        return "Federated: hospitals send only sums, which give the same model as pooling their rows."

    def fit(self, run: Run) -> Fitted:
        preprocessing = run.shared_preprocessing()
        fit = grow_across if isinstance(run.arm.model, Boosting) else self._passes
        return Fitted(shared=Predictor(preprocessing=preprocessing, weights=fit(run, preprocessing)))

    def problems(self, model: Model, training_sites: list[str] | None) -> Iterator[Problem]:
        if isinstance(model, Boosting) and model.dropout:
            remedy = "Give this arm model = { dropout = 0 }, or use the method incremental."
            yield Problem("model.dropout", "exact does not grow trees with dropout (DART).", remedy)

    def _passes(self, run: Run, preprocessing: State) -> State:
        name = f"passes of {run.arm.name}"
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
        return reached.weights
