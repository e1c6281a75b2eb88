"""ROC, precision-recall, calibration and decision curves."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedstudy.arrays import Floats
from fedstudy.methods.method import ALL
from fedstudy.report import canvas
from fedstudy.report.canvas import Look, Picture
from fedstudy.report.section import Section
from fedstudy.report.table import groups_of
from fedstudy.report.view import View
from fedstudy.report.wording.outcome_text import CurveWords
from fedstudy.report.words import site_name

# More panels than this are small, and a small panel with more curves than this is a tangle.
_PANELS_AT_A_GLANCE, _ARMS_IN_A_SMALL_PANEL = 6, 5
_MOST_HORIZONS = 3  # only the last few get a figure with a panel for each site
# A calibration curve has a point for so many test records, since smaller groups only zigzag.
_IN_A_GROUP, _FEWEST_GROUPS = 20, 3
_TREAT_ALL: dict[str, Any] = {"color": "#b4bbc4", "linewidth": 2.6}
_TREAT_NONE: dict[str, Any] = {"color": canvas.GREY, "linewidth": 0.6}

_Panel = tuple[str, pd.DataFrame]  # its title, and its rows of curves.csv
_Styles = dict[str, dict[str, Any]]  # the line style of each arm that is drawn


class _Curves(Section, ABC):
    """Draws one kind of curve for every arm, overall and at each site, or for each class, cut or horizon."""

    reads = "curves"
    curve: ClassVar[str]  # as curves.csv names it
    file: ClassVar[str]
    title: ClassVar[str]
    words: CurveWords
    keys: ClassVar[dict[str, dict[str, Any]]] = {}  # further lines for the legend

    @property
    def applies(self) -> bool:
        expected = self.curve in self.outcome_text.expected_curves and self.view.outcome.curve_names
        return bool((expected and self.view.tested) or (self.table["curve"] == self.curve).any())

    def why_none(self) -> str:
        shown = self.view.showing or self.view.grouped
        cause = f"the test rows {self.outcome_text.no_curve}" if shown else "the sites withhold their results"
        return f"There is no curve, since {cause}."

    @abstractmethod
    def plot(self, axes: Axes, rows: pd.DataFrame, styles: _Styles) -> None:
        """Draws one panel."""

    def draw(self) -> Iterator[Picture]:
        view, looks, text = self.view, list(self.view.looks.values()), self.outcome_text
        names, caption = view.outcome.curve_names, self.words.caption
        if not (self.table["curve"] == self.curve).any():
            return
        if len(names) > 1:
            shown, cut = canvas.first_panels(names, "curves.csv", "curves")
            overall = self.table[self.table["site"] == ALL]
            panels = [(text.curve_title(name), overall[overall["class"] == name]) for name in shown]
            title = f"{text.curves_title(self.title)}, all sites together"
            yield self._picture(self.file, title, panels, looks, caption + cut)
            return
        few, title = len(view.showing) < _PANELS_AT_A_GLANCE, text.of_curve(self.title, names[0])
        panels = self._by_site(self.table, view.with_overall(ALL) if few else [ALL])
        yield self._picture(self.file, title, panels, looks, caption)
        if not few:
            yield from self._at_each_site(self.table, self.file, title, caption)

    def _at_each_site(self, rows: pd.DataFrame, file: str, heading: str, caption: str) -> Iterator[Picture]:
        (sites, cut), looks = self.view.largest(self.view.showing, "curves.csv"), list(self.view.looks.values())
        many = len(sites) >= _PANELS_AT_A_GLANCE
        parts = -(-len(looks) // _ARMS_IN_A_SMALL_PANEL) if many else 1
        for at, places in enumerate(np.array_split(range(len(looks)), parts), 1):
            name, title = f"{file}-by-site", f"{heading} at each site"
            if parts > 1:
                name, title = f"{name}-{at}", f"{title}, arms {places[0] + 1} to {places[-1] + 1}"
            own = looks[places[0] : places[-1] + 1]
            picture = self._picture(name, title, self._by_site(rows, sites), own, caption + cut)
            yield replace(picture, folded=many and self.curve != "roc")

    def _by_site(self, rows: pd.DataFrame, sites: list[str]) -> list[_Panel]:
        return [(site_name(site), rows[rows["site"] == site]) for site in sites]

    def _picture(self, name: str, title: str, panels: list[_Panel], looks: list[Look], caption: str) -> Picture:
        roomy = len(panels) == 1 or (len(looks) > _ARMS_IN_A_SMALL_PANEL and len(panels) <= 4)
        titles, (x_label, y_label, _) = [one for one, _ in panels], self.words
        figure, grid = canvas.panels(titles, x_label, y_label, looks, keys=self.keys, roomy=roomy)
        # Marks are staggered, so that curves which coincide can still be told apart.
        styles = {one.name: one.line | {"markevery": (8 + 7 * one.place % 40, 40), "markersize": 3.5} for one in looks}
        for (_, rows), axes in zip(panels, grid, strict=True):
            axes.locator_params(nbins=6 if roomy else 4, steps=[1, 2, 5, 10])
            if (rows["curve"] == self.curve).any():
                self.plot(axes, rows, styles)
            else:
                canvas.say_empty(axes, textwrap.fill(f"no curve: the test rows {self.outcome_text.no_curve}", 18))
        return canvas.finished(figure, name, title, caption)


class RocCurves(_Curves):
    id = curve = file = "roc"
    heading = title = "ROC curves"
    words = CurveWords("1 − specificity", "Sensitivity", "Each curve is the mean over trials. The diagonal is chance.")

    def draw(self) -> Iterator[Picture]:
        view, overall = self.view, list(super().draw())
        yield from overall
        if overall and (over := self.outcome_text.roc_averages) and len(view.tested) > 1 and view.showing:
            caption = f"Each curve is the mean over trials, and over {over}."
            yield from self._at_each_site(self.table, self.file, self.title, caption)

    def plot(self, axes: Axes, rows: pd.DataFrame, styles: _Styles) -> None:
        _square(axes, 0, 1)
        for x, y, style in _lines(rows, self.curve, styles):
            axes.plot(x, y, **style)


class PrecisionRecall(_Curves):
    id, heading = "precision", "Precision and recall"
    curve, file, title = "pr", "precision-recall", "Precision-recall curves"
    words = CurveWords(
        "Recall (sensitivity)",
        "Precision",
        "Of the records called a case, the share that are cases, against the share of cases found. Each curve is the "
        "mean over trials. The level line is chance: the share of cases among the test records. It differs between "
        "panels, so compare curves only within one.",
    )

    @property
    def applies(self) -> bool:
        """It goes with AUPRC, which not every outcome is measured by."""
        return "auprc" in self.view.outcome.metrics and super().applies

    def plot(self, axes: Axes, rows: pd.DataFrame, styles: _Styles) -> None:
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        axes.plot([0, 1], [case_share(rows)] * 2, color=canvas.GREY, linewidth=0.6)
        for x, y, style in _lines(rows, self.curve, styles):
            axes.plot(x, y, **style)


class Calibration(_Curves):
    id = curve = file = "calibration"
    heading = title = "Calibration"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        words = self.outcome_text.calibration
        self.words = words._replace(caption=f"{words.caption} Few records get fewer groups. Scales differ by panel.")

    def draw(self) -> Iterator[Picture]:
        view, overall = self.view, list(super().draw())
        yield from overall
        horizons = view.outcome.curve_names if len(view.outcome.measured_at) > 1 else []
        for name in horizons[-_MOST_HORIZONS:] if overall and len(view.tested) > 1 and view.showing else ():
            rows, title = self.table[self.table["class"] == name], self.outcome_text.of_curve(self.title, name)
            by_site = self._at_each_site(rows, f"{self.file}-{name}", title, self.words.caption)
            yield from (replace(picture, folded=True) for picture in by_site)

    def plot(self, axes: Axes, rows: pd.DataFrame, styles: _Styles) -> None:
        own, site = rows[rows["curve"] == self.curve], rows["site"].iloc[0]
        arms = groups_of(own[own["method"].isin(styles)], "method")
        lines = [(*merged(points, self.view.flow("test", site)), dict(styles[arm])) for (arm,), points in arms.items()]
        values = [float(value) for x, y, _ in lines for value in (*x, *y)]
        _square(axes, *self.outcome_text.calibration_range(min(values, default=0), max(values, default=0)))
        for x, y, style in lines:
            style.update(linewidth=1, markersize=3.2, markevery=None)
            axes.plot(x, y, **style)


class DecisionCurves(_Curves):
    id = file = "decision"
    heading = title = "Decision curves"
    curve = "net_benefit"
    keys = {"Treat all": _TREAT_ALL, "Treat none": _TREAT_NONE}
    words = CurveWords(
        "Risk threshold",
        "Net benefit",
        "Test records are summed over trials. Scales differ by panel: each ends soon after the last threshold at which "
        "an arm does some good, and a curve that leaves at the bottom does more harm still.",
    )

    def plot(self, axes: Axes, rows: pd.DataFrame, styles: _Styles) -> None:
        share, own = case_share(rows), rows[rows["curve"] == self.curve]
        if share < 1e-9:
            canvas.say_empty(axes, "no curve: no test\nrow has the outcome")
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


def merged(points: pd.DataFrame, records: float) -> tuple[Floats, Floats]:
    """Joins neighbouring points of a calibration curve until so many test records bear them, in rising order."""
    most = max(int(records // _IN_A_GROUP), _FEWEST_GROUPS)
    x, y, weights = points.sort_values("x")[["x", "y", "n"]].to_numpy().T
    group = np.arange(len(x)) * min(most, len(x)) // len(x)
    sizes, xs, ys = (np.bincount(group, weights * values) for values in (1, x, y))
    return xs / sizes, ys / sizes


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


def _square(axes: Axes, low: float, high: float) -> None:
    limits = (low - 0.02 * (high - low), high + 0.02 * (high - low))
    axes.set(xlim=limits, ylim=limits)
    axes.plot([low, high], [low, high], color=canvas.GREY, linewidth=0.6)
