"""[data]: what the study means, in its own names. Every site sees this."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from fedstudy.arrays import Ints
from fedstudy.codes import Spelling, code, distinct_codes
from fedstudy.data.criteria import MAX_CRITERIA, Criterion, reason_of
from fedstudy.data.history_keys import OBSERVED, Omop
from fedstudy.data.imaging.slides.tiling import NO_TISSUE, Tiling
from fedstudy.data.modalities import MODALITIES, Kind, Modality
from fedstudy.data.outcome_keys import Dates, OutcomeKeys, Range, rising
from fedstudy.data.source import UNANSWERED
from fedstudy.outcomes.classes.class_metrics import METRICS
from fedstudy.settings import Settings

MAX_LEVELS = 1_000
MAX_COLUMNS = 30_000
BY_PATIENT = "patient"

Text = Annotated[str, Field(min_length=1)]


class Column(Settings):
    type: Literal["number", "category"]
    range: Annotated[Range | None, AfterValidator(rising)] = None
    unit: str | None = None
    levels: Annotated[list[Spelling], Field(max_length=MAX_LEVELS), AfterValidator(distinct_codes)] = []
    ordered: bool = False
    synonyms: list[Text] = []  # other names, for `harmonise` to look for
    label: Text | None = None  # what a reader sees in place of its name
    labels: dict[str, Text] = {}  # the same, by level

    @property
    def has_neighbours(self) -> bool:
        """Whether a level is most like those beside it, as in a grade or stage, even if no order is declared."""
        return self.ordered or all(re.search(r"\d|\b[IV]+[a-cA-C]?\b", level) for level in self.levels)

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if self.type == "number" and (self.levels or self.ordered):
            raise ValueError('A number has no levels or order. Remove them, or set type = "category".')
        if self.type == "category" and not self.levels:
            raise ValueError('A category needs its levels. List them, such as levels = ["no", "yes"].')
        if self.type == "category" and self.range:
            raise ValueError('A category has no range. Remove it, or set type = "number".')
        known = set(map(code, self.levels)) if self.labels else ()
        if unknown := [level for level in self.labels if code(level) not in known]:
            raise ValueError(f'`labels` has "{unknown[0]}", which is not one of the levels. Mend it, or remove it.')
        return self


class Schema(OutcomeKeys):
    kind: Kind = "table"
    patient: str | None = None
    split: str | None = None
    max_missing: Annotated[int, Field(ge=0)] | None = None
    required: list[str] = []  # a row that lacks one of these columns is left out
    drop_duplicates: bool = False
    outcome_label: Text | None = None  # what a reader sees in place of the label's name
    class_labels: dict[str, Text] = {}
    columns: Annotated[dict[str, Column], Field(max_length=MAX_COLUMNS)]
    include: Annotated[list[Criterion], Field(max_length=MAX_CRITERIA)] = []
    criteria_columns: Annotated[dict[str, Column], Field(max_length=MAX_CRITERIA)] = {}  # no model or table has them
    omop: Omop | None = None
    pool: Text | None = None  # BY_PATIENT, or a column. The images that share a value are one record
    slides: Tiling | None = None

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_its_kind(cls, given: Any) -> Any:
        modality = MODALITIES.get(str(given.get("kind"))) if isinstance(given, dict) else None
        return {**modality.data_defaults, **given} if modality else given

    @field_validator("patient")
    @classmethod
    def _is_answered(cls, patient: str | None) -> str | None:
        if patient == UNANSWERED:
            raise ValueError(
                "Patients seem to have several rows, which would be in both training and test. Add a column of "
                "their ids and name it here, or delete this line if each row is another patient."
            )
        return patient

    @field_validator("columns")
    @classmethod
    def _a_table_has_features(cls, columns: dict[str, Column], info: ValidationInfo) -> dict[str, Column]:
        if not columns and "kind" in info.data and MODALITIES[info.data["kind"]].columns_predict:
            raise ValueError('This has too few entries. List the features, such as age = { type = "number" }.')
        return columns

    def title(self, name: str, unit: bool = False) -> str:
        """Returns what a reader sees for a column or for the label, with the column's `unit` if that is asked for."""
        column = self.columns.get(name) or self.criteria_columns.get(name)
        text = (column.label if column else self.outcome_label if name == self.label else None) or name
        return f"{text} ({column.unit})" if unit and column and column.unit else text

    def level_title(self, name: str, level: str) -> str:
        """Returns what a reader sees for a column's level, or for one of the label's classes."""
        column = self.columns.get(name) or self.criteria_columns.get(name)
        labels = column.labels if column else self.class_labels
        return labels.get(level) or next((text for key, text in labels.items() if code(key) == code(level)), level)

    def only(self, columns: Sequence[str], kind: Kind) -> Self:
        """Returns the same outcome with only these columns, in this order, for a model of this kind of data."""
        changes: dict[str, Any] = {"columns": {name: self.columns[name] for name in columns}, "kind": kind}
        changes |= {} if MODALITIES[kind].image else dict.fromkeys(("pool", "slides"))
        judged = {one.column for one in self.include} - set(columns)
        changes["criteria_columns"] = {name: column for name, column in self.read_columns.items() if name in judged}
        return self.model_copy(update=changes | {"required": [name for name in self.required if name in columns]})

    @property
    def criteria(self) -> list[Criterion]:
        """The inclusion criteria in the order of the patient flow. A cohort from OMOP starts with one of its own."""
        if self.omop and self.omop.observation_periods:
            return [Criterion(column=OBSERVED, at_least=self.omop.observed), *self.include]
        return self.include

    @property
    def read_columns(self) -> dict[str, Column]:
        """The features, and then the columns that only the criteria read."""
        read = self.columns | self.criteria_columns
        if self.omop and self.omop.observation_periods:
            read.setdefault(OBSERVED, Column(type="number", unit="days"))
        return read

    @property
    def criteria_words(self) -> dict[str, str]:
        """Each criterion as a clause, by its name in the patient flow."""
        columns, words = self.read_columns, {}
        for at, one in enumerate(self.criteria):
            observed = self.omop and one.column == OBSERVED
            title = "observation before the index date" if observed else self.title(one.column)
            words[reason_of(at)] = one.words(title, columns[one.column].unit, partial(self.level_title, one.column))
        return words

    @property
    def modality(self) -> Modality:
        return MODALITIES[self.kind]

    @property
    def predictors(self) -> dict[str, Column]:
        """The columns that models are given. Any others only describe the patients."""
        return self.columns if self.modality.columns_predict else {}

    @property
    def pool_column(self) -> str | None:
        """The column that images are pooled by, unless that is the patient's id."""
        return None if not self.pool or code(self.pool) in (BY_PATIENT, code(self.patient or "")) else self.pool

    @property
    def has_ids(self) -> bool:
        """Whether the study itself says that patients have ids. A source's `patient_pattern` may give some anyway."""
        return bool(self.patient or (self.pool and not self.pool_column))

    @property
    def has_bags(self) -> bool:
        """Whether a record can hold several images."""
        return bool(self.modality.image and (self.pool or self.slides))

    @property
    def held(self) -> str:
        """Names what a record holds besides its columns, such as "picture" or "whole slides"."""
        return ("whole slide" if self.slides else self.modality.image) + "s" * bool(self.pool)

    def describe_records(self) -> str:
        """Returns sentences for a paper's methods on how images become records, if not one each."""
        texts = [self.slides.describe()] if self.slides else []
        if self.pool:
            whose = f"with one value of “{self.pool}”" if self.pool_column else "of one patient"
            texts.append(f"All {self.held} {whose} were pooled into one record, which had one prediction.")
        elif self.slides:
            texts.append("A slide’s tiles were pooled into one record, which had one prediction.")
        return " ".join(texts)

    @property
    def identifies_records(self) -> bool:
        """Whether two equal records must be copies, since they share a patient id or an image."""
        return bool(self.patient or self.modality.image)

    @property
    def exclusions(self) -> list[str]:
        """The reasons for which a site can leave out a record that meets the criteria."""
        asked = {"no_label": True, "incomplete": bool(self.required), "too_many_gaps": self.max_missing is not None}
        asked["duplicate"] = self.drop_duplicates
        own = [*self.modality.exclusions, *[NO_TISSUE] * bool(self.slides)]
        return [*(reason for reason, possible in asked.items() if possible), *own]

    @property
    def dates(self) -> list[str]:
        """The outcome's columns that hold dates."""
        named = self.outcome_columns.items() if isinstance(self.time, Dates) else ()
        return [name for key, name in named if key != "label"]

    @property
    def outcome_numbers(self) -> list[str]:
        """The outcome's columns that hold numbers."""
        others = [*self.dates, *[self.label] * bool(self.named_strata)]
        return [name for name in self.outcome_columns.values() if name not in others]

    @property
    def value_names(self) -> list[str]:
        """Names the first of a record's outcome values: those that describe a cohort."""
        time = f"{self.time.start} to {self.ends[0]}" if isinstance(self.time, Dates) else " or ".join(self.ends)
        return [time] if time else self.outcome_numbers

    @property
    def described(self) -> Self:
        """The same, with the outcome's values as more number columns, so that Table 1's rules hold for them too."""
        added = {name: Column(type="number") for name in self.value_names if name not in self.columns}
        return self.model_copy(update={"columns": self.columns | added}) if added else self

    @property
    def numbers(self) -> list[int]:
        """Positions of the number columns."""
        return self._derived("numbers", lambda: np.flatnonzero(np.diff(self.level_starts) == 0).tolist())

    @property
    def categories(self) -> list[int]:
        """Positions of the category columns."""
        return self._derived("categories", lambda: np.flatnonzero(np.diff(self.level_starts)).tolist())

    @property
    def level_starts(self) -> Ints:
        """Where each column's levels begin in one list of all levels. The last entry is their number."""
        return self._derived("level starts", self._level_starts)

    def _level_starts(self) -> Ints:
        starts = np.cumsum([0, *(len(column.levels) for column in self.columns.values())])
        starts.flags.writeable = False
        return starts


def directed_metrics(schema: Schema | None) -> list[str]:
    """Returns the metrics that can choose between models, or the usual outcome's if [data] is faulty."""
    return [name for name, metric in (schema.outcome.metrics if schema else METRICS).items() if metric.direction]
