"""Estimates a treatment's effect by inverse probability weights, from totals alone.

The standard errors are the sandwich of the effect's and the propensity model's estimating equations together, summed
by patient. So they allow for the weights being estimated, and for a patient having several records.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np
from scipy.special import expit, stdtr, stdtrit

from fedstudy.arrays import Floats, Mask, pick
from fedstudy.data.cohort.splits import FINAL_FIT
from fedstudy.data.schema import Schema
from fedstudy.effect import diagnostics
from fedstudy.effect.effect_keys import EFFECT, TARGETS, EffectKeys
from fedstudy.effect.effect_result import EffectResult, Figure
from fedstudy.effect.first_counts import FirstCounts
from fedstudy.effect.measures.comparison import Measure
from fedstudy.effect.propensity import Propensity
from fedstudy.effect.propensity_tasks import CountCompared, CountConfounders, SumConfounders, SumPropensity
from fedstudy.effect.weight_rules import are_few, weight_cap
from fedstudy.effect.weighted_tasks import CountTimes, CountWeights, SumInfluence, SumSlopes, SumWeighted, Weighing
from fedstudy.methods import passes
from fedstudy.methods.method import Arm, Fitted, Method, Run
from fedstudy.models.predictor import Predictor
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.training import Training
from fedstudy.preprocess.fitted import Scaling, ScreenedColumns
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.problems import Problem, StudyError, listing

_NO_VALUE = "it has no finite value"


class Weighting(EffectKeys, Method):
    """The keys of [effect], as the method of an arm that is fitted once, on every row, and never tested."""

    type: str = "weighting"

    needs: ClassVar = Propensity
    tasks: ClassVar = (
        *(CountCompared, CountConfounders, SumConfounders, SumPropensity),
        *(CountWeights, CountTimes, SumWeighted, SumSlopes, SumInfluence),
    )

    def describe(self) -> str:
        """Returns a phrase that can follow "the effect of"."""
        (control, treated), adjusted = self.groups, [*(self.confounders or []), *["the site"] * self.adjust_for_site]
        return (
            f'{self.treatment} "{treated}" against "{control}" in {TARGETS[self.estimand]}, adjusted for '
            f"{listing(adjusted, most=len(adjusted)) or 'nothing'}"
        )

    def discloses(self) -> str:
        return (
            "The results have the effect, each treatment's size and outcome, the confounders' means by treatment, and "
            "the spread of the propensity scores, all over all sites together. No patient's score or weight leaves."
        )

    def fit(self, run: Run) -> Fitted:
        """Fits the propensity model, in a run over the compared patients."""
        return Fitted(shared=passes.fit_across(run, run.shared_preprocessing()))

    def estimate(self, run: Run) -> EffectResult:
        first = FirstCounts.ask(run.arm, run.schema, run.federation, run.sites)
        if problems := list(first.problems()):
            raise StudyError(*problems)
        run = replace(run, schema=first.propensity_schema, federation=first.sites, trials=[FINAL_FIT])
        propensity = self.fit(run).shared
        assert propensity
        return _Estimation(first, run.pipeline, propensity).result()


class EffectArm(Arm):
    def pipeline(self, schema: Schema) -> Pipeline:
        """Returns the propensity model's pipeline, from its own schema or from the study's."""
        assert isinstance(self.method, Weighting)
        is_own = schema.label == self.method.treatment
        return super().pipeline(schema if is_own else self.method.propensity_schema(schema))


def effect_arm(keys: EffectKeys) -> EffectArm:
    """Returns the arm for completed keys. It owes nothing to [model], [training] or [preprocess]."""
    return EffectArm(
        name=EFFECT,
        method=Weighting(**dict(keys)),
        model=Propensity(by_site=keys.adjust_for_site, splines=keys.splines, interactions=keys.interactions),
        training=Training(),
        preprocess=Preprocess(impute="mean"),
        threshold=None,
    )


class _Estimation:
    """Takes the passes that follow the propensity model's, in their order."""

    def __init__(self, first: FirstCounts, pipeline: Pipeline, propensity: Predictor) -> None:
        assert first.homes is not None
        self.first, self.keys, self.rules, self.pipeline = first, first.keys, first.arm.rules, pipeline
        self.fitted, self.state = propensity.preprocessing, pick(propensity.weights, 0)
        total, (controls, treated) = first.sites.of_all, first.counts["groups"]
        sent = propensity.with_weights(first.arm.model.for_prediction(propensity.weights))
        weighing = Weighing(propensity=sent, homes=first.homes)

        self.counts = total(CountWeights(weighing=weighing, usual=float(np.log(treated / controls))))
        if not self.counts["scores"].any(axis=1).all():
            cause = "The sites that can carry the splines and interactions do not give both treatments."
            raise StudyError(Problem(EFFECT, cause, "Remove effect.splines and effect.interactions."))
        caps = [weight_cap(own, self.rules.min_count) for own in self.counts["bands"]]
        found = first.comparer.search(lambda asked: total(CountTimes(weighing=weighing, asked=asked)))
        weighing = weighing.model_copy(update={"found": found, "caps": [cap if cap < np.inf else None for cap in caps]})

        by_group = self.counts["by_group"]
        self.shown = diagnostics.shown_inputs(pipeline, are_few(by_group, self.rules), by_group[0])
        self.sums = total(SumWeighted(weighing=weighing, shown=self.shown))
        tables = self.sums["tables"]
        self.measures = [list(first.comparer.measures(table, tables[0], first.homes, found)) for table in tables]
        gradients = np.array([[one.gradient for one in each] for each in self.measures])
        corrected, free = np.array([one.time is None for one in self.measures[1]]), self._free()

        weights = self.sums["sizes"][1]
        slopes = total(
            SumSlopes(weighing=weighing, group_weights=weights, gradients=gradients[1, corrected], free=free)
        )
        directions, self.differences = np.zeros((corrected.sum(), len(free))), slopes["differences"]
        directions[:, free] = slopes["slopes"] @ _inverse(slopes["information"])
        task = SumInfluence(weighing=weighing, gradients=gradients, corrected=corrected, directions=directions)
        self.errors = np.sqrt(total(task)["variances"] * self.sums["patients"] / (self.sums["patients"] - 1))

    def _thin_columns(self) -> Mask:
        """Marks the columns with a level or term that only a few patients of one group and outcome have."""
        design, owners = Design.of(self.state), self.pipeline.owners
        inputs, added = np.split(are_few(self.counts["by_outcome"], self.rules).any(axis=0), [len(owners)])
        inputs = inputs | design.inputs_behind(np.append(np.zeros(1 + design.used.sum(), dtype=bool), added))
        return np.bincount(owners, inputs) > 0

    def _free(self) -> Mask:
        """Marks the propensity model's parameters whose uncertainty is allowed for. The others are taken as known.

        A thin column's sums by group and outcome would be of a few patients.
        """
        design = Design.of(self.state)
        thin = self._thin_columns()[self.pipeline.owners[design.sources]]
        return np.concatenate([[True], ~thin, ~thin[design.products].any(axis=1)])

    def result(self) -> EffectResult:
        keys, sums, scaling = self.keys, self.sums, Scaling.of(pick(self.fitted, 0))
        patients, effective = sums["group_patients"], sums["sizes"][1] ** 2 / sums["sizes"][2]
        balance = list(diagnostics.balance(keys, self.pipeline, scaling, self.shown, sums, self.differences))
        far = self.counts["far"] / patients
        cautions = list(diagnostics.cautions(keys, balance, far, effective, bool(sums["capped"])))
        if not self.state["converged"]:
            cautions.insert(0, "The propensity model did not converge. List fewer confounders.")
        figures: dict[bool, list[Figure]] = {False: [], True: []}
        for weighted, sizes in ((True, effective), (False, patients)):
            errors = self.errors[[2, 1]].T if weighted else self.errors[[0, 0]].T
            for one, (error, known) in zip(self.measures[weighted], errors, strict=True):
                figures[one.on_curve].append(self._figure(one, weighted, error, known, max(sizes.min() - 1, 1)))
            each = zip(keys.groups, sizes.tolist(), strict=True)
            figures[False] += [
                Figure(measure="patients", weighted=weighted, group=name, estimate=n) for name, n in each
            ]
        return EffectResult(
            figures=figures[False],
            curves=figures[True],
            balance=balance,
            overlap=list(diagnostics.overlap(keys, self.counts["scores"], self.rules.min_count)),
            cautions=cautions,
            remarks=[*self.first.remarks(), *self._remarks()],
        )

    def _figure(self, one: Measure, weighted: bool, error: float, known: float, df: float) -> Figure:
        """Gives a measure its interval, from Student's t for the smaller group's effective size."""
        group = "" if one.group is None else self.keys.groups[one.group]
        figure = Figure(measure=one.name, weighted=weighted, group=group, of=one.of, time=one.time)
        if np.isnan(one.value):
            return figure.model_copy(update={"note": one.note or _NO_VALUE})
        ends = one.value + np.array([0, -1, 1]) * stdtrit(df, 0.975) * error
        ends = np.exp(ends.clip(max=700)) if one.scale == "log" else expit(ends) if one.scale == "logit" else ends
        found = dict(zip(("estimate", "low", "high") if error > 0 else ("estimate",), ends.tolist(), strict=False))
        if error > 0 and one.group is None:
            found |= {"p": 2 * float(stdtr(df, -abs(one.value) / error)), "std_error": float(error)}
            found |= {"known_weights_error": float(known)} if weighted else {}
        return figure.model_copy(update=found)

    def _remarks(self) -> Iterator[str]:
        pipeline, state, least = self.pipeline, pick(self.fitted, 0), self.rules.min_count
        if pipeline.screening:
            # The last column is always 0, and is no confounder.
            used = np.append(ScreenedColumns.of(state).used[:-1], True)
            yield from (text.replace("training ", "") for text in pipeline.screening.remarks([state | {"used": used}]))
        for step in self.first.arm.model.steps(pipeline):
            yield from (text.replace(" in some or all fits", "") for text in step.remarks(self.fitted))
        if self.state["separation"].any():
            yield "Some values of the confounders occur with only one treatment, so no weights can balance those."
        if thin := np.array(list(pipeline.schema.columns))[self._thin_columns()].tolist():
            yield (
                f"The standard errors take the propensity model's coefficients of {listing(thin, most=10)} as known, "
                f"since under {least} patients of one group and outcome have some value. That tends to widen intervals."
            )


def _inverse(information: Floats) -> Floats:
    """Inverts it in the directions that the rows determine."""
    scale = np.sqrt(np.where(np.diag(information) > 0, np.diag(information), 1))
    scales = np.outer(scale, scale)
    return np.asarray(np.linalg.pinv(information / scales, rtol=1e-10, hermitian=True) / scales)
