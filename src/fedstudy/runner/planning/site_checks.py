"""Finds the sites that are too small for a meta-analysis, or for a linear regression's random intercepts."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedstudy.arrays import Ints, Mask
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part
from fedstudy.federation.task import Federation
from fedstudy.methods.meta.site_fits import AskToFit
from fedstudy.methods.method import Arm
from fedstudy.models.mixed.linear_mixed import LinearMixed
from fedstudy.problems import Problem, listing
from fedstudy.results.site_summary import SiteSummary

_CROWD = 12  # the passes give fewer independent equations than this, so they cannot tell so many near sizes apart


def site_findings(
    summary: SiteSummary, arm: Arm, sites: Federation, batches: Sequence[list[Trial]]
) -> Iterator[Problem | str]:
    """Yields the arm's problems and notices."""
    if AskToFit in arm.tasks:
        yield from _sitting_out(summary, arm, sites, batches)
    model = None if arm.is_given else arm.model
    if isinstance(model, LinearMixed) and model.is_random and arm.method.takes_totals and not arm.rules.apart:
        yield from _alone_in_size(summary, arm)


def _sitting_out(
    summary: SiteSummary, arm: Arm, sites: Federation, batches: Sequence[list[Trial]]
) -> Iterator[Problem | str]:
    each = [sites.ask(dict.fromkeys(summary.training, AskToFit(arm=arm.name, trials=one))) for one in batches]
    out = [site for site in summary.training if not all(replies[site].able for replies in each)]
    least, few = arm.pipeline(summary.variant.schema).least_patients, arm.rules.min_count
    needs = (
        f"To release its own slopes, a site needs {least} training patients, {few} with and {few} without each kind of "
        f"outcome that it holds, and {few} set aside if any are."
    )
    if len(summary.training) - len(out) < min(2, len(summary.training)):
        remedy = 'Use fewer columns, or exact with site_intercepts = "random".'
        yield Problem(f"methods.{arm.name}", f"{needs} Under two sites have that.", remedy)
    elif out:
        yield (
            f"{needs} In some or all trials, the slopes of {listing(out, most=len(out))} are not pooled. The slopes "
            "then speak for the larger sites, and those with more events. The intercept or baseline is fitted without "
            "that choice."
        )


def exposed(rows: Ints, patients: Ints, set_aside: Ints, min_count: int) -> Mask:
    """Marks the sites [site] whose few patients could be solved for, from sums over all the sites of one size.

    Those patients are the ones that such sites train on, or the ones that they set aside and train on in another fit.
    """
    same, sizes = rows == rows[:, None], np.unique(rows)
    few = (same @ patients < min_count) | ((same @ set_aside > 0) & (same @ set_aside < min_count))
    near = ((sizes >= rows[:, None] / 2) & (sizes <= 2 * rows[:, None])).sum(axis=1)
    return np.asarray(few & (near < _CROWD))


def _alone_in_size(summary: SiteSummary, arm: Arm) -> Iterator[Problem | str]:
    names, least = list(summary.training), arm.rules.min_count
    sites = [summary.sites[name] for name in names]
    rows, people = np.array([site.size for site in sites]), np.array([site.people for site in sites])
    found = exposed(rows, people, 0 * people, least)
    for trial in range(len(sites[0].sizes)):
        trained = np.array([site.patients_in[trial, Part.TRAIN] for site in sites])
        found |= exposed(np.array([site.sizes[trial, Part.TRAIN] for site in sites]), trained, people - trained, least)
    if not found.any():
        return
    cause = (
        "A linear regression's random intercepts let the hub solve for the sums of the sites that have one size. At "
        f"{listing([name for name, own in zip(names, found, strict=True) if own], most=20)} those would show the "
        f"values of under {least} patients."
    )
    remedy = "Name those sites in evaluation.test_sites, or use the method meta."
    if summary.real:
        yield Problem(f"methods.{arm.name}", cause, remedy)
    else:
        yield f"This arm can only be simulated, and real hospitals would refuse it. {cause} {remedy}"
