"""The tables of a results folder: which there are, writing them, and reading them back."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from fedstudy.data.schema import Schema
from fedstudy.files import write_table
from fedstudy.predict.digests import changed
from fedstudy.problems import Problem, StudyError
from fedstudy.results.analysis import Analysis
from fedstudy.results.regression.effect_tables import BALANCE, EFFECTS, OVERLAP, WEIGHTED_CURVES
from fedstudy.results.regression.imputation_table import IMPUTATION
from fedstudy.results.regression.meta_tables import HETEROGENEITY, SITE_ESTIMATES
from fedstudy.results.regression.term_tables import JOINT_TESTS, SPLINE_CURVES
from fedstudy.results.regression.update_table import UPDATES
from fedstudy.results.run_record import read_record
from fedstudy.results.site_signal_table import SITE_SIGNAL
from fedstudy.results.survival.curve_tables import LOG_RANK, SURVIVAL_CURVES, SURVIVAL_MEDIANS
from fedstudy.results.survival.hazards_table import PROPORTIONAL_HAZARDS
from fedstudy.results.tables.calibration_table import CALIBRATION
from fedstudy.results.tables.class_tables import CONFUSION, CURVES, THRESHOLDS, VALIDATION
from fedstudy.results.tables.cohort_table import COHORT, COHORT_BY_OUTCOME
from fedstudy.results.tables.comparison_tables import CLASSIC_TESTS, COMPARISONS
from fedstudy.results.tables.metric_tables import METRICS, POOLED_SITES, SPREAD, SUMMARY
from fedstudy.results.tables.model_tables import COEFFICIENTS, ENSEMBLE, HISTORY, IMPORTANCE
from fedstudy.results.tables.optimism_table import OPTIMISM
from fedstudy.results.tables.privacy_table import PRIVACY
from fedstudy.results.tables.result_table import ResultTable
from fedstudy.results.tables.selection_table import SELECTION
from fedstudy.results.tables.subgroup_table import SUBGROUP_DIFFERENCES, SUBGROUPS
from fedstudy.results.tables.training_rows_table import TRAINING_ROWS

SHAREABLE = "shareable"  # the folder of a simulation's descriptions of its patients, as real hospitals would give them
TABLES = (
    COMPARISONS,
    SUMMARY,
    METRICS,
    OPTIMISM,
    COHORT,
    COHORT_BY_OUTCOME,
    SURVIVAL_CURVES,
    SURVIVAL_MEDIANS,
    LOG_RANK,
    CURVES,
    CALIBRATION,
    SUBGROUPS,
    SUBGROUP_DIFFERENCES,
    SPREAD,
    POOLED_SITES,
    SITE_SIGNAL,
    THRESHOLDS,
    TRAINING_ROWS,
    IMPORTANCE,
    CONFUSION,
    COEFFICIENTS,
    UPDATES,
    IMPUTATION,
    JOINT_TESTS,
    SPLINE_CURVES,
    HETEROGENEITY,
    SITE_ESTIMATES,
    PROPORTIONAL_HAZARDS,
    EFFECTS,
    BALANCE,
    OVERLAP,
    WEIGHTED_CURVES,
    HISTORY,
    PRIVACY,
    CLASSIC_TESTS,
    VALIDATION,
    SELECTION,
    ENSEMBLE,
)


class Results:
    """A finished run's `folder`, and each of its tables as a DataFrame, such as `results.summary`.

    A table with no file is empty. Missing text is "", and a missing number is NaN.
    """

    def __init__(self, folder: Path, **tables: pd.DataFrame) -> None:
        self.folder, self.tables = folder, tables

    def __getattr__(self, name: str) -> pd.DataFrame:
        if name == "tables" or name not in self.tables:
            raise AttributeError(f"The results have no table {name!r}")
        return self.tables[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.tables]


DESCRIPTIONS = (COHORT, COHORT_BY_OUTCOME, SURVIVAL_CURVES, SURVIVAL_MEDIANS, LOG_RANK)


def write_tables(folder: Path, analyses: Sequence[Analysis], tables: Sequence[ResultTable] = ()) -> list[Path]:
    """Writes those that have rows, of these tables or else of all, and returns their files."""
    written = []
    for table in tables or TABLES:
        if len(rows := table.make(analyses)):
            written.append(folder / table.file)
            write_table(written[-1], rows)
    return written


def load_results(folder: str | Path) -> Results:
    """Reads a finished run's tables. Raises StudyError if one has been lost or changed since."""
    record = read_record(folder := Path(folder))
    if record.status != "complete":
        remedy = "Repeat its `fedstudy run` command to resume it."
        raise StudyError(Problem(str(folder), "This run has not finished.", remedy))
    written = {name: digest for name, digest in record.digests.items() if name.endswith(".csv")}
    if altered := changed(folder, written):
        raise StudyError(*(_altered(folder / name) for name in altered))
    schemas = (Schema.model_validate(variant["data"]) for variant in record.study["variants"].values())
    metrics, tables = [metric for schema in schemas for metric in schema.outcome.metrics], {}
    for table in TABLES:
        try:
            found = table.read(folder, metrics) if table.file in written else table.completed(pd.DataFrame(), metrics)
        except (OSError, ValueError):
            raise StudyError(_altered(folder / table.file)) from None
        tables[table.name] = found
    return Results(folder, **tables)


def _altered(path: Path) -> Problem:
    cause = "This table is missing, or is no longer as fedstudy wrote it."
    return Problem(str(path), cause, "Restore it, or run the study into a new folder.")
