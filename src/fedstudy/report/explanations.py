"""The page of `fedstudy explain`: for each record, its risk and the columns that raised and lowered it."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from fedstudy.files import write_whole
from fedstudy.problems import counted
from fedstudy.report.table import groups_of, rows_of
from fedstudy.report.templating import render

MOST_RECORDS = 100
MOST_COLUMNS = 10
_NOTHING = 1e-6  # scores are rounded to float32, so a smaller contribution is noise


class Push(NamedTuple):
    column: str
    value: str
    contribution: float


class Record(NamedTuple):
    row: int
    id: str
    predicted: str
    about: str  # the class whose risk is explained
    risk: float
    baseline: float
    pushes: list[Push]
    filled: list[str]  # its gaps, with what stood in for each
    reason: str  # why it has no risk, if it has none

    @property
    def score(self) -> float:
        return self.baseline + sum(push.contribution for push in self.pushes)


def write_explanations(table: pd.DataFrame, title: str, path: Path) -> None:
    first = table[table["row"].isin(table["row"].unique()[:MOST_RECORDS])]
    records = [_record(rows) for rows in groups_of(first, "row").values()]
    longest = max((abs(push.contribution) for record in records for push in record.pushes), default=1)
    page = render("explain_page.html", title=title, records=records, total=table["row"].nunique(), longest=longest)
    write_whole(path, page)


def _record(rows: pd.DataFrame) -> Record:
    pushes = [
        Push(column, value or "missing", contribution)
        for column, value, contribution in rows_of(rows, "feature", "value", "contribution")
        if abs(contribution) >= _NOTHING
    ]
    pushes.sort(key=lambda push: -abs(push.contribution))
    shown = sorted(pushes[:MOST_COLUMNS], key=lambda push: -push.contribution)
    if rest := pushes[MOST_COLUMNS:]:
        shown.append(Push(counted(len(rest), "other column"), "", sum(push.contribution for push in rest)))
    one = rows.iloc[0]
    filled = [f"{column} = {fill}" for column, fill in rows_of(rows, "feature", "filled") if fill]
    return Record(
        one["row"],
        str(one["id"]),
        one["predicted"],
        one["class"],
        one["risk"],
        one["baseline"],
        shown,
        filled,
        one["reason"],
    )
