"""DICOM: one picture, or a folder of slices as one scan."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK
from numpy.typing import NDArray
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut

from fedstudy.data.imaging.listing import dicom_files
from fedstudy.data.imaging.originals import UnusableError
from fedstudy.data.imaging.pictures import Picture, check_pixels
from fedstudy.problems import counted

_CONVERT = "Convert it to NIfTI, such as with dcm2niix."
_UNEVEN = 0.05  # of the step between slices


def read_dicom_picture(path: Path) -> Picture:
    header = pydicom.dcmread(path, defer_size="1 MB")
    if "Rows" not in header:
        raise UnusableError("This DICOM file holds no picture.", "Remove it.")
    check_pixels(header.Rows * header.Columns)
    if int(header.get("NumberOfFrames") or 1) > 1:
        raise UnusableError("It holds several frames.", "Save the frame of interest as a file of its own.")
    values, colours = header.pixel_array, header.PhotometricInterpretation
    if colours == "PALETTE COLOR":
        return Picture(apply_color_lut(values, header)[..., :3])
    if values.ndim == 3:
        return Picture(values)
    window = None
    if header.get("WindowWidth") and header.get("WindowCenter") is not None:
        centre, width = (float(np.ravel(header.get(name))[0]) for name in ("WindowCenter", "WindowWidth"))
        window = (centre - width / 2, centre + width / 2 - 1) if width > 1 else None
    rescaled, inverted = _rescaled(header), colours == "MONOCHROME1"
    if values.dtype == np.uint8 and window in (None, (0, 255)) and (rescaled == values).all():
        return Picture(np.dstack([255 - values if inverted else values] * 3))
    return Picture(rescaled, window, inverted)


def _rescaled(header: pydicom.Dataset) -> NDArray[np.float32]:
    return np.asarray(apply_modality_lut(header.pixel_array, header), dtype=np.float32)


def _not_one(cause: str, remedy: str) -> UnusableError:
    return UnusableError(cause, remedy, "not_one_scan")


def read_series(folder: Path, check_size: Callable[[int], None]) -> SimpleITK.Image:
    """Slices are ordered by position, never by name or number."""
    slices = [
        one for one in (pydicom.dcmread(path, defer_size="4 KB") for path in dicom_files(folder)) if "Rows" in one
    ]
    # A slice that was exported twice is still one slice.
    slices = list({one.get("SOPInstanceUID", at): one for at, one in enumerate(slices)}.values())
    if not slices:
        raise UnusableError("The folder holds no DICOM slice.", "Name the folder of the series itself.")
    if (series := len({one.get("SeriesInstanceUID") for one in slices})) > 1:
        raise _not_one(f"The folder holds {series} DICOM series.", "Give each its own folder, and name the right one.")
    first = slices[0]
    if "MOSAIC" in first.get("ImageType", []):
        raise _not_one("It is a Siemens mosaic, with many slices in each picture.", _CONVERT)
    if len(slices) == 1:
        return read_frames(Path(str(first.filename)), check_size)
    check_size(len(slices) * first.Rows * first.Columns)
    if first.get("SamplesPerPixel", 1) > 1 or any(int(one.get("NumberOfFrames") or 1) > 1 for one in slices):
        raise _not_one("Its files are in colour, or hold several frames each.", _CONVERT)
    axes, slices, step = _stacked(slices)
    image: SimpleITK.Image = SimpleITK.GetImageFromArray(np.stack([_rescaled(one) for one in slices]))
    between_rows, between_columns = map(float, first.PixelSpacing)
    image.SetSpacing((between_columns, between_rows, step))
    image.SetOrigin(list(map(float, slices[0].ImagePositionPatient)))
    image.SetDirection(axes.T.ravel().tolist())
    return image


def read_frames(path: Path, check_size: Callable[[int], None]) -> SimpleITK.Image:
    """One file that holds a whole scan."""
    header = pydicom.dcmread(path, defer_size="4 KB")
    frames = int(header.get("NumberOfFrames") or 1)
    if frames == 1:
        raise _not_one("It is one DICOM slice.", "Name the folder that holds the whole series.")
    check_size(frames * header.Rows * header.Columns)
    places = [
        tuple(frame.PlanePositionSequence[0].ImagePositionPatient)
        for frame in header.get("PerFrameFunctionalGroupsSequence", [])
    ]
    steps = np.diff(np.array(places, dtype=float).reshape(-1, 3), axis=0)
    if len(set(places)) != frames or np.ptp(steps, axis=0).max() > _UNEVEN * np.linalg.norm(steps[0]):
        raise _not_one("Its frames are not the evenly spaced slices of one scan.", _CONVERT)
    # ITK would fill a file that is cut short with zeros.
    header.convert_pixel_data()
    image: SimpleITK.Image = SimpleITK.ReadImage(path, imageIO="GDCMImageIO")
    if np.array(image.GetDirection()).reshape(3, 3)[:, 2] @ steps[0] < 0:
        image.SetDirection((np.array(image.GetDirection()).reshape(3, 3) * [1, 1, -1]).ravel().tolist())
    return image


def _stacked(slices: list[pydicom.FileDataset]) -> tuple[NDArray[np.float64], list[pydicom.FileDataset], float]:
    """The three axes as rows, the slices in order, and the step between them."""
    needed = ("ImageOrientationPatient", "ImagePositionPatient", "PixelSpacing")
    if not all(one.get(name) for one in slices for name in needed):
        raise _not_one("Its slices do not say where they lie.", "Export the original series, not screen captures.")
    grids = np.array(
        [[*one.ImageOrientationPatient, *one.PixelSpacing, one.Rows, one.Columns] for one in slices], float
    )
    if np.ptp(grids, axis=0).max() > 1e-3:
        raise _not_one("Its slices differ in direction or size, as localisers and projections do.", "Remove those.")
    axes = np.array([grids[0, :3], grids[0, 3:6], np.cross(grids[0, :3], grids[0, 3:6])])
    places = np.array([one.ImagePositionPatient for one in slices], dtype=float) @ axes.T
    order = np.argsort(places[:, 2])
    steps = np.diff(places[order, 2])
    if repeated := int((steps < 1e-3).sum()):
        cause = f"It has {counted(repeated, 'slice')} where another lies, as with several echoes or time points."
        raise _not_one(cause, "Keep one of them.")
    if np.ptp(steps) > 2 * _UNEVEN * steps.min():
        raise _not_one("Its slices are unevenly spaced, so some may be missing.", "Export the whole series again.")
    if np.ptp(places[:, :2], axis=0).max() > grids[0, 6:8].min():
        raise _not_one("Its slices are sheared, as by a tilted gantry.", _CONVERT)
    return axes, [slices[at] for at in order], float(steps.mean())
