"""What the passes of a regression that is fitted from gradients could give away, and what a site refuses."""

import numpy as np
import pytest
from eavesdropping import Handlers
from hospitals import Hospitals
from regressions import terms
from studies import train
from wide_tables import scaled, wide_study, wide_table

import fedstudy
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.methods.gradients import gradient_fits
from fedstudy.methods.gradients.gradient_tasks import SumLosses
from fedstudy.methods.passes import SumRows
from fedstudy.models.regression.wide import descent

pytestmark = pytest.mark.slow

WIDE = "allow_wide_fits = true"


@pytest.fixture
def sites():
    """The same bytes cross between processes, as the other reconstructions show."""
    return Handlers()


@pytest.fixture
def scene(scene, monkeypatch):
    """Sites allow wide fits, so that the other guards are tried. With the rules off, these would send products."""
    scene.policy = WIDE
    if not scene.guarded:
        monkeypatch.setattr(gradient_fits, "is_needed_across", lambda run, preprocessing: True)
    return scene


def gradients_of(hub):
    """Every gradient that the hub has, without the intercept's entry."""
    return np.vstack([one.body["arrays"]["gradients"][:, 1:] for one in hub.of("SumLosses")])


@pytest.mark.parametrize("model", [{"l2": "auto"}, {"l1": "auto"}], ids=str)
def test_the_rest_of_a_record_from_the_span_of_the_gradients(scene, model):
    table, names, data = wide_table("logistic", patients=30, columns=50)
    hub = scene.run(table, **wide_study("logistic", model, data))
    assert not hub.of("SumRows") and len(gradients_of(hub)) > 30
    # Someone who knows 40 of a patient's values finds the one row of the span that has them.
    span, record = np.linalg.svd(gradients_of(hub))[2][:29], scaled(table, names)[0]
    guessed = np.linalg.lstsq(span[:, :40].T, record[:40])[0] @ span[:, 40:]
    assert (np.abs(guessed - record[40:]).max() < 0.01) != scene.guarded


def test_a_level_that_is_rare_in_a_fold_is_not_summed_there(scene):
    table, _, data = wide_table("linear", patients=45, columns=20)
    # A fold that holds one of these five leaves four for its fit.
    table["stage"] = np.where(table.index < 5, "IV", "I")
    data["columns"]["stage"] = {"type": "category", "levels": ["I", "IV"]}
    hub = scene.run(table, **wide_study("linear", {"l1": "auto"}, data))
    # A lasso's columns are only shuffled, and a column that is left out of the folds' fits has no gradient in them.
    folds = hub.of("SumLosses")[0].body["arrays"]["gradients"][:, 1:]
    assert (~folds.any(axis=0)).sum() == scene.guarded
    assert np.isfinite(terms(hub.results).loc["stage=IV", "estimate"])


def test_the_outcomes_of_one_fold_from_its_difference_to_the_others(scene):
    table, names, data = wide_table("linear", patients=45, columns=20)
    hub = scene.run(table, **wide_study("linear", {"l1": "auto"}, data))
    # With plain weights, the folds' first gradients add up to four times the whole one, and so give each fold's.
    whole = np.abs(hub.of("SumLosses")[0].body["arrays"]["gradients"][:, 1:].sum(axis=0) / 4)
    exact = np.abs(scaled(table, names).T @ scaled(table, ["outcome"]))[:, 0]
    assert np.allclose(np.sort(whole), np.sort(exact), atol=1e-3) != scene.guarded


def test_real_sites_give_a_simulations_numbers_and_their_approval_lists_no_products(tmp_path):
    table, _, data = wide_table("logistic", patients=180, columns=251)
    changes = wide_study("logistic", {"l2": "auto"}, data, evaluation={"test": 0.3, "repeats": 2})
    hospitals = Hospitals(tmp_path, table, WIDE, **changes).approve()
    deployed, simulated = hospitals.run(), train(hospitals.study)
    assert terms(deployed)["estimate"].equals(terms(simulated)["estimate"])
    text = str(disclosure(hospitals.review("north")))
    assert "at most 500 times" in text and "could then work out the rest of a record" in text
    assert SumRows.leaves not in text


@pytest.mark.parametrize("columns", [40, 251])
def test_a_site_refuses_products_whatever_the_hub_decides(tmp_path, monkeypatch, columns):
    table, _, data = wide_table("logistic", columns=columns)
    hospitals = Hospitals(tmp_path, table, **wide_study("logistic", {"l2": 5}, data)).approve()
    monkeypatch.setattr(gradient_fits, "is_needed_across", lambda run, preprocessing: False)
    with pytest.raises(fedstudy.RunError, match="outside the study"):
        hospitals.run()


def test_a_site_refuses_a_pass_beyond_the_last_and_a_second_point_for_one_pass(tmp_path, monkeypatch):
    table, _, data = wide_table("logistic", columns=25)
    hospitals = Hospitals(tmp_path, table, WIDE, **wide_study("logistic", {"l2": 5}, data)).approve()
    for name, number, refusal in (
        ("late", descent.MOST_PASSES, "outside the study"),
        ("twice", 0, "from other weights"),
    ):
        monkeypatch.setattr(gradient_fits, "SumLosses", lambda n=number, **own: SumLosses(**own | {"number": n}))
        with pytest.raises(fedstudy.RunError, match=refusal):
            hospitals.run(out=name)


def test_a_run_that_stops_between_passes_resumes_at_restarted_sites(tmp_path):
    table, _, data = wide_table("logistic", columns=25)
    hospitals, heard = Hospitals(tmp_path, table, WIDE, **wide_study("logistic", {"l2": "auto"}, data)).approve(), []

    def listen(site, request, reply):
        heard.extend([site] * (b"SumLosses" in request))
        if len(heard) == 20:
            raise KeyboardInterrupt

    hospitals.listen = listen
    with pytest.raises(KeyboardInterrupt):
        hospitals.run()
    hospitals.listen = lambda *_: None
    hospitals.restart("south")
    assert terms(hospitals.run())["estimate"].equals(terms(train(hospitals.study))["estimate"])
