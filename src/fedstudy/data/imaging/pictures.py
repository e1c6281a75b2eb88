"""A 2D picture as a viewer would show it, whatever its format, colour mode and depth."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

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

    def digest(self) -> str:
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


def read_picture(path: Path) -> Picture:
    if path.is_dir():
        raise UnusableError("It is a folder, not a picture.", 'For DICOM series, set data.kind = "volume".')
    if is_dicom(path):
        from fedstudy.data.imaging.dicom import read_dicom_picture

        return read_dicom_picture(path)
    try:
        opened = Image.open(path, formats=_FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        check_pixels(MAX_PIXELS + 1)
        raise
    with opened as image:
        check_pixels(image.width * image.height)
        _refuse_stack(image)
        if image.mode in ("RGB", "RGBA") and ";16" in str(image.tile[0].args):
            return Picture(_deep_colour(path, image))
        return Picture(_values(ImageOps.exif_transpose(image)))


def _refuse_stack(image: Image.Image) -> None:
    """Smaller pages are thumbnails or a pyramid's levels."""
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        first = image.size
        image.seek(1)
        if image.size[0] * image.size[1] >= first[0] * first[1]:
            raise UnusableError("It holds several pictures.", "Save each page as a file of its own.")
        image.seek(0)


def _values(image: Image.Image) -> NDArray[Any]:
    if image.mode.startswith(("I", "F")):
        return np.asarray(image).astype(np.float32)
    if image.has_transparency_data:
        # What lies under a transparent pixel is never seen, and can be anything.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def _deep_colour(path: Path, image: Image.Image) -> NDArray[np.float32]:
    """Pillow keeps only the upper byte, of which a 12-bit camera uses a sixteenth."""
    import SimpleITK

    image.load()
    values = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path, imageIO=f"{image.format}ImageIO"))
    colours = values[..., :3] if values.shape[-1] > 2 else values[..., 0]
    opacity = values[..., -1:] / 65_535 if image.mode == "RGBA" else np.ones((1, 1, 1))
    return np.asarray(colours * (opacity if colours.ndim == 3 else opacity[..., 0]), dtype=np.float32)
