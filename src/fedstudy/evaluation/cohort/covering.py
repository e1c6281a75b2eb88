"""Table 1 for all real sites together, and what each must hide so that this total gives no site's count away.

The total less the sites that show a count is the sum of those that hide it. So wherever a site hides a count, others
cover it by hiding theirs too.
"""

from collections.abc import Mapping
from enum import IntEnum
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Floats, Ints, columns_of
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.schema import Schema
from fedstudy.evaluation.cohort.census import (
    STRATA,
    Census,
    Hiding,
    census_of,
    column_topic,
    described,
    shown_tables,
    tallies_of,
    topic_of,
)
from fedstudy.evaluation.cohort.number_figures import figures_topic, has_figures, released, variety
from fedstudy.evaluation.cohort.withholding import MaskedTotal, Withheld, withheld_at
from fedstudy.federation.limits import Limits
from fedstudy.federation.secure_sum import LEAST_SITES
from fedstudy.federation.site import Site
from fedstudy.federation.task import Federation, Sums, Task
from fedstudy.federation.wire import Message

_VARIETY = "variety"


def _varieties(site: Site) -> Ints:
    """For each number, counts the patients with a value, and those with another than the commonest."""
    cohort, schema = described(site)
    records = cohort.records
    each = (
        own
        for own, column in zip(columns_of(records.features), schema.columns.values(), strict=True)
        if not column.levels
    )
    found = [variety(values[~np.isnan(values)], records.patients[~np.isnan(values)]) for values in each]
    return np.array(found, dtype=np.int64).reshape(-1, 2)


def _numbers(schema: Schema) -> list[str]:
    names = list(schema.columns)
    return [names[at] for at in schema.numbers]


class CountCohort(MaskedTotal):
    before_run: ClassVar = True
    exact: ClassVar = True
    leaves: ClassVar = (
        "its part of the counts in the patient flow and Table 1, and of how many patients differ from a column's "
        "commonest value"
    )

    def run(self, site: Site) -> Sums:
        # Another site's limits may need the patients behind each count, even if this site's do not.
        tallies = tallies_of(*described(site), site.limits.stricter(Limits(min_count=2)))
        return Sums(arrays=tallies | {_VARIETY: _varieties(site)})


class SumNumbers(MaskedTotal):
    """Sums each column's distances from a centre, or their squares, in units of 1 + |centre|."""

    before_run: ClassVar = True
    leaves: ClassVar = "its part of the sums behind the means and standard deviations in Table 1"

    centres: dict[str, float]  # by column
    squares: bool

    def run(self, site: Site) -> Sums:
        cohort, schema = described(site)
        places, centres = {name: at for at, name in enumerate(schema.columns)}, np.array(list(self.centres.values()))
        values = cohort.records.features[:, [places[name] for name in self.centres]]
        away = (values - centres) / (1 + np.abs(centres))
        return Sums(arrays={"sums": np.nansum(away**2 if self.squares else away, axis=0)})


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
        limits, people = site.limits, len(np.unique(site.cohort.records.patients))
        tables = shown_tables(tallies_of(*described(site), limits), limits, Hiding(rare=self.rare))
        cells = {
            name: [Cell.HIDDEN if count is None else Cell(count > 0) for count in counts]
            for name, counts in tables.items()
        }
        for name, (recorded, away) in zip(_numbers(site.schema.described), _varieties(site).tolist(), strict=True):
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
    for table, cells in next(iter(plans.values())).cells.items():
        topic = topic_of(table)
        for at in (at for at in range(len(cells)) if at not in needless.get(table, [])):
            own = {site: plan.cells[table][at] for site, plan in plans.items()}
            others = [site for site in plans if own[site] != Cell.HIDDEN]
            others.sort(
                key=lambda site: (
                    own[site] != Cell.LARGE,
                    topic not in covered[site],
                    topic == STRATA and not plans[site].keeps_results,
                    plans[site].people,
                )
            )
            if hiding := len(plans) - len(others):
                wanted = max(LEAST_SITES - hiding, int(Cell.LARGE in own.values()))
                for site in others[:wanted]:
                    covered[site][topic] = None
    return {site: list(topics) for site, topics in covered.items()}


def overall_census(
    federation: Federation, sites: list[str], schema: Schema, trials: list[Trial], limits: Limits
) -> tuple[Census, dict[str, Hiding]]:
    """Returns the census of all sites from masked totals, and what each is to hide. Small counts are not kept."""
    totals = {name: np.rint(part).astype(np.int64) for name, part in _total(federation, sites, CountCohort()).items()}
    varieties = dict(zip(_numbers(schema), totals.pop(_VARIETY).tolist(), strict=True))
    tables = shown_tables(totals, limits, Hiding())
    census = census_of(tables, schema)
    rare = {
        name: [at for at, count in enumerate(counts) if count is None]
        for name, counts in tables.items()
        if None in counts and topic_of(name) != STRATA
    }
    plans = federation.ask(dict.fromkeys(sites, FindHidden(trials=trials, rare=rare)))
    empty = {name: np.flatnonzero(counts[0] == 0).tolist() for name, counts in totals.items() if not counts[0].all()}
    needless = {name: empty.get(name, []) + rare.get(name, []) for name in totals}
    hidings = {}
    for site, topics in covers(plans, needless).items():
        own = {name: at for name, at in empty.items() if topic_of(name) in topics}
        hidings[site] = Hiding(rare=rare, covered=topics, empty=own)

    # Each site counts those away from its own commonest value. If there are none, one site may still differ.
    recorded = {
        name: int(totals[f"{column_topic(name)}/levels"][0, 0])
        for name, (people, away) in varieties.items()
        if away and has_figures(people, away, limits)
    }
    columns = dict(census.columns)
    for name, figures in _figures(federation, sites, recorded).items():
        shown = released(figures, columns[name].missing is None, limits)
        columns[name] = columns[name].model_copy(update={"figures": shown})
    return census.model_copy(update={"columns": columns}), hidings


def _total(federation: Federation, sites: list[str], task: Task[Sums]) -> dict[str, Floats]:
    return federation.total(dict.fromkeys(sites, task))


def _figures(federation: Federation, sites: list[str], recorded: Mapping[str, int]) -> dict[str, dict[str, float]]:
    """Returns each number's mean and SD. Squares are taken about the mean, or rounding would swamp a small SD."""
    if not recorded:
        return {}
    counts = np.array(list(recorded.values()))
    means = _total(federation, sites, SumNumbers(centres=dict.fromkeys(recorded, 0), squares=False))["sums"] / counts
    centres = dict(zip(recorded, means.tolist(), strict=True))
    squares = _total(federation, sites, SumNumbers(centres=centres, squares=True))["sums"]
    sds = np.sqrt(squares / (counts - 1)) * (1 + np.abs(means))
    return {name: {"mean": centres[name], "sd": sd} for name, sd in zip(recorded, sds.tolist(), strict=True)}
