"""Whether one arm is better than another, at each site and overall."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fedstudy.arrays import Floats
from fedstudy.evaluation.comparison.intervals import ALPHA, Estimate
from fedstudy.outcomes.outcome import Outcome

# Below this many patients in the class that a metric rests on, no test can be trusted.
LEAST_FOR_VERDICT = 10
STILL_IMPROVING = "was still improving when its training stopped, so give it more rounds or trees"

Verdict = Literal["better", "worse", "equivalent", "unclear"]


@dataclass(frozen=True)
class Comparison:
    """A row of comparisons.csv. Its `difference` is the method's result less the reference's."""

    site: str
    method: str
    reference: str
    metric: str
    difference: float
    low: float
    high: float
    p: float
    p_adjusted: float
    test: str
    verdict: Verdict
    note: str
    margin: float  # in the metric's own units

    def reversed(self) -> "Comparison":
        opposite: dict[Verdict, Verdict] = {"better": "worse", "worse": "better"}
        return replace(
            self,
            method=self.reference,
            reference=self.method,
            difference=0 - self.difference,
            low=0 - self.high,
            high=0 - self.low,
            verdict=opposite.get(self.verdict, self.verdict),
        )


@dataclass(frozen=True)
class Contrast:
    site: str
    method: str
    reference: str
    difference: Estimate
    same_model: bool
    cut_short: frozenset[str] = frozenset()  # the arms that were still improving
    scale: float = 1  # what the margin is a share of
    unlike: bool = False  # whether the arms were scored on different patients

    @property
    def obstacle(self) -> str:
        """Says why there is nothing to test, or is empty."""
        if np.isnan(self.difference.mean):
            return "the metric has no value here"
        if self.unlike:
            return "one arm gives no risk at this horizon at some site, so the two are scored on different patients"
        if self.same_model:
            return "both arms use the same model here"
        if self.difference.basis < LEAST_FOR_VERDICT:
            return f"too few for a verdict: it rests on under {LEAST_FOR_VERDICT} patients"
        return ""


def judge(family: Sequence[Contrast], outcome: Outcome, metric: str, margin: float) -> list[Comparison]:
    """Gives each contrast its verdict, with Holm's adjustment over those that can be tested."""
    testable = [at for at, contrast in enumerate(family) if not contrast.obstacle]
    adjusted = np.full(len(family), np.nan)
    adjusted[testable] = _holm(np.array([family[at].difference.p for at in testable]))
    return [_judged(contrast, float(p), outcome, metric, margin) for contrast, p in zip(family, adjusted, strict=True)]


def _holm(p: Floats) -> Floats:
    """Holm's adjusted p-values. Importing statsmodels for this would add a tenth to a small study's time."""
    order, adjusted = np.argsort(p), np.empty(len(p))
    adjusted[order] = np.minimum(np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)), 1)
    return adjusted


def _judged(contrast: Contrast, p_adjusted: float, outcome: Outcome, metric: str, margin: float) -> Comparison:
    found, note, margin = contrast.difference, contrast.obstacle, margin * contrast.scale
    low, high = found.interval
    p = np.nan if note else found.p
    verdict: Verdict = "unclear"
    lowest, highest = outcome.metrics[metric].bounds
    low, high = np.clip([low, high], lowest - highest, highest - lowest).tolist()
    if contrast.same_model and not np.isnan(found.mean):
        low, high, p, p_adjusted, verdict = found.mean, found.mean, 1.0, 1.0, "equivalent"
    elif found.steady:
        # Arms that agree on 15 patients may well disagree on the 16th.
        low, high = found.mean + found.unseen_rate * contrast.scale * np.array([-1, 1])
    if not note and -margin <= low and high <= margin:
        verdict = "equivalent"
    elif not note and p_adjusted < ALPHA:
        verdict = "better" if found.mean * outcome.metrics[metric].direction > 0 else "worse"
        if (behind := contrast.reference if verdict == "better" else contrast.method) in contrast.cut_short:
            verdict, note = "unclear", f"{behind} {STILL_IMPROVING}"
    about = contrast.site, contrast.method, contrast.reference, metric
    return Comparison(*about, found.mean, low, high, p, p_adjusted, found.test, verdict, note, margin)
