"""A scan's mask: all of its segments, where its file says that they lie."""

import math
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK
from numpy.typing import NDArray

from fedstudy.arrays import Floats
from fedstudy.data.imaging.originals import UnusableError
from fedstudy.data.imaging.scans.volume_files import read_volume
from fedstudy.data.imaging.scans.volumes import Volume

_LEAST_INSIDE = 0.5  # of a mask's volume


def mask_on(grid: SimpleITK.Image, scan: Volume, path: Path) -> SimpleITK.Image:
    try:
        read = read_volume(path, layers=True)
        drawn = replace(read, values=_union(read.values), affine=_affine(read, scan)).image()
    except UnusableError as error:
        raise UnusableError(f"Its mask cannot be used. {error.cause}", error.remedy, error.reason) from None
    except (MemoryError, PermissionError):
        raise
    except Exception:
        raise UnusableError("Its mask is damaged or cut short.", "Copy or export it again.") from None
    mask: SimpleITK.Image = SimpleITK.Resample(drawn, grid, SimpleITK.Transform(), SimpleITK.sitkNearestNeighbor)
    whole, inside = (SimpleITK.GetArrayViewFromImage(one).sum() * math.prod(one.GetSpacing()) for one in (drawn, mask))
    if not whole:
        raise UnusableError("Its mask is empty.", "Outline the tumour, or remove the row.", "empty_mask")
    if inside < _LEAST_INSIDE * whole:
        remedy = "Check that it is this scan's mask, saved with its origin, spacing and direction."
        raise UnusableError("Most or all of its mask lies outside it.", remedy, "mask_elsewhere")
    return mask


def _union(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Joins all segments. 3D Slicer puts those that overlap in layers, and a one-hot mask starts with background."""
    inside = values > 0
    if inside.ndim == 4:
        rest = np.asarray(inside[..., 1:].any(axis=-1))
        inside = rest if (inside[..., 0] != rest).all() else rest | inside[..., 0]
    return inside.astype(np.uint8)


def _affine(mask: Volume, scan: Volume) -> Floats:
    """Returns where the mask lies. One that lost its geometry is refused, since its axes may have turned too."""
    shape = mask.values.shape[:3]
    # It was drawn in a viewer that followed the scan's qform, so it matches the scan voxel for voxel.
    if scan.qform is not None and shape == scan.values.shape and _same(mask.affine, scan.qform):
        return scan.affine
    if _same(mask.affine, scan.affine):
        return mask.affine
    if np.abs(_box(mask) - _box(scan)).max() <= max(*mask.spacing, *scan.spacing) / 2 and mask.placed == scan.placed:
        return mask.affine
    # What a library writes for a bare array: no origin and no turn.
    bare = _same(np.abs(mask.affine), np.diag([*mask.spacing, 1]))
    if not mask.placed or (bare and (sorted(shape) == sorted(scan.values.shape) or _same(mask.spacing, np.ones(3)))):
        remedy = "Save it with its scan's origin, spacing and direction: in nibabel, with the scan's affine."
        raise UnusableError("It has no geometry, so where it lies in the scan is unknown.", remedy)
    if not scan.placed:
        raise UnusableError("It has a geometry, and its scan has none.", "Save both with the same affine.")
    return mask.affine


def _same(one: Floats, other: Floats) -> bool:
    return np.allclose(one, other, rtol=0, atol=1e-3)


def _box(volume: Volume) -> Floats:
    """Returns the bounds of a volume's outer faces, as [(lowest, highest), axis]."""
    corners = np.array(list(product(*((-0.5, side - 0.5) for side in volume.values.shape[:3]), [1]))) @ volume.affine.T
    return np.array([corners.min(axis=0), corners.max(axis=0)])
