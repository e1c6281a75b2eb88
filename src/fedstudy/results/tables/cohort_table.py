"""cohort.csv: the patient flow, Table 1 and curation, for each site and for all."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from fedstudy.data.records import Part
from fedstudy.data.schema import Schema
from fedstudy.evaluation.cohort.census import Census, ColumnSummary
from fedstudy.evaluation.cohort.describe import Description
from fedstudy.methods.method import ALL
from fedstudy.privacy.small_counts import Count, as_numbers
from fedstudy.results.analysis import Analysis
from fedstudy.results.curation_rows import curation_entries
from fedstudy.results.site_summary import SiteSummary
from fedstudy.results.tables.columns import SITE, Column
from fedstudy.results.tables.result_table import OVERALL, SITE_COUNTS, ResultTable, Rows

# A row without its site: the section, item, level, statistic and value.
Entry = tuple[str, str, str, str, float]

_UNDEALT = ("no_site", "other_sites")
_REASONS = ("no_label", "too_many_gaps", "duplicate")


def cohort_rows(summary: SiteSummary) -> Rows:
    schema, sites = summary.variant.schema, list(summary.sites.values())
    for name, site in summary.sites.items():
        yield from ((name, *entry) for entry in _entries(schema, [site], [site], {}))
    counts: Sequence[Census] = [summary.overall] if summary.overall else sites
    yield from ((ALL, *entry) for entry in _entries(schema, sites, counts, summary.undealt))


def hidden_columns(rows: Iterable[tuple[Any, ...]]) -> set[str]:
    """Returns the columns of which Table 1 of all sites hides a count, from rows as `cohort_rows` gives them."""
    counts = (row for row in rows if row[:2] == (ALL, "feature") and row[4] in ("count", "missing"))
    return {name for _, _, name, _, _, value in counts if math.isnan(value)}


def _entries(
    schema: Schema, sites: Sequence[Description], counts: Sequence[Census], undealt: Mapping[str, Count]
) -> Iterator[Entry]:
    """Yields these sites' rows, from their own `counts` or a masked total. Any sum of a hidden count is NaN."""
    excluded = {
        reason: as_numbers([own.get(reason, 0) for own in (undealt, *(one.excluded for one in counts))]).sum()
        for reason in dict.fromkeys((*_UNDEALT, *schema.criteria_words, *_REASONS, *schema.exclusions))
    }
    records, included = np.sum([as_numbers(one.records) for one in counts], axis=0), sum(site.size for site in sites)
    yield "flow", "read", "", "records", included + sum(excluded.values())
    yield from (("flow", reason, "", "records", count) for reason, count in excluded.items())
    yield "flow", "included", "", "records", included
    yield "flow", "included", "", "patients", sum(site.people for site in sites)
    for part in Part:
        yield "flow", part.name.lower(), "", "records", sum(site.sizes[:, part].mean() for site in sites)
    for name, count in zip(schema.named_strata, records, strict=False):
        yield "label", schema.label, name, "count", count

    value_names = schema.value_names
    for name, column in schema.described.columns.items():
        summaries = [one.columns[name] for one in counts]
        for level, *each in zip(column.levels, *(one.levels for one in summaries), strict=True):
            yield "feature", name, level, "count", _total(each)
        figures = summaries[0].figures if len(counts) == 1 else _pooled(summaries, sites)
        # Where every site shows a number that is constant there, the total was not asked for it.
        figures = figures or _pooled([site.columns[name] for site in sites], sites)
        if name in value_names:
            yield from (("outcome", name, "", statistic, value) for statistic, value in figures.items())
        if name not in schema.columns:
            continue
        yield from (("feature", name, "", statistic, value) for statistic, value in figures.items())
        for gap in ("missing", "out_of_range" if column.type == "number" else "undeclared"):
            yield "feature", name, "", gap, _total([getattr(one, gap) for one in summaries])
    yield from curation_entries([site.curation for site in sites])


def _total(counts: Sequence[Count]) -> float:
    return math.nan if None in counts else float(sum(filter(None, counts)))


def _pooled(summaries: Sequence[ColumnSummary], sites: Sequence[Description]) -> dict[str, float]:
    """Returns the mean and SD over all sites, unless a site hides its own. Quartiles cannot be pooled."""
    known = [
        (site.size - _total([one.missing]), one.figures.get("mean", math.nan), one.figures.get("sd", 0))
        for one, site in zip(summaries, sites, strict=True)
        if one.missing != site.size
    ]
    total = sum(count for count, _, _ in known)
    mean = sum(count * own for count, own, _ in known) / total if known else math.nan
    if math.isnan(mean):
        return {}
    squares = sum((count - 1) * sd * sd + count * (own - mean) * (own - mean) for count, own, sd in known)
    return {"mean": mean} | ({"sd": math.sqrt(squares / (total - 1))} if total > 1 else {})


COHORT = ResultTable(
    "cohort",
    "The patient flow, Table 1 and curation, for each site and for all.",
    [
        SITE,
        Column("section", str, "`flow`, `label`, `outcome` (a time, number or count), `feature` or `curation`."),
        Column("item", str, "A step of the patient flow, or a column. `criterion_1` is the first inclusion criterion."),
        Column("level", str, "A class, a category's level, or the second of two columns."),
        Column("statistic", str, "What the value is, such as `records`, `count`, `mean` or `missing`."),
        Column("value", float, "The value. It is empty where a real site hides it."),
    ],
    lambda analysis: cohort_rows(analysis.summary),
    SITE_COUNTS,
)


def _by_outcome(analysis: Analysis) -> Rows:
    schema, found = analysis.variant.schema.described, analysis.by_outcome
    for (at, stratum), (name, column) in product(
        enumerate(schema.named_strata), schema.columns.items() if found else ()
    ):
        *levels, missing = found[f"cells {name}"][at].tolist()
        yield from ((stratum, name, level, "count", count) for level, count in zip(column.levels, levels, strict=False))
        if f"figures {name}" in found:
            each = zip(("mean", "sd"), found[f"figures {name}"][at].tolist(), strict=True)
            yield from ((stratum, name, "", statistic, value) for statistic, value in each)
        yield stratum, name, "", "missing", missing


COHORT_BY_OUTCOME = ResultTable(
    "cohort_by_outcome",
    "For classes and survival, Table 1 for each class or status, of all sites together.",
    [
        Column("class", str, "The class or status."),
        Column("item", str, "A column."),
        Column("level", str, "A category's level."),
        Column("statistic", str, "`count`, `mean`, `sd` or `missing`."),
        Column("value", float, "The value. It is empty where real sites hide it."),
    ],
    _by_outcome,
    OVERALL,
)
