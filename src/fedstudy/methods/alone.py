"""A site trains a model of its own. Local, pooled, transfer and incremental are all made of this.

The epochs are cut into rounds only to checkpoint and show progress: the optimiser carries on across them.
"""

from collections.abc import Iterable
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Array, State
from fedstudy.federation.failure import RefusedError
from fedstudy.federation.site import Site
from fedstudy.federation.task import Release, Task
from fedstudy.federation.wire import Message
from fedstudy.methods.exact import SumRows, first_states, one_pass, summed_model
from fedstudy.methods.method import Arm, Fitted, Run, first_weights, network_of
from fedstudy.methods.network.best import Best, where_trials
from fedstudy.methods.network.history import during, extended, of_parts
from fedstudy.methods.network.site_training import SiteTraining
from fedstudy.methods.own_model import AloneTask, Borrowed, Cycling, ReleasePredictor, own_name
from fedstudy.methods.standing import curve_parts
from fedstudy.methods.trees import add_trees, boosting_of, grow_at
from fedstudy.models.model import Predictor
from fedstudy.models.neural.network import Network, Start
from fedstudy.models.summed import Summable
from fedstudy.models.trees.boosting import Boosting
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

    def lean(self) -> "_Version":
        """Without a second copy of the weights, where the latest are the best."""
        same = all(self.best.weights[name] is array for name, array in self.weights.items())
        return self.model_copy(update={"best": self.best.model_copy(update={"weights": {}})}) if same else self


class TrainAlone(AloneTask, Task[Progress]):
    """Reads version `round - 1` and writes version `round`. The last round also writes the predictor."""

    release: ClassVar[Release] = "summary"
    leaves: ClassVar = "the epoch of its own network that it kept, and with enough patients its loss in each round"
    needs: ClassVar = Network

    round: int
    epochs: int
    first: Predictor | None = None  # only its weights, for a network that starts at the coordinator

    def within(self, site: Site) -> bool:
        arm = site.arm(self.arm, Arm)
        most = arm.method.epochs_alone(arm)
        if self.borrowed and isinstance(arm.method, Cycling):
            most = len(arm.method.share(most, self.borrowed.cycle))
        return (
            super().within(site)
            and self.epochs <= most
            and 0 <= (self.round - 1) * arm.training.local_epochs < max(self.epochs, 1)
        )

    def once(self) -> str:
        return (
            f"round {self.round} from epoch {self.borrowed.first_epoch if self.borrowed else 0}"
            + ", screened" * self.screened
        )

    def held(self, reply: Progress) -> str:
        shown = any(np.isfinite(curve).any() for curve in reply.history.values())
        return f"how far the training of its own network had come, {'with' if shown else 'without'} its loss"

    def run(self, site: Site) -> Progress:
        site, name = self.as_asked(site), self.name_at(site)
        earlier, this = f"{name} after {self.round - 1}", f"{name} after {self.round}"
        if site.is_real and site.arm(self.arm, Arm).dp and site.store.is_damaged(name):
            raise RefusedError("damaged-record")  # it may have left already
        version = site.store.find(this, _Version)
        if version is None or (version.progress.kept is not None and not site.store.has(name)):
            version = self._train(site, site.store.read(earlier, _Version) if self.round > 1 else self._first(site))
            if version.progress.kept is not None:
                site.store.add(name, Predictor(preprocessing=version.preprocessing, weights=version.best.weights))
            site.store.add(this, version.lean())
        site.store.discard(earlier)
        history = of_parts(version.progress.history, curve_parts(site, self.trials))
        return version.progress.model_copy(update={"history": history})

    def _first(self, site: Site) -> _Version:
        arm = site.arm(self.arm, Arm)
        if self.borrowed:
            preprocessing, weights = (
                self.borrowed.preprocessing(site, arm, self.trials),
                self.borrowed.predictor.weights,
            )
        else:
            preprocessing = arm.pipeline(site.schema).fit_at(site, self.arm, self.trials)
            assert self.first or not network_of(arm).starts_at_coordinator
            weights = self.first.weights if self.first else first_weights(arm, site.schema, site.seed, self.trials)
        best = Best.before_training(weights, len(self.trials))
        if self.borrowed:
            best = best.model_copy(
                update={"active": self.borrowed.learns(site, arm.pipeline(site.schema), self.trials)}
            )
        return _Version(preprocessing=preprocessing, weights=weights, optimiser=None, best=best, progress=Progress())

    def _train(self, site: Site, version: _Version) -> _Version:
        arm, best = site.arm(self.arm, Arm), version.best
        best = best.model_copy(update={"weights": best.weights or version.weights})
        training, borrowed = arm.training, self.borrowed
        freeze, earlier = (borrowed.freeze, borrowed.first_epoch) if borrowed else (0, 0)
        rows = SiteTraining(
            site, arm, self.trials, version.preprocessing, cross_fit=not borrowed or borrowed.fitted_here
        )
        trainer = rows.trainer(Start(version.weights, training, version.optimiser, freeze))
        budget = min(max(self.epochs, 1), arm.method.epochs_alone(arm))
        last = min(self.round * training.local_epochs, budget)
        figures: State = {}
        weights = version.weights
        for epoch in range((self.round - 1) * training.local_epochs, last):
            loss = rows.epoch(trainer, earlier + epoch, best.active)
            if training.watched or epoch + 1 == last:
                weights = trainer.weights()
                latest = {"train/loss": loss} | rows.validate(weights, training.watched)
                # A trial that stops within the round keeps its last epoch's figures.
                figures = where_trials(best.active, latest, figures or latest)
                best = best.after(epoch + 1, weights, latest, training, site.schema.outcome)
        progress = Progress(
            round=self.round,
            history=extended(version.progress.history, figures, version.best.active),
            kept=best.epoch if last == budget or not best.active.any() else None,
        )
        return _Version(
            preprocessing=version.preprocessing,
            weights=weights,
            optimiser=trainer.optimiser(),
            best=best,
            progress=progress,
        )


class Remarks(Message):
    texts: list[str]


class SumAlone(AloneTask, Task[Remarks]):
    """Makes all of a summed model's passes, or all of its trees, at one site, and writes the predictor."""

    release: ClassVar[Release] = "summary"
    leaves: ClassVar = "whether the fit of its own model went wrong, if it has enough patients"
    needs: ClassVar = Summable

    sites: int

    def run(self, site: Site) -> Remarks:
        site = self.as_asked(site)
        arm = site.arm(self.arm, Arm)
        fit = self._boost if isinstance(arm.model, Boosting) else self._fit
        predictor = site.store.find(self.name_at(site), Predictor) or fit(site, arm)
        site.store.add(self.name_at(site), predictor)
        return Remarks(texts=arm.model.remarks(predictor.weights) * ("train" in curve_parts(site, self.trials)))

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
            weights = one_pass(summed_model(arm), task, lambda task: task.summed(site, leaving=False).alone())
        return Predictor(preprocessing=preprocessing, weights=weights)


TRAINABLE = (Network, Summable)  # the models that a site can train alone
ALONE_TASKS = (TrainAlone, SumAlone, ReleasePredictor)


def train_alone(run: Run, sites: Iterable[str], borrowed: Borrowed | None = None, screened: bool = True) -> Fitted:
    fit = _from_sums if isinstance(run.arm.model, Summable) else _in_rounds
    return fit(run, list(sites), borrowed, screened)


def _from_sums(run: Run, sites: list[str], borrowed: Borrowed | None, screened: bool) -> Fitted:
    name = own_name(run.arm, run.trials, borrowed, screened)
    task = SumAlone(arm=run.arm.name, trials=run.trials, sites=run.places, borrowed=borrowed, screened=screened)
    with during(run.arm.name, 1):
        replies = run.federation.ask(dict.fromkeys(sites, task))
    texts = dict.fromkeys(text for reply in replies.values() for text in reply.texts)
    remarks = [f"At {listing([site for site in sites if text in replies[site].texts])}: {text}" for text in texts]
    return Fitted(own=dict.fromkeys(sites, name), remarks=remarks)


def _in_rounds(run: Run, sites: list[str], borrowed: Borrowed | None, screened: bool) -> Fitted:
    name = own_name(run.arm, run.trials, borrowed, screened)
    epochs = run.arm.method.epochs_alone(run.arm)
    rounds = -(-epochs // run.arm.training.local_epochs)
    progress = {site: run.checkpoints.find(f"{name} at {site}", Progress) or Progress() for site in sites}
    for number in range(1, rounds + 1):
        first = None
        if number == 1 and not borrowed and network_of(run.arm).starts_at_coordinator:
            first = Predictor(preprocessing={}, weights=first_weights(run.arm, run.schema, run.seed, run.trials))
        tasks = {
            site: TrainAlone(
                arm=run.arm.name,
                trials=run.trials,
                round=number,
                epochs=run.epochs.get(site, epochs),
                first=first,
                borrowed=borrowed,
                screened=screened,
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
            run.advance(number / rounds)
    return Fitted(
        own=dict.fromkeys(progress, name),
        history={site: reached.history for site, reached in progress.items()},
        kept={site: reached.kept for site, reached in progress.items() if reached.kept is not None},
    )


def release(run: Run, fitted: Fitted) -> dict[str, Predictor]:
    """The sites' own predictors, brought to the coordinator."""
    return run.federation.ask(
        {site: ReleasePredictor(arm=run.arm.name, trials=run.trials, name=name) for site, name in fitted.own.items()}
    )
