"""privacy.csv: what each site's patients can give away through each arm's models."""

from collections.abc import Callable

import numpy as np

from fedstudy.arrays import Ints
from fedstudy.data.records import Part
from fedstudy.evaluation.cohort.describe import Description
from fedstudy.methods.method import ALL, Arm
from fedstudy.results.site_summary import SiteSummary
from fedstudy.results.tables.columns import METHOD, Column
from fedstudy.results.tables.result_table import ResultTable, Rows, Sharing

_SIZES = "It has the settings, and each site's exact numbers of training records and patients, however small."


def _arm_rows(summary: SiteSummary, arm: Arm) -> Rows:
    """Yields a row for each site. Its models can differ in their patients, so the highest epsilon is shown."""
    if (dp := arm.dp) is None or (arm.method.is_pooled and summary.real):
        return
    records = _trained_on(summary, arm, lambda site: (site.sizes, site.size))
    for site, patients in _trained_on(summary, arm, lambda site: (site.patients_in, site.people)).items():
        mechanisms = [dp.mechanism(count, arm.budgeted(arm.training)) for count in patients]
        spent = [dp.spent([mechanism]) for mechanism in mechanisms]
        at = max(range(len(spent)), key=lambda model: (spent[model], -patients[model]))
        total = dp.spent(mechanisms)
        yield arm.name, site, spent[at], dp.delta, *mechanisms[at], records[site][at], len(spent), total, patients[at]


def _trained_on(
    summary: SiteSummary, arm: Arm, counts: Callable[[Description], tuple[Ints, int]]
) -> dict[str, list[int]]:
    """Returns the training size of every model that the arm trains, by site or under ALL for the pool.

    `counts` gives a site's records or patients: by [trial, Part], and in all.
    """
    evaluation, sites = summary.variant.evaluation, summary.training
    by_part, in_all = zip(*(counts(summary.sites[site]) for site in sites), strict=True)
    trials = np.array(by_part)[..., Part.TRAIN]
    fits = [trials]  # each [site, model]
    if evaluation.leave_one_site_out and arm.refits_without_sites:
        fits += [trials * (np.arange(len(sites)) != out)[:, None] for out in range(len(sites))]
    if evaluation.final_fit:
        fits.append(np.array(in_all)[:, None])
    sizes = np.hstack(fits)
    by_site = {ALL: sizes.sum(axis=0)} if arm.method.is_pooled else dict(zip(sites, sizes, strict=True))
    return {site: own[own > 0].tolist() for site, own in by_site.items()}


PRIVACY = ResultTable(
    "privacy",
    "With `[privacy.dp]`, the guarantee for each arm and training site, of its model with the highest epsilon.",
    [
        METHOD,
        Column("site", str, "The site whose patients are protected, or `all` for a pooled arm."),
        Column("epsilon", float, "The epsilon of one model."),
        Column("delta", float, "The delta that goes with it."),
        Column("noise_multiplier", float, "The noise's standard deviation, in units of `max_grad_norm`."),
        Column("sample_rate", float, "The chance that a step takes a given patient."),
        Column("steps", int, "The most steps that the site takes for one model."),
        Column("rows", int, "That model's training records at the site."),
        Column("models", int, "How many models the arm trains on the site's patients."),
        Column("total_epsilon", float, "The epsilon of all those models together, at the same delta."),
        Column("patients", int, "That model's training patients at the site."),
    ],
    lambda analysis: (row for arm in analysis.variant.every_arm.values() for row in _arm_rows(analysis.summary, arm)),
    Sharing(_SIZES, _SIZES),
)
