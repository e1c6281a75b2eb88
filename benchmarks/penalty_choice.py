"""How well the automatic penalty predicts, against leaving out each patient in turn, in generated logistic studies.

    python benchmarks/penalty_choice.py [--studies 100]

Each figure is the mean log loss on new patients above that of the true model, times 1,000. "Left out" is the closed
form of leave-one-out cross-validation, which needs every patient's leverage. "Best" is the best penalty in hindsight.
"""

import argparse
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from fedstudy.models.regression.derivatives import Derivatives
from fedstudy.models.regression.newton import Newton

RIDGES = 10 ** (np.arange(36, -15, -2) / 10)
NEW_PATIENTS = 1_000


class Scenario(NamedTuple):
    patients: int
    columns: int
    signals: int
    spread: float  # the SD of the slopes that are not 0
    intercept: float
    correlation: float = 0.3


SCENARIOS = {
    "100 patients, 10 columns": Scenario(100, 10, 10, 0.5, -1),
    "100 patients, 30 columns": Scenario(100, 30, 30, 0.3, -1),
    "300 patients, 30 weak columns": Scenario(300, 30, 30, 0.1, -2),
    "300 patients, 2 signals in 30 columns": Scenario(300, 30, 2, 1, -1.5),
    "80 patients, 5 strong columns": Scenario(80, 5, 5, 2, 0, 0),
    "500 patients, rare events": Scenario(500, 10, 10, 0.5, -4, 0),
}


def log_loss(linear, cases):
    return (np.logaddexp(0, linear) - cases * linear).sum()


def fitted(columns, cases, **penalties):
    fit, rows = Newton.start(1, np.arange(columns.shape[1]) > 0, **penalties), np.array(len(cases))
    while not fit.done:
        risks = expit(linear := columns @ fit.flat)
        gradient, hessian = columns.T @ (cases - risks), columns.T * risks * (1 - risks) @ columns
        fit = fit.after(Derivatives(log_loss(linear, cases), gradient, hessian, rows, rows))
    return fit.flat


def ridge_path(columns, cases):
    """Yields each ridge's estimates, with their loss on patients who are left out in turn."""
    estimates, slopes = np.zeros(columns.shape[1]), np.arange(columns.shape[1]) > 0
    for l2 in RIDGES:
        for _ in range(2 if estimates.any() else 6):
            risks = expit(columns @ estimates)
            inverse = np.linalg.inv(columns.T * risks * (1 - risks) @ columns + np.diag(l2 * slopes))
            estimates = estimates + inverse @ (columns.T @ (cases - risks) - l2 * slopes * estimates)
        risks, reach = expit(linear := columns @ estimates), (columns @ inverse * columns).sum(axis=1)
        yield estimates, log_loss(linear - (cases - risks) * reach / (1 - risks * (1 - risks) * reach), cases)


def study(scenario, rng):
    size, share = scenario.patients + NEW_PATIENTS, scenario.correlation
    inputs = share**0.5 * rng.normal(size=(size, 1)) + (1 - share) ** 0.5 * rng.normal(size=(size, scenario.columns))
    slopes = rng.normal(0, scenario.spread, scenario.columns) * (np.arange(scenario.columns) < scenario.signals)
    truth = np.append(scenario.intercept, slopes)
    columns, new = np.split(np.column_stack([np.ones(size), inputs]), [scenario.patients])
    cases, risks = rng.random(scenario.patients) < expit(columns @ truth), expit(new @ truth)

    def excess(estimates):
        return 1_000 * (log_loss(new @ estimates, risks) - log_loss(new @ truth, risks)) / NEW_PATIENTS

    path = list(ridge_path(columns, cases))
    return {
        'l2 = "auto"': excess(fitted(columns, cases, l2="auto")),
        "left out": excess(min(path, key=lambda one: one[1])[0]),
        "best": min(excess(estimates) for estimates, _ in path),
        "almost none": excess(path[-1][0]),
        'l1 = "auto"': excess(fitted(columns, cases, l1="auto")),
    }


def measure(studies):
    rng = np.random.default_rng(0)
    each = {name: pd.DataFrame(study(one, rng) for _ in range(studies)).mean() for name, one in SCENARIOS.items()}
    return pd.DataFrame(each).T


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=100)
    print(measure(parser.parse_args().studies).round(1).to_string())
