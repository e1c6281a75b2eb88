"""An arm's test results within each level of some columns, where a site's limits allow them."""

from collections.abc import Sequence
from itertools import combinations, cycle, pairwise
from typing import ClassVar, NamedTuple, Self

import numpy as np

from fedstudy.arrays import Array, Ints, Mask
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part, Records, Rows
from fedstudy.data.schema import Schema
from fedstudy.evaluation.cohort.census import STRATA, Hiding, column_topic, tally
from fedstudy.evaluation.cohort.describe import Tested
from fedstudy.evaluation.cohort.withholding import Withheld, withheld_at
from fedstudy.evaluation.evaluation_settings import Subgroup
from fedstudy.evaluation.scoring.scores import Held, Scores, Scoring, defined_mean, is_limited
from fedstudy.federation.limits import Limits
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Message
from fedstudy.outcomes.marks import Marks
from fedstudy.preprocess.rare import differing
from fedstudy.privacy.small_counts import hidden_parts, patients_by_group

MISSING = "(missing)"


class Level(NamedTuple):
    column: str
    name: str


def levels_of(subgroups: Sequence[Subgroup], schema: Schema) -> list[Level]:
    return [Level(one.column, name) for one in subgroups for name in _names(one, schema)]


def _names(subgroup: Subgroup, schema: Schema) -> list[str]:
    cuts = [f"{cut:.12g}" for cut in subgroup.cuts]
    between = [f"over {low} to {high}" for low, high in pairwise(cuts)]
    bands = [f"up to {cuts[0]}", *between, f"over {cuts[-1]}"] if cuts else schema.columns[subgroup.column].levels
    return [*bands, MISSING]


class LevelScores(Message):
    """The results within one level of a column, at one site."""

    scores: Scores  # whose confusion matrices are left empty
    patients: Array  # [trial, everyone and then each class]; NaN where the site withholds the level

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        patients = np.concatenate([batch.patients for batch in batches])
        return cls(scores=Scores.join([batch.scores for batch in batches]), patients=patients)

    @property
    def tested(self) -> Tested:
        """The patients in the fullest trial. A count over all trials would be the cohort's, which may be hidden."""
        everyone, *by_stratum = np.nan_to_num(self.patients).max(axis=0).astype(int).tolist()
        return Tested(everyone, by_stratum)


class SubgroupScores(Message):
    levels: list[LevelScores]  # in the order of `levels_of`


class ScoreSubgroups(Task[SubgroupScores]):
    """Tests predictors within each subgroup. With several, it gives the mean of their results."""

    release: ClassVar = "summary"
    leaves: ClassVar = (
        "in each subgroup that has enough patients: their number in each class, a model's metrics, and how those vary"
        " by chance"
    )

    arm: str
    trials: list[Trial]
    predictors: list[Held]
    bootstrap: bool
    subgroups: list[Subgroup]
    withheld: Withheld = Withheld.NOTHING  # as the site said of all the study's trials
    hiding: Hiding = Hiding()

    def held(self, reply: SubgroupScores) -> str:
        shown = any(np.nansum(level.patients) for level in reply.levels)
        return self.leaves if shown else "word that no subgroup has enough patients"

    def run(self, site: Site) -> SubgroupScores:
        tested = [site.rows(trial, Part.TEST) for trial in self.trials]
        scoring = Scoring(site, self.arm, self.trials, self.predictors)
        places = [[places_in(site, one, rows) for one in self.subgroups] for rows in tested]
        held = self._held(site, tested, places)
        members = [
            [None if level in held[trial][at] else own[at] == level for trial, own in enumerate(places)]
            for at, one in enumerate(self.subgroups)
            for level in range(len(_names(one, site.schema)))
        ]
        return SubgroupScores(levels=[self._level(scoring, tested, level) for level in members])

    def _held(self, site: Site, tested: list[Rows], places: list[list[Ints]]) -> list[list[set[int]]]:
        """Returns the levels that the site withholds, as [trial, subgroup]."""
        if site.limits == Limits():
            return [[set() for _ in self.subgroups] for _ in tested]
        every = [set(range(len(_names(one, site.schema)))) for one in self.subgroups]
        if max(self.withheld, withheld_at(site, self.trials, STRATA in self.hiding.covered)) == Withheld.RESULTS:
            return [every for _ in tested]
        whole = any(len(rows) == len(site.cohort.records) for rows in tested)
        always = [self._always_held(site, one, whole) for one in self.subgroups]
        held = []
        for rows, own in zip(tested, places, strict=True):
            found = [_withheld(site, one, rows, levels) for one, levels in zip(self.subgroups, always, strict=True)]
            for earlier, later in combinations(range(len(own)), 2):
                seen = [np.where(np.isin(own[at], list(found[at])), len(every[at]), own[at]) for at in (earlier, later)]
                if nearly_agree(seen[0], seen[1], rows.patients, site.limits):
                    found[later] = every[later]
            held.append(found)
        return held

    def _always_held(self, site: Site, subgroup: Subgroup, whole: bool) -> set[int]:
        """Returns the levels always withheld: those that Table 1 hides, and small ones, lest they be counted."""
        cohort, count = site.cohort.records, len(_names(subgroup, site.schema))
        topic = column_topic(subgroup.column)
        # Only where the `whole` cohort is tested do the levels' sizes count what is hidden for another site's sake.
        if whole and topic in self.hiding.covered:
            return set(range(count))
        records, patients = tally(places_in(site, subgroup, cohort), count, cohort.patients, site.limits).tolist()
        hidden = {at for at, shown in enumerate(hidden_parts(records, site.limits, patients)) if shown is None}
        # A number's table has two cells, of which the last is its gaps.
        rare = self.hiding.rare.get(f"{topic}/levels", [])
        rare = [count - 1] * bool(rare) if subgroup.cuts else [at for at in rare if whole or at == count - 1]
        return _withheld(site, subgroup, cohort, hidden | set(rare))

    def _level(self, scoring: Scoring, tested: list[Rows], members: Sequence[Mask | None]) -> LevelScores:
        outcome, trials = scoring.outcome, len(tested)
        strata = len(outcome.strata)
        values, patients = np.full((trials, len(outcome.metrics)), np.nan), np.full((trials, 1 + strata), np.nan)
        confusion, known = np.zeros((trials, len(Part), strata, strata)), Scores.empty(trials, outcome).known
        shown = [np.zeros(len(rows), bool) if own is None else own for rows, own in zip(tested, members, strict=True)]
        within = [one.only(inside) for one, inside in zip(scoring.tested, cycle(shown))]
        for at, inside in enumerate(members):
            if inside is not None:
                patients[at] = _patients(tested[at], inside, strata)
            if shown[at].any():
                counts = [Marks.of(outcome, one.scored).count() for one in within[at::trials]]
                values[at] = defined_mean(outcome.measure_each(counts))
                confusion[at, Part.TEST] = np.mean([one.confusion for one in counts], axis=0)
                known[at] = np.mean([outcome.known(one) for one in counts], axis=0)
        summed = scoring.deviations(self.bootstrap, within)
        scores = Scores.of(values, confusion, np.full(trials, np.nan), summed, known, is_limited(scoring.site))
        return LevelScores(scores=scores.model_copy(update={"confusion": confusion[:, :0]}), patients=patients)


def _patients(rows: Rows | Records, inside: Mask, strata: int) -> list[int]:
    groups = [inside, *(inside & (rows.labels == label) for label in range(strata))]
    return [len(np.unique(rows.patients[group])) for group in groups]


def places_in(site: Site, subgroup: Subgroup, rows: Rows | Records) -> Ints:
    """Returns each row's level."""
    values = rows.features[:, list(site.schema.columns).index(subgroup.column)]
    known = np.searchsorted(subgroup.cuts, values) if subgroup.cuts else values
    return np.where(np.isnan(values), len(_names(subgroup, site.schema)) - 1, known).astype(np.int64)


def _withheld(site: Site, subgroup: Subgroup, rows: Rows | Records, already: set[int]) -> set[int]:
    places, strata = places_in(site, subgroup, rows), len(site.schema.outcome.strata)

    def too_few(levels: set[int]) -> bool:
        inside = np.isin(places, list(levels))
        everyone, *by_stratum = _patients(rows, inside, strata)
        if 0 < everyone < site.limits.min_rows or any(map(site.limits.small, by_stratum)):
            return True
        own, outcome = rows.take(inside), site.schema.outcome
        at_a_horizon = outcome.shows_few(own.labels, own.values, own.patients, site.limits.min_count)
        return at_a_horizon or site.limits.small(differing(own, outcome))

    present = np.unique(places).tolist()
    held = already | {at for at in present if too_few({at})}
    # The site's own results less those of the other levels would be the withheld ones'.
    for at in present:
        held |= {at} if too_few(held) else set()
    return held


def nearly_agree(first: Ints, second: Ints, patients: Ints, limits: Limits) -> bool:
    """Whether some levels of one column hold the same rows as some of another, but for a few patients.

    Their results would then differ by those patients' own. Two levels are linked if they share enough patients, and
    each set of linked levels is tried.
    """
    from scipy.sparse.csgraph import connected_components

    second = second + first.max(initial=0) + 1
    size = int(second.max(initial=0)) + 1
    shared = patients_by_group(first * size + second, size * size, patients).reshape(size, size)
    _, linked = connected_components(shared >= limits.min_count, directed=False)
    one, other = linked[first], linked[second]
    return any(
        limits.small(len(np.unique(patients[(one == at) != (other == at)]))) for at in np.intersect1d(one, other)
    )
