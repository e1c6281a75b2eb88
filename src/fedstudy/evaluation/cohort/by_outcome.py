"""Table 1 for each class or status, of all sites together.

A cell that is hidden for one class is hidden for all, since the others could be taken from the level's total.
"""

from collections.abc import Mapping
from itertools import compress, pairwise
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Floats, Ints, State, ratio
from fedstudy.data.cohort.column_blocks import cell_counts, column_blocks, counted, variety_of
from fedstudy.data.schema import Schema
from fedstudy.evaluation.cohort.census import described, number_names
from fedstudy.evaluation.cohort.number_figures import has_figures
from fedstudy.evaluation.cohort.withholding import MaskedTotal, hides_strata
from fedstudy.federation.limits import Limits
from fedstudy.federation.site import Site
from fedstudy.federation.task import Release, Sums, Task
from fedstudy.federation.wire import Message
from fedstudy.privacy.small_counts import hidden_cells


class _ByOutcome(Message):
    centres: dict[str, float]  # by number column, its overall mean. Any other number is not summed
    hidden: dict[str, list[int]]  # by column: the levels, and after them the gaps, that Table 1 hides

    def sums(self, site: Site) -> State:
        """Returns `cells` [stratum, (records, patients), cell], `variety` and `powers`.

        Those are [stratum, number, (people, away)] and [stratum, centred number, power].
        """
        (cohort, schema), strata = described(site), range(len(site.schema.outcome.strata))
        records, levels = cohort.records, np.diff(schema.level_starts)
        groups = [np.flatnonzero(records.labels == at) for at in strata]
        # The outcomes of a rare level's patients are not even summed apart.
        homes = np.arange(cell_starts(schema)[-1])
        for cells in _hidden_cells(schema, self.hidden):
            homes[cells] = cells[0]

        def count() -> Ints:
            return np.array([cell_counts(records.features, levels, records.patients, own, homes) for own in groups])

        def variety() -> Ints:
            each = [variety_of(records.features, schema.numbers, records.patients, own) for own in groups]
            return np.array([np.column_stack([one.people, one.away]) for one in each])

        places = {name: at for at, name in enumerate(schema.columns)}
        centred, centres = [places[name] for name in self.centres], np.array(list(self.centres.values()))
        return {
            "cells": site.cohort.memory.remember("cells by stratum", homes.tobytes(), count),
            "variety": site.cohort.memory.remember("varieties by stratum", None, variety),
            "powers": np.array([_powers(records.features, centred, own, centres) for own in groups]),
        }


def _powers(features: Floats, places: list[int], rows: Ints, centres: Floats) -> Floats:
    powers = np.zeros((len(places), 3))
    for own, block in column_blocks(features, places, rows):
        away, gaps = (block - centres[own, None]) / (1 + np.abs(centres[own, None])), np.isnan(block)
        away[gaps] = 0
        powers[own] = np.column_stack([len(rows) - counted(gaps), away.sum(axis=1), (away**2).sum(axis=1)])
    return powers


def cell_starts(schema: Schema) -> Ints:
    """Returns where each column's cells begin: its levels, or one for a number, and then its gaps."""
    return np.append(0, np.cumsum(np.maximum(np.diff(schema.level_starts), 1) + 1))


def _hidden_cells(schema: Schema, hidden: Mapping[str, list[int]]) -> list[list[int]]:
    each = zip(schema.columns, pairwise(cell_starts(schema).tolist()), strict=True)
    return [[range(*ends)[at] for at in hidden[name]] for name, ends in each if hidden.get(name)]


class SumByOutcome(_ByOutcome, MaskedTotal):
    leaves: ClassVar = "its part of the counts, means and standard deviations in Table 1, for each class or status"

    def run(self, site: Site) -> Sums:
        return Sums(arrays=self.sums(site))


class OwnColumns(Message):
    sums: State  # `cells` as `shown` gives them, and `powers`


class ShowByOutcome(_ByOutcome, Task[OwnColumns]):
    """Takes the place of a masked total where the sites are too few for one."""

    release: ClassVar[Release] = "summary"
    leaves: ClassVar = "its Table 1 for each class or status, without small counts"

    def run(self, site: Site) -> OwnColumns:
        sums, schema = self.sums(site), site.schema.described
        cells = shown(sums["cells"], schema, self.hidden, site.limits)
        # The sums come with their numbers of records, which would give hidden gaps away.
        whole = ~np.logical_or.reduceat(np.isnan(cells).any(axis=0), cell_starts(schema)[:-1])
        allowed = can_be_summed(sums["variety"], schema, site.limits) & set(compress(schema.columns, whole))
        powers = sums["powers"] * np.array([1 if name in allowed else np.nan for name in self.centres])[:, None]
        found = {"cells": cells, "powers": powers}
        return OwnColumns(sums={name: own * np.nan for name, own in found.items()} if hides_strata(site) else found)


def shown(cells: Floats, schema: Schema, hidden: Mapping[str, list[int]], limits: Limits) -> Floats:
    """Returns the records [stratum, cell], with NaN for what is hidden."""
    counts, starts = np.rint(cells).astype(np.int64), cell_starts(schema)
    secret = np.any([hidden_cells(records, patients, starts, limits) for records, patients in counts], axis=0)
    secret[[cell for own in _hidden_cells(schema, hidden) for cell in own]] = True
    people = np.add.reduceat(counts[:, 1], starts[:-1], axis=1)
    few = ((people > 0) & (people < limits.min_rows)).any(axis=0)
    return np.where(secret | np.repeat(few, np.diff(starts)), np.nan, counts[:, 0])


def can_be_summed(variety: Floats, schema: Schema, limits: Limits) -> set[str]:
    """Returns the numbers in which enough patients differ in every stratum. One's sum is the total less the rest.

    Each site counts those away from its own commonest value. If there are none, one site may still differ.
    """
    by_number = np.rint(variety).astype(np.int64).swapaxes(0, 1).tolist()
    return {
        name
        for name, each in zip(number_names(schema), by_number, strict=True)
        if limits == Limits()
        or all(not people or (away and has_figures(people, away, limits)) for people, away in each)
    }


def means_and_sds(powers: Floats, centre: Floats) -> tuple[Floats, Floats]:
    """Returns them [stratum, number]."""
    counts, firsts, squares = np.moveaxis(powers, -1, 0)
    means, unit = ratio(firsts, counts), 1 + abs(centre)
    return centre + unit * means, unit * np.sqrt(np.maximum(ratio(squares - firsts * means, counts - 1), 0))
