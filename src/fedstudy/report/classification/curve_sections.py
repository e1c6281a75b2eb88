"""ROC, precision-recall, calibration and decision curves."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedstudy.arrays import Floats
from fedstudy.methods.method import ALL
from fedstudy.report.figures import canvas
from fedstudy.report.figures.canvas import Picture
from fedstudy.report.view import Arm, View, groups_of, site_name

# More panels than this are small, and a small panel with more curves than this is a tangle.
_PANELS_AT_A_GLANCE, _ARMS_IN_A_SMALL_PANEL = 6, 5
_TREAT_ALL: dict[str, Any] = {"color": "#b4bbc4", "linewidth": 2.6}
_TREAT_NONE: dict[str, Any] = {"color": canvas.GREY, "linewidth": 0.6}

_Panel = tuple[str, pd.DataFrame]  # its title, and its rows of curves.csv
_Looks = dict[str, dict[str, Any]]  # by arm: only those that are drawn


@dataclass(frozen=True)
class _Family:
    name: str
    title: str
    curve: str
    axes: tuple[str, str]
    caption: str
    draw: Callable[[Axes, pd.DataFrame, _Looks], None]
    keys: dict[str, dict[str, Any]] = field(default_factory=dict)


def roc_curves(view: View) -> Iterator[Picture]:
    caption = "Each curve is the mean over trials. The diagonal is chance."
    family = _Family("roc", "ROC curves", "roc", ("1 − specificity", "Sensitivity"), caption, _roc)
    yield from _pictures(view, family)
    if len(view.classes) > 2 and len(view.tested) > 1 and view.showing:
        caption = "Each curve is the mean over trials, and over the classes that the site is tested on."
        yield from _at_each_site(view, replace(family, caption=caption))


def precision_curves(view: View) -> Iterator[Picture]:
    caption = (
        "Of the records called a case, the share that are cases, against the share of cases found. Each curve is the "
        "mean over trials. The level line is chance: the share of cases among the test records. It differs between "
        "panels, so compare curves only within one."
    )
    axes = "Recall (sensitivity)", "Precision"
    return _pictures(view, _Family("precision-recall", "Precision-recall curves", "pr", axes, caption, _precision))


def calibration_curves(view: View) -> Iterator[Picture]:
    caption = (
        "Test records are put in up to ten groups by predicted risk, and each group is summed over trials. On the "
        "diagonal, risks are right; below it they are too high. Small groups are noisy, and scales differ by panel."
    )
    axes = "Predicted risk", "Observed share"
    return _pictures(view, _Family("calibration", "Calibration", "calibration", axes, caption, _calibration))


def decision_curves(view: View) -> Iterator[Picture]:
    caption = (
        "Test records are summed over trials. Scales differ by panel: each ends soon after the last threshold at which "
        "an arm does some good, and a curve that leaves at the bottom does more harm still."
    )
    axes, keys = ("Risk threshold", "Net benefit"), {"Treat all": _TREAT_ALL, "Treat none": _TREAT_NONE}
    return _pictures(view, _Family("decision", "Decision curves", "net_benefit", axes, caption, _decision, keys))


def case_share(rows: pd.DataFrame) -> float:
    """Of one panel's test records. Treating all has a net benefit of (share − threshold) / (1 − threshold)."""
    threshold, benefit = rows.loc[rows["curve"] == "treat_all", ["x", "y"]].to_numpy()[0]
    return float(benefit * (1 - threshold) + threshold)


def _pictures(view: View, family: _Family) -> Iterator[Picture]:
    table, arms = _rows(view, family), list(view.arms.values())
    if not (table["curve"] == family.curve).any():
        return
    if len(view.classes) > 2:
        shown, cut = canvas.first_panels(view.classes, "curves.csv", "classes")
        overall = table[table["site"] == ALL]
        title = f"{family.title} of each class against the rest, all sites together"
        yield _picture(
            family, family.name, title, [(one, overall[overall["class"] == one]) for one in shown], arms, cut
        )
    elif len(view.showing) < _PANELS_AT_A_GLANCE:
        yield _picture(family, family.name, family.title, _by_site(table, view.with_overall(ALL)), arms)
    else:
        yield _picture(family, family.name, family.title, _by_site(table, [ALL]), arms)
        yield from _at_each_site(view, family)


def _at_each_site(view: View, family: _Family) -> Iterator[Picture]:
    (sites, cut), arms = canvas.first_panels(view.showing, "curves.csv"), list(view.arms.values())
    table, many = _rows(view, family), len(sites) >= _PANELS_AT_A_GLANCE
    parts = -(-len(arms) // _ARMS_IN_A_SMALL_PANEL) if many else 1
    for at, places in enumerate(np.array_split(range(len(arms)), parts) if len(table) else [], 1):
        name, title = f"{family.name}-by-site", f"{family.title} at each site"
        if parts > 1:
            name, title = f"{name}-{at}", f"{title}, arms {places[0] + 1} to {places[-1] + 1}"
        picture = _picture(family, name, title, _by_site(table, sites), [arms[place] for place in places], cut)
        yield replace(picture, folded=many and family.curve != "roc")


def _rows(view: View, family: _Family) -> pd.DataFrame:
    return view.tables.curves[view.tables.curves["curve"].isin([family.curve, "treat_all"])]


def _by_site(table: pd.DataFrame, sites: list[str]) -> list[_Panel]:
    return [(site_name(site), table[table["site"] == site]) for site in sites]


def _picture(family: _Family, name: str, title: str, panels: list[_Panel], arms: list[Arm], cut: str = "") -> Picture:
    roomy = len(panels) == 1 or (len(arms) > _ARMS_IN_A_SMALL_PANEL and len(panels) <= 4)
    figure, grid = canvas.panels([one for one, _ in panels], *family.axes, arms, keys=family.keys, roomy=roomy)
    # Marks are staggered, so that curves which coincide can still be told apart.
    looks = {
        arm.name: canvas.line(arm) | {"markevery": (8 + 7 * arm.place % 40, 40), "markersize": 3.5} for arm in arms
    }
    for (_, rows), axes in zip(panels, grid, strict=True):
        axes.locator_params(nbins=6 if roomy else 4, steps=[1, 2, 5, 10])
        if (rows["curve"] == family.curve).any():
            family.draw(axes, rows, looks)
        else:
            canvas.say_empty(axes, "no curve: the test\nrows lack a class")
    return canvas.finished(figure, name, title, family.caption + cut)


def _lines(rows: pd.DataFrame, curve: str, looks: _Looks) -> Iterator[tuple[Floats, Floats, dict[str, Any]]]:
    for (arm,), points in groups_of(rows[rows["curve"] == curve], "method").items():
        if arm in looks:
            # Where a panel has several classes, their curves have the same x.
            x, y = np.mean(np.split(points[["x", "y"]].to_numpy(), points["class"].nunique()), axis=0).T
            yield x, y, dict(looks[arm])


def _roc(axes: Axes, rows: pd.DataFrame, looks: _Looks) -> None:
    _square(axes, 1)
    for x, y, look in _lines(rows, "roc", looks):
        axes.plot(x, y, **look)


def _precision(axes: Axes, rows: pd.DataFrame, looks: _Looks) -> None:
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.plot([0, 1], [case_share(rows)] * 2, color=canvas.GREY, linewidth=0.6)
    for x, y, look in _lines(rows, "pr", looks):
        axes.plot(x, y, **look)


def _calibration(axes: Axes, rows: pd.DataFrame, looks: _Looks) -> None:
    lines = list(_lines(rows, "calibration", looks))
    # With a rare outcome, everything happens near 0.
    _square(axes, min(max([0.01, *(max(x.max(), y.max()) for x, y, _ in lines)]) * 1.05, 1))
    for x, y, look in lines:
        look.update(linewidth=1, markersize=3.2, markevery=None)
        axes.plot(np.sort(x), y[np.argsort(x)], **look)


def _decision(axes: Axes, rows: pd.DataFrame, looks: _Looks) -> None:
    share, own = case_share(rows), rows[rows["curve"] == "net_benefit"]
    if share < 1e-9:
        canvas.say_empty(axes, "no curve: the test\nrows have no case")
        return
    # No model can gain more than the share of cases.
    reach = min(max([2 * share, 0.1, *own.loc[own["y"] > share / 20, "x"]]) * 1.15, 1)
    axes.set(xlim=(0, reach), ylim=(-0.3 * share, 1.05 * share))
    x, y, _ = next(_lines(rows, "treat_all", looks))
    axes.plot(np.append(0, x), np.append(share, y), **_TREAT_ALL)
    axes.plot([0, 1], [0, 0], **_TREAT_NONE)
    apart = max(round(reach * 40), 2)
    for x, y, look in _lines(rows, "net_benefit", looks):
        look["markevery"] = (look["markevery"][0] % apart, apart)
        axes.plot(x, y, **look)


def _square(axes: Axes, reach: float) -> None:
    limits = (-0.02 * reach, 1.02 * reach)
    axes.set(xlim=limits, ylim=limits)
    axes.plot([0, reach], [0, reach], color=canvas.GREY, linewidth=0.6)
