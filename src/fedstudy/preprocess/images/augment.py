"""The settings that change training images at random: `training.augment`, and `preprocess.copies` for embeddings."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, model_validator

from fedstudy.data.modalities import Preset
from fedstudy.seeds import generator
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


class Copy(NamedTuple):
    """One augmented copy of every picture. It owes nothing to a study or a split, so it is embedded only once."""

    preset: Preset
    number: int  # among the copies by this preset

    def augmenting(self, digest: str) -> tuple[Augment, np.random.Generator]:
        """Returns the changes, and the draws for the picture with this digest."""
        return Augment(preset=self.preset), generator(0, "copy", *self, digest)
