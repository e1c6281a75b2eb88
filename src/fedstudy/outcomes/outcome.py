"""What the rest of fedstudy may know of the thing that a study predicts."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.outcomes.concordance import Ranked
from fedstudy.outcomes.counts import Counts, Layout, Scored
from fedstudy.outcomes.counts import OutcomeKind as OutcomeKind
from fedstudy.outcomes.marks import Marks
from fedstudy.outcomes.metric import Metric
from fedstudy.problems import listing

# The columns of `Outcome.known`.
FOLLOWED, NON_CASES, CASES = range(3)
_CELLS_AT_ONCE = 100_000  # more would not stay in the processor's cache


@dataclass(frozen=True)
class Outcome(Layout):
    """An outcome is read from a column, sorts records into strata, and turns a model's outputs into predictions.

    A record's `labels` entry is the position of its stratum. Splits keep the strata in proportion, and the disclosure
    rules hold each to `min_count` patients. Of two strata, the second holds the events. What else is known of a
    record's outcome, such as a time, is in its `values`.
    """

    # Whether a fixed test set is resampled. If not, influence is used, since resamples of a sum would show an outlier.
    bootstraps: ClassVar[bool] = False
    trains_on_loss: ClassVar[bool] = False  # whether a network's training curve is on the scale of the metric `loss`
    linear_contrasts: ClassVar[bool] = True  # whether `contrasts` is linear in the logits
    has_pairs: ClassVar[bool] = False  # whether it has a `c_index`, which compares the rows that `ranked` gives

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

    @property
    def needed(self) -> Mask:
        """Marks the strata without which a metric may have a value, but no longer means the same."""
        return np.zeros(len(self.strata), dtype=bool)

    def stand_ins(self, learnt: Mask) -> Ints:
        """Returns the stratum that each is trained as, if only those marked have enough patients. -1 leaves it out."""
        return np.where(learnt, np.arange(len(learnt)), -1)

    @property
    def has_threshold(self) -> bool:
        """Whether a prediction is one risk, from which a threshold calls a record a case."""
        return False

    @property
    @abstractmethod
    def curve_names(self) -> list[str]:
        """What each curve is about, as curves.csv has it."""

    @abstractmethod
    def describe(self) -> str:
        """Says what is predicted, in sentences for the report."""

    def unknown_label(self, rows: str) -> tuple[str, str]:
        """Returns the cause and the remedy to show when these rows name no stratum."""
        return (
            f"The label is not {listing(self.strata, last='or')} in {rows}.",
            f"Give its class under `map` in source.columns.{self.label}, or list it under `missing` or `classes`.",
        )

    @abstractmethod
    def prediction(
        self, logits: Floats, bars: Floats, risks: Floats | None = None, exposure: Floats | None = None
    ) -> dict[str, NDArray[Any]]:
        """Returns the columns that `fedstudy predict` writes, from logits [row, logit] and `risks` [row, horizon]."""

    def observed(self, labels: Ints, values: Floats | None) -> dict[str, NDArray[Any]]:
        """Returns the columns that say what happened to these records, to stand beside their predictions."""
        return {"observed": np.array(self.strata)[labels]}

    def contrasts(self, logits: Floats) -> Floats:
        """Returns what SHAP values explain, as [..., contrast]."""
        return logits[..., -1:]

    def called(self, logits: Floats, bars: Floats) -> Ints:
        raise TypeError("Only a class can be called")

    def risks(self, logits: Floats) -> Floats:
        raise TypeError("Only a class has a risk that follows from the logits")

    def threshold(self, bars: Floats) -> Floats:
        raise TypeError("Only a class has a threshold")

    @abstractmethod
    def curve_sums(self, counts: Counts) -> State:
        """Returns one trial's curves, as arrays that add up over trials."""

    def mean_of(self, scores: Floats) -> Floats:
        """Returns what a curve's scores predict. By default they are log odds."""
        return np.asarray(expit(scores))

    def variance_of(self, means: Floats) -> Floats:
        """Returns the variance of a record with this mean, but for the `dispersion`. It is the slope of `mean_of`."""
        return means * (1 - means)

    def dispersion(self, metrics: Mapping[str, float]) -> float:
        return 1

    @abstractmethod
    def why_undefined(self, metric: str, holds: Sequence[bool], known: Floats | None = None) -> str:
        """Says why a metric has no value on test rows that hold only these strata, and of which so much is `known`."""

    @property
    def measured_at(self) -> tuple[float, ...]:
        """The horizons of its metrics."""
        return ()

    def known(self, counts: Counts) -> Floats:
        """Counts the records behind the metrics at each horizon, as [horizon, (FOLLOWED, NON_CASES, CASES)]."""
        return np.zeros((0, 3))

    def shows_few(self, labels: Ints, values: Floats | None, patients: Ints, least: int) -> bool:
        """Whether some figure of these rows would rest on under `least` patients, though no stratum is so small."""
        return False

    def ranked(self, scored: Scored) -> Ranked:
        """Returns the rows as the C-index compares them, if the outcome `has_pairs`."""
        raise NotImplementedError

    def limited(self, values: Floats, cohort: Floats, least: int) -> Floats:
        """Pulls in values that lie so far from the rest of their `cohort` that any sum would show them."""
        return values

    def about(self, origin: tuple[float, float]) -> Self:
        """Returns the outcome with another `origin`, if its scores are `in_units`."""
        return self

    def origin_of(self, counts: Counts) -> tuple[float, float]:
        """Returns the `origin` that suits the scores behind these totals."""
        return self.origin

    def generated(self, rng: np.random.Generator) -> Scored:
        labels = np.arange(100 * len(self.strata)) % len(self.strata)
        logits = rng.normal(size=(len(labels), self.width)) + np.eye(len(self.strata))[labels, -self.width :]
        return Scored(logits, labels, np.zeros(self.width))

    def place_of(self, metric: str) -> int:
        return list(self.metrics).index(metric)

    def measure(self, counts: Counts) -> Floats:
        """Returns every metric, as [..., metric]."""
        return np.stack([metric.of(counts) for metric in self.metrics.values()], axis=-1)

    def measure_each(self, each: Sequence[Counts]) -> Floats:
        """Returns every metric of groups that have their own bins, as [group, metric]."""
        step = max(_CELLS_AT_ONCE // max(one.cells.size for one in each), 1)
        return np.vstack([self.measure(Counts.stack(each[at : at + step])) for at in range(0, len(each), step)])

    def score(self, metric: str, scored: Scored) -> float:
        """Returns one metric of some scored rows."""
        return float(self.metrics[metric].compute(Marks.of(self, scored).count()))

    def patients_ranked(self, by_stratum: Sequence[int]) -> int:
        """Returns the number of patients that limits how sure a measure of their ranking can be."""
        return min(by_stratum)

    def patients_behind(self, metric: str, patients: int, by_stratum: Sequence[int], flagged: float) -> float:
        """Returns the number of test patients that limits how sure a metric can be."""
        rests_on = self.metrics[metric].rests_on
        if rests_on == "all":
            return patients
        if rests_on == "rarest" or len(by_stratum) > 2:
            return min((count for count in by_stratum if count), default=0)
        return flagged if rests_on == "flagged" else by_stratum[rests_on == "cases"]
