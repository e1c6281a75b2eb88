"""[evaluation]."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from fedstudy.data.codes import Spelling
from fedstudy.data.splits import Splitting


class Evaluation(Splitting):
    test_sites: list[Spelling] = []
    final_fit: bool = False
    metric: str = "auroc"
    reference: Annotated[list[str], Field(min_length=1)] | None = None
    margin: Annotated[float, Field(ge=0)] = 0.02
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    classic_tests: bool = False

    @field_validator("reference", mode="before")
    @classmethod
    def _one_or_several(cls, reference: Any) -> Any:
        return [reference] if isinstance(reference, str) else reference
