"""Scaffold and fedopt."""

import numpy as np
import pytest
from consortium import Consortium, flat
from scipy.special import expit
from studies import patients, write_study

from fedstudy.methods.method import first_weights
from fedstudy.methods.network.fedopt import FedOpt


def test_fedopt_with_plain_sgd_at_rate_1_is_fedavg(tmp_path):
    methods = {"fedavg": {}, "fedopt": {"optimizer": "sgd", "momentum": 0}}
    sites = Consortium(write_study(tmp_path, methods=methods))
    np.testing.assert_array_equal(flat(sites.weights("fedopt")), flat(sites.weights("fedavg")))


@pytest.mark.parametrize(
    ("optimizer", "second"),
    [
        # Changes of 2, then -1. The mean is 0.2, then 0.08. The square starts at 1e-6.
        ("adam", 0.08 / (np.sqrt(0.99 * (0.99e-6 + 0.04) + 0.01) + 1e-3)),
        ("yogi", 0.08 / (np.sqrt(1e-6 + 0.04 + 0.01) + 1e-3)),
        ("sgd", 0.9 * 2 - 1),
    ],
)
def test_fedopts_second_step_on_paper(optimizer, second):
    method = FedOpt(type="fedopt", optimizer=optimizer)
    _, memory = method.server_step({"w": np.array([2.0])}, {}, {})
    assert method.server_step({"w": np.array([-1.0])}, memory, {})[0]["w"].item() == pytest.approx(second)


def unlike_sites(tmp_path, method, rounds):
    table = patients({"north": 120, "south": 60, "west": 40}, gaps=0)
    table["dose"] = (table["age"] - 60) / 10 + table["hospital"].map({"north": -1.5, "south": 1.5, "west": 3})
    study = write_study(
        tmp_path,
        table,
        data={"columns": {"dose": {"type": "number"}}},
        model={"hidden": []},
        preprocess={"scale": "none"},
        training={"rounds": rounds, "local_epochs": 10, "batch_size": 999, "optimizer": "sgd", "learning_rate": 0.2},
        methods={"scaffold": method, "fedavg": {}, "pooled": {}},
        evaluation={"test": 0, "repeats": 1, "seeds": 2},
    )
    return Consortium(study)


def test_scaffold_reaches_the_pooled_optimum_that_fedavg_misses(tmp_path):
    sites = unlike_sites(tmp_path, {}, rounds=25)
    away = {
        arm: np.abs(flat(sites.weights(arm)) - flat(sites.weights("pooled"))).max() for arm in ("scaffold", "fedavg")
    }
    assert away["scaffold"] < 1e-3 and away["fedavg"] > 0.05


def test_scaffold_with_some_sites_equals_the_papers_algorithm(tmp_path):
    sites = unlike_sites(tmp_path, {"participation": 0.67, "weighting": "equal"}, rounds=4)
    fitted = sites.fit("scaffold")
    x = flat(first_weights(sites.variant.arms["scaffold"], sites.variant.schema, 0, sites.trials))[1].astype(float)
    c, own = np.zeros(2), dict.fromkeys(sites.sites, np.zeros(2))
    for number in range(4):
        moves, changes = [], []
        for site in (site for site in sites.sites if not np.isnan(fitted.history[site]["train/loss"][number, 1])):
            rows, y = sites.training_rows(site), x
            inputs = np.column_stack([np.ones(len(rows)), rows.features])
            for _ in range(10):
                y = y - 0.2 * (inputs.T @ (expit(inputs @ y) - rows.labels) / len(rows) - own[site] + c)
            changes.append(-c + (x - y) / (10 * 0.2))
            own[site] = own[site] + changes[-1]
            moves.append(y - x)
        x, c = x + np.mean(moves, axis=0), c + np.sum(changes, axis=0) / 3
    np.testing.assert_allclose(flat(fitted.shared.weights)[1], x, atol=1e-5)
