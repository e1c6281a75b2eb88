"""Cuts a scan into the axial slices that a 2D network is shown."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedstudy.arrays import Floats, Ints

_TISSUE = 0.05  # of the scan's range of intensities. Less is air


class Slices(NamedTuple):
    places: Ints  # along z
    weights: Floats  # they add up to 1


def chosen_slices(scan: NDArray[Any], most: int) -> Slices:
    """Returns a slice from the middle of each equal share of the mask or tissue, so that a thin end counts little."""
    inside = ~np.isnan(scan)
    areas = (inside & (scan > _TISSUE)).sum(axis=(0, 1)) if inside.all() else inside.sum(axis=(0, 1))
    reached = np.cumsum(areas if areas.any() else np.ones_like(areas))
    places, shares = np.unique(
        np.searchsorted(reached, (np.arange(most) + 0.5) / most * reached[-1]), return_counts=True
    )
    return Slices(places, shares / most)


def _margins(shape: tuple[int, ...], spacing: tuple[float, ...]) -> list[int]:
    """Returns the voxels to add before and after x and then y, which make a slice square in millimetres."""
    side = max(count * step for count, step in zip(shape[:2], spacing, strict=False))
    lacking = (round(side / step) - count for count, step in zip(shape[:2], spacing, strict=False))
    return [part for count in lacking for part in (count // 2, count - count // 2)]


def as_pictures(slices: Tensor, spacing: tuple[float, ...], side: int) -> Tensor:
    """Turns normalised slices [x, y, slice] into pictures [slice, 1, side, side], as a radiologist sees them."""
    square = functional.pad(slices.permute(2, 1, 0)[:, None], _margins(slices.shape, spacing))
    return functional.interpolate(square, (side, side), mode="bilinear", antialias=True).flip(2, 3)


def as_slices(pictures: Tensor, shape: tuple[int, ...], spacing: tuple[float, ...]) -> Tensor:
    """Undoes `as_pictures`, for a scan of this shape."""
    left, right, top, bottom = _margins(shape, spacing)
    size = (shape[1] + top + bottom, shape[0] + left + right)
    square = functional.interpolate(pictures.flip(2, 3), size, mode="bilinear", antialias=True)
    return square[:, 0, top : top + shape[1], left : left + shape[0]].permute(2, 1, 0)
