import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from searches import searched

from fedstudy.data.schema import Schema
from fedstudy.federation.limits import Rules
from fedstudy.models.trees.boosting import Boosting
from fedstudy.preprocess.fitted import Scaling
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.preprocess.steps.bins import BEYOND, Bins, singles

SCHEMA = Schema.model_validate({"label": "y", "classes": ["a", "b"], "columns": {"x": {"type": "number"}}})
RNG = np.random.default_rng(0)


def fitted(*sites, bins=256):
    settings = Preprocess(impute="none", scale="none")
    pipeline = Pipeline(SCHEMA, settings, None, Boosting(bins=bins).steps, rules=Rules(min_count=5))
    zeros = np.zeros((1, 1))
    state = Scaling(fill=zeros, centre=zeros, factor=zeros + 1, typical=zeros).arrays()
    return Bins.of(searched(pipeline.steps()[-1], sites, state))


def edges(*sites, bins=256):
    found = fitted(*sites, bins=bins).edges[0]
    return found[found < BEYOND]


@pytest.mark.parametrize("bins", [2, 16, 256])
@pytest.mark.parametrize(
    "values",
    [
        RNG.normal(size=50_000),
        RNG.lognormal(0, 6, 50_000),
        RNG.normal(2_015, 2, 50_000),
        RNG.normal(-3e-9, 1e-10, 50_000),
        np.append(RNG.normal(1, 0.001, 45_000), RNG.normal(0, 1e6, 5_000)),
    ],
    ids=["normal", "many decades", "far from zero", "tiny", "a peak in wide tails"],
)
def test_bins_hold_about_equal_rows(values, bins):
    counts = np.bincount(fitted(values, bins=bins).codes(values[:, None])[0])[1:]
    assert 0.9 * bins <= len(counts) <= bins
    assert counts.max() < 2 * len(values) / bins


def test_each_common_value_gets_a_bin_with_round_edges_between():
    ages = np.repeat(np.arange(18.0, 100), RNG.integers(9, 300, 82))
    np.testing.assert_array_equal(edges(ages), np.arange(18.5, 99))
    np.testing.assert_array_equal(edges([0] * 100_000 + [1] * 9 + [2] * 9), [0.5, 1.5])


def test_a_crowded_value_leaves_its_share_of_bins_to_the_rest():
    assert len(edges(np.append(np.zeros(90_000), RNG.gamma(2, 3, 10_000)), bins=64)) > 55


@pytest.mark.parametrize("decimals", [0, 1, 2, 3, 9])
@pytest.mark.parametrize("rows", [30, 400, 30_000])
def test_edges_are_round_numbers_that_owe_nothing_to_a_patients_last_digits(decimals, rows):
    values = np.random.default_rng(rows).normal(120, 20, rows).round(decimals)
    found = edges(values)
    assert 3 <= len(found) < rows / 5
    # Everyone who is alone in a value, and not at an edge, moves a little.
    lone = (np.unique(values, return_counts=True)[1] == 1)[np.unique(values, return_inverse=True)[1]]
    np.testing.assert_array_equal(edges(values + 1e-7 * lone), found)


@pytest.mark.parametrize("values", [[], [np.nan] * 9, [7] * 90, [1, 2, 3]])
def test_too_little_gives_one_bin(values):
    assert len(edges(values)) == 0


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.floats(-1e150, 1e150) | st.just(np.nan), st.integers(1, 12)), max_size=40),
    st.integers(0, 200),
    st.integers(2, 30),
)
@settings(deadline=None, max_examples=60)
def test_any_values_give_rising_edges_however_they_are_dealt(runs, cut, bins):
    values = np.array([value for value, repeats in runs for _ in range(repeats)])
    found = edges(values, bins=bins)
    assert (found[1:] > found[:-1]).all() and len(found) < bins
    np.testing.assert_array_equal(found, edges(values[cut:], values[:cut][::-1], bins=bins))
    codes = fitted(values, bins=bins).codes(values[:, None])[0]
    np.testing.assert_array_equal(codes, np.where(np.isnan(values), 0, 1 + (singles(values)[:, None] >= found).sum(1)))
