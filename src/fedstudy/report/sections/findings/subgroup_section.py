"""Results by subgroup, from subgroups.csv."""

import math
from functools import cached_property
from typing import NamedTuple

from fedstudy.report.table import Cell, Row, Table, undefined
from fedstudy.report.view import View, rows_of
from fedstudy.report.words import capital, count, metric_name, score
from fedstudy.results.tables.subgroup_table import FEW
from fedstudy.study.study import MEAN

_ALSO = ("auroc", "sensitivity", "specificity", "precision", "brier", "calibration_intercept")
_ARMS_ACROSS = 6


class Found(NamedTuple):
    mean: float
    low: float
    high: float
    n: float
    note: str

    @property
    def doubtful(self) -> bool:
        return FEW in self.note


class Subgroups:
    def __init__(self, view: View) -> None:
        self.view = view

    @cached_property
    def _found(self) -> dict[tuple[str, ...], Found]:
        rows = rows_of(self.view.tables.subgroups, "method", "site", "column", "level", "metric", *Found._fields)
        return {row[:5]: Found(*row[5:]) for row in rows}

    @cached_property
    def levels(self) -> dict[str, list[str]]:
        """By column."""
        levels: dict[str, list[str]] = {}
        for column, level in dict.fromkeys(key[2:4] for key in self._found):
            levels.setdefault(column, []).append(level)
        return levels

    def of(self, arm: str, column: str, level: str, metric: str, site: str = MEAN) -> Found:
        lacking = Found(math.nan, math.nan, math.nan, math.nan, "no test rows that this arm is scored on")
        return self._found.get((arm, site, column, level, metric), lacking)

    def tables(self, metric: str, site: str = MEAN) -> list[Table]:
        arms, rows = list(self.view.arms), []
        for column, levels in self.levels.items():
            rows.append(Row(column, []))
            for level in levels:
                sizes = [size for arm in arms if (size := self.of(arm, column, level, "accuracy", site).n) > 0]
                cells = [_cell(self.of(arm, column, level, metric, site)) for arm in arms]
                rows.append(Row(level, [Cell(count(max(sizes)) if sizes else ""), *cells], "inner"))
        table = Table("Level", ["Test records", *arms], rows, caption=capital(metric_name(metric)))
        return table.narrowed(_ARMS_ACROSS + 1)

    def other_metrics(self) -> list[Table]:
        return [table for metric in _ALSO if metric != self.view.metric for table in self.tables(metric)]

    def by_site(self) -> dict[str, list[Table]]:
        return {site: self.tables(self.view.metric, site) for site in self.view.showing}


def _cell(found: Found) -> Cell:
    note = f"{capital(found.note)}." if found.note else ""
    if math.isnan(found.mean):
        return undefined(note)
    interval = "" if math.isnan(found.low) else f"{score(found.low)} to {score(found.high)}"
    return Cell(score(found.mean), interval, note, "quiet" if found.doubtful else "")
