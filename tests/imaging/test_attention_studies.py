"""Whole studies in which a record's embeddings are pooled, by their mean or by attention."""

import json

import pandas as pd
import pytest
import tomlkit
from frozen import frozen_tiles
from hospitals import Hospitals
from images import command
from slides import SECRET, TILING, write_bags, write_slides
from studies import one, rows, train

import fedstudy
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.models.attention.attention_model import Attention
from fedstudy.problems import StudyError
from fedstudy.runner.planning.deployment import Deployment
from fedstudy.runner.planning.plan import plan_deployed
from fedstudy.runner.variant_run import run_plan
from fedstudy.study.catalogue import METHODS
from fedstudy.study.pinning import pinned
from fedstudy.testing.sample_study import patients

ATTENTION = {"type": "attention", "l2": None, "units": 32, "attention_units": 16}
TRAINING = {"rounds": 10, "local_epochs": 2, "batch_size": 8, "learning_rate": 0.01}
MEAN = {"type": "exact", "model": {"type": "logistic", "l2": "auto"}}
MARKER = {"marker": {"type": "number", "range": [-6, 6]}}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_bags(tmp_path_factory.mktemp("bags"), 120)


def bag_study(folder, manifest, data=(), **changes):
    usual = {
        "data": {"label": "ill", "classes": ["no", "yes"], "patient": "id", "pool": "patient"} | dict(data),
        "source": {"path": str(manifest), "patient_pattern": None},
        "simulate": {"sites": 3, "holdout": 40},
        "model": ATTENTION,
        "training": TRAINING,
        "methods": {"fedavg": {}},
        "evaluation": {"test": 0, "metric": None},
    }
    return frozen_tiles(folder, 0, **usual | changes)


def at_holdout(results, method, metric="auroc"):
    return one(results.summary, method=method, site="holdout", metric=metric)["mean"]


@pytest.mark.parametrize("changes", [{"data": {"pool": None}}, {"preprocess": {"embedding": None}}])
def test_attention_needs_bags_of_embeddings(tmp_path, changes):
    (tmp_path / "test_resnet.r160_in1k.safetensors").touch()
    with pytest.raises(StudyError, match="attention weighs the embeddings"):
        fedstudy.load_study(bag_study(tmp_path, tmp_path / "manifest.csv", **changes))


@pytest.mark.slow
def test_attention_beats_the_mean_and_its_saved_model_points_at_the_telling_tile(tmp_path, manifest):
    study = bag_study(tmp_path, manifest, methods={"fedavg": {}, "mean": MEAN}, explain={"methods": ["gradcam"]})
    results = fedstudy.run(study, tmp_path / "out", predictions=tmp_path / "held")
    assert at_holdout(results, "fedavg") > max(0.97, at_holdout(results, "mean"))
    page = (results.folder / "report.html").read_text(encoding="utf-8")
    for words in ("gated attention of 16 units", "by the mean of their embeddings", "Which images mattered", "1 of 12"):
        assert words in page
    held = pd.read_csv(next((tmp_path / "held").rglob("holdout.csv")))
    for arm, measure in (("fedavg", "attention"), ("mean", "evidence")):
        own, model = held[held["method"] == arm].set_index("patient")["p_yes"], results.folder / "models/main" / arm
        risks = fedstudy.load_model(model).predict(manifest).set_index("id")["p_yes"]
        assert len(own) == 40 and risks[own.index].tolist() == pytest.approx(own.tolist(), abs=1e-5)
        table = pd.read_csv(manifest).assign(path=lambda table: [manifest.with_name(name) for name in table["path"]])
        table[table["id"].isin(own.nlargest(3).index)].to_csv(tmp_path / "cases.csv", index=False)
        command("explain", model, tmp_path / "cases.csv", "--out", tmp_path / arm)
        weights = pd.read_csv(tmp_path / arm / "images.csv").groupby("id")
        assert weights["image"].first().str.endswith("_0.png").all() and weights.size().tolist() == [12] * 3
        assert weights[measure].sum().tolist() == pytest.approx([float(measure == "attention")] * 3, abs=1e-5)


@pytest.mark.slow
def test_every_method_trains_it(tmp_path, manifest):
    sgd = {"training": {"optimizer": "sgd", "learning_rate": 0.2}}
    own = {"scaffold": sgd, "fedopt": {"server_rate": 0.02}, "ensemble": {"epochs": 1, "freeze": 2}}
    arms = {name: own.get(name, {}) for name, kind in METHODS.items() if issubclass(Attention, kind.needs)}
    arms = {name: arm for name, arm in arms.items() if name not in ("majority", "given")}
    results = train(
        bag_study(
            tmp_path,
            manifest,
            methods=arms,
            evaluation={"test": 0, "validation": 0.15},
            training=TRAINING,
        )
    )
    assert {"local", "pooled", "transfer", "fedprox", "ditto"} < set(arms)
    assert min(at_holdout(results, name) for name in arms) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "metric", "least"),
    [
        ({"outcome": "survival", "label": "died", "time": "days"}, "c_index", 0.68),
        ({"outcome": "number", "label": "amount", "classes": None}, "r2", 0.4),
        ({"outcome": "count", "label": "visits", "classes": None}, "calibration_slope", 0.5),
    ],
)
def test_it_learns_every_outcome_beside_columns(tmp_path, manifest, data, metric, least):
    horizons = {"horizons": [100]} if "time" in data else {}
    changes = {
        "evaluation": {"test": 0, "metric": None} | horizons,
        "preprocess": {"predictors": "both"},
    }
    results = train(bag_study(tmp_path, manifest, data | {"columns": MARKER}, **changes))
    assert at_holdout(results, "fedavg", metric) > least
    model = fedstudy.load_model(results.folder / "models/main/fedavg")
    predicted = model.predict(manifest).set_index("id").select_dtypes("number").iloc[:, 0].to_numpy()
    assert predicted[1::2].mean() > predicted[::2].mean()


@pytest.mark.slow
def test_it_learns_under_differential_privacy(tmp_path):
    manifest = write_bags(tmp_path / "bags", 120, each=3, telling=2)
    changes = {"privacy": {"dp": {"epsilon": 30.0, "delta": 1e-3}}, "simulate": {"sites": 1, "holdout": 40}}
    results = train(bag_study(tmp_path, manifest, **changes, training=TRAINING | {"batch_size": 20, "rounds": 30}))
    assert at_holdout(results, "fedavg") > 0.8 and results.privacy["epsilon"].max() <= 30


@pytest.mark.slow
def test_real_hospitals_tile_their_own_slides_and_get_a_simulations_numbers(tmp_path):
    names, sites = ("north", "south", "west"), {}
    for name in names:
        write_slides(tmp_path / name, 28, seed=names.index(name))
        sites[name] = {"path": name, "salt": f"the salt of {name}", "patient_pattern": "^P[0-9]+"}
        (tmp_path / f"{name}.toml").write_text(tomlkit.dumps(sites[name]), encoding="utf-8")
    study = frozen_tiles(
        tmp_path,
        0,
        data={"classes": ["pink", "brown"], "slides": TILING, "pool": "patient"},
        source={"path": None, "patient_pattern": None},
        simulate=None,
        sites=sites,
        privacy=None,
        model=ATTENTION,
        training=TRAINING | {"rounds": 3},
        methods={"local": {}, "fedavg": {}, "mean": MEAN},
        evaluation={"test": 0.5, "metric": None},
    )
    hospitals = Hospitals(tmp_path / "hospitals", patients(dict.fromkeys(names, 1)), "allow_wide_fits = true")
    hospitals.study, hospitals.folder, replies = study, tmp_path, []
    hospitals.listen = lambda site, request, reply: replies.append(reply)
    said = " ".join(point for points in disclosure(hospitals.review("north")).values() for point in points)
    assert "28 records of 28 patients" in said and "168 tiles in all" in said and "never opened" in said
    run_plan(plan_deployed(Deployment(pinned(fedstudy.load_study(study)), hospitals.approve())), tmp_path / "real")
    real, simulated = fedstudy.load_results(tmp_path / "real"), train(study)
    for arm in ("local", "fedavg", "mean"):
        own, same = (rows(results.metrics, method=arm, site="north", metric="loss") for results in (real, simulated))
        assert own["value"].item() == pytest.approx(same["value"].item(), rel=1e-4)
    assert one(real.summary, method="fedavg", site="mean", metric="auroc")["mean"] > 0.95
    assert not any(
        secret in reply for reply in replies for secret in (SECRET.encode(), b"P001_0", b"_0.svs", b"\x89PNG\r\n")
    )
    drawn = [json.loads(path.read_bytes())["tiles"] for path in hospitals.kits["north"].rglob("gallery.json")]
    assert {"Slide", "1 of 6"} < {tile["column"] for tiles in drawn for tile in tiles if tile["topic"] == "telling"}
