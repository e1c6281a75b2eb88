"""A reader who has only the printed lines gets what `predict` gives."""

import re

import numpy as np
import pandas as pd
import pytest
from export.exported import arms, assert_same, awkward, known, predictions, saved

from fedstudy.report.regression.equation import equation_of
from fedstudy.report.regression.equation_lines import lines_of

NUMBER = r"−?[\d.]+(?:e[−+]\d+)?"
# A reader's own way to average over a standard normal: a fine grid, and not the quadrature of `predict`.
GRID = np.linspace(-8, 8, 401)
DENSITY = np.exp(-(GRID**2) / 2) / np.exp(-(GRID**2) / 2).sum()


def number(text):
    return float(text.replace("−", "-"))


class Reader:
    """Follows the lines for one patient. It knows the columns' levels, and nothing of the model."""

    def __init__(self, lines, columns, row):
        self.text = re.sub(r"\n    (?=[+−] )", " ", "\n".join(lines))
        self.columns, self.known, self.gaps = columns, {"years": row["years"]}, []
        for name, column in columns.items():
            value = row[name]
            if column.levels:
                value = next((level for level in column.levels if level.lower() == str(value).lower()), None)
                (value,) = self.found(rf"{name}: {value} counts as (.+)\.") or [value]
                self.known |= {part: float(part == f"[{name} = {value}]") for part in self.parts(name)}
            else:
                low, high = column.range or (-np.inf, np.inf)
                self.known[name] = value = value if low <= value <= high else None
            if value is None:
                self.gaps.append(name)

    def found(self, pattern):
        return re.findall(f"^ *{pattern}$", self.text, re.MULTILINE)

    def parts(self, name):
        return [f"[{name} = {level}]" for level in self.columns[name].levels] or [f"z({name})"]

    def value(self, expression):
        names = sorted(self.known, key=len, reverse=True)
        pattern = "|".join(rf"(?<!\w){re.escape(name)}(?![\w'])" for name in names)
        code = re.sub(pattern, lambda name: f"known[{name[0]!r}]", expression)
        code = code.replace("−", "-").replace("×", "*").replace("^", "**").replace("≤", "<=").replace("≥", ">=")
        code = re.sub(r"\[(known\[\S+\] [<>]=? \S+)\]", r"(\1)", code)
        return eval(code, {"known": self.known, "exp": np.exp, "max": np.maximum, "ln": np.log})

    def follow(self, left):
        """Works out every equation whose left side fits the pattern, in the order in which they are printed."""
        for name, expression in self.found(rf"({left}) = (.+)"):
            self.known[name] = self.value(expression)

    def take(self, statements):
        for statement in statements.split(" and "):
            name, _, value = statement.rpartition(" = ")
            self.known[name] = number(value)

    def fill(self):
        for name in list(self.gaps):
            if taken := self.found(rf"If {name} is missing, take (.+)\."):
                self.take(*taken)
                self.gaps.remove(name)
        if step := re.search(r"multiple of ([\d.]+)\. Keep a z within ±(\d+)", self.text):
            self.solve(*map(float, step.groups()))

    def solve(self, step, farthest):
        units = {name: own for name, *own in self.found(r"z\((\w+)\) = \(\1 ([+−] \S+)\) / (\S+)")}
        for name, (less, unit) in units.items():
            self.known[f"z({name})"] = 0 if name in self.gaps else self.value(f"({name} {less}) / {unit}")
        sides = dict(self.found(rf"(z\(\w+\)|\[.+?\]) = ({NUMBER}.*)"))
        unknowns = [part for name in self.gaps for part in self.parts(name) if part in sides]
        if not unknowns:
            return
        self.known |= dict(zip(unknowns, np.eye(len(unknowns), len(unknowns) + 1), strict=True))
        tried = np.array([self.value(sides[part]) + np.zeros(len(unknowns) + 1) for part in unknowns])
        solution = np.linalg.solve(np.eye(len(unknowns)) - (tried[:, :-1] - tried[:, -1:]), tried[:, -1])
        self.known |= dict(zip(unknowns, np.clip(np.round(solution / step) * step, -farthest, farthest), strict=True))
        for name in self.gaps:
            if name in units:
                value = self.value(f"z({name}) × {units[name][1]} − (0 {units[name][0]})")
                ends = self.found(rf"Keep a filled {name} from (\S+) to (\S+)\.") or [("-inf", "inf")]
                self.known[name] = np.clip(value, *map(number, ends[0]))
            elif self.columns[name].levels:
                shares = np.clip([self.known[part] for part in self.parts(name)], 0, 1)
                self.known |= dict(zip(self.parts(name), shares / shares.sum(), strict=True))

    def mean(self, name):
        return (DENSITY * self.known[name]).sum()

    def prediction(self):
        self.fill()
        for name, *ends in self.found(r"Keep (\w+) from (\S+) to (\S+)\."):
            self.known[name] = np.clip(self.known[name], *map(number, ends))
        sd = re.search(rf"u is .* SD ({NUMBER})\. ", self.text)
        self.known["u"] = GRID * (number(sd[1]) if sd else 0)
        for left in (r"\w+'+", r"LP(?:\(\w+\))?", r"P\([\w ]+\)|Rate|Expected \w+|Relative hazard|Risk by [\w. ]+?"):
            self.follow(left)
        if "Relative hazard" in self.known:
            return {"relative_hazard": self.known["Relative hazard"], **self.risks()}
        if "Expected outcome" not in self.known:
            return self.probabilities()
        both = {"rate": self.known.get("Rate"), "expected": self.known["Expected outcome"]}
        return both if "Rate" in self.known else {"predicted": both["expected"]}

    def by_class(self, opening):
        return {
            name: number(size)
            for line in self.found(rf"{opening}.*: (.+)\.")
            for size, name in re.findall(r"(\S+) for (\w+)", line)
        }

    def probabilities(self):
        weights, bars = self.by_class("To correct them"), self.by_class("The predicted class has")
        power = number((self.found(r".* to the power (\S+), .*") or ["1"])[0])
        names = self.found(r"P\((\w+)\) = .+")
        risks = {name: self.mean(f"P({name})") ** power * weights.get(name, 1) for name in names}
        risks = {name: risk / sum(risks.values()) for name, risk in risks.items()}
        called = max(risks, key=lambda name: risks[name] / bars.get(name, 1))
        for name, threshold in self.found(r"The predicted class is (\w+) if P\(\1\) is at least (\S+)\."):
            called = name if risks[name] >= number(threshold) else next(iter(risks))
        return {"predicted": called, **{f"p_{name}": risk for name, risk in risks.items()}}

    def risks(self):
        if not (horizons := self.found(r"The risk by a horizon .* The horizons: (.+)\.")):
            each = self.found(r"(Risk by (?:time )?([\d.]+).*?) = .+")
            return {f"risk_{time}": self.mean(name) for name, time in each}
        causes, risks = self.found(r"h\((\w+)\) = .+"), {}
        self.known |= {"S": 1} | {f"Risk({cause})": 0 for cause in causes}
        for time, rises in self.found(r"time ([\d.]+): (.+)"):
            self.known |= {f"rise({one})": number(rise) for one, rise in zip(causes, rises.split(", "), strict=True)}
            self.follow(r"h\(\w+\)|H|Risk\(\w+\)|S")
            for horizon in (one for one in re.findall(r"[\d.]+", horizons[0]) if float(time) <= float(one)):
                risks |= {f"risk_{horizon}_{one}".removesuffix("_event"): self.mean(f"Risk({one})") for one in causes}
        return risks


@pytest.mark.slow
@pytest.mark.parametrize(("study", "name"), arms(others=False))
def test_the_printed_lines_give_what_predict_gives(study, name):
    model, table = saved(study, name), awkward()
    lines, expected = lines_of(equation_of(model)), predictions(model, table)
    expected = known(expected[expected.select_dtypes(float).iloc[:, 0].notna()])
    rows = (row for _, row in table.loc[expected.index].iterrows())
    with np.errstate(over="ignore"):
        found = pd.DataFrame(Reader(lines, model.pipeline.schema.columns, row).prediction() for row in rows)
    assert set(found) == set(expected)
    assert_same(found, expected, within=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("study", "name"), [("settings", "random"), ("ordinal", "random"), ("count", "poisson"), ("survival", "frailty")]
)
def test_the_random_intercepts_of_these_tests_vary_and_their_sd_is_printed(study, name):
    equation = equation_of(saved(study, name))
    assert equation.site_sd > 0.2
    assert number(re.search(rf"SD ({NUMBER})\.", "\n".join(lines_of(equation)))[1]) == pytest.approx(
        equation.site_sd, 1e-5
    )


def test_the_terms_and_knots_are_in_the_columns_own_units():
    equation = equation_of(saved("two", "terms"))
    assert equation.knots["dose"] == pytest.approx([2, 5, 9])
    assert {"age is in years.", "stage: IV counts as III."} <= set(lines_of(equation))
    assert "dose' = (max(dose − 2, 0)^3 − 1.75 × max(dose − 5, 0)^3 + 0.75 × max(dose − 9, 0)^3) / 49" in lines_of(
        equation
    )


@pytest.mark.parametrize("name", ["terms", "multiple"])
def test_the_callers_names_replace_every_column_and_level(name):
    lines = lines_of(equation_of(saved("two", name)), str.upper, lambda column, level: f"<{column[0]}{level.upper()}>")
    assert not re.search(r"\b(age|dose|sex|stage|ward|east|yes)\b", "\n".join(lines))
    assert any("× [SEX = <sM>]" in line for line in lines) and any(line.startswith("P(<oYES>) = ") for line in lines)


def test_another_model_has_no_equation():
    assert equation_of(saved("two", "bayes")) is None
