"""With fewer records than inputs, gradients give a record from a part of it. By default, a site refuses that."""

import numpy as np
import pytest
from hospitals import Hospitals
from studies import train
from wide_tables import scaled, wide_study, wide_table

from fedstudy import RunError, api
from fedstudy.data.records import Rows
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.hospital.log import audit
from fedstudy.methods.gradients import gradient_tasks
from fedstudy.methods.gradients.concealment import records_an_input
from fedstudy.runner.planning.deployment import Deployment
from fedstudy.study.loading.load import load_study
from fedstudy.testing.eavesdropper import Eavesdropper

WIDE = "allow_wide_fits = true"


def overheard(hospitals, kind):
    hub = Eavesdropper(Deployment(load_study(hospitals.study), hospitals.approve()), hospitals.folder / "heard")
    return [one for one in hub.heard if type(one.task).__name__ == kind]


def error_of_guesses(vectors, records, known=40):
    """Completes every record from its first values, by the one row of the vectors' span that has them."""
    span = np.linalg.svd(vectors, full_matrices=False)[2][: len(records) - 1]
    guessed = np.linalg.lstsq(span[:, :known].T, records[:, :known].T)[0].T @ span[:, known:]
    return np.abs(guessed - records[:, known:]).max()


def assert_refused(hospitals, site, kind):
    with pytest.raises(RunError, match=f"Site {site} refused: .* allow_wide_fits = true"):
        hospitals.approve().run()
    assert not [one for one in audit.entries(hospitals.kits[site]) if one.task == kind and one.release]


def said(hospitals, heading):
    return " ".join(disclosure(hospitals.review("north"))[heading])


def by_sgd(data, method="fedavg", optimizer="sgd"):
    own = {"model": {"type": "mlp", "hidden": [32]}, "training": {"optimizer": optimizer, "rounds": 3}}
    return wide_study("logistic", {}, data) | own | {"methods": {method: {}}}


@pytest.mark.slow
@pytest.mark.parametrize("model", [{"l2": "auto"}, {"l1": "auto"}], ids=str)
def test_whoever_can_undo_the_disguise_has_the_records_so_any_one_site_stops_the_fit(tmp_path, monkeypatch, model):
    table, names, data = wide_table("logistic", patients=30, columns=50)
    hospitals, made = Hospitals(tmp_path, table, WIDE, **wide_study("logistic", model, data)), []
    disguise = gradient_tasks.secret_disguise
    monkeypatch.setattr(gradient_tasks, "secret_disguise", lambda *own: made.append(disguise(*own)) or made[-1])
    # A ridge's own steps show the span to a site. Under a lasso it takes the gradients, which the hub has.
    passes = overheard(hospitals, "SumLosses")
    seen = np.vstack([one.task.points if "l2" in model else one.body["arrays"]["gradients"] for one in passes])
    assert error_of_guesses(made[-1].turned_back(seen[:, 1:].T).T, scaled(table, names)) < 1e-6
    assert "work out the rest of a record" in said(hospitals, "Be aware")

    strict = Hospitals(tmp_path / "strict", table, WIDE, **wide_study("logistic", model, data))
    (strict.kits["north"] / "policy.toml").unlink()
    assert "stops exact before any gradient leaves" in said(strict, "What protects it")
    assert_refused(strict, "north", "SumLosses")
    assert len(train(strict.study).coefficients)


@pytest.mark.slow
def test_the_records_are_counted_without_the_largest_site(tmp_path):
    """There are 25 inputs and 75 patients. Dealt evenly, each site has 50 others. The smallest site refuses for all."""
    table, _, data = wide_table("logistic", patients=75, columns=25)
    changes = wide_study("logistic", {"l2": 5}, data)
    even = Hospitals(tmp_path / "even", table, **changes)
    assert overheard(even, "SumLosses") and "allow_wide_fits" not in repr(api.check(even.study))
    table.loc[table.index[table["hospital"] == "south"][:3], "hospital"] = "north"
    uneven = Hospitals(tmp_path / "uneven", table, WIDE, **changes)
    (uneven.kits["south"] / "policy.toml").unlink()
    assert_refused(uneven, "south", "SumLosses")
    assert "allow_wide_fits" in repr(api.check(uneven.study))


@pytest.mark.slow
def test_a_network_that_plain_sgd_trains_shows_the_hub_the_same_span(tmp_path):
    table, names, data = wide_table("logistic", patients=30, columns=50)
    rounds = overheard(Hospitals(tmp_path / "allowed", table, WIDE, **by_sgd(data)), "TrainRound")
    changes = [own[0] for one in rounds for own in one.body["arrays"].values() if own.ndim == 3 and 50 in own.shape]
    seen = np.vstack([own if own.shape[1] == 50 else own.T for own in changes])
    assert error_of_guesses(seen, scaled(table, names)) < 0.05
    assert_refused(Hospitals(tmp_path / "fedavg", table, **by_sgd(data)), "north", "TrainRound")
    assert overheard(Hospitals(tmp_path / "adam", table, **by_sgd(data, optimizer="adam")), "TrainRound")


@pytest.mark.slow
def test_so_does_a_model_that_is_handed_on(tmp_path):
    table, _, data = wide_table("logistic", patients=120, columns=50)
    with pytest.raises(RunError, match="allow_wide_fits = true"):
        Hospitals(tmp_path, table, **by_sgd(data, "incremental")).approve().run()


def test_a_patients_further_records_count_only_where_they_differ():
    rng, patients = np.random.default_rng(0), np.arange(10).repeat(20)
    features = rng.normal(size=(200, 40))

    def cover(copies=0):
        return records_an_input(Rows(features, 0 * patients, patients, 0 * patients, 0 * patients), copies)

    assert (cover(), cover(copies=1)) == (200 / 40, 100 / 40)
    features[:, :20] = rng.normal(size=(10, 20))[patients] + 0.05 * features[:, :20]
    assert cover() == 10 / 20
