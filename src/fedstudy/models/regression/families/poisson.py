"""Poisson regression of a count, with the logarithm of its exposure as an offset."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from scipy.special import chdtrc, gammaln

from fedstudy.arrays import Floats, Mask, State
from fedstudy.models.regression.coefficients import NO_RESIDUAL_DF, Quantity
from fedstudy.models.regression.derivatives import Likelihood
from fedstudy.models.regression.estimates import Estimand
from fedstudy.models.regression.newton import Newton
from fedstudy.models.regression.row_regression import RowRegression
from fedstudy.models.regression.wide.losses import BY_GRADIENTS
from fedstudy.models.summed import TrainingRows
from fedstudy.outcomes.amounts.amount_outcomes import AMOUNT, EXPOSURE
from fedstudy.preprocess.pipeline import Pipeline

_FIRST_REACH, _NO_OVERFLOW = 10.0, 1e9
_TOO_NARROW = "too narrow: the counts vary more than a Poisson model allows"


class CountRegression(RowRegression):
    """The linear predictor is the log of a record's rate, less that of the overall rate."""

    outcomes: ClassVar = ("count",)
    ratio: ClassVar = "rate_ratio"
    separation: ClassVar = "separation: all counts on one side of it are 0, so no estimate is finite"
    sums_from: ClassVar[tuple[str, ...]] = (*RowRegression.sums_from, "shift")

    def constants(self, pipeline: Pipeline, preprocessing: State) -> State:
        return {"shift": self.null_model(preprocessing)[0]}

    def needs(self, state: State, rows: TrainingRows) -> Mask:
        return np.asarray(counts_and_offsets(state, rows)[0][:, None] > 0)

    def separation_remarks(self, states: State) -> list[str]:
        if self.l2 or self.l1:
            return ["Some training rows have no count above 0, so the regression gives them a rate near 0."]
        return [
            "A level or site has no count above 0 in some training rows, so the regression has no finite solution and "
            "some of its rates are near 0. Features with no finite estimate get no rate ratio and no importance. For "
            'features, merge rare levels, or set firth = true or l2 = "auto".'
        ]


def counts_and_offsets(state: State, rows: TrainingRows) -> tuple[Floats, Floats]:
    """Returns each row's count, and the log of the count that the overall rate would give it."""
    assert rows.values is not None
    return rows.values[:, AMOUNT], np.log(rows.values[:, EXPOSURE]) + state["shift"]


class Poisson(CountRegression):
    """A step that overshoots can give one patient nearly all of the expected counts, and so of the Hessian.

    That would show the patient. So beyond a `reach` of a row's count the loss goes on as a parabola. The reach grows
    until no row is beyond it, and so the fit ends at the true maximum.
    """

    type: str = "poisson"

    title: ClassVar = "a Poisson regression"
    sums_from: ClassVar = (*CountRegression.sums_from, "reach")

    def constants(self, pipeline: Pipeline, preprocessing: State) -> State:
        return super().constants(pipeline, preprocessing) | {"reach": np.array(_FIRST_REACH), "pearson": np.array(0.0)}

    def likelihood(self, state: State, rows: TrainingRows, linear: Floats, extras: Floats) -> Likelihood:
        return _within(_NO_OVERFLOW, *counts_and_offsets(state, rows), linear[:, 0])

    def scoring(self, state: State, rows: TrainingRows, linear: Floats, extras: Floats) -> Likelihood:
        return _within(float(state["reach"]), *counts_and_offsets(state, rows), linear[:, 0])

    def is_beyond(self, state: State, rows: TrainingRows, linear: Floats) -> bool:
        return bool(_excess(float(state["reach"]), *counts_and_offsets(state, rows), linear).any())

    def widened(self, state: State, times: int) -> State:
        return state | {"reach": state["reach"] * 10.0**times}

    def derivatives(self, state: State, columns: Floats, rows: TrainingRows) -> State:
        (counts, offsets), linear = counts_and_offsets(state, rows), columns @ state["parameters"][0]
        beyond = _excess(float(state["reach"]), counts, offsets, linear)
        means = np.exp(np.maximum(offsets + linear - beyond, -30))
        pearson = (counts - means) ** 2 / means * (1 if rows.weights is None else rows.weights)
        own = {"pearson": np.array(pearson.sum()), "beyond": np.array(int(beyond.any()))}
        return super().derivatives(state, columns, rows) | own

    def update(self, state: State, sums: State) -> State:
        after = super().update(state, sums) | {"pearson": sums.get("pearson", state["pearson"])}
        if sums.get("beyond") and after["passes"] > state["passes"] and after["accepted"] and after["gain"] < 1:
            return after | Newton.of(after).reopened().arrays() | {"reach": np.array(10 * state["reach"])}
        return after

    def quantities(
        self, pipeline: Pipeline, preprocessing: State, state: State, sites: Sequence[str]
    ) -> list[Quantity]:
        fit, found = Newton.of(state), super().quantities(pipeline, preprocessing, state, sites)
        if _is_overdispersed(fit, float(state["pearson"])):
            found = [one.remarked(_TOO_NARROW) for one in found]
        dispersion = Estimand("dispersion", "extra", note="Pearson's, which is near 1 for Poisson counts")
        dispersion = dispersion._replace(obstacle=NO_RESIDUAL_DF * (BY_GRADIENTS in state))
        return [*found, Quantity(dispersion, float(state["pearson"]) / max(fit.residual_df, 1))]

    def remarks(self, states: State) -> list[str]:
        overdispersed = any(map(_is_overdispersed, Newton.of(states).trials(), states["pearson"]))
        remark = (
            "The counts vary more than a Poisson model allows, so its intervals are too narrow and its p-values too "
            'small. Its rates still hold. For valid intervals, use type = "negative_binomial".'
        )
        return super().remarks(states) + [remark] * overdispersed


def _excess(reach: float, counts: Floats, offsets: Floats, linear: Floats) -> Floats:
    return np.asarray(np.maximum(offsets + linear - np.log(reach * (counts + np.exp(offsets))), 0))


def _within(reach: float, counts: Floats, offsets: Floats, linear: Floats) -> Likelihood:
    excess = _excess(reach, counts, offsets, linear)
    means = np.exp(offsets + linear - excess)
    loss = means * (1 + excess + excess**2 / 2) - counts * (offsets + linear) + gammaln(counts + 1)
    return Likelihood(loss, (counts - means * (1 + excess))[:, None], means[:, None, None])


def _is_overdispersed(fit: Newton, pearson: float) -> bool:
    """Whether its ordinary errors are clearly a tenth too small. Robust ones are right anyway."""
    df = max(fit.residual_df, 1)
    return not (fit.clustered or fit.is_penalised) and pearson > 1.2 * df and bool(chdtrc(df, pearson) < 0.001)
