"""Real sites take only the approved network, give a simulation's numbers, and release no feature of one patient."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tomlkit
from frozen import by_predictors, mixed_study, network_file, write_mixed
from hospitals import Hospitals, assert_same_numbers
from studies import train

from fedstudy import RunError, load_model, load_study
from fedstudy.arrays import stack
from fedstudy.consortium.sending_back import send_back
from fedstudy.data.imaging.cache import usual_folder
from fedstudy.data.records import Rows
from fedstudy.federation.failure import SiteError
from fedstudy.federation.limits import Rules
from fedstudy.hospital.consent.approval import withdraw
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.hospital.handler import Handler
from fedstudy.models.frozen import embedding_tasks
from fedstudy.models.frozen.packed_network import kept_at
from fedstudy.preprocess.images.feature_steps import CENTRE, USED, FeatureMoments, ScreenFeatures, without_rare_values
from fedstudy.runner.planning.deployment import Deployment
from fedstudy.runner.planning.plan import plan_deployed
from fedstudy.runner.variant_run import run_plan
from fedstudy.study.pinning import pinned
from fedstudy.testing.eavesdropper import Eavesdropper, numbers

SITES = ("north", "south", "west")


class ImagingHospitals(Hospitals):
    def __init__(self, folder, patients, **changes):
        self.folder, self.told, self.listen = folder, [], lambda site, request, reply: None
        mixed_study(folder, patients)
        table, sites = pd.read_csv(folder / "mixed/manifest.csv"), {}
        for at, site in enumerate(SITES):
            table[at :: len(SITES)].to_csv(folder / f"mixed/{site}.csv", index=False)
            sites[site] = {"path": f"mixed/{site}.csv", "salt": f"the salt of {site}"}
            (folder / f"{site}.toml").write_text(tomlkit.dumps(sites[site]), encoding="utf-8")
            (folder / "kits" / site).mkdir(parents=True)
            (folder / "kits" / site / "policy.toml").write_text("allow_wide_fits = true", encoding="utf-8")
        self.study = mixed_study(folder, 0, source=None, simulate=None, sites=sites, privacy=None, **changes)
        self.kits = {site: folder / "kits" / site for site in SITES}
        self.handlers = {site: Handler(kit) for site, kit in self.kits.items()}

    @property
    def deployment(self):
        return Deployment(pinned(load_study(self.study)), self)


@pytest.mark.slow
def test_hospitals_are_sent_the_network_and_give_a_simulations_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(embedding_tasks, "_PIECE", 500_000)
    arms, evaluation = by_predictors(model={"l2": 5}) | {"local": {"model": {"l2": 5}}}, {"test": 0.4}
    hospitals = ImagingHospitals(tmp_path, 180, methods=arms, evaluation=evaluation)
    deployment = hospitals.approve().deployment
    pin = deployment.study.variants[0].arms["image"].preprocess.network
    text = " ".join(point for points in disclosure(hospitals.review("north")).values() for point in points)
    assert f"only if their digest is {pin.sha256}" in text and "Features: marker and ward" in text

    heard = Eavesdropper(deployment, tmp_path / "deployed")
    assert_same_numbers(train(hospitals.study), heard.results)
    assert send_back(deployment, tmp_path / "deployed", SITES) == {}
    manifest, folders = tmp_path / "mixed/north.csv", list(hospitals.kits["north"].glob("studies/*/**/model.json"))
    risks = {card.parent.name: load_model(card.parent).predict_proba(manifest) for card in folders}
    model = load_model(tmp_path / "deployed/models/main/both")
    assert set(risks) == set(arms) and np.array_equal(risks["both"], model.predict_proba(manifest))

    with model.reading(manifest, None) as reading:
        features = model.features(reading.parsed)[:, 2:]
    assert sum(len(numbers(one.body)) for one in heard.heard) > 10_000
    # Resampled metrics are so many float32 numbers that some equal a feature by chance.
    for one in (one for one in heard.heard if type(one.task).__name__ != "Score"):
        found = np.intersect1d(features[features > 1e-6].round(12), numbers(one.body).round(12))
        assert not len(found), (type(one.task).__name__, one.site, found)


@pytest.mark.slow
def test_a_site_without_the_file_approves_a_pinned_study_and_takes_no_other_network(tmp_path):
    hospitals = ImagingHospitals(tmp_path, 60)
    deployment = hospitals.deployment
    ((_, pin),) = deployment.study.document["networks"].items()
    with hospitals.study.open("a", encoding="utf-8") as file:
        file.write(tomlkit.dumps({"networks": deployment.study.document["networks"]}))
    network_file(tmp_path).unlink()
    hospitals.approve()

    network_file(tmp_path / "other", seed=1)
    (other,) = pinned(load_study(mixed_study(tmp_path / "other", 0))).document["networks"].values()
    true, crafted = (kept_at(usual_folder(), one["sha256"]) for one in (pin, other))
    true.unlink()
    shutil.copy(crafted, true)
    with pytest.raises(SiteError) as refusal:
        run_plan(plan_deployed(deployment), tmp_path / "deployed")
    true.unlink()
    assert refusal.value.code == "outside-study" and not list(tmp_path.glob("kits/*/cache/networks/*"))


@pytest.mark.slow
def test_the_embedding_of_a_class_of_one_is_in_no_sum(tmp_path):
    """If it were in the total of all and not in those by class, it would be their difference."""
    arms = {"bayes": {"type": "exact", "model": {"type": "naive_bayes", "kind": "gaussian"}}}
    changes = {"data": {"classes": ["no", "yes", "odd"]}, "evaluation": {"test": 0.0}}
    hospitals = ImagingHospitals(tmp_path, 60, methods=arms, **changes)
    table = pd.read_csv(manifest := tmp_path / "mixed/north.csv")
    table.assign(ill=["odd", *table["ill"][1:]]).to_csv(manifest, index=False)
    heard = Eavesdropper(hospitals.approve().deployment, tmp_path / "deployed").heard
    model = load_model(tmp_path / "deployed/models/main/bayes")
    with model.reading(tmp_path / "mixed/manifest.csv", None) as reading:
        others = model.features(reading.parsed)[1:, -96:].sum(axis=0)
    total = next(arrays["sum"][0] for one in heard if "squares" in (arrays := one.body.get("arrays", {})))
    assert (total != 0).sum() > 20 and np.allclose(total, others * (total != 0), rtol=1e-9)
    by_class = [own for one in heard for own in one.body.get("arrays", {}).values() if own.shape == (1, 3, 96)]
    # The first counts patients, and the others are sums.
    assert len(by_class) > 1 and not np.any([own[0, 2] for own in by_class])


def cached(kit):
    """The number of images whose embeddings a kit holds."""
    (path,) = kit.glob("cache/*/.embeddings")
    with closing(sqlite3.connect(path)) as cache:
        return len(cache.execute("SELECT image FROM embeddings").fetchall())


@pytest.mark.slow
def test_an_opt_out_erases_a_patients_embedding_and_the_last_withdrawal_the_rest(tmp_path):
    hospitals = ImagingHospitals(tmp_path, 60, data={"patient": "path"})
    kit, source = hospitals.kits["north"], tmp_path / "north.toml"
    (tmp_path / "opt-outs.txt").write_text("P9999.png\n")
    source.write_text(source.read_text() + 'exclude = "opt-outs.txt"\n')
    hospitals.approve().approve('name="Another"', sites=["north"])
    (kit / "policy.toml").unlink()
    with pytest.raises(RunError, match="allow_wide_fits"):
        run_plan(plan_deployed(hospitals.deployment), tmp_path / "deployed")
    assert cached(kit) == 20
    (tmp_path / "opt-outs.txt").write_text("P0003.png\n")
    hospitals.review("north")
    assert cached(kit) == 19
    withdraw(kit, "Another", [])
    assert cached(kit) == 19
    assert list(kit.glob("studies/*/runs/*/stores/*/*"))
    withdraw(kit, str(hospitals.study), [])
    assert not list(kit.glob("studies/*/runs/*/stores"))
    assert not list(kit.glob("cache/images-*")) and cached(hospitals.kits["south"]) == 20


@pytest.mark.slow
def test_one_patients_new_image_is_hidden_from_a_study_with_other_columns(tmp_path):
    """The two studies' sums of features would differ by just that patient's."""
    hospitals = ImagingHospitals(tmp_path, 90, data={"patient": "path"})
    plan_deployed(hospitals.approve().deployment)
    shutil.copy(write_mixed(tmp_path / "later", 1, seed=1).with_name("P0000.png"), tmp_path / "mixed")
    found = (hospitals.review(site, "data.columns={}").variants[0][1].held_back for site in ("north", "south"))
    assert list(found) == ["5 patients", ""]


def rows_of(features, labels=None):
    places = np.arange(len(features))
    return Rows(features, 0 * places if labels is None else labels, places // 2, 0 * places, 0 * places)


def fitted(sites, rules, screened=True):
    state = {}
    for step in (ScreenFeatures(2, rules, screened), FeatureMoments()):
        parts = stack([step.summarise(state, rows) for rows in sites])
        state = step.update(state, {name: part.sum(axis=0) for name, part in parts.items()})
    return state


def test_a_feature_that_few_patients_differ_in_is_never_summed():
    """Each patient has two images. Feature 1 is not 0 for four patients, and feature 2 for five, over both sites."""
    features = np.random.default_rng(0).random((2, 40, 3))
    features[:, 4:, 1], features[0, 4:, 2], features[1, 6:, 2] = 0, 0, 0
    sites, rules = list(map(rows_of, features)), Rules(min_count=5, min_rows=10)
    state = fitted(sites, rules)
    assert state[USED].tolist() == [True, False, True]
    np.testing.assert_allclose(state[CENTRE], features.mean(axis=(0, 1)) * [1, 0, 1])
    # A site that is sent the total could take its own patients from it.
    assert fitted(sites, rules.model_copy(update={"sent_back": True}))[USED].tolist() == [True, False, False]
    assert fitted([rows_of(features[0, :8])], rules, screened=False)[USED].all()
    np.testing.assert_array_equal(without_rare_values(sites[1], 2, 5, False).features, features[1] * [1, 0, 0])


def test_the_pool_keeps_the_features_that_its_sites_do():
    """Feature 1 differs in four patients of a large site, and in the only patient of another, who has no others."""
    features = np.random.default_rng(0).random((42, 2))
    features[8:40, 1], features[41] = 0, features[40]
    pool, rules = replace(rows_of(features), sites=np.arange(42) // 40), Rules(min_count=5)
    sites = [pool.take(pool.sites == place) for place in range(2)]
    assert fitted([pool], rules)[USED].tolist() == fitted(sites, rules)[USED].tolist() == [True, False]


def test_a_model_with_sums_by_class_needs_a_feature_to_vary_in_each():
    features, labels = np.random.default_rng(0).random((40, 2)), np.arange(40) // 20
    features[22:, 1] = 0
    rules = Rules(min_count=5, by_stratum=True)
    assert fitted([rows_of(features, labels)], rules)[USED].tolist() == [True, False]
    guarded = without_rare_values(rows_of(features, labels), 2, 5, True).features
    assert not guarded[20:, 1].any() and np.array_equal(guarded[:20], features[:20])
