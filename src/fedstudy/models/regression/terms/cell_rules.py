"""Decides from counts of patients which products of two columns may be summed.

A regression's sums can be combined into a sum over any function that its columns span. If such a function is 0 for all
but a few patients, that sum shows their records. So the two columns are cut into cells, and a product is kept only if
the cells of min_count patients tell it from the terms before it. A function that is 0 in all those cells then holds
no product. This covers a small cell of two reference levels too, which has no column of its own.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask

_ROUNDING = 1e-7


class Axis(NamedTuple):
    """How one column is cut. A number's stretch holds the values that are nearer to its point than to any other."""

    kind: Literal["levels", "spline", "line"]
    points: Floats  # a value for each cell, rising: the levels' places, a spline's knots, or a number's landmarks

    def cells(self, values: Floats) -> Ints:
        return np.searchsorted((self.points[:-1] + self.points[1:]) / 2, values)


class Crossing(NamedTuple):
    """Two columns' cells, with the values that their terms have at each cell's points."""

    axes: tuple[Axis, Axis]
    first: Floats  # [cell of the first axis, its term]
    second: Floats

    def safe_products(self, patients: Floats, min_count: int, wanted: Mask, at_one_site: bool = False) -> Mask:
        """Marks which of the `wanted` products can be kept, given the patients [cell, cell].

        Products are in the order of the second column's terms, and within each in that of the first's. One that the
        patients do not determine is left out, but `at_one_site` it passes if it is 0 there, as it then shows nothing.
        """
        unsure = self._held(patients) if at_one_site else np.ones(patients.shape, dtype=bool)
        tried = (self._told_apart(full.ravel(), unsure.ravel(), wanted) for full in self._full(patients, min_count))
        return max(tried, key=np.count_nonzero)

    def _held(self, patients: Floats) -> Mask:
        """Marks the cells that the patients' values may lie in. A stretch's values are not all at its point."""
        numbers = tuple(at for at, axis in enumerate(self.axes) if axis.kind != "levels")
        return np.broadcast_to(patients.sum(axis=numbers, keepdims=True) > 0, patients.shape)

    def _full(self, patients: Floats, min_count: int) -> Iterator[Mask]:
        """Yields ways to mark cells that each stand for min_count patients. A straight line's stretches may merge."""
        lines = [axis.kind == "line" for axis in self.axes]
        if not any(lines):
            yield patients >= min_count
        elif not all(lines):
            yield _merged(patients.T, min_count).T if lines[0] else _merged(patients, min_count)
        else:
            for cut in range(max(len(patients) - 1, 1)):
                halves = np.zeros_like(patients)
                halves[cut] += patients[: cut + 1].sum(axis=0)
                halves[-1] += patients[cut + 1 :].sum(axis=0)
                yield _merged(halves, min_count)

    def _told_apart(self, full: Mask, unsure: Mask, wanted: Mask) -> Mask:
        """Takes the terms in turn, and removes from each what the earlier ones explain of it in the `full` cells."""
        first, second = _even(self.first), _even(self.second)
        first, second = np.repeat(first, len(second), axis=0), np.tile(second, (len(first), 1))
        single = np.column_stack([np.ones(len(full)), first, second]).T
        products = (second[:, :, None] * first[:, None]).reshape(len(full), -1).T
        safe, basis = np.zeros(len(single) + len(products), dtype=bool), np.zeros((0, len(full)))
        for at in np.flatnonzero(np.append(np.ones(len(single), dtype=bool), wanted)):
            rest = single[at] if at < len(single) else products[at - len(single)]
            for _ in range(2):  # the second time removes the rounding of the first
                rest = rest - (basis[:, full] @ rest[full]) @ basis
            if (length := np.linalg.norm(rest[full])) > _ROUNDING:
                basis = np.vstack([basis, rest / length])
            safe[at] = length > _ROUNDING or not (np.abs(rest[unsure]) > _ROUNDING).any()
        return safe[len(single) :]


def _even(terms: Floats) -> Floats:
    """Gives each term a range of 1 and the value 0 in the first cell, so that one tolerance suits any units."""
    spread = np.ptp(terms, axis=0)
    return np.asarray((terms - terms[0]) / np.where(spread > 0, spread, 1))


def _merged(patients: Floats, min_count: int) -> Mask:
    """Joins each row's cells from the left into runs of min_count patients, and marks the last cell of each run."""
    ends, run = np.zeros(patients.shape, dtype=bool), np.zeros(len(patients))
    for at, cells in enumerate(patients.T):
        ends[:, at] = run + cells >= min_count
        run = np.where(ends[:, at], 0, run + cells)
    return ends
