"""Studies that predict a number or a count. All records are in one stratum."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln, xlogy

from fedstudy.arrays import Floats, Ints, State
from fedstudy.outcomes.amounts.amount_metrics import squares_about_mean
from fedstudy.outcomes.classes.curves import risk_groups
from fedstudy.outcomes.counts import Counts, Entries, Scored
from fedstudy.outcomes.outcome import Outcome, OutcomeKind

EVERYONE = ["all"]
AMOUNT, EXPOSURE = 0, 1  # the columns of a record's values; only a count has an exposure

_FENCE = 1.5  # how far an outcome may lie beyond the bulk of its cohort, in widths of that bulk
_MOST_LOG = 40.0  # of an expected count, so that a model that has diverged still has finite errors


@dataclass(frozen=True)
class AmountOutcome(Outcome):
    """Its one curve has the records' weights in its first histogram, and their outcomes in its second."""

    most_cells: ClassVar[int] = 20

    unit: str | None = None
    range: tuple[float, float] | None = None  # as the study declares it

    @property
    def outputs(self) -> int:
        return 1

    @property
    def curves(self) -> Sequence[int]:
        return [0]

    @property
    def curve_names(self) -> list[str]:
        return [self.label]

    def observed(self, labels: Ints, values: Floats | None) -> dict[str, NDArray[Any]]:
        assert values is not None
        return {"observed": values[:, AMOUNT]}

    def curve_scores(self, scored: Scored) -> Floats:
        return scored.logits.T

    def _entries(self, scored: Scored, totals: Sequence[Floats], weights: Floats) -> Entries:
        assert scored.values is not None
        both = np.array([weights, scored.values[:, AMOUNT]])[:, None]
        return Entries(scored.labels, totals, np.indices(both.shape)[0], both)

    def sizes(self, counts: Counts) -> Floats:
        return counts.histograms[0]

    def curve_sums(self, counts: Counts) -> State:
        (weights,), (observed,) = counts.histograms
        return {"risk_groups": risk_groups(weights, counts.grid[0], self.mean_of(counts.grid[0]), observed)[None]}

    def limited(self, values: Floats, cohort: Floats, least: int) -> Floats:
        """The bulk is the cohort less its `least` highest and lowest, or a tenth at each end if that is fewer."""
        ends = min(least - 1, len(cohort) // 10)
        low, high = np.sort(cohort[:, AMOUNT])[[ends, -1 - ends]] if len(cohort) else (0, 0)
        if low == high:
            return values
        # The limits are round numbers, so that they show nobody's value either.
        step, reach = 2 ** np.floor(np.log2(high - low)), _FENCE * (high - low)
        limits = step * np.floor((low - reach) / step), step * np.ceil((high + reach) / step)
        return np.column_stack([np.clip(values[:, AMOUNT], *limits), values[:, 1:]])

    def blurred(self, counts: Counts, cohort: Floats | None, least: int) -> Counts:
        """Two arms' cells can differ by one patient. So their sums are rounded to about two SDs of a single value."""
        assert cohort is not None
        spreads = self.limited(cohort, cohort, least).std(axis=0) if len(cohort) else np.zeros(2)
        steps = [2 ** np.rint(np.log2(2 * spread)) if spread else 0 for spread in spreads]
        return counts.in_steps([steps[EXPOSURE] if len(steps) > EXPOSURE else 0, steps[AMOUNT]])

    def _in_unit(self) -> str:
        return f", in {self.unit}" if self.unit else ""


@dataclass(frozen=True)
class NumberOutcome(AmountOutcome):
    """A record's one logit is its expected number."""

    kind: ClassVar[OutcomeKind] = "number"
    in_units: ClassVar[bool] = True

    centred: tuple[float, float] = (0, 1)

    def describe(self) -> str:
        return f"{self.label}, a number{self._in_unit()}."

    def prediction(
        self, logits: Floats, bars: Floats, risks: Floats | None = None, exposure: Floats | None = None
    ) -> dict[str, NDArray[Any]]:
        return {"predicted": logits[:, 0]}

    def mean_of(self, scores: Floats) -> Floats:
        return scores

    def variance_of(self, means: Floats) -> Floats:
        return np.ones_like(means)

    def dispersion(self, metrics: Mapping[str, float]) -> float:
        return metrics["rmse"] ** 2

    @property
    def totals(self) -> Sequence[str]:
        moments = "observed", "expected", "observed_squared", "expected_squared", "expected_times_error"
        return "squared_error", "absolute_error", *moments

    def entries(self, scored: Scored) -> Entries:
        assert scored.values is not None
        observed, expected = scored.values[:, AMOUNT], scored.logits[:, 0]
        errors = observed - expected
        totals = errors**2, np.abs(errors), observed, expected, observed**2, expected**2, expected * errors
        return self._entries(scored, totals, np.ones(len(errors)))

    @property
    def origin(self) -> tuple[float, float]:
        return self.centred

    def about(self, origin: tuple[float, float]) -> Self:
        return replace(self, centred=origin)

    def origin_of(self, counts: Counts) -> tuple[float, float]:
        whole = replace(counts, cells=counts.cells.sum(axis=0))
        records = max(float(whole.records), 1)
        centre, spread = whole.total("expected") / records, np.sqrt(squares_about_mean(whole, "expected") / records)
        return float(centre), float(spread or 1e-6 * abs(centre) or 1)

    def why_undefined(self, metric: str, holds: Sequence[bool], known: Floats | None = None) -> str:
        if not any(holds):
            return "no test rows"
        return "all test rows have the same number" if metric == "r2" else "the predictions are constant"

    def generated(self, rng: np.random.Generator) -> Scored:
        scored = super().generated(rng)
        return scored._replace(values=rng.normal(scored.logits))


@dataclass(frozen=True)
class CountOutcome(AmountOutcome):
    """A record's one logit is the log of its expected count for an exposure of 1."""

    kind: ClassVar[OutcomeKind] = "count"

    exposure: str | None = None  # the column; without one, every record's exposure is 1

    def describe(self) -> str:
        rate = f" Its rate is for each unit of {self.exposure}." if self.exposure else ""
        return f"{self.label}, a count{self._in_unit()}.{rate}"

    def prediction(
        self, logits: Floats, bars: Floats, risks: Floats | None = None, exposure: Floats | None = None
    ) -> dict[str, NDArray[Any]]:
        rate = self.mean_of(logits[:, 0])
        if not self.exposure:
            return {"expected": rate}
        return {"rate": rate} if exposure is None else {"rate": rate, "expected": rate * exposure}

    def observed(self, labels: Ints, values: Floats | None) -> dict[str, NDArray[Any]]:
        assert values is not None
        return super().observed(labels, values) | ({"exposure": values[:, EXPOSURE]} if self.exposure else {})

    def mean_of(self, scores: Floats) -> Floats:
        return np.exp(np.minimum(scores, _MOST_LOG))

    def variance_of(self, means: Floats) -> Floats:
        return means

    def dispersion(self, metrics: Mapping[str, float]) -> float:
        return metrics["deviance"]

    @property
    def totals(self) -> Sequence[str]:
        return "deviance", "absolute_error", "loss", "observed", "expected"

    def entries(self, scored: Scored) -> Entries:
        assert scored.values is not None
        observed, exposure = scored.values[:, AMOUNT], scored.values[:, EXPOSURE]
        logs = np.minimum(scored.logits[:, 0] + np.log(exposure), _MOST_LOG)
        expected = np.exp(logs)
        misfit = expected - observed * logs
        deviance = 2 * (misfit + xlogy(observed, observed) - observed)
        totals = deviance, np.abs(observed - expected), misfit + gammaln(observed + 1), observed, expected
        return self._entries(scored, totals, exposure)

    def why_undefined(self, metric: str, holds: Sequence[bool], known: Floats | None = None) -> str:
        if any(holds) and metric == "observed_expected":
            return "the model expects next to no count"
        cause = "the predictions are constant, or only the highest or lowest has a count, so no slope is finite"
        return cause if any(holds) else "no test rows"

    def generated(self, rng: np.random.Generator) -> Scored:
        scored = super().generated(rng)
        counts = rng.poisson(np.exp(scored.logits))
        return scored._replace(values=np.hstack([counts, np.ones(counts.shape)]))
