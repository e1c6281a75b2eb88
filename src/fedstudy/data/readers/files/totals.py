"""Rows of totals or means that have no label, and are known by their arithmetic."""

import numpy as np
import pyarrow.compute as pc

from fedstudy.data.cells import Cells
from fedstudy.data.readers.files.layout import LAST_ROWS, Table, rows_named
from fedstudy.problems import Problem

_MOST_COLUMNS = 50  # these many show it, however wide the table
_MANY_TERMS = 10  # no patient's value is by chance the sum of so many others


def check_totals(table: Table) -> list[Problem]:
    columns, count = list(table.columns.values())[:_MOST_COLUMNS], len(table.lines)
    for row in range(max(count - LAST_ROWS, 2), count):
        if _sums_up(columns, row):
            cause = (
                f"It seems to end with totals or means of the rows above, in {rows_named(table.lines[row : row + 1])}."
            )
            return [Problem(table.name, cause, "Delete what lies below the last patient.")]
    return []


def _sums_up(columns: list[Cells], row: int) -> bool:
    sums = means = others = words = 0
    unusual_gap = sure = False
    for cells in columns:
        text, value = cells.texts[cells.rows[row]].as_py(), cells.values[cells.rows[row]]
        if not text:
            filled = pc.not_equal(cells.texts, "").to_numpy(zero_copy_only=False)
            unusual_gap |= bool(filled[cells.rows[:row]].mean() > 0.9)
            continue
        if np.isnan(value):
            words += 1
            continue
        above = cells.values[cells.rows[:row]]
        above = above[np.isfinite(above)]
        terms, decimals = np.count_nonzero(above), len(text.replace(",", ".").partition(".")[2])
        rounding = 0.5001 * 10.0 ** -min(decimals, 8)
        with np.errstate(over="ignore", invalid="ignore"):
            if terms > 1 and value > above.max() and above.min() >= 0 and abs(above.sum() - value) <= rounding:
                sums += 1
                sure |= bool(terms >= _MANY_TERMS and value > 3 * above.max() and value >= 100)
            elif terms > 1 and decimals and value not in above and abs(above.mean() - value) <= rounding:
                means += 1
            else:
                others += 1
    return sure or (unusual_gap and not words and sums + means > max(others, 1))
