"""One DICOM frame as a viewer shows it: the modality, VOI and presentation steps of PS3.3 C.11."""

from pathlib import Path

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom.pixels.processing import apply_color_lut, apply_voi, apply_windowing

from fedstudy.data.imaging.dicom import frame_count, frames_of, opened, stored_values
from fedstudy.data.imaging.originals import UnusableError
from fedstudy.data.imaging.pictures.picture import Picture, check_pixels


def read_dicom_picture(path: Path) -> Picture:
    header = opened(path)
    if "Rows" not in header:
        raise UnusableError("This DICOM file holds no picture.", "Remove it.")
    check_pixels(header.Rows * header.Columns)
    if frame_count(header) > 1:
        raise UnusableError("It holds several frames.", "Save the frame of interest as a file of its own.")
    stored, colours = stored_values(header)[0], header.PhotometricInterpretation
    if colours == "PALETTE COLOR":
        values = apply_color_lut(stored, header)[..., :3]
        # A palette of 16 bits often uses only the lower 8.
        return Picture((values >> 8 if values.max() > 255 else values).astype(np.uint8))
    if stored.ndim == 3:
        return Picture(stored)
    (frame,) = frames_of(header)
    values = frame.rescaled(stored)
    # MONOCHROME1 and INVERSE together mean one inversion.
    inverted = colours == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE"
    greys, known = _greys(np.nan_to_num(values), frame.own), ~np.isnan(values)
    as_stored = all((one == stored)[known].all() for one in (values, greys) if one is not None)
    if stored.dtype == np.uint8 and header.BitsStored == 8 and as_stored:
        return Picture(np.dstack([(255 - stored if inverted else stored) * known] * 3))
    return Picture(values, greys, inverted)


def _greys(values: NDArray[np.float32], own: pydicom.Dataset) -> NDArray[np.uint8] | None:
    """Applies the file's first lookup table or else its first window, as pydicom prefers, if it has either."""
    if own.get("VOILUTSequence"):
        return np.asarray(np.rint(_looked_up(values, own) * 255), dtype=np.uint8)
    if "WindowCenter" not in own or "WindowWidth" not in own:
        return None
    width, function = float(np.ravel(own.WindowWidth)[0]), own.get("VOILUTFunction", "LINEAR").upper()
    if function not in ("LINEAR", "LINEAR_EXACT", "SIGMOID"):
        raise UnusableError("Its VOILUTFunction is none that the standard defines.", "Export it with a linear window.")
    if width <= 0 or (width < 1 and function == "LINEAR"):
        return None
    # pydicom's output spans what the stored values could, so it is told of 8 bits and no rescaling.
    window = pydicom.Dataset()
    window.WindowCenter, window.WindowWidth = own.WindowCenter, own.WindowWidth
    window.VOILUTFunction, window.PhotometricInterpretation = function, "MONOCHROME2"
    window.BitsStored, window.PixelRepresentation = 8, 0
    with np.errstate(over="ignore"):
        return np.asarray(np.rint(apply_windowing(values, window)), dtype=np.uint8)


def _looked_up(values: NDArray[np.float32], own: pydicom.Dataset) -> NDArray[np.float64]:
    """Applies the first VOI lookup table, and scales the result from 0 to 1."""
    table = own.VOILUTSequence[0]
    entries, first, bits = table.LUTDescriptor
    count = entries or 2**16
    # pydicom indexes in the type of the entries, so an 8-bit table would wrap after 256 of them.
    table.LUTDescriptor = [entries, first, 16]
    if isinstance(table.LUTData, bytes) and len(table.LUTData) < 2 * count and bits == 8:
        table.add_new("LUTData", "US", list(table.LUTData[:count]))
    inside = np.rint(values).clip(first, first + count - 1).astype(np.int64)
    return np.asarray((apply_voi(inside, own) / (2**bits - 1)).clip(0, 1))
