"""Rows that are scored are filled without their outcome, in a study and by a saved model alike."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from gaps import COLUMNS, Imputed, settings, whole, with_gaps
from studies import one, train, write_study

import fedstudy
from fedstudy.arrays import pick
from fedstudy.data.records import Part
from fedstudy.federation.wire import encode
from fedstudy.testing.eavesdropper import opened
from fedstudy.testing.sample_study import OUTCOMES

KINDS = {
    "logistic": {},
    "linear": OUTCOMES["number"] | {"label": "amount"},
    "cox": OUTCOMES["survival"] | {"classes": ["no", "yes"]},
}


def split(table):
    return table.assign(part=np.where(table.index % 4 == 0, "test", "train"), time=np.exp(-table["amount"]))


def scored(study):
    """Returns the fit's bytes, and every test row's inputs and logits in the order of their ages."""
    fit, found = study.fit("exact").shared, []
    for site in study.sites.values():
        inputs = study.pipeline().inputs(site, fit.preprocessing, study.trials, Part.TEST)
        logits = fit.logits(study.variant.arms["exact"].model, inputs, site.place)
        found.append(np.hstack([inputs.features[0], logits[0]])[inputs.features[0, :, 0].argsort()])
    return encode(fit), np.vstack(found)


@pytest.mark.parametrize("model", KINDS)
def test_no_test_rows_outcome_moves_its_filled_values_or_any_prediction_though_a_training_rows_does(tmp_path, model):
    table = split(with_gaps(whole({"north": 120, "south": 100, "west": 80}), ["marker", "smoker"]))

    def run(name, changed):
        other = table.copy()
        other.loc[changed, "outcome"] = table["outcome"].map({"yes": "no", "no": "yes"})
        for column in ("amount", "time"):
            other[column] = table[column].mask(changed, 5 + 3 * table[column])
        changes = {"data": KINDS[model] | {"split": "part"}, "model": {"type": model}, "preprocess": {"imputations": 2}}
        return scored(Imputed(tmp_path / name, other, **changes, evaluation={"test": None}))

    (fit, rows), (same_fit, same_rows) = run("as it is", table.index < 0), run("tests", table["part"] == "test")
    assert fit == same_fit and np.array_equal(rows, same_rows)
    lacking = table.query("part == 'test'")["marker"].isna().sum()
    assert lacking > 10 and len(np.unique(rows[:, 1])) > len(rows) - lacking + 5
    assert not np.array_equal(rows, run("one training row", table.index == 1)[1])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("saved"), with_gaps(whole({"north": 1500, "south": 1200, "west": 900}))
    return train(write_study(folder, table, **settings(preprocess={"imputations": 3}))).folder / "models/main/exact"


def test_a_saved_model_is_about_as_well_calibrated_for_new_patients_with_gaps_as_for_those_without(saved):
    model, new = fedstudy.load_model(saved), whole({"north": 5000, "south": 4000, "west": 3000}, seed=5)
    cases, rng = 1.0 * (new["outcome"] == "yes"), np.random.default_rng(0)

    def slope(table):
        risks = model.predict_proba(table)[:, 1]
        assert risks.mean() == pytest.approx(cases.mean(), abs=0.015)
        return sm.Logit(cases, sm.add_constant(np.log(risks / (1 - risks)))).fit(disp=0).params.iloc[1]

    best, lacking = slope(new), rng.integers(4, size=len(new))
    some = {name: new[name].mask(lacking == at) for at, name in enumerate(["marker", "smoker", "stage"])}
    assert slope(new.assign(**some)) == pytest.approx(best, rel=0.05)
    # Age had no gap in training. The marker is the strongest predictor, whose doubt a filled value leaves out.
    assert slope(new.assign(age=np.nan)) == pytest.approx(best, rel=0.05)
    assert slope(new.assign(marker=np.nan)) == pytest.approx(best, rel=0.15)


def test_a_gap_gets_the_value_of_a_regression_on_the_rows_other_columns_whatever_rows_are_beside_it(saved):
    model, new = fedstudy.load_model(saved), whole(seed=5)
    coded = new[list(COLUMNS)].assign(smoker=new["smoker"] == "yes", stage=new["stage"].str.len() - 1).astype(float)
    others = pd.get_dummies(coded[["age", "smoker", "stage"]], columns=["stage"], dtype=float)
    lacking = coded.assign(marker=np.nan).to_numpy()
    filled = model.inputs(lacking)
    assert np.corrcoef(filled[:, 1], sm.OLS(coded["marker"], others).fit().fittedvalues)[0, 1] > 0.98
    np.testing.assert_array_equal(model.inputs(lacking[7:8]), filled[7:8])

    levels = model.inputs(coded.assign(stage=np.nan).to_numpy())[:, -3:]
    np.testing.assert_allclose(levels.sum(axis=1), 1, rtol=1e-6)
    assert levels.min() >= 0 and np.corrcoef(levels[:, 2], new["marker"])[0, 1] > 0.9
    with_gap = model.predict(new.head(2).assign(marker=[np.nan, 1]))
    assert with_gap["filled"].tolist() == ["marker = its expected value, given the other columns", ""]


def test_a_saved_model_holds_no_chain_count_or_moment(saved):
    held = opened((saved / "weights.safetensors").read_bytes())[1]
    filling = {"number_units", "filled_columns", "filling_means", "filling_slopes"}
    assert set(held["preprocessing"]) == {"merged", "fill", "centre", "factor", "typical", "shift", *filling}
    assert not {"between", "covariance"} & set(held["weights"])
    for name in ("filling_means", "filling_slopes"):
        np.testing.assert_array_equal(held["preprocessing"][name], held["preprocessing"][name].round(3))


@pytest.mark.parametrize("encode", ["ordinal", "target"])
def test_a_categorys_gap_gets_the_expected_code(tmp_path, encode):
    study = Imputed(tmp_path, with_gaps(whole(), ["stage"]), preprocess={"encode": encode, "imputations": 2})
    state = pick(study.run("exact").shared_preprocessing(), 0)
    rows = np.array([[60, marker, 0, stage] for marker, stage in [(0, 0), (-2, np.nan), (2, np.nan), (0, 2)]])
    assert (np.diff(study.pipeline().apply(state, rows)[:, 3]) > 0).all()


@pytest.mark.slow
def test_models_that_are_no_regression_learn_from_filled_rows(tmp_path):
    """The marker decides the outcome, and nearly follows from another column."""
    rng, table = np.random.default_rng(0), whole()
    table["age"] = 60 + 8 * table["marker"] + rng.normal(0, 2, len(table))
    table["outcome"] = np.where(table["marker"] + rng.normal(0, 0.5, len(table)) > 0, "yes", "no")
    table["marker"] = table["marker"].mask(rng.random(len(table)) < 0.3)
    network, trees = {"type": "mlp", "hidden": [4]}, {"type": "boosting", "trees": 10, "depth": 2}
    methods = {
        "fedavg": {"model": network},
        "transfer": {"model": network},
        "trees": {"type": "exact", "model": trees},
        "bayes": {"type": "exact", "model": {"type": "naive_bayes", "kind": "gaussian"}},
        "balanced": {"type": "exact", "training": {"balance": {"method": "smote"}}},
    }
    changes = settings(methods=methods, evaluation={"test": 0.3, "reference": "trees"})
    results = train(write_study(tmp_path, table, **changes))
    for name in methods:
        assert one(results.summary, method=name, site="all", metric="auroc")["mean"] > 0.92, name
    gaps = pd.DataFrame({"age": [45, 75], "marker": np.nan, "smoker": "no", "stage": "II"})
    low, high = fedstudy.load_model(results.folder / "models/main/trees").predict_proba(gaps)[:, 1]
    assert low < 0.3 and high > 0.7
