"""A saved regression's whole equation in the columns' own units."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import softmax

from fedstudy.arrays import Floats, State, pick
from fedstudy.data.schema import Column
from fedstudy.models.formula.formula_terms import Shape
from fedstudy.models.formula.printed_formula import Formula
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.regression.families.ordinal import _cuts
from fedstudy.models.regression.regression import Regression
from fedstudy.models.regression.terms.spline_basis import FEWEST_KNOTS
from fedstudy.outcomes.amounts.amount_outcomes import CountOutcome
from fedstudy.outcomes.survival.survival_outcome import SurvivalOutcome
from fedstudy.predict.saved_model import SavedModel
from fedstudy.preprocess.fitted import MergedLevels, Scaling, stretch_of
from fedstudy.preprocess.imputation.filling import _FARTHEST, _STEP, Filling
from fedstudy.study.catalogue import plugin_of

Link = Literal["logit", "cumulative logit", "identity", "log", "log hazard"]


class Part(NamedTuple):
    """One factor of a term: a number, a function of it such as a spline's piece, or whether a level is the case."""

    column: str
    level: str | None = None
    shape: Shape = "value"
    value: float = 0  # a cut, a power, or which of a spline's pieces it is, counting from 1


class Term(NamedTuple):
    coefficient: float
    parts: tuple[Part, ...]  # they are multiplied, and the intercept has none


class LinearPredictor(NamedTuple):
    about: str  # its class or cause, or "" if it is the only one
    terms: list[Term]  # the intercept comes first


@dataclass(frozen=True)
class Variable:
    """A column as a model sees it. A number has one value, and a category a share for each level."""

    name: str
    column: Column
    used: bool
    required: bool  # a row with a gap in it gets no prediction
    counts_as: list[int]  # for each level, the place of the one that it is merged into, or else its own
    fill: list[float] | None  # what stands in for a gap, unless an `Expectation` covers the column

    @property
    def parts(self) -> list[Part]:
        return [Part(self.name, level) for level in self.column.levels] or [Part(self.name)]


@dataclass(frozen=True)
class Expectation:
    """How gaps are filled after multiple imputation. Arrays have an entry for each part of each variable."""

    filled: list[bool]  # [variable]
    units: list[float]  # [variable]: a number enters as (value - its `fill`) / unit
    means: list[float]
    slopes: list[list[float]]  # of the first part on the second, both less their means
    step: float = _STEP
    farthest: float = _FARTHEST


@dataclass(frozen=True)
class BaselineHazards:
    """The cumulative hazards at a linear predictor of 0. Competing risks need every time up to the last horizon."""

    causes: list[str]  # the event comes last
    horizons: list[float]  # only those by which the model gives a risk
    times: list[float]
    hazards: list[list[float]]  # [time, cause]
    unit: str | None

    @property
    def competes(self) -> bool:
        """Whether another cause has any hazard. A printed formula knows of none, even if the study does."""
        return any(any(own[:-1]) for own in self.hazards)


@dataclass(frozen=True)
class Equation:
    title: str  # such as "a logistic regression"
    label: str  # the outcome's column
    link: Link
    variables: list[Variable]
    predictors: list[LinearPredictor]
    knots: dict[str, list[float]]  # of each restricted cubic spline, by column
    expectation: Expectation | None
    site_sd: float  # of random intercepts, or 0. A mean is the same over them, so a linear model saves none
    class_names: list[str]
    thresholds: list[float]  # of a cumulative logit: one for each class but the last, infinite beyond the learnt ones
    # A correction that the terms cannot hold: each probability goes to the power, is weighted, and is rescaled.
    class_weights: list[float]
    power: float
    bars: list[float]  # [class]: the one whose probability is the greatest multiple of its bar is predicted
    baseline: BaselineHazards | None
    exposure: str | None


def equation_of(model: SavedModel) -> Equation | None:
    """Returns the equation that `predict` follows, or None unless the model is a built-in regression or a formula.

    One with a term for each feature of an image could not be used by hand.
    """
    kind, outcome, predictor = model.model, model.outcome, model.predictor
    if not isinstance(kind, Regression | Formula) or plugin_of(kind) or model.network:
        return None
    states, variables = kind.at_site(predictor.weights, None), variables_of(model)
    state, shift, stretch = pick(states, 0), predictor.shift[0], stretch_of(predictor.preprocessing)[0]
    if isinstance(kind, Regression):
        design, intercepts, slopes = linear_part(kind, states)
        columns, knots = _slope_columns(model, design, variables)
    else:
        parameters = np.pad(state["parameters"][None], [(kind.causes - 1, 0), (0, 0)])
        intercepts, slopes, (columns, knots) = parameters[:, 0], parameters[:, 1:], _formula_columns(model, kind)
    link, sd = _link(model, state), float(state.get("site_variance", 0)) ** 0.5
    weights, power, thresholds = list[float](), 1.0, list[float]()
    if link == "cumulative logit" or (link == "logit" and sd):
        weights, power = np.exp(shift).tolist() if np.ptp(shift) or stretch[-1] != 1 else [], float(stretch[-1])
    else:
        shift, stretch = (shift[1:] - shift[0], stretch[1:]) if link == "logit" else (shift, stretch)
        intercepts, slopes = intercepts * stretch + shift, slopes * stretch[:, None]
    each = zip(outcome.strata[1:] if len(slopes) > 1 else [""], intercepts, slopes, strict=True)
    predictors = [LinearPredictor(name, _terms(constant, own, columns, variables)) for name, constant, own in each]
    if link == "cumulative logit":
        # Papers give thresholds and no intercept.
        (constant, _), *terms = predictors[0].terms
        lower, upper = _cuts(state["present"], state["extras"])
        ends = np.maximum.accumulate(np.where(state["present"], upper, lower))
        predictors, thresholds = [LinearPredictor("", [Term(0.0, ()), *terms])], (ends[:-1] - constant).tolist()
    return Equation(
        title=kind.title if isinstance(kind, Regression) else kind.describe(),
        label=outcome.label,
        link=link,
        variables=variables,
        predictors=predictors,
        knots=knots,
        expectation=expectation_of(model),
        site_sd=0.0 if link == "identity" else sd,
        class_names=model.class_names,
        thresholds=thresholds,
        class_weights=weights,
        power=power,
        bars=softmax(bars_of(model)).tolist() if model.class_names else [],
        baseline=baseline_of(model),
        exposure=outcome.exposure if isinstance(outcome, CountOutcome) else None,
    )


def _link(model: SavedModel, state: State) -> Link:
    if model.class_names:
        return "cumulative logit" if "present" in state else "logit"
    if isinstance(model.outcome, SurvivalOutcome):
        return "log hazard"
    return "log" if isinstance(model.outcome, CountOutcome) else "identity"


def linear_part(regression: Regression, states: State) -> tuple[Design, Floats, Floats]:
    """Returns the design, the intercepts [predictor] and the slopes [predictor, column], for scaled inputs."""
    design = Design.of(pick(states, 0))
    slopes, zeros = states["parameters"][0, :, design.intercepts :], np.zeros((1, 1, len(design.used)), np.float32)
    # The family is asked, since a Cox regression measures from a typical patient and has no intercept of its own.
    return design, regression.linear(states, zeros)[0, 0] - slopes @ design.slope_columns(zeros[0, 0]), slopes


def bars_of(model: SavedModel) -> Floats:
    """Returns what each class's logit must rise above to be predicted."""
    return np.asarray(model.predictor.bars(model._card.threshold)[0])


def variables_of(model: SavedModel) -> list[Variable]:
    """Returns the columns of any model of a table."""
    pipeline, state, found = model.pipeline, pick(model.predictor.preprocessing, 0), []
    scaling, merged, starts = Scaling.of(state), MergedLevels.find(state), pipeline.schema.level_starts
    used = np.bincount(pipeline.owners, scaling.factor != 0) > 0
    fills_none = pipeline.settings.impute == "none" and not model.model.takes_gaps
    for at, (name, column) in enumerate(pipeline.schema.columns.items()):
        places, fill = np.arange(len(column.levels)), scaling.fill[at : at + 1]
        homes = merged.merged[starts[at] : starts[at + 1]] if merged else places
        if column.levels:
            # Declared imputation can fill in the middle of two levels.
            fill = np.maximum(1 - np.abs(places - fill), 0)
        fills, required = (
            None if np.isnan(fill).any() else fill.tolist(),
            fills_none or name in pipeline.schema.required,
        )
        found.append(Variable(name, column, bool(used[at]), bool(required and used[at]), homes.tolist(), fills))
    return found


def codes_of(model: SavedModel) -> Iterator[Floats]:
    """Yields for each column the unscaled inputs [part, input] that each of its parts stands for."""
    encode = model.pipeline.settings.encode
    for first, end in pairwise(model.pipeline.schema.level_starts):
        if first == end or encode == "onehot":
            yield np.eye(max(end - first, 1))
        elif encode == "ordinal":
            yield np.arange(end - first, dtype=np.float64)[:, None]
        else:
            yield model.predictor.preprocessing["codes"][0, -1, first:end]


def expectation_of(model: SavedModel) -> Expectation | None:
    filling = Filling.find(pick(model.predictor.preprocessing, 0))
    if filling is None or not filling.filled_columns.any():
        return None
    arrays = filling.filled_columns, filling.number_units, filling.filling_means, filling.filling_slopes
    return Expectation(*(array.tolist() for array in arrays))


def baseline_of(model: SavedModel) -> BaselineHazards | None:
    if not isinstance(outcome := model.outcome, SurvivalOutcome):
        return None
    baseline, times = model.predictor.baseline.pick(0), np.array(sorted(outcome.horizons), dtype=np.float64)
    times = horizons = times[baseline.supports(times)]
    if baseline.hazards[:-1].any():
        steps = baseline.hazard_times[baseline.supports(baseline.hazard_times)]
        times = np.union1d(steps[steps < horizons.max(initial=0)], horizons)
    causes = list(outcome.strata[1:])
    return BaselineHazards(causes, horizons.tolist(), times.tolist(), baseline.at(times).tolist(), outcome.unit)


def _slope_columns(
    model: SavedModel, design: Design, variables: list[Variable]
) -> tuple[list[list[Term]], dict[str, list[float]]]:
    """Returns each column of the design as a sum of terms in the study's units, and the knots in those units."""
    scaling, owners = Scaling.of(pick(model.predictor.preprocessing, 0)), model.pipeline.owners
    inputs, knots = list[list[Term]](), dict[str, list[float]]()
    for variable, own in zip(variables, codes_of(model), strict=False):
        for codes in own.T:
            # A category's shares add up to 1, so its first level can be the reference.
            base, factor = codes[0] if variable.column.levels else 0, scaling.factor[len(inputs)]
            each = zip((codes - base) * factor, variable.parts, strict=True)
            constant = Term((base - scaling.centre[len(inputs)]) * factor, ())
            inputs.append([constant, *(Term(size, (part,)) for size, part in each if size)])
    columns = [inputs[at] for at in np.flatnonzero(design.used)]
    for at, count, scaled in design.splines:
        name, factor = variables[owners[at]].name, scaling.factor[at]
        if len(scaled) >= FEWEST_KNOTS and factor:
            knots[name] = (scaled / factor + scaling.centre[at]).tolist()
        pieces = range(1, len(knots.get(name, [])) - 1)
        columns += [
            [Term(factor, (Part(name, None, "spline", piece),))] * (piece in pieces) for piece in range(1, count + 1)
        ]
    for (first, second), kept in zip(design.products, design.kept_products, strict=True):
        pairs = product(columns[first], columns[second]) if kept else ()
        columns.append([Term(one.coefficient * other.coefficient, one.parts + other.parts) for one, other in pairs])
    return columns, knots


def _formula_columns(model: SavedModel, formula: Formula) -> tuple[list[list[Term]], dict[str, list[float]]]:
    """Returns the same for a formula, whose terms are in the study's units already."""

    def part(column: str, shape: Shape, value: float) -> Part:
        levels = model.pipeline.schema.columns[column].levels
        return Part(column, levels[int(value)]) if levels else Part(column, None, shape, value)

    terms = formula.terms.values()
    columns = [[Term(1.0, tuple(part(one.column, one.shape, one.value) for one in term))] for term in terms]
    return columns, {one.column: one.knots for term in terms for one in term if one.knots}


def _terms(intercept: float, slopes: Floats, columns: list[list[Term]], variables: list[Variable]) -> list[Term]:
    """Adds up like terms, and leaves out those that are 0 for every patient."""
    sums: dict[tuple[Part, ...], float] = defaultdict(float, {(): intercept})
    for slope, column in zip(slopes, columns, strict=True):
        for coefficient, parts in column:
            sums[parts] += slope * coefficient
    merged = {
        part
        for one in variables
        for at, (part, home) in enumerate(zip(one.parts, one.counts_as, strict=False))
        if home != at and not (one.fill and one.fill[at])
    }
    places = {variable.name: at for at, variable in enumerate(variables)}
    terms = [Term(float(size), parts) for parts, size in sums.items() if not parts or (size and not merged & {*parts})]
    return sorted(terms, key=lambda term: (len(term.parts), [places[part.column] for part in term.parts]))
