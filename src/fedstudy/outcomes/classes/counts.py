"""Scored rows as counts that add up across sites. Every metric and curve is computed from these."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from fedstudy.arrays import Floats, Ints

if TYPE_CHECKING:
    from scipy.sparse import csr_array

FINE = 4_096  # shared bins for the figures over all sites
COARSE = 256  # bins for bootstrap replicates, which only measure spread

# Shared bins are even in asinh(logit): narrow where scores crowd, and reaching an overfitted model's extremes.
_REACH = float(np.arcsinh(40.0))


def log_probabilities(logits: Floats) -> Floats:
    result: Floats = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    return result


def predicted(logits: Floats, bars: Floats) -> Ints:
    """The class whose logit is highest above its bar. A risk that equals the threshold is a case."""
    if logits.shape[-1] > 2:
        return np.asarray((logits - bars).argmax(axis=-1))
    return np.asarray(logits[..., 1] - logits[..., 0] >= bars[..., 1] - bars[..., 0], dtype=np.int64)


def curve_classes(classes: int) -> range:
    """The classes that get a curve against the rest. Of two, only the positive one does."""
    return range(1 if classes == 2 else 0, classes)


def shared_grid(classes: int, bins: int) -> Floats:
    centres = np.sinh(((np.arange(bins) + 0.5) / bins * 2 - 1) * _REACH)
    return np.tile(centres, (len(curve_classes(classes)), 1))


def log_odds(logits: Floats) -> Floats:
    """[curve, row]: each curve's class against the rest."""
    curves = curve_classes(logits.shape[1])
    return np.array([logits[:, at] - np.logaddexp.reduce(np.delete(logits, at, 1), axis=1) for at in curves])


def shared_bins(odds: Floats, bins: int) -> Ints:
    return np.clip((np.arcsinh(odds) / _REACH + 1) / 2 * bins, 0, max(bins - 1, 0)).astype(np.int64)


def shared_edge(at: int, bins: int) -> float:
    """The logit at which a shared bin begins."""
    return float(np.sinh((at / bins * 2 - 1) * _REACH))


@dataclass(frozen=True)
class Counts:
    """Any leading axes of `cells` are separate groups, such as trials or bootstrap replicates."""

    cells: Floats  # [..., cell]: the confusion matrix, two sums of errors, then the histograms
    classes: int
    grid: Floats  # [curve, bin]: the logit that each bin stands for, rising
    untied: int = 0  # a bin of up to so many rows is taken to hold scores that were merged, and not equal ones

    @property
    def confusion(self) -> Floats:
        """[..., true class, predicted class]."""
        return self.cells[..., : self.classes**2].reshape(*self.cells.shape[:-1], self.classes, self.classes)

    @property
    def squared_error(self) -> Floats:
        return self.cells[..., self.classes**2]

    @property
    def log_loss(self) -> Floats:
        return self.cells[..., self.classes**2 + 1]

    @property
    def histograms(self) -> tuple[Floats, Floats]:
        """[..., curve, bin] of the other classes' rows, and of the curve's own."""
        both = self.cells[..., self.classes**2 + 2 :].reshape(*self.cells.shape[:-1], 2, *self.grid.shape)
        return both[..., 0, :, :], both[..., 1, :, :]

    def with_errors_of_bins(self) -> Self:
        """With the two sums of errors as if each score were its bin's, so that they say no more than the histograms."""
        (others, own), cells = self.histograms, self.cells.copy()
        # The log loss of a row of the other classes, and of one of the curve's own.
        high, low = np.logaddexp(0, self.grid), np.logaddexp(0, -self.grid)
        cells[..., self.classes**2] = (others * np.exp(-2 * low) + own * np.exp(-2 * high)).sum(axis=(-2, -1))
        cells[..., self.classes**2 + 1] = (others * high * (self.classes == 2) + own * low).sum(axis=(-2, -1))
        return replace(self, cells=cells)


@dataclass(frozen=True)
class Crowd:
    """Keeps a histogram from showing single patients."""

    patients: Ints  # [row]
    least: int

    def merged(self, scores: Floats) -> Floats:
        """Each score as the mean of its neighbours, who are `least` patients or more. Ties stay together."""
        order = np.argsort(scores, kind="stable")
        rising, patients = scores[order], self.patients[order].tolist()
        ends, seen = [], set()
        for at, may_end in enumerate((np.diff(rising, append=np.inf) > 0).tolist()):
            seen.add(patients[at])
            if may_end and len(seen) >= self.least:
                ends.append(at + 1)
                seen.clear()
        # Those who are left over join the last group.
        groups = np.empty(len(order), dtype=np.int64)
        groups[order] = np.searchsorted(ends[:-1], np.arange(len(order)), side="right")
        return np.asarray((np.bincount(groups, scores) / np.bincount(groups))[groups])


@dataclass(frozen=True)
class Marks:
    """What each row adds to which cell. It stays at the site."""

    places: Ints  # [row, mark]
    amounts: Floats  # [row, mark]
    classes: int
    grid: Floats

    @classmethod
    def of(
        cls,
        logits: Floats,
        labels: Ints,
        bars: Floats,
        bins: int | None = None,
        shared: bool = False,
        crowd: "Crowd | None" = None,
        odds: Floats | None = None,
    ) -> Self:
        """By default each distinct score is a bin, which is exact. `bins` merges them, on the shared grid if asked.

        `odds` [curve, row] are binned in place of the logits' own.
        """
        rows, classes = logits.shape
        curves = curve_classes(classes)
        odds = log_odds(logits) if odds is None else odds
        if crowd and bins != 0:
            odds = np.array([crowd.merged(scores) for scores in odds])
        if shared and bins is not None:
            binned, grid = shared_bins(odds, bins), shared_grid(classes, bins)
        else:
            binned, grid = _by_rank(odds, bins or max(rows, 1))

        truth = labels[:, None] == np.arange(classes)
        logs = log_probabilities(logits)
        squares = ((np.exp(logs) - truth)[:, curves.start :] ** 2).sum(axis=1)
        sums = np.full(rows, classes**2)
        places = [labels * classes + predicted(logits, bars), sums, sums + 1]
        amounts = [np.ones(rows), squares, -logs[truth]]
        if grid.size:
            curve = truth.T[curves.start :] * len(curves) + np.arange(len(curves))[:, None]
            places += list(classes**2 + 2 + curve * grid.shape[1] + binned)
            amounts += [np.ones(rows)] * len(curves)
        return cls(np.column_stack(places), np.column_stack(amounts), classes, grid)

    @property
    def bins(self) -> Ints:
        """[row, curve]: the bin that each row is in."""
        return np.asarray((self.places[:, 3:] - self.classes**2 - 2) % self.grid.shape[1])

    def in_cells(self, edges: Ints) -> Self:
        """With neighbouring bins merged into cells, and without the errors. `edges` [curve, cell] are their first bins.

        The cells' logits are left at 0, for whoever chose the edges to fill in.
        """
        first, bins = self.classes**2 + 2, self.bins
        cells = np.column_stack([np.searchsorted(own, bins[:, at], "right") - 1 for at, own in enumerate(edges)])
        places, amounts = self.places.copy(), self.amounts.copy()
        places[:, 3:] = first + (places[:, 3:] - first) // self.grid.shape[1] * edges.shape[1] + np.maximum(cells, 0)
        amounts[:, 1:3] = 0
        # A row that lies before the first edge counts nowhere.
        amounts *= (cells >= 0).all(axis=1, keepdims=True)
        return replace(self, places=places, amounts=amounts, grid=np.zeros(edges.shape))

    @property
    def cells(self) -> int:
        return self.classes**2 + 2 + 2 * self.grid.size

    def count(self) -> Counts:
        cells = np.bincount(self.places.ravel(), self.amounts.ravel(), minlength=self.cells)
        return Counts(cells.astype(np.float64), self.classes, self.grid)

    def matrix(self) -> "csr_array[np.float64]":
        """[row, cell]."""
        from scipy.sparse import csr_array

        rows, marks = self.places.shape
        starts = np.arange(rows + 1) * marks
        return csr_array((self.amounts.ravel(), self.places.ravel(), starts), shape=(rows, self.cells))

    def recount(self, repeats: Floats) -> Counts:
        """With each row counted as often as `repeats` [replicate, row] says."""
        return Counts(np.ascontiguousarray(repeats @ self.matrix()), self.classes, self.grid)


def _by_rank(odds: Floats, most: int) -> tuple[Ints, Floats]:
    """Bins of neighbouring scores that never part a tie, and the mean score in each."""
    size = min(most, max(odds.shape[1], 1))
    binned, grid = np.zeros(odds.shape, dtype=np.int64), np.zeros((len(odds), size))
    for curve, scores in enumerate(odds):
        distinct, place = np.unique(scores, return_inverse=True)
        binned[curve] = place * size // len(distinct) if len(distinct) > size else place
        sizes = np.bincount(binned[curve], minlength=size)
        grid[curve] = np.bincount(binned[curve], scores, minlength=size) / np.maximum(sizes, 1)
    return binned, grid
