"""[privacy] dp."""

from typing import Annotated

from pydantic import Field

from fedstudy.settings import Settings


class DifferentialPrivacy(Settings):
    """For each record, in each trained model."""

    epsilon: Annotated[float, Field(gt=0)] = 8.0
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    max_grad_norm: Annotated[float, Field(gt=0)] = 1.0
