"""The inputs of a model, for a batch of trials."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask, State, digest_of, first_rows
from fedstudy.cores import cached_property
from fedstudy.preprocess.images.pixels import Pixels


class Targets(NamedTuple):
    """What a network or trees learn of an outcome that is no class. A batch has the trial as one more, first axis.

    With no period, the loss is the squared error of an output. With any, it is the Poisson loss of a log relative rate.
    """

    observed: NDArray[np.float32]  # [row, output]: a standardised number, or a number of events
    period: NDArray[np.int32]  # [row, output]: when the events happened
    expected: NDArray[np.float32]  # [row, output, period]: the events that the null model expects

    @classmethod
    def of(cls, observed: NDArray[Any], period: NDArray[Any], expected: Floats) -> "Targets":
        """Converts them to the types and the layout that compiled code takes."""
        return cls(observed.astype(np.float32, "C"), period.astype(np.int32, "C"), expected.astype(np.float32, "C"))

    def pick(self, at: int | slice | Ints) -> "Targets":
        return Targets(self.observed[at], self.period[at], self.expected[at])


class Bags(Protocol):
    """One trial's records, for a model that looks at each of their images."""

    def of(self, row: int) -> NDArray[np.float32]:
        """Returns one record's inputs [image, input]."""

    def contents(self) -> NDArray[np.bytes_]:
        """Returns a key for each record, which changes whenever its images do."""


@dataclass(frozen=True)
class Inputs:
    """The training, validation or test rows of each trial, padded with zeros to the longest."""

    features: NDArray[np.float32]  # [trial, row, input]
    labels: Ints  # [trial, row]
    sizes: Ints  # [trial]
    pixels: list[Pixels] | None = None  # by trial, in place of any features
    patients: Ints | None = None  # [trial, row], rising with the row. Only training rows need them
    values: Floats | None = None  # [trial, row, value]: the rest of the outcome, such as a time
    targets: Targets | None = None  # made from the labels and values, for a network to train on
    bags: Sequence[Bags] | None = None  # by trial, where `features` hold only the mean of several images

    @property
    def present(self) -> Mask:
        """Marks the cells [trial, row] that are rows and not padding."""
        return np.arange(self.labels.shape[1]) < self.sizes[:, None]

    @cached_property
    def records(self) -> list[Ints]:
        """How many rows each patient has, by trial."""
        assert self.patients is not None
        return [
            np.diff(first_rows(own[:size]), append=size) for own, size in zip(self.patients, self.sizes, strict=True)
        ]

    @cached_property
    def digests(self) -> list[str]:
        """A digest of all that each trial's rows hold."""
        digests = []
        for trial, size in enumerate(self.sizes):
            rows: State = {"features": self.features[trial, :size], "labels": self.labels[trial, :size]}
            rows["records"] = self.records[trial]
            rows |= {} if self.values is None else {"values": self.values[trial, :size]}
            rows |= {"pixels": self.pixels[trial].contents()} if self.pixels else {}
            rows |= {"bags": self.bags[trial].contents()} if self.bags else {}
            digests.append(digest_of(rows))
        return digests


def padded_values(each: Sequence[Floats | None]) -> Floats | None:
    """Joins the trials' values of the outcome, if it has any."""
    trials = [values for values in each if values is not None]
    longest = max(map(len, trials), default=0)
    return np.stack([np.pad(values, [(0, longest - len(values)), (0, 0)]) for values in trials]) if trials else None
