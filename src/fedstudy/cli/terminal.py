"""What `check` and `run` print."""

import math

from rich import box
from rich.console import Console
from rich.table import Table

from fedstudy.api import Checked, Feasibility
from fedstudy.cli.effect_lines import effect_lines
from fedstudy.cli.errors import printable
from fedstudy.overview import Grid, Overview, checked_overview, feasibility_overview
from fedstudy.problems import StudyError
from fedstudy.report.metric_scale import scales_of
from fedstudy.results.results_folder import Results
from fedstudy.results.run_record import read_record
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


def _show(overview: Overview) -> None:
    console = _console()
    for part in overview.parts:
        if isinstance(part, Grid):
            table = _table(*part.headings)
            for row in part.rows:
                table.add_row(*row)
            console.print(table)
        else:
            console.out("\n".join(map(printable, part.text.split("\n"))), style=part.style)


def show_check(checked: Checked) -> None:
    _show(checked_overview(checked))


def show_feasibility(found: Feasibility) -> None:
    """Raises StudyError with all that keeps the study from running now."""
    _show(feasibility_overview(found))
    if found.problems:
        raise StudyError(*found.problems)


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
