"""Turns an outcome into targets for each row, on the scale of the null model.

Every loss is a sum over rows. So averaging across sites, exact histograms and clipping by patient hold for them all.

- Classes, ordered or not, need no targets beside their labels.
- A number has half the squared error of its standardised value.
- A count, and each cause of an event, has half the Poisson deviance. Its mean is exp(output) times the events that
  the null model expects of the row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, get_args

import numpy as np

from fedstudy.arrays import Floats, Ints, State, pick, stack
from fedstudy.data.records import Rows
from fedstudy.models.losses.periods import PERIODS, RISES, time_at_risk
from fedstudy.outcomes.amounts.amount_outcomes import AMOUNT, EXPOSURE, CountOutcome, NumberOutcome
from fedstudy.outcomes.outcome import Outcome, OutcomeKind
from fedstudy.outcomes.survival.survival_outcome import SurvivalOutcome
from fedstudy.preprocess.fitted import prior_shift, stretch_of
from fedstudy.preprocess.inputs import Inputs, Targets
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.step import Step
from fedstudy.preprocess.steps.null_model import null_model_steps
from fedstudy.problems import Problem

EVERY_OUTCOME: tuple[OutcomeKind, ...] = get_args(OutcomeKind)

# Beyond this many times one more than the observed events, the mean rises along its tangent, and so cannot overflow.
MOST_EXPECTED = 100.0
# These losses have no steepest slope. So plain gradient descent shortens a batch's gradient to this length.
STEEPEST = 5.0
# A record that is expected to have more events weighs as one with this many, so that no huge exposure rules a fit.
_HEAVIEST, _HEAVIEST_IF_CLIPPED = 10.0, 1.0


@dataclass(frozen=True)
class Loss:
    """The loss of classes, and the base of the others. `state` is one trial's fitted preprocessing."""

    pipeline: Pipeline

    of_classes: ClassVar[bool] = True
    title: ClassVar[str] = ""  # for a paper's methods. That of classes is set by [training]
    periods: ClassVar[int] = 0
    nothing_to_learn: ClassVar[str] = "holds one class only"

    def targets(self, state: State, labels: Ints, values: Floats | None, patients: Ints) -> Targets | None:
        return None

    @staticmethod
    def can_learn(counts: Sequence[int] | Ints) -> bool:
        """Whether rows with these counts by stratum show how patients differ."""
        return bool(np.count_nonzero(counts) > 1)

    def first_weights(self) -> State:
        """Returns the arrays that a network trains beside its layers."""
        return {}

    def own_steps(self) -> list[Step]:
        """Returns the steps behind the targets that a site fits anew before it continues another site's model.

        None of them changes what the model's outputs mean.
        """
        return []

    def dp_problems(self) -> Iterator[Problem]:
        """Yields what the study must declare, where no null model can be fitted from the rows."""
        yield from ()

    def of_batch(self, fitted: State, inputs: Inputs) -> Targets | None:
        """Returns the targets of every trial's rows, padded with zeros."""
        if inputs.values is None or inputs.patients is None:
            return None
        each, longest = [], inputs.labels.shape[1]
        for at, size in enumerate(inputs.sizes):
            rows = inputs.labels[at, :size], inputs.values[at, :size], inputs.patients[at, :size]
            parts = self.targets(pick(fitted, at), *rows) or ()
            each.append([np.pad(part, [(0, longest - size)] + [(0, 0)] * (part.ndim - 1)) for part in parts])
        return Targets(*map(np.stack, zip(*each, strict=True)))


class _OfAmounts(Loss):
    of_classes: ClassVar = False
    nothing_to_learn: ClassVar = "has no record"

    @staticmethod
    def can_learn(counts: Sequence[int] | Ints) -> bool:
        return any(counts)

    def dp_problems(self) -> Iterator[Problem]:
        if self.pipeline.schema.range is None:
            cause = "Under privacy.dp the outcome's scale cannot be found from the rows, and it has no range."
            yield Problem("data.range", cause, "Add range = [lowest, highest], from what is plausible, not the data.")


class SquaredError(_OfAmounts):
    title: ClassVar = "squared error of the standardised outcome"

    def targets(self, state: State, labels: Ints, values: Floats | None, patients: Ints) -> Targets:
        assert values is not None
        standardised = (values[:, [AMOUNT]] - prior_shift(state)) / stretch_of(state)
        return Targets.of(standardised, np.zeros(standardised.shape), np.zeros((*standardised.shape, 0)))


class CountLoss(_OfAmounts):
    title: ClassVar = "Poisson deviance"
    periods: ClassVar = 1

    def targets(self, state: State, labels: Ints, values: Floats | None, patients: Ints) -> Targets:
        assert values is not None
        expected = values[:, [EXPOSURE]] * np.exp(prior_shift(state))
        weights = 1 / np.maximum(expected / (_HEAVIEST_IF_CLIPPED if self.pipeline.private else _HEAVIEST), 1)
        return Targets.of(values[:, [AMOUNT]] * weights, np.zeros(expected.shape), (expected * weights)[..., None])

    def dp_problems(self) -> Iterator[Problem]:
        yield from super().dp_problems()
        if self.pipeline.schema.exposure:
            cause = "Under privacy.dp the overall rate cannot be found from the rows, and nothing declares its scale."
            remedy = "Remove this key. List the column in [data.columns] with a range, so that its effect is learnt."
            yield Problem("data.exposure", cause, remedy)


class HazardLoss(Loss):
    """The full likelihood of proportional hazards, which is a Poisson one over periods of follow-up."""

    of_classes: ClassVar = False
    title: ClassVar = f"full likelihood of proportional hazards, with a baseline learnt in up to {PERIODS} periods,"
    periods: ClassVar = PERIODS
    nothing_to_learn: ClassVar = "has no event"

    def targets(self, state: State, labels: Ints, values: Floats | None, patients: Ints) -> Targets:
        assert values is not None
        return time_at_risk(state, labels, values, patients)

    @staticmethod
    def can_learn(counts: Sequence[int] | Ints) -> bool:
        return any(counts[1:])

    def first_weights(self) -> State:
        return {RISES: np.zeros((self.pipeline.schema.outcome.outputs, PERIODS - 1), np.float32)}

    def own_steps(self) -> list[Step]:
        """Another site's grid may end before this site's follow-up does, or lack one of the causes."""
        return [] if self.pipeline.private else null_model_steps(self.pipeline.schema.outcome, self.pipeline.rules)

    def dp_problems(self) -> Iterator[Problem]:
        outcome = self.pipeline.schema.outcome
        if isinstance(outcome, SurvivalOutcome) and not (outcome.censor_at or outcome.horizons):
            cause = "Under privacy.dp the length of follow-up cannot be found from the rows, and none is declared."
            yield Problem("data.censor_at", cause, "Give the time at which follow-up ends, or evaluation.horizons.")


def loss_kind(outcome: Outcome) -> type[Loss]:
    kinds = {NumberOutcome: SquaredError, CountOutcome: CountLoss, SurvivalOutcome: HazardLoss}
    return next((loss for kind, loss in kinds.items() if isinstance(outcome, kind)), Loss)


def loss_of(pipeline: Pipeline) -> Loss:
    return loss_kind(pipeline.schema.outcome)(pipeline)


def fitted_anew(steps: Sequence[Step], fitted: State, trials: Sequence[Rows]) -> State:
    """Returns a batch's state with these steps fitted to one site's rows. Nothing leaves the site."""
    for step in steps:

        def total(asked: State, step: Step = step) -> State:
            sums = stack([step.summarise(pick(asked, at), rows) for at, rows in enumerate(trials)])
            return {name: array.astype(np.float64) for name, array in sums.items()}

        fitted = step.fit(fitted, total)
    return fitted
