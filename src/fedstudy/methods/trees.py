"""Boosting's loops: across sites from summed histograms, and at one site. Numba and XGBoost load on first use."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fedstudy.arrays import Array, Floats, Mask, State, pick
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Rows
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.federation.site import Site
from fedstudy.federation.task import Release, Sums, Task
from fedstudy.federation.wire import Message, encode
from fedstudy.methods.method import Run
from fedstudy.methods.network.history import during
from fedstudy.models.model import Recipe
from fedstudy.models.trees.boosting import Boosting
from fedstudy.models.trees.forest import Forest, Ground, Grown

if TYPE_CHECKING:
    from fedstudy.models.trees.grower import Grower

# Writing after every pass would take longer than the pass.
_PASSES_TO_A_CHECKPOINT = 60


def boosting_of(recipe: Recipe) -> Boosting:
    assert isinstance(recipe.model, Boosting), "only boosting has trees"
    return recipe.model


def _training(
    site: Site, recipe: Recipe, trials: list[Trial], preprocessing: State, cross_fit: bool = True
) -> Iterator[tuple[Ground, Rows]]:
    """Each trial's ground, and its training rows with the model's inputs as their features."""
    pipeline = recipe.pipeline(site.schema)
    for at, rows in enumerate(pipeline.training_rows(site, preprocessing, trials)):
        fitted = pick(preprocessing, at)
        inputs = pipeline.apply(fitted, rows.features, rows.groups if cross_fit else None)
        yield Ground.of(recipe, fitted), replace(rows, features=inputs)


class _Bins(Message):
    preprocessing: State

    def name(self) -> str:
        return f"bins {hashlib.sha256(encode(self)).hexdigest()}"


class Kept(Message):
    pass


class KeepBins(Task[Kept]):
    """Stores the shared preprocessing under its digest, so that hundreds of passes need only name it."""

    release: ClassVar = "summary"
    leaves: ClassVar = "word that it has stored the trees' bins"
    needs: ClassVar = Boosting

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


class _OfNodes(Task[Sums]):
    """Sums for some nodes, named by their trial's place in `trials`.

    It brings the whole forest, so a site that has just restarted gives the same reply as one that followed along.
    """

    release: ClassVar[Release] = "sum"
    exact: ClassVar = True
    needs: ClassVar = Boosting

    arm: str
    trials: list[Trial]
    bins: str
    wanted: dict[int, _Wanted]

    def histograms(self, site: Site) -> Iterator[tuple[int, Floats]]:
        from fedstudy.models.trees.histograms import BinnedRows

        recipe = site.arm(self.arm, Recipe)
        if any(len(wanted.forest.ends) >= boosting_of(recipe).trees for wanted in self.wanted.values()):
            raise ValueError("The arm has no more trees to grow")

        def binned() -> list[BinnedRows]:
            preprocessing = site.store.read(self.bins, _Bins).preprocessing
            return [BinnedRows(*trial) for trial in _training(site, recipe, self.trials, preprocessing)]

        rows = site.remember("binned rows", (self.arm, self.bins, tuple(self.trials)), binned)
        return ((at, rows[at].histograms(each.forest, each.nodes)) for at, each in self.wanted.items())


class CountInBins(_OfNodes):
    """Patients [node, bin], from which the coordinator joins bins into cells. It stores none of them."""

    leaves: ClassVar = "counts of its patients by branch of a tree and band of one column"
    limbs: ClassVar = 2

    def run(self, site: Site) -> Sums:
        return Sums(arrays={str(at): sums[..., 2] for at, sums in self.histograms(site)})


class SumGradients(_OfNodes):
    """[cell, (gradient, hessian)]. With no cells named it is [node, bin, (gradient, hessian, patients)]."""

    leaves: ClassVar = "sums of prediction errors over groups of its patients, for growing trees"

    ends: dict[int, Array] | None = None  # [node, bin]: the last bin of each cell

    def within(self, site: Site) -> bool:
        return self.ends is not None or site.limits.min_count == 1

    def run(self, site: Site) -> Sums:
        from fedstudy.models.trees.gradient_cells import by_cell

        ends = self.ends
        return Sums(
            arrays={
                str(at): sums if ends is None else by_cell(sums[..., :2], ends[at])
                for at, sums in self.histograms(site)
            }
        )


TREE_TASKS = (KeepBins, CountInBins, SumGradients)


class _Checkpoint(Message):
    trials: list[Grown]


def grow_across(run: Run, preprocessing: State) -> State:
    """Each pass serves every trial that is not done, wherever it has got to."""
    from fedstudy.models.trees import booster
    from fedstudy.models.trees.grower import Grower

    model, name, bins = boosting_of(run.arm), f"trees of {run.arm.name}", _Bins(preprocessing=preprocessing)
    grounds = [Ground.of(run.arm, pick(preprocessing, at)) for at in range(len(run.trials))]
    reached = run.checkpoints.find(name, _Checkpoint) or _Checkpoint(trials=[Grown.bare()] * len(grounds))
    growers = [Grower(model, *trial) for trial in zip(grounds, reached.trials, strict=True)]
    with during(run.arm.name, min(grower.rounds for grower in growers) + 1):
        run.federation.ask(dict.fromkeys(run.sites, KeepBins(arm=run.arm.name, trials=run.trials, bins=bins)))
    stored = bins.name()
    for passes in count(1):
        busy = {at: grower for at, grower in enumerate(growers) if not grower.done}
        if not busy:
            break
        with during(run.arm.name, min(grower.rounds for grower in growers) + 1):
            _grow_a_level(run, stored, busy)
        if passes % _PASSES_TO_A_CHECKPOINT == 0 or all(grower.done for grower in growers):
            run.checkpoints.save(name, _Checkpoint(trials=[grower.grown for grower in growers]))
        run.advance(float(np.mean([grower.rounds for grower in growers])) / model.trees)
    return booster.as_state(
        [booster.written(ground, grower.grown) for ground, grower in zip(grounds, growers, strict=True)]
    )


def _grow_a_level(run: Run, bins: str, growers: dict[int, "Grower"]) -> None:
    """Real sites are asked for counts first, so that the hub never sees the gradients of too few patients."""
    wanted = {at: _Wanted(forest=grower.forest, nodes=grower.wanted()) for at, grower in growers.items()}

    def total(kind: type[_OfNodes], **fields: object) -> State:
        task = kind(arm=run.arm.name, trials=run.trials, bins=bins, wanted=wanted, **fields)
        return run.federation.total(dict.fromkeys(run.sites, task))

    if run.federation.simulated or run.arm.rules.min_count == 1:
        histograms = total(SumGradients)
        for at, grower in growers.items():
            grower.absorb_bins(histograms[str(at)])
        return
    patients = total(CountInBins)
    cells = total(SumGradients, ends={at: grower.join(patients[str(at)]) for at, grower in growers.items()})
    for at, grower in growers.items():
        grower.absorb(cells[str(at)])


def no_trees(recipe: Recipe, preprocessing: State) -> State:
    """Boosters that give every patient the training rows' class shares, to be continued."""
    from fedstudy.models.trees import booster

    grounds = (Ground.of(recipe, pick(preprocessing, at)) for at in range(len(preprocessing["strata"])))
    return booster.as_state(
        [booster.written(ground, Grown.bare(), boosting_of(recipe).dropout > 0) for ground in grounds]
    )


def grow_at(site: Site, recipe: Recipe, trials: list[Trial], preprocessing: State) -> State:
    """The same passes as across sites, on one site's rows. DART is left to XGBoost."""
    from fedstudy.models.trees import booster
    from fedstudy.models.trees.grower import Grower
    from fedstudy.models.trees.histograms import BinnedRows

    model, boosters = boosting_of(recipe), []
    if model.dropout:
        start, everyone = no_trees(recipe, preprocessing), np.ones(len(trials), dtype=bool)
        return add_trees(site, recipe, trials, preprocessing, start, model.trees, everyone, cross_fit=True)
    for ground, rows in _training(site, recipe, trials, preprocessing):
        binned, grower = BinnedRows(ground, rows), Grower(model, ground, Grown.bare())
        while not grower.done:
            stop_if_cancelled()
            grower.absorb_bins(binned.histograms(grower.forest, grower.wanted()))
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
    from fedstudy.models.trees import booster

    boosters, settings = booster.in_state(weights), boosting_of(recipe).xgboost_settings()
    for at, (ground, rows) in enumerate(_training(site, recipe, trials, preprocessing, cross_fit)):
        if learns[at] and len(np.unique(rows.patients)) >= ground.min_count:
            seed = int(site.rng(trials[at], "dropout").integers(2**31))
            boosters[at] = booster.continued(boosters[at], ground, rows, rounds, seed=seed, **settings)
    return booster.as_state(boosters)
