"""A real site's patients, for one variant of a study."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from fedstudy.data.cohort import Cohort, admit
from fedstudy.data.imaging.copies import named_copies
from fedstudy.data.opt_outs import OptOuts
from fedstudy.data.reading import read_source
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.data.splits import Splits
from fedstudy.federation.limits import Limits
from fedstudy.federation.secure_sum import Masker
from fedstudy.federation.site import Site, Terms
from fedstudy.federation.store import Store
from fedstudy.problems import Problem, StudyError
from fedstudy.study.scope import Scope
from fedstudy.study.study import Study, Variant

CACHE = "cache"


@dataclass(frozen=True)
class Holdings:
    cohort: Cohort
    opt_outs: OptOuts | None
    remarks: list[str]


def read_holdings(
    schema: Schema, source: Source, study: Study, kit: Path, limits: Limits, answering: bool = False
) -> Holdings:
    """Decoded images stay in the kit, with all else that is private."""
    if source.path is None:
        raise StudyError(Problem("path", "The source file names no data.", 'Add path = "FILE" to it.'))
    renderings = {one for variant in study.variants if variant.schema.kind == schema.kind for one in variant.renderings}
    parsed, opt_outs, remarks = read_source(schema, source, None, renderings, kit / CACHE)
    cohort = replace(admit(parsed, schema, Path(source.path)), salt=source.salt or "")
    return Holdings(cohort, opt_outs, [*remarks, *named_copies({"": cohort.records})])


def open_site(
    name: str,
    variant: Variant,
    cohort: Cohort,
    limits: Limits,
    store: Path,
    pictures: Path,
    amend: Callable[[Terms], Terms] = lambda terms: terms,
    masker: Masker | None = None,
) -> Site:
    if not len(cohort.records):
        raise StudyError(Problem(name, "No record is usable.", "Check the label's missing codes and data.max_missing."))
    # The others count on it when they work out their own places.
    if not cohort.trains and not variant.is_test_site(name):
        cause = f"The column {variant.schema.split} marks no row for training."
        raise StudyError(Problem(name, cause, "Ask for this site to be listed in evaluation.test_sites."))
    place = variant.training_sites.index(name) if name in variant.training_sites else None
    splits = Splits(name, cohort, variant.evaluation, variant.origin.seed, place)
    unpooled = replace(variant, arms={key: arm for key, arm in variant.arms.items() if not arm.method.is_pooled})
    terms = replace(
        Scope(unpooled, list(variant.origin.sites), len(variant.training_sites)).terms(pictures), limits=limits
    )
    return Site(name, splits, amend(terms), Store(store), masker)
