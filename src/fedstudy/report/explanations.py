"""The page of `fedstudy explain`: for each record, its prediction and the columns that raised and lowered it."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from fedstudy.files import write_whole
from fedstudy.outcomes.outcome import Outcome
from fedstudy.problems import counted
from fedstudy.report.metric_scale import Scale
from fedstudy.report.table import groups_of, rows_of
from fedstudy.report.templating import render
from fedstudy.report.wording.outcome_texts import TEXTS
from fedstudy.report.words import PLACES, places_for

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


def write_explanations(table: pd.DataFrame, outcome: Outcome, title: str, path: Path) -> None:
    first = table[table["row"].isin(table["row"].unique()[:MOST_RECORDS])]
    records = [_record(rows, outcome.in_units) for rows in groups_of(first, "row").values()]
    longest = max((abs(push.contribution) for record in records for push in record.pushes), default=1)
    text, total = TEXTS[outcome.kind], table["row"].nunique()
    # A contribution is in the outcome's unit, if the score is.
    places = (
        places_for(max((abs(one.score) for one in records if one.pushes), default=1)) if outcome.in_units else PLACES
    )
    names = {"records": records, "total": total, "longest": longest, "scale": Scale(places)}
    page = render("explain_page.html", title=title, outcome=outcome, text=text, **names)
    write_whole(path, page)


def _record(rows: pd.DataFrame, in_units: bool) -> Record:
    nothing = _NOTHING * (rows["contribution"].abs().max() or 1 if in_units else 1)
    pushes = [
        Push(column, value or "missing", contribution)
        for column, value, contribution in rows_of(rows, "feature", "value", "contribution")
        if abs(contribution) >= nothing
    ]
    pushes.sort(key=lambda push: -abs(push.contribution))
    shown = sorted(pushes[:MOST_COLUMNS], key=lambda push: -push.contribution)
    if rest := pushes[MOST_COLUMNS:]:
        shown.append(Push(counted(len(rest), "other column"), "", sum(push.contribution for push in rest)))
    filled = [f"{column} = {fill}" for column, fill in rows_of(rows, "feature", "filled") if fill]
    return Record(rows.iloc[0].to_dict(), shown, filled)
