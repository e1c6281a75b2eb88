"""Columns that join the head of a network that is fine-tuned."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from consortium import Consortium
from frozen import mixed_network
from images import command
from PIL import Image
from studies import one
from torch.nn import functional

import fedstudy
from fedstudy.export.onnx_models import write_onnx
from fedstudy.models.imaging.cnn import Cnn
from fedstudy.models.imaging.image_network import COLUMNS
from fedstudy.problems import StudyError
from fedstudy.study.loading.load import load_study

BOTH = {"predictors": "both"}


@pytest.mark.parametrize("head", [[], [5]])
def test_the_head_is_one_on_the_embedding_joined_with_the_columns(head):
    rng, network = np.random.default_rng(0), Cnn(name="test_resnet", weights="random", head=head)
    weights = network.start(32, 3, rng) | {COLUMNS: rng.normal(size=([*head, 3][0], 2)).astype(np.float32)}
    module, images, columns = network.module(weights).eval(), torch.randn(4, 3, 32, 32), torch.randn(4, 2)
    own, first, embedding = module.state_dict(), "head.dense0" if head else "head.out", module.embed(images)
    joined = torch.hstack([embedding, columns * embedding.shape[1] ** 0.5])
    expected = functional.linear(joined, torch.hstack([own[f"{first}.weight"], own[COLUMNS]]), own[f"{first}.bias"])
    if head:
        expected = functional.linear(expected.relu(), own["head.out.weight"], own["head.out.bias"])
    torch.testing.assert_close(module(images, columns), expected, atol=1e-4, rtol=1e-4)


def test_a_network_gives_its_columns_no_importance(tmp_path):
    with pytest.raises(StudyError, match=r'explain.methods: "shap" is not for'):
        load_study(mixed_network(tmp_path, 0, preprocess=BOTH, explain={"methods": ["shap"]}))


@pytest.mark.slow
def test_together_they_beat_either_and_the_saved_model_predicts_explains_and_exports(tmp_path):
    methods = {name: {"type": "fedavg", "preprocess": {"predictors": name}} for name in ("image", "both")}
    methods["columns"] = {"type": "exact", "model": {"type": "logistic"}, "preprocess": {"predictors": "columns"}}
    changes = {
        "training": {"rounds": 4, "learning_rate": 0.002},
        "explain": {"methods": ["gradcam", "lime"], "samples": 50},
    }
    study = mixed_network(
        tmp_path, 600, model={"head": [8]}, methods=methods, evaluation={"test": 0.4}, privacy=None, **changes
    )
    results = fedstudy.run(study, tmp_path / "out", predictions=tmp_path / "held")
    auroc = {arm: one(results.summary, method=arm, site="mean", metric="auroc")["mean"] for arm in methods}
    assert auroc["both"] > max(auroc["image"], auroc["columns"]) + 0.04, auroc

    folder, table = results.folder / "models/main/both", pd.read_csv(tmp_path / "mixed/manifest.csv").head(12)
    table.loc[1, "marker"], table.loc[2, "marker"] = np.nan, 99
    table.to_csv(manifest := tmp_path / "mixed/new.csv", index=False)
    with pytest.warns(UserWarning, match="No risk for"):
        found = (saved := fedstudy.load_model(folder)).predict(manifest)
    assert (
        found["filled"][1].startswith("marker = ")
        and found["p_yes"].isna().tolist() == [False, False, True] + [False] * 9
    )
    held = pd.concat(map(pd.read_csv, (tmp_path / "held").rglob("*.csv"))).query("method == 'both'")
    tested = found.drop([1, 2]).merge(held, left_on="id", right_on="image")
    assert len(tested) and np.allclose(tested["p_yes_x"], tested["p_yes_y"], atol=1e-5)

    write_onnx(saved, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    pictures = [Image.open(tmp_path / "mixed" / name).resize((32, 32), Image.BICUBIC) for name in table["path"]]
    feed = {"pixels": np.stack(pictures), "marker": table["marker"].to_numpy(), "ward": table["ward"].to_numpy(object)}
    np.testing.assert_allclose(session.run(["p_yes"], feed)[0], found["p_yes"], atol=1e-5)
    assert set(json.loads(session.get_modelmeta().custom_metadata_map["inputs"])) == set(feed)

    # Behind a hidden layer, what counts in an image depends on the columns beside it.
    maps = []
    for marker in (-3, 3):
        table.head(1).assign(marker=marker).to_csv(manifest, index=False)
        command("explain", folder, manifest, "--out", out := tmp_path / f"at {marker}", "--method", "hirescam")
        maps += [np.abs(np.load(path)) for path in out.rglob("*.npy")]
    assert len(maps) == 2 and all(own.any() for own in maps) and not np.allclose(*maps)


@pytest.mark.slow
@pytest.mark.parametrize("model", [{"freeze": 4}, {"adapters": 2}])
def test_they_train_under_differential_privacy(tmp_path, model):
    study = mixed_network(tmp_path, 30, model=model, preprocess=BOTH, privacy={"dp": {"epsilon": 8}})
    assert Consortium(study).weights("fedavg")[COLUMNS].all()
