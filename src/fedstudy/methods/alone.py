"""A site trains a model of its own. Local, pooled, transfer and incremental are all made of this.

The epochs are cut into rounds only to checkpoint and show progress: the optimiser carries on across them.
"""

from collections.abc import Iterable
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from fedstudy.arrays import Array, State, digest_of
from fedstudy.data.cohort.splits import Trial
from fedstudy.federation.failure import RefusedError
from fedstudy.federation.site import Site
from fedstudy.federation.task import Release, Task
from fedstudy.federation.wire import Message
from fedstudy.methods.exact import fitter_of
from fedstudy.methods.head_start.probe_fits import own_start
from fedstudy.methods.method import Arm, Fitted, Method, Run, TaskKinds, during, first_weights, network_of
from fedstudy.methods.network.best import Best, extended, of_parts, where_trials
from fedstudy.methods.network.frozen_weights import frozen_part
from fedstudy.methods.network.site_training import SiteTraining
from fedstudy.methods.own_model import Borrowed, ReleasePredictor, own_name
from fedstudy.methods.standing import curve_parts
from fedstudy.models.neural.network import Network, Start
from fedstudy.models.predictor import Predictor
from fedstudy.models.summed import Summable
from fedstudy.preprocess.fit_pipeline import fit_at
from fedstudy.problems import some_sites


class AloneTask(Message):
    """The fields and checks of the tasks in which a site trains a model of its own."""

    arm: str
    trials: list[Trial]
    borrowed: Borrowed | None
    screened: bool  # whether it keeps the disclosure rules, as one that continues another's always does

    def as_asked(self, site: Site) -> Site:
        return site.with_arm(self.arm, site.arm(self.arm, Arm).with_screening(self.screened))

    def name_at(self, site: Site) -> str:
        """Returns the predictor's name. The site works it out itself, so that a name can be trusted."""
        return own_name(site.arm(self.arm, Arm), self.trials, self.borrowed, self.screened)

    def within(self, site: Site) -> bool:
        arm = site.arm(self.arm, Arm)
        return (self.screened or not self.borrowed) and _method_of(arm).allows(arm, self.borrowed)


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
        """Drops the second copy of the weights, where the latest are the best."""
        same = all(self.best.weights[name] is array for name, array in self.weights.items())
        return self.model_copy(update={"best": self.best.model_copy(update={"weights": {}})}) if same else self


class TrainAlone(AloneTask, Task[Progress]):
    """Trains from `round` on. It reads the version before that and writes one more, and at the end the predictor."""

    release: ClassVar[Release] = "summary"
    leaves: ClassVar = "the epoch of its own network that it kept, and with enough patients its loss in each round"
    needs: ClassVar = Network

    round: int
    rounds: Annotated[int, Field(ge=1)] = 1  # the most to train. How they are cut into tasks changes no number
    epochs: int
    first: Predictor | None = None  # holds only the first weights of a network that starts at the coordinator

    def within(self, site: Site) -> bool:
        arm = site.arm(self.arm, Arm)
        most = len(_method_of(arm).steps_at_a_visit(arm, self.borrowed.cycle if self.borrowed else 0))
        return (
            super().within(site)
            and self.epochs <= most
            and 0 <= (self.round - 1) * arm.training.local_epochs < max(self.epochs, 1)
        )

    def once(self) -> str:
        first = self.borrowed.first_epoch if self.borrowed else 0
        return f"round {self.round} from epoch {first}" + ", screened" * self.screened

    def held(self, reply: Progress) -> str:
        shown = any(np.isfinite(curve).any() for curve in reply.history.values())
        return f"how far the training of its own network had come, {'with' if shown else 'without'} its loss"

    def run(self, site: Site) -> Progress:
        site, name = self.as_asked(site), self.name_at(site)
        earlier, this = f"{name} after {self.round - 1}", f"{name} after {self.round + self.rounds - 1}"
        if site.is_real and site.arm(self.arm, Arm).dp and site.store.is_damaged(name):
            raise RefusedError("damaged-record")  # it may have left already
        version = site.store.find(this, _Version)
        if version is None or (version.progress.kept is not None and not site.store.has(name)):
            version = site.store.read(earlier, _Version) if self.round > 1 else self._first(site)
            for number in range(self.round, self.round + self.rounds):
                version = self._train(site, version, number)
                if version.progress.kept is not None:
                    break
            if version.progress.kept is not None:
                site.store.add(name, Predictor(preprocessing=version.preprocessing, weights=version.best.weights))
            site.store.add(this, version.lean())
        site.store.discard(earlier)
        history = of_parts(version.progress.history, curve_parts(site, self.trials))
        return version.progress.model_copy(update={"history": history})

    def _first(self, site: Site) -> _Version:
        arm = site.arm(self.arm, Arm)
        pipeline, active = arm.pipeline(site.schema), np.ones(len(self.trials), dtype=bool)
        if self.borrowed:
            start = self.borrowed.at(site, arm, self.trials)
            preprocessing, weights = start.preprocessing, start.weights
            active = self.borrowed.learns(site, pipeline, self.trials)
        else:
            preprocessing = fit_at(pipeline, site, self.arm, self.trials)
            assert self.first or not network_of(arm).starts_at_coordinator
            weights = self.first.weights if self.first else first_weights(arm, site.schema, site.seed, self.trials)
            weights = own_start(site, arm, self.trials, Predictor(preprocessing=preprocessing, weights=weights))
        best = Best.before_training(weights, len(self.trials)).model_copy(update={"active": active})
        return _Version(preprocessing=preprocessing, weights=weights, optimiser=None, best=best, progress=Progress())

    def _train(self, site: Site, version: _Version, number: int) -> _Version:
        arm, best = site.arm(self.arm, Arm), version.best
        best = best.model_copy(update={"weights": best.weights or version.weights})
        training, borrowed = arm.training, self.borrowed
        freeze, earlier = (borrowed.freeze, borrowed.first_epoch) if borrowed else (0, 0)
        cross_fit = not borrowed or borrowed.fitted_here
        rows = SiteTraining(site, arm, self.trials, version.preprocessing, cross_fit)
        most = arm.method.epochs_alone(arm)
        trainer = rows.trainer(Start(version.weights, training.lasting(most), version.optimiser, freeze))
        budget = min(max(self.epochs, 1), most)
        last = min(number * training.local_epochs, budget)
        figures: State = {}
        weights = version.weights
        for epoch in range((number - 1) * training.local_epochs, last):
            loss = rows.epoch(trainer, earlier + epoch, best.active)
            if training.watched or epoch + 1 == last:
                weights = trainer.weights()
                latest = {"train/loss": loss} | rows.validate(weights, training.watched)
                # A trial that stops within the round keeps its last epoch's figures.
                figures = where_trials(best.active, latest, figures or latest)
                best = best.after(epoch + 1, weights, latest, training, site.schema.outcome)
        progress = Progress(
            round=number,
            history=extended(version.progress.history, figures, version.best.active),
            kept=best.epoch if last == budget or not best.active.any() else None,
        )
        changes = {"weights": weights, "optimiser": trainer.optimiser(), "best": best, "progress": progress}
        return version.model_copy(update=changes)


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
        predictor = site.store.find(self.name_at(site), Predictor) or self._fit(site, arm)
        site.store.add(self.name_at(site), predictor)
        return Remarks(texts=arm.model.remarks(predictor.weights) * ("train" in curve_parts(site, self.trials)))

    def _fit(self, site: Site, arm: Arm) -> Predictor:
        fitter, pipeline, borrowed, trials = fitter_of(arm.model), arm.pipeline(site.schema), self.borrowed, self.trials
        if not borrowed:
            return fitter.fit_at(site, arm, trials, fit_at(pipeline, site, self.arm, trials), self.sites)
        start, learns = borrowed.at(site, arm, trials), borrowed.learns(site, pipeline, trials)
        steps = len(_method_of(arm).steps_at_a_visit(arm, borrowed.cycle))
        return fitter.continued(site, arm, trials, start, steps, learns, cross_fit=borrowed.visiting)


class Alone(Method):
    """A method that is made of `train_alone`. It decides what a site may be asked to train, and for how long."""

    needs: ClassVar[type | tuple[type, ...]] = (Network, Summable)
    tasks: ClassVar[TaskKinds] = (TrainAlone, SumAlone, ReleasePredictor)

    def steps_at_a_visit(self, arm: Arm, cycle: int) -> range:
        """Returns which of its epochs or trees a site adds to a model that it continues."""
        return range(arm.model.step_count if isinstance(arm.model, Summable) else self.epochs_alone(arm))

    def allows(self, arm: Arm, borrowed: Borrowed | None) -> bool:
        """Whether a site may be asked to continue this model, or with None to train one of its own."""
        return not borrowed or (self.passes_models and not borrowed.visiting and not borrowed.first_epoch)


def _method_of(arm: Arm) -> Alone:
    assert isinstance(arm.method, Alone), "no other method has these tasks"
    return arm.method


def train_alone(run: Run, sites: Iterable[str], borrowed: Borrowed | None = None, screened: bool = True) -> Fitted:
    """Has each site train a model of its own, or continue the borrowed one. The models stay in the sites' stores."""
    fit = _in_rounds if run.arm.model.trains_in_rounds else _from_sums
    asked = AloneTask(arm=run.arm.name, trials=run.trials, borrowed=borrowed, screened=screened)
    name = own_name(run.arm, run.trials, borrowed, screened)
    with run.sole_fit(name):
        return fit(run, list(sites), asked, name)


def _from_sums(run: Run, sites: list[str], asked: AloneTask, name: str) -> Fitted:
    with during(run.arm.name, 1):
        replies = run.federation.ask(dict.fromkeys(sites, SumAlone(**dict(asked), sites=run.places)))
    texts = dict.fromkeys(text for reply in replies.values() for text in reply.texts)
    remarks = [f"At {some_sites([site for site in sites if text in replies[site].texts])}: {text}" for text in texts]
    return Fitted(own=dict.fromkeys(sites, name), remarks=remarks)


def _in_rounds(run: Run, sites: list[str], asked: AloneTask, name: str) -> Fitted:
    epochs = run.arm.method.epochs_alone(run.arm)
    rounds = -(-epochs // run.arm.training.local_epochs)
    progress = {site: run.checkpoints.find(f"{name} at {site}", Progress) or Progress() for site in sites}
    at_once = min(run.rounds_to_a_save, rounds)
    for number in range(1, rounds + 1, at_once):
        first = None
        if number == 1 and not asked.borrowed and network_of(run.arm).starts_at_coordinator:
            first = Predictor(preprocessing={}, weights=first_weights(run.arm, run.schema, run.seed, run.trials))
        task = partial(TrainAlone, **dict(asked), round=number, rounds=at_once, first=first)
        tasks = {
            site: task(epochs=run.epochs.get(site, epochs))
            for site, reached in progress.items()
            if reached.kept is None and reached.round < number
        }
        with during(run.arm.name, number):
            replies = run.federation.ask(tasks)
        for site, reply in replies.items():
            run.checkpoints.save(f"{name} at {site}", reply)
        progress |= replies
        if replies:
            run.advance(min((number + at_once - 1) / rounds, 1))
    return Fitted(
        own=dict.fromkeys(progress, name),
        history={site: reached.history for site, reached in progress.items()},
        kept={site: reached.kept for site, reached in progress.items() if reached.kept is not None},
    )


def release(run: Run, fitted: Fitted) -> dict[str, Predictor]:
    """Brings the sites' own predictors to the coordinator."""
    frozen: State = {}
    if run.arm.model.has_still_weights and fitted.own and not run.arm.is_given:
        start = run.earlier.base.weights if run.earlier else first_weights(run.arm, run.schema, run.seed, run.trials)
        frozen = frozen_part(network_of(run.arm), start)
    task = partial(ReleasePredictor, arm=run.arm.name, trials=run.trials, frozen=digest_of(frozen) if frozen else "")
    replies = run.federation.ask({site: task(name=name) for site, name in fitted.own.items()})
    return {site: own.with_weights(frozen | own.weights) for site, own in replies.items()}
