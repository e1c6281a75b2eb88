"""A finished results folder, read back."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fedstudy.files import read_table
from fedstudy.outcomes.classes.class_metrics import METRICS
from fedstudy.predict.digests import changed
from fedstudy.problems import Problem, StudyError
from fedstudy.results.run_record import read_record

_TESTED = " ".join(f"test_{metric}" for metric in METRICS)
COLUMNS = {
    name: ["variant", *columns.split()]
    for name, columns in {
        "metrics": "method site repeat fold seed metric value n note",
        "summary": "method site metric mean sd low high",
        "comparisons": "site method reference metric difference low high p p_adjusted test verdict note",
        "history": "method site repeat fold seed round part metric value",
        "cohort": "site section item level statistic value",
        "curves": "method site curve class x y n",
        "confusion": "method site part true predicted count",
        "coefficients": "method site term estimate std_error odds_ratio low high p class note",
        "spread": "method metric sites mean sd lowest highest tau low high",
        "thresholds": "method site repeat fold seed threshold",
        "training_rows": "method site step item level statistic before after",
        "importance": "method feature kind value sd rank rank_low rank_high top_five",
        "privacy": "method site epsilon delta noise_multiplier sample_rate steps rows models total_epsilon patients",
        "classic_tests": "site metric test method reference test_statistic p",
        "validation": "method repeat fold seed metric value",
        "ensemble": "method site copy repeat fold seed score weight",
        "selection": f"stage method candidate chosen epochs kept_epoch metric validation {_TESTED} note",
        "subgroups": "method site column level metric mean sd low high n note",
    }.items()
}
_NUMBERS = "repeat fold seed round value n mean sd low high difference p p_adjusted x y count test_statistic"
_NUMBERS += " estimate std_error odds_ratio sites lowest highest tau threshold before after"
_NUMBERS += " rank rank_low rank_high top_five"
_NUMBERS += " epsilon delta noise_multiplier sample_rate steps rows models total_epsilon patients"
_NUMBERS += f" score weight stage chosen epochs kept_epoch validation {_TESTED}"
# Columns that older folders lack. They are read as missing numbers.
_ADDED = {"privacy": {"patients"}}


@dataclass(frozen=True, eq=False)
class Results:
    """The folder's tables, each named as its CSV file is. Missing text is "", and a missing number NaN."""

    folder: Path
    metrics: pd.DataFrame
    summary: pd.DataFrame
    comparisons: pd.DataFrame
    history: pd.DataFrame
    cohort: pd.DataFrame
    curves: pd.DataFrame
    confusion: pd.DataFrame
    coefficients: pd.DataFrame
    spread: pd.DataFrame
    thresholds: pd.DataFrame
    training_rows: pd.DataFrame
    importance: pd.DataFrame
    privacy: pd.DataFrame
    classic_tests: pd.DataFrame
    validation: pd.DataFrame
    ensemble: pd.DataFrame
    selection: pd.DataFrame
    subgroups: pd.DataFrame


def read_results(folder: Path) -> Results:
    record = read_record(folder)
    if record.status != "complete":
        raise StudyError(
            Problem(str(folder), "This run has not finished.", "Repeat its `fedstudy run` command to resume it.")
        )
    if altered := changed(folder, {name: digest for name, digest in record.digests.items() if name.endswith(".csv")}):
        raise StudyError(*(_altered(folder / name) for name in altered))
    tables = {}
    for name, columns in COLUMNS.items():
        path = folder / f"{name}.csv"
        try:
            # Without a digest, this is the only sign of a table that was cut short.
            if not record.digests and not path.read_bytes().endswith(b"\n"):
                raise StudyError(_altered(path))
            lacking = _ADDED.get(name, set()).difference(pd.read_csv(path, nrows=0).columns)
            held = [column for column in columns if column not in lacking]
            tables[name] = read_table(path, held, numbers=_NUMBERS.split()).reindex(columns=columns)
        except (OSError, ValueError):
            raise StudyError(_altered(path)) from None
    return Results(folder, **tables)


def _altered(path: Path) -> Problem:
    cause = "This table is missing, or is no longer as fedstudy wrote it."
    return Problem(str(path), cause, "Restore it, or run the study into a new folder.")
