"""Generated follow-up for the tests of survival."""

import numpy as np

from fedstudy.data.records import Rows
from fedstudy.outcomes.survival.survival_outcome import FROM_THE_START, SurvivalOutcome
from fedstudy.preprocess.follow_up.grid_search import GridSearch


def outcome_of(causes=1, horizons=(), censor_at=None):
    return SurvivalOutcome("status", [str(at) for at in range(causes + 1)], {}, horizons=horizons, censor_at=censor_at)


def rows_of(times, labels, entries=None, patients=None):
    size = len(times)
    values = np.column_stack([times, np.full(size, FROM_THE_START) if entries is None else entries]).astype(float)
    patients, zeros = np.arange(size) if patients is None else np.asarray(patients), np.zeros(size, dtype=np.int64)
    return Rows(np.zeros((size, 0)), np.asarray(labels), patients, zeros, zeros, values=values)


def grid_of(rows, min_count, **outcome):
    return GridSearch(min_count, outcome_of(**outcome)).alone([rows]).pick(0)
