"""What the rest of fedstudy may know of the thing that a study predicts."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.outcomes.counts import Counts, Layout, Marks, Scored
from fedstudy.outcomes.metric import Metric

OutcomeKind = Literal["class", "survival", "number", "count", "ordinal"]


@dataclass(frozen=True)
class Outcome(Layout):
    """An outcome is read from a column, sorts records into strata, and turns a model's outputs into predictions.

    A record's `labels` entry is the position of its stratum. Splits keep the strata in proportion, and the disclosure
    rules hold each to `min_count` patients. Of two strata, the second holds the events. What else is known of a
    record's outcome, such as a time, is in its `values`.
    """

    kind: ClassVar[OutcomeKind]

    label: str  # the column that it is read from
    strata: list[str]
    metrics: Mapping[str, Metric]  # in the order of every array of metrics

    @property
    @abstractmethod
    def outputs(self) -> int:
        """How many numbers a model computes for each record."""

    @property
    def width(self) -> int:
        """How many logits a predictor gives each record."""
        return self.outputs

    @property
    def guarded(self) -> Mask:
        """Marks the strata whose patients a model's sums would show, if they were few."""
        return np.ones(len(self.strata), dtype=bool)

    def stand_ins(self, learnt: Mask) -> Ints:
        """Returns the stratum that each is trained as, if only those marked have enough patients. -1 leaves it out."""
        return np.where(learnt, np.arange(len(learnt)), -1)

    @property
    @abstractmethod
    def has_threshold(self) -> bool:
        """Whether a prediction is one risk, from which a threshold calls a record a case."""

    @abstractmethod
    def describe(self) -> str:
        """Says what is predicted, in sentences for the report."""

    @abstractmethod
    def unknown_label(self, rows: str) -> tuple[str, str]:
        """Returns the cause and the remedy to show when these rows name no stratum."""

    @abstractmethod
    def prediction(self, logits: Floats, bars: Floats) -> dict[str, NDArray[Any]]:
        """Returns the columns that `fedstudy predict` writes, from logits [row, stratum]. The first is `predicted`."""

    @abstractmethod
    def risks(self, logits: Floats) -> Floats:
        """Returns the probability of each stratum, in the shape of the logits."""

    @abstractmethod
    def threshold(self, bars: Floats) -> Floats:
        """Returns for each row of bars the risk from which a record is called a case."""

    @abstractmethod
    def curve_sums(self, counts: Counts) -> State:
        """Returns one trial's curves, as arrays that add up over trials."""

    @abstractmethod
    def why_undefined(self, metric: str, holds: Sequence[bool]) -> str:
        """Says why a metric has no value on test rows that hold only these strata."""

    def place_of(self, metric: str) -> int:
        return list(self.metrics).index(metric)

    def measure(self, counts: Counts) -> Floats:
        """Returns every metric, as [..., metric]."""
        return np.stack([metric.compute(counts) for metric in self.metrics.values()], axis=-1)

    def score(self, metric: str, scored: Scored) -> float:
        """Returns one metric of some scored rows."""
        return float(self.metrics[metric].compute(Marks.of(self, scored).count()))

    def patients_behind(self, metric: str, patients: int, by_stratum: Sequence[int], flagged: float) -> float:
        """Returns the number of test patients that limits how sure a metric can be."""
        rests_on = self.metrics[metric].rests_on
        if rests_on == "all":
            return patients
        if rests_on == "rarest" or len(by_stratum) > 2:
            return min((count for count in by_stratum if count), default=0)
        return flagged if rests_on == "flagged" else by_stratum[rests_on == "cases"]
