"""Generated patients and small studies, as fedstudy.testing has them, and what only our own tests need."""

import subprocess
import sys

import pandas as pd

from fedstudy.data.schema import Schema
from fedstudy.outcomes.counts import Scored
from fedstudy.outcomes.marks import Marks
from fedstudy.study.catalogue import METHODS, MODELS
from fedstudy.testing.sample_study import COLUMNS, NO_RULES, patients, train, write_study
from fedstudy.testing.suite import arm
from fedstudy.testing.suite import arms_with as every_pair

__all__ = ["COLUMNS", "NO_RULES", "arm", "every_pair", "patients", "train", "write_study"]


def scorable(table):
    """Without the rows that are too empty for a saved model to give a risk."""
    return table[table[list(COLUMNS)].isna().sum(axis=1) <= 2].copy()


def rows(table, **wanted):
    return table[(table[list(wanted)] == pd.Series(wanted)).all(axis=1)]


def one(table, **wanted):
    (row,) = (row for _, row in rows(table, **wanted).iterrows())
    return row


def fedstudy(*arguments, cwd=None):
    command = [sys.executable, "-m", "fedstudy", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def every_method(validating=False):
    """One arm for each method in the catalogue, with the first model that it accepts. An ensemble needs validation."""
    return {
        name: arm(name, next(model for model, kind in MODELS.items() if issubclass(kind, method.needs)))
        for name, method in METHODS.items()
        if (validating or name != "ensemble") and not method.is_given
    }


def outcome_of(classes=2):
    return Schema(label="y", classes=list(range(classes)), columns={"x": {"type": "number"}}).outcome


def outcome_with(kind, horizons=(), **keys):
    return Schema(outcome=kind, label="y", columns={"x": {"type": "number"}}, **keys).with_horizons(horizons).outcome


def marks_of(logits, labels, bars, *binning, **more):
    return Marks.of(outcome_of(logits.shape[1]), Scored(logits, labels, bars), *binning, **more)
