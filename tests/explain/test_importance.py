from itertools import combinations
from math import comb

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LogisticRegression
from studies import COLUMNS as USUAL
from studies import fedstudy as command
from studies import patients, rows, train, write_study

import fedstudy
from fedstudy.explain.column_terms import ColumnTerms
from fedstudy.explain.shapley import shap_values
from fedstudy.preprocess.fitted import Scaling
from fedstudy.results.run_record import read_record
from fedstudy.study.catalogue import USUAL_MODELS

NOISE = [f"noise{at}" for at in range(5)]
COLUMNS = {name: {"type": "number"} for name in [*NOISE, "marker"]} | {
    "ward": {"type": "category", "levels": list("abcd")},
    "gene": {"type": "category", "levels": list("xyz")},
}
ARMS = {
    model: {"type": "incremental", "model": {"type": model}}
    for model, kind in USUAL_MODELS.items()
    if kind.takes == "table" and "class" in kind.outcomes
} | {
    "logistic": {"type": "exact", "model": {"type": "logistic"}},
    "curved": {
        "type": "exact",
        "model": {"type": "logistic", "splines": ["noise0"], "interactions": [["marker", "gene"]]},
    },
    "naive_bayes": {"type": "exact", "model": {"type": "naive_bayes", "kind": "gaussian"}},
    "boosting": {"type": "exact", "model": {"type": "boosting", "trees": 15, "depth": 2}},
    "dart": {"type": "incremental", "model": {"type": "boosting", "trees": 5, "depth": 2, "dropout": 0.2}},
    "alone": {"type": "local", "model": {"type": "boosting", "trees": 15, "depth": 2}},
    "majority": {},
}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Only `marker` and `gene` bear on the outcome."""
    rng, count = np.random.default_rng(0), 2400
    table = pd.DataFrame(rng.normal(size=(count, 6)), columns=[*NOISE, "marker"]).assign(
        ward=rng.choice(list("abcd"), count),
        gene=rng.choice(list("xyz"), count),
        patient=range(count),
        hospital=np.resize(["a", "b", "c"], count),
    )
    table["outcome"] = np.where(
        rng.random(count) < expit(1.3 * table["marker"] + 2 * (table["gene"] == "z") - 1), "yes", "no"
    )
    study = write_study(
        tmp_path_factory.mktemp("planted"),
        table,
        data={"columns": COLUMNS},
        methods=ARMS,
        evaluation={"repeats": 1, "seeds": 2, "test": 0, "test_sites": ["c"]},
        explain={"methods": ["importance", "shap"]},
    )
    return train(study), table


def test_every_kind_of_importance_ranks_the_planted_factors_first(planted):
    groups = dict(list(planted[0].importance.groupby(["method", "kind"])))
    kinds = {arm: {kind for method, kind in groups if method == arm} for arm in ARMS}
    assert kinds.pop("majority") == set()
    for arm, found in kinds.items():
        assert found == {"permutation", "shap"} | (
            {"splits", "gain"} if ARMS[arm]["model"]["type"] == "boosting" else set()
        )
    for name, group in groups.items():
        first = group[group["rank"] <= 2]
        assert set(first["feature"]) == {"marker", "gene"} and (first["top_five"] == 1).all(), name


def test_permutation_and_shap_agree_with_independent_answers(planted):
    results, table = planted
    inputs, truth, tested = (
        pd.get_dummies(table[list(COLUMNS)], drop_first=True),
        table["outcome"],
        table["hospital"] == "c",
    )
    fit = LogisticRegression(C=np.inf, solver="newton-cholesky").fit(inputs[~tested], truth[~tested])
    theirs = permutation_importance(fit, inputs[tested], truth[tested], scoring="roc_auc", n_repeats=20, random_state=0)
    ours = rows(results.importance, method="logistic").set_index(["kind", "feature"])["value"]
    np.testing.assert_allclose(ours["permutation"][[*NOISE, "marker"]], theirs.importances_mean[:6], atol=0.012)
    linear = abs(fit.coef_[0, 5] * (table["marker"][tested] - table["marker"][~tested].mean())).mean()
    assert ours["shap", "marker"] == pytest.approx(linear, rel=0.1)


@pytest.mark.parametrize("arm", ["logistic", "curved", "naive_bayes", "mlp", "boosting"])
def test_a_columns_terms_give_the_logits_of_the_whole_model(planted, arm):
    results, table = planted
    model = fedstudy.load_model(results.folder / "models/main" / arm)
    with model.reading(table[:40], None) as reading:
        inputs, owners = model.inputs(reading.parsed.features), model.pipeline.owners
    terms = ColumnTerms(model.model, model.predictor, owners, None)
    each = terms.terms(inputs, np.arange(8))
    for column in np.flatnonzero(~terms.tangled):
        whole = model.predictor.logits(model.model, np.where(owners == column, inputs[::-1], inputs)[None])[0]
        found = terms.logits(terms.sums(inputs) + each[column, ::-1] - each[column])
        np.testing.assert_allclose(found, whole, atol=1e-6)
    if arm != "boosting":
        assert np.flatnonzero(terms.tangled).tolist() == ([0, 5, 7] if arm == "curved" else [])


def test_sampled_shap_values_are_near_shapleys_formula(planted, monkeypatch):
    results, table = planted
    model = fedstudy.load_model(results.folder / "models/main/mlp")
    with model.reading(table[:20], None) as reading:
        inputs, owners = model.inputs(reading.parsed.features), model.pipeline.owners
    average, exact = Scaling.of(model.predictor.preprocessing).typical[0], np.zeros((20, 8))

    def worth(columns):
        mixed = np.where(np.isin(owners, columns), inputs, average).astype(np.float32)
        return model.predictor.logits(model.model, mixed[None])[0, :, 1]

    for column in range(8):
        for size in range(8):
            for others in combinations(set(range(8)) - {column}, size):
                exact[:, column] += (worth([*others, column]) - worth(others)) / (8 * comb(7, size))

    def error():
        found = shap_values(model.model, model.pipeline, model.predictor, inputs, None, np.random.default_rng(0))
        return np.abs(found[..., 0] - exact).max() / np.abs(exact).max()

    assert error() < 0.05
    # What is left is chance, so it shrinks with more orders.
    monkeypatch.setattr("fedstudy.explain.shapley.ORDERS", 1_600)
    assert error() < 0.005


@pytest.mark.parametrize("arm", ["logistic", "dart"])
@pytest.mark.slow
def test_explain_accounts_for_each_records_risk(planted, tmp_path, arm):
    results, table = planted
    folder, records = results.folder / "models/main" / arm, table[:7].assign(patient="=1+1<b>")
    records.loc[2, "marker"] = np.nan
    records.to_csv(tmp_path / "new.csv", index=False)
    done = command("explain", folder, "new.csv", "--out", "why", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    found = pd.read_csv(tmp_path / "why/explanations.csv")
    each = found.groupby("row").agg({"contribution": "sum", "baseline": "first", "risk": "first"})
    np.testing.assert_allclose(each["risk"], fedstudy.load_model(folder).predict_proba(records)[:, 1])
    np.testing.assert_allclose(each["contribution"] + each["baseline"].iloc[0], logit(each["risk"]), atol=1e-4)
    assert rows(found, feature="gene")["value"].tolist() == records["gene"].tolist()
    assert set(found["id"]) == {"'=1+1<b>"} and "1+1<b>" not in (tmp_path / "why/explanations.html").read_text()


@pytest.mark.slow
def test_explain_takes_three_classes_and_replaces_no_other_file(tmp_path):
    classes = ["low", "middle", "high"]
    changes = {"data": {"classes": classes}, "methods": {"fedavg": {}}, "evaluation": {"repeats": 1, "test": 0}}
    results = train(
        write_study(tmp_path, patients(classes=classes), explain={"methods": ["importance", "shap"]}, **changes)
    )
    assert set(results.importance.query("rank <= 2")["feature"]) == {"age", "stage"}
    arguments = "explain", results.folder / "models/main/fedavg", "data.csv"
    assert command(*arguments, cwd=tmp_path).returncode == 0
    found = pd.read_csv(tmp_path / "explanations/explanations.csv").query("reason.isna()")
    assert (found["class"] == found["predicted"]).all() and (found.groupby("class")["baseline"].std() < 1e-4).all()
    (tmp_path / "explanations/explanations.csv").write_text("mine")
    assert command(*arguments, cwd=tmp_path).returncode == 2
    assert (tmp_path / "explanations/explanations.csv").read_text() == "mine"


def test_columns_that_separate_the_classes_together_are_ranked_only_under_a_penalty(tmp_path):
    """Two columns nearly always agree, and the few patients in whom they do not are all controls."""
    table = patients({"north": 500, "south": 400}, gaps=0)
    odd = (table["outcome"] == "no") & (table["sex"] == "m") & (table.index % 20 == 0)
    table["twin"] = table["sex"].mask(odd, "f")
    study = write_study(
        tmp_path,
        table,
        data={"columns": USUAL | {"twin": USUAL["sex"]}},
        model={"type": "logistic", "hidden": None},
        methods={"exact": {}, "ridge": {"type": "exact", "model": {"l2": "auto"}}},
        explain={"methods": ["importance", "shap"]},
    )
    results = train(study)
    for kind in ("permutation", "shap"):
        assert rows(results.importance, method="exact", kind=kind)["feature"].tolist() == ["age", "stage", "dose"]
        found = rows(results.importance, method="ridge", kind=kind).set_index("feature")["value"]
        assert len(found) == 5 and found["age"] > found["dose"]
    (notice,) = (one.text for one in read_record(results.folder).variants["main"].notices if "separates" in one.text)
    assert notice.startswith("Arm exact.") and "no importance" in notice and 'l2 = "auto"' in notice


@pytest.mark.slow
def test_a_level_that_only_one_sites_cases_have_is_not_ranked_and_a_small_site_with_no_case_voids_nothing(tmp_path):
    table = patients({"north": 400, "south": 400, "healthy": 30})
    table.loc[table["hospital"] == "healthy", "outcome"] = "no"
    table["sex"] = np.where(
        (table["hospital"] == "south") & (table["outcome"] == "yes") & (table.index % 5 == 0), "m", "f"
    )
    models = {"logistic": {"type": "logistic"}, "bayes": {"type": "naive_bayes", "kind": "gaussian"}}
    arms = {
        f"{method}_{name}": {"type": method, "model": models[name]} for method in ("exact", "local") for name in models
    }
    results = train(write_study(tmp_path, table, methods=arms, explain={"methods": ["shap"]}))
    assert set(results.importance["method"]) == {"exact_logistic", "local_logistic"}
    for arm in ("exact_logistic", "local_logistic"):
        *first, last = rows(results.importance, method=arm)["feature"]
        assert (set(first), last) == ({"age", "stage"}, "dose"), arm
    notices = " ".join(notice.text for notice in read_record(results.folder).variants["main"].notices)
    for about in ("exact_bayes.", "local_bayes. At south:"):
        assert f"{about} A feature or level does not vary within one class" in notices


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["auroc", "loss"])
@pytest.mark.parametrize("levels", [["I", "II", "III", "IV"], ["IV", "I", "II", "III"]], ids=["last", "reference"])
def test_a_rare_level_that_separates_leaves_the_other_columns_importance_as_it_is_without_it(tmp_path, levels, metric):
    table = patients({"north": 300, "south": 300}, gaps=0)
    table.loc[:5, ["stage", "outcome"]] = ["IV", "no"]
    changes = {
        "data": {"columns": USUAL | {"stage": {"type": "category", "levels": levels}}},
        "methods": {"exact": {"model": {"type": "logistic"}}},
        "evaluation": {"repeats": 1, "test": 0, "metric": metric},
        "explain": {"methods": ["importance", "shap"]},
    }
    found, without = (
        train(write_study(tmp_path / name, part, **changes)).importance
        for name, part in (("with", table), ("without", table[6:]))
    )
    assert len(found) == 6 and "stage" not in set(found["feature"])
    np.testing.assert_allclose(rows(found, feature="age")["value"], rows(without, feature="age")["value"], rtol=0.15)


def test_a_fit_that_separates_completely_gives_no_importance_unless_it_has_a_penalty(tmp_path):
    table = patients(gaps=0).assign(outcome=lambda table: np.where(table["age"] > 60, "yes", "no"))
    changes = {"model": {"type": "logistic", "hidden": None}}
    changes["methods"] = {"exact": {}, "ridge": {"type": "exact", "model": {"l2": 1}}}
    found = train(write_study(tmp_path, table, explain={"methods": ["importance", "shap"]}, **changes)).importance
    assert set(found["method"]) == {"ridge"} and set(rows(found, rank=1)["feature"]) == {"age"}
    assert found["value"][0] == pytest.approx(0.5, abs=0.05)


def test_a_large_site_with_no_case_is_passed_over_in_the_importance_of_local_regressions(tmp_path):
    table = patients({"north": 300, "healthy": 300}, gaps=0)
    table.loc[table["hospital"] == "healthy", "outcome"] = "no"
    changes = {"methods": {"local": {"model": {"type": "logistic"}}}, "explain": {"methods": ["shap"]}}
    found, without = (
        train(write_study(tmp_path / name, part, evaluation={"repeats": 1, "test": 0}, **changes)).importance
        for name, part in (("with", table), ("without", table[table["hospital"] == "north"]))
    )
    assert len(found) == 4 and found["feature"].tolist() == without["feature"].tolist()
    np.testing.assert_allclose(found["value"], without["value"], rtol=1e-6)
