"""Sums by time, and what they could show of the few patients in a step."""

import numpy as np
import pytest
from follow_up import followed, survival_keys
from studies import rows

from fedstudy.models.survival.common_secret import Rotation
from fedstudy.models.survival.shared_baseline import Stage
from fedstudy.testing.eavesdropper import TOTAL
from fedstudy.testing.reconstruction import Reconstruction

AGE, DOSE = 71.3719, 13.8231
NUMBERS = {name: {"type": "number"} for name in ("age", "dose", "marker")}


def planted():
    """The first patient dies first. Eleven others have the marker, and none of them is near in time."""
    table = followed({"north": 110, "south": 80, "west": 60})
    table["marker"] = table["time"].rank(method="first").sub(30).mod(20).eq(0) & (table["time"].rank() > 30)
    table.loc[0, ["age", "dose", "marker", "outcome", "time"]] = AGE, DOSE, True, 1, table["time"].min() / 2
    return table.astype({"marker": int})


def shared_cox(table, ties):
    model = {"baseline": "shared", "ties": ties}
    return survival_keys(table, data={"columns": NUMBERS}, model=model, preprocess={"scale": "none"})


def passes(hub, stage):
    """Yields what the sites were sent and their total, in the passes that had no secret weights."""
    for one in hub.heard:
        sent = one.task.predictor.weights if hasattr(one.task, "predictor") else {}
        if one.site == TOTAL and "stage" in sent and sent["stage"][0] == stage and sent["passes"][0]:
            yield ({name: array[0] for name, array in own.items()} for own in (sent, one.body["arrays"]))


def gives_the_record(hazards):
    """Whether these pairs, of what was sent and a relative hazard, can be solved for the patient."""
    slopes = np.array([sent["parameters"][0] for sent, _ in hazards])
    logs = np.log([abs(hazard) for _, hazard in hazards]) + slopes @ hazards[0][0]["origin"] - slopes[:, 2]
    return np.allclose(np.linalg.lstsq(slopes[:, :2], logs)[0], [AGE, DOSE], rtol=0, atol=0.01)


@pytest.mark.slow
def test_the_first_to_die_from_the_relative_hazards_of_a_steps_events(scene):
    table = planted()
    hub = scene.run(table, **shared_cox(table, "efron"))
    hazards = [(sent, sums["step_totals"][0, 3, 0]) for sent, sums in passes(hub, Stage.RISK_SETS)]
    assert len(hazards) > 2 and gives_the_record(hazards) != scene.guarded


@pytest.mark.parametrize("turned", [True, False])
def test_the_only_patient_of_a_step_with_some_level_from_the_risk_sets_means(tmp_path, monkeypatch, turned):
    """Every step has min_count patients here. It is the rotation alone that keeps the record."""
    if not turned:
        monkeypatch.setattr(
            Rotation, "turned", lambda self, means: np.pad(means, [(0, self._rows - len(means)), (0, 0)])
        )
    table, hazards = planted(), []
    hub = Reconstruction.overheard(tmp_path, table, "", **shared_cox(table, "breslow"))
    for sent, sums in passes(hub, Stage.DERIVATIVES):
        events, _, at_risk, _ = sent["step_totals"][0, :, :2]
        marked = (sums["means"][0, :2, 2] / np.sqrt(events) + sent["origin"][2]) * at_risk
        hazards.append((sent, marked[0] - marked[1]))
    assert len(hazards) > 2 and gives_the_record(hazards) != turned


@pytest.mark.slow
def test_the_times_of_a_site_with_two_events_from_the_other_curves(scene):
    table = followed({"north": 150, "south": 100, "west": 20}, tick=0.01)
    west = table.index[table["hospital"] == "west"]
    table.loc[west, "outcome"] = [1, 1, *[0] * 18]
    curves = rows(scene.run(table, **survival_keys(table)).results.survival_curves, curve="survival")
    signed = curves["events"] * curves["site"].map({"all": 1, "west": 0}).fillna(-1)
    left = signed.groupby(curves["time"].round(2)).sum()
    assert (set(left.index[left != 0]) == set(table.loc[west[:2], "time"].round(2))) != scene.guarded
