"""Reads whole slides with OpenSlide.

A slide's label, its photograph of the glass and its metadata name the patient. So nothing is asked of a file but its
resolution, the bounds of its scan, and pixels from the pyramid.
"""

import math
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import openslide
from PIL import Image

from fedstudy.data.imaging.listing import dicom_files
from fedstudy.data.imaging.originals import Cut, Survey, UnusableError
from fedstudy.data.imaging.pictures.picture import Picture
from fedstudy.data.imaging.slides.tiling import COARSEST, ENLARGEMENT, FINEST, NO_TISSUE, Tiling
from fedstudy.data.imaging.slides.tissue import (
    DETAIL_MICRONS,
    OVERVIEW_MICRONS,
    Colours,
    candidates,
    is_tissue,
    marked,
)

_AT_ONCE = 2_048  # pixels a side that are read in one piece
_MOST_MICRONS = 200_000  # twice the side of the largest glass
_MOST_OVERVIEW = 16_000_000  # pixels
_LAST = threading.local()


class Slide:
    """An open slide. Places and lengths are in microns, from the top left of what was scanned."""

    def __init__(self, path: Path, stated: float | None = None) -> None:
        """`stated` is the resolution of a file that gives none."""
        path = _one_series(path) if path.is_dir() else path
        # OpenSlide would call a closed file an unknown format.
        path.open("rb").close()
        if openslide.OpenSlide.detect_format(path) is None:
            cause = "It is damaged, or in no format of whole slides that OpenSlide reads."
            raise UnusableError(cause, "Copy it again, with any folder of its name, or export a tiled pyramidal TIFF.")
        self._file = file = openslide.OpenSlide(path)
        own = [self._number(name, 0) for name in (openslide.PROPERTY_NAME_MPP_X, openslide.PROPERTY_NAME_MPP_Y)]
        if not all(FINEST <= one <= COARSEST for one in own):
            if stated is None:
                cause = "It does not say how many microns a pixel is."
                raise UnusableError(cause, "Give the scanner's figure as microns_per_pixel in its source.")
            own = [stated, stated]
        self.resolution = np.array(own)
        corner = [
            self._number(name, 0) for name in (openslide.PROPERTY_NAME_BOUNDS_X, openslide.PROPERTY_NAME_BOUNDS_Y)
        ]
        sides = openslide.PROPERTY_NAME_BOUNDS_WIDTH, openslide.PROPERTY_NAME_BOUNDS_HEIGHT
        self._corner = np.array(corner)
        self.microns = np.array(list(map(self._number, sides, file.dimensions))) * self.resolution
        # In a plain TIFF, OpenSlide takes any smaller tiled page for a level, which a label could be.
        self._levels = [
            (level, scale)
            for level, (scale, size) in enumerate(zip(file.level_downsamples, file.level_dimensions, strict=True))
            if np.allclose(np.array(file.dimensions) / scale, size, rtol=0.01, atol=2)
        ]

    def _number(self, name: str, otherwise: float) -> float:
        return float(self._file.properties.get(name, otherwise))

    def close(self) -> None:
        self._file.close()

    def region(self, left: float, top: float, microns: float, width: int, height: int) -> Colours:
        """Returns a part of the slide in pixels of so many microns. What was not scanned is white."""
        scales = microns / self.resolution
        level, scale = max((one for one in self._levels if one[1] <= 1.05 * scales.min()), default=self._levels[0])
        wide, high = np.array([width, height]) * scales / scale
        if max(wide, high) > _AT_ONCE and max(width, height) > 1:
            half = max(width, height) // 2
            if width >= height:
                right = self.region(left + half * microns, top, microns, width - half, height)
                return np.hstack([self.region(left, top, microns, half, height), right])
            below = self.region(left, top + half * microns, microns, width, height - half)
            return np.vstack([self.region(left, top, microns, width, half), below])
        x, y = np.rint(self._corner + np.array([left, top]) / self.resolution).astype(int).tolist()
        read = self._file.read_region((x, y), level, (math.ceil(wide), math.ceil(high)))
        seen = Image.alpha_composite(Image.new("RGBA", read.size, "white"), read).convert("RGB")
        return np.asarray(seen.resize((width, height), Image.Resampling.BICUBIC, (0, 0, wide, high), 3))

    def tile(self, tiling: Tiling, column: int, row: int) -> Colours:
        side = tiling.microns
        return self.region(column * side, row * side, tiling.microns_per_pixel, tiling.tile, tiling.tile)


def _one_series(folder: Path) -> Path:
    """Returns a file of a DICOM slide, from which OpenSlide finds the others."""
    import pydicom

    files, tag = dicom_files(folder), "SeriesInstanceUID"
    if len({pydicom.dcmread(path, specific_tags=[tag], stop_before_pixels=True).get(tag) for path in files}) != 1:
        raise UnusableError("It is a folder, and does not hold one DICOM slide.", "Give each slide its own folder.")
    return files[0]


def survey(path: Path, cut: Cut) -> Survey:
    """Finds the tiles to take. They depend on nothing but the slide's pixels and the tiling."""
    tiling = cut.tiling
    with closing(Slide(path, cut.stated)) as slide:
        if (own := float(slide.resolution.max())) > ENLARGEMENT * tiling.microns_per_pixel:
            cause = f"It has {own:.2g} microns per pixel, too coarse for tiles of {tiling.microns_per_pixel:g}."
            raise UnusableError(cause, "Scan it again, or ask for a higher data.slides.microns_per_pixel.")
        if slide.microns.max() > _MOST_MICRONS:
            raise UnusableError("By its resolution, it is wider than any glass.", "Export it with the right one.")
        cells: list[tuple[int, int]] = []
        for column, row in _candidates(slide, tiling):
            tile, side = Image.fromarray(slide.tile(tiling, column, row)), round(tiling.microns / DETAIL_MICRONS)
            judged = tile.resize((side, side), Image.Resampling.BOX) if side < tiling.tile else tile
            cells += [(column, row)] * is_tissue(np.asarray(judged), tiling.leave_out_ink)
            if len(cells) == tiling.most_tiles:
                break
    if not cells:
        remedy = "Look at it: only stained sections in bright field are recognised."
        raise UnusableError("No tile of it is half covered by tissue.", remedy, NO_TISSUE)
    # A file is read fastest row by row.
    return Survey(sorted(cells, key=lambda cell: cell[::-1]))


def _candidates(slide: Slide, tiling: Tiling) -> list[list[int]]:
    # Scanners that round a slide's width differently still get the same grid.
    columns, rows = ((slide.microns + slide.resolution) // tiling.microns).astype(int).tolist()
    if not columns * rows:
        return []
    pixels = max(min(round(tiling.microns / OVERVIEW_MICRONS), math.isqrt(_MOST_OVERVIEW // (columns * rows))), 1)
    microns, width, height = tiling.microns / pixels, columns * pixels, rows * pixels
    bands = (
        marked(slide.region(0, top * microns, microns, width, min(height - top, _AT_ONCE // 4)))
        for top in range(0, height, _AT_ONCE // 4)
    )
    found: list[list[int]] = candidates(np.vstack(list(bands)), pixels, microns).tolist()
    return found


def read_tile(path: Path, cut: Cut) -> Picture:
    """Reads one tile. Each thread keeps its last slide open, since opening one takes longer than reading a tile."""
    assert cut.cell
    key = path, cut.stated, path.stat().st_mtime_ns
    # It is taken out meanwhile, because after one error OpenSlide refuses everything else.
    last, slide = vars(_LAST).pop("slide", (None, None))
    slide = slide if last == key else Slide(path, cut.stated)
    picture = Picture(slide.tile(cut.tiling, *cut.cell))
    _LAST.slide = key, slide
    return picture


def resolution_of(path: Path) -> float | None:
    """Returns a slide's microns per pixel, or None if reading it will tell what is wrong."""
    try:
        with closing(Slide(path)) as slide:
            return float(slide.resolution.max())
    except (UnusableError, OSError, ValueError, openslide.OpenSlideError):
        return None
