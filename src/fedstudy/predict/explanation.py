"""`fedstudy explain`: why a saved model gives each row its prediction, or what it saw in each picture or scan."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

from fedstudy.evaluation.evaluation_settings import LIME_SAMPLES
from fedstudy.explain.pictures.gallery import INDEX, Gallery, Index
from fedstudy.explain.shapley import shap_values
from fedstudy.files import writable
from fedstudy.outcomes.classes.class_outcome import ClassOutcome
from fedstudy.predict.image_weights import weighed_images
from fedstudy.predict.saved_model import Predictions, SavedModel
from fedstudy.predict.triage import as_text
from fedstudy.problems import Problem, StudyError, listing
from fedstudy.seeds import generator

MAX_CONTRIBUTIONS, MAX_IMAGES = 5_000_000, 1_000
TABLE, PAGE, FOLDER = "explanations.csv", "explanations.html", "pictures"
WEIGHTS = "images.csv"
_ELSEWHERE = "Choose another folder with --out."
_OWN = re.compile(rf"\d+\.(png|npy|nii\.gz)|{INDEX}|\.DS_Store|Thumbs\.db")


def chosen_method(saved: SavedModel, asked: str | None) -> str:
    """Returns the way to explain a record that was asked for, or the usual one. Importance is not about a record."""
    possible = [method for method in saved.modality.explanations if method != "importance"]
    if asked and asked not in possible:
        remedy = f"Use {listing(possible, last='or')}."
        raise StudyError(Problem("--method", f"{asked} cannot explain this kind of model.", remedy))
    return asked or possible[0]


def explanations(saved: SavedModel, data: Path, source: Path | None) -> Predictions:
    """Returns SHAP values, with one row for each record and feature."""
    with saved.reading(data, source) as reading:
        parsed, columns = reading.parsed, saved.pipeline.schema.columns
    records, most = len(parsed.features), MAX_CONTRIBUTIONS // len(columns)
    if not 0 < records <= most:
        cause = f"There are {records:,} records, and 1 to {most:,} can be explained at once."
        raise StudyError(Problem(str(data), cause, "Give a file with the records of interest."))
    predictions = saved.predictions_of(reading, source)
    scored = (predictions.table["reason"] == "").to_numpy()
    each = predictions.table.drop(columns=["filled", "reason"])
    each = each[["id", "predicted"]].assign(**{"class": ""}).assign(risk=np.nan) if saved.class_names else each
    each = each.assign(baseline=np.nan)
    each.insert(1, "row", np.arange(1, records + 1))
    contributions = np.full(parsed.features.shape, np.nan)
    if scored.any():
        logits, inputs = saved.logits(parsed.features[scored]), saved.inputs(parsed.features[scored])
        contrasts, rows = saved.outcome.contrasts(logits), np.arange(len(logits))
        # Where each class has a contrast, the predicted one's is explained. A single one is about the last class.
        about = np.full(len(rows), -1)
        if contrasts.shape[1] > 1:
            about = np.array([saved.class_names.index(called) for called in each["predicted"][scored]])
        values = shap_values(saved.model, saved.pipeline, saved.predictor, inputs, None, generator(0, "explain"))
        contributions[scored] = values[rows, :, about]
        each.loc[scored, "baseline"] = contrasts[rows, about] - contributions[scored].sum(axis=1)
        if isinstance(saved.outcome, ClassOutcome):
            each.loc[scored, "class"] = np.array(saved.class_names)[about]
            each.loc[scored, "risk"] = saved.outcome.risks(logits)[rows, about]
    table = each.loc[each.index.repeat(len(columns))].assign(
        feature=list(columns) * records,
        value=[text for row in parsed.features for text in map(as_text, columns.values(), row)],
        contribution=contributions.ravel(),
        filled=np.where(np.isnan(parsed.features) & scored[:, None], np.array(saved.triage.fills, object), "").ravel(),
        reason=predictions.table["reason"].to_numpy().repeat(len(columns)),
    )
    return Predictions(table.reset_index(drop=True), predictions.notices)


def _of_called_class(predictions: pd.DataFrame) -> pd.DataFrame:
    sure = [predictions[f"p_{called}"][row] for row, called in enumerate(predictions["predicted"])]
    return predictions[["id", "predicted"]].assign(probability=sure)


def write_beside(found: Predictions, folder: Path) -> Path:
    """Writes the table, and returns where its page goes. Only earlier explanations are replaced."""
    page, table = folder / PAGE, folder / TABLE
    if page.exists() and not table.exists():
        raise StudyError(Problem(str(page), "This exists already.", _ELSEWHERE))
    found.write(table)
    return page


def explain_images(
    saved: SavedModel, data: Path, source: Path | None, method: str, out: Path
) -> tuple[Gallery, list[str]]:
    """Writes the table and the pictures, and returns them with any notices. Only earlier explanations are replaced."""
    from fedstudy.explain.pictures.displays import display_of
    from fedstudy.explain.pictures.embedding_explainer import explainer_of

    if not (saved.model.draws_heat_maps or saved.network):
        raise StudyError(Problem("MODEL", "This model does not look at images.", "Name another arm's."))
    gallery = Gallery(out / FOLDER, Index(site="", scans=saved.modality.gallery == "slices"))
    if (gallery.folder.exists() or (out / PAGE).exists()) and not (gallery.folder / INDEX).exists():
        raise StudyError(Problem(str(out), f"It has a {PAGE} or {FOLDER} already.", _ELSEWHERE))
    if others := [path.name for path in gallery.folder.glob("*") if not _OWN.fullmatch(path.name)]:
        cause = f"This would be replaced, and it holds other files: {listing(others, most=3)}."
        raise StudyError(Problem(str(gallery.folder), cause, "Move them, or choose another folder with --out."))

    with saved.reading(data, source, MAX_IMAGES) as reading:
        pixels = saved.pixels(reading.parsed)
        files = {image.files.image for image in pixels.unpacked[0].images}
        if any(path.resolve().is_relative_to(gallery.folder.resolve()) for path in files):
            cause = "This would be replaced, and it holds images that are to be explained."
            raise StudyError(Problem(str(gallery.folder), cause, _ELSEWHERE))
        predictions, notices = (scored := saved.predictions_of(reading, source)).table, scored.notices
        if scored.refused:
            raise StudyError(Problem(str(data), " ".join(notices), "Mend those rows, or leave them out."))
        predictions = predictions.drop(columns=["filled", "reason"], errors="ignore")
        told = _of_called_class(predictions) if saved.class_names else predictions
        columns = [*told, "method", "picture", "map", *(f"peak_{axis}" for axis in "xyz")]
        Predictions(pd.DataFrame(columns=columns), []).write(out / TABLE)
        with writable(out):
            shutil.rmtree(gallery.folder, ignore_errors=True)
            gallery.close()
        if pixels.are_bags:
            weights, pixels = weighed_images(saved, reading.parsed, told, gallery)
            Predictions(weights, []).write(out / WEIGHTS)
        own = reading.parsed.features
        explainer = explainer_of(saved.model, saved.predictor, saved.pipeline, pixels, own, None, saved.network)
        display, rows = display_of(pixels), []
        for row, (name, first, *rest) in enumerate(told.itertuples(index=False)):
            label, stratum = f"{row + 1}. {name}", saved.class_names.index(first) if saved.class_names else None
            said = (
                f"called {first} ({rest[0]:.0%})"
                if saved.class_names
                else f"{columns[1].replace('_', ' ')} {first:.4g}"
            )
            if display.beside_plain:
                gallery.add(display.plain(row), "explanations", "", label, "Image", said)
            (found,) = explainer.explain(row, stratum, [method], LIME_SAMPLES, at_peak=True)
            gallery.index.signed = found.signed
            for title, picture in found.pictures.items():
                path = gallery.add(picture, "explanations", "", label, title, "" if display.beside_plain else said)
            numbers = path.with_suffix(display.suffix)
            peak = display.save(row, found.evidence, numbers)
            rows.append((name, first, *rest, method, f"{FOLDER}/{path.name}", f"{FOLDER}/{numbers.name}", *peak))
    gallery.close()
    Predictions(pd.DataFrame(rows, columns=columns), []).write(out / TABLE)
    return gallery, notices
