"""Asks how well the sites can be told apart, once for each way in which the arms prepare their images."""

from fedstudy.data.cohort.simulate import HOLDOUT
from fedstudy.evaluation.site_signal.appearance import look_of
from fedstudy.evaluation.site_signal.telling_apart import Recognised, recognised
from fedstudy.federation.task import Federation
from fedstudy.results.site_summary import SiteSummary


def sites_told_apart(summary: SiteSummary, federation: Federation) -> dict[str, dict[str, Recognised]]:
    """Returns the results by arm and site."""
    variant, arms = summary.variant, dict[object, str]()
    for arm in variant.arms.values():
        if variant.tells_sites_apart(arm) and not (summary.real and arm.method.is_pooled):
            arms.setdefault(look_of(arm.preprocess), arm.name)
    # A simulation's holdout is no other hospital, but some patients of them all.
    drawn = HOLDOUT if variant.origin.simulate and variant.origin.simulate.holdout else None
    sites = [name for name, site in summary.sites.items() if site.size and name != drawn]
    each = {arm: recognised(federation, sites, arm, summary.masks) for arm in arms.values() if len(sites) > 1}
    return {arm: found for arm, found in each.items() if found}
