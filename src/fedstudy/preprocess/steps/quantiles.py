"""Finds medians and the bounds of `minmax`, as nearly as cells of min_count patients allow. At 1 they are exact."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.data.records import Rows
from fedstudy.preprocess.steps.bisection import Bisection, Cells, roundest


@dataclass(frozen=True)
class _Quantiles(Bisection):
    """Adds two values for each column to the state, under `name`."""

    columns: list[int]

    name: ClassVar[str]
    is_independent = True

    @abstractmethod
    def ranks(self, cells: Cells) -> Floats:
        """Returns the two ranks to find in each line, counted from 0."""

    def values(self, state: State, rows: Rows) -> Floats:
        return rows.features[:, self.columns]

    @property
    def passes(self) -> int:
        return 16 if self.min_count > 1 else 100

    def wanted(self, cells: Cells) -> Mask:
        wanted = np.zeros(cells.rows.shape, dtype=bool)
        np.put_along_axis(wanted, self._holding(cells), True, axis=1)
        return wanted

    def found(self, fitted: State, cells: Cells) -> State:
        held = self._holding(cells)
        parts = cells.lows, cells.highs, cells.rows, cells.below[..., 0]
        lows, highs, rows, ends = (np.take_along_axis(part, held, 1) for part in parts)
        shared = np.take_along_axis(cells.divisible(self.min_count), held, 1)
        # A cell with no far end stands for its near one.
        lows, highs = np.where(np.isinf(lows), highs, lows), np.where(np.isinf(highs), lows, highs)
        lows, highs = (np.where(np.isinf(side), cells.mean[:, None], side) for side in (lows, highs))
        within = (self.ranks(cells) + 0.5 - ends + rows) / np.maximum(rows, 1)
        between = roundest(lows + within * (highs - lows), (highs - lows) / 10)
        # A cell that is still crowded has closed in on a value that many patients share.
        values = np.where(shared | (lows == highs), lows, between)
        return fitted | {self.name: values.reshape(len(values) // len(self.columns), -1, 2)}

    def _holding(self, cells: Cells) -> Ints:
        before = cells.below[:, None, :-1, 0] <= self.ranks(cells)[..., None]
        return np.asarray((before & np.isfinite(cells.points[:, None])).sum(axis=2))


@dataclass(frozen=True)
class Medians(_Quantiles):
    # Whether one site's counts can be seen. A cell that is crowded in the total may hold that site's oldest patient.
    by_site: bool = False

    name = "middle"

    @property
    def halvings_at_once(self) -> int:
        return 1 if self.by_site else 3

    def ranks(self, cells: Cells) -> Floats:
        last = np.maximum(cells.below[:, -1, 0] - 1, 0)
        return np.column_stack([np.floor(last / 2), np.ceil(last / 2)])


class Bounds(_Quantiles):
    """Finds the values that min_count patients reach or pass, at either end."""

    name = "bounds"

    def ranks(self, cells: Cells) -> Floats:
        rows, patients = cells.below[:, -1].T
        last = np.maximum(rows - 1, 0)
        inside = np.minimum(np.floor((self.min_count - 1) * rows / np.maximum(patients, 1)), last // 4)
        return np.column_stack([inside, last - inside])
