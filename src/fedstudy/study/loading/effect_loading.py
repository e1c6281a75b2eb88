"""Resolves and checks [effect]."""

from fedstudy.data.schema import Schema
from fedstudy.effect.effect_keys import EFFECT, EffectKeys
from fedstudy.effect.weighting import effect_arm
from fedstudy.evaluation.evaluation_settings import Evaluation
from fedstudy.methods.method import Arm
from fedstudy.preprocess.preprocess_settings import uncovered
from fedstudy.study.loading.findings import Findings, Table
from fedstudy.study.privacy_settings import Privacy

_FOR_ARMS = "model", "training", "preprocess", "explain", "select"
_EVALUATION_KEYS = "horizons", "test_sites"  # those that an effect uses
_MOST_PARAMETERS = 1_000


def has_effect(document: Table) -> bool:
    return document.get(EFFECT, False) is not False


def has_only_effect(document: Table) -> bool:
    """Whether the study estimates an effect and trains no model."""
    methods = document.get("methods") or {}
    return has_effect(document) and isinstance(methods, dict) and all(table is False for table in methods.values())


def without_splits(evaluation: Evaluation) -> Evaluation:
    """Returns [evaluation] for a study that trains no model, and so sets no patient aside."""
    return Evaluation(test=0, **{key: getattr(evaluation, key) for key in _EVALUATION_KEYS})


def resolve_effect(document: Table, schema: Schema | None, privacy: Privacy, findings: Findings) -> Arm | None:
    """Returns the effect's arm, or None if the study has none or its keys are wrong."""
    if not has_effect(document):
        return None
    methods = document.get("methods")
    if isinstance(methods, dict) and methods.get(EFFECT, False) is not False:
        findings.add(f"methods.{EFFECT}", "[effect] needs this name.", "Rename the arm.")
    if has_only_effect(document) and "methods" not in document:
        splitting = [
            key for key in findings.table("evaluation", document.get("evaluation", {})) if key not in _EVALUATION_KEYS
        ]
        for key in [*filter(document.get, _FOR_ARMS), *(f"evaluation.{key}" for key in splitting)]:
            findings.add(key, "This is for the arms of [methods], and [effect] does not use it.", "Remove it.")
    if has_only_effect(document) and schema and not schema.modality.columns_predict:
        cause = "An effect rests on the columns alone, and without an arm nothing would look at the images."
        findings.add("data.kind", cause, "Add [methods], or read the manifest as a table.")
    if privacy.dp:
        findings.add_all([uncovered(EFFECT, "An effect is estimated from exact sums")])
    keys = findings.settle(EffectKeys, EFFECT, document[EFFECT])
    if not (keys and schema and findings.sound("data.columns")):
        return None
    findings.add_all((one for one in keys.effect_problems(schema) if findings.sound(f"{EFFECT}.{one.where}")), EFFECT)
    if not findings.sound(EFFECT):
        return None
    arm = effect_arm(keys.completed(schema))
    if (count := arm.pipeline(schema).moments) > _MOST_PARAMETERS:
        cause = f"The propensity model would have {count:,} coefficients, and the limit is {_MOST_PARAMETERS:,}."
        findings.add(f"{EFFECT}.confounders", cause, "List fewer.")
    return arm
