"""Finds the base of each arm that starts from another's model, as an ensemble does."""

from fedstudy.evaluation.evaluation_settings import Evaluation
from fedstudy.methods.method import Arm
from fedstudy.study.catalogue import METHODS
from fedstudy.study.loading.findings import Findings


def with_base(arm: Arm, arms: dict[str, Arm], evaluation: Evaluation, validates: bool, findings: Findings) -> Arm:
    """Returns the arm with its base, which has the method that `base` names and the arm's own model and training."""
    method, key = arm.method, f"methods.{arm.name}"
    if method.has_votes and not validates and findings.sound("evaluation", "data.split"):
        cause = "The copies' votes come from validation rows, and the study has none."
        findings.add(key, cause, "Set evaluation.validation = 0.15, or evaluation.folds.")
    if method.earlier_folder:
        if len(evaluation.trials()) > 1 or evaluation.final_fit or evaluation.leave_one_site_out:
            cause = "A saved ensemble belongs to one split. In any other, its training rows would be tested on."
            findings.add(f"{key}.extends", cause, "Use one repeat, fold and seed, with no final fit or site left out.")
        return arm
    if (named := method.base_name) is None:
        return arm

    methods = {name: kind(type=name) for name, kind in METHODS.items() if kind.averages_rounds and name not in arms}
    methods |= {name: other.method for name, other in arms.items() if other.method.averages_rounds}
    what = "fedavg or one of its kin, as an arm or a method"
    if not findings.sound(f"methods.{named}") or not findings.choose(f"{key}.base", named, methods, what):
        return arm
    base = arm.model_copy(update={"name": f"base of {arm.name}", "method": methods[named]})
    if base.name in arms:
        findings.add(f"methods.{base.name}", "The ensemble needs this name.", "Rename the arm.")
    findings.add_all(base.method.training_problems(base.training), key)
    same = named in arms and arms[named].recipe_digest() == arm.recipe_digest()
    return arm.model_copy(update={"base": arms[named] if same else base})
