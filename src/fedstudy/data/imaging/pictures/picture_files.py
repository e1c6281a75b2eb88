"""Reads a 2D picture, whatever its format, colour mode and depth."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from fedstudy.data.imaging.listing import is_dicom
from fedstudy.data.imaging.originals import UnusableError
from fedstudy.data.imaging.pictures import tiff
from fedstudy.data.imaging.pictures.picture import MAX_PIXELS, Picture, check_pixels

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "JPEG2000", "PPM")


def read_picture(path: Path) -> Picture:
    if path.is_dir():
        raise UnusableError("It is a folder, not a picture.", 'For DICOM series, set data.kind = "volume".')
    picture = _read(path)
    if picture.values.dtype.kind == "f" and not np.isfinite(picture.values).any():
        raise UnusableError("None of its pixels holds a number.", "Export it again.")
    return picture


def _read(path: Path) -> Picture:
    if is_dicom(path):
        from fedstudy.data.imaging.pictures.dicom_pictures import read_dicom_picture

        return read_dicom_picture(path)
    # Given a path, Pillow maps the file into memory, and then scrambles a TIFF that is to be turned.
    with path.open("rb") as file:
        start = file.read(4)
        if start in TiffImagePlugin.PREFIXES and (picture := tiff.read_tiff(path)):
            return picture
        try:
            image = Image.open(file, formats=_FORMATS)
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            check_pixels(MAX_PIXELS + 1)
            raise
        except UnidentifiedImageError:
            if start.startswith(b"\xff\xd8") and (picture := tiff.read_deep_jpeg(path.read_bytes())):
                return picture
            # These begin a PNG and a JPEG.
            if start.startswith((b"\x89PNG", b"\xff\xd8")):
                raise
            cause = "It is in no format of pictures that can be read."
            raise UnusableError(cause, "Export it as PNG or TIFF.") from None
        check_pixels(image.width * image.height)
        if image.format == "PNG" and ";16" in str(image.tile[0].args):
            return tiff.read_deep_png(path, image)
        if image.format in ("GIF", "WEBP") and getattr(image, "is_animated", False):
            raise UnusableError("It holds several frames.", "Save the frame of interest as a file of its own.")
        upright = ImageOps.exif_transpose(image)
        return Picture(np.asarray(upright, dtype=np.float32) if image.mode[0] in "IF" else _colours(upright))


def _colours(image: Image.Image) -> NDArray[np.uint8]:
    if image.has_transparency_data:
        # What lies under a transparent pixel is never seen, and can be anything.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))
