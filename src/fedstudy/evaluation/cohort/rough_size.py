"""A site's size, for a coordinator who wants to know it before every site has approved."""

from typing import ClassVar

from fedstudy.arrays import count_distinct
from fedstudy.data.cohort.splits import Trial
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Message


class Size(Message):
    patients: int
    events: int | None  # the patients with the last class or status, unless the site is too small or there is none
    step: int = 1  # to which `events` is blurred


class CountRoughly(Task[Size]):
    """An exact count cannot be given yet, since a site may later have to hide it to cover another site's."""

    release: ClassVar = "summary"
    before_run: ClassVar = True
    leaves: ClassVar = (
        "its number of patients and, with {min_rows} or more, roughly how many have the outcome: that count is moved "
        "by a secret amount, and rounded to twice {min_count}"
    )

    def run(self, site: Site) -> Size:
        records, limits, strata = site.cohort.records, site.limits, site.schema.named_strata
        patients = count_distinct(records.patients)
        if patients < limits.min_rows or not strata:
            return Size(patients=patients, events=None)
        events = count_distinct(records.patients[records.labels == len(strata) - 1])
        if limits.min_count == 1:
            return Size(patients=patients, events=events)
        # The same count always moves alike, so asking again cannot average it out. It may move any distance, so
        # that no answer proves a count to be at the edge of its range.
        moved, step = (
            site.rng(Trial(0, 0, 0), "rough size", events).laplace(events, limits.min_count / 2),
            2 * limits.min_count,
        )
        return Size(patients=patients, events=min(max(round(moved / step), 0) * step, patients), step=step)
