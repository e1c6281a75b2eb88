"""Two cells of a tree's histogram can differ by one patient. That must not give the patient's number or time."""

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
