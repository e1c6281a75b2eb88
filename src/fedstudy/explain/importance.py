"""Measures how much each column matters to a model. Sites use their own rows, and only totals leave."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Floats, Ints, State, pick, ratio, stack
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.modalities import Explanation
from fedstudy.data.records import Part, Rows
from fedstudy.evaluation.cohort.withholding import MaskedTotal, Withheld, withheld_at
from fedstudy.evaluation.scoring.scores import Held, added, as_used_at, opened, risks_of, shown_values
from fedstudy.explain.column_terms import ColumnTerms
from fedstudy.explain.shapley import shap_values
from fedstudy.federation.site import Site
from fedstudy.federation.task import Federation, Release, Sums
from fedstudy.models.model import Model
from fedstudy.models.predictor import Predictor, Recipe
from fedstudy.outcomes.counts import Scored
from fedstudy.outcomes.score_sets import measure_sets
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.steps.bins import Singles

SHUFFLED_ROWS = 5_000  # a small site is shuffled again until it has about as many, and a large one is sampled
MOST_SHUFFLES = 20
SHAP_ROWS = 200
MOST_VOID = 0.25  # the share of rows, or of trials, in which a column may lack a value and still be ranked
_ROUNDING = 1e-5
_DIGITS = 3
_NUMBERS_AT_ONCE = 50_000  # more would not stay in the processor's cache


class _Explaining(MaskedTotal):
    @property
    def explains(self) -> set[Explanation]:
        return {"importance"}

    @property
    def unmasked(self) -> Release:
        """One site's part is a figure about that site, as its metrics are."""
        return "summary"

    def safe_in_clear(self, site: Site) -> bool:
        return withheld_at(site, getattr(self, "trials", [])) != Withheld.RESULTS


class WeighColumns(_Explaining):
    """Asks for each kind of importance [trial, column] times the site's rows, and for those rows, to take a mean."""

    leaves: ClassVar = "its part of each column's importance to a model"

    arm: str
    trials: list[Trial]
    predictors: list[Held]  # several are averaged
    part: Part
    kinds: list[Explanation]
    metric: str
    # A site that withholds its results uses this in place of its number of rows, and rounds its values. Its weight
    # or the digits of a fraction would otherwise show whether it has a case among these rows.
    weight: float | None = None

    @property
    def explains(self) -> set[Explanation]:
        return set(self.kinds)

    def run(self, site: Site) -> Sums:
        each = []
        for held in self.predictors:
            whole = as_used_at(site, site.arm(self.arm, Recipe), self.trials, opened(site, held))
            trials = ((trial, whole.of_trials(slice(at, at + 1))) for at, trial in enumerate(self.trials))
            each.append(stack([self._weigh(site, trial, predictor) for trial, predictor in trials]))
        return Sums(arrays={name: part / len(each) for name, part in added(each).items()})

    def _weigh(self, site: Site, trial: Trial, predictor: Predictor) -> State:
        recipe, sums = site.arm(self.arm, Recipe), State()
        pipeline, rng = recipe.pipeline(site.schema), site.rng(trial, "importance")
        rows = site.seeing(pipeline.schema).rows(trial, self.part)
        sample = pipeline.with_images(rows.take(rng.permutation(len(rows))[:SHUFFLED_ROWS]))
        inputs = pipeline.apply(pick(predictor.preprocessing, 0), sample.features).astype(np.float32)
        found = dict.fromkeys(
            ("permutation" if kind == "importance" else kind for kind in self.kinds),
            np.full(len(pipeline.sources), np.nan),
        )
        if len(rows) and "permutation" in found:
            found["permutation"] = self._worsening(site, recipe, predictor, inputs, sample, trial)
        if len(rows) and "shap" in found:
            values = shap_values(recipe.model, pipeline, predictor, inputs[:SHAP_ROWS], site.place, rng)
            found["shap"] = np.abs(values).mean(axis=(0, 2))
        # The importance of an infinite effect would show only where the fit happened to stop.
        infinite = pipeline.owners[recipe.model.unbounded(pick(predictor.weights, 0))]
        void = np.isin(np.arange(len(pipeline.sources)), infinite)
        for kind, values in found.items():
            # A fit in which no column has any effect, as at a site with no case, would void them all for other sites.
            passed_over = void.any() and not (np.abs(values) > _ROUNDING).any()
            weights = ~np.isnan(values) * (len(rows) if self.weight is None else self.weight) * (not passed_over)
            sums |= {
                kind: np.nan_to_num(values if self.weight is None else values.round(_DIGITS)) * weights * ~void,
                f"rows of {kind}": weights * ~void,
                f"void rows of {kind}": weights * void,
            }
        return sums

    def _worsening(
        self, site: Site, recipe: Recipe, predictor: Predictor, inputs: Singles, sample: Rows, trial: Trial
    ) -> Floats:
        """Returns how much worse the metric gets when each column is shuffled. The shuffles are scored as one group."""
        rng = site.rng(trial, "shuffles")
        shuffles = min(SHUFFLED_ROWS // len(inputs), MOST_SHUFFLES)
        donors = np.concatenate([rng.permutation(len(inputs)) for _ in range(shuffles)])
        takers = np.tile(np.arange(len(inputs)), shuffles)
        owners, bars = recipe.pipeline(site.schema).owners, predictor.bars(recipe.threshold)[0]

        outcome, values = site.schema.outcome, shown_values(site, sample.values)
        labels, values = sample.labels[takers], None if values is None else values[takers]

        metric, terms = outcome.metrics[self.metric], ColumnTerms(recipe.model, predictor, owners, site.place)
        intact = terms.sums(inputs)[takers]

        def measured(sums: Floats) -> Floats:
            """Returns the metric for each set of the first layer's sums [set, row, unit]."""
            logits = terms.logits(sums).reshape(len(sums) * len(takers), -1)
            risks = risks_of(outcome, predictor, logits[None]) if metric.horizon else None
            scored = Scored(logits, labels, bars, values, None if risks is None else risks[0])
            return measure_sets(outcome, self.metric, scored)

        def added_anew(columns: Ints) -> Floats:
            own = terms.terms(inputs, columns)
            return measured(intact + (own.take(donors, axis=1) - np.tile(own, (1, shuffles, 1))))

        def found_anew(column: int) -> Floats:
            """Scores a row only once for each new value."""
            own = slice(*terms.starts[column : column + 2])
            cells = np.ascontiguousarray(inputs[:, own])
            _, kinds = np.unique(cells.view(f"V{cells[0].nbytes}").ravel(), return_inverse=True)
            changed = np.flatnonzero(kinds[donors] != kinds[takers])
            pairs = takers[changed] * len(inputs) + kinds[donors[changed]]
            _, first, repeats = np.unique(pairs, return_index=True, return_inverse=True)
            sums, rows = intact.copy(), inputs[takers[changed[first]]]
            if len(changed):
                rows[:, own] = cells[donors[changed[first]]]
                sums[changed] = terms.sums(rows)[repeats]
            return measured(sums[None])

        before, additive = measured(intact[None]), np.flatnonzero(terms.additive)
        after, step = np.repeat(before, len(terms.additive)), max(_NUMBERS_AT_ONCE // intact.size, 1)
        for columns in (additive[start : start + step] for start in range(0, len(additive), step)):
            after[columns] = added_anew(columns)
        for column in np.flatnonzero(terms.tangled).tolist():
            (after[column],) = found_anew(column)
        return np.asarray((before - after) * metric.direction + 0.0)


def weighed(federation: Federation, tasks: Mapping[str, WeighColumns]) -> State:
    """Returns each kind of importance [trial, column], weighted by the sites' rows, or NaN for an infinite effect."""
    sums = federation.total(tasks) if tasks else {}
    found = State()
    for kind in ("permutation", "shap"):
        if kind in sums:
            rows, void = sums[f"rows of {kind}"], sums[f"void rows of {kind}"]
            found[kind] = np.where(void > MOST_VOID * (rows + void), np.nan, ratio(sums[kind], rows))
    return found


def splits_by_column(model: Model, pipeline: Pipeline, predictor: Predictor) -> State:
    """Returns each measure of the trees' splits, as [trial, column]. It is empty for a model without trees."""
    trials = [model.splits(pick(predictor.weights, at)) for at in range(len(predictor.shift))]
    return stack([{kind: np.bincount(pipeline.owners, values) for kind, values in one.items()} for one in trials])


class CountSplits(_Explaining):
    """Asks for `splits_by_column` of a site's own model."""

    leaves: ClassVar = "how often the site's own trees split on each column, and with what gain"

    arm: str
    name: str

    def run(self, site: Site) -> Sums:
        recipe = site.arm(self.arm, Recipe)
        return Sums(arrays=splits_by_column(recipe.model, recipe.pipeline(site.schema), opened(site, self.name)))
