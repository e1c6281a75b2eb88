"""Resolves the arms of the method `given`, which bring their own model, preprocessing and columns."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from fedstudy.codes import code
from fedstudy.data.schema import Column, Schema
from fedstudy.evaluation.evaluation_settings import Evaluation
from fedstudy.methods.given.given_model import Given, fill_value
from fedstudy.methods.method import Arm, Method
from fedstudy.models.formula.formula_terms import Factor, parse_term
from fedstudy.models.formula.printed_formula import Formula
from fedstudy.models.training import Training
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.problems import Problem, StudyError, listing, suggest
from fedstudy.study.catalogue import saved_model
from fedstudy.study.loading.findings import Findings

CARD = "model.json"
# The keys that go with each way to give a model, beside the one that names it.
_KEYS = {
    "column": {"horizon"},
    "coefficients": {"intercept", "knots", "baseline_survival", "fill"},
    "saved": set[str](),
}
_AS_READ = Preprocess(impute="mean", encode="ordinal", scale="none")


def given_arm(name: str, method: Method, schema: Schema, evaluation: Evaluation, findings: Findings) -> Arm | None:
    """Returns the arm, or reports why there is none."""
    assert isinstance(method, Given)
    key, before = f"methods.{name}", len(findings.problems)
    if findings.sound(key):
        findings.add_all(_key_problems(method, schema), key)
    if not findings.sound(key):
        return None
    fields = {"name": name, "training": Training(), "threshold": evaluation.threshold}
    try:
        if method.saved:
            fields |= _saved(method, schema)
        else:
            model = _formula(method, schema, key, findings)
            if method.column and schema.time and not method.horizon:
                method = method.model_copy(update={"horizon": schema.outcome.measured_at[0]})
            fields |= {"method": method, "model": model, "preprocess": _AS_READ, "columns": model.columns}
    except StudyError as error:
        findings.add_all(error.problems, key)
    return Arm.model_validate(fields) if len(findings.problems) == before else None


def with_given_columns(schema: Schema, arms: list[Arm]) -> Schema:
    """Returns the schema in which a risk lies from 0 to 1, and in which every row has what the given models need."""
    formulas = [(arm.method, arm.model) for arm in arms if isinstance(arm.model, Formula)]
    needed = [name for method, model in formulas for name in model.columns if name not in getattr(method, "fill", {})]
    risks = {name: schema.columns[name] for name in risk_columns(arms)}
    risks = {name: column.model_copy(update={"range": column.range or [0.0, 1.0]}) for name, column in risks.items()}
    required = list(dict.fromkeys([*schema.required, *needed]))
    return schema.model_copy(update={"required": required, "columns": schema.columns | risks}) if formulas else schema


def risk_columns(arms: list[Arm]) -> list[str]:
    """Returns the columns that hold a given model's risks. No other arm may learn from them."""
    return [arm.model.columns[0] for arm in arms if isinstance(arm.model, Formula) and arm.model.is_column]


def _key_problems(method: Given, schema: Schema) -> Iterator[Problem]:
    outcome, ways = schema.outcome, [way for way in _KEYS if getattr(method, way)]
    if len(ways) != 1:
        cause = f"This gives both {listing(ways)}." if ways else "This does not say what the model is."
        yield Problem("", cause, "Give one of column, coefficients and saved.")
        return
    for key in sorted(method.model_fields_set & set().union(*_KEYS.values()) - _KEYS[ways[0]]):
        yield Problem(key, f"This does not go with {ways[0]}.", "Remove it.")
    if not ((outcome.has_threshold and outcome.kind == "class") or schema.time) and (method.update or not method.saved):
        cause = "This is for an outcome of two classes, or for survival."
        yield Problem("update" if method.saved else ways[0], cause, "Test a saved model as it is.")
        return
    for key in ("horizon", "baseline_survival"):
        if getattr(method, key) and not schema.time:
            yield Problem(key, 'This is only for data.outcome = "survival".', "Remove it.")
    if method.by_site and not method.update:
        yield Problem("by_site", "Nothing is updated.", 'Add update = "intercept", or remove it.')
    if method.update == "refit" and method.saved:
        remedy = 'Use "slope", or train the same model again with exact or fedavg.'
        yield Problem("update", "Only a formula's coefficients can be fitted again.", remedy)
    if method.coefficients and method.intercept is None and not (schema.time or method.update):
        remedy = 'Give it, or fit one with update = "intercept".'
        yield Problem("intercept", "A formula gives no risk without its intercept.", remedy)
    horizons = outcome.measured_at
    if (
        method.column
        and schema.time
        and not (method.horizon in horizons or (not method.horizon and len(horizons) == 1))
    ):
        remedy = "Give the time that its risks are by, and list that time in evaluation.horizons."
        yield Problem("horizon", "A column of risks is for one of the study's horizons.", remedy)
    if method.baseline_survival and not set(map(float, method.baseline_survival)) & set(horizons):
        cause = "None of these times is one of the study's horizons, so no risk would be tested."
        yield Problem("baseline_survival", cause, "List them in evaluation.horizons.")


def _formula(method: Given, schema: Schema, key: str, findings: Findings) -> Formula:
    terms: dict[str, list[Factor]] = {}
    if name := method.column:
        if name not in schema.columns:
            remedy = f"{suggest(name, schema.columns)} Or declare it."
            raise StudyError(Problem("column", f'"{name}" is not in [data.columns].', remedy))
        low, high = schema.columns[name].range or (0, 1)
        if schema.columns[name].levels or low < 0 or high > 1:
            remedy = f"Declare it as a number, with multiply = 0.01 in source.columns.{name} if it is a percentage. "
            remedy += f'For a score in points, give coefficients = {{ "{name}" = 1 }} and update = "slope".'
            raise StudyError(Problem("column", f'"{name}" is not a risk from 0 to 1.', remedy))
        terms[name] = [Factor(column=name, shape="cloglog" if schema.time else "logit")]
    for text in method.coefficients:
        try:
            terms[text] = parse_term(text, schema.columns, method.knots)
        except ValueError as error:
            cause, _, remedy = str(error).rpartition(". ")
            findings.add(f"{key}.coefficients.{text}", f"{cause}.", remedy)
    findings.add_all(_term_problems(method, terms) if findings.sound(key) else [], key)
    used = {factor.column for term in terms.values() for factor in term}
    for name in method.fill if findings.sound(key) else ():
        if findings.choose(f"{key}.fill", name, sorted(used), "a column of the formula"):
            findings.add_all(_fill_problems(method, name, schema), key)
    causes = schema.outcome.outputs
    return Formula(columns=[name for name in schema.columns if name in used], terms=terms, causes=causes)


def _term_problems(method: Given, terms: dict[str, list[Factor]]) -> Iterator[Problem]:
    """Yields the slips of copying that would otherwise give another formula in silence."""
    first: dict[tuple[str, ...], str] = {}
    for text, factors in terms.items():
        if (other := first.setdefault(tuple(sorted(factor.digest() for factor in factors)), text)) != text:
            yield Problem(f"coefficients.{text}", f'This is the same term as "{other}".', "Give it once.")
    curved = {code(factor.column) for factors in terms.values() for factor in factors if factor.knots}
    for name in (name for name in method.knots if code(name) not in curved):
        remedy = f'Add the coefficient of "{name}\'", or remove the knots.'
        yield Problem(f"knots.{name}", f"No term is a piece of a spline of {name}.", remedy)


def _fill_problems(method: Given, name: str, schema: Schema) -> Iterator[Problem]:
    column = schema.columns[name]
    low, high = column.range or (-1e30, 1e30)
    try:
        fits = low <= fill_value(method.fill, name, schema) <= high
    except ValueError:
        fits = False
    if not fits:
        remedy = suggest(method.fill[name], column.levels) if column.levels else "Give a number within its range."
        yield Problem(f"fill.{name}", f'"{method.fill[name]}" is not a value of {name}.', remedy)


def _saved(method: Given, schema: Schema) -> dict[str, object]:
    """Returns the arm's fields that follow from the model's card. A hospital needs no more of its folder."""
    assert method.saved
    try:
        content = (Path(method.saved) / CARD).read_bytes()
        card = json.loads(content)
        own, preprocess = Schema.model_validate(card["data"]), Preprocess.model_validate(card["preprocess"])
        model = saved_model(card["model"])
    except (OSError, ValueError, KeyError, TypeError):
        remedy = "Name the folder of one model, such as results/models/main/exact."
        raise StudyError(Problem("saved", f"{method.saved} holds no model that can be read.", remedy)) from None
    columns = own.columns if preprocess.shows_columns else {}
    if model.takes_bags and not schema.has_bags:
        raise StudyError(
            Problem("saved", "That model weighs a record's several images.", "Set data.pool or data.slides.")
        )
    if problems := [Problem("saved", *fault) for fault in _misfits(own, columns, schema)]:
        raise StudyError(*problems)
    return {
        "method": method.model_copy(update={"saved_digest": hashlib.sha256(content).hexdigest()}),
        "model": model,
        # Those two chose its training rows and columns, which is over.
        "preprocess": preprocess.model_copy(update={"outliers": [], "drop_correlated": None}),
        "columns": list(columns),
    }


def _misfits(own: Schema, columns: dict[str, Column], study: Schema) -> Iterator[tuple[str, str]]:
    """Yields each way in which the study's data is not what the model was trained on, with its remedy."""
    if own.modality.image and own.kind != study.kind:
        yield f'That model is for data.kind = "{own.kind}".', "Test it on such data."
    if own.slides and study.slides and own.slides.microns != study.slides.microns:
        keys = f"microns_per_pixel = {own.slides.microns_per_pixel:g} and tile = {own.slides.tile}"
        yield f"That model knows tiles of {own.slides.microns:g} microns.", f"In [data.slides], set {keys}."
    theirs, ours = (list(map(code, one.named_strata)) for one in (own, study))
    if (
        own.outcome.kind != study.outcome.kind
        or len(theirs) != len(ours)
        or (set(theirs) == set(ours) and theirs != ours)
    ):
        classes = f" with the classes {listing(own.named_strata, most=20)}, in that order" * bool(theirs)
        yield f'That model predicts data.outcome = "{own.outcome.kind}"{classes}.', "Declare the same outcome."
    units = [getattr(one.outcome, "unit", None) for one in (own, study)]
    if all(units) and units[0] != units[1]:
        yield f"That model's outcome is in {units[0]}, and the study's in {units[1]}.", "Convert it with `multiply`."
    for name, column in columns.items():
        if not _alike(column, study.columns.get(name)):
            written = column.model_dump(include={"type", "levels", "unit", "ordered"}, exclude_defaults=True)
            spelt = ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in written.items())
            cause = f'That model needs the column "{name}", ' + ("as it knew it." if name in study.columns else "too.")
            yield cause, f'In [data.columns], write "{name}" = {{ {spelt} }}.'


def _alike(column: Column, other: Column | None) -> bool:
    if other is None or (column.unit and other.unit and column.unit != other.unit):
        return False
    return list(map(code, column.levels)) == list(map(code, other.levels)) and column.ordered == other.ordered
