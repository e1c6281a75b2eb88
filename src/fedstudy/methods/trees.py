"""Boosting's loops: across sites from summed histograms, and at one site."""

import hashlib
from collections.abc import Iterator
from itertools import count
from typing import ClassVar

import numpy as np

from fedstudy.data.records import Floats, Ints, Mask
from fedstudy.data.splits import Trial
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.federation.site import Site
from fedstudy.federation.task import Sums, Task
from fedstudy.federation.wire import Array, Message, State, encode, pick
from fedstudy.methods.history import during
from fedstudy.methods.method import Run
from fedstudy.models.boosting import Boosting
from fedstudy.models.forest import Forest, Ground, Grown
from fedstudy.models.grower import Grower
from fedstudy.models.histograms import BinnedRows
from fedstudy.models.model import Recipe

# Writing after every pass would take longer than the pass.
_PASSES_TO_A_CHECKPOINT = 60


def boosting_of(recipe: Recipe) -> Boosting:
    assert isinstance(recipe.model, Boosting), "only boosting has trees"
    return recipe.model


def _training(
    site: Site, recipe: Recipe, trials: list[Trial], preprocessing: State, cross_fit: bool = True
) -> Iterator[tuple[Ground, Floats, Ints]]:
    """Each trial's ground, inputs and labels."""
    pipeline = recipe.pipeline(site.schema)
    for at, rows in enumerate(pipeline.training_rows(site, preprocessing, trials)):
        fitted = pick(preprocessing, at)
        inputs = pipeline.apply(fitted, rows.features, rows.groups if cross_fit else None)
        yield Ground.of(recipe.training, fitted), inputs, rows.labels


class _Bins(Message):
    preprocessing: State

    def name(self) -> str:
        return f"bins {hashlib.sha256(encode(self)).hexdigest()}"


class Kept(Message):
    pass


class KeepBins(Task[Kept]):
    """Stores the shared preprocessing under its digest, so that hundreds of passes need only name it."""

    release: ClassVar = "summary"

    arm: str
    trials: list[Trial]
    bins: _Bins

    def run(self, site: Site) -> Kept:
        boosting_of(site.arm(self.arm, Recipe))
        site.store.add(self.bins.name(), self.bins)
        return Kept()


class _Wanted(Message):
    forest: Forest
    nodes: Array


class SumGradients(Task[Sums]):
    """The histograms of some nodes, named by their trial's place in `trials`.

    It brings the whole forest, so a site that has just restarted gives the same reply as one that followed along.
    """

    release: ClassVar = "sum"

    arm: str
    trials: list[Trial]
    bins: str
    wanted: dict[int, _Wanted]

    def run(self, site: Site) -> Sums:
        recipe = site.arm(self.arm, Recipe)
        if any(len(wanted.forest.ends) >= boosting_of(recipe).trees for wanted in self.wanted.values()):
            raise ValueError("The arm has no more trees to grow")

        def binned() -> list[BinnedRows]:
            preprocessing = site.store.read(self.bins, _Bins).preprocessing
            return [BinnedRows(*trial) for trial in _training(site, recipe, self.trials, preprocessing)]

        rows = site.remember("binned rows", (self.arm, self.bins, tuple(self.trials)), binned)
        return Sums(arrays={str(at): rows[at].histograms(each.forest, each.nodes) for at, each in self.wanted.items()})


TREE_TASKS = (KeepBins, SumGradients)


class _Checkpoint(Message):
    trials: list[Grown]


def grow_across(run: Run, preprocessing: State) -> State:
    """Each pass serves every trial that is not done, wherever it has got to."""
    from fedstudy.models import booster

    model, name, bins = boosting_of(run.arm), f"trees of {run.arm.name}", _Bins(preprocessing=preprocessing)
    grounds = [Ground.of(run.arm.training, pick(preprocessing, at)) for at in range(len(run.trials))]
    reached = run.checkpoints.find(name, _Checkpoint) or _Checkpoint(trials=[Grown.bare()] * len(grounds))
    growers = [Grower(model, *trial) for trial in zip(grounds, reached.trials, strict=True)]
    with during(run.arm.name, min(grower.rounds for grower in growers) + 1):
        run.federation.ask(dict.fromkeys(run.sites, KeepBins(arm=run.arm.name, trials=run.trials, bins=bins)))
    stored = bins.name()
    for passes in count(1):
        busy = {at: grower for at, grower in enumerate(growers) if not grower.done}
        if not busy:
            break
        wanted = {at: _Wanted(forest=grower.forest, nodes=grower.wanted()) for at, grower in busy.items()}
        task = SumGradients(arm=run.arm.name, trials=run.trials, bins=stored, wanted=wanted)
        with during(run.arm.name, min(grower.rounds for grower in growers) + 1):
            total = run.federation.total(dict.fromkeys(run.sites, task))
        for at, grower in busy.items():
            grower.absorb(total[str(at)])
        if passes % _PASSES_TO_A_CHECKPOINT == 0 or all(grower.done for grower in growers):
            run.checkpoints.save(name, _Checkpoint(trials=[grower.grown for grower in growers]))
        run.advance(float(np.mean([grower.rounds for grower in growers])) / model.trees)
    return booster.as_state(
        [booster.written(ground, grower.grown) for ground, grower in zip(grounds, growers, strict=True)]
    )


def no_trees(recipe: Recipe, preprocessing: State) -> State:
    """Boosters that give every patient the training rows' class shares, to be continued."""
    from fedstudy.models import booster

    grounds = (Ground.of(recipe.training, pick(preprocessing, at)) for at in range(len(preprocessing["classes"])))
    return booster.as_state(
        [booster.written(ground, Grown.bare(), boosting_of(recipe).dropout > 0) for ground in grounds]
    )


def grow_at(site: Site, recipe: Recipe, trials: list[Trial], preprocessing: State) -> State:
    """The same passes as across sites, on one site's rows. DART is left to XGBoost."""
    from fedstudy.models import booster

    model, boosters = boosting_of(recipe), []
    if model.dropout:
        start, everyone = no_trees(recipe, preprocessing), np.ones(len(trials), dtype=bool)
        return add_trees(site, recipe, trials, preprocessing, start, model.trees, everyone, cross_fit=True)
    for ground, inputs, labels in _training(site, recipe, trials, preprocessing):
        rows, grower = BinnedRows(ground, inputs, labels), Grower(model, ground, Grown.bare())
        while not grower.done:
            stop_if_cancelled()
            grower.absorb(rows.histograms(grower.forest, grower.wanted()))
        boosters.append(booster.written(ground, grower.grown))
    return booster.as_state(boosters)


def add_trees(
    site: Site,
    recipe: Recipe,
    trials: list[Trial],
    preprocessing: State,
    weights: State,
    rounds: int,
    learns: Mask,
    cross_fit: bool,
) -> State:
    """XGBoost continues the boosters of the trials that `learns` marks."""
    from fedstudy.models import booster

    boosters, settings = booster.in_state(weights), boosting_of(recipe).xgboost_settings()
    for at, (ground, inputs, labels) in enumerate(_training(site, recipe, trials, preprocessing, cross_fit)):
        if learns[at] and len(labels):
            seed = int(site.rng(trials[at], "dropout").integers(2**31))
            boosters[at] = booster.continued(boosters[at], ground, inputs, labels, rounds, seed=seed, **settings)
    return booster.as_state(boosters)
