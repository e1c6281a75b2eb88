"""Gathers Table 1 by outcome, once for a variant."""

import numpy as np

from fedstudy.arrays import State
from fedstudy.data.records import Part
from fedstudy.evaluation.cohort.by_outcome import ShowByOutcome, SumByOutcome, can_be_summed, means_and_sds, shown
from fedstudy.evaluation.cohort.number_figures import rounded
from fedstudy.evaluation.scoring.scores import added
from fedstudy.federation.limits import Limits
from fedstudy.federation.task import Federation
from fedstudy.results.site_summary import SiteSummary


def by_outcome(summary: SiteSummary, federation: Federation) -> State:
    """Returns each column's `cells` [stratum, its levels and then its gaps], and a number's `figures` [stratum, 2].

    Those are its mean and SD. What is hidden is NaN.
    """
    schema, limits, sites = summary.variant.schema.described, summary.limits, list(summary.sites)
    counts = [summary.overall] if summary.overall else list(summary.sites.values())
    if not (schema.named_strata and schema.columns) or any(None in one.records for one in counts):
        return {}
    hidden, centres, counted = {}, {}, _counted_by_subgroups(summary)
    for name, column in schema.columns.items():
        each = [one.columns[name] for one in counts]
        cells = [[*(one.levels or [one.missing]), one.missing] for one in each]
        hidden[name] = [at for at, own in enumerate(zip(*cells, strict=True)) if None in own]
        means = [one.figures["mean"] for one in each if one.figures]
        if name in counted and (column.levels or any(one.missing != 0 for one in each)):
            hidden[name] = list(range(len(cells[0])))
        elif not column.levels and means and (limits == Limits() or len(means) == len(each)):
            centres[name] = float(np.mean(means))
    if summary.overall:
        # Counts come first, since the sum over a class's one recorded value would be that patient's.
        first = federation.total(dict.fromkeys(sites, SumByOutcome(centres={}, hidden=hidden)))
        centres = {name: centre for name, centre in centres.items() if can_be_summed(first, name, limits)}
    if summary.overall or not summary.real:
        total = federation.total(dict.fromkeys(sites, SumByOutcome(centres=centres, hidden=hidden)))
        found = shown(total, schema, hidden, limits)
    else:
        replies = federation.ask(dict.fromkeys(sites, ShowByOutcome(centres=centres, hidden=hidden)))
        found = added(reply.sums for reply in replies.values())
    for name, centre in centres.items():
        figures = [
            {"mean": mean, "sd": sd}
            for mean, sd in zip(*means_and_sds(found.pop(f"powers {name}"), centre), strict=True)
        ]
        # All their digits would show a patient whose outcome differs between two studies.
        figures = [rounded(one) if limits != Limits() and one["sd"] > 0 else one for one in figures]
        found[f"figures {name}"] = np.array([list(one.values()) for one in figures])
    return found


def _counted_by_subgroups(summary: SiteSummary) -> list[str]:
    """Returns the columns whose levels a real site may count by outcome, over all its patients, in its test results.

    A total less those counts would be the counts of the sites that withhold theirs.
    """
    whole = any(site.sizes[:, Part.TEST].max() >= site.size for site in summary.sites.values())
    return [one.column for one in summary.variant.evaluation.subgroups if whole and summary.limits != Limits()]
