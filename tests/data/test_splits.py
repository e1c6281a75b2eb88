import numpy as np
import pytest
from consortium import Consortium
from hypothesis import given
from hypothesis import strategies as st
from studies import patients, write_study

from fedstudy import StudyError
from fedstudy.data.cohort.splits import FINAL_FIT, Trial, draw, with_counts
from fedstudy.data.records import Part


def members(sites, trial, part, site="north"):
    return set(sites.sites[site].rows(trial, part).patients.tolist())


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.floats(0, 1), st.integers(0, 99))
def test_a_draw_has_the_size_asked_for_and_each_classs_share(classes, share, seed):
    classes, count = np.array(classes), int(share * len(classes))
    chosen = draw(classes, count, np.random.default_rng(seed))
    assert chosen.sum() == count
    due = np.bincount(classes, minlength=4) * count / len(classes)
    assert (np.abs(np.bincount(classes[chosen], minlength=4) - due) < 1).all()


def test_a_lone_case_is_tested_as_often_as_anyone():
    classes, rng = np.array([0] * 9 + [1]), np.random.default_rng(0)
    assert np.mean([draw(classes, 2, rng) for _ in range(3000)], axis=0) == pytest.approx([0.2] * 10, abs=0.03)


def test_repeats_redraw_the_test_set_folds_rotate_the_rest_and_seeds_do_neither(tmp_path):
    sites = Consortium(write_study(tmp_path, evaluation={"repeats": 2, "folds": 4, "seeds": 2}))
    tests = {trial: members(sites, trial, Part.TEST) for trial in sites.trials}
    assert all(test == tests[Trial(trial.repeat, 0, 0)] and len(test) == 24 for trial, test in tests.items())
    assert tests[Trial(0, 0, 0)] != tests[Trial(1, 0, 0)]
    folds = [members(sites, Trial(0, fold, 0), Part.VALIDATION) for fold in range(4)]
    assert [len(fold) for fold in folds] == [24] * 4
    assert set().union(*folds) == set(range(120)) - tests[Trial(0, 0, 0)]
    assert members(sites, Trial(0, 2, 1), Part.VALIDATION) == folds[2]


def test_shares_are_of_all_the_sites_patients(tmp_path):
    sites = Consortium(write_study(tmp_path, evaluation={"test": 0.1, "validation": 0.2, "test_sites": ["West"]}))
    assert sites.summary.sites["north"].sizes.tolist() == [[84, 24, 12]] * 3
    assert sites.summary.sites["west"].sizes.tolist() == [[0, 0, 60]] * 3
    assert len(members(sites, FINAL_FIT, Part.TRAIN)) == 120
    assert not members(sites, FINAL_FIT, Part.TRAIN, "west")


def test_a_split_column_is_obeyed_in_every_repeat(tmp_path):
    parts = np.resize(["train", "Test ", "train", "validation"], 260)
    sites = Consortium(write_study(tmp_path, patients().assign(part=parts), data={"split": "part"}))
    for trial in sites.trials:
        assert members(sites, trial, Part.TEST) == set(range(1, 120, 4))
        assert members(sites, trial, Part.VALIDATION) == set(range(3, 120, 4))
    assert sites.summary.fixed == {"north", "south", "west"}


def test_a_split_column_that_parts_a_patient_is_refused(tmp_path):
    table = patients().assign(part=np.resize(["train", "test"], 260))
    table.loc[1, "patient"] = table.loc[0, "patient"].lower()
    with pytest.raises(StudyError, match=r"more than one part of the split \(rows 2 and 3\)"):
        Consortium(write_study(tmp_path, table, data={"split": "part"}))


def test_a_site_of_one_patient_trains_on_them(tmp_path):
    study = write_study(tmp_path, patients({"north": 50, "solo": 1}), evaluation={"test": 0.6, "folds": 2})
    assert Consortium(study).summary.sites["solo"].sizes.tolist() == [[1, 0, 0]] * 6


@given(st.lists(st.integers(0, 2), min_size=3, max_size=60), st.floats(0, 1), st.integers(0, 99))
def test_a_draw_is_given_other_counts_by_the_fewest_swaps(classes, share, seed):
    classes, rng = np.array(classes), np.random.default_rng(seed)
    first, later = (draw(classes, int(share * len(classes)), rng) for _ in range(2))
    wanted, had = (np.bincount(classes[chosen], minlength=3) for chosen in (first, later))
    swapped = with_counts(later, classes, wanted, rng)
    assert np.bincount(classes[swapped], minlength=3).tolist() == wanted.tolist()
    assert (swapped != later).sum() == np.abs(wanted - had).sum()


@pytest.mark.parametrize(("cases", "counts"), [(2, 1), (12, 2), (32, 1)])
def test_every_repeat_tests_as_many_cases_where_they_are_enough_or_hidden(tmp_path, cases, counts):
    table = patients({"north": 120, "south": 120})
    table.loc[:119, "outcome"] = ["yes"] * cases + ["no"] * (120 - cases)
    sites = Consortium(write_study(tmp_path, table, evaluation={"repeats": 30}))
    tested = [sites.sites["north"].rows(trial, Part.TEST) for trial in sites.trials]
    assert len({int(rows.labels.sum()) for rows in tested}) == counts
    assert {len(rows) for rows in tested} == {24} and len({tuple(rows.patients) for rows in tested}) == 30
