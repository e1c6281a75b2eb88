"""Boosting's loops: across sites from summed histograms, and at one site. Numba and XGBoost load on first use."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fedstudy.arrays import Array, Floats, Mask, State, pick, stack
from fedstudy.cores import LARGE, side_by_side
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Rows
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.federation.site import Site
from fedstudy.federation.task import Release, Sums, Task
from fedstudy.federation.wire import Message, encode
from fedstudy.methods.method import Arm, Run, during
from fedstudy.models.losses.loss import fitted_anew, loss_of
from fedstudy.models.predictor import Predictor, Recipe
from fedstudy.models.trees import booster
from fedstudy.models.trees.boosting import Boosting
from fedstudy.models.trees.forest import Forest, Grown, TreeSetup
from fedstudy.models.trees.outcome_bands import band_search
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.step import trials_in

if TYPE_CHECKING:
    from fedstudy.models.trees.grower import Grower
    from fedstudy.models.trees.histograms import BinnedRows

_PERIODS = "periods of "  # goes before a trial's place, in the name of its sums by period
# Writing after every pass would take longer than the pass.
_PASSES_TO_A_CHECKPOINT = 60


def _model_of(recipe: Recipe) -> Boosting:
    assert isinstance(recipe.model, Boosting), "only boosting has trees"
    return recipe.model


def _training(
    site: Site, recipe: Recipe, trials: list[Trial], preprocessing: State, cross_fit: bool = True
) -> Iterator[tuple[TreeSetup, Rows]]:
    """Yields each trial's setup, and its training rows with the model's inputs as their features.

    Without `cross_fit`, the preprocessing is another site's, whose bands or grid need not span these rows.
    """
    pipeline = recipe.pipeline(site.schema)
    loss = loss_of(pipeline)
    for at, rows in enumerate(pipeline.training_rows(site, preprocessing, trials)):
        fitted = pick(preprocessing, at)
        inputs = pipeline.apply(fitted, rows.features, rows.groups if cross_fit else None)
        if not cross_fit:
            fitted = pick(fitted_anew(loss.own_steps() + band_search(pipeline), stack([fitted]), [rows]), 0)
        yield TreeSetup.of(recipe, loss, fitted), replace(rows, features=inputs)


class _Bins(Message):
    preprocessing: State

    def name(self) -> str:
        return f"bins {hashlib.sha256(encode(self)).hexdigest()}"


class Stored(Message):
    """An empty reply."""


class KeepBins(Task[Stored]):
    """Stores the shared preprocessing under its digest, so that hundreds of passes need only name it."""

    release: ClassVar = "summary"
    leaves: ClassVar = "word that it has stored the trees' bins"
    needs: ClassVar = Boosting

    arm: str
    trials: list[Trial]
    bins: _Bins

    def run(self, site: Site) -> Stored:
        _model_of(site.arm(self.arm, Recipe))
        site.store.add(self.bins.name(), self.bins)
        return Stored()


class _Wanted(Message):
    forest: Forest
    nodes: Array
    periods: bool = False  # whether the sums for the baseline hazard are wanted too


class _OfNodes(Task[Sums]):
    """Asks for the sums of some nodes, named by their trial's place in `trials`.

    It brings the whole forest, so a site that has just restarted gives the same reply as one that followed along.
    """

    release: ClassVar[Release] = "sum"
    exact: ClassVar = True
    needs: ClassVar = Boosting

    arm: str
    trials: list[Trial]
    bins: str
    wanted: dict[int, _Wanted]

    def histograms(self, site: Site) -> list[tuple[int, Floats]]:
        rows = self.binned(site)

        def of(at: int) -> tuple[int, Floats]:
            return at, rows[at].histograms(self.wanted[at].forest, self.wanted[at].nodes)

        return side_by_side(of, list(self.wanted), worth_it=rows[0].size >= LARGE)

    def binned(self, site: Site) -> list["BinnedRows"]:
        from fedstudy.models.trees.histograms import BinnedRows

        recipe = site.arm(self.arm, Recipe)
        if any(len(wanted.forest.ends) >= _model_of(recipe).trees for wanted in self.wanted.values()):
            raise ValueError("The arm has no more trees to grow")

        def binned() -> list[BinnedRows]:
            preprocessing = site.store.read(self.bins, _Bins).preprocessing
            return [BinnedRows(*trial) for trial in _training(site, recipe, self.trials, preprocessing)]

        return site.remember("binned rows", (self.arm, self.bins, tuple(self.trials)), binned)


class CountInBins(_OfNodes):
    """Counts patients [node, bin], so that the coordinator can join bins into cells. It stores no count."""

    leaves: ClassVar = "counts of its patients by branch of a tree and band of one column"
    limbs: ClassVar = 2

    def run(self, site: Site) -> Sums:
        return Sums(arrays={str(at): sums[..., 2] for at, sums in self.histograms(site)})


class SumGradients(_OfNodes):
    """Sums [cell, (gradient, hessian)], or with no cells named [node, bin, (gradient, hessian, patients)]."""

    leaves: ClassVar = (
        "sums of prediction errors over groups of its patients, and for survival over periods of follow-up, "
        "for growing trees"
    )

    ends: dict[int, Array] | None = None  # [node, bin]: the last bin of each cell

    def within(self, site: Site) -> bool:
        return self.ends is not None or site.limits.min_count == 1

    def run(self, site: Site) -> Sums:
        from fedstudy.models.trees.histograms import by_cell

        ends, each, rows = self.ends, self.histograms(site), self.binned(site)
        cells = {str(at): sums if ends is None else by_cell(sums[..., :2], ends[at]) for at, sums in each}
        periods = {f"{_PERIODS}{at}": rows[at].by_period(own.forest) for at, own in self.wanted.items() if own.periods}
        return Sums(arrays=cells | periods)


class _Checkpoint(Message):
    trials: list[Grown]


def _setups(arm: Arm, pipeline: Pipeline, preprocessing: State) -> list[TreeSetup]:
    return [TreeSetup.of(arm, loss_of(pipeline), pick(preprocessing, at)) for at in range(trials_in(preprocessing))]


def fit_across(run: Run, preprocessing: State) -> Predictor:
    """Grows the trees a level at a time. Each pass serves every trial that is not done, wherever it has got to."""
    from fedstudy.models.trees.grower import Grower

    model, name, bins = _model_of(run.arm), f"trees of {run.arm.name}", _Bins(preprocessing=preprocessing)
    setups = _setups(run.arm, run.pipeline, preprocessing)
    reached = run.checkpoints.find(name, _Checkpoint) or _Checkpoint(trials=list(map(Grown.bare, setups)))
    growers = [Grower(model, *trial) for trial in zip(setups, reached.trials, strict=True)]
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
    boosters = [booster.written(setup, grower.grown) for setup, grower in zip(setups, growers, strict=True)]
    return Predictor(preprocessing=preprocessing, weights=booster.as_state(boosters))


def _grow_a_level(run: Run, bins: str, growers: dict[int, "Grower"]) -> None:
    """Makes one pass. Real sites give counts first, so that the hub never sees the gradients of too few patients."""
    wanted = {
        at: _Wanted(forest=grower.forest, nodes=grower.wanted(), periods=grower.wants_periods)
        for at, grower in growers.items()
    }

    def total(kind: type[_OfNodes], **fields: object) -> State:
        task = kind(arm=run.arm.name, trials=run.trials, bins=bins, wanted=wanted, **fields)
        sums = run.federation.total(dict.fromkeys(run.sites, task))
        for at in (at for at in growers if f"{_PERIODS}{at}" in sums):
            growers[at].refit(sums[f"{_PERIODS}{at}"])
        return sums

    if run.federation.simulated or run.arm.rules.min_count == 1:
        histograms = total(SumGradients)
        for at, grower in growers.items():
            grower.absorb_bins(histograms[str(at)])
        return
    patients = total(CountInBins)
    cells = total(SumGradients, ends={at: grower.join(patients[str(at)]) for at, grower in growers.items()})
    for at, grower in growers.items():
        grower.absorb(cells[str(at)])


def unfitted(arm: Arm, pipeline: Pipeline, preprocessing: State, sites: int) -> Predictor:
    """Returns boosters with no tree, which predict what the null model does."""
    setups = _setups(arm, pipeline, preprocessing)
    boosters = [booster.written(setup, Grown.bare(setup), _model_of(arm).dropout > 0) for setup in setups]
    return Predictor(preprocessing=preprocessing, weights=booster.as_state(boosters))


def fit_at(site: Site, arm: Arm, trials: list[Trial], preprocessing: State, sites: int) -> Predictor:
    """Makes the same passes as across sites, on one site's rows. DART is left to XGBoost."""
    from fedstudy.models.trees.grower import Grower
    from fedstudy.models.trees.histograms import BinnedRows

    model = _model_of(arm)
    if model.dropout:
        start = unfitted(arm, arm.pipeline(site.schema), preprocessing, sites)
        return continued(site, arm, trials, start, model.trees, np.ones(len(trials), dtype=bool), cross_fit=True)

    def grown(trial: tuple[TreeSetup, Rows]) -> bytes:
        setup, rows = trial
        binned, grower = BinnedRows(setup, rows), Grower(model, setup, Grown.bare(setup))
        while not grower.done:
            stop_if_cancelled()
            if grower.wants_periods:
                grower.refit(binned.by_period(grower.forest))
            grower.absorb_bins(binned.histograms(grower.forest, grower.wanted()))
        return booster.written(setup, grower.grown)

    each = list(_training(site, arm, trials, preprocessing))
    boosters = side_by_side(grown, each, worth_it=each[0][1].features.size >= LARGE)
    return Predictor(preprocessing=preprocessing, weights=booster.as_state(boosters))


def continued(
    site: Site, arm: Arm, trials: list[Trial], start: Predictor, steps: int, learns: Mask, cross_fit: bool
) -> Predictor:
    """Has XGBoost add so many rounds of trees."""
    boosters, settings = booster.in_state(start.weights), _model_of(arm).xgboost_settings()
    for at, (setup, rows) in enumerate(_training(site, arm, trials, start.preprocessing, cross_fit)):
        if learns[at] and len(np.unique(rows.patients)) >= setup.min_count:
            seed = int(site.rng(trials[at], "dropout").integers(2**31))
            boosters[at] = booster.continued(boosters[at], setup, rows, steps, seed=seed, **settings)
    return start.with_weights(booster.as_state(boosters))
