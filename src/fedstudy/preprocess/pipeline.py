"""One arm's preprocessing: which steps it has, and how a fitted state turns rows into a model's inputs."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State, by_blocks, pick, row_blocks
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part, Rows
from fedstudy.data.schema import Schema
from fedstudy.federation.limits import Rules
from fedstudy.federation.site import Site
from fedstudy.preprocess.balance import Balance
from fedstudy.preprocess.fitted import Balancing, Scaling, ScreenedColumns, StrataCounts, prior_shift
from fedstudy.preprocess.imputation.chained_equations import SETS, ChainedEquations
from fedstudy.preprocess.imputation.completed_sets import CompletedSets, Draws
from fedstudy.preprocess.imputation.filling import Filling
from fedstudy.preprocess.imputation.predictor_layout import PredictorLayout
from fedstudy.preprocess.inputs import Inputs, padded_values
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.preprocess.row_filter import RowFilter
from fedstudy.preprocess.screening import Screening, without_rare_strata
from fedstudy.preprocess.step import PATIENTS_A_PARAMETER, Step
from fedstudy.preprocess.steps import declared
from fedstudy.preprocess.steps.correlated import KEPT, Correlated
from fedstudy.preprocess.steps.encode import Count, TargetCodes, encoded, fill_of, one_hot, widths
from fedstudy.preprocess.steps.null_model import declared_null_model, null_model_steps
from fedstudy.preprocess.steps.quantiles import Bounds, Medians
from fedstudy.preprocess.steps.scale import Moment, centre_and_factor, unbounded
from fedstudy.problems import listing
from fedstudy.settings import Settings

# The first are dropped once the steps are fitted. Only the second go into a saved model.
_STATISTICS = {"recorded", "middle", "bounds", "moment_1", "moment_2", "few_gaps"}
_SAVED = {"merged", "fill", "codes", "centre", "factor", "typical", "box", "stretch"}
_SAVED |= {one.name for one in fields(Filling)}


@dataclass(frozen=True)
class Pipeline:
    """Here `fitted` is the state of a batch of trials, and `state` that of one trial."""

    schema: Schema
    settings: Preprocess
    balance: Balance | None = None
    model_steps: Callable[["Pipeline"], list[Step]] = lambda pipeline: []
    private: bool = False  # under differential privacy nothing is fitted, not even the strata's shares
    rules: Rules = field(default_factory=Rules)
    moments: int = 0  # the number of parameters behind any second moments that leave a site
    least_for_gradients: int = 0  # the fewest patients of a fit that can do without second moments
    given: bool = False  # the inputs' preprocessing came with the model, so only the null model is fitted
    screened: bool = True  # False for a model that stays at its site, which may learn from rare values

    @property
    def width(self) -> int:
        """The number of inputs."""
        return sum(widths(self.schema, self.settings))

    @property
    def owners(self) -> Ints:
        """The column that each input comes from."""
        return np.repeat(np.arange(len(self.schema.columns)), widths(self.schema, self.settings))

    @property
    def sources(self) -> list[str]:
        """Names what `owners` counts."""
        return list(self.schema.columns)

    @property
    def one_hot(self) -> Mask:
        """Marks the inputs that each stand for one level."""
        return one_hot(self.schema, self.settings)

    def names(self) -> list[str]:
        """Returns the name of each input."""
        names = []
        for (name, column), width in zip(self.schema.columns.items(), widths(self.schema, self.settings), strict=True):
            if column.type == "number" or self.settings.encode == "ordinal":
                names.append(name)
            elif self.settings.encode == "onehot":
                names += [f"{name}={level}" for level in column.levels]
            else:
                names += [f"{name} (share of {label})" for label in self.schema.outcome.strata[-width:]]
        return names

    @property
    def screening(self) -> Screening | None:
        return Screening(self.schema, self.settings, self.rules) if self.screened and self.rules.min_count > 1 else None

    @property
    def least_patients(self) -> int:
        """The fewest patients that a group must have before its sums can be seen."""
        least = max(PATIENTS_A_PARAMETER * self.moments, self.least_for_gradients)
        return max(self.rules.min_rows, least * (self.rules.min_count > 1))

    @property
    def least_at_a_site(self) -> int:
        """The fewest patients that a site must have if its part can be seen by itself."""
        return self.least_patients if self.rules.moments_apart else self.rules.min_rows

    def steps(self) -> list[Step]:
        """Returns the steps that decide the inputs, the null model's, the model's own, and then any imputation."""
        if self.private:
            return []
        first = [declared.ClassCounts(self.schema)] if self.given else self.input_steps()
        return [*first, *null_model_steps(self.schema.outcome, self.rules), *self._last_steps()]

    def _last_steps(self) -> list[Step]:
        """Returns the steps that may change which training rows are learnt from, and how."""
        return [] if self.private or self.given else [*self.model_steps(self), *filter(None, [self.imputation])]

    @property
    def imputation(self) -> ChainedEquations | None:
        if self.given or not (self.settings.imputes_by_models and self.schema.predictors):
            return None
        crossed = tuple(pair for step in self.model_steps(self) for pair in step.crossed())
        return ChainedEquations(PredictorLayout(self.schema, crossed), self.settings.imputations, self.rules)

    def input_steps(self) -> list[Step]:
        schema, settings, least = self.schema, self.settings, self.rules.min_count
        if settings.is_declared:
            return [declared.ClassCounts(schema)]
        steps: list[Step] = [Count(schema, settings)]
        if settings.drop_correlated:
            steps.append(Correlated(schema, settings.drop_correlated))
        if settings.finds_medians and schema.numbers:
            steps.append(Medians(least, schema.numbers, self.rules.moments_apart))
        if settings.encode == "target" and schema.categories:
            steps.append(TargetCodes(schema, settings))
        steps.append(Moment(schema, settings, 1))
        if settings.scale == "standard" or (settings.scale == "minmax" and unbounded(schema)):
            steps.append(Moment(schema, settings, 2))
        if settings.scale == "minmax" and unbounded(schema):
            steps.append(Bounds(least, unbounded(schema)))
        return steps

    def discloses(self) -> str:
        """Returns a sentence for a site's approval on the sums that the steps are fitted from, if there are any."""
        sums = list(dict.fromkeys(step.sums for step in self.steps()))
        sets = f" Any regression's sums leave once for each of {self.settings.imputations} completed sets of the rows."
        text = f"Preprocessing is fitted from {listing(sums, most=len(sums))}." + sets * bool(self.imputation)
        return text if sums else ""

    def unfitted(self) -> State:
        """Returns one trial's state before the first step."""
        inputs = declared.state(self.schema, self.settings) if self.settings.is_declared else {}
        return inputs | declared_null_model(self.schema.outcome)

    def finished(self, state: State) -> State:
        """Replaces the statistics in one trial's state by the `Scaling` that follows from them."""
        schema, settings = self.schema, self.settings
        if columns := ScreenedColumns.find(state):
            state = state | {"recorded": state["recorded"] * columns.used}
        centre, factor = centre_and_factor(schema, settings, state)
        typical = (state["moment_1"] - centre) * factor
        if self.rules.min_count > 1 and not settings.is_declared:
            # Exact shares of levels would be counts of patients.
            step = max(2 * self.rules.min_count / max(StrataCounts.of(state).strata.sum(), 1), 0.01)
            coarse = np.rint(typical / step) * step
            totals = np.bincount(self.owners, coarse)[self.owners]
            typical = np.where(self.one_hot, coarse / np.where(totals > 0, totals, 1), typical)
        rest = {name: array for name, array in state.items() if name not in _STATISTICS}
        if self.imputation:
            rest["has_gaps"] = (state["recorded"] > 0) & (state["recorded"] < StrataCounts.of(state).strata.sum())
        return rest | Scaling(fill_of(schema, settings, state), centre, factor, typical).arrays()

    def saved(self, fitted: State) -> State:
        """Returns only what prediction and explanation need, without the counts and the cross-fitted target codes."""
        needed = {name: array for name, array in fitted.items() if name in _SAVED}
        codes = {"codes": needed["codes"][:, -1:]} if "codes" in needed else {}
        return needed | codes | {"shift": prior_shift(fitted)}

    def apply(self, state: State, features: Floats, groups: Ints | None = None) -> Floats:
        """Returns inputs [row, input]. Give the cross-fitting `groups` only for the rows that `state` was fitted on."""
        scaling, filling = Scaling.of(state), Filling.find(state)
        coded = filling.encoded if filling else encoded

        def scaled(rows: slice) -> Floats:
            own = coded(self.schema, self.settings, state, features[rows], None if groups is None else groups[rows])
            inputs = own - scaling.centre
            inputs *= scaling.factor
            # A gap would survive a factor of 0.
            inputs[:, scaling.factor == 0] = 0
            return inputs

        return by_blocks(scaled, len(features))

    def for_columns(self, state: State) -> tuple["Pipeline", State]:
        """Returns the pipeline and one trial's state for the columns alone."""
        return self, state

    def of_columns(self, state: State, columns: Floats) -> Floats:
        """Returns the inputs of made-up rows, which have only the columns' values."""
        return self.apply(state, columns)

    def with_images(self, rows: Rows) -> Rows:
        """Returns a site's rows as `apply` takes them, which is with the features of any images after the columns."""
        return rows

    def shown_to(self, step: Step, rows: Rows) -> Rows:
        """Returns training rows with whatever else this step reads of them."""
        return rows

    def _to_learn_from(self, rows: Rows) -> Rows:
        """Does for training rows what `with_images` does for any."""
        return rows

    def dropped(self, fitted: State) -> dict[str, str]:
        """Returns the columns that `drop_correlated` dropped in any trial, each with the one that stands in for it."""
        names, trials = list(self.schema.columns), np.atleast_2d(fitted.get("dropped_for", KEPT))
        return {names[at]: names[trials[trial, at]] for trial, at in np.argwhere(trials != KEPT)}

    def row_filter(self, site: Site) -> RowFilter:
        rules = self.rules
        plain = RowFilter(site.seeing(self.schema), self.settings.outliers, self.balance, rules.min_count)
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
        """Yields the rows that a model learns from in each trial, as `apply` takes them."""
        return (self._to_learn_from(rows) for rows in self.chosen_rows(site, fitted, trials))

    def chosen_rows(self, site: Site, fitted: State, trials: Sequence[Trial]) -> Iterator[Rows]:
        """Yields each trial's training rows with no outliers, and balanced where that was possible."""
        row_filter = self.row_filter(site)
        rows = row_filter.curated(trials)
        if self.balance:
            each = zip(row_filter.balanced(trials), rows, Balancing.of(fitted).balanced, strict=True)
            rows = (balanced if possible else curated for (balanced, _), curated, possible in each)
        steps = self._last_steps()
        for at, own in enumerate(rows):
            state = pick(fitted, at)
            own = without_rare_strata(self.schema.outcome, state, own)
            for step in steps:
                own = step.admitted(state, own)
            yield own

    def completed(self, site: Site, fitted: State, trials: Sequence[Trial]) -> Iterator[CompletedSets]:
        """Yields each trial's training rows as a regression is fitted on them, once for each imputation.

        The outcome has gone into the imputed values, so these rows must never be scored.
        """
        rows, step = self.chosen_rows(site, fitted, trials), self.imputation
        if not (step and SETS in fitted):
            yield from map(CompletedSets, self.training_rows(site, fitted, trials))
            return
        # Every pass of a fit asks again, for the trials that are not done.
        known: dict[tuple[Trial, bytes], Draws] = site.remember("draws", (step, self.settings, self.balance), dict)
        states = [pick(fitted, at) for at in range(len(trials))]
        keys = [(trial, digest(state)) for trial, state in zip(trials, states, strict=True)]
        for key in known.keys() - set(keys):
            del known[key]
        for key, state, own in zip(keys, states, rows, strict=True):
            if key not in known:
                known[key] = step.at(site, key[0]).draws(
                    state, self.screening.rows(state, own) if self.screening else own
                )
            yield CompletedSets(self._to_learn_from(own), int(state[SETS]), known[key])

    def remarks(self, fitted: State, pooled: bool) -> Iterator[str]:
        """Yields what a reader must be told of the last steps. A model is `pooled` over the completed sets, or not."""
        for step in self._last_steps():
            yield from step.remarks(fitted)
        if pooled and (imputation := self.imputation):
            yield from imputation.set_remarks(fitted)

    def inputs(self, site: Site, fitted: State, trials: Sequence[Trial], part: Part) -> Inputs:
        """Returns every row of one part as inputs to score."""
        key, site = (self.settings, digest(fitted), tuple(trials)), site.seeing(self.schema)

        def each() -> Iterator[Rows]:
            return (self.with_images(site.rows(trial, part)) for trial in trials)

        return site.remember(inputs_slot(part), key, lambda: self.padded(fitted, each, cross_fit=False))

    def of_rows(self, fitted: State, rows: Rows) -> Inputs:
        """Returns these rows as inputs for one trial's model to score."""
        return self.padded(fitted, lambda: iter([self.with_images(rows)]), cross_fit=False)

    def training_inputs(self, site: Site, fitted: State, trials: Sequence[Trial], cross_fit: bool) -> Inputs:
        """Returns the training rows as inputs. Set `cross_fit` if `fitted` was fitted on these rows."""
        key = (self.settings, self.balance, self.rules, self.screened, digest(fitted), tuple(trials), cross_fit)
        return site.seeing(self.schema).remember(
            f"inputs of {Part.TRAIN.name}",
            key,
            lambda: self.padded(fitted, lambda: self.training_rows(site, fitted, trials), cross_fit),
        )

    def padded(self, fitted: State, each: Callable[[], Iterator[Rows]], cross_fit: bool) -> Inputs:
        """Builds inputs from each trial's rows. It calls `each` twice, so as to hold one trial's rows at a time."""
        sizes = np.array([len(rows) for rows in each()])
        features = np.zeros((len(sizes), sizes.max(), self.width), dtype=np.float32)
        labels, patients = np.zeros((2, *features.shape[:2]), dtype=np.int64)
        values = []
        for at, rows in enumerate(each()):
            values.append(rows.values)
            labels[at, : len(rows)], patients[at, : len(rows)] = rows.labels, rows.patients
            own, state = features[at, : len(rows)], pick(fitted, at)
            for block in row_blocks(len(rows)):
                own[block] = self.apply(state, rows.features[block], rows.groups[block] if cross_fit else None)
        return Inputs(features, labels, sizes, patients=patients, values=padded_values(values))


def inputs_slot(part: Part) -> str:
    """Names where a site remembers one part's inputs."""
    return f"inputs of {part.name}"


def digest(fitted: State) -> bytes:
    return hashlib.sha256(b"".join(fitted[name].tobytes() for name in sorted(fitted))).digest()


class Preprocessed(Settings):
    """The part of an arm that this package needs."""

    preprocess: Preprocess

    def pipeline(self, schema: Schema) -> Pipeline:
        return Pipeline(schema, self.preprocess)
