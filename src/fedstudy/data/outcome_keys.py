"""The keys of [data] that say what is predicted, and the `Outcome` that follows from them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PrivateAttr, ValidationInfo, field_validator

from fedstudy.codes import Spelling, distinct
from fedstudy.outcomes.amounts.amount_metrics import COUNT_METRICS, NUMBER_METRICS
from fedstudy.outcomes.amounts.amount_outcomes import EVERYONE, CountOutcome, NumberOutcome
from fedstudy.outcomes.classes.class_metrics import METRICS, TWO_CLASS_METRICS
from fedstudy.outcomes.classes.class_outcome import ClassOutcome
from fedstudy.outcomes.classes.ordinal_outcome import ORDINAL_METRICS, OrdinalOutcome
from fedstudy.outcomes.metric import Metric
from fedstudy.outcomes.outcome import Outcome, OutcomeKind
from fedstudy.outcomes.survival.survival_metrics import survival_metrics
from fedstudy.outcomes.survival.survival_outcome import SurvivalOutcome
from fedstudy.problems import listing
from fedstudy.settings import Settings

MAX_CLASSES = 100

_USED_BY: dict[str, tuple[OutcomeKind, ...]] = {
    "classes": ("class", "survival", "ordinal"),
    "time": ("survival",),
    "entry": ("survival",),
    "censor_at": ("survival",),
    "exposure": ("count",),
    "unit": ("survival", "number", "count"),
    "range": ("number", "count"),
}
_REQUIRED = {
    "classes": "This key is required. List the values of the label, such as classes = [0, 1].",
    "time": 'This key is required. Name the column of follow-up times, or give { from = "DATE", to = "DATE" }.',
}

Classes = Annotated[list[Spelling], Field(min_length=2, max_length=MAX_CLASSES), AfterValidator(distinct)]
Columns = Annotated[list[str], Field(min_length=1, max_length=10)]  # a row's value is in the first that has one
Range = Annotated[list[float], Field(min_length=2, max_length=2)]


def rising(bounds: list[float] | None) -> list[float] | None:
    if bounds and bounds[0] >= bounds[1]:
        raise ValueError("The lower bound is not below the upper one. Write [lowest, highest].")
    return bounds


class Dates(Settings):
    """Columns of dates. The time is the number of days from the start to the end."""

    start: str = Field(alias="from")
    end: str | Columns = Field(alias="to")

    @property
    def ends(self) -> list[str]:
        """Follow-up ends on the date in the first of these columns that has one."""
        return [self.end] if isinstance(self.end, str) else self.end


class OutcomeKeys(Settings):
    outcome_kind: OutcomeKind = Field(default="class", alias="outcome")
    label: str
    classes: Classes | None = Field(default=None, validate_default=True)
    time: str | Columns | Dates | None = Field(default=None, validate_default=True)
    entry: str | None = None
    censor_at: Annotated[float, Field(gt=0)] | None = None
    exposure: str | None = None
    unit: str | None = None
    range: Annotated[Range | None, AfterValidator(rising)] = None

    _added: Mapping[str, Metric] = PrivateAttr(default_factory=dict)
    _horizons: tuple[float, ...] = ()

    @field_validator(*_USED_BY)
    @classmethod
    def _suits_the_outcome(cls, value: Any, info: ValidationInfo) -> Any:
        key, kind = str(info.field_name), info.data.get("outcome_kind")
        if kind in _USED_BY[key] and value is None and key in _REQUIRED:
            raise ValueError(_REQUIRED[key])
        if kind and kind not in _USED_BY[key] and value is not None:
            kinds = listing([f'"{one}"' for one in _USED_BY[key]], last="or")
            raise ValueError(f'This is not for outcome = "{kind}". Remove it, or set data.outcome to {kinds}.')
        return value

    @property
    def ends(self) -> list[str]:
        """The columns that say when follow-up ended."""
        time = self.time.ends if isinstance(self.time, Dates) else self.time
        return [time] if isinstance(time, str) else time or []

    @property
    def outcome_columns(self) -> dict[str, str]:
        """The columns that the outcome is read from, by their keys in [data]."""
        times, key = ({"time.from": self.time.start}, "time.to") if isinstance(self.time, Dates) else ({}, "time")
        times |= {f"{key}[{at + 1}]" if at else key: end for at, end in enumerate(self.ends)}
        named = {"label": self.label, **times, "entry": self.entry, "exposure": self.exposure}
        return {key: name for key, name in named.items() if name is not None}

    @property
    def named_strata(self) -> list[str]:
        """The values that the label can have, or none if it is a number."""
        return self.classes or []

    @property
    def outcome(self) -> Outcome:
        return self._derived("outcome", self._with_added)

    def _with_added(self) -> Outcome:
        outcome = self._built_in()
        return replace(outcome, metrics={**outcome.metrics, **self._added}) if self._added else outcome

    def _built_in(self) -> Outcome:
        label, strata = self.label, self.classes or EVERYONE
        bounds = (self.range[0], self.range[1]) if self.range else None
        match self.outcome_kind:
            case "class":
                return ClassOutcome(label, strata, TWO_CLASS_METRICS if len(strata) == 2 else METRICS)
            case "ordinal":
                return OrdinalOutcome(label, strata, ORDINAL_METRICS)
            case "number":
                return NumberOutcome(label, strata, NUMBER_METRICS, self.unit, bounds)
            case "count":
                return CountOutcome(label, strata, COUNT_METRICS, self.unit, bounds, self.exposure)
            case "survival":
                unit = "days" if isinstance(self.time, Dates) else self.unit
                late, metrics = self.entry is not None, survival_metrics(self._horizons, unit)
                return SurvivalOutcome(label, strata, metrics, unit, self._horizons, self.censor_at, late)

    def with_metrics(self, added: Mapping[str, Metric]) -> Self:
        """Returns the same settings, whose outcome is also measured by these metrics from plug-ins."""
        other = self.model_copy()
        other._added = {**self._added, **added}
        return other

    def with_horizons(self, horizons: Sequence[float]) -> Self:
        """Returns the same settings, whose outcome is predicted and measured at these times."""
        other = self.model_copy()
        other._horizons = tuple(horizons)
        return other
