"""A patient's number from test results. Each attempt must fail by default, and work with the guards off."""

import numpy as np
from studies import outcome_with, patients, rows

from fedstudy.outcomes.counts import Counts
from fedstudy.testing.eavesdropper import TOTAL
from fedstudy.testing.sample_study import OUTCOMES, with_outcome

SIZES = {"north": 120, "south": 80, "west": 60}
TREES = {"type": "boosting", "hidden": None, "trees": 3, "depth": 2}
NUMBER = {"data": OUTCOMES["number"], "model": TREES}


def test_an_extreme_number_from_the_repeats_that_test_it(scene):
    table = with_outcome(patients(SIZES), "number")
    table.loc[table.index[table["hospital"] == "west"][0], "outcome"] = extreme = 31_234.5
    hub = scene.run(table, methods={"majority": {}}, evaluation={"repeats": 20}, **NUMBER)
    errors = rows(hub.results.metrics, site="west", metric="loss")
    squares = errors["value"] * errors["n"]
    assert (abs(np.sqrt(squares.max() - squares.min()) + 3_000 - extreme) < 0.05 * extreme) != scene.guarded
    assert errors["note"].str.contains("extreme outcome").all() == scene.guarded


def test_a_number_from_two_arms_cells_that_differ_by_its_patient(scene):
    table = with_outcome(patients(SIZES), "number")
    table["outcome"] += np.random.default_rng(0).random(len(table)) / 10
    methods = {f"trees{depth}": {"type": "exact", "model": {"depth": depth}} for depth in (2, 3, 4)}
    hub = scene.run(table, methods=methods, evaluation={"repeats": 1, "test": 0.4}, **NUMBER)
    outcome, running = outcome_with("number"), []
    for heard in (one for one in hub.of("CountScores") if one.site == TOTAL):
        cells = heard.body["arrays"]["cells"][0]
        sums = Counts(cells, outcome, np.zeros((1, (len(cells) - outcome.sums) // 2))).histograms[1]
        running += list(np.unique(sums.cumsum()))
    differences = np.subtract.outer(running, running).ravel()
    assert len(running) > 20
    assert (np.abs(differences[:, None] - table["outcome"].to_numpy()) < 1e-6).any() != scene.guarded
