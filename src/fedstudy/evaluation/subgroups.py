"""An arm's test results within each level of some columns, where a site's limits allow them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar, NamedTuple, Self

import numpy as np

from fedstudy.data.records import Floats, Ints, Mask, Part, Records, Rows
from fedstudy.data.schema import Schema
from fedstudy.data.splits import Trial
from fedstudy.evaluation.bootstrap import site_deviations
from fedstudy.evaluation.counts import COARSE, Marks
from fedstudy.evaluation.describe import records_by_group
from fedstudy.evaluation.intervals import Tested
from fedstudy.evaluation.metrics import METRICS, measure
from fedstudy.evaluation.scoring import Held, Scores, defined_mean, opened, scored_rows
from fedstudy.evaluation.settings import Subgroup
from fedstudy.federation.limits import Limits
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Array, Message
from fedstudy.models.model import Recipe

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
    """Of one level at one site."""

    scores: Scores  # whose confusion matrices are left empty
    patients: Array  # [trial, everyone and then each class]; NaN where the site withholds the level

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        patients = np.concatenate([batch.patients for batch in batches])
        return cls(scores=Scores.join([batch.scores for batch in batches]), patients=patients)

    @property
    def tested(self) -> Tested:
        """In the fullest trial. A count over all trials would be the cohort's own, which a site may hide."""
        everyone, *by_class = np.nan_to_num(self.patients).max(axis=0).astype(int).tolist()
        return Tested(everyone, by_class)


class SubgroupScores(Message):
    levels: list[LevelScores]  # in the order of `levels_of`


class ScoreSubgroups(Task[SubgroupScores]):
    """With several predictors, gives the mean of their results."""

    release: ClassVar = "summary"

    arm: str
    trials: list[Trial]
    predictors: list[Held]
    bootstrap: bool
    subgroups: list[Subgroup]

    def run(self, site: Site) -> SubgroupScores:
        recipe, tested = site.arm(self.arm, Recipe), [site.rows(trial, Part.TEST) for trial in self.trials]
        scored = [scored_rows(site, recipe, self.trials, opened(site, held), Part.TEST) for held in self.predictors]
        members = [level for one in self.subgroups for level in _members(site, one, tested)]
        return SubgroupScores(levels=[self._level(site, tested, scored, level) for level in members])

    def _level(
        self,
        site: Site,
        tested: list[Rows],
        scored: list[list[tuple[Floats, Ints, Floats]]],
        members: Sequence[Mask | None],
    ) -> LevelScores:
        classes, trials = len(site.schema.classes), len(tested)
        values, patients = np.full((trials, len(METRICS)), np.nan), np.full((trials, 1 + classes), np.nan)
        confusion, coarse = np.zeros((trials, len(Part), classes, classes)), []
        for at, inside in enumerate(members):
            if inside is not None:
                patients[at] = _patients(tested[at], inside, classes)
            if inside is not None and inside.any():
                each = [(logits[inside], labels[inside], bars) for logits, labels, bars in (one[at] for one in scored)]
                counts = [Marks.of(*rows).count() for rows in each]
                values[at] = defined_mean(np.array([measure(one) for one in counts]))
                confusion[at, Part.TEST] = np.mean([one.confusion for one in counts], axis=0)
                coarse += [Marks.of(*rows, COARSE) for rows in each if self.bootstrap]
        summed = site_deviations(site, coarse, tested[0].patients[members[0]]) if coarse else {}
        scores = Scores.of(values, confusion, np.full(trials, np.nan), summed)
        return LevelScores(scores=scores.model_copy(update={"confusion": confusion[:, :0]}), patients=patients)


def _patients(rows: Rows | Records, inside: Mask, classes: int) -> list[int]:
    groups = [inside, *(inside & (rows.labels == label) for label in range(classes))]
    return [len(np.unique(rows.patients[group])) for group in groups]


def _places(site: Site, subgroup: Subgroup, rows: Rows | Records) -> Ints:
    """Each row's level."""
    values = rows.features[:, list(site.schema.columns).index(subgroup.column)]
    known = np.searchsorted(subgroup.cuts, values) if subgroup.cuts else values
    return np.where(np.isnan(values), len(_names(subgroup, site.schema)) - 1, known).astype(np.int64)


def _withheld(site: Site, subgroup: Subgroup, rows: Rows | Records, already: set[int]) -> set[int]:
    places, classes = _places(site, subgroup, rows), len(site.schema.classes)

    def too_few(levels: set[int]) -> bool:
        everyone, *by_class = _patients(rows, np.isin(places, list(levels)), classes)
        return 0 < everyone < site.limits.min_rows or any(map(site.limits.small, by_class))

    present = np.unique(places).tolist()
    held = already | {at for at in present if too_few({at})}
    # The site's own results less those of the other levels would be the withheld ones'.
    for at in present:
        held |= {at} if too_few(held) else set()
    return held


def _members(site: Site, subgroup: Subgroup, tested: list[Rows]) -> list[list[Mask | None]]:
    """[level, trial]: the level's rows, or None if it is withheld."""
    count, held = len(_names(subgroup, site.schema)), [set[int]()] * len(tested)
    if site.limits != Limits():
        # What Table 1 hides stays hidden. So does a small level in every trial, or its turning up would count it.
        cohort = site.cohort.records
        table = records_by_group(_places(site, subgroup, cohort), count, cohort.patients, site.limits)
        always = _withheld(site, subgroup, cohort, {at for at, records in enumerate(table) if records is None})
        held = [_withheld(site, subgroup, rows, always) for rows in tested]
    each = list(zip((_places(site, subgroup, rows) for rows in tested), held, strict=True))
    return [[None if at in own else places == at for places, own in each] for at in range(count)]
