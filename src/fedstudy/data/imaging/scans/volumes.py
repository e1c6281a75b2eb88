"""A file's voxels, and where in the patient they lie."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK
from numpy.typing import NDArray

from fedstudy.arrays import Floats
from fedstudy.data.imaging.originals import UnusableError

MAX_VOXELS = 400_000_000
# ITK's and DICOM's world runs to the left, the back and the top. NIfTI's runs to the right, the front and the top.
RAS = np.array([-1.0, -1.0, 1.0])
_MOST_SHEAR = 0.01  # the cosine between two axes. Less is rounding


@dataclass(frozen=True)
class Volume:
    values: NDArray[Any]  # [x, y, z], and then layer if it has several
    affine: Floats  # from a voxel's index to ITK's world, in millimetres
    qform: Floats | None = None  # a NIfTI file's other affine, which some viewers follow
    placed: bool = True  # false if the file says that it has no geometry

    @property
    def spacing(self) -> Floats:
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    def image(self) -> SimpleITK.Image:
        if not (np.isfinite(self.affine).all() and self.spacing.all()):
            raise UnusableError("Its voxels have no size.", "Save it with its origin, spacing and direction.")
        direction = self.affine[:3, :3] / self.spacing
        if np.abs(direction.T @ direction - np.eye(3)).max() > _MOST_SHEAR:
            raise UnusableError("Its axes are sheared.", "Resample it onto a rectangular grid.")
        image: SimpleITK.Image = SimpleITK.GetImageFromArray(np.ascontiguousarray(self.values.T))
        image.SetSpacing(self.spacing.tolist())
        image.SetOrigin(self.affine[:3, 3].tolist())
        image.SetDirection(direction.ravel().tolist())
        return image


def check_size(voxels: int) -> None:
    if voxels > MAX_VOXELS:
        raise UnusableError(f"It has over {MAX_VOXELS // 1_000_000} million voxels.", "Crop it, or scale it down.")
