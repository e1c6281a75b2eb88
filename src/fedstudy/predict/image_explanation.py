"""`fedstudy explain` for pictures and scans: what a saved model saw in each."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

from fedstudy.arrays import Floats
from fedstudy.evaluation.evaluation_settings import LIME_SAMPLES
from fedstudy.explain.pictures.gallery import INDEX, Gallery, Index
from fedstudy.files import writable
from fedstudy.models.imaging.image_network import ImageNetwork
from fedstudy.predict.explanation import PAGE, TABLE
from fedstudy.predict.saved_model import Predictions, SavedModel
from fedstudy.problems import Problem, StudyError, listing

MAX_IMAGES = 1_000
FOLDER = "pictures"
_OWN = re.compile(rf"\d+\.(png|npy|nii\.gz)|{INDEX}|\.DS_Store|Thumbs\.db")


def explain_images(
    saved: SavedModel, data: Path, source: Path | None, method: str, out: Path
) -> tuple[Gallery, list[str]]:
    """Writes the table and the pictures, and returns them with any notices. Only earlier explanations are replaced."""
    from fedstudy.explain.pictures.explainer import Explainer, plain, save_in_geometry

    if not saved.model.draws_heat_maps:
        raise StudyError(Problem("MODEL", "This model does not look at images.", "Name another arm's."))
    gallery = Gallery(out / FOLDER, Index(site="", scans=saved.pipeline.schema.modality.gallery == "slices"))
    if (gallery.folder.exists() or (out / PAGE).exists()) and not (gallery.folder / INDEX).exists():
        raise StudyError(
            Problem(str(out), f"It has a {PAGE} or {FOLDER} already.", "Choose another folder with --out.")
        )
    if others := [path.name for path in gallery.folder.glob("*") if not _OWN.fullmatch(path.name)]:
        cause = f"This would be replaced, and it holds other files: {listing(others, most=3)}."
        raise StudyError(Problem(str(gallery.folder), cause, "Move them, or choose another folder with --out."))

    with saved.reading(data, source, MAX_IMAGES) as reading:
        pixels = saved.pixels(reading.parsed)
        if any(image.files.image.resolve().is_relative_to(gallery.folder.resolve()) for image in pixels.images):
            cause = "This would be replaced, and it holds images that are to be explained."
            raise StudyError(Problem(str(gallery.folder), cause, "Choose another folder with --out."))
        predictions, notices = (scored := saved.predictions_of(reading, source)).table, scored.notices
        columns = ["id", "predicted", "probability", "method", "picture", "map", *(f"peak_{axis}" for axis in "xyz")]
        Predictions(pd.DataFrame(columns=columns), []).write(out / TABLE)
        with writable(out):
            shutil.rmtree(gallery.folder, ignore_errors=True)
            gallery.close()
        assert isinstance(saved.model, ImageNetwork)
        explainer, rows = Explainer(saved.model, saved.predictor, pixels, None), []
        for row, (name, called) in enumerate(zip(predictions["id"], predictions["predicted"], strict=True)):
            sure, label = predictions[f"p_{called}"][row], f"{row + 1}. {name}"
            if not pixels.box:
                gallery.add(plain(pixels, row), "explanations", "", label, "Image", f"called {called} ({sure:.0%})")
            (found,) = explainer.explain(
                row, saved.pipeline.schema.outcome.strata.index(called), [method], LIME_SAMPLES, at_peak=True
            )
            for title, picture in found.pictures.items():
                said = f"called {called} ({sure:.0%})" if pixels.box else ""
                path = gallery.add(picture, "explanations", "", label, title, said)
            numbers = path.with_suffix(".nii.gz" if pixels.box else ".npy")
            if pixels.box:
                peak: tuple[object, ...] = save_in_geometry(found.evidence, pixels, row, numbers)
            else:
                np.save(numbers, found.evidence.astype(np.float32))
                peak = (*_peak(found.evidence, pixels.images[row].entry.facts), None)
            rows.append((name, called, sure, method, f"{FOLDER}/{path.name}", f"{FOLDER}/{numbers.name}", *peak))
    gallery.close()
    Predictions(pd.DataFrame(rows, columns=columns), []).write(out / TABLE)
    return gallery, notices


def _peak(evidence: Floats, facts: dict[str, float]) -> tuple[int, int]:
    """Returns where the evidence for or against is strongest, in the file's pixels. A superpixel gives its middle."""
    places = np.argwhere(np.abs(evidence) == np.abs(evidence).max())
    y, x = (places[np.abs(places - places.mean(axis=0)).sum(axis=1).argmin()] + 0.5) / evidence.shape
    return int(x * facts["width"]), int(y * facts["height"])
