"""A study that predicts which of several ordered classes a record is in."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
from scipy.special import expit

from fedstudy.arrays import Floats, Ints, Mask, ratio
from fedstudy.outcomes.classes.class_metrics import METRICS
from fedstudy.outcomes.classes.class_outcome import ClassOutcome, log_risks
from fedstudy.outcomes.concordance import C_INDEX, PAIR_TOTALS, Ranked, c_index, c_index_metric, pair_totals
from fedstudy.outcomes.counts import Counts, Entries, Scored
from fedstudy.outcomes.metric import Metric
from fedstudy.outcomes.outcome import OutcomeKind
from fedstudy.problems import listing

_BY_CUT = "for each cut between two classes, averaged over the cuts"

ORDINAL_METRICS: dict[str, Metric] = {
    C_INDEX: c_index_metric(
        "how often, of two patients in different classes, the higher has the higher expected class"
    ),
    "brier": Metric(
        "ranked Brier score",
        f"the mean squared error of the risk of lying above the cut, {_BY_CUT}: 0 is perfect",
        lambda counts: ratio(counts.squared_error, counts.records),
        "all",
        -1,
        needs_risks=True,
        overall="either",
    ),
    "loss": METRICS["loss"],
    "calibration_slope": replace(
        METRICS["calibration_slope"],
        meaning=f"the slope of a logistic regression of the outcome on the predicted log odds, {_BY_CUT}: 1 is ideal",
    ),
    "calibration_intercept": replace(
        METRICS["calibration_intercept"],
        meaning=f"the shift of the log odds that makes expected and observed numbers agree, {_BY_CUT}: 0 is ideal",
    ),
}


class OrdinalOutcome(ClassOutcome):
    """Each cut between two neighbouring classes has a curve, on which the classes above it are the cases."""

    kind: ClassVar[OutcomeKind] = "ordinal"
    bootstraps: ClassVar[bool] = False
    relates_rows: ClassVar[bool] = True
    linear_contrasts: ClassVar[bool] = False
    has_pairs: ClassVar[bool] = True

    def describe(self) -> str:
        return f"{self.label}, with the classes {listing(self.strata, most=20)} in rising order."

    def stand_ins(self, learnt: Mask) -> Ints:
        """A rare class joins its nearest common one, since leaving out the mildest or the worst would bias a fit."""
        places, common = np.arange(len(learnt)), np.flatnonzero(learnt)
        return common[np.abs(places[:, None] - common).argmin(axis=1)] if len(common) else super().stand_ins(learnt)

    @property
    def curves(self) -> range:
        return range(1, len(self.strata))

    @property
    def curve_names(self) -> list[str]:
        return [*(f"{name} or higher" for name in self.strata[1:-1]), self.strata[-1]]

    @property
    def totals(self) -> Sequence[str]:
        return *PAIR_TOTALS, "squared_error", "loss"

    @property
    def telling(self) -> Sequence[str]:
        return ("squared_error",)

    def curve_scores(self, scored: Scored) -> Floats:
        logits = scored.logits.T
        return np.asarray(np.logaddexp.accumulate(logits[::-1])[-2::-1] - np.logaddexp.accumulate(logits)[:-1])

    def contrasts(self, logits: Floats) -> Floats:
        """Returns the log odds of the highest class. Under proportional odds, that is the linear predictor."""
        return np.asarray(logits[..., -1:] - np.logaddexp.reduce(logits[..., :-1], axis=-1, keepdims=True))

    def ranked(self, scored: Scored) -> Ranked:
        """A higher class counts as an earlier event."""
        risks, rows = self.risks(scored.logits), len(scored.labels)
        # A matrix product could round equal rows differently, and so part a tie.
        expected = (risks * np.arange(len(self.strata))).sum(axis=1)
        times = (len(self.strata) - scored.labels).astype(np.float64)
        return Ranked(expected, times, np.full(rows, -1.0), np.ones(rows, bool))

    def entries(self, scored: Scored) -> Entries:
        above = (scored.labels >= np.array(self.curves)[:, None]).astype(np.int64)
        errors = ((expit(self.curve_scores(scored)) - above) ** 2).mean(axis=0)
        losses = -log_risks(scored.logits)[np.arange(len(errors)), scored.labels]
        totals = *pair_totals(self.ranked(scored)), errors, losses
        return Entries(self.called(scored.logits, scored.bars), totals, above[None], np.ones((1, *above.shape)))

    def telling_of_bins(self, counts: Counts) -> Sequence[Floats]:
        return [super().telling_of_bins(counts)[0] / len(self.curves)]

    def blurred(self, counts: Counts, cohort: Floats | None, least: int) -> Counts:
        """The loss could be solved for the risk of a patient who is alone in a class."""
        few = (counts.confusion.sum(axis=-1) < least).any()
        return counts.with_totals({"loss": np.rint(2 * counts.loss) / 2} if few else {})

    def score(self, metric: str, scored: Scored) -> float:
        return c_index(self.ranked(scored)) if metric == C_INDEX else super().score(metric, scored)

    def patients_ranked(self, by_stratum: Sequence[int]) -> int:
        return sum(by_stratum) - max(by_stratum)

    def patients_behind(self, metric: str, patients: int, by_stratum: Sequence[int], flagged: float) -> float:
        """The C-index rests on the patients outside the commonest class, and calibration on the rarer end."""
        if metric == C_INDEX:
            return self.patients_ranked(by_stratum)
        return patients if self.metrics[metric].rests_on == "all" else min(by_stratum[0], by_stratum[-1])

    def why_undefined(self, metric: str, holds: Sequence[bool], known: Floats | None = None) -> str:
        if metric == C_INDEX and any(holds):
            return "all test rows are of one class"
        # Each cut has rows on both sides as long as the two end classes have some.
        return super().why_undefined(metric, [holds[0], *[any(holds)] * (len(holds) - 2), holds[-1]])
