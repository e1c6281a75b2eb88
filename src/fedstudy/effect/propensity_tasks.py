"""The tasks that decide who is compared, and that fit the propensity model on them."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Ints, State, count_distinct
from fedstudy.data.cohort.splits import FINAL_FIT, Trial
from fedstudy.data.records import Rows
from fedstudy.effect.compared import Choices, ComparedSite
from fedstudy.effect.effect_keys import EFFECT, EffectKeys
from fedstudy.effect.measures.comparers import comparer_of
from fedstudy.effect.measures.comparison import Observed
from fedstudy.effect.weight_rules import counted
from fedstudy.federation.site import Site
from fedstudy.federation.task import Federation, Reply, Sums, Task
from fedstudy.methods.method import Arm
from fedstudy.methods.passes import SumRows
from fedstudy.preprocess.fit_pipeline import CountPatients, Summarise
from fedstudy.preprocess.rare import patients_by


class EffectTask(Task[Sums]):
    """Asks for a sum over the patients who are compared."""

    release: ClassVar = "sum"

    arm: str = EFFECT
    trials: list[Trial] = [FINAL_FIT]
    choices: Choices = Choices()

    @abstractmethod
    def summed(self, site: ComparedSite) -> State: ...

    def run(self, site: Site) -> Sums:
        return Sums(arrays=self.summed(self.compared(site)))

    def compared(self, site: Site) -> ComparedSite:
        key = self.arm, tuple(self.choices.indicators), tuple(self.choices.padded)
        return site.remember("compared", key, lambda: ComparedSite(site, site.arm(self.arm, Arm), self.choices))

    def within(self, site: Site) -> bool:
        keys = site.arm(self.arm, Arm).method
        return (
            isinstance(keys, EffectKeys)
            and self.trials == [FINAL_FIT]
            and self.choices.indicators == [name for name in keys.confounders or [] if name in self.choices.indicators]
        )


def observed(site: ComparedSite, rows: Rows, homes: Ints | None = None) -> Observed:
    """Returns the rows' outcomes, with their kinds merged if `homes` is given."""
    assert rows.values is not None, "a compared site keeps the outcome there"
    labels, values = rows.values[:, 0].astype(np.int64), rows.values[:, 1:]
    kinds = comparer_of(site.outcome, site.rules).kinds(rows.labels, labels, values, rows.patients)
    return Observed(rows.labels, kinds if homes is None else homes[rows.labels, kinds], values, rows.patients)


class CountCompared(EffectTask):
    leaves: ClassVar = (
        "counts of its patients by treatment and outcome, of those that are left out and of those with gaps, which "
        "decide what is too rare to sum and are not kept"
    )
    before_run: ClassVar = True
    exact: ClassVar = True

    def summed(self, site: ComparedSite) -> State:
        row_filter = site.arm(self.arm, Arm).pipeline(site.schema).row_filter(site)
        (rows,) = row_filter.curated(self.trials)
        own, rules, size = observed(site, rows), site.rules, comparer_of(site.outcome, site.rules).kind_count
        groups = patients_by(rows.labels, 2, rows.patients)
        kinds = patients_by(own.groups * size + own.kinds, 2 * size, rows.patients).reshape(2, size)
        # The first pattern is that of no gap at all, and the last that of nothing else.
        gaps = np.pad(np.isnan(rows.features[:, :-1]), [(0, 0), (1, 0)]).astype(np.float64)
        gaps = np.column_stack([gaps, np.ones(len(rows))])
        both = gaps.T * rows.shares @ gaps
        return {
            "left_out": counted(site.left_out(), rules),
            "sites": np.array([len(rows) > 0, site.gives_one_treatment], dtype=np.int64),
            "patients": np.array(count_distinct(rows.patients)),
            "groups": groups,
            "recoded": np.array(len(rows) > 0 and bool(row_filter.rare(self.trials)), dtype=np.int64),
            "kinds": counted(kinds, rules),
            # A site that can be seen must have enough of a kind by itself, if it has the group at all.
            "lacking": ((groups > 0)[:, None] & (kinds < rules.min_count) & rules.apart).astype(np.int64),
            "unlike_gaps": counted(np.diag(both) + np.diag(both)[:, None] - 2 * both, rules),
        }


class _Passing(EffectTask):
    """Runs one of the usual tasks on the compared patients."""

    task: CountPatients | Summarise | SumRows

    def summed(self, site: ComparedSite) -> State:
        return self.task.run(site).arrays

    def within(self, site: Site) -> bool:
        same = (self.task.arm, self.task.trials) == (self.arm, self.trials)
        return super().within(site) and same and self.task.within(self.compared(site))


class CountConfounders(_Passing):
    leaves: ClassVar = "counts of its patients by treatment and level, which decide what is too rare to sum"
    exact: ClassVar = True

    task: CountPatients


class SumConfounders(_Passing):
    leaves: ClassVar = "counts and sums over its patients, from which the confounders are coded and scaled"

    task: Summarise


class SumPropensity(_Passing):
    leaves: ClassVar = "sums over its patients for fitting the propensity model"

    task: SumRows


_PASSING: dict[type, type[_Passing]] = {
    CountPatients: CountConfounders,
    Summarise: SumConfounders,
    SumRows: SumPropensity,
}


@dataclass(frozen=True)
class ComparedSites:
    """A federation whose sites answer for their compared patients only."""

    sites: Federation
    choices: Mapping[str, Choices]  # by site

    @property
    def simulated(self) -> bool:
        return self.sites.simulated

    def ask(self, tasks: Mapping[str, Task[Reply]]) -> dict[str, Reply]:
        raise TypeError("The effect asks only for totals")

    def with_sites_of(self, others: Mapping[str, Federation]) -> Federation:
        return ComparedSites(self.sites.with_sites_of(others), self.choices)

    def total(self, tasks: Mapping[str, Task[Sums]]) -> State:
        own = {
            site: task if isinstance(task, EffectTask) else _PASSING[type(task)](task=task)
            for site, task in tasks.items()
        }
        return self.sites.total({site: own[site].model_copy(update={"choices": self.choices[site]}) for site in own})

    def of_all(self, task: EffectTask) -> State:
        return self.total(dict.fromkeys(self.choices, task))
