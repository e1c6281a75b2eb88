"""The figure of one arm's results at every hospital: sorted forest plots, and a funnel plot."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from fedstudy.arrays import Floats
from fedstudy.evaluation.comparison.spread import PoolingScale, Spread, scale_of
from fedstudy.report import canvas
from fedstudy.report.canvas import GREY, INK, PALE, WIDTH, Picture, write
from fedstudy.report.table import rows_of
from fedstudy.report.view import View
from fedstudy.report.wording.outcome_text import OutcomeText
from fedstudy.report.words import joined
from fedstudy.study.study import MEAN

_MOST_NAMED, _LEAST_FOR_FUNNEL = 32, 10
_ROW, _TOP, _FUNNEL = 13, 24, 170  # points


class _Panel(NamedTuple):
    title: str
    results: dict[str, tuple[float, float, float]]  # by site and MEAN: the estimate, and its interval's ends
    line: float  # what the results are read against
    spread: Spread | None = None
    is_ratio: bool = False

    def ordered(self) -> list[str]:
        known = (site for site, (mean, _, _) in self.results.items() if site != MEAN and not math.isnan(mean))
        return sorted(known, key=lambda site: -self.results[site][0])


def site_figure(view: View, text: OutcomeText) -> Iterator[Picture]:
    if len(view.showing) < 2 or not (sites := (first := _of_metric(view, view.metric)).ordered())[1:]:
        return
    panels, level = [first], text.calibration_metrics()[0]
    if level and level != view.metric and view.is_external(view.lead):
        panels.append(_of_metric(view, level))
    if view.pairs and not view.is_contest:
        each = {site: view.comparisons[site, view.leading[0]] for site in (*view.showing, MEAN)}
        differences = {site: (one.difference, one.low, one.high) for site, one in each.items()}
        panels.append(_Panel(" − ".join(view.leading[0]), differences, 0))
    named, pools = len(sites) <= _MOST_NAMED, view.is_external(view.lead) and first.spread and first.spread.pooled_sites
    labels, last = [canvas.fitted(site, 130) for site in sites] * named, "Pooled" if pools else "Overall"
    left, height = max(map(canvas.text_width, [*labels, last])) + 14, (len(sites) + 2) * _ROW if named else 230
    width, funnel = (WIDTH - left) / len(panels) - 16, _funnel_limits(view) if len(sites) >= _LEAST_FOR_FUNNEL else None
    figure = canvas.new_figure(_TOP + height + 24 + (_FUNNEL + 58) * bool(funnel))
    for at, panel in enumerate(panels):
        axes = canvas.place(figure, left + at * (width + 16), _TOP, width, height)
        write(figure, left + at * (width + 16), 10, canvas.fitted(panel.title, width), weight="bold")
        foot = _forest(axes, view, panel, sites if named else panel.ordered(), bool(pools))
        axes.set_yticks([*range(len(labels)), foot] * (not at), [*labels, last] * (not at), size=8.5)
    captions = [
        "Lines are 95% intervals, cut at the panel’s edge."
        + " Each panel sorts the hospitals by its own result." * (not named)
    ]
    if pools:
        captions.append(
            "The diamond is their mean by random effects, and its band the 95% interval for a new hospital."
        )
    if view.pairs and not view.is_contest:
        captions.append(f"The last panel is the difference in {view.title()}, with the overall one at its foot.")
    if funnel:
        _funnel(canvas.place(figure, left + 10, _TOP + height + 48, WIDTH - left - 26, _FUNNEL), view, first, funnel)
        write(figure, left + 10, _TOP + height + 38, f"{view.heading()} against size", weight="bold")
        captions.append(
            "The funnel is about their mean by random effects, and would hold about 95% of them if they did not differ."
        )
    if lacking := len(view.tested) - len(sites):
        captions.append(f"There is no result to show for {lacking} of the {len(view.tested):,} hospitals.")
    yield canvas.finished(figure, "hospitals", f"Results at each hospital, for {view.lead}", joined(*captions))


def _of_metric(view: View, metric: str) -> _Panel:
    each = {site: view.summary[view.lead, site, metric] for site in (*view.showing, MEAN)}
    is_ratio = metric.startswith("observed_expected")
    line = float(is_ratio) if is_ratio or metric.startswith("calibration_intercept") else each[MEAN].mean
    results = {site: (one.mean, one.low, one.high) for site, one in each.items()}
    return _Panel(view.heading(metric), results, line, view.spread(view.lead, metric), is_ratio)


def _forest(axes: Axes, view: View, panel: _Panel, sites: list[str], pools: bool) -> float:
    """Draws a row for each site and one for all, and returns the place of the last."""
    colour, thin = view.looks[view.lead].colour, min(_MOST_NAMED / max(len(sites), 1), 1)
    means, lows, highs = np.array([panel.results[site] for site in sites]).reshape(-1, 3).T
    step = max(len(sites) / 16 * (thin < 1), 1)
    foot, (mean, low, high) = len(sites) - 1 + 1.4 * step, panel.results[MEAN]
    if pools and panel.spread and panel.spread.pooled_sites:
        mean, low, high = panel.spread.pooled, panel.spread.pooled_low, panel.spread.pooled_high
        axes.fill_betweenx([foot - 0.3 * step, foot + 0.3 * step], panel.spread.low, panel.spread.high, color="#c3cad2")
    axes.hlines(range(len(sites)), lows, highs, color=colour, linewidth=max(thin, 0.5), alpha=max(thin, 0.35))
    axes.plot(means, range(len(sites)), "o", color=colour, markersize=max(4 * thin, 1.5))
    axes.fill([low, mean, high, mean], foot + step * np.array([0, 0.4, 0, -0.4]), color=INK)
    axes.axvline(panel.line, color=GREY, linewidth=0.6)
    axes.set_ylim(foot + 0.7 * step, -0.7 * step)
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)
    # A tiny site's interval runs off the axis, so that it cannot squash the others.
    ends = np.array(
        [
            *means,
            low,
            high,
            panel.line,
            *(np.median(one[np.isfinite(one)]) for one in (lows, highs) if np.isfinite(one).any()),
        ]
    )
    ends = ends[np.isfinite(ends) & (ends > (0 if panel.is_ratio else -np.inf))]
    if panel.is_ratio:
        axes.set(xscale="log", xlim=(ends.min() / 1.3, ends.max() * 1.3))
        canvas.ratio_scale(axes.xaxis)
    elif len(ends):
        room = 0.2 * np.ptp(ends) or 0.01
        axes.set_xlim(max(ends.min() - room, axes.get_xlim()[0]), min(ends.max() + room, axes.get_xlim()[1]))
        axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])
    return foot


def _funnel_limits(view: View) -> tuple[float, float] | None:
    """Returns the pooled result, and the standard error that one patient would give on the pooling scale."""
    rows, spread = (
        rows_of(view.tables.pooled_sites, "method", "metric", "site", "std_error"),
        view.spread(view.lead, view.metric),
    )
    errors = [
        error * view.record.sites[site].people ** 0.5 for *key, site, error in rows if key == [view.lead, view.metric]
    ]
    return (spread.pooled, float(np.median(errors))) if spread and errors else None


def _funnel(axes: Axes, view: View, panel: _Panel, limits: tuple[float, float]) -> None:
    sites, scale = panel.ordered(), scale_of(view.outcome.metrics[view.metric])
    sizes, values = [view.record.sites[site].people for site in sites], [panel.results[site][0] for site in sites]
    along, (centre, error) = np.geomspace(min(sizes) / 1.2, max(sizes) * 1.2, 60), limits
    axes.plot(sizes, values, **view.looks[view.lead].hollow)
    shown = axes.get_ylim()
    low, high = _around(centre, np.outer([-1.96, 1.96], error / along**0.5), scale)
    axes.fill_between(along, low, high, color=PALE)
    axes.axhline(centre, color=GREY, linewidth=0.6)
    axes.set(xscale="log", xlim=along[[0, -1]], ylim=shown, xlabel="Patients at the hospital")
    canvas.ratio_scale(axes.xaxis)


def _around(centre: float, reach: Floats, scale: PoolingScale) -> Floats:
    if scale == "logit":
        # A small site's share is often exactly 1, which limits on the logit scale would never hold.
        return (centre + reach * centre * (1 - centre)).clip(0, 1)
    return centre * np.exp(reach) if scale == "log" else centre + reach
