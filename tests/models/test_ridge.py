"""The automatic penalty, against a likelihood that is integrated exactly and against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from consortium import Consortium
from scipy.special import expit
from scipy.stats import multivariate_normal
from sklearn.linear_model import LogisticRegression
from studies import write_study

from fedstudy.models.regression.ridge import PENALTIES, best_penalty


@pytest.mark.parametrize("spread", [0.02, 0.2, 1.0])
def test_for_a_normal_likelihood_it_is_the_penalty_that_makes_the_rows_most_probable(spread):
    rng = np.random.default_rng(0)
    columns = np.column_stack([np.ones(60), rng.normal(1, 1, (60, 8))])
    outcome = 3 + columns[:, 1:] @ rng.normal(0, spread, 8) + rng.normal(size=60)

    def probable(penalty):
        """With the slopes integrated out, and an intercept that is nearly free."""
        covariance = np.eye(60) + (columns * np.append(1e6, np.full(8, 1 / penalty))) @ columns.T
        return multivariate_normal(cov=covariance).logpdf(outcome) - np.log(penalty) / 2

    start = rng.normal(size=9)
    found = best_penalty(start, columns.T @ (outcome - columns @ start), columns.T @ columns, np.arange(9) > 0)
    assert found == max(PENALTIES[20:80], key=probable)


def fitted(folder, spread):
    rng, names = np.random.default_rng(0), [f"x{at}" for at in range(30)]
    table = pd.DataFrame(rng.normal(size=(1500, 30)), columns=names)
    case = rng.random(1500) < expit(table.to_numpy() @ (spread * rng.choice([-1, 1], 30)) - 1)
    table = table.assign(outcome=np.where(case, "yes", "no"), hospital=list("abc") * 500)
    data = {"patient": None, "columns": {name: {"type": "number"} for name in names}}
    model, methods = {"type": "logistic", "hidden": None, "l2": "auto"}, {"exact": {}, "pooled": {}}
    sites = Consortium(
        write_study(folder, table, data=data, model=model, methods=methods, evaluation={"test": 0, "repeats": 1})
    )
    return table[names], case, sites.weights("exact"), sites.weights("pooled")


@pytest.mark.parametrize("spread", [0.15, 0.5])
def test_it_finds_the_slopes_variance_and_the_fit_is_that_ridge(tmp_path, spread):
    inputs, case, exact, pooled = fitted(tmp_path, spread)
    assert 0.5 < exact["l2"].item() * spread**2 < 2
    ridge = LogisticRegression(C=1 / exact["l2"].item(), solver="newton-cholesky", tol=1e-12)
    ridge.fit((inputs - inputs.mean()) / inputs.std(ddof=0), case)
    for own in (exact, pooled):
        np.testing.assert_allclose(own["parameters"].ravel(), np.append(ridge.intercept_, ridge.coef_), atol=1e-6)


def test_noise_is_shrunk_hard_but_not_to_nothing(tmp_path):
    assert 300 < fitted(tmp_path, 0)[2]["l2"].item() < PENALTIES[-1]
