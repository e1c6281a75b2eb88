"""A metric is a function of counts, so one definition serves a site, all sites together and every resample."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fedstudy.arrays import Floats
from fedstudy.outcomes.counts import Counts

# From the two histograms and their grid, it gives what one more row in each bin of each would add to the metric.
Gradient = Callable[[Floats, Floats, Floats], tuple[Floats, Floats]]

_NUMBERS_AT_ONCE = 1_000_000


@dataclass(frozen=True)
class Metric:
    """`compute` keeps the leading axes of the counts, and gives NaN where the metric has no value."""

    title: str  # as it stands within a sentence
    meaning: str  # completes the sentence "It is ..."
    compute: Callable[[Counts], Floats]
    rests_on: Literal["all", "cases", "controls", "flagged", "rarest"]  # the patients who limit how sure it can be
    direction: Literal[1, -1, 0] = 1  # whether more is better, less is, or neither
    bounds: tuple[float, float] = (0, 1)
    needs_scores: bool = False  # it reads the histograms
    needs_risks: bool = False  # it reads each patient's risk, and not only their order or their side of the threshold
    # Overall it is the sites' mean, or that of all their records. For a mean over records the two are the same.
    overall: Literal["sites", "records", "either"] = "records"
    gradient: Gradient | None = None  # without it, the metric is differentiated numerically

    @property
    def needs_threshold(self) -> bool:
        return not (self.needs_scores or self.needs_risks)


def gradient(metrics: Collection[Metric], counts: Counts) -> Floats:
    """Returns how each metric of one group changes with each cell, as [cell, metric], or 0 where it is undefined."""
    first, found = counts.layout.sums, np.zeros((len(counts.cells), len(metrics)))
    without_scores = replace(counts, cells=counts.cells[:first], grid=counts.grid[:, :0])
    for at, metric in enumerate(metrics):
        if metric.gradient:
            with np.errstate(all="ignore"):
                found[first:, at] = np.ravel(metric.gradient(*counts.histograms, counts.grid)) / len(counts.grid)
            continue
        read = counts if metric.needs_scores else without_scores
        used = np.flatnonzero(read.cells)
        for cells in np.array_split(used, 1 + len(used) * len(read.cells) // _NUMBERS_AT_ONCE):
            steps = 1e-4 * read.cells[cells]
            moves = (cells[:, None] == np.arange(len(read.cells))) * steps[:, None]
            stepped = replace(read, cells=read.cells + np.stack([moves, -moves]))
            found[cells, at] = np.subtract(*metric.compute(stepped)) / (2 * steps)
    return np.where(np.isfinite(found).all(axis=0), found, 0)
