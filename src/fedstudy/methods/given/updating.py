"""Updates a given model, by a logistic or Cox regression on its linear predictor or on its formula's terms.

A term that too few patients differ in keeps its given coefficient, and a fit with no finite solution changes nothing.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np

from fedstudy.arrays import Floats, State, pick, stack
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Rows
from fedstudy.data.schema import Column, Schema
from fedstudy.federation.site import Site
from fedstudy.federation.state import TypedState
from fedstudy.federation.task import Release, Sums, Task
from fedstudy.federation.wire import Message
from fedstudy.methods.method import Arm, Run, during
from fedstudy.methods.own_model import own_name
from fedstudy.methods.secret_weights import Secrets
from fedstudy.models.formula.printed_formula import Formula
from fedstudy.models.predictor import Predictor
from fedstudy.models.regression.families.logistic import Logistic
from fedstudy.models.regression.newton import Newton
from fedstudy.models.regression.regression import Regression
from fedstudy.models.summed import TrainingRows
from fedstudy.models.survival.cox import Cox
from fedstudy.preprocess.fit_pipeline import fit_at
from fedstudy.preprocess.fitted import Scaling, stretch_of
from fedstudy.preprocess.follow_up.baseline_hazard import TimeScale
from fedstudy.preprocess.pipeline import Pipeline, digest
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.preprocess.rare import commonest, recodings
from fedstudy.problems import listing

Update = Literal["intercept", "slope", "refit"]
LINEAR_PREDICTOR = "linear predictor"


@dataclass(frozen=True)
class Updated(TypedState):
    """What an update fitted. Each array is [the intercept, and then each term], with NaN for what was not."""

    update_given: Floats
    update_estimates: Floats
    update_errors: Floats


def updated_terms(arm: Arm) -> list[str]:
    """Returns the names of the terms that the update has a coefficient for, after any intercept."""
    model = arm.model
    refits = getattr(arm.method, "update", None) == "refit" and isinstance(model, Formula) and not model.is_column
    return list(model.terms) if refits and isinstance(model, Formula) else [LINEAR_PREDICTOR]


def _regression(schema: Schema) -> Regression:
    return Logistic() if schema.outcome.has_threshold else Cox()


def _of_terms(schema: Schema, terms: int) -> Schema:
    """Returns a schema whose columns are the terms, and in which a competing event counts as censoring."""
    strata, columns = schema.outcome.strata, {str(at): Column(type="number") for at in range(terms)}
    return schema.model_copy(update={"kind": "table", "classes": [strata[0], strata[-1]], "columns": columns})


class _Updating(Message):
    arm: str
    trials: list[Trial]
    predictor: Predictor  # the given one, with the fitted null model
    update: Update

    def within(self, site: Site) -> bool:
        method = site.arm(self.arm, Arm).method
        return getattr(method, "update", None) == self.update and method.is_solitary == isinstance(self, UpdateAlone)

    def rows(self, site: Site) -> list[Rows]:
        """Returns each trial's training rows, with the terms as their features and the event as their label."""
        each = self.predictor.preprocessing, self.predictor.weights, *self.predictor.copies
        return site.remember("terms", (self.arm, *self.trials, *map(digest, each)), lambda: list(self._rows(site)))

    def _rows(self, site: Site) -> Iterator[Rows]:
        arm, fitted = site.arm(self.arm, Arm), self.predictor.preprocessing
        pipeline = arm.pipeline(site.schema)
        inputs = pipeline.training_inputs(site, fitted, self.trials, cross_fit=False)
        if updated_terms(arm) != [LINEAR_PREDICTOR] and isinstance(arm.model, Formula):
            terms = arm.model.term_values(inputs.features)
        else:
            terms = site.schema.outcome.contrasts(self.predictor.logits(arm.model, inputs))
        schema, last = _of_terms(site.schema, terms.shape[-1]), len(site.schema.outcome.strata) - 1
        for own, rows in zip(terms, pipeline.training_rows(site, fitted, self.trials), strict=True):
            rows = replace(rows, features=own[: len(rows)].copy(), labels=(rows.labels == last).astype(np.int64))
            if arm.rules.apart and arm.method.takes_totals and len(rows):
                for at, (changed, values) in recodings(schema, rows, arm.rules.min_count, False).items():
                    rows.features[changed, at] = np.nan_to_num(values)
            yield rows


class CountTerms(_Updating, Task[Sums]):
    release: ClassVar[Release] = "sum"
    leaves: ClassVar = "counts of the patients who differ in each term, which decide what is too rare to update"
    exact: ClassVar = True

    def run(self, site: Site) -> Sums:
        least = site.arm(self.arm, Arm).rules.min_count
        counts = np.array([[commonest(term, one.patients)[1] for term in one.features.T] for one in self.rows(site)])
        having, away = counts[..., 0], counts[..., 1]
        return Sums(arrays={"away": away, "thin": ((having > 0) & (having < least)).astype(np.int64)})


class SumUpdate(_Updating, Task[Sums]):
    release: ClassVar[Release] = "sum"
    leaves: ClassVar = "sums over its patients for a regression on the given model's prediction or terms"

    states: State

    def run(self, site: Site) -> Sums:
        return self.summed(site, leaving=True)

    def summed(self, site: Site, leaving: bool) -> Sums:
        arm, sums = site.arm(self.arm, Arm), []
        for at, (trial, rows) in enumerate(zip(self.trials, self.rows(site), strict=True)):
            secrets = Secrets(site, arm, trial, rows, pick(self.predictor.preprocessing, at), leaving)
            shown = TrainingRows(rows.features, rows.labels, rows.patients, rows.sites, secrets.weights, rows.values)
            sums.append(_regression(site.schema).summarise(pick(self.states, at), shown))
        zeros = {name: np.zeros_like(array) for trial in sums for name, array in trial.items()}
        return Sums(arrays=stack([zeros | trial for trial in sums]))


class Kept(Message):
    kept: bool  # whether in some trial the model stayed as it was given


class UpdateAlone(_Updating, Task[Kept]):
    """Updates the model on one site's rows, and stores it there."""

    release: ClassVar[Release] = "summary"
    leaves: ClassVar = "whether it had enough patients to update the given model by itself"

    def run(self, site: Site) -> Kept:
        def total(task: CountTerms | SumUpdate) -> State:
            return (task.summed(site, leaving=False) if isinstance(task, SumUpdate) else task.run(site)).alone()

        arm = site.arm(self.arm, Arm)
        null_model = fit_at(arm.pipeline(site.schema), site, self.arm, self.trials)
        predictor = _updated(arm, site.schema, self, null_model, total)
        site.store.add(own_name(arm, self.trials, None, True) + f", updated by {arm.name}", predictor)
        if site.schema.outcome.has_threshold:
            return Kept(kept=bool(np.isnan(Updated.of(predictor.chosen).update_estimates).all(axis=1).any()))
        return Kept(kept=not null_model["strata"][:, -1].all())


def updated_across(run: Run, given: Predictor, update: Update) -> tuple[Predictor, list[str]]:
    """Returns the model as updated from all sites' sums, and what a reader must be told of that."""

    def total(task: CountTerms | SumUpdate) -> State:
        return run.federation.total(dict.fromkeys(run.sites, task))

    asked = _Updating(arm=run.arm.name, trials=run.trials, predictor=given, update=update)
    with during(run.arm.name, 1):
        predictor = _updated(run.arm, run.schema, asked, run.shared_preprocessing(), total)
    lacking = np.isnan(Updated.of(predictor.chosen).update_estimates[:, 1:]).any(axis=0) & (update != "intercept")
    names = [name for name, lacks in zip(updated_terms(run.arm), np.ravel(lacking), strict=True) if lacks]
    remark = (
        f"In some or all trials, the given coefficient of {listing(names)} is kept, since too few patients differ in "
        "it or it has no finite estimate."
    )
    return predictor, [remark] * bool(names)


def _updated(
    arm: Arm, schema: Schema, asked: _Updating, null_model: State, total: Callable[[CountTerms | SumUpdate], State]
) -> Predictor:
    given = asked.predictor.model_copy(update={"preprocessing": null_model | asked.predictor.preprocessing})
    fields, refits = dict(asked) | {"predictor": given}, updated_terms(arm) != [LINEAR_PREDICTOR]
    before = given.weights["parameters"] if refits else np.tile([0.0, 1.0], (len(asked.trials), 1))
    counts, model, least = total(CountTerms(**fields)), _regression(schema), arm.rules.min_count
    # A term that only differs from site to site is no patient's own, unless a site has few.
    free = (counts["away"] >= least) | ((counts["away"] == 0) & (counts["thin"] == 0))
    free = np.column_stack([np.full(len(free), model.has_intercept), free & (asked.update != "intercept")])
    found = np.full((2, *before.shape), np.nan)
    # A term with no finite estimate is held as it was given, and the others are fitted again without it.
    for _ in range(3):
        if not free.any():
            break
        found = _fitted(model, schema, null_model, np.where(free, np.nan, before), fields, total)
        void = free & np.isnan(found[0])
        if not void.any():
            break
        free &= ~np.where(void[:, 1:].any(axis=1, keepdims=True), void & (np.arange(free.shape[1]) > 0), void)
    found = np.where(free & ~(free & np.isnan(found[0])).any(axis=1, keepdims=True), found, np.nan)
    after = np.where(np.isnan(found[0]), before, found[0])
    chosen = given.chosen | Updated(before, *found).arrays()
    # A baseline that is fitted here already holds any frailty.
    weights = given.weights
    if "site_variance" in weights and not model.has_intercept:
        weights = weights | {"site_variance": np.zeros_like(weights["site_variance"])}
    if refits:
        return given.model_copy(update={"weights": weights | {"parameters": after}, "chosen": chosen})
    intercept, slope = np.zeros_like(given.shift), np.ones_like(given.shift)
    intercept[:, -1], slope[:, 0 if model.has_intercept else -1 :] = after[:, 0], after[:, 1:]
    moved = {"shift": slope * given.shift + intercept, "stretch": slope * stretch_of(given.preprocessing)}
    return given.model_copy(update={"preprocessing": given.preprocessing | moved, "weights": weights, "chosen": chosen})


def _fitted(
    model: Regression,
    schema: Schema,
    null_model: State,
    held: Floats,
    fields: dict[str, object],
    total: Callable[[SumUpdate], State],
) -> Floats:
    """Returns [estimate or error, trial, the intercept and then each term]. The parameters not NaN in `held` stay."""
    terms, first = held.shape[1] - 1, int(not model.has_intercept)
    pipeline = Pipeline(_of_terms(schema, terms), Preprocess(scale="none"))
    states = []
    for at, own in enumerate(held):
        fitted = Scaling(np.zeros(terms), np.zeros(terms), np.ones(terms), np.zeros(terms)).arrays()
        if scale := TimeScale.find(pick(null_model, at)):
            fitted |= {name: array[-1:] for name, array in scale.arrays().items()}
        states.append(model.start(pipeline, fitted | {"held_parameters": own[None, first:]}, 1))

    def is_done(state: State) -> bool:
        return bool(state["done"] or state.get("closing", False) or state["held"].all())

    while not all(map(is_done, states)):
        sent = stack([{name: state[name] for name in model.sums_from if name in state} for state in states])
        sums = total(SumUpdate.model_validate(fields | {"states": sent}))
        states = [one if is_done(one) else one | model.update(one, pick(sums, at)) for at, one in enumerate(states)]
    found = np.full((2, *held.shape), np.nan)
    for at, fit in enumerate(map(Newton.of, states)):
        if fit.converged:
            each = np.eye(len(fit.flat))
            void = fit.is_undetermined(each) | fit.is_infinite(each)
            found[:, at, first:] = np.where(void, np.nan, [fit.flat, fit.std_errors(each)])
    return found
