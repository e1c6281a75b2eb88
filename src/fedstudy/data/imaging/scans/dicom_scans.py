"""DICOM slices as one volume, whether each has its own file or they share one."""

from itertools import groupby
from pathlib import Path

import numpy as np
import pydicom

from fedstudy.arrays import Floats, Ints
from fedstudy.data.imaging.dicom import Frame, frame_count, frames_of, opened, stored_values
from fedstudy.data.imaging.originals import UnusableError
from fedstudy.data.imaging.scans.volumes import Volume, check_size
from fedstudy.problems import counted

_CONVERT = "Convert it to NIfTI, such as with dcm2niix."
_UNEVEN = 0.05  # of the step between slices
_SAME_PLACE = 1e-3  # millimetres


def _not_one(cause: str, remedy: str) -> UnusableError:
    return UnusableError(cause, remedy, "not_one_scan")


def read_dicom_volume(paths: list[Path]) -> Volume:
    """Reads one series. Its slices are ordered by position, never by name or number."""
    files = _one_series([opened(path) for path in paths])
    first, count = files[0], sum(map(frame_count, files))
    outlines = first.get("Modality") == "SEG"
    if count == 1 and not outlines:
        raise _not_one("It is one DICOM slice.", "Name the folder that holds the whole series.")
    check_size(count * first.Rows * first.Columns)
    frames = [frame for file in files for frame in frames_of(file)]
    axes, places = _placed(frames)
    slots, step = _sparse_slots(frames[0], places[:, 2]) if outlines else _slots(places[:, 2])
    if np.ptp(places[:, :2], axis=0).max() > min(frames[0].own.PixelSpacing):
        raise _not_one("Its slices are sheared, as by a tilted gantry.", _CONVERT)
    check_size(int(slots.max() + 1) * first.Rows * first.Columns)
    values = np.zeros((slots.max() + 1, first.Rows, first.Columns), dtype=np.float32)
    for _, pairs in groupby(zip(frames, slots, strict=True), key=lambda pair: id(pair[0].header)):
        own = list(pairs)
        stored = stored_values(header := own[0][0].header)
        for frame, slot in own:
            # A fractional segment holds probabilities.
            inside = outlines and stored[frame.index] > header.get("MaximumFractionalValue", 0) / 2
            values[slot] += inside if outlines else frame.rescaled(stored[frame.index])
    if (padding := np.isnan(values)).any() and not padding.all():
        values[padding] = np.nanmin(values)
    affine = np.eye(4)
    affine[:3, :3] = axes.T * [*map(float, reversed(frames[0].own.PixelSpacing)), step]
    affine[:3, 3] = frames[int(slots.argmin())].own.ImagePositionPatient
    return Volume(values.T, affine)


def _one_series(files: list[pydicom.FileDataset]) -> list[pydicom.FileDataset]:
    # A slice that was exported twice is still one slice.
    slices = list({one.get("SOPInstanceUID") or at: one for at, one in enumerate(files) if "Rows" in one}.values())
    if not slices and any(one.get("Modality") == "RTSTRUCT" for one in files):
        raise UnusableError("It holds contours, not voxels.", "Export them as a label map, such as with 3D Slicer.")
    if not slices:
        raise UnusableError("It holds no DICOM slice.", "Name the folder of the series itself.")
    if (series := len({one.get("SeriesInstanceUID") for one in slices})) > 1:
        raise _not_one(f"The folder holds {series} DICOM series.", "Give each its own folder, and name the right one.")
    if "MOSAIC" in (slices[0].get("ImageType") or []):
        raise _not_one("It is a Siemens mosaic, with many slices in each picture.", _CONVERT)
    if any(one.get("SamplesPerPixel", 1) > 1 for one in slices):
        raise _not_one("Its files are in colour.", "Export the original series, not screen captures.")
    return slices


def _placed(frames: list[Frame]) -> tuple[Floats, Floats]:
    """Returns the three axes as rows, and where along them each frame lies."""
    needed = ("ImageOrientationPatient", "ImagePositionPatient", "PixelSpacing")
    if not all(name in one.own for one in frames for name in needed):
        raise _not_one("Its slices do not say where they lie.", "Export the original series, not screen captures.")
    planes = [[*one.own.ImageOrientationPatient, *one.own.PixelSpacing] for one in frames]
    grids = np.column_stack([planes, [(one.header.Rows, one.header.Columns) for one in frames]]).astype(float)
    if np.ptp(grids, axis=0).max() > 1e-3:
        raise _not_one("Its slices differ in direction or size, as localisers and projections do.", "Remove those.")
    axes = np.array([grids[0, :3], grids[0, 3:6], np.cross(grids[0, :3], grids[0, 3:6])])
    return axes, np.array([one.own.ImagePositionPatient for one in frames], dtype=float) @ axes.T


def _slots(heights: Floats) -> tuple[Ints, float]:
    """Returns each slice's place in the stack, and the step between slices."""
    steps = np.diff(np.sort(heights))
    if repeated := int((steps < _SAME_PLACE).sum()):
        cause = f"It has {counted(repeated, 'slice')} where another lies, as with several echoes or time points."
        raise _not_one(cause, "Keep one of them.")
    if np.ptp(steps) > 2 * _UNEVEN * steps.min():
        raise _not_one("Its slices are unevenly spaced, so some may be missing.", "Export the whole series again.")
    return heights.argsort().argsort(), float(steps.mean())


def _sparse_slots(frame: Frame, heights: Floats) -> tuple[Ints, float]:
    """Does as `_slots` does for a segmentation, which has a frame only where a segment meets a slice."""
    steps = np.diff(np.sort(heights))
    declared = [abs(float(frame.own.get(name, 0))) for name in ("SpacingBetweenSlices", "SliceThickness")]
    for step in filter(None, [*declared, *np.sort(steps[steps > _SAME_PLACE])[:1].tolist()]):
        slots = (heights - heights.min()) / step
        if np.abs(slots - np.rint(slots)).max() < 2 * _UNEVEN:
            return np.rint(slots).astype(np.int64), step
    raise _not_one("Its slices are unevenly spaced.", "Export it as a NIfTI or NRRD label map.")
