"""What the general sections ask of an outcome: its words, and which metrics and curves to show."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from markupsafe import Markup

from fedstudy.methods.method import Arm
from fedstudy.outcomes.outcome import Outcome
from fedstudy.problems import counted, listing
from fedstudy.report.view import View
from fedstudy.report.words import grouped

Explained = Mapping[Hashable, Any]  # a row of explanations.csv


class CurveWords(NamedTuple):
    x_label: str
    y_label: str
    caption: str


class OutcomeText(ABC):
    """A member gives whole sentences, or "" if there is nothing to say, unless its comment says otherwise."""

    # These are phrases.
    prediction: ClassVar[str]  # what a model gives a record
    events: ClassVar[str] = "events"  # the records that limit what can be learnt
    cases: ClassVar[str] = "Cases"  # the records that had what a risk is of
    strata: ClassVar[str] = ""  # what splits keep in proportion, if anything
    counts_title: ClassVar[str] = "Classes at each site"  # of the figure of the strata
    in_table_one: ClassVar[str]  # what Table 1 shows of the outcome
    no_curve: ClassVar[str]  # why the test rows can give no curve
    no_finite_effect: ClassVar[str] = "the likelihood rises without end along the column"

    idle_keys: ClassVar[tuple[str, ...]] = ("loss", "class_weights")  # the settings that it has no use for
    expected_curves: ClassVar[tuple[str, ...]] = ("roc", "calibration")  # their sections are there even with no curve

    output: str
    shap_scale: str  # a phrase for what SHAP values move
    curves: str  # a phrase for the curves that are reported
    roc_averages = ""  # a phrase for the curves of which a site's ROC curve is the mean, if it is one
    calibration: CurveWords
    unbalanced = "This does not apply to the outcome. No record was resampled or weighted."
    accuracy = "This does not apply to the outcome. See Every metric, and Calibration."
    training_loss = "The loss here is the one that an arm is trained on. It need not be the loss of the results."
    subgroup_caution = ""
    mixing_caution = ""
    examples = (
        "Each example was drawn at random from its class, and is explained for that true class, whatever the model "
        "called it."
    )
    hits = "The true class, and what the first trial’s model called it. A sure miss can be a wrong label."
    coefficients_key = ""  # how to read a coefficient
    first_coefficients = ""  # the class or cause whose table of coefficients comes first
    confusion_key = ""  # how to read the confusion matrices
    decision = ""  # how to read a decision curve

    def __init__(self, view: View) -> None:
        self.view = view

    @property
    @abstractmethod
    def card_metrics(self) -> Sequence[str]:
        """The metrics that a model card shows beside the study's own."""

    @property
    def main_curves(self) -> list[str]:
        """The values of the column `class` in curves.csv that the paper's figure draws."""
        return list(self.view.outcome.curve_names)

    def calibration_metrics(self) -> tuple[str, str]:
        """Names the metrics of the predictions' level and of their slope. One that the results lack is ""."""
        last = self.view.metrics[::-1]
        levels = (
            name for kind in ("observed_expected", "calibration_intercept") for name in last if name.startswith(kind)
        )
        return next(levels, ""), next((name for name in last if name.startswith("calibration_slope")), "")

    @property
    def subgroup_metrics(self) -> Sequence[str]:
        return self.card_metrics

    @property
    def candidate_metrics(self) -> Sequence[str]:
        return self.card_metrics[:4]

    @abstractmethod
    def outcome(self) -> str:
        """Defines the outcome, for the methods text."""

    def measures(self) -> str:
        """Defines the metrics that need it, for the methods text."""
        return ""

    @abstractmethod
    def counted_events(self, records: int) -> str:
        """Returns a phrase for so many of the records that limit what can be learnt."""

    @abstractmethod
    def events_key(self) -> str:
        """Says which records the table of the sample size counts."""

    def parameters_key(self) -> str:
        """Continues "one for each number, and one for each level after a category's first"."""
        return ""

    def events_at(self, site: str) -> str:
        """Returns a phrase for a site's events, to go below its patients."""
        return ""

    def few_in_a_sum(self, least: int) -> str:
        """Continues "No sum rested on fewer than so many patients" with the rule for the outcome."""
        return f", or on fewer than {least} of a class that it held"

    def level(self, name: str) -> str:
        """Names a value of the label in Table 1."""
        return self.view.schema.level_title(self.view.schema.label, name)

    def value_headings(self) -> list[str]:
        """Returns Table 1's heading for each of the schema's `value_names`."""
        return []

    def stratum(self, name: str) -> str:
        """Names the records of a stratum, as a heading."""
        return f"Class {name}"

    def curve_title(self, name: str) -> str:
        """Turns a value of the column `class` in curves.csv into a panel's title."""
        return name

    def of_curve(self, title: str, name: str) -> str:
        """Completes a figure's title where all its panels are of this curve."""
        return title

    def calibration_range(self, lowest: float, highest: float) -> tuple[float, float]:
        """Returns the ends of the axes that hold these values. With a rare outcome, everything happens near 0."""
        return 0, min(max(highest, 0.01) * 1.05, 1)

    def curves_title(self, title: str) -> str:
        """Completes a figure's title where each panel is one of several curves."""
        return title

    def coefficients_of(self, name: str) -> str:
        """Returns a phrase for what a table of coefficients is about, given its `class` in coefficients.csv."""
        return self.view.outcome.label

    def meaning(self, metric: str) -> str:
        """Completes "AUROC is ...", or returns "" if the metric gives no meaning."""
        return self.view.outcome.metrics[metric].meaning

    def overall_exception(self) -> str:
        """Qualifies "Overall is the sites' mean"."""
        by_site = [one.title for one in self.view.outcome.metrics.values() if one.overall == "sites"]
        return f", for {listing(by_site, most=20)}. Any other metric is of all test records"

    def approximation(self) -> Markup:
        return Markup("Its metrics of ranking and calibration are <b>approximate</b>.")

    def metrics_key(self) -> Markup:
        """Says how to read the table of every metric."""
        metrics = self.view.outcome.metrics.values()
        errors = listing([one.title for one in metrics if one.direction < 0], most=20)
        return Markup("Lower is better for {}.").format(errors)

    def rule(self) -> str:
        """Says how a record's class is predicted from its risks, and where any threshold came from."""
        return ""

    @staticmethod
    def imbalance(arm: Arm) -> str:
        """Says how an arm's training made up for unequal classes, if it did."""
        return ""

    def distortions(self) -> list[str]:
        """Says why some arms' predictions cannot be taken at their word."""
        causes = grouped((cause, arm.name) for arm in self.view.modelled for cause in arm.risk_cautions())
        return [
            f"{cause}, as used by {self.view.named(arms)}, can distort predicted {self.prediction}s even where "
            "patients are ranked well."
            for cause, arms in causes.items()
        ]

    def matching_caution(self) -> str:
        return ""

    def limits(self) -> list[str]:
        """Says what any model of this outcome assumes, for the checklist and the model cards."""
        return []

    @staticmethod
    @abstractmethod
    def contributions(outcome: Outcome) -> str:
        """Says in what units `fedstudy explain` gives a record's SHAP values."""

    @staticmethod
    @abstractmethod
    def predicted(outcome: Outcome, record: Explained) -> str:
        """Says what a model predicts for one record."""

    def _with_event(self, site: str, noun: str) -> str:
        patients = self.view.record.sites[site].patients[-1]
        return "" if patients is None else counted(patients, noun)
