"""Keys that belong to one kind of data: tables, pictures or scans."""

from collections.abc import Iterator

from fedstudy.data.schema import Kind
from fedstudy.evaluation.evaluation_settings import EXPLANATIONS, Explain
from fedstudy.methods.method import Arm
from fedstudy.models.model import Model
from fedstudy.preprocess.images.augment import PRESETS
from fedstudy.preprocess.preprocess_settings import IMAGING, TABLE_KEYS, Preprocess
from fedstudy.problems import Problem, listing
from fedstudy.study.catalogue import MODELS
from fedstudy.study.loading.findings import Findings, Table
from fedstudy.study.study import Origin

_NOUNS: dict[Kind, str] = {"table": "tables", "image": "2D images", "volume": "3D scans"}
_NORMALISING = {"image": ("network", "macenko", "standard", "none"), "volume": ("standard", "none")}


def _not_for(key: str, kind: Kind, remedy: str = "Remove it.", what: str = "This") -> Problem:
    return Problem(key, f'{what} is not for {_NOUNS[kind]} (data.kind = "{kind}").', remedy)


def _choices(names: tuple[str, ...] | list[str]) -> str:
    return "Use " + listing([f'"{name}"' for name in names], last="or") + "." if names else "Remove it."


def model_problems(model: Model, kind: Kind) -> Iterator[Problem]:
    if model.takes != kind:
        remedy = _choices([name for name, other in MODELS.items() if other.takes == kind])
        yield _not_for("model.type", kind, f'{remedy[:-1]}, or set data.kind = "{model.takes}".', model.type)


def with_defaults(given: Table, kind: Kind) -> Table:
    """Of [preprocess]. One number for a scan's size is a cube's side."""
    settings = IMAGING.get(kind, {}) | {key: value for key, value in given.items() if value is not None}
    if kind == "volume" and isinstance(settings["size"], int):
        settings["size"] = [settings["size"]] * 3
    return settings


def arm_problems(arm: Arm, given: Preprocess, kind: Kind) -> Iterator[Problem]:
    """Keys are relative to the arm."""
    own, settings, training = IMAGING.get(kind, TABLE_KEYS), arm.preprocess, arm.training
    for key in sorted(given.model_fields_set - set(own)):
        if getattr(given, key) is not None:
            yield _not_for(f"preprocess.{key}", kind, f"Remove it. Their keys are {listing(list(own))}.")
    if kind == "image" and not isinstance(settings.size, int):
        yield Problem("preprocess.size", "Pictures are resized to a square.", "Give its side, such as 224.")
    if kind == "volume" and isinstance(settings.size, list) and len(settings.size) != 3:
        yield Problem("preprocess.size", "A scan has three sides.", 'Give [x, y, z] in voxels, or "largest".')
    if kind != "table" and settings.normalise not in _NORMALISING[kind]:
        yield _not_for("preprocess.normalise", kind, _choices(_NORMALISING[kind]), f'"{settings.normalise}"')
    if training.augment and training.augment.preset not in PRESETS[kind]:
        yield _not_for("training.augment", kind, _choices(PRESETS[kind]), f'"{training.augment.preset}"')
    if kind != "table" and training.balance and training.balance.method == "smote":
        yield _not_for("training.balance", kind, "Use downsampling, or class_weights = true.", "SMOTE")


def check_kind(origin: Origin, explain: Explain, findings: Findings) -> None:
    kind, problems = origin.data.kind, []
    for method in explain.methods:
        if method not in EXPLANATIONS[kind]:
            problems.append(_not_for("explain.methods", kind, _choices(EXPLANATIONS[kind]), f'"{method}"'))
    if kind == "table" and origin.simulate and origin.simulate.histogram_shift:
        problems.append(_not_for("simulate.histogram_shift", kind))
    findings.add_all(problems)
