"""Products of matrices. At a network's sizes, calling BLAS and its packing of the factors cost more than the sums."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedstudy.compiling.lanes import (
    TILE,
    Pointer,
    cell,
    lane_count,
    load,
    multiply_add,
    store,
    transpose_tile,
    zeros,
)
from fedstudy.models.neural.kernels.arithmetic import Singles, part


@part
def product(
    out: tuple[Pointer, int], left: tuple[Pointer, int, int], right: tuple[Pointer, int], shape: tuple[int, int, int]
) -> None:
    """Multiplies `left` [row, inner] by `right` [inner, column]. `shape` is (rows, inners, columns).

    Each matrix comes with the way to its next row, and `left` with that to its next column too. Columns go by whole
    lanes, so up to LANES cells after the end of a row are read in `right`, and written in `out`. Where those begin the
    next row they are written again, since the tiles go from right to left.
    """
    (target, stride), (factors, down, across), (source, source_stride) = out, left, right
    (rows, inners, columns), width = shape, lane_count(target)
    if rows == 1:
        for column in range(0, columns, width):
            total = zeros(target)
            for inner in range(inners):
                total = multiply_add(factors[inner * across], load(source, inner * source_stride + column), total)
            store(target, column, total)
        return
    # Six rows at a time fill the registers. Past the end, the last row is worked out again.
    for a in range(0, rows, 6):
        last = rows - 1
        b, c, d, e, f = min(a + 1, last), min(a + 2, last), min(a + 3, last), min(a + 4, last), min(a + 5, last)
        for column in range((columns - 1) // width * width, -1, -width):
            of_a = of_b = of_c = of_d = of_e = of_f = zeros(target)
            for inner in range(inners):
                shared = load(source, inner * source_stride + column)
                of_a = multiply_add(factors[a * down + inner * across], shared, of_a)
                of_b = multiply_add(factors[b * down + inner * across], shared, of_b)
                of_c = multiply_add(factors[c * down + inner * across], shared, of_c)
                of_d = multiply_add(factors[d * down + inner * across], shared, of_d)
                of_e = multiply_add(factors[e * down + inner * across], shared, of_e)
                of_f = multiply_add(factors[f * down + inner * across], shared, of_f)
            store(target, a * stride + column, of_a)
            store(target, b * stride + column, of_b)
            store(target, c * stride + column, of_c)
            store(target, d * stride + column, of_d)
            store(target, e * stride + column, of_e)
            store(target, f * stride + column, of_f)


@part
def transpose(target: Singles, source: Singles, rows: tuple[int, int], columns: tuple[int, int]) -> None:
    """Copies the whole tiles that cover these spans of `source`."""
    for row in range(rows[0], rows[1], TILE):
        for column in range(columns[0], columns[1], TILE):
            transpose_tile(cell(target, (column, row)), target.shape[1], cell(source, (row, column)), source.shape[1])


@part
def row_sums(sums: NDArray[Any], matrix: Pointer, stride: int, columns: int) -> None:
    for row in range(len(sums)):
        total = np.float32(0)
        for column in range(columns):
            total += matrix[row * stride + column]
        sums[row] = total
