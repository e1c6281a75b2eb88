"""The figures of what a model has learnt: a regression's effects, or else the columns that matter most."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd

from fedstudy.methods.method import ALL
from fedstudy.models.regression.coefficients import INTERCEPTS
from fedstudy.report import canvas
from fedstudy.report.canvas import GREY, Look, Picture, write
from fedstudy.report.regression.coefficient_section import Coefficients, strongest
from fedstudy.report.regression.terms_section import MOST_LINES, draw_spline, measure_of
from fedstudy.report.sections.fitting.biomarker_section import Biomarkers
from fedstudy.report.table import groups_of, rows_of
from fedstudy.report.view import View
from fedstudy.report.wording.outcome_text import OutcomeText
from fedstudy.report.words import capital, estimated, joined

_MOST_TERMS, _MOST_SPLINES = 36, 6
_ROW, _TOP, _RIGHT = 14, 24, 490  # points


def model_figures(view: View, text: OutcomeText) -> Iterator[Picture]:
    shared = view.tables.coefficients[view.tables.coefficients["site"] == ALL]
    arm = view.described(set(shared["method"]))
    if not arm:
        if view.lead in set(view.tables.importance["method"]):
            pictures = Biomarkers(view.of_arm(view.lead)).draw()
            yield from (replace(one, name="what-matters", folded=False) for one in islice(pictures, 1))
        return
    fits = groups_of(shared[(shared["method"] == arm) & shared["kind"].isin(["slope", ""])], "class")
    if not fits:
        return
    (name,) = min(fits, key=lambda key: key != (text.first_coefficients,))
    splines = view.tables.spline_curves
    splines = splines[(splines["method"] == arm) & (splines["site"] == ALL) & (splines["class"] == name)]
    # One piece of a spline has no meaning by itself, and nor has its product with another term.
    curved, terms = set(splines["column"]), fits[name,][~fits[name,]["term"].isin(INTERCEPTS)]
    terms = terms.loc[[curved.isdisjoint(part.rstrip("'") for part in term.split(" * ")) for term in terms["term"]]]
    of = f"{text.coefficients_of(name)}, for {arm}"
    if terms["estimate"].notna().any():
        yield _effects(view, terms, of)
    if len(splines):
        yield _curves(view, splines, of)


def _effects(view: View, terms: pd.DataFrame, of: str) -> Picture:
    section = Coefficients(view)
    drawn = section.strengths(terms).nlargest(_MOST_TERMS).index
    rows = rows_of(terms[terms.index.isin(drawn)], "term", section.ratio or "estimate", "low", "high")
    labels, null = [canvas.fitted(view.term_title(row[0]), 220) for row in rows], float(bool(section.ratio))
    left, bottom = max(map(canvas.text_width, labels)) + 14, _TOP + len(rows) * _ROW
    figure, colour = canvas.new_figure(bottom + 24), view.looks[terms["method"].iloc[0]].colour
    axes = canvas.place(figure, left, _TOP, _RIGHT - left, bottom - _TOP)
    write(figure, _RIGHT + 12, 12, f"{capital(section.noun)} (95% interval)", weight="bold")
    for at, (label, (_, value, low, high)) in enumerate(zip(labels, rows, strict=True)):
        estimate, ends = estimated(value, low, high, null)
        write(figure, 2, _TOP + (at + 0.5) * _ROW, label)
        write(figure, _RIGHT + 12, _TOP + (at + 0.5) * _ROW, estimate + (ends and f" ({ends})"))
    values, lows, highs = np.array([row[1:] for row in rows]).T.clip(*((0.01, 100) if null else (-math.inf, math.inf)))
    axes.set(xscale="log" if null else "linear", ylim=(len(rows) - 0.5, -0.5), yticks=[])
    axes.hlines(range(len(rows)), lows, highs, color=colour, linewidth=1.2)
    axes.plot(values, range(len(rows)), "o", color=colour)
    axes.axvline(null, color=GREY, linewidth=0.6)
    axes.spines["left"].set_visible(False)
    if null:
        canvas.ratio_scale(axes.xaxis)
    caption = joined(
        "Each is adjusted for the others. A number’s is for one unit more, and a level’s is against the first level.",
        strongest(terms, _MOST_TERMS) * (len(terms) > _MOST_TERMS),
    )
    return canvas.finished(figure, "effects", f"{capital(section.noun)}s: {of}", caption)


def _curves(view: View, splines: pd.DataFrame, of: str) -> Picture:
    columns = list(splines["column"].unique())
    looks = [Look(given, at) for at, given in enumerate(splines["given"].unique()[:MOST_LINES])]
    keys = {view.term_title(look.name): look.line | {"marker": ""} for look in looks if look.name}
    titles = [view.schema.title(column, unit=True) for column in columns[:_MOST_SPLINES]]
    figure, grid = canvas.panels(
        titles, "", canvas.fitted(measure_of(view, splines), 150), height=140, gap=44, keys=keys
    )
    for axes, column in zip(grid, columns, strict=False):
        draw_spline(axes, splines[splines["column"] == column], looks)
    caption = "Each value against the column’s median, with a 95% band. The ticks on the axis are the knots."
    caption += " spline_curves.csv has the other columns." * (len(columns) > _MOST_SPLINES)
    return canvas.finished(figure, "curved-effects", f"Curved effects: {of}", caption)
