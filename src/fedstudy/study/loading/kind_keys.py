"""Refuses keys and values that are for another kind of data or outcome than the study has."""

from collections.abc import Iterable, Iterator, Sequence

from fedstudy.codes import code
from fedstudy.data.modalities import PICTURES, TABLES, Modality
from fedstudy.data.schema import Schema
from fedstudy.evaluation.evaluation_settings import Explain
from fedstudy.methods.method import Arm
from fedstudy.models.model import Model
from fedstudy.outcomes.outcome import Outcome
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.problems import Problem, listing
from fedstudy.study.catalogue import USUAL_MODELS
from fedstudy.study.study import Origin


def _not_for(key: str, data: Modality, remedy: str = "Remove it.", what: str = "This") -> Problem:
    return Problem(key, f'{what} is not for {data.title} (data.kind = "{data.kind}").', remedy)


def _choices(names: Sequence[str]) -> str:
    return "Use " + listing([f'"{name}"' for name in names], last="or") + "." if names else "Remove it."


def model_problems(model: Model, data: Modality) -> Iterator[Problem]:
    if model.takes != data.kind:
        remedy = _choices([name for name, other in USUAL_MODELS.items() if other.takes == data.kind])
        embed = "set preprocess.embedding, " * (model.takes == TABLES.kind)
        yield _not_for("model.type", data, f'{remedy[:-1]}, {embed}or set data.kind = "{model.takes}".', model.type)


def arm_problems(arm: Arm, given: Preprocess, data: Modality, allowed: Sequence[str]) -> Iterator[Problem]:
    """Yields problems by keys that are relative to the arm. `given` is its [preprocess] without the defaults."""
    settings, training = arm.preprocess, arm.training
    for key in sorted(given.model_fields_set - set(allowed)):
        if getattr(given, key) is not None:
            yield _not_for(f"preprocess.{key}", data, f"Remove it. Their keys are {listing(allowed, most=20)}.")
    if settings.shows_image and (fault := data.size_fault(settings.size)):
        yield Problem("preprocess.size", *fault)
    if data.normalisations and settings.shows_image and settings.normalise not in data.normalisations:
        yield _not_for("preprocess.normalise", data, _choices(data.normalisations), f'"{settings.normalise}"')
    if training.augment and training.augment.preset not in data.augmentations:
        yield _not_for("training.augment", data, _choices(data.augmentations), f'"{training.augment.preset}"')
    elif training.augments and arm.model.trains_in_rounds and (settings.embedding or not settings.shows_image):
        cause = "Each image is embedded once, as it is." if settings.embedding else "This arm is shown no image."
        remedy = "Give this arm training = { augment = false }. An embedding of pictures has preprocess.copies."
        yield Problem("training.augment", cause, remedy)
    if training.balance and training.balance.method == "smote" and settings.shows_image:
        yield _not_for("training.balance", data, "Use downsampling, or class_weights = true.", "SMOTE")


def variant_problems(origin: Origin, explain: Explain, arms: Iterable[Arm]) -> Iterator[Problem]:
    data, has_columns = origin.data.modality, any(arm.weighs_columns for arm in arms)
    possible = list(dict.fromkeys(data.explanations + TABLES.explanations * has_columns))
    for method in explain.methods:
        if method not in possible and method in TABLES.explanations and origin.data.columns:
            cause = f'"{method}" is not for these arms, since none is shown the columns in one row of numbers.'
            yield Problem("explain.methods", cause, _choices(possible))
        elif method not in possible:
            yield _not_for("explain.methods", data, _choices(possible), f'"{method}"')
    yield from _bag_problems(origin.data)
    for key in data.unused_keys:
        if getattr(origin.simulate, key, None):
            yield _not_for(f"simulate.{key}", data)


def _bag_problems(schema: Schema) -> Iterator[Problem]:
    data, column = schema.modality, code(schema.pool_column or "")
    if schema.slides and data is not PICTURES:
        yield _not_for("data.slides", data, f'Remove it, or set data.kind = "{PICTURES.kind}".')
    if schema.pool and not data.image:
        yield _not_for("data.pool", data)
    elif schema.slides and column == "slide":
        yield Problem("data.pool", "A whole slide is one record already.", 'Remove it, or pool by "patient".')
    elif column in map(code, [*schema.outcome_columns.values(), *data.file_columns, *filter(None, [schema.split])]):
        remedy = 'Use "patient", or a column that names each slide, lesion or visit.'
        yield Problem("data.pool", f'The column "{schema.pool}" has another use.', remedy)


def outcome_problems(arm: Arm, outcome: Outcome) -> Iterator[Problem]:
    """Yields, by keys that are relative to the arm, the settings that are for another outcome than the study has."""
    model, named = arm.model, f'data.outcome = "{outcome.kind}"'
    if outcome.kind not in model.outcomes:
        able = [
            name
            for name, other in USUAL_MODELS.items()
            if outcome.kind in other.outcomes and other.takes == model.takes
        ]
        yield Problem("model.type", f"{model.type} cannot learn this outcome ({named}).", _choices(able))
    if outcome.kind != "class":
        yield from arm.training.class_problems(named)
    if outcome.kind != "class" and arm.training.balance:
        yield Problem("training.balance", f"Balancing is for classes, and not for {named}.", "Remove it.")
    if outcome.kind not in ("class", "ordinal") and arm.preprocess.encode == "target":
        yield Problem("preprocess.encode", f"Target codes are shares of classes, and not for {named}.", 'Use "onehot".')
