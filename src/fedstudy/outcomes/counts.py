"""Scored rows as counts that add up across sites. Every metric and curve is computed from these."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.cores import cached_property

OutcomeKind = Literal["class", "survival", "number", "count", "ordinal"]

FINE = 4_096  # shared bins for the figures over all sites
COARSE = 256  # bins for bootstrap replicates, which only measure spread

# Shared bins are even in asinh(logit): narrow where scores crowd, and reaching an overfitted model's extremes.
_REACH = float(np.arcsinh(40.0))


class Scored(NamedTuple):
    """Some rows as one model scored them."""

    logits: Floats  # [row, logit]
    labels: Ints  # [row]
    bars: Floats  # [logit]: how high each logit must be for its class to be called
    values: Floats | None = None  # [row, value]: the rest of the outcome, such as a time
    risks: Floats | None = None  # [row, horizon] of the event; NaN where the model has none
    cohort: tuple[Ints, Floats] | None = None  # the labels and values that the rows were drawn from at random

    def take(self, rows: Ints | Mask) -> Self:
        values, risks = (None if part is None else part[rows] for part in (self.values, self.risks))
        return self._replace(logits=self.logits[rows], labels=self.labels[rows], values=values, risks=risks)

    @classmethod
    def join(cls, each: Sequence[Self]) -> Self:
        """Joins several sets of rows. Each row keeps its own bars."""
        values = [one.values for one in each if one.values is not None]
        risks = [one.risks for one in each if one.risks is not None]
        return cls(
            np.concatenate([one.logits for one in each]),
            np.concatenate([one.labels for one in each]),
            np.concatenate([np.broadcast_to(one.bars, one.logits.shape) for one in each]),
            np.concatenate(values) if values else None,
            np.concatenate(risks) if risks else None,
        )


class Entries(NamedTuple):
    """What each scored row adds to the counts."""

    called: Ints  # [row]: its predicted stratum, or its own where none is predicted
    totals: Sequence[Floats]  # [total, row]
    sides: Ints  # [entry, curve, row]: which of the curve's two histograms an entry goes to
    weights: Floats  # [entry, curve, row]

    @classmethod
    def join(cls, each: Sequence[Self]) -> Self:
        called, totals, sides, weights = (np.concatenate(part, axis=-1) for part in zip(*each, strict=True))
        return cls(called, list(totals), sides, weights)


class Layout(ABC):
    """The part of an outcome that decides what a scored row adds to the counts.

    Counts are a confusion matrix, some named totals, and two histograms for each curve.
    """

    strata: list[str]

    kind: ClassVar[OutcomeKind]
    # Whether a row's entries depend on the other rows that were scored with it, as a rank does.
    relates_rows: ClassVar[bool] = False
    # Whether its scores are in the outcome's own units, and so may lie far from 0 and close together.
    in_units: ClassVar[bool] = False
    most_cells: ClassVar[int] = FINE  # that a real site's histogram may have

    @property
    @abstractmethod
    def totals(self) -> Sequence[str]:
        """The names of the sums that follow the confusion matrix."""

    @property
    @abstractmethod
    def curves(self) -> Sequence[int]:
        """Numbers the scores that have histograms."""

    @abstractmethod
    def curve_scores(self, scored: Scored) -> Floats:
        """Returns each row's score on each curve, as [curve, row]. That of a risk is its log odds."""

    @abstractmethod
    def entries(self, scored: Scored) -> Entries: ...

    @abstractmethod
    def generated(self, rng: np.random.Generator) -> Scored:
        """Returns generated rows, to try a plug-in's metric on."""

    @property
    def telling(self) -> Sequence[str]:
        """The totals that could be solved for the risk of a patient who is alone in a class. No real site adds them."""
        return ()

    def telling_of_bins(self, counts: "Counts") -> Sequence[Floats]:
        """Returns the `telling` totals, as if each row's score were that of its bin."""
        return ()

    def blurred(self, counts: "Counts", cohort: Floats | None, least: int) -> "Counts":
        """Rounds what one site's counts would show of single patients. `cohort` has all its records' values."""
        return counts

    def sizes(self, counts: "Counts") -> Floats:
        """Returns the weight of the rows in each bin, as [..., curve, bin]."""
        return np.asarray(np.add(*counts.histograms))

    @property
    def origin(self) -> tuple[float, float]:
        """The centre and the spread of the scores that the shared bins are laid out for."""
        return 0, 1

    @cached_property
    def places(self) -> dict[str, int]:
        """The cell of each total."""
        return {name: len(self.strata) ** 2 + at for at, name in enumerate(self.totals)}

    @cached_property
    def sums(self) -> int:
        """How many cells come before the histograms."""
        return len(self.strata) ** 2 + len(self.totals)

    def shared_grid(self, bins: int) -> Floats:
        """Returns the score at the centre of each shared bin, as [curve, bin]."""
        centre, spread = self.origin
        return np.repeat([centre + spread * _bin_centres(bins)], len(self.curves), axis=0)


@cache
def _bin_centres(bins: int) -> Floats:
    return np.asarray(np.sinh(((np.arange(bins) + 0.5) / bins * 2 - 1) * _REACH))


def shared_bins(odds: Floats, bins: int) -> Ints:
    return np.clip((np.arcsinh(odds) / _REACH + 1) / 2 * bins, 0, max(bins - 1, 0)).astype(np.int64)


def shared_edge(at: int, bins: int) -> float:
    """Returns the logit at which a shared bin begins."""
    return float(np.sinh((at / bins * 2 - 1) * _REACH))


@dataclass(frozen=True)
class Counts:
    """The sums behind every metric. Leading axes of `cells` are separate groups, such as trials or resamples."""

    cells: Floats  # [..., cell]: the confusion matrix, the totals, then the histograms
    layout: Layout
    grid: Floats  # [curve, bin]: the score that each bin stands for, rising. A `stack` has one for each group
    untied: int = 0  # a bin of up to so many rows is taken to hold scores that were merged, and not equal ones

    @classmethod
    def stack(cls, each: Sequence[Self]) -> Self:
        """Gives groups that have their own bins a first axis. Empty bins pad them to one length."""
        layout, (curves, bins) = each[0].layout, max(one.grid.shape for one in each)
        histograms, grid = np.zeros((len(each), 2, curves, bins)), np.zeros((len(each), curves, bins))
        for at, one in enumerate(each):
            histograms[at, ..., : one.grid.shape[1]], grid[at, :, : one.grid.shape[1]] = one.histograms, one.grid
        sums = [one.cells[: layout.sums] for one in each]
        return cls(np.hstack([sums, histograms.reshape(len(each), -1)]), layout, grid, each[0].untied)

    @property
    def confusion(self) -> Floats:
        """Records as [..., true stratum, predicted stratum]."""
        strata = len(self.layout.strata)
        return self.cells[..., : strata**2].reshape(*self.cells.shape[:-1], strata, strata)

    @cached_property
    def by_stratum(self) -> Floats:
        """Records as [..., true stratum]."""
        return np.asarray(self.confusion.sum(axis=-1))

    @cached_property
    def records(self) -> Floats:
        return np.asarray(self.by_stratum.sum(axis=-1))

    def total(self, name: str) -> Floats:
        """Returns one of the layout's `totals`."""
        return self.cells[..., self.layout.places[name]]

    @property
    def squared_error(self) -> Floats:
        return self.total("squared_error")

    @property
    def loss(self) -> Floats:
        return self.total("loss")

    @property
    def histograms(self) -> tuple[Floats, Floats]:
        """Each is [..., curve, bin]. Of a risk, they are the non-cases and the cases.

        Of a number or a count, they are the records or their exposure, and the sum of their outcomes.
        """
        both = self.cells[..., self.layout.sums :].reshape(*self.cells.shape[:-1], 2, *self.grid.shape[-2:])
        return both[..., 0, :, :], both[..., 1, :, :]

    def with_totals(self, totals: Mapping[str, Floats]) -> Self:
        cells = self.cells.copy()
        for name, total in totals.items():
            cells[..., self.layout.places[name]] = total
        return replace(self, cells=cells)

    def with_errors_of_bins(self) -> Self:
        """Replaces the telling totals with ones that say no more than the histograms do."""
        return self.with_totals(dict(zip(self.layout.telling, self.layout.telling_of_bins(self), strict=True)))

    def in_steps(self, steps: Sequence[float]) -> Self:
        """Rounds each histogram's running sum to its step, so that errors do not add up. A step of 0 rounds nothing."""
        sides = [
            np.diff(np.rint(side.cumsum(axis=-1) / step) * step, prepend=0) if step else side
            for side, step in zip(self.histograms, steps, strict=True)
        ]
        return replace(self, cells=np.append(self.cells[: self.layout.sums], sides))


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
