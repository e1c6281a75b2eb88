"""The weights with which an ensemble's copies vote, and the validation scores behind them."""

import math
from collections.abc import Iterator

from fedstudy.methods.method import ALL
from fedstudy.report.figures import canvas
from fedstudy.report.figures.canvas import Picture
from fedstudy.report.section import Section
from fedstudy.report.table import Cell, Row, Table, groups_of
from fedstudy.report.words import score


class EnsembleWeights(Section):
    id, heading, reads = "ensemble", "The ensemble’s weights", "ensemble"

    def tables(self) -> Iterator[Table]:
        for (arm,), own in groups_of(self.table, "method").items():
            means = own.groupby(["site", "copy"], sort=False)[["weight", "score"]].mean()
            copies, local = list(own["copy"].unique()), self.view.arms[arm].method.votes_by_site
            rows = [
                Row(
                    "Global" if site == ALL else f"Local at {site}",
                    [_vote(*means.loc[site, copy].to_numpy()) for copy in copies],
                    "total" if site == ALL else "" if local else "quiet",
                )
                for site in own["site"].unique()
            ]
            used = "local weights at training sites, and global ones elsewhere" if local else "the global weights"
            caption = f"{arm} uses {used}. Means over trials, by copy"
            yield from Table("Weights", copies, rows, caption=caption).narrowed(8)

    def draw(self) -> Iterator[Picture]:
        overall = self.table[self.table["site"] == ALL]
        arms, copies = groups_of(overall, "method"), list(overall["copy"].unique())
        labels, height = [canvas.fitted(copy, 150) for copy in copies], max(15 * len(copies), 40)
        figure, grid = canvas.row_panels([arm for (arm,) in arms], "Global weight", labels, height, gap=38)
        for ((arm,), own), axes in zip(arms.items(), grid, strict=True):
            axes.axvline(1 / own["copy"].nunique(), color=canvas.GREY, linewidth=0.6)
            axes.plot(own["weight"], [copies.index(copy) for copy in own["copy"]], **self.view.looks[arm].hollow)
            axes.set_xlim(left=0)
        caption = "Each mark is a trial. The line is an equal share."
        yield canvas.finished(figure, "ensemble", "The copies’ weights", caption)


def _vote(weight: float, f1: float) -> Cell:
    return Cell(score(weight), "no validation rows" if math.isnan(f1) else f"F1 {score(f1)}")
