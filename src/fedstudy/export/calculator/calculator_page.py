"""Lays out a calculator's fields and results, and gives its script the equation."""

import hashlib
import json
from base64 import b64encode
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fedstudy.data.schema import Schema
from fedstudy.files import writable, write_whole
from fedstudy.models.formula.formula_terms import _NEAREST
from fedstudy.models.mixed.quadrature import NODES, SHARES
from fedstudy.outcomes.survival.survival_metrics import horizon_name, time_text
from fedstudy.predict.saved_model import SavedModel
from fedstudy.predict.triage import Triage
from fedstudy.problems import Problem, StudyError
from fedstudy.report.regression.equation import Equation, equation_of
from fedstudy.report.regression.equation_lines import lines_of
from fedstudy.report.templating import render

_TEMPLATES = Path(__file__).with_name("templates")
_LOADER = FileSystemLoader(_TEMPLATES)
_JINJA = Environment(loader=_LOADER, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


class _Result(NamedTuple):
    column: str  # as `predict` names it
    title: str
    is_risk: bool = False
    unit: str | None = None


def write_calculator(model: SavedModel, title: str, path: Path) -> None:
    """Writes the page. Raises StudyError, and writes nothing, unless `equation_of` gives the model an equation."""
    if (equation := equation_of(model)) is None:
        cause = "Only a built-in regression or a formula has an equation to make a calculator of."
        raise StudyError(Problem(f"model {model.model.type}", cause, "Use its ONNX file, or `fedstudy predict`."))
    accepted, schema = model.triage, model.pipeline.schema
    fields = list(_fields(schema, equation, accepted))
    data = asdict(replace(equation, variables=[])) | {
        "variables": fields,
        "knots": list(equation.knots.items()),
        "most_gaps": accepted.most_gaps,
        "quadrature": np.column_stack([NODES, SHARES]).tolist() if equation.site_sd else [[0, 1]],
        "competes": bool(equation.baseline and equation.baseline.competes),
        "nearest": _NEAREST,
        "class_titles": [schema.level_title(equation.label, name) for name in equation.class_names],
    }
    # With no "<" in it, no name can end the script or open a comment in it.
    script = "const MODEL = " + json.dumps(data).replace("<", "\\u003c") + ";\n"
    script += "".join((_TEMPLATES / name).read_text(encoding="utf-8") for name in ("prediction.js", "form.js"))
    known, unit = (equation.baseline.horizons, equation.baseline.unit) if equation.baseline else ([], None)
    page = _JINJA.get_template("calculator.html").render(
        title=title,
        described=model.model.describe(),
        outcome=model.outcome.describe(),
        fields=fields,
        exposure=equation.exposure,
        exposure_title=equation.exposure and schema.title(equation.exposure),
        results=list(_results(schema, equation)),
        lacking=[time_text(time, unit) for time in model.horizons if time not in known],
        calls=bool(equation.class_names),
        threshold=f", at a threshold of {100 * equation.bars[1]:.3g}%" if len(equation.bars) == 2 else "",
        lines=lines_of(equation, schema.title, schema.level_title),
        css=render("report.css"),
        script=script,
        digest=b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with writable(path):
        write_whole(path, page)


def _fields(schema: Schema, equation: Equation, accepted: Triage) -> Iterator[dict[str, Any]]:
    """Yields every column. One that the model ignores is still asked for if another's expected value rests on it."""
    owners = np.repeat(np.arange(len(equation.variables)), [len(one.parts) for one in equation.variables])
    informing = owners[np.any(equation.expectation.slopes, axis=0)] if equation.expectation else owners[:0]
    for at, variable in enumerate(equation.variables):
        column = variable.column
        yield {
            "name": variable.name,
            "title": schema.title(variable.name),
            "unit": column.unit,
            "range": column.range,
            "near": accepted.near.get(variable.name),
            "levels": column.levels,
            "level_titles": [schema.level_title(variable.name, level) for level in column.levels],
            "counts_as": variable.counts_as,
            "is_open": variable.name not in accepted.closed,
            "fill": variable.fill,
            "used": variable.used,
            "required": variable.required,
            "asked": variable.used or bool(at in informing),
        }


def _results(schema: Schema, equation: Equation) -> Iterator[_Result]:
    """Yields the numbers that are shown, in the order in which the script computes them."""
    label, unit = schema.title(equation.label), schema.unit
    titles = {name: f"{label}: {schema.level_title(equation.label, name)}" for name in schema.outcome.strata}
    if equation.class_names:
        yield from (_Result(f"p_{name}", f"Probability of {titles[name]}", True) for name in equation.class_names)
    elif baseline := equation.baseline:
        *competing, event = baseline.causes
        for cause in (event, *competing) if baseline.competes else (event,):
            for time in baseline.horizons:
                column = f"risk_{horizon_name(time)}" + f"_{cause}" * (cause != event)
                yield _Result(column, f"Risk of {titles[cause]}, by {time_text(time, baseline.unit)}", True)
        yield _Result("relative_hazard", "Relative hazard")
    else:
        if equation.exposure:
            yield _Result("rate", f"Rate of {label}, for one unit of {schema.title(equation.exposure)}", unit=unit)
        yield _Result("predicted" if equation.link == "identity" else "expected", f"Expected {label}", unit=unit)
