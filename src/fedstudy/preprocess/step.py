"""[preprocess], and what every fitted step has in common."""

from typing import Annotated, Any, Literal, Protocol

from pydantic import Field, field_validator

from fedstudy.data.outliers import Detector
from fedstudy.data.records import Rows
from fedstudy.federation.wire import State
from fedstudy.settings import Settings


class Preprocess(Settings):
    impute: Literal["median", "mean", "declared", "none"] = "median"
    encode: Literal["onehot", "target", "ordinal"] = "onehot"
    scale: Literal["standard", "minmax", "declared", "none"] = "standard"
    smoothing: Annotated[float, Field(gt=0)] = 10.0  # rows' worth of the prior in each level's target code
    outliers: list[Detector] = []
    drop_correlated: Annotated[float, Field(gt=0, le=1)] | None = None

    @field_validator("outliers", mode="before")
    @classmethod
    def _none_one_or_several(cls, given: Any) -> Any:
        return [] if given is False else [given] if isinstance(given, str) else given


class FromSums(Protocol):
    """One pass over the training rows of one trial."""

    def summarise(self, state: State, rows: Rows) -> State:
        """At a site: arrays that can be added to other sites'."""

    def update(self, state: State, sums: State) -> State:
        """At the coordinator: the next state."""
