"""How the study's metric differs between sites that no model was trained on, and what a new site can expect."""

import math
from collections.abc import Iterator

from fedstudy.evaluation.comparison.spread import LEAST_EXPECTED, Spread
from fedstudy.report import canvas
from fedstudy.report.canvas import INK, PALE, Picture, write
from fedstudy.report.section import Section
from fedstudy.report.statement import Statement
from fedstudy.report.table import Cell, Row, Table, undefined
from fedstudy.report.view import View
from fedstudy.report.words import DASH

_ROW, _TOP, _RIGHT = 22, 24, 500  # points


class SiteSpread(Section):
    id, heading, reads = "spread", "Spread between sites", "spread"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        # Only results at sites that were not trained on say what a new site can expect.
        spreads = {arm: view.spread(arm, view.metric) for arm in view.arms if view.is_external(arm)}
        self._spreads = {arm: one for arm, one in spreads.items() if one}

    @property
    def applies(self) -> bool:
        return bool(self._spreads) and (self.view.leaves_sites_out or len(self.view.tested) > 2)

    def pooled(self) -> Iterator[Table]:
        view, rows = self.view, []
        for arm in self._spreads:
            each = {name: view.spread(arm, name) for name in (view.metric, *self.outcome_text.calibration_metrics())}
            own = [
                Row(view.heading(name), _pooled(view, name, one), "inner")
                for name, one in each.items()
                if one and one.pooled_sites > 0
            ]
            rows += [Row(view.label(arm), []), *own] * bool(own)
        key = "The pooled value is above its 95% interval. I² is the share of the sites’ variation that is not chance."
        if rows:
            yield Table("", ["Sites", "Pooled", "I²", "At a new site"], rows, caption="Pooled across sites", key=key)

    def statements(self) -> Iterator[Statement]:
        if any(self.pooled()):
            yield Statement(
                "statistics",
                "The sites’ results were pooled by random effects (REML, with Hartung and Knapp’s interval), on the "
                "logit scale for a probability and the log scale for a ratio. The prediction interval for a new site "
                f"allowed for the uncertainty of the variance between sites. A site was pooled if its result could be "
                f"expected to rest on {LEAST_EXPECTED} patients of the rarer kind.",
            )

    def _values(self, arm: str) -> dict[str, float]:
        return {site: self.view.summary[arm, site, self.view.metric].mean for site in self.view.tested}

    def by_arm(self) -> Table:
        rows, score = [], self.view.scale().score
        for arm, one in self._spreads.items():
            values = self._values(arm)
            ranked = sorted((site for site in values if not math.isnan(values[site])), key=values.__getitem__)
            cells = [
                Cell(f"{one.sites:.0f}"),
                Cell(f"{score(one.mean)} ({score(one.sd)})"),
                Cell(score(one.lowest), ranked[0]),
                Cell(score(one.highest), ranked[-1]),
                _at_a_new_site(self.view, self.view.metric, one),
            ]
            rows.append(Row(arm, cells))
        columns = ["Sites", "Mean (SD)", "Lowest", "Highest", "At a new site"]
        return Table("Arm", columns, rows, caption=self.view.heading())

    def draw(self) -> Iterator[Picture]:
        found, metric, scale = self._spreads, self.view.heading(), self.view.scale()
        labels = [canvas.fitted(arm, 170) for arm in found]
        left, bottom = max(map(canvas.text_width, labels)) + 20, _TOP + len(found) * _ROW
        figure = canvas.new_figure(bottom + 38)
        axes = canvas.place(figure, left, _TOP, _RIGHT - left, bottom - _TOP)
        axes.set(ylim=(len(found) - 0.5, -0.5), yticks=[])
        axes.use_sticky_edges = False
        axes.spines["left"].set_visible(False)
        write(figure, _RIGHT + 12, 12, "Mean", weight="bold")
        write(figure, _RIGHT + 55, 12, "At a new site", weight="bold")
        for at, (label, (arm, one)) in enumerate(zip(labels, found.items(), strict=True)):
            values, y = list(self._values(arm).values()), _TOP + (at + 0.5) * _ROW
            if not math.isnan(one.low):
                axes.barh(at, one.high - one.low, 0.6, one.low, color=PALE)
            write(figure, _RIGHT + 55, y, scale.interval(one.low, one.high) or DASH)
            axes.plot([one.mean] * 2, [at - 0.4, at + 0.4], color=INK)
            axes.plot(values, [at] * len(values), **self.view.looks[arm].hollow)
            write(figure, 2, y, label)
            write(figure, _RIGHT + 12, y, scale.score(one.mean))
        write(figure, (left + _RIGHT) / 2, bottom + 28, metric, ha="center")
        caption = "Each mark is a site, and the upright line is their mean."
        if axes.patches:
            caption += (
                " The band is the 95% prediction interval of a new site’s true value. A small site’s mark can lie "
                "outside it by chance."
            )
        yield canvas.finished(figure, "spread", f"{metric} at each site", caption)


def _pooled(view: View, metric: str, one: Spread) -> list[Cell]:
    pooled = Cell(view.scale(metric).score(one.pooled), view.scale(metric).interval(one.pooled_low, one.pooled_high))
    return [Cell(f"{one.pooled_sites:.0f}"), pooled, Cell(f"{one.i_squared:.0%}"), _at_a_new_site(view, metric, one)]


def _at_a_new_site(view: View, metric: str, one: Spread) -> Cell:
    ends = view.scale(metric).interval(one.low, one.high)
    return Cell(ends) if ends else undefined("This needs three sites that are large enough to pool.")
