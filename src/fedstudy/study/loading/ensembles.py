"""Finds each ensemble's base."""

from fedstudy.evaluation.evaluation_settings import Evaluation
from fedstudy.methods.method import Arm
from fedstudy.methods.network.ensemble import Ensemble
from fedstudy.methods.network.fedavg import FedAvg
from fedstudy.study.catalogue import METHODS
from fedstudy.study.loading.findings import Findings


def with_base(arm: Arm, arms: dict[str, Arm], evaluation: Evaluation, validates: bool, findings: Findings) -> Arm:
    """The base has the method of the arm or method that `base` names, and the ensemble's own model and training."""
    method, key = arm.method, f"methods.{arm.name}"
    if not isinstance(method, Ensemble):
        return arm
    if not validates and findings.sound("evaluation", "data.split"):
        cause = "The copies' votes come from validation rows, and the study has none."
        findings.add(key, cause, "Set evaluation.validation = 0.15, or evaluation.folds.")
    if method.extends:
        if len(evaluation.trials()) > 1 or evaluation.final_fit or evaluation.leave_one_site_out:
            cause = "A saved ensemble belongs to one split. In any other, its training rows would be tested on."
            findings.add(f"{key}.extends", cause, "Use one repeat, fold and seed, with no final fit or site left out.")
        return arm

    methods = {name: kind(type=name) for name, kind in METHODS.items() if issubclass(kind, FedAvg) and name not in arms}
    methods |= {name: other.method for name, other in arms.items() if isinstance(other.method, FedAvg)}
    if not findings.sound(f"methods.{method.base}") or not findings.choose(
        f"{key}.base", method.base, methods, "fedavg or one of its kin, as an arm or a method"
    ):
        return arm
    base = arm.model_copy(update={"name": f"base of {arm.name}", "method": methods[method.base]})
    if base.name in arms:
        findings.add(f"methods.{base.name}", "The ensemble needs this name.", "Rename the arm.")
    for problem in base.method.training_problems(base.training):
        findings.add(f"{key}.{problem.where}", problem.cause, problem.remedy)
    same = method.base in arms and arms[method.base].recipe_digest() == arm.recipe_digest()
    return arm.model_copy(update={"base": arms[method.base] if same else base})
