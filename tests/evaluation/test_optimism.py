"""The correction for optimism, against a bootstrap by hand and against rms."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from consortium import Consortium
from follow_up import followed, survival_study
from hospitals import Hospitals
from r import r
from sklearn.metrics import roc_auc_score
from studies import NO_RULES, one, patients, rows, train, write_study

import fedstudy
from fedstudy.data.cohort.splits import bootstrap_trial
from fedstudy.data.records import Part

NAMES = ["age", "dose", *(f"noise{at}" for at in range(6))]
KEYS = {
    "data": {"columns": {name: {"type": "number"} for name in NAMES}},
    "model": {"type": "logistic", "hidden": None},
    "methods": {"exact": {}},
}


def noisy(table):
    noise = np.random.default_rng(0).normal(size=(len(table), 6)).round(2)
    return table.assign(y=(table["outcome"] == "yes") * 1, **dict(zip(NAMES[2:], noise.T, strict=True)))


TABLE = noisy(patients({"north": 70, "south": 50, "west": 40}, gaps=0))


def on_every_row(bootstraps):
    return {"evaluation": {"repeats": 1, "test": 0.0, "bootstraps": bootstraps}}


def measures(trained, tested):
    fit = sm.Logit(trained["y"], sm.add_constant(trained[NAMES])).fit(disp=False)
    linear = sm.add_constant(tested[NAMES]) @ fit.params
    slope = sm.Logit(tested["y"], sm.add_constant(linear)).fit(disp=False).params.iloc[1]
    return np.array(
        [roc_auc_score(tested["y"], linear), ((tested["y"] - 1 / (1 + np.exp(-linear))) ** 2).mean(), slope]
    )


def test_it_is_harrells_bootstrap_of_each_sites_patients(tmp_path):
    study = write_study(tmp_path, TABLE, **KEYS, **on_every_row(12))
    found, sites = train(study).optimism.set_index("metric"), Consortium(study).sites
    optimism = []
    for trial in map(bootstrap_trial, range(12)):
        each = (rows(TABLE, hospital=name).iloc[site.rows(trial, Part.TRAIN).patients] for name, site in sites.items())
        drawn = pd.concat(each, ignore_index=True)
        assert len(drawn) == len(TABLE) and 0.5 < drawn["patient"].nunique() / len(TABLE) < 0.75
        optimism.append(measures(drawn, drawn) - measures(drawn, TABLE))
    apparent, mean = measures(TABLE, TABLE), np.mean(optimism, axis=0)
    found = found.loc[["auroc", "brier", "calibration_slope"]]
    expected = np.column_stack([apparent, mean, apparent - mean])
    np.testing.assert_allclose(found[["apparent", "optimism", "corrected"]], expected, atol=1e-3)
    assert set(found["bootstraps"]) == {12} and (found["low"] < found["corrected"]).all()


@pytest.mark.slow
def test_a_regression_on_every_row_is_corrected_unasked_as_rms_does(tmp_path):
    found = train(write_study(tmp_path, TABLE, **KEYS, **on_every_row(None))).optimism.set_index("metric")
    script = """set.seed(1)
    found <- rms::validate(rms::lrm(y ~ ., data = own, x = TRUE, y = TRUE), B = 400)[, "index.corrected"]
    list(auroc = found[["Dxy"]] / 2 + 0.5, brier = found[["B"]], calibration_slope = found[["Slope"]])"""
    expected = r(script, own=TABLE[["y", *NAMES]])
    # Each is three times the error that 100 resamples leave.
    for metric, reach in {"auroc": 0.01, "brier": 0.005, "calibration_slope": 0.05}.items():
        assert found["corrected"][metric] == pytest.approx(expected[metric], abs=reach)
        assert abs(found["optimism"][metric]) > 2 * reach and found["bootstraps"][metric] == 100


@pytest.mark.slow
def test_so_is_a_cox_regression(tmp_path):
    table = noisy(followed({"north": 120}))
    study = survival_study(tmp_path, table, data=KEYS["data"], evaluation={"bootstraps": 100})
    script = f"""library(rms); set.seed(1)
    fit <- cph(Surv(time, outcome) ~ {" + ".join(NAMES)}, data = own, x = TRUE, y = TRUE)
    unname(validate(fit, B = 300)["Dxy", c("index.orig", "index.corrected")] / 2 + 0.5)"""
    apparent, corrected = r(script, own=table[["time", "outcome", *NAMES]])
    found = one(train(study).optimism, metric="c_index")
    assert found["apparent"] == pytest.approx(apparent, abs=0.002)
    assert found["corrected"] == pytest.approx(corrected, abs=0.011)


@pytest.mark.slow
def test_real_sites_give_the_same_correction_but_for_merged_scores(tmp_path):
    sites = Hospitals(tmp_path, TABLE, **KEYS, **on_every_row(20)).approve()
    both = [run.optimism.set_index("metric").loc[["auroc", "brier"]] for run in (train(sites.study), sites.run())]
    np.testing.assert_allclose(*(own[["apparent", "corrected"]] for own in both), atol=0.01)
    assert both[1]["note"].str.startswith("approximate").all() and (both[0]["note"] == "").all()


def test_two_real_sites_give_none(tmp_path):
    sites = Hospitals(tmp_path, TABLE[TABLE["hospital"] != "west"], **KEYS, **on_every_row(3)).approve()
    assert sites.run().optimism.empty and not train(sites.study).optimism.empty


def test_each_sites_own_model_is_corrected_and_pooling_equals_summing(tmp_path):
    keys = KEYS | {
        "methods": {"exact": {}, "pooled": {}, "local": {}},
        "data": {"columns": {name: {"type": "number"} for name in NAMES[:3]}},
    }
    found = rows(train(write_study(tmp_path, TABLE, **keys, **on_every_row(6))).optimism, metric="auroc")
    optimism = found.set_index("method")["optimism"]
    assert optimism["local"] > optimism["exact"] == pytest.approx(optimism["pooled"], abs=1e-4)


def test_beside_test_rows_it_is_of_the_final_fit(tmp_path):
    study = write_study(tmp_path, TABLE, privacy=NO_RULES, evaluation={"repeats": 1, "bootstraps": 3}, **KEYS)
    with pytest.raises(fedstudy.StudyError, match="final_fit = true"):
        train(study)
    found = one(train(study, changes={"evaluation.final_fit": True}).optimism, metric="auroc")
    assert found["apparent"] == pytest.approx(measures(TABLE, TABLE)[0], abs=1e-3)
