"""A study that predicts the time to an event."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from fedstudy.arrays import Floats, Ints, Mask, State, count_distinct
from fedstudy.cores import cached_property
from fedstudy.outcomes.classes.curves import curves
from fedstudy.outcomes.concordance import C_INDEX, PAIR_TOTALS, Ranked, c_index, pair_totals
from fedstudy.outcomes.counts import Counts, Entries, Scored
from fedstudy.outcomes.outcome import CASES, FOLLOWED, NON_CASES, Outcome, OutcomeKind
from fedstudy.outcomes.survival.censoring import ENTRY as ENTRY
from fedstudy.outcomes.survival.censoring import TIME as TIME
from fedstudy.outcomes.survival.censoring import Censoring, ended_by, followed_past
from fedstudy.outcomes.survival.survival_metrics import horizon_name, partial_losses, time_text
from fedstudy.problems import listing

FROM_THE_START = -1.0  # the entry of a record that did not enter late, so that it is at risk at time 0

_KNOWN = "followed", "non_cases", "cases"
_WEIGHTED = "squared_error", "observed", "expected"
_ENOUGH = 5  # rows that can be expected to outlast a horizon, for the rows to be weighted by their own censoring
_NEAREST = 1e-15  # that a risk comes to 0 or 1, so that its log odds are finite


@dataclass(frozen=True)
class SurvivalOutcome(Outcome):
    """The first stratum is censoring, the last is the event, and any between them compete with it.

    A model gives each cause, that is each stratum after the first, a log relative hazard.
    """

    kind: ClassVar[OutcomeKind] = "survival"
    relates_rows: ClassVar[bool] = True
    has_pairs: ClassVar[bool] = True

    unit: str | None = None
    horizons: tuple[float, ...] = ()
    censor_at: float | None = None
    enters_late: bool = False

    @property
    def outputs(self) -> int:
        return len(self.strata) - 1

    @property
    def guarded(self) -> Mask:
        """No sum is over the censored alone."""
        return np.arange(len(self.strata)) > 0

    def stand_ins(self, learnt: Mask) -> Ints:
        """A rare cause counts as censoring, which leaves the other causes' hazards as they are."""
        return np.where(learnt, np.arange(len(learnt)), 0)

    def describe(self) -> str:
        censored, *competing, event = self.strata
        said = [
            f"The time{f' in {self.unit}' * bool(self.unit)} until {self.label} is {event}.",
            f"A record with {censored} is censored.",
        ]
        said += [f"A record with {listing(competing, most=20, last='or')} had a competing event."] if competing else []
        said += ["A record is at risk only after its entry."] * self.enters_late
        said += [f"Follow-up ends at {time_text(self.censor_at, self.unit)}."] if self.censor_at else []
        return " ".join(said)

    def prediction(
        self, logits: Floats, bars: Floats, risks: Floats | None = None, exposure: Floats | None = None
    ) -> dict[str, NDArray[Any]]:
        risks = np.full((len(logits), len(self.horizons)), np.nan) if risks is None else risks
        by_time = {f"risk_{name}": own for name, own in zip(self.curve_names, risks.T, strict=True)}
        return {"relative_hazard": np.exp(logits[:, -1]), **by_time}

    def observed(self, labels: Ints, values: Floats | None) -> dict[str, NDArray[Any]]:
        assert values is not None
        times, entries = values.T
        late = {"entry": np.maximum(entries, 0)} if self.enters_late else {}
        return super().observed(labels, values) | {"time": times} | late

    @property
    def measured_at(self) -> tuple[float, ...]:
        return self.horizons

    @property
    def curves(self) -> range:
        """Each horizon has a curve. Without any, a blank one still lets the sites count their patients."""
        return range(max(len(self.horizons), 1))

    @property
    def curve_names(self) -> list[str]:
        return list(map(horizon_name, self.horizons))

    @cached_property
    def totals(self) -> Sequence[str]:
        return *PAIR_TOTALS, "loss", *self._named(*_KNOWN, *_WEIGHTED)

    @property
    def telling(self) -> Sequence[str]:
        return self._named("squared_error", "observed")

    def _named(self, *totals: str) -> list[str]:
        return [f"{total}_{name}" for name in self.curve_names for total in totals]

    def _risks(self, scored: Scored) -> Floats:
        """Returns the risks as [curve, row]."""
        if scored.risks is None or not self.horizons:
            return np.full((len(self.curves), len(scored.labels)), np.nan)
        return scored.risks.T

    def curve_scores(self, scored: Scored) -> Floats:
        return np.asarray(logit(np.clip(np.nan_to_num(self._risks(scored), nan=0.5), _NEAREST, 1 - _NEAREST)))

    def ranked(self, scored: Scored) -> Ranked:
        """Competing events count as censored."""
        assert scored.values is not None
        values, events = scored.values, scored.labels == len(self.strata) - 1
        return Ranked(scored.logits[:, -1], values[:, TIME], values[:, ENTRY], events)

    def entries(self, scored: Scored) -> Entries:
        labels, values, shape = scored.labels, scored.values, (1, len(self.curves), len(scored.labels))
        assert values is not None
        losses = [partial_losses(logs, labels == cause, values) for cause, logs in enumerate(scored.logits.T, 1)]
        totals, sides, weights = [*pair_totals(self.ranked(scored)), np.sum(losses, axis=0)], *np.zeros((2, *shape))
        for at, (horizon, risks) in enumerate(zip(self.horizons, self._risks(scored), strict=False)):
            drawn_from = self._cohort(scored, horizon)
            censoring = None if np.isnan(risks).any() else Censoring.of(*drawn_from or (labels, values), horizon)
            if censoring is None:
                totals += list(np.zeros((len(_KNOWN) + len(_WEIGHTED), len(labels))))
                continue
            cases, own = self._cases(labels, values, horizon), censoring.weights(labels, values)
            weighted = own * np.array([(cases - risks) ** 2, cases, risks])
            errors, observed, expected = weighted if drawn_from else censoring.with_own_luck(labels, values, weighted)
            # Those who enter late are survivors, so only with weights do they stand for everyone.
            expected = expected if self.enters_late else risks
            totals += [np.ones(len(labels)), (own > 0) & ~cases, cases, errors, observed, expected]
            sides[0, at], weights[0, at] = cases, own
        return Entries(labels, totals, sides.astype(np.int64), weights)

    def _cases(self, labels: Ints, values: Floats, horizon: float) -> Mask:
        return np.asarray((labels == len(self.strata) - 1) & (values[:, TIME] <= horizon))

    def _cohort(self, scored: Scored, horizon: float) -> tuple[Ints, Floats] | None:
        """Returns the whole cohort, if so few rows are scored that chance may leave none of them to be followed.

        Leaving out such draws would leave too few events in a total over small sites.
        """
        if scored.cohort is None:
            return None
        share = np.mean(scored.cohort[1][:, TIME] >= horizon)
        return scored.cohort if share * len(scored.labels) < _ENOUGH else None

    def telling_of_bins(self, counts: Counts) -> Sequence[Floats]:
        others, own = counts.histograms
        errors = (others * expit(counts.grid) ** 2 + own * expit(-counts.grid) ** 2).sum(axis=-1)
        return [part[..., at] for at in range(len(self.horizons)) for part in (errors, own.sum(axis=-1))]

    def blurred(self, counts: Counts, cohort: Floats | None, least: int) -> Counts:
        """A weight's digits would tell which site a patient is at. The loss of a lone event is nearly its score."""
        few = (counts.confusion.sum(axis=-1)[1:] < least).any()
        return counts.with_totals({"loss": np.rint(2 * counts.loss) / 2} if few else {}).in_steps([0.25, 0.25])

    def known(self, counts: Counts) -> Floats:
        return np.array([counts.total(name) for name in self._named(*_KNOWN)]).reshape(-1, len(_KNOWN))

    def shows_few(self, labels: Ints, values: Floats | None, patients: Ints, least: int) -> bool:
        """At each horizon, the patients whose state is known are cases or non-cases."""
        assert values is not None

        def few(horizon: float) -> bool:
            cases, past = self._cases(labels, values, horizon), followed_past(labels, values, horizon, False)
            past = past if past.any() else followed_past(labels, values, horizon, True)
            sides = cases, (past | ended_by(labels, values, horizon)) & ~cases
            return any(0 < count_distinct(patients[side]) < least for side in sides)

        return any(map(few, self.horizons))

    def curve_sums(self, counts: Counts) -> State:
        return curves(counts) if self.horizons else {}

    def score(self, metric: str, scored: Scored) -> float:
        return c_index(self.ranked(scored)) if metric == C_INDEX else super().score(metric, scored)

    def patients_ranked(self, by_stratum: Sequence[int]) -> int:
        return by_stratum[-1]

    def patients_behind(self, metric: str, patients: int, by_stratum: Sequence[int], flagged: float) -> float:
        return patients if self.metrics[metric].rests_on == "all" else by_stratum[-1]

    def why_undefined(self, metric: str, holds: Sequence[bool], known: Floats | None = None) -> str:
        horizon = self.metrics[metric].horizon
        if not any(holds):
            return "no test rows"
        if horizon is None or known is None:
            return "nobody tested is followed beyond an event" if holds[-1] else "no test row has the event"
        when, own = time_text(horizon, self.unit), known[self.horizons.index(horizon)]
        if not own[FOLLOWED]:
            return f"the follow-up of the test rows, or the model’s baseline, does not reach {when}"
        if metric.startswith("observed_expected"):
            return f"the model expects next to no event by {when}"
        if not own[CASES]:
            return f"no test row has the event by {when}"
        if not own[NON_CASES]:
            return f"every test row that is followed has the event by {when}"
        return "the risks are constant or separate the events from the rest"

    def generated(self, rng: np.random.Generator) -> Scored:
        scored = super().generated(rng)
        rows, reach = len(scored.labels), 2 * max(self.horizons, default=1)
        values = np.column_stack([reach * rng.random(rows) ** 2, np.full(rows, FROM_THE_START)])
        return scored._replace(values=values, risks=np.tile(expit(scored.logits[:, -1:]), len(self.horizons)))
