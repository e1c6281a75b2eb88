"""A table as the page shows it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

from fedstudy.report.words import DASH


class Cell(NamedTuple):
    text: str
    below: str = ""  # a second, smaller line
    note: str = ""  # becomes a footnote
    style: str = ""  # a CSS class


class Row(NamedTuple):
    label: str
    cells: list[Cell]  # none in a subheading
    style: str = ""


HIDDEN = Cell(
    "hidden",
    note="A site hides small counts, and any figure that would give away one of its own or of another site.",
    style="quiet",
)


def undefined(reason: str) -> Cell:
    return Cell(DASH, note=reason)


@dataclass(frozen=True)
class Table:
    corner: str
    columns: list[str]
    rows: list[Row]
    caption: str = field(default="", kw_only=True)

    @cached_property
    def footnotes(self) -> dict[str, int]:
        notes = dict.fromkeys(cell.note for row in self.rows for cell in row.cells if cell.note)
        return {note: number for number, note in enumerate(notes, 1)}

    def narrowed(self, most: int) -> list[Self]:
        """Cut into tables of at most `most` columns, so that each fits a sheet of paper."""
        tables = -(-len(self.columns) // most)
        width = -(-len(self.columns) // tables)
        return [
            replace(
                self,
                columns=self.columns[at : at + width],
                rows=[Row(row.label, row.cells[at : at + width], row.style) for row in self.rows],
            )
            for at in range(0, len(self.columns), width)
        ]
