"""A decoding plugin for pydicom, for the compressions that GDCM and Pillow lack. pydicom sets its names."""

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels.decoders.base import DecodeRunner

DECODER_DEPENDENCIES = dict.fromkeys(
    (uid.JPEGExtended12Bit, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K), ("imagecodecs",)
)


def is_available(syntax: str) -> bool:
    return syntax in DECODER_DEPENDENCIES


def decode_frame(encoded: bytes, runner: DecodeRunner) -> bytes:
    jpeg = runner.transfer_syntax == uid.JPEGExtended12Bit
    values = np.asarray(imagecodecs.jpeg8_decode(encoded) if jpeg else imagecodecs.jpeg2k_decode(encoded))
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", 0)
        # Each codec undoes its own colour transform.
        if jpeg or runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    return values.astype(runner.pixel_dtype).tobytes()
