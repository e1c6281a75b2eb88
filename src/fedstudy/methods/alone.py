"""A site trains a model of its own. Local, pooled, transfer and incremental are all made of this.

The epochs are cut into rounds only to checkpoint and show progress: the optimiser carries on across them.
"""

from collections.abc import Iterable
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from fedstudy.data.records import Mask
from fedstudy.data.splits import Trial
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Array, Message, State
from fedstudy.methods.best import Best, where_trials
from fedstudy.methods.exact import SumRows, first_states, one_pass, summed_model
from fedstudy.methods.history import during, extended
from fedstudy.methods.method import Arm, Fitted, Method, Run, first_weights
from fedstudy.methods.site_training import SiteTraining
from fedstudy.methods.trees import add_trees, boosting_of, grow_at
from fedstudy.models.boosting import Boosting
from fedstudy.models.model import Predictor
from fedstudy.models.network import Start
from fedstudy.models.summed import Summable
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import listing


class Progress(Message):
    round: int = 0
    history: State = {}
    kept: Array | None = None  # [trial] epochs, once training has ended


class _Version(Message):
    """A site's training as it stands after one round."""

    preprocessing: State
    weights: State
    optimiser: State | None
    best: Best
    progress: Progress


class Cycling(Method):
    """A method that may come to a site several times."""

    cycles: Annotated[int, Field(ge=1, le=1_000)] = 1

    def share(self, budget: int, cycle: int) -> range:
        """The cycles share the epochs or trees that a site gets under any other method."""
        return range(budget)[budget * cycle // self.cycles : budget * (cycle + 1) // self.cycles]


class Borrowed(Message):
    """Another site's predictor to continue from."""

    predictor: Predictor
    freeze: int = 0
    visiting: bool = False  # its preprocessing is all sites', and it passes by training rows of one class
    first_epoch: int = 0  # where the rate schedule and the order of rows go on from
    cycle: int = 0

    def learns(self, site: Site, pipeline: Pipeline, trials: list[Trial]) -> Mask:
        # Under dp the labels must not decide whether the model moves.
        always = not self.visiting or pipeline.private
        return np.array([always or len(set(rows.labels)) > 1 for rows in pipeline.sifting(site).curated(trials)])

    def preprocessing(self, site: Site, arm: Arm, trials: list[Trial]) -> State:
        fitted = self.predictor.preprocessing
        return fitted if self.visiting else arm.pipeline(site.schema).with_own_shares(site, arm.name, trials, fitted)


class TrainAlone(Task[Progress]):
    """Reads version `round - 1` and writes version `round`. The last round also writes the predictor, as `name`."""

    release: ClassVar = "summary"

    arm: str
    trials: list[Trial]
    name: str
    round: int
    epochs: int
    borrowed: Borrowed | None

    def run(self, site: Site) -> Progress:
        earlier, this = f"{self.name} after {self.round - 1}", f"{self.name} after {self.round}"
        version = site.store.find(this, _Version)
        if version is None:
            version = self._train(site, site.store.read(earlier, _Version) if self.round > 1 else self._first(site))
            if version.progress.kept is not None:
                site.store.add(self.name, Predictor(preprocessing=version.preprocessing, weights=version.best.weights))
            site.store.add(this, version)
        site.store.discard(earlier)
        return version.progress

    def _first(self, site: Site) -> _Version:
        arm = site.arm(self.arm, Arm)
        if self.borrowed:
            preprocessing, weights = (
                self.borrowed.preprocessing(site, arm, self.trials),
                self.borrowed.predictor.weights,
            )
        else:
            preprocessing = arm.pipeline(site.schema).fit_at(site, self.arm, self.trials)
            weights = first_weights(arm, site.schema, site.seed, self.trials)
        best = Best.before_training(weights, len(self.trials))
        if self.borrowed:
            best = best.model_copy(
                update={"active": self.borrowed.learns(site, arm.pipeline(site.schema), self.trials)}
            )
        return _Version(preprocessing=preprocessing, weights=weights, optimiser=None, best=best, progress=Progress())

    def _train(self, site: Site, version: _Version) -> _Version:
        arm, best = site.arm(self.arm, Arm), version.best
        training, borrowed = arm.training, self.borrowed
        freeze, earlier = (borrowed.freeze, borrowed.first_epoch) if borrowed else (0, 0)
        rows = SiteTraining(site, arm, self.trials, version.preprocessing, cross_fit=not borrowed or borrowed.visiting)
        stepper = rows.stepper(Start(version.weights, training, version.optimiser, freeze))
        budget = min(max(self.epochs, 1), training.epochs)
        last = min(self.round * training.local_epochs, budget)
        figures: State = {}
        for epoch in range((self.round - 1) * training.local_epochs, last):
            loss = rows.epoch(stepper, earlier + epoch, best.active)
            if training.watched or epoch + 1 == last:
                latest = {"train/loss": loss} | rows.validate(stepper.weights())
                # A trial that stops within the round keeps its last epoch's figures.
                figures = where_trials(best.active, latest, figures or latest)
                best = best.after(epoch + 1, stepper.weights(), latest, training)
        progress = Progress(
            round=self.round,
            history=extended(version.progress.history, figures, version.best.active),
            kept=best.epoch if last == budget or not best.active.any() else None,
        )
        return _Version(
            preprocessing=version.preprocessing,
            weights=stepper.weights(),
            optimiser=stepper.optimiser(),
            best=best,
            progress=progress,
        )


class Remarks(Message):
    texts: list[str]


class SumAlone(Task[Remarks]):
    """Makes all of a summed model's passes, or all of its trees, at one site, and writes the predictor as `name`."""

    release: ClassVar = "summary"

    arm: str
    trials: list[Trial]
    name: str
    sites: int
    borrowed: Borrowed | None

    def run(self, site: Site) -> Remarks:
        arm = site.arm(self.arm, Arm)
        fit = self._boost if isinstance(arm.model, Boosting) else self._fit
        predictor = site.store.find(self.name, Predictor) or fit(site, arm)
        site.store.add(self.name, predictor)
        return Remarks(texts=arm.model.remarks(predictor.weights))

    def _boost(self, site: Site, arm: Arm) -> Predictor:
        pipeline, borrowed, trials = arm.pipeline(site.schema), self.borrowed, self.trials
        if not borrowed:
            preprocessing = pipeline.fit_at(site, self.arm, trials)
            return Predictor(preprocessing=preprocessing, weights=grow_at(site, arm, trials, preprocessing))
        preprocessing, rounds = borrowed.preprocessing(site, arm, trials), boosting_of(arm).trees
        if isinstance(arm.method, Cycling):
            rounds = len(arm.method.share(rounds, borrowed.cycle))
        start, learns = borrowed.predictor.weights, borrowed.learns(site, pipeline, trials)
        weights = add_trees(site, arm, trials, preprocessing, start, rounds, learns, cross_fit=borrowed.visiting)
        return Predictor(preprocessing=preprocessing, weights=weights)

    def _fit(self, site: Site, arm: Arm) -> Predictor:
        pipeline, borrowed = arm.pipeline(site.schema), self.borrowed
        if borrowed:
            preprocessing = borrowed.preprocessing(site, arm, self.trials)
            weights = borrowed.predictor.weights | {"done": ~borrowed.learns(site, pipeline, self.trials)}
        else:
            preprocessing = pipeline.fit_at(site, self.arm, self.trials)
            weights = first_states(arm, pipeline, preprocessing, self.sites)
        while not weights["done"].all():
            predictor = Predictor(preprocessing=preprocessing, weights=weights)
            task = SumRows(
                arm=self.arm, trials=self.trials, predictor=predictor, cross_fit=not borrowed or borrowed.visiting
            )
            weights = one_pass(summed_model(arm), task, lambda task: task.run(site).alone())
        return Predictor(preprocessing=preprocessing, weights=weights)


class ReleasePredictor(Task[Predictor]):
    release: ClassVar = "model"

    name: str

    def run(self, site: Site) -> Predictor:
        return site.store.read(self.name, Predictor)


ALONE_TASKS = (TrainAlone, SumAlone, ReleasePredictor)


def train_alone(run: Run, sites: Iterable[str], borrowed: Borrowed | None = None) -> Fitted:
    """Arms that would train the same model at a site find it there already."""
    origin = f"continued by {run.arm.name} from epoch {borrowed.first_epoch}" if borrowed else "alone"
    name = f"{origin}, recipe {run.arm.recipe_digest()}, trials {run.trials[0]} to {run.trials[-1]}"
    fit = _from_sums if isinstance(run.arm.model, Summable) else _in_rounds
    return fit(run, list(sites), name, borrowed)


def _from_sums(run: Run, sites: list[str], name: str, borrowed: Borrowed | None) -> Fitted:
    task = SumAlone(arm=run.arm.name, trials=run.trials, name=name, sites=run.places, borrowed=borrowed)
    with during(run.arm.name, 1):
        replies = run.federation.ask(dict.fromkeys(sites, task))
    texts = dict.fromkeys(text for reply in replies.values() for text in reply.texts)
    remarks = [f"At {listing([site for site in sites if text in replies[site].texts])}: {text}" for text in texts]
    return Fitted(own=dict.fromkeys(sites, name), remarks=remarks)


def _in_rounds(run: Run, sites: list[str], name: str, borrowed: Borrowed | None) -> Fitted:
    training = run.arm.training
    progress = {site: run.checkpoints.find(f"{name} at {site}", Progress) or Progress() for site in sites}
    for number in range(1, training.rounds + 1):
        tasks = {
            site: TrainAlone(
                arm=run.arm.name,
                trials=run.trials,
                name=name,
                round=number,
                epochs=run.epochs.get(site, training.epochs),
                borrowed=borrowed,
            )
            for site, reached in progress.items()
            if reached.kept is None and reached.round < number
        }
        with during(run.arm.name, number):
            replies = run.federation.ask(tasks)
        for site, reply in replies.items():
            run.checkpoints.save(f"{name} at {site}", reply)
        progress |= replies
        if replies:
            run.advance(number / training.rounds)
    return Fitted(
        own=dict.fromkeys(progress, name),
        history={site: reached.history for site, reached in progress.items()},
        kept={site: reached.kept for site, reached in progress.items() if reached.kept is not None},
    )


def release(run: Run, fitted: Fitted) -> dict[str, Predictor]:
    """The sites' own predictors, brought to the coordinator."""
    return run.federation.ask({site: ReleasePredictor(name=name) for site, name in fitted.own.items()})
