"""ROC, precision-recall, calibration and decision curves."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedstudy.arrays import Floats
from fedstudy.methods.method import ALL
from fedstudy.outcomes.classes.class_outcome import ClassOutcome
from fedstudy.report import canvas
from fedstudy.report.canvas import Look, Picture
from fedstudy.report.section import Section
from fedstudy.report.table import groups_of
from fedstudy.report.words import site_name

# More panels than this are small, and a small panel with more curves than this is a tangle.
_PANELS_AT_A_GLANCE, _ARMS_IN_A_SMALL_PANEL = 6, 5
_TREAT_ALL: dict[str, Any] = {"color": "#b4bbc4", "linewidth": 2.6}
_TREAT_NONE: dict[str, Any] = {"color": canvas.GREY, "linewidth": 0.6}

_Panel = tuple[str, pd.DataFrame]  # its title, and its rows of curves.csv
_Styles = dict[str, dict[str, Any]]  # the line style of each arm that is drawn


class _Curves(Section, ABC):
    """Draws one kind of curve for every arm, overall and at each site, or of each class where there are several."""

    reads = "curves"
    curve: ClassVar[str]  # as curves.csv names it
    file: ClassVar[str]
    title: ClassVar[str]
    axis_labels: ClassVar[tuple[str, str]]
    caption: ClassVar[str]
    keys: ClassVar[dict[str, dict[str, Any]]] = {}  # further lines for the legend
    essential: ClassVar[bool] = False  # a reader expects it, so the section is there even with no curve

    @property
    def applies(self) -> bool:
        expected = self.essential and self.view.tested and isinstance(self.view.outcome, ClassOutcome)
        return bool(expected or (self.table["curve"] == self.curve).any())

    @abstractmethod
    def plot(self, axes: Axes, rows: pd.DataFrame, styles: _Styles) -> None:
        """Draws one panel."""

    def draw(self) -> Iterator[Picture]:
        view, looks = self.view, list(self.view.looks.values())
        if not (self.table["curve"] == self.curve).any():
            return
        if not view.outcome.has_threshold:
            shown, cut = canvas.first_panels(view.outcome.strata, "curves.csv", "classes")
            overall = self.table[self.table["site"] == ALL]
            title = f"{self.title} of each class against the rest, all sites together"
            panels = [(name, overall[overall["class"] == name]) for name in shown]
            yield self._picture(self.file, title, panels, looks, self.caption + cut)
            return
        few = len(view.showing) < _PANELS_AT_A_GLANCE
        panels = self._by_site(view.with_overall(ALL) if few else [ALL])
        yield self._picture(self.file, self.title, panels, looks, self.caption)
        if not few:
            yield from self._at_each_site(self.caption)

    def _at_each_site(self, caption: str) -> Iterator[Picture]:
        (sites, cut), looks = canvas.first_panels(self.view.showing, "curves.csv"), list(self.view.looks.values())
        many = len(sites) >= _PANELS_AT_A_GLANCE
        parts = -(-len(looks) // _ARMS_IN_A_SMALL_PANEL) if many else 1
        for at, places in enumerate(np.array_split(range(len(looks)), parts), 1):
            name, title = f"{self.file}-by-site", f"{self.title} at each site"
            if parts > 1:
                name, title = f"{name}-{at}", f"{title}, arms {places[0] + 1} to {places[-1] + 1}"
            picture = self._picture(name, title, self._by_site(sites), looks[places[0] : places[-1] + 1], caption + cut)
            yield replace(picture, folded=many and self.curve != "roc")

    def _by_site(self, sites: list[str]) -> list[_Panel]:
        return [(site_name(site), self.table[self.table["site"] == site]) for site in sites]

    def _picture(self, name: str, title: str, panels: list[_Panel], looks: list[Look], caption: str) -> Picture:
        roomy = len(panels) == 1 or (len(looks) > _ARMS_IN_A_SMALL_PANEL and len(panels) <= 4)
        figure, grid = canvas.panels([one for one, _ in panels], *self.axis_labels, looks, keys=self.keys, roomy=roomy)
        # Marks are staggered, so that curves which coincide can still be told apart.
        styles = {one.name: one.line | {"markevery": (8 + 7 * one.place % 40, 40), "markersize": 3.5} for one in looks}
        for (_, rows), axes in zip(panels, grid, strict=True):
            axes.locator_params(nbins=6 if roomy else 4, steps=[1, 2, 5, 10])
            if (rows["curve"] == self.curve).any():
                self.plot(axes, rows, styles)
            else:
                canvas.say_empty(axes, "no curve: the test\nrows lack a class")
        return canvas.finished(figure, name, title, caption)


class RocCurves(_Curves):
    id = curve = file = "roc"
    heading = title = "ROC curves"
    axis_labels = "1 − specificity", "Sensitivity"
    caption = "Each curve is the mean over trials. The diagonal is chance."
    essential = True

    def draw(self) -> Iterator[Picture]:
        view, overall = self.view, list(super().draw())
        yield from overall
        if overall and not view.outcome.has_threshold and len(view.tested) > 1 and view.showing:
            caption = "Each curve is the mean over trials, and over the classes that the site is tested on."
            yield from self._at_each_site(caption)

    def plot(self, axes: Axes, rows: pd.DataFrame, styles: _Styles) -> None:
        _square(axes, 1)
        for x, y, style in _lines(rows, self.curve, styles):
            axes.plot(x, y, **style)


class PrecisionRecall(_Curves):
    id, heading = "precision", "Precision and recall"
    curve, file, title = "pr", "precision-recall", "Precision-recall curves"
    axis_labels = "Recall (sensitivity)", "Precision"
    caption = (
        "Of the records called a case, the share that are cases, against the share of cases found. Each curve is the "
        "mean over trials. The level line is chance: the share of cases among the test records. It differs between "
        "panels, so compare curves only within one."
    )

    def plot(self, axes: Axes, rows: pd.DataFrame, styles: _Styles) -> None:
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        axes.plot([0, 1], [case_share(rows)] * 2, color=canvas.GREY, linewidth=0.6)
        for x, y, style in _lines(rows, self.curve, styles):
            axes.plot(x, y, **style)


class Calibration(_Curves):
    id = curve = file = "calibration"
    heading = title = "Calibration"
    axis_labels = "Predicted risk", "Observed share"
    caption = (
        "Test records are put in up to ten groups by predicted risk, and each group is summed over trials. On the "
        "diagonal, risks are right; below it they are too high. Small groups are noisy, and scales differ by panel."
    )
    essential = True

    def plot(self, axes: Axes, rows: pd.DataFrame, styles: _Styles) -> None:
        lines = list(_lines(rows, self.curve, styles))
        # With a rare outcome, everything happens near 0.
        _square(axes, min(max([0.01, *(max(x.max(), y.max()) for x, y, _ in lines)]) * 1.05, 1))
        for x, y, style in lines:
            style.update(linewidth=1, markersize=3.2, markevery=None)
            axes.plot(np.sort(x), y[np.argsort(x)], **style)


class DecisionCurves(_Curves):
    id = file = "decision"
    heading = title = "Decision curves"
    curve, axis_labels = "net_benefit", ("Risk threshold", "Net benefit")
    keys = {"Treat all": _TREAT_ALL, "Treat none": _TREAT_NONE}
    caption = (
        "Test records are summed over trials. Scales differ by panel: each ends soon after the last threshold at which "
        "an arm does some good, and a curve that leaves at the bottom does more harm still."
    )

    def plot(self, axes: Axes, rows: pd.DataFrame, styles: _Styles) -> None:
        share, own = case_share(rows), rows[rows["curve"] == self.curve]
        if share < 1e-9:
            canvas.say_empty(axes, "no curve: the test\nrows have no case")
            return
        # No model can gain more than the share of cases.
        reach = min(max([2 * share, 0.1, *own.loc[own["y"] > share / 20, "x"]]) * 1.15, 1)
        axes.set(xlim=(0, reach), ylim=(-0.3 * share, 1.05 * share))
        x, y, _ = next(_lines(rows, "treat_all", styles))
        axes.plot(np.append(0, x), np.append(share, y), **_TREAT_ALL)
        axes.plot([0, 1], [0, 0], **_TREAT_NONE)
        apart = max(round(reach * 40), 2)
        for x, y, style in _lines(rows, self.curve, styles):
            style["markevery"] = (style["markevery"][0] % apart, apart)
            axes.plot(x, y, **style)


def case_share(rows: pd.DataFrame) -> float:
    """Returns the share of cases in one panel, from treating all's benefit: (share − threshold) / (1 − threshold)."""
    threshold, benefit = rows.loc[rows["curve"] == "treat_all", ["x", "y"]].to_numpy()[0]
    return float(benefit * (1 - threshold) + threshold)


def _lines(rows: pd.DataFrame, curve: str, styles: _Styles) -> Iterator[tuple[Floats, Floats, dict[str, Any]]]:
    for (arm,), points in groups_of(rows[rows["curve"] == curve], "method").items():
        if arm in styles:
            # Where a panel has several classes, their curves have the same x.
            x, y = np.mean(np.split(points[["x", "y"]].to_numpy(), points["class"].nunique()), axis=0).T
            yield x, y, dict(styles[arm])


def _square(axes: Axes, reach: float) -> None:
    limits = (-0.02 * reach, 1.02 * reach)
    axes.set(xlim=limits, ylim=limits)
    axes.plot([0, reach], [0, reach], color=canvas.GREY, linewidth=0.6)
