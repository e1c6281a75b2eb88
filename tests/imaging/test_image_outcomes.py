"""Networks for pictures and scans learn a time and a number. The generated finding decides both."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from consortium import Consortium
from images import saved, scan_study, tile_study, volume
from private import DP
from studies import one, train

import fedstudy
from fedstudy.draft.demo.generated import write_tiles
from fedstudy.methods.method import first_weights
from fedstudy.methods.network.site_training import SiteTraining
from fedstudy.models.losses.periods import RISES
from fedstudy.models.neural.network import Start

KEYS = {
    "survival": {"outcome": "survival", "label": "died", "classes": [0, 1], "time": "months", "censor_at": 60},
    "number": {"outcome": "number", "label": "size", "classes": None, "range": [0, 100]},
}
# Two groups, of which one has 20 times the hazard, cannot be ranked better than about 0.72.
ENOUGH = {"survival": ("c_index", 0.62), "number": ("r2", 0.5)}


def with_outcomes(table, worse, path):
    rng = np.random.default_rng(0)
    months = rng.exponential(np.where(worse, 2, 40)).round(2)
    table.assign(died=1, months=months, size=(30 + 30 * worse + rng.normal(0, 3, len(table))).round(1)).to_csv(
        path, index=False
    )


def pictures(folder, kind, patients, **changes):
    files = list(write_tiles(folder / "tiles", patients, 1))
    table = pd.DataFrame({"image": [path.relative_to(folder).as_posix() for path in files]})
    with_outcomes(table, table["image"].str.contains("brown").to_numpy(), folder / "manifest.csv")
    source = {"path": "manifest.csv", "patient_pattern": None}
    usual = {"data": KEYS[kind], "source": source, "evaluation": {"metric": None, "validation": 0.1}}
    return tile_study(folder, 0, **usual | changes)


def captions(results):
    (index,) = results.folder.glob("pictures/*/*/fedavg*/gallery.json")
    return pd.DataFrame(json.loads(index.read_text(encoding="utf-8"))["tiles"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KEYS)
def test_a_cnn_learns_it_and_shows_examples(tmp_path, kind):
    changes = {"training": {"rounds": 6, "local_epochs": 2}, "simulate": {"sites": 2, "holdout": 0.4}}
    study = pictures(tmp_path, kind, 160, explain={"methods": ["hirescam", "lime"], "samples": 50}, **changes)
    results, (metric, least) = fedstudy.run(study, tmp_path / "out"), ENOUGH[kind]
    assert one(results.summary, site="holdout", metric=metric)["mean"] > least
    tiles = captions(results)
    shown = tiles[tiles["topic"] == "hits"].groupby("row")["caption"].first()
    assert list(shown.index) == ["Highest", "Lowest", "Misses"]
    assert float(shown["Highest"].split()[-1]) > float(shown["Lowest"].split()[-1])
    assert shown.str.contains("predicted" if kind == "number" else r" at [\d.]+, relative hazard").all()
    explained = tiles[tiles["topic"] == "explanations"]
    assert set(explained["row"]) == ({"a low value", "a high value"} if kind == "number" else {"censored", "event"})
    assert {"HiResCAM", "LIME: kept"} < set(explained["column"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KEYS)
def test_a_3d_resnet_learns_it(tmp_path, kind):
    """Each phantom is 16 voxels across, and holds a large or a small bright ball."""
    rng, large, places = np.random.default_rng(0), np.arange(96) % 2 == 1, np.indices((16, 16, 16)).T
    (tmp_path / "phantoms").mkdir()
    for at, radius in enumerate(np.where(large, 5, 2)):
        ball = np.linalg.norm(places - rng.uniform(6, 9, 3), axis=-1) < radius
        saved(volume(rng.normal(100 + 100 * ball, 10).astype(np.int16)), tmp_path / f"phantoms/{at}.nii")
    table = pd.DataFrame({"patient": range(len(large)), "image": [f"{at}.nii" for at in range(len(large))]})
    with_outcomes(table, large, tmp_path / "phantoms/manifest.csv")
    changes = {"simulate": {"holdout": 32}, "evaluation": {"validation": 0}, "methods": {"pooled": {}}}
    training = {"rounds": 1, "local_epochs": 8, "batch_size": 16, "lr_decay": 0.8}
    study = scan_study(tmp_path, 0, data=KEYS[kind], preprocess={"spacing": 1}, training=training, **changes)
    metric, least = ENOUGH[kind]
    assert one(train(study).summary, site="holdout", metric=metric)["mean"] > least


@pytest.mark.slow
def test_a_pictures_clipped_gradient_includes_the_baselines(tmp_path):
    sites = Consortium(
        pictures(tmp_path, "survival", 12, model={"freeze": 4}, privacy={"dp": DP}, simulate={"sites": 1})
    )
    run = sites.run("fedavg")
    rows = SiteTraining(sites.sites["site1"], run.arm, run.trials, run.shared_preprocessing())
    trainer = run.arm.model.trainer(Start(first_weights(run.arm, run.schema, 0, run.trials), run.arm.training))
    learner, rng, expected = trainer._learners[0], np.random.default_rng(0), 0
    assert list(learner.trained)[-1] == RISES
    for row in range(3):
        loss = learner.losses(rows.inputs, np.ones((1, 2)), rng)(np.array([row])).sum()
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(learner.trained.values()))])
        expected = expected + gradient * min(1, 0.1 / gradient.norm())
    with trainer.private_steps(rows.inputs, np.ones((1, 2)), 0, 0, rng) as steps:
        found = steps.clipped_sum(np.arange(3), np.ones(3, dtype=int), 0.1)[0]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert np.abs(found[-11:]).max() > 1e-3
