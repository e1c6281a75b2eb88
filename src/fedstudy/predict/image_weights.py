"""What `fedstudy explain` adds for a model that pools: the weight of each of a record's images."""

import numpy as np
import pandas as pd

from fedstudy.data.imaging.cache import Image
from fedstudy.data.records import Parsed
from fedstudy.explain.pictures.gallery import Gallery
from fedstudy.predict.saved_model import SavedModel
from fedstudy.preprocess.images.pixels import Pixels


def weighed_images(
    saved: SavedModel, parsed: Parsed, told: pd.DataFrame, gallery: Gallery
) -> tuple[pd.DataFrame, Pixels]:
    """Draws each record, and returns a row for each image, weightiest first, and each record's weightiest.

    `told` starts with each record's id and, of classes, the predicted one.
    """
    from fedstudy.explain.pictures.telling import Telling

    telling = Telling(saved.model, saved.predictor, saved.pipeline, saved.rows(parsed), saved.pixels(parsed), None)
    labels, rows = {}, []
    for row, (name, called, *_) in enumerate(told.itertuples(index=False)):
        labels[row] = label = saved.class_names.index(called) if saved.class_names else None
        telling.draw(gallery, row, label, "", f"{row + 1}. {name}")
        weights, images = telling.weights(row, label), telling.images(row)
        order = np.argsort(-weights, kind="stable").tolist()
        rows += [(name, images[at].name, *_corner(images[at]), weights[at]) for at in order]
    table = pd.DataFrame(rows, columns=["id", "image", "x_microns", "y_microns", telling.measure])
    return table, telling.foremost(labels)


def _corner(image: Image) -> tuple[float, ...]:
    """Returns where a tile's top left corner is on its slide."""
    cut = image.files.cut
    return tuple(at * cut.tiling.microns for at in cut.cell) if cut and cut.cell else (np.nan, np.nan)
