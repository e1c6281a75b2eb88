"""The variants that a selection can lead to: each candidate as it is tried, and the study with the winners."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fedstudy.problems import StudyError
from fedstudy.study.loading.arms import resolve_method
from fedstudy.study.loading.document import changed
from fedstudy.study.loading.findings import Findings, Table
from fedstudy.study.study import Selection, Stage, Step, Variant

Resolve = Callable[[Table], Variant]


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
    methods = {name: table for name, table in document["methods"].items() if name == base} | {stage.method: own}
    evaluation = document.get("evaluation", {}) | {"reference": False, "final_fit": False}
    variant = resolve(document | {"methods": methods, "evaluation": evaluation})
    arm = variant.arms[stage.method].model_copy(update={"stage": len(step.choices)})
    return replace(variant, arms={arm.name: arm}, step=step)
