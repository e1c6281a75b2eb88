"""[source]: where one site's data is and how it is spelt. It is never sent to anyone."""

import codecs
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from fedstudy.codes import Spelling, distinct_codes
from fedstudy.data.database_keys import Query, Url, Variable, sqlite_file
from fedstudy.data.history_keys import LongColumn
from fedstudy.data.imaging.slides.tiling import Resolution
from fedstudy.settings import Settings

UNANSWERED = "?"  # what a draft writes where it asks
DateOrder = Literal["ymd", "dmy", "mdy"]


class SourceColumn(Settings):
    """How a site spells one column. The keys apply in the order: missing, map and blank, multiply, cuts."""

    origin: str | None = Field(default=None, alias="from")
    missing: list[Spelling] = []
    map: dict[str, Spelling] = {}
    blank: Spelling | None = None  # what an empty cell means; "" for a gap
    multiply: float | None = None
    cuts: Annotated[list[float], Field(min_length=1)] | None = None
    absent: bool = False  # the site never recorded it

    @property
    def recoding(self) -> dict[str, str]:
        return self.map if self.blank is None else self.map | {"": self.blank}

    @field_validator("blank")
    @classmethod
    def _answered(cls, meaning: str | None) -> str | None:
        if meaning == UNANSWERED:
            raise ValueError(
                'This column has mostly "yes" or a blank, and only you know what a blank means. '
                'Replace "?" with the level that means no, or with "" if a blank means not recorded.'
            )
        return meaning

    @field_validator("map")
    @classmethod
    def _one_entry_a_code(cls, recoding: dict[str, str]) -> dict[str, str]:
        distinct_codes(list(recoding))
        return recoding

    @field_validator("multiply")
    @classmethod
    def _not_zero(cls, factor: float | None) -> float | None:
        if factor == 0:
            raise ValueError("Zero would erase the column. Give the factor to the study's unit.")
        return factor

    @field_validator("cuts")
    @classmethod
    def _rise(cls, cuts: list[float] | None) -> list[float] | None:
        if cuts and any(low >= high for low, high in pairwise(cuts)):
            raise ValueError("The cuts do not rise. List each once, lowest first.")
        return cuts


_AS_IT_IS = SourceColumn()


class Place(Settings):
    """Where one table is, and how it is written."""

    path: str | None = None
    url: Url | None = None
    query: Query | None = None
    password_from: Variable | None = None
    header: Annotated[list[str], Field(min_length=1)] | None = None
    missing: list[Spelling] = []
    sheet: str | Annotated[int, Field(ge=1)] | None = None
    encoding: str | None = None  # UTF-8 for text, and otherwise what the file says
    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    decimal: Literal[".", ","] | None = None
    date_order: DateOrder | None = None

    def lines(self) -> Iterator[str]:
        """Yields what is opened and what is asked of it, for an approval and for the audit log."""
        named = {"File": self.path, "Database": self.url, "Query": self.query}
        yield from (f"{what}: {text}" for what, text in named.items() if text)

    @field_validator("separator", mode="before")
    @classmethod
    def _tab_in_single_quotes(cls, separator: object) -> object:
        return "\t" if separator == "\\t" else separator

    @field_validator("separator")
    @classmethod
    def _can_separate(cls, separator: str | None) -> str | None:
        if separator and (not separator.isascii() or separator in '"\r\n\0'):
            raise ValueError('This cannot separate columns. Use one plain character, such as ";" or "\\t".')
        return separator

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str | None) -> str | None:
        try:
            codecs.lookup("utf-8" if encoding is None else encoding)
        except (LookupError, ValueError):
            raise ValueError('There is no such encoding. Try "utf-8", "cp1252" or "utf-16".') from None
        return encoding


class LongTable(Place):
    """A table with many dated rows for each patient, such as laboratory results."""

    patient: str | None = None
    date: str
    time: str | None = None
    value: str | None = None
    unit: str | None = None
    columns: Annotated[dict[str, LongColumn], Field(min_length=1)]


class Source(Place):
    omop: bool = False
    cdm_schema: str | None = None
    vocabulary_schema: str | None = None
    index_date: str | None = None
    tables: dict[str, LongTable] = {}
    exclude: Annotated[str, Field(min_length=1)] | None = None
    salt: Annotated[Spelling, Field(min_length=1)] | None = None
    columns: dict[str, SourceColumn] = {}
    patient_pattern: Annotated[str, Field(min_length=1)] | None = None
    skip_unreadable: bool = False
    microns_per_pixel: Resolution | None = None  # of the whole slides that do not say
    reader: Annotated[str, Field(min_length=1)] | None = None  # a plug-in's, which is loaded only to read the data
    options: dict[str, Any] = {}  # the reader's own keys

    def rule(self, name: str) -> SourceColumn:
        """Returns how the source spells one of the study's columns."""
        return self.columns.get(name, _AS_IT_IS)

    def origin(self, name: str) -> str:
        """Returns the source's own name for one of the study's columns."""
        return self.rule(name).origin or name

    @property
    def location(self) -> Path:
        """Names the source in messages: its path, or else what is read in place of one."""
        return Path(self.path or self.reader or ("The database" if self.url else "source"))

    @property
    def names_data(self) -> bool:
        return bool(self.path or self.reader or self.url or self.query)

    @property
    def has_sql(self) -> bool:
        return any(one.url or one.query for one in (self, *self.tables.values()))

    @property
    def joined(self) -> dict[str, str]:
        """The study's columns that come from long tables, each with the name of its table."""
        return {column: name for name, table in self.tables.items() for column in table.columns}

    def place_of(self, name: str) -> LongTable:
        """Returns a long table. A query with no database of its own is put to the source's."""
        table = self.tables[name]
        shared = {"url": self.url, "password_from": self.password_from} if table.query and not table.url else {}
        return table.model_copy(update=shared | {"missing": [*self.missing, *table.missing]})

    def files(self) -> list[Path]:
        """Returns the files whose change is a change of the data."""
        named = [name for one in (self, *self.tables.values()) for name in (one.path, sqlite_file(one.url))]
        inside = sorted(Path(self.path).rglob("*")) if self.omop and self.path else []
        return [*map(Path, filter(None, [*named, self.exclude])), *inside]

    def lines(self) -> Iterator[str]:
        yield from super().lines()
        if self.omop:
            schemas = {"its tables": self.cdm_schema, "its vocabulary": self.vocabulary_schema}
            where = "".join(f", with {what} in the schema {name}" for what, name in schemas.items() if name)
            yield f"It is read as an OMOP CDM{where}. The study gives only numbers, and no SQL."
        for name, table in self.tables.items():
            yield from (f"Long table {name}, {line[0].lower()}{line[1:]}" for line in self.place_of(name).lines())
            yield from (f"From {name}, {column}: {one.words(table.value)}." for column, one in table.columns.items())
        if self.tables:
            yield f'The index date is in "{self.index_date}".'

    @field_validator("patient_pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"This is no regular expression: {error.msg}. Write one such as '^P[0-9]+'.") from None
        return pattern
