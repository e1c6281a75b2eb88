"""Public survival data, against the published results of R's survival and cmprsk on the pooled rows."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from follow_up import CoxFit, survival_study
from studies import one, rows, train

from fedstudy.evaluation.curves.life_table import LifeTable

pytestmark = pytest.mark.slow
SHARED = {"baseline": "shared"}


def fit_of(folder, table, columns, guarded, **changes):
    data = {"columns": columns, "patient": None} | changes.pop("data", {})
    return CoxFit(survival_study(folder, table.assign(entry=0), guarded, data=data, **changes))


def figures(fit, *terms):
    return fit.terms.loc[list(terms), ["estimate", "std_error"]].to_numpy().ravel()


def numbers(*names):
    return {name: {"type": "number"} for name in names}


@pytest.mark.parametrize(
    ("model", "guarded", "expected", "within"),
    [
        ({}, True, [0.0345205, 0.00181001], 5e-8),
        (SHARED, False, [0.0343880, 0.00175120], 5e-8),
        (SHARED | {"ties": "breslow"}, False, [0.0339000, 0.00174753], 5e-8),
        (SHARED, True, [0.0343880, 0.00175120], 0.01 * 0.00175),  # eight late months have under five deaths
    ],
)
def test_dialysis(real_data, tmp_path, model, guarded, expected, within):
    table = pd.read_csv(real_data / "dialysis" / "dialysis.csv")
    table = table.rename(columns={"event": "outcome", "fac_center": "hospital"})
    disease = {"fac_disease": {"type": "category", "levels": sorted(set(table["fac_disease"]))}}
    fit = fit_of(tmp_path, table, numbers("num_age", "num_begin") | disease, guarded, model=model)
    assert figures(fit, "num_age") == pytest.approx(expected, abs=within)


@pytest.fixture
def lung(real_data):
    """The one patient with no institution is given one, since a row with no site is left out."""
    table = pd.read_csv(real_data / "lung_ncctg" / "lung.csv")
    return table.assign(outcome=table["status"] - 1, hospital=table["inst"].fillna(0).astype(int), entry=0)


@pytest.mark.parametrize("guarded", [False, True])
def test_lung(lung, tmp_path, guarded):
    terms = "age", "sex", "ph.ecog"
    fit = fit_of(tmp_path, lung.dropna(subset="ph.ecog"), numbers(*terms), guarded, model=SHARED)
    expected = np.array([0.0110668, 0.00926741, -0.552612, 0.167739, 0.463728, 0.113577])
    if guarded:
        assert (np.abs(figures(fit, *terms) - expected)[::2] < expected[1::2] / 4).all()
    else:
        assert figures(fit, *terms) == pytest.approx(expected, rel=5e-6)


def test_lungs_median(lung, tmp_path):
    results = train(survival_study(tmp_path, lung, True, data={"columns": numbers("age"), "patient": None}))
    assert one(results.survival_medians, site="all")[["median", "low", "high"]].tolist() == [310, 285, 363]


@pytest.fixture
def stroke(real_data):
    table = pd.read_csv(real_data / "stroke_ist" / "ist.csv", low_memory=False).dropna(subset="TD")
    died = (table["DIED"] == 1) & (table["TD"] <= 180)
    causes = table[[f"DEAD{at}" for at in range(1, 9)]].to_numpy().argmax(axis=1) + 1
    made = {"outcome": died.astype(int), "cause": causes * died, "time": table["TD"].clip(upper=180)}
    return table[["AGE", "RXASP"]].assign(hospital=table["COUNTRY"], **made)


def test_stroke(stroke, tmp_path):
    columns = numbers("AGE") | {"RXASP": {"type": "category", "levels": ["N", "Y"]}}
    found = figures(fit_of(tmp_path, stroke, columns, True), "AGE", "RXASP=Y")
    assert found == pytest.approx([0.0595273, 0.00188032, -0.0724550, 0.0339944], abs=5e-8)


def test_strokes_causes(stroke):
    table = LifeTable.of_rows(stroke["cause"].to_numpy(), np.column_stack([stroke["time"], -np.ones(len(stroke))]), 9)
    found = [curve.values[-1] for curve in (table.incidence(1), table.incidence(4), table.survival)]
    assert found == pytest.approx([0.077891, 0.046372, 0.773366], abs=5e-7)


def test_breast_cancer_with_a_ridge_and_with_collinear_columns(real_data, tmp_path):
    """Without the rules no rare column is left out, as none was in R."""
    study = real_data.parent / "studies" / "brca.toml"
    expected = {("shared", 10): 0.842, ("shared", 1): 0.840, ("by-site", 10): 0.850, ("by-site", 1): 0.840}
    models = {f"{baseline}-{l2}": {"baseline": baseline, "l2": l2} for baseline, l2 in (*expected, ("by-site", 0))}
    changes = {"methods": {name: {"type": "exact", "model": model} for name, model in models.items()}}
    results = train(study, tmp_path, changes | {"privacy.min_count": 1, "privacy.min_rows": 1, "evaluation.repeats": 1})
    found = rows(results.summary, site="all", metric="c_index").set_index("method")["mean"]
    assert found[list(models)[:4]].tolist() == pytest.approx(list(expected.values()), abs=5e-4)
    plain = rows(results.coefficients, method="by-site-0")
    assert len(plain) == len(tomllib.loads(study.read_text(encoding="utf-8"))["data"]["columns"])
    assert plain["note"].str.startswith("collinear with").sum() >= 14
    assert plain[plain["estimate"].isna()]["note"].ne("").all()
