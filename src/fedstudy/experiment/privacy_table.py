"""privacy.csv: what each site's records can give away through each arm's models. And the warnings that go with it."""

from collections.abc import Iterator

import numpy as np

from fedstudy.data.records import Part
from fedstudy.experiment.survey import Survey
from fedstudy.methods.method import ALL, Arm
from fedstudy.problems import counted, listing


def privacy_rows(survey: Survey, arm: Arm) -> Iterator[tuple[object, ...]]:
    """A site's models can differ in their rows. The one with the highest epsilon is shown."""
    if (dp := arm.dp) is None or (arm.method.is_pooled and survey.real):
        return
    for site, sizes in _training_rows(survey, arm).items():
        mechanisms = {rows: dp.mechanism(rows, arm.training) for rows in sorted(set(sizes))}
        spent = {mechanism: dp.spent([mechanism]) for mechanism in set(mechanisms.values())}
        rows, worst = max(mechanisms.items(), key=lambda one: spent[one[1]])
        total = dp.spent(mechanisms[size] for size in sizes)
        yield arm.name, site, spent[worst], dp.delta, *worst, rows, len(sizes), total


def _training_rows(survey: Survey, arm: Arm) -> dict[str, list[int]]:
    """Of every model that the arm trains at each site, or under ALL in the pool."""
    evaluation, sites = survey.variant.evaluation, survey.training
    trials = np.array([survey.sites[site].sizes[:, Part.TRAIN] for site in sites])
    fits = [trials]  # each [site, model]
    if evaluation.leave_one_site_out and not arm.method.is_solitary:
        fits += [trials * (np.arange(len(sites)) != out)[:, None] for out in range(len(sites))]
    if evaluation.final_fit:
        fits.append(np.array([[records] for records in sites.values()]))
    sizes = np.hstack(fits)
    by_site = {ALL: sizes.sum(axis=0)} if arm.method.is_pooled else dict(zip(sites, sizes, strict=True))
    return {site: rows[rows > 0].tolist() for site, rows in by_site.items()}


def privacy_warnings(survey: Survey) -> Iterator[str]:
    variant, dp = survey.variant, survey.variant.privacy.dp
    if dp is None:
        return
    # Even where each site trains alone, the study as a whole exposes all their records.
    rows = sum(survey.training.values())
    if dp.delta * rows >= 1:
        yield (
            f"privacy.dp.delta is {dp.delta:g}, which is not below one over the training sites' "
            f"{counted(rows, 'record')}. Even publishing some records outright would meet such a delta. "
            f"Use {10.0 ** -len(str(rows)):g} or less."
        )
    if several := [site for site, records in survey.training.items() if records > survey.sites[site].people]:
        yield (
            f"Some patients at {listing(several)} have several records, and epsilon is for one record. "
            "A patient with k records has k times the epsilon, and a much larger delta."
        )
    if open_arms := [arm.name for arm in variant.arms.values() if arm.dp is None]:
        yield f"privacy.dp does not cover {listing(open_arms)}, whose model is the exact class counts."
