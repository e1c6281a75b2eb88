"""Figures of many columns at once, against one column at a time."""

import numpy as np
import pandas as pd
import pytest

from fedstudy.data.cohort.column_blocks import Rising, cell_counts, column_blocks, variety_of
from fedstudy.federation.limits import Limits
from fedstudy.privacy.small_counts import hidden_cells


@pytest.fixture(params=[1, 3], ids=["one row each", "several"])
def table(request, monkeypatch):
    """Returns features with ties and gaps, in several blocks, and their patients."""
    monkeypatch.setattr("fedstudy.data.cohort.column_blocks._BLOCK_CELLS", 150)
    rng = np.random.default_rng(0)
    features = rng.integers(0, rng.choice([1, 3, 500], 21), (60, 21)).astype(float)
    features[rng.random(features.shape) < rng.choice([0, 0.3, 1], 21, p=[0.4, 0.5, 0.1])] = np.nan
    return features, np.arange(60) // request.param


def test_quantiles_and_moments_are_those_of_pandas(table):
    frame = pd.DataFrame(table[0])
    for own, block in column_blocks(table[0], range(21)):
        rising, part = Rising.of(block), frame.iloc[:, own]
        np.testing.assert_allclose(rising.quantiles([0.25, 0.5]), part.quantile([0.25, 0.5]).T)
        np.testing.assert_allclose(rising.means_and_sds(less=1), [part.mean(), part.std()])


def test_patients_are_counted_once_at_the_commonest_value_and_away_from_it(table):
    (features, patients), places, rows = table, [0, 1, 2, 5, 7, 8, 9, 10, 11, 13, 20], np.arange(3, 60, 2)
    for at, *found in zip(places, *variety_of(features, places, patients, rows), strict=True):
        values = pd.Series(features[rows, at])
        usual = values.mode().min()
        marks = values == usual, values.notna() & (values != usual), values.isna(), values.notna()
        np.testing.assert_equal(found, [usual, *(len(set(patients[rows][own])) for own in marks)])


def test_levels_and_gaps_are_counted_by_record_and_by_patient(table):
    features, patients = table
    levels = np.where(np.nan_to_num(features).max(axis=0) < 3, 3, 0) * (np.arange(21) > 5)
    expected = [
        (own.sum(), len(set(patients[own])))
        for values, size in zip(features.T, levels, strict=True)
        for own in [*([values == level for level in range(size)] or [~np.isnan(values)]), np.isnan(values)]
    ]
    np.testing.assert_equal(cell_counts(features, levels, patients).T, expected)


def test_each_table_hides_its_own_counts():
    tables = [[3, 8, 9, 20], [7, 0, 9], [0, 30, 4, 30], [4, 4, 4, 4, 5, 6]]
    counts, starts = np.concatenate(tables), np.cumsum([0, *map(len, tables)])
    hidden = hidden_cells(counts, counts, starts, Limits(min_count=5))
    assert "".join(".H"[one] for one in hidden.tolist()) == "HHH." + "..." + ".HH." + "HHHHH."
