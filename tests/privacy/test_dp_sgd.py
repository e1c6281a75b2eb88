"""The mechanism: sampling, clipping and noise."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from consortium import Consortium, flat
from private import DP, accountant, private_study
from scipy import stats
from studies import arm, patients

from fedstudy.data.splits import Trial
from fedstudy.methods.method import first_weights
from fedstudy.methods.site_training import SiteTraining
from fedstudy.models.keystream import Keystream
from fedstudy.models.mlp import Mlp
from fedstudy.models.network import Start
from fedstudy.models.privacy import DifferentialPrivacy
from fedstudy.models.private_stepper import PrivateStepper
from fedstudy.models.training import Training
from fedstudy.preprocess.pipeline import Inputs

KEY = bytes(range(1, 33))


def keys(*purpose):
    return {"sampling": KEY, "noise": KEY[::-1], "augment": bytes(32)}[purpose[-1]]


def test_the_stream_is_chacha20():
    # RFC 8439, appendix A.1, test vector 1.
    words = np.frombuffer(bytes.fromhex("76b8e0ada0f13d90405d6ae55386bd28"), "<u8")
    np.testing.assert_allclose(Keystream(bytes(32)).uniform(2), words / 2**64, atol=2**-52, rtol=0)


def test_noise_is_normal_and_every_byte_of_the_key_counts():
    assert stats.kstest(Keystream(KEY).normal(200_000), "norm").pvalue > 0.01
    others = [KEY[:at] + b"\xff" + KEY[at + 1 :] for at in range(32)]
    assert len({Keystream(key).normal(1)[0] for key in [KEY, *others]}) == 33


def test_each_row_is_in_each_batch_by_its_own_coin():
    stream, epochs = Keystream(KEY), 8_000
    taken = np.zeros((epochs, 3, 2), dtype=int)
    for epoch in taken:
        for step, batch in zip(epoch, stream.poisson_batches(rows=2, steps=3), strict=True):
            np.add.at(step, batch, 1)
    # All 64 outcomes of the six coins, so also empty batches and rows that are drawn in every step.
    seen = np.bincount(taken.reshape(epochs, 6) @ 2 ** np.arange(6), minlength=64)
    heads = np.bitwise_count(np.arange(64)).astype(int)
    assert taken.max() == 1
    assert stats.chisquare(seen, epochs * (1 / 3) ** heads * (2 / 3) ** (6 - heads)).pvalue > 0.01


@pytest.mark.parametrize("corrected", [False, True])
def test_an_epoch_equals_dp_sgd_worked_out_by_hand(corrected):
    rng, rows, clip, rate = np.random.default_rng(0), 11, 0.7, 0.1
    x, y = (rng.normal(size=(rows, 3)) * rng.choice([0.1, 9], (rows, 1))).astype(np.float32), rng.integers(2, size=rows)
    network, dp = Mlp(hidden=[]), DifferentialPrivacy(max_grad_norm=clip)
    training = Training(rounds=1, local_epochs=1, batch_size=2, optimizer="sgd", learning_rate=rate)
    weights = {name: array[None] for name, array in network.start(3, 2, rng).items()}
    start = Start(weights, training)
    if corrected:
        offset = {name: np.full(array.shape, 2.0) for name, array in weights.items()}
        start = replace(start, pull=3, offset=offset)
    stepper = PrivateStepper(network, start, dp, [keys])
    stepper.epoch(Inputs(x[None], y[None], np.array([rows])), np.ones((1, 2)), 0, np.array([True]))

    sigma = dp.mechanism(rows, training).noise_multiplier
    assert 7.99 <= accountant((sigma, 1 / 6, 6)) <= 8
    batches, noise = Keystream(KEY).poisson_batches(rows, 6), Keystream(KEY[::-1])
    design, norms = np.column_stack([x, np.ones(rows)]), []
    w = first = np.append(weights["0.weight"], weights["0.bias"]).astype(float)
    for batch in batches:
        gradients = [(1 / (1 + np.exp(-design[row] @ w)) - y[row]) * design[row] for row in batch]
        norms += map(np.linalg.norm, gradients)
        clipped = sum(one * min(1, clip / np.linalg.norm(one)) for one in gradients)
        noised = (clipped + sigma * clip * noise.normal(4)) / (rows / 6)
        w = w - rate * (noised + corrected * (3 * (w - first) + 2))
    assert min(map(len, batches)) == 0 and min(norms) < clip < max(norms)
    np.testing.assert_allclose(np.append(*stepper.weights().values()), w, atol=1e-5)


def training_at(sites, name, site="north", trial=None):
    recipe, trials = sites.variant.arms[name], [trial or sites.trials[0]]
    at = sites.sites[site]
    rows = SiteTraining(at, recipe, trials, recipe.pipeline(at.schema).fit_at(at, name, trials))
    return rows, Start(first_weights(recipe, at.schema, 0, sites.trials[:1]), recipe.training)


def test_no_epoch_beyond_the_budget_and_no_other_stepper_is_run(tmp_path):
    rows, start = training_at(Consortium(private_study(tmp_path)), "local")
    stepper, active = rows.stepper(start), np.array([True])
    rows.epoch(stepper, 1, active)
    for epoch in (1, 2):
        with pytest.raises(ValueError, match="budget"):
            rows.epoch(stepper, epoch, active)
    with pytest.raises(AssertionError, match="under dp"):
        rows.epoch(rows.recipe.model.stepper(start), 0, active)


def test_noise_is_never_used_on_two_different_gradients(tmp_path):
    # The gradients are tiny beside the noise, so a model's change shows its noise.
    training = {"optimizer": "sgd", "learning_rate": 1.0, "batch_size": 1_000}
    methods = {"fedavg": {}, "fedprox": {}, "harder": {"type": "fedprox", "mu": 1.0}, "twin": {"type": "fedavg"}}
    methods["faster"] = {"type": "fedavg", "training": {"lr_decay": 0.5}}
    settings = {"methods": methods, "training": training, "model": {"hidden": [200]}}
    settings["privacy"] = {"dp": DP | {"epsilon": 0.2}}
    sites, table = Consortium(private_study(tmp_path / "a", **settings)), patients()
    table.loc[table["hospital"] == "north", "dose"] += 0.01
    changed = Consortium(private_study(tmp_path / "b", table, **settings))
    secret = Consortium(private_study(tmp_path / "c", **settings))
    secret.sites["north"]._terms = replace(secret.sites["north"]._terms, secret=KEY)

    def moved(sites=sites, name="fedavg", epoch=0, nudge=0.0, **where):
        rows, start = training_at(sites, name, **where)
        start = replace(start, weights={key: array + np.float32(nudge) for key, array in start.weights.items()})
        stepper = rows.stepper(start, rows.recipe.method)
        rows.epoch(stepper, epoch, np.array([True]))
        return (flat(stepper.weights()) - flat(start.weights))[0]

    assert np.array_equal(moved(), moved(name="twin"))
    draws = [moved(), moved(epoch=1), moved(nudge=1e-4), moved(site="south"), moved(changed), moved(secret)]
    draws += [moved(name=name) for name in ("fedprox", "harder", "faster")]
    draws += [moved(trial=trial) for trial in (Trial(0, 0, 1), Trial(0, 0, 0, without=2))]
    assert max(abs(np.corrcoef(one, other)[0, 1]) for one, other in combinations(draws, 2)) < 0.15


def test_a_model_owes_nothing_to_other_arms_other_trials_or_torchs_seed(tmp_path):
    alone = Consortium(private_study(tmp_path / "a", methods={"local": {}}))
    methods = {"first": arm("transfer"), "renamed": arm("local")}
    among = Consortium(private_study(tmp_path / "b", methods=methods, evaluation={"seeds": 2}))
    expected = alone.weights("local", "north")
    torch.manual_seed(1)
    among.fit("first")
    assert np.array_equal(flat(among.weights("renamed", "north"))[:1], flat(expected))
