"""The page of `fedstudy explain`: for each record, its risk and the columns that raised and lowered it."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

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
    first: dict[Hashable, Any]  # its first row of explanations.csv, for the columns that all its rows share
    pushes: list[Push]
    filled: list[str]  # its gaps, with what stood in for each

    @property
    def score(self) -> float:
        return float(self.first["baseline"]) + sum(push.contribution for push in self.pushes)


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
    filled = [f"{column} = {fill}" for column, fill in rows_of(rows, "feature", "filled") if fill]
    return Record(rows.iloc[0].to_dict(), shown, filled)
