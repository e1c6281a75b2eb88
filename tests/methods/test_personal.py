"""FedBN, FedPer and Ditto on tables."""

import numpy as np
import pytest
import torch
from consortium import Consortium, flat
from eavesdropping import Handlers, Processes
from hospitals import Hospitals, assert_same_numbers
from private import accountant, private_study
from studies import NO_RULES, one, patients, rows, train, write_study

import fedstudy
from fedstudy.federation.wire import encode
from fedstudy.hospital import ledger
from fedstudy.methods.method import first_weights
from fedstudy.models.neural import private_trainer
from fedstudy.problems import StudyError
from fedstudy.study.loading.load import load_study
from fedstudy.testing.eavesdropper import numbers, numbers_in, opened
from fedstudy.testing.reconstruction import UNGUARDED
from fedstudy.testing.sample_study import OUTCOMES, with_outcome

OWN = {"fedbn": {}, "fedper": {}, "ditto": {"mu": 0.5}}
SITES = ["north", "south", "west"]
NUMBERS = {"age": {"type": "number"}, "dose": {"type": "number"}}
RATE, ROUNDS, EPOCHS = 0.3, 3, 2
FULL_BATCH = {"optimizer": "sgd", "batch_size": 1000, "rounds": ROUNDS, "local_epochs": EPOCHS, "learning_rate": RATE}


def in_other_units(table):
    """Each hospital measures age on a scale of its own."""
    gain = table["hospital"].map({"north": 1, "south": 2, "west": 0.5})
    offset = table["hospital"].map({"north": 0, "south": -20, "west": 45})
    return table.assign(age=table["age"] * gain + offset)


def descended(weights, inputs, labels, towards=None, mu=0):
    module = torch.nn.Sequential(torch.nn.Linear(2, 6), torch.nn.ReLU(), torch.nn.Linear(6, 1))
    module.load_state_dict(weights)
    optimiser = torch.optim.SGD(module.parameters(), RATE)
    for _ in range(EPOCHS):
        loss = torch.nn.functional.binary_cross_entropy_with_logits(module(inputs)[:, 0], labels)
        if towards:
            loss += sum(mu / 2 * (own - towards[name]).square().sum() for name, own in module.named_parameters())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return module.state_dict()


def as_in_the_paper(method, start, each, chosen):
    """Returns each site's final weights. `chosen` has the sites that are averaged in each round."""
    everyone = np.vstack([own.features for own in each.values()])
    data = {}
    for site, own in each.items():
        by = own.features if method == "fedbn" else everyone
        data[site] = torch.tensor((own.features - by.mean(0)) / by.std(0)).float(), torch.tensor(own.labels).float()
    kept = {"fedbn": ["0.bias"], "fedper": ["2.weight", "2.bias"], "ditto": list(start)}[method]
    shared, mine = start, {site: {name: start[name] for name in kept} for site in each}
    for averaged in chosen:
        if method == "ditto":
            trained = {site: descended(shared, *data[site]) for site in each}
            mine = {site: descended(mine[site], *data[site], shared, 0.5) for site in each}
        else:
            trained = {site: descended(shared | mine[site], *data[site]) for site in each}
            mine = {site: {name: trained[site][name] for name in kept} for site in each}
        total = sum(len(each[site]) for site in averaged)
        shared = {name: sum(trained[site][name] * len(each[site]) for site in averaged) / total for name in start}
    return {site: shared | own for site, own in mine.items()}


@pytest.mark.parametrize("participation", [pytest.param(1, marks=pytest.mark.slow), 0.6])
@pytest.mark.parametrize("method", OWN)
def test_each_sites_model_is_that_of_a_plain_torch_loop(tmp_path, method, participation):
    methods = {method: OWN[method] | {"participation": participation}}
    changes = {"data": {"columns": NUMBERS}, "training": FULL_BATCH, "evaluation": {"repeats": 1}}
    sites = Consortium(write_study(tmp_path, in_other_units(patients(gaps=0)), methods=methods, **changes))
    arm = sites.variant.arms[method]
    start = {n: torch.tensor(w[0]) for n, w in first_weights(arm, sites.variant.schema, 0, sites.trials).items()}
    drawn = (arm.method._participants(sites.run(method), number) for number in range(1, ROUNDS + 1))
    chosen = [[site for site in SITES if own[site][0]] for own in drawn]
    assert {len(own) for own in chosen} == {3 if participation == 1 else 2}
    expected = as_in_the_paper(method, start, {site: sites.training_rows(site) for site in SITES}, chosen)
    found = sites.predictors(method)
    for site in SITES:
        for name, weights in expected[site].items():
            np.testing.assert_allclose(found[site].weights[name][0], weights, atol=2e-6)
    assert np.abs(flat(found["north"].weights) - flat(found["south"].weights)).max() > 0.01


def test_a_site_that_did_not_train_or_is_too_small_gets_fedavgs_model(tmp_path):
    table = patients({"north": 120, "south": 80, "west": 60, "tiny": 8})
    sites = Consortium(write_study(tmp_path, table, methods={"fedavg": {}} | OWN, evaluation={"repeats": 1}))
    for method in OWN:
        fitted = sites.fit(method)
        assert encode(fitted.shared) == encode(sites.fit("fedavg").shared)
        assert list(fitted.own) == SITES and "used at tiny" in fitted.remarks[0]


def test_with_one_layer_fedper_keeps_the_intercept(tmp_path):
    study = write_study(tmp_path, methods={"fedper": {}}, model={"hidden": []}, evaluation={"repeats": 1})
    found = Consortium(study).predictors("fedper")
    north, south = found["north"].weights, found["south"].weights
    assert (north["0.weight"] == south["0.weight"]).all() and north["0.bias"] != south["0.bias"]


def test_fedbn_is_blind_to_a_sites_units_and_saves_no_mean_of_a_nearly_constant_column(tmp_path):
    table = patients()
    table.loc[table["hospital"] == "west", "dose"] = np.r_[123.0, 456.0, np.zeros(58)]
    changes = {"methods": {"fedbn": {}}, "evaluation": {"repeats": 1}}
    plain, other = (
        Consortium(write_study(tmp_path / name, own, **changes)).predictors("fedbn")
        for name, own in (("plain", table), ("other", in_other_units(table)))
    )
    for site in SITES:
        np.testing.assert_allclose(flat(other[site].weights), flat(plain[site].weights), atol=1e-4)
    scaling = {site: plain[site].preprocessing for site in SITES}
    assert scaling["west"]["centre"][0, 1] == scaling["west"]["factor"][0, 1] == 0 < scaling["north"]["factor"][0, 1]


def test_dittos_own_model_learns_nothing_from_a_level_that_is_rare_at_the_site(tmp_path):
    """With next to no pull, since the shared model would pass on what the other sites taught it."""
    table = patients(gaps=0).assign(part="train")
    west = table.index[table["hospital"] == "west"]
    table.loc[west, "stage"] = ["III", *np.resize(["I", "II"], len(west) - 1)]
    changes = {"data": {"split": "part"}, "training": FULL_BATCH, "evaluation": {"repeats": 1, "test": None}}
    sites = Consortium(write_study(tmp_path, table, methods={"ditto": {"mu": 1e-9}}, **changes))
    arm, found = sites.variant.arms["ditto"], sites.predictors("ditto")
    at = arm.pipeline(sites.variant.schema).names().index("stage=III")
    start = first_weights(arm, sites.variant.schema, 0, sites.trials)["0.weight"][0, :, at]
    moved = {site: np.abs(found[site].weights["0.weight"][0, :, at] - start).max() for site in SITES}
    assert moved["west"] < 1e-7 and moved["north"] > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("method", "metric"), [("fedbn", "loss"), ("fedper", "auroc"), ("ditto", "auroc")])
def test_the_best_round_is_kept_with_the_own_arrays_of_that_round(tmp_path, method, metric):
    training = {"rounds": 5, "local_epochs": 1, "learning_rate": 0.3}
    study = write_study(tmp_path, methods={method: {}}, training=training, evaluation={"validation": 0.25})
    sites = Consortium(study, training__keep_best=metric)
    kept, best = sites.fit(method).kept["all"], flat(sites.weights(method, "south"))
    assert kept.min() < 5 and len(set(kept)) > 1
    for epochs in set(kept.tolist()):
        stopped = flat(Consortium(study, work=f"{epochs}", training__rounds=epochs).weights(method, "south"))
        np.testing.assert_array_equal(best[kept == epochs], stopped[kept == epochs])


@pytest.mark.slow
@pytest.mark.parametrize("method", OWN)
def test_a_fit_that_is_stopped_goes_on_to_the_same_models(tmp_path, method):
    study = write_study(tmp_path, methods={method: {}}, evaluation={"repeats": 1})
    unbroken, sites = Consortium(study, work="unbroken").fitted_bytes(), Consortium(study)

    def stop(site, request, reply):
        kind, body = opened(request)
        if (kind, body.get("round"), site) == ("TrainWithOwn", 3, "south"):
            raise KeyboardInterrupt

    sites.tap(stop)
    with pytest.raises(KeyboardInterrupt):
        sites.fit(method)
    assert Consortium(study).fitted_bytes() == unbroken


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"methods": {"fedper": {"layers": 2}}}, "can keep 1 dense layer"),
        ({"methods": {"fedbn": {"base": "ditto"}}}, "fedavg or one of its kin"),
        ({"methods": {"fedbn": {}}, "privacy": {"dp": {}}}, "exact statistics of a site's rows"),
    ],
)
def test_what_has_no_meaning_is_refused(tmp_path, changes, said):
    with pytest.raises(StudyError, match=said):
        load_study(write_study(tmp_path, **changes))


@pytest.mark.slow
def test_under_differential_privacy_the_epsilon_covers_every_step_that_a_site_takes(tmp_path, monkeypatch):
    steps, noised = [], private_trainer.noised

    def counted(clipped, scale, step, secrets):
        steps.extend((scale, (step, secret.copy().finalize())) for secret in secrets)
        return noised(clipped, scale, step, secrets)

    monkeypatch.setattr(private_trainer, "noised", counted)
    for method, models in (("ditto", ["ditto"]), ("fedper", ["base of fedper", "fedper"])):
        steps.clear()
        study = private_study(tmp_path / method, patients({"north": 200}), methods={method: {}})
        table = train(study).privacy
        assert table["method"].tolist() == models and table["steps"].sum() == len(set(steps)) == 4
        for row in table.itertuples():
            assert {scale for scale, _ in steps} == {row.noise_multiplier}
            assert accountant((row.noise_multiplier, 1, row.steps)) == pytest.approx(8, abs=0.02)
        real = Hospitals(tmp_path / f"real {method}", methods={method: {}}, **_PRIVATE).approve()
        real.run()
        assert ledger.spent(real.kits["north"])[0] == ledger.cost(load_study(real.study), "north") == 8 * len(models)


_RANGED = {name: {"type": "number", "range": [0, 120]} for name in NUMBERS}
_PRIVATE = {"data": {"columns": _RANGED}, "privacy": {"dp": {"epsilon": 8.0}}, "evaluation": {"repeats": 1}}


def own_numbers(sites, method):
    """What the kits' saved models hold, and no other model does."""
    each = {site: numbers_in(next(kit.glob(f"studies/*/models/main/{method}"))) for site, kit in sites.kits.items()}
    return [
        np.setdiff1d(own, np.hstack([each[other] for other in each if other != site])) for site, own in each.items()
    ]


@pytest.mark.slow
def test_nothing_of_a_sites_own_crosses_the_wire_even_without_masks(tmp_path):
    sites = Handlers()
    privacy, evaluation = NO_RULES | {"secure_sum": False}, {"repeats": 1, "validation": 0.2, "test": 0.3}
    changes = {"privacy": privacy, "evaluation": evaluation, "training": {"keep_best": "auroc"}}
    sites.prepare(tmp_path, in_other_units(patients()), UNGUARDED, methods=OWN, **changes)
    sites.approve()
    hub = sites.run()
    heard = np.append(
        numbers([[own.body, opened(encode(own.task))[1]] for own in hub.heard]), numbers_in(tmp_path / "results")
    )
    for method, kept in {"fedbn": {"0.bias"}, "fedper": {"2.weight", "2.bias"}, "ditto": set()}.items():
        sent = {name for own in hub.of("TrainWithOwn", method) for name in own.body["arrays"]}
        assert sent == {"0.weight", "0.bias", "2.weight", "2.bias", "share"} - kept
        for own in own_numbers(sites, method):
            assert len(own) >= 6 and not np.isin(own, heard).any()
    # The search finds a model that does travel.
    assert (
        np.isin(
            numbers_in(tmp_path / "results/models/main/ditto"),
            numbers([o.task.shared.weights for o in hub.of("FinishOwn")]),
        ).sum()
        > 50
    )


@pytest.mark.slow
def test_real_hospitals_give_the_simulations_numbers_and_predict_with_their_own_models(tmp_path):
    table = in_other_units(with_outcome(patients({"north": 200, "south": 160, "west": 150}), "survival"))
    evaluation = {"repeats": 1, "validation": 0.2, "test": 0.3, "horizons": [12], "final_fit": True}
    changes = {"data": OUTCOMES["survival"], "training": {"keep_best": "c_index"}, "evaluation": evaluation}
    with Processes.started(tmp_path / "network") as sites:
        sites.prepare(tmp_path, table, "", methods=OWN, **changes)
        sites.approve()
        deployed = sites.run().results
    simulated = train(sites.study)
    for site in SITES:
        real, same = (rows(run.metrics, site=site, metric="c_index")["value"] for run in (deployed, simulated))
        assert real.tolist() == same.tolist() and real.notna().all()
    for method in OWN:
        assert [path.parent.name for path in (deployed.folder / "models/main" / method).rglob("model.json")] == [method]
        homes = (
            next(sites.kits["south"].glob(f"studies/*/models/main/{method}")),
            simulated.folder / f"models/main/{method}/south",
        )
        kept, same, shared = (
            fedstudy.load_model(home).predict(tmp_path / "south.csv") for home in (*homes, homes[1].parent)
        )
        assert kept.equals(same) and not kept.equals(shared)


@pytest.mark.slow
def test_thresholds_balancing_selection_and_sites_that_are_left_out(tmp_path):
    methods, evaluation = (
        {"fedavg": {}} | OWN,
        {"repeats": 2, "validation": 0.2, "threshold": "youden", "final_fit": True},
    )
    select = {"method": "fedper", "over": [{"model.hidden": [4]}, {"model.hidden": [5, 3]}]}
    table = patients({"north": 200, "south": 160, "west": 150})
    changes = {"evaluation": evaluation, "training": {"patience": 2, "balance": {}}, "select": select}
    sites = Hospitals(tmp_path, table, methods=methods, **changes).approve()
    simulated = fedstudy.run(sites.study, tmp_path / "out")
    assert_same_numbers(simulated, sites.run())
    cuts = {method: rows(simulated.thresholds, method=method, repeat=0)["threshold"].nunique() for method in methods}
    assert cuts == {"fedavg": 1, "fedbn": 3, "fedper": 3, "ditto": 3}

    evaluation = {"repeats": 1, "leave_one_site_out": True}
    left_out = train(write_study(tmp_path / "left out", table, methods=methods, evaluation=evaluation))
    assert len({one(left_out.summary, method=name, site="west", metric="loss")["mean"] for name in methods}) == 1
