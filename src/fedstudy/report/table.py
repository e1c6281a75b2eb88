"""A table as the page shows it, and two ways to read a result table."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import pandas as pd

from fedstudy.cores import cached_property
from fedstudy.methods.method import ALL
from fedstudy.report.words import DASH, count, site_name
from fedstudy.study.study import MEAN

ARMS_ACROSS = 6  # columns of results that fit a sheet of paper


class Cell(NamedTuple):
    text: str
    below: str = ""  # a second, smaller line
    note: str = ""  # becomes a footnote
    style: str = ""  # a CSS class


class Row(NamedTuple):
    label: str
    cells: list[Cell]  # a row with none is a subheading
    style: str = ""


def site_row(site: str, cells: list[Cell]) -> Row:
    return Row(site_name(site), cells, "total" if site in (MEAN, ALL) else "")


HIDDEN = Cell(
    "hidden",
    note="A site hides small counts, and any figure that would give away one of its own or of another site.",
    style="quiet",
)


def undefined(reason: str) -> Cell:
    return Cell(DASH, note=reason)


def count_cell(value: float, style: str = "") -> Cell:
    return HIDDEN if math.isnan(value) else Cell(count(value), style=style)


@dataclass(frozen=True)
class Table:
    corner: str
    columns: list[str]
    rows: list[Row]
    caption: str = field(default="", kw_only=True)
    key: str = field(default="", kw_only=True)  # how to read it

    @cached_property
    def footnotes(self) -> dict[str, int]:
        notes = dict.fromkeys(cell.note for row in self.rows for cell in row.cells if cell.note)
        return {note: number for number, note in enumerate(notes, 1)}

    def narrowed(self, most: int) -> list[Self]:
        """Cuts it into tables of at most `most` columns, so that each fits a sheet of paper."""
        tables = -(-len(self.columns) // most)
        width = -(-len(self.columns) // tables)
        return [self._part(slice(at, at + width)) for at in range(0, len(self.columns), width)]

    def split(self, most: int) -> tuple[Self, Self]:
        """Returns the first `most` rows and the rest. A subheading stays with its rows."""
        starts = (at for at, row in enumerate(self.rows[: most + 1]) if at and "inner" not in row.style)
        at = max(starts, default=most) if len(self.rows) > most else most
        return replace(self, rows=self.rows[:at]), replace(self, rows=self.rows[at:], caption="", key="")

    def _part(self, cut: slice) -> Self:
        return replace(self, columns=self.columns[cut], rows=[row._replace(cells=row.cells[cut]) for row in self.rows])


def rows_of(table: pd.DataFrame, *columns: str) -> list[tuple[Any, ...]]:
    return list(zip(*(table[name].tolist() for name in columns), strict=True))


def groups_of(table: pd.DataFrame, *columns: str) -> dict[tuple[Any, ...], pd.DataFrame]:
    return dict(iter(table.groupby(list(columns), sort=False)))
