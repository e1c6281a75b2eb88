"""The setting `training.augment`, which changes training images at random."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from fedstudy.data.modalities import Preset
from fedstudy.settings import Settings


class Augment(Settings):
    preset: Preset = "basic"
    probability: Annotated[float, Field(ge=0, le=1)] = 1.0  # of each step, for each image

    @model_validator(mode="before")
    @classmethod
    def _by_name_alone(cls, given: Any) -> Any:
        return {"preset": given} if isinstance(given, str) else given

    def describe(self) -> str:
        """Returns a sentence for a paper's methods, or nothing if no image is ever changed."""
        chance = f"each step with probability {self.probability:g}"
        return f"Training images were augmented with the preset “{self.preset}”, {chance}." if self.probability else ""
