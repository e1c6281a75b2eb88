"""Table 1 for all real sites together, and what each must hide so that this total gives no site's count away.

The total less the sites that show a count is the sum of those that hide it. So wherever a site hides a count, others
cover it by hiding theirs too.
"""

from collections.abc import Mapping
from enum import IntEnum
from functools import partial
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Floats, count_distinct
from fedstudy.data.cohort.column_blocks import column_blocks
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.schema import Schema
from fedstudy.evaluation.cohort.census import (
    STRATA,
    Census,
    Hiding,
    Tallies,
    census_of,
    column_topic,
    described,
    number_names,
    shown_tables,
    table_sizes,
    tallies_at,
    topic_of,
    varieties_at,
)
from fedstudy.evaluation.cohort.number_figures import Figures, figures_topic, has_figures
from fedstudy.evaluation.cohort.withholding import MaskedTotal, Withheld, withheld_at
from fedstudy.federation.limits import Limits
from fedstudy.federation.secure_sum import LEAST_SITES
from fedstudy.federation.site import Site
from fedstudy.federation.task import Federation, Sums, Task
from fedstudy.federation.trips.strands import both
from fedstudy.federation.wire import Message


class CountCohort(MaskedTotal):
    before_run: ClassVar = True
    exact: ClassVar = True
    leaves: ClassVar = (
        "its part of the counts in the patient flow and Table 1, and of how many patients differ from a column's "
        "commonest value"
    )

    def run(self, site: Site) -> Sums:
        variety = varieties_at(site)
        return Sums(arrays={"tallies": tallies_at(site).counts, "people": variety.people, "away": variety.away})


class SumNumbers(MaskedTotal):
    """Sums each column's distances from a centre, or their squares, in units of 1 + |centre|."""

    before_run: ClassVar = True
    leaves: ClassVar = "its part of the sums behind the means and standard deviations in Table 1"

    centres: dict[str, float]  # by column
    squares: bool

    def run(self, site: Site) -> Sums:
        cohort, schema = described(site)
        places, centres = {name: at for at, name in enumerate(schema.columns)}, np.array(list(self.centres.values()))
        sums = np.zeros(len(centres))
        for own, block in column_blocks(cohort.records.features, [places[name] for name in self.centres]):
            away = (block - centres[own, None]) / (1 + np.abs(centres[own, None]))
            sums[own] = np.nansum(away**2 if self.squares else away, axis=1)
        return Sums(arrays={"sums": sums})


class Cell(IntEnum):
    EMPTY = 0  # no patient, or a number that does not vary
    LARGE = 1
    HIDDEN = 2


class HiddenCells(Message):
    cells: dict[str, list[Cell]]  # by table
    people: int
    keeps_results: bool  # whether it could cover the classes and still show its test results


class FindHidden(Task[HiddenCells]):
    release: ClassVar = "summary"
    before_run: ClassVar = True
    leaves: ClassVar = (
        "its number of patients, which entries of Table 1 it would hide or show as zero, and whether it could show "
        "test results"
    )

    trials: list[Trial]
    rare: dict[str, list[int]]

    def run(self, site: Site) -> HiddenCells:
        limits, people, variety = site.limits, count_distinct(site.cohort.records.patients), varieties_at(site)
        states = {None: Cell.HIDDEN, 0: Cell.EMPTY}
        cells = {
            name: [states.get(count, Cell.LARGE) for count in counts]
            for name, counts in shown_tables(tallies_at(site), limits, Hiding(rare=self.rare)).items()
        }
        names = number_names(site.schema.described)
        for name, recorded, away in zip(names, variety.people.tolist(), variety.away.tolist(), strict=True):
            shown = has_figures(recorded, away, limits) or (not recorded and people >= limits.min_rows)
            cells[f"{figures_topic(name)}/all"] = [Cell(away > 0) if shown else Cell.HIDDEN]
        keeps = withheld_at(site, self.trials, covering=True) < Withheld.RESULTS
        return HiddenCells(cells=cells, people=people, keeps_results=keeps)


def covers(plans: Mapping[str, HiddenCells], needless: Mapping[str, list[int]]) -> dict[str, list[str]]:
    """Returns the topics that each site hides for others. `needless` cells have no total that could give them away.

    A cell that one site hides must be hidden at LEAST_SITES, so that none can take its own count from their sum and
    have another's. One of them must have a large count, since a sum of small ones says too much. The smallest sites
    go first, as they have least to show.
    """
    covered: dict[str, dict[str, None]] = {site: {} for site in plans}
    for table in next(iter(plans.values())).cells:
        topic, skipped = topic_of(table), set(needless.get(table, ()))
        for at, cells in enumerate(zip(*(plan.cells[table] for plan in plans.values()), strict=True)):
            if Cell.HIDDEN not in cells or at in skipped:
                continue
            own = dict(zip(plans, cells, strict=True))
            others = [site for site in plans if own[site] != Cell.HIDDEN]
            others.sort(
                key=lambda site: (
                    own[site] != Cell.LARGE,
                    topic not in covered[site],
                    topic == STRATA and not plans[site].keeps_results,
                    plans[site].people,
                )
            )
            for site in others[: max(LEAST_SITES - cells.count(Cell.HIDDEN), int(Cell.LARGE in cells))]:
                covered[site][topic] = None
    return {site: list(topics) for site, topics in covered.items()}


def overall_census(
    federation: Federation, sites: list[str], schema: Schema, trials: list[Trial], limits: Limits
) -> tuple[Census, dict[str, Hiding]]:
    """Returns the census of all sites from masked totals, and what each is to hide. Small counts are not kept."""
    totals = {name: np.rint(part).astype(np.int64) for name, part in _total(federation, sites, CountCohort()).items()}
    tallies = Tallies(table_sizes(schema), totals["tallies"])
    tables, records = shown_tables(tallies, limits, Hiding()), tallies.by_table(tallies.counts[0].tolist())
    rare = {
        name: [at for at, count in enumerate(counts) if count is None]
        for name, counts in tables.items()
        if None in counts and topic_of(name) != STRATA
    }
    # Each site counts those away from its own commonest value. If there are none, one site may still differ.
    varieties = zip(number_names(schema), totals["people"].tolist(), totals["away"].tolist(), strict=True)
    recorded = {
        name: records[f"{column_topic(name)}/levels"][0]
        for name, people, away in varieties
        if away and has_figures(people, away, limits)
    }
    finding = partial(federation.ask, dict.fromkeys(sites, FindHidden(trials=trials, rare=rare)))
    plans, figures = both(federation, finding, partial(_figures, federation, sites, recorded))
    empty = {name: [at for at, count in enumerate(own) if not count] for name, own in records.items() if 0 in own}
    needless = empty | {name: empty.get(name, []) + cells for name, cells in rare.items()}
    hidings = {}
    for site, topics in covers(plans, needless).items():
        covered = set(topics)
        own = {name: at for name, at in empty.items() if topic_of(name) in covered}
        hidings[site] = Hiding(rare=rare, covered=topics, empty=own)
    return census_of(tables, schema, limits, figures), hidings


def _total(federation: Federation, sites: list[str], task: Task[Sums]) -> dict[str, Floats]:
    return federation.total(dict.fromkeys(sites, task))


def _figures(federation: Federation, sites: list[str], recorded: Mapping[str, int]) -> dict[str, Figures]:
    """Returns each number's mean and SD. Squares are taken about the mean, or rounding would swamp a small SD."""
    if not recorded:
        return {}
    counts = np.array(list(recorded.values()))
    means = _total(federation, sites, SumNumbers(centres=dict.fromkeys(recorded, 0), squares=False))["sums"] / counts
    centres = dict(zip(recorded, means.tolist(), strict=True))
    squares = _total(federation, sites, SumNumbers(centres=centres, squares=True))["sums"]
    sds = np.sqrt(squares / (counts - 1)) * (1 + np.abs(means))
    return {name: Figures({"mean": centres[name], "sd": sd}) for name, sd in zip(recorded, sds.tolist(), strict=True)}
