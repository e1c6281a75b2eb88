"""ROC and calibration curves."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedstudy.methods.method import ALL
from fedstudy.report.figures import canvas
from fedstudy.report.figures.canvas import Picture
from fedstudy.report.view import View, groups_of, site_name

_ROC_AXES = "1 − specificity", "Sensitivity"
_CALIBRATION_AXES = "Predicted risk", "Observed share"
_ROC = "Each curve is the mean over trials. The diagonal is chance."
_CALIBRATION = (
    "Test records are put in up to ten groups by predicted risk, and each group is summed over trials. On the "
    "diagonal, risks are right; below it they are too high. Small groups are noisy, and scales differ by panel."
)

# A panel's title and its rows of curves.csv.
_Panel = tuple[str, pd.DataFrame]


def roc_curves(view: View) -> Iterator[Picture]:
    table = _of_kind(view, "roc")
    if table.empty:
        return
    if len(view.classes) == 2:
        panels, cut = _by_site(table, view.with_overall(ALL))
        yield canvas.finished(_roc(view, panels), "roc", "ROC curves", _ROC + cut)
        return
    panels, cut = _by_class(view, table)
    title = "ROC curves of each class against the rest, all sites together"
    yield canvas.finished(_roc(view, panels), "roc", title, _ROC + cut)
    if len(view.tested) > 1:
        panels, cut = _by_site(table, view.tested)
        caption = "Each curve is the mean over trials, and over the classes that the site is tested on."
        yield canvas.finished(_roc(view, panels), "roc-by-site", "ROC curves at each site", caption + cut)


def calibration_curves(view: View) -> Iterator[Picture]:
    table = _of_kind(view, "calibration")
    if table.empty:
        return
    if len(view.classes) == 2:
        title, (panels, cut) = "Calibration", _by_site(table, view.with_overall(ALL))
    else:
        title, (panels, cut) = "Calibration of each class, all sites together", _by_class(view, table)
    figure, grid = canvas.panels([name for name, _ in panels], *_CALIBRATION_AXES, view.arms.values())
    for (_, rows), axes in zip(panels, grid, strict=True):
        # With a rare outcome, everything happens near 0.
        _square(axes, min(max(rows["x"].max(), rows["y"].max(), 0.01) * 1.05, 1))
        for (arm,), points in groups_of(rows, "method").items():
            look = canvas.line(view.arms[arm])
            axes.plot(*points.sort_values("x")[["x", "y"]].to_numpy().T, linewidth=1, markersize=3.2, **look)
    yield canvas.finished(figure, "calibration", title, _CALIBRATION + cut)


def _of_kind(view: View, curve: str) -> pd.DataFrame:
    return view.tables.curves[view.tables.curves["curve"] == curve]


def _by_site(table: pd.DataFrame, sites: list[str]) -> tuple[list[_Panel], str]:
    shown, cut = canvas.first_panels(sites, "curves.csv")
    return [(site_name(site), table[table["site"] == site]) for site in shown], cut


def _by_class(view: View, table: pd.DataFrame) -> tuple[list[_Panel], str]:
    shown, cut = canvas.first_panels(view.classes, "curves.csv", "classes")
    overall = table[table["site"] == ALL]
    return [(name, overall[overall["class"] == name]) for name in shown], cut


def _roc(view: View, panels: list[_Panel]) -> Figure:
    figure, grid = canvas.panels([name for name, _ in panels], *_ROC_AXES, view.arms.values())
    for (_, rows), axes in zip(panels, grid, strict=True):
        if rows.empty:
            canvas.say_empty(axes, "no curve: the test\nrows lack a class")
            continue
        _square(axes, 1)
        for (arm,), points in groups_of(rows, "method").items():
            # Every class's curve has the same false positive rates.
            x, y = np.mean(np.split(points[["x", "y"]].to_numpy(), points["class"].nunique()), axis=0).T
            marked = (8 + 7 * view.arms[arm].place % 40, 40)
            axes.plot(x, y, markevery=marked, markersize=3.5, **canvas.line(view.arms[arm]))
    return figure


def _square(axes: Axes, reach: float) -> None:
    limits = (-0.02 * reach, 1.02 * reach)
    axes.set(xlim=limits, ylim=limits)
    axes.locator_params(nbins=4, steps=[1, 2, 5, 10])
    axes.plot([0, reach], [0, reach], color=canvas.GREY, linewidth=0.6)
