"""What a check found, as lines and tables that the command line and the console both show."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fedstudy.api import Checked
from fedstudy.consortium.feasibility import Feasibility
from fedstudy.data.records import Part
from fedstudy.data.schema import Schema
from fedstudy.evaluation.cohort.census import ColumnSummary
from fedstudy.methods.method import ALL
from fedstudy.privacy.small_counts import as_numbers, shown
from fedstudy.problems import counted, listing
from fedstudy.report.words import measured
from fedstudy.results.curation_rows import COLUMN_COUNTS, COPY_COUNTS, ROW_COUNTS, Curated
from fedstudy.results.notice_kinds import once_each
from fedstudy.results.site_summary import SiteSummary
from fedstudy.results.tables.cohort_table import cohort_rows
from fedstudy.runner.planning.notices import notices
from fedstudy.runner.planning.sample_size import about_size
from fedstudy.runner.planning.withheld_notices import hidden_in_tables, withheld_results


class Line(NamedTuple):
    text: str
    style: str | None


@dataclass
class Grid:
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]] = field(default_factory=list)

    def add_row(self, *cells: str) -> None:
        self.rows.append(cells)


@dataclass
class Overview:
    parts: list[Line | Grid] = field(default_factory=list)

    def add(self, part: str | Grid, style: str | None = None) -> None:
        self.parts.append(Line(part, style) if isinstance(part, str) else part)


def _table(*headings: str) -> Grid:
    return Grid(headings)


def checked_overview(checked: Checked) -> Overview:
    overview = Overview()
    overview.add(checked.study.name, style="bold")
    for summary, rehearsal in zip(checked.summaries, checked.rehearsals, strict=True):
        variant = summary.variant
        if len(checked.summaries) > 1:
            overview.add(f"\nVariant {variant.name}", style="bold")
        overview.add(_cohorts(summary))
        if rows := sum(filter(None, summary.undealt.values())):
            overview.add(
                f"{counted(rows, 'more row')} of the file went to no site. The report's patient flow says why."
            )
        if variant.schema.criteria:
            overview.add(_criteria(summary))
        _show_notices(overview, summary)
        _show_withheld(overview, rehearsal)
        _show_curation(overview, summary)
        arms = [
            f"{name} ({counted(arm.training.epochs, 'epoch')})"
            if arm.model.trains_in_rounds and not arm.is_given
            else name
            for name, arm in variant.arms.items()
        ]
        final = ", then a final fit" if variant.evaluation.final_fit else ""
        trials, features = counted(len(summary.repeats), "trial"), counted(len(variant.schema.columns), "feature")
        if not variant.schema.predictors:
            beside = f" and {counted(len(variant.predictors), 'column')}" * bool(variant.predictors)
            features = f"{variant.schema.modality.noun}s{beside}"
        for number, stage in enumerate(variant.selection.stages if variant.selection else [], 1):
            overview.add(f"Selection stage {number}: {stage.method} with each of {'; '.join(stage.candidates)}.")
        if arms:
            overview.add(f"Planned, on {features}: {trials} of {listing(arms, most=len(arms))}{final}.")
        if variant.effect:
            overview.add(f"Planned, on every row: the effect of {variant.effect.describe_method()}.")
    for remark in checked.remarks:
        overview.add(f"- {remark}")
    overview.add("No problem found.")
    return overview


def feasibility_overview(found: Feasibility) -> Overview:
    overview, table = Overview(), _table("Site", "State", "fedstudy", "Approval", "Patients", "Events")
    overview.add(found.study.name, style="bold")
    for site in found.sites:
        state = "online" if site.online else "offline"
        table.add_row(site.name, state, site.version or "", site.standing.state, site.patients, site.events)
    overview.add(table)
    for summary in found.summaries:
        if len(found.summaries) > 1:
            overview.add(f"Variant {summary.variant.name}", style="bold")
            overview.add(_cohorts(summary))
        _show_notices(overview, summary)
    if not found.problems:
        overview.add("Every hospital is ready. No problem found.")
    return overview


def _show_notices(overview: Overview, summary: SiteSummary) -> None:
    found = notices(summary)
    for text in once_each(found):
        overview.add(f"- {text}")
    if (size := about_size(summary)) and not any(size in notice.text for notice in found):
        overview.add(f"- {size}")


def _show_withheld(overview: Overview, real: SiteSummary) -> None:
    overview.add("\nAt real hospitals with the default policy, though not in a simulation:")
    hiding = [name for name, site in real.sites.items() if site.hidden]
    table_one = [f"Table 1 hides some figures of {listing(hiding, most=6)}."] * bool(hiding)
    for text in [*withheld_results(real), *table_one, *hidden_in_tables(real)] or ["Nothing is withheld."]:
        overview.add(f"- {text}")


def _cohorts(summary: SiteSummary) -> Grid:
    schema = summary.variant.schema
    headings = "Patients", "Records", "Excluded", *_outcome_headings(schema), *["Gaps"] * bool(schema.columns)
    table = _table("Site", *headings, *(part.name.title() for part in Part))
    for name, site in summary.sites.items():
        gaps = as_numbers([column.missing for column in site.columns.values()])
        table.add_row(
            name,
            *map(shown, (site.people, site.size, as_numbers(list(site.excluded.values())).sum())),
            *[" / ".join(map(shown, site.records))] * bool(schema.named_strata),
            *(_median(site.columns[column]) for column in schema.value_names),
            *([f"{gaps.mean() / max(site.size, 1):.1%}"] if schema.columns else []),
            *map(shown, site.sizes.mean(axis=0)),
        )
    return table


def _criteria(summary: SiteSummary) -> Grid:
    flow: dict[object, Any] = {row[2]: row[-1] for row in cohort_rows(summary) if row[:2] == (ALL, "flow")}
    table = _table("Inclusion criterion", "Records left out")
    for reason, words in summary.variant.schema.criteria_words.items():
        table.add_row(words, shown(flow[reason]))
    return table


def _outcome_headings(schema: Schema) -> list[str]:
    """Names the counts of each class or status, and the medians of a time, number or count."""
    strata = [" / ".join(schema.named_strata)] if schema.named_strata else []
    return [*strata, *(f"Median {name}" for name in schema.value_names)]


def _median(column: ColumnSummary) -> str:
    return measured(column.figures["median"]) if "median" in column.figures else ""


def _show_curation(overview: Overview, summary: SiteSummary) -> None:
    schema = summary.variant.schema
    curated = Curated(cohort_rows(summary), has_ids=schema.identifies_records)
    counts = (ROW_COUNTS | COLUMN_COUNTS if schema.columns else {}) | (COPY_COUNTS if schema.modality.image else {})
    # What no site has gets no column, so that the table fits a terminal.
    found = [statistic for statistic in counts if curated.count(statistic)]
    if found:
        table = _table("Site", *(counts[statistic] for statistic in found))
        sites = [site for site in curated.sites if any(curated.count(statistic, site) for statistic in found)]
        for site in sites:
            table.add_row(site, *(shown(curated.count(statistic, site)) for statistic in found))
        overview.add("\nCuration: rows with gaps, duplicates or outliers, then columns. These are only reported.")
        overview.add(table)
    elif not schema.columns:
        overview.add("Curation found no duplicate image.")
    else:
        overview.add("Curation found no gap, duplicate, outlier, or constant or correlated column.")
    for sentence in (*curated.cautions(), *curated.findings(), *curated.limits()):
        overview.add(f"- {sentence}")
