"""A metric is a function of counts, so one definition serves a site, all sites together and every resample."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fedstudy.arrays import Floats
from fedstudy.outcomes.counts import COARSE, Counts, Layout, Marks, Scored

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
    direction: Literal[1, -1, 0]  # whether more is better, less is, or neither
    bounds: tuple[float, float] = (0, 1)
    needs_scores: bool = False  # it reads the histograms
    needs_risks: bool = False  # it reads each patient's risk, and not only their order or their side of the threshold
    # Overall it is the sites' mean, or that of all their records. For a mean over records the two are the same.
    overall: Literal["sites", "records", "either"] = "records"
    gradient: Gradient | None = None  # is required with `needs_scores`, since such a metric may move in steps

    @property
    def needs_threshold(self) -> bool:
        return not (self.needs_scores or self.needs_risks)

    def fault(self, layout: Layout) -> str:
        """Says what it reads of generated scores without declaring so. That would spoil intervals or withholding."""
        rng, strata = np.random.default_rng(0), len(layout.strata)
        labels = np.arange(100 * strata) % strata
        logits = rng.normal(size=(len(labels), strata)) + np.eye(strata)[labels]
        counts = Marks.of(layout, Scored(logits, labels, np.zeros(strata)), COARSE).count()

        def reads(cells: slice, grid: Floats = counts.grid) -> bool:
            moved = counts.cells.copy()
            moved[cells] *= rng.uniform(0.2, 2, len(moved[cells]))
            after = self.compute(replace(counts, cells=moved, grid=grid))
            return not np.allclose(self.compute(counts), after, equal_nan=True)

        if reads(slice(layout.sums, None)) and not (self.needs_scores and self.gradient):
            return "reads the histograms, so it needs `needs_scores` and a `gradient`"
        if self.gradient and reads(slice(layout.sums)):
            return "has a `gradient`, so it may read nothing but the histograms and their grid"
        if not self.needs_risks and reads(slice(layout.sums - 2, layout.sums), 2 * counts.grid + 1):
            return "reads the patients' risks, so it needs `needs_risks`"
        return ""


def gradient(metrics: Collection[Metric], counts: Counts) -> Floats:
    """Returns how each metric of one group changes with each cell, as [cell, metric], or 0 where it is undefined."""
    first, found = counts.layout.sums, np.zeros((len(counts.cells), len(metrics)))
    for at, metric in enumerate(metrics):
        if metric.gradient:
            with np.errstate(all="ignore"):
                found[first:, at] = np.ravel(metric.gradient(*counts.histograms, counts.grid)) / len(counts.grid)
    # The others are smooth in the sums, so a small step differentiates them.
    used = np.flatnonzero(counts.cells[:first])
    for cells in np.array_split(used, 1 + len(used) * first // _NUMBERS_AT_ONCE):
        steps = 1e-4 * counts.cells[cells]
        moves = (cells[:, None] == np.arange(first)) * steps[:, None]
        stepped = replace(counts, cells=counts.cells[:first] + np.stack([moves, -moves]), grid=counts.grid[:, :0])
        for at, metric in enumerate(metrics):
            if not metric.gradient:
                found[cells, at] = np.subtract(*metric.compute(stepped)) / (2 * steps)
    return np.where(np.isfinite(found).all(axis=0), found, 0)
