"""The terms of a printed formula, such as `age`, `sex=male`, `log(urea)`, `age^2`, `age>=65` and `age * sex=male`."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from scipy.special import logit

from fedstudy.arrays import Floats
from fedstudy.codes import code
from fedstudy.data.schema import Column
from fedstudy.models.regression.terms.spline_basis import FEWEST_KNOTS, pieces
from fedstudy.problems import listing, nearest
from fedstudy.settings import Settings

Shape = Literal["value", "=", "<", "<=", ">", ">=", "log", "^", "spline", "logit", "cloglog"]
_NEAREST = 1e-6  # that a given risk comes to 0 or 1, so that its log odds are finite
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)"
_SHAPES = (
    r"(?P<shape>log|ln)\s*\((?P<name>.+)\)",
    rf"(?P<name>.+?)\s*(?P<shape><=|>=|<|>|\^)\s*(?P<value>{_NUMBER})",
    r"(?P<name>.+?)(?P<shape>'+)",
)


class Factor(Settings):
    """One function of one column. A term is a product of these."""

    column: str
    shape: Shape = "value"
    value: float = 0  # a level's place, a cut, a power, or which of a spline's pieces it is, counting from 1
    knots: list[float] = []

    def of(self, values: Floats) -> Floats:
        # Inputs are single-precision numbers, so a value that equals the cut must be rounded alike.
        cut = float(np.float32(self.value))
        match self.shape:
            case "value":
                return values
            case "log":
                return np.log(values)
            case "^":
                return np.asarray(values**self.value)
            case "spline":
                return pieces(values, np.array(self.knots), len(self.knots) - 2)[..., int(self.value) - 1]
            case "logit":
                return np.asarray(logit(values.clip(_NEAREST, 1 - _NEAREST)))
            case "cloglog":
                return np.asarray(np.log(-np.log1p(-values.clip(_NEAREST, 1 - _NEAREST))))
        compare = {"=": np.equal, "<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
        return np.asarray(compare[self.shape](values, cut), dtype=np.float64)


def parse_term(text: str, columns: Mapping[str, Column], knots: Mapping[str, Sequence[float]]) -> list[Factor]:
    """Returns a term's factors. Raises ValueError, whose last sentence is the remedy."""
    # A column or a level may have a star in its own name.
    whole = _named(text, columns) or _level(text, columns)
    return [_factor(part.strip(), columns, knots) for part in ([text] if whole else text.split("*"))]


def _named(text: str, columns: Mapping[str, Column]) -> str | None:
    return next((name for name in columns if code(name) == code(text)), None)


def _level(text: str, columns: Mapping[str, Column]) -> Factor | None:
    for equals in re.finditer("=", text):
        if name := _named(text[: equals.start()], columns):
            levels, level = list(map(code, columns[name].levels)), code(text[equals.end() :])
            if level in levels:
                return Factor(column=name, shape="=", value=levels.index(level))
    return None


def _factor(text: str, columns: Mapping[str, Column], knots: Mapping[str, Sequence[float]]) -> Factor:
    if level := _level(text, columns):
        return level
    name, shape, value = _named(text, columns), "value", "0"
    for found in (re.fullmatch(pattern, text) for pattern in _SHAPES):
        if name is None and found and (name := _named(found["name"], columns)):
            shape, value = found["shape"], found.groupdict().get("value", "0")
    if name is None and (name := _named(text.partition("=")[0], columns)) and not columns[name].levels:
        raise ValueError(f'"{name}" is a number, so it has no levels. Write "{name}", or a cut such as "{name}>=1".')
    if name is None:
        forms = '"age", "sex=male", "log(urea)", "age^2", "age>=65" or "age * sex=male"'
        remedy = f'Did you mean "{near}"?' if (near := nearest(text, columns)) else f"Write it like {forms}."
        raise ValueError(f'"{text}" is no term of [data.columns]. {remedy}')
    if levels := columns[name].levels:
        each = listing([f'"{name}={level}"' for level in levels], last="or")
        raise ValueError(f'"{text}" names no level of the category {name}. Write {each}.')
    if shape.startswith("'"):
        own = sorted(set(next((own for key, own in knots.items() if code(key) == code(name)), [])))
        if len(own) < (needed := FEWEST_KNOTS + len(shape) - 1):
            raise ValueError(f"This piece of a spline needs {needed} knots or more. List them under knots.{name}.")
        return Factor(column=name, shape="spline", value=len(shape), knots=own)
    factor = Factor.model_validate({"column": name, "shape": shape.replace("ln", "log"), "value": float(value)})
    is_root = factor.shape == "^" and not (factor.value.is_integer() and factor.value >= 0)
    if (factor.shape == "log" or is_root) and (columns[name].range or [0])[0] <= 0:
        raise ValueError(f'"{text}" needs values above 0. Give {name} a `range` that starts above 0.')
    return factor
