"""Each arm's result at every site, and what a new site can expect."""

import math
from collections.abc import Iterator

from fedstudy.report.figures import canvas
from fedstudy.report.figures.canvas import INK, PALE, Picture, write
from fedstudy.report.sections.findings.spread_section import spreads
from fedstudy.report.view import View
from fedstudy.report.words import DASH, capital, metric_name, score

_ROW, _TOP, _RIGHT = 22, 24, 500  # points


def spread_figure(view: View) -> Iterator[Picture]:
    found = spreads(view)
    if not found:
        return
    metric, labels = capital(metric_name(view.metric)), [canvas.fitted(arm, 170) for arm in found]
    left, bottom = max(map(canvas.text_width, labels)) + 20, _TOP + len(found) * _ROW
    figure = canvas.new_figure(bottom + 38)
    axes = canvas.place(figure, left, _TOP, _RIGHT - left, bottom - _TOP)
    axes.set(ylim=(len(found) - 0.5, -0.5), yticks=[])
    axes.use_sticky_edges = False
    axes.spines["left"].set_visible(False)
    write(figure, _RIGHT + 12, 12, "Mean", weight="bold")
    write(figure, _RIGHT + 55, 12, "At a new site", weight="bold")
    for at, (label, (arm, one)) in enumerate(zip(labels, found.items(), strict=True)):
        values, y = [view.summary[arm, site, view.metric].mean for site in view.tested], _TOP + (at + 0.5) * _ROW
        if not math.isnan(one.low):
            axes.barh(at, one.high - one.low, 0.6, one.low, color=PALE)
            write(figure, _RIGHT + 55, y, f"{score(one.low)} to {score(one.high)}")
        else:
            write(figure, _RIGHT + 55, y, DASH)
        axes.plot([one.mean] * 2, [at - 0.4, at + 0.4], color=INK)
        axes.plot(values, [at] * len(values), **canvas.mark(view.arms[arm]))
        write(figure, 2, y, label)
        write(figure, _RIGHT + 12, y, score(one.mean))
    write(figure, (left + _RIGHT) / 2, bottom + 28, metric, ha="center")
    caption = "Each mark is a site, and the upright line is their mean."
    if axes.patches:
        caption += (
            " The band is the 95% prediction interval of a new site’s true value. A small site’s mark can lie outside "
            "it by chance."
        )
    yield canvas.finished(figure, "spread", f"{metric} at each site", caption)
