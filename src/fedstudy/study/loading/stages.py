"""Reads the stages of [select], and resolves each candidate as it is tried and as it would be used."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import product

from fedstudy.problems import StudyError
from fedstudy.study.catalogue import METHODS
from fedstudy.study.loading.arms import is_given, resolve_method
from fedstudy.study.loading.document import changed, dotted, without_folders
from fedstudy.study.loading.findings import Findings, Table
from fedstudy.study.loading.variants import labels, overlap
from fedstudy.study.study import Selection, Stage, Step, Variant

Resolve = Callable[[Table], Variant]
MAX_STAGES, MAX_CANDIDATES = 20, 100
_KEYS = ["method", "over", "set"]
# Any other key could move a patient between validation and test.
_TABLES = ("model", "training", "preprocess", "methods")


def read_stages(document: Table, varied: Table, findings: Findings) -> list[Stage]:
    given = document.get("select", False)
    tables = [] if given is False else given if isinstance(given, list) else [given]
    if len(tables) > MAX_STAGES:
        findings.add("select", f"There are over {MAX_STAGES} stages.", "Merge or remove some.")
        return []
    methods = document.get("methods")
    arms = {name: own for name, own in methods.items() if isinstance(own, dict)} if isinstance(methods, dict) else {}
    keys = (f"select[{at}]" if isinstance(given, list) else "select" for at in range(1, len(tables) + 1))
    stages = [_stage(key, one, arms, varied, findings) for key, one in zip(keys, tables, strict=True)]
    return [stage for stage in stages if stage] if all(stages) else []


def check_design(variant: Variant, findings: Findings) -> None:
    evaluation, fixed_split = variant.evaluation, variant.schema.split
    if not (evaluation.validation or evaluation.folds > 1 or fixed_split):
        cause = "The winner is chosen on validation rows, and the study has none."
        findings.add("select", cause, "Set evaluation.validation = 0.15, or evaluation.folds.")
    if variant.privacy.dp:
        cause = "This chooses by exact figures of the validation rows, which privacy.dp cannot cover."
        findings.add("select", cause, "Choose on public data, and write the choice into the study.")


def _stage(key: str, given: object, arms: dict[str, Table], varied: Table, findings: Findings) -> Stage | None:
    before, table = len(findings.problems), findings.table(key, given)
    for name in table.keys() - set(_KEYS):
        findings.unknown(key, name, _KEYS)
    methods = {name: resolve_method(name, own, Findings()) for name, own in arms.items()}
    trained = [name for name, method in methods.items() if not (method and (method.fixed_model or method.is_given))]
    method = table.get("method", trained[0] if trained else "pooled")
    findings.choose(f"{key}.method", method, dict.fromkeys([*arms, *METHODS]), "an arm or a method")
    fixed = dict(dotted(findings.table(f"{key}.set", table.get("set", {}))))
    candidates = _candidates(f"{key}.over", table.get("over"), findings)
    for name in fixed:
        _check_key(f"{key}.set", name, [*arms, str(method)], findings)
    for name in dict.fromkeys(name for changes in candidates.values() for name in changes):
        _check_key(f"{key}.over", name, arms, findings)
        if any(overlap(name, other) or overlap(other, name) for other in varied):
            findings.add(f"{key}.over.{name}", "A variant sets this key too.", "Keep it in one of the two.")
        if any(overlap(other, name) for other in fixed):
            findings.add(f"{key}.over.{name}", "`set` has this key too.", "Keep it in one of the two.")
    return Stage(key, method, candidates, fixed) if len(findings.problems) == before else None


def _candidates(key: str, over: object, findings: Findings) -> dict[str, Table]:
    sets: list[Table] = []
    if isinstance(over, list) and all(isinstance(one, dict) for one in over):
        sets = [dict(dotted(one)) for one in over]
    elif isinstance(over, dict) and all(isinstance(values, list) for _, values in dotted(over)):
        grid = dict(dotted(over))
        if math.prod(map(len, grid.values())) <= MAX_CANDIDATES:
            sets = [dict(zip(grid, cell, strict=True)) for cell in product(*grid.values())]
    if not 2 <= len(sets) <= MAX_CANDIDATES:
        remedy = 'Write it like { "model.name" = ["vgg16", "resnet50"] }, or as a list of sets of changes.'
        findings.add(key, f"This does not make 2 to {MAX_CANDIDATES} candidates.", remedy)
        return {}
    labelled = {candidate_label(changes): changes for changes in sets}
    if len(labelled) < len(sets):
        findings.add(key, "A candidate is listed twice.", "List each once.")
    return labelled


def _check_key(where: str, name: str, arms: Iterable[str], findings: Findings) -> None:
    table, _, rest = name.partition(".")
    if table not in _TABLES:
        remedy = "Choose among keys of model, training, preprocess and methods, and put others in [vary]."
        findings.add(f"{where}.{name}", "Candidates must have the same data and splits.", remedy)
    elif table == "methods" and not any(overlap(rest, arm) for arm in arms):
        findings.add(f"{where}.{name}", "This names no arm of the study.", "Write methods.ARM.KEY.")


def candidate_label(changes: Table) -> str:
    each = (labels(key, [without_folders(key, value)], numbered=False)[0] for key, value in changes.items())
    return ", ".join(each) or "as it stands"


def with_selection(
    first: Variant, document: Table, stages: list[Stage], resolve: Resolve, findings: Findings
) -> Variant:
    """Returns the variant with its selection, after checking each candidate with the first of every other stage."""
    at, examples = partial(_variant, document, stages, resolve), []
    for number, stage in enumerate(stages):
        tried: dict[str, str] = {}
        for place, label in enumerate(stage.candidates):
            choices = (0,) * number + (place,)
            try:
                examples += [at(Step(choices, True)), at(Step(choices + (0,) * (len(stages) - number - 1)))]
            except StudyError as error:
                for problem in error.problems:
                    findings.add(f"{problem.where} (in {stage.key}, with {label})", problem.cause, problem.remedy)
                continue
            twin = tried.setdefault(examples[-2].arms[stage.method].digest(), label)
            if twin != label:
                cause = f"For arm {stage.method}, {label} is the same as {twin}."
                remedy = "Name the arm that has this key, and see that none overrides it."
                findings.add(f"{stage.key}.over", cause, remedy)
    used = sorted({plugin for variant in (first, *examples) for plugin in variant.plugins})
    return replace(first, selection=Selection(stages, at, examples), plugins=used)


def _variant(document: Table, stages: list[Stage], resolve: Resolve, step: Step) -> Variant:
    findings, stage = Findings(), stages[len(step.choices) - 1]
    *earlier, last = (list(own.candidates.values())[at] for own, at in zip(stages, step.choices, strict=False))
    for changes in (*earlier, *([stage.fixed] if step.trying else []), last):
        document = changed(document, changes, findings)
    if findings.problems:
        raise StudyError(*findings.problems)
    if not step.trying:
        return replace(resolve(document), step=step)

    own = document["methods"].get(stage.method) or {}
    method = resolve_method(stage.method, findings.table(stage.method, own), findings)
    base = method and method.base_name
    # Given arms decide which columns and rows the others have.
    methods = {name: table for name, table in document["methods"].items() if name == base or is_given(name, table)}
    methods |= {stage.method: own}
    evaluation = document.get("evaluation", {}) | {"reference": False, "final_fit": False}
    variant = resolve(document | {"methods": methods, "evaluation": evaluation, "effect": False})
    arm = variant.arms[stage.method].model_copy(update={"stage": len(step.choices)})
    return replace(variant, arms={arm.name: arm}, step=step)
