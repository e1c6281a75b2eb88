"""Tiny studies of generated patients with many arms, and awkward rows to hold their exports to `predict` on."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from studies import patients, train, write_study

from fedstudy import load_model
from fedstudy.testing.sample_study import OUTCOMES, with_outcome

COLUMNS = {
    "age": {"type": "number", "range": [18, 110], "unit": "years"},
    "dose": {"type": "number"},
    "year": {"type": "number"},
    "twin": {"type": "number", "range": [0, 300]},
    "sex": {"type": "category", "levels": ["f", "m"]},
    "stage": {"type": "category", "levels": ["I", "II", "III", "IV"], "ordered": True},
    "ward": {"type": "category", "levels": ["attic", "east", "west", "cellar"]},
}
RANGED = COLUMNS | {"dose": {"type": "number", "range": [0, 60]}, "year": {"type": "number", "range": [1990, 2030]}}
TERMS = {
    "splines": ["age", {"column": "dose", "knots": [2, 5, 9]}],
    "interactions": [["age", "sex"], ["dose", "year"], ["sex", "stage"]],
}
RANDOM = {"site_intercepts": "random"}
MULTIPLE = {"impute": "multiple", "imputations": 2}
BALANCED = {"balance": {"method": "downsample"}}
TREES = {"trees": 6}


def arm(model, keys=(), method="exact", preprocess=(), **more):
    return {"type": method, "model": {"type": model, **dict(keys)}, "preprocess": dict(preprocess), **more}


def network(model="mlp", method="fedavg", **more):
    return arm(model, {"hidden": [5, 4]} if model == "mlp" else {}, method, **more)


WITH_RISKS = RANGED | {"risk": {"type": "number"}}
FORMULA = {
    "type": "given",
    "coefficients": {
        "log(age)": 1.3,
        "age^-0.5": 2,
        "age>=61": 0.3,
        "age<61": 0.1,
        "dose>4.5": 0.2,
        "dose<=4.1": -0.2,
        "dose''": 0.05,
        "dose * sex=m": 0.02,
        "stage=III": 0.7,
    },
    "knots": {"dose": [2, 5, 9, 14]},
    "fill": {"dose": 5, "stage": "II"},
}
MAJORITY = {"type": "majority"}
# Each study's kind of outcome, the changes to its [data], its regressions, and its other arms.
STUDIES = {
    "two": (
        "class",
        {},
        {
            "terms": arm("logistic", TERMS, training=BALANCED),
            "multiple": arm("logistic", preprocess=MULTIPLE | {"drop_correlated": 0.9}),
        },
        {"majority": MAJORITY, "bayes": arm("naive_bayes")},
    ),
    "settings": (
        "class",
        {"columns": RANGED, "max_missing": 5},
        {
            "random": arm("logistic", RANDOM),
            "sites": arm("logistic", {"site_intercepts": True}, preprocess={"impute": "mean", "scale": "none"}),
            "meta": arm("logistic", method="meta", preprocess={"scale": "minmax"}),
            "lasso": arm("logistic", {"l1": 8.0}),
            "codes": arm("logistic", TERMS, preprocess=MULTIPLE | {"encode": "ordinal"}),
        },
        {
            "mlp": network(),
            "svm": network("svm", preprocess={"impute": "declared", "scale": "declared"}),
            "middle": network(preprocess={"impute": "declared", "encode": "ordinal"}),
            "prior": network(preprocess={"impute": "declared", "encode": "target"}),
            "gaps": arm("boosting", TREES, preprocess={"encode": "target"}),
            "ensemble": network(method="ensemble"),
            "gaussian": arm("naive_bayes", {"kind": "gaussian"}),
            "trees": arm("boosting", TREES),
            "dart": arm("boosting", TREES | {"dropout": 0.3, "min_gain": 1.0}, "incremental"),
        },
    ),
    "three": (
        "class",
        {"classes": ["a", "b", "c"]},
        {"terms": arm("logistic", TERMS, training=BALANCED)},
        {
            "mlp": network(preprocess=MULTIPLE | {"scale": "minmax", "encode": "target"}),
            "trees": arm("boosting", TREES),
        },
    ),
    "ordinal": (
        "ordinal",
        {"classes": ["least", "low", "middle", "rare", "high", "top"]},
        {"terms": arm("ordinal", TERMS), "random": arm("ordinal", RANDOM)},
        {"majority": MAJORITY},
    ),
    "number": (
        "number",
        {"unit": "g", "required": ["sex"]},
        {"terms": arm("linear", TERMS), "random": arm("linear", RANDOM)},
        {"mlp": network(), "trees": arm("boosting", TREES), "majority": MAJORITY},
    ),
    "count": (
        "count",
        {},
        {"poisson": arm("poisson", RANDOM), "spread": arm("negative_binomial", TERMS)},
        {"mlp": network(), "trees": arm("boosting", TREES)},
    ),
    "survival": (
        "survival",
        {"classes": ["censored", "event"], "unit": "months"},
        {"terms": arm("cox", TERMS), "frailty": arm("cox", RANDOM | {"baseline": "shared"})},
        {"mlp": network(), "majority": MAJORITY},
    ),
    "competing": ("survival", {}, {"cox": arm("cox", {"baseline": "shared"})}, {"trees": arm("boosting", TREES)}),
    "given": (
        "class",
        {"columns": WITH_RISKS},
        {
            "formula": FORMULA | {"intercept": -6.5},
            "refitted": FORMULA | {"intercept": -6.5, "update": "refit"},
            "column": {"type": "given", "column": "risk", "update": "slope"},
        },
        {},
    ),
    "updated": ("class", {"columns": RANGED}, {"random": {"type": "given", "update": "slope"}}, {}),
    "printed": (
        "survival",
        {"columns": WITH_RISKS},
        {
            "formula": FORMULA | {"baseline_survival": {"6": 0.9997, "9": 0.9995, "900": 0.99}},
            "updated": FORMULA | {"baseline_survival": {"6": 0.9997}, "update": "slope"},
            "column": {"type": "given", "column": "risk", "horizon": 12.5},
        },
        {},
    ),
}
QUICK = {"two"}


def arms(others):
    """Returns each study and arm as a test's parameters: the regressions, and the `others` if they are wanted."""
    return [
        pytest.param(study, name, marks=[] if study in QUICK else [pytest.mark.slow])
        for study, (_, _, regressions, rest) in STUDIES.items()
        for name in (regressions | rest if others else regressions)
    ]


def cohort(sizes, seed=0, classes=("no", "yes"), gaps=0.06):
    rng, table = np.random.default_rng(seed + 1), patients(sizes, seed, classes, gaps)
    table["year"] = rng.integers(2005, 2020, len(table)).astype(float)
    table["twin"] = (2 * table["age"].fillna(60) + rng.normal(0, 3, len(table))).round()
    table["ward"] = np.where(table["age"] + rng.normal(0, 9, len(table)) > 60, "east", "west")
    table["risk"] = rng.beta(table["age"].fillna(60) / 20, 3).round(3)
    for name in ("year", "twin", "ward"):
        table[name] = table[name].mask(rng.random(len(table)) < gaps)
    # Too few patients have these levels, so they are merged.
    table.loc[:1, "ward"], table.loc[2:3, "stage"] = "attic", "IV"
    return table


def with_site_effects(table, kind):
    """Makes the north's outcomes worse, so that random intercepts have an SD."""
    north = table["hospital"] == "north"
    if kind == "survival":
        return table.assign(time=table["time"].where(~north, table["time"] / 3))
    if kind in ("count", "number"):
        return table.assign(outcome=table["outcome"].where(~north, table["outcome"] * 2))
    worst = table["outcome"].iloc[table["age"].argmax()]
    return table.assign(outcome=table["outcome"].mask(north & (np.arange(len(table)) % 3 > 0), worst))


@cache
def _trained(study):
    kind, data, regressions, others = STUDIES[study]
    data = OUTCOMES[kind] | {"columns": COLUMNS} | data
    table = cohort(
        {"north": 260, "south": 240, "west": 220}, classes=data["classes"] if kind == "class" else ["a", "b"]
    )
    table = with_site_effects(table if kind == "class" else with_outcome(table, kind), kind)
    if study == "survival":
        table["outcome"] = table["outcome"].replace("other", "censored")
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    evaluation = {"repeats": 1, "validation": 0.2, "horizons": [6, 12.5, 900] if kind == "survival" else None}
    evaluation |= {"threshold": {"settings": "youden"}.get(study)}
    methods = regressions | others
    if study == "updated":
        methods = {"random": methods["random"] | {"saved": str(_trained("settings") / "models/main/random")}}
    model = {"type": next(iter(methods.values())).get("model", {"type": "mlp"})["type"], "hidden": None}
    keys = {"data": data, "model": model, "methods": methods, "evaluation": evaluation}
    return train(write_study(folder, table, **keys)).folder


def saved(study, name):
    return load_model(_trained(study) / "models/main" / name)


def awkward():
    """Returns new rows with many gaps, and then one for each way in which a value can be wrong or nearly so."""
    table = cohort({"new": 45}, seed=5, gaps=0.25)[list(WITH_RISKS)].assign(years=np.resize([0.5, 2, np.nan, 3.25], 45))
    usual = {"age": 61, "dose": 4.5, "year": 2011, "twin": 120, "sex": "m", "stage": "II", "ward": "east", "years": 1}
    usual["risk"] = 0.3
    odd = {
        "risk": [0, 1, 1.2, None],
        "age": [18, 17.99, 110, 110.01, -4],
        "dose": [0, 1, 4.1, -35, 55, 80, 130, 400, 1e6, -1e39],
        "year": [0, 1, 1950, 11],
        "twin": [301],
        "sex": ["x", "M", "NA"],
        "stage": ["V", "IV", "iii"],
        "ward": ["attic", "cellar", "roof", "East"],
    }
    rows = [usual | {name: value} for name, values in odd.items() for value in values]
    rows += [usual | {"age": np.nan, "twin": 301}, usual | {"age": np.nan, "dose": np.nan, "sex": None, "ward": "roof"}]
    rows += [usual | dict.fromkeys(list(COLUMNS)[:count]) for count in range(3, 8)]
    return pd.concat([table, pd.DataFrame(rows).astype(table.dtypes.to_dict())], ignore_index=True)


def predictions(model, table):
    """Returns the columns that `predict` gives, without those that only explain."""
    return model.predictions(table, None).table.drop(columns=["id", "filled", "reason"], errors="ignore")


def known(predictions):
    """Drops the risks that a model does not give: those after its follow-up, and those of a cause that it lacks."""
    return predictions.loc[
        :, [own.dtype.kind != "f" or own.fillna(0).any() or name.startswith("p_") for name, own in predictions.items()]
    ]


def assert_same(found, expected, within=1e-5):
    """A risk may differ by `within`, and a larger number by that share of itself."""
    for name, own in found.items():
        if expected[name].dtype.kind == "f":
            scale = np.fmax(expected[name].abs().to_numpy(), 1)
            np.testing.assert_allclose(np.asarray(own, float) / scale, expected[name] / scale, 0, within, err_msg=name)
        else:
            np.testing.assert_array_equal(list(own), expected[name].tolist())
