"""Each arm's most important columns, a panel for each kind of importance."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from fedstudy.report.figures import canvas
from fedstudy.report.figures.canvas import GREY, INK, Picture, fitted, write
from fedstudy.report.sections.fitting.biomarker_section import KINDS, Biomarkers, Weight
from fedstudy.report.view import Arm, View

_MOST_BARS = 12
_ROW, _HEAD, _FOOT, _RANKS = 13, 26, 40, 62  # points
_HALF = canvas.WIDTH / 2


def importance_figures(view: View) -> Iterator[Picture]:
    """One for each arm of `Biomarkers.weights`, in that order."""
    biomarkers, varies = Biomarkers(view), view.record.trials > 1
    for name, kinds in biomarkers.weights.items():
        arm, bars = view.arms[name], min(max(map(len, kinds.values())), _MOST_BARS)
        step = _HEAD + bars * _ROW + _FOOT
        figure = canvas.new_figure(step * -(-len(kinds) // 2))
        for at, (kind, weights) in enumerate(kinds.items()):
            x, y = at % 2 * _HALF, at // 2 * step
            write(figure, x + 2, y + 14, KINDS[kind], weight="bold")
            if varies:
                write(figure, x + _HALF - _RANKS + 6, y + 14, "Ranks", color=GREY)
            _bars(figure, x, y + _HEAD, arm, weights[:bars], biomarkers.axis(kind), varies)
        caption = f"The first {bars} columns by each kind. " if bars < len(weights) else ""
        caption += (
            "A bar is the mean over trials, with a line of ±1 SD. Beside it are the best and worst rank in a trial."
            if varies
            else "From one trial, so nothing here shows how stable the order is."
        )
        yield canvas.finished(figure, f"importance-{arm.place + 1}", f"The columns that matter to {name}", caption)


def _bars(figure: Figure, x: float, top: float, arm: Arm, weights: list[Weight], axis: str, varies: bool) -> None:
    labels, height = [fitted(one.feature, 125) for one in weights], len(weights) * _ROW
    left = max(map(canvas.text_width, labels)) + 12
    width = _HALF - _RANKS - left
    axes = canvas.place(figure, x + left, top, width, height)
    values, sds = np.array([(one.value, one.sd) for one in weights]).T
    axes.barh(range(len(weights)), values, 0.7, color=canvas.point(arm)["color"], alpha=0.55)
    if varies:
        axes.hlines(range(len(weights)), values - sds, values + sds, color=INK, linewidth=0.8)
    axes.set(ylim=(len(weights) - 0.5, -0.5), yticks=[])
    axes.locator_params(axis="x", nbins=3, steps=[1, 2, 5, 10])
    for at, (label, one) in enumerate(zip(labels, weights, strict=True)):
        y = top + (at + 0.5) * _ROW
        write(figure, x + left - 5, y, label, ha="right")
        if varies:
            write(figure, x + _HALF - _RANKS + 6, y, one.ranks, color=GREY, size=8)
    write(figure, x + left + width / 2, top + height + 25, axis, ha="center")
