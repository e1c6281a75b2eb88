"""Tells tissue from everything else on a bright-field slide.

Brightness cannot do that: fat is nearly as pale as glass, and lymphocytes as dark as ink. But tissue has detail in
colour, whereas glass, borders and ink are even, and dust and shadows are grey.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from fedstudy.arrays import Ints, Mask

Colours = NDArray[np.uint8]  # [y, x, colour]

OVERVIEW_MICRONS, DETAIL_MICRONS = 8.0, 2.0  # the pixels at which a slide, and then each tile, is judged
_FAT_CELL, _SPECK = 120.0, 40.0  # microns across
_AMONG_CELLS = 21  # pixels of a tile
# Differences between neighbouring pixels, of 255.
_FAINT, _DETAIL, _HUE = 6, 10, 4
_STAINED = 25  # between a pixel's colours
_DARK, _NO_RED = 140, 75
_LEAST_DETAIL, _MOST_EVEN, _MOST_INK = 0.08, 0.2, 0.1  # shares of a tile
# Any first part of the cells in this order lies evenly over a plane (Roberts's R2 sequence).
_EVEN_STEPS = np.array([0.7548776662466927, 0.5698402909980532])


def _contrast(values: NDArray[np.integer], size: int = 3) -> NDArray[np.integer]:
    return np.asarray(ndimage.maximum_filter(values, size) - ndimage.minimum_filter(values, size))


def marked(overview: Colours) -> Mask:
    """Marks the pixels of an overview that may not be bare glass."""
    lowest = overview.min(axis=2)
    return np.asarray((_contrast(lowest) >= _FAINT) | (overview.max(axis=2) - lowest >= _STAINED))


def candidates(marks: Mask, pixels: int, microns: float) -> Ints:
    """Returns the cells [cell, (column, row)] that are half covered, in an order that spreads them evenly.

    A cell has so many `pixels` a side, each of so many `microns`. Specks do not count, and the holes in fat do.
    """
    pieces = ndimage.label(marks)[0]
    marks = marks & (np.bincount(pieces.ravel()) >= (_SPECK / microns) ** 2)[pieces]
    reach = round(_FAT_CELL / microns / 2)
    grown = ndimage.maximum_filter(np.pad(marks, reach + 1), 2 * reach + 1)
    closed = ndimage.minimum_filter(grown, 2 * reach + 1)[reach + 1 : -reach - 1, reach + 1 : -reach - 1]
    shares = closed.reshape(len(marks) // pixels, pixels, -1, pixels).mean(axis=(1, 3))
    cells = np.argwhere(shares >= 0.5)[:, ::-1]
    return cells[np.argsort(cells @ _EVEN_STEPS % 1, kind="stable")]


def is_tissue(tile: Colours, leave_out_ink: bool) -> bool:
    """Says whether a tile shows stained detail, and little that is dark and even or has the colour of a pen."""
    red, green, blue = np.moveaxis(tile.astype(np.int16), 2, 0)
    lowest, highest = tile.min(axis=2), tile.max(axis=2)
    hues = np.maximum(_contrast(red - green), _contrast(blue - green))
    detail = (_contrast(lowest) >= _DETAIL) & (hues >= _HUE)
    even = (lowest < _DARK) & (np.maximum(_contrast(lowest, 5), _contrast(highest, 5)) < _DETAIL)
    if detail.mean() < _LEAST_DETAIL or even.mean() > _MOST_EVEN:
        return False
    # Haematoxylin, eosin and DAB absorb about as much green as red, or more, and even among lymphocytes some red
    # light passes. Under blue, green or black ink that is not so.
    ink = ((green - red > 15) & (red < 0.75 * green)) | (ndimage.maximum_filter(red, _AMONG_CELLS) < _NO_RED)
    return not (leave_out_ink and ink.mean() > _MOST_INK)
