"""A shared frailty: random intercepts in a Cox regression with one baseline.

Given the baseline hazard, a site's likelihood is Poisson's, and it is integrated like any other. Efron's rule only
changes how much of a step's hazard the step's own events are exposed to. The baseline is refitted in every pass, with
each site's rows weighted by its expected frailty. That alone would close in slowly, because the frailties can stand in
for the baseline. So Newton's step also tilts the baseline by a cubic in time, and the errors allow for that. No site's
sums by step of time are ever multiplied together.
"""

from abc import abstractmethod
from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from fedstudy.arrays import Floats, State, rows_of_each
from fedstudy.models.mixed.quadrature import Shifted, VarianceSums, integrated, placed, taken
from fedstudy.models.mixed.random_intercepts import RandomIntercepts
from fedstudy.models.regression.derivatives import Derivatives, Likelihood, Point
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.summed import TrainingRows
from fedstudy.models.survival.partial_likelihood import Ties
from fedstudy.preprocess.follow_up.group_spread import moved_by_site
from fedstudy.preprocess.follow_up.time_grid import TimeGrid
from fedstudy.preprocess.pipeline import Pipeline

_TILTS = 4
_MOST_LINEAR = 40.0
_OWN = "frailty "  # starts the names of its sums, which travel beside those of the partial likelihood


class Frailty(RandomIntercepts):
    """The base of Cox regression. `frailty_hazard` holds each step's hazard, and what its own events are spared."""

    @property
    @abstractmethod
    def is_efron(self) -> bool:
        """Whether ties follow Efron's rule, and not Breslow's."""

    def start(self, pipeline: Pipeline, preprocessing: State, sites: int) -> State:
        state = super().start(pipeline, preprocessing, sites)
        steps = TimeGrid.of(preprocessing).group_ends.shape[1] if self.is_random else 0
        return state | {"frailty_hazard": np.zeros((2, steps)), "frailty_step": np.zeros(steps)}

    def shifted(self, state: State, columns: Floats, rows: TrainingRows) -> Shifted:
        """Its arguments are the linear predictor, and then the tilts."""
        assert rows.values is not None
        grid, (rise, spared) = TimeGrid.of(state), state["frailty_hazard"]
        moved = moved_by_site(grid, rows.labels, rows.values, rows.patients, rows.sites)
        (sets,) = grid.risk_sets_of(rows.labels, moved)
        ways = np.column_stack([np.ones(len(rise)), _tilts(rise)])[: sets.steps]
        products = ways[:, :, None] * ways[:, None]
        exposure = sets.while_at_risk(rise[: sets.steps, None, None] * products)
        exposure[sets.events] -= (spared[: sets.steps, None, None] * products)[sets.event_steps]
        events = np.zeros(exposure.shape[:2])
        events[sets.events] = ways[sets.event_steps]
        linear = np.minimum((columns - state["origin"]) @ state["parameters"][0], _MOST_LINEAR)

        def shifted(intercepts: Floats) -> Likelihood:
            logs = intercepts[:, None] + linear
            expected = np.exp(logs)[..., None, None] * exposure
            parts = expected[..., 0, 0] - events[:, 0] * (logs + 1), events - expected[..., 0], expected
            weights = None if rows.weights is None else np.tile(rows.weights, len(intercepts))
            return Likelihood(*(part.reshape(-1, *part.shape[2:]) for part in parts)).weighted(weights)

        return shifted

    def log_frailties(self, state: State, columns: Floats, rows: TrainingRows) -> Floats:
        """Returns for each row the log of its site's expected frailty, given the site's rows."""
        found = np.zeros(len(columns))
        for _, own in rows_of_each(rows.sites) if state["site_variance"] else ():
            found[own] = self._log_frailty(state, columns[own], taken(rows, own))
        return found

    def _log_frailty(self, state: State, columns: Floats, rows: TrainingRows) -> float:
        at_zero, sd = self.shifted(state, columns, rows)(np.zeros(1)), float(np.sqrt(state["site_variance"]))
        expected = at_zero.curvatures[:, 0, 0].sum()
        events = at_zero.scores[:, 0].sum() + expected

        def whole(intercepts: Floats) -> Likelihood:
            means = expected * np.exp(intercepts)
            return Likelihood(means - events * intercepts, (events - means)[:, None], means[:, None, None])

        nodes, logs, _ = placed(whole, sd)
        logs = logs - whole(sd * nodes).loss
        return float(logsumexp(logs + sd * nodes) - logsumexp(logs))

    def own_intercept(self, state: State, rows: TrainingRows) -> Floats:
        """Takes the expected frailty in place of the most probable one, since the baseline goes with that."""
        columns = Design.of(state).matrix(rows.features, rows.sites)
        return np.array([self._log_frailty(state, columns, rows), super().own_intercept(state, rows)[1]])

    def marginal_sums(self, state: State, columns: Floats, rows: TrainingRows) -> State:
        own = super().marginal_sums(state, columns, rows)
        return self.derivatives(state, columns, rows) | {_OWN + name: part for name, part in own.items()}

    def site_sums(self, state: State, columns: Floats, rows: TrainingRows) -> State:
        point, centred = replace(Point.of(state), extras=np.zeros(_TILTS)), columns - state["origin"]
        shifted = self.shifted(state | {"frailty_hazard": self._refitted(state)}, columns, rows)
        sums, by_variance = integrated(shifted, point, centred, rows, float(state["site_variance"]))
        known = shifted(self.log_frailties(state, columns, rows)[:1] if len(columns) else np.zeros(1))
        return sums.arrays() | by_variance.arrays() | {"known": point.hessian(centred, known.curvatures)}

    def marginal_totals(self, state: State, sums: State) -> tuple[Derivatives, VarianceSums, float]:
        """Takes the tilts out. The Hessian is the partial likelihood's, less what is lost by not knowing frailties."""
        own, by_variance = Derivatives.of(_own(sums)), VarianceSums.of(_own(sums))
        (without, inverse), known = _without_tilts(own.hessian), sums[_OWN + "known"]
        lost = _without_tilts(known)[0] @ known[:, :-_TILTS] - without @ own.hessian[:, :-_TILTS]
        slopes = replace(
            own,
            loss=own.loss + state["risk_set_loss"],
            gradient=without @ own.gradient,
            hessian=self.totals(state, sums).hessian - (lost + lost.T) / 2,
            meat=None if own.meat is None else without @ own.meat @ without.T,
        )
        tied = by_variance.variance_cross[-_TILTS:]
        by_variance = replace(
            by_variance,
            variance_curvature=by_variance.variance_curvature - tied @ inverse @ tied,
            variance_cross=without @ by_variance.variance_cross,
            variance_score=by_variance.variance_score - tied @ inverse @ own.gradient[-_TILTS:],
        )
        return slopes, by_variance, 1.0

    def marginal_step(self, state: State, sums: State) -> State:
        after, own = super().marginal_step(state, sums), _own(sums)
        if not after["accepted"]:
            half = state["frailty_step"] / 2
            return after | {"frailty_hazard": state["frailty_hazard"] * np.exp(-half), "frailty_step": half}
        pull = own["gradient"] - own["hessian"][:, :-_TILTS] @ after["step"]
        # The cross derivative holds only for a change that is small beside the sites' own sampling variances.
        _, first, second = own["precisions"]
        pull -= own["variance_cross"] * after["variance_step"] * (abs(after["variance_step"]) * second < first / 2)
        hazard = self._refitted(state)
        step = _tilts(hazard[0]) @ _without_tilts(own["hessian"])[1] @ pull[-_TILTS:]
        return after | {"frailty_hazard": hazard * np.exp(step), "frailty_step": step}

    def _refitted(self, state: State) -> Floats:
        """Returns the baseline that follows from this pass's risk sets."""
        ties = Ties.of(state["step_totals"][0], self.is_efron)
        return np.stack([ties.rise, ties.spared])


def _own(sums: State) -> State:
    return {name.removeprefix(_OWN): part for name, part in sums.items() if name.startswith(_OWN)}


def _tilts(rise: Floats) -> Floats:
    """Returns polynomials [step, tilt] in a step's place among those that have a hazard."""
    places = (np.cumsum(rise > 0) - 0.5) / max(int(np.count_nonzero(rise)), 1)
    return np.asarray(np.polynomial.legendre.legvander(2 * places - 1, _TILTS - 1))


def _without_tilts(hessian: Floats) -> tuple[Floats, Floats]:
    """Returns what turns scores into the slopes' alone when the tilts follow them, and the tilts' inverse Hessian."""
    inverse = np.asarray(np.linalg.pinv(hessian[-_TILTS:, -_TILTS:], rcond=1e-10, hermitian=True), dtype=np.float64)
    return np.hstack([np.eye(len(hessian) - _TILTS), -hessian[:-_TILTS, -_TILTS:] @ inverse]), inverse
