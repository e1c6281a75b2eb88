"""The two sides of a match, a study's column and a file's, and the entry that is proposed for them."""

from dataclasses import dataclass, field
from typing import Any

from fedstudy.codes import code
from fedstudy.cores import cached_property
from fedstudy.data.records import Part
from fedstudy.data.schema import MAX_LEVELS, Column, Schema
from fedstudy.draft.column_types import Guess, Seen, count_levels, guess_column, is_numeric, with_labels
from fedstudy.draft.harmonise.bands import Band, read_band
from fedstudy.draft.harmonise.units import split_unit
from fedstudy.draft.names import words_of


@dataclass(frozen=True)
class Target:
    """A column that the study needs."""

    name: str
    role: str  # "feature", or the key of [data] that names it
    column: Column
    is_date: bool = False

    @property
    def names(self) -> list[str]:
        return [self.name, *self.column.synonyms]

    @cached_property
    def headings(self) -> set[str]:
        return {word for name in self.names for word in words_of(name).split()}

    @cached_property
    def bands(self) -> dict[str, Band]:
        """The levels that are numbers or ranges."""
        return {level: band for level in self.column.levels if (band := read_band(level, self.headings))}

    @property
    def is_banded(self) -> bool:
        """Whether a measurement could be cut into its levels."""
        return len(self.bands) == len(self.column.levels) > 1 and not all(each.is_point for each in self.bands.values())

    @cached_property
    def unit(self) -> str | None:
        in_levels = next((band.unit for band in self.bands.values() if band.unit), None)
        return self.column.unit or in_levels or split_unit(self.name, None)[1]


def targets_of(schema: Schema) -> list[Target]:
    label = Column(type="number", unit=schema.unit, range=schema.range)
    label = Column(type="category", levels=schema.named_strata) if schema.named_strata else label
    time = Column(type="number", unit=schema.unit)
    targets = [
        Target(name, role, {"label": label, "exposure": Column(type="number")}.get(role, time), name in schema.dates)
        for role, name in schema.outcome_columns.items()
        if name not in schema.columns
    ]
    if schema.patient:
        targets.append(Target(schema.patient, "patient", Column(type="number")))
    if schema.split:
        parts = Column(type="category", levels=[part.name.lower() for part in Part])
        targets.append(Target(schema.split, "split", parts))
    return targets + [Target(name, "feature", column) for name, column in schema.read_columns.items()]


@dataclass(frozen=True)
class Offered:
    """A column that the file has."""

    name: str
    seen: Seen  # with its codes, not their value labels

    @cached_property
    def guess(self) -> Guess:
        return guess_column(self.name, [Seen(with_labels(self.seen.cells), self.seen.decimal)])

    @cached_property
    def is_numeric(self) -> bool:
        return is_numeric([self.seen])

    @cached_property
    def counts(self) -> dict[str, int]:
        """The rows that have each value. It is empty if there are more values than a category could have."""
        return count_levels([self.seen], measured=False) if self.seen.filled.sum() <= 5 * MAX_LEVELS else {}

    def label(self, value: str) -> str | None:
        return self.seen.cells.labels.get(code(value))

    def may_show(self, value: str) -> bool:
        """Says whether the value is a code that patients share, and so no identifier or free text."""
        return bool(self.guess.levels) and (self.counts[value] >= 3 or len(self.label(value) or value) <= 2)


@dataclass
class Proposal:
    rule: dict[str, Any] = field(default_factory=dict)  # the entry's keys, but for `from`
    doubts: list[str] = field(default_factory=list)  # with any of these, a person has to decide
    notes: list[str] = field(default_factory=list)
    fits: bool = True  # whether the values could be the study's at all
    telling: bool = False  # they are the study's own levels, and few other columns would have them
