"""Telling sites apart by their images."""

import json
import re

import numpy as np
import pytest
from consortium import Consortium
from images import scan_study, tile_study
from scipy.stats import binomtest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from studies import one, rows, write_study

import fedstudy
from fedstudy.draft.demo.generated import write_tiles
from fedstudy.evaluation.site_signal import telling_apart
from fedstudy.evaluation.site_signal.telling_apart import SIGNAL_TASKS, DescribeLook, Recognised, SumScatter
from fedstudy.federation.failure import SiteError
from fedstudy.federation.limits import Limits
from fedstudy.hospital.consent.releases import releases
from fedstudy.hospital.consent.review import review
from fedstudy.hospital.handler import Handler
from fedstudy.results.analysis import Analysis
from fedstudy.results.site_signal_table import SITE_SIGNAL, wilson_interval
from fedstudy.results.sites_told_apart import sites_told_apart
from fedstudy.runner.planning.deployment import Deployment
from fedstudy.runner.planning.plan import plan
from fedstudy.study.duties import duties
from fedstudy.study.loading.load import load_study
from fedstudy.study.study_upgrades import as_read_by
from fedstudy.testing.eavesdropper import Eavesdropper, numbers

NO_MODEL = {"methods": {"majority": {}}, "privacy": None, "evaluation": {"test": 0.2, "validation": 0}}


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signal") / "tiles"
    write_tiles(folder, 240, 1)
    return folder


def study_of(folder, tiles, **simulate):
    changes = {"source": {"path": str(tiles)}, "simulate": {"holdout": None} | simulate}
    return tile_study(folder, 0, **NO_MODEL, **changes)


def table_of(sites):
    found = sites_told_apart(sites.summary, sites.federation)
    return SITE_SIGNAL.make([Analysis(sites.summary, {}, site_signal=found)])


@pytest.mark.slow
def test_sites_dealt_at_random_give_chance_and_sites_with_their_own_scanners_are_known(tmp_path, tiles):
    alike, unlike = [], []
    for seed in range(8):
        alike.append(one(table_of(Consortium(study_of(tmp_path, tiles), seed=seed)), site="mean"))
        shifted = Consortium(study_of(tmp_path, tiles, histogram_shift=[0, 5, 8]), seed=seed)
        unlike.append(one(table_of(shifted), site="mean"))
    assert np.mean([row["share"] for row in alike]) == pytest.approx(1 / 3, abs=0.04)
    assert sum(row["low"] <= row["chance"] <= row["high"] for row in alike) >= 7
    assert np.mean([row["share"] for row in unlike]) > 0.95 and min(row["low"] for row in unlike) > 0.6


@pytest.mark.slow
def test_the_classifier_is_scikit_learns_on_the_other_half_of_the_patients(tmp_path, tiles, monkeypatch):
    monkeypatch.setattr(telling_apart, "_SHRINKAGE", 0)
    monkeypatch.setattr(telling_apart, "_LEAST_SD", 0)
    monkeypatch.setattr(telling_apart, "_DIGITS", 12)
    sites = Consortium(study_of(tmp_path, tiles, split="label-skew", ks=0.3))
    found = sites_told_apart(sites.summary, sites.federation)["majority"]
    halves = {name: telling_apart._halves(site, "majority") for name, site in sites.sites.items()}
    assert len(np.unique(np.vstack([np.vstack(own) for own in halves.values()]), axis=0)) == 240
    fitted = np.vstack([own[0] for own in halves.values()]), np.repeat(list(halves), 40)
    model = LinearDiscriminantAnalysis(priors=np.ones(3) / 3, tol=1e-9).fit(*fitted)
    assert found == {name: ((model.predict(own[1]) == name).sum(), 40) for name, own in halves.items()}


def test_the_interval_of_the_mean_covers_it(tmp_path):
    rng, truth, tested, covered = np.random.default_rng(0), [0.95, 0.6, 0.3], [10, 40, 200], 0
    analysis = Analysis(Consortium(write_study(tmp_path)).summary, {})
    for _ in range(100):
        counts = zip("abc", rng.binomial(tested, truth).tolist(), tested, strict=True)
        analysis.site_signal = {"arm": {site: Recognised(right, of) for site, right, of in counts}}
        *_, low, high, chance, patients = list(SITE_SIGNAL.rows(analysis))[-1]
        covered += low <= np.mean(truth) <= high
    assert 91 <= covered < 100 and (chance, patients) == (1 / 3, 250)


@pytest.mark.slow
def test_scans_with_their_own_contrast_are_known(tmp_path):
    simulate = {"holdout": None, "histogram_shift": [0, 10]}
    study = scan_study(tmp_path, 40, simulate=simulate, preprocess={"spacing": 4}, **NO_MODEL)
    assert one(table_of(Consortium(study)), site="mean")["low"] > 0.5


def test_it_is_left_out_of_tables_of_private_studies_and_of_studies_as_0_1_0_read_them(tmp_path):
    def asked(study):
        return set(SIGNAL_TASKS) & {kind for own in duties(study.variants[0], 3, True, True).values() for kind in own}

    pictures, private = tile_study(tmp_path, 2), {"privacy.dp": {}, "model.freeze": 4}
    assert asked(load_study(pictures)) == set(SIGNAL_TASKS)
    assert not asked(as_read_by("0.1.0", load_study(pictures)))
    assert not asked(load_study(pictures, {"evaluation.tell_sites_apart": False}))
    assert not asked(load_study(pictures, private)) and not asked(load_study(write_study(tmp_path / "table")))
    for study, changes, said in ((pictures, private, "cannot cover"), (tmp_path / "table/study.toml", {}, "has none")):
        with pytest.raises(fedstudy.StudyError, match=said):
            load_study(study, changes | {"evaluation.tell_sites_apart": True})


class Kits:
    def __init__(self, folder, study, sites):
        self.handlers, self.texts = {}, {}
        for site, source in sites.items():
            (kit := folder / "kits" / site).mkdir(parents=True)
            (kit / "source.toml").write_text("".join(f"{key} = {json.dumps(own)}\n" for key, own in source.items()))
            found = review(kit, site, study, [], kit / "source.toml", None, False)
            found.draft.give(kit)
            self.handlers[site], self.texts[site] = Handler(kit), found

    def exchange(self, requests):
        return ((site, self.handlers[site].handle(request)) for site, request in requests.items())


@pytest.mark.slow
def test_real_sites_give_the_simulations_result_and_a_small_one_gives_nothing(tmp_path):
    sites = {}
    for seed, (site, patients) in enumerate({"north": 70, "south": 40, "west": 30, "tiny": 18}.items()):
        write_tiles(tmp_path / site, patients, 2, seed)
        sites[site] = {"path": str(tmp_path / site), "patient_pattern": r"^P\d+", "salt": f"the salt of {site}"}
    study = tile_study(tmp_path, 0, source=None, simulate=None, sites=sites, **NO_MODEL)
    kits = Kits(tmp_path, study, sites)
    hub, simulated = Eavesdropper(Deployment(load_study(study), kits), tmp_path / "out"), Consortium(study)
    expected = table_of(simulated)
    assert expected["site"].tolist() == ["north", "south", "west", "mean"]
    assert expected["patients"].tolist() == [35, 20, 15, 70]
    np.testing.assert_allclose(hub.results.site_signal["share"], expected["share"])

    heard = [own for own in hub.heard if isinstance(own.task, SIGNAL_TASKS)]
    assert [own.site for own in heard if isinstance(own.task, SumScatter)] == ["total"]
    assert [own.body for own in heard if own.site == "tiny"] == [{"patients": 0, "means": None}]
    patients = np.hstack([telling_apart._halves(simulated.sites[site], "majority") for site in ("north", "south")])
    assert not np.isin(patients, numbers([own.body for own in heard])).any()
    listed = releases(kits.texts["north"], load_study(study).variants[0])["What will leave this site"]
    assert sum("to tell the sites apart" in line or "told from other sites" in line for line in listed) == 3


@pytest.mark.slow
def test_between_two_sites_products_leave_only_if_each_has_three_patients_to_a_figure(tmp_path):
    study = load_study(tile_study(tmp_path, 50, 1, simulate={"sites": 2, "holdout": None}, **NO_MODEL))
    planned = plan(study)
    federation = planned.simulations[0].open(planned.summaries[0].variant, tmp_path, policy=Limits(10, 5))[0]
    sites = ["site1", "site2"]
    for site in federation.wires.values():
        site.__self__.rehearses = False
    assert {look.patients for look in federation.ask(dict.fromkeys(sites, DescribeLook(arm="majority"))).values()} == {
        12
    }
    with pytest.raises(SiteError):
        federation.total(dict.fromkeys(sites, SumScatter(arm="majority", products=True)))
    asked = telling_apart.recognised(federation, sites, "majority", planned.summaries[0].masks)
    assert [own.tested for own in asked.values()] == [12, 12]


@pytest.mark.slow
def test_the_report_warns_on_its_first_screen_where_look_and_outcome_both_differ(tmp_path, tiles):
    def text(name, **simulate):
        results = fedstudy.run(study_of(tmp_path / name, tiles, **simulate), tmp_path / name / "out")
        assert len(rows(results.site_signal, method="majority")) == 4
        page = (results.folder / "report.html").read_text(encoding="utf-8")
        return " ".join(re.sub(r"<[^>]+>", " ", page).split()).partition("Telling the hospitals apart")

    top, _, section = text("unlike", histogram_shift=[0, 5, 8], split="label-skew", ks=0.4)
    assert "learn the hospital instead of the disease" in top and "The outcome differs by hospital too" in top
    assert "told from its images? Yes." in section and "chance is 33%" in section
    top, _, section = text("alike")
    assert "instead of the disease" not in top and "told from its images? Not by this test." in section


@pytest.mark.parametrize("right", [0, 1, 7, 23])
def test_a_sites_interval_is_wilsons(right):
    assert wilson_interval(right, 23) == pytest.approx(tuple(binomtest(right, 23).proportion_ci(method="wilson")))
