"""Which words go with which outcome."""

from fedstudy.outcomes.outcome import OutcomeKind
from fedstudy.report.wording.amount_text import CountText, NumberText
from fedstudy.report.wording.class_text import ClassText
from fedstudy.report.wording.ordinal_text import OrdinalText
from fedstudy.report.wording.outcome_text import OutcomeText
from fedstudy.report.wording.survival_text import SurvivalText

TEXTS: dict[OutcomeKind, type[OutcomeText]] = {
    "class": ClassText,
    "survival": SurvivalText,
    "number": NumberText,
    "count": CountText,
    "ordinal": OrdinalText,
}
