"""What `check` and `run` print."""

import math
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from fedstudy.api import Checked
from fedstudy.cli.effect_lines import effect_lines
from fedstudy.cli.errors import printable
from fedstudy.consortium.feasibility import Feasibility
from fedstudy.data.records import Part
from fedstudy.data.schema import Schema
from fedstudy.evaluation.cohort.census import ColumnSummary
from fedstudy.methods.method import ALL
from fedstudy.privacy.small_counts import as_numbers, shown
from fedstudy.problems import StudyError, counted, listing
from fedstudy.report.metric_scale import scales_of
from fedstudy.report.words import measured
from fedstudy.results.curation_rows import COLUMN_COUNTS, COPY_COUNTS, ROW_COUNTS, Curated
from fedstudy.results.notice_kinds import once_each
from fedstudy.results.results_folder import Results
from fedstudy.results.run_record import read_record
from fedstudy.results.site_summary import SiteSummary
from fedstudy.results.tables.cohort_table import cohort_rows
from fedstudy.runner.planning.notices import notices
from fedstudy.runner.planning.sample_size import about_size
from fedstudy.runner.planning.withheld_notices import hidden_in_tables, withheld_results
from fedstudy.study.stored_variant import stored_variant
from fedstudy.study.study import MEAN

_UNFOLDED = 400  # the width for a log, in which no name should be folded


def _console() -> Console:
    # Names are the user's text, never markup.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNFOLDED
    return console


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(first, overflow="fold")
    for name in others:
        table.add_column(name, justify="right", overflow="fold")
    return table


def show_check(checked: Checked) -> None:
    console = _console()
    console.print(checked.study.name, style="bold")
    for summary, rehearsal in zip(checked.summaries, checked.rehearsals, strict=True):
        variant = summary.variant
        if len(checked.summaries) > 1:
            console.print(f"\nVariant {variant.name}", style="bold")
        console.print(_cohorts(summary))
        if rows := sum(filter(None, summary.undealt.values())):
            console.out(f"{counted(rows, 'more row')} of the file went to no site. The report's patient flow says why.")
        if variant.schema.criteria:
            console.print(_criteria(summary))
        found = notices(summary)
        for text in once_each(found):
            console.out(f"- {text}")
        if (size := about_size(summary)) and not any(size in notice.text for notice in found):
            console.out(f"- {size}")
        _show_withheld(console, rehearsal)
        _show_curation(console, summary)
        arms = [
            f"{name} ({counted(arm.training.epochs, 'epoch')})"
            if arm.model.trains_in_rounds and not arm.is_given
            else name
            for name, arm in variant.arms.items()
        ]
        final = ", then a final fit" if variant.evaluation.final_fit else ""
        trials, features = counted(len(summary.repeats), "trial"), counted(len(variant.schema.columns), "feature")
        features = features if variant.schema.predictors else f"{variant.schema.modality.noun}s"
        for number, stage in enumerate(variant.selection.stages if variant.selection else [], 1):
            console.out(f"Selection stage {number}: {stage.method} with each of {'; '.join(stage.candidates)}.")
        if arms:
            console.out(f"Planned, on {features}: {trials} of {listing(arms, most=len(arms))}{final}.")
        if variant.effect:
            console.out(f"Planned, on every row: the effect of {variant.effect.describe_method()}.")
    for remark in checked.remarks:
        console.out(f"- {printable(remark)}")
    console.out("No problem found.")


def show_feasibility(found: Feasibility) -> None:
    """Raises StudyError with all that keeps the study from running now."""
    console, table = _console(), _table("Site", "State", "fedstudy", "Approval", "Patients", "Events")
    console.print(found.study.name, style="bold")
    for site in found.sites:
        state = "online" if site.online else "offline"
        table.add_row(site.name, state, site.version or "", site.standing.state, site.patients, site.events)
    console.print(table)
    for summary in found.summaries:
        if len(found.summaries) > 1:
            console.print(f"Variant {summary.variant.name}", style="bold")
            console.print(_cohorts(summary))
        for text in dict.fromkeys(filter(None, [*once_each(notices(summary)), about_size(summary)])):
            console.out(f"- {printable(text)}")
    if found.problems:
        raise StudyError(*found.problems)
    console.out("Every hospital is ready. No problem found.")


def _show_withheld(console: Console, real: SiteSummary) -> None:
    console.out("\nAt real hospitals with the default policy, though not in a simulation:")
    hiding = [name for name, site in real.sites.items() if site.hidden]
    table_one = [f"Table 1 hides some figures of {listing(hiding, most=6)}."] * bool(hiding)
    for text in [*withheld_results(real), *table_one, *hidden_in_tables(real)] or ["Nothing is withheld."]:
        console.out(f"- {text}")


def _cohorts(summary: SiteSummary) -> Table:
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


def _criteria(summary: SiteSummary) -> Table:
    flow: dict[object, Any] = {row[2]: row[-1] for row in cohort_rows(summary) if row[:2] == (ALL, "flow")}
    table = _table("Inclusion criterion", "Records left out")
    for reason, words in summary.variant.schema.criteria_words.items():
        table.add_row(printable(words), shown(flow[reason]))
    return table


def _outcome_headings(schema: Schema) -> list[str]:
    """Names the counts of each class or status, and the medians of a time, number or count."""
    strata = [" / ".join(schema.named_strata)] if schema.named_strata else []
    return [*strata, *(f"Median {name}" for name in schema.value_names)]


def _median(column: ColumnSummary) -> str:
    return measured(column.figures["median"]) if "median" in column.figures else ""


def _show_curation(console: Console, summary: SiteSummary) -> None:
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
        console.out("\nCuration: rows with gaps, duplicates or outliers, then columns. These are only reported.")
        console.print(table)
    elif not schema.columns:
        console.out("Curation found no duplicate image.")
    else:
        console.out("Curation found no gap, duplicate, outlier, or constant or correlated column.")
    for sentence in (*curated.cautions(), *curated.findings(), *curated.limits()):
        console.out(f"- {sentence}")


def show_results(results: Results) -> None:
    console, record = _console(), read_record(results.folder)
    for name, variant in record.variants.items():
        metric = record.study["variants"][name]["evaluation"]["metric"]
        means, comparisons = (
            rows[(rows["variant"] == name) & (rows["site"] == MEAN) & (rows["metric"] == metric)]
            for rows in (results.summary, results.comparisons)
        )
        if means.empty or not variant.references:
            continue
        reference, unavailable = variant.references[0], variant.unavailable
        shows = any(site.counted and site.test_set != "none" for site in variant.sites.values())
        verdicts = comparisons[comparisons["reference"] == reference].set_index("method")["verdict"]
        corner = name if len(record.variants) > 1 else "Arm"
        outcome = stored_variant(name, record.study["variants"][name]).schema.outcome
        scale = scales_of(outcome, results.summary[results.summary["variant"] == name])[metric]
        table = _table(corner, f"{metric}{scale.bracketed}, overall", "95% interval", f"Against {reference}")
        style = f".{scale.places}f"
        for arm, mean, low, high in means[["method", "mean", "low", "high"]].to_numpy():
            interval = "" if math.isnan(low) else f"{low:{style}} to {high:{style}}"
            gap = "unavailable" if arm in unavailable else "undefined" if shows else "withheld"
            table.add_row(arm, gap if math.isnan(mean) else f"{mean:{style}}", interval, verdicts.get(arm, ""))
        console.print(table)
        if outcome.metrics[metric].direction < 0:
            console.out(f"A lower {outcome.metrics[metric].title} is better.")
    for line in effect_lines(results, record):
        console.out(line)
    console.out(f"Report: {results.folder / 'report.html'}")
