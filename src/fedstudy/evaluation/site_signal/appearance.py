"""Ten cheap figures of how an image looks as a whole: its colour or brightness, its contrast and its sharpness."""

import numpy as np

from fedstudy.arrays import Floats
from fedstudy.data.imaging.cache import Image
from fedstudy.preprocess.images.pixels import Pixels
from fedstudy.preprocess.preprocess_settings import Preprocess

FIGURES = 10
_MOST_CELLS = 20_000  # of one image. A larger one is sampled evenly
_FARTHEST = 5.0  # SDs. Bounded figures keep one odd image from standing out of a mean


def appearance(image: Image, settings: Preprocess) -> Floats:
    """Returns the figures of an image as a model is shown it, after any normalisation."""
    values: Floats = Pixels.alone(image, settings).one(0).astype(np.float64)
    is_scan = bool(settings.spacing)
    values = values[..., None] if is_scan else values / 255
    if settings.normalise == "standard":
        values = ((values - np.nanmean(values)) / max(np.nanstd(values), 1e-3)).clip(-_FARTHEST, _FARTHEST)
    grey = values.mean(axis=-1)
    steps = np.concatenate([np.abs(np.diff(grey, axis=axis)).ravel() for axis in range(grey.ndim)])
    cells = values[~np.isnan(grey)]
    cells = cells[:: len(cells) // _MOST_CELLS + 1]
    quantiles = np.percentile(cells.mean(axis=1), [2, 10, 25, 50, 75, 90, 98] if is_scan else [10, 50, 90])
    sharpness = np.nansum(steps) / max(np.count_nonzero(~np.isnan(steps)), 1)
    return np.array([*cells.mean(axis=0), *cells.std(axis=0), *quantiles, sharpness])


def look_of(settings: Preprocess) -> tuple[object, ...]:
    """Returns a key that is equal for settings under which every image has the same figures."""
    return settings.rendering(), settings.normalise == "standard"
