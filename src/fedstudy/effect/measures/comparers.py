"""Which comparison each kind of outcome gets."""

from fedstudy.effect.measures.comparison import Comparer
from fedstudy.effect.measures.weighted_means import ClassComparer, CountComparer, NumberComparer, OrderComparer
from fedstudy.effect.measures.weighted_survival import SurvivalComparer
from fedstudy.federation.limits import Rules
from fedstudy.outcomes.outcome import Outcome, OutcomeKind

_COMPARERS: dict[OutcomeKind, type[Comparer]] = {
    "class": ClassComparer,
    "ordinal": OrderComparer,
    "number": NumberComparer,
    "count": CountComparer,
    "survival": SurvivalComparer,
}


def comparer_of(outcome: Outcome, rules: Rules) -> Comparer:
    return _COMPARERS[outcome.kind](outcome, rules)
