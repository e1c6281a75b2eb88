"""A 3D scan and its mask. All geometry is physical, so nothing depends on how a file orders its axes."""

import hashlib
import math
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import SimpleITK
from numpy.typing import NDArray
from scipy import ndimage

from fedstudy.arrays import Floats
from fedstudy.data.imaging.originals import Files, Rendering, UnusableError
from fedstudy.data.imaging.scans.volume_files import read_volume
from fedstudy.data.imaging.scans.volumes import RAS, Volume

MAX_RENDERED = 40_000_000
_LEAST_INSIDE = 0.5  # of a mask's volume


def _corners(image: SimpleITK.Image) -> Floats:
    """Returns the bounds of an image's voxel centres, as [(lowest, highest), axis] in RAS millimetres."""
    ends = [(0, side - 1) for side in image.GetSize()]
    points = np.array([image.TransformIndexToPhysicalPoint(corner) for corner in product(*ends)]) * RAS
    return np.array([points.min(axis=0), points.max(axis=0)])


def _values(image: SimpleITK.Image) -> NDArray[np.float32]:
    """Returns the voxels as [x, y, z]."""
    return np.asarray(SimpleITK.GetArrayFromImage(image).T)


def like(values: NDArray[np.float32], grid: SimpleITK.Image) -> SimpleITK.Image:
    image: SimpleITK.Image = SimpleITK.GetImageFromArray(np.ascontiguousarray(values.T))
    image.CopyInformation(grid)
    return image


@dataclass(frozen=True)
class Scan:
    stored: SimpleITK.Image  # in the file's own geometry
    image: SimpleITK.Image  # the same voxels, with the axes as near RAS as they go
    mask: SimpleITK.Image | None  # on the grid of `image`

    def digest(self, masked: bool = True) -> str:
        image = self.image
        geometry = np.round([*image.GetSize(), *image.GetSpacing(), *image.GetDirection()], 3) + 0.0
        digest = hashlib.sha256(geometry.tobytes())
        for part in (image, self.mask if masked else None):
            digest.update(b"" if part is None else SimpleITK.GetArrayViewFromImage(part).tobytes())
        return digest.hexdigest()

    def facts(self) -> dict[str, float]:
        """Returns the tumour's volume and its centre's share of the way across, or else the number of intensities."""
        if self.mask is None:
            return {"intensities": len(pd.unique(SimpleITK.GetArrayViewFromImage(self.image).ravel()))}
        voxels = np.argwhere(_values(self.mask))
        centre = np.array(self.image.TransformContinuousIndexToPhysicalPoint(voxels.mean(axis=0).tolist())) * RAS
        low, high = _corners(self.image)
        place = dict(zip("xyz", ((centre - low) / (high - low)).tolist(), strict=True))
        return place | {"millilitres": len(voxels) * math.prod(self.image.GetSpacing()) / 1_000}

    def render(self, rendering: Rendering) -> NDArray[np.float16]:
        """Returns voxels [x, y, z] from 0 to 1, with NaN outside the grown mask."""
        values = _values(self.crop(rendering))
        low, high = rendering.window or (np.nanmin(values), np.nanmax(values))
        return np.asarray(((values - low) / ((high - low) or 1)).clip(0, 1), dtype=np.float16)

    def crop(self, rendering: Rendering) -> SimpleITK.Image:
        """Resamples the scan along the RAS axes, and cuts it to the grown mask."""
        spacing = np.array(rendering.spacing)
        region, distances, reach = self._region(rendering.mask_margin, spacing.max())
        bounds = _corners(region)
        size = np.floor((bounds[1] - bounds[0]) / spacing + 1e-3).astype(np.int64) + 1
        if math.prod(size.tolist()) > MAX_RENDERED:
            cause = f"At this spacing it would have over {MAX_RENDERED // 1_000_000} million voxels."
            raise UnusableError(cause, "Raise preprocess.spacing, or check that the file's own is in millimetres.")
        grid = SimpleITK.Image(size.tolist(), SimpleITK.sitkUInt8)
        grid.SetSpacing(spacing.tolist())
        grid.SetDirection(np.diag(RAS).ravel().tolist())
        grid.SetOrigin(((bounds.mean(axis=0) - (size - 1) / 2 * spacing) * RAS).tolist())
        # Detail finer than the new voxels would come back as false texture.
        coarser = np.abs(np.reshape(region.GetDirection(), (3, 3))).T @ spacing / region.GetSpacing()
        blur = np.maximum(coarser - 1, 0) / 2
        values = _resampled(like(ndimage.gaussian_filter(_values(region), blur, mode="nearest"), region), grid)
        if distances is not None:
            away = np.nan_to_num(_resampled(like(distances, region), grid), nan=np.inf)
            values[away > max(reach, away.min())] = np.nan
        box = ndimage.find_objects((~np.isnan(values)).astype(np.int8))[0]
        cut: SimpleITK.Image = like(values, grid)[box]
        return cut

    def _region(self, margin: float, coarsest: float) -> tuple[SimpleITK.Image, NDArray[np.float32] | None, float]:
        """Returns the part around the mask, its voxels' distances from the tumour, and how far the mask grows."""
        if self.mask is None:
            return self.image, None, 0.0
        mask, spacing = _values(self.mask) > 0, np.array(self.image.GetSpacing())
        radius = (mask.sum() * spacing.prod() * 3 / (4 * np.pi)) ** (1 / 3)
        reach = max(margin * radius, spacing.min() / 2)
        room = np.ceil((reach + 2 * coarsest) / spacing).astype(int).tolist()
        box = tuple(
            slice(max(own.start - more, 0), min(own.stop + more, most))
            for own, more, most in zip(ndimage.find_objects(mask.astype(np.int8))[0], room, mask.shape, strict=True)
        )
        distances = np.asarray(ndimage.distance_transform_edt(~mask[box], sampling=spacing), dtype=np.float32)
        return self.image[box], distances, float(reach)


def _resampled(image: SimpleITK.Image, grid: SimpleITK.Image) -> NDArray[np.float32]:
    return _values(SimpleITK.Resample(image, grid, SimpleITK.Transform(), SimpleITK.sitkLinear, math.nan))


def read_scan(files: Files) -> Scan:
    volume = read_volume(files.image)
    stored = volume.image()
    image = SimpleITK.DICOMOrient(stored, "RAS")
    # Some tools write NaN outside the body.
    image = like(np.nan_to_num(_values(image), posinf=0, neginf=0), image)
    return Scan(stored, image, files.mask and mask_on(image, volume, files.mask))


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
