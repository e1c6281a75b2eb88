"""The compiled loops over a site's rows. A node's rows are a span of `order`, in which they keep rising."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints
from fedstudy.compiling.compiler import compiled
from fedstudy.compiling.lanes import cell, prefetch

Codes = NDArray[np.uint16]
Order = NDArray[np.uint32]

_LANES = 4  # a row's gradient, hessian and share, padded so that one instruction adds them
_INPUTS_AT_ONCE = 32  # so that their sums stay in the cache
_AHEAD = 12  # rows


@intrinsic  # type: ignore[untyped-decorator]
def _add_lanes(typing: Any, sums: Any, place: Any, lanes: Any) -> Any:
    """Does `sums[place] += lanes` in one step. Numba would add the lanes one by one."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        kind = ir.VectorType(ir.DoubleType(), _LANES)
        first = builder.bitcast(context.make_array(sums)(context, builder, given[0]).data, kind.as_pointer())
        target, vector = builder.gep(first, [given[1]]), ir.Constant(kind, None)
        for lane in range(_LANES):
            vector = builder.insert_element(vector, builder.extract_value(given[2], lane), ir.IntType(32)(lane))
        builder.store(builder.fadd(builder.load(target, align=8), vector), target, align=8)

    return types.void(sums, types.intp, lanes), generate


@compiled
def histograms_of(spans: Ints, order: Order, codes: Codes, starts: Ints, figures: Floats) -> Floats:
    """Returns [node, bin, (gradient, hessian, patients)]. A span is (start, stop, output), and codes are [row, input].

    `starts` has each input's first bin, and then the number of bins.
    """
    sums, inputs = np.empty((len(spans), starts[-1], 3)), len(starts) - 1
    widest = 0
    for first in range(0, inputs, _INPUTS_AT_ONCE):
        widest = max(widest, starts[min(first + _INPUTS_AT_ONCE, inputs)] - starts[first])
    # Numba aligns its arrays to 32 bytes, so no bin lies across two lines of the cache.
    scratch = np.zeros((widest, _LANES))
    for node in range(len(spans)):
        rows, own = order[spans[node, 0] : spans[node, 1]], figures[spans[node, 2]]
        for first in range(0, inputs, _INPUTS_AT_ONCE):
            last = min(first + _INPUTS_AT_ONCE, inputs)
            places = starts[first:last] - starts[first]
            for number in range(len(rows)):
                # A deep node's rows lie far apart, and waiting for each would take longer than adding it.
                row, later = rows[number], rows[min(number + _AHEAD, len(rows) - 1)]
                prefetch(cell(own, (later, 0)))
                prefetch(cell(own, (later, 2)))
                prefetch(cell(codes, (later, first)))
                prefetch(cell(codes, (later, last - 1)))
                lanes = (own[row, 0], own[row, 1], own[row, 2], 0.0)
                for at in range(np.uint64(last - first)):
                    _add_lanes(scratch, places[at] + codes[row, np.uint64(first) + at], lanes)
            found = sums[node, starts[first] : starts[last]]
            for place in range(len(found)):
                for lane in range(3):
                    found[place, lane] = scratch[place, lane]
            scratch[: len(found)] = 0
    return sums


@compiled
def part_rows(splits: Ints, known: int, spans: Ints, order: Order, codes: Codes, spare: Order) -> None:
    """Moves each split's rows to its children, which are numbered from `known`. Codes are [input, row]."""
    for number in range(len(splits)):
        node, column, cut, gaps_right = (
            splits[number, 0],
            codes[splits[number, 1]],
            splits[number, 2],
            splits[number, 3] == 0,
        )
        start, stop, output = spans[node, 0], spans[node, 1], spans[node, 2]
        rows, lefts, rights = order[start:stop], np.uint64(0), np.uint64(0)
        for at in range(len(rows)):
            # The row is written to both sides, since a branch here could not be predicted.
            rows[lefts] = spare[rights] = row = rows[at]
            right = np.uint64((column[row] >= cut) | ((column[row] == 0) & gaps_right))
            lefts, rights = lefts + (np.uint64(1) - right), rights + right
        middle = start + np.int64(lefts)
        for at in range(stop - middle):
            order[middle + at] = spare[at]
        left = known + 2 * number
        spans[left, 0], spans[left, 1], spans[left, 2] = start, middle, output
        spans[left + 1, 0], spans[left + 1, 1], spans[left + 1, 2] = middle, stop, output
        spans[node, 1] = start


@compiled
def add_leaves(logits: Floats, values: Floats, spans: Ints, order: Order) -> None:
    for node in range(len(values)):
        own = logits[spans[node, 2]]
        for row in order[spans[node, 0] : spans[node, 1]]:
            own[row] += values[node]


@compiled
def in_fixed_point(figures: Floats, gradients: Floats, hessians: Floats, weights: Floats) -> None:
    """Fills in [output, row, (gradient, hessian, ...)]."""
    for output in range(len(figures)):
        for row in range(len(weights)):
            figures[output, row, 0] = np.rint(gradients[output, row] * weights[row])
            # A hessian is never 0, so that only an empty cell has no hessian.
            figures[output, row, 1] = np.maximum(np.rint(hessians[output, row] * weights[row]), 1.0)
