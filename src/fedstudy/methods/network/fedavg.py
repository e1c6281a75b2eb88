"""Federated averaging (McMahan et al. 2017): w += server_rate x sum(n_k dw_k) / n."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedstudy.arrays import Array, Floats, Ints, Mask, State, pick, ratio
from fedstudy.codes import code
from fedstudy.data.cohort.splits import Trial, share_of
from fedstudy.data.records import Part
from fedstudy.evaluation.scoring.score_histograms import CountScores, counts_for_choice
from fedstudy.evaluation.scoring.scores import Held, added
from fedstudy.federation.site import Site
from fedstudy.federation.task import Release, Sums, Task
from fedstudy.federation.trips.strands import both
from fedstudy.federation.wire import Message
from fedstudy.methods.gradients.concealment import spans_few_rows
from fedstudy.methods.head_start.probe_fits import shared_start
from fedstudy.methods.method import ALL, Arm, Fitted, Method, Run, TaskKinds, during, network_of
from fedstudy.methods.network.best import Best, extended, of_parts, part_of
from fedstudy.methods.network.site_training import SiteTraining
from fedstudy.methods.standing import curve_parts, standings
from fedstudy.models.losses.periods import RISES, learnt_baseline
from fedstudy.models.neural.network import Start
from fedstudy.models.predictor import Predictor
from fedstudy.models.training import Training
from fedstudy.outcomes.counts import FINE
from fedstudy.preprocess.fitted import ScreenedStrata
from fedstudy.seeds import generator

_SHARE = "share"  # names the sum of the sites' weights, by which the summed changes are divided


def by_trial(array: Floats, factors: NDArray[Any]) -> Floats:
    """Multiplies each trial's part of `array` by its own factor."""
    return np.asarray((array.T * factors).T)


class RoundFigures(Message):
    figures: State  # "PART/METRIC": [trial]
    rows: State  # by PART: [trial]

    def weighted(self) -> State:
        """Returns the numbers of rows, and each figure that is a mean as a sum over those rows."""
        means = (name for name in self.figures if name.endswith(("/loss", "/accuracy")))
        return self.rows | {name: np.nan_to_num(self.figures[name]) * self.rows[part_of(name)] for name in means}


class Trained(NamedTuple):
    sums: State  # what the site releases
    moved: State  # the change to each weight, before it is weighted
    sizes: Ints  # [trial] training rows, or under dp patients
    epochs: Ints  # [trial]: how many lie behind the weights that were kept


class RoundTask(Message):
    arm: str
    trials: list[Trial]
    round: int
    shared: Predictor

    def within(self, site: Site) -> bool:
        return 1 <= self.round <= site.arm(self.arm, Arm).training.rounds

    def version(self, rounds_ago: int = 0) -> str:
        return f"{self.arm}, trials {self.trials[0]} to {self.trials[-1]}, after {self.round - rounds_ago}"


class TrainRound(RoundTask, Task[Sums]):
    """Trains for one round, and returns the weighted change. It depends on nothing stored, so it can be repeated."""

    release: ClassVar[Release] = "sum"
    leaves: ClassVar[str] = "the change that training on its patients makes to the shared network"
    limbs: ClassVar[int] = 2

    chosen: Array  # [trial]: whether the site takes part

    def shows_records(self, site: Site) -> bool:
        return spans_few_rows(site, site.arm(self.arm, Arm), self.trials, self.shared.preprocessing)

    def once(self) -> str:
        return f"round {self.round}"

    def run(self, site: Site) -> Sums:
        return Sums(arrays=self.train(site).sums)

    def train(self, site: Site, offset: State | None = None) -> Trained:
        arm, before = site.arm(self.arm, Arm), self.shared.weights
        assert isinstance(arm.method, FedAvg)
        rows = SiteTraining(site, arm, self.trials, self.shared.preprocessing)
        trainer = rows.trainer(Start(before, arm.training, pull=arm.method.pull(), offset=offset), arm.method)
        epochs = arm.training.local_epochs
        watched = arm.training.keep_best_local if epochs > 1 else None
        best, choosing = Best.before_training(before, len(self.trials)), Training(keep_best=watched)
        for epoch in range(epochs):
            loss = rows.epoch(trainer, (self.round - 1) * epochs + epoch, self.chosen)
            if watched:
                latest = trainer.weights()
                best = best.after(epoch + 1, latest, rows.validate(latest, watched), choosing, site.schema.outcome)
        trained, still = best.weights if watched else trainer.weights(), network_of(arm).still(pick(before, 0))
        sizes = rows.sizes
        site.store.add(self.version(), RoundFigures(figures={"train/loss": loss}, rows={"train": sizes * self.chosen}))

        moved = {name: after.astype(np.float64) - before[name] for name, after in trained.items() if name not in still}
        moved = rows.first_update(self.version(), moved)
        share = arm.method.share(sizes) * self.chosen
        sums = {name: by_trial(change, share) for name, change in moved.items()} | {_SHARE: share}
        return Trained(sums, moved, sizes, best.epoch if watched else np.full(len(sizes), epochs))


class _Reviewing(RoundTask):
    """The site's training loss in a round, and how the round's shared model does on its validation rows."""

    parts: list[str]

    def figures(self, site: Site, parts: Collection[str]) -> RoundFigures:
        """Returns the figures of these parts. Any other part has NaN, and no rows."""
        nothing = np.full(len(self.trials), np.nan)
        idle = RoundFigures(figures={"train/loss": nothing}, rows={"train": np.zeros(len(self.trials))})
        trained = site.store.find(self.version(), RoundFigures) or idle
        site.store.discard(self.version(rounds_ago=1))
        arm = site.arm(self.arm, Arm)
        assert isinstance(arm.method, FedAvg)
        model = arm.method.reviewed_at(site, self)
        training = SiteTraining(site, arm, self.trials, model.preprocessing)
        figures = trained.figures | training.validate(model.weights, arm.training.watched)
        rows = trained.rows | {"validation": np.array([len(site.rows(one, Part.VALIDATION)) for one in self.trials])}
        return RoundFigures(
            figures=of_parts(figures, parts), rows={part: own * (part in parts) for part, own in rows.items()}
        )


class ReviewRound(_Reviewing, Task[RoundFigures]):
    release: ClassVar[Release] = "summary"
    leaves: ClassVar = "its loss in each round of training, if every site has enough patients to show one"

    def held(self, reply: RoundFigures) -> str:
        return "its loss in a round of training" if any(map(np.any, reply.rows.values())) else "word that a round ended"

    def run(self, site: Site) -> RoundFigures:
        return self.figures(site, set(self.parts) & set(curve_parts(site, self.trials)))


class SumRound(_Reviewing, Task[Sums]):
    """Adds to a total, for the parts in which some site has too few patients to show its own figures."""

    release: ClassVar[Release] = "sum"
    leaves: ClassVar = "its patients' summed loss in each round of training"

    def run(self, site: Site) -> Sums:
        return Sums(arrays=self.figures(site, self.parts).weighted())


class _Checkpoint(Message):
    round: int = 0
    weights: State
    best: Best
    history: dict[str, State] = {}
    memory: State = {}  # what the coordinator carries between rounds, beside the weights
    ahead: State = {}  # the next round's total, if it came in the same trip as this round's review


class FedAvg(Method):
    """A subclass changes the sites' loss by `pull`, their weights by `share`, or the update by `server_step`."""

    participation: Annotated[float, Field(gt=0, le=1)] = 1.0
    weighting: Literal["samples", "equal"] = "samples"
    server_rate: Annotated[float, Field(gt=0)] = 1.0

    tasks: ClassVar[TaskKinds] = (TrainRound, ReviewRound, SumRound)
    averages_rounds: ClassVar = True
    keeps_dp: ClassVar = True

    def describe(self) -> str:
        return "federated averaging"

    def summary(self) -> str:
        return "Federated: in each round, hospitals train a shared model and their changes are averaged."

    def options(self) -> list[str]:
        phrases = {
            f"a share of {self.participation:g} of the sites in each round": self.samples_sites,
            "sites weighted equally": self.weighting == "equal",
            f"a server rate of {self.server_rate:g}": self.server_rate != 1,
        }
        return [phrase for phrase, applies in phrases.items() if applies]

    @property
    def samples_sites(self) -> bool:
        return self.participation < 1

    def pull(self) -> float:
        """Returns how strongly a site's weights are drawn back to the shared ones."""
        return 0.0

    def share(self, rows: Ints) -> Ints:
        """Returns a site's weight [trial] in the average, from its training rows [trial]."""
        return rows if self.weighting == "samples" else np.minimum(rows, 1)

    def fewest_sites(self, sites: int) -> int:
        return max(share_of(sites, self.participation), 1)

    def round_tasks(
        self, run: Run, number: int, shared: Predictor, memory: State, chosen: Mapping[str, Mask]
    ) -> Mapping[str, TrainRound]:
        """Returns each site's task for a round, given the trials [trial] in which it is chosen."""
        return {
            site: TrainRound(arm=run.arm.name, trials=run.trials, round=number, shared=shared, chosen=trials)
            for site, trials in chosen.items()
            if trials.any()
        }

    def server_step(self, changes: State, memory: State, sums: State) -> tuple[State, State]:
        """Turns the parameters' averaged changes into their step before `server_rate`, and returns the next memory too.

        Arrays are [trial, ...]. `memory` is empty in the first round, and `sums` is the round's whole total.
        """
        return changes, memory

    def recalled(self, best: Best) -> State:
        """Returns what `round_tasks` finds in its `memory` about the best model so far."""
        return {}

    def reviewed_at(self, site: Site, task: RoundTask) -> Predictor:
        """Returns the model that a site validates after a round."""
        return task.shared

    def judged(self, task: RoundTask) -> Held:
        """Returns that model as it is sent or named, for the sites' scores to be counted together."""
        return for_choice(task.shared)

    def fit(self, run: Run) -> Fitted:
        # An arm can be another's base.
        with run.sole_fit(name := f"rounds of {run.arm.name}"):
            return self._fit(run, name)

    def _fit(self, run: Run, name: str) -> Fitted:
        preprocessing, standing = both(run.federation, run.shared_preprocessing, partial(standings, run))
        reached = run.checkpoints.find(name, _Checkpoint)
        if reached is None:
            weights = shared_start(run, preprocessing)
            reached = _Checkpoint(weights=weights, best=Best.before_training(weights, len(run.trials)))
        # One site's figures are the total less the others', so all sites show theirs or none does.
        shown = [part for part in ("train", "validation") if all(part in one.curves for one in standing.values())]
        sampling = not run.arm.rules.sampled or all(one.alone for one in standing.values())
        while reached.round < _rounds(run) and reached.best.active.any():
            reached = self._round(run, preprocessing, reached, shown, sampling)
            run.checkpoints.save(name, reached)
            run.advance(reached.round / _rounds(run))
        shared = Predictor(preprocessing=preprocessing, weights=reached.best.weights)
        return Fitted(shared=shared, history=reached.history, kept={ALL: reached.best.epoch})

    def _round(
        self, run: Run, preprocessing: State, before: _Checkpoint, shown: list[str], sampling: bool
    ) -> _Checkpoint:
        number, active, training = before.round + 1, before.best.active, run.arm.training
        epoch = number * training.local_epochs

        def trained(at: int, weights: State, memory: State, best: Best) -> State:
            shared = Predictor(preprocessing=preprocessing, weights=weights)
            chosen = {site: (drawn | (not sampling)) & active for site, drawn in self._participants(run, at).items()}
            with during(run.arm.name, at):
                return run.federation.total(self.round_tasks(run, at, shared, memory | self.recalled(best), chosen))

        def reviewed() -> dict[str, State]:
            with during(run.arm.name, number):
                return _review(self, run, number, Predictor(preprocessing=preprocessing, weights=weights), shown)

        sums = before.ahead or trained(number, before.weights, before.memory, before.best)
        weights, memory = self._averaged(before, sums, network_of(run.arm).buffers(pick(before.weights, 0)))
        if number < _rounds(run) and run.rounds_a_trip > 1 and not self._awaits_review(before.best, epoch, training):
            latest = before.best.model_copy(update={"epoch": np.full(len(active), epoch)})
            ahead, figures = both(run.federation, partial(trained, number + 1, weights, memory, latest), reviewed)
        else:
            ahead, figures = {}, reviewed()
        return _Checkpoint(
            round=number,
            weights=weights,
            memory=memory,
            ahead=ahead,
            best=before.best.after(epoch, weights, figures[ALL], training, run.schema.outcome),
            history={site: extended(before.history.get(site, {}), latest, active) for site, latest in figures.items()},
        )

    def _awaits_review(self, best: Best, epoch: int, training: Training) -> bool:
        """Whether the review at this epoch could change the next round's tasks, as by ending a trial's patience."""
        may_stop = best.active & (epoch - best.epoch >= (training.patience or np.inf))
        return bool(training.watched and (may_stop.any() or self.recalled(best)))

    def _participants(self, run: Run, number: int) -> dict[str, Mask]:
        """Marks for each site the trials in which it trains this round."""
        sites = sorted(run.sites, key=code)
        count = self.fewest_sites(len(sites))
        places = [
            generator(run.seed, trial.draw, "participants", number).permutation(len(sites)) for trial in run.trials
        ]
        return dict(zip(sites, count > np.array(places).T, strict=True))

    def _averaged(self, before: _Checkpoint, sums: State, buffers: set[str]) -> tuple[State, State]:
        # Counters are not averaged. Running statistics are, but a server step could make a variance negative.
        changes = {
            name: by_trial(sums[name], 1 / np.maximum(sums[_SHARE], 1))
            for name, array in before.weights.items()
            if np.issubdtype(array.dtype, np.floating) and name in sums
        }
        parameters = {name: change for name, change in changes.items() if name not in buffers}
        steps, memory = self.server_step(parameters, before.memory, sums)
        changes |= {name: self.server_rate * step for name, step in steps.items()}
        weights = {name: (array + changes.get(name, 0)).astype(array.dtype) for name, array in before.weights.items()}
        return weights, memory


def _rounds(run: Run) -> int:
    return -(-run.epochs.get(ALL, run.arm.training.epochs) // run.arm.training.local_epochs)


def for_choice(model: Predictor) -> Predictor:
    """Gives a model of survival the baseline that it has learnt, since it has no other while it trains."""
    return model.with_baseline(learnt_baseline(model.preprocessing, model.weights)) if RISES in model.weights else model


def _review(method: FedAvg, run: Run, number: int, shared: Predictor, shown: list[str]) -> dict[str, State]:
    """Returns the round's figures at each site, and over all of them."""
    review = ReviewRound(arm=run.arm.name, trials=run.trials, round=number, shared=shared, parts=shown)
    # Without the screening's word, nobody knows whether all sites together have enough patients.
    screened = ScreenedStrata.find(shared.preprocessing)
    validates = screened.validates.all() if screened else "validation" in shown
    summable = ["train"] * bool(screened) + ["validation"] * bool(validates)
    others, watched = [part for part in summable if part not in shown], run.arm.training.watched

    def of_others() -> list[State]:
        task = SumRound(**dict(review, parts=others))
        return [run.federation.total(dict.fromkeys(run.sites, task))] if others else []

    replies, summed = both(run.federation, partial(run.federation.ask, dict.fromkeys(run.sites, review)), of_others)
    sums = added([*(reply.weighted() for reply in replies.values()), *summed])
    overall = {name: ratio(sums[name], sums[part_of(name)]) for name in sums if "/" in name}
    overall, outcome = of_parts(overall, ["train", "validation"] if validates else ["train"]), run.schema.outcome
    if watched and not validates:
        overall[f"validation/{watched}"] = overall["validation/loss"]
    elif watched and watched != "loss":
        bins = FINE if outcome.metrics[watched].needs_scores else 0
        judged = [method.judged(review)]
        task = CountScores(arm=run.arm.name, trials=run.trials, predictors=judged, part=Part.VALIDATION, bins=bins)
        counts = counts_for_choice(run.federation, dict.fromkeys(run.sites, task), outcome, run.arm.rules)
        overall[f"validation/{watched}"] = outcome.metrics[watched].compute(counts)
    return {site: reply.figures for site, reply in replies.items()} | {ALL: overall}
