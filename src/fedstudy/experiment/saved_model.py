"""A predictor as a folder: model.json says what it is, and weights.safetensors holds its numbers.

It holds only the arrays that its model and its preprocessing name, so no count or sum is saved by oversight.
"""

import json
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel

from fedstudy.data.cells import is_number
from fedstudy.data.codes import code
from fedstudy.data.imaging.listing import MAX_IMAGES
from fedstudy.data.imaging.manifests import Unlabelled, read_unlabelled
from fedstudy.data.parse import parse, parse_frame
from fedstudy.data.records import Fault, Floats, Parsed
from fedstudy.data.schema import Column, Schema
from fedstudy.data.source import Source, SourceColumn
from fedstudy.data.splits import FINAL_FIT, Trial
from fedstudy.evaluation.counts import log_probabilities, predicted
from fedstudy.experiment.digests import Digests, changed, digests_of
from fedstudy.experiment.model_upgrades import upgraded
from fedstudy.federation.wire import WireError, decode, encode, pick
from fedstudy.files import writable, write_table, write_whole
from fedstudy.methods.method import Arm
from fedstudy.models.model import Model, Predictor, Threshold
from fedstudy.preprocess.images import ImagePipeline, pipeline_kind
from fedstudy.preprocess.pipeline import Inputs, Pipeline
from fedstudy.preprocess.step import Preprocess
from fedstudy.problems import Problem, StudyError, counted, listing
from fedstudy.study.catalogue import METHODS, MODELS
from fedstudy.study.source_file import load_source
from fedstudy.study.study import Variant

FORMAT = 2
CARD, WEIGHTS, BASE = "model.json", "weights.safetensors", "base.safetensors"
_ROWS_AT_ONCE = 50_000
_COPY_AGAIN = "Copy the whole folder again."
_KINDS = MODELS | {kind.fixed_model.type: type(kind.fixed_model) for kind in METHODS.values() if kind.fixed_model}


class Card(BaseModel):
    program: Literal["fedstudy"] = "fedstudy"
    format: int = FORMAT
    method: str
    trained_on: Literal["every row", "the first trial's training rows"]
    data: Schema
    preprocess: Preprocess
    model: dict[str, Any]
    threshold: Threshold
    threshold_risk: float | None = None  # of two classes, the second is predicted from this risk up. Never read back
    converted: list[str]  # columns that some site had to recode. How, only that site knows
    masks: bool = False  # whether it was trained on scans that were cut to their masks
    digests: Digests = {}  # of the files beside it. 0.1.0 wrote none

    @property
    def pipeline(self) -> Pipeline:
        return pipeline_kind(self.data)(self.data, self.preprocess)


def save_model(
    folder: Path, variant: Variant, arm: Arm, predictor: Predictor, trial: Trial, masks: bool = False
) -> None:
    sources = list(variant.origin.sites.values()) or [variant.origin.source]
    bars = predictor.bars(arm.threshold)
    card = Card(
        method=arm.name,
        trained_on="every row" if trial == FINAL_FIT else "the first trial's training rows",
        data=variant.schema,
        preprocess=arm.preprocess,
        model=arm.model.model_dump(mode="json"),
        masks=masks,
        threshold=arm.threshold,
        threshold_risk=round(float(np.exp(log_probabilities(bars))[0, 1]), 12) if bars.shape[1] == 2 else None,
        converted=[
            name
            for name, column in variant.schema.columns.items()
            if any(_converts(source, name, column) for source in sources)
        ],
    )
    write_whole(folder / WEIGHTS, encode(predictor.for_saving(arm, variant.schema)))
    write_card(folder, card)


def write_card(folder: Path, card: Card) -> None:
    """Last, since it vouches for the other files."""
    digests = digests_of(folder, (path for name in (WEIGHTS, BASE) if (path := folder / name).is_file()))
    write_whole(folder / CARD, card.model_copy(update={"format": FORMAT, "digests": digests}).model_dump_json(indent=1))


def model_files(folder: Path) -> list[Path]:
    """Of every model under this folder."""
    return [path for name in (CARD, WEIGHTS, BASE) for path in folder.rglob(name) if path.is_file()]


def _converts(source: Source, name: str, column: Column) -> bool:
    """Whether the site's file, read without its source, would give other values and no sign of it."""
    rule = source.columns.get(name, SourceColumn())
    gaps = set(map(code, [*source.missing, *rule.missing]))
    if rule.blank:
        return True
    if column.type == "number":
        return bool(rule.multiply or rule.map) or any(map(is_number, gaps))
    changed = {code(key) for key, level in rule.map.items() if code(key) != code(level)}
    return bool(rule.cuts or (changed | gaps) & set(map(code, column.levels)))


@dataclass(frozen=True)
class Predictions:
    table: pd.DataFrame
    notices: list[str]

    def write(self, path: Path) -> None:
        """Replaces an earlier table of the same kind, and nothing else."""
        header = self.table.head(0).to_csv(index=False, lineterminator="\n").encode()
        with writable(path):
            if path.is_file() and path.stat().st_size:
                with path.open("rb") as file:
                    if file.read(len(header)) != header:
                        cause = "This file holds something other than what this command writes."
                        raise StudyError(Problem(str(path), cause, "Choose another name with --out."))
            elif path.exists() and not path.is_file():
                raise StudyError(Problem(str(path), "This is not a file.", "Name a CSV file with --out."))
            write_table(path, self.table)


class SavedModel:
    """What `load_model` returns. `classes` and `predict_proba` are public."""

    def __init__(self, card: Card, model: Model, predictor: Predictor) -> None:
        self.classes = list(card.data.classes)
        self._card, self.model, self.predictor = card, model, predictor
        self.pipeline = card.pipeline

    def predict_proba(self, data: pd.DataFrame | str | Path, source: str | Path | None = None) -> Floats:
        """Probabilities [row, class], in the order of the rows and of `classes`.

        `data` is a DataFrame or a table's path, in the study's names and units unless the source file
        `source` says how it is spelt. Values that had to be treated as gaps are named in a warning.
        For images or scans it is the path of a folder, a manifest or one file.
        """
        found = self.predictions(data, source)
        for notice in found.notices:
            warnings.warn(notice, stacklevel=2)
        return found.table.iloc[:, 2:].to_numpy(copy=True)

    def predictions(self, data: pd.DataFrame | str | Path, source: str | Path | None) -> Predictions:
        if self._card.data.kind == "table":
            return self.predictions_of(self.read(data, source), source)
        if isinstance(data, pd.DataFrame):
            raise StudyError(Problem("data", "This model is for images.", "Give a folder, a manifest or one file."))
        with self.images(Path(data), source) as (found, inputs):
            return self.image_predictions(found, inputs)

    @contextmanager
    def images(
        self, data: Path, source: str | Path | None, most: int = MAX_IMAGES
    ) -> Iterator[tuple[Unlabelled, Inputs]]:
        """Their decoded pixels are deleted afterwards."""
        card = self._card
        assert isinstance(self.pipeline, ImagePipeline)
        spelling = Source() if source is None else load_source(Path(source), card.data)
        spelling = spelling.model_copy(update={"path": str(data.absolute())})
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            renderings = [card.preprocess.rendering()]
            found = read_unlabelled(card.data, spelling, renderings, Path(cache), card.masks, most)
            pixels = self.pipeline.pixels(pick(self.predictor.preprocessing, 0), found.images)
            labels = np.zeros((1, len(pixels)), dtype=np.int64)
            yield found, Inputs(np.zeros((*labels.shape, 0), np.float32), labels, np.array([len(pixels)]), [pixels])

    def image_predictions(self, found: Unlabelled, inputs: Inputs) -> Predictions:
        assert inputs.pixels
        pixels, names, notices = inputs.pixels[0], found.names, list(found.remarks)
        if pixels.box:
            shapes = pixels.images[0].among.stack(pixels.rendering).shapes
            if larger := [name for name, shape in zip(names, shapes, strict=True) if (shape > pixels.box).any()]:
                notices.append(f"Larger than the model's box, so only the middle was seen: {listing(larger)}.")
        return Predictions(self._table(self.predictor.logits(self.model, inputs)[0], names), notices)

    def _table(self, logits: Floats, ids: Any) -> pd.DataFrame:
        table = pd.DataFrame(np.exp(log_probabilities(logits)), columns=[f"p_{name}" for name in self.classes])
        called = predicted(logits, self.predictor.bars(self._card.threshold)[0])
        table.insert(0, "predicted", np.array(self.classes)[called])
        table.insert(0, "id", ids)
        return table

    def read(self, data: pd.DataFrame | str | Path, source: str | Path | None) -> Parsed:
        schema = self._card.data
        spelling = Source() if source is None else load_source(Path(source), schema)
        if isinstance(data, pd.DataFrame):
            return parse_frame(data, schema, spelling, labelled=False)
        return parse(schema, spelling.model_copy(update={"path": str(Path(data).absolute())}), labelled=False)

    def predictions_of(self, parsed: Parsed, source: str | Path | None) -> Predictions:
        ids = np.arange(1, len(parsed.labels) + 1) if parsed.ids is None else parsed.ids
        table = self._table(self.logits(parsed), ids)
        notices = self._notices(parsed)
        if source is None and self._card.converted:
            notices.append(
                f"For training, a site converted the units or codes of {listing(self._card.converted)}. "
                "These rows were read as they stand: if they need the same, give the source file."
            )
        return Predictions(table, notices)

    def inputs(self, features: Floats) -> NDArray[np.float32]:
        return self.pipeline.apply(pick(self.predictor.preprocessing, 0), features).astype(np.float32)

    def logits(self, parsed: Parsed) -> Floats:
        gappy = np.isnan(parsed.features).any(axis=1)
        if self._card.preprocess.impute == "none" and gappy.any() and not self.model.takes_gaps:
            cause = f'This model has impute = "none", and there are gaps in {_named(parsed.lines[gappy].tolist())}.'
            raise StudyError(Problem("data", cause, "Fill or remove those rows."))
        blocks = np.array_split(parsed.features, len(parsed.features) // _ROWS_AT_ONCE + 1)
        with np.errstate(over="ignore", invalid="ignore"):
            inputs = (self.inputs(block)[None] for block in blocks)
            logits = np.concatenate([self.predictor.logits(self.model, block)[0] for block in inputs])
        if (wild := ~np.isfinite(logits).all(axis=1)).any():
            cause = f"There are numbers too large to score in {_named(parsed.lines[wild].tolist())}."
            raise StudyError(Problem("data", cause, "Mend or remove those rows."))
        return logits

    def _notices(self, parsed: Parsed) -> list[str]:
        schema, notices = self._card.data, []
        for name, faults in zip(schema.columns, parsed.faults.T, strict=True):
            for fault, what in ((Fault.OUT_OF_RANGE, "range"), (Fault.UNDECLARED_LEVEL, "levels")):
                if rows := parsed.lines[faults == fault].tolist():
                    notices.append(f"{name}: outside the study's {what}, so treated as missing, in {_named(rows)}.")
        if parsed.ids is None and (skips := parsed.lines[:-1][np.diff(parsed.lines) > 1].tolist()):
            notices.append(f"An empty row gets no prediction and no id. Check what follows {_named(skips)}.")
        most = len(schema.columns) - 1 if schema.max_missing is None else schema.max_missing
        if rows := parsed.lines[np.isnan(parsed.features).sum(axis=1) > most].tolist():
            notices.append(f"Over {counted(most, 'feature')} had to be imputed in {_named(rows)}.")
        return notices


def _named(rows: list[int]) -> str:
    return f"{'row' if len(rows) == 1 else 'rows'} {listing(rows)}"


def load_model(path: str | Path) -> SavedModel:
    """Opens a folder under a results folder's `models/`."""
    card, model, predictor = read_files(Path(path))
    return SavedModel(card, model, upgraded(card.pipeline, model, predictor))


def read_files(folder: Path) -> tuple[Card, Model, Predictor]:
    """The predictor is as it was written, in any format."""
    if not (folder / CARD).is_file():
        inside = sorted(str(card.parent) for depth in range(1, 5) for card in folder.glob("*/" * depth + CARD))
        remedy = (
            f"Use one of: {listing(inside, last='or')}."
            if inside
            else "Name a folder such as results/models/main/fedavg."
        )
        raise StudyError(Problem(str(folder), "This is not the folder of one model.", remedy))
    try:
        fields = json.loads((folder / CARD).read_bytes())
        if fields["format"] > FORMAT:
            raise StudyError(Problem(str(folder), "A newer fedstudy saved this model.", "Upgrade fedstudy."))
        card = Card.model_validate(fields)
        # 0.1.0 did not dilate, whatever the weights.
        former = {"dilated": False} if card.model["type"] == "resnet3d" else {}
        model = _KINDS[card.model["type"]].model_validate(former | card.model)
        predictor = decode((folder / WEIGHTS).read_bytes(), [Predictor])
    except (OSError, ValueError, KeyError, TypeError, WireError):
        raise StudyError(Problem(str(folder), "This model's files are damaged or incomplete.", _COPY_AGAIN)) from None
    # Only a site that joins an ensemble needs its base.
    present = {name: digest for name, digest in card.digests.items() if (folder / name).exists()}
    if others := changed(folder, present) if card.digests else [WEIGHTS] * (not _fits(card, model, predictor)):
        cause = f"This is damaged, or belongs to another model than the {CARD} beside it."
        raise StudyError(*(Problem(str(folder / name), cause, _COPY_AGAIN) for name in others))
    return card, model, predictor


def _fits(card: Card, model: Model, predictor: Predictor) -> bool:
    """Without a digest, all that can be asked of weights is that they suit the card's columns, model and classes."""
    pipeline, classes = card.pipeline, len(card.data.classes)
    try:
        predictor = upgraded(pipeline, model, predictor)
        if card.data.kind != "table":
            return predictor.shift.shape == (1, classes) and "fill" not in predictor.preprocessing
        inputs = pipeline.apply(pick(predictor.preprocessing, 0), np.zeros((1, len(card.data.columns))))
        return predictor.logits(model, inputs[None].astype(np.float32)).shape == (1, 1, classes)
    except (ValueError, LookupError, TypeError):
        return False
