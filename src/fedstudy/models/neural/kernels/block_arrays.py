"""The memory in which compiled steps pass a block of rows through a perceptron. Each thread needs its own."""

import math
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints
from fedstudy.compiling.lanes import LANES, TILE

BLOCK = 64  # rows
_LINE = 64  # bytes of the processor's cache


class Workspace(NamedTuple):
    """Each input, unit, output and rise has a place. Every array is padded, so that it can be used in whole lanes."""

    units: Ints  # the number of inputs, and then each layer's size
    frozen: int  # how many of the first layers stay as they are
    starts: Ints  # where each layer, and last the rises, begin among the parameters
    places: Ints  # where the inputs, each layer and last the rises begin among the places
    values: NDArray[np.float32]  # [place, row]: inputs and activations
    by_row: NDArray[np.float32]  # [row, place]: the same again
    slopes: NDArray[np.float32]  # [place, row]: of each row's loss, before any ReLU
    spare: NDArray[np.float32]  # [unit, row]
    losses: Floats  # [row]
    gradients: NDArray[np.float32]  # [(the batch's, the latest block's), parameter]

    @classmethod
    def of(cls, units: list[int], frozen: int, parameters: int, rows: int) -> "Workspace":
        starts = [0, *accumulate((inputs + 1) * outputs for inputs, outputs in pairwise(units))]
        places, room = [0, *accumulate(_whole(count, TILE) for count in units)], _whole(rows, LANES)
        return cls(
            np.array(units),
            frozen,
            np.array(starts),
            np.array(places),
            _aligned((places[-2], room), np.float32),
            _aligned((room, _whole(places[-2] + TILE, LANES)), np.float32),
            _aligned((places[-1] + parameters - starts[-1], room), np.float32),
            _aligned((max(units[1:]), room), np.float32),
            np.zeros(room),
            np.zeros((2, parameters + LANES), np.float32),
        )


class Clipping(NamedTuple):
    """A workspace's arrays in double precision, so that rounding cannot carry a patient past the clipping norm."""

    slopes: Floats
    by_row: Floats
    gradient: Floats
    norms: Floats  # [2, row]
    factors: Floats  # [row]

    @classmethod
    def of(cls, work: Workspace) -> "Clipping":
        slopes, by_row = _aligned(work.slopes.shape, np.float64), _aligned(work.by_row.shape, np.float64)
        return cls(slopes, by_row, np.zeros(work.gradients.shape[1]), np.zeros((2, len(by_row))), np.zeros(len(by_row)))


def _whole(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _aligned(shape: tuple[int, ...], kind: type[np.generic]) -> NDArray[Any]:
    """Returns zeros that start with a line of the cache, so that no lanes lie across two."""
    spare = np.zeros(math.prod(shape) + _LINE, kind)
    return np.ndarray(shape, kind, spare, -spare.ctypes.data % _LINE)
