"""Which class each record was called: the thresholds, and the confusion matrices that follow from them."""

from collections.abc import Iterator

import numpy as np
from scipy.special import logit

from fedstudy.arrays import Floats, ratio
from fedstudy.methods.method import ALL
from fedstudy.outcomes.classes.class_metrics import Rate, class_rates
from fedstudy.outcomes.classes.class_outcome import ClassOutcome
from fedstudy.report.section import Section
from fedstudy.report.sections.predictions.curve_sections import case_share
from fedstudy.report.table import Cell, Row, Table, groups_of, rows_of, undefined
from fedstudy.report.wording.class_text import corrects_prior
from fedstudy.report.words import DASH, count, measured, percent, score
from fedstudy.study.study import MEAN

# Each rate, with the footnote for a class of which it has no value.
_RATES: dict[Rate, str] = {
    "precision": "No record is predicted to be of this class. The means count that as 0, if the class occurs.",
    "recall": "No record is of this class, so the means leave it out.",
    "f1": "No record is of this class, so the means leave it out.",
}
ROUND_RISKS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_SHADES = 5  # as in report.css
_METRICS = ("sensitivity", "specificity", "precision", "accuracy")


class Confusion(Section):
    id, heading, reads = "confusion", "Confusion matrices", "confusion"

    @property
    def applies(self) -> bool:
        return bool(self.view.tested) and isinstance(self.view.outcome, ClassOutcome)

    @property
    def summed(self) -> bool:
        """Whether counts are summed over trials. Few records have means such as 2.3, which are harder to read."""
        return self.view.schema.modality.few_records

    def matrices(self, part: str) -> list[tuple[Table, Table]]:
        """Returns each arm's matrix of these records, and its rates by class."""
        classes, times = self.view.outcome.strata, self.view.record.trials if self.summed else 1
        chosen = self.table[(self.table["site"] == ALL) & (self.table["part"] == part)]
        found: dict[str, Floats] = {}
        for arm, true, predicted, records in rows_of(chosen, "method", "true", "predicted", "count"):
            matrix = found.setdefault(self.view.label(arm), np.zeros((len(classes), len(classes))))
            matrix[classes.index(true), classes.index(predicted)] = records * times
        return [(_matrix(matrix, classes, label), _by_class(matrix, classes)) for label, matrix in found.items()]


def _matrix(matrix: Floats, classes: list[str], caption: str) -> Table:
    def cell(records: float, total: float) -> Cell:
        if not total:
            return Cell("0", style="shade0")
        shade = int(np.ceil(records / total * _SHADES))
        return Cell(count(records), percent(records, total), style=f"shade{shade}")

    rows = [Row(name, [cell(records, row.sum()) for records in row]) for name, row in zip(classes, matrix, strict=True)]
    return Table("True ↓ Predicted →", classes, rows, caption=caption)


def _by_class(matrix: Floats, classes: list[str]) -> Table:
    rates, records = np.array([class_rates(matrix, rate) for rate in _RATES]).T, matrix.sum(axis=1)
    rows = []
    for name, values, total in zip(classes, rates, records, strict=True):
        cells = [
            undefined(reason) if np.isnan(value) else Cell(score(value))
            for value, reason in zip(values, _RATES.values(), strict=True)
        ]
        rows.append(Row(name, [*cells, Cell(count(total))]))
    for name, weights in {"Macro mean": records > 0, "Weighted mean": records}.items():
        means = np.average(np.nan_to_num(rates), axis=0, weights=weights)
        rows.append(Row(name, [*(Cell(score(mean)) for mean in means), Cell(count(records.sum()))], "total"))
    return Table("Class", ["Precision", "Recall", "F1", "Records"], rows)


class Thresholds(Section):
    id, heading, reads = "thresholds", "Thresholds", "thresholds"

    @property
    def applies(self) -> bool:
        """Two ordered classes have a threshold too, but no metric that depends on it."""
        return super().applies and self.view.outcome.metrics.keys() >= set(_METRICS)

    def by_arm(self) -> Table:
        view, rows = self.view, []
        for (arm,), own in groups_of(self.table, "method").items():
            lowest, median, highest = map(measured, np.quantile(own["threshold"], [0, 0.5, 1]))
            note = "A site with no model of its own counts with the mean of the others’." * view.borrowing_anywhere(arm)
            threshold = Cell(median, f"{lowest} to {highest}" if lowest != highest else "", note, "strong")
            metrics = (view.estimate(arm, MEAN, metric) for metric in _METRICS)
            rows.append(Row(arm, [threshold, Cell(self._source(arm)), *metrics]))
        return Table("Arm", ["Threshold", "From", *map(view.heading, _METRICS)], rows)

    def operating_points(self) -> Iterator[Table]:
        """Shows what acting on the study's model would do, at thresholds around the share of cases."""
        curves = self.view.tables.curves
        own = curves[(curves["method"] == self.view.lead) & (curves["site"] == ALL)]
        rates = own[own["curve"].isin(["sensitivity", "specificity"])].pivot(index="x", columns="curve", values="y")
        if rates.empty:
            return
        share, rows = case_share(own), []
        apt = [one for one in ROUND_RISKS if one in rates.index and abs(logit(one) - logit(share)) < 2.2]
        for threshold, found, spared in rows_of(rates.loc[apt].reset_index(), "x", "sensitivity", "specificity"):
            true, false = share * found, (1 - share) * (1 - spared)
            values = ratio(np.array([true, (1 - share) * spared]), np.array([true + false, 1 - true - false]))
            cells = [DASH if np.isnan(one) else percent(one, 1) for one in (true + false, found, spared, *values)]
            rows.append(Row(f"{100 * threshold:g}%", list(map(Cell, cells))))
        columns = ["Flagged", "Sensitivity", "Specificity", "Positive predictive value", "Negative predictive value"]
        if rows:
            yield Table("Risk threshold", columns, rows, caption=f"Other thresholds, for {self.view.lead}")

    @property
    def far_apart(self) -> bool:
        """Whether arms were given thresholds so unlike that their counts say little of which model is better."""
        medians = self.table.groupby("method")["threshold"].median()
        return self.view.evaluation.threshold is None and bool(medians.max() - medians.min() > 0.1)

    def _source(self, arm: str) -> str:
        if (given := self.view.evaluation.threshold) is None:
            return "0.5, corrected" if corrects_prior(self.view.arms[arm]) else "the default"
        return "Youden’s index" if given == "youden" else "the study"
