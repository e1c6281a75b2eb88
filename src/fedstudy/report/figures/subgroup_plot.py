"""Each arm's result in each subgroup."""

import math
from collections.abc import Iterator

from fedstudy.report.figures import canvas
from fedstudy.report.figures.canvas import GREY, Picture
from fedstudy.report.sections.findings.subgroup_section import Found, Subgroups
from fedstudy.report.view import View
from fedstudy.report.words import capital, metric_name
from fedstudy.study.study import MEAN

_MOST_ARMS = 6


def subgroup_figure(view: View) -> Iterator[Picture]:
    found, metric = Subgroups(view), metric_name(view.metric)
    if not found.levels:
        return
    arms = [arm for arm in view.arms.values() if arm.name in view.ranked[:_MOST_ARMS]]
    columns, cut = canvas.first_panels(list(found.levels), "subgroups.csv", "columns")
    height = (1 + max(len(found.levels[column]) for column in columns)) * max(7 * len(arms) + 8, 18)
    figure, grid = canvas.panels(columns, capital(metric), legend=arms, height=height, left=0, gap=92, roomy=True)
    for column, axes in zip(columns, grid, strict=True):
        levels = found.levels[column]
        for place, arm in enumerate(arms):
            look, shift = canvas.point(arm), 0.7 * ((place + 0.5) / len(arms) - 0.5)
            whole = view.summary[arm.name, MEAN, view.metric]
            each = [found.of(arm.name, column, level, view.metric) for level in levels]
            for at, one in enumerate([Found(whole.mean, whole.low, whole.high, math.nan, ""), *each]):
                axes.plot([one.low, one.high], [at + shift] * 2, ":" if one.doubtful else "-", color=look["color"])
                axes.plot(one.mean, at + shift, markerfacecolor="white" if one.doubtful else None, **look)
        axes.axhline(0.5, color=GREY, linewidth=0.5)
        axes.set_yticks(range(1 + len(levels)), [canvas.fitted(name, 84) for name in ("Everyone", *levels)])
        axes.set_ylim(len(levels) + 0.5, -0.5)
        axes.locator_params(axis="x", nbins=5)
    ends = [end for axes in grid for end in axes.get_xlim()]
    for axes in grid:
        axes.set_xlim(min(ends), max(ends))
    cut += f" Only the best {_MOST_ARMS} arms are drawn." if len(view.arms) > len(arms) else ""
    caption = "The sites’ mean, with its 95% interval. A hollow mark with a dotted line rests on too few patients."
    yield canvas.finished(figure, "subgroups", f"{capital(metric)} by subgroup", caption + cut)
