"""How good the study's model is, in plain words: its discrimination, its calibration and its net benefit."""

import math
from itertools import groupby

import numpy as np

from fedstudy.methods.method import ALL
from fedstudy.problems import listing
from fedstudy.report.sections.findings.answer_text import with_interval
from fedstudy.report.sections.predictions.curve_sections import case_share
from fedstudy.report.view import View
from fedstudy.report.wording.outcome_text import OutcomeText
from fedstudy.report.words import capital, joined
from fedstudy.study.study import MEAN

_NEAR, _VERY_NEAR = 1.25, 1.1  # factors by which a slope or a ratio may differ from 1
_MOST_RANGES = 3
_WORTH = 0.01  # of the cases: a smaller gain in net benefit is none


class Quality:
    def __init__(self, text: OutcomeText) -> None:
        self.view, self.text, self.arm = text.view, text, text.view.lead
        self.metric = next(iter(self.view.outcome.metrics))
        self.known = not math.isnan(self.view.performance(self.arm, self.metric).mean)

    def headline(self) -> str:
        view = self.view
        if not self.known:
            if not view.tested:
                return "This study cannot say: no patient was tested."
            return joined(f"This study has no {view.title(self.metric)}.", view.caveat(self.arm, MEAN, self.metric))
        corrected = ", corrected for optimism" * (not view.tested)
        return f"{capital(view.title(self.metric))} was {self._figure(self.metric)}{corrected}."

    def by_heading(self) -> dict[str, str]:
        if not self.known:
            return {}
        ranks = self.view.outcome.metrics[self.metric].direction > 0
        texts = {"Discrimination" if ranks else "Error": self._discrimination()}
        texts |= {"Calibration": self._calibration(), "Net benefit": self._benefit()}
        return {heading: text for heading, text in texts.items() if text}

    def _figure(self, metric: str) -> str:
        return with_interval(self.view, self.view.performance(self.arm, metric), metric)

    def _discrimination(self) -> str:
        view, spread = self.view, self.view.spread(self.arm, self.metric)
        meaning = f"{capital(view.title(self.metric))} is {self.text.meaning(self.metric)}."
        if self.metric != "r2" and not math.isnan(view.performance(self.arm, "r2").mean):
            meaning += f" R² was {self._figure('r2')}, where 0 is no better than predicting the mean."
        if not (spread and view.is_external(self.arm)) or math.isnan(spread.low):
            return meaning
        ends = view.scale(self.metric).interval(spread.low, spread.high)
        return f"{meaning} At a new hospital, {view.title(self.metric)} can be expected to lie from {ends}."

    def _calibration(self) -> str:
        view, (level, slope) = self.view, self.text.calibration_metrics()
        found = {name: view.performance(self.arm, name) for name in (level, slope) if name}
        found = {name: one for name, one in found.items() if not math.isnan(one.mean)}
        faults, sure = [], bool(found)
        for name, one in found.items():
            ideal = float(not name.startswith("calibration_intercept"))
            sides = ("too extreme", "too close to the average") if name == slope else ("too high", "too low")
            if one.high < ideal or one.low > ideal:
                faults.append(
                    "a little " * bool(ideal and 1 / _VERY_NEAR < one.mean < _VERY_NEAR) + sides[one.low > ideal]
                )
            sure = sure and (not ideal or 1 / _NEAR < one.low <= one.high < _NEAR)
        subject = f"{capital(self.text.prediction)}s"
        verdict = (
            f"{subject} agreed with what was observed." if sure else "Too few patients to confirm it or to fault it."
        )
        if sure and self._strays():
            verdict = f"{subject} were right on average, but the curve shows a range in which they were not."
        figures = (f"{capital(view.title(name))}: {with_interval(view, one, name, '')}." for name, one in found.items())
        return joined(f"{subject} were {' and '.join(faults)}." if faults else verdict, *figures) * bool(found)

    def _strays(self) -> bool:
        """Whether a tenth of the records have predictions that the whole band of the curve shows to be a tenth off."""
        table = self.view.tables.calibration
        own = table[(table["method"] == self.arm) & (table["site"] == ALL) & table["class"].isin(self.text.main_curves)]
        miss = np.maximum(own["low"] - own["predicted"], own["predicted"] - own["high"])
        return bool((miss > (_VERY_NEAR - 1) * own["predicted"].abs()).mean() > 0.1)

    def _benefit(self) -> str:
        curves, names = self.view.tables.curves, self.text.main_curves
        own = curves[(curves["method"] == self.arm) & (curves["site"] == ALL) & curves["class"].isin(names)]
        if len(names) != 1 or not (own["curve"] == "net_benefit").any():
            return ""
        (thresholds, benefit), share = own.loc[own["curve"] == "net_benefit", ["x", "y"]].to_numpy().T, case_share(own)
        helps = benefit - np.maximum((share - thresholds) / (1 - thresholds), 0) > _WORTH * share
        runs = [list(places) for good, places in groupby(range(len(helps)), helps.__getitem__) if good and share > 0]
        if not runs:
            return "At no risk threshold did acting on it beat treating all or none."
        spans = runs if len(runs) <= _MOST_RANGES else [runs[0] + runs[-1]]
        ranges = [
            " to ".join(dict.fromkeys(f"{100 * thresholds[at]:.3g}%" for at in (one[0], one[-1]))) for one in spans
        ]
        where = "risk thresholds of" if spans is runs else "only some risk thresholds from"
        return f"In these patients, acting on it beat treating all or none at {where} {listing(ranges)}."


def new_hospital_doubt(view: View) -> list[str]:
    if view.dealt:
        return ["These are not real hospitals: their patients were dealt at random from one source."]
    if view.unseen or view.is_external(view.lead) or not view.tested:
        return []
    return ["Every tested hospital also trained the model, so it may do worse at a new one."]


def unknown_patients_doubt(view: View) -> list[str]:
    """Pictures mostly come many to a patient or slide, and those are alike."""
    schema, modality = view.schema, view.schema.modality
    if not modality.image or modality.few_records or schema.has_ids or schema.has_bags or view.has_repeats:
        return []
    if not view.tested or view.role(view.lead) == "given" or (view.unseen and not view.dealt):
        return []
    return [
        f"Each {modality.noun} was taken to be of another patient. If several share a patient or slide, the test "
        "flatters: give their ids."
    ]
