"""The keys that make one column from a patient's history: in a site's long tables, or in the OMOP data model."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fedstudy.codes import Spelling, code
from fedstudy.problems import counted, listing
from fedstudy.settings import Settings

MAX_CONCEPTS = 10_000
OBSERVED = "days_observed"  # the column that says for how long a person had been observed on the index date
SEXES = {8532: ("f", "female"), 8507: ("m", "male")}  # by concept, the levels that can stand for it

Take = Literal["first", "last", "lowest", "highest", "any"]
Domain = Literal["condition", "drug", "procedure", "measurement", "observation", "device", "visit", "death"]
Days = Annotated[int, Field(ge=0, le=50_000)]
Factor = Annotated[float, Field(gt=0)]
Concepts = Annotated[list[Annotated[int, Field(ge=1, lt=2**31)]], Field(max_length=MAX_CONCEPTS)]
_OneOrMore = Annotated[
    list[Spelling], Field(min_length=1), BeforeValidator(lambda given: given if isinstance(given, list) else [given])
]


def window_words(look_back: int, same_day: bool) -> str:
    return f"in the {counted(look_back, 'day')} before the index date" + ", or on it" * same_day


def _unit_words(units: dict[str, float]) -> str:
    return listing([f'"{unit}" × {factor:.15g}' for unit, factor in units.items()], len(units))


class LongColumn(Settings):
    """One of the study's columns, from the rows of a long table that lie in a window before the index date."""

    take: Take
    look_back: Days
    same_day: bool = False
    where: dict[str, _OneOrMore] = {}
    units: dict[str, Factor] = {}
    ties: Literal["lowest", "highest"] | None = None

    def words(self, value: str | None) -> str:
        what = "whether there is any row" if self.take == "any" else f'the {self.take} "{value}"'
        tests = [f'"{name}" is {listing(codes, len(codes), last="or")}' for name, codes in self.where.items()]
        where = f" where {' and '.join(tests)}" * bool(tests)
        units = f", in the units {_unit_words(self.units)}" * bool(self.units)
        return f"{what}{where}, {window_words(self.look_back, self.same_day)}{units}"


class Event(Settings):
    """The records of one domain whose concept is in a set."""

    domain: Domain
    concepts: Concepts = []
    without: Concepts = []
    descendants: bool = True

    @model_validator(mode="after")
    def _has_concepts(self) -> Self:
        if self.domain == "death" and (self.concepts or self.without):
            raise ValueError("A death is of any cause. Remove the concepts.")
        if self.domain != "death" and not self.concepts:
            raise ValueError("This names no concept. List their ids, such as concepts = [192671].")
        return self

    def words(self) -> str:
        if not self.concepts:
            return self.domain
        named, without = (listing(ids, len(ids), last="or") for ids in (self.concepts, self.without))
        but = f" but not {without}" * bool(without)
        return f"{self.domain} of concept {named}{but}{' (with descendants)' * self.descendants}"


class OmopOutcome(Event):
    within: Annotated[int, Field(ge=1, le=50_000)]


class OmopColumn(Event):
    take: Take = "any"
    look_back: Days | None = None
    same_day: bool = False
    units: dict[Annotated[str, Field(pattern=r"^(0|[1-9][0-9]{0,9})$")], Factor] = {}

    @model_validator(mode="after")
    def _suits_its_domain(self) -> Self:
        if self.domain == "death":
            raise ValueError("A death cannot come before the index date. Use it as the outcome.")
        if self.take != "any" and self.domain not in ("measurement", "observation"):
            raise ValueError('Only a measurement or an observation has a value. Use take = "any".')
        if (self.take == "any") == bool(self.units):
            raise ValueError(
                "A value needs `units`, and nothing else has them. "
                "Give each unit's concept with its factor to the study's unit, such as units = { 8840 = 1 }."
            )
        return self


class Omop(Settings):
    """[data.omop]: the cohort, the outcome and the columns, in terms that every site's CDM shares."""

    index: Event
    look_back: Days = 365
    observed: Days | None = None
    observation_periods: bool = True
    outcome: OmopOutcome
    age: str | None = None
    sex: str | None = None
    columns: dict[str, OmopColumn] = {}

    @model_validator(mode="before")
    @classmethod
    def _observed_for_the_look_back(cls, given: Any) -> Any:
        """A patient who was not observed would seem to have had nothing."""
        if isinstance(given, dict) and given.get("observed") is None:
            return given | {"observed": given.get("look_back", cls.model_fields["look_back"].default)}
        return given

    @property
    def names(self) -> list[str]:
        """The study's columns that it makes."""
        return [*filter(None, (self.age, self.sex)), *self.columns]

    def look_back_of(self, column: OmopColumn) -> int:
        return self.look_back if column.look_back is None else column.look_back

    def sentences(self) -> Iterator[str]:
        """Yields the definition in words, for an approval and for the methods."""
        yield f"In the OMOP Common Data Model, the index date is that of a person’s first {self.index.words()}."
        end = "death or the end of observation" if self.observation_periods else "death, whatever was observed"
        days = f"from 1 to {counted(self.outcome.within, 'day')} later"
        yield f"The outcome is a {self.outcome.words()} {days}. Follow-up ends early at {end}."
        for name, column in self.columns.items():
            what = "whether there is any" if column.take == "any" else f"the value of the {column.take}"
            window = window_words(self.look_back_of(column), column.same_day)
            units = f", in the units {_unit_words(column.units)}" * bool(column.units)
            yield f"The column {name} is {what} {column.words()} {window}{units}."


def sex_levels(levels: list[str]) -> dict[int, str]:
    """Returns the level that stands for each concept of sex."""
    return {concept: level for concept, names in SEXES.items() for level in levels if code(level) in names}
