"""Public hospital data, found through FEDSTUDY_DATA. The study files lie in a folder beside it."""

import html
import tomllib

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from studies import fedstudy, one, rows, train
from xgboost import XGBClassifier

import fedstudy as package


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


@pytest.mark.slow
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


def study_as_it_is(real_data, tmp_path, name):
    return package.run(real_data.parent / "studies" / f"{name}.toml", tmp_path)


def estimates(results, arm, term):
    return one(results.coefficients, method=arm, site="all", term=term)[["estimate", "std_error"]].tolist()


@pytest.mark.slow
def test_survival_with_breast_cancer(real_data, tmp_path):
    results = study_as_it_is(real_data, tmp_path, "brca")
    found = rows(results.summary, site="all", metric="c_index").set_index("method")["mean"]
    assert found["exact"] >= 0.835 and found["exact"] == pytest.approx(found["pooled"]) and found["fedavg"] > 0.7


@pytest.mark.slow
def test_survival_on_dialysis(real_data, tmp_path):
    """The figures are those of R's coxph."""
    results = study_as_it_is(real_data, tmp_path, "dialysis")
    assert estimates(results, "exact", "num_age") == pytest.approx([0.0345205, 0.00181001], abs=1e-7)
    assert estimates(results, "shared", "num_age") == pytest.approx([0.0343880, 0.00175120], abs=1e-5)
    assert (rows(results.summary, site="mean", metric="c_index")["mean"] > 0.6).all()


@pytest.mark.slow
def test_length_of_stay(real_data, tmp_path):
    """The figures are those of R's glm.nb and glm."""
    results = study_as_it_is(real_data, tmp_path, "stay")
    assert estimates(results, "exact", "procedure=1") == pytest.approx([0.981105, 0.0182984], abs=1e-6)
    assert estimates(results, "poisson", "procedure=1") == pytest.approx([0.960337, 0.0121814], abs=1e-6)
    assert estimates(results, "meta", "procedure=1")[0] == pytest.approx(0.98, abs=0.05)


@pytest.mark.slow
def test_birthweight(real_data, tmp_path):
    """R's lm gives 35.4 with an error of 48.1, without the two columns that have gaps."""
    results = study_as_it_is(real_data, tmp_path, "birthweight")
    for arm in ("exact", "mixed"):
        assert estimates(results, arm, "Group=T") == pytest.approx([35.4, 48.1], abs=4)
