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


def variant_record(survey: SiteSummary) -> VariantRecord:
    training, fixed, tested, counted = survey.training, survey.fixed, survey.tested, survey.counted
    limits = survey.variant.privacy.limits.stricter(survey.limits)
    hides = any(None in _tested_patients(survey.sites[site]) for site in tested)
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
            for name, site in survey.sites.items()
        },
        undealt=survey.undealt,
        references=survey.references,
        unavailable=survey.unavailable,
        approximate=survey.approximate,
        trials=len(survey.repeats),
        size=sample_size(survey),
        notices=notices(survey),
        disclosure=Disclosure(
            min_rows=limits.min_rows,
            min_count=limits.min_count,
            totals=survey.overall is not None,
        ),
        tested_patients=survey.tested_patients(counted).by_stratum if hides else None,
    )


def _tested_patients(site: Description) -> list[Count]:
    """Where the site shows its metrics, those give these back."""
    return [None] * len(site.patients) if site.tested is None or site.covers_strata else [*site.tested.by_stratum]
