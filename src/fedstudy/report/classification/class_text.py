"""The sentences and the choices of metrics that the general sections take from a class outcome.

Another kind of outcome needs a class with the same members, to serve as `Section.outcome_text`.
"""

from markupsafe import Markup

from fedstudy.methods.method import Arm
from fedstudy.problems import listing
from fedstudy.report.view import View
from fedstudy.report.words import grouped, joined

# With more than two classes, these are means over the classes.
_BY_CLASS = ("auroc", "auprc", "sensitivity", "recall", "specificity", "precision", "f1")


def corrects_prior(arm: Arm) -> bool:
    return arm.training.balance is not None and arm.training.balance.prior_correction


class ClassText:
    # These metrics are shown beside the study's own.
    candidate_metrics = ("accuracy", "precision", "recall", "f1", "auroc")
    subgroup_metrics = ("auroc", "sensitivity", "specificity", "precision", "brier", "calibration_intercept")
    card_metrics = ("auroc", "sensitivity", "specificity", "brier", "calibration_slope")
    plain_metric = "accuracy"  # it has a value on any records, so its `n` counts them all
    validation_metric = "f1_macro"  # validation.csv has it where it lacks the study's own

    output = "A model gives a probability for each class, and a predicted class."
    unbalanced = "Classes were neither resampled nor weighted by their frequency."
    accuracy = "See Every metric for sensitivity and specificity with 95% intervals, and the ROC curves."
    subgroup_caution = "AUROC also falls within the levels of a strong predictor, since patients there are more alike."
    mixing_caution = "So all sites together mixes the risks of different models, which can lower AUROC."

    def __init__(self, view: View) -> None:
        self.view, self._two = view, view.outcome.has_threshold
        self.shap_scale = "log odds" if self._two else "class scores"
        self.curves = "ROC, precision-recall and calibration curves" + " and net benefit" * self._two

    def outcome(self) -> str:
        label, names = self.view.outcome.label, [f"“{name}”" for name in self.view.outcome.strata]
        if self._two:
            return f"The outcome was {label}: {names[1]} against {names[0]}."
        return f"The outcome was {label}, with the classes {listing(names, most=100)}."

    def meaning(self) -> str:
        """Completes "AUROC is ..." for the study's metric, or returns "" if the metric gives no meaning."""
        meaning = self.view.outcome.metrics[self.view.metric].meaning
        averaged = not self._two and self.view.metric in _BY_CLASS
        return meaning + ", for each class in turn and then averaged" * averaged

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
        """Says how to read the table of every metric."""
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
        """Says how a record's class is predicted from its risks, and where any threshold came from."""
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
        if not corrected:
            return "The risk threshold is 0.5, since the study sets none."
        others = " For the other arms it is 0.5." if len(corrected) < len(view.arms) else ""
        return (
            f"The study sets no risk threshold. For {view.named(corrected)}, it is the risk that 0.5 on the balanced "
            "rows becomes under the prior correction, so that the correction changes risks and no "
            f"prediction.{others}"
        )

    @staticmethod
    def imbalance(arm: Arm) -> str:
        """Says how an arm's training made up for unequal classes, if it did."""
        balance, weighted = arm.training.balance, arm.model.uses_class_weights and arm.training.class_weights
        weights = "Classes were weighted inversely to their frequency, and risks were not recalibrated."
        return joined(balance.describe() if balance else "", weights * weighted)

    def distortions(self) -> list[str]:
        """Says why some arms' risks cannot be taken at their word."""
        causes = grouped((cause, arm.name) for arm in self.view.modelled for cause in arm.risk_cautions())
        return [
            f"{cause}, as used by {self.view.named(arms)}, can distort predicted risks even where patients are ranked "
            "well."
            for cause, arms in causes.items()
        ]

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
