"""`site_intercepts = "random"`: the sites' intercepts are draws from one normal distribution.

The marginal likelihood is a product over sites. Each site integrates over its own intercept and adds the derivatives to
a masked total, so no total has a row for each site.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
from scipy.special import log_softmax, ndtri

from fedstudy.arrays import Floats, State, count_distinct, rows_of_each
from fedstudy.models.mixed.pooled_slopes import PooledSlopes
from fedstudy.models.mixed.quadrature import NODES, SHARES, Shifted, VarianceSums, integrated, mode, taken
from fedstudy.models.mixed.site_variance import SiteVariance
from fedstudy.models.model import Coefficient
from fedstudy.models.regression.derivatives import Derivatives, Point
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.regression.estimates import Estimand, coefficient
from fedstudy.models.regression.newton import Newton
from fedstudy.models.regression.uncertainty import inverse_root
from fedstudy.models.summed import TrainingRows
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import Problem

SD, ICC = "SD of site intercepts", "ICC"
_KEY, _REMOVE = "model.site_intercepts", "or give this arm model = { site_intercepts = false }."
_QUADRATURE_ERROR = 1e-3  # a loss that rises by less than this has not overshot
_NEAR = 10.0  # the variance waits until a step of the other parameters promises under this gain for each site


class RandomIntercepts(PooledSlopes):
    """A regression whose one linear predictor can have a random intercept for each site."""

    most_variance: ClassVar[float] = 25.0  # an SD of 5 already gives some sites risks of 0 and others of 1
    fewest_hiding: ClassVar[int] = 6

    sums_from: ClassVar[tuple[str, ...]] = (*PooledSlopes.sums_from, "site_variance", "mixes")

    @abstractmethod
    def shifted(self, state: State, columns: Floats, rows: TrainingRows) -> Shifted:
        """Returns one site's likelihood as a function of its intercept."""

    @property
    def is_random(self) -> bool:
        return self.site_intercepts == "random"

    @property
    def hides_among(self) -> int:
        return self.fewest_hiding * self.is_random

    def options(self) -> list[str]:
        return super().options() + [f"a random intercept for each site ({self.fitted_by()})"] * self.is_random

    def fitted_by(self) -> str:
        return f"by adaptive Gauss–Hermite quadrature with {len(NODES)} points"

    def discloses(self) -> str:
        own = (
            " For random intercepts, those sums also hold products of this site's own weighted sums. With under "
            f"{self.fewest_hiding} sites they could be solved for, so each site then keeps the rules by itself."
        )
        return super().discloses() + own * self.is_random

    def size_problems(self, pipeline: Pipeline) -> Iterator[Problem]:
        yield from super().size_problems(pipeline)
        if not self.is_random:
            return
        if len(self.predictors(pipeline.schema.outcome)) > 1:
            cause = "A random intercept needs one linear predictor, and here each class or cause has its own."
            yield Problem(_KEY, cause, f"Merge them into two with a `map`, {_REMOVE}")
        elif self.firth:
            cause = "Firth's correction is not defined for random intercepts."
            yield Problem(_KEY, cause, f'Use l2 = "auto" instead, {_REMOVE}')
        elif pipeline.balance:
            cause = "Balancing gives every site the same share of cases, so the sites' intercepts would be wrong."
            yield Problem(_KEY, cause, f"Set training.balance = false, {_REMOVE}")

    def start(self, pipeline: Pipeline, preprocessing: State, sites: int) -> State:
        own = SiteVariance.start().arrays() | {"mixes": np.array(False)}
        return super().start(pipeline, preprocessing, sites) | own

    def summarise(self, state: State, rows: TrainingRows) -> State:
        if state["mixes"]:
            return self.marginal_sums(state, Design.of(state).matrix(rows.features, rows.sites), rows)
        own = {"training_sites": np.array(count_distinct(rows.sites))} if self.is_random else {}
        return super().summarise(state, rows) | own

    def marginal_sums(self, state: State, columns: Floats, rows: TrainingRows) -> State:
        """Returns a site's part of the total. The pool adds up the parts of all the sites whose rows it holds."""
        parts = []
        for _, own in rows_of_each(rows.sites):
            parts.append(self.site_sums(state, columns[own], taken(rows, own)))
        parts = parts or [self.site_sums(state, columns, rows)]
        return {name: np.asarray(sum(part[name] for part in parts)) * bool(len(columns)) for name in parts[0]}

    def site_sums(self, state: State, columns: Floats, rows: TrainingRows) -> State:
        shifted, variance = self.shifted(state, columns, rows), float(state["site_variance"])
        sums, by_variance = integrated(shifted, Point.of(state), columns, rows, variance)
        if "pearson" in state:
            own = shifted(np.array([mode(shifted, variance)[0]]))
            sums = replace(sums, pearson=np.array((own.scores[:, 0] ** 2 / own.curvatures[:, 0, 0].clip(1e-13)).sum()))
        return sums.arrays() | by_variance.arrays()

    def marginal_totals(self, state: State, sums: State) -> tuple[Derivatives, VarianceSums, float]:
        """Returns the total's derivatives, and the dispersion that only the first are still to be divided by."""
        own = self.totals(state, sums)
        return replace(own, hessian=_positive(own.hessian, state["basis"])), VarianceSums.of(sums), 1.0

    def update(self, state: State, sums: State) -> State:
        if not state["mixes"]:
            after = super().update(state, sums)
            return after | {"mixes": np.array(sums.get("training_sites", 0) > 1)}
        return self.marginal_step(state, sums)

    def marginal_step(self, state: State, sums: State) -> State:
        fit, variance = Newton.of(state), SiteVariance.of(state)
        own, by_variance, dispersion = self.marginal_totals(state, sums)
        variance = replace(variance, precisions=by_variance.precisions)
        root = inverse_root(own.hessian, fit.basis)
        move = variance.move(by_variance, dispersion * root @ root.T, self.most_variance)
        # While the other parameters are far off, so is each site's residual, and the variance would explain that.
        free = root.T @ (own.gradient * ~(fit.penalised & fit.is_penalised))
        if fit.passes < 5 and free @ free > _NEAR * variance.sites * dispersion:
            move = move._replace(alone=0.0, gain=_NEAR, ties=0 * move.ties)
        profiled = move.profiled(own, by_variance.variance_cross * dispersion)
        fit = fit.after(profiled, move.gain, slack=_QUADRATURE_ERROR)
        if np.array_equal(fit.step, state["step"] / 2) and not fit.accepted:
            return state | fit.arrays() | SiteVariance.of(state).halved().arrays()
        fit = self.with_errors(replace(fit, blurred=np.array(self.blurs(fit, sums))), sums | own.arrays())
        variance = variance.moved(move.alone - float(move.ties @ fit.step), self.most_variance)
        infinite = fit.is_infinite(np.eye(fit.parameters.size, len(fit.flat)))
        return state | fit.arrays() | variance.arrays() | {"unbounded": Design.of(state).inputs_behind(infinite)}

    def own_intercept(self, state: State, rows: TrainingRows) -> Floats:
        """Returns the most probable intercept of the site with these training rows, and its SD given the rows."""
        columns, variance = Design.of(state).matrix(rows.features, rows.sites), float(state["site_variance"])
        intercept, information = mode(self.shifted(state, columns, rows), variance)
        return np.array([intercept, (variance / (1 + variance * information)) ** 0.5])

    def of_linear(self, states: State, linear: Floats) -> Floats:
        if not self.is_random:
            return super().of_linear(states, linear)
        linear = linear + np.reshape(states.get("own_intercept", 0), (-1, 1, 1))
        variance = states["site_variance"][:, None, None]
        if self.ratio != "odds_ratio" or not variance.any():
            # A mean of rates is that of a log-normal. Hazards are averaged later, when they have become risks.
            return self.logits(states, linear + variance / 2 * (self.ratio == "rate_ratio"))
        logs = np.array(-np.inf)
        for node, share in zip(NODES, SHARES, strict=True):
            own = log_softmax(self.logits(states, linear + np.sqrt(variance) * node), axis=-1)
            logs = np.logaddexp(logs, own + np.log(share))
        return np.asarray(logs - logs[..., :1])

    def for_prediction(self, states: State) -> State:
        own = {"site_variance": states["site_variance"]} if self.is_random else {}
        return super().for_prediction(states) | own

    def for_scoring(self, states: State) -> State:
        """A site also needs the likelihood, to find its own intercept."""
        return super().for_scoring(states) | {name: states[name] for name in self.sums_from * self.is_random}

    def coefficients(
        self, pipeline: Pipeline, preprocessing: State, state: State, sites: Sequence[str]
    ) -> Iterator[Coefficient]:
        yield from super().coefficients(pipeline, preprocessing, state, sites)
        if not self.is_random:
            return
        if not state["mixes"] or not state["converged"]:
            obstacle = "the fit did not converge" if state["mixes"] else "it needs two sites that train"
            yield coefficient(Estimand(SD, "extra", obstacle=obstacle), np.nan, np.nan, None)
            return
        (outcome,), stretch = self.predictors(pipeline.schema.outcome), self.null_model(preprocessing)[1][0]
        shown = state.get("shown_intercepts", np.full((len(sites), 2), np.nan)) * self.intercept_units(state, stretch)
        for site, (value, sd) in zip(sites, shown, strict=True):
            if np.isfinite(value):
                estimand = Estimand(f"site={site}", "site", outcome, note="shrunken towards the mean site")
                yield coefficient(estimand, value, sd, self.ratio)._replace(p=np.nan)
        variance = SiteVariance.of(state)
        note = "the interval is approximate"
        if not variance.site_variance:
            note += "; the sites differ no more than by chance, so the fit is the ordinary one"
        elif variance.site_variance >= self.most_variance:
            note = "this is the most that is tried: the sites differ so much that it may be infinite"
        if state["clustered"] and state["patients"] < state["rows"]:
            note += "; a patient's repeated records can make it too large"
        variances = np.append(variance.site_variance, variance.interval(self.is_restricted))
        for name, (value, low, high) in self.spreads(state, variances, stretch).items():
            yield Coefficient(name, value, np.nan, low, high, np.nan, "", note, "extra")

    @property
    def is_restricted(self) -> bool:
        """Whether the variance is estimated by REML."""
        return False

    def intercept_units(self, state: State, stretch: float) -> Floats:
        """Returns what brings the two figures of `own_intercept` to the study's units."""
        return np.full(2, stretch)

    def spreads(self, state: State, variances: Floats, stretch: float) -> dict[str, Floats]:
        """Returns each measure of how much the sites differ, by name, at each of these variances."""
        median = np.exp(np.sqrt(2 * variances) * ndtri(0.75))
        found = {SD: np.sqrt(variances), f"median {self.ratio}".replace("_", " "): median}
        return found | ({ICC: variances / (variances + np.pi**2 / 3)} if self.ratio == "odds_ratio" else {})


def is_spread(name: str) -> bool:
    """Whether an extra row of the coefficients is one of the `spreads`."""
    return name in (SD, ICC) or name.startswith("median ")


def _positive(hessian: Floats, basis: Floats) -> Floats:
    """Turns over any negative curvature, which an extra parameter can have far from its estimate."""
    basis = basis[:, basis.any(axis=0)]
    curvatures, axes = np.linalg.eigh(basis.T @ hessian @ basis)
    negative = curvatures < -1e-9
    wrong = hessian @ basis @ axes[:, negative]
    return np.asarray(hessian - 2 * wrong / curvatures[negative] @ wrong.T)
