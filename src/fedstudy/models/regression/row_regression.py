"""Regressions whose likelihood has one term for each row."""

from abc import abstractmethod

import numpy as np

from fedstudy.arrays import Floats, State, rows_of_each
from fedstudy.models.mixed.quadrature import Shifted, taken, tiled
from fedstudy.models.mixed.random_intercepts import RandomIntercepts
from fedstudy.models.regression.derivatives import Likelihood, Point
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.regression.fixed_intercepts import Arrow, SiteIntercepts
from fedstudy.models.regression.penalties.firth import Firth
from fedstudy.models.regression.wide.losses import Losses, LossesAt
from fedstudy.models.summed import TrainingRows


class RowRegression(RandomIntercepts):
    """A family of this kind gives only its `likelihood`."""

    @abstractmethod
    def likelihood(self, state: State, rows: TrainingRows, linear: Floats, extras: Floats) -> Likelihood:
        """Returns each row's whole loss, with its observed derivatives, at linear predictors [row, predictor].

        It reads only the rows' `labels` and `values`, and the `constants` in the state.
        """

    def scoring(self, state: State, rows: TrainingRows, linear: Floats, extras: Floats) -> Likelihood:
        """Returns the `likelihood`, with the curvatures that give Newton's steps and the standard errors."""
        return self.likelihood(state, rows, linear, extras)

    def row_losses(self, state: State, rows: TrainingRows, linear: Floats, extras: Floats) -> tuple[Floats, Floats]:
        """Returns the losses [fit, row] and scores [fit, argument, row] at linear predictors [fit, predictor, row]."""
        each = [self.scoring(state, rows, own.T, extra) for own, extra in zip(linear, extras, strict=True)]
        return np.array([one.loss for one in each]), np.array([one.scores.T for one in each])

    def is_beyond(self, state: State, rows: TrainingRows, linear: Floats) -> bool:
        """Whether `scoring` differs from the `likelihood` at some of these linear predictors [..., row]."""
        return False

    def losses(self, rows: TrainingRows, weights: Floats) -> LossesAt:
        left_out = (weights == 0).astype(np.float64)

        def at(state: State, linear: Floats, extras: Floats) -> Losses:
            losses, scores = self.row_losses(state, rows, linear, extras)
            scores, first = scores * weights[:, None], linear.shape[1]
            loss, held_out = (float(np.vdot(losses, own)) for own in (weights, left_out))
            beyond = self.is_beyond(state, rows, linear)
            return Losses(loss, held_out, scores[:, :first], scores[:, first:].sum(axis=2), beyond)

        return at

    def shifted(self, state: State, columns: Floats, rows: TrainingRows) -> Shifted:
        linear = columns @ state["parameters"].T
        return tiled(lambda copies, own: self.likelihood(state, copies, own, state["extras"]), rows, linear)

    def row_scores(self, state: State, columns: Floats, rows: TrainingRows) -> Floats:
        """Returns each row's part of the gradient [row, parameter], with its weight."""
        point = Point.of(state)
        own = self.scoring(state, rows, columns @ point.parameters.T, point.extras)
        return point.row_scores(columns, own.weighted(rows.weights).scores)

    def derivatives(self, state: State, columns: Floats, rows: TrainingRows) -> State:
        point = Point.of(state)
        own = self.scoring(state, rows, columns @ point.parameters.T, point.extras)
        return point.derivatives(columns, rows, own).arrays()

    def firth_gradient(self, state: State, columns: Floats, rows: TrainingRows) -> Floats:
        def curvatures(linear: Floats, extras: Floats) -> Floats:
            return self.scoring(state, rows, linear, extras).weighted(rows.weights).curvatures

        return Firth.of(state).by_rows(Point.of(state), columns, curvatures)

    def summarise(self, state: State, rows: TrainingRows) -> State:
        if self.site_intercepts is not True:
            return super().summarise(state, rows)

        def likelihood(linear: Floats) -> Likelihood:
            return self.likelihood(state, rows, linear, state["extras"]).weighted(rows.weights)

        # A new site's intercept is found from these.
        offsets = SiteIntercepts.of(state).sums(Design.of(state).slope_columns(rows.features), rows.sites, likelihood)
        # Firth's correction ties every parameter to every other.
        sums = super().summarise(state, rows) if self.firth else self._site_by_site(state, rows)
        return sums | offsets.arrays()

    def _site_by_site(self, state: State, rows: TrainingRows) -> State:
        arrow, each = Arrow(state), rows_of_each(rows.sites) or [(0, rows.sites)]

        def part(site: int, own: TrainingRows) -> tuple[int, State]:
            seen = arrow.state_at(site)
            return site, self.derivatives(seen, Design.of(seen).matrix(own.features, own.sites), own)

        parts = (part(site, taken(rows, own) if len(each) > 1 else rows) for site, own in each)
        return arrow.packed(parts) | self.site_marks(state, rows)
