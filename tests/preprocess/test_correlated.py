"""Near-duplicate columns, against pandas and scipy."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats.contingency import association

from fedstudy.data.cohort.association import Association
from fedstudy.data.records import Rows
from fedstudy.data.schema import Schema
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.preprocess.steps.correlated import Correlated
from fedstudy.preprocess.steps.encode import Count

NUMBER = {"type": "number"}


def category(levels, ordered=False):
    return {"type": "category", "levels": [f"l{at}" for at in range(levels)], "ordered": ordered}


def schema_of(kinds):
    return Schema(label="y", classes=["a", "b"], columns={f"x{at}": kind for at, kind in enumerate(kinds)})


def strengths(kinds, values):
    measure = Association(list(schema_of(kinds).columns.values()))
    return measure.strengths(measure.sums(values, np.nanmean(values, axis=0)))[0]


def dropped_for(kinds, columns, threshold=0.95, sites=3):
    schema, state = schema_of(kinds), {}
    parts = np.array_split(np.column_stack(columns).astype(float), sites)
    held = [Rows(part, *np.zeros((4, len(part)), dtype=np.int64)) for part in parts]
    for step in (Count(schema, Preprocess()), Correlated(schema, threshold)):
        sums = [step.summarise(state, rows) for rows in held]
        state = step.update(state, {name: sum(one[name].astype(float) for one in sums) for name in sums[0]})
    return state["dropped_for"].tolist()


def test_numbers_match_pandas_on_the_rows_that_have_both_however_large():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(300, 4)) @ rng.normal(size=(4, 4)) * 100).round()
    values[:, 3] = values[:, 0] > 0
    values[rng.random(values.shape) < 0.2] = np.nan
    found = strengths([NUMBER] * 3 + [category(2)], values + np.array([1e13, 0, -1e12, 0]))
    np.testing.assert_allclose(found, pd.DataFrame(values).corr().abs(), atol=1e-8)


def test_categories_match_scipy():
    rng = np.random.default_rng(1)
    first = rng.integers(4, size=400)
    values = np.column_stack([first, np.where(rng.random(400) < 0.3, rng.integers(4, size=400), first), first % 2])
    values = np.where(rng.random(values.shape) < 0.1, np.nan, values)
    found = strengths([category(4), category(6), category(2)], values)
    assert found[0, 1] == pytest.approx(association(pd.crosstab(values[:, 0], values[:, 1]).to_numpy()))
    nested = association(pd.crosstab(values[:, 0], values[:, 2]).to_numpy())
    assert nested == pytest.approx(1) and found[2, 0] == found[0, 2] == pytest.approx(nested / np.sqrt(3))


@pytest.mark.parametrize("sites", [1, 4])
def test_only_true_duplicates_are_dropped_at_1(sites):
    rng = np.random.default_rng(2)
    heat, stage = rng.normal(37, 1, 200), rng.integers(5, size=200)
    kinds = [NUMBER, category(5, True), NUMBER, category(5), category(2), NUMBER, NUMBER, NUMBER, NUMBER]
    constant = np.full(200, 0.1)
    columns = [heat, stage, 32 - heat * 1.8, (stage * 2) % 5, stage > 2, stage + 1, heat.round(1), constant, constant]
    assert dropped_for(kinds, columns, 1, sites) == [-1, -1, 0, 1, -1, 1, -1, -1, -1]


def test_a_column_is_dropped_only_for_one_that_is_kept():
    first, step, another = np.random.default_rng(3).normal(size=(3, 5000))
    columns = [first, first + 0.27 * step, first + 0.27 * step + 0.27 * another]
    near = np.corrcoef(columns)
    assert min(near[0, 1], near[1, 2]) > 0.95 > near[0, 2]
    assert dropped_for([NUMBER] * 3, columns) == [-1, 0, -1]


def test_too_few_shared_rows_prove_nothing():
    values = np.arange(200.0)
    sparse = np.where(values < 40, values, np.nan)
    assert dropped_for([NUMBER] * 2, [values[:19], values[:19]]) == [-1, -1]
    assert dropped_for([NUMBER] * 2, [sparse, values]) == [-1, -1]
    assert dropped_for([NUMBER] * 2, [values, sparse]) == [-1, 0]
    assert dropped_for([category(30)] * 2, [values[:30], values[:30][::-1]]) == [-1, -1]
