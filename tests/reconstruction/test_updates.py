"""A patient's record from the sums that update a given model. Each attempt must work only with the guards off."""

import numpy as np
import pytest
from published import COLUMN, FORMULA, HAZARDS, followed_with_risks, keys_for, with_risks
from scipy.special import expit
from studies import rows

AGE = 71.3719
THREE, TWO = {"north": 120, "south": 80, "west": 60}, {"north": 120, "west": 60}
ALL_ROWS = {"test": 0.0, "bootstraps": 0}


def sums(hub):
    return [(heard.task, heard.body["arrays"]) for heard in hub.of("SumUpdate")]


@pytest.mark.parametrize("sizes", [THREE, TWO])
def test_the_age_of_the_one_patient_with_a_term(scene, sizes):
    """With two sites, the other has many such patients, but each site's own sums can be seen."""
    table = with_risks(sizes)
    table.loc[(table["hospital"] == "west") | (len(sizes) == 3), "sex"] = "f"
    table.loc[rows(table, hospital="west").index[0], ["sex", "age"]] = "m", AGE
    keys = keys_for(table, {"it": FORMULA | {"update": "refit"}}, evaluation=ALL_ROWS)
    hub = scene.run(table, masks=len(sizes) == 3, **keys)
    male = [arrays["hessian"][0, 2] for _, arrays in sums(hub)]
    assert male and any(row[0] and np.isclose(row[1] / row[0], AGE, atol=1e-3) for row in male) != scene.guarded


@pytest.mark.slow
def test_the_same_for_survival(scene):
    """The term's product with age then stands to the term as that patient's age to 1."""
    table = followed_with_risks(THREE).assign(sex="f")
    table.loc[rows(table, hospital="west").index[0], ["sex", "age"]] = "m", AGE
    arm = HAZARDS | {"coefficients": {"dose": 0.01, "sex=m": 0.2, "age * sex=m": 0.001}, "update": "refit"}
    gradients = [
        arrays["gradient"].ravel()
        for _, arrays in sums(scene.run(table, **keys_for(table, {"it": arm}, evaluation=ALL_ROWS)))
    ]
    assert (
        gradients and any(one[1] and np.isclose(one[2] / one[1], AGE, atol=1e-3) for one in gradients) != scene.guarded
    )


def test_the_one_risk_that_differs_from_all_the_others(scene):
    table = with_risks(THREE).assign(risk=0.5)
    table.loc[0, "risk"] = risk = 0.8137
    hub = scene.run(table, **keys_for(table, {"it": COLUMN | {"update": "slope"}}, evaluation=ALL_ROWS))
    each = (arrays["hessian"][0, 1] for _, arrays in sums(hub))
    assert any(row[0] and np.isclose(expit(row[1] / row[0]), risk, atol=1e-4) for row in each) != scene.guarded
