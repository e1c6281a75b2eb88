"""A linear regression's random intercepts. The integral has a closed form, and the variance is fitted by REML.

Here `site_variance` is a multiple of the residual variance. Given that, the slopes are generalised least squares, so
the ordinary linear fit's steps and errors apply to these sums as they are.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Floats, State
from fedstudy.models.mixed.quadrature import VarianceSums, blurring, with_prior, within
from fedstudy.models.mixed.random_intercepts import ICC, SD, RandomIntercepts
from fedstudy.models.regression.derivatives import Derivatives, Point, blur, summed
from fedstudy.models.regression.estimates import Estimates
from fedstudy.models.regression.newton import Newton
from fedstudy.models.regression.uncertainty import inverse_root
from fedstudy.models.summed import TrainingRows
from fedstudy.preprocess.pipeline import Pipeline


class LinearMixed(RandomIntercepts):
    """The base of a family whose loss is half the squared residual."""

    reml: bool = True

    most_variance: ClassVar = 1e6
    fewest_hiding: ClassVar = 10

    @property
    def is_restricted(self) -> bool:
        return self.reml

    def fitted_by(self) -> str:
        return "by restricted maximum likelihood" if self.reml else "by maximum likelihood"

    def start(self, pipeline: Pipeline, preprocessing: State, sites: int) -> State:
        state = super().start(pipeline, preprocessing, sites)
        return state | {"site_products": 0 * state["inverse"]} if self.is_random else state

    def site_sums(self, state: State, columns: Floats, rows: TrainingRows) -> State:
        point, ratio = Point.of(state), float(state["site_variance"])
        own = self.shifted(state, columns, rows)(np.zeros(1))
        residuals, weights = own.scores[:, 0], own.curvatures[:, 0, 0]
        hides = not rows.shows_products()
        if blurred := hides or point.blurred:
            # As in the ordinary fit, exact gradients at several points would add up to the exact Hessian.
            moves = (blur(rows, int(point.passes)) - 1) * (within(columns, weights) @ state["step"])
            residuals = residuals - weights * moves
        size, residual, inputs = weights.sum(), residuals.sum(), weights @ columns
        kept = 1 / (1 + ratio * size)  # the share of the site's mean residual that its intercept leaves
        shrunk = residuals - weights * ratio * kept * residual
        scores = shrunk[:, None] * (columns - ratio * kept * inputs) if point.clustered else None
        hessian = columns.T * weights @ columns - ratio * kept * np.outer(inputs, inputs)
        hessian += blurring(columns, rows, weights) if blurred else 0
        sums = summed(rows, shrunk @ (residuals / weights) / 2, shrunk @ columns, hessian, scores)
        if point.clustered:
            sums = with_prior(sums, ratio * kept**2 * residual * inputs)
        by_ratio = VarianceSums(
            np.array((kept * residual) ** 2 / 2),
            np.array(size * kept**3 * residual**2),
            kept**2 * residual * inputs,
            (size * kept) ** np.arange(3),
        )
        products = {"site_products": kept**2 * np.outer(inputs, inputs), "cubed": np.array((size * kept) ** 3)}
        return sums.arrays() | by_ratio.arrays() | products | {"hides": np.array(int(hides))}

    def marginal_totals(self, state: State, sums: State) -> tuple[Derivatives, VarianceSums, float]:
        own, squares = self.totals(state, sums), VarianceSums.of(sums)
        root = inverse_root(own.hessian, state["basis"])
        free = max(Newton.of(state).residual_df, 1)
        df = free if self.reml else float(own.rows)
        dispersion, (sites, first, second) = max(2 * float(own.loss) / df, 1e-14), squares.precisions
        # REML adds half the log determinant of the Hessian. Its second derivative is taken to fall as the intercept's.
        taken_up = root.T @ sums["site_products"] @ root * self.reml
        trace, pull = np.trace(taken_up), squares.variance_score / dispersion
        bend = trace * sums["cubed"] / second - (taken_up**2).sum() / 2 - second / 2 - 2 * pull**2 / df
        left = max(1 - trace / first, 1e-6) * max(1 - first**2 / second / float(own.rows), 1e-6)
        by_ratio = VarianceSums(
            np.array(pull - (first - trace) / 2),
            np.array(squares.variance_curvature / dispersion + bend),
            squares.variance_cross / dispersion,
            np.array([sites, first * left, second * left]),
        )
        return replace(own, loss=np.array(dispersion * free / 2)), by_ratio, dispersion

    def marginal_step(self, state: State, sums: State) -> State:
        # A sum of squares cannot overshoot, and it rises whenever the ratio falls.
        after = super().marginal_step(state | {"loss": np.array(np.inf)}, sums)
        if not after["clustered"]:
            # As in lme4, the errors take the ratio as known. The degrees of freedom allow for its being estimated.
            root = inverse_root(sums["hessian"], after["basis"])
            after |= {"inverse": root @ root.T, "covariance": after["dispersion"] * root @ root.T}
        return after | {"site_products": sums["site_products"]}

    def estimates(self, pipeline: Pipeline, preprocessing: State, state: State, sites: Sequence[str]) -> Estimates:
        """Gives each term Satterthwaite's degrees of freedom. One that varies only between sites has few."""
        found, fit = super().estimates(pipeline, preprocessing, state, sites), Newton.of(state)
        if not (state["mixes"] and state["site_variance"]):
            return found
        df = found.df.copy()
        for at, one in enumerate(self.quantities(pipeline, preprocessing, state, sites)):
            if one.contrast is not None and np.isfinite(found.std_errors[at]):
                pulled = fit.inverse @ one.contrast
                growth = pulled @ state["site_products"] @ pulled / (pulled @ one.contrast)
                df[at] = 1 / (1 / df[at] + growth**2 / state["precisions"][2])
        return replace(found, df=df)

    def intercept_units(self, state: State, stretch: float) -> Floats:
        return np.asarray(stretch * np.sqrt(np.append(1, state["dispersion"])))

    def spreads(self, state: State, variances: Floats, stretch: float) -> dict[str, Floats]:
        sd = stretch * np.sqrt(variances * state["dispersion"])
        return {SD: sd, ICC: variances / (1 + variances)}
