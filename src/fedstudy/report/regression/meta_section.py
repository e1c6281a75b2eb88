"""A meta-analysis of the sites' own regressions: how much each effect differs, and a forest plot of each."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from fedstudy.report import canvas
from fedstudy.report.canvas import GREY, INK, PALE, Picture, write
from fedstudy.report.section import Section
from fedstudy.report.statement import Statement
from fedstudy.report.table import Cell, Row, Table, groups_of, undefined
from fedstudy.report.view import MOST_IN_FULL
from fedstudy.report.words import capital, estimated, measured

_TOP, _RIGHT = 24, 450  # points
_OPEN = 24  # the most rows of all plots that the page shows unfolded


def _named(term: str, outcome: str, several: bool) -> str:
    return f"{term} ({outcome})" if several else term


def _null(measure: str) -> int:
    return int(measure != "difference")


def _figures(effect: float, low: float, high: float, measure: str) -> str:
    value, interval = estimated(effect, low, high, _null(measure))
    return f"{value} ({interval})"


class MetaAnalyses(Section):
    id, heading, reads = "meta", "Effects at each site", "heterogeneity"

    def _rows(self) -> Iterator[tuple[str, Any]]:
        several = self.table["class"].nunique() > 1
        for row in self.table.rename(columns={"class": "outcome"}).itertuples():
            yield _named(str(row.term), str(row.outcome), several), row

    def by_term(self) -> list[Table]:
        tables: dict[tuple[str, str], list[Row]] = {}
        for name, row in self._rows():
            null, one = _null(row.measure), undefined("This needs two sites.")
            new = estimated(row.effect, row.prediction_low, row.prediction_high, null)[1]
            cells = [
                Cell(f"{row.sites:.0f}"),
                Cell(*estimated(row.effect, row.low, row.high, null)),
                one if math.isnan(row.tau) else Cell(measured(row.tau)),
                one if math.isnan(row.tau) else Cell(f"{row.i_squared:.0%}"),
                Cell(new) if new else undefined("This needs three sites."),
            ]
            tables.setdefault((row.method, row.measure), []).append(Row(name, cells))
        return [
            Table("Term", ["Sites", _title(measure), "Tau", "I²", "At a new site"], rows, caption=self.view.label(arm))
            for (arm, measure), rows in tables.items()
        ]

    def draw(self) -> Iterator[Picture]:
        sites, rows = groups_of(self.view.tables.site_estimates, "method", "term", "class"), list(self._rows())
        shown, cut = canvas.first_panels([name for name, _ in rows], "site_estimates.csv", "terms")
        drawn = 0
        for at, (name, row) in enumerate(rows[: len(shown)]):
            own = sites[row.method, row.term, row.outcome]
            caption = (
                "Each site’s own estimate with its 95% interval, in order of size; a larger mark has more weight. The "
                "diamond is the pooled interval, and any band the interval for a new site’s true effect. An arrow "
                f"marks an interval that runs off the axis.{cut * (at == len(shown) - 1)}"
            )
            if (rest := len(own) - MOST_IN_FULL) > 0:
                own = own.nlargest(MOST_IN_FULL, "weight")
                caption += f" Only the sites with most weight are drawn: see site_estimates.csv for the other {rest:,}."
            figure, title = self._forest(row, own.sort_values("estimate")), f"{name} at each site, under {row.method}"
            picture = canvas.finished(figure, f"forest-{at + 1}", title, caption)
            yield replace(picture, folded=drawn >= _OPEN)
            drawn += len(own)

    def _forest(self, pooled: Any, sites: pd.DataFrame) -> Any:
        # Rows close up as they grow in number, so that 67 sites still fit one sheet of paper.
        step, size = (16, 9) if len(sites) <= 20 else (11, 8)
        labels = [canvas.fitted(site, 150) for site in sites["site"]]
        left, count = max(*map(canvas.text_width, labels), 70) + 14, len(sites)
        bottom, colour = _TOP + (count + 3) * step, self.view.looks[pooled.method].colour
        figure = canvas.new_figure(bottom + 38)
        axes = canvas.place(figure, left, _TOP, _RIGHT - left, bottom - _TOP)
        lowest, highest = _scaled(axes, pooled, sites)
        axes.set(ylim=(count + 2.5, -0.5), yticks=[])
        axes.spines["left"].set_visible(False)
        axes.axvline(_null(pooled.measure), color=INK, linewidth=0.7)
        axes.axvline(pooled.effect, color=GREY, linewidth=0.7, linestyle=":")
        places, ends = np.arange(count), sites[["low", "high"]].to_numpy()
        axes.hlines(places, *ends.clip(lowest, highest).T, color=colour, linewidth=0.9)
        areas = 6 + 2.2 * step * sites["weight"] / sites["weight"].max()
        axes.scatter(sites["effect"], places, areas, colour, marker="s")
        for beyond, end, marker in ((ends[:, 0] < lowest, lowest, 8), (ends[:, 1] > highest, highest, 9)):
            axes.plot(np.full(beyond.sum(), end), places[beyond], " ", marker=marker, color=colour, clip_on=False)
        low, high = np.clip([pooled.low, pooled.high], lowest, highest)
        axes.fill([low, pooled.effect, high, pooled.effect], count + 0.7 + np.array([0, -0.45, 0, 0.45]), color=INK)

        def line(place: float, label: str, figures: str, share: str = "", **style: Any) -> None:
            y = _TOP + (place + 0.5) * step
            for x, text, side in ((2, label, "left"), (_RIGHT + 14, figures, "left"), (655, share, "right")):
                write(figure, x, y, text, size=size, ha=side, **style)

        line(-0.5 - 12 / step, "Site", f"{_title(pooled.measure)} (95% interval)", "Weight", weight="bold")
        each = sites[["effect", "low", "high", "weight"]].to_numpy()
        for place, label, (effect, low, high, share) in zip(range(count), labels, each, strict=True):
            line(place, label, _figures(effect, low, high, pooled.measure), f"{share:.1%}")
        line(count + 0.7, "Pooled", _figures(pooled.effect, pooled.low, pooled.high, pooled.measure), weight="bold")
        if not math.isnan(pooled.prediction_low):
            new = pooled.prediction_low, pooled.prediction_high
            axes.fill_betweenx([count + 1.5, count + 2.1], *np.clip(new, lowest, highest), color=PALE, edgecolor=GREY)
            line(count + 1.8, "At a new site", estimated(pooled.effect, *new, _null(pooled.measure))[1])
        write(figure, (left + _RIGHT) / 2, bottom + 28, _title(pooled.measure), ha="center")
        return figure

    def statements(self) -> Iterator[Statement]:
        arms = list(self.table["method"].unique())
        yield Statement(
            "analyses",
            f"Under {self.view.named(arms)}, each site fitted the regression alone, and each slope was pooled by "
            "random effects, with the variance between sites estimated by restricted maximum likelihood and with "
            "Hartung–Knapp intervals. The terms of a spline or interaction were pooled as uncorrelated combinations. "
            "A site was left out if it had too few patients, and out of any term with no finite estimate there. The "
            "intercept or baseline was then fitted to all sites’ training rows, with the slopes held.",
            arms,
        )
        where = "The slopes’ heterogeneity is given as tau, I² and a prediction interval, with forest plots."
        yield Statement("by_site", where, arms)


def _title(measure: str) -> str:
    return capital(measure.replace("_", " "))


def _scaled(axes: Axes, pooled: Any, sites: pd.DataFrame) -> tuple[float, float]:
    """Sets the axis and returns its ends. It holds every estimate, but not the widest intervals of small sites."""
    ratio = bool(_null(pooled.measure))
    marks = [_null(pooled.measure), *sites["effect"], sites["low"].quantile(0.2), sites["high"].quantile(0.8)]
    marks += [pooled.low, pooled.high, pooled.prediction_low, pooled.prediction_high] * (len(sites) > 2)
    places = np.log(np.clip(np.array(marks), 1e-30, 1e30)) if ratio else np.array(marks)
    ends = np.array([places.min(), places.max()]) + np.ptp(places) * np.array([-0.05, 0.05])
    if ratio:
        axes.set_xscale("log")
        decades = np.ptp(ends) / math.log(10)
        ticks = LogLocator(subs=(1,) if decades > 3 else (1, 2, 5), numticks=8) if decades > 0.9 else MaxNLocator(6)
        axes.xaxis.set(major_locator=ticks, minor_locator=NullLocator())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        ends = np.exp(ends)
    axes.set_xlim(*ends)
    return float(ends[0]), float(ends[1])
