"""The paired differences between arms, as forest plots and as tables of tests and verdicts."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fedstudy.evaluation.comparison.compare import Comparison
from fedstudy.report import canvas
from fedstudy.report.canvas import GREY, INK, PALE, Look, Picture, fitted, write
from fedstudy.report.metric_scale import Scale
from fedstudy.report.section import Section
from fedstudy.report.sections.findings.answer_text import UNTESTED, verdict_of
from fedstudy.report.table import Cell, Row, Table, undefined
from fedstudy.report.view import Pair, View
from fedstudy.report.words import DASH, grouped, p_value, sentence
from fedstudy.study.study import MEAN

_MOST_ROWS = 48
_ROW, _TOP, _RIGHT = 15, 24, 465  # points


class Differences(Section):
    id, heading, reads = "differences", "Differences", "comparisons"

    def draw(self) -> Iterator[Picture]:
        view = self.view
        if not (view.showing or view.grouped):
            return
        entries = [_entry(view, _pair_name(pair), MEAN, pair) for pair in view.pairs[:_MOST_ROWS]]
        cut = f" Only the first {_MOST_ROWS} pairs are drawn." if len(view.pairs) > _MOST_ROWS else ""
        yield _forest(view, {"": entries}, "differences", "Differences between arms, overall", cut)

        if len(view.tested) > 1 and view.showing:
            sites, _ = view.largest(view.showing, "", _MOST_ROWS)
            pairs = view.leading[: max(_MOST_ROWS // (len(sites) + 1), 1)]
            groups = {_pair_name(pair): [_entry(view, site, site, pair) for site in sites] for pair in pairs}
            cut = f" Only the largest {_MOST_ROWS} sites are drawn." if len(view.showing) > len(sites) else ""
            cut += " The table below has every pair at every site."
            yield _forest(view, groups, "differences-by-site", "The leading differences, at each site", cut)

    def at(self, *sites: str) -> Table:
        """Returns every comparison at these sites, or overall if none is named."""
        view, rows = self.view, []
        for site in sites or [MEAN]:
            rows += [Row(site, [])] if sites else []
            rows += [Row(_pair_name(pair), _cells(view.comparisons[site, pair], view.scale())) for pair in view.pairs]
        return Table("Arms", ["Difference", "95% interval", "p", "Adjusted p", "Test", "Verdict"], rows)


def _cells(one: Comparison, scale: Scale) -> list[Cell]:
    note, signed = sentence(one.note), scale.signed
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


class _Entry(NamedTuple):
    label: str
    look: Look
    comparison: Comparison
    margin: float


def variants_forest(views: list[View]) -> Iterator[Picture]:
    """Draws the leading differences of all variants, if they can share an axis and a margin."""
    compared = [view for view in views if view.pairs]
    if len({(view.metric, view.evaluation.margin) for view in compared}) != 1:
        return
    found = [(view, pair) for view in compared for pair in view.leading]
    groups = grouped((_pair_name(pair), _entry(view, view.name, MEAN, pair)) for view, pair in found[:_MOST_ROWS])
    cut = f" Only the first {_MOST_ROWS} are drawn." if len(found) > _MOST_ROWS else ""
    yield _forest(compared[0], groups, "variants", "The leading overall differences, in each variant", cut)


def _pair_name(pair: Pair) -> str:
    return " − ".join(pair)


def _entry(view: View, label: str, site: str, pair: Pair) -> _Entry:
    one = view.comparisons[site, pair]
    return _Entry(label, view.looks[pair[0]], one, view.margin_of(one))


def _forest(view: View, groups: dict[str, list[_Entry]], name: str, title: str, cut: str) -> Picture:
    rows = [row for heading, entries in groups.items() for row in ([heading] if heading else []) + [*entries]]
    entries = [row for row in rows if isinstance(row, _Entry)]
    left = min(max(canvas.text_width(entry.label) for entry in entries) + 25, 250)
    bottom, relative = _TOP + len(rows) * _ROW, view.outcome.metrics[view.metric].relative
    figure = canvas.new_figure(bottom + 48)
    axes = canvas.place(figure, left, _TOP, _RIGHT - left, bottom - _TOP)
    axes.set(xlim=_limits(entries), ylim=(len(rows) - 0.5, -0.5), yticks=[])
    axes.spines["left"].set_visible(False)
    axes.locator_params(axis="x", nbins=6)
    if not relative:
        axes.axvspan(-view.evaluation.margin, view.evaluation.margin, color=PALE, linewidth=0)
    axes.axvline(0, color=INK, linewidth=0.7)
    write(figure, _RIGHT + 10, 12, "Difference (95% interval)", weight="bold")
    write(figure, 608, 12, "Verdict", weight="bold")

    for at, row in enumerate(rows):
        y = _TOP + (at + 0.5) * _ROW
        if isinstance(row, str):
            write(figure, 2, y, fitted(row, 560), weight="bold", bbox={"color": "white", "pad": 1})
            continue
        one, look = row.comparison, row.look
        untested, decided = verdict_of(one) == UNTESTED, one.verdict != "unclear"
        if relative and math.isfinite(row.margin):
            axes.barh(at, 2 * row.margin, 1, -row.margin, color=PALE, linewidth=0)
        axes.plot([one.low, one.high], [at, at], ":" if untested else "-", color=look.colour)
        axes.plot(one.difference, at, markersize=6, markerfacecolor=None if decided else "white", **look.point)
        write(figure, 2 if "" in groups else 10, y, fitted(row.label, left - 15))
        write(figure, _RIGHT + 10, y, _figures(one, view.scale()), size=8.5)
        write(figure, 608, y, verdict_of(one), color=INK if decided else GREY, weight="bold" if decided else None)

    sides = ("second", "first") if view.higher_is_better else ("first", "second")
    write(figure, left, bottom + 26, f"← {sides[0]} arm ahead", color=GREY)
    write(figure, _RIGHT, bottom + 26, f"{sides[1]} arm ahead →", color=GREY, ha="right")
    write(
        figure, (left + _RIGHT) / 2, bottom + 39, f"Difference in {view.title()}{view.scale().bracketed}", ha="center"
    )
    caption = (
        f"The first arm minus the second, with its 95% interval. The band is the margin of {view.margin}. "
        "A filled mark is better, worse or equivalent; a hollow one is not decided."
    )
    if any(entry.comparison.note and entry.comparison.high > entry.comparison.low for entry in entries):
        caption += " A dotted interval rests on too few patients to be trusted, and may run off the axis."
    if any(math.isnan(entry.comparison.difference) for entry in entries):
        caption += " A dash means that the metric has no value there."
    return canvas.finished(figure, name, title, caption + cut)


def _figures(one: Comparison, scale: Scale) -> str:
    signed = scale.signed
    if math.isnan(one.difference):
        return DASH
    return signed(one.difference) + ("" if math.isnan(one.low) else f" ({signed(one.low)} to {signed(one.high)})")


def _limits(entries: list[_Entry]) -> tuple[float, float]:
    """Returns the ends of the axis. Untested intervals are ignored, so a tiny site cannot squash the others."""
    values = [0.0]
    for _, _, one, margin in entries:
        values += [-margin, margin, *([one.difference] if one.note else [one.low, one.high])]
    finite = [value for value in values if math.isfinite(value)]
    room = 0.08 * (max(finite) - min(finite)) or 0.01
    return min(finite) - room, max(finite) + room
