"""How the study's metric differs between sites that no model was trained on, and what a new site can expect."""

import math
from collections.abc import Iterator

from fedstudy.evaluation.comparison.spread import Spread
from fedstudy.report import canvas
from fedstudy.report.canvas import INK, PALE, Picture, write
from fedstudy.report.section import Section
from fedstudy.report.table import Cell, Row, Table, rows_of, undefined
from fedstudy.report.view import View
from fedstudy.report.words import DASH

_ROW, _TOP, _RIGHT = 22, 24, 500  # points


class SiteSpread(Section):
    id, heading, reads = "spread", "Spread between sites", "spread"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        rows = rows_of(self.table[self.table["metric"] == view.metric], "method", *Spread._fields)
        self._spreads = {arm: Spread(*figures) for arm, *figures in rows}

    @property
    def applies(self) -> bool:
        """Only results at sites that were not trained on say what a new site can expect."""
        view = self.view
        return bool(self._spreads) and (view.leaves_sites_out or (view.external and len(view.tested) > 2))

    def _values(self, arm: str) -> dict[str, float]:
        return {site: self.view.summary[arm, site, self.view.metric].mean for site in self.view.tested}

    def by_arm(self) -> Table:
        rows, score, interval = [], self.view.scale().score, self.view.scale().interval
        for arm, one in self._spreads.items():
            values = self._values(arm)
            ranked = sorted((site for site in values if not math.isnan(values[site])), key=values.__getitem__)
            unknown = "No site’s sampling error is known." if math.isnan(one.tau) else "This needs three sites."
            cells = [
                Cell(f"{one.sites:.0f}"),
                Cell(f"{score(one.mean)} ({score(one.sd)})"),
                Cell(score(one.lowest), ranked[0]),
                Cell(score(one.highest), ranked[-1]),
                undefined(unknown) if math.isnan(one.tau) else Cell(score(one.tau)),
                undefined(unknown) if math.isnan(one.low) else Cell(interval(one.low, one.high)),
            ]
            rows.append(Row(arm, cells))
        columns = ["Sites", "Mean (SD)", "Lowest", "Highest", "SD beyond chance", "At a new site"]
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
