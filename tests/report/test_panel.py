"""The report's axes must draw what matplotlib's own draw."""

import pytest
from matplotlib.axes import Axes

from fedstudy.report import canvas
from fedstudy.report.panel import Panel

CASES = {
    "ticks at and past the limits": lambda axes: axes.set(xlim=(0.1 + 0.2, 0.6), ylim=(-3, 7.2)),
    "upside down with a grid": lambda axes: (axes.set(ylim=(4.6, -0.6), xticks=[]), axes.grid(color="red")),
    "ratios": lambda axes: (axes.set(xscale="log", xlim=(0.13, 40)), canvas.ratio_scale(axes.xaxis)),
    "minor ticks and a power of ten": lambda axes: (axes.xaxis.minorticks_on(), axes.set(ylim=(0, 3e9))),
    "a title and one bold label": lambda axes: (axes.set_xlabel("x"), axes.get_yticklabels()[2].set_weight("bold")),
    "labels at the right": lambda axes: (axes.yaxis.tick_right(), axes.xaxis.set_visible(False)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_panel_gives_the_same_svg_as_plain_axes(case):
    def svg(kind):
        with canvas.drawing():
            figure = canvas.new_figure(200)
            CASES[case](figure.add_axes((0.1, 0.2, 0.8, 0.7), axes_class=kind))
            return canvas.finished(figure, "", "", "").svg

    assert svg(Panel) == svg(Axes)
