"""The method meta equals metafor on the sites' own fits, and its predictions are calibrated."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from clustered import DATA, FORMULA, SLOPES, Fit, clustered, study_of
from numpy.testing import assert_allclose
from r import r
from studies import COLUMNS, one, rows, train

import fedstudy
from fedstudy.evaluation.comparison.random_effects import RandomEffects
from fedstudy.methods.meta.thin_terms import thin_terms
from fedstudy.problems import StudyError

META = {"methods": {"meta": {}}}
SIZES = {"a": 200, "b": 150, "c": 120, "d": 100, "e": 90}
_IN_R = {
    "logistic": f"glm(outcome ~ {FORMULA}, binomial, own, control = list(epsilon = 1e-14))",
    "linear": f"lm(outcome ~ {FORMULA}, own)",
    "poisson": f"glm(outcome ~ {FORMULA} + offset(log(years)), poisson, own, control = list(epsilon = 1e-14))",
    "negative_binomial": f"MASS::glm.nb(outcome ~ {FORMULA} + offset(log(years)), own, epsilon = 1e-12, maxit = 99)",
    "ordinal": f"ordinal::clm(factor(outcome) ~ {FORMULA}, data = own)",
    "cox": f"survival::coxph(survival::Surv(time, outcome) ~ {FORMULA}, own)",
}


@pytest.mark.slow
@pytest.mark.parametrize("family", DATA)
def test_it_equals_metafor(tmp_path, family):
    table = clustered(family, SIZES, slope_sd=0.4)
    results = train(study_of(tmp_path, family, table, guarded=True, **META))
    script = f"""
        fits <- lapply(split(d, d$hospital), function(own) {_IN_R[family]})
        t(sapply(c("age", "dose", "sexm", "stageII", "stageIII"), function(term) {{
            y <- sapply(fits, function(m) coef(m)[[term]]); v <- sapply(fits, function(m) vcov(m)[term, term])
            m <- metafor::rma(y, v, method = "REML", test = "knha", control = list(threshold = 1e-12, maxiter = 9999))
            c(m$b, m$se, m$pval, sqrt(m$tau2), m$I2 / 100, m$ci.lb, predict(m)$pi.ub)
        }}))"""
    theirs = np.array(r(script, d=table))
    terms, spread = (own.set_index("term").loc[SLOPES] for own in (results.coefficients, results.heterogeneity))
    ends = [terms["low"], spread["prediction_high"]]
    ours = [terms["estimate"], terms["std_error"], terms["p"], spread["tau"], spread["i_squared"]]
    ours += [end if family == "linear" else np.log(end) for end in ends]
    assert_allclose(np.transpose(ours), theirs, rtol=1e-4, atol=1e-6)
    assert_allclose(spread[["estimate", "std_error", "low"]], terms[["estimate", "std_error", "low"]])


def test_equal_errors_give_the_sums_on_paper():
    # The estimates' variance is 10, of which 1 is sampling.
    pooled = RandomEffects(np.array([1.0, 3, 5, 7, 9]), np.ones(5))
    assert_allclose([pooled.mean, pooled.tau, pooled.std_error, pooled.within], [5, 3, 2**0.5, 1])
    assert RandomEffects(np.array([1.0, 1.2, 0.9]), np.array([1.0, 2, 3])).tau == 0


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """At a, stage III separates; b has no men; c has two of stage II; few has two cases; and well has no case."""
    table = clustered("logistic", SIZES | {"few": 150, "well": 100, "tiny": 6}, slope_sd=0.3)
    site = table["hospital"]
    table.loc[(site == "a") & (table["stage"] == "III"), "outcome"] = 1
    table.loc[site == "b", "sex"] = "f"
    table.loc[table.index[(site == "c") & (table["stage"] == "II")][2:], "stage"] = "I"
    table.loc[site.isin(["few", "well"]), "outcome"] = 0
    table.loc[table.index[site == "few"][:2], "outcome"] = 1
    table["beds"] = pd.factorize(site)[0] % 3 * 100
    columns, folder = COLUMNS | {"beds": {"type": "number"}}, tmp_path_factory.mktemp("awkward")
    study = study_of(folder, "logistic", table, guarded=True, data={"columns": columns}, **META)
    return table, fedstudy.run(study, folder / "out")


def test_a_site_is_left_out_of_just_the_terms_that_it_cannot_give(awkward):
    table, results = awkward
    sites = results.site_estimates.groupby("term")["site"].agg("".join).to_dict()
    assert sites == {"age": "abcde", "dose": "abcde", "sex=m": "acde", "stage=II": "abde", "stage=III": "bcde"}
    own = smf.logit(f"outcome ~ {FORMULA}", rows(table, hospital="d")).fit(disp=0)
    found = one(results.site_estimates, site="d", term="age")
    assert_allclose([found["estimate"], found["std_error"]], [own.params["age"], own.bse["age"]], rtol=1e-6)
    page = (results.folder / "report.html").read_text(encoding="utf-8")
    assert (
        "the slopes of few and tiny are not pooled" in page and "stage=III (a)" in page and "from well, where" in page
    )
    assert "Effects at each site" in page and len(list(results.folder.rglob("*forest-*.svg"))) == 5


def test_the_saved_model_has_the_pooled_slopes_and_expects_all_sites_cases(awkward):
    table, results = awkward
    model, terms = fedstudy.load_model(results.folder / "models/main/meta"), results.coefficients.set_index("term")
    risks, older = (model.predict(own)["p_1"] for own in (table, table.assign(age=table["age"] + 1)))
    assert risks.sum() == pytest.approx(table["outcome"].sum(), rel=1e-5)
    assert_allclose(np.log(older / (1 - older) / risks * (1 - risks)), terms.loc["age", "estimate"], atol=1e-5)
    assert terms.loc["age", "estimate"] == pytest.approx(one(results.heterogeneity, term="age")["estimate"])
    # A column that is constant at each site is fitted beside the intercept.
    assert risks @ table["beds"] == pytest.approx(table["outcome"] @ table["beds"], rel=1e-5)
    assert np.isnan(terms.loc["beds", "std_error"]) and "could not be pooled" in terms.loc["beds", "note"]


def test_a_term_that_separates_at_many_sites_is_not_pooled_from_the_rest(tmp_path):
    table = clustered("cox", dict.fromkeys("abcdefgh", 100))
    table.loc[table["hospital"].isin(list("abcde")) & (table["stage"] == "III"), "outcome"] = 0
    study = study_of(tmp_path, "cox", table, guarded=True, methods={"meta": {}, "exact": {}})
    meta, exact = (Fit(study, arm) for arm in ("meta", "exact"))
    assert exact.terms.loc["stage=III", "estimate"] < -0.5
    assert meta.terms.loc["stage=III", "estimate"] == pytest.approx(exact.terms.loc["stage=III", "estimate"], abs=0.1)
    assert "stage=III had no finite estimate at over a fifth" in meta.consortium.fit("meta").remarks[0]


def test_a_pooled_spline_and_interaction_follow_the_truth(tmp_path):
    table = clustered("linear", dict.fromkeys("abcdefgh", 150), slope_sd=0.3)
    table["outcome"] += 3 * (table["age"] - 60) ** 2 + 10 * (table["age"] - 60) * (table["sex"] == "m")
    model, methods = {"splines": ["age"], "interactions": [["age", "sex"]]}, {"meta": {}, "exact": {}}
    results = train(study_of(tmp_path, "linear", table, model=model, methods=methods))
    meta, exact = (fedstudy.load_model(results.folder / "models/main" / arm).predict(table) for arm in methods)
    assert (meta["predicted"] - exact["predicted"]).std() < 0.06 * exact["predicted"].std()
    assert one(results.joint_tests, method="meta", subject="age", test="nonlinear")["p"] < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("family", DATA)
def test_sites_that_are_copies_pool_to_their_own_slopes(tmp_path, family):
    own = clustered(family, {"a": 80})
    table = pd.concat(own.assign(hospital=name, patient=own["patient"] + name) for name in "abc")
    model = {"firth": family == "logistic"}
    study = study_of(tmp_path, family, table, model=model, methods={"meta": {}, "local": {}})
    meta, local = (Fit(study, *where).terms.loc[SLOPES, "estimate"] for where in (["meta"], ["local", "a"]))
    assert_allclose(meta, local, rtol=1e-5)


@pytest.mark.parametrize(
    ("cells", "thin"),
    [
        ([20, 20, 20, 20], [False, False, False]),
        ([20, 5, 5, 5], [False, False, False]),
        ([20, 20, 20, 4], [False, False, True]),
        ([20, 4, 20, 20], [True, False, True]),
        ([3, 20, 3, 3], [True, True, True]),
    ],
)
def test_a_term_is_thin_if_any_cell_behind_it_has_under_five_patients(cells, thin):
    columns = np.repeat([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 1, 1.0]], cells, axis=0)
    columns = np.column_stack([columns, np.random.default_rng(0).normal(size=len(columns))])
    for records in (1, 3):
        patients = np.arange(len(columns)).repeat(records)
        assert thin_terms(columns[patients], patients, np.eye(5)[1:], 5).tolist() == [*thin, False]


@pytest.mark.parametrize(
    ("sizes", "model", "cause"),
    [
        (SIZES, {"l2": 1}, "penalised fit has none"),
        (SIZES, {"site_intercepts": "random"}, "its own intercept already"),
        ({"a": 100, "b": 12, "c": 12}, {}, "Under two sites have that"),
    ],
)
def test_what_cannot_be_pooled_is_refused_before_training(tmp_path, sizes, model, cause):
    with pytest.raises(StudyError, match=cause):
        Fit(study_of(tmp_path, "logistic", clustered("logistic", sizes), guarded=True, model=model, **META), "meta")


def test_target_codes_are_refused_only_where_sites_are_weighed_by_their_errors(tmp_path):
    table, coded = clustered("logistic", SIZES), {"preprocess": {"encode": "target"}}
    assert fedstudy.load_study(study_of(tmp_path, "logistic", table, methods={"exact": {}}, **coded))
    with pytest.raises(StudyError, match="target codes give none"):
        fedstudy.load_study(study_of(tmp_path, "logistic", table, **META, **coded))
