"""The tasks that weigh the compared patients: for overlap, balance, the effect and its standard errors."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.special import expit

from fedstudy.arrays import Array, Floats, Ints, State, count_distinct, pick
from fedstudy.cores import cached_property
from fedstudy.data.cohort.splits import FINAL_FIT
from fedstudy.effect.compared import ComparedSite
from fedstudy.effect.effect_keys import EFFECT
from fedstudy.effect.measures.comparers import comparer_of
from fedstudy.effect.measures.comparison import Cells
from fedstudy.effect.propensity import Propensity, Weights
from fedstudy.effect.propensity_tasks import EffectTask, observed
from fedstudy.effect.weight_rules import counted, gathered, weight_bands, weight_cap
from fedstudy.federation.wire import Message, encode
from fedstudy.methods.method import Arm
from fedstudy.models.predictor import Predictor
from fedstudy.models.regression.design_matrix import Design
from fedstudy.preprocess.rare import commonest
from fedstudy.preprocess.steps.encode import one_hot

BINS = 50  # of the propensity score, from 0 to 1
FAR_ODDS = 20  # a patient whose own treatment has so many times its usual odds has few like them in the other group
_SMALL_GROUP = 50  # patients at one site


class Weighing(Message):
    """All that has been decided so far. Each task reads the parts that are there by then."""

    propensity: Predictor
    homes: Array  # [group, kind]: what each kind of outcome counts as
    found: State = {}  # what the comparison's search found
    caps: list[float | None] = [None, None]  # by group: the most weight of one patient


@dataclass
class _Weighed:
    """One site's compared rows, with their inputs, scores and weights."""

    site: ComparedSite
    weighing: Weighing

    def __post_init__(self) -> None:
        site, fitted, arm = self.site, self.weighing.propensity, self.site.arm(EFFECT, Arm)
        assert isinstance(arm.model, Propensity)
        self.pipeline, state = arm.pipeline(site.schema), pick(fitted.weights, 0)
        (self.rows,) = self.pipeline.training_rows(site, fitted.preprocessing, [FINAL_FIT])
        self.inputs = self.pipeline.apply(pick(fitted.preprocessing, 0), self.rows.features)
        self.design, self.scores = Design.of(state), arm.model.scores_of(state, self.inputs, self.rows.labels)
        self.comparer, self.observed = (
            comparer_of(site.outcome, site.rules),
            observed(site, self.rows, self.weighing.homes),
        )
        self.in_group = np.eye(2)[self.rows.labels].T  # [group, row]
        self.uncapped = self.scores.weights(site.keys.estimand)
        self.patients: Ints = np.unique(self.rows.patients, return_inverse=True)[1]

    def by_patient(self, amounts: Floats) -> Floats:
        return np.bincount(self.patients, amounts).astype(np.float64)

    def bands(self) -> Ints:
        totals = (self.by_patient(self.uncapped.values * own) for own in self.in_group)
        return np.array([weight_bands(own[own > 0]) for own in totals])

    @cached_property
    def weights(self) -> Weights:
        """The weights under the caps. A site whose part can be seen sets its own."""
        rules, (values, slopes) = self.site.rules, self.uncapped
        caps = [weight_cap(own, rules.min_count) for own in self.bands()] if rules.apart else self.weighing.caps
        totals = sum(own * self.by_patient(values * own)[self.patients] for own in self.in_group)
        shares = np.minimum(np.array([cap or np.inf for cap in caps])[self.rows.labels] / totals, 1)
        return Weights(values * shares, slopes * (shares == 1))

    def through_intercept(self, slopes: Floats) -> Floats:
        """Returns a measure's change [row] for a unit of the score of the site's intercept, from its rows' slopes.

        A site's only treated patient would cancel their own influence, and many small sites would give intervals that
        are far too narrow. So where a group is small, each patient's own slope is left out, as in a jackknife.
        """
        is_small = min(count_distinct(self.patients[rows > 0]) for rows in self.in_group) < _SMALL_GROUP
        others = slopes.sum() - self.by_patient(slopes)[self.patients] * is_small
        return np.asarray(others / max(self.scores.variances.sum(), 1e-300))

    @cached_property
    def cells(self) -> Cells:
        return self.comparer.cells(self.observed, self.weighing.found)


class _WeighingTask(EffectTask):
    weighing: Weighing

    @abstractmethod
    def weighed(self, own: _Weighed) -> State: ...

    def summed(self, site: ComparedSite) -> State:
        return self.weighed(site.remember("weighed", encode(self.weighing), lambda: _Weighed(site, self.weighing)))


class CountWeights(_WeighingTask):
    leaves: ClassVar = (
        "counts of each treatment's patients in bands of the propensity score and of the weight, and by outcome and "
        "confounder. They decide what is too rare to sum, and are kept only in cells of {min_count} patients"
    )
    exact: ClassVar = True

    usual: float  # the log odds of treatment among all patients

    def weighed(self, own: _Weighed) -> State:
        rules, bins = own.site.rules, np.minimum(expit(own.scores.logits) * BINS + 1e-9, BINS - 1).astype(np.int64)
        far = (own.scores.logits - self.usual) * (2 * own.rows.labels - 1) > np.log(FAR_ODDS)
        groups = [own.rows.labels == group for group in (0, 1)]
        shares = [own.rows.take(rows).shares for rows in groups]
        spread = [np.bincount(bins[rows], each, BINS).astype(float) for rows, each in zip(groups, shares, strict=True)]
        away = np.array([self._away(own, rows) for rows in groups])
        by_kind = [rows & (own.observed.kinds == kind) for rows in groups for kind in range(own.comparer.kind_count)]
        return {
            "bands": own.bands() * (not rules.apart),
            "scores": np.array([gathered(each, rules.min_count) if rules.apart else each for each in spread]),
            "far": counted(np.array([far[rows] @ each for rows, each in zip(groups, shares, strict=True)]), rules)[0],
            "by_group": counted(away[:, : own.pipeline.width], rules),
            "by_outcome": counted(np.array([self._away(own, rows) for rows in by_kind]), rules),
        }

    def _away(self, own: _Weighed, rows: Array) -> Ints:
        """Counts the patients who have each level, or who differ from the rest in each other term."""
        added = own.design.slope_columns(own.inputs[rows])[:, own.design.used.sum() :]
        patients, columns = own.patients[rows], np.hstack([own.inputs[rows], added]).T
        levels = np.pad(one_hot(own.site.schema, own.pipeline.settings), (0, added.shape[1]))
        each = zip(columns, levels, strict=True)
        return np.array(
            [len(set(patients[values > 0])) if level else commonest(values, patients)[1][1] for values, level in each]
        )


class CountTimes(_WeighingTask):
    leaves: ClassVar = (
        "in a study of survival, counts of each treatment's events and censorings up to round times, and their rough "
        "mean time in steps of {min_count} patients"
    )

    asked: State

    def weighed(self, own: _Weighed) -> State:
        return own.site.remember("searched", encode(self.weighing), lambda: own.comparer.searched(own.observed))(
            self.asked
        )


class SumWeighted(_WeighingTask):
    leaves: ClassVar = (
        "for each treatment, sums of the outcome and of the confounders with and without the weights. Each is of "
        "{min_count} patients or more, and nobody has most of the weight"
    )

    shown: Array  # [input]: whether it is summed in each group

    def weighed(self, own: _Weighed) -> State:
        weights, inputs = own.weights.values, own.inputs * self.shown
        totals = np.array([own.by_patient(weights * rows) for rows in own.in_group])
        return {
            "tables": np.stack([own.cells.table(np.ones(len(weights))), own.cells.table(weights)]),
            "patients": np.array(own.patients.max(initial=-1) + 1),
            "sizes": np.stack([own.in_group.sum(axis=1), *((totals**power).sum(axis=1) for power in (1, 2))]),
            "group_patients": (totals > 0).sum(axis=1),
            "capped": np.array((weights < own.uncapped.values).any(), dtype=np.int64),
            "everyone": np.stack([own.inputs.sum(axis=0), (own.inputs**2).sum(axis=0)]),
            "by_group": np.stack([own.in_group @ each for each in (inputs, inputs**2, inputs * weights[:, None])]),
        }


class SumSlopes(_WeighingTask):
    leaves: ClassVar = (
        "the weighted difference in each confounder, and how the effect changes with the propensity model"
    )

    group_weights: Array  # [group]
    gradients: Array  # [measure, group, cell]
    free: Array  # [parameter]: whether its uncertainty is allowed for

    def weighed(self, own: _Weighed) -> State:
        columns, (weights, slopes) = own.scores.columns[:, self.free], own.weights
        signed = weights * (np.array([-1, 1]) / self.group_weights)[own.rows.labels]
        return {
            "differences": signed @ own.inputs,
            "information": columns.T * own.scores.variances @ columns,
            "slopes": np.array([own.cells.influence(gradient) * slopes @ columns for gradient in self.gradients]),
        }


class SumInfluence(_WeighingTask):
    leaves: ClassVar = "for each estimate, the sum of its patients' squared influences, which gives its standard error"

    gradients: Array  # [(unweighted, weighted), measure, group, cell]
    corrected: Array  # [measure]: whether it allows for the weights being estimated
    directions: Array  # [corrected measure, parameter]: its change for a unit of the propensity model's score

    def weighed(self, own: _Weighed) -> State:
        """Returns the variances [(unweighted, with known weights, with estimated weights), measure]."""
        scores, (weights, slopes), directions = own.scores, own.weights, iter(self.directions)
        variances = np.zeros((3, len(self.corrected)))
        for at, gradients in enumerate(zip(*self.gradients, strict=True)):
            plain, influence = map(own.cells.influence, gradients)
            change = np.zeros(len(weights))
            if self.corrected[at]:
                change = scores.columns @ next(directions)
                if own.site.keys.adjust_for_site:
                    change += own.through_intercept(influence * slopes)
            each = plain, weights * influence, weights * influence + scores.residuals * change
            variances[:, at] = [(own.by_patient(amounts) ** 2).sum() for amounts in each]
        return {"variances": variances}
