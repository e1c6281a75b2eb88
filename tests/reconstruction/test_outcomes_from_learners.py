"""Neither two cells of a histogram that differ by one patient, nor a training curve, may give a number or a time."""

import numpy as np
import pytest
from studies import COLUMNS, patients

from fedstudy.arrays import pick
from fedstudy.preprocess.follow_up.baseline_hazard import Baseline
from fedstudy.preprocess.follow_up.time_grid import TimeGrid
from fedstudy.testing.sample_study import OUTCOMES, with_outcome

PLANTED = 200


def difference(scene, table, kind):
    """Returns the planted patient's first gradient and hessian, and the preprocessing that the hub fitted.

    Two columns agree on everyone else, and the cells of their first levels are taken from each other.
    """
    table = table.assign(again=table["sex"])
    table.loc[PLANTED, ["sex", "again"]] = "f", "m"
    hub = scene.run(
        table,
        data=OUTCOMES[kind] | {"columns": dict.fromkeys(("sex", "again"), COLUMNS["sex"])},
        model={"type": "boosting", "hidden": None, "trees": 1, "depth": 1},
        methods={"exact": {}},
        evaluation={"test": 0, "repeats": 1},
    )
    sums = hub.of("SumGradients")[0].body["arrays"]["0"]
    cells = sums[..., :2].reshape(-1, 2)
    # Each of the four inputs has two cells that hold anyone. The event's are the last.
    cells = cells[cells[:, 1] > 0][-8:]
    return (cells[1] - cells[5]) / 2**30, pick(hub.of("KeepBins")[0].task.bins.preprocessing, 0)


def test_a_number_from_two_cells(scene):
    table = with_outcome(patients(gaps=0), "number")
    table.loc[PLANTED, "outcome"] = 7_654.3
    (gradient, patient), state = difference(scene, table, "number")
    found = (state["shift"] - gradient * state["stretch"]).item()
    assert patient == 1 and found > 3_500
    assert (found == pytest.approx(7_654.3, rel=0.1)) != scene.guarded


def test_a_time_from_two_cells(scene):
    table = with_outcome(patients(gaps=0), "survival")
    event = OUTCOMES["survival"]["classes"][-1]
    table.loc[PLANTED, ["outcome", "time"]] = event, 0.003
    (gradient, hazard), state = difference(scene, table, "survival")
    _, middles, ends = TimeGrid.of(state).groups(2)
    found = middles[Baseline.of(state).at(ends)[:, -1].searchsorted(hazard)]
    assert hazard - gradient == pytest.approx(1) and found < 1
    assert (found == pytest.approx(0.003)) != scene.guarded


def test_an_extreme_number_from_its_sites_training_curve(scene):
    table = with_outcome(patients(gaps=0), "number")
    table.loc[PLANTED, "outcome"] = 90_000.0
    training = {"rounds": 1, "local_epochs": 1, "learning_rate": 1e-6}
    keys = {"methods": {"fedavg": {}}, "evaluation": {"test": 0, "repeats": 1}, "training": training}
    hub = scene.run(table, data=OUTCOMES["number"], **keys)
    (reply,) = (one for one in hub.of("ReviewRound") if one.site == "west")
    state, squares = (
        reply.task.shared.preprocessing,
        2 * reply.body["figures"]["train/loss"] * reply.body["rows"]["train"],
    )
    found = (state["shift"] + state["stretch"] * np.sqrt(squares)).item()
    assert (found == pytest.approx(90_000, rel=0.1)) != scene.guarded
