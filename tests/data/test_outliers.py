"""The three detectors, against scipy, pandas and scikit-learn, and on the columns that defeat their plain forms."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.neighbors import LocalOutlierFactor
from sklearn.preprocessing import robust_scale

from fedstudy.data.cohort.outliers import outlying
from fedstudy.data.cohort.sample import digests, sampled
from fedstudy.data.schema import Schema

KINDS = ["iqr", "zscore", "density"]


def flags(features, *kinds):
    columns = {f"x{at}": {"type": "number"} for at in range(features.shape[1])}
    return outlying(Schema(label="y", classes=["a", "b"], columns=columns), features, kinds)


def with_gaps(values, rng, share=0.1):
    return np.where(rng.random(values.shape) < share, np.nan, values)


def test_the_rules_for_columns_match_scipy_and_pandas():
    rng = np.random.default_rng(0)
    values = with_gaps(rng.standard_t(3, (500, 3)) * [1, 1e-6, 50] + [0, 0, 1e9], rng)
    by_z = (np.abs(stats.zscore(values, nan_policy="omit")) > 3).any(axis=1)
    table = pd.DataFrame(values)
    low, high = table.quantile(0.25), table.quantile(0.75)
    by_iqr = ((table < low - 1.5 * (high - low)) | (table > high + 1.5 * (high - low))).any(axis=1).to_numpy()
    assert 0 < by_z.sum() < by_iqr.sum()
    assert (flags(values, "zscore") == by_z).all() and (flags(values, "iqr") == by_iqr).all()
    assert (flags(values, "iqr", "zscore") == by_z | by_iqr).all() and not flags(values).any()


def test_density_matches_scikit_learn():
    values = np.random.default_rng(1).standard_t(3, (600, 3)) * [1, 1000, 0.01]
    expected = LocalOutlierFactor(20).fit(robust_scale(values)).negative_outlier_factor_ < -2
    assert expected.any() and (flags(values, "density") == expected).all()


@pytest.mark.parametrize("rows", [400, 20_000])
def test_density_finds_an_impossible_pair_of_usual_values_and_does_not_blame_gaps(rows):
    rng = np.random.default_rng(2)
    height = rng.uniform(150, 190, rows)
    values = with_gaps(np.column_stack([height, height - 100 + rng.uniform(-3, 3, rows)]), rng)
    values[0] = 152, 88
    assert not flags(values, "iqr", "zscore").any()
    assert np.flatnonzero(flags(values, "density")).tolist() == [0]


@pytest.mark.parametrize("zeros", [0.6, 0.75, 0.97])
def test_a_mostly_zero_count_loses_only_its_wild_value(zeros):
    rng = np.random.default_rng(3)
    count = np.where(np.arange(1000) < 1000 * zeros, 0, rng.integers(1, 6, 1000))
    values = np.column_stack([count, rng.uniform(size=1000), np.arange(1000) % 50 == 0, np.full(1000, 0.1)])
    values[-1, 0] = 400
    assert np.flatnonzero(flags(values, *KINDS)).tolist() == [999]


def test_tied_rows_do_not_make_their_neighbours_outliers():
    rng = np.random.default_rng(4)
    values = np.vstack([rng.uniform(size=(300, 2)), np.repeat(rng.uniform(size=(5, 2)), 60, axis=0), [[4, 4]]])
    assert np.flatnonzero(flags(values, "density")).tolist() == [600]


@pytest.mark.parametrize("values", [np.zeros((0, 2)), np.array([[1.0], [2], [3], [900]]), np.full((99, 2), np.nan)])
def test_too_few_values_flag_nothing(values):
    assert flags(values, *KINDS).tolist() == [False] * len(values)


def test_categories_are_never_outliers():
    schema = Schema(label="y", classes=["a", "b"], columns={"c": {"type": "category", "levels": list("abcdefgh")}})
    assert not outlying(schema, np.array([[0.0], [1], [2]] * 50 + [[7]]), KINDS).any()


@pytest.mark.parametrize("kind", KINDS)
def test_the_order_of_rows_has_no_say(kind):
    rng = np.random.default_rng(5)
    values, order = with_gaps(rng.standard_t(2, (4000, 3)).round(1), rng), rng.permutation(4000)
    found = flags(values, kind)
    assert found.any() and (flags(values[order], kind) == found[order]).all()


def test_a_sample_is_fair_and_owes_nothing_to_order():
    rng = np.random.default_rng(6)
    values = np.column_stack([np.arange(20_000) // 2 * (np.arange(20_000) >= 8000), np.ones(20_000)])
    shuffled = rng.permutation(values)
    sample = values[sampled(digests(values), 1000)]
    assert (sample == shuffled[sampled(digests(shuffled), 1000)]).all()
    assert (sample[:, 0] == 0).mean() == pytest.approx(0.4, abs=0.002)
    assert stats.kstest(sample[sample[:, 0] > 0, 0], stats.uniform(4000, 6000).cdf).pvalue > 0.01
