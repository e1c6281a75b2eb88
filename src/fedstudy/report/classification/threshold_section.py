"""The risk from which a record is called a case, and where that came from."""

import numpy as np

from fedstudy.report.sections.findings.results_section import estimate
from fedstudy.report.table import Cell, Row, Table
from fedstudy.report.view import View, groups_of
from fedstudy.report.words import capital, measured
from fedstudy.study.study import MEAN

_METRICS = ("sensitivity", "specificity", "precision", "accuracy")


def rule(view: View) -> str:
    given = view.settings["evaluation"]["threshold"]
    corrected = [name for name, arm in view.arms.items() if arm.balance.get("prior_correction")]
    if len(view.classes) > 2:
        before = f" For {view.named(corrected)}, that is judged before the prior correction." if corrected else ""
        return f"The most probable class is predicted.{before}"
    if given == "youden":
        return (
            "Each model’s risk threshold is the one at which sensitivity plus specificity was highest (Youden’s index) "
            "on its validation rows or, where those give none, on its training rows. No test row had a say. A model "
            "that beat chance at no threshold keeps the default."
        )
    if given is not None:
        after = f" For {view.named(corrected)}, it applies to risks after the prior correction." if corrected else ""
        return f"The risk threshold is {given:g}, as the study sets it.{after}"
    if not corrected:
        return "The risk threshold is 0.5, since the study sets none."
    others = " For the other arms it is 0.5." if len(corrected) < len(view.arms) else ""
    return (
        f"The study sets no risk threshold. For {view.named(corrected)}, it is the risk that 0.5 on the balanced rows "
        f"becomes under the prior correction, so that the correction changes risks and no prediction.{others}"
    )


def threshold_table(view: View) -> Table:
    """With no rows unless there are two classes."""
    rows = []
    for (arm,), table in groups_of(view.tables.thresholds, "method").items():
        lowest, median, highest = map(measured, np.quantile(table["threshold"], [0, 0.5, 1]))
        threshold = Cell(median, f"{lowest} to {highest}" if lowest != highest else "", style="strong")
        if view.borrowing_anywhere(arm):
            threshold = threshold._replace(note="A site with no model of its own counts with the mean of the others’.")
        cells = [threshold, Cell(_source(view, arm)), *(estimate(view, arm, MEAN, metric) for metric in _METRICS)]
        rows.append(Row(arm, cells))
    return Table("Arm", ["Threshold", "From", *map(capital, _METRICS)], rows)


def unlike_thresholds(view: View) -> bool:
    """Whether arms were given thresholds so far apart that their counts say little of which model is better."""
    medians = view.tables.thresholds.groupby("method")["threshold"].median()
    return view.settings["evaluation"]["threshold"] is None and bool(medians.max() - medians.min() > 0.1)


def _source(view: View, arm: str) -> str:
    given = view.settings["evaluation"]["threshold"]
    if given is None:
        return "0.5, corrected" if view.arms[arm].balance.get("prior_correction") else "the default"
    return "Youden’s index" if given == "youden" else "the study"
