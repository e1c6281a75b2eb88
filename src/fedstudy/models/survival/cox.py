"""Cox regression. Competing causes each have a linear predictor, for which the other causes count as censoring."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Mask, State
from fedstudy.models.mixed.frailty import Frailty
from fedstudy.models.regression.derivatives import Derivatives, Point
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.regression.estimates import Estimates
from fedstudy.models.regression.newton import Newton
from fedstudy.models.regression.wide.losses import BY_GRADIENTS, LossesAt
from fedstudy.models.summed import TrainingRows
from fedstudy.models.survival.by_site import BySite
from fedstudy.models.survival.cox_losses import CoxLosses
from fedstudy.models.survival.proportional_hazards import TrendSums, TrendTest, trend_tests
from fedstudy.models.survival.shared_baseline import (
    Exchange,
    Shared,
    Stage,
    grid_remarks,
    risk_set_loss,
    whole_derivatives,
    whole_trends,
)
from fedstudy.outcomes.outcome import Outcome
from fedstudy.preprocess.fitted import Scaling, StrataCounts
from fedstudy.preprocess.follow_up.baseline_hazard import TimeScale
from fedstudy.preprocess.follow_up.group_spread import GroupSpread
from fedstudy.preprocess.follow_up.time_grid import TimeGrid
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.preprocess.step import Step
from fedstudy.problems import Problem

_NO_EVENTS = "the training rows have no such event to learn from, or too few"
_ABSORBED = "it does not vary among the patients who are at risk together"


class Cox(Frailty):
    """Once the fit is done it is `closing`: further passes test proportional hazards, at the final estimates."""

    type: str = "cox"
    baseline: Literal["by-site", "shared"] = "by-site"
    ties: Literal["efron", "breslow"] = "efron"

    outcomes: ClassVar = ("survival",)
    title: ClassVar = "a Cox regression"
    ratio: ClassVar = "hazard_ratio"
    separation: ClassVar = (
        "monotone likelihood: as with a level that has no event, the fit improves without end, so no estimate is finite"
    )
    has_intercept: ClassVar = False
    predicts_from: ClassVar = (*Frailty.predicts_from, "origin")

    @property
    def sums_from(self) -> tuple[str, ...]:  # type: ignore[override]
        parts = (TimeScale,) if self.is_stratified else (TimeScale, TimeGrid, Exchange)
        fields = (name for one in parts for name in one.__dataclass_fields__)
        return *Frailty.sums_from, "origin", "closing", "frailty_hazard", *fields

    @property
    def is_stratified(self) -> bool:
        return self.baseline == "by-site"

    @property
    def is_efron(self) -> bool:
        return self.ties == "efron"

    @property
    def has_gradients(self) -> bool:
        # A shared baseline's risk sets would be sent back to the sites in each of many passes.
        return super().has_gradients and self.is_stratified

    def losses(self, rows: TrainingRows, weights: Floats) -> LossesAt:
        return CoxLosses(rows, weights, self.is_efron)

    def options(self) -> list[str]:
        baseline = "a baseline hazard for each site" if self.is_stratified else "one baseline hazard for all sites"
        return [baseline, f"{self.ties.title()}'s rule for ties", *super().options()]

    def discloses(self) -> str:
        if self.is_stratified:
            return "A Cox regression is fitted from sums over the site's own risk sets, in which no time appears."
        return (
            "A Cox regression is fitted from weighted sums of the inputs and of their products, and from sums of "
            "relative hazards in each step of time, whose totals go back to the sites. Sums of the inputs by step are "
            "turned by a secret of the sites. If a patient has several rows, the sites get those totals once."
        )

    def problems(self, preprocess: Preprocess, signed: list[str]) -> Iterator[Problem]:
        yield from super().problems(preprocess, signed)
        if self.is_stratified and self.site_intercepts:
            cause = "Each site's own baseline already holds any intercept."
            yield Problem("model.site_intercepts", cause, 'Remove it, or set baseline = "shared".')
        if self.firth and not self.is_stratified:
            cause = "With a shared baseline, Firth's correction would need sums of the inputs by time in every pass."
            yield Problem("model.firth", cause, 'Set baseline = "by-site", or use l2 = "auto" instead.')

    def steps(self, pipeline: Pipeline) -> list[Step]:
        rules = pipeline.rules
        # Where one site's part can be seen, each site already gathers its own times.
        spreads = not self.is_stratified and rules.min_count > 1 and not rules.moments_apart
        return super().steps(pipeline) + [GroupSpread(rules.min_count)] * spreads

    def preparation(self) -> str:
        return super().preparation() + ("" if self.is_stratified else " with a shared baseline")

    def predictors(self, outcome: Outcome) -> list[str]:
        return outcome.strata[1:] if outcome.outputs > 1 else [""]

    def start(self, pipeline: Pipeline, preprocessing: State, sites: int) -> State:
        state = super().start(pipeline, preprocessing, sites) | TimeScale.of(preprocessing).arrays()
        shape, typical = state["parameters"].shape, Scaling.of(preprocessing).typical
        state |= {"origin": Design.of(state).slope_columns(typical[None])[0], "closing": np.array(False)}
        if BY_GRADIENTS in preprocessing:
            return state
        state |= TrendSums.none(*shape).arrays()
        if self.is_stratified:
            return state
        grid = TimeGrid.of(preprocessing)
        return state | grid.arrays() | Exchange.start(grid, sites, *shape).arrays() | {"risk_set_loss": np.array(0.0)}

    def needs(self, state: State, rows: TrainingRows) -> Mask:
        return np.eye(len(state["parameters"]) + 1, dtype=bool)[rows.labels, 1:]

    def summarise(self, state: State, rows: TrainingRows) -> State:
        stage = Stage.DERIVATIVES if self.is_stratified else state["stage"]
        if stage == Stage.SCORES or (stage == Stage.DERIVATIVES and not state["closing"]):
            return super().summarise(state, rows)
        columns, scale = Design.of(state).matrix(rows.features, rows.sites), TimeScale.of(state)
        if self.is_stratified:
            return BySite(Point.of(state), columns, rows, self.is_efron).trends(scale).arrays()
        shared = self._shared(state, columns, rows)
        return shared.trends(scale) if stage == Stage.DERIVATIVES else shared.preparation()

    def derivatives(self, state: State, columns: Floats, rows: TrainingRows) -> State:
        if self.is_stratified:
            return BySite(Point.of(state), columns, rows, self.is_efron).derivatives().arrays()
        return self._shared(state, columns, rows).derivatives()

    def _shared(self, state: State, columns: Floats, rows: TrainingRows) -> Shared:
        origin = np.append(np.zeros(columns.shape[1] - len(state["origin"])), state["origin"])
        grid, offsets = TimeGrid.of(state), self.log_frailties(state, columns, rows)
        return Shared(Point.of(state), columns - origin, rows, self.is_efron, grid, Exchange.of(state), offsets)

    def totals(self, state: State, sums: State) -> Derivatives:
        if self.is_stratified:
            return Derivatives.of(sums)
        return whole_derivatives(sums, float(state["risk_set_loss"]), scored=state["stage"] == Stage.SCORES)

    def update(self, state: State, sums: State) -> State:
        if not self.is_stratified:
            return self._update_shared(state, sums)
        if state["closing"]:
            return state | TrendSums.of(sums).arrays() | {"done": np.array(True)}
        return self._stepped(state, sums)

    def _stepped(self, state: State, sums: State) -> State:
        state = super().update(state, sums)
        return state | {"closing": state["done"], "done": np.array(False)}

    def _update_shared(self, state: State, sums: State) -> State:
        exchange = Exchange.of(state)
        if exchange.stage < Stage.DERIVATIVES:
            if exchange.stage == Stage.RISK_SETS:
                exact = sums["step_totals" if state["passes"] else "first_totals"]
                state = state | {"risk_set_loss": np.array(risk_set_loss(exact, self.is_efron))}
            return state | exchange.prepared(sums).arrays()
        if not state["closing"]:
            return self._stepped(state, sums) | exchange.at(Stage.RISK_SETS).arrays()
        if exchange.stage == Stage.DERIVATIVES:
            exchange = replace(exchange, turned_means=sums["means"]).at(Stage.SCORES)
            return state | whole_trends(sums).arrays() | exchange.arrays() | {"done": ~state["clustered"]}
        robust = super().update(state | {"loss": np.array(np.inf)}, sums)
        return state | {"covariance": robust["covariance"], "collapsed": robust["collapsed"], "done": np.array(True)}

    def with_errors(self, fit: Newton, sums: State) -> Newton:
        """Lin and Wei's sandwich has no factor for a small sample."""
        return fit

    def linear(self, states: State, features: NDArray[np.float32]) -> Floats:
        """Hazards are relative to that of a patient with typical inputs."""
        origin = states["origin"][:, None]
        slopes = states["parameters"][..., states["parameters"].shape[-1] - origin.shape[-1] :]
        return np.asarray(super().linear(states, features) - origin @ slopes.mT)

    def estimates(self, pipeline: Pipeline, preprocessing: State, state: State, sites: Sequence[str]) -> Estimates:
        found = super().estimates(pipeline, preprocessing, state, sites)
        if BY_GRADIENTS in state:
            has_events = StrataCounts.of(preprocessing).seen[1:] > 0
            learnt = dict(zip(self.predictors(pipeline.schema.outcome), has_events, strict=True))
            estimands = [
                one if learnt.get(one.outcome, True) else one._replace(obstacle=_NO_EVENTS) for one in found.estimands
            ]
            return replace(found, estimands=estimands)
        informed = map(np.any, np.split(state["basis"], len(state["parameters"])))
        causes = dict(zip(self.predictors(pipeline.schema.outcome), informed, strict=True))
        absorbed = _ABSORBED + " at any one site" * self.is_stratified
        estimands = [
            one._replace(obstacle=absorbed if causes[one.outcome] else _NO_EVENTS)
            if "does not vary" in one.obstacle
            else one
            for one in found.estimands
        ]
        return replace(found, estimands=estimands)

    def trend_tests(self, pipeline: Pipeline, preprocessing: State, state: State) -> Iterator[TrendTest]:
        """Yields one trial's tests of proportional hazards, for each cause: by term, and of all terms together."""
        if BY_GRADIENTS in state:  # the tests need second moments
            return iter(())
        fit, causes = Newton.of(state), self.predictors(pipeline.schema.outcome)
        terms = [term for term in Design.of(state).terms(pipeline, preprocessing, {}) if term.parts]
        contrasts = np.kron(np.eye(len(causes)), np.reshape([term.contrast for term in terms], (len(terms), -1)))
        contrasts = np.pad(contrasts, [(0, 0), (0, len(fit.flat) - contrasts.shape[1])])
        finite = ~fit.is_infinite(contrasts).reshape(len(causes), -1)
        return trend_tests(TrendSums.of(state), causes, terms, finite)

    def remarks(self, states: State) -> list[str]:
        return super().remarks(states) + ([] if self.is_stratified else grid_remarks(TimeGrid.of(states)))

    def separation_remarks(self, states: State) -> list[str]:
        return [
            "In some training rows a level has no event, or a feature puts the events in perfect order, so the Cox "
            "regression has no finite solution. Such features get no hazard ratio and no importance. Merge rare "
            'levels, or set firth = true or l2 = "auto".'
        ]
