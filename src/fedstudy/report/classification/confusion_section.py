"""Confusion matrices over all sites, and what they say of each class."""

import numpy as np

from fedstudy.arrays import Floats
from fedstudy.methods.method import ALL
from fedstudy.outcomes.classes.class_metrics import Rate, class_rates
from fedstudy.report.table import Cell, Row, Table, undefined
from fedstudy.report.view import View, rows_of
from fedstudy.report.words import count, percent, score

_RATES: dict[Rate, str] = {
    "precision": "No record is predicted to be of this class. The means count that as 0, if the class occurs.",
    "recall": "No record is of this class, so the means leave it out.",
    "f1": "No record is of this class, so the means leave it out.",
}
_SHADES = 5  # as in report.css


def confusion(view: View, part: str) -> list[tuple[Table, Table]]:
    """For each arm, its matrix and its rates by class."""
    table, classes = view.tables.confusion, view.classes
    chosen = table[(table["site"] == ALL) & (table["part"] == part)]
    # A few scans have means such as 2.3, which are harder to read than their sums.
    times = view.record.trials if view.kind == "volume" else 1
    matrices: dict[str, Floats] = {}
    for arm, true, predicted, records in rows_of(chosen, "method", "true", "predicted", "count"):
        matrix = matrices.setdefault(arm, np.zeros((len(classes), len(classes))))
        matrix[classes.index(true), classes.index(predicted)] = records * times
    return [
        (_matrix(matrix, classes, str(view.arms[arm])), _by_class(matrix, classes)) for arm, matrix in matrices.items()
    ]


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
