"""Reads a scan or a mask from any of its formats."""

import gzip
import math
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import SimpleITK

from fedstudy.data.imaging.listing import dicom_files, is_dicom
from fedstudy.data.imaging.originals import UnusableError
from fedstudy.data.imaging.scans.dicom_scans import read_dicom_volume
from fedstudy.data.imaging.scans.volumes import RAS, Volume, check_size

_MILLIMETRES = {1: 1_000.0, 3: 0.001}  # in NIfTI's metre and micron


def read_volume(path: Path, layers: bool = False) -> Volume:
    """Reads a scan. With `layers` it reads a mask, which may have several volumes or only one slice."""
    if path.is_dir() or is_dicom(path):
        return read_dicom_volume(dicom_files(path) if path.is_dir() else [path])
    if path.name.lower().removesuffix(".gz").endswith((".hdr", ".img")):
        return _of_nifti(nibabel.load(path), layers)
    # By content, and never by name: ITK would take a.nii's voxels for a.nii.gz.
    with _unzipped(path) as file:
        start = file.read(348)
        kind: Any = {start[344:347]: nibabel.Nifti1Image, start[4:7]: nibabel.Nifti2Image}.get
        if nifti := kind(b"n+1") or kind(b"n+2"):
            file.seek(0)
            volume = _of_nifti(nifti.from_stream(file), layers)
            # Only at its end does gzip check the sum.
            file.read(1)
            return volume
    if start.startswith(b"CDF"):
        raise UnusableError("It is MINC 1 or netCDF, which cannot be read.", "Export it as NIfTI.")
    return _read_by_itk(path, layers)


def _unzipped(path: Path) -> BufferedIOBase:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.GzipFile(path) if zipped else path.open("rb")


def _shape(size: tuple[int, ...], components: int, layers: bool) -> tuple[int, ...]:
    """Returns the shape to read, and refuses beforehand what is too large or is not one scan."""
    check_size(math.prod(size) * components)
    volumes, space = math.prod(size[3:]) * components, (*size, 1, 1)[:3]
    if volumes > 1 and not layers:
        cause = f"It holds {volumes} volumes or colours, such as a time series has."
        raise UnusableError(cause, "Save the one of interest as a file of its own.", "not_one_scan")
    if len(size) < 3 or (min(space) < 2 and not layers):
        raise UnusableError("It is one slice.", 'Give the whole scan, or set data.kind = "image".', "not_one_scan")
    return (*space, volumes) if volumes > 1 else space


def _of_nifti(nifti: Any, layers: bool) -> Volume:
    """Converts a NIfTI image, which is placed by its sform if it has one, and else by its qform."""
    header, dtype = nifti.header, nifti.get_data_dtype()
    if dtype.kind not in "iuf":
        raise UnusableError("It holds colours or complex numbers.", "Save it as grey values.", "not_one_scan")
    shape = _shape(nifti.shape, 1, layers)
    to_world = np.diag([*(RAS * _MILLIMETRES.get(int(header.get("xyzt_units", 0)) % 8, 1)), 1])
    has_qform, has_sform = (bool(header.get(name, 0)) for name in ("qform_code", "sform_code"))
    return Volume(
        np.asarray(nifti.dataobj, dtype=np.float32).reshape(shape),
        to_world @ nifti.affine,
        to_world @ header.get_qform() if has_qform else None,
        placed=has_qform or has_sform,
    )


def _read_by_itk(path: Path, layers: bool) -> Volume:
    reader = SimpleITK.ImageFileReader()
    if not reader.GetImageIOFromFileName(str(path)):
        raise UnusableError("It is not NIfTI, NRRD, MHA or DICOM.", "Export it as one of those.")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    components = reader.GetNumberOfComponents()
    shape = _shape(reader.GetSize(), components, layers)
    image = reader.Execute()
    values, affine = SimpleITK.GetArrayFromImage(image).T, np.eye(4)
    axes = np.reshape(image.GetDirection(), (image.GetDimension(), -1)) * image.GetSpacing()
    affine[:3, :3], affine[:3, 3] = axes[:3, :3], image.GetOrigin()[:3]
    values = np.moveaxis(values, 0, -1) if components > 1 else values
    return Volume(values.astype(np.float32, copy=False).reshape(shape), affine)
