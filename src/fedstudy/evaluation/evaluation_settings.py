"""The settings of [evaluation] and [explain]."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedstudy.codes import Spelling
from fedstudy.data.cohort.splits import Splitting
from fedstudy.data.modalities import Explanation
from fedstudy.settings import Settings

LIME_SAMPLES = 1_000
MAX_HORIZONS = 10
BOOTSTRAPS = 100


class Explain(Settings):
    methods: list[Explanation] = []
    examples: Annotated[int, Field(ge=1, le=20)] = 1  # of each class
    samples: Annotated[int, Field(ge=50, le=100_000)] = LIME_SAMPLES


class Subgroup(Settings):
    column: str
    cuts: list[float] = []  # the upper ends of a number column's bands

    @model_validator(mode="before")
    @classmethod
    def _a_name_is_enough(cls, given: Any) -> Any:
        return {"column": given} if isinstance(given, str) else given

    @field_validator("cuts")
    @classmethod
    def _rise(cls, cuts: list[float]) -> list[float]:
        if cuts != sorted(set(cuts)):
            raise ValueError("The cuts do not rise. List each once, from the lowest to the highest.")
        return cuts


class Evaluation(Splitting):
    test_sites: list[Spelling] = []
    final_fit: bool = False
    metric: str = "auroc"  # a study that names none gets its outcome's first
    horizons: Annotated[list[Annotated[float, Field(gt=0)]], Field(max_length=MAX_HORIZONS)] = []
    more_metrics: list[str] = []  # from plug-ins, to be measured beside the built-in ones
    reference: Annotated[list[str], Field(min_length=1)] | None = None
    margin: Annotated[float, Field(ge=0)] = 0.02
    threshold: float | Literal["youden"] | None = None
    classic_tests: bool = False
    tell_sites_apart: bool = False  # a study of images that does not say gets true, unless it has privacy.dp
    subgroups: list[Subgroup] = []
    expected_r2: Annotated[float, Field(gt=0, lt=0.9)] | None = None  # for the sample size
    expected_auroc: Annotated[float, Field(gt=0.5, le=0.99)] | None = None
    bootstraps: Annotated[int, Field(ge=0, le=2_000)] | None = None  # for the correction for optimism

    @property
    def most_bootstraps(self) -> int:
        """How many resamples a correction for optimism may train on. It is only made where every row trains."""
        if self.bootstraps is not None:
            return self.bootstraps
        return BOOTSTRAPS * (not (self.test or self.validation or self.folds > 1 or self.leave_one_site_out))

    def on_every_row(self) -> Self:
        """Returns the settings of a study that trains nothing, and so tests every patient once."""
        return self.model_copy(
            update=dict(Splitting(test=1)) | {"final_fit": False, "test_sites": [], "bootstraps": None}
        )

    @field_validator("threshold", mode="before")
    @classmethod
    def _a_risk_or_a_rule(cls, given: Any) -> Any:
        if given in (None, "youden") or (isinstance(given, float) and 0 < given < 1):
            return given
        raise ValueError('This is neither a risk nor a rule. Give a number between 0 and 1, or "youden".')

    @field_validator("horizons", mode="before")
    @classmethod
    def _one_time_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, int | float) else given

    @field_validator("horizons")
    @classmethod
    def _in_order(cls, horizons: list[float]) -> list[float]:
        return sorted(set(horizons))

    @field_validator("more_metrics", "reference", "subgroups", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given
