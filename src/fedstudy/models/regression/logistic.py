"""Logistic regression, multinomial for more than two classes. Each class after the first has a row of parameters."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedstudy.arrays import Floats, Mask, State
from fedstudy.models.model import Coefficient
from fedstudy.models.regression.coefficients import odds_ratios
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.regression.newton import Derivatives, Newton, Point
from fedstudy.models.regression.site_offsets import OffsetSums, SiteIntercepts, site_shares
from fedstudy.models.regression.uncertainty import Uncertainty
from fedstudy.models.summed import SummedModel, TrainingRows
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import Problem, listing

# Each Newton step takes time as the cube of the coefficients.
_MANY_COEFFICIENTS, _MAX_COEFFICIENTS = 500, 3_000
_INSTEAD = 'For so many, use type = "mlp" with hidden = [], which is a logistic regression by gradient descent.'


@dataclass(frozen=True)
class _Weights(Design):
    """What a regression predicts from, and what a saved one holds."""

    parameters: Floats  # [class, column]
    std_errors: Floats | None = None


@dataclass(frozen=True)
class _Fit(Newton, Design):
    offsets: Floats  # as in `SiteIntercepts`
    site_rows: Floats  # [intercept]: its training rows
    unbounded: Mask  # [input]: whether separation leaves it no finite effect


class Logistic(SummedModel):
    type: str = "logistic"
    l2: Annotated[float, Field(ge=0)] | Literal["auto"] = 0.0
    site_intercepts: bool = False

    gives_coefficients: ClassVar = True
    predicts_from: ClassVar = ("used", "parameters", "site_shares")
    sums_from: ClassVar = (*predicts_from, "offsets", "passes", "clustered")
    scores_from: ClassVar = ("offsets", "unbounded")

    def describe(self) -> str:
        size = "chosen by marginal likelihood in the training rows" if self.l2 == "auto" else f"of {self.l2:g}"
        extras = [f"an L2 penalty {size}"] * bool(self.l2) + ["an intercept for each site"] * self.site_intercepts
        return "a logistic regression" + (f" with {listing(extras)}" if extras else "")

    def discloses(self) -> str:
        return "A regression is fitted from counts by class, and weighted sums of the inputs and of their products."

    def size_problems(self, pipeline: Pipeline) -> Iterator[Problem]:
        if (count := self.second_moments(pipeline)) > _MAX_COEFFICIENTS:
            cause = f"The regression would have {count:,} coefficients, and the limit is {_MAX_COEFFICIENTS:,}."
            yield Problem("model", cause, _INSTEAD)

    def notices(self, arm: str, pipeline: Pipeline) -> Iterator[str]:
        if self.second_moments(pipeline) > _MANY_COEFFICIENTS:
            yield f"Arm {arm} has over {_MANY_COEFFICIENTS} coefficients, so it may take hours. {_INSTEAD}"

    @property
    def sums_by_site(self) -> bool:
        return self.site_intercepts

    def second_moments(self, pipeline: Pipeline) -> int:
        return len(Design.for_inputs(pipeline).is_slope) * (len(pipeline.schema.outcome.strata) - 1)

    def size(self, width: int, outputs: int) -> tuple[int, int]:
        classes = max(outputs, 2)
        return ((width + 1) * (classes - 1)) ** 2, width * classes

    def start(self, pipeline: Pipeline, preprocessing: State, sites: int) -> State:
        design = Design.for_inputs(pipeline, sites if self.site_intercepts else 1)
        outputs = len(pipeline.schema.outcome.strata) - 1
        return _Fit(
            **design.arrays(),
            **Newton.start(outputs, design.is_slope, self.l2).arrays(),
            offsets=np.zeros((2, outputs)),
            site_rows=np.zeros(design.intercepts),
            unbounded=np.zeros_like(design.used),
        ).arrays()

    def summarise(self, state: State, rows: TrainingRows) -> State:
        design, point = Design.of(state), Point.of(state)
        columns = design.matrix(rows.features, rows.sites)
        logits = np.column_stack([np.zeros(len(columns)), columns @ point.parameters.T])
        logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        truth, risks = np.eye(logits.shape[1], dtype=bool)[rows.labels], np.exp(logs[:, 1:])
        curvatures = risks[:, :, None] * (np.eye(risks.shape[1]) - risks[:, None])
        sums = point.derivatives(columns, rows, -logs[truth].sum(), truth[:, 1:] - risks, curvatures).arrays()
        if self.site_intercepts:
            sums |= SiteIntercepts.of(state).sums(columns, rows.sites, truth[:, 1:]).arrays()
        return sums | {"site_classes": columns[:, : design.intercepts].T @ truth}

    def update(self, state: State, sums: State) -> State:
        shift, gain = OffsetSums.of(sums).step() if self.site_intercepts else (0, 0)
        fit, counts = _Fit.of(state).after(Derivatives.of(sums), gain), sums["site_classes"]
        fit = replace(fit, site_rows=counts.sum(axis=1), site_shares=site_shares(counts))
        if fit.accepted:
            fit = replace(fit, offsets=fit.offsets + shift)
        if fit.separation.any():
            infinite = fit.is_infinite(np.eye(fit.parameters.size)).reshape(fit.parameters.shape)
            fit = replace(fit, unbounded=fit.inputs_behind(infinite.max(axis=0)))
        return fit.arrays()

    def at_site(self, states: State, place: int | None) -> State:
        if not self.site_intercepts:
            return states
        weights, (new, own) = _Weights.of(states), SiteIntercepts.of(states).in_use()
        intercept = new[..., None] if place is None else own[..., [place]]
        parameters = np.concatenate([intercept, weights.parameters[..., weights.intercepts :]], axis=-1)
        return _Weights(weights.used, np.ones((len(parameters), 1)), parameters).arrays()

    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        weights = _Weights.of(states)
        columns = weights.pick(0).slope_columns(features)  # every trial has the same design
        logits = columns @ weights.parameters[..., 1:].mT + weights.parameters[..., :1].mT
        return np.concatenate([np.zeros_like(logits[..., :1]), logits], axis=2)

    def for_saving(self, states: State) -> State:
        """Keeps only a new site's intercept, because a small site's own would tell of its patients' outcomes."""
        weights = _Weights.of(states)
        errors = np.reshape(list(map(self._std_errors, Uncertainty.of(states).trials())), weights.parameters.shape)
        errors = errors[..., weights.intercepts - 1 :]
        if self.site_intercepts:
            errors[..., 0] = np.nan
        return replace(_Weights.of(self.at_site(states, None)), std_errors=errors).arrays()

    def _std_errors(self, fit: Uncertainty) -> Floats:
        """Returns each parameter's error, or NaN under a penalty, collinearity, separation or too few patients."""
        each = np.eye(len(fit.inverse))
        void = fit.is_undetermined(each) | fit.is_infinite(each) | fit.is_collapsed(each) | bool(self.l2)
        return np.where(void, np.nan, fit.std_errors(each))

    def with_inputs_rescaled(self, state: State, factor: Floats, offset: Floats) -> State:
        weights = _Weights.of(state)
        assert weights.std_errors is not None, "every saved regression has them"
        factor, offset = factor[weights.used], offset[weights.used]
        intercept, slopes = np.hsplit(weights.parameters, [1])
        parameters = np.hstack([intercept + (slopes @ offset)[:, None], slopes * factor])
        # A moved intercept's error would need the covariance.
        errors = weights.std_errors * np.append(np.nan if offset.any() else 1, factor)
        return replace(weights, parameters=parameters, std_errors=errors).arrays()

    def coefficients(
        self, pipeline: Pipeline, preprocessing: State, state: State, sites: Sequence[str]
    ) -> Iterator[Coefficient]:
        fit = _Fit.of(state)
        trained = {place: sites[place] for place in np.flatnonzero(fit.site_rows).tolist()}
        several = len(trained) > 1
        terms = fit.terms(pipeline, preprocessing, trained if several else {})
        return odds_ratios(fit, terms, pipeline, preprocessing, fit.offsets[0] if several else None)

    def remarks(self, states: State) -> list[str]:
        if not Uncertainty.of(states).separation.any():
            return []
        if self.l2:
            return ["Some training rows lack a class, so the regression gives that class a risk near 0."]
        return [
            "A feature, level or site separates the classes in some training rows, so the regression has no "
            "finite solution and some of its risks are near 0 or 1. Features with no finite estimate get no odds "
            'ratio and no importance. For features, merge rare levels or set l2 = "auto".'
        ]
