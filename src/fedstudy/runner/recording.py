"""A variant's part of run.json, from what its sites have said."""

from typing import Literal

from fedstudy.evaluation.cohort.describe import Description
from fedstudy.evaluation.cohort.withholding import Withheld
from fedstudy.privacy.small_counts import Count
from fedstudy.results.site_summary import SiteSummary
from fedstudy.results.variant_record import Disclosure, SiteRecord, VariantRecord
from fedstudy.runner.planning.notices import notices
from fedstudy.runner.planning.sample_size import sample_size

_WITHHOLDS: tuple[Literal["nothing", "risks", "results"], ...] = ("nothing", "risks", "results")


def variant_record(summary: SiteSummary) -> VariantRecord:
    training, fixed, tested, counted = summary.training, summary.fixed, summary.tested, summary.counted
    limits = summary.variant.privacy.limits.stricter(summary.limits)
    hides = any(None in _tested_patients(summary.sites[site]) for site in tested)
    return VariantRecord(
        sites={
            name: SiteRecord(
                fingerprint=site.fingerprint,
                trains=name in training,
                test_set="fixed" if name in fixed else "redrawn" if name in tested else "none",
                people=site.people,
                patients=site.patients,
                tested_patients=_tested_patients(site),
                min_count=site.min_count,
                withholds=_WITHHOLDS[site.withheld if name in tested else Withheld.NOTHING],
                counted=name in counted or name not in tested,
            )
            for name, site in summary.sites.items()
        },
        undealt=summary.undealt,
        references=summary.references,
        unavailable=summary.unavailable,
        approximate=summary.approximate,
        trials=len(summary.repeats),
        size=sample_size(summary),
        notices=notices(summary),
        disclosure=Disclosure(
            min_rows=limits.min_rows,
            min_count=limits.min_count,
            totals=summary.overall is not None,
        ),
        tested_patients=summary.tested_patients(counted).by_stratum if hides else None,
    )


def _tested_patients(site: Description) -> list[Count]:
    """Where the site shows its metrics, those give these back."""
    return [None] * len(site.patients) if site.tested is None or site.covers_strata else [*site.tested.by_stratum]
