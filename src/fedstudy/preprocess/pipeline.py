"""Fits the steps in order, at one site or across many, and turns rows into a model's inputs."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask, State, pick, stack
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part, Rows
from fedstudy.data.schema import Schema
from fedstudy.federation.limits import Rules
from fedstudy.federation.site import Site
from fedstudy.federation.task import Federation, Sums, Task
from fedstudy.preprocess.balance import Balance
from fedstudy.preprocess.images.pixels import Pixels
from fedstudy.preprocess.row_filter import Sifting
from fedstudy.preprocess.screening import Screening, learnt
from fedstudy.preprocess.step import Preprocess, Step
from fedstudy.preprocess.steps import declared
from fedstudy.preprocess.steps.bisection import Bisection, settled
from fedstudy.preprocess.steps.correlated import KEPT, Correlated
from fedstudy.preprocess.steps.encode import TargetCodes, encoded, one_hot, widths
from fedstudy.preprocess.steps.impute import Count, fill_of
from fedstudy.preprocess.steps.quantiles import Bounds, Medians
from fedstudy.preprocess.steps.scale import Moment, centre_and_factor, unbounded
from fedstudy.settings import Settings

PATIENTS_A_PARAMETER = 3
_STATISTICS = {"recorded", "middle", "bounds", "moment_1", "moment_2", "few_gaps"}
_SAVED = {"merged", "fill", "codes", "centre", "factor", "typical", "shift", "box"}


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
    model_steps: Callable[["Pipeline"], list[Step]] = lambda pipeline: []
    private: bool = False  # nothing at all is fitted, not even the classes' shares
    rules: Rules = field(default_factory=Rules)
    moments: int = 0  # the parameters of any second moments that leave
    screened: bool = True  # not for a model that stays at its site, which may learn from rare values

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

    @property
    def screening(self) -> Screening | None:
        return Screening(self.schema, self.settings, self.rules) if self.screened and self.rules.min_count > 1 else None

    @property
    def least_patients(self) -> int:
        """In the smallest group whose sums can be seen."""
        return max(self.rules.min_rows, PATIENTS_A_PARAMETER * self.moments * (self.rules.min_count > 1))

    @property
    def least_at_a_site(self) -> int:
        """Where its part can be seen by itself."""
        return self.least_patients if self.rules.moments_apart else self.rules.min_rows

    def steps(self) -> list[Step]:
        """Those that decide the inputs, and then the model's own."""
        return self._input_steps() + ([] if self.private else self.model_steps(self))

    def _input_steps(self) -> list[Step]:
        schema, settings, least = self.schema, self.settings, self.rules.min_count
        if self.private:
            return []
        if self._declared:
            return [declared.ClassCounts(schema)]
        steps: list[Step] = [Count(schema, settings)]
        if settings.drop_correlated:
            steps.append(Correlated(schema, settings.drop_correlated))
        if settings.impute == "median" and schema.numbers:
            steps.append(Medians(least, schema.numbers))
        if settings.encode == "target" and schema.categories:
            steps.append(TargetCodes(schema, settings))
        steps.append(Moment(schema, settings, 1))
        if settings.scale == "standard" or (settings.scale == "minmax" and unbounded(schema)):
            steps.append(Moment(schema, settings, 2))
        if settings.scale == "minmax" and unbounded(schema):
            steps.append(Bounds(least, unbounded(schema)))
        return steps

    def unfitted(self) -> State:
        """The state before the first step."""
        return declared.state(self.schema, self.settings) if self._declared else {}

    def finished(self, state: State) -> State:
        """One trial's, with what `apply` needs in place of the statistics that led to it."""
        schema, settings = self.schema, self.settings
        if "used" in state:
            state = state | {"recorded": state["recorded"] * state["used"]}
        centre, factor = centre_and_factor(schema, settings, state)
        typical = (state["moment_1"] - centre) * factor
        if self.rules.min_count > 1 and not self._declared:
            # Exact shares of levels would be counts of patients.
            step = max(2 * self.rules.min_count / max(state["strata"].sum(), 1), 0.01)
            coarse = np.rint(typical / step) * step
            totals = np.bincount(self.owners, coarse)[self.owners]
            typical = np.where(one_hot(schema, settings), coarse / np.where(totals > 0, totals, 1), typical)
        kept = {name: array for name, array in state.items() if name not in _STATISTICS}
        return kept | {"fill": fill_of(schema, settings, state), "centre": centre, "factor": factor, "typical": typical}

    def saved(self, fitted: State) -> State:
        """What prediction and explanation need of a batch of trials."""
        kept = {name: array for name, array in fitted.items() if name in _SAVED}
        return kept | ({"codes": kept["codes"][:, -1:]} if "codes" in kept else {})

    def apply(self, state: State, features: Floats, groups: Ints | None = None) -> Floats:
        inputs = (encoded(self.schema, self.settings, state, features, groups) - state["centre"]) * state["factor"]
        # A gap would survive the factor.
        inputs[:, state["factor"] == 0] = 0
        return inputs

    def dropped(self, fitted: State) -> dict[str, str]:
        """The columns that `drop_correlated` made constant in any trial, each with the one that stands in for it."""
        names, trials = list(self.schema.columns), np.atleast_2d(fitted.get("dropped_for", KEPT))
        return {names[at]: names[trials[trial, at]] for trial, at in np.argwhere(trials != KEPT)}

    def mean_inputs(self, state: State) -> Floats:
        """Of the training rows, or the declared middle if nothing is fitted. Explanations start from here."""
        return state["typical"]

    def sifting(self, site: Site) -> Sifting:
        rules, plain = self.rules, Sifting(site, self.settings.outliers, self.balance, self.rules.min_count)
        if not (self.screened and (rules.apart or rules.sampled)):
            return plain
        return replace(
            plain,
            min_count=rules.min_count,
            min_rows=self.least_at_a_site,
            by_stratum=rules.by_stratum,
            sits_out=rules.apart,
        )

    def training_rows(self, site: Site, fitted: State, trials: Sequence[Trial]) -> Iterator[Rows]:
        """What a model learns from in each trial: no outliers, and balanced wherever that was possible."""
        sifting = self.sifting(site)
        rows = sifting.curated(trials)
        if self.balance:
            each = zip(sifting.balanced(trials), rows, fitted["balanced"], strict=True)
            rows = (balanced if possible else curated for (balanced, _), curated, possible in each)
        return (learnt(pick(fitted, at), own) for at, own in enumerate(rows))

    def with_own_shares(self, site: Site, arm: str, trials: Sequence[Trial], fitted: State) -> State:
        """Another site's preprocessing, with the prior correction that this site's rows need."""
        own = self._shares(lambda task: task.run(site).alone(), arm, trials)
        for at in np.flatnonzero(~own["trained"].any(axis=1)) if own else ():
            # A site that sits out uses the model as it came.
            own["shift"][at], own["trained"][at] = fitted["shift"][at], fitted["trained"][at]
        return fitted | own

    def names(self) -> list[str]:
        """Of the inputs."""
        names = []
        for (name, column), width in zip(self.schema.columns.items(), widths(self.schema, self.settings), strict=True):
            if column.type == "number" or self.settings.encode == "ordinal":
                names.append(name)
            elif self.settings.encode == "onehot":
                names += [f"{name}={level}" for level in column.levels]
            else:
                names += [f"{name} (share of {label})" for label in self.schema.outcome.strata[-width:]]
        return names

    def fit_across(self, federation: Federation, sites: Iterable[str], arm: str, trials: Sequence[Trial]) -> State:
        return self._fit(lambda task: federation.total(dict.fromkeys(sites, task)), arm, trials)

    def fit_at(self, site: Site, arm: str, trials: Sequence[Trial]) -> State:
        """From one site's rows. Nothing leaves it."""
        return self._fit(lambda task: task.run(site).alone(), arm, trials)

    def counted(self, total: Callable[[Task[Sums]], State], arm: str, trials: Sequence[Trial]) -> list[State]:
        """Each trial's patients, of the rows that the model would learn from."""
        sums, found = total(CountPatients(arm=arm, trials=list(trials))), []
        for own in (pick(sums, at) for at in range(len(trials))):
            stage = "balanced" if own.get("balanced patients") else "curated"
            counts = {name.removeprefix(f"{stage} "): part for name, part in own.items() if name.startswith(stage)}
            found.append(counts | {name: part for name, part in own.items() if name.startswith("validation")})
        return found

    def _screened(self, total: Callable[[Task[Sums]], State], arm: str, trials: Sequence[Trial]) -> State:
        if (screening := self.screening) is None:
            return {}
        return stack([screening.decided(counts) for counts in self.counted(total, arm, trials)])

    def _fit(self, total: Callable[[Task[Sums]], State], arm: str, trials: Sequence[Trial]) -> State:
        def summed(step: int, fitted: State) -> State:
            return total(Summarise(arm=arm, trials=list(trials), step=step, fitted=fitted))

        fitted = stack([self.unfitted()] * len(trials)) | self._screened(total, arm, trials)
        steps, inputs = list(enumerate(self.steps())), len(self._input_steps())
        for at, step in steps[:inputs]:
            fitted = step.fit(fitted, partial(summed, at))
        fitted = stack([self.finished(pick(fitted, trial)) for trial in range(len(trials))])
        for at, step in steps[inputs:]:
            fitted = step.fit(fitted, partial(summed, at))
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
        key = (self.settings, self.balance, self.rules, self.screened, _digest(fitted), tuple(trials), cross_fit)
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


class CountPatients(Task[Sums]):
    release: ClassVar = "sum"
    leaves: ClassVar = (
        "counts of its patients by class and level, which decide what is too rare to sum and are not kept"
    )
    before_run: ClassVar = True
    exact: ClassVar = True

    arm: str
    trials: list[Trial]

    def within(self, site: Site) -> bool:
        return site.arm(self.arm, Preprocessed).pipeline(site.schema).screening is not None

    def run(self, site: Site) -> Sums:
        pipeline = site.arm(self.arm, Preprocessed).pipeline(site.schema)
        screening, sifting = pipeline.screening, pipeline.sifting(site)
        assert screening
        stages = {"curated": map(screening.counts, sifting.curated(self.trials))}
        stages["validation"] = map(screening.strata, (site.rows(trial, Part.VALIDATION) for trial in self.trials))
        # SMOTE keeps every patient, and the rows that it makes would only flatter the counts.
        if pipeline.balance and pipeline.balance.method != "smote":
            stages["balanced"] = map(screening.counts, (rows for rows, _ in sifting.balanced(self.trials)))
        return Sums(
            arrays={f"{stage} {name}": part for stage, each in stages.items() for name, part in stack([*each]).items()}
        )


class Summarise(Task[Sums]):
    release: ClassVar = "sum"
    leaves: ClassVar = "counts and sums over its patients, from which gaps are filled and inputs are coded and scaled"

    arm: str
    trials: list[Trial]
    step: int
    fitted: State

    def within(self, site: Site) -> bool:
        return 0 <= self.step < len(site.arm(self.arm, Preprocessed).pipeline(site.schema).steps())

    def run(self, site: Site) -> Sums:
        pipeline = site.arm(self.arm, Preprocessed).pipeline(site.schema)
        step, states = pipeline.steps()[self.step], [pick(self.fitted, at) for at in range(len(self.trials))]

        def screened() -> Iterator[tuple[State, Rows]]:
            screening = pipeline.screening
            for state, rows in zip(states, pipeline.sifting(site).curated(self.trials), strict=True):
                yield state, screening.rows(state, rows) if screening else rows

        if isinstance(step, Bisection):
            key = (self.arm, self.step, tuple(self.trials), _digest(settled(self.fitted)))
            ordered = site.remember("ordered", key, lambda: [step.ordered(*trial) for trial in screened()])
            return Sums(arrays=stack([step.counted(*trial) for trial in zip(states, ordered, strict=True)]))
        site.remember("ordered", None, list)
        return Sums(arrays=stack([step.summarise(*trial) for trial in screened()]))


class CountClasses(Task[Sums]):
    """Training rows [trial, class], before and after balancing."""

    release: ClassVar = "sum"
    leaves: ClassVar = "counts of its training records by class, before and after balancing"
    exact: ClassVar = True

    arm: str
    trials: list[Trial]

    def within(self, site: Site) -> bool:
        return site.arm(self.arm, Preprocessed).pipeline(site.schema).balance is not None

    def run(self, site: Site) -> Sums:
        sifting, strata = (
            site.arm(self.arm, Preprocessed).pipeline(site.schema).sifting(site),
            len(site.schema.outcome.strata),
        )
        both = {"true": sifting.curated(self.trials), "balanced": (rows for rows, _ in sifting.balanced(self.trials))}
        return Sums(
            arrays={
                name: np.array([np.bincount(rows.labels, minlength=strata) for rows in each])
                for name, each in both.items()
            }
        )
