"""`fedstudy explain` for pictures and scans: what a saved model saw in each."""

import re
import shutil
from pathlib import Path

import pandas as pd

from fedstudy.evaluation.evaluation_settings import LIME_SAMPLES
from fedstudy.explain.pictures.gallery import INDEX, Gallery, Index
from fedstudy.files import writable
from fedstudy.predict.explanation import PAGE, TABLE
from fedstudy.predict.saved_model import Predictions, SavedModel
from fedstudy.problems import Problem, StudyError, listing

MAX_IMAGES = 1_000
FOLDER = "pictures"
_ELSEWHERE = "Choose another folder with --out."
_OWN = re.compile(rf"\d+\.(png|npy|nii\.gz)|{INDEX}|\.DS_Store|Thumbs\.db")


def explain_images(
    saved: SavedModel, data: Path, source: Path | None, method: str, out: Path
) -> tuple[Gallery, list[str]]:
    """Writes the table and the pictures, and returns them with any notices. Only earlier explanations are replaced."""
    from fedstudy.explain.pictures.displays import display_of
    from fedstudy.explain.pictures.explainer import Explainer

    if not saved.model.draws_heat_maps:
        raise StudyError(Problem("MODEL", "This model does not look at images.", "Name another arm's."))
    gallery = Gallery(out / FOLDER, Index(site="", scans=saved.pipeline.schema.modality.gallery == "slices"))
    if (gallery.folder.exists() or (out / PAGE).exists()) and not (gallery.folder / INDEX).exists():
        raise StudyError(Problem(str(out), f"It has a {PAGE} or {FOLDER} already.", _ELSEWHERE))
    if others := [path.name for path in gallery.folder.glob("*") if not _OWN.fullmatch(path.name)]:
        cause = f"This would be replaced, and it holds other files: {listing(others, most=3)}."
        raise StudyError(Problem(str(gallery.folder), cause, "Move them, or choose another folder with --out."))

    with saved.reading(data, source, MAX_IMAGES) as reading:
        pixels = saved.pixels(reading.parsed)
        if any(image.files.image.resolve().is_relative_to(gallery.folder.resolve()) for image in pixels.images):
            cause = "This would be replaced, and it holds images that are to be explained."
            raise StudyError(Problem(str(gallery.folder), cause, _ELSEWHERE))
        predictions, notices = (scored := saved.predictions_of(reading, source)).table, scored.notices
        columns = ["id", "predicted", "probability", "method", "picture", "map", *(f"peak_{axis}" for axis in "xyz")]
        Predictions(pd.DataFrame(columns=columns), []).write(out / TABLE)
        with writable(out):
            shutil.rmtree(gallery.folder, ignore_errors=True)
            gallery.close()
        explainer, display, rows = Explainer(saved.model, saved.predictor, pixels, None), display_of(pixels), []
        for row, (name, called) in enumerate(zip(predictions["id"], predictions["predicted"], strict=True)):
            sure, label = predictions[f"p_{called}"][row], f"{row + 1}. {name}"
            said, stratum = f"called {called} ({sure:.0%})", saved.pipeline.schema.outcome.strata.index(called)
            if display.beside_plain:
                gallery.add(display.plain(row), "explanations", "", label, "Image", said)
            (found,) = explainer.explain(row, stratum, [method], LIME_SAMPLES, at_peak=True)
            for title, picture in found.pictures.items():
                path = gallery.add(picture, "explanations", "", label, title, "" if display.beside_plain else said)
            numbers = path.with_suffix(display.suffix)
            peak = display.save(row, found.evidence, numbers)
            rows.append((name, called, sure, method, f"{FOLDER}/{path.name}", f"{FOLDER}/{numbers.name}", *peak))
    gallery.close()
    Predictions(pd.DataFrame(rows, columns=columns), []).write(out / TABLE)
    return gallery, notices
