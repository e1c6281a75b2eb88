"""The inputs of a model, for a batch of trials."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.preprocess.images.pixels import Pixels


@dataclass(frozen=True)
class Inputs:
    """The training, validation or test rows of each trial, padded with zeros to the longest."""

    features: NDArray[np.float32]  # [trial, row, input]
    labels: Ints  # [trial, row]
    sizes: Ints  # [trial]
    pixels: list[Pixels] | None = None  # by trial, in place of any features
    patients: Ints | None = None  # [trial, row], rising with the row. Only training rows need them
    values: Floats | None = None  # [trial, row, value]: the rest of the outcome, such as a time

    @property
    def present(self) -> Mask:
        """Marks the cells [trial, row] that are rows and not padding."""
        return np.arange(self.labels.shape[1]) < self.sizes[:, None]


def padded_values(each: Sequence[Floats | None]) -> Floats | None:
    """Joins the trials' values of the outcome, if it has any."""
    trials = [values for values in each if values is not None]
    longest = max(map(len, trials), default=0)
    return np.stack([np.pad(values, [(0, longest - len(values)), (0, 0)]) for values in trials]) if trials else None
