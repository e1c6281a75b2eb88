"""Shared cells of scores, and the quartiles and subgroups that must not single out a patient."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedstudy.evaluation.cohort.number_figures import figures_of
from fedstudy.evaluation.scoring.score_cells import cells_of, find_ranges
from fedstudy.evaluation.scoring.subgroup_scores import nearly_agree
from fedstudy.federation.limits import Limits
from fedstudy.outcomes.counts import FINE

LIMITS = Limits(10, 5)


def searched(bins, least=5):
    """The cells, with every answer that was given on the way."""
    fine, answers = np.bincount(bins, minlength=FINE).astype(float), []

    def count(wanted):
        answers.append(fine.reshape(*wanted.shape, -1).sum(axis=-1)[wanted].tolist())
        return np.array(answers[-1])

    return cells_of(find_ranges(count, 1, 1, least), least), answers


@given(st.lists(st.integers(0, FINE - 1) | st.integers(2000, 2010), min_size=5, max_size=300))
def test_every_cell_holds_enough_patients_and_stands_for_a_bin_within_it(bins):
    cells, answers = searched(bins)
    edges, centres = cells.edges[0, 0], cells.centres[0, 0]
    assert np.histogram(bins, [*edges, FINE])[0].min() >= 5 and edges[0] == 0 and len(answers) <= 9
    assert (edges <= centres).all() and (centres < [*edges[1:], FINE]).all()


def test_too_few_patients_get_no_cell():
    assert (searched([7, 900, 901, 4000])[0].edges == FINE).all()


def test_a_patient_beside_a_crowd_of_ties_can_move_without_changing_anything_that_is_asked():
    (first, heard), (second, heard_again) = (searched([1000] * 40 + [2000] * 40 + [lone]) for lone in (3100, 3300))
    assert heard == heard_again and np.array_equal(first, second)


def quartiles_of(values, patients):
    return next(figures_of(values[None], patients, np.array([20]), LIMITS)).found


@pytest.mark.parametrize("patients", [21, 41, 401])
def test_quartiles_are_near_the_true_ones_and_are_nobodys_value(patients):
    values = np.sort(np.random.default_rng(patients).normal(60, 10, patients))
    figures = quartiles_of(values, np.arange(patients))
    for at, name in enumerate(("q1", "median", "q3"), 1):
        rank = at * (patients - 1) // 4
        assert values[rank - 2] < figures[name] < values[rank + 2] and figures[name] == round(figures[name], 2)
        # The patient at the quartile could have any value nearby.
        moved = np.where(np.arange(patients) == rank, (values[rank - 1] + values[rank + 1]) / 2, values)
        assert quartiles_of(moved, np.arange(patients))[name] == figures[name]


def test_a_quartile_is_not_one_patients_value_however_many_records_repeat_it():
    values, people = np.append(np.arange(30.0), [14.371] * 30), np.append(np.arange(30), [30] * 30)
    assert 14.371 not in quartiles_of(values, people).values()


def test_a_quartile_that_enough_patients_share_is_given_as_it_is():
    assert quartiles_of(np.repeat([1.5, 2.5, 3.5], 10), np.arange(30))["median"] == 2.5


@pytest.mark.parametrize(("odd", "agree"), [(0, False), (1, True), (4, True), (5, False)])
def test_two_columns_nearly_agree_if_some_levels_of_each_differ_by_a_few_patients(odd, agree):
    stage = np.repeat([0, 1, 2, 3], 20)
    spread = np.where(np.arange(80) < odd, 1, stage // 2)
    assert nearly_agree(stage, spread, np.arange(80), LIMITS) == agree
