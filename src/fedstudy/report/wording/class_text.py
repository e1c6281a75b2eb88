"""The report's words for classes."""

from typing import ClassVar

from markupsafe import Markup

from fedstudy.methods.method import Arm
from fedstudy.outcomes.outcome import Outcome
from fedstudy.problems import counted, listing
from fedstudy.report.view import View
from fedstudy.report.wording.outcome_text import CurveWords, Explained, OutcomeText
from fedstudy.report.words import joined, percent

# With more than two classes, these are means over the classes.
_BY_CLASS = ("auroc", "auprc", "sensitivity", "recall", "specificity", "precision", "f1")


def corrects_prior(arm: Arm) -> bool:
    return arm.training.balance is not None and arm.training.balance.prior_correction


class ClassText(OutcomeText):
    prediction: ClassVar = "risk"
    strata: ClassVar = "class"
    in_table_one: ClassVar = "the classes"
    no_curve: ClassVar = "lack a class"
    no_finite_effect: ClassVar = "the column separates the classes"

    idle_keys: ClassVar = ()

    candidate_metrics = ("accuracy", "precision", "recall", "f1", "auroc")
    subgroup_metrics = ("auroc", "sensitivity", "specificity", "precision", "brier", "calibration_intercept")
    card_metrics = ("auroc", "sensitivity", "specificity", "brier", "calibration_slope")

    output = "A model gives a probability for each class, and a predicted class."
    unbalanced = "Classes were neither resampled nor weighted by their frequency."
    accuracy = "See Every metric for sensitivity and specificity with 95% intervals, and the ROC curves."
    subgroup_caution = "AUROC also falls within the levels of a strong predictor, since patients there are more alike."
    mixing_caution = "So all sites together mixes the risks of different models, which can lower AUROC."
    training_loss = (
        "The loss here is the one that an arm is trained on, with any focal term and class weights. It need not be "
        "the log loss of the results, and arms with different losses cannot be compared by it."
    )
    calibration = CurveWords(
        "Predicted risk",
        "Observed share",
        "Test records are put in up to ten groups by predicted risk, and each group is summed over trials. On the "
        "diagonal, risks are right; below it they are too high.",
    )
    decision = (
        "Choose the risk at which you would treat or investigate a patient: 0.1 means that finding one case is worth "
        "nine false alarms. Net benefit is the cases found, less the false alarms at that rate of exchange, per record."
    )

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._two = view.outcome.has_threshold
        self.roc_averages = "the classes that the site is tested on" * (not self._two)
        self.shap_scale = "log odds" if self._two else "class scores"
        self.curves = "ROC, precision-recall and calibration curves" + " and net benefit" * self._two

    def outcome(self) -> str:
        label = self.view.schema.title(self.view.outcome.label)
        names = [f"“{self.level(name)}”" for name in self.view.outcome.strata]
        if self._two:
            return f"The outcome was {label}: {names[1]} against {names[0]}."
        return f"The outcome was {label}, with the classes {listing(names, most=100)}."

    def counted_events(self, records: int) -> str:
        return f"{counted(records, 'record')} of the rarest class, “{self.view.record.size.rarest}”"

    def events_key(self) -> str:
        return (
            f"Events are the training records of the rarest class, “{self.view.record.size.rarest}”, in a typical "
            "trial and before any balancing."
        )

    def parameters_key(self) -> str:
        return ", for each class after the first" * (not self._two)

    def events_at(self, site: str) -> str:
        return self._with_event(site, "case") * self._two

    def curves_title(self, title: str) -> str:
        return f"{title} of each class against the rest"

    def coefficients_of(self, name: str) -> str:
        return f"odds of {self.level(name)} against {self.level(self.view.outcome.strata[0])}"

    def meaning(self, metric: str) -> str:
        averaged = not self._two and metric in _BY_CLASS
        return super().meaning(metric) + ", for each class in turn and then averaged" * averaged

    def overall_exception(self) -> str:
        """Qualifies "Overall is the sites' mean", which in results of 0.1.0 was true of every metric."""
        if not self.view.pools(next(iter(self.view.arms)), "auprc"):
            return ""
        by_site = listing([one.title for one in self.view.outcome.metrics.values() if one.overall == "sites"])
        return (
            f", for {by_site}. Any other metric is of all test records, since the sites that have a value are those "
            "with a case"
        )

    def approximation(self) -> Markup:
        errors = ", Brier score and log loss" if self.view.record.disclosure else ""
        return Markup("Its metrics of ranking and calibration{} are <b>approximate</b>.").format(errors)

    def metrics_key(self) -> Markup:
        if self._two:
            first = Markup(
                "Sensitivity, specificity, precision, recall and F1 take “{}” as the positive class, and use the "
                '<a href="#{}thresholds">thresholds</a> below.'
            ).format(self.view.outcome.strata[1], self.view.anchor)
        else:
            means = "AUROC, AUPRC, sensitivity, specificity, precision, recall and F1 are means over the classes. {}"
            first = Markup(means).format(self.rule())
        errors = listing([one.title for one in self.view.outcome.metrics.values() if one.direction < 0], most=20)
        return first + f" Lower is better for the {errors}. Ideal calibration has slope 1 and intercept 0."

    def rule(self) -> str:
        view, given = self.view, self.view.evaluation.threshold
        corrected = view.arms_where(corrects_prior)
        if not self._two:
            before = f" For {view.named(corrected)}, that is judged before the prior correction."
            return "The most probable class is predicted." + before * bool(corrected)
        if given == "youden":
            return (
                "Each model’s risk threshold is the one at which sensitivity plus specificity was highest (Youden’s "
                "index) on its validation rows or, where those give none, on its training rows. No test row had a "
                "say. A model that beat chance at no threshold keeps the default."
            )
        if given is not None:
            after = f" For {view.named(corrected)}, it applies to risks after the prior correction."
            return f"The risk threshold is {given:g}, as the study sets it." + after * bool(corrected)
        usual = view.record.rare_threshold or 0.5
        rare = ", about the share of cases, as few risks would be on the rarer side of 0.5" * (usual != 0.5)
        if not corrected:
            return f"The study sets no risk threshold, so it is {usual:g}{rare}."
        others = f" For the other arms it is {usual:g}{rare}." if len(corrected) < len(view.arms) else ""
        return (
            f"The study sets no risk threshold. For {view.named(corrected)}, it is the risk that 0.5 on the balanced "
            "rows becomes under the prior correction, so that the correction changes risks and no "
            f"prediction.{others}"
        )

    @staticmethod
    def imbalance(arm: Arm) -> str:
        balance, weighted = arm.training.balance, arm.model.uses_class_weights and arm.training.class_weights
        weights = "Classes were weighted inversely to their frequency, and risks were not recalibrated."
        return joined(balance.describe() if balance else "", weights * weighted)

    def matching_caution(self) -> str:
        balances = {name: arm.training.balance for name, arm in self.view.arms.items()}
        matched = {name: balance.match for name, balance in balances.items() if balance and balance.match}
        if not matched:
            return ""
        columns = list(dict.fromkeys(column for own in matched.values() for column in own))
        return (
            f"For {self.view.named(list(matched))}, controls were matched on {listing(columns, most=12)}. That hides "
            "those columns’ effect from the model, and the prior correction does not bring it back."
        )

    @staticmethod
    def contributions(outcome: Outcome) -> str:
        if not outcome.has_threshold:
            return "They are in the predicted class’s score less the mean of all classes’ scores."
        return (
            "They are in log odds, so +0.7 about doubles the odds. The predicted class follows the model’s threshold, "
            "which need not be a risk of 50%."
        )

    @staticmethod
    def predicted(outcome: Outcome, record: Explained) -> str:
        risk = percent(record["risk"], 1)
        return f"The risk of “{record['class']}” is {risk}. The predicted class is “{record['predicted']}”."
