"""Draws curves over time as steps, with the numbers at risk beneath them."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fedstudy.report import canvas
from fedstudy.report.canvas import Look
from fedstudy.report.table import rows_of
from fedstudy.report.words import count

MOST_CURVES = 8
_HEIGHT, _LINE, _TOP, _RIGHT, _MOST_LABEL = 250, 14, 10, 30, 150


def _stroke(look: Look) -> dict[str, Any]:
    return look.line | {"marker": ""}


def draw_curve(axes: Axes, curve: pd.DataFrame, look: Look) -> None:
    # An event at time 0 is a step from where the curve starts.
    start = float(curve["curve"].iloc[0] == "survival")
    axes.step([0, *curve["time"]], [start, *curve["estimate"]], where="post", **_stroke(look))
    axes.fill_between(curve["time"], curve["low"], curve["high"], step="post", color=look.colour, alpha=0.15, lw=0)


def scale_axes(grid: Sequence[Axes], curves: Sequence[pd.DataFrame], every: int = 1) -> list[float]:
    """Sets scales that hold all these curves, and returns the ticks of time. Survival always runs from 0 to 100%."""
    ticks = sorted({time for curve in curves for time in curve["time"][curve["tick"] == 1]})[::every]
    highest = max(curve[["estimate", "high"]].max().max() for curve in curves)
    end = max(curve["time"].iloc[-1] for curve in curves)
    top = 1.02 * (1 if curves[0]["curve"].iloc[0] == "survival" else highest or 1)
    for axes in grid:
        axes.set_xticks(ticks, [f"{tick:,g}" for tick in ticks])
        axes.set(xlim=(0, end or 1), ylim=(0, top))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return ticks


def with_numbers_at_risk(
    curves: Mapping[str, pd.DataFrame], x_label: str, y_label: str, shared: pd.DataFrame | None = None
) -> Figure:
    """Draws named curves in one panel. Curves of the same patients give their `shared` numbers at risk once."""
    labels = [canvas.fitted(name, _MOST_LABEL) for name in curves]
    looks, counted = [Look(name, at) for at, name in enumerate(labels)], list(curves.values())
    rows = list(zip(labels, counted, strict=True)) if shared is None else [("All", shared)]
    left, below = max(max(canvas.text_width(label) for label, _ in rows) + 50, 84), _TOP + _HEIGHT + 48
    right = _RIGHT if shared is None else max(map(canvas.text_width, labels)) + 60
    figure = canvas.new_figure(below + _LINE * (len(rows) + 1))
    axes = canvas.place(figure, left, _TOP, width := canvas.WIDTH - left - right, _HEIGHT)
    for look, curve in zip(looks, counted, strict=True):
        draw_curve(axes, curve, look)
    ticks = scale_axes([axes], counted)
    axes.set(xlabel=canvas.fitted(x_label, 300), ylabel=canvas.fitted(y_label, _HEIGHT))
    canvas.write(figure, 4, below, "Number at risk", weight="bold")
    for at, (label, curve) in enumerate(rows):
        top, at_risk = below + _LINE * (at + 1), dict(rows_of(curve, "time", "at_risk"))
        canvas.write(figure, 26 if len(rows) > 1 else 4, top, label)
        for tick in ticks:
            canvas.write(
                figure, left + width * tick / axes.get_xlim()[1], top, count(at_risk.get(tick, 0)), ha="center"
            )
    for at, look in enumerate(looks if len(looks) > 1 or shared is not None else []):
        x, top = (4, below + _LINE * (at + 1)) if shared is None else (left + width + 14, _TOP + _LINE * (at + 1))
        key = canvas.place(figure, x, top - 4, 18, 8)
        key.set_axis_off()
        key.axhline(0.5, **_stroke(look))
        if shared is not None:
            canvas.write(figure, x + 22, top, look.name)
    return figure
