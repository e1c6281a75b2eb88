"""The diagram of which records were read, left out, trained on and tested on."""

from collections.abc import Iterator
from textwrap import wrap

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from fedstudy.problems import counted
from fedstudy.report import canvas
from fedstudy.report.canvas import GREY, WIDTH, Picture
from fedstudy.report.sections.patients.cohort_sections import PatientFlow
from fedstudy.report.view import View
from fedstudy.report.words import count, joined

_LINE, _GAP, _MIDDLE = 13, 16, WIDTH / 2  # points
_LETTERS = 44  # in a line of the box at the side


def flow_diagram(view: View) -> Iterator[Picture]:
    flow = PatientFlow(view)
    reasons = (f"{reason}: {count(records)}" for reason, records in flow.exclusions().items())
    left_out = [line for reason in reasons for line in wrap(reason, _LETTERS)]
    parts = flow.parts() if view.arms else {}
    patients = f"of {count(view.flow('included', unit='patients'))} patients, " * view.has_repeats
    aside = (len(left_out) + 2) * _LINE * bool(left_out)
    included = 2 * _LINE + aside + _GAP + 4
    height = included + 2 * _LINE + (2 * _GAP + 2 * _LINE) * bool(parts) + 4
    figure = canvas.new_figure(height)
    axes = canvas.place(figure, 0, 0, WIDTH, height)
    axes.set(xlim=(0, WIDTH), ylim=(height, 0))
    axes.set_axis_off()

    _box(axes, _MIDDLE, 2, 330, [f"Records read: {count(view.flow('read'))}"])
    _arrow(axes, (_MIDDLE, 2 + 2 * _LINE), (_MIDDLE, included))
    if left_out:
        top = 2 * _LINE + _GAP / 2 + 3
        _arrow(axes, (_MIDDLE, top + aside / 2), (_MIDDLE + 40, top + aside / 2))
        _box(axes, _MIDDLE + 170, top, 260, ["Left out", *left_out])
    sites = counted(len(view.record.sites), "site")
    _box(axes, _MIDDLE, included, 330, [f"Included: {count(view.flow('included'))}, {patients}at {sites}"])
    for at, (part, records) in enumerate(parts.items()):
        x, fork = _MIDDLE + (at - (len(parts) - 1) / 2) * 170, included + 2 * _LINE + _GAP
        axes.plot([_MIDDLE, _MIDDLE, x], [fork - _GAP, fork, fork], color=GREY, linewidth=0.8)
        _arrow(axes, (x, fork), (x, fork + _GAP))
        _box(axes, x, fork + _GAP, 150, [f"{part}: {count(records)}"])
    caption = joined(
        "Counts are records.",
        "Those of the split are means per trial." * (view.record.trials > 1 and bool(parts)),
        "Each site is tested on while it is left out, and trains while another is." * view.leaves_sites_out,
    )
    yield canvas.finished(figure, "flow", "Patient flow", caption)


def _box(axes: Axes, middle: float, top: float, width: float, lines: list[str]) -> None:
    height = (len(lines) + 1) * _LINE
    axes.add_patch(Rectangle((middle - width / 2, top), width, height, fill=False, edgecolor=GREY, linewidth=0.8))
    for at, line in enumerate(lines, 1):
        axes.text(middle, top + at * _LINE, line, ha="center", va="center", size=10, weight=None if at > 1 else "bold")


def _arrow(axes: Axes, start: tuple[float, float], end: tuple[float, float]) -> None:
    style = {"arrowstyle": "-|>", "color": GREY, "linewidth": 0.8, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", end, start, arrowprops=style)
