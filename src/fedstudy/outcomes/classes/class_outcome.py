"""A study that predicts which of several classes a record is in. Each class is a stratum."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.outcomes.classes.curves import curves
from fedstudy.outcomes.counts import Counts, Entries, Scored
from fedstudy.outcomes.outcome import Outcome, OutcomeKind
from fedstudy.problems import listing


def log_risks(logits: Floats) -> Floats:
    # The classes are few, and numpy is slow to reduce along a short axis.
    return np.asarray(logits - reduce(np.logaddexp, np.moveaxis(logits, -1, 0))[..., None])


class ClassOutcome(Outcome):
    kind: ClassVar[OutcomeKind] = "class"
    bootstraps: ClassVar[bool] = True
    trains_on_loss: ClassVar[bool] = True

    @property
    def width(self) -> int:
        return len(self.strata)

    @property
    def has_threshold(self) -> bool:
        return len(self.strata) == 2

    @property
    def outputs(self) -> int:
        """Two classes share one output, which is the log odds of the second."""
        return 1 if self.has_threshold else len(self.strata)

    @property
    def needed(self) -> Mask:
        return np.ones(len(self.strata), dtype=bool)

    @property
    def curves(self) -> range:
        """Each class has a curve against the rest. Of two, only the second does."""
        return range(self.has_threshold, len(self.strata))

    @property
    def curve_names(self) -> list[str]:
        return [self.strata[at] for at in self.curves]

    @property
    def totals(self) -> Sequence[str]:
        return "squared_error", "loss", *["expected"] * self.has_threshold

    @property
    def telling(self) -> Sequence[str]:
        return self.totals[:2]

    def describe(self) -> str:
        case = f" A case is a record of class {self.strata[1]}." * self.has_threshold
        return f"{self.label}, with the classes {listing(self.strata, most=20)}.{case}"

    def called(self, logits: Floats, bars: Floats) -> Ints:
        """Returns the class whose logit is highest above its bar. A risk that equals the threshold is a case."""
        if self.has_threshold:
            return np.asarray(logits[..., 1] - logits[..., 0] >= bars[..., 1] - bars[..., 0], dtype=np.int64)
        return np.asarray((logits - bars).argmax(axis=-1))

    def risks(self, logits: Floats) -> Floats:
        """Returns the probability of each class, in the shape of the logits."""
        return np.exp(log_risks(logits))

    def prediction(
        self, logits: Floats, bars: Floats, risks: Floats | None = None, exposure: Floats | None = None
    ) -> dict[str, NDArray[Any]]:
        each = {f"p_{name}": own for name, own in zip(self.strata, self.risks(logits).T, strict=True)}
        return {"predicted": np.array(self.strata)[self.called(logits, bars)], **each}

    def contrasts(self, logits: Floats) -> Floats:
        """Returns the log odds of two classes, or of more classes each logit less their mean."""
        if logits.shape[-1] > 2:
            return np.asarray(logits - logits.mean(axis=-1, keepdims=True))
        return np.asarray(logits[..., -1:] - logits[..., :-1].sum(axis=-1, keepdims=True))

    def threshold(self, bars: Floats) -> Floats:
        """Returns for each row of bars the risk from which a record is called a case."""
        return np.asarray(expit(np.diff(bars)[:, -1]))

    def curve_scores(self, scored: Scored) -> Floats:
        logits = scored.logits
        if self.has_threshold:
            return (logits[:, 1] - logits[:, 0])[None]
        return np.array([logits[:, at] - np.logaddexp.reduce(np.delete(logits, at, 1), axis=1) for at in self.curves])

    def entries(self, scored: Scored) -> Entries:
        truth, logs = scored.labels[:, None] == np.arange(len(self.strata)), log_risks(scored.logits)
        errors = [((np.exp(logs) - truth)[:, self.curves.start :] ** 2).sum(axis=1), -logs[truth]]
        errors += [np.exp(logs[:, 1])] * self.has_threshold
        sides = truth.T[None, self.curves.start :].astype(np.int64)
        return Entries(self.called(scored.logits, scored.bars), errors, sides, np.ones(sides.shape))

    def telling_of_bins(self, counts: Counts) -> Sequence[Floats]:
        others, own = counts.histograms
        # The log loss of a row of the other classes, and of one of the curve's own.
        high, low = np.logaddexp(0, counts.grid), np.logaddexp(0, -counts.grid)
        return (
            (others * np.exp(-2 * low) + own * np.exp(-2 * high)).sum(axis=(-2, -1)),
            (others * high * self.has_threshold + own * low).sum(axis=(-2, -1)),
        )

    def curve_sums(self, counts: Counts) -> State:
        return curves(counts)

    def why_undefined(self, metric: str, holds: Sequence[bool], known: Floats | None = None) -> str:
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
