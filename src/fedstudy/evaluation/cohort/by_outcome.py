"""Table 1 for each class or status, of all sites together.

A cell that is hidden for one class is hidden for all, since the others could be taken from the level's total.
"""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Floats, State, columns_of, ratio
from fedstudy.data.schema import Schema
from fedstudy.evaluation.cohort.census import described, tally
from fedstudy.evaluation.cohort.number_figures import has_figures, variety
from fedstudy.evaluation.cohort.withholding import MaskedTotal, hides_strata
from fedstudy.federation.limits import Limits
from fedstudy.federation.site import Site
from fedstudy.federation.task import Release, Sums, Task
from fedstudy.federation.wire import Message
from fedstudy.privacy.small_counts import hidden_parts


class _ByOutcome(Message):
    centres: dict[str, float]  # by number column, its overall mean. Any other number is not summed
    hidden: dict[str, list[int]]  # by column: the levels, and after them the gaps, that Table 1 hides

    def sums(self, site: Site) -> State:
        """Returns each column's `cells` [(records, patients), stratum, cell], and a number's `variety` and `powers`."""
        (cohort, schema), strata = described(site), len(site.schema.outcome.strata)
        records, counting, sums = cohort.records, site.limits.stricter(Limits(min_count=2)), State()
        for (name, column), values in zip(schema.columns.items(), columns_of(records.features), strict=True):
            gaps, width = np.isnan(values), (len(column.levels) or 1) + 1
            cells = np.where(gaps, width - 1, values if column.levels else 0).astype(np.int64)
            if hidden := self.hidden.get(name):
                # The outcomes of a rare level's patients are not even summed apart.
                cells = np.where(np.isin(cells, hidden), hidden[0], cells)
            found = tally(records.labels * width + cells, strata * width, records.patients, counting)
            sums[f"cells {name}"] = found.reshape(2, strata, width)
            each = [~gaps & (records.labels == at) for at in range(strata)]
            if not column.levels:
                sums[f"variety {name}"] = np.array([variety(values[own], records.patients[own]) for own in each])
            if name in self.centres:
                away = (values - self.centres[name]) / (1 + abs(self.centres[name]))
                sums[f"powers {name}"] = np.array(
                    [(len(own), own.sum(), (own**2).sum()) for own in map(away.compress, each)]
                )
        return sums


class SumByOutcome(_ByOutcome, MaskedTotal):
    leaves: ClassVar = "its part of the counts, means and standard deviations in Table 1, for each class or status"

    def run(self, site: Site) -> Sums:
        return Sums(arrays=self.sums(site))


class OwnColumns(Message):
    sums: State  # as `shown` gives them


class ShowByOutcome(_ByOutcome, Task[OwnColumns]):
    """Takes the place of a masked total where the sites are too few for one."""

    release: ClassVar[Release] = "summary"
    leaves: ClassVar = "its Table 1 for each class or status, without small counts"

    def run(self, site: Site) -> OwnColumns:
        sums = self.sums(site)
        found = shown(sums, site.schema.described, self.hidden, site.limits)
        for name in self.centres:
            # The sums come with their numbers of records, which would give hidden gaps away.
            if not can_be_summed(sums, name, site.limits) or np.isnan(found[f"cells {name}"]).any():
                found[f"powers {name}"] = found[f"powers {name}"] * np.nan
        return OwnColumns(sums={name: own * np.nan for name, own in found.items()} if hides_strata(site) else found)


def shown(sums: State, schema: Schema, hidden: Mapping[str, list[int]], limits: Limits) -> State:
    """Returns each column's `cells` [stratum, cell], with NaN for what is hidden, and any `powers` [stratum, power]."""
    found = State()
    for name in schema.columns:
        records, patients = np.rint(sums[f"cells {name}"]).astype(np.int64)
        each = [
            hidden_parts(own, limits, behind) for own, behind in zip(records.tolist(), patients.tolist(), strict=True)
        ]
        secret = np.array([None in cell for cell in zip(*each, strict=True)])
        secret[hidden.get(name, [])] = True
        few = any(0 < count < limits.min_rows for count in patients.sum(axis=1))
        found[f"cells {name}"] = np.where(secret | few, np.nan, records)
        if f"powers {name}" in sums:
            found[f"powers {name}"] = sums[f"powers {name}"]
    return found


def can_be_summed(sums: State, name: str, limits: Limits) -> bool:
    """Whether enough patients differ in a number in every stratum. Any one stratum's sum is the total less the rest.

    Each site counts those away from its own commonest value. If there are none, one site may still differ.
    """
    each = np.rint(sums[f"variety {name}"]).astype(np.int64).tolist()
    return limits == Limits() or all(
        not people or (away and has_figures(people, away, limits)) for people, away in each
    )


def means_and_sds(powers: Floats, centre: float) -> tuple[Floats, Floats]:
    """Returns them [stratum], from a number's `powers`."""
    counts, firsts, squares = powers.T
    means, unit = ratio(firsts, counts), 1 + abs(centre)
    return centre + unit * means, unit * np.sqrt(np.maximum(ratio(squares - firsts * means, counts - 1), 0))
