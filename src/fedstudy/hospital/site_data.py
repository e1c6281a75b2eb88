"""A real site's patients, for one variant of a study."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedstudy.data.cohort.admission import Cohort, admit
from fedstudy.data.cohort.mismatch import refuse_mismatches
from fedstudy.data.cohort.splits import Splits
from fedstudy.data.imaging.copies import named_copies
from fedstudy.data.readers.opt_outs import OptOuts
from fedstudy.data.readers.reader import read_source
from fedstudy.data.source import Source
from fedstudy.federation.limits import Limits
from fedstudy.federation.secure_sum import Masker
from fedstudy.federation.serving import ServingSite, Terms
from fedstudy.federation.store import Store
from fedstudy.hospital.cohorts import distinct, distinct_flow
from fedstudy.problems import Problem, StudyError, counted
from fedstudy.study.rules import company
from fedstudy.study.scope import Scope
from fedstudy.study.study import Study, Variant

CACHE = "cache"


class TooNearError(StudyError):
    """Every patient would have to be held back."""


@dataclass(frozen=True)
class SiteData:
    cohort: Cohort
    opt_outs: OptOuts | None
    remarks: list[str]
    held_back: str  # how many patients, or else values, if any


def site_data_key(variant: Variant) -> tuple[str, str | None]:
    """Returns a key that is equal for variants which are answered on the same patients."""
    return variant.schema.digest(), company(variant)


def read_site_data(
    variant: Variant, source: Source, study: Study, kit: Path, limits: Limits, answering: bool = False
) -> SiteData:
    """Reads the site's patients. When `answering`, the kit remembers the cohort. Decoded images stay in the kit."""
    if not source.names_data:
        raise StudyError(Problem("path", "The source file names no data.", 'Add path = "FILE" to it.'))
    schema = variant.schema
    if schema.criteria and source.query and not schema.patient:
        cause = "A query's rows have no fixed order, so this site could not keep two studies' criteria apart."
        raise StudyError(Problem("data.patient", cause, "Ask for a column of ids in the study, or export a file."))
    alike = (other for other in study.variants if other.schema.modality is schema.modality)
    renderings = {one for other in alike for one in other.renderings}
    parsed, opt_outs, remarks = read_source(schema, source, None, renderings, kit / CACHE)
    admitted = replace(admit(parsed, schema, source.location), salt=source.salt or "")
    refuse_mismatches({source.location.name: admitted}, schema)
    flow = distinct_flow(kit, parsed, schema, source, limits.min_count, remember=answering)
    cohort = admitted if flow is parsed else replace(admit(flow, schema, source.location), salt=admitted.salt)
    cohort = distinct(kit, cohort, schema, source, company(variant), limits.min_count, remember=answering)
    patients = len(admitted.records.by_patient()[0]) - len(cohort.records.by_patient()[0])
    if patients and not len(cohort.records):
        near = f"under {limits.min_count} patients from a cohort that this site has answered on"
        cause = f"These patients differ by {near}, and are too few to hide that."
        remedy = "Wait for more patients, or ask to be taken out of the study."
        raise TooNearError(Problem(str(source.location), cause, remedy))
    values = int((~np.isnan(admitted.records.features)).sum() - (~np.isnan(cohort.records.features)).sum())
    held = counted(patients, "patient") if patients else counted(values, "value") if values else ""
    held = held or "some who do not meet the criteria" * (cohort.excluded != admitted.excluded)
    why = "so that comparing this study with an earlier one shows no patient and no small site"
    remarks = [*remarks, *[f"Held back, {why}: {held}."] * bool(held), *named_copies({"": cohort.records})]
    return SiteData(cohort, opt_outs, remarks, held)


def open_site(
    name: str,
    variant: Variant,
    cohort: Cohort,
    limits: Limits,
    store: Path,
    pictures: Path,
    amend: Callable[[Terms], Terms] = lambda terms: terms,
    masker: Masker | None = None,
) -> ServingSite:
    if not len(cohort.records):
        raise StudyError(
            Problem(name, "No record is usable.", "Check the label's missing codes, data.include and data.max_missing.")
        )
    # The other sites assume that this one trains when they work out their own places.
    if not cohort.trains and not variant.is_test_site(name):
        cause = f"The column {variant.schema.split} marks no row for training."
        raise StudyError(Problem(name, cause, "Ask for this site to be listed in evaluation.test_sites."))
    place = variant.training_sites.index(name) if name in variant.training_sites else None
    splits = Splits(name, cohort, variant.evaluation, variant.origin.seed, place, variant.steady)
    scope = Scope(variant, list(variant.origin.sites), len(variant.training_sites), real=True)
    terms = replace(scope.terms(pictures), limits=limits)
    return ServingSite(name, splits, amend(terms), Store(store), masker)
