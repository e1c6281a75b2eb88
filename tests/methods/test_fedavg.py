import tracemalloc

import numpy as np
import pytest
import torch
from consortium import Consortium, flat
from plain import Autograd
from studies import patients, write_study

from fedstudy import RunError
from fedstudy.data.records import Part
from fedstudy.federation.task import Sums
from fedstudy.federation.wire import decode, encode
from fedstudy.methods.method import first_weights
from fedstudy.methods.network.fedavg import TrainRound
from fedstudy.methods.network.fedprox import FedProx
from fedstudy.models.neural.network import Network
from fedstudy.study.catalogue import TASKS

ONE_FULL_STEP = {"optimizer": "sgd", "batch_size": 1000, "local_epochs": 1, "learning_rate": 0.5}


def start_of(sites, arm="fedavg"):
    return flat(first_weights(sites.variant.arms[arm], sites.variant.schema, 0, sites.trials))


@pytest.mark.parametrize(
    ("classes", "training", "preprocess"),
    [
        (("no", "yes"), {}, {}),
        (("no", "yes"), {"loss": "focal", "lr_decay": 0.9}, {"encode": "target"}),
        (("a", "b", "c"), {"class_weights": True}, {"scale": "minmax"}),
    ],
)
def test_full_batch_sgd_with_one_local_step_equals_pooled(tmp_path, classes, training, preprocess):
    training = ONE_FULL_STEP | {"rounds": 12} | training
    table, data = patients(classes=classes), {"classes": list(classes)}
    sites = Consortium(write_study(tmp_path, table, data=data, training=training, preprocess=preprocess))
    np.testing.assert_allclose(flat(sites.weights("fedavg")), flat(sites.weights("pooled")), atol=2e-6)
    assert np.abs(flat(sites.weights("fedavg")) - start_of(sites)).max() > 0.05


@pytest.mark.parametrize(("weighting", "shares"), [("samples", [96, 64, 48]), ("equal", [1, 1, 1])])
def test_the_update_is_the_weighted_mean_of_the_sites_changes(tmp_path, weighting, shares):
    methods = {"local": {}, "fedavg": {"weighting": weighting, "server_rate": 0.5}}
    # With nothing to fit in the preprocessing, one round at a site is that site's local training.
    settings = {"methods": methods, "training": {"rounds": 1}, "preprocess": {"scale": "none"}}
    sites = Consortium(write_study(tmp_path, patients(gaps=0), **settings))
    changes = [flat(sites.weights("local", site)) - start_of(sites) for site in ("north", "south", "west")]
    expected = start_of(sites) + 0.5 * np.average(changes, axis=0, weights=shares)
    np.testing.assert_allclose(flat(sites.weights("fedavg")), expected, atol=1e-6)


def test_the_optimiser_restarts_each_round_but_alone_it_does_not(tmp_path):
    # Adam's first step moves every weight by exactly the rate, so restarts leave whole multiples of it.
    training = {"batch_size": 1000, "local_epochs": 1, "rounds": 3, "learning_rate": 0.1}
    sites = Consortium(write_study(tmp_path, patients({"north": 90}), training=training, model={"hidden": []}))
    for arm, site, restarts in [("fedavg", "shared", True), ("local", "north", False)]:
        steps = (flat(sites.weights(arm, site)) - start_of(sites)) / 0.1
        assert np.allclose(steps, steps.round(), atol=1e-3) == restarts


def test_participation_rounds_to_whole_sites_and_draws_them_anew(tmp_path):
    study = write_study(tmp_path, methods={"fedavg": {"participation": 0.6}}, training={"rounds": 10})
    history = Consortium(study).fit("fedavg").history
    trained = np.array([~np.isnan(history[site]["train/loss"]) for site in ("north", "south", "west")])
    assert (trained.sum(axis=0) == 2).all()
    assert not trained.all(axis=1).all(axis=1).any() and not np.array_equal(trained[..., 0], trained[..., 1])


class Normalised(Network):
    """BatchNorm that keeps only the last batch's statistics, then one linear layer."""

    type: str = "normalised"

    def module(self, weights):
        return torch.nn.Sequential(torch.nn.BatchNorm1d(1, momentum=1.0), torch.nn.Linear(1, 1))

    def start(self, width, outputs, rng):
        return {name: tensor.numpy() for name, tensor in self.module({}).state_dict().items()}

    def buffers(self, weights):
        return {name for name, _ in self.module(weights).named_buffers()}

    def trainer(self, start):
        return Autograd(self, start)

    def stages(self):
        return ["0"]

    def outputs(self, states, features):
        return features * states["1.weight"]


@pytest.mark.parametrize("method", [{}, {"server_rate": 3}, {"type": "fedopt"}, {"type": "scaffold"}], ids=str)
def test_batchnorm_statistics_are_averaged_and_their_counters_are_not(tmp_path, method):
    table = patients({"small": 30, "large": 90}).assign(age=[-0.1, 0.1] * 15 + [3.9, 4.1] * 45)
    study = write_study(
        tmp_path,
        table,
        data={"columns": {"age": {"type": "number"}}},
        preprocess={"scale": "none"},
        training=ONE_FULL_STEP | {"rounds": 20, "learning_rate": 0.01},
        methods={"fedavg": method},
        evaluation={"test": 0, "repeats": 1},
    )
    after, before = Consortium(study, Normalised()).weights("fedavg"), Normalised().start(1, 1, None)
    assert after["0.running_mean"].item() == pytest.approx((30 * 0 + 90 * 4) / 120)
    assert after["0.running_var"].item() == pytest.approx(0.01 * (30 * 30 / 29 + 90 * 90 / 89) / 120, rel=1e-3)
    assert after["0.num_batches_tracked"].item() == 0
    assert {name: (array[0].shape, array.dtype) for name, array in after.items()} == {
        name: (array.shape, array.dtype) for name, array in before.items()
    }


def test_a_site_that_returns_nan_is_named_with_the_round_and_the_last_model_is_kept(tmp_path):
    study = write_study(tmp_path)
    sites = Consortium(study)

    def poisoned(request):
        task = decode(request, TASKS)
        if isinstance(task, TrainRound) and task.round == 2:
            task.shared.weights["0.bias"][:] = np.nan
        return sites.sites["south"].handle(encode(task))

    sites.wires["south"] = poisoned
    with pytest.raises(RunError, match="round 2: Site south failed: its numbers became infinite or undefined"):
        sites.fit("fedavg")
    kept = Consortium(study, training__rounds=1).weights("fedavg")
    np.testing.assert_array_equal(flat(kept), flat(Consortium(study, work="b", training__rounds=1).weights("fedavg")))


def test_nan_that_gets_past_a_site_is_still_refused(tmp_path):
    sites = Consortium(write_study(tmp_path))

    def broken(request):
        task, reply = decode(request, TASKS), sites.sites["west"].handle(request)
        if isinstance(task, TrainRound) and task.round == 2:
            return encode(Sums(arrays={name: part * np.nan for name, part in decode(reply, [Sums]).arrays.items()}))
        return reply

    sites.wires["west"] = broken
    with pytest.raises(RunError, match="round 2: Site west failed"):
        sites.fit("fedavg")


@pytest.mark.slow
def test_memory_and_stores_are_flat_over_fifty_rounds_at_ten_sites(tmp_path):
    study = write_study(
        tmp_path,
        patients({"x": 100}),
        simulate={"by": None, "sites": 10},
        model={"hidden": [128, 128]},
        training={"rounds": 50, "local_epochs": 1},
        evaluation={"repeats": 2},
    )
    sites, held, files = Consortium(study), [], []
    Consortium(study, work="warm", training__rounds=1).fit("fedavg")

    def measure(done):
        held.append(tracemalloc.get_traced_memory()[0])
        files.append(len(list(sites.work.rglob("*.safetensors"))))

    tracemalloc.start()
    try:
        one_model = flat(sites.fit("fedavg", advance=measure).shared.weights).nbytes
    finally:
        tracemalloc.stop()
    # Keeping one reply a round would add 48 of these, and keeping every site's 480.
    assert max(held[2:]) - held[1] < 3 * one_model
    assert len(set(files[1:])) == 1


def test_fedprox_adds_the_gradient_of_half_mu_times_the_squared_distance():
    moved = torch.tensor([3.0, 4.0], requires_grad=True)
    penalty = 2 / 2 * moved.square().sum()
    penalty.backward()
    assert penalty.item() == 25
    assert (FedProx(type="fedprox", mu=2).pull() * moved).tolist() == moved.grad.tolist() == [6, 8]


def test_fedprox_is_fedavg_at_mu_0_and_drifts_less_at_mu_10(tmp_path):
    methods = {"fedavg": {}, "free": {"type": "fedprox", "mu": 0}, "tied": {"type": "fedprox", "mu": 10}}
    sites = Consortium(write_study(tmp_path, methods=methods, training={"rounds": 1, "local_epochs": 5}))
    np.testing.assert_array_equal(flat(sites.weights("free")), flat(sites.weights("fedavg")))
    drift = {arm: np.linalg.norm(flat(sites.weights(arm)) - start_of(sites), axis=1) for arm in ("free", "tied")}
    assert (drift["tied"] < drift["free"] / 3).all()


@pytest.mark.parametrize(("min_count", "tolerance"), [(1, 2e-3), (5, 0.025)])
def test_keep_best_scores_all_sites_validation_rows_as_one_group(tmp_path, min_count, tolerance):
    from sklearn.metrics import roc_auc_score

    from fedstudy.evaluation.scoring.scores import scored_rows

    study = write_study(tmp_path, training={"keep_best": "auroc", "rounds": 6}, evaluation={"validation": 0.25})
    sites = Consortium(study, privacy__min_count=min_count)
    fitted, arm = sites.fit("fedavg"), sites.variant.arms["fedavg"]
    scored = [scored_rows(site, arm, sites.trials, fitted.shared, Part.VALIDATION) for site in sites.sites.values()]
    for trial, best in enumerate(fitted.history["all"]["validation/auroc"].max(axis=0)):
        scores = np.concatenate([site[trial][0][:, 1] for site in scored])
        labels = np.concatenate([site[trial][1] for site in scored])
        assert roc_auc_score(labels, scores) == pytest.approx(best, abs=tolerance)


def test_keep_best_local_sends_the_epoch_with_the_best_validation_loss(tmp_path):
    training = {"rounds": 1, "local_epochs": 30, "learning_rate": 0.1, "keep_best_local": "loss"}
    methods = {
        "fedavg": {},
        "local": {"training": {"keep_best": "loss"}},
        "last": {"type": "fedavg", "training": {"keep_best_local": False}},
    }
    sites = Consortium(
        write_study(
            tmp_path, patients({"north": 90}), methods=methods, training=training, evaluation={"validation": 0.3}
        )
    )
    # At one site, one round is that site's local training.
    assert (sites.fit("local").kept["north"] < 30).all()
    np.testing.assert_allclose(flat(sites.weights("fedavg")), flat(sites.weights("local", "north")), atol=1e-6)
    assert np.abs(flat(sites.weights("fedavg")) - flat(sites.weights("last"))).max() > 0.1
