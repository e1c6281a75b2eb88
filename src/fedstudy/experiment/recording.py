"""A variant's part of run.json, from what its sites have said."""

from fedstudy.evaluation.describe import Description
from fedstudy.evaluation.small_counts import Count, all_hidden, hidden_parts
from fedstudy.experiment.notices import notices
from fedstudy.experiment.record import SiteRecord, VariantRecord
from fedstudy.experiment.sample_size import sample_size
from fedstudy.experiment.survey import Survey
from fedstudy.federation.limits import Limits


def variant_record(survey: Survey) -> VariantRecord:
    training, fixed, tested = survey.training, survey.fixed, survey.tested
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
    )


def _tested_patients(site: Description) -> list[Count]:
    counts = site.tested.by_class
    return all_hidden(counts) if None in site.patients else hidden_parts(counts, Limits(min_count=site.min_count))
