"""A 2D picture as a viewer would show it, whatever its format, colour mode and depth."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from fedstudy.data.imaging.listing import is_dicom
from fedstudy.data.imaging.originals import Rendering, UnusableError
from fedstudy.data.imaging.outlines import MOST_LABELS
from fedstudy.data.imaging.pictures.stains import macenko

MAX_PIXELS = 80_000_000  # just under where Pillow starts to warn
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "JPEG2000", "PPM")
_TILE_IT = "Cut it into tiles, or scale it down."


@dataclass(frozen=True)
class Picture:
    values: NDArray[Any]  # [y, x] or [y, x, colour]. Only uint8 is ready to show
    greys: NDArray[np.uint8] | None = None  # the same, in the file's own window or table
    inverted: bool = False

    def digest(self, masked: bool = True) -> str:
        about = repr((self.values.shape, self.values.dtype.name, self.inverted))
        greys = b"" if self.greys is None else self.greys.tobytes()
        return hashlib.sha256(about.encode() + self.values.tobytes() + greys).hexdigest()

    def facts(self) -> dict[str, float]:
        return {"height": self.values.shape[0], "width": self.values.shape[1], "flat": self._is_flat()}

    def _is_flat(self) -> bool:
        """A few colours on black, as a mask has."""
        # Most pictures show that they have more in one row.
        if len(pd.unique(self.values[len(self.values) // 2].ravel())) > 3 * MOST_LABELS:
            return False
        colours = [colour for _, colour in self.shown().getcolors(MOST_LABELS) or []]
        return len(colours) > 1 and (0, 0, 0) in colours

    def shown(self, window: tuple[float, ...] | None = None) -> Image.Image:
        """In 8-bit colour. Deeper values go by the window, else by the file's own, else by their extremes."""
        values, known = self.values, np.isfinite(self.values)
        if self.greys is not None and not window:
            values = self.greys
        elif values.dtype != np.uint8:
            low, high = window or (float(values[known].min()), float(values[known].max()))
            scaled = np.nan_to_num((values.astype(np.float64) - low) / ((high - low) or 1))
            values = np.rint(scaled.clip(0, 1) * 255).astype(np.uint8)
        # Padding is black, inverted or not.
        return Image.fromarray((255 - values if self.inverted else values) * ~np.isnan(self.values)).convert("RGB")

    def render(self, rendering: Rendering) -> NDArray[np.uint8]:
        square = (rendering.size, rendering.size)
        small = np.asarray(self.shown(rendering.window).resize(square, Image.Resampling.BICUBIC))
        return macenko(small) if rendering.macenko else small


def check_pixels(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise UnusableError(f"It has over {MAX_PIXELS // 1_000_000} million pixels.", _TILE_IT)


def read_picture(path: Path) -> Picture:
    if path.is_dir():
        raise UnusableError("It is a folder, not a picture.", 'For DICOM series, set data.kind = "volume".')
    picture = _read(path)
    if picture.values.dtype.kind == "f" and not np.isfinite(picture.values).any():
        raise UnusableError("None of its pixels holds a number.", "Export it again.")
    return picture


def _read(path: Path) -> Picture:
    from fedstudy.data.imaging.pictures import tiff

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
            raise UnusableError(
                "It is in no format of pictures that can be read.", "Export it as PNG or TIFF."
            ) from None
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
