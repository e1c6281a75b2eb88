from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from searches import rows_of, searched

from fedstudy.data.schema import Schema
from fedstudy.federation.limits import Rules
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.preprocess.steps.bisection import POINTS
from fedstudy.preprocess.steps.quantiles import Bounds, Medians

RNG = np.random.default_rng(0)


def median(*sites, min_count=5, **more):
    return searched(Medians(min_count, [0]), sites, **more)["middle"].mean()


def bounds(*sites, min_count=5, **more):
    return searched(Bounds(min_count, [0]), sites, **more)["bounds"][0]


@pytest.mark.slow
@given(
    st.lists(st.floats(-1e9, 1e9).map(lambda one: round(one, 6)) | st.sampled_from([0.0, 1.0, np.nan]), max_size=30),
    st.integers(0, 30),
)
def test_with_no_rules_the_median_and_bounds_over_two_sites_are_the_pooled_ones(values, cut):
    values = np.array([*values, 2.5])
    assert median(*np.split(values, [cut]), min_count=1) == pytest.approx(np.nanmedian(values), rel=1e-14)
    found = bounds(*np.split(values, [cut]), min_count=1)
    assert found == pytest.approx([np.nanmin(values), np.nanmax(values)], rel=1e-14)


@pytest.mark.parametrize("rows", [30, 400, 20_001])
@pytest.mark.parametrize("draw", [RNG.normal, RNG.lognormal, lambda size: RNG.normal(2e9, 1, size)])
def test_a_median_is_within_a_cell_of_the_middle_and_is_nobodys_value(draw, rows):
    values = draw(size=rows)
    found = median(values)
    assert abs((values < found).sum() - rows / 2) <= 5 and found not in values
    assert median(values[7:], values[:7]) == found


@pytest.mark.parametrize("decimals", [0, 1, 2])
def test_a_median_that_many_patients_share_is_exact(decimals):
    values = RNG.normal(7, 1, 20_001).round(decimals)
    assert median(values) == np.median(values)
    assert median(np.append(np.zeros(600), values[:400])) == 0


@pytest.mark.parametrize("find", [median, bounds])
def test_the_oldest_patient_could_be_older_for_all_that_the_counts_show(find):
    ages, seen = RNG.normal(60, 10, 500).round(), {104: [], 109: []}
    for oldest, log in seen.items():
        find([*ages, oldest], seen=lambda state, total, log=log: log.append((state.get(POINTS), total.get("below"))))
    for one, other in zip(seen[104][2:], seen[109][2:], strict=True):
        np.testing.assert_array_equal(one[0], other[0])
        np.testing.assert_array_equal(one[1], other[1])


def test_bounds_leave_patients_beyond_them_unless_many_share_the_extreme():
    values = RNG.normal(60, 10, 500)
    low, high = bounds(values)
    assert 2 <= (values < low).sum() <= 9 and 2 <= (values > high).sum() <= 9
    assert bounds(RNG.integers(0, 4, 500)).tolist() == [0, 3]


def test_one_patients_many_records_are_not_a_crowd():
    others = RNG.normal(60, 10, 40)
    values = [*others, *[61.37] * 100]
    assert median(values) == 61.37
    assert abs(median(rows_of(values, [*range(40), *[40] * 100])) - 61.37) > 0.01


def passes_of(values):
    asked = []
    return median(*np.array_split(values, 3), seen=lambda state, total: asked.append(total)), asked


@pytest.mark.parametrize("decimals", [0, 1, 2])
def test_a_cell_with_room_for_one_recorded_value_is_not_asked_about_again(decimals):
    values = np.random.default_rng(1).normal(54, 9, 700).round() / 10**decimals
    found, asked = passes_of(values)
    assert found == np.median(values) and len(asked) <= 9


def test_the_sites_say_no_more_of_decimal_places_than_the_sum_does():
    """One patient's age has a fraction, which the sum has too. No answer says that it is only one patient's."""
    ages = np.random.default_rng(1).normal(54, 9, 700).round()
    assert not passes_of(np.append(ages, 61.3))[1][1]["finer"].any()


def test_fractions_that_cancel_in_the_sum_are_still_found():
    assert passes_of(np.repeat([53.0, 54.25, 54.75, 56.0], [10, 40, 40, 5]))[0] == 54.25


@pytest.mark.parametrize("shape", ["normal", "lognormal", "standard_cauchy"])
def test_looking_ahead_finds_the_same_median_in_fewer_passes(shape, monkeypatch):
    values = getattr(np.random.default_rng(2), shape)(size=30_000)
    found, asked = passes_of(values)
    monkeypatch.setattr(Medians, "halvings_at_once", 1)
    plainly, all_asked = passes_of(values)
    assert found == plainly and abs((values < found).sum() - 15_000) < 10
    assert len(asked) <= 10 < len(all_asked)


@pytest.mark.parametrize("seed", range(20))
def test_a_stretch_is_cut_several_times_at_once_only_if_it_is_crowded_and_far_from_the_extremes(seed):
    rng, earlier, most = np.random.default_rng(seed), np.array([]), 0
    tied = np.repeat(rng.normal(size=2), rng.integers(200, size=2))
    values, asked = np.concatenate([rng.lognormal(0, 2, rng.integers(20, 400)), tied]), []
    median(values, seen=lambda state, total: asked.append(state.get(POINTS)))
    for points in asked[2:]:
        new = np.setdiff1d(points, [*earlier, np.inf])
        for low, high in pairwise([-np.inf, *earlier, np.inf]):
            parts, within = ((low < new) & (new < high)).sum() + 1, ((low <= values) & (values < high)).sum()
            assert parts == 1 or within > 8
            assert parts <= 2 or (within >= 5 * parts and min((values < low).sum(), (values >= high).sum()) >= 5)
            most = max(most, parts)
        earlier = np.union1d(earlier, new)
    assert most > 1


def alone_between(values, step):
    """The narrowest stretch in which the counts of a search show one patient."""
    asked = []
    searched(step, [values], seen=lambda state, total: asked.extend(np.ravel(state.get(POINTS, []))))
    points = np.setdiff1d(asked, np.inf)
    return np.diff(points)[np.diff(np.sort(values).searchsorted(points)) == 1].min(initial=np.inf)


@pytest.mark.parametrize("lone", range(121, 140))
def test_looking_ahead_does_not_close_in_on_a_value_that_one_patient_has(lone, monkeypatch):
    """Pressures are written to the nearest ten, but for one."""
    values = np.append(np.random.default_rng(3).normal(130, 18, 2_000).round(-1), lone)
    width = alone_between(values, Medians(5, [0]))
    monkeypatch.setattr(Medians, "halvings_at_once", 1)
    assert width >= min(alone_between(values, Medians(5, [0])), 5)


@pytest.mark.parametrize(("seen", "most"), [(False, 7), (True, 1)])
def test_where_one_sites_counts_can_be_seen_a_pass_cuts_a_stretch_only_once(seen, most):
    schema = Schema.model_validate({"label": "y", "classes": ["no", "yes"], "columns": {"age": {"type": "number"}}})
    steps = Pipeline(schema, Preprocess(), rules=Rules(min_count=5, apart=seen, moments_apart=seen)).steps()
    (step,), asked = [one for one in steps if isinstance(one, Medians)], []
    values = np.random.default_rng(4).normal(60, 10, 2_001)
    searched(step, [values], seen=lambda state, total: asked.append(state.get(POINTS, [])))
    assert max(len(np.setdiff1d(later, [*np.ravel(earlier), np.inf])) for earlier, later in pairwise(asked)) == most
