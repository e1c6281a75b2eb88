"""A metric is a function of counts, so one definition serves a site, all sites together and every resample."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from fedstudy.arrays import Floats, ratio
from fedstudy.outcomes.counts import COARSE, Counts, Layout, OutcomeKind
from fedstudy.outcomes.marks import Marks

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# From the two histograms and their grid, it gives what one more row in each bin of each would add to the metric.
Gradient = Callable[[Floats, Floats, Floats], tuple[Floats, Floats]]

_NUMBERS_AT_ONCE = 1_000_000
_NEXT_TO_NOTHING = 1e-6


@dataclass(frozen=True)
class Metric:
    """`compute` keeps the leading axes of the counts, and gives NaN where the metric has no value."""

    title: str  # as it stands within a sentence
    meaning: str  # completes the sentence "It is ..."
    compute: Callable[[Counts], Floats]
    rests_on: Literal["all", "cases", "controls", "flagged", "rarest"]  # the patients who limit how sure it can be
    direction: Literal[1, -1, 0]  # whether more is better, less is, or neither
    bounds: tuple[float, float] = (0, 1)
    needs_scores: bool = False  # it reads the histograms, or the order of the scores
    needs_risks: bool = False  # it reads each patient's risk, and not only their order or their side of the threshold
    # Overall it is the sites' mean, or that of all their records. For a mean over records the two are the same.
    overall: Literal["sites", "records", "either"] = "records"
    gradient: Gradient | None = None  # is required to read the histograms, since such a metric may move in steps
    outcomes: tuple[OutcomeKind, ...] = ("class",)  # those that a plug-in's metric can measure
    relative: bool = False  # its size depends on the outcome's unit, so the margin is a share of the reference's result
    in_unit: bool = False  # it is in the outcome's unit
    log_scale: bool = False  # its interval is made for the logarithm of its distance from its one bound
    horizon: float | None = None  # the time that it is about
    stacks: bool = False  # `compute` and `gradient` also take a grid that has the histograms' leading axes

    def of(self, counts: Counts) -> Floats:
        """Computes it, also for a `Counts.stack`."""
        if counts.grid.ndim == 2 or self.stacks or not self.gradient:
            return self.compute(counts)
        each = zip(counts.cells, counts.grid, strict=True)
        return np.array([self.compute(replace(counts, cells=cells, grid=grid)) for cells, grid in each])

    @property
    def needs_threshold(self) -> bool:
        return not (self.needs_scores or self.needs_risks)

    def fault(self, layout: Layout) -> str:
        """Says what it reads of generated scores without declaring so. That would spoil intervals or withholding."""
        if layout.kind not in self.outcomes:
            return f'does not list "{layout.kind}" among its `outcomes`, so it cannot measure this study'
        rng = np.random.default_rng(0)
        counts = Marks.of(layout, layout.generated(rng), COARSE).count()

        def reads(cells: slice, grid: Floats = counts.grid) -> bool:
            moved = counts.cells.copy()
            moved[cells] *= rng.uniform(0.2, 2, len(moved[cells]))
            after = self.compute(replace(counts, cells=moved, grid=grid))
            return not np.allclose(self.compute(counts), after, equal_nan=True)

        if reads(slice(layout.sums, None)) and not (self.needs_scores and self.gradient):
            return "reads the histograms, so it needs `needs_scores` and a `gradient`"
        if self.gradient and reads(slice(layout.sums)):
            return "has a `gradient`, so it may read nothing but the histograms and their grid"
        if not self.needs_risks and reads(slice(len(layout.strata) ** 2, layout.sums), 2 * counts.grid + 1):
            return "reads the patients' risks, so it needs `needs_risks`"
        return ""


def observed_over_expected(observed: Floats, expected: Floats) -> Floats:
    """Is NaN where a model that has diverged expects next to nothing."""
    return ratio(observed, np.where(expected > _NEXT_TO_NOTHING, expected, 0))


def gradient(metrics: Collection[Metric], counts: Counts) -> Floats:
    """Returns how each metric changes with each cell, as [..., cell, metric], or 0 where it is undefined.

    The counts are of one group, or a `Counts.stack`.
    """
    first, found = counts.layout.sums, _of_histograms(metrics, counts)
    # The others are smooth in the sums, so a small step differentiates them.
    sums = counts.cells[..., :first]
    used = np.flatnonzero(sums.reshape(-1, first).any(axis=0))
    for cells in np.array_split(used, 1 + len(used) * sums.size // _NUMBERS_AT_ONCE):
        steps = 1e-4 * sums[..., cells, None]
        changes = _changes(metrics, counts, (cells[:, None] == np.arange(first)) * steps)
        found[..., cells, :] = changes / np.where(steps == 0, 1, steps)
    return np.where(np.isfinite(found).all(axis=-2, keepdims=True), found, 0)


def moved_by(metrics: Collection[Metric], counts: Counts, moves: "csr_array[np.float64]") -> Floats:
    """Returns how far each move [move, cell] of the counts shifts each metric, to first order, as [move, metric]."""
    if not counts.layout.in_units:
        return np.asarray(moves @ gradient(metrics, counts))
    # A variance is a small difference of large sums, which a step in one of them alone would swamp.
    found = moves @ _of_histograms(metrics, counts)
    found += _changes(metrics, counts, 1e-3 * moves[:, : counts.layout.sums].toarray()) / 1e-3
    return np.where(np.isfinite(found).all(axis=0), found, 0)


def _of_histograms(metrics: Collection[Metric], counts: Counts) -> Floats:
    first, found = counts.layout.sums, np.zeros((*counts.cells.shape, len(metrics)))
    inputs = *counts.histograms, counts.grid
    for at, metric in enumerate(metrics):
        if metric.gradient:
            with np.errstate(all="ignore"):
                if metric.stacks or counts.grid.ndim == 2:
                    sides = np.stack(metric.gradient(*inputs), axis=counts.grid.ndim - 2)
                else:
                    sides = np.array(list(map(metric.gradient, *inputs)))
            found[..., first:, at] = sides.reshape(*counts.cells.shape[:-1], -1) / counts.grid.shape[-2]
    return found


def _changes(metrics: Collection[Metric], counts: Counts, moves: Floats) -> Floats:
    """Returns how small moves [..., move, cell] of the sums change the metrics that have no gradient."""
    sums, found = counts.cells[..., None, : counts.layout.sums], np.zeros((*moves.shape[:-1], len(metrics)))
    stepped = replace(counts, cells=sums + np.stack([moves, -moves]), grid=np.zeros((counts.grid.shape[-2], 0)))
    for at, metric in enumerate(metrics):
        if not metric.gradient:
            found[..., at] = np.subtract(*metric.compute(stepped)) / 2
    return found
