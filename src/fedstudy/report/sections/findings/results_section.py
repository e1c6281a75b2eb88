"""Tables of metrics, differences and classic tests."""

import math

from fedstudy.evaluation.comparison.classic import BONFERRONI, DUNN
from fedstudy.evaluation.comparison.compare import Comparison
from fedstudy.evaluation.comparison.intervals import ALPHA
from fedstudy.methods.method import ALL
from fedstudy.outcomes.classes.class_metrics import METRICS
from fedstudy.report.sections.findings.answer_text import answer, verdict_of
from fedstudy.report.table import Cell, Row, Table, undefined
from fedstudy.report.view import View, rows_of, site_name
from fedstudy.report.words import capital, metric_name, p_value, score, signed
from fedstudy.study.study import MEAN

_ARMS_ACROSS = 6


def by_site(view: View) -> list[Table]:
    """The metric that verdicts are about."""
    rows = [
        Row(
            site_name(site),
            [estimate(view, arm, site, view.metric) for arm in view.arms],
            "total" if site in (MEAN, ALL) else "",
        )
        for site in _groups(view)
    ]
    return Table("Site", list(view.arms), rows).narrowed(_ARMS_ACROSS)


def every_metric(view: View) -> dict[str, list[Table]]:
    """By site."""
    return {
        site: Table(
            "Metric",
            list(view.arms),
            [
                Row(capital(metric_name(metric)), [estimate(view, arm, site, metric) for arm in view.arms])
                for metric in METRICS
            ],
        ).narrowed(_ARMS_ACROSS)
        for site in _groups(view)
        if site in (MEAN, ALL, *view.tested)
    }


def _groups(view: View) -> list[str]:
    return [MEAN, ALL, *view.listed] if len(view.tested) > 1 else view.reported


def estimate(view: View, arm: str, site: str, metric: str) -> Cell:
    found, notes = view.summary[arm, site, metric], [view.caveat(arm, site, metric)]
    if math.isnan(found.mean):
        return undefined(notes[0])
    if arm in view.borrowing(site):
        notes.append("The site’s own model is not tested: this is the mean of the metrics of other sites’ models.")
    bounded = not math.isnan(found.low)
    if not bounded:
        notes.append("Too few repeats or resamples have a value to give an interval.")
    return Cell(
        score(found.mean) + ("" if math.isnan(found.sd) else f" ({score(found.sd)})"),
        f"{score(found.low)} to {score(found.high)}" if bounded else "",
        " ".join(filter(None, notes)),
    )


def differences(view: View, sites: list[str]) -> Table:
    rows = []
    for site in sites:
        rows += [Row(site_name(site), [])] if site != MEAN else []
        rows += [Row(" − ".join(pair), _difference(view.comparisons[site, pair])) for pair in view.pairs]
    return Table("Arms", ["Difference", "95% interval", "p", "Adjusted p", "Test", "Verdict"], rows)


def _difference(one: Comparison) -> list[Cell]:
    note = f"{capital(one.note)}." if one.note else ""
    figures = [
        (one.difference, signed(one.difference)),
        (one.low, f"{signed(one.low)} to {signed(one.high)}"),
        (one.p, p_value(one.p)),
        (one.p_adjusted, p_value(one.p_adjusted)),
    ]
    return [
        *(undefined(note) if math.isnan(value) else Cell(text) for value, text in figures),
        undefined(note) if note else Cell(one.test),
        Cell(verdict_of(one), note=note, style="" if one.verdict == "unclear" else "strong"),
    ]


def classic_tests(view: View) -> dict[str, list[Table]]:
    """By site."""
    found: dict[str, dict[tuple[str, str, str], dict[str, Cell]]] = {}
    columns = "site", "metric", "test", "method", "reference", "test_statistic", "p"
    for site, metric, test, arm, reference, statistic, p in rows_of(view.tables.classic_tests, *columns):
        cell = Cell(p_value(p), score(statistic) if math.isfinite(statistic) else "")
        found.setdefault(site, {}).setdefault((test, arm, reference), {})[metric] = (
            undefined("The values do not vary, so the test has no result.") if math.isnan(p) else cell
        )
    metrics = list(view.tables.classic_tests["metric"].unique())
    unused = undefined("Not run: normality chose the other test, or too few trials have values that vary.")
    tables = {}
    for site in (site for site in _groups(view) if site in found):
        rows = []
        for name in dict.fromkeys(test for test, _, _ in found[site]):
            rows.append(Row(capital(name), []))
            rows += [
                Row(
                    f"{arm} − {reference}" if arm else "All arms",
                    [cells.get(metric, unused) for metric in metrics],
                    "inner",
                )
                for (test, arm, reference), cells in found[site].items()
                if test == name
            ]
        tables[site] = [Table("", [capital(metric_name(metric)) for metric in metrics], rows)]
    return tables


def pairwise_matrix(view: View) -> list[Table]:
    """The classic tests between every two arms, overall and on the study's metric."""
    table = view.tables.classic_tests
    own = table[(table["site"] == MEAN) & (table["metric"] == view.metric) & table["test"].isin([BONFERRONI, DUNN])]
    found = {frozenset(pair): p for *pair, p in rows_of(own, "method", "reference", "p")}

    def cell(p: float) -> Cell:
        return Cell("" if math.isnan(p) else p_value(p), style="shade3" if p < ALPHA else "")

    if not found:
        return []
    rows = [Row(arm, [cell(found.get(frozenset((arm, other)), math.nan)) for other in view.arms]) for arm in view.arms]
    caption = f"{capital(own['test'].iloc[0])}: p for each pair of arms, on overall {metric_name(view.metric)}"
    return Table("", list(view.arms), rows, caption=caption).narrowed(_ARMS_ACROSS + 2)


def variant_answers(views: list[View]) -> Table:
    rows = [Row(view.name, [Cell(answer(view, MEAN).headline, style="prose")]) for view in views]
    return Table("Variant", ["Overall answer"], rows)


def variant_scores(views: list[View]) -> list[Table]:
    arms = list(dict.fromkeys(arm for view in views for arm in view.arms))

    def cell(view: View, arm: str) -> Cell:
        if arm not in view.arms:
            return undefined("The variant does not have this arm.")
        return estimate(view, arm, MEAN, view.metric) if view.tested else undefined("No patient was tested.")

    rows = [Row(view.name, [Cell(metric_name(view.metric)), *(cell(view, arm) for arm in arms)]) for view in views]
    return Table("Variant", ["Metric", *arms], rows).narrowed(_ARMS_ACROSS + 1)
