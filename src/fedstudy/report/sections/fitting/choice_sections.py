"""What the validation rows decided: the winners of [select], and the weights with which an ensemble's copies vote."""

import math
from collections.abc import Iterator

import pandas as pd

from fedstudy.methods.method import ALL
from fedstudy.methods.network.ensemble import vote_metric
from fedstudy.report import canvas
from fedstudy.report.canvas import Picture
from fedstudy.report.metric_scale import Scale
from fedstudy.report.section import Section
from fedstudy.report.sections.fitting.design_section import spelt
from fedstudy.report.table import Cell, Row, Table, groups_of, undefined
from fedstudy.report.words import count, score

_MOST_COPIES = 48


class Candidates(Section):
    id, heading, reads = "selection", "Selection", "selection"

    def tables(self) -> Iterator[Table]:
        """Yields a table for each stage."""
        view = self.view
        metrics = list(dict.fromkeys([view.metric, *self.outcome_text.candidate_metrics])) if view.tested else []
        columns = ["Epochs run", "Epoch kept", f"Validation {view.title()}"]
        columns += [f"Test {view.title(metric)}" for metric in metrics]
        for (number, method), stage in groups_of(self.table, "stage", "method").items():
            rows, nested = [], stage["share"].notna().any()
            for one in stage.to_dict("records"):
                epochs = [Cell("" if math.isnan(one[name]) else count(one[name])) for name in ("epochs", "kept_epoch")]
                lost = one["note"] and f"It could not win: {one['note']}"
                tests = (_score(one[f"test_{metric}"], view.scale(metric)) for metric in metrics)
                cells = [*epochs, _score(one["validation"], view.scale(), lost), *tests]
                cells += [Cell(f"{one['share']:.0%}")] * int(nested)
                chosen = bool(one["chosen"])
                rows.append(Row(one["candidate"] + " (chosen)" * chosen, cells, "total" * chosen))
            fixed = spelt(view.stages[number - 1].fixed)
            caption = f"Stage {number}: {method}" + (fixed and f", with {fixed}")
            yield Table("Candidate", columns + ["Chosen in"] * int(nested), rows, caption=caption)


def _score(value: float, scale: Scale, note: str = "") -> Cell:
    return undefined(note or "The rows give no value.") if math.isnan(value) else Cell(scale.score(value), note=note)


class EnsembleWeights(Section):
    id, heading, reads = "ensemble", "The ensemble’s weights", "ensemble"

    @property
    def metric(self) -> str:
        return vote_metric(self.view.outcome)

    def tables(self) -> Iterator[Table]:
        for (arm,), own in groups_of(self.table, "method").items():
            # Each site rates each copy, so the whole table would grow as the square of the sites.
            sites, cut = self.view.in_full(list(own["site"].unique()), "ensemble.csv", _MOST_COPIES)
            copies, local = self._copies(own)[0], self.view.arms[arm].method.votes_by_site
            own = own[own["site"].isin(sites) & own["copy"].isin(copies)]
            means = own.groupby(["site", "copy"], sort=False)[["weight", "score"]].mean()
            votes = dict(zip(means.index, means.to_numpy(), strict=True))
            rows = [
                Row(
                    "Global" if site == ALL else f"Local at {site}",
                    [self._vote(*votes[site, copy]) for copy in copies],
                    "total" if site == ALL else "" if local else "quiet",
                )
                for site in sites
            ]
            used = "local weights at training sites, and global ones elsewhere" if local else "the global weights"
            caption = f"{arm} uses {used}. Means over trials, by copy"
            yield from Table("Weights", copies, rows, caption=caption, key=cut).narrowed(8)

    def _copies(self, rows: pd.DataFrame) -> tuple[list[str], str]:
        return self.view.largest(list(rows["copy"].unique()), "ensemble.csv", _MOST_COPIES)

    def draw(self) -> Iterator[Picture]:
        overall = self.table[self.table["site"] == ALL]
        arms, (copies, cut) = groups_of(overall, "method"), self._copies(overall)
        labels, height = [canvas.fitted(copy, 150) for copy in copies], max(15 * len(copies), 40)
        figure, grid = canvas.row_panels([arm for (arm,) in arms], "Global weight", labels, height, gap=38)
        for ((arm,), own), axes in zip(arms.items(), grid, strict=True):
            axes.axvline(1 / own["copy"].nunique(), color=canvas.GREY, linewidth=0.6)
            drawn = own[own["copy"].isin(copies)]
            axes.plot(drawn["weight"], [copies.index(copy) for copy in drawn["copy"]], **self.view.looks[arm].hollow)
            axes.set_xlim(left=0)
        caption = "Each mark is a trial. The line is an equal share."
        yield canvas.finished(figure, "ensemble", "The copies’ weights", caption + cut)

    def _vote(self, weight: float, value: float) -> Cell:
        scored = f"{self.view.title(self.metric)} {self.view.scale(self.metric).score(value)}"
        return Cell(score(weight), "no validation rows" if math.isnan(value) else scored)
