"""PNG and TIFF files of over 8 bits. Pillow keeps only a colour's upper byte, and a 12-bit camera hardly uses that."""

from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from fedstudy.data.imaging.originals import UnusableError
from fedstudy.data.imaging.pictures import Picture, check_pages, check_pixels


def read_deep_png(path: Path, image: Image.Image) -> Picture:
    values = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
    colours, turn = 3 if values.shape[-1] > 2 else 1, image.getexif().get(ExifTags.Base.Orientation, 1)
    return Picture(_seen(values, colours, values.shape[-1] > colours, turn))


def read_deep_tiff(path: Path) -> Picture | None:
    """None if it has 8 bits or fewer."""
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        if np.max(page.bitspersample) <= 8:
            return None
        check_pixels(page.imagewidth * page.imagelength)
        check_pages([page.size, *(other.size for other in file.pages[1:2])])
        colours = 3 if page.photometric == PHOTOMETRIC.RGB else 1
        known = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        if not known or page.imagedepth > 1 or page.samplesperpixel > colours + 1:
            raise UnusableError("It has over 8 bits, and is neither grey nor RGB.", "Save it as one of those.")
        values = np.moveaxis(page.asarray(), 0, -1) if page.axes[0] == "S" else np.atleast_3d(page.asarray())
        transparent, turn = EXTRASAMPLE.UNASSALPHA in page.extrasamples, page.tags.valueof("Orientation", 1)
        return Picture(_seen(values, colours, transparent, turn), inverted=page.photometric == PHOTOMETRIC.MINISWHITE)


def _seen(values: NDArray[Any], colours: int, transparent: bool, orientation: int) -> NDArray[np.float32]:
    """From [y, x, channel]: over black, and turned as EXIF numbers the eight ways."""
    seen = values[..., :colours].astype(np.float32)
    if transparent:
        seen *= values[..., colours:] / (1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max)
    if orientation in range(2, 9):
        flipped = [(), (1,), (0, 1), (0,)][(orientation - 1) % 4]
        seen = np.flip(seen.swapaxes(0, 1) if orientation > 4 else seen, flipped)
    return np.ascontiguousarray(seen if colours > 1 else seen[..., 0])
