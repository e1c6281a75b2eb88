"""The figure of one arm's smooth calibration, the spread of its predictions, and its net benefit."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedstudy.methods.method import ALL
from fedstudy.report import canvas
from fedstudy.report.canvas import GREY, Look, Picture, write
from fedstudy.report.sections.predictions.curve_sections import DecisionCurves, case_share, merged
from fedstudy.report.view import View
from fedstudy.report.wording.outcome_text import OutcomeText
from fedstudy.report.words import joined

_MOST_LINES, _BARS = 6, 24
_TOP, _SIDE, _STRIP = 24, 230, 46  # points


def risk_figure(view: View, text: OutcomeText) -> Iterator[Picture]:
    names = text.main_curves[:_MOST_LINES]
    curves, smooth = (
        table[(table["site"] == ALL) & table["class"].isin(names)]
        for table in (view.tables.curves, view.tables.calibration)
    )
    own, smooth = (table[table["method"] == view.lead] for table in (curves, smooth))
    groups = own[own["curve"] == "calibration"]
    calibrates, decides = len(smooth) or len(groups), len(names) == 1 and (own["curve"] == "net_benefit").any()
    if not (calibrates or decides):
        return
    figure, captions = canvas.new_figure(_TOP + _SIDE + _STRIP + 42), []
    axes = canvas.place(figure, 52, _TOP, _SIDE + 20, _SIDE)
    write(figure, 52, 10, "Calibration", weight="bold")
    if calibrates:
        captions.append(_calibration(text, axes, names, smooth, groups))
        if len(names) == 1 and len(smooth):
            captions.append(_spread(figure, axes, smooth, case_share(own) if decides else None, text.cases))
        figure.axes[-1].set_xlabel(text.calibration.x_label)
    else:
        canvas.say_empty(axes, "too few patients for a curve")
    if decides:
        captions.append(_benefit(view, figure, curves))
    title = "Calibration" + " and net benefit" * bool(decides)
    title = text.of_curve(title, names[0]) if len(names) == 1 else title
    yield canvas.finished(figure, "risks", f"{title}, for {view.lead}", joined(*captions))


def _calibration(text: OutcomeText, axes: Axes, names: list[str], smooth: pd.DataFrame, groups: pd.DataFrame) -> str:
    values, lines = [*smooth["predicted"], *smooth["observed"]], []
    for at, name in enumerate(names):
        look = Look(text.curve_title(name), at) if names[1:] else text.view.looks[text.view.lead]
        curve, points = smooth[smooth["class"] == name], groups[groups["class"] == name]
        axes.fill_between(curve["predicted"], curve["low"], curve["high"], color=look.colour, alpha=0.18, linewidth=0)
        axes.plot(curve["predicted"], curve["observed"], color=look.colour)
        if len(points):
            x, y = merged(points, points["n"].sum())
            axes.plot(x, y, **look.hollow)
            values += [*x, *y]
        lines.append((look.name, look.point))
    low, high = text.calibration_range(min(values), max(values))
    axes.plot([low, high], [low, high], color=GREY, linewidth=0.6)
    axes.set(xlim=(low, high), ylim=(low, high), ylabel=text.calibration.y_label)
    axes.locator_params(nbins=6, steps=[1, 2, 5, 10])
    if names[1:]:
        canvas.add_legend(axes, lines, 130, loc="upper left")
    return joined(
        f"On the diagonal, {text.prediction}s are right. Below it, they are too high.",
        "The curve is a spline, with its 95% band." * bool(len(smooth)),
        "Marks are groups of test records." * bool(len(groups)),
    )


def _spread(figure: Figure, above: Axes, smooth: pd.DataFrame, share: float | None, called: str) -> str:
    """Draws the cases upwards and the others downwards or, where there are no cases, all records upwards."""
    axes, edges = (
        canvas.place(figure, 52, _TOP + _SIDE + 6, _SIDE + 20, _STRIP - 6),
        np.linspace(*above.get_xlim(), _BARS + 1),
    )
    records, cases = (
        np.diff(np.interp(edges, smooth["predicted"], smooth[name])) for name in ("records_below", "cases_below")
    )
    sides = (
        {"All": records}
        if share is None
        else {called: cases, "Others": -np.maximum(records - share * cases, 0) / (1 - share)}
    )
    for (name, heights), colour in zip(
        sides.items(), ("#D55E00" if sides.keys() - {"All"} else GREY, GREY), strict=False
    ):
        axes.stairs(heights / (np.abs(heights).max() or 1), edges, fill=True, color=colour, alpha=0.7, label=name)
    axes.set_yticks([0.5, -0.5][: len(sides)], list(sides))
    axes.set_xticks(above.get_xticks())
    axes.set_xlim(above.get_xlim())
    axes.tick_params(axis="y", length=0)
    above.tick_params(labelbottom=False)
    return "The bars show where the predictions lie."


def _benefit(view: View, figure: Figure, curves: pd.DataFrame) -> str:
    arms = list(dict.fromkeys([view.lead, *(arm for pair in view.leading for arm in pair)]))[:4]
    axes, decision = canvas.place(figure, 380, _TOP, 268, _SIDE + _STRIP), DecisionCurves(view)
    write(figure, 380, 10, "Net benefit", weight="bold")
    styles = {arm: view.looks[arm].line | {"marker": "", "markevery": (0, 1)} for arm in arms}
    decision.plot(axes, curves[curves["method"].isin(arms)], styles)
    axes.set(xlabel=decision.words.x_label, ylabel=decision.words.y_label)
    canvas.add_legend(axes, [*styles.items(), *decision.keys.items()], 130, loc="upper right")
    return "A model helps at a threshold where its net benefit is above that of treating all and of treating none."
