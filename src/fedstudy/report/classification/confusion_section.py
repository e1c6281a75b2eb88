"""Confusion matrices over all sites, and what they say of each class."""

import numpy as np

from fedstudy.arrays import Floats
from fedstudy.methods.method import ALL
from fedstudy.outcomes.classes.class_metrics import Rate, class_rates
from fedstudy.outcomes.classes.class_outcome import ClassOutcome
from fedstudy.report.section import Section
from fedstudy.report.table import Cell, Row, Table, rows_of, undefined
from fedstudy.report.words import count, percent, score

# Each rate, with the footnote for a class of which it has no value.
_RATES: dict[Rate, str] = {
    "precision": "No record is predicted to be of this class. The means count that as 0, if the class occurs.",
    "recall": "No record is of this class, so the means leave it out.",
    "f1": "No record is of this class, so the means leave it out.",
}
_SHADES = 5  # as in report.css


class Confusion(Section):
    id, heading, reads = "confusion", "Confusion matrices", "confusion"

    @property
    def applies(self) -> bool:
        return bool(self.view.tested) and isinstance(self.view.outcome, ClassOutcome)

    @property
    def summed(self) -> bool:
        """Whether counts are summed over trials. Few records have means such as 2.3, which are harder to read."""
        return self.view.schema.modality.few_records

    @property
    def may_call_no_case(self) -> bool:
        """Whether some arm's risks are held to 0.5, which few reach if the outcome is rare."""
        view = self.view
        unset = view.outcome.has_threshold and view.evaluation.threshold is None
        unbalanced = any(not arm.training.balance for arm in view.arms.values())
        return unset and unbalanced and view.schema.modality.columns_predict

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
