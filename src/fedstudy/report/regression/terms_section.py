"""A regression's joint tests, and the curves of its splines."""

import math
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fedstudy.methods.method import ALL
from fedstudy.report import canvas
from fedstudy.report.canvas import GREY, Look, Picture
from fedstudy.report.regression.coefficient_section import LISTED_ROWS, MOST_ROWS
from fedstudy.report.section import Section
from fedstudy.report.statement import Statement
from fedstudy.report.table import Cell, Row, Table, groups_of, rows_of, undefined
from fedstudy.report.view import View
from fedstudy.report.words import capital, p_value, sentence

_MOST_TABLES, MOST_LINES = 24, 6
_TESTS = {"overall": "any effect", "nonlinear": "departure from a straight line", "interaction": "interaction"}


class JointTests(Section):
    id, heading, reads = "joint-tests", "Joint tests", "joint_tests"

    def tables(self) -> list[Table]:
        """Returns a table for every shared fit, and then for the sites' own while there is room."""
        fits, tables = groups_of(self.table, "method", "site"), []
        for arm, site in sorted(fits, key=lambda key: (key[1] != ALL, self.view.role(key[0]) != "federated")):
            tests, rows, key = fits[arm, site], [], ""
            if len(tests) > MOST_ROWS:
                key = f"Of {len(tests):,} tests, these {LISTED_ROWS} have the least p-values. joint_tests.csv has all."
                tests = tests.sort_values("p", kind="stable")[:LISTED_ROWS]
            for (outcome,), own in groups_of(tests, "class").items():
                rows += [Row(outcome or "All together", [])] * (tests["class"].nunique() > 1)
                each = rows_of(own, "subject", "test", "statistic", "df", "denominator_df", "p", "note")
                rows += [Row(f"{subject}: {_TESTS[test]}", _cells(*rest)) for subject, test, *rest in each]
            caption = self.view.label(arm) + ("" if site == ALL else f" at {site}")
            tables.append(Table("Test of", ["Statistic", "Degrees of freedom", "p"], rows, caption=caption, key=key))
        return tables[: max(_MOST_TABLES, sum(site == ALL for _, site in fits))]

    def statements(self) -> Iterator[Statement]:
        kinds = {"nonlinear": ", a spline’s nonlinear terms", "interaction": ", an interaction’s products"}
        more = "".join(words for test, words in kinds.items() if (self.table["test"] == test).any())
        subjects = " and".join(f"the terms of a column that had several{more}".rsplit(",", 1))
        if self.table["p"].notna().any():
            yield Statement("analyses", f"Wald tests were made jointly of {subjects}.")


def _cells(statistic: float, df: float, denominator: float, p: float, note: str) -> list[Cell]:
    if math.isnan(p):
        return [undefined(sentence(note))] * 3
    name, degrees = ("χ²", f"{df:.0f}") if math.isnan(denominator) else ("F", f"{df:.0f} and {denominator:,.0f}")
    return [Cell(f"{name} = {statistic:,.2f}"), Cell(degrees, note=sentence(note)), Cell(p_value(p))]


class SplineCurves(Section):
    id, heading, reads = "splines", "Curved effects", "spline_curves"

    def draw(self) -> Iterator[Picture]:
        """Draws a figure for each column, with a panel for each fit. Sites' own fits are only drawn if no other is."""
        shared = self.table[self.table["site"] == ALL]
        for place, ((column,), own) in enumerate(groups_of(self.table if shared.empty else shared, "column").items()):
            fits = {_title(own, *key): rows for key, rows in groups_of(own, "method", "site", "class").items()}
            titles, cut = canvas.first_panels(list(fits), "spline_curves.csv", "fits")
            givens = list(own["given"].unique())
            looks = [Look(given, at) for at, given in enumerate(givens[:MOST_LINES])]
            cut += " Not all levels are drawn: see spline_curves.csv." * (len(givens) > MOST_LINES)
            measure = measure_of(self.view, own)
            keys = {look.name: look.line | {"marker": ""} for look in looks if look.name}
            x_label = canvas.fitted(self.view.schema.title(column, unit=True), 250)
            figure, grid = canvas.panels(titles, x_label, canvas.fitted(measure, 200), height=180, gap=44, keys=keys)
            for axes, title in zip(grid, titles, strict=True):
                draw_spline(axes, fits[title], looks)
            caption = "The dot is the reference, and the ticks on the axis are the knots. "
            caption += "Bands are 95% intervals." if own["low"].notna().any() else "These fits have no intervals."
            title = f"{measure} by {self.view.schema.title(column)}"
            picture = canvas.finished(figure, f"spline-{place + 1}", title, caption + cut)
            yield replace(picture, folded=place > 2)

    def statements(self) -> Iterator[Statement]:
        yield Statement("analyses", "Each spline’s effect was drawn against its column’s median, with pointwise bands.")


def measure_of(view: View, curves: pd.DataFrame) -> str:
    measure = capital(curves["measure"].iloc[0].replace("_", " "))
    return measure + f" in {view.schema.title(view.outcome.label)}" * (measure == "Difference")


def _title(curves: pd.DataFrame, arm: str, site: str, outcome: str) -> str:
    return arm + f" at {site}" * (site != ALL) + f": {outcome}" * (bool(outcome) and curves["class"].nunique() > 1)


def draw_spline(axes: Axes, curves: pd.DataFrame, looks: list[Look]) -> None:
    is_ratio, knots = curves["measure"].iloc[0] != "difference", curves["value"][curves["knot"] == 1].unique()
    if is_ratio:
        axes.set_yscale("log")
        curves = curves.assign(**{name: curves[name].clip(1e-4, 1e4) for name in ("effect", "low", "high")})
    for look in looks:
        own = curves[curves["given"] == look.name]
        axes.fill_between(own["value"], own["low"], own["high"], color=look.colour, alpha=0.15, linewidth=0)
        axes.plot(own["value"], own["effect"], color=look.colour, dashes=look.line["dashes"])
    axes.axhline(float(is_ratio), color=GREY, linewidth=0.6)
    axes.plot(curves["reference"].iloc[0], float(is_ratio), "o", color=canvas.INK)
    axes.plot(knots, [0.02] * len(knots), "|", color=canvas.INK, markersize=7, transform=axes.get_xaxis_transform())
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if is_ratio:
        canvas.ratio_scale(axes.yaxis)
