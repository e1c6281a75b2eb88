"""Which of its own test results a real site keeps back."""

from collections.abc import Sequence
from enum import IntEnum
from typing import ClassVar

import numpy as np

from fedstudy.arrays import count_distinct
from fedstudy.data.cohort.splits import STEADY, Trial
from fedstudy.data.records import Part, Records, Rows
from fedstudy.evaluation.cohort.census import Hiding, shown_tables, stratum_tallies
from fedstudy.federation.failure import RefusedError
from fedstudy.federation.limits import Limits
from fedstudy.federation.site import Site
from fedstudy.federation.task import Release, Sums, Task
from fedstudy.preprocess.rare import differing
from fedstudy.privacy.small_counts import any_small, patients_by_group

# With more of its patients tested, a site's test counts say too well what its cohort's are.
_MOST_TESTED = 1 / 3


class Withheld(IntEnum):
    NOTHING = 0
    RISKS = 1  # the metrics that rest on each patient's own risk, and not only on ranks and the threshold
    RESULTS = 2  # every test figure


def hides_strata(site: Site) -> bool:
    """Whether it has too few patients, in all or of a class, to say how many it has of each."""
    if site.limits == Limits():
        return False
    if site.limits.small(differing(site.cohort.records, site.schema.outcome)):
        return True
    tallies = stratum_tallies(site.cohort.records, len(site.schema.outcome.strata), site.limits)
    return any(None in cells for cells in shown_tables(tallies, site.limits, Hiding()).values())


def withheld_at(site: Site, trials: Sequence[Trial], covering: bool = False) -> Withheld:
    """Decides what a site keeps back. Metrics give away the test rows' classes, which a `covering` site must hide."""
    if site.limits == Limits():
        return Withheld.NOTHING
    tested = [site.rows(trial, Part.TEST) for trial in trials]
    people = [count_distinct(rows.patients) for rows in tested]
    if hides_strata(site) or any(0 < count < site.limits.min_rows for count in people):
        return Withheld.RESULTS
    records, strata = site.cohort.records, len(site.schema.outcome.strata)
    outcome = site.schema.outcome

    def few_at_a_horizon(rows: Rows | Records) -> bool:
        return outcome.shows_few(rows.labels, rows.values, rows.patients, site.limits.min_count)

    # The totals of numbers and counts are exact, so with only its risks withheld they would give this site's sums.
    if any(site.limits.small(differing(rows, outcome)) for rows in tested) or (
        any(people) and few_at_a_horizon(records)
    ):
        return Withheld.RESULTS
    by_stratum = np.array([patients_by_group(rows.labels, strata, rows.patients) for rows in tested])
    if covering and any(people):
        whole = count_distinct(records.patients)
        # A few test patients of a class are more in some repeats than in others, and their mean counts the cohort's.
        drifts = len({trial.repeat for trial in trials}) > 1 and bool(((by_stratum > 0) & (by_stratum < STEADY)).any())
        if max(people) == whole or (records.parts is None and (drifts or max(people) > _MOST_TESTED * whole)):
            return Withheld.RESULTS
    few = any_small(by_stratum, site.limits) or any(map(few_at_a_horizon, tested))
    return Withheld.RISKS if few else Withheld.NOTHING


class MaskedTotal(Task[Sums]):
    """A sum that a real site sends only under a mask, unless `safe_in_clear` says otherwise."""

    release: ClassVar[Release] = "sum"

    def safe_in_clear(self, site: Site) -> bool:
        return False

    def in_clear(self, site: Site) -> Sums:
        if site.limits != Limits() and not site.rehearses and not self.safe_in_clear(site):
            raise RefusedError("unmasked")
        return self.run(site)
