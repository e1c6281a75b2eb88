"""Gathers Table 1 by outcome, once for a variant."""

from itertools import pairwise

import numpy as np

from fedstudy.arrays import State
from fedstudy.data.records import Part
from fedstudy.evaluation.cohort.by_outcome import (
    ShowByOutcome,
    SumByOutcome,
    can_be_summed,
    cell_starts,
    means_and_sds,
    shown,
)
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
    hidden, centres, counted, guarded = {}, {}, _counted_by_subgroups(summary), limits != Limits()
    for name, column in schema.columns.items():
        each = [one.columns[name] for one in counts]
        cells = [[*(one.levels or [one.missing]), one.missing] for one in each]
        hidden[name] = [at for at, own in enumerate(zip(*cells, strict=True)) if None in own]
        means = [one.figures["mean"] for one in each if one.figures]
        if name in counted and (column.levels or any(one.missing != 0 for one in each)):
            hidden[name] = list(range(len(cells[0])))
        elif not column.levels and means and (not guarded or len(means) == len(each)):
            centres[name] = sum(means) / len(means)
    hidden = {name: cells for name, cells in hidden.items() if cells}
    if summary.overall:
        # Counts come first, since the sum over a class's one recorded value would be that patient's.
        first = federation.total(dict.fromkeys(sites, SumByOutcome(centres={}, hidden=hidden)))
        allowed = can_be_summed(first["variety"], schema, limits)
        centres = {name: centre for name, centre in centres.items() if name in allowed}
    if summary.overall or not summary.real:
        total = federation.total(dict.fromkeys(sites, SumByOutcome(centres=centres, hidden=hidden)))
        sums = total | {"cells": shown(total["cells"], schema, hidden, limits)}
    else:
        replies = federation.ask(dict.fromkeys(sites, ShowByOutcome(centres=centres, hidden=hidden)))
        sums = added(reply.sums for reply in replies.values())
    each_column = zip(schema.columns, pairwise(cell_starts(schema).tolist()), strict=True)
    found = {f"cells {name}": sums["cells"][:, start:end] for name, (start, end) in each_column}
    moments = np.array(means_and_sds(sums["powers"], np.array(list(centres.values())))).T
    for name, own in zip(centres, moments, strict=True):
        # All their digits would show a patient whose outcome differs between two studies.
        for at, (mean, sd) in enumerate(own.tolist() if guarded else ()):
            own[at] = list(rounded({"mean": mean, "sd": sd}).values()) if sd > 0 else own[at]
        found[f"figures {name}"] = own
    return found


def _counted_by_subgroups(summary: SiteSummary) -> list[str]:
    """Returns the columns whose levels a real site may count by outcome, over all its patients, in its test results.

    A total less those counts would be the counts of the sites that withhold theirs.
    """
    whole = any(site.sizes[:, Part.TEST].max() >= site.size for site in summary.sites.values())
    return [one.column for one in summary.variant.evaluation.subgroups if whole and summary.limits != Limits()]
