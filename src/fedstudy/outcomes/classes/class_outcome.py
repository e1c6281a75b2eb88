"""A study that predicts which of several classes a record is in. Each class is a stratum."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from fedstudy.arrays import Floats, Ints, State
from fedstudy.outcomes.classes.curves import curves
from fedstudy.outcomes.counts import Counts
from fedstudy.outcomes.outcome import Outcome, OutcomeKind
from fedstudy.problems import listing


def _log_risks(logits: Floats) -> Floats:
    return np.asarray(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


class ClassOutcome(Outcome):
    kind: ClassVar[OutcomeKind] = "class"

    @property
    def width(self) -> int:
        return len(self.strata)

    @property
    def has_threshold(self) -> bool:
        return len(self.strata) == 2

    @property
    def outputs(self) -> int:
        """Two classes share one output, which is the log odds of the second."""
        return len(self.curves)

    @property
    def curves(self) -> range:
        """Each class has a curve against the rest. Of two, only the second does."""
        return range(self.has_threshold, len(self.strata))

    def describe(self) -> str:
        case = f" A case is a record of class {self.strata[1]}." * self.has_threshold
        return f"{self.label}, with the classes {listing(self.strata, most=20)}.{case}"

    def unknown_label(self, rows: str) -> tuple[str, str]:
        return (
            f"The label is not {listing(self.strata, last='or')} in {rows}.",
            f"Give its class under `map` in source.columns.{self.label}, or list it under `missing` or `classes`.",
        )

    def called(self, logits: Floats, bars: Floats) -> Ints:
        """Returns the class whose logit is highest above its bar. A risk that equals the threshold is a case."""
        if self.has_threshold:
            return np.asarray(logits[..., 1] - logits[..., 0] >= bars[..., 1] - bars[..., 0], dtype=np.int64)
        return np.asarray((logits - bars).argmax(axis=-1))

    def risks(self, logits: Floats) -> Floats:
        return np.exp(_log_risks(logits))

    def prediction(self, logits: Floats, bars: Floats) -> dict[str, NDArray[Any]]:
        risks = {f"p_{name}": own for name, own in zip(self.strata, self.risks(logits).T, strict=True)}
        return {"predicted": np.array(self.strata)[self.called(logits, bars)], **risks}

    def threshold(self, bars: Floats) -> Floats:
        return np.asarray(expit(np.diff(bars)[:, -1]))

    def curve_scores(self, logits: Floats) -> Floats:
        return np.array([logits[:, at] - np.logaddexp.reduce(np.delete(logits, at, 1), axis=1) for at in self.curves])

    def errors(self, logits: Floats, labels: Ints) -> tuple[Floats, Floats]:
        truth, logs = labels[:, None] == np.arange(len(self.strata)), _log_risks(logits)
        return ((np.exp(logs) - truth)[:, self.curves.start :] ** 2).sum(axis=1), -logs[truth]

    def errors_of_bins(self, counts: Counts) -> tuple[Floats, Floats]:
        others, own = counts.histograms
        # The log loss of a row of the other classes, and of one of the curve's own.
        high, low = np.logaddexp(0, counts.grid), np.logaddexp(0, -counts.grid)
        return (
            (others * np.exp(-2 * low) + own * np.exp(-2 * high)).sum(axis=(-2, -1)),
            (others * high * self.has_threshold + own * low).sum(axis=(-2, -1)),
        )

    def curve_sums(self, counts: Counts) -> State:
        return curves(counts)

    def why_undefined(self, metric: str, holds: Sequence[bool]) -> str:
        absent = [name for name, held in zip(self.strata, holds, strict=True) if not held]
        if len(absent) == len(self.strata):
            return "no test rows"
        if self.metrics[metric].rests_on == "flagged":
            return f"no test row is predicted {self.strata[-1]}"
        if absent:
            return f"no test row of class {', '.join(absent)}"
        if metric.startswith("calibration_"):
            return "the scores are constant or separate the classes, so no slope is finite"
        return "the metric is undefined on these test rows"
