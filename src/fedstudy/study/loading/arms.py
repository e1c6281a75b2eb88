"""Resolves and checks [methods]. Each arm takes [model], [training] and [preprocess], with its own changes."""

from collections.abc import Callable, Iterable
from typing import Any

from fedstudy import plugins
from fedstudy.data.modalities import MODALITIES
from fedstudy.data.schema import Schema, directed_metrics
from fedstudy.evaluation.evaluation_settings import Evaluation
from fedstudy.methods.head_start.probe import probe_problems
from fedstudy.methods.method import Arm, Method
from fedstudy.models.model import Model
from fedstudy.models.training import Training
from fedstudy.preprocess.preprocess_settings import Preprocess, uncovered
from fedstudy.privacy.budget import DifferentialPrivacy
from fedstudy.problems import listing, nearest, suggest
from fedstudy.settings import Settings
from fedstudy.study.catalogue import METHODS, MODELS, USUAL_MODELS, method_kind, model_kind
from fedstudy.study.loading.findings import Findings, S, Table, shown
from fedstudy.study.loading.given_loading import given_arm, risk_columns
from fedstudy.study.loading.kind_keys import arm_problems, model_problems, outcome_problems
from fedstudy.study.loading.origin import clashes
from fedstudy.study.privacy_settings import declared_problems, dp_problems
from fedstudy.study.shown_inputs import Shown, named_networks

MAX_ARMS = 100
_PARTS = ("model", "training", "preprocess")  # the tables that an arm can change for itself


def resolve_arms(
    document: Table, schema: Schema | None, evaluation: Evaluation, dp: DifferentialPrivacy | None, findings: Findings
) -> dict[str, Arm]:
    """Returns the arms whose method and model are known, and reports the problems of all."""
    tables = findings.table("methods", document.get("methods", {}))
    given = [name for name, table in tables.items() if is_given(name, table)]
    arms = _given_arms({name: tables[name] for name in given}, schema, evaluation, dp, findings)
    columns, risks = None, risk_columns(list(arms.values()))
    if schema and risks:
        schema = schema.only([name for name in schema.columns if name not in risks], schema.kind)
        columns = list(schema.columns) if schema.modality.columns_predict else None
    if not given or any(table is not False for name, table in tables.items() if name not in given):
        if columns == []:
            cause = "A column of risks is no predictor of another arm, and there is no other column."
            findings.add("data.columns", cause, "Declare the predictors too.")
            schema = None
        arms |= _trained_arms(document, tables, given, schema, columns, evaluation, dp, findings)
    for one, other in clashes(tables):
        findings.add(f"methods.{other}", f'This is the same name as "{one}".', "Rename one.")
    return {name: arms[name] for name in tables if name in arms}


def is_given(name: str, table: object) -> bool:
    """Whether this entry of [methods] tests a model that exists."""
    kind = METHODS.get(str(table.get("type", name))) if isinstance(table, dict) else None
    return kind is not None and kind.is_given


def _given_arms(
    tables: Table, schema: Schema | None, evaluation: Evaluation, dp: DifferentialPrivacy | None, findings: Findings
) -> dict[str, Arm]:
    arms = {}
    for name, table in tables.items():
        method = resolve_method(name, table, findings)
        for part in (part for part in _PARTS if part in table):
            findings.add(f"methods.{name}.{part}", "A given model brings its own.", "Remove it.")
        if method and method.trains and dp:
            findings.add_all([uncovered(f"methods.{name}.update", "An update is fitted from exact sums")])
        if (
            method
            and schema
            and findings.sound("data")
            and (arm := given_arm(name, method, schema, evaluation, findings))
        ):
            arms[name] = arm
    return arms


def _trained_arms(
    document: Table,
    tables: Table,
    others: list[str],
    schema: Schema | None,
    columns: list[str] | None,
    evaluation: Evaluation,
    dp: DifferentialPrivacy | None,
    findings: Findings,
) -> dict[str, Arm]:
    """Returns the arms that train a model on these `columns`, which is all but the `others`."""
    model = _model(findings.table("model", document.get("model", {})), "model", None, findings)
    preprocess = findings.settle(Preprocess, "preprocess", document.get("preprocess", {})) or Preprocess()
    training = findings.settle(Training, "training", document.get("training", {})) or Training()
    _check_training(training, "training", schema, evaluation, findings)

    if not 0 < len(tables) <= MAX_ARMS and findings.sound("methods"):
        remedy = "List them under [methods], such as fedavg = {}."
        findings.add("methods", f"A study needs 1 to {MAX_ARMS} arms.", remedy)

    arms, data = {}, schema.modality if schema else MODALITIES[(model or Model).takes]
    pins = named_networks(document, findings)
    parts = (table.get("preprocess") for table in (document, *tables.values()) if isinstance(table, dict))
    written = {key for table in parts if isinstance(table, dict) for key in table}
    for name, given in tables.items():
        if given is False or name in others:
            continue
        key = f"methods.{name}"
        table = findings.table(key, given)
        own = {part: findings.table(f"{key}.{part}", table.get(part, {})) for part in _PARTS}
        method = resolve_method(name, table, findings)
        arm_model = _model(own["model"], f"{key}.model", model, findings) if model or "type" in own["model"] else None
        arm_training = _over(training, own["training"], f"{key}.training", findings)
        arm_preprocess = _over(preprocess, own["preprocess"], f"{key}.preprocess", findings)
        if own["training"] and findings.sound("training"):
            _check_training(arm_training, f"{key}.training", schema, evaluation, findings)
        if method and arm_model and _suits(method, arm_model, schema, key, findings):
            inputs, misfits = Shown(data, _given(arm_preprocess), written), []
            if schema and findings.sound("data.kind"):
                misfits = list(inputs.problems(arm_model, schema)) or list(model_problems(arm_model, inputs.fed))
            arm_model, allowed = method.fixed_model or arm_model, inputs.allowed
            inputs = inputs.without_model() if method.fixed_model else inputs
            declared = bool(dp and (arm_model.trains_in_rounds or method.fixed_model))
            arms[name] = arm = Arm(
                name=name,
                method=method,
                model=arm_model,
                training=arm_model.trained_by(arm_training),
                preprocess=inputs.settings(arm_model.usual_preprocess(), declared, pins),
                threshold=evaluation.threshold,
                dp=None if method.fixed_model else dp,
                columns=list(schema.columns) if schema and data.image and inputs.columns else columns,
            )
            for problem in (*method.recipe_problems(arm), *arm_model.problems(arm.preprocess, [])):
                if findings.sound(problem.where, f"{key}.{problem.where}"):
                    findings.add_all([problem], key)
            if schema and findings.sound("data.kind") and not misfits:
                misfits = list(arm_problems(arm, arm_preprocess, data, allowed))
                misfits += outcome_problems(arm, schema.outcome) if findings.sound("data.outcome") else []
                misfits += probe_problems(arm, schema, list(tables))
            for problem in misfits or (*(dp_problems(arm, schema) if dp else ()), *declared_problems(arm, schema)):
                where = _written_at(problem.where, key, own)
                if findings.sound(where):
                    findings.add(where, problem.cause, problem.remedy)
    if tables and all(given is False for given in tables.values()):
        findings.add("methods", "Every arm is switched off.", "Keep at least one.")
    _check_task_names(arms.values(), findings)
    validates = _validates(schema, evaluation) or schema is None
    return {name: _with_base(arm, arms, evaluation, validates, findings) for name, arm in arms.items()}


def _validates(schema: Schema | None, evaluation: Evaluation) -> bool:
    return bool(evaluation.validation or evaluation.folds > 1 or (schema and schema.split))


def _written_at(setting: str, arm: str, own: dict[str, Table]) -> str:
    """Returns the key to mend: the arm's own if it sets one, and otherwise that of the table which all arms share."""
    table, _, name = setting.partition(".")
    if table in own:
        return f"{arm}.{setting}" if (name in own[table] if name else own[table]) else setting
    return setting if name else f"{arm}.{setting}"


def _given(settings: Settings) -> Table:
    return settings.model_dump(exclude_unset=True)


def _over(base: S, changes: Table, key: str, findings: Findings) -> S:
    return findings.settle(type(base), key, _given(base) | changes) or base


def _model(table: Table, key: str, base: Model | None, findings: Findings) -> Model | None:
    """Returns `base` with the table's changes. A table that changes the type starts from that type's defaults."""
    if base and table.get("type", base.type) == base.type:
        return _over(base, table, key, findings)
    if "type" not in table:
        if findings.sound(f"{key}.type"):
            findings.add(f"{key}.type", "This key is required.", f'Add type = "{next(iter(MODELS))}" to [{key}].')
        return None
    kind = _kind("model", table["type"], MODELS, model_kind, f"{key}.type", findings)
    return findings.settle(kind, key, table) if kind else None


def resolve_method(name: str, table: Table, findings: Findings) -> Method | None:
    """Returns the method of the arm with this name and table, or None if it is unknown."""
    named, key = table.get("type", name), f"methods.{name}"
    if not name.strip():
        findings.add(key, "An arm has no name.", "Give it one.")
    kind = _kind("method", named, METHODS, method_kind, f"{key}.type" if "type" in table else key, findings)
    own = {name: value for name, value in table.items() if name not in _PARTS} | {"type": named}
    return findings.settle(kind, key, own, beside=_PARTS) if kind else None


def _kind(
    what: plugins.Kind, name: Any, built_in: Iterable[str], load: Callable[[str], type[S]], key: str, findings: Findings
) -> type[S] | None:
    """Returns the class of a model or method, or reports why there is none."""
    known = list(built_in)
    if name in known or name in (known := known + plugins.names(what)):
        with findings.catching(key):
            return load(name)
    else:
        install = "" if nearest(str(name), known) else " Or install the plug-in that adds it."
        findings.add(key, f"{shown(name)} is not a {what}.", suggest(str(name), known) + install)
    return None


def _check_task_names(arms: Iterable[Arm], findings: Findings) -> None:
    """A message names its task, so two plug-ins' tasks of one name could not be told apart."""
    first: dict[str, type] = {}
    for arm in arms:
        for task in (task for task in arm.method.tasks if first.setdefault(task.__name__, task) is not task):
            cause = f"Another method of this study also has a task called {task.__name__}."
            findings.add(f"methods.{arm.name}", cause, "Run the two in separate studies, and tell their authors.")


def _suits(method: Method, model: Model, schema: Schema | None, key: str, findings: Findings) -> bool:
    if not isinstance(model, method.needs):
        methods = [name for name, kind in METHODS.items() if isinstance(model, kind.needs)]
        outcome = schema.outcome.kind if schema else "class"
        alike = {
            name: kind for name, kind in USUAL_MODELS.items() if kind.takes == model.takes and outcome in kind.outcomes
        }
        models = [name for name, kind in alike.items() if issubclass(kind, method.needs)]
        remedy = f"Use the method {listing(methods, most=20, last='or')}"
        remedy += f", or the model {listing(models, last='or')}." if models else "."
        findings.add(key, f"{method.type} cannot train a model of type {model.type}.", remedy)
    return isinstance(model, method.needs)


def _check_training(
    training: Training, key: str, schema: Schema | None, evaluation: Evaluation, findings: Findings
) -> None:
    for name in ("keep_best", "keep_best_local"):
        if (metric := getattr(training, name)) is not None and findings.sound(f"{key}.{name}"):
            findings.choose(f"{key}.{name}", metric, directed_metrics(schema), "a metric to choose a model by")
    if schema is None:
        return
    for name in training.balance.match if training.balance and findings.sound("data.columns") else []:
        findings.choose(f"{key}.balance.match", name, schema.columns, "a column of [data.columns]")
    watcher = next((name for name in ("keep_best", "patience", "keep_best_local") if getattr(training, name)), None)
    splitting = "evaluation.validation", "evaluation.folds", "data.split"
    if watcher and not _validates(schema, evaluation) and findings.sound(f"{key}.{watcher}", *splitting):
        cause = "This needs validation rows, and the study has none."
        findings.add(f"{key}.{watcher}", cause, "Set evaluation.validation = 0.15, or remove it.")
    if training.focal_alpha and not schema.outcome.has_threshold:
        cause = "This weighs the positive one of two classes."
        findings.add(f"{key}.focal_alpha", cause, "Use class_weights = true instead.")


def _with_base(arm: Arm, arms: dict[str, Arm], evaluation: Evaluation, validates: bool, findings: Findings) -> Arm:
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
    methods = {name: one for name, one in methods.items() if not one.personalises}
    what = "fedavg or one of its kin, as an arm or a method"
    if not findings.sound(f"methods.{named}") or not findings.choose(f"{key}.base", named, methods, what):
        return arm
    base = arm.model_copy(update={"name": f"base of {arm.name}", "method": methods[named]})
    if base.name in arms:
        findings.add(f"methods.{base.name}", f"The arm {arm.name} needs this name.", "Rename the arm.")
    findings.add_all(base.method.recipe_problems(base), key)
    same = named in arms and arms[named].recipe_digest() == arm.recipe_digest()
    return arm.model_copy(update={"base": arms[named] if same else base})
