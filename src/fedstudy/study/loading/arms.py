"""Resolves and cross-checks [methods], each arm over [model], [training] and [preprocess]."""

from fedstudy.data.schema import Schema, directed_metrics
from fedstudy.evaluation.evaluation_settings import Evaluation
from fedstudy.methods.method import Arm, Method
from fedstudy.models.model import Model
from fedstudy.models.neural.network import Network
from fedstudy.models.training import Training
from fedstudy.preprocess.step import Preprocess
from fedstudy.privacy.budget import DifferentialPrivacy
from fedstudy.problems import listing
from fedstudy.settings import Settings
from fedstudy.study.catalogue import METHODS, MODELS
from fedstudy.study.loading.ensembles import with_base
from fedstudy.study.loading.findings import Findings, S, Table
from fedstudy.study.loading.kind_keys import arm_problems, model_problems, with_defaults
from fedstudy.study.loading.origin import clashes
from fedstudy.study.privacy_settings import DECLARED, declared_problems, dp_problems

MAX_ARMS = 100


def resolve_arms(
    document: Table, schema: Schema | None, evaluation: Evaluation, dp: DifferentialPrivacy | None, findings: Findings
) -> dict[str, Arm]:
    """Only the arms whose method and model are known."""
    model = _model(findings.table("model", document.get("model", {})), "model", None, findings)
    preprocess = findings.settle(Preprocess, "preprocess", document.get("preprocess", {})) or Preprocess()
    training = findings.settle(Training, "training", document.get("training", {})) or Training()
    _check_training(training, "training", schema, evaluation, findings)

    tables = findings.table("methods", document.get("methods", {}))
    if not 0 < len(tables) <= MAX_ARMS and findings.sound("methods"):
        findings.add(
            "methods",
            f"A study needs 1 to {MAX_ARMS} arms.",
            "List them under [methods], such as fedavg = {}.",
        )
    for one, other in clashes(tables):
        findings.add(f"methods.{other}", f'This is the same name as "{one}".', "Rename one.")

    arms, kind = {}, schema.kind if schema else model.takes if model else "table"
    for name, given in tables.items():
        if given is False:
            continue
        key = f"methods.{name}"
        table = dict(findings.table(key, given))
        own = {
            part: findings.table(f"{key}.{part}", table.pop(part, {})) for part in ("model", "training", "preprocess")
        }
        method = _method(name, table, findings)
        arm_model = _model(own["model"], f"{key}.model", model, findings) if model or "type" in own["model"] else None
        arm_training = _over(training, own["training"], f"{key}.training", findings)
        arm_preprocess = _over(preprocess, own["preprocess"], f"{key}.preprocess", findings)
        if own["training"] and findings.sound("training"):
            _check_training(arm_training, f"{key}.training", schema, evaluation, findings)
        if method and arm_model and _suits(method, arm_model, key, findings):
            misfits = list(model_problems(arm_model, kind)) if schema and findings.sound("data.kind") else []
            arm_model = method.fixed_model or arm_model
            declared = dp and kind == "table" and (isinstance(arm_model, Network) or method.fixed_model)
            usual = arm_model.usual_preprocess() | (DECLARED if declared else {})
            arms[name] = arm = Arm(
                name=name,
                method=method,
                model=arm_model,
                training=arm_model.trained_by(arm_training),
                preprocess=Preprocess.model_validate(usual | with_defaults(_given(arm_preprocess), kind)),
                threshold=evaluation.threshold,
                dp=None if method.fixed_model else dp,
            )
            for problem in (*method.training_problems(arm.training), *arm_model.problems(arm.preprocess, [])):
                if findings.sound(problem.where, f"{key}.{problem.where}"):
                    findings.add(f"{key}.{problem.where}", problem.cause, problem.remedy)
            if schema and findings.sound("data.kind") and not misfits:
                misfits = list(arm_problems(arm, arm_preprocess, kind))
            for problem in misfits or (*(dp_problems(arm, schema) if dp else ()), *declared_problems(arm, schema)):
                where = _written_at(problem.where, key, own)
                if findings.sound(where):
                    findings.add(where, problem.cause, problem.remedy)
    if tables and all(given is False for given in tables.values()):
        findings.add("methods", "Every arm is switched off.", "Keep at least one.")
    validates = _validates(schema, evaluation) or schema is None
    return {name: with_base(arm, arms, evaluation, validates, findings) for name, arm in arms.items()}


def _validates(schema: Schema | None, evaluation: Evaluation) -> bool:
    return bool(evaluation.validation or evaluation.folds > 1 or (schema and schema.split))


def _written_at(setting: str, arm: str, own: dict[str, Table]) -> str:
    """The key to mend: the arm's, or that of the table which all arms share."""
    table, _, name = setting.partition(".")
    if table in own:
        return f"{arm}.{setting}" if (name in own[table] if name else own[table]) else setting
    return setting if name else f"{arm}.{setting}"


def _given(settings: Settings) -> Table:
    return settings.model_dump(exclude_unset=True)


def _over(base: S, changes: Table, key: str, findings: Findings) -> S:
    return findings.settle(type(base), key, _given(base) | changes) or base


def _model(table: Table, key: str, base: Model | None, findings: Findings) -> Model | None:
    """An arm that changes the type starts from that type's defaults."""
    if base and table.get("type", base.type) == base.type:
        return _over(base, table, key, findings)
    if "type" not in table:
        if findings.sound(f"{key}.type"):
            findings.add(f"{key}.type", "This key is required.", f'Add type = "{next(iter(MODELS))}" to [{key}].')
        return None
    known = findings.choose(f"{key}.type", table["type"], MODELS, "a model")
    return findings.settle(MODELS[table["type"]], key, table) if known else None


def _method(name: str, table: Table, findings: Findings) -> Method | None:
    kind, key = table.get("type", name), f"methods.{name}"
    if not name.strip():
        findings.add(key, "An arm has no name.", "Give it one.")
    if findings.choose(f"{key}.type" if "type" in table else key, kind, METHODS, "a method"):
        return findings.settle(METHODS[kind], key, table | {"type": kind}, beside=["model", "training", "preprocess"])
    return None


def _suits(method: Method, model: Model, key: str, findings: Findings) -> bool:
    if not isinstance(model, method.needs):
        methods = [name for name, kind in METHODS.items() if isinstance(model, kind.needs)]
        models = [name for name, kind in MODELS.items() if issubclass(kind, method.needs) and kind.takes == model.takes]
        remedy = f"Use the method {listing(methods, most=20, last='or')}"
        remedy += f", or the model {listing(models, last='or')}." if models else "."
        findings.add(key, f"{method.type} cannot train a model of type {model.type}.", remedy)
    return isinstance(model, method.needs)


def _check_training(
    training: Training, key: str, schema: Schema | None, evaluation: Evaluation, findings: Findings
) -> None:
    for name in ("keep_best", "keep_best_local"):
        if getattr(training, name) is not None:
            findings.choose(
                f"{key}.{name}", getattr(training, name), directed_metrics(schema), "a metric to choose a model by"
            )
    if schema is None:
        return
    for name in training.balance.match if training.balance and findings.sound("data.columns") else []:
        findings.choose(f"{key}.balance.match", name, schema.columns, "a column of [data.columns]")
    watchers = [name for name in ("keep_best", "patience", "keep_best_local") if getattr(training, name)]
    watcher = f"{key}.{next(iter(watchers), '')}"
    if (
        watchers
        and not _validates(schema, evaluation)
        and findings.sound(watcher, "evaluation.validation", "evaluation.folds", "data.split")
    ):
        findings.add(
            watcher,
            "This needs validation rows, and the study has none.",
            "Set evaluation.validation = 0.15, or remove it.",
        )
    if training.focal_alpha and not schema.outcome.has_threshold:
        findings.add(
            f"{key}.focal_alpha",
            "This weighs the positive one of two classes.",
            "Use class_weights = true instead.",
        )
