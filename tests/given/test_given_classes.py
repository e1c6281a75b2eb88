"""The method `given` on two classes, against statsmodels, scikit-learn and sums on paper."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from published import COEFFICIENTS, COLUMN, FORMULA, WITH_RISK, keys_for, terms, with_risks
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score
from studies import NO_RULES, one, rows, train, write_study

import fedstudy

TABLE = with_risks()
TRAINING, TESTED = rows(TABLE, part="train"), rows(TABLE, part="test")
UPDATES = {
    "intercept": COLUMN | {"update": "intercept"},
    "slope": COLUMN | {"update": "slope"},
    "formula": FORMULA | {"update": "slope"},
    "refit": FORMULA | {"update": "refit"},
    "own": COLUMN | {"update": "slope", "by_site": True},
}


def run(folder, methods, table=TABLE, **changes):
    return train(write_study(folder, table, **keys_for(table, methods, **changes)))


def risks(results, arm, table):
    return fedstudy.load_model(results.folder / "models/main" / arm).predict_proba(table)[:, 1]


def logistic(table, inputs, offset=None):
    design = np.column_stack([np.ones(len(table)), *([] if inputs is None else [inputs])])
    return sm.GLM(table["y"].to_numpy(), design, sm.families.Binomial(), offset=offset).fit(tol=1e-12)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run(tmp_path_factory.mktemp("alone"), {"column": COLUMN, "paper": FORMULA}, evaluation={"repeats": 5})


@pytest.fixture(scope="module")
def updated(tmp_path_factory):
    methods = {"column": COLUMN, "exact": {}} | UPDATES
    return run(tmp_path_factory.mktemp("updated"), methods, data={"split": "part"})


@pytest.mark.parametrize("arm", ["column", "paper"])
@pytest.mark.parametrize("site", ["north", "west", "all"])
def test_alone_it_is_tested_once_on_every_row(alone, arm, site):
    table = TABLE if site == "all" else rows(TABLE, hospital=site)
    found = rows(alone.metrics, method=arm, site=site).set_index("metric")
    assert found.index.is_unique and set(found["n"]) == {len(table)}
    expected = {
        "auroc": roc_auc_score(table["y"], table["risk"].round(9)),
        "brier": ((table["y"] - table["risk"]) ** 2).mean(),
        "observed_expected": table["y"].sum() / table["risk"].sum(),
        "sensitivity": (rows(table, y=1)["risk"] >= 0.5).mean(),
        "calibration_slope": logistic(table, table["linear"]).params[1],
        "calibration_intercept": logistic(table, None, table["linear"]).params[0],
    }
    assert found["value"][list(expected)].to_dict() == pytest.approx(expected, abs=1e-3 if site == "all" else 1e-4)


def test_the_error_of_observed_over_expected_is_that_of_a_ratio_of_means(alone):
    found = one(alone.summary, method="column", site="north", metric="observed_expected")
    table = rows(TABLE, hospital="north")
    ratio = table["y"].sum() / table["risk"].sum()
    residuals = table["y"] - ratio * table["risk"]
    assert found["std_error"] == pytest.approx(np.sqrt((residuals**2).sum()) / table["risk"].sum(), rel=0.1)


@pytest.mark.parametrize("arm", ["column", "paper"])
def test_its_saved_model_needs_only_its_own_columns(alone, arm):
    columns = ["risk"] if arm == "column" else ["age", "sex", "stage"]
    np.testing.assert_allclose(risks(alone, arm, TABLE[columns]), TABLE["risk"], atol=1e-6)


def test_a_row_that_lacks_an_input_gets_no_risk(alone):
    table = TABLE.head(3).assign(age=[60, np.nan, 70])
    found = fedstudy.load_model(alone.folder / "models/main/paper").predict(table)
    assert found["p_yes"].isna().tolist() == [False, True, False]


@pytest.mark.parametrize("arm", ["intercept", "slope", "formula", "refit"])
def test_an_update_is_the_logistic_regression_on_the_training_rows(updated, arm):
    def parts(table):
        return {"intercept": (None, table["linear"]), "refit": (terms(table), None)}.get(arm, (table["linear"], None))

    fit, found = logistic(TRAINING, *parts(TRAINING)), rows(updated.updates, method=arm).head(len(COEFFICIENTS) + 1)
    np.testing.assert_allclose(found["estimate"][: len(fit.params)], fit.params, atol=1e-5)
    np.testing.assert_allclose(found["std_error"][: len(fit.params)], fit.bse, rtol=1e-4)
    inputs, offset = parts(TESTED)
    design = np.column_stack([np.ones(len(TESTED)), *([] if inputs is None else [inputs])])
    expected = np.asarray(fit.predict(design, offset=offset))
    np.testing.assert_allclose(risks(updated, arm, TESTED), expected, atol=1e-5)
    brier = one(updated.metrics, method=arm, site="all", metric="brier")["value"]
    assert brier == pytest.approx(((TESTED["y"] - expected) ** 2).mean(), abs=1e-6)


@pytest.mark.parametrize("site", ["north", "west"])
def test_by_site_each_site_fits_its_own_rows(updated, site):
    own, tested = rows(TRAINING, hospital=site), rows(TESTED, hospital=site)
    fit = logistic(own, own["linear"])
    np.testing.assert_allclose(rows(updated.updates, method="own", site=site)["estimate"], fit.params, atol=1e-5)
    expected = expit(fit.params[0] + fit.params[1] * tested["linear"])
    np.testing.assert_allclose(risks(updated, f"own/{site}", tested), expected, atol=1e-5)
    found = one(updated.metrics, method="own", site=site, metric="observed_expected")["value"]
    assert found == pytest.approx(tested["y"].sum() / expected.sum(), abs=1e-5)


def test_beside_other_arms_it_has_their_test_rows_and_they_lack_its_column(updated):
    assert set(rows(updated.metrics, site="all")["n"]) == {len(TESTED)}
    assert "age" in set(updated.coefficients["term"]) and "risk" not in set(updated.coefficients["term"])
    assert risks(updated, "exact", TESTED.drop(columns="risk")).std() > 0.1


def test_a_saved_model_gives_its_own_risks_at_other_sites_and_can_be_updated(updated, tmp_path):
    table, saved = with_risks({"east": 150, "hill": 120, "vale": 90}, seed=1), updated.folder / "models/main/exact"
    table.loc[::17, "dose"] = np.nan
    given = {"type": "given", "saved": str(saved)}
    # The new study lists the columns in another order.
    data = {"split": "part", "columns": dict(reversed(WITH_RISK.items()))}
    results = run(tmp_path, {"ours": given, "again": given | {"update": "slope"}}, table, data=data)
    table["old"] = fedstudy.load_model(saved).predict_proba(table)[:, 1]
    training, tested = rows(table, part="train"), rows(table, part="test")
    brier = one(results.metrics, method="ours", site="all", metric="brier")["value"]
    assert brier == pytest.approx(((tested["y"] - tested["old"]) ** 2).mean(), abs=1e-6)
    np.testing.assert_allclose(risks(results, "ours", table), table["old"], atol=1e-7)
    intercept, slope = logistic(training, logit(training["old"])).params
    np.testing.assert_allclose(
        risks(results, "again", table), expit(intercept + slope * logit(table["old"])), atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", [{"type": "mlp", "hidden": [4]}, {"type": "boosting", "trees": 3}])
def test_so_does_a_saved_network_or_forest_and_its_own_sites_are_no_validation(tmp_path, model):
    first = run(tmp_path / "a", {"it": {"type": "incremental"}}, model=model | {"hidden": model.get("hidden")})
    saved = first.folder / "models/main/it"
    results = run(tmp_path / "b", {"ours": {"type": "given", "saved": str(saved)}})
    expected = ((TABLE["y"] - fedstudy.load_model(saved).predict_proba(TABLE)[:, 1]) ** 2).mean()
    assert one(results.metrics, site="all", metric="brier")["value"] == pytest.approx(expected, abs=1e-6)
    assert "was trained at north, south and west" in (results.folder / "run.json").read_text(encoding="utf-8")


def test_every_shape_of_term_is_what_it_says(tmp_path):
    table, knots = TABLE.assign(dose=TABLE["dose"] + 0.1), [45, 60, 75]
    age, dose, male = table["age"], table["dose"], table["sex"] == "m"
    cubes = [np.maximum(age - knot, 0) ** 3 for knot in knots]
    values = {
        "log(dose)": np.log(dose),
        "dose^0.5": np.sqrt(dose),
        "dose^-1": 1 / dose,
        "age^2": age**2,
        "age>=61.3": age >= 61.3,
        "age < 54.6": age < 54.6,
        "age * sex=m": age * male,
        "Stage=ii": table["stage"] == "II",
        # As rms defines it.
        "age'": (cubes[0] - 2 * cubes[1] + cubes[2]) / 30**2,
    }
    coefficients = {term: 0.3 / float(np.abs(own * 1.0).max()) for term, own in values.items()}
    arm = {"type": "given", "intercept": -1, "coefficients": coefficients, "knots": {"age": knots}}
    data = {"columns": WITH_RISK | {"dose": {"type": "number", "range": [0.01, 100]}}}
    expected = expit(-1 + sum(coefficients[term] * own for term, own in values.items()))
    assert (age == 61.3).any() and (age == 54.6).any()
    np.testing.assert_allclose(risks(run(tmp_path, {"it": arm}, table, data=data), "it", table), expected, atol=1e-6)


def test_a_gap_is_filled_as_the_paper_says_or_else_its_row_is_left_out_of_every_arm(tmp_path):
    table = TABLE.copy()
    table.loc[:9, "age"], table.loc[20:39, "sex"], table.loc[50:56, "risk"] = np.nan, None, 1.5
    results = run(tmp_path, {"paper": FORMULA | {"fill": {"sex": "m"}}, "column": COLUMN}, table)
    kept = table[table["age"].notna() & (table["risk"] <= 1)]
    expected = expit(-6.2 + terms(kept.fillna({"sex": "m"})) @ list(COEFFICIENTS.values()))
    found = one(results.metrics, method="paper", site="all", metric="observed_expected")
    assert (found["n"], found["value"]) == (len(TABLE) - 17, pytest.approx(kept["y"].sum() / expected.sum()))
    assert one(results.cohort, site="all", item="incomplete")["value"] == 17
    assert "17 rows with no value" in (results.folder / "run.json").read_text(encoding="utf-8")


def test_risks_of_nought_and_one_give_finite_results(tmp_path):
    table = TABLE.assign(risk=(2 * TABLE["risk"] - 0.4).clip(0, 1).round(1))
    results = run(tmp_path, {"column": COLUMN}, table)
    found = rows(results.metrics, site="north").set_index("metric")["value"]
    north = rows(table, hospital="north")
    assert {0, 1} < set(north["risk"]) and np.isfinite(found).all()
    assert found["auroc"] == pytest.approx(roc_auc_score(north["y"], north["risk"]))


def test_a_term_that_few_patients_have_keeps_its_coefficient(tmp_path):
    table = TABLE.assign(sex=np.where(TABLE.index.isin([0, 1, 201]), "m", "f"))
    results = run(tmp_path, {"refit": UPDATES["refit"]}, table, data={"split": "part"})
    training, found = rows(table, part="train"), results.updates.set_index("term")
    fit = logistic(training, terms(training)[:, [0, 2]], 0.3 * terms(training)[:, 1])
    assert found.loc["sex=m", ["estimate", "note"]].tolist() == [0.3, "kept as given"]
    np.testing.assert_allclose(found["estimate"].drop("sex=m"), fit.params, atol=1e-5)


def test_a_site_with_no_case_keeps_the_model_as_it_was_given(tmp_path):
    table = pd.concat([TABLE, rows(with_risks({"tiny": 60}, seed=2), y=0).assign(patient=lambda own: own.index)])
    methods = {"own": UPDATES["own"], "column": COLUMN}
    results = run(tmp_path, methods, table, data={"split": "part"}, privacy=NO_RULES)
    briers = rows(results.metrics, metric="brier").pivot(index="site", columns="method", values="value")
    assert briers["own"]["tiny"] == pytest.approx(briers["column"]["tiny"]) != briers["own"]["north"]
    assert "as it was given at tiny" in (results.folder / "run.json").read_text(encoding="utf-8")


def test_a_site_that_is_left_out_gets_the_update_of_the_others(tmp_path):
    results = run(tmp_path, {"slope": UPDATES["slope"], "column": COLUMN}, evaluation={"leave_one_site_out": True})
    others, west = TABLE[TABLE["hospital"] != "west"], rows(TABLE, hospital="west")
    intercept, slope = logistic(others, others["linear"]).params
    for arm, expected in (("slope", expit(intercept + slope * west["linear"])), ("column", west["risk"])):
        found = one(results.metrics, method=arm, site="west", metric="observed_expected")["value"]
        assert found == pytest.approx(west["y"].sum() / expected.sum(), abs=1e-5)
