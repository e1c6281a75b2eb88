"""The report's words for a number, and for a count."""

import math
from typing import ClassVar

from markupsafe import Markup

from fedstudy.outcomes.amounts.amount_outcomes import AmountOutcome, CountOutcome
from fedstudy.outcomes.outcome import Outcome
from fedstudy.problems import counted
from fedstudy.report.view import View
from fedstudy.report.wording.outcome_text import CurveWords, Explained, OutcomeText
from fedstudy.report.words import joined, measured


class _AmountText(OutcomeText):
    prediction: ClassVar = "value"
    events: ClassVar = "records"
    in_table_one: ClassVar = "the outcome’s mean and spread"
    no_curve: ClassVar = "are too few"
    expected_curves: ClassVar = ("calibration",)

    examples = "Examples were drawn at random from the low and the high values. A map shows what raises the prediction."
    hits = "The true value, and what the first trial’s model predicted. A large miss can be a wrong value."
    curves = "calibration curves"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        assert isinstance(view.outcome, AmountOutcome)
        self._label, self._unit = view.outcome.label, view.outcome.unit
        self._in_unit = f", in {self._unit}" if self._unit else ""
        self._named = self._label + (f" ({self._unit})" if self._unit else "")
        self.calibration = CurveWords(
            f"Mean predicted {self._named}",
            "Mean observed",
            "Test records are put in up to ten groups by their prediction, and each group is summed over trials. On "
            "the diagonal, predictions are right on average; below it they are too high.",
        )

    def approximation(self) -> Markup:
        return Markup("The calibration curve of all sites together is <b>approximate</b>.")

    def counted_events(self, records: int) -> str:
        return counted(records, "record")

    def events_key(self) -> str:
        return "These are the training records in a typical trial."

    def few_in_a_sum(self, least: int) -> str:
        return ""

    def value_headings(self) -> list[str]:
        unit = f", {self._unit}" if self._unit else ""
        return [f"Outcome ({self._label}){unit}", *(f"Exposure ({name})" for name in self.view.schema.value_names[1:])]

    def stratum(self, name: str) -> str:
        return "All records"

    def calibration_range(self, lowest: float, highest: float) -> tuple[float, float]:
        room = 0.05 * (highest - lowest or abs(highest) or 1)
        return lowest - room, highest + room

    def limits(self) -> list[str]:
        return ["A prediction is the mean of patients like this one. One patient’s value can lie far from it."]


class NumberText(_AmountText):
    card_metrics = ("rmse", "mae", "r2", "calibration_slope", "calibration_intercept")
    training_loss = "The loss here is half the squared error of the standardised outcome, so it has no unit."
    subgroup_caution = "R² also falls within the levels of a strong predictor, since patients there are more alike."

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.output = f"A model gives the expected value of {self._label}{self._in_unit}."
        self.shap_scale = f"predicted {self._named}"
        self.coefficients_key = f"It is the difference in the mean of {self._label}{self._in_unit}."

    def outcome(self) -> str:
        return f"The outcome was {self._label}, a number{self._in_unit}."

    def measures(self) -> str:
        return (
            "R² was 1 less the squared errors’ share of the test records’ variance. The calibration slope was that of "
            "a linear regression of the outcome on its prediction, and the intercept was the mean error."
        )

    def coefficients_of(self, name: str) -> str:
        return f"the mean of {self._named}"

    def metrics_key(self) -> Markup:
        return super().metrics_key() + (
            " R² is below 0 where the test records’ own mean would have predicted better. Ideal calibration has slope "
            "1 and intercept 0."
        )

    @staticmethod
    def contributions(outcome: Outcome) -> str:
        return f"They are in the unit of {outcome.label}."

    @staticmethod
    def predicted(outcome: Outcome, record: Explained) -> str:
        assert isinstance(outcome, AmountOutcome)
        unit = f" {outcome.unit}" if outcome.unit else ""
        return f"The expected {outcome.label} is {measured(record['predicted'])}{unit}."


class CountText(_AmountText):
    card_metrics = ("deviance", "mae", "observed_expected", "calibration_slope")
    coefficients_key = "A ratio of 1.2 means a fifth more."
    subgroup_caution = "Errors are also larger wherever counts are."

    def __init__(self, view: View) -> None:
        super().__init__(view)
        assert isinstance(view.outcome, CountOutcome)
        self._exposure = view.outcome.exposure
        self.output = f"A model gives the expected count of {self._named}."
        self.shap_scale = "log expected count"
        if self._exposure:
            self.output = (
                f"A model gives the rate of {self._named} for one unit of {self._exposure}, and the expected count if "
                f"a record has its {self._exposure}."
            )
            self.shap_scale = "log rate"
            rate = f"Predicted {self._label} per unit of {self._exposure}"
            self.calibration = self.calibration._replace(x_label=rate, y_label="Observed rate")

    def outcome(self) -> str:
        offset = f" Its exposure was {self._exposure}, whose logarithm was an offset." * bool(self._exposure)
        return f"The outcome was {self._label}, a count{self._in_unit}.{offset}"

    def measures(self) -> str:
        return (
            "The deviance was the mean Poisson deviance of a test record, whatever the model. Calibration was measured "
            "by observed over expected counts, and by the slope of a Poisson regression on the predicted log rate."
        )

    def coefficients_of(self, name: str) -> str:
        return (
            f"the rate of {self._label} per unit of {self._exposure}" if self._exposure else f"the mean {self._label}"
        )

    def metrics_key(self) -> Markup:
        ideal = " With ideal calibration, the slope and the ratio of observed to expected counts are 1."
        return super().metrics_key() + ideal

    @staticmethod
    def contributions(outcome: Outcome) -> str:
        return "They are in the logarithm of the prediction, so +0.7 about doubles it."

    @staticmethod
    def predicted(outcome: Outcome, record: Explained) -> str:
        assert isinstance(outcome, CountOutcome)
        count = record.get("expected", math.nan)
        rate = outcome.exposure and f"The rate is {measured(record['rate'])} for each unit of {outcome.exposure}."
        return joined(rate or "", "" if math.isnan(count) else f"The expected {outcome.label} is {measured(count)}.")
