import numpy as np
import pandas as pd
import pytest
from consortium import Consortium, flat
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from studies import one, patients, rows, train, write_study

import fedstudy
from fedstudy.data.records import Rows
from fedstudy.data.schema import Schema
from fedstudy.preprocess.balance import Balance, balanced
from fedstudy.preprocess.matching.controls import CALIPER
from fedstudy.results.run_record import read_record

COLUMNS = {
    "age": {"type": "number"},
    "marker": {"type": "number"},
    "sex": {"type": "category", "levels": ["f", "m"]},
}
SCHEMA = Schema(label="outcome", classes=["no", "yes"], columns=COLUMNS)
EXACT = {"type": "exact", "model": {"type": "logistic"}}


def rare(count, seed=0):
    """About one case in twelve. All three columns raise the risk."""
    rng = np.random.default_rng(seed)
    features = np.column_stack([rng.normal(60, 10, count), rng.normal(size=count), rng.integers(2, size=count)])
    labels = rng.random(count) < expit(-3.4 + (features[:, 0] - 60) / 14 + features[:, 1] + features[:, 2] * 0.7)
    return Rows(features, labels.astype(int), np.arange(count), np.zeros(count, int), np.zeros(count, int))


def rare_study(folder, count=6000, **changes):
    made = rare(count)
    table = pd.DataFrame(made.features, columns=list(COLUMNS)).assign(
        sex=np.array(["f", "m"])[made.features[:, 2].astype(int)],
        outcome=np.array(["no", "yes"])[made.labels],
        patient=made.patients,
        hospital=np.resize(["a", "b", "b"], count),
    )
    usual = {"data": {"columns": COLUMNS}, "methods": {"exact": EXACT}, "evaluation": {"repeats": 1, "test": 0.5}}
    return write_study(folder, table, **(usual | changes)), table


def notices(results):
    return " ".join(notice.text for notice in read_record(results.folder).variants["main"].notices)


@pytest.mark.parametrize("count", [900, 9000])
@pytest.mark.parametrize("replace", [False, True])
def test_controls_are_matched_closely_and_at_random(count, replace):
    given, balance = rare(count), Balance(ratio=2.0, match=["age", "sex"], replace=replace)
    (kept, origins), (_, others) = (balanced(given, balance, SCHEMA, np.random.default_rng(seed)) for seed in (0, 1))
    cases, controls = kept.features[kept.labels == 1], kept.features[kept.labels == 0]
    assert len(cases) == given.labels.sum() and len(controls) == 2 * len(cases)
    assert (len(set(origins)) == len(origins)) != replace
    assert controls[:, 2].mean() == pytest.approx(cases[:, 2].mean())
    assert abs(controls[:, 0].mean() - cases[:, 0].mean()) < CALIPER * 10 / 2
    assert cases[:, 1].mean() - controls[:, 1].mean() > 0.6
    assert len(np.setdiff1d(origins, others)) > len(controls) / 4


def test_a_gap_is_matched_with_a_gap():
    given = rare(2000)
    given.features[np.random.default_rng(0).random(2000) < 0.1 + 0.3 * given.labels, 0] = np.nan
    kept, _ = balanced(given, Balance(match=["age"]), SCHEMA, np.random.default_rng(0))
    gaps = np.isnan(kept.features[:, 0])
    assert gaps[kept.labels == 0].sum() == gaps[kept.labels == 1].sum() > 0


def test_smote_makes_cases_between_a_case_and_its_neighbour():
    features = np.array([[0, 0, 0], [1, 2, 0], [100, 5, 1], [101, np.nan, 1], *[[50, 1, 0]] * 40], dtype=float)
    given = Rows(features, (np.arange(44) < 4).astype(int), np.arange(44), np.arange(44) % 5, np.zeros(44, int))
    made, origins = balanced(given, Balance(method="smote", neighbours=1), SCHEMA, np.random.default_rng(0))
    assert np.bincount(made.labels).tolist() == [40, 40] and (made.groups == origins % 5).all()
    low, high = made.features[origins < 2], made.features[(origins == 2) | (origins == 3)]
    np.testing.assert_allclose(low[:, 1], 2 * low[:, 0])
    assert len(np.unique(low[:, 0])) == 20 and low[:, 0].min() == 0 and low[:, 0].max() == 1 and not low[:, 2].any()
    assert ((high[:, 0] >= 100) & (high[:, 0] <= 101) & (high[:, 2] == 1)).all()
    assert np.isnan(made.features[origins == 3, 1]).all() and (made.features[origins == 2, 1] == 5).all()


@pytest.mark.parametrize(("method", "counts"), [("downsample", [20, 10, 20]), ("smote", [200, 100, 100])])
def test_three_classes_are_balanced_against_the_rarest(method, counts):
    made = rare(260)
    given = Rows(made.features, np.repeat([0, 1, 2], [200, 10, 50]), made.patients, made.groups, made.sites)
    schema = SCHEMA.model_copy(update={"classes": ["a", "b", "c"]})
    kept, _ = balanced(given, Balance(method=method, ratio=2.0), schema, np.random.default_rng(0))
    assert np.bincount(kept.labels).tolist() == counts


@pytest.mark.slow
def test_the_prior_correction_restores_risks_and_changes_no_prediction(tmp_path):
    arms = {
        "whole": EXACT,
        "corrected": EXACT | {"training": {"balance": {}}},
        "raw": EXACT | {"training": {"balance": {"prior_correction": False}}},
        "smote": EXACT | {"training": {"balance": {"method": "smote"}}},
        "matched": EXACT | {"training": {"balance": {"match": ["age"]}}},
        **{name: {"training": {"balance": {}, "rounds": 10}} for name in ("fedavg", "transfer")},
    }
    study, table = rare_study(tmp_path, methods=arms)
    results = train(study)
    value = results.summary.query("site == 'mean'").set_index(["metric", "method"])["mean"]
    assert value["calibration_intercept"].drop("raw").abs().max() < 0.3 and value["calibration_intercept", "raw"] < -2
    assert value["sensitivity", "corrected"] == value["sensitivity", "raw"] > 0.65
    model = fedstudy.load_model(results.folder / "models/main/corrected")
    assert model.predict_proba(table)[:, 1].mean() == pytest.approx((table["outcome"] == "yes").mean(), abs=0.015)
    share = rows(results.training_rows, method="corrected", site="all", statistic="records")["before"]
    assert one(results.thresholds, method="corrected", site="a")["threshold"] == pytest.approx(
        share.iloc[1] / share.sum()
    )

    terms = rows(results.coefficients, method="corrected").set_index("term")
    logits = terms["estimate"] @ np.array([np.ones(len(table)), table["age"], table["marker"], table["sex"] == "m"])
    np.testing.assert_allclose(expit(logits), model.predict_proba(table)[:, 1], atol=1e-5)
    assert terms["std_error"].isna().all() and terms["note"].str.contains("balancing").all()
    age = one(results.coefficients, method="matched", term="age")
    assert np.isnan(age["odds_ratio"]) and "matched" in age["note"]


def test_the_fit_is_of_the_balanced_rows_and_pooled_has_the_same(tmp_path):
    study, _ = rare_study(
        tmp_path,
        1500,
        model={"type": "logistic", "hidden": None},
        training={"balance": {"match": ["sex"]}},
        preprocess={"scale": "none", "outliers": ["iqr"]},
        methods={"exact": {}, "pooled": {}},
        evaluation={"repeats": 1, "seeds": 2},
    )
    sites = Consortium(study)
    exact, pooled = (sites.weights(arm)["parameters"] for arm in ("exact", "pooled"))
    np.testing.assert_allclose(exact, pooled, atol=1e-8)
    assert np.abs(flat({"": exact})[0] - flat({"": exact})[1]).max() > 0.01
    pipeline = sites.variant.arms["exact"].pipeline(sites.variant.schema)
    kept = Rows.join([pipeline.row_filter(site).balanced(sites.trials)[0][0] for site in sites.sites.values()])
    reference = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(kept.features, kept.labels)
    np.testing.assert_allclose(exact[0, 0], [*reference.intercept_, *reference.coef_[0]], atol=1e-6)


def test_the_balance_reached_is_reported_and_test_rows_stay_whole(tmp_path):
    study, table = rare_study(
        tmp_path,
        training={"balance": {"match": ["age", "sex"]}},
        evaluation={"repeats": 1, "test": 0, "test_sites": ["a"]},
    )
    results = train(study)
    trained = table[table["hospital"] == "b"].groupby("outcome")["age"]
    age = one(results.training_rows, site="b", item="age")
    assert age["before"] == pytest.approx(trained.mean().diff().iloc[1] / trained.var().mean() ** 0.5)
    assert age["before"] > 0.4 and abs(age["after"]) < 0.05
    counts = rows(results.training_rows, site="b", statistic="records")
    assert counts["before"].tolist() == trained.size().tolist() and (counts["after"] == trained.size()["yes"]).all()
    assert one(results.metrics, site="a", metric="auroc")["n"] == 2000
    assert rows(results.confusion, site="b", part="train")["count"].sum() == 4000


@pytest.mark.slow
def test_a_cohort_with_no_case_and_too_few_controls_are_named(tmp_path):
    table = patients({"north": 200, "healthy": 30, "sick": 40})
    table.loc[table["hospital"] == "healthy", "outcome"] = "no"
    table.loc[table["hospital"] == "sick", "outcome"] = np.resize(["yes", "yes", "yes", "no"], 40)
    sgd = {"optimizer": "sgd", "learning_rate": 0.2}
    arms = {name: {} for name in ("local", "pooled", "transfer", "fedavg", "incremental")}
    arms |= {
        "scaffold": {"training": sgd},
        "exact": EXACT,
        "bayes": {"type": "local", "model": {"type": "naive_bayes"}},
    }
    results = train(write_study(tmp_path, table, training={"balance": {"match": ["age"]}}, methods=arms))
    assert "At healthy, in some or all trials, the training rows hold one class" in notices(results)
    assert "sick, in some or all trials, there are too few controls" in notices(results)
    assert (rows(results.summary, site="north", metric="auroc")["mean"] > 0.55).all()
    assert not rows(results.training_rows, site="healthy", statistic="records")["after"].any()


@pytest.mark.parametrize(
    ("balance", "message"),
    [
        ({"match": ["agee"]}, 'training.balance.match: "agee" is not a column.*Did you mean "age"'),
        ({"ration": 2}, 'training.balance.ration: This key is unknown. Did you mean "ratio"'),
        ({"method": "smote", "match": ["age"]}, "SMOTE draws no controls"),
        ({"ratio": 0}, "training.balance.ratio"),
        (True, "training.balance: true is not a table"),
    ],
)
def test_a_wrong_balance_is_named(tmp_path, balance, message):
    with pytest.raises(fedstudy.StudyError, match=message):
        fedstudy.load_study(write_study(tmp_path, training={"balance": balance}))
