"""A 2D picture as a viewer would show it, whatever its format, colour mode and depth."""

import hashlib
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence, TiffImagePlugin

from fedstudy.data.imaging.listing import is_dicom
from fedstudy.data.imaging.originals import Rendering, UnusableError
from fedstudy.data.imaging.stains import macenko

MAX_PIXELS = 80_000_000  # just under where Pillow starts to warn
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP")
_TILE_IT = "Cut it into tiles, or scale it down."


@dataclass(frozen=True)
class Picture:
    values: NDArray[Any]  # [y, x] or [y, x, colour]. Only uint8 is ready to show
    window: tuple[float, ...] | None = None  # the file's own
    inverted: bool = False

    def digest(self, masked: bool = True) -> str:
        about = repr((self.values.shape, self.values.dtype.name, self.window, self.inverted))
        return hashlib.sha256(about.encode() + self.values.tobytes()).hexdigest()

    def facts(self) -> dict[str, float]:
        return {"height": self.values.shape[0], "width": self.values.shape[1]}

    def shown(self, window: tuple[float, ...] | None = None) -> Image.Image:
        """In 8-bit colour. Deeper values are stretched between the window's ends, else between their own extremes."""
        values = self.values
        if values.dtype != np.uint8:
            known = values[np.isfinite(values)]
            low, high = window or self.window or (float(known.min()), float(known.max()))
            scaled = np.nan_to_num((values.astype(np.float64) - low) / ((high - low) or 1))
            values = np.rint(scaled.clip(0, 1) * 255).astype(np.uint8)
        return Image.fromarray(255 - values if self.inverted else values).convert("RGB")

    def render(self, rendering: Rendering) -> NDArray[np.uint8]:
        square = (rendering.size, rendering.size)
        small = np.asarray(self.shown(rendering.window).resize(square, Image.Resampling.BICUBIC))
        return macenko(small) if rendering.macenko else small


def check_pixels(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise UnusableError(f"It has over {MAX_PIXELS // 1_000_000} million pixels.", _TILE_IT)


def check_pages(sizes: list[int]) -> None:
    """Of a TIFF's first two. Smaller pages are thumbnails or a pyramid's levels."""
    if len(sizes) > 1 and sizes[1] >= sizes[0]:
        raise UnusableError("It holds several pictures.", "Save each page as a file of its own.")


def read_picture(path: Path) -> Picture:
    if path.is_dir():
        raise UnusableError("It is a folder, not a picture.", 'For DICOM series, set data.kind = "volume".')
    picture = _read(path)
    if picture.values.dtype.kind == "f" and not np.isfinite(picture.values).any():
        raise UnusableError("None of its pixels holds a number.", "Export it again.")
    return picture


def _read(path: Path) -> Picture:
    from fedstudy.data.imaging import deep

    if is_dicom(path):
        from fedstudy.data.imaging.dicom import read_dicom_picture

        return read_dicom_picture(path)
    with path.open("rb") as file:
        if file.read(4) in TiffImagePlugin.PREFIXES and (picture := deep.read_deep_tiff(path)):
            return picture
    try:
        opened = Image.open(path, formats=_FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        check_pixels(MAX_PIXELS + 1)
        raise
    with opened as image:
        check_pixels(image.width * image.height)
        if image.format == "PNG" and ";16" in str(image.tile[0].args):
            return deep.read_deep_png(path, image)
        if image.format == "TIFF":
            check_pages([page.width * page.height for page in islice(ImageSequence.Iterator(image), 2)])
            image.seek(0)
        return Picture(_colours(ImageOps.exif_transpose(image)))


def _colours(image: Image.Image) -> NDArray[np.uint8]:
    if image.has_transparency_data:
        # What lies under a transparent pixel is never seen, and can be anything.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))
