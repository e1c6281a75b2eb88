"""Turns arrays into pictures: an image, three slices of a scan, and either under a map of evidence."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedstudy.arrays import Floats, Mask

# Okabe and Ito's green and red, which most colour-blind readers can tell apart.
FOR, AGAINST = np.array([0, 190, 130]), np.array([230, 80, 0])
_OPACITY = 0.75
_SLICE = 96  # pixels for a scan's longest side
_NEUTRAL = 128


def as_picture(colours: NDArray[Any], most: int = 256) -> Image.Image:
    picture = Image.fromarray(np.rint(colours).clip(0, 255).astype(np.uint8))
    picture.thumbnail((most, most))
    return picture


def tinted(grey: NDArray[Any], evidence: Floats, strongest: float = 0) -> Floats:
    """Colours grey levels from 0 to 255 by the evidence. The strongest evidence of either sign sets the scale."""
    strength = (np.abs(evidence) / (strongest or np.abs(evidence).max() or 1) * _OPACITY)[..., None]
    return np.asarray(grey[..., None] * (1 - strength) + np.where(evidence[..., None] > 0, FOR, AGAINST) * strength)


def under(picture: NDArray[np.uint8], evidence: Floats, strongest: float = 0) -> Floats:
    """Lays the evidence over the picture in grey, so that a stain's colours are not taken for the map's."""
    return tinted(picture @ np.array([0.299, 0.587, 0.114]), evidence, strongest)


def only(picture: NDArray[np.uint8], kept: Mask) -> NDArray[np.uint8]:
    return np.where(kept[..., None], picture, _NEUTRAL).astype(np.uint8)


def slices(
    scan: NDArray[Any], spacing: Sequence[float], evidence: Floats | None = None, through: Sequence[int] | None = None
) -> Image.Image:
    """Draws axial, coronal and sagittal slices of values [x, y, z] from 0 to 1, side by side and to scale."""
    colours = tinted(np.nan_to_num(scan) * 255, np.zeros(scan.shape) if evidence is None else evidence)
    x, y, z = through or [side // 2 for side in scan.shape]
    sides = np.array(scan.shape) * spacing
    wide, deep, high = np.maximum(np.rint(sides / sides.max() * _SLICE), 1).astype(int).tolist()
    views = [(colours[:, :, z], (wide, deep)), (colours[:, y], (wide, high)), (colours[x], (deep, high))]
    strip = Image.new("RGB", (3 * _SLICE + 4, _SLICE))
    for at, (plane, size) in enumerate(views):
        view = as_picture(np.rot90(plane), max(plane.shape)).resize(size, Image.Resampling.BILINEAR)
        strip.paste(view, (at * (_SLICE + 2) + (_SLICE - size[0]) // 2, (_SLICE - size[1]) // 2))
    return strip
