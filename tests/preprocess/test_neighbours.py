"""The searches for near rows, against comparing every pair."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from fedstudy.preprocess import neighbours
from fedstudy.preprocess.matching import controls as matching
from fedstudy.preprocess.matching.controls import CALIPER, matches
from fedstudy.preprocess.neighbours import nearest_others


def plain_matches(cases, controls, reuse, rng, first_look):
    free, chosen = rng.permutation(len(controls)), []
    for case in cases:
        squares, everyone = ((controls[free] - case) ** 2).sum(axis=1), np.arange(len(free))
        places = rng.integers(len(free), size=first_look) if len(free) > first_look else everyone
        places = places if squares[places].min() <= CALIPER**2 else everyone
        close = places[squares[places] <= max(CALIPER**2, squares[places].min())]
        place = close[rng.integers(len(close))]
        chosen.append(free[place])
        if not reuse:
            free[place] = free[-1]
            free = free[:-1]
    return chosen


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize(
    ("axes", "step"), [(2, 0), (9, 0), (2, CALIPER), (9, 3 / np.sqrt(2)), (19, 1.1), (1, 1.5), (3, 3), (2, 99)]
)
def test_matches_are_those_of_a_search_of_every_control(monkeypatch, reuse, axes, step):
    """On a grid, distances tie with each other or with the caliper. A coarse one has crowds of equal controls.

    The cases use up the controls near them.
    """
    monkeypatch.setattr(matching, "FIRST_LOOK", 30)
    points = np.random.default_rng(0).normal(size=(1_001, axes))
    points[:480] += 1
    cases, controls = np.split(np.rint(points / step) * step if step else points, [480])
    expected = plain_matches(cases, controls, reuse, np.random.default_rng(1), 30)
    assert matches(cases, controls, reuse, np.random.default_rng(1)).tolist() == expected


@pytest.mark.parametrize("digits", [0, 1, 9])
@pytest.mark.parametrize("rows", [6, 900])
def test_neighbours_are_a_k_d_trees_even_where_they_tie(rows, digits):
    points = np.random.default_rng(0).normal(size=(rows, 4)).round(digits)
    expected = [[one for one in near if one != at][:5] for at, near in enumerate(KDTree(points).query(points, 6)[1])]
    assert nearest_others(points, 5).tolist() == expected


def test_many_points_find_their_neighbours_among_similar_ones(monkeypatch):
    points = np.random.default_rng(0).normal(size=(400, 3)) + 20 * (np.arange(400) % 4)[:, None]
    expected = KDTree(points).query(points, 6)[1][:, 1:]
    monkeypatch.setattr(neighbours, "MOST_COMPARED", 100)
    np.testing.assert_array_equal(nearest_others(points, 5), expected)
