"""The report's words for ordered classes."""

from typing import ClassVar

from markupsafe import Markup

from fedstudy.outcomes.outcome import Outcome
from fedstudy.problems import counted, listing
from fedstudy.report.wording.class_text import ClassText
from fedstudy.report.wording.outcome_text import CurveWords, Explained, OutcomeText


class OrdinalText(OutcomeText):
    prediction: ClassVar = "risk"
    strata: ClassVar = "class"
    in_table_one: ClassVar = "the classes"
    no_curve: ClassVar = "lie on one side of the cut"
    no_finite_effect: ClassVar = "the column separates the classes"

    card_metrics = ("c_index", "brier", "calibration_slope", "calibration_intercept")
    output = "A model gives a probability for each class, and a predicted class."
    shap_scale = "log odds of a higher class"
    curves = "ROC and calibration curves and net benefit for each cut between two classes"
    calibration = CurveWords(
        "Predicted risk",
        "Observed share",
        "Test records are put in up to ten groups by their predicted risk of that class or a higher one, and each "
        "group is summed over trials. On the diagonal, risks are right; below it they are too high.",
    )
    coefficients_key = "A ratio above 1 moves patients towards the higher classes, by the same odds at every cut."
    confusion_key = (
        "A class in the middle may never be the most probable one, even under a good model. So judge a model by its "
        "C-index and calibration."
    )
    unbalanced = "Classes were neither resampled nor weighted by their frequency."
    accuracy = "See the ROC curves of each cut between two classes, and the confusion matrices."
    subgroup_caution = (
        "The C-index also falls within the levels of a strong predictor, since patients there are more alike."
    )
    mixing_caution = "So all sites together mixes the risks of different models, which can lower the C-index."
    decision = (
        "Choose a cut between two classes, and the risk of being above it at which you would treat or investigate a "
        "patient: 0.1 means that finding one such patient is worth nine false alarms. Net benefit is those found, "
        "less the false alarms at that rate of exchange, per record."
    )

    def outcome(self) -> str:
        names = listing([f"“{name}”" for name in self.view.outcome.strata], most=100)
        return f"The outcome was {self.view.outcome.label}, with the ordered classes {names}, from lowest to highest."

    def measures(self) -> str:
        return (
            "The C-index was the share of pairs from different classes, within a site, that the expected class put in "
            "the right order. The Brier score and the calibration slope and intercept were found for each cut between "
            "two classes, and averaged."
        )

    def counted_events(self, records: int) -> str:
        return f"{counted(records, 'record')} of the second commonest class, “{self.view.record.size.rarest}”"

    def events_key(self) -> str:
        return (
            f"Events are the training records of the second commonest class, “{self.view.record.size.rarest}”, in a "
            "typical trial. Some cut between two classes has at least so many on each side. All cuts share their "
            "slopes, so a rare class costs little."
        )

    def curves_title(self, title: str) -> str:
        return f"{title} of each cut between two classes"

    def coefficients_of(self, name: str) -> str:
        return f"the odds of a higher class of {self.view.outcome.label}"

    def metrics_key(self) -> Markup:
        return super().metrics_key() + " Ideal calibration has slope 1 and intercept 0."

    def rule(self) -> str:
        return ClassText(self.view).rule()

    def limits(self) -> list[str]:
        return [
            "Proportional odds take a column’s odds ratio to be the same at every cut between two classes. That was "
            "not tested, but the calibration of each cut shows where it fails."
        ]

    @staticmethod
    def contributions(outcome: Outcome) -> str:
        return "They are in the log odds of the highest class, so +0.7 about doubles those odds."

    @staticmethod
    def predicted(outcome: Outcome, record: Explained) -> str:
        return ClassText.predicted(outcome, record)
