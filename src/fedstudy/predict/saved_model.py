"""A saved model in use: predictions for new rows and images."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Mask, pick, stack
from fedstudy.data.imaging.cache import temporary_cache
from fedstudy.data.imaging.listing import MAX_IMAGES
from fedstudy.data.readers.parse import Reading
from fedstudy.data.readers.reader import read_unlabelled
from fedstudy.data.records import Fault, Parsed, Rows
from fedstudy.data.source import Source
from fedstudy.files import writable, write_table
from fedstudy.models.frozen.packed_network import saved_at
from fedstudy.models.imaging.device import explained_faults
from fedstudy.models.model import Model
from fedstudy.models.predictor import Predictor, pipeline_of
from fedstudy.outcomes.amounts.amount_outcomes import EXPOSURE
from fedstudy.outcomes.classes.class_outcome import ClassOutcome
from fedstudy.predict.forecast import Forecast
from fedstudy.predict.model_folder import ANOTHERS, COPY_AGAIN, WEIGHTS, Card, read_files
from fedstudy.predict.model_upgrades import upgraded
from fedstudy.predict.triage import Triage
from fedstudy.preprocess.images.embedded_pipeline import EmbeddedPipeline
from fedstudy.preprocess.images.image_pipeline import ImagePipeline
from fedstudy.preprocess.images.pixels import Pixels
from fedstudy.problems import Problem, StudyError, counted, listing
from fedstudy.study.loading.source_file import load_source

Data = pd.DataFrame | str | Path | None  # None for the records that the source file names

_ROWS_AT_ONCE = 50_000
_MOST_REASONS = 10  # the most reasons for a refusal that get a notice of their own
_ADDED = ["filled", "reason"]  # columns that the output of 0.1.0 lacks


@dataclass(frozen=True)
class Predictions:
    table: pd.DataFrame
    notices: list[str]

    @property
    def refused(self) -> int:
        """The number of rows that have no prediction. An image by itself is never refused."""
        return int((self.table["reason"] != "").sum()) if "reason" in self.table else 0

    def write(self, path: Path) -> None:
        """Writes the table. It replaces an earlier table of the same kind, and no other file."""
        kinds = self.table.head(0), self.table.head(0).drop(columns=_ADDED, errors="ignore")
        headers = tuple(kind.to_csv(index=False, lineterminator="\n").encode() for kind in kinds)
        with writable(path):
            if path.is_file() and path.stat().st_size:
                with path.open("rb") as file:
                    if not file.read(len(headers[0])).startswith(headers):
                        cause = "This file holds something other than what this command writes."
                        raise StudyError(Problem(str(path), cause, "Choose another name with --out."))
            elif path.exists() and not path.is_file():
                raise StudyError(Problem(str(path), "This is not a file.", "Name a CSV file with --out."))
            write_table(path, self.table)


class SavedModel:
    """What `load_model` returns. `classes`, `horizons`, `predict` and `predict_proba` are public."""

    def __init__(self, card: Card, model: Model, predictor: Predictor, folder: Path) -> None:
        self.outcome, self.horizons = card.outcome, list(card.horizons)
        self.class_names = self.outcome.strata if isinstance(self.outcome, ClassOutcome) else []
        self.classes = list(self.class_names)  # a caller's own copy
        self.noun = "risk" if self.outcome.strata[1:] else "prediction"  # what a row that is refused lacks
        self._card, self.model, self.predictor = card, model, predictor
        self.modality, self._preprocessing = card.data.modality, pick(predictor.preprocessing, 0)
        self.has_bags = card.data.has_bags
        self.network = saved_at(folder.absolute(), pin.sha256) if (pin := card.preprocess.network) else None
        self.pipeline = pipeline_of(card.data, card.preprocess, self.network)

    def predict_proba(self, data: Data = None, source: str | Path | None = None) -> Floats:
        """Returns probabilities [row, class], in the order of the rows and of `classes`.

        `data` is a DataFrame or a table's path, in the study's names and units unless the source file
        `source` says how it is spelt. A row that is nearly empty or impossible is NaN, and a warning says why.
        For images or scans it is the path of a folder, a manifest or one file. A model that was shown columns
        too needs a manifest with those.
        """
        if not self.class_names:
            raise StudyError(Problem("predict_proba", "This model does not predict classes.", "Call predict."))
        return self._with_warnings(data, source, ()).iloc[:, 2 : 2 + len(self.class_names)].to_numpy(copy=True)

    def predict(
        self, data: Data = None, source: str | Path | None = None, *, times: Sequence[float] = ()
    ) -> pd.DataFrame:
        """Returns the table that `fedstudy predict` writes, with what was filled in and why a row has no prediction.

        A model of survival gives risks by `times`, or else by its `horizons`.
        """
        return self._with_warnings(data, source, np.ravel(times).tolist())

    def _with_warnings(self, data: Data, source: str | Path | None, times: Sequence[float]) -> pd.DataFrame:
        found = self.predictions(data, source, times)
        for notice in found.notices:
            warnings.warn(notice, stacklevel=3)
        return found.table

    def predictions(self, data: Data, source: str | Path | None, times: Sequence[float] = ()) -> Predictions:
        forecast = self._forecast(times)  # before the data are read, which can take long
        with explained_faults(), self.reading(data, source) as reading:
            return self.predictions_of(reading, source, forecast)

    def _forecast(self, times: Sequence[float]) -> Forecast:
        return Forecast(self.outcome, self.predictor, self._card.threshold, times)

    @contextmanager
    def reading(self, data: Data, source: str | Path | None, most: int = MAX_IMAGES) -> Iterator[Reading]:
        """Reads new records. Any images that it decodes, of which there may be `most`, are deleted afterwards."""
        card = self._card
        spelling = Source() if source is None else load_source(Path(source), card.data)
        with temporary_cache() as cache:
            settings = card.preprocess
            yield read_unlabelled(
                card.data, spelling, data, [settings.rendering()], cache, card.masks, most, settings.shows_columns
            )

    def predictions_of(
        self, reading: Reading, source: str | Path | None, forecast: Forecast | None = None
    ) -> Predictions:
        """Feeds the records to the model. Only rows of columns can have gaps to fill, or be refused."""
        parsed, forecast = reading.parsed, forecast or self._forecast(())
        if self.pipeline.settings.shows_columns:
            found = self._of_rows(parsed, source, forecast)
        else:
            found = self._of_images(parsed, forecast)
        return Predictions(
            found.table, [*reading.remarks, *forecast.notices(), *self._cut_notices(parsed), *found.notices]
        )

    def pixels(self, parsed: Parsed) -> Pixels:
        assert isinstance(self.pipeline, ImagePipeline | EmbeddedPipeline) and parsed.images is not None
        return self.pipeline.pixels(self._preprocessing, parsed.images)

    def features(self, parsed: Parsed) -> Floats:
        """Returns the rows as `inputs` and `logits` take them: the columns, and then any image's embedding."""
        return self.pipeline.with_images(self.rows(parsed)).features

    def rows(self, parsed: Parsed) -> Rows:
        zeros = np.zeros(len(parsed.labels), dtype=np.int64)
        return Rows(parsed.features, zeros, zeros, zeros, zeros, parsed.images)

    def _cut_notices(self, parsed: Parsed) -> Iterator[str]:
        if parsed.images is not None and (pixels := self.pixels(parsed)).box:
            scans = pixels.unpacked[0].images
            shapes = scans[0].among.stack(pixels.rendering).shapes
            if larger := [one.name for one in scans if (shapes[one.slot] > pixels.box).any()]:
                yield f"Larger than the model's box, so only the middle was seen: {listing(larger)}."

    def _of_images(self, parsed: Parsed, forecast: Forecast) -> Predictions:
        if not self._card.digests:
            self._require_shapes()
        logits = self._logits_of(parsed, np.ones(len(parsed.labels), dtype=bool))
        return Predictions(pd.DataFrame({"id": parsed.ids, **forecast.columns(logits, _exposure(parsed))}), [])

    def _logits_of(self, parsed: Parsed, scored: Mask) -> Floats:
        if not (isinstance(self.pipeline, ImagePipeline) or self.model.takes_bags):
            return self.logits(self.features(parsed)[scored])
        with np.errstate(over="ignore", invalid="ignore"):
            inputs = self.pipeline.of_rows(self.predictor.preprocessing, self.rows(parsed.take(scored)))
            return np.asarray(self.predictor.logits(self.model, inputs)[0])

    def _require_shapes(self) -> None:
        """Refuses another network's weights. It is not checked on loading, which needs no imaging library."""
        shapes = self.model.shapes(self.pipeline.width, self._card.data.outcome.outputs)
        arrays = (item for state, _ in self.predictor.voters() for item in state.items())
        if shapes and any(shapes.get(name) != array.shape[1:] for name, array in arrays):
            raise StudyError(Problem(WEIGHTS, ANOTHERS, COPY_AGAIN))

    def _of_rows(self, parsed: Parsed, source: str | Path | None, forecast: Forecast) -> Predictions:
        ids = np.arange(1, len(parsed.labels) + 1) if parsed.ids is None else parsed.ids
        filled, reasons = self.triage.of(parsed)
        logits = np.full((len(ids), self.outcome.width), np.nan)
        logits[reasons == ""] = self._logits_of(parsed, reasons == "")
        reasons[(reasons == "") & ~np.isfinite(logits).all(axis=1)] = "Its numbers are too large to score."
        refused = reasons != ""
        columns = forecast.columns(np.where(refused[:, None], 0, logits), _exposure(parsed))
        columns = {
            name: np.where(refused, np.nan if own.dtype.kind == "f" else "", own) for name, own in columns.items()
        }
        table = pd.DataFrame({"id": ids, **columns, "filled": np.where(refused, "", filled), "reason": reasons})
        notices = list(self._notices(parsed, table))
        if source is None and self._card.converted:
            notices.append(
                f"For training, a site converted the units or codes of {listing(self._card.converted)}. "
                "These rows were read as they stand: if they need the same, give the source file."
            )
        return Predictions(table, notices)

    def for_columns(self) -> "SavedModel":
        """Returns a copy with only the columns' part of the preprocessing, which describes those and cannot predict."""
        other = copy(self)
        other.pipeline, other._preprocessing = self.pipeline.for_columns(self._preprocessing)
        other.predictor = self.predictor.model_copy(update={"preprocessing": stack([other._preprocessing])})
        return other

    @property
    def triage(self) -> Triage:
        return Triage(*self.pipeline.for_columns(self._preprocessing), self.model.takes_gaps, self._card.spans)

    def inputs(self, features: Floats) -> NDArray[np.float32]:
        return self.pipeline.apply(self._preprocessing, features).astype(np.float32)

    def logits(self, features: Floats) -> Floats:
        logits = np.empty((len(features), self.outcome.width))
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, len(features), _ROWS_AT_ONCE):
                block = slice(start, start + _ROWS_AT_ONCE)
                logits[block] = self.predictor.logits(self.model, self.inputs(features[block])[None])[0]
        return logits

    def _notices(self, parsed: Parsed, table: pd.DataFrame) -> Iterator[str]:
        reasons, scored = table["reason"].to_numpy(), (table["reason"] == "").to_numpy()
        distinct = pd.unique(reasons[~scored])
        for reason in distinct[:_MOST_REASONS]:
            yield f"No {self.noun} for {_named(parsed.lines[reasons == reason].tolist())}. {reason}"
        if rows := parsed.lines[table["reason"].isin(distinct[_MOST_REASONS:]).to_numpy()].tolist():
            yield f"No {self.noun} for {_named(rows)}, for other reasons."
        for name, faults in zip(self._card.data.columns, parsed.faults.T, strict=True):
            if rows := parsed.lines[scored & (faults != Fault.NONE)].tolist():
                yield f"{name}: not a value that the study declares, so treated as missing, in {_named(rows)}."
        exposure = _exposure(parsed)
        if exposure is not None and (rows := parsed.lines[scored & np.isnan(exposure)].tolist()):
            yield f"{self._card.data.exposure}: no value above 0, so a rate but no expected count, in {_named(rows)}."
        if parsed.ids is None and (skips := parsed.lines[:-1][np.diff(parsed.lines) > 1].tolist()):
            yield f"An empty row gets no prediction and no id. Check what follows {_named(skips)}."
        schema = self._card.data
        for criterion, words in zip(schema.criteria, schema.criteria_words.values(), strict=True):
            if column := schema.columns.get(criterion.column):
                values = parsed.features[:, list(schema.columns).index(criterion.column)]
                if rows := parsed.lines[scored & ~np.isnan(values) & ~criterion.met(values, column.levels)].tolist():
                    yield f"The study included records only if {words}, which is not so in {_named(rows)}."
            else:
                yield f"The study included records only if {words}. That was not checked here."
        most, gaps = self._card.data.max_missing, np.isnan(parsed.features).sum(axis=1)
        if most is not None and (rows := parsed.lines[scored & (gaps > most)].tolist()):
            yield f"The study left out rows with over {counted(most, 'gap')}, such as {_named(rows)}."


def _exposure(parsed: Parsed) -> Floats | None:
    """Returns the rows' exposures, if the model is of a count and the data have that column."""
    return None if parsed.values is None else parsed.values[:, EXPOSURE]


def _named(rows: list[int]) -> str:
    return f"{'row' if len(rows) == 1 else 'rows'} {listing(rows)}"


def load_model(path: str | Path) -> SavedModel:
    """Opens a folder under a results folder's `models/`."""
    card, model, predictor = read_files(Path(path))
    return SavedModel(card, model, upgraded(card.pipeline, model, predictor), Path(path))
