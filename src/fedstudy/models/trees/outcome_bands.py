"""Gathers a number or a count into bands, and lets trees see only each band's mean.

A sum of gradients is a sum of outcomes. Two cells of different trees can differ by one patient, and so give that
patient's outcome. With bands it is a mean that at least min_count patients share, and no leaf follows one extreme.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.data.records import Rows
from fedstudy.federation.state import TypedState
from fedstudy.outcomes.amounts.amount_outcomes import AMOUNT, EXPOSURE, AmountOutcome
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.step import FromSums, Step, trials_in
from fedstudy.preprocess.steps.bisection import Bisection, Cells, roundest

_MIDDLE_BANDS = 32  # a band in the middle holds one in so many patients. Towards the ends, each holds half of the last
_MOST_BANDS = 96
_PRECISION = 0.001  # of the spread of the means, so that the last digits of a sum cannot change a tree


@dataclass(frozen=True)
class Bands(TypedState):
    """One trial's bands. A line is a number, or a count's rate or exposure."""

    band_edges: Floats  # [line, edge], padded with infinity
    band_means: Floats | None = None  # [line, band]

    def places(self, values: Floats) -> Ints:
        """Returns each row's bands, as [line, row]."""
        each = zip(self.band_edges, _lines(values).T, strict=True)
        return np.stack([edges.searchsorted(own, side="right") for edges, own in each])

    def blurred(self, values: Floats) -> Floats:
        """Returns the outcome's values as trees see them."""
        assert self.band_means is not None
        means = np.take_along_axis(self.band_means, self.places(values), axis=1).T
        return means * _divisors(means)


def _divisors(values: Floats) -> Floats:
    """A count is banded by its rate, so that one with a large exposure keeps its proportion to it."""
    divisors = np.ones_like(values)
    if values.shape[1] > EXPOSURE:
        divisors[:, AMOUNT] = values[:, EXPOSURE]
    return divisors


def _lines(values: Floats) -> Floats:
    return values / _divisors(values)


def band_search(pipeline: Pipeline) -> list[Step]:
    """Returns the steps that add `Bands` to the fitted preprocessing, where the outcome and the rules call for them."""
    least = pipeline.rules.min_count
    return [_BandEdges(least), _BandMeans()] * (least > 1 and isinstance(pipeline.schema.outcome, AmountOutcome))


@dataclass(frozen=True)
class _BandEdges(Bisection):
    def values(self, state: State, rows: Rows) -> Floats:
        assert rows.values is not None
        return _lines(rows.values)

    @property
    def passes(self) -> int:
        return 20

    def wanted(self, cells: Cells) -> Mask:
        reached, everyone = cells.below[..., 1], cells.below[:, -1:, 1]
        return 2 * cells.patients > _fill(reached - cells.patients, reached, everyone)

    def found(self, fitted: State, cells: Cells) -> State:
        edges = np.full((len(cells.points), _MOST_BANDS - 1), np.inf)
        for own, points, (*reached, everyone) in zip(edges, cells.points, cells.below[..., 1], strict=True):
            start, made = 0.0, 0
            for point, end in zip(points, reached, strict=True):
                enough = min(end - start, everyone - end) > self.min_count - 1
                if enough and end - start >= _fill(start, end, everyone) and made < len(own):
                    own[made], start, made = point, end, made + 1
        return fitted | Bands(edges.reshape(trials_in(fitted), -1, _MOST_BANDS - 1)).arrays()


def _fill(start: Floats | float, end: Floats, everyone: Floats) -> Floats:
    """Returns the patients that fill a band, from how many lie below its start and its end."""
    return np.asarray(np.minimum(everyone / _MIDDLE_BANDS, np.minimum(start, everyone - end)))


class _BandMeans(FromSums):
    sums: ClassVar = "sums of the outcome over bands of neighbouring values"

    def summarise(self, state: State, rows: Rows) -> State:
        assert rows.values is not None
        places = Bands.of(state).places(rows.values)

        def summed(amounts: Floats) -> Floats:
            return np.stack([np.bincount(*line, _MOST_BANDS) for line in zip(places, amounts.T, strict=True)])

        return {"amounts": summed(rows.values), "divisors": summed(_divisors(rows.values))}

    def update(self, state: State, sums: State) -> State:
        held = sums["divisors"] > 0
        means = np.divide(sums["amounts"], sums["divisors"], out=np.zeros(held.shape), where=held)
        # The second term keeps the digits of a small rate or exposure.
        reach = np.minimum(np.std(means, axis=1, keepdims=True, where=held | ~held.any()), np.abs(means))
        return state | {"band_means": roundest(means, _PRECISION * np.where(reach > 0, reach, 1e-6 * np.abs(means)))}
