"""The common grid of times, and the baseline hazard on it."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from follow_up import grid_of, outcome_of, rows_of
from scipy.integrate import quad

from fedstudy.arrays import pick, stack
from fedstudy.preprocess.follow_up.baseline_hazard import Baseline, HazardSums, baselines
from fedstudy.preprocess.follow_up.grid_search import MOST_TIMES, GridSearch
from fedstudy.preprocess.follow_up.time_grid import TimeGrid


def drawn(size, seed=0, causes=1, decimals=None, late=False):
    rng = np.random.default_rng(seed)
    entries = rng.uniform(0.1, 50, size) * (rng.random(size) < 0.5 * late)
    times = entries + rng.exponential(300, size)
    times = times if decimals is None else times.round(decimals)
    return rows_of(times, rng.integers(causes + 1, size=size), np.where(entries > 0, entries, -1))


def null_hazard(rows, min_count, **outcome):
    grid = grid_of(rows, min_count, **outcome)
    sums = HazardSums.on(grid, rows.labels, rows.values, np.ones((len(rows), outcome.get("causes", 1))))
    return baselines(outcome_of(**outcome), TimeGrid.stack([grid]), HazardSums.stack([sums]), False).pick(0)


@pytest.mark.parametrize("decimals", [None, 0, 2])
@pytest.mark.parametrize("size", [60, 700])
def test_every_moved_time_of_every_kind_is_shared_by_min_count_patients(size, decimals):
    rows = drawn(size, causes=3, decimals=decimals, late=True)
    moved = grid_of(rows, 5, causes=3, horizons=(100.0,)).moved(rows.labels, rows.values)
    for times in (*(moved[rows.labels == kind, 0] for kind in range(4)), moved[moved[:, 1] > -1, 1]):
        counts = np.unique(times, return_counts=True)[1]
        assert counts.min() >= 5
        assert counts.max() <= 4 + 8 + 4  # too few on each side of a cell that is too small to cut


def test_a_patient_with_many_rows_counts_once():
    rows = rows_of(np.arange(1, 201), np.ones(200, dtype=int), patients=np.arange(200) // 4)
    moved = grid_of(rows, 5).moved(rows.labels, rows.values)[:, 0]
    assert min(len(set(rows.patients[moved == time])) for time in moved) >= 5
    assert len(set(moved)) > 4


@pytest.mark.parametrize("unit", [1, 0.25, 1 / 365.25])
def test_times_that_enough_patients_share_keep_their_order_and_ties(unit):
    days = np.repeat([0, 1, 2, 7, 90, 179, 180] * 2, 9)
    rows = rows_of(days * unit, np.arange(len(days)) // 63)
    moved = grid_of(rows, 5).moved(rows.labels, rows.values)[:, 0]
    assert (np.unique(moved, return_inverse=True)[1] == np.unique(days, return_inverse=True)[1]).all()
    assert moved == pytest.approx(days * unit, rel=0 if unit > 0.1 else 1e-4, abs=0)


def test_a_few_stragglers_join_a_crowded_time_without_moving_it():
    rows = rows_of([171, 172, *[180] * 50, 9999], np.zeros(53, dtype=int))
    grid = grid_of(rows, 5)
    assert set(grid.moved(rows.labels, rows.values)[:, 0]) == {180}
    assert grid.group_ends.max() < 1000


@pytest.mark.parametrize("decimals", [None, 0])
def test_without_the_rule_all_distinct_times_stay_apart(decimals):
    rows = drawn(900, decimals=decimals)
    moved = grid_of(rows, 1).moved(rows.labels, rows.values)[:, 0]
    assert moved == pytest.approx(rows.values[:, 0], rel=1e-8)


def test_the_number_of_groups_is_limited():
    assert MOST_TIMES / 2 < grid_of(drawn(60_000), 5).group_ends.shape[1] < 3 * MOST_TIMES


def test_how_rows_are_dealt_to_sites_changes_nothing():
    rows, search = drawn(400, late=True), GridSearch(5, outcome_of())
    parts = [rows.take(np.arange(400) % 7 == at) for at in range(8)]

    def total(fitted):
        each = [search.summarise(pick(fitted, 0), part) for part in parts]
        return stack([{name: sum(own[name] for own in each) for name in each[0]}])

    found = pick(search.fit({}, total), 0)
    assert all((found[name] == array).all() for name, array in grid_of(rows, 5).arrays().items())


def test_moving_the_last_patient_changes_nothing():
    rows = drawn(200)
    last = rows.values[:, 0].argmax()
    before, rows.values[last, 0] = grid_of(rows, 5), 1e7
    assert all((grid_of(rows, 5).arrays()[name] == array).all() for name, array in before.arrays().items())


def test_events_at_time_zero_and_at_a_horizon_are_counted_by_then():
    rows = rows_of([*[0] * 6, 3, 9, 20, 30, 30, 31, 32, 40, 50, 60, *[70] * 84], [1] * 16 + [0] * 84)
    hazards = null_hazard(rows, 5, horizons=(30.0,)).at(np.array([-1.0, 0, 30]))[:, 0]
    leaving = 1 / np.arange(100, 0, -1)
    assert hazards == pytest.approx([0, leaving[:6].sum(), leaving[:11].sum()])


def test_without_the_rule_the_null_hazard_is_nelson_and_aalens():
    rows = drawn(150, causes=2, decimals=3, late=True)
    times, entries = rows.values.T
    at_risk = ((entries[:, None] < times) & (times <= times[:, None])).sum(axis=0)
    later = np.sort(times) + 1e-4
    expected = [[((rows.labels == cause) * (times <= t) / at_risk).sum() for cause in (1, 2)] for t in later]
    assert null_hazard(rows, 1, causes=2).at(later) == pytest.approx(np.array(expected))


def test_gathering_rare_events_does_not_bias_the_hazard():
    found = []
    for rng in map(np.random.default_rng, range(60)):
        events, censored = rng.exponential(10, 400), rng.uniform(0, 3, 400)
        rows = rows_of(np.minimum(events, censored), (events < censored).astype(int))
        found.append(null_hazard(rows, 5, horizons=(2.0,)).at(np.array([2.0]))[0, 0])
    assert np.mean(found) == pytest.approx(0.2, abs=3 * np.std(found) / np.sqrt(60))


def test_incidence_is_the_integral_of_a_causes_hazard_times_survival():
    baseline = Baseline(np.array([0.0, 1, 3]), np.array([[0, 0.2, 1.0], [0, 0.5, 0.6]]))
    relative = np.array([2.0, 0.5])

    def density(time, cause):
        rate = [[0.2, 0.4], [0.5, 0.05]][cause][int(time > 1)]
        return relative[cause] * rate * np.exp(-baseline.at(np.array(time)) @ relative)

    expected = [[quad(density, 0, end, args=cause, points=[1])[0] for cause in (0, 1)] for end in (2.5, 1.5)]
    found = baseline.incidence(np.log([relative]), [2.5, 1.5, 3.1])[0]
    assert found[:2] == pytest.approx(np.array(expected))
    assert np.isnan(found[2]).all()


def test_where_a_sites_part_can_be_seen_it_gathers_its_own_times():
    rows = drawn(600, causes=2, late=True)
    grid = GridSearch(5, outcome_of(2), apart=True).alone([rows]).pick(0)
    own = rows.take(np.append(np.flatnonzero(rows.labels != 1)[:60], np.flatnonzero(rows.labels == 1)[:3]))
    times = grid.moved(own.labels, own.values, own.patients)[:, 0]
    assert np.isnan(times).tolist() == [False] * 60 + [True] * 3
    for kind in (0, 2):
        moved, counts = np.unique(times[own.labels == kind], return_counts=True)
        assert counts.min() >= 5 and len(moved) > 2 and set(moved) <= set(grid.group_middles[kind])


@pytest.mark.slow
def test_the_grid_moves_a_hazard_ratio_by_little_on_average():
    script = Path(__file__).parents[2] / "benchmarks" / "time_grid.py"
    printed = subprocess.check_output([sys.executable, script, "--studies", "30"], text=True)
    moves = [float(found) for found in re.findall(r"estimate by (\S+)", printed)]
    assert moves == pytest.approx([0, 0, 0], abs=0.25)
