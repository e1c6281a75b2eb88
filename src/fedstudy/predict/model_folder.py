"""A predictor as a folder: model.json says what it is, and weights.safetensors holds its numbers.

It holds only the arrays that its model and its preprocessing name, so no count or sum is saved by oversight.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from fedstudy.arrays import Array, pick
from fedstudy.data.cohort.splits import FINAL_FIT, Trial
from fedstudy.data.imaging.cache import usual_folder
from fedstudy.data.schema import Schema
from fedstudy.federation.wire import Message, WireError, decode, encode
from fedstudy.files import write_whole
from fedstudy.methods.method import Arm
from fedstudy.models.frozen.packed_network import save_beside
from fedstudy.models.model import Model
from fedstudy.models.predictor import Predictor, Threshold, pipeline_of
from fedstudy.outcomes.classes.class_outcome import ClassOutcome
from fedstudy.outcomes.outcome import Outcome
from fedstudy.plugins import Plugin, require
from fedstudy.predict.digests import Digests, changed, digests_of
from fedstudy.predict.model_upgrades import OldOrigin, class_counts, scrubbed, upgraded
from fedstudy.predict.triage import Spans, spans_of
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.problems import Problem, StudyError, listing
from fedstudy.study.catalogue import plugin_of, saved_model
from fedstudy.study.loading.given_loading import CARD as CARD
from fedstudy.study.study import Variant

FORMAT = 2
WEIGHTS, BASE = "weights.safetensors", "base.safetensors"
ANOTHERS = f"This is damaged, or belongs to another model than the {CARD} beside it."
COPY_AGAIN = "Copy the whole folder again."
_NAME_ONE = "Name a folder such as results/models/main/fedavg."
_SEAL = "own_digest"
_Rows = Literal["every row", "the first trial's training rows", "no row of this study"]


class Card(BaseModel):
    program: Literal["fedstudy"] = "fedstudy"
    format: int = FORMAT
    method: str
    trained_on: _Rows
    sites: list[str] = []  # those that it was trained at, which 0.1.0 did not record
    data: Schema
    horizons: list[float] = []  # the times by which a model of survival gives risks, unless it is asked for others
    preprocess: Preprocess
    model: dict[str, Any]
    plugin: Plugin | None = None  # where the model comes from, unless it is built in
    threshold: Threshold
    threshold_risk: float | None = None  # for people only: the risk from which the second of two classes is predicted
    converted: list[str]  # the columns that some site had to recode, in a way that only it knows
    masks: bool = False  # whether it was trained on scans that were cut to their masks
    spans: Spans = {}  # roughly where most training rows' numbers lay, for a model that scales nothing
    digests: Digests = {}  # those of the files beside it. 0.1.0 wrote none

    @property
    def outcome(self) -> Outcome:
        return self.data.with_horizons(self.horizons).outcome

    @property
    def pipeline(self) -> Pipeline:
        return pipeline_of(self.data, self.preprocess)


class Origin(Message):
    """What base.safetensors holds beside an ensemble, so that a site can join it later."""

    base: Predictor
    class_shares: Array  # [1, class], to one digit: they weigh the classes at a site that joins
    fingerprints: dict[str, str]  # those of each copy's site, in the order of the copies
    splits: str


def save_model(
    folder: Path,
    variant: Variant,
    arm: Arm,
    predictor: Predictor,
    trial: Trial,
    masks: bool,
    sites: Iterable[str],
    cache: Path | None = None,
) -> None:
    """Writes the folder. Any frozen network is taken from this `cache`, or else from the usual one."""
    schema = arm.own_schema(variant.schema)
    bars, outcome = predictor.bars(arm.threshold), schema.outcome
    risk = None
    if isinstance(outcome, ClassOutcome) and outcome.has_threshold:
        risk = round(float(outcome.threshold(bars)[0]), 12)
    rows: _Rows = "every row" if trial == FINAL_FIT else "the first trial's training rows"
    card = Card(
        method=arm.name,
        trained_on=rows if arm.method.trains else "no row of this study",
        data=schema,
        sites=list(sites),
        horizons=list(outcome.measured_at),
        preprocess=arm.preprocess,
        model=arm.model.model_dump(mode="json"),
        plugin=plugin_of(arm.model),
        masks=masks,
        spans=spans_of(arm.pipeline(variant.schema), pick(predictor.preprocessing, 0)),
        threshold=arm.threshold,
        threshold_risk=risk,
        converted=[name for name in schema.columns if name in variant.converted],
    )
    write_whole(folder / WEIGHTS, encode(predictor.for_saving(arm, variant.schema)))
    if pin := arm.preprocess.network:
        save_beside(folder, cache or usual_folder(), pin.sha256)
    write_card(folder, card)


def write_card(folder: Path, card: Card) -> None:
    """Writes model.json. Call it last, since it holds the digests of the other files."""
    digests = digests_of(folder, (path for name in (WEIGHTS, BASE) if (path := folder / name).is_file()))
    fields = card.model_copy(update={"format": FORMAT, "digests": digests}).model_dump(mode="json")
    write_whole(folder / CARD, json.dumps(fields | {_SEAL: _seal(fields)}, indent=1, ensure_ascii=False))


def _seal(fields: dict[str, Any]) -> str:
    """Returns the card's own digest. Levels or columns in another order would give other risks unnoticed."""
    return hashlib.sha256(json.dumps({name: own for name, own in fields.items() if name != _SEAL}).encode()).hexdigest()


def model_files(folder: Path) -> list[Path]:
    """Returns the files of every model under this folder."""
    return [path for name in (CARD, WEIGHTS, BASE) for path in folder.rglob(name) if path.is_file()]


def read_files(folder: Path) -> tuple[Card, Model, Predictor]:
    """Reads and checks a model's folder. The predictor is returned as it was written, in any format."""
    if not (folder / CARD).is_file():
        inside = sorted(str(card.parent) for depth in range(1, 5) for card in folder.glob("*/" * depth + CARD))
        remedy = f"Use one of: {listing(inside, last='or')}." if inside else _NAME_ONE
        raise StudyError(Problem(str(folder), "This is not the folder of one model.", remedy))
    try:
        fields = json.loads((folder / CARD).read_bytes())
        if fields["format"] > FORMAT:
            raise StudyError(Problem(str(folder), "A newer fedstudy saved this model.", "Upgrade fedstudy."))
        if fields["format"] > 1 and fields.get(_SEAL) != _seal(fields):
            raise StudyError(Problem(str(folder / CARD), "This was changed after the model was saved.", COPY_AGAIN))
        card = Card.model_validate(fields)
        require([card.plugin] if card.plugin else [])
        model = saved_model(card.model)
        predictor = decode((folder / WEIGHTS).read_bytes(), [Predictor])
    except (OSError, ValueError, KeyError, TypeError, WireError):
        raise StudyError(Problem(str(folder), "This model's files are damaged or incomplete.", COPY_AGAIN)) from None
    # Only a site that joins an ensemble needs its base.
    present = {name: digest for name, digest in card.digests.items() if (folder / name).exists()}
    if others := changed(folder, present) if card.digests else [WEIGHTS] * (not _fits(card, model, predictor)):
        raise StudyError(*(Problem(str(folder / name), ANOTHERS, COPY_AGAIN) for name in others))
    return card, model, predictor


def _fits(card: Card, model: Model, predictor: Predictor) -> bool:
    """Whether weights suit the card's columns, model and classes, which is all that can be checked with no digest."""
    pipeline, strata = card.pipeline, len(card.data.outcome.strata)
    try:
        predictor = upgraded(pipeline, model, predictor)
        if not card.data.predictors:
            return predictor.shift.shape == (1, strata) and "fill" not in predictor.preprocessing
        inputs = pipeline.apply(pick(predictor.preprocessing, 0), np.zeros((1, len(card.data.columns))))
        return predictor.logits(model, inputs[None].astype(np.float32)).shape == (1, 1, strata)
    except (ValueError, LookupError, TypeError):
        return False


def class_shares(counts: Array) -> Array:
    return np.array([[float(f"{share:.0e}") for share in counts[0] / counts[0].sum()]])


def read_origin(folder: Path) -> Origin:
    """Reads an ensemble's origin. One of format 1 is scrubbed first, since it goes into the next ensemble."""
    kinds: list[type[Origin | OldOrigin]] = [Origin, OldOrigin]
    found = decode((folder / BASE).read_bytes(), kinds)
    if isinstance(found, Origin):
        return found
    card, model, _ = read_files(folder)
    base, shares = scrubbed(card.pipeline, model, found.base), class_shares(class_counts(found.base))
    return Origin(base=base, class_shares=shares, fingerprints=found.fingerprints, splits=found.splits)
