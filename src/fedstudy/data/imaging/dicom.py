"""A DICOM file as frames, each with the attributes that hold for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import uid
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.processing import apply_modality_lut
from pydicom.pixels.utils import pixel_array

from fedstudy.data.imaging import dicom_codecs
from fedstudy.data.imaging.listing import is_dicom
from fedstudy.data.imaging.originals import UnusableError

# An enhanced file keeps these in functional groups, for all frames or for each.
_GROUPED = {
    "PixelMeasuresSequence": ("PixelSpacing", "SpacingBetweenSlices", "SliceThickness"),
    "PlaneOrientationSequence": ("ImageOrientationPatient",),
    "PlanePositionSequence": ("ImagePositionPatient",),
    "PixelValueTransformationSequence": ("RescaleSlope", "RescaleIntercept", "ModalityLUTSequence"),
    "FrameVOILUTSequence": ("WindowCenter", "WindowWidth", "VOILUTFunction", "VOILUTSequence"),
}
# By whether the VR is implicit, and whether the bytes are little endian.
_ENCODINGS = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}

for _syntax in dicom_codecs.DECODER_DEPENDENCIES:
    get_decoder(_syntax).add_plugin("fedstudy", (dicom_codecs.__name__, "decode_frame"))


def opened(path: Path) -> pydicom.FileDataset:
    """Reads a file's attributes, and leaves its pixels until they are asked for."""
    header = pydicom.dcmread(path, defer_size="4 KB", force=is_dicom(path))
    if "TransferSyntaxUID" not in header.file_meta:
        implicit, little = header.original_encoding
        header.file_meta.TransferSyntaxUID = _ENCODINGS[bool(implicit), bool(little)]
    kind = header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID")
    if "Rows" not in header and kind and "Image Storage" in kind.name:
        raise EOFError
    return header


def frame_count(header: pydicom.Dataset) -> int:
    return int(header.get("NumberOfFrames") or 1)


def stored_values(header: pydicom.Dataset) -> NDArray[Any]:
    """Returns the pixels as [frame, y, x], with a last axis for colour if they have any."""
    syntax = header.file_meta.TransferSyntaxUID
    try:
        get_decoder(syntax)
    except NotImplementedError:
        cause = f"Its compression, {syntax.name}, is not one that can be read."
        raise UnusableError(cause, "Export it uncompressed.") from None
    values = pixel_array(header, allow_excess_frames=False)
    return values if frame_count(header) > 1 else values[None]


@dataclass(frozen=True)
class Frame:
    header: pydicom.Dataset  # of its file
    index: int
    own: pydicom.Dataset  # the attributes that can differ between frames

    def rescaled(self, stored: NDArray[Any]) -> NDArray[np.float32]:
        """Converts stored values to the modality's units, and padding to NaN."""
        # pydicom subtracts a table's first value in the array's own type, which could overflow.
        wide = stored.astype(np.int64) if "ModalityLUTSequence" in self.own else stored
        values = np.array(apply_modality_lut(wide, self.own), dtype=np.float32)
        prefix = {"f4": "Float", "f8": "DoubleFloat"}.get(stored.dtype.str[1:], "")
        if (padding := self.header.get(f"{prefix}PixelPaddingValue")) is not None:
            limit = self.header.get(f"{prefix}PixelPaddingRangeLimit")
            # Many files write a negative one as unsigned.
            ends = np.array([padding, padding if limit is None else limit]).astype(stored.dtype)
            values[(stored >= ends.min()) & (stored <= ends.max())] = np.nan
        return values


def frames_of(header: pydicom.Dataset) -> list[Frame]:
    shared, each = (list(header.get(f"{which}FunctionalGroupsSequence") or []) for which in ("Shared", "PerFrame"))
    return [Frame(header, at, _attributes(header, shared + each[at : at + 1])) for at in range(frame_count(header))]


def _attributes(header: pydicom.Dataset, groups: list[pydicom.Dataset]) -> pydicom.Dataset:
    """Gathers the attributes that hold for one frame. One that is present but empty counts as absent."""
    own = pydicom.Dataset()
    own.file_meta = header.file_meta
    for sequence, names in _GROUPED.items():
        for holder in (header, *(item for group in groups for item in group.get(sequence) or [])):
            for name in names:
                if name in holder and not holder[name].is_empty:
                    own[name] = holder[name]
    # pydicom rescales only if it has both.
    if "RescaleSlope" in own or "RescaleIntercept" in own:
        own.setdefault("RescaleSlope", 1)
        own.setdefault("RescaleIntercept", 0)
    return own
