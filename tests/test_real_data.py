"""Public hospital data, found through FEDSTUDY_DATA. The study files lie in a folder beside it."""

import html
import tomllib

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from studies import fedstudy, one, rows, train
from xgboost import XGBClassifier


def auroc(results, arm):
    return one(results.summary, method=arm, site="mean", metric="auroc")["mean"]


def test_heart_disease_in_four_hospitals(real_data, tmp_path):
    results = train(real_data.parent / "studies" / "heart.toml", tmp_path)
    assert auroc(results, "fedavg") >= max(0.80, auroc(results, "pooled") - 0.02)
    patients = rows(results.cohort, item="included", statistic="patients").set_index("site")["value"]
    assert patients.to_dict() == {"cleveland": 303, "hungary": 294, "switzerland": 123, "long_beach": 200, "all": 920}
    assert one(results.cohort, site="switzerland", item="cholesterol", statistic="missing")["value"] == 123


@pytest.mark.slow
def test_the_registry_protocol_briefly(real_data, tmp_path):
    brief = {"training.rounds": 2, "evaluation.repeats": 3}
    results = train(real_data.parent / "studies" / "registry.toml", tmp_path, brief)
    assert min(auroc(results, arm) for arm in ("local", "pooled", "transfer", "fedavg")) > 0.76
    assert not results.classic_tests.empty


def test_a_newcomer_with_a_hospital_of_three_rows_and_no_case(real_data, tmp_path):
    data = real_data / "indo_rct" / "indo_rct.csv"
    assert fedstudy("init", data, "--label", "outcome", "--site-column", "site", cwd=tmp_path).returncode == 0
    checked = fedstudy("check", "study.toml", cwd=tmp_path)
    assert checked.returncode == 0 and "4_Case has 3 patients and no case" in checked.stdout
    brief = "--set", "training.rounds=3", "--set", "evaluation.repeats=3"
    assert fedstudy("run", "study.toml", "--out", "out", *brief, cwd=tmp_path).returncode == 0
    assert "has 3 patients and no case" in html.unescape((tmp_path / "out" / "report.html").read_text(encoding="utf-8"))
    assert set(rows(pd.read_csv(tmp_path / "out" / "comparisons.csv"), site="4_Case")["verdict"]) == {"unclear"}
    assert fedstudy("predict", "out/models/main/fedavg", data, "--out", "p.csv", cwd=tmp_path).returncode == 0
    assert len(pd.read_csv(tmp_path / "p.csv")) == 602


def test_two_differently_recorded_cohorts_fit_exactly(real_data, tmp_path):
    results = train(real_data.parent / "studies" / "harmonise.toml", tmp_path, {"evaluation.repeats": 5})
    exact, pooled = (rows(results.coefficients, method=arm).set_index("term") for arm in ("exact", "pooled"))
    pd.testing.assert_frame_equal(exact.drop(columns="method"), pooled.drop(columns="method"), rtol=1e-8)
    assert exact.loc["nodes", "low"] > 1 and auroc(results, "exact") > 0.65


@pytest.mark.slow
def test_trees_carry_over_to_two_stroke_cohorts_that_they_never_saw(real_data, tmp_path):
    study = real_data.parent / "studies" / "cohorts.toml"
    given = tomllib.loads(study.read_text(encoding="utf-8"))

    def trained(arm, changes):
        return train(study, tmp_path / arm, {"methods": {arm: given["methods"][arm]}, "explain.methods": []} | changes)

    assert auroc(trained("dart_3", {}), "dart_3") >= 0.76
    # Without balancing or dropout, every seed gives the same trees.
    exact = trained("exact_trees", {"evaluation.seeds": 1})
    table = pd.read_csv(real_data / "stroke_ist" / "ist.csv", low_memory=False).dropna(subset="ID14")
    inputs, unseen = pd.get_dummies(table[list(given["data"]["columns"])]), given["evaluation"]["test_sites"]
    seen = table["COUNTRY"].isin(set(given["simulate"]["only"]) - set(unseen))
    pooled = XGBClassifier(n_estimators=100, max_depth=3, learning_rate=0.1, n_jobs=1)
    pooled.fit(inputs[seen], table["ID14"][seen])
    for site in unseen:
        there = table["COUNTRY"] == site
        theirs = roc_auc_score(table["ID14"][there], pooled.predict_proba(inputs[there])[:, 1])
        assert one(exact.summary, site=site, metric="auroc")["mean"] == pytest.approx(theirs, abs=0.015)
