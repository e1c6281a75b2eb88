"""A decoded 2D picture, and how a viewer would show it."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from fedstudy.data.imaging.listing import MOST_LABELS
from fedstudy.data.imaging.originals import Rendering, UnusableError
from fedstudy.data.imaging.pictures.stains import NORMALISERS

MAX_PIXELS = 80_000_000  # just under where Pillow starts to warn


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
        """Says whether the picture is a few colours on black, as a mask is."""
        # Most pictures show that they have more in one row.
        if len(pd.unique(self.values[len(self.values) // 2].ravel())) > 3 * MOST_LABELS:
            return False
        colours = [colour for _, colour in self.shown().getcolors(MOST_LABELS) or []]
        return len(colours) > 1 and (0, 0, 0) in colours

    def shown(self, window: tuple[float, ...] | None = None) -> Image.Image:
        """Converts it to 8-bit colour. Deeper values are scaled by `window`, the file's own, or their extremes."""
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
        return NORMALISERS[rendering.stains](small) if rendering.stains else small


def check_pixels(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        cause = f"It has over {MAX_PIXELS // 1_000_000} million pixels."
        raise UnusableError(
            cause, "Scale it down, or cut it into tiles. For whole slides, the study needs slides = true in [data]."
        )
