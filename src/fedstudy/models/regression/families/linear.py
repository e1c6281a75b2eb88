"""Linear regression by least squares, of the outcome as the null model standardises it.

Its Hessian is X'X at every point. Two of those differ by exactly the records that only one holds, and in a rare
level's row that is often one patient. So X'X leaves a site only as `TrainingRows.shows_products` allows. Otherwise
the Hessian has secret weights, and each residual is taken at a point that is secretly moved along the last step. That
noise dies away with the steps, so the estimates are exact all the same.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import field_validator

from fedstudy.arrays import Floats, State
from fedstudy.models.mixed.linear_mixed import LinearMixed
from fedstudy.models.regression.coefficients import NO_RESIDUAL_DF, Quantity
from fedstudy.models.regression.derivatives import Derivatives, Likelihood, Point, blur
from fedstudy.models.regression.estimates import Estimand
from fedstudy.models.regression.newton import Newton
from fedstudy.models.regression.row_regression import RowRegression
from fedstudy.models.regression.wide.losses import BY_GRADIENTS
from fedstudy.models.summed import TrainingRows
from fedstudy.outcomes.amounts.amount_outcomes import AMOUNT
from fedstudy.preprocess.pipeline import Pipeline

_BLURRED = "its error is approximate, since exact sums would show how these rows differ from an earlier run's"
_SATURATED = "no interval: there are no more rows than parameters"


class Linear(LinearMixed, RowRegression):
    type: str = "linear"

    outcomes: ClassVar = ("number",)
    title: ClassVar = "a linear regression"
    sums_from: ClassVar = (*RowRegression.sums_from, "shift", "stretch", "step")

    @field_validator("firth")
    @classmethod
    def _has_no_bias(cls, firth: bool) -> bool:
        if firth:
            raise ValueError("Least squares has no bias for Firth's correction to remove. Leave this key out.")
        return firth

    def discloses(self) -> str:
        return (
            f"{super().discloses()} For a linear regression's standard errors the products are summed without weights, "
            "but only for the fit that is reported, and only for the first set of patients on which that is asked."
        )

    def constants(self, pipeline: Pipeline, preprocessing: State) -> State:
        shift, stretch = self.null_model(preprocessing)
        return {"shift": shift, "stretch": stretch}

    def likelihood(self, state: State, rows: TrainingRows, linear: Floats, extras: Floats) -> Likelihood:
        """Returns the loss for a residual variance of 1, which is half the squared residual."""
        assert rows.values is not None
        residuals = (rows.values[:, [AMOUNT]] - state["shift"]) / state["stretch"] - linear
        return Likelihood(residuals[:, 0] ** 2 / 2, residuals, np.ones((len(linear), 1, 1)))

    def derivatives(self, state: State, columns: Floats, rows: TrainingRows) -> State:
        point, hides = Point.of(state), not rows.shows_products()
        point, linear = replace(point, blurred=point.blurred | hides), columns @ point.parameters.T
        if point.blurred and point.passes:
            linear += ((blur(rows, int(point.passes)) - 1) * (columns @ state["step"]))[:, None]
        sums = point.derivatives(columns, rows, self.likelihood(state, rows, linear, point.extras)).arrays()
        return sums | {"hides": np.array(int(hides))}

    def totals(self, state: State, sums: State) -> Derivatives:
        return replace(Derivatives.of(sums), pearson=2 * sums["loss"])

    def blurs(self, fit: Newton, sums: State) -> bool:
        # One site's weights would not hide a level that only one of its own patients has, so all sites follow it.
        return bool(sums["hides"])

    def update(self, state: State, sums: State) -> State:
        # No step overshoots a quadratic, and a loss with secret noise would only seem to say so.
        return super().update(state | {"loss": np.array(np.inf)}, sums)

    def with_errors(self, fit: Newton, sums: State) -> Newton:
        fit = replace(fit, dispersion=np.array(2 * sums["loss"] / max(fit.residual_df, 1)))
        return (
            super().with_errors(fit, sums) if fit.clustered else replace(fit, covariance=fit.inverse * fit.dispersion)
        )

    def degrees_of_freedom(self, fit: Newton) -> float:
        """A sandwich is only as sure as its number of patients makes it."""
        return max(min(fit.residual_df, float(fit.patients) - 1) if fit.clustered else fit.residual_df, 1)

    def quantities(
        self, pipeline: Pipeline, preprocessing: State, state: State, sites: Sequence[str]
    ) -> list[Quantity]:
        fit, found = Newton.of(state), super().quantities(pipeline, preprocessing, state, sites)
        saturated = _SATURATED if fit.residual_df < 1 else ""
        blurred = _BLURRED if fit.blurred and not fit.is_penalised else ""
        found = [one.remarked(blurred, saturated) for one in found]
        obstacle = NO_RESIDUAL_DF if BY_GRADIENTS in state else saturated.removeprefix("no interval: ")
        spread = Estimand("residual SD", "extra", obstacle=obstacle)
        return [*found, Quantity(spread, float(np.sqrt(fit.dispersion) * state["stretch"][0]))]
