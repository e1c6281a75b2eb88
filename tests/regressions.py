"""Fits a regression of any outcome to all rows of generated patients, and compares its coefficients."""

import numpy as np
from studies import patients, rows, train, write_study

from fedstudy.testing.sample_study import OUTCOMES, with_outcome

KINDS = {"logistic": "class", "linear": "number", "poisson": "count", "negative_binomial": "count"}
KINDS |= {"ordinal": "ordinal", "cox": "survival"}
PREDICTORS = "age + dose + sex + stage"
SLOPES = ["age", "dose", "sex=m", "stage=II", "stage=III"]
TERMS = ["intercept", *SLOPES]
NAMES = ["Intercept", "age", "dose", "sex[T.m]", "stage[T.II]", "stage[T.III]"]  # as statsmodels has them


def generated(family, **options):
    table = patients(gaps=0, **options)
    return table if family == "logistic" else with_outcome(table, KINDS[family], seed=1)


def study_of(family, model=None, data=None, **changes):
    """Returns the changes to a study file that fit this family to all rows."""
    changes = {"methods": {"exact": {}}, "evaluation": {"test": 0, "repeats": 1}} | changes
    data, model = OUTCOMES[KINDS[family]] | (data or {}), {"type": family, "hidden": None} | (model or {})
    return changes | {"data": data, "model": model}


def fit(folder, family, table, model=None, **changes):
    return train(write_study(folder, table, **study_of(family, model, **changes)))


def terms(results, method="exact", site="all"):
    return rows(results.coefficients, method=method, site=site).set_index("term").fillna({"note": ""})


def assert_terms(found, estimates, errors=None, names=TERMS, rtol=1e-6):
    np.testing.assert_allclose(found.loc[names, "estimate"], estimates, rtol=rtol, atol=1e-9)
    if errors is not None:
        np.testing.assert_allclose(found.loc[names, "std_error"], errors, rtol=rtol)


def assert_as_statsmodels(found, reference, without=()):
    ours, theirs = zip(*(pair for pair in zip(TERMS, NAMES, strict=True) if pair[0] not in without), strict=True)
    assert_terms(found, reference.params[list(theirs)], reference.bse[list(theirs)], list(ours))
