"""Prints an equation as lines that a paper can hold."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from fedstudy.models.formula.formula_terms import _NEAREST
from fedstudy.models.mixed.quadrature import NODES
from fedstudy.outcomes.survival.survival_metrics import time_text
from fedstudy.report.regression.equation import (
    BaselineHazards,
    Equation,
    Expectation,
    Part,
    Term,
    Variable,
)

_CUTS = {"<": "<", "<=": "≤", ">": ">", ">=": "≥"}


def lines_of(
    equation: Equation,
    name_of: Callable[[str], str] = str,
    level_of: Callable[[str, str], str] = lambda column, level: level,
) -> list[str]:
    """Returns the equation as plain text. A line that starts with spaces continues the one before it."""
    return list(_Printer(equation, name_of, level_of).lines())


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
