"""The numbers through which an outcome enters an imputation model, beside the indicators of its strata."""

import numpy as np

from fedstudy.arrays import Floats, State
from fedstudy.data.records import Rows
from fedstudy.outcomes.amounts.amount_outcomes import AMOUNT, EXPOSURE, CountOutcome, NumberOutcome
from fedstudy.outcomes.outcome import Outcome
from fedstudy.outcomes.survival.survival_outcome import SurvivalOutcome
from fedstudy.preprocess.follow_up.baseline_hazard import Baseline

_PRIOR_EVENTS = 5  # a site with few events keeps close to the hazard of all sites


def cause_count(outcome: Outcome) -> int:
    """Returns how many of its amounts are cumulative hazards."""
    return outcome.outputs if isinstance(outcome, SurvivalOutcome) else 0


def amount_count(outcome: Outcome) -> int:
    return 3 if isinstance(outcome, CountOutcome) else cause_count(outcome) + isinstance(outcome, NumberOutcome)


def amounts(outcome: Outcome, state: State, rows: Rows) -> Floats:
    """Returns [row, amount] for one site's rows. They are standardised later."""
    if rows.values is None or not amount_count(outcome):
        return np.zeros((len(rows), amount_count(outcome)))
    if isinstance(outcome, SurvivalOutcome):
        # White and Royston (2009). The hazard is brought to the site's own level, as a stratified model's is.
        hazards = Baseline.of(state).over(rows.values)
        events = np.bincount(rows.labels, minlength=len(outcome.strata))[1:]
        return np.asarray(hazards * (events + _PRIOR_EVENTS) / (hazards.sum(axis=0) + _PRIOR_EVENTS))
    own = rows.values[:, AMOUNT]
    if isinstance(outcome, CountOutcome):
        # A level's log odds are linear in the count. A number's mean flattens out, as the logarithm does.
        return np.column_stack([own, np.log1p(own), np.log(rows.values[:, EXPOSURE])])
    return np.asarray((own - state["shift"])[:, None])


def outcome_words(outcome: Outcome) -> str:
    """Names the outcome's predictors, for a paper's methods."""
    if isinstance(outcome, SurvivalOutcome):
        events = "the event indicator" if outcome.outputs == 1 else "an indicator for each cause"
        return f"{events}, and the Nelson-Aalen cumulative hazard, both alone and weighted by a rough risk score"
    if isinstance(outcome, CountOutcome):
        return "the count and its logarithm" + ", the logarithm of the exposure" * bool(outcome.exposure)
    return "the outcome"
