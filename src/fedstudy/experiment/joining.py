"""What is saved beside an ensemble so that a site can join it later, and whether a study may extend it."""

import hashlib
import json
from pathlib import Path

from fedstudy.data.codes import code
from fedstudy.data.splits import Trial
from fedstudy.experiment.saved_model import WEIGHTS, load_model
from fedstudy.experiment.survey import Survey
from fedstudy.federation.wire import Message, WireError, decode, encode
from fedstudy.files import write_whole
from fedstudy.methods.ensemble import Ensemble
from fedstudy.methods.method import Arm, Earlier, Fitted
from fedstudy.models.model import Predictor
from fedstudy.problems import Problem, StudyError, listing

_BASE = "base.safetensors"


class _Origin(Message):
    base: Predictor
    fingerprints: dict[str, str]  # of each copy's site, in the order of the copies
    splits: str
    recipe: str


def _splits(survey: Survey, trial: Trial) -> str:
    """Equal where a site with the same data has the same training rows."""
    variant = survey.variant
    about = [variant.origin.seed, variant.schema.digest(), variant.evaluation.tested, variant.evaluation.validation]
    return hashlib.sha256(json.dumps([*about, variant.evaluation.folds, trial]).encode()).hexdigest()


def _recipe(arm: Arm) -> str:
    return f"{arm.model.digest()} {arm.preprocess.digest()}"


def save_origin(folder: Path, survey: Survey, arm: Arm, fitted: Fitted, trial: Trial) -> None:
    assert fitted.base and fitted.tally and isinstance(arm.method, Ensemble)
    known = _origin(Path(arm.method.extends)).fingerprints if arm.method.extends else {}
    fingerprints = {site: known.get(site) or survey.sites[site].fingerprint for site in fitted.tally.copies}
    origin = _Origin(
        base=fitted.base.of_trials(slice(1)),
        fingerprints=fingerprints,
        splits=_splits(survey, trial),
        recipe=_recipe(arm),
    )
    write_whole(folder / _BASE, encode(origin))


def _origin(folder: Path) -> _Origin:
    return decode((folder / _BASE).read_bytes(), [_Origin])


def earlier_files(arm: Arm) -> list[Path]:
    extends = isinstance(arm.method, Ensemble) and arm.method.extends
    return [Path(extends) / name for name in (_BASE, WEIGHTS)] if extends else []


def earlier(survey: Survey, arm: Arm) -> Earlier | None:
    """Raises StudyError unless every row that it was trained on is a training row here too, or absent."""
    if not (isinstance(arm.method, Ensemble) and arm.method.extends):
        return None
    folder = Path(arm.method.extends)

    def refuse(cause: str, remedy: str) -> StudyError:
        return StudyError(Problem(f"methods.{arm.name}.extends", cause, remedy))

    try:
        origin = _origin(folder)
    except (OSError, WireError):
        raise refuse(f"{folder} holds no ensemble.", "Name a folder such as results/models/main/ensemble.") from None
    if origin.recipe != _recipe(arm):
        raise refuse("That ensemble has another [model] or [preprocess].", "Use the earlier study's.")
    if origin.splits != _splits(survey, survey.variant.evaluation.trials()[0]):
        cause = "That ensemble was trained on another split, so its training rows could be tested on here."
        raise refuse(
            cause, "Keep the earlier study's seed, [data], test and validation. It needs no folds or final fit."
        )
    before = {code(site): fingerprint for site, fingerprint in origin.fingerprints.items()}
    moved = [
        name
        for name, site in survey.sites.items()
        if (code(name) in before or site.fingerprint in before.values())
        and (before.get(code(name)) != site.fingerprint or name not in survey.training)
    ]
    if moved:
        cause = f"At {listing(moved)}, the data, salt, name or role has changed, so training rows could be tested on."
        raise refuse(cause, "Keep those as they were. A real site needs its earlier salt in its source file.")
    return Earlier(origin.base, dict(zip(origin.fingerprints, load_model(folder).predictor.copies, strict=True)))
