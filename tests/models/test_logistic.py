import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from studies import COLUMNS, NO_RULES, one, patients, rows, train, write_study

import fedstudy

FORMULA = "case ~ age + dose + sex + stage"
TERMS = {"Intercept": "intercept", "sex[T.m]": "sex=m", "stage[T.II]": "stage=II", "stage[T.III]": "stage=III"}
TERMS |= {"age": "age", "dose": "dose"}


def cohort(**options):
    table = patients(gaps=0, **options)
    return table.assign(case=(table["outcome"] == "yes").astype(int))


def fit(tmp_path, table, model=None, run=train, **changes):
    changes = {"methods": {"exact": {}, "pooled": {}}, "evaluation": {"test": 0, "repeats": 1}} | changes
    study = write_study(tmp_path, table, model={"type": "logistic", "hidden": None} | (model or {}), **changes)
    return run(study, tmp_path / "out")


def terms(results, method="exact", site="all"):
    return rows(results.coefficients, method=method, site=site).set_index("term")


def assert_equal(found, reference, names=TERMS):
    found, theirs = found.loc[list(names.values())], list(names)
    np.testing.assert_allclose(found["estimate"], reference.params[theirs], rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(found["std_error"], reference.bse[theirs], rtol=1e-6)
    np.testing.assert_allclose(found["p"], reference.pvalues[theirs], rtol=1e-5)
    np.testing.assert_allclose(found[["low", "high"]], np.exp(reference.conf_int().loc[theirs]), rtol=1e-5)
    np.testing.assert_allclose(found["odds_ratio"], np.exp(found["estimate"]))


@pytest.mark.parametrize("scale", ["standard", "minmax", "none"])
def test_exact_pooled_and_local_equal_statsmodels_in_the_studys_units(tmp_path, scale):
    table = cohort().assign(dose=lambda table: table["dose"] * 1e4)
    results = fit(tmp_path, table, preprocess={"scale": scale}, methods={"exact": {}, "pooled": {}, "local": {}})
    reference = smf.logit(FORMULA, table).fit(disp=0)
    assert_equal(terms(results), reference)
    assert_equal(terms(results, "pooled"), reference)
    assert_equal(terms(results, "local", "south"), smf.logit(FORMULA, table.query("hospital == 'south'")).fit(disp=0))
    risks = fedstudy.load_model(results.folder / "models/main/exact").predict_proba(table)[:, 1]
    np.testing.assert_allclose(risks, reference.predict(table), atol=1e-6)


def test_exact_equals_pooled_though_its_first_step_has_secret_weights(tmp_path):
    results = fit(tmp_path, cohort())
    for name in ("estimate", "std_error"):
        np.testing.assert_allclose(terms(results)[name], terms(results, "pooled")[name], rtol=1e-8)


def test_several_records_a_patient_give_cluster_robust_errors(tmp_path):
    table = cohort().assign(patient=np.arange(260) // 4)
    reference = smf.logit(FORMULA, table).fit(disp=0, cov_type="cluster", cov_kwds={"groups": table["patient"]})
    found = terms(fit(tmp_path, table))
    assert_equal(found, reference)
    assert set(found["note"]) == {"cluster-robust"}


def test_three_classes_equal_statsmodels_multinomial(tmp_path):
    table = cohort(classes=("a", "b", "c"))
    results = fit(tmp_path, table, data={"classes": ["a", "b", "c"]})
    reference = smf.mnlogit(FORMULA, table.assign(case=table["outcome"].map({"a": 0, "b": 1, "c": 2}))).fit(disp=0)
    for at, outcome in enumerate("bc"):
        found = rows(terms(results), **{"class": outcome}).loc[list(TERMS.values())]
        np.testing.assert_allclose(found["estimate"], reference.params.loc[list(TERMS), at], rtol=1e-6)
        np.testing.assert_allclose(found["std_error"], reference.bse.loc[list(TERMS), at], rtol=1e-6)


def test_site_intercepts_serve_their_sites_and_a_new_site_gets_the_right_mean_risk(tmp_path):
    table = cohort(sizes={"north": 150, "south": 150, "west": 120, "new": 50}).assign(
        part=np.resize(["train", "train", "test"], 470)
    )
    evaluation = {"repeats": 1, "test_sites": ["new"]}
    results = fit(tmp_path, table, {"site_intercepts": True}, data={"split": "part"}, evaluation=evaluation)
    trained = table.query("hospital != 'new' and part == 'train'")
    reference = smf.logit(f"{FORMULA} + C(hospital, Sum)", trained).fit(disp=0)
    for method in ("exact", "pooled"):
        assert_equal(terms(results, method), reference, TERMS | {"C(hospital, Sum)[S.south]": "site=south"})
    south, new = table.query("hospital == 'south' and part == 'test'"), table.query("hospital == 'new'")
    slopes = [reference.predict(own.assign(hospital="north"), which="linear") for own in (trained, new)]
    mean = slopes[1] + smf.logit("case ~ 1", trained, offset=slopes[0]).fit(disp=0).params["Intercept"]
    expected = {
        "south": log_loss(south["case"], reference.predict(south)),
        "new": log_loss(new["case"], 1 / (1 + np.exp(-mean))),
    }
    for site, loss in expected.items():
        assert one(results.metrics, method="exact", site=site, metric="loss")["value"] == pytest.approx(loss, rel=1e-5)


def test_a_cohort_with_no_case_is_named_and_does_not_drag_the_mean_intercept(tmp_path):
    table = cohort()
    table.loc[table["hospital"] == "west", ["outcome", "case"]] = ["no", 0]
    found = terms(fit(tmp_path, table, {"site_intercepts": True}))
    assert_equal(found, smf.logit(f"{FORMULA} + C(hospital, Sum)", table.query("hospital != 'west'")).fit(disp=0))
    assert np.isnan(found.loc["site=west", "estimate"]) and "separation" in found.loc["site=west", "note"]


@pytest.mark.parametrize("method", ["exact", "pooled"])
@pytest.mark.slow
def test_site_intercepts_are_right_on_average_where_many_small_sites_have_no_case(tmp_path, method):
    table = cohort(sizes=dict.fromkeys((f"s{at}" for at in range(40)), 20))
    table["case"] *= np.random.default_rng(0).random(len(table)) < 0.12
    table["outcome"] = np.where(table["case"], "yes", "no")
    assert (table.groupby("hospital")["case"].sum() == 0).sum() > 8
    # Every patient has a twin who is tested, so the test rows are as the training rows are.
    twins = pd.concat([table.assign(part=part, patient=table["patient"] + part) for part in ("train", "test")])
    changes = {"data": {"split": "part"}, "evaluation": {"repeats": 1}, "methods": {method: {}}}
    results = fit(tmp_path, twins, {"site_intercepts": True}, **changes)
    assert one(results.summary, site="mean", metric="calibration_intercept")["mean"] == pytest.approx(0, abs=2e-3)
    model = fedstudy.load_model(results.folder / "models" / "main" / method)
    assert model.predict_proba(table)[:, 1].mean() == pytest.approx(table["case"].mean(), rel=1e-4)
    assert model.predictor.weights["site_shares"].size == 1
    found = terms(results, method)["estimate"]
    assert found["intercept at a new site"] < found["intercept"] - 0.2


def test_l2_equals_scikit_learn_and_withholds_intervals(tmp_path):
    table = cohort()
    found = terms(fit(tmp_path, table, {"l2": 5}, preprocess={"scale": "none"}))
    inputs = pd.get_dummies(table[list(COLUMNS)], drop_first=True)
    reference = LogisticRegression(C=1 / 5, solver="newton-cholesky", tol=1e-12).fit(inputs, table["case"])
    np.testing.assert_allclose(found["estimate"], [*reference.intercept_, *reference.coef_[0]], rtol=1e-6)
    assert found[["std_error", "low", "high", "p"]].isna().all(axis=None) and found["note"].str.contains("l2").all()


def test_a_level_with_only_cases_is_named_and_the_other_terms_stand(tmp_path):
    table = cohort()
    table.loc[table["stage"] == "III", ["outcome", "case"]] = ["yes", 1]
    results = fit(tmp_path, table, run=fedstudy.run)
    found, others = terms(results), {theirs: ours for theirs, ours in TERMS.items() if ours != "stage=III"}
    assert found.index[found["note"].str.startswith("separation")].tolist() == ["stage=III"]
    assert found.loc["stage=III", ["estimate", "odds_ratio", "p"]].isna().all()
    assert_equal(found, smf.logit(FORMULA, table.query("stage != 'III'")).fit(disp=0), others)
    page = (results.folder / "report.html").read_text(encoding="utf-8")
    assert "separates the classes" in page and f"{found.loc['stage=II', 'odds_ratio']:.2f}" in page


def test_complete_separation_gives_no_estimate_but_still_ranks(tmp_path):
    table = cohort().assign(outcome=lambda table: np.where(table["age"] > 60, "yes", "no"))
    results = fit(tmp_path, table)
    assert terms(results)["estimate"].isna().all()
    risks = fedstudy.load_model(results.folder / "models/main/exact").predict_proba(table)[:, 1]
    assert ((risks > 0.5) == (table["age"] > 60)).all()


def test_collinear_constant_and_unseen_terms_are_named_and_the_others_stand(tmp_path):
    table = cohort().assign(months=lambda table: table["age"] * 12, one=1.0)
    columns = COLUMNS | {"months": {"type": "number"}, "one": {"type": "number"}}
    columns["stage"] = {"type": "category", "levels": ["I", "II", "III", "IV"]}
    found = terms(fit(tmp_path, table, data={"columns": columns}, privacy=NO_RULES))
    assert found.loc[found["estimate"].isna(), "note"].to_dict() == {
        "age": "collinear with months",
        "months": "collinear with age",
        "stage=IV": "it does not vary in the training rows",
        "one": "it does not vary in the training rows",
    }
    assert_equal(found, smf.logit(FORMULA, table).fit(disp=0), {k: v for k, v in TERMS.items() if k != "age"})


def test_an_unseen_reference_level_withholds_its_columns_odds_ratios(tmp_path):
    found = terms(fit(tmp_path, cohort().query("stage != 'I'"), privacy=NO_RULES))
    assert found.index[found["estimate"].isna()].tolist() == ["intercept", "stage=II", "stage=III"]


def test_a_level_seen_at_one_site_only_is_estimated(tmp_path):
    table = cohort()
    table.loc[table["hospital"] != "west", "sex"] = "f"
    assert_equal(terms(fit(tmp_path, table)), smf.logit(FORMULA, table).fit(disp=0))


def test_coefficients_come_from_the_final_fit(tmp_path):
    results = fit(tmp_path, cohort(), evaluation={"repeats": 2, "final_fit": True})
    assert_equal(terms(results), smf.logit(FORMULA, cohort()).fit(disp=0))


@pytest.mark.parametrize("healthy_site", [False, True])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_a_skewed_marker_is_not_taken_for_separation(tmp_path, seed, healthy_site):
    table, rng = cohort(sizes={"north": 300, "south": 300, "west": 40}, seed=seed), np.random.default_rng(seed)
    fitted = (table["hospital"] != "west") | (not healthy_site)
    case = (rng.random(640) < 0.25) & fitted
    dose = np.where(case, rng.lognormal(4, 3, 640), rng.lognormal(1, 0.7, 640)).round(2)
    table = table.assign(case=case.astype(int), outcome=np.where(case, "yes", "no"), dose=dose)
    # With an intercept of its own, a site that has a few cases would sit out.
    privacy = NO_RULES if 0 < case[600:].sum() < 5 else {}
    found = terms(fit(tmp_path, table, {"site_intercepts": True}, methods={"exact": {}}, privacy=privacy))
    with np.errstate(over="ignore"):
        assert_equal(found, smf.logit(f"{FORMULA} + C(hospital, Sum)", table[fitted]).fit(disp=0, maxiter=100))
    assert found.index[found["note"].str.startswith("separation", na=False)].tolist() == ["site=west"] * healthy_site


def test_l2_gives_no_number_to_what_the_rows_say_nothing_of(tmp_path):
    table = cohort().assign(dose=np.nan).query("stage != 'I'")
    table.loc[table["hospital"] == "west", "outcome"] = "no"
    table.loc[table["sex"] == "m", "outcome"] = "no"
    results = fit(tmp_path, table, {"l2": 1}, methods={"exact": {}, "local": {}}, privacy=NO_RULES)
    assert terms(results)["estimate"].dropna().index.tolist() == ["age", "sex=m"]
    assert terms(results).loc["dose", "note"] == "it does not vary in the training rows"
    assert terms(results, "local", "west")["estimate"].isna().all()


@pytest.mark.parametrize("holders", [1, 2])
def test_a_collapsed_robust_error_is_withheld_and_the_others_stand(tmp_path, holders):
    table = cohort().assign(patient=np.arange(260) // 4)
    held = table["patient"] < holders
    table.loc[held, ["stage", "age", "dose", "sex"]] = ["IV", 60, 5, "f"]
    table.loc[held, "case"] = [1, 1, 1, 0] * holders
    table["outcome"] = np.where(table["case"], "yes", "no")
    columns = COLUMNS | {"stage": {"type": "category", "levels": ["I", "II", "III", "IV"]}}
    found = terms(fit(tmp_path, table, data={"columns": columns}, privacy=NO_RULES))
    reference = smf.logit(FORMULA, table).fit(disp=0, cov_type="cluster", cov_kwds={"groups": table["patient"]})
    assert found.loc["stage=IV", ["std_error", "low", "high", "p"]].isna().all()
    assert "too few patients" in found.loc["stage=IV", "note"]
    assert found.loc["stage=IV", "estimate"] == pytest.approx(reference.params["stage[T.IV]"])
    assert_equal(found, reference)


def test_matching_withholds_the_intercept_and_the_matched_columns_stand_in(tmp_path):
    table = cohort().assign(dose=lambda table: table["age"] * 12)
    balance = {"match": ["dose"], "replace": True}
    found = terms(fit(tmp_path, table, training={"balance": balance}, preprocess={"drop_correlated": 0.95}))
    assert found.index[found["estimate"].isna()].tolist() == ["intercept", "age", "dose"]
    assert "matched on its near duplicate dose" in found.loc["age", "note"]


def test_site_intercepts_are_refused_with_balance(tmp_path):
    with pytest.raises(fedstudy.StudyError, match=r"(?s)exact.*balance = false.*pooled"):
        fit(tmp_path, cohort(), {"site_intercepts": True}, training={"balance": {}})


@pytest.mark.parametrize("threshold", ["youden", 0.3])
def test_the_saved_model_shows_the_risk_that_it_predicts_from(tmp_path, threshold):
    results = fit(tmp_path, cohort(), evaluation={"repeats": 1, "threshold": threshold})
    folder = results.folder / "models/main/exact"
    shown = json.loads((folder / "model.json").read_text())["threshold_risk"]
    assert shown == pytest.approx(one(results.thresholds, method="exact", site="north")["threshold"]) and shown != 0.5
    found = fedstudy.load_model(folder).predictions(cohort(), None).table
    assert ((found["p_yes"] >= shown) == (found["predicted"] == "yes")).all()


def test_too_many_coefficients_are_refused_before_any_data_is_read(tmp_path):
    def study(columns):
        declared = {f"x{at}": {"type": "category", "levels": list(map(str, range(11)))} for at in range(columns)}
        model = {"type": "logistic", "hidden": None}
        return write_study(tmp_path, data={"columns": declared}, model=model, methods={"exact": {}})

    assert fedstudy.load_study(study(299)).name
    with pytest.raises(fedstudy.StudyError, match="3,001 coefficients, and the limit is 3,000"):
        fedstudy.load_study(study(300))
