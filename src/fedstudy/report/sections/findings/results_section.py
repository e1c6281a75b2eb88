"""Each arm's result at each site, in the study's metric and in every other, and how it varies over trials."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import boxplot_stats
from matplotlib.colors import to_rgba
from matplotlib.patches import Rectangle

from fedstudy.arrays import Floats
from fedstudy.methods.method import ALL
from fedstudy.report import canvas
from fedstudy.report.canvas import Look, Picture
from fedstudy.report.section import Section
from fedstudy.report.table import ARMS_ACROSS, Cell, Row, Table, groups_of, site_row
from fedstudy.report.view import View
from fedstudy.report.words import site_name
from fedstudy.study.study import MEAN

_TRIAL = ["method", "repeat", "fold", "seed"]
# Fewer values than a box has parts are drawn one by one.
_LEAST_FOR_BOX = 5


class SiteResults(Section):
    id, heading, reads = "results", "Results by site", "metrics"

    @property
    def applies(self) -> bool:
        return bool(self.view.tested)

    def draw(self) -> Iterator[Picture]:
        if self.view.record.trials > 1:
            yield from _boxes(self.view)
            yield from self._validation_against_test()

    def by_site(self, sites: list[str]) -> list[Table]:
        rows = [site_row(site, self._cells(site, self.view.metric)) for site in sites]
        return Table("Site", list(self.view.arms), rows).narrowed(ARMS_ACROSS)

    def every_metric(self) -> tuple[dict[str, list[Table]], str]:
        """Returns the tables by site, and what must be said of any sites that are left out."""
        tested = {MEAN, ALL, *self.view.tested}
        sites, cut = self.view.in_full([site for site in self.view.result_rows if site in tested], "summary.csv")
        return {site: self.metrics_at(site) for site in sites}, cut

    def metrics_at(self, site: str) -> list[Table]:
        rows = [Row(self.view.heading(metric), self._cells(site, metric)) for metric in self.view.metrics]
        return Table("Metric", list(self.view.arms), rows).narrowed(ARMS_ACROSS)

    def _cells(self, site: str, metric: str) -> list[Cell]:
        return [self.view.estimate(arm, site, metric) for arm in self.view.arms]

    def _validation_against_test(self) -> Iterator[Picture]:
        view, validation = self.view, self.view.tables.validation
        # validation.csv has only the metrics that follow from a confusion matrix.
        metric = view.metric if (validation["metric"] == view.metric).any() else "f1_macro"
        tested = self.table[(self.table["metric"] == metric) & (self.table["site"] == ALL)]
        both = validation[validation["metric"] == metric].merge(tested, on=_TRIAL, suffixes=("", "_test"))
        both = both.dropna(subset=["value", "value_test"])
        if both.empty or not view.arms_where(lambda arm: arm.training.keep_best):
            return
        name, styles = view.title(metric), {arm: view.looks[arm].hollow for arm in both["method"]}
        figure, (axes,) = canvas.panels([""], f"Validation {name}", f"Test {name}", keys=styles, height=220, roomy=True)
        values = both[["value", "value_test"]].to_numpy()
        axes.plot(*[[values.min(), values.max()]] * 2, color=canvas.GREY, linewidth=0.6)
        for (arm,), own in groups_of(both, "method").items():
            axes.plot(own["value"], own["value_test"], **styles[arm])
        caption = (
            "Each mark is a trial, on all sites together. Below the line, a model did worse on test rows than on the "
            "validation rows that chose its epoch."
        )
        yield canvas.finished(figure, "validation", f"{view.heading(metric)} on validation and test rows", caption)


def _boxes(view: View) -> Iterator[Picture]:
    metrics, metric = view.tables.metrics, view.heading()
    sites, cut = view.largest(view.with_overall(MEAN), "the table above")
    chosen = metrics[(metrics["metric"] == view.metric) & metrics["site"].isin(sites)].dropna(subset="value")
    if chosen.empty:
        return
    values, labels = groups_of(chosen, "site", "method"), [canvas.fitted(arm, 170) for arm in view.arms]
    figure, grid = canvas.row_panels(list(map(site_name, sites)), metric, labels, max(17 * len(labels), 40))
    draw = _violin if view.schema.modality.few_records else _box
    for site, axes in zip(sites, grid, strict=True):
        axes.locator_params(axis="x", nbins=4, steps=[1, 2, 5, 10])
        axes.grid(axis="x", color=canvas.PALE)
        axes.set_axisbelow(True)
        for at, arm in enumerate(view.arms):
            if (site, arm) in values:
                draw(axes, at, view.looks[arm], values[site, arm]["value"].to_numpy())
        if not axes.lines:
            canvas.say_empty(axes, "no value", has_rows=True)
    caption = "Marks are single trials. Each panel has its own scale. Trials share patients, so this tests nothing."
    if draw is _violin:
        caption = f"A violin is the smoothed spread of the trials, with a line at their median. {caption}"
    elif view.record.trials >= _LEAST_FOR_BOX:
        caption = (
            "A box spans the quartiles, with a line at the median and whiskers to the last trial within 1.5 box "
            f"lengths. {caption}"
        )
    yield canvas.finished(figure, "trials", f"{metric} over {view.record.trials} trials", caption + cut)


def _violin(axes: Axes, at: int, look: Look, values: Floats) -> None:
    from scipy.stats import gaussian_kde

    if len(values) > 2 and np.ptp(values) > 1e-9:
        xs = np.linspace(values.min(), values.max(), 40)
        density = gaussian_kde(values)(xs)
        half = density / density.max() * 0.4
        axes.fill_between(xs, at - half, at + half, facecolor=to_rgba(look.colour, 0.3), linewidth=0)
    axes.plot([np.median(values)] * 2, [at - 0.4, at + 0.4], color=canvas.INK)
    axes.plot(values, [at] * len(values), markersize=3.5, **look.hollow)


def _box(axes: Axes, at: int, look: Look, values: Floats) -> None:
    if len(values) >= _LEAST_FOR_BOX:
        box, colour = boxplot_stats(values)[0], look.colour
        axes.plot([box["whislo"], box["q1"], float("nan"), box["q3"], box["whishi"]], [at] * 5, color=colour)
        fill = to_rgba(colour, 0.3)
        axes.add_artist(Rectangle((box["q1"], at - 0.3), box["iqr"], 0.6, facecolor=fill, edgecolor=colour))
        axes.plot([box["med"]] * 2, [at - 0.3, at + 0.3], color=canvas.INK)
        values = box["fliers"]
    axes.plot(values, [at] * len(values), markersize=3.5, **look.hollow)
