"""Each arm's results within the levels of the columns that evaluation.subgroups names."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from fedstudy.report import canvas
from fedstudy.report.canvas import GREY, Picture
from fedstudy.report.metric_scale import Scale
from fedstudy.report.section import Section
from fedstudy.report.table import ARMS_ACROSS, Cell, Row, Table, rows_of, undefined
from fedstudy.report.view import View
from fedstudy.report.words import count, grouped, sentence
from fedstudy.results.tables.subgroup_table import FEW
from fedstudy.study.study import MEAN

_MOST_ARMS = 6  # the figure shows only the best arms


class Found(NamedTuple):
    mean: float
    low: float
    high: float
    n: float
    note: str

    @property
    def doubtful(self) -> bool:
        return FEW in self.note


class Subgroups(Section):
    id, heading, reads = "subgroups", "Results by subgroup", "subgroups"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        rows = rows_of(self.table, "method", "site", "column", "level", "metric", *Found._fields)
        self._found = {row[:5]: Found(*row[5:]) for row in rows}
        self.levels: dict[str, list[str]] = grouped(dict.fromkeys(rows_of(self.table, "column", "level")))

    def of(self, arm: str, column: str, level: str, metric: str, site: str = MEAN) -> Found:
        lacking = Found(math.nan, math.nan, math.nan, math.nan, "no test rows that this arm is scored on")
        return self._found.get((arm, site, column, level, metric), lacking)

    def tables(self, metric: str, site: str = MEAN) -> list[Table]:
        arms, metrics, rows = list(self.view.arms), self.view.outcome.metrics, []
        for column, levels in self.levels.items():
            rows.append(Row(self.view.schema.title(column), []))
            for level in levels:
                # A metric counts only the records of the sites at which it has a value.
                sizes = [n for arm in arms for one in metrics if (n := self.of(arm, column, level, one, site).n) > 0]
                cells = [_cell(self.of(arm, column, level, metric, site), self.view.scale(metric)) for arm in arms]
                size = Cell(count(max(sizes)) if sizes else "")
                rows.append(Row(self._title(column, level), [size, *cells], "inner"))
        table = Table("Level", ["Test records", *arms], rows, caption=self.view.heading(metric))
        return table.narrowed(ARMS_ACROSS + 1)

    def _title(self, column: str, level: str) -> str:
        return self.view.schema.level_title(column, level) if column in self.view.schema.columns else level

    def differences(self) -> Iterator[Table]:
        """Sets each level against its column's first, for the arm that the study is about."""
        view, table = self.view, self.view.tables.subgroup_differences
        metrics = list(dict.fromkeys(name for name in (view.metric, *self.outcome_text.calibration_metrics()) if name))
        each = rows_of(
            table[table["method"] == view.lead],
            "column",
            "level",
            "reference",
            "metric",
            "difference",
            "low",
            "high",
            "note",
        )
        found, rows = {row[:4]: row[4:] for row in each}, []
        metrics = [name for name in metrics if any(key[3] == name for key in found)]
        for column, level, reference in dict.fromkeys(row[:3] for row in each):
            label = f"{view.schema.title(column)}: {self._title(column, level)} − {self._title(column, reference)}"
            rows.append(
                Row(
                    label,
                    [_difference(found.get((column, level, reference, name)), view.scale(name)) for name in metrics],
                )
            )
        key = "Each is above its 95% interval, which is not adjusted for the number of comparisons."
        if metrics:
            yield Table(
                "",
                list(map(view.heading, metrics)),
                rows,
                caption=f"Differences between subgroups, for {view.lead}",
                key=key,
            )

    def other_metrics(self) -> list[Table]:
        others = [metric for metric in self.outcome_text.subgroup_metrics if metric != self.view.metric]
        return [table for metric in others for table in self.tables(metric)]

    def by_site(self) -> dict[str, list[Table]]:
        return {site: self.tables(self.view.metric, site) for site in self.view.showing}

    def draw(self) -> Iterator[Picture]:
        view, metric = self.view, self.view.heading()
        looks = [look for arm, look in view.looks.items() if arm in view.ranked[:_MOST_ARMS]]
        columns, cut = canvas.first_panels(list(self.levels), "subgroups.csv", "columns")
        height = (1 + max(len(self.levels[column]) for column in columns)) * max(7 * len(looks) + 8, 18)
        figure, grid = canvas.panels(
            list(map(view.schema.title, columns)), metric, legend=looks, height=height, left=0, gap=92, roomy=True
        )
        for column, axes in zip(columns, grid, strict=True):
            levels = self.levels[column]
            for place, look in enumerate(looks):
                shift = 0.7 * ((place + 0.5) / len(looks) - 0.5)
                whole = view.summary[look.name, MEAN, view.metric]
                each = [self.of(look.name, column, level, view.metric) for level in levels]
                for at, one in enumerate([Found(whole.mean, whole.low, whole.high, math.nan, ""), *each]):
                    axes.plot([one.low, one.high], [at + shift] * 2, ":" if one.doubtful else "-", color=look.colour)
                    axes.plot(one.mean, at + shift, markerfacecolor="white" if one.doubtful else None, **look.point)
            axes.axhline(0.5, color=GREY, linewidth=0.5)
            names = ["Everyone", *(self._title(column, level) for level in levels)]
            axes.set_yticks(range(len(names)), [canvas.fitted(name, 84) for name in names])
            axes.set_ylim(len(levels) + 0.5, -0.5)
            axes.locator_params(axis="x", nbins=5)
        ends = [end for axes in grid for end in axes.get_xlim()]
        for axes in grid:
            axes.set_xlim(min(ends), max(ends))
        cut += f" Only the best {_MOST_ARMS} arms are drawn." if len(view.arms) > len(looks) else ""
        caption = "The sites’ mean, with its 95% interval. A hollow mark with a dotted line rests on too few patients."
        yield canvas.finished(figure, "subgroups", f"{metric} by subgroup", caption + cut)


def _cell(found: Found, scale: Scale) -> Cell:
    note = sentence(found.note)
    if math.isnan(found.mean):
        return undefined(note)
    ends = scale.interval(found.low, found.high)
    return Cell(scale.score(found.mean), ends, note, "quiet" if found.doubtful else "")


def _difference(found: tuple[Any, ...] | None, scale: Scale) -> Cell:
    if found is None:
        return undefined("No site has a value in both levels.")
    difference, low, high, note = found
    ends = "" if math.isnan(low) else f"{scale.signed(low)} to {scale.signed(high)}"
    return Cell(scale.signed(difference), ends, sentence(note), "quiet" if note else "")
