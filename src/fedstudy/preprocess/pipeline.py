"""Fits the steps in order, at one site or across many, and turns rows into a model's inputs."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fedstudy.data.records import Floats, Ints, Mask, Part, Rows
from fedstudy.data.schema import Schema
from fedstudy.data.splits import Trial
from fedstudy.federation.limits import Rules
from fedstudy.federation.site import Site
from fedstudy.federation.task import Federation, Sums, Task
from fedstudy.federation.wire import State, pick, stack
from fedstudy.preprocess import declared
from fedstudy.preprocess.balance import Balance
from fedstudy.preprocess.correlated import KEPT, Correlated
from fedstudy.preprocess.encode import TargetCodes, encoded, widths
from fedstudy.preprocess.impute import Count
from fedstudy.preprocess.pixels import Pixels
from fedstudy.preprocess.ranks import RankPass, extreme, middle, rank_search
from fedstudy.preprocess.scale import Moment, centre_and_factor, unbounded
from fedstudy.preprocess.sifting import Sifting
from fedstudy.preprocess.step import FromSums, Preprocess
from fedstudy.settings import Settings


@dataclass(frozen=True)
class Inputs:
    """One part's rows for a batch of trials, padded with zeros to the longest."""

    features: NDArray[np.float32]  # [trial, row, input]
    labels: Ints  # [trial, row]
    sizes: Ints  # [trial]
    pixels: list[Pixels] | None = None  # by trial, in place of any features
    patients: Ints | None = None  # [trial, row], rising with the row. Only training rows need them

    @property
    def present(self) -> Mask:
        return np.arange(self.labels.shape[1]) < self.sizes[:, None]


@dataclass(frozen=True)
class Pipeline:
    schema: Schema
    settings: Preprocess
    balance: Balance | None = None
    model_steps: Callable[["Pipeline"], list[FromSums]] = lambda pipeline: []
    private: bool = False  # nothing at all is fitted, not even the classes' shares
    rules: Rules = field(default_factory=Rules)

    @property
    def width(self) -> int:
        return sum(widths(self.schema, self.settings))

    @property
    def owners(self) -> Ints:
        """Each input's column."""
        return np.repeat(np.arange(len(self.schema.columns)), widths(self.schema, self.settings))

    @property
    def _declared(self) -> bool:
        """Whether no input rests on a statistic."""
        settings = self.settings
        fitted = settings.encode == "target" or settings.drop_correlated
        return settings.impute == settings.scale == "declared" and not fitted

    def steps(self) -> list[FromSums]:
        schema, settings = self.schema, self.settings
        if self.private:
            return []
        if self._declared:
            return [declared.ClassCounts(schema), *self.model_steps(self)]
        steps: list[FromSums] = [Count(schema, settings)]
        if settings.drop_correlated:
            steps.append(Correlated(schema, settings.drop_correlated))
        if settings.impute == "median":
            steps += rank_search("middle", schema.numbers, middle)
        if settings.encode == "target" and schema.categories:
            steps.append(TargetCodes(schema, settings))
        steps.append(Moment(schema, settings, 1))
        if settings.scale == "standard":
            steps.append(Moment(schema, settings, 2))
        if settings.scale == "minmax":
            steps += rank_search("extreme", unbounded(schema), extreme)
        return steps + self.model_steps(self)

    def unfitted(self) -> State:
        """The state before the first step."""
        return declared.state(self.schema, self.settings) if self._declared else {}

    def apply(self, state: State, features: Floats, groups: Ints | None = None) -> Floats:
        inputs = encoded(self.schema, self.settings, state, features, groups)
        centre, factor = centre_and_factor(self.schema, self.settings, state)
        inputs = (inputs - centre) * factor
        # A gap would survive the factor.
        inputs[:, factor == 0] = 0
        return inputs

    def dropped(self, fitted: State) -> dict[str, str]:
        """The columns that `drop_correlated` made constant in any trial, each with the one that stands in for it."""
        names, trials = list(self.schema.columns), np.atleast_2d(fitted.get("dropped_for", KEPT))
        return {names[at]: names[trials[trial, at]] for trial, at in np.argwhere(trials != KEPT)}

    def mean_inputs(self, state: State) -> Floats:
        """Of the training rows, or the declared middle if nothing is fitted. Explanations start from here."""
        centre, factor = centre_and_factor(self.schema, self.settings, state)
        return np.asarray((state["moment_1"] - centre) * factor)

    def sifting(self, site: Site) -> Sifting:
        return Sifting(site, self.settings.outliers, self.balance)

    def training_rows(self, site: Site, fitted: State, trials: Sequence[Trial]) -> Iterator[Rows]:
        """What a model learns from in each trial: no outliers, and balanced wherever that was possible."""
        sifting = self.sifting(site)
        if not self.balance:
            return sifting.curated(trials)
        each = zip(sifting.balanced(trials), sifting.curated(trials), fitted["balanced"], strict=True)
        return (balanced if possible else curated for (balanced, _), curated, possible in each)

    def with_own_shares(self, site: Site, arm: str, trials: Sequence[Trial], fitted: State) -> State:
        """Another site's preprocessing, with the prior correction that this site's rows need."""
        return fitted | self._shares(lambda task: task.run(site).alone(), arm, trials)

    def names(self) -> list[str]:
        """Of the inputs."""
        names = []
        for (name, column), width in zip(self.schema.columns.items(), widths(self.schema, self.settings), strict=True):
            if column.type == "number" or self.settings.encode == "ordinal":
                names.append(name)
            elif self.settings.encode == "onehot":
                names += [f"{name}={level}" for level in column.levels]
            else:
                names += [f"{name} (share of {label})" for label in self.schema.classes[-width:]]
        return names

    def fit_across(self, federation: Federation, sites: Iterable[str], arm: str, trials: Sequence[Trial]) -> State:
        return self._fit(lambda task: federation.total(dict.fromkeys(sites, task)), arm, trials)

    def fit_at(self, site: Site, arm: str, trials: Sequence[Trial]) -> State:
        """From one site's rows. Nothing leaves it."""
        return self._fit(lambda task: task.run(site).alone(), arm, trials)

    def _fit(self, total: Callable[[Task[Sums]], State], arm: str, trials: Sequence[Trial]) -> State:
        fitted = stack([self.unfitted()] * len(trials))
        for at, step in enumerate(self.steps()):
            sums = total(Summarise(arm=arm, trials=list(trials), step=at, fitted=fitted))
            fitted = stack([step.update(pick(fitted, trial), pick(sums, trial)) for trial in range(len(trials))])
        return fitted | self._shares(total, arm, trials)

    def _shares(self, total: Callable[[Task[Sums]], State], arm: str, trials: Sequence[Trial]) -> State:
        """The classes as a model sees them, and the `shift` of its logits back to their true shares."""
        if not self.balance:
            return {}
        counts = total(CountClasses(arm=arm, trials=list(trials)))
        possible = counts["balanced"].sum(axis=1) > 0
        trained = np.where(possible[:, None], counts["balanced"], counts["true"])
        shift = np.log(np.divide(counts["true"], trained, out=np.ones_like(trained), where=trained > 0))
        return {"balanced": possible, "trained": trained, "shift": shift * self.balance.prior_correction}

    def inputs(self, site: Site, fitted: State, trials: Sequence[Trial], part: Part) -> Inputs:
        """To score."""
        key = (self.settings, _digest(fitted), tuple(trials))
        return site.remember(
            f"inputs of {part.name}",
            key,
            lambda: self.padded(fitted, lambda: (site.rows(trial, part) for trial in trials), cross_fit=False),
        )

    def training_inputs(self, site: Site, fitted: State, trials: Sequence[Trial], cross_fit: bool) -> Inputs:
        """`cross_fit` is for the rows that `fitted` was fitted on."""
        key = (self.settings, self.balance, _digest(fitted), tuple(trials), cross_fit)
        return site.remember(
            f"inputs of {Part.TRAIN.name}",
            key,
            lambda: self.padded(fitted, lambda: self.training_rows(site, fitted, trials), cross_fit),
        )

    def padded(self, fitted: State, each: Callable[[], Iterator[Rows]], cross_fit: bool) -> Inputs:
        sizes = np.array([len(rows) for rows in each()])
        features = np.zeros((len(sizes), sizes.max(), self.width), dtype=np.float32)
        labels, patients = np.zeros((2, *features.shape[:2]), dtype=np.int64)
        for at, rows in enumerate(each()):
            labels[at, : len(rows)], patients[at, : len(rows)] = rows.labels, rows.patients
            features[at, : len(rows)] = self.apply(pick(fitted, at), rows.features, rows.groups if cross_fit else None)
        return Inputs(features, labels, sizes, patients=patients)


def _digest(fitted: State) -> bytes:
    return hashlib.sha256(b"".join(fitted[name].tobytes() for name in sorted(fitted))).digest()


class Preprocessed(Settings):
    """What this layer needs to know of an arm."""

    preprocess: Preprocess

    def pipeline(self, schema: Schema) -> Pipeline:
        return Pipeline(schema, self.preprocess)


class Summarise(Task[Sums]):
    release: ClassVar = "sum"

    arm: str
    trials: list[Trial]
    step: int
    fitted: State

    def within(self, site: Site) -> bool:
        return 0 <= self.step < len(site.arm(self.arm, Preprocessed).pipeline(site.schema).steps())

    def run(self, site: Site) -> Sums:
        pipeline = site.arm(self.arm, Preprocessed).pipeline(site.schema)
        step, curated = pipeline.steps()[self.step], pipeline.sifting(site).curated(self.trials)
        if isinstance(step, RankPass):
            key = (tuple(self.trials), tuple(pipeline.settings.outliers), tuple(step.columns))
            ordered = site.remember("ordered", key, lambda: list(map(step.ordered, curated)))
            if not step.shift:
                site.remember("ordered", None, list)
            return Sums(arrays=stack([step.counted(pick(self.fitted, at), own) for at, own in enumerate(ordered)]))
        return Sums(arrays=stack([step.summarise(pick(self.fitted, at), rows) for at, rows in enumerate(curated)]))


class CountClasses(Task[Sums]):
    """Training rows [trial, class], before and after balancing."""

    release: ClassVar = "sum"

    arm: str
    trials: list[Trial]

    def within(self, site: Site) -> bool:
        return site.arm(self.arm, Preprocessed).pipeline(site.schema).balance is not None

    def run(self, site: Site) -> Sums:
        sifting, classes = (
            site.arm(self.arm, Preprocessed).pipeline(site.schema).sifting(site),
            len(site.schema.classes),
        )
        both = {"true": sifting.curated(self.trials), "balanced": (rows for rows, _ in sifting.balanced(self.trials))}
        return Sums(
            arrays={
                name: np.array([np.bincount(rows.labels, minlength=classes) for rows in each])
                for name, each in both.items()
            }
        )
