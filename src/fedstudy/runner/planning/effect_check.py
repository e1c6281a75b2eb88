"""Finds, before anything is fitted, whether the disclosure rules leave enough to estimate a treatment's effect."""

from fedstudy.effect.first_counts import FirstCounts
from fedstudy.federation.task import Federation
from fedstudy.problems import Problem
from fedstudy.results.site_summary import SiteSummary


def effect_problems(summary: SiteSummary, federation: Federation) -> list[Problem]:
    if not (arm := summary.variant.effect):
        return []
    return list(FirstCounts.ask(arm, summary.variant.schema, federation, summary.training).problems())
