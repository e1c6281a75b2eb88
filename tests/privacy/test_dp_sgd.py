"""The mechanism: sampling, clipping and noise."""

import hashlib
from contextlib import nullcontext
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from consortium import Consortium, flat
from images import tile_study
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from plain import Autograd, built, optimiser_of, trained
from private import DP, accountant, other_arithmetic, private_study
from scipy import special, stats
from studies import arm, patients

from fedstudy.arrays import pick, stack
from fedstudy.cores import using_jobs
from fedstudy.data.cohort.splits import Trial
from fedstudy.methods.method import first_weights
from fedstudy.methods.network.site_training import SiteTraining
from fedstudy.models.imaging.image_scoring import embeddings, scoring_module
from fedstudy.models.imaging.torch_losses import row_losses
from fedstudy.models.neural import private_trainer
from fedstudy.models.neural.kernels.normal_quantiles import normal_quantiles
from fedstudy.models.neural.mlp import Mlp
from fedstudy.models.neural.network import Network, Start
from fedstudy.models.neural.private_trainer import PrivateTrainer
from fedstudy.models.training import Training
from fedstudy.preprocess.fit_pipeline import fit_at
from fedstudy.preprocess.inputs import Inputs
from fedstudy.privacy.budget import DifferentialPrivacy
from fedstudy.privacy.keystream import poisson_draws, uniforms
from fedstudy.problems import StudyError
from fedstudy.study.loading.load import load_study

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing")

KEY = bytes(range(1, 33))


def keys(*purpose):
    return KEY if purpose[-1] == "sampling" else hashlib.sha256(repr(purpose).encode()).digest()


@pytest.fixture
def steps(monkeypatch):
    """Each step's clipped sum, and the noise that was added to it."""
    seen, noised = [], private_trainer.noised

    def watched(clipped, *arguments):
        gradient = noised(clipped, *arguments)
        seen.extend(zip(clipped, gradient - clipped, strict=True))
        return gradient

    monkeypatch.setattr(private_trainer, "noised", watched)
    return seen


def one_epoch(network, start, dp, x, y, owners):
    """Its loss, and the weights after it."""
    trainer = PrivateTrainer(network.trainer(start), start.training, dp, [keys])
    inputs = Inputs(x[None].astype(np.float32), y[None], np.array([len(y)]), patients=owners[None])
    return trainer.epoch(inputs, np.ones((1, 2)), 0, np.array([True])).item(), trainer.weights()


def start_of(network, width, classes=2, **training):
    weights = {
        name: array[None]
        for name, array in network.start(width, classes if classes > 2 else 1, np.random.default_rng(1)).items()
    }
    return Start(weights, Training(rounds=1, local_epochs=1, optimizer="sgd", **training))


def clipped_sum(gradients, clip):
    return sum(one * min(1, clip / np.linalg.norm(one)) for one in gradients)


def batches_of(patients, steps):
    draws = poisson_draws([KEY], patients, steps)
    return np.split(draws.patients, draws.counts.cumsum()[:-1])


def test_the_stream_is_chacha20():
    # RFC 8439, appendix A.1, test vector 2.
    words = np.frombuffer(bytes.fromhex("9f07e7be5551387a98ba977c732d080d"), "<u8")
    assert uniforms([KEY, bytes(32)], 2)[1].tolist() == [(2 * (int(word) >> 12) + 1) / 2**53 for word in words]


def test_noise_is_normal_and_every_byte_of_the_key_counts():
    assert stats.kstest(normal_quantiles(uniforms([KEY], 200_000))[0], "norm").pvalue > 0.01
    others = [KEY[:at] + b"\xff" + KEY[at + 1 :] for at in range(32)]
    assert len(set(uniforms([KEY, *others], 1)[:, 0])) == 33


def test_quantiles_are_scipys_as_far_as_the_stream_reaches():
    low = np.append(np.geomspace(2.0**-53, 0.5, 5_000), np.linspace(0.001, 0.5, 5_000))
    shares = np.stack([low, 1 - low])
    np.testing.assert_allclose(normal_quantiles(shares), special.ndtri(shares), rtol=1e-14)


def test_each_patient_is_in_each_batch_by_its_own_coin():
    epochs = 8_000
    draws = poisson_draws([keys(epoch) for epoch in range(epochs)], patients=2, steps=3)
    taken = np.zeros((epochs, 3, 2), dtype=int)
    np.add.at(taken, (draws.trials, np.repeat(range(3), draws.counts.sum(axis=1)), draws.patients), 1)
    assert np.array_equal(draws.trials, np.repeat(np.tile(range(epochs), 3), draws.counts.ravel()))
    # All 64 outcomes of the six coins, so also empty batches and patients who are drawn in every step.
    seen = np.bincount(taken.reshape(epochs, 6) @ 2 ** np.arange(6), minlength=64)
    heads = np.bitwise_count(np.arange(64)).astype(int)
    assert taken.max() == 1
    assert stats.chisquare(seen, epochs * (1 / 3) ** heads * (2 / 3) ** (6 - heads)).pvalue > 0.01


@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize("records", [[1] * 11, [1, 3, 2, 9, 1, 1, 4, 2, 30, 1, 2]], ids=["one record", "several"])
def test_an_epoch_equals_dp_sgd_worked_out_by_hand(steps, records, corrected):
    rng, clip, rate = np.random.default_rng(0), 0.3, 0.1
    # Patients are numbered over all parts of the split, so the training patients' numbers have gaps.
    owners = np.repeat(3 * np.arange(11), records)
    x, y = rng.normal(size=(len(owners), 3)) * rng.choice([0.1, 9], (31, 1))[owners], rng.integers(2, size=len(owners))
    network, dp = Mlp(hidden=[]), DifferentialPrivacy(max_grad_norm=clip)
    start = start_of(network, 3, batch_size=2, learning_rate=rate)
    if corrected:
        offset = {name: np.full(array.shape, 2.0) for name, array in start.weights.items()}
        start = replace(start, pull=3, offset=offset)
    loss, after = one_epoch(network, start, dp, x, y, owners)

    batches, design, norms, losses = (
        batches_of(11, 6),
        np.column_stack([x, np.ones(len(x))]),
        [],
        [],
    )
    w = first = np.append(start.weights["0.weight"], start.weights["0.bias"]).astype(float)
    for batch, (_, noise) in zip(batches, steps, strict=True):
        risks, own = 1 / (1 + np.exp(-design @ w)), [owners == 3 * patient for patient in batch]
        gradients = [((risks - y)[rows, None] * design[rows]).mean(axis=0) for rows in own]
        norms += map(np.linalg.norm, gradients)
        losses += [np.logaddexp(0, (1 - 2 * y) * (design @ w))[rows].mean() for rows in own]
        w = w - rate * ((clipped_sum(gradients, clip) + noise) / (11 / 6) + corrected * (3 * (w - first) + 2))
    assert min(map(len, batches)) == 0 and min(norms) < clip < max(norms)
    assert 3 in np.concatenate(batches), "a patient with more records than a batch has patients"
    np.testing.assert_allclose(np.append(*after.values()), w, atol=1e-5)
    assert loss == pytest.approx(np.mean(losses), rel=1e-5)


def test_every_step_has_its_own_noise_of_the_size_that_the_accountant_asks_for(steps):
    network, dp, owners = Mlp(hidden=[4_000]), DifferentialPrivacy(max_grad_norm=0.7), np.repeat(np.arange(11), 5)
    start = start_of(network, 3, batch_size=2)
    one_epoch(network, start, dp, np.ones((55, 3)), owners % 2, owners)
    sigma = dp.mechanism(11, start.training).noise_multiplier
    assert 7.99 <= accountant((sigma, 1 / 6, 6)) <= 8
    noise = np.array([noise for _, noise in steps]) / (sigma * 0.7)
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.001
    np.testing.assert_allclose(np.cov(noise), np.eye(6), atol=0.05)


@pytest.mark.parametrize(
    ("classes", "hidden", "freeze", "settings"),
    [
        (3, [5], 0, {"optimizer": "sgd"}),
        (2, [6, 5], 0, {"optimizer": "adam", "weight_decay": 0.1}),
        (2, [6, 5], 1, {"optimizer": "adamw", "lr_decay": 0.5, "loss": "focal"}),
        (3, [], 0, {"optimizer": "adam", "loss": "hinge"}),
    ],
)
def test_clipped_sums_and_whole_steps_are_opacus_s(steps, classes, hidden, freeze, settings):
    """Opacus is given each patient as one sample that holds several records, and the same batches and noise."""
    rng, network, records = np.random.default_rng(0), Mlp(hidden=hidden), np.array([1, 6, 2, 3, 6, 1, 4, 1, 1])
    x, y = rng.normal(size=(9, 6, 4)) * rng.choice([0.1, 9], (9, 1, 1)), rng.integers(classes, size=(9, 6))
    held, class_weights = np.arange(6) < records[:, None], np.arange(1.0, classes + 1) / classes
    training = Training(rounds=1, local_epochs=3, batch_size=3, learning_rate=0.05, **settings)
    start, clip = Start(start_of(network, 4, classes).weights, training, freeze=freeze), 0.5 if hidden else 3.0
    trainer = PrivateTrainer(network.trainer(start), training, DifferentialPrivacy(max_grad_norm=clip), [keys])
    inputs = Inputs(x[held][None].astype(np.float32), y[held][None], held.sum()[None], patients=held.nonzero()[0][None])
    for epoch in range(3):
        trainer.epoch(inputs, class_weights[None], epoch, np.array([True]))

    plain, norms = built(network, pick(start.weights, 0), freeze), []
    inner, hooked = optimiser_of(plain, training), GradSampleModule(plain, loss_reduction="sum")
    optimiser = DPOptimizer(inner, noise_multiplier=0, max_grad_norm=clip, expected_batch_size=3)
    shares, parameters = held / records[:, None] * class_weights[y], list(trained(plain).values())
    for at, (batch, (clipped, noise)) in enumerate(zip(3 * batches_of(9, 3), steps, strict=True)):
        optimiser.zero_grad()
        logits = hooked(torch.tensor(x[batch]).float()).flatten(0, 1)
        losses = row_losses(logits, torch.tensor(y[batch]).flatten(), training)
        (losses * torch.tensor(shares[batch]).flatten()).sum().backward()
        norms += torch.cat([one.flatten(1) for one in optimiser.grad_samples], dim=1).norm(dim=1).tolist()
        optimiser.clip_and_accumulate()
        np.testing.assert_allclose(clipped, torch.cat([one.summed_grad.flatten() for one in parameters]), atol=1e-5)
        for one, part in zip(parameters, torch.tensor(noise).split([one.numel() for one in parameters]), strict=True):
            one.summed_grad += part.view_as(one)
        inner.param_groups[0]["lr"] = training.learning_rate * training.lr_decay ** (at // 3)
        optimiser.add_noise()
        optimiser.scale_grad()
        inner.step()
    assert min(norms) < clip < max(norms)
    for name, expected in plain.state_dict().items():
        np.testing.assert_allclose(trainer.weights()[name][0], expected, atol=1e-5)


def test_a_patient_with_many_records_moves_a_sum_by_no_more_than_the_clipping_norm(steps):
    rng, network, dp = np.random.default_rng(0), Mlp(hidden=[5]), DifferentialPrivacy(max_grad_norm=0.3)
    x, y = np.vstack([rng.normal(size=(20, 3)), np.full((500, 3), 30)]), np.append(rng.integers(2, size=20), [0] * 500)
    owners, start = np.minimum(np.arange(520), 20), start_of(network, 3, batch_size=21)
    for rows in (20, 520):
        one_epoch(network, start, dp, x[:rows], y[:rows], owners[:rows])
    (without, _), (with_them, _) = steps
    assert np.linalg.norm(with_them - without) == pytest.approx(0.3, abs=1e-5)


def test_batches_of_several_blocks_are_clipped_patient_by_patient():
    rng, network, records = np.random.default_rng(0), Mlp(hidden=[19, 5]), np.array([1] * 70 + [3, 80, 1, 40, 41, 2])
    x, y, ends = rng.normal(size=(1, 237, 21)).astype(np.float32), rng.integers(3, size=(1, 237)), records.cumsum()
    start = start_of(network, 21, 3)
    plain, gradients = built(network, pick(start.weights, 0)), []
    for rows in np.split(np.arange(237), ends[:-1]):
        loss = row_losses(plain(torch.tensor(x[0, rows])), torch.tensor(y[0, rows]), start.training).mean()
        gradients.append(torch.cat([one.flatten() for one in torch.autograd.grad(loss, plain.parameters())]).numpy())
    inputs = Inputs(x, y, np.array([237]), patients=np.repeat(np.arange(76), records)[None])
    steps = network.trainer(start).joint_steps(inputs, np.ones((1, 3)), np.array([0]))
    for clip in (0.01, 1.0):
        (found,), _ = steps.clipped_sums(np.arange(237), records, np.array([76]), clip)
        np.testing.assert_allclose(found, clipped_sum(np.array(gradients, float), clip), atol=1e-5 * clip)


def test_a_trial_is_the_same_whichever_others_share_its_steps(monkeypatch):
    rng, network, sizes = np.random.default_rng(0), Mlp(hidden=[5]), np.array([40, 31, 40, 0, 40])
    x, y, owners = rng.normal(size=(5, 40, 3)), rng.integers(2, size=(5, 40)), np.arange(200).reshape(5, 40) // 2
    inputs = Inputs(x.astype(np.float32), y, sizes, patients=owners)
    start = Start(stack([network.start(3, 1, rng) for _ in sizes]), Training(batch_size=4))

    def trained(active):
        own = [lambda *purpose, trial=trial: keys(*purpose, trial) for trial in range(5)]
        trainer = PrivateTrainer(network.trainer(start), start.training, DifferentialPrivacy(), own)
        losses = trainer.epoch(inputs, np.ones((5, 2)), 0, active)
        return np.column_stack([losses, flat(trainer.weights())])

    together = trained(np.ones(5, bool))
    assert np.isnan(together[:, 0]).tolist() == (sizes == 0).tolist()
    np.testing.assert_array_equal(together, [trained(np.arange(5) == trial)[trial] for trial in range(5)])
    monkeypatch.setattr(private_trainer, "_HEAVY", 0)
    with using_jobs(3):
        np.testing.assert_array_equal(together, trained(np.ones(5, bool)))


def test_a_patients_pictures_are_clipped_together(tmp_path, steps):
    training, privacy = (
        {"batch_size": 100, "optimizer": "sgd", "learning_rate": 1.0},
        {"dp": DP | {"max_grad_norm": 1e-3}},
    )
    study = tile_study(tmp_path, 12, 3, model={"freeze": 4}, training=training, privacy=privacy, simulate={"sites": 1})
    sites = Consortium(study)
    rows, start = training_at(sites, "fedavg", "site1")
    rows.epoch(trainer := rows.trainer(start), 0, np.array([True]))

    weights, pixels, y = pick(start.weights, 0), rows.inputs.pixels[0], rows.inputs.labels[0]
    seen = embeddings(scoring_module(rows.recipe.model, weights), pixels)(np.arange(len(y))).numpy()
    design = np.column_stack([seen, np.ones(len(y))])
    risks = 1 / (1 + np.exp(-design @ np.append(weights["head.out.weight"], weights["head.out.bias"])))
    names = np.array([image.files.image.name[:4] for image in pixels.images])
    gradients = [((risks - y)[:, None] * design)[names == name].mean(axis=0) for name in set(names)]
    assert len(y) == 3 * len(gradients) == 3 * rows.sizes.item()
    np.testing.assert_allclose(steps[0][0], clipped_sum(gradients, 1e-3), atol=1e-7)
    change = [(weights[name] - trainer.weights()[name][0]).ravel() for name in ("head.out.weight", "head.out.bias")]
    np.testing.assert_allclose(np.concatenate(change), sum(steps[0]) / len(gradients), atol=1e-7)


def test_pictures_are_clipped_alike_in_pieces_and_an_empty_batch_is_zero(tmp_path):
    study = tile_study(tmp_path, 12, 3, model={"freeze": 4, "head": [4]}, privacy={"dp": DP}, simulate={"sites": 1})
    rows, start = training_at(Consortium(study), "fedavg", "site1")

    def found(batch_size, records):
        trainer = rows.recipe.model.trainer(replace(start, training=Training(batch_size=batch_size)))
        with trainer.private_steps(rows.inputs, np.ones((1, 2)), 0, 0, np.random.default_rng(0)) as own:
            return np.append(*own.clipped_sum(np.arange(sum(records)), np.array(records, dtype=int), 0.01))

    np.testing.assert_allclose(found(1, [3, 5, 1]), found(100, [3, 5, 1]), rtol=1e-4, atol=1e-7)
    assert found(1, [1]).any() and not found(1, []).any() and found(1, []).shape == found(1, [1]).shape


def test_batchnorm_is_refused_unless_every_stage_is_frozen(tmp_path):
    with pytest.raises(StudyError, match=r"model.freeze: .*BatchNorm.*Freeze every stage"):
        load_study(tile_study(tmp_path, model={"freeze": 3}, privacy={"dp": DP}))
    sites = Consortium(tile_study(tmp_path, model={"freeze": 4}, privacy={"dp": DP}, training={"local_epochs": 2}))
    rows, start = training_at(sites, "fedavg", "site1")
    moved = [name for name, array in sites.weights("fedavg").items() if (array != start.weights[name]).any()]
    assert sorted(moved) == ["head.out.bias", "head.out.weight"]

    # A site does not rely on the study's check.
    unfrozen = rows.recipe.model_copy(update={"model": rows.recipe.model.model_copy(update={"freeze": 3})})
    rows = replace(rows, recipe=unfrozen)
    with pytest.raises(ValueError, match="cannot cover the layers"):
        rows.epoch(rows.trainer(start), 0, np.array([True]))


def test_a_network_that_does_not_clip_is_refused_by_the_check_and_by_a_site(tmp_path):
    class Unclipped(Network):
        type: str = "unclipped"

        def start(self, width, outputs, rng):
            return Mlp().start(width, outputs, rng)

        def outputs(self, states, features):
            return Mlp().outputs(states, features)

        def trainer(self, start):
            return Autograd(self, start)

    (problem,) = Unclipped().dp_problems(None)
    assert problem.where == "model.type" and "mlp or svm" in problem.remedy
    rows, start = training_at(Consortium(private_study(tmp_path)), "local")
    with pytest.raises(TypeError, match="clips each patient's gradient"):
        replace(rows, recipe=rows.recipe.model_copy(update={"model": Unclipped()})).trainer(start)


def training_at(sites, name, site="north", trial=None):
    recipe, trials = sites.variant.arms[name], [trial or sites.trials[0]]
    at = sites.sites[site]
    rows = SiteTraining(at, recipe, trials, fit_at(recipe.pipeline(at.schema), at, name, trials))
    return rows, Start(first_weights(recipe, at.schema, 0, sites.trials[:1]), recipe.training)


def test_no_epoch_beyond_the_budget_and_no_other_trainer_is_run(tmp_path):
    rows, start = training_at(Consortium(private_study(tmp_path)), "local")
    trainer, active = rows.trainer(start), np.array([True])
    rows.epoch(trainer, 1, active)
    for epoch in (1, 2):
        with pytest.raises(ValueError, match="budget"):
            rows.epoch(trainer, epoch, active)
    with pytest.raises(AssertionError, match="under dp"):
        rows.epoch(rows.recipe.model.trainer(start), 0, active)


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
    # With no test rows, the same rows train in the same order, and only their patients differ.
    paired, untested = patients(), settings | {"evaluation": {"test": 0}}
    single = Consortium(private_study(tmp_path / "d", paired, **untested))
    paired.loc[1, "patient"] = paired.loc[0, "patient"]
    grouped = Consortium(private_study(tmp_path / "e", paired, **untested))
    secret = Consortium(private_study(tmp_path / "c", **settings))
    secret.sites["north"]._terms = replace(secret.sites["north"]._terms, secret=KEY)

    def moved(sites=sites, name="fedavg", epoch=0, nudge=0.0, **where):
        rows, start = training_at(sites, name, **where)
        start = replace(start, weights={key: array + np.float32(nudge) for key, array in start.weights.items()})
        trainer = rows.trainer(start, rows.recipe.method)
        rows.epoch(trainer, epoch, np.array([True]))
        return (flat(trainer.weights()) - flat(start.weights))[0]

    assert np.array_equal(moved(), moved(name="twin"))
    draws = [moved(), moved(epoch=1), moved(nudge=1e-4), moved(site="south"), moved(changed), moved(secret)]
    draws += [moved(single), moved(grouped)]
    draws += [moved(name=name) for name in ("fedprox", "harder", "faster")]
    draws += [moved(trial=trial) for trial in (Trial(0, 0, 1), Trial(0, 0, 0, without=2))]
    assert max(abs(np.corrcoef(one, other)[0, 1]) for one, other in combinations(draws, 2)) < 0.15


@pytest.mark.parametrize("change", ["precision", "scale"])
def test_noise_is_drawn_afresh_when_only_the_arithmetic_changes(steps, change):
    """The keys are the same, as they are for a task that is repeated on another machine or after an upgrade."""
    rng, network = np.random.default_rng(0), Mlp(hidden=[400])
    rows, start = (rng.normal(size=(9, 3)), rng.integers(2, size=9), np.arange(9)), start_of(network, 3)
    for _ in range(2):
        one_epoch(network, start, DifferentialPrivacy(), *rows)
    with other_arithmetic() if change == "precision" else nullcontext():
        # Another accountant would find a slightly different noise multiplier.
        one_epoch(network, start, DifferentialPrivacy(epsilon=8.1 if change == "scale" else 8), *rows)
    (clipped, noise), (_, repeated), (other_clipped, other_noise) = steps
    assert np.array_equal(noise, repeated)
    assert np.corrcoef(clipped, other_clipped)[0, 1] > 0.99
    assert np.array_equal(clipped, other_clipped) == (change == "scale")
    assert abs(np.corrcoef(noise, other_noise)[0, 1]) < 0.1


def test_a_model_owes_nothing_to_other_arms_other_trials_or_torchs_seed(tmp_path):
    alone = Consortium(private_study(tmp_path / "a", methods={"local": {}}))
    methods = {"first": arm("transfer"), "renamed": arm("local")}
    among = Consortium(private_study(tmp_path / "b", methods=methods, evaluation={"seeds": 2}))
    expected = alone.weights("local", "north")
    torch.manual_seed(1)
    among.fit("first")
    assert np.array_equal(flat(among.weights("renamed", "north"))[:1], flat(expected))
