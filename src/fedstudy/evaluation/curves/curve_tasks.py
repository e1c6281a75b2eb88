"""What sites answer for the cohort's curves, which are of all their records."""

from collections.abc import Sequence
from itertools import combinations
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Ints, State, count_distinct, pick, stack
from fedstudy.data.records import Rows
from fedstudy.evaluation.cohort.withholding import MaskedTotal, hides_strata
from fedstudy.evaluation.curves.life_table import LifeTable
from fedstudy.evaluation.curves.log_rank import LogRankSums
from fedstudy.evaluation.evaluation_settings import Subgroup
from fedstudy.evaluation.scoring.subgroup_scores import levels_of, places_in
from fedstudy.federation.limits import Limits
from fedstudy.federation.site import Site
from fedstudy.federation.task import Release, Sums, Task
from fedstudy.federation.wire import Message
from fedstudy.outcomes.survival.survival_outcome import SurvivalOutcome
from fedstudy.preprocess.follow_up.grid_search import GridSearch
from fedstudy.preprocess.follow_up.time_grid import TimeGrid
from fedstudy.preprocess.step import Total
from fedstudy.preprocess.steps.bisection import POINTS
from fedstudy.privacy.small_counts import any_small, patients_by_group

LEFT_OUT = -1


class CurveTask(Message):
    subgroups: list[Subgroup]  # a site holds these to the study's


def rounded_tables(search: GridSearch, total: Total) -> list[LifeTable]:
    """Finds a grid for each of some groups of patients, which stand where trials would, and counts them on it."""
    grids = TimeGrid.of(search.fit({}, total))
    ends = np.where(grids.group_ends < grids.group_ends[..., -1:], grids.group_ends, np.inf)
    reached = total({POINTS: ends})["below"][:, :, :-1]
    return [LifeTable.rounded(grid, own, search.min_count) for grid, own in zip(grids.trials(), reached, strict=True)]


class Comparison(Message):
    """The levels of one column. The last level, which holds the gaps, has no table and is not tested."""

    tables: list[LifeTable]
    log_rank: LogRankSums


class OwnTables(Message):
    whole: LifeTable | None = None
    by_subgroup: list[Comparison | None] = []


class TabulateFollowUp(CurveTask, Task[OwnTables]):
    """Gives the site's own life tables: exact ones if it has no limits, and otherwise rounded ones on a grid."""

    release: ClassVar[Release] = "summary"
    leaves: ClassVar = (
        "for its Kaplan-Meier curves, unless it hides its count of events: counts by time, rounded to multiples of "
        "{min_count}, also by subgroup and with the sums of a log-rank test if every level has enough patients"
    )

    def run(self, site: Site) -> OwnTables:
        if hides_strata(site):
            return OwnTables()
        rows = _rows(site)
        by_subgroup = [self._compared(site, rows, one) for one in self.subgroups]
        return OwnTables(whole=_own_tables(site, [rows])[0], by_subgroup=by_subgroup)

    def held(self, reply: OwnTables) -> str:
        return self.leaves if reply.whole else "word that it has too few patients for a curve of its own"

    def _compared(self, site: Site, rows: Rows, subgroup: Subgroup) -> Comparison | None:
        levels, strata = _size(site, subgroup) - 1, len(site.schema.outcome.strata)
        places = _homes_of(site, rows, subgroup, [*range(levels), LEFT_OUT])
        groups = [rows.take(places == level) for level in range(levels)]
        for own in groups if site.limits != Limits() else ():
            few = any_small(patients_by_group(own.labels, strata, own.patients)[1:], site.limits)
            if few or 0 < count_distinct(own.patients) < site.limits.min_rows:
                return None
        return Comparison(tables=_own_tables(site, groups), log_rank=_log_rank(site, rows, places, levels))


class CountLevels(CurveTask, MaskedTotal):
    exact: ClassVar = True
    leaves: ClassVar = "its part of the counts of patients by subgroup, which decide what curves can be drawn"

    def run(self, site: Site) -> Sums:
        """Counts each column's levels, and the cells of each two columns."""
        rows, sizes = _rows(site), [_size(site, one) for one in self.subgroups]
        places = [places_in(site, one, rows) for one in self.subgroups]
        sums = {str(at): patients_by_group(own, sizes[at], rows.patients) for at, own in enumerate(places)}
        for one, other in combinations(range(len(places)), 2):
            cells = patients_by_group(
                places[one] * sizes[other] + places[other], sizes[one] * sizes[other], rows.patients
            )
            sums[f"{one} {other}"] = cells.reshape(sizes[one], sizes[other])
        return Sums(arrays=sums)


class CountFollowUp(CurveTask, MaskedTotal):
    """Makes one pass of the search for the grids of everyone and of each level, or with no `search` sums the tests."""

    leaves: ClassVar = (
        "its part of the counts of events, censorings and entries up to round times, also by subgroup, and of the "
        "sums of log-rank tests"
    )

    homes: list[list[int]]  # [subgroup, level]: the level that it counts as, or LEFT_OUT
    search: State | None

    def within(self, site: Site) -> bool:
        return [len(own) for own in self.homes] == [_size(site, one) for one in self.subgroups]

    def run(self, site: Site) -> Sums:
        rows, search = _rows(site), _search(site)
        places = [_homes_of(site, rows, *pair) for pair in zip(self.subgroups, self.homes, strict=True)]
        if self.search is None:
            tests = (_log_rank(site, rows, own, len(homes) - 1) for own, homes in zip(places, self.homes, strict=True))
            return Sums(
                arrays={f"{at} {name}": part for at, own in enumerate(tests) for name, part in own.arrays().items()}
            )
        levels = (rows.take(places[at] == level) for at, level in drawn_levels(self.homes))
        key = (str(self.subgroups), str(self.homes))
        ordered = site.remember("ordered", key, lambda: [search.ordered({}, own) for own in (rows, *levels)])
        return Sums(arrays=stack([search.counted(pick(self.search, at), own) for at, own in enumerate(ordered)]))


def drawn_levels(homes: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    """Returns each subgroup and level that has a curve."""
    return [(at, level) for at, own in enumerate(homes) for level in sorted(set(own) - {LEFT_OUT})]


def _rows(site: Site) -> Rows:
    records = site.cohort.records
    nothing = np.zeros(len(records), dtype=np.int64)
    return Rows(records.features, records.labels, records.patients, nothing, nothing, values=records.values)


def _search(site: Site) -> GridSearch:
    assert isinstance(site.schema.outcome, SurvivalOutcome), "these are duties only in a study of survival"
    return GridSearch(site.limits.min_count, site.schema.outcome)


def _size(site: Site, subgroup: Subgroup) -> int:
    return len(levels_of([subgroup], site.schema))


def _homes_of(site: Site, rows: Rows, subgroup: Subgroup, homes: list[int]) -> Ints:
    return np.array(homes)[places_in(site, subgroup, rows)]


def _log_rank(site: Site, rows: Rows, places: Ints, levels: int) -> LogRankSums:
    assert rows.values is not None
    return LogRankSums.at_a_site(rows.labels, rows.values, places, site.schema.outcome.outputs, levels)


def _own_tables(site: Site, groups: list[Rows]) -> list[LifeTable]:
    if site.limits.min_count > 1:
        search = _search(site)
        return rounded_tables(search, search.total_alone(groups))
    strata = len(site.schema.outcome.strata)
    return [LifeTable.of_rows(own.labels, own.values, strata) for own in groups if own.values is not None]
