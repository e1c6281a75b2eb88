"""Interactions, splines and weights each make a few patients stand out. Each attempt must work only without guards."""

import numpy as np
import pytest
from studies import patients, rows
from treated import effect_tables, figure, treated_patients

AGE, DOSE = 71.3719, 13.8231
ALL_ROWS = {"methods": {"exact": {}}, "evaluation": {"test": 0, "repeats": 1}}


def doses(hub):
    """Yields the dose behind each row of each Hessian, and each difference of two rows, if it were one patient's."""
    for heard in hub.of("SumRows"):
        hessian, scaling = heard.body["arrays"]["hessian"][0], heard.task.predictor.preprocessing
        sums = np.vstack([hessian, *(hessian - row for row in hessian)])
        sums = sums[np.abs(sums[:, 0]) > 1e-9]
        yield from sums[:, 2] / sums[:, 0] / scaling["factor"][0, 1] + scaling["centre"][0, 1]


@pytest.mark.parametrize("sex", ["m", "f"])
def test_the_one_patient_in_a_cell_of_an_interaction(scene, sex):
    table = patients(gaps=0)
    cell = table.index[(table["sex"] == sex) & (table["stage"] == "II")]
    table.loc[cell[0], "dose"] = DOSE
    model = {"type": "logistic", "hidden": None, "interactions": [["sex", "stage"]]}
    hub = scene.run(table.drop(cell[1:]), model=model, **ALL_ROWS)
    assert any(abs(dose - DOSE) < 1e-4 for dose in doses(hub)) != scene.guarded


def test_the_one_patient_beyond_a_knot(scene):
    table = patients(gaps=0)
    table.loc[0, ["age", "dose"]] = 104, DOSE
    model = {"type": "logistic", "hidden": None, "splines": [{"column": "age", "knots": [50, 98, 101, 103]}]}
    assert any(abs(dose - DOSE) < 1e-4 for dose in doses(scene.run(table, model=model, **ALL_ROWS))) != scene.guarded


def test_the_one_patient_without_a_treatment_from_table_one_less_the_groups(scene):
    table = treated_patients()
    table.loc[600, ["drug", "age"]] = None, AGE
    results = scene.run(table, **effect_tables()).results
    everyone = rows(results.cohort, site="all", item="age", statistic="mean")["value"].item() * len(table)
    sizes = [figure(results, "patients", "unadjusted", group)["estimate"] for group in ("old", "new")]
    groups = rows(results.balance, confounder="age")[["control", "treated"]].to_numpy()[0] @ sizes
    assert (abs(everyone - groups - AGE) < 0.01) != scene.guarded


def test_the_patient_with_most_of_the_weight_from_the_weighted_means(scene):
    table = treated_patients()
    table["drug"] = np.where(table["age"] + np.random.default_rng(5).logistic(size=650) * 2 > 60, "new", "old")
    table.loc[600, ["drug", "age", "dose", "score"]] = "new", 25, DOSE, 99
    results = scene.run(table, **effect_tables("number")).results
    dose = rows(results.balance, confounder="dose")["treated_weighted"].item()
    assert np.allclose([dose, figure(results, "mean", group="new")["estimate"]], [DOSE, 99], rtol=0.01) != scene.guarded
    assert ("weights are capped" in figure(results, "mean_difference")["note"]) == scene.guarded
