"""Gathers the life tables behind the cohort's curves, once for a variant.

A simulated site gives exact tables. A real site gives rounded ones, and none if it hides its count of events. Where
Table 1 comes from masked totals, so do the tables of all sites together and of the subgroups.
"""

from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fedstudy.arrays import Floats, State
from fedstudy.evaluation.curves.curve_tasks import (
    LEFT_OUT,
    CountFollowUp,
    CountLevels,
    OwnTables,
    TabulateFollowUp,
    drawn_levels,
    rounded_tables,
)
from fedstudy.evaluation.curves.life_table import LifeTable
from fedstudy.evaluation.curves.log_rank import LogRankSums
from fedstudy.evaluation.scoring.subgroup_scores import MISSING, levels_of, nearly_agree
from fedstudy.federation.limits import Limits
from fedstudy.federation.task import Federation
from fedstudy.methods.method import ALL
from fedstudy.outcomes.survival.survival_outcome import SurvivalOutcome
from fedstudy.preprocess.follow_up.grid_search import GridSearch
from fedstudy.problems import listing
from fedstudy.results.site_summary import SiteSummary

_SITE_HIDES = "no curve: the site hides its count of events"
_NO_SITE = "no curve: no site has enough patients and events to give one"
_TOO_ALIKE = "no curve: with the other columns' curves, it would show a few patients"
_FEW = "no curve: it has too few events, or none"


class Group(NamedTuple):
    site: str
    column: str
    level: str
    table: LifeTable | None
    note: str = ""


@dataclass(frozen=True)
class CohortCurves:
    groups: list[Group] = field(default_factory=list)  # the first is of everyone
    tests: list[tuple[str, LogRankSums, str]] = field(default_factory=list)  # the column, its sums and a note


def cohort_curves(summary: SiteSummary, federation: Federation) -> CohortCurves:
    outcome, subgroups = summary.variant.schema.outcome, summary.variant.evaluation.subgroups
    if not isinstance(outcome, SurvivalOutcome):
        return CohortCurves()
    # A total of all records less one of training rows is that of the sites which only test, so none may be small.
    summed = [name for name in summary.sites if name in summary.training or _is_large(summary, name)]
    masked = summary.overall is not None and summary.masks(summed)
    asked = [name for name, site in summary.sites.items() if not site.covers_strata]
    replies = federation.ask(dict.fromkeys(asked, TabulateFollowUp(subgroups=[] if masked else subgroups)))
    shown = {site: replies[site] for site in asked if replies[site].whole}
    found = _from_totals(summary, outcome, federation, summed) if masked else _from_sites(summary, shown)
    for site in summary.sites if len(summary.sites) > 1 else ():
        found.groups.append(
            Group(site, "", "", shown[site].whole) if site in shown else Group(site, "", "", None, _SITE_HIDES)
        )
    return found


def _is_large(summary: SiteSummary, name: str) -> bool:
    site = summary.sites[name]
    return not site.too_small and (site.covers_strata or None not in site.records)


def _names(summary: SiteSummary, at: int) -> list[str]:
    subgroup = summary.variant.evaluation.subgroups[at]
    return [level.name for level in levels_of([subgroup], summary.variant.schema)]


def _without(summary: SiteSummary, sites: list[str]) -> str:
    absent = [site for site in summary.sites if site not in sites]
    return f"it lacks {listing(absent)}, where some group of patients is too small to count" if absent else ""


def _from_sites(summary: SiteSummary, shown: dict[str, OwnTables]) -> CohortCurves:
    """Adds up the tables that the sites have given."""
    if not shown:
        return CohortCurves([Group(ALL, "", "", None, _NO_SITE)])
    whole = LifeTable.together([reply.whole for reply in shown.values() if reply.whole])
    found = CohortCurves([Group(ALL, "", "", whole, _without(summary, list(shown)))])
    for at, subgroup in enumerate(summary.variant.evaluation.subgroups):
        parts = {site: own for site, reply in shown.items() if (own := reply.by_subgroup[at])}
        if not parts:
            found.groups.append(Group(ALL, subgroup.column, "", None, _NO_SITE))
            continue
        note = _without(summary, list(parts))
        for level, name in enumerate(_names(summary, at)[:-1]):
            if (table := LifeTable.together([own.tables[level] for own in parts.values()])).records:
                found.groups.append(Group(ALL, subgroup.column, name, table, note))
        sums = LogRankSums.stack([own.log_rank for own in parts.values()])
        found.tests.append((subgroup.column, LogRankSums(sums.excess.sum(axis=0), sums.covariance.sum(axis=0)), note))
    return found


def _from_totals(
    summary: SiteSummary, outcome: SurvivalOutcome, federation: Federation, sites: list[str]
) -> CohortCurves:
    subgroups, limits, note = summary.variant.evaluation.subgroups, summary.limits, _without(summary, sites)
    homes = (
        _homes(federation.total(dict.fromkeys(sites, CountLevels(subgroups=subgroups))), limits) if subgroups else []
    )

    def total(search: State | None) -> State:
        return federation.total(dict.fromkeys(sites, CountFollowUp(subgroups=subgroups, homes=homes, search=search)))

    whole, *tables = rounded_tables(GridSearch(limits.min_count, outcome), total)

    def group(column: str, level: str, table: LifeTable, more: str = "") -> Group:
        if limits.min_count > 1 and not table.events.any():
            return Group(ALL, column, level, None, _FEW)
        return Group(ALL, column, level, table, "; ".join(filter(None, [note, more])))

    found, sums = CohortCurves([group("", "", whole)]), total(None) if tables else {}
    for (at, level), table in zip(drawn_levels(homes), tables, strict=True):
        names = _names(summary, at)
        guests = [f'"{name}"' for place, name in enumerate(names) if homes[at][place] == level != place]
        more = f"it includes {listing(guests)}, with under {limits.min_rows} patients" if guests else ""
        found.groups.append(group(subgroups[at].column, names[level], table, more.replace(f'"{MISSING}"', "the gaps")))
    for at, subgroup in enumerate(subgroups):
        if max(homes[at]) == LEFT_OUT:
            found.groups.append(Group(ALL, subgroup.column, "", None, _TOO_ALIKE))
        else:
            found.tests.append((subgroup.column, LogRankSums(sums[f"{at} excess"], sums[f"{at} covariance"]), note))
    return found


def _homes(counts: State, limits: Limits) -> list[list[int]]:
    """Decides the level that each counts as. Everyone less the other levels would be a small level's own patients.

    Two columns' levels may also hold the same patients but for a few, and then the later column has no curves.
    """
    homes = [_merged(counts[name], limits) for name in sorted(filter(str.isdigit, counts), key=int)]
    for one, other in combinations(range(len(homes)), 2):
        cells = np.minimum(np.rint(counts[f"{one} {other}"]), limits.min_count).astype(np.int64)
        first, second = (np.repeat(places.ravel(), cells.ravel()) for places in np.indices(cells.shape))
        seen = np.array(homes[one])[first] + 1, np.array(homes[other])[second] + 1
        if nearly_agree(*seen, np.arange(len(first)), limits):
            homes[other] = [LEFT_OUT] * len(homes[other])
    return homes


def _merged(patients: Floats, limits: Limits) -> list[int]:
    """Gives the small levels, and the gaps if they are few, to the largest level."""
    least, largest = max(limits.min_rows, limits.min_count), int(patients[:-1].argmax())
    if patients[largest] < least:
        return [LEFT_OUT] * len(patients)
    homes = np.where(patients >= least, [*range(len(patients) - 1), LEFT_OUT], largest)
    return [int(home) for home in np.where(patients > 0, homes, LEFT_OUT)]
