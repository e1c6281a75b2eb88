"""The risk from which a record is called a case, and where that came from."""

import numpy as np

from fedstudy.report.classification.class_text import corrects_prior
from fedstudy.report.section import Section
from fedstudy.report.table import Cell, Row, Table, groups_of
from fedstudy.report.words import measured
from fedstudy.study.study import MEAN

_METRICS = ("sensitivity", "specificity", "precision", "accuracy")


class Thresholds(Section):
    id, heading, reads = "thresholds", "Thresholds", "thresholds"

    def by_arm(self) -> Table:
        view, rows = self.view, []
        for (arm,), own in groups_of(self.table, "method").items():
            lowest, median, highest = map(measured, np.quantile(own["threshold"], [0, 0.5, 1]))
            note = "A site with no model of its own counts with the mean of the others’." * view.borrowing_anywhere(arm)
            threshold = Cell(median, f"{lowest} to {highest}" if lowest != highest else "", note, "strong")
            metrics = (view.estimate(arm, MEAN, metric) for metric in _METRICS)
            rows.append(Row(arm, [threshold, Cell(self._source(arm)), *metrics]))
        return Table("Arm", ["Threshold", "From", *map(view.heading, _METRICS)], rows)

    @property
    def far_apart(self) -> bool:
        """Whether arms were given thresholds so unlike that their counts say little of which model is better."""
        medians = self.table.groupby("method")["threshold"].median()
        return self.view.evaluation.threshold is None and bool(medians.max() - medians.min() > 0.1)

    def _source(self, arm: str) -> str:
        if (given := self.view.evaluation.threshold) is None:
            return "0.5, corrected" if corrects_prior(self.view.arms[arm]) else "the default"
        return "Youden’s index" if given == "youden" else "the study"
