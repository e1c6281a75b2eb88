"""Gives each arm its disclosure rules. They depend on who can see what, and so on how many sites train."""

import json
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from fedstudy.codes import code
from fedstudy.federation.limits import Limits, Rules
from fedstudy.federation.secure_sum import LEAST_SITES
from fedstudy.methods.head_start.probe import probe_of
from fedstudy.methods.method import Arm
from fedstudy.study.study import Selection, Variant


def needs_steady_tests(rare: Iterable[bool]) -> bool:
    """Whether sites must test as many of a rare class in every repeat. `rare` says which training sites have one.

    Over many repeats, the ups and downs of a total would count such a site's cases, unless several sites have few.
    """
    return sum(rare) < LEAST_SITES


def under_rules(variant: Variant, sites: int, policies: Limits, steady: bool = False, unseen: bool = False) -> Variant:
    """Returns the variant with each arm's rules, for this number of training sites.

    The study's own limits hold, unless the sites' `policies` are stricter. In a simulation, a site's part of a total
    can be taken as `unseen`, since nobody receives it.
    """
    limits = variant.privacy.limits.stricter(policies)

    def ruled(arm: Arm) -> Arm:
        rules = _rules(variant, arm, sites, limits, unseen)
        head = _rules(variant, probe, sites, limits, unseen) if (probe := probe_of(arm, variant.schema)) else Rules()
        return arm.model_copy(update={"rules": rules, "head_rules": head, "base": arm.base and ruled(arm.base)})

    alike = partial(under_rules, sites=sites, policies=policies, steady=steady, unseen=unseen)
    arms, selection = {name: ruled(arm) for name, arm in variant.arms.items()}, variant.selection
    if own := selection:
        selection = Selection(own.stages, lambda step: alike(own.at(step)), list(map(alike, own.examples)))
    effect = variant.effect and ruled(variant.effect)
    return replace(variant, steady=steady and limits.min_count > 1, arms=arms, selection=selection, effect=effect)


def can_be_covered(variant: Variant) -> bool:
    """Whether a larger site can hide its figures too, so that a small site's cannot be worked out from the total.

    It cannot where training sums leave the small sites out: a total of all sites, less those sums, would be theirs.
    If another arm sums over them anyway, a cover at least keeps that from the readers of the results.
    """
    summing = [arm for one in variant.possible for arm in one.every_arm.values() if arm.method.takes_totals]
    return not summing or not all(arm.rules.apart for arm in summing)


def company(variant: Variant) -> str | None:
    """Returns a key for the set of sites that hide in one another's totals.

    Totals over two such sets differ by some sites' own parts. The key is empty where each site keeps the rules by
    itself, and None where an earlier run's cohorts must stay as they were.
    """
    if any(arm.method.earlier_folder for arm in variant.arms.values()):
        return None
    sites, training = (sorted(map(code, names)) for names in (variant.origin.sites, variant.training_sites))
    masked = variant.privacy.secure_sum and len(sites) >= LEAST_SITES
    hide = masked and can_be_covered(under_rules(variant, len(training), Limits()))
    return json.dumps([sites, training]) if hide else ""


def _rules(variant: Variant, arm: Arm, sites: int, limits: Limits, unseen: bool) -> Rules:
    if not arm.method.trains:
        return Rules()
    if arm.dp:
        # Noise protects each patient, and any rule that looked at the rows would undo its guarantee.
        return Rules()
    method = arm.method
    # Totals with and without a site differ by its part.
    hidden = variant.privacy.secure_sum and sites >= LEAST_SITES and not variant.evaluation.leave_one_site_out
    shown = method.takes_totals and not (hidden or unseen)
    by_site = (arm.model.sums_by_site or sites < arm.model.hides_among) and not (unseen or arm.is_given)
    apart = not method.is_pooled and (shown or by_site or method.passes_models or method.is_solitary)
    return Rules(
        min_rows=limits.min_rows,
        min_count=limits.min_count,
        apart=apart,
        moments_apart=shown,
        by_stratum=arm.model.sums_by_class,
        sampled=not apart and method.fewest_sites(sites) < sites,
        sent_back=arm.model.sends_totals_back and method.takes_totals and not (shown or unseen),
        strata_only=variant.privacy.dp is not None or arm.is_given,
    )
