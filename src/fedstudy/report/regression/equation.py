"""A saved regression's whole equation in the columns' own units, as data and as lines that a paper can print."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import softmax

from fedstudy.arrays import Floats, State, pick
from fedstudy.data.schema import Column
from fedstudy.models.formula.formula_terms import _NEAREST, Shape
from fedstudy.models.formula.printed_formula import Formula
from fedstudy.models.mixed.quadrature import NODES
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.regression.families.ordinal import _cuts
from fedstudy.models.regression.regression import Regression
from fedstudy.models.regression.terms.spline_basis import FEWEST_KNOTS
from fedstudy.outcomes.amounts.amount_outcomes import CountOutcome
from fedstudy.outcomes.survival.survival_metrics import time_text
from fedstudy.outcomes.survival.survival_outcome import SurvivalOutcome
from fedstudy.predict.saved_model import SavedModel
from fedstudy.preprocess.fitted import MergedLevels, Scaling, stretch_of
from fedstudy.preprocess.imputation.filling import _FARTHEST, _STEP, Filling
from fedstudy.study.catalogue import plugin_of

Link = Literal["logit", "cumulative logit", "identity", "log", "log hazard"]
_CUTS = {"<": "<", "<=": "≤", ">": ">", ">=": "≥"}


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

    def lines(
        self, name_of: Callable[[str], str] = str, level_of: Callable[[str, str], str] = lambda column, level: level
    ) -> list[str]:
        """Returns the equation as plain text. A line that starts with spaces continues the one before it."""
        return list(_Printer(self, name_of, level_of).lines())


def equation_of(model: SavedModel) -> Equation | None:
    """Returns the equation that `predict` follows, or None unless the model is a built-in regression or a formula."""
    kind, outcome, predictor = model.model, model.outcome, model.predictor
    if not isinstance(kind, Regression | Formula) or plugin_of(kind):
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


def codes_of(model: SavedModel, at: int) -> Floats:
    """Returns the unscaled inputs [part, input] that each part of the column in this place stands for."""
    encode, (first, end) = model.pipeline.settings.encode, model.pipeline.schema.level_starts[at : at + 2]
    if first == end or encode == "onehot":
        return np.eye(max(end - first, 1))
    if encode == "ordinal":
        return np.arange(end - first, dtype=np.float64)[:, None]
    return np.asarray(model.predictor.preprocessing["codes"][0, -1, first:end])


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
    for at, variable in enumerate(variables):
        for codes in codes_of(model, at).T:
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


class _Printer:
    def __init__(self, equation: Equation, name_of: Callable[[str], str], level_of: Callable[[str, str], str]) -> None:
        self.equation, self.name_of, self.level_of = equation, name_of, level_of
        self.parts = {part for one in equation.predictors for term in one.terms for part in term.parts}
        self.has_one_hazard = equation.baseline and not equation.baseline.competes
        # A large intercept cancels against large terms, so all of them need more digits.
        constants = [*(one.terms[0].coefficient for one in equation.predictors), *equation.thresholds, 1]
        self.digits = 6 + math.ceil(math.log10(max(abs(one) for one in constants if math.isfinite(one))))

    def lines(self) -> Iterator[str]:
        equation = self.equation
        for about, terms in equation.predictors[-1:] if self.has_one_hazard else equation.predictors:
            first, *rest = self.summands(terms, self.part)
            yield f"{self.predictor(about)} = {first}"
            yield from (f"    {summand}" for summand in rest)
        yield from self.splines()
        yield from self.definitions()
        if equation.class_names:
            yield from self.probabilities()
        else:
            yield from self.risks(equation.baseline) if equation.baseline else self.amounts()
        yield from self.fills()
        if equation.expectation:
            yield from self.expected_values(equation.expectation)

    def number(self, value: float, digits: int = 0) -> str:
        return f"{value + 0.0:.{digits or self.digits}g}".replace("-", "−")

    def signed(self, value: float, digits: int = 0) -> str:
        return f"{'−' if value < 0 else '+'} {self.number(abs(value), digits)}"

    def summands(self, terms: Iterable[Term], spelt: Callable[[Part], str], digits: int = 0) -> list[str]:
        each = [" × ".join([self.signed(size, digits), *map(spelt, parts)]) for size, parts in terms if size] or ["+ 0"]
        return [each[0].removeprefix("+ ").replace("− ", "−", each[0].startswith("−")), *each[1:]]

    def part(self, part: Part) -> str:
        name = self.name_of(part.column)
        if part.level is not None:
            return f"[{name} = {self.level_of(part.column, part.level)}]"
        value = self.number(part.value, 12)
        spelt = {"value": name, "log": f"ln({name})", "^": f"{name}^{value}", "logit": f"ln({name} / (1 − {name}))"}
        spelt |= {"cloglog": f"ln(−ln(1 − {name}))"} | {cut: f"[{name} {sign} {value}]" for cut, sign in _CUTS.items()}
        return name + "'" * int(part.value) if part.shape == "spline" else spelt[part.shape]

    def stratum(self, name: str) -> str:
        return self.level_of(self.equation.label, name)

    def predictor(self, about: str) -> str:
        return f"LP({self.stratum(about)})" if about else "LP"

    def at_a_site(self, about: str) -> str:
        return self.predictor(about) + " + u" * bool(self.equation.site_sd)

    def splines(self) -> Iterator[str]:
        for part in sorted(part for part in self.parts if part.shape == "spline"):
            knots, name = self.equation.knots[part.column], self.name_of(part.column)
            own = knots[int(part.value) - 1], *knots[-2:]
            first, second, third = (f"max({name} {self.signed(-round(knot, 10), 12)}, 0)^3" for knot in own)
            reach = (own[2] - own[0]) / (own[2] - own[1])
            sizes = [self.number(size, 10) for size in (reach, reach - 1, (knots[-1] - knots[0]) ** 2)]
            yield f"{self.part(part)} = ({first} − {sizes[0]} × {second} + {sizes[1]} × {third}) / {sizes[2]}"

    def definitions(self) -> Iterator[str]:
        if any(part.level is not None or part.shape in _CUTS for part in self.parts):
            yield "A statement in square brackets is 1 if it is true, and otherwise 0."
        for part in (part for part in self.parts if part.shape in ("logit", "cloglog")):
            yield f"Keep {self.name_of(part.column)} from {_NEAREST:f} to {1 - _NEAREST:f}."
        for variable in self.needed():
            name, levels = self.name_of(variable.name), variable.column.levels
            if variable.column.unit:
                yield f"{name} is in {variable.column.unit}."
            titles = [self.level_of(variable.name, level) for level in levels]
            for at, home in enumerate(variable.counts_as):
                if home != at:
                    yield f"{name}: {titles[at]} counts as {titles[home]}."

    def needed(self) -> list[Variable]:
        """Returns the columns that the equation reads. Expected values can rest on any."""
        names, equation = {part.column for part in self.parts}, self.equation
        return [variable for variable in equation.variables if variable.name in names or equation.expectation]

    def averaging(self, what: str) -> Iterator[str]:
        if sd := self.equation.site_sd:
            yield (
                f"u is a site's intercept, which is normal with mean 0 and SD {self.number(sd)}. For a new site, "
                f"average each {what} over u, as by Gauss–Hermite quadrature with {len(NODES)} points."
            )

    def probabilities(self) -> Iterator[str]:
        equation = self.equation
        names = list(map(self.stratum, equation.class_names))
        if equation.link == "logit":
            odds = ["1", *(f"exp({self.at_a_site(about)})" for about, _ in equation.predictors)]
            yield from (f"P({name}) = {own} / ({' + '.join(odds)})" for name, own in zip(names, odds, strict=True))
        else:
            ends = [f"P({name} or lower)" for name in names[:-1]]
            for end, cut in zip(ends, equation.thresholds, strict=True):
                inverse = f"1 / (1 + exp({self.at_a_site('')} {self.signed(-cut)}))"
                yield f"{end} = {inverse if math.isfinite(cut) else int(cut > 0)}"
            for name, lower, upper in zip(names, ["", *ends], [*ends, "1"], strict=True):
                yield f"P({name}) = {upper}" + f" − {lower}" * bool(lower)
        yield from self.averaging("P")
        if equation.class_weights:
            raised = f"raise each P to the power {self.number(equation.power)}, " * (equation.power != 1)
            weights = self.by_class(equation.class_weights)
            yield f"To correct them, {raised}multiply each P by its weight, and rescale to a sum of 1: {weights}."
        if len(names) == 2:
            yield f"The predicted class is {names[1]} if P({names[1]}) is at least {self.number(equation.bars[1])}."
        elif np.ptp(equation.bars):
            yield f"The predicted class has the highest ratio of P to its bar: {self.by_class(equation.bars)}."
        else:
            yield "The predicted class is the most probable."

    def by_class(self, values: list[float]) -> str:
        each = zip(values, self.equation.class_names, strict=True)
        return ", ".join(f"{self.number(value)} for {self.stratum(name)}" for value, name in each)

    def amounts(self) -> Iterator[str]:
        equation, sd = self.equation, self.number(self.equation.site_sd)
        mean = "LP" if equation.link == "identity" else f"exp(LP + {sd}^2 / 2)" if equation.site_sd else "exp(LP)"
        if equation.exposure:
            yield f"Rate = {mean}"
            mean = f"Rate × {self.name_of(equation.exposure)}"
        yield f"Expected {self.name_of(equation.label)} = {mean}"
        if equation.site_sd:
            yield f"That is the mean over sites, whose intercepts are normal with mean 0 and SD {sd}."

    def risks(self, baseline: BaselineHazards) -> Iterator[str]:
        predictors = self.equation.predictors
        yield f"Relative hazard = exp({self.predictor(predictors[-1].about)})"
        if not baseline.horizons:
            return
        times = [time_text(time, baseline.unit) for time in baseline.times]
        if self.has_one_hazard:
            for time, (*_, hazard) in zip(times, baseline.hazards, strict=True):
                survival = self.number(math.exp(-hazard), self.digits + 2 - int(math.log10(min(hazard, 1) or 1)))
                yield f"Risk by {time} = 1 − {survival}^exp({self.at_a_site(predictors[-1].about)})"
        else:
            causes = list(map(self.stratum, baseline.causes))
            yield "Start with S = 1 and each cause's risk at 0. At each time in the table, in order:"
            for cause, (about, _) in zip(causes, predictors, strict=True):
                yield f"    h({cause}) = rise({cause}) × exp({self.at_a_site(about)})"
            yield f"    H = {' + '.join(f'h({cause})' for cause in causes)}"
            yield from (f"    Risk({cause}) = Risk({cause}) + S × (1 − exp(−H)) × h({cause}) / H" for cause in causes)
            yield "    S = S × exp(−H)"
            yield f"The baseline hazards' rises, as {', '.join(f'rise({cause})' for cause in causes)}:"
            for time, rises in zip(times, np.diff(baseline.hazards, axis=0, prepend=0), strict=True):
                if rises.any():
                    yield f"    {time}: {', '.join(map(self.number, rises))}"
            horizons = ", ".join(time_text(time, baseline.unit) for time in baseline.horizons)
            yield f"The risk by a horizon is the total after the last time that is not later. The horizons: {horizons}."
        yield from self.averaging("risk")

    def fills(self) -> Iterator[str]:
        expectation, variables = self.equation.expectation, self.equation.variables
        expected = {one.name for at, one in enumerate(variables) if expectation and expectation.filled[at]}
        for variable in (one for one in self.needed() if one.used):
            name = self.name_of(variable.name)
            if variable.required or variable.fill is None:
                yield f"If {name} is missing, there is no prediction."
            elif variable.name not in expected:
                yield f"If {name} is missing, take {self.filled(variable, variable.fill)}."

    def filled(self, variable: Variable, fill: list[float]) -> str:
        each = [(part, value) for part, value in zip(variable.parts, fill, strict=True) if value or part.level is None]
        return " and ".join(f"{self.part(part)} = {self.number(value)}" for part, value in each)

    def expected_values(self, expectation: Expectation) -> Iterator[str]:
        def spelt(part: Part) -> str:
            return self.part(part) if part.level is not None else f"z({self.part(part)})"

        variables = self.equation.variables
        parts = [part for variable in variables for part in variable.parts]
        each = zip(variables, expectation.units, expectation.filled, strict=True)
        filled = [(variable, variable.fill, unit) for variable, unit, is_filled in each if is_filled and variable.fill]
        yield "A gap is filled with its expected value, given the other columns. Numbers enter as:"
        for variable, (origin, *_), unit in filled:
            if not variable.column.levels:
                name = self.name_of(variable.name)
                yield f"    z({name}) = ({name} {self.signed(-origin, 12)}) / {self.number(unit, 12)}"
        yield "Take the equations of the columns that are missing, and solve them together:"
        names = {variable.name for variable, _, _ in filled}
        for part, mean, slopes in zip(parts, expectation.means, expectation.slopes, strict=True):
            if part.column in names:
                constant = Term(round(mean - float(np.dot(slopes, expectation.means)), 10), ())
                terms = [constant, *(Term(slope, (other,)) for slope, other in zip(slopes, parts, strict=True))]
                yield f"    {spelt(part)} = {' '.join(self.summands(terms, spelt, 12))}"
        yield (
            f"Round each solution to a multiple of {expectation.step:g}. Keep a z within ±{expectation.farthest:g}, "
            "and turn it back into its number. Keep a category's brackets from 0 to 1, and rescale them to a sum of 1."
        )
        for variable, fill, _ in filled:
            name = self.name_of(variable.name)
            if variable.column.levels:
                yield f"If all brackets of {name} come to 0, take {self.filled(variable, fill)}."
            elif ends := variable.column.range:
                yield f"Keep a filled {name} from {self.number(ends[0], 12)} to {self.number(ends[1], 12)}."
