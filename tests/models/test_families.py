"""Linear, count and ordinal regressions against statsmodels and published fits."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from consortium import Consortium
from regressions import (
    NAMES,
    PREDICTORS,
    SLOPES,
    TERMS,
    assert_as_statsmodels,
    assert_terms,
    fit,
    generated,
    study_of,
    terms,
)
from scipy.stats import nbinom
from statsmodels.genmod.families import NegativeBinomial, Poisson
from statsmodels.miscmodels.ordinal_model import OrderedModel
from studies import COLUMNS, NO_RULES, write_study

import fedstudy
from fedstudy.models.regression.families import negative_binomial
from fedstudy.models.regression.families import poisson as counts_family
from fedstudy.models.summed import TrainingRows

FORMULA = f"outcome ~ {PREDICTORS}"
EVERY_WAY = {"exact": {}, "pooled": {}, "local": {}}
FAMILIES = ["linear", "poisson", "negative_binomial", "ordinal"]


def poisson(table, formula=FORMULA, **options):
    return smf.glm(formula, table, family=Poisson(), exposure=table["years"]).fit(tol=1e-13, **options)


def predicted(results, table):
    return fedstudy.load_model(results.folder / "models/main/exact").predictions(table, None).table


def test_linear_has_t_intervals_in_the_outcomes_units(tmp_path):
    table = generated("linear")
    results, reference = fit(tmp_path, "linear", table, methods=EVERY_WAY), smf.ols(FORMULA, table).fit()
    for found in (terms(results), terms(results, "pooled")):
        assert_as_statsmodels(found, reference)
        np.testing.assert_allclose(found.loc[TERMS, ["low", "high"]], reference.conf_int().loc[NAMES], rtol=1e-6)
        np.testing.assert_allclose(found.loc[TERMS, "p"], reference.pvalues[NAMES], rtol=1e-6)
        assert found.loc["residual SD", "estimate"] == pytest.approx(np.sqrt(reference.scale))
        assert found[["odds_ratio", "hazard_ratio", "rate_ratio"]].isna().all(axis=None)
    assert_as_statsmodels(terms(results, "local", "west"), smf.ols(FORMULA, table.query("hospital == 'west'")).fit())
    np.testing.assert_allclose(predicted(results, table)["predicted"], reference.predict(table), rtol=1e-6)


def test_linear_with_repeated_patients_is_robust_however_well_it_fits(tmp_path):
    table = generated("linear").assign(patient=np.arange(260) // 4)
    table["outcome"] += 1e5 * table["age"]
    reference = smf.ols(FORMULA, table).fit(cov_type="cluster", cov_kwds={"groups": table["patient"]}, use_t=True)
    found = terms(fit(tmp_path, "linear", table))
    assert_as_statsmodels(found, reference)
    np.testing.assert_allclose(found.loc[TERMS, ["low", "high"]], reference.conf_int().loc[NAMES], rtol=1e-6)


def test_linear_refuses_firth(tmp_path):
    with pytest.raises(fedstudy.StudyError, match=r"(?s)firth.*no bias"):
        fit(tmp_path, "linear", generated("linear"), {"firth": True})


@pytest.mark.parametrize("records", [1, 4])
def test_poisson_says_that_ordinary_intervals_are_too_narrow_under_overdispersion(tmp_path, records):
    table = generated("poisson").assign(patient=np.arange(260) // records)
    robust = {"cov_type": "cluster", "cov_kwds": {"groups": table["patient"]}} if records > 1 else {}
    results, reference = fit(tmp_path, "poisson", table), poisson(table, **robust)
    found = terms(results)
    assert_as_statsmodels(found, reference)
    np.testing.assert_allclose(found.loc[TERMS, "rate_ratio"], np.exp(reference.params[NAMES]), rtol=1e-6)
    assert found.loc["dispersion", "estimate"] == pytest.approx(reference.pearson_chi2 / reference.df_resid)
    assert found.loc["age", "note"].startswith("cluster-robust" if robust else "too narrow")
    assert ("negative_binomial" in (results.folder / "run.json").read_text()) != bool(robust)


def test_poisson_converges_with_a_skewed_marker_and_rates_far_from_the_counts(tmp_path):
    table, rng = generated("poisson"), np.random.default_rng(0)
    table["dose"] = rng.lognormal(0, 1.5, 260)
    means = np.exp(8 * table["dose"] / table["dose"].max() + 4 * (table["stage"] == "III"))
    table["outcome"] = rng.poisson(means) * (rng.random(260) < 0.8)
    assert_as_statsmodels(terms(fit(tmp_path, "poisson", table)), poisson(table))


@pytest.mark.parametrize("spread", [0.3, 5])
def test_negative_binomial_is_the_maximum_with_the_errors_of_a_known_theta(tmp_path, spread):
    table, rng = generated("negative_binomial"), np.random.default_rng(0)
    table["outcome"] = rng.poisson((table["outcome"] + 1) * rng.gamma(spread, 1 / spread, 260))
    found = terms(fit(tmp_path, "negative_binomial", table))
    best = smf.negativebinomial(FORMULA, table, exposure=table["years"])
    best = best.fit(best.fit(disp=0, maxiter=200).params, method="newton", disp=0)
    assert found.loc["theta", "estimate"] == pytest.approx(1 / best.params["alpha"], rel=1e-6)
    family = NegativeBinomial(alpha=best.params["alpha"])
    reference = smf.glm(FORMULA, table, family=family, exposure=table["years"]).fit(best.params[:-1], tol=1e-13)
    assert_as_statsmodels(found, reference)


def test_negative_binomial_is_poisson_where_counts_are_not_overdispersed(tmp_path):
    table = generated("negative_binomial").assign(years=1.0)
    table["outcome"] = np.random.default_rng(0).binomial(6, table["age"] / 130)
    found = terms(fit(tmp_path, "negative_binomial", table))
    assert_as_statsmodels(found, poisson(table))
    assert np.isnan(found.loc["theta", "estimate"]) and found.loc["theta", "note"].startswith("infinite")


@pytest.mark.parametrize("root", [0.003, 0.0999, 0.1001, 2.0])
def test_the_negative_binomial_likelihood_is_scipys_and_its_derivatives_are_its_slopes(root):
    counts, linear = np.array([0.0, 1, 7, 300]), np.array([[0.5], [-2], [2.5], [5]])
    rows = TrainingRows(*[None] * 5, values=np.column_stack([counts, np.ones(4)]))

    def at(move):
        family = negative_binomial.NegativeBinomial()
        return family.likelihood({"shift": np.zeros(1)}, rows, linear + move[0], np.array([root + move[1]]))

    own, theta = at([0, 0]), root**-2
    np.testing.assert_allclose(own.loss, -nbinom.logpmf(counts, theta, theta / (theta + np.exp(linear[:, 0]))), 1e-8)
    for place, move in enumerate(1e-6 * np.eye(2)):
        up, down = at(move), at(-move)
        np.testing.assert_allclose((down.loss - up.loss) / 2e-6, own.scores[:, place], 1e-5, 1e-6)
        np.testing.assert_allclose((down.scores - up.scores) / 2e-6, own.curvatures[:, place], 1e-5, 1e-5)


def graded(classes):
    table, rng = generated("ordinal"), np.random.default_rng(2)
    noisy = (table["age"] - 60) / 7 + (table["stage"] == "III") + rng.logistic(size=260)
    return table.assign(outcome=pd.qcut(noisy, len(classes), labels=list(classes)))


def ordered(table):
    table = table.assign(outcome=table["outcome"].cat.remove_unused_categories())
    model = OrderedModel.from_formula(FORMULA, table, distr="logit")
    return model, model.fit(method="newton", disp=0)


@pytest.mark.parametrize("learnt", ["abcde", "bde", "ac"])
def test_ordinal_equals_statsmodels_on_the_classes_that_occur(tmp_path, learnt):
    table = graded(learnt)
    results, (model, reference) = fit(tmp_path, "ordinal", table, data={"classes": list("abcde")}), ordered(table)
    found = terms(results)
    # The reference's errors come from differences.
    assert_terms(found, reference.params[NAMES[1:]], reference.bse[NAMES[1:]], SLOPES, rtol=1e-4)
    thresholds = found.query("kind == 'threshold'")
    np.testing.assert_allclose(
        thresholds["estimate"].dropna(), model.transform_threshold_params(reference.params)[1:-1], rtol=1e-4
    )
    assert thresholds["note"].str.contains("too few").sum() == 5 - len(learnt)
    risks = predicted(results, table)[[f"p_{name}" for name in learnt]]
    np.testing.assert_allclose(risks, reference.predict(), atol=1e-5)


def test_ordinal_merges_a_rare_class_into_its_neighbour(tmp_path):
    table = graded("abc")
    rare = table.assign(outcome=table["outcome"].astype(str))
    rare.loc[rare.index[rare["outcome"] == "c"][:3], "outcome"] = "d"
    found = terms(fit(tmp_path, "ordinal", rare, data={"classes": list("abcd")}))
    assert_terms(found, ordered(table)[1].params[NAMES[1:]], names=SLOPES, rtol=1e-4)
    assert found.loc["c|d", "note"] == "class d has too few training patients to be learnt"


def test_ordinal_with_two_classes_is_logistic(tmp_path):
    table = graded("ab")
    found = terms(fit(tmp_path, "ordinal", table, data={"classes": ["a", "b"]}))
    reference = smf.logit(FORMULA, table.assign(outcome=table["outcome"].cat.codes)).fit(disp=0)
    assert_as_statsmodels(found, reference, without=["intercept"])
    assert_terms(found, -reference.params["Intercept"], reference.bse["Intercept"], ["a|b"])


@pytest.mark.parametrize("family", FAMILIES)
def test_collinear_columns_are_named_and_the_other_terms_stand(tmp_path, family):
    table = generated(family).assign(months=lambda table: table["age"] * 12)
    plain = terms(fit(tmp_path / "plain", family, table)).drop("age")
    found = terms(fit(tmp_path, family, table, data={"columns": COLUMNS | {"months": {"type": "number"}}}))
    assert found.loc[["age", "months"], "note"].tolist() == ["collinear with months", "collinear with age"]
    assert_terms(found, plain["estimate"], plain["std_error"], plain.index)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES[1:])
def test_a_level_with_no_event_is_named_and_the_other_terms_stand(tmp_path, family):
    table = generated(family)
    table.loc[table["stage"] == "II", "outcome"] = "low" if family == "ordinal" else 0
    found = terms(fit(tmp_path, family, table))
    assert found.index[found["note"].str.startswith("separation")].tolist() == ["stage=II"]
    rest = terms(fit(tmp_path / "rest", family, table.query("stage != 'II'"), privacy=NO_RULES))
    rest = rest.drop(["stage=II", "dispersion"], errors="ignore")
    assert_terms(found, rest["estimate"], rest["std_error"], rest.index)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_a_site_whose_counts_are_all_zero_has_no_estimate_of_its_own(tmp_path, family):
    table = generated(family)
    table.loc[table["hospital"] == "west", "outcome"] = 0
    results = fit(tmp_path, family, table, {"site_intercepts": True}, methods=EVERY_WAY)
    assert terms(results, "local", "west").loc[TERMS, "note"].str.startswith("separation").all()
    found = terms(results)
    assert found.index[found["note"].str.startswith("separation")].tolist() == ["site=west"]
    if family == "poisson":
        assert_as_statsmodels(found, poisson(table.query("hospital != 'west'"), f"{FORMULA} + C(hospital, Sum)"))
        assert predicted(results, table)["expected"].sum() == pytest.approx(table["outcome"].sum(), rel=1e-5)


def test_linear_and_ordinal_take_an_intercept_for_each_site(tmp_path):
    table = generated("linear")
    table["outcome"] += 500 * (table["hospital"] == "west")
    results = fit(tmp_path, "linear", table, {"site_intercepts": True})
    assert_as_statsmodels(terms(results), smf.ols(f"{FORMULA} + C(hospital, Sum)", table).fit())
    assert predicted(results, table)["predicted"].mean() == pytest.approx(table["outcome"].mean())
    table = graded("abc")
    found = terms(fit(tmp_path / "ordinal", "ordinal", table, {"site_intercepts": True}, data={"classes": list("abc")}))
    model = OrderedModel.from_formula(f"{FORMULA} + C(hospital, Sum)", table, distr="logit")
    reference, theirs = model.fit(method="newton", disp=0), [*NAMES[1:], "C(hospital, Sum)[S.south]", "a/b"]
    assert_terms(found, reference.params[theirs], reference.bse[theirs], [*SLOPES, "site=south", "a|b"], rtol=1e-4)


def published(tmp_path, family, table, label, columns):
    data = {"label": label, "patient": None, "exposure": None, "columns": columns, "drop_duplicates": False}
    return terms(fit(tmp_path / family, family, table, data=data))


def test_length_of_stay_gives_rs_figures(tmp_path, real_data):
    table = pd.read_csv(real_data / "azpro/azpro.csv")
    columns = {name: {"type": "category", "levels": [0, 1]} for name in ("procedure", "sex", "age75", "admit")}
    found = published(tmp_path, "poisson", table, "los", columns)
    assert_terms(found, 0.960337, 0.0121814, ["procedure=1"], rtol=5e-6)
    assert round(found.loc["dispersion", "estimate"], 2) == 3.21
    found = published(tmp_path, "negative_binomial", table, "los", columns)
    assert_terms(found, 0.981105, 0.0182984, ["procedure=1"], rtol=5e-6)
    assert round(found.loc["theta", "estimate"], 5) == 6.24601


def test_birthweight_gives_rs_figures(tmp_path, real_data):
    table = pd.read_csv(real_data / "opt_trial/opt.csv").rename(columns={"Clinic": "hospital"})
    columns = {"Group": {"type": "category", "levels": ["C", "T"]}, "Age": {"type": "number"}}
    found = published(tmp_path, "linear", table, "Birthweight", columns)
    assert_terms(found, [35.3555, 3.00735], [48.0811, 4.30672], ["Group=T", "Age"], rtol=2e-6)
    assert round(found.loc["residual SD", "estimate"], 3) == 683.706


def test_linear_estimates_are_exact_in_the_trials_whose_sums_have_secret_noise(tmp_path):
    changes = study_of("linear", evaluation={"test": 0.2, "repeats": 4})
    table = generated("linear")
    table.loc[table.index[table["stage"] == "III"][9:], "stage"] = "II"
    noisy, plain = (
        Consortium(write_study(tmp_path / name, table, privacy=privacy, **changes)).weights("exact")
        for name, privacy in (("noisy", {}), ("plain", NO_RULES))
    )
    assert noisy["blurred"].tolist() == [False, True, True, True] and not plain["blurred"].any()
    np.testing.assert_allclose(noisy["parameters"], plain["parameters"], atol=1e-7)


def test_a_step_that_overshoots_does_not_give_one_patient_the_poisson_hessian():
    rows = TrainingRows(*[None] * 5, values=np.ones((200, 2)))
    state, overshot = {"shift": np.zeros(1), "reach": np.array(10.0)}, 15.0 * np.eye(200, 1)
    family = counts_family.Poisson()
    sent, true = (way(state, rows, overshot, np.zeros(0)).curvatures for way in (family.scoring, family.likelihood))
    assert sent[0] / sent.sum() == pytest.approx(20 / 219) and true[0] / true.sum() > 0.999
