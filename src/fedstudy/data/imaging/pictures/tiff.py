"""TIFF files, and PNGs and JPEGs of over 8 bits. Pillow keeps only the upper byte, which cameras hardly use."""

import re
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from fedstudy.data.imaging.originals import UnusableError
from fedstudy.data.imaging.pictures.picture import Picture, check_pixels

_GREY_OR_RGB = (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
# Those that every build of Pillow has: none, the faxes', LZW, JPEG, Deflate and PackBits.
_CLASSIC = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)


def read_deep_png(path: Path, image: Image.Image) -> Picture:
    values = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
    colours, turn = 3 if values.shape[-1] > 2 else 1, image.getexif().get(ExifTags.Base.Orientation, 1)
    return Picture(_seen(values, colours, values.shape[-1] > colours, turn))


def read_deep_jpeg(content: bytes) -> Picture | None:
    """Reads a JPEG of 9 to 16 bits. Returns None for others, or if the end is cut off: libjpeg would fill it in."""
    frames = re.findall(rb"\xff[\xc1-\xc3]\x00[\x0b\x11][\x09-\x10](..)(..)", content, re.DOTALL)
    if not frames or not content.rstrip(b"\0").endswith(b"\xff\xd9"):
        return None
    check_pixels(max(int.from_bytes(height) * int.from_bytes(width) for height, width in frames))
    return Picture(np.asarray(imagecodecs.jpeg8_decode(content)))


def read_tiff(path: Path) -> Picture | None:
    """Reads a TIFF file, or returns None if Pillow should convert its colours, as for a palette or CMYK."""
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        check_pixels(page.imagewidth * page.imagelength)
        # Smaller pages are thumbnails or a pyramid's levels.
        if page.imagedepth > 1 or any(other.size >= page.size for other in file.pages[1:2]):
            raise UnusableError("It holds several pictures.", "Save each page as a file of its own.")
        bits, plain = np.max(page.bitspersample), page.photometric in _GREY_OR_RGB
        needs_converting = bits < 8 or not plain or page.compression == COMPRESSION.OJPEG
        if bits <= 8 and page.compression in _CLASSIC and needs_converting:
            return None
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            raise UnusableError("Its compression is not one that can be read.", "Save it with LZW, or as PNG.")
        colours = 3 if page.photometric == PHOTOMETRIC.RGB else 1
        if not plain or bits < 8 or page.samplesperpixel > colours + 1:
            raise UnusableError("It is not plain grey or RGB of 8 bits or more.", "Save it as one of those.")
        # A codec may fill in what is missing.
        if np.add(page.dataoffsets, page.databytecounts).max() > file.filehandle.size:
            raise EOFError
        values = np.moveaxis(page.asarray(), 0, -1) if page.axes[0] == "S" else np.atleast_3d(page.asarray())
        transparent, turn = EXTRASAMPLE.UNASSALPHA in page.extrasamples, page.tags.valueof("Orientation", 1)
        inverted = page.photometric == PHOTOMETRIC.MINISWHITE
        if values.dtype == np.uint8:
            seen = np.atleast_3d(_seen(255 - values if inverted else values, colours, transparent, turn))
            return Picture(np.repeat(seen, 3 // colours, axis=-1))
        return Picture(_seen(values, colours, transparent, turn), inverted=inverted)


def _seen(values: NDArray[Any], colours: int, transparent: bool, orientation: int) -> NDArray[Any]:
    """Lays values [y, x, channel] over black, and turns them by their EXIF orientation."""
    seen = values[..., :colours].astype(np.uint8 if values.dtype == np.uint8 else np.float32)
    if transparent:
        opacity = values[..., colours:] / np.float32(1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max)
        seen = (np.rint(seen * opacity) if seen.dtype == np.uint8 else seen * opacity).astype(seen.dtype)
    if orientation in range(2, 9):
        flipped = [(), (1,), (0, 1), (0,)][(orientation - 1) % 4]
        seen = np.flip(seen.swapaxes(0, 1) if orientation > 4 else seen, flipped)
    return np.ascontiguousarray(seen if colours > 1 else seen[..., 0])
