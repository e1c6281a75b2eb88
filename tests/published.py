"""Generated patients with the risks of a published model, and studies that test it."""

import numpy as np
from follow_up import followed, survival_keys
from scipy.special import expit
from studies import COLUMNS, patients

HORIZON = 12
WITH_RISK = COLUMNS | {"risk": {"type": "number"}}
COEFFICIENTS = {"age": 0.09, "sex=m": 0.3, "stage=III": 1.1}
COLUMN = {"type": "given", "column": "risk"}
FORMULA = {"type": "given", "intercept": -6.2, "coefficients": COEFFICIENTS}
HAZARDS = {"type": "given", "coefficients": {"age": 0.03, "sex=m": 0.2, "stage=III": 0.9}}
PRINTED = HAZARDS | {"baseline_survival": {str(HORIZON): 0.9}}


def given_arms(formula=FORMULA, **more):
    """Returns an arm for each way to use a formula, with `more` coefficients. They leave out no row for its gaps."""
    arm = formula | {"coefficients": formula["coefficients"] | more, "fill": {"age": 60, "sex": "f", "stage": "II"}}
    updates = {way: arm | {"update": way} for way in ("intercept", "slope", "refit")}
    return {"paper": arm} | updates | {"own": updates["refit"] | {"by_site": True}}


def terms(table):
    return np.column_stack([table["age"], table["sex"] == "m", table["stage"] == "III"]).astype(float)


def with_risks(sizes=None, seed=0):
    """The column `risk` is what FORMULA gives. Every third patient is tested, where `part` is the split."""
    table = patients(sizes or {"north": 180, "south": 150, "west": 120}, seed, gaps=0)
    linear = -6.2 + terms(table) @ list(COEFFICIENTS.values())
    part = np.resize(["train", "train", "test"], len(table))
    return table.assign(linear=linear, risk=expit(linear), y=(table["outcome"] == "yes") * 1, part=part)


def followed_with_risks(sizes=None, **keys):
    """The column `risk` is what PRINTED gives."""
    table = followed(sizes or {"north": 180, "south": 150, "west": 120}, **keys)
    linear = terms(table) @ list(HAZARDS["coefficients"].values())
    part = np.resize(["train", "train", "test"], len(table))
    return table.assign(linear=linear, risk=1 - 0.9 ** np.exp(linear), part=part)


def keys_for(table, methods, data=None, evaluation=None, **changes):
    """The keys of a study of these arms, of survival if the table has times."""
    data, evaluation = {"columns": WITH_RISK} | (data or {}), {"repeats": 1} | (evaluation or {})
    keys = {"data": data, "evaluation": evaluation, "model": {"type": "logistic", "hidden": None}, "training": None}
    if "time" in table:
        keys = survival_keys(table, data, evaluation={"test": None, "horizons": [HORIZON]} | evaluation)
    if all(arm.get("type") == "given" for arm in methods.values()):
        keys["model"] = None
    keys["evaluation"] = {key: value for key, value in keys["evaluation"].items() if value is not None}
    return keys | {"methods": methods} | changes
