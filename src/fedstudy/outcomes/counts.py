"""Scored rows as counts that add up across sites. Every metric and curve is computed from these."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from fedstudy.arrays import Floats, Ints

if TYPE_CHECKING:
    from scipy.sparse import csr_array

FINE = 4_096  # shared bins for the figures over all sites
COARSE = 256  # bins for bootstrap replicates, which only measure spread

# Shared bins are even in asinh(logit): narrow where scores crowd, and reaching an overfitted model's extremes.
_REACH = float(np.arcsinh(40.0))


class Scored(NamedTuple):
    """Some rows as one model scored them."""

    logits: Floats  # [row, stratum]
    labels: Ints  # [row]
    bars: Floats  # [stratum]: how high each logit must be for its stratum to be called


class Layout(ABC):
    """The part of an outcome that decides what a scored row adds to the counts."""

    strata: list[str]

    @property
    @abstractmethod
    def curves(self) -> range:
        """The strata that have a histogram of scores, each against all the others."""

    @abstractmethod
    def called(self, logits: Floats, bars: Floats) -> Ints:
        """Returns the stratum that each row is predicted to be in."""

    @abstractmethod
    def curve_scores(self, logits: Floats) -> Floats:
        """Returns each row's log odds on each curve, as [curve, row]."""

    @abstractmethod
    def errors(self, logits: Floats, labels: Ints) -> tuple[Floats, Floats]:
        """Returns each row's squared error and its loss."""

    @abstractmethod
    def errors_of_bins(self, counts: "Counts") -> tuple[Floats, Floats]:
        """Returns the sums of both errors, as if each row's score were that of its bin."""

    @property
    def sums(self) -> int:
        """How many cells come before the histograms."""
        return len(self.strata) ** 2 + 2

    def shared_grid(self, bins: int) -> Floats:
        """Returns the log odds at the centre of each shared bin, as [curve, bin]."""
        return np.tile(np.sinh(((np.arange(bins) + 0.5) / bins * 2 - 1) * _REACH), (len(self.curves), 1))


def shared_bins(odds: Floats, bins: int) -> Ints:
    return np.clip((np.arcsinh(odds) / _REACH + 1) / 2 * bins, 0, max(bins - 1, 0)).astype(np.int64)


def shared_edge(at: int, bins: int) -> float:
    """Returns the logit at which a shared bin begins."""
    return float(np.sinh((at / bins * 2 - 1) * _REACH))


@dataclass(frozen=True)
class Counts:
    """The sums behind every metric. Leading axes of `cells` are separate groups, such as trials or resamples."""

    cells: Floats  # [..., cell]: the confusion matrix, two sums of errors, then the histograms
    layout: Layout
    grid: Floats  # [curve, bin]: the logit that each bin stands for, rising
    untied: int = 0  # a bin of up to so many rows is taken to hold scores that were merged, and not equal ones

    @property
    def confusion(self) -> Floats:
        """Records as [..., true stratum, predicted stratum]."""
        strata = len(self.layout.strata)
        return self.cells[..., : strata**2].reshape(*self.cells.shape[:-1], strata, strata)

    @property
    def squared_error(self) -> Floats:
        return self.cells[..., self.layout.sums - 2]

    @property
    def loss(self) -> Floats:
        return self.cells[..., self.layout.sums - 1]

    @property
    def histograms(self) -> tuple[Floats, Floats]:
        """The rows of the other strata, and those of the curve's own, each as [..., curve, bin]."""
        both = self.cells[..., self.layout.sums :].reshape(*self.cells.shape[:-1], 2, *self.grid.shape)
        return both[..., 0, :, :], both[..., 1, :, :]

    def with_errors_of_bins(self) -> Self:
        """Replaces the sums of errors with ones that say no more than the histograms do."""
        cells, end = self.cells.copy(), self.layout.sums
        cells[..., end - 2], cells[..., end - 1] = self.layout.errors_of_bins(self)
        return replace(self, cells=cells)


@dataclass(frozen=True)
class Crowd:
    """Merges neighbouring scores, so that a histogram shows no single patient."""

    patients: Ints  # [row]
    least: int

    def merged(self, scores: Floats) -> Floats:
        """Replaces each score with the mean of a run of `least` patients or more. Ties stay together."""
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
    """The amounts that each scored row adds to the cells of `Counts`. These never leave the site."""

    places: Ints  # [row, mark]
    amounts: Floats  # [row, mark]
    layout: Layout
    grid: Floats

    @classmethod
    def of(
        cls,
        layout: Layout,
        scored: Scored,
        bins: int | None = None,
        shared: bool = False,
        crowd: Crowd | None = None,
        odds: Floats | None = None,
    ) -> Self:
        """Marks the rows. Each distinct score is a bin unless `bins` merges them, on the `shared` grid if asked.

        `odds` [curve, row] are binned in place of the logits' own.
        """
        (logits, labels, bars), rows = scored, len(scored.labels)
        odds = layout.curve_scores(logits) if odds is None else odds
        if crowd and bins != 0:
            odds = np.array([crowd.merged(scores) for scores in odds])
        if shared and bins is not None:
            binned, grid = shared_bins(odds, bins), layout.shared_grid(bins)
        else:
            binned, grid = _by_rank(odds, bins or max(rows, 1))
        end, curves = np.full(rows, layout.sums), len(odds)
        places = [labels * len(layout.strata) + layout.called(logits, bars), end - 2, end - 1]
        amounts = [np.ones(rows), *layout.errors(logits, labels)]
        if grid.size:
            side = np.array(layout.curves)[:, None] == labels
            places += list(end + (side * curves + np.arange(curves)[:, None]) * grid.shape[1] + binned)
            amounts += [np.ones(rows)] * curves
        return cls(np.column_stack(places), np.column_stack(amounts), layout, grid)

    @property
    def bins(self) -> Ints:
        """The bin that each row is in, as [row, curve]."""
        return np.asarray((self.places[:, 3:] - self.layout.sums) % self.grid.shape[1])

    def in_cells(self, edges: Ints) -> Self:
        """Merges bins into cells that begin at `edges` [curve, cell], and drops the sums of errors.

        The cells' logits are left at 0, for whoever chose the edges to fill in.
        """
        first, bins = self.layout.sums, self.bins
        cells = np.column_stack([np.searchsorted(own, bins[:, at], "right") - 1 for at, own in enumerate(edges)])
        places, amounts = self.places.copy(), self.amounts.copy()
        places[:, 3:] = first + (places[:, 3:] - first) // self.grid.shape[1] * edges.shape[1] + np.maximum(cells, 0)
        amounts[:, 1:3] = 0
        # A row that lies before the first edge counts nowhere.
        amounts *= (cells >= 0).all(axis=1, keepdims=True)
        return replace(self, places=places, amounts=amounts, grid=np.zeros(edges.shape))

    @property
    def cells(self) -> int:
        return self.layout.sums + 2 * self.grid.size

    def count(self) -> Counts:
        cells = np.bincount(self.places.ravel(), self.amounts.ravel(), minlength=self.cells)
        return Counts(cells.astype(np.float64), self.layout, self.grid)

    def matrix(self) -> "csr_array[np.float64]":
        """Returns what each row adds to each cell, as a sparse [row, cell]."""
        from scipy.sparse import csr_array

        rows, marks = self.places.shape
        starts = np.arange(rows + 1) * marks
        return csr_array((self.amounts.ravel(), self.places.ravel(), starts), shape=(rows, self.cells))

    def recount(self, repeats: Floats) -> Counts:
        """Counts each row as often as `repeats` [replicate, row] says."""
        return Counts(np.ascontiguousarray(repeats @ self.matrix()), self.layout, self.grid)


def _by_rank(odds: Floats, most: int) -> tuple[Ints, Floats]:
    """Bins neighbouring scores without parting a tie. Returns each row's bin, and each bin's mean score."""
    size = min(most, max(odds.shape[1], 1))
    binned, grid = np.zeros(odds.shape, dtype=np.int64), np.zeros((len(odds), size))
    for curve, scores in enumerate(odds):
        distinct, place = np.unique(scores, return_inverse=True)
        binned[curve] = place * size // len(distinct) if len(distinct) > size else place
        sizes = np.bincount(binned[curve], minlength=size)
        grid[curve] = np.bincount(binned[curve], scores, minlength=size) / np.maximum(sizes, 1)
    return binned, grid
