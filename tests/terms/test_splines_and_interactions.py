"""Splines and interactions against statsmodels and rms on the pooled rows, and under the disclosure rules."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hospitals import Hospitals
from r import r
from statsmodels.stats import multivariate
from studies import COLUMNS, NO_RULES, one, patients, rows, train, write_study

import fedstudy
from fedstudy.models.regression.estimates import Estimates
from fedstudy.models.regression.terms.joint_tests import wald
from fedstudy.problems import StudyError
from fedstudy.report.page import write_report
from fedstudy.results.run_record import read_record
from fedstudy.study.loading.load import load_study

KNOTS = [45.0, 56.0, 63.5, 75.0]
PAIRS = [["age", "sex"], ["dose", "age"], ["sex", "stage"]]
SIZES = {"north": 400, "south": 300, "west": 200}


def cohort(sizes=SIZES):
    table = patients(sizes, gaps=0)
    return table.assign(case=(table["outcome"] == "yes").astype(int))


def study_of(folder, table, model, **changes):
    changes = {"methods": {"exact": {}}, "evaluation": {"test": 0, "repeats": 1}} | changes
    return write_study(folder, table, model={"type": "logistic", "hidden": None} | model, **changes)


def terms_of(results, method="exact", site="all"):
    return rows(results.coefficients, method=method, site=site).set_index("term")


def knots_of(results, term="age'", **fit):
    return [float(knot) for knot in re.findall(r"-?[\d.]+", terms_of(results, **fit).loc[term, "note"])]


def notices_of(results):
    return " ".join(one.text for one in read_record(results.folder).variants["main"].notices)


def columns_of(table):
    """Builds the design by hand, from the formula for a restricted cubic spline."""
    age = {"age": table["age"]}
    cubes, (first, *_, before, last) = [(table["age"] - knot).clip(lower=0) ** 3 for knot in KNOTS], KNOTS
    for name, knot, cube in zip(["age'", "age''"], KNOTS, cubes, strict=False):
        tails = (cubes[-1] * (before - knot) - cubes[-2] * (last - knot)) / (last - before)
        age[name] = (cube + tails) / (last - first) ** 2
    parts = {"age": age, "dose": {"dose": table["dose"]}, "sex": {"sex=m": table["sex"] == "m"}}
    parts["stage"] = {f"stage={level}": table["stage"] == level for level in ("II", "III")}
    design = {"intercept": 1.0} | {name: values for own in parts.values() for name, values in own.items()}
    for first, second in PAIRS:
        design |= {f"{a} * {b}": 1.0 * x * z for a, x in parts[first].items() for b, z in parts[second].items()}
    return pd.DataFrame(design).astype(float)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    table, folder = cohort(), tmp_path_factory.mktemp("terms")
    study = study_of(folder, table, {"splines": [{"column": "age", "knots": KNOTS}], "interactions": PAIRS})
    return table, train(study), sm.Logit(table["case"], columns_of(table)).fit(disp=0)


def test_coefficients_are_in_the_columns_own_units(fitted):
    _, results, reference = fitted
    found = terms_of(results)
    assert set(found.index) == set(reference.params.index)
    np.testing.assert_allclose(found["estimate"], reference.params[found.index], rtol=1e-6)
    np.testing.assert_allclose(found["std_error"], reference.bse[found.index], rtol=1e-6)


def test_a_saved_model_predicts_with_its_knots(fitted):
    table, results, reference = fitted
    risks = fedstudy.load_model(results.folder / "models/main/exact").predict_proba(table)[:, 1]
    np.testing.assert_allclose(risks, reference.predict(), atol=1e-5)


@pytest.mark.parametrize(
    ("subject", "test", "pattern"),
    [
        ("age", "overall", r"\bage"),
        ("age", "nonlinear", "age'"),
        ("stage", "overall", "stage"),
        ("age * sex", "interaction", r"^age.* sex"),
        ("dose * age", "nonlinear", r"dose \* age'"),
    ],
)
def test_joint_tests_are_walds(fitted, subject, test, pattern):
    _, results, reference = fitted
    tested = reference.params.index.str.contains(pattern)
    wanted = reference.wald_test(np.eye(len(tested))[tested], scalar=True)
    found = one(results.joint_tests, subject=subject, test=test)
    np.testing.assert_allclose([found["statistic"], found["p"]], [wanted.statistic, wanted.pvalue], rtol=1e-5)
    assert found["df"] == tested.sum()


def test_a_covariance_from_the_sites_spread_gives_hotellings_test():
    sites = np.random.default_rng(0).normal(0.5, 1, (6, 3))
    fit = Estimates([], sites.mean(axis=0), np.cov(sites.T) / 6, np.full(3, 5.0), None, from_spread=True)
    wanted = multivariate.test_mvmean(sites)
    np.testing.assert_allclose(wald(fit, [0, 1, 2]), [wanted.statistic, *wanted.df, wanted.pvalue])


def test_a_curve_is_the_contrast_with_the_median_and_shows_no_extreme(fitted):
    table, results, reference = fitted
    given = [given for given in results.spline_curves["given"].unique() if given.startswith("sex=m")]
    curve = rows(results.spline_curves, given=given[0])
    patient = pd.DataFrame({"age": curve["value"], "sex": "m", "stage": "I", "dose": float(given[0].split("=")[-1])})
    changes = columns_of(patient) - columns_of(patient.assign(age=curve["reference"]))
    away = changes.any(axis=1)
    wanted = reference.t_test(changes[away].to_numpy())
    np.testing.assert_allclose(np.log(curve["effect"][away]), wanted.effect, rtol=1e-5)
    np.testing.assert_allclose(np.log(curve[["low", "high"]][away]), wanted.conf_int(), rtol=1e-5, atol=1e-7)
    assert curve["value"][curve["knot"] == 1].tolist() == KNOTS
    assert abs(curve["reference"].iloc[0] - table["age"].median()) < 0.3
    assert min((table["age"] < curve["value"].min()).sum(), (table["age"] > curve["value"].max()).sum()) > 15


def test_knots_are_near_the_quantiles_whichever_way_rows_are_dealt_and_differ_by_trial(tmp_path):
    table, methods = cohort(), {"exact": {}, "pooled": {}}
    changes = {"methods": methods, "evaluation": {"repeats": 2, "final_fit": True}, "explain": {"methods": ["shap"]}}
    results = train(study_of(tmp_path, table, {"splines": ["age"], "interactions": [["age", "sex"]]}, **changes))
    shares = [(table["age"] < knot).mean() for knot in knots_of(results)]
    np.testing.assert_allclose(shares, [0.05, 0.35, 0.65, 0.95], atol=0.01)
    assert knots_of(results) == knots_of(results, method="pooled")
    losses = [rows(results.metrics, method=method, metric="loss")["value"] for method in methods]
    np.testing.assert_allclose(*losses, rtol=1e-6)
    assert one(results.importance, method="exact", feature="age")["rank"] == 1


def test_a_column_with_few_values_gets_fewer_knots_or_none(tmp_path):
    table = cohort()
    table = table.assign(dose=np.arange(len(table)) % 3, age=(table["age"] > 60) * 1)
    results = train(study_of(tmp_path, table, {"splines": [{"column": "dose", "knots": 5}, "age"]}))
    assert knots_of(results, "dose'") == [0, 1, 2]
    assert terms_of(results).loc[["dose''", "dose'''", "age'", "age''"], "note"].str.startswith("left out").all()
    wanted = sm.Logit.from_formula("case ~ age + C(dose) + sex + stage", table).fit(disp=0)
    assert terms_of(results).loc["age", "estimate"] == pytest.approx(wanted.params["age"], rel=1e-6)
    assert "The spline of dose has fewer than 5 knots" in notices_of(results)
    assert "The spline of age is a straight line" in notices_of(results)


def test_a_given_knot_with_few_patients_near_it_is_dropped(tmp_path):
    table = cohort()
    table.loc[:1, "age"] = 130, 140
    results = train(study_of(tmp_path, table, {"splines": [{"column": "age", "knots": [*KNOTS, 135]}]}))
    assert knots_of(results) == KNOTS


@pytest.mark.parametrize(("sex", "stage", "dropped"), [("m", "II", "II"), ("f", "II", "II"), ("f", "I", "III")])
def test_a_small_cell_gets_no_product_even_among_the_reference_levels(tmp_path, sex, stage, dropped):
    table = cohort()
    table = table.drop(table.index[(table["sex"] == sex) & (table["stage"] == stage)][4:])
    results = train(study_of(tmp_path, table, {"interactions": [["sex", "stage"]]}))
    found, kept = terms_of(results), ({"II", "III"} - {dropped}).pop()
    assert found.index[found["estimate"].isna()].tolist() == [f"sex=m * stage={dropped}"]
    table["both"] = 1.0 * (table["sex"] == "m") * (table["stage"] == kept)
    wanted = sm.Logit.from_formula("case ~ age + dose + sex + stage + both", table).fit(disp=0)
    assert found.loc[f"sex=m * stage={kept}", "estimate"] == pytest.approx(wanted.params["both"], rel=1e-6)
    assert one(results.joint_tests, test="interaction")["df"] == 1
    assert "Products of sex and stage are left out" in notices_of(results)


@pytest.mark.parametrize(("both", "kept"), [(4, False), (5, True)])
@pytest.mark.parametrize("corner", [0, 1])
def test_two_numbers_need_patients_in_every_corner(tmp_path, both, kept, corner):
    place = np.arange(900)
    table = cohort().assign(age=corner ^ ((place % 3 == 0) | (place < both)), dose=(place % 3 == 1) | (place < both))
    table = table.astype({"age": int, "dose": int})
    found = terms_of(train(study_of(tmp_path, table, {"interactions": [["age", "dose"]]})))
    assert found.loc["age * dose", "note"].startswith("left out") != kept


def test_a_level_in_which_a_number_hardly_varies_shares_a_slope(tmp_path):
    table = cohort()
    table.loc[table.index[table["stage"] == "II"][3:], "dose"] = 0
    found = terms_of(train(study_of(tmp_path, table, {"interactions": [["dose", "stage"]]})))
    assert found.index[found["estimate"].isna()].tolist() == ["dose * stage=II"]


@pytest.mark.parametrize(("site", "sits_out"), [("west", True), ("north", False)])
def test_a_visible_site_with_a_small_cell_sits_out_unless_it_is_large(tmp_path, site, sits_out):
    table = cohort(SIZES | {"west": 120})
    cell = (table["hospital"] == site) & (table["sex"] == "m") & (table["stage"] == "II")
    table = table.drop(table.index[cell][2:])
    results = train(study_of(tmp_path, table, {"interactions": [["sex", "stage"]], "site_intercepts": True}))
    table["both"] = 1.0 * (table["sex"] == "m") * (table["stage"] == "III")
    formula = "case ~ hospital + age + dose + " + ("sex * stage" if sits_out else "sex + stage + both")
    wanted = sm.Logit.from_formula(formula, table[(table["hospital"] != site) | (not sits_out)]).fit(disp=0)
    assert terms_of(results).loc["age", "estimate"] == pytest.approx(wanted.params["age"], rel=1e-6)
    assert ("nothing is learnt from the sites that lack" in notices_of(results)) == sits_out


def test_cells_are_counted_after_balancing(tmp_path):
    table = cohort()
    table = table.drop(table.index[(table["case"] == 1)][60:])
    cell = (table["sex"] == "m") & (table["stage"] == "II")
    table = table.drop(table.index[cell & (table["case"] == 1)]).drop(table.index[cell & (table["case"] == 0)][6:])
    table["hospital"] = np.resize(list(SIZES), len(table))
    methods = {"exact": {}, "balanced": {"type": "exact", "training": {"balance": {"method": "downsample"}}}}
    results = train(study_of(tmp_path, table, {"interactions": [["sex", "stage"]], "l2": 1}, methods=methods))
    assert [np.isnan(terms_of(results, arm).loc["sex=m * stage=II", "estimate"]) for arm in methods] == [False, True]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"splines": ["agee"]}, r"model.splines.*not in \[data.columns\].*age"),
        ({"splines": ["sex"]}, "is a category"),
        ({"splines": ["age", "age"]}, "listed twice"),
        ({"splines": [{"column": "age", "knots": 2}]}, "3 to 10 knots"),
        ({"splines": [{"column": "age", "knots": [60, 50, 70]}]}, "rising order"),
        ({"interactions": ["age", "sex"]}, "a pair of columns"),
        ({"interactions": [["age", "age"]]}, "with itself"),
        ({"interactions": [["age", "sex"], ["sex", "age"]]}, "listed twice"),
        ({"interactions": [["age", "weight"]]}, "model.interactions.*weight"),
    ],
)
def test_mistakes_are_named(tmp_path, model, message):
    with pytest.raises(StudyError, match=message):
        load_study(study_of(tmp_path, cohort({"north": 10}), model))


def test_products_count_towards_the_patients_that_a_regression_needs(tmp_path):
    model = {"splines": ["age", "dose"], "interactions": [["age", "dose"]]}
    with pytest.raises(StudyError, match="19 parameters need 57 training patients"):
        train(study_of(tmp_path, cohort({"north": 20, "south": 20, "west": 15}), model))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "sizes"), [("logistic", SIZES), ("linear", {"north": 40, "south": 30, "west": 20})])
def test_knots_coefficients_and_tests_equal_rms(tmp_path, kind, sizes):
    table = cohort(sizes).assign(weight=lambda table: 70 + table["case"] * 8 + np.sin(table["dose"] * 9) * 5)
    model = {"type": kind, "splines": ["age", {"column": "dose", "knots": 3}], "interactions": [["age", "sex"]]}
    data = {"outcome": "number", "label": "weight", "classes": None} if kind == "linear" else {}
    results = train(study_of(tmp_path, table, model, privacy=NO_RULES, data=data | {"columns": COLUMNS}))
    call = "ols(weight ~ {}, d)" if kind == "linear" else "lrm(case ~ {}, d, eps = 1e-12, tol = 1e-14, maxit = 50)"
    wanted = r(
        f"""suppressMessages(library(rms)); fit <- {call.format("rcs(age, 4) * sex + rcs(dose, 3) + stage")}
        tests <- anova(fit)
        list(knots = fit$Design$parms$age, estimates = as.list(coef(fit)), errors = unname(sqrt(diag(vcov(fit)))),
             tests = rownames(tests), p = unname(tests[, "P"]),
             statistics = unname(tests[, intersect(c("F", "Chi-Square"), colnames(tests))]))""",
        d=table,
    )
    found = terms_of(results).rename({"intercept": "Intercept"}).loc[list(wanted["estimates"])]
    np.testing.assert_allclose(knots_of(results), wanted["knots"], rtol=1e-6)
    np.testing.assert_allclose(found["estimate"], list(wanted["estimates"].values()), rtol=1e-6)
    np.testing.assert_allclose(found["std_error"], wanted["errors"], rtol=1e-6)
    theirs = np.array([wanted["statistics"], wanted["p"]], dtype=float).T
    assert len(results.joint_tests) == 8
    for test in results.joint_tests.itertuples():
        first = next(at for at, name in enumerate(wanted["tests"]) if name.split("  (")[0] == test.subject)
        curved = (at for at in range(first, len(theirs)) if "Nonlinear" in wanted["tests"][at])
        place = next(curved) if test.test == "nonlinear" else first
        np.testing.assert_allclose([test.statistic, test.p], theirs[place], rtol=1e-5, atol=1e-12)


@pytest.mark.slow
def test_real_sites_give_the_simulations_terms_under_exact_random_intercepts_and_meta(tmp_path):
    table = cohort(SIZES | {"east": 300, "island": 250})
    model = {"type": "logistic", "hidden": None, "splines": [{"column": "age", "knots": 3}]}
    methods = {"exact": {"model": {"interactions": [["age", "sex"]]}}, "meta": {}}
    methods["mixed"] = {"type": "exact", "model": {"site_intercepts": "random"}}
    sites = Hospitals(tmp_path, table, model=model, methods=methods, evaluation={"repeats": 1}).approve()
    simulated, deployed = train(sites.study), sites.run()
    for name in ("coefficients", "joint_tests", "spline_curves"):
        pd.testing.assert_frame_equal(getattr(deployed, name), getattr(simulated, name), check_exact=True)
    tests = rows(deployed.joint_tests, site="all", subject="age", test="overall").set_index("method")
    assert set(tests.index[tests["p"] < 0.05]) == set(methods) == set(deployed.spline_curves["method"])
    assert tests.loc["meta", ["df", "denominator_df"]].tolist() == [2, 3]
    write_report(deployed)
    assert "Odds ratio by age" in (deployed.folder / "report.html").read_text(encoding="utf-8")
