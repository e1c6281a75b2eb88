"""The report's words for the time to an event."""

import math
from typing import ClassVar

from markupsafe import Markup

from fedstudy.outcomes.outcome import Outcome
from fedstudy.outcomes.survival.survival_outcome import SurvivalOutcome
from fedstudy.problems import counted, listing
from fedstudy.report.view import View
from fedstudy.report.wording.outcome_text import CurveWords, Explained, OutcomeText
from fedstudy.report.words import joined, measured, percent


def duration(outcome: SurvivalOutcome, *times: float) -> str:
    """Writes times as they follow "by" or "at", such as "12 and 24 months", or "time 12" if there is no unit."""
    numbers = listing([f"{time:,.10g}" for time in times], most=20)
    return f"{numbers} {outcome.unit}" if outcome.unit else f"time{'s' * (len(times) > 1)} {numbers}"


class SurvivalText(OutcomeText):
    prediction: ClassVar = "risk"
    cases: ClassVar = "Events"
    strata: ClassVar = "how follow-up ended"
    counts_title: ClassVar = "How follow-up ended at each site"
    in_table_one: ClassVar = "events and follow-up"
    no_curve: ClassVar = "have no event by then, or nobody followed so long"

    examples = "Examples were drawn at random for each end of follow-up. A map shows what raises the event’s hazard."
    hits = (
        "How and when follow-up ended, and the first trial’s relative hazard. The misses are the records whose outcome "
        "surprised the model most, which can be a wrong time or status."
    )
    shap_scale = "log hazard of the event"
    subgroup_caution = (
        "The C-index also falls within the levels of a strong predictor, since patients there are more alike."
    )
    mixing_caution = "So all sites together mixes the hazards of different models, which can lower the C-index."
    decision = (
        "Choose the risk by the horizon at which you would treat or investigate a patient: 0.1 means that foreseeing "
        "one event is worth nine false alarms. Net benefit is the events foreseen, less the false alarms at that rate "
        "of exchange, per record, with censoring allowed for."
    )

    def __init__(self, view: View) -> None:
        super().__init__(view)
        assert isinstance(view.outcome, SurvivalOutcome)
        self._outcome, self._competing = view.outcome, view.outcome.strata[1:-1]
        self._event = f"“{view.outcome.strata[-1]}”"
        self._horizons = duration(view.outcome, *view.outcome.horizons) if view.outcome.horizons else ""
        risk = "cumulative incidence" if self._competing else "risk"
        when = self._horizons and f"by {self._horizons}, or "
        self.output = (
            f"A model gives a relative hazard, and the {risk} of the event {when}by any time that follow-up supports."
        )
        self.first_coefficients = view.outcome.strata[-1]
        self.coefficients_key = "A ratio above 1 means that the event comes sooner."
        if self._competing:
            self.coefficients_key = (
                "Each cause has its own table, of its rate among the patients who have had no event yet. A column can "
                "raise that rate and still lower the cause’s risk, if it raises a competing one more."
            )
        self.curves = self._horizons and f"ROC and calibration curves and net benefit at {self._horizons}"
        self.calibration = CurveWords(
            "Predicted risk",
            "Observed risk",
            "Test records are put in up to ten groups by their predicted risk of the event by the horizon, and each "
            "group is summed over trials. The observed risk is weighted for censoring. "
            "On the diagonal, risks are right; below it they are too high.",
        )

    @property
    def card_metrics(self) -> list[str]:
        """The C-index, and the metrics of the last horizon."""
        last = max(self._outcome.horizons, default=-1)
        return ["c_index", *(name for name, metric in self._outcome.metrics.items() if metric.horizon == last)]

    @property
    def main_curves(self) -> list[str]:
        return super().main_curves[-1:]

    def outcome(self) -> str:
        outcome, schema = self._outcome, self.view.schema
        (time,), unit = schema.value_names, f", in {outcome.unit}" if outcome.unit else ""
        texts = [
            f"The outcome was the time to the event ({time}{unit}). Follow-up ended in the event where {outcome.label} "
            f"was {self._event}, and was censored where it was “{outcome.strata[0]}”."
        ]
        if self._competing:
            others = listing([f"“{name}”" for name in self._competing], most=100)
            were = "were competing events" if self._competing[1:] else "was a competing event"
            texts.append(
                f"{others} {were}. Models were of the cause-specific hazards, and a predicted risk was the event’s "
                "cumulative incidence, which allows for the others (Putter, Fiocco and Geskus 2007)."
            )
        if outcome.censor_at:
            texts.append(f"All follow-up was censored at {duration(outcome, outcome.censor_at)}.")
        if outcome.enters_late:
            texts.append(f"A record was at risk only after its time of entry ({schema.entry}), as for left truncation.")
        return joined(*texts)

    def measures(self) -> str:
        competing = ", with competing events taken as censored" * bool(self._competing)
        text = f"The C-index was Harrell’s (Harrell et al. 1982), over the pairs of patients within a site{competing}."
        text += " For all sites together, pairs also reached across sites." * (len(self.view.tested) > 1)
        if not self._horizons:
            return text
        free = " A patient who had a competing event first counted as free of the event." * bool(self._competing)
        return (
            f"{text} At {self._horizons}, the cumulative AUROC, the Brier score and calibration were weighted by the "
            f"inverse chance of being uncensored, from each site’s Kaplan-Meier curve (Graf et al. 1999).{free}"
        )

    def counted_events(self, records: int) -> str:
        return counted(records, "event")

    def events_key(self) -> str:
        others = " or in a competing event" * bool(self._competing)
        return (
            f"Events are the training records whose follow-up ended in {self._event}, in a typical trial. Those that "
            f"ended in censoring{others} add much less."
        )

    def parameters_key(self) -> str:
        return ", for the event alone" * bool(self._competing)

    def events_at(self, site: str) -> str:
        return self._with_event(site, "event")

    def few_in_a_sum(self, least: int) -> str:
        return f", or on fewer than {least} events of a cause that it held"

    def level(self, name: str) -> str:
        return self.stratum(name) if (label := super().level(name)) == name else label

    def value_headings(self) -> list[str]:
        unit = f", {self._outcome.unit}" if self._outcome.unit else ""
        return [f"Time to an event or censoring ({name}){unit}" for name in self.view.schema.value_names]

    def stratum(self, name: str) -> str:
        strata = self._outcome.strata
        return f"{'Censored' if name == strata[0] else 'Event' if name == strata[-1] else 'Competing event'} ({name})"

    def curve_title(self, name: str) -> str:
        return f"By {duration(self._outcome, float(name))}"

    def of_curve(self, title: str, name: str) -> str:
        return f"{title} at {duration(self._outcome, float(name))}"

    def curves_title(self, title: str) -> str:
        return f"{title} at each horizon"

    def coefficients_of(self, name: str) -> str:
        return f"the cause-specific hazard of “{name}”" if self._competing and name else "the hazard of the event"

    def metrics_key(self) -> Markup:
        if not self._horizons:
            return super().metrics_key() + " For the accuracy and calibration of risks, set evaluation.horizons."
        return super().metrics_key() + (
            " A metric at a horizon is of the risk of the event by then, and is weighted for censoring. With ideal "
            "calibration, the slope and the ratio of observed to expected events are 1."
        )

    def limits(self) -> list[str]:
        entry = " and late entry were" if self._outcome.enters_late else " was"
        return [
            f"Censoring{entry} taken to say nothing of a patient’s prognosis. Every model gives a patient one relative "
            "hazard for all times, and so assumes proportional hazards."
        ]

    @staticmethod
    def contributions(outcome: Outcome) -> str:
        return "They are in the log hazard of the event, so +0.7 about doubles the hazard."

    @staticmethod
    def predicted(outcome: Outcome, record: Explained) -> str:
        assert isinstance(outcome, SurvivalOutcome)
        risks = {time: record[f"risk_{name}"] for time, name in zip(outcome.horizons, outcome.curve_names, strict=True)}
        known = [f"{percent(risk, 1)} by {duration(outcome, at)}" for at, risk in risks.items() if not math.isnan(risk)]
        by_time = f"The risk of the event is {listing(known, most=20)}." * bool(known)
        return joined(by_time, f"The relative hazard is {measured(record['relative_hazard'])}.")
