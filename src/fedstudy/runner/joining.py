"""Saves an ensemble's origin, and decides whether a study may extend it."""

import hashlib
import json
from pathlib import Path

from pydantic_core import to_json

from fedstudy.codes import code
from fedstudy.data.cohort.splits import Trial
from fedstudy.federation.wire import WireError, encode
from fedstudy.files import write_whole
from fedstudy.methods.method import Arm, Earlier, Fitted
from fedstudy.predict.model_folder import BASE, Origin, class_shares, read_files, read_origin
from fedstudy.predict.model_upgrades import scrubbed
from fedstudy.preprocess.fitted import StrataCounts
from fedstudy.problems import Problem, StudyError, listing
from fedstudy.results.site_summary import SiteSummary

_FIRST_KEYS = "kind", "label", "classes", "patient", "split", "max_missing", "drop_duplicates", "columns"


def _splits(summary: SiteSummary, trial: Trial) -> str:
    """Returns a digest that is equal wherever a site with the same data has the same training rows."""
    variant, schema = summary.variant, summary.variant.schema
    # Saved ensembles hold this digest, so a key that is newer than they are counts only where it is set.
    written = schema.model_dump(exclude={"columns": {"__all__": {"label", "labels"}}})
    data = {key: written[key] for key in _FIRST_KEYS}
    data |= schema.model_dump(exclude_defaults=True, exclude={*_FIRST_KEYS, "outcome_label", "class_labels"})
    evaluation, digest = variant.evaluation, hashlib.sha256(to_json(data)).hexdigest()
    about = [variant.origin.seed, digest, evaluation.tested, evaluation.validation, evaluation.folds, trial]
    return hashlib.sha256(json.dumps(about).encode()).hexdigest()


def save_origin(folder: Path, summary: SiteSummary, arm: Arm, fitted: Fitted, trial: Trial) -> None:
    assert fitted.base and fitted.tally
    known = read_origin(arm.method.earlier_folder).fingerprints if arm.method.earlier_folder else {}
    fingerprints = {site: known.get(site) or summary.sites[site].fingerprint for site in fitted.tally.copies}
    origin = Origin(
        # Its weights stay whole, since a site that joins trains on from them.
        base=fitted.base.of_trials(slice(1)).reduced(arm.pipeline(summary.variant.schema), dict),
        class_shares=class_shares(StrataCounts.of(fitted.base.preprocessing).strata),
        fingerprints=fingerprints,
        splits=_splits(summary, trial),
    )
    write_whole(folder / BASE, encode(origin))


def earlier(summary: SiteSummary, arm: Arm) -> Earlier | None:
    """Returns the saved ensemble that this arm extends, if any.

    Raises StudyError unless every row that it was trained on is a training row here too, or absent.
    """
    if (folder := arm.method.earlier_folder) is None:
        return None

    def refuse(cause: str, remedy: str) -> StudyError:
        return StudyError(Problem(f"methods.{arm.name}.extends", cause, remedy))

    try:
        origin = read_origin(folder)
    except (OSError, WireError):
        raise refuse(f"{folder} holds no ensemble.", "Name a folder such as results/models/main/ensemble.") from None
    card, model, predictor = read_files(folder)
    if (model.digest(), card.preprocess.digest()) != (arm.model.digest(), arm.preprocess.digest()):
        raise refuse("That ensemble has another [model] or [preprocess].", "Use the earlier study's.")
    if origin.splits != _splits(summary, summary.variant.evaluation.trials()[0]):
        cause = "That ensemble was trained on another split, so its training rows could be tested on here."
        remedy = "Keep the earlier study's seed, [data], test and validation. It needs no folds or final fit."
        raise refuse(cause, remedy)
    before = {code(site): fingerprint for site, fingerprint in origin.fingerprints.items()}
    moved = [
        name
        for name, site in summary.sites.items()
        if (code(name) in before or site.fingerprint in before.values())
        and (before.get(code(name)) != site.fingerprint or name not in summary.training)
    ]
    if moved:
        cause = f"At {listing(moved)}, the data, salt, name or role has changed, so training rows could be tested on."
        raise refuse(cause, "Keep those as they were. A real site needs its earlier salt in its source file.")
    shares = StrataCounts(origin.class_shares, origin.class_shares).arrays()
    base = origin.base.model_copy(update={"preprocessing": origin.base.preprocessing | shares})
    return Earlier(base, dict(zip(origin.fingerprints, scrubbed(card.pipeline, model, predictor).copies, strict=True)))
