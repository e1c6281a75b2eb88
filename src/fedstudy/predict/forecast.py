"""Turns a saved model's logits into the columns of a prediction, for each kind of outcome."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats
from fedstudy.models.predictor import Predictor, Threshold
from fedstudy.outcomes.outcome import Outcome
from fedstudy.outcomes.survival.survival_metrics import time_text
from fedstudy.outcomes.survival.survival_outcome import SurvivalOutcome
from fedstudy.problems import Problem, StudyError, listing

MOST_TIMES = 100
_KEY = "--time"


class Forecast:
    def __init__(self, outcome: Outcome, predictor: Predictor, threshold: Threshold, times: Sequence[float]) -> None:
        """`times` replace the study's horizons, if there are any. They are refused unless follow-up supports them."""
        self._outcome, self._predictor, self._bars = outcome, predictor, predictor.bars(threshold)[0]
        if not len(times):
            return
        if not isinstance(outcome, SurvivalOutcome):
            raise StudyError(Problem(_KEY, "This model does not predict the time to an event.", "Leave it out."))
        if len(times) > MOST_TIMES or not all(isinstance(time, Real) and 0 < time < math.inf for time in times):
            raise StudyError(Problem(_KEY, "These are not all times.", f"Give up to {MOST_TIMES} numbers above 0."))
        if late := self._lacking(times):
            raise StudyError(Problem(_KEY, self._unsupported(outcome, late), "Ask for another time."))
        self._outcome = replace(outcome, horizons=tuple(sorted(set(map(float, times)))))

    def _lacking(self, times: Sequence[float]) -> list[float]:
        supported = self._predictor.baseline.pick(0).supports(np.array(times, dtype=float))
        return [time for time, known in zip(times, supported, strict=True) if not known]

    def _unsupported(self, outcome: SurvivalOutcome, times: Sequence[float]) -> str:
        late = listing([time_text(time, outcome.unit) for time in times], last="or")
        baseline = self._predictor.baseline.pick(0)
        if np.isnan(baseline.hazards).any():
            known = [time_text(time, outcome.unit) for time in baseline.hazard_times[2::2]]
            return f"There is no risk by {late}: this model was given with risks by {listing(known)} only."
        end = time_text(baseline.end, outcome.unit)
        return f"There is no risk by {late}: the follow-up that this model was trained on supports none after {end}."

    def columns(self, logits: Floats, exposure: Floats | None = None) -> dict[str, NDArray[Any]]:
        """Returns the outcome's columns, and then the risks of any competing events."""
        outcome = self._outcome
        if not isinstance(outcome, SurvivalOutcome) or not outcome.horizons:
            return outcome.prediction(logits, self._bars, exposure=exposure)
        risks = self._predictor.incidence(logits[None], outcome.horizons)[0]
        competing = {
            f"risk_{time}_{cause}": risks[:, at, place]
            for place, cause in enumerate(outcome.strata[1:-1])
            for at, time in enumerate(outcome.curve_names)
        }
        return outcome.prediction(logits, self._bars, risks[..., -1]) | competing

    def notices(self) -> Iterator[str]:
        """Says why a whole column is empty, or absent."""
        if not isinstance(outcome := self._outcome, SurvivalOutcome):
            return
        if not outcome.horizons:
            yield f"The study set no horizon, so there are only relative hazards. For risks, give a time with {_KEY}."
        elif late := self._lacking(outcome.horizons):
            yield self._unsupported(outcome, late)
