"""Makes a grid safe for totals that go back to the sites.

A site that is sent a group's total can take its own part from it. What is left must be of min_count patients too, or
of none. So a group that lies at one site, all but a few patients, is joined to its neighbour.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State, count_distinct, rows_of_each
from fedstudy.data.records import Rows
from fedstudy.preprocess.follow_up.time_grid import TimeGrid
from fedstudy.preprocess.step import Step, Total
from fedstudy.privacy.small_counts import patients_by_group


def moved_by_site(grid: TimeGrid, labels: Ints, values: Floats, patients: Ints, sites: Ints) -> Floats:
    """Moves rows as their own sites would, so that the pooled rows get the same times."""
    moved = np.empty_like(values)
    for _, own in rows_of_each(sites):
        moved[own] = grid.moved(labels[own], values[own], patients[own])
    return moved


@dataclass(frozen=True)
class GroupSpread(Step):
    min_count: int

    sums = "counts of the sites that have one, two and more patients in each step of time"

    def summarise(self, state: State, rows: Rows) -> State:
        """Returns [kind, each group and then all, 1 to min_count]: whether the site has at least so many patients."""
        assert rows.values is not None
        grid = TimeGrid.of(state)
        moved = moved_by_site(grid, rows.labels, rows.values, rows.patients, rows.sites)
        size = grid.group_ends.shape[1] + 1
        having = np.zeros((grid.kinds, size, self.min_count))
        for kind in range(grid.kinds):
            members, groups = grid.members(rows.labels, moved, kind)
            everyone = rows.patients[members]
            for _, own in rows_of_each(rows.sites[members]):
                patients = everyone[own]
                counts = patients_by_group(groups[own], size, patients)
                counts[-1] = count_distinct(patients)
                having[kind] += counts[:, None] > np.arange(self.min_count)
        return {"having": having}

    def fit(self, fitted: State, total: Total) -> State:
        while True:
            grids, having = TimeGrid.of(fitted), total(fitted)["having"]
            # Both count a site as having min_count patients at most.
            patients, at_the_largest = having.sum(axis=-1), np.count_nonzero(having, axis=-1)
            others = np.where(patients > at_the_largest, patients - at_the_largest, patients)
            thin = (others > 0) & (others < self.min_count)
            if (unmendable := thin[..., -1] & (grids.least_in_kind < self.min_count)).any():
                grids = replace(grids, least_in_kind=np.where(unmendable, self.min_count, grids.least_in_kind))
            else:
                before = [grid.groups(kind) for grid in grids.trials() for kind in range(grid.kinds)]
                lines = (array.reshape(len(before), -1) for array in (thin, patients))
                after = list(map(_joined, before, *lines))
                if all(one.size == other.size for one, other in zip(before, after, strict=True)):
                    return fitted
                grids = replace(TimeGrid.padded(after, len(thin)), least_in_kind=grids.least_in_kind)
            fitted = fitted | grids.arrays()


def _joined(groups: Floats, thin: Mask, patients: Floats) -> Floats:
    """Joins each thin group to its smaller neighbour, once. The two take the middle of the larger."""
    groups, size = groups.copy(), groups.shape[1]
    free, kept = np.ones(size, dtype=bool), np.ones(size, dtype=bool)
    for at in np.flatnonzero(thin[:size]).tolist():
        neighbours = [other for other in (at - 1, at + 1) if 0 <= other < size and free[other]]
        if free[at] and neighbours:
            first, second = sorted((at, min(neighbours, key=lambda other: (not thin[other], patients[other]))))
            groups[1:, first] = groups[1, first if patients[first] > patients[second] else second], groups[2, second]
            free[[first, second]], kept[second] = False, False
    return groups[:, kept]
