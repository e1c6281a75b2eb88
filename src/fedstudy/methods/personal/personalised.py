"""What FedBN, FedPer and Ditto share: a site carries arrays of its own through fedavg's rounds, and no reply holds one.

Every site trains its own arrays in every round, since that costs no message and an idle site's would fall behind the
shared ones. `participation` only decides whose changes are averaged.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Array, Mask, State
from fedstudy.data.cohort.splits import Trial
from fedstudy.evaluation.scoring.scores import Held
from fedstudy.federation.site import Site
from fedstudy.federation.task import Release, Sums, Task
from fedstudy.federation.trips.strands import together
from fedstudy.federation.wire import Message
from fedstudy.methods.method import ALL, Arm, Fitted, Run, TaskKinds
from fedstudy.methods.network.best import Best, where_trials
from fedstudy.methods.network.fedavg import FedAvg, ReviewRound, RoundTask, SumRound, TrainRound, by_trial, for_choice
from fedstudy.methods.own_model import ReleasePredictor
from fedstudy.methods.standing import stands_alone
from fedstudy.models.predictor import Predictor
from fedstudy.preprocess.fit_pipeline import with_own_shares
from fedstudy.problems import some_sites

BASE = "base"  # stands beside ALL among the kept epochs, for the model that other sites get
_KEPT = "kept"


class _Own(Message):
    """A site's own arrays after one round."""

    latest: State
    best: State  # as they were in the best of the rounds before

    def given(self, kept: Array, epoch: int) -> State:
        """Returns the best arrays, now that the coordinator has judged the latest, which are those of `epoch`."""
        return where_trials(kept == epoch, self.latest, self.best)


def _own_name(task: RoundTask, rounds_ago: int = 0) -> str:
    return f"own arrays of {task.version(rounds_ago)}"


def _judged_name(task: RoundTask, rounds_ago: int = 0) -> str:
    return f"own model of {task.version(rounds_ago)}"


def _method_of(arm: Arm) -> "Personalised":
    assert isinstance(arm.method, Personalised), "no other method has these tasks"
    return arm.method


def seen_apart(arm: Arm) -> Arm:
    """Returns the arm under the rules for a site that is seen by itself, as it is through its saved model."""
    return arm.model_copy(update={"rules": arm.rules.model_copy(update={"apart": True})})


class TrainWithOwn(TrainRound):
    """Reads the site's own arrays of the round before, and writes this round's."""

    leaves: ClassVar = "the change that training on its patients makes to the shared part of the network"

    kept: Array  # [trial]: the epochs behind the best model so far

    def run(self, site: Site) -> Sums:
        arm = site.arm(self.arm, Arm)
        method = _method_of(arm)
        if self.round > 1:
            before = site.store.read(_own_name(self, 1), _Own)
        else:
            before = _Own(latest=(first := method.first_own(site, self)), best=first)
        sums, latest = method.train_at(site, self, before.latest)
        best = before.given(self.kept, (self.round - 1) * arm.training.local_epochs) if arm.training.watched else {}
        site.store.add(_own_name(self), _Own(latest=latest, best=best))
        # Last round's stay, since this round may be asked for again.
        site.store.discard(_own_name(self, 2))
        return Sums(arrays=sums)


class Finished(Message):
    name: str | None  # of its own predictor


class FinishOwn(RoundTask, Task[Finished]):
    """Joins the site's own arrays to the shared ones that were kept, and writes the predictor."""

    release: ClassVar[Release] = "summary"
    leaves: ClassVar = "word that its own model is ready and stays here, or that it has too few patients for one"

    kept: Array

    def run(self, site: Site) -> Finished:
        arm = site.arm(self.arm, Arm)
        name = f"recipe {arm.recipe_digest()}, personalised by {self.version()}"
        wanted = stands_alone(site, seen_apart(arm), self.trials)
        if wanted and not site.store.has(name):
            own, epoch = site.store.read(_own_name(self), _Own), self.round * arm.training.local_epochs
            kept = own.given(self.kept, epoch) if arm.training.watched else own.latest
            model = _method_of(arm).joined(site, self, kept)
            fitted = with_own_shares(arm.pipeline(site.schema), site, self.arm, self.trials, model.preprocessing)
            site.store.add(name, Predictor(preprocessing=fitted, weights=model.weights))
        for spent in (_own_name(self), _own_name(self, 1), _judged_name(self)):
            site.store.discard(spent)
        return Finished(name=name if wanted else None)


class Personalised(FedAvg):
    """A subclass says which arrays are a site's own, and how a round trains them."""

    tasks: ClassVar[TaskKinds] = (TrainWithOwn, ReviewRound, SumRound, FinishOwn, ReleasePredictor)
    personalises: ClassVar = True

    @abstractmethod
    def first_own(self, site: Site, task: RoundTask) -> State:
        """Returns the site's own arrays before the first round."""

    @abstractmethod
    def train_at(self, site: Site, task: TrainRound, own: State) -> tuple[State, State]:
        """Trains for one round. Returns the site's part of the total, and its own arrays."""

    def joined(self, site: Site, task: RoundTask, own: State) -> Predictor:
        """Returns the site's own model: the task's shared one, with these arrays in their places."""
        return task.shared.with_weights(task.shared.weights | own)

    def reviewed_at(self, site: Site, task: RoundTask) -> Predictor:
        model = self.joined(site, task, site.store.read(_own_name(task), _Own).latest)
        if site.arm(task.arm, Arm).training.watched not in (None, "loss"):
            site.store.add(_judged_name(task), for_choice(model))
            site.store.discard(_judged_name(task, 1))
        return model

    def judged(self, task: RoundTask) -> Held:
        return _judged_name(task)

    def recalled(self, best: Best) -> State:
        return {_KEPT: best.epoch}

    def round_tasks(
        self, run: Run, number: int, shared: Predictor, memory: State, chosen: Mapping[str, Mask]
    ) -> Mapping[str, TrainRound]:
        return {
            site: TrainWithOwn(
                arm=run.arm.name, trials=run.trials, round=number, shared=shared, chosen=trials, kept=memory[_KEPT]
            )
            for site, trials in chosen.items()
        }

    def fit(self, run: Run) -> Fitted:
        fitted = super().fit(run)
        assert fitted.shared
        rounds = len(fitted.history[ALL]["train/loss"])
        task = FinishOwn(arm=run.arm.name, trials=run.trials, round=rounds, shared=fitted.shared, kept=fitted.kept[ALL])
        replies = run.federation.ask(dict.fromkeys(run.sites, task))
        own = {site: reply.name for site, reply in replies.items() if reply.name}
        small = [site for site in replies if site not in own]
        remark = "The shared model is used at {}, where patients are too few for a model of their own."
        remarks = [remark.format(some_sites(small))] if small else []
        return fitted.model_copy(update={"own": own, "remarks": [*fitted.remarks, *remarks]})


class InParts(Personalised):
    """One network is trained, of which some arrays are averaged and the others are each site's own.

    The averaged part is no model by itself. So a site with no part of its own gets another one, which `base` trains.
    """

    base: str = "fedavg"

    @property
    def base_name(self) -> str:
        return self.base

    def train_at(self, site: Site, task: TrainRound, own: State) -> tuple[State, State]:
        mine = {"shared": self.joined(site, task, own), "chosen": np.ones(len(task.trials), dtype=bool)}
        trained = task.model_copy(update=mine).train(site)
        sums = {name: by_trial(part, task.chosen) for name, part in trained.sums.items() if name not in own}
        return sums, moved_by(own, trained.moved)

    def fit(self, run: Run) -> Fitted:
        assert run.arm.base
        epochs = {ALL: run.epochs[BASE]} if BASE in run.epochs else {}
        of_base = replace(run, arm=run.arm.base, epochs=epochs, advance=lambda done: run.advance(done / 2))
        fit_base = partial(of_base.arm.method.fit, of_base)
        if run.left_out:
            return fit_base()  # only the site that is left out is scored
        own = replace(run, advance=lambda done: run.advance((1 + done) / 2))
        # Two large networks are not held at once.
        base, fitted = together(run.federation, [fit_base, partial(super().fit, own)], at_once=run.rounds_a_trip)
        return fitted.model_copy(update={"shared": base.shared, "kept": fitted.kept | {BASE: base.kept[ALL]}})

    def elsewhere(self) -> str:
        return f"; a site that did not train was given the model of {self.base}"


def moved_by(arrays: State, changes: State) -> State:
    return {name: (array + changes.get(name, 0)).astype(array.dtype) for name, array in arrays.items()}


def key_of(arm: Arm, trials: list[Trial]) -> tuple[object, ...]:
    """Returns the key under which a site remembers what stays the same through a batch's rounds."""
    return arm.name, arm.recipe_digest(), *trials
