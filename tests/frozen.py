"""Studies on embeddings of generated images, by small networks with random weights."""

import numpy as np
import pandas as pd
import safetensors.torch
import timm
import torch
from images import scan_study, tile_study
from PIL import Image

from fedstudy.draft.demo.generated import PATCHES, tile

RESNET, VIT = "test_resnet.r160_in1k", "test_vit.r160_in1k"  # timm's own, of under a million weights
COLUMNS = {"marker": {"type": "number", "range": [-6, 6]}, "ward": {"type": "category", "levels": ["a", "b"]}}
_AS_TABLES = {"model": {"type": "logistic", "l2": "auto", "name": None, "weights": None}, "training": None}


def network_file(folder, name=RESNET, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    if not (path := folder / f"{name}.safetensors").exists():
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            safetensors.torch.save_file(timm.create_model(name).state_dict(), path)
    return path


def _frozen(write, folder, patients, network, changes):
    usual = _AS_TABLES | {"methods": {"exact": {}}, "evaluation": {"test": 0.25, "validation": None}}
    usual["preprocess"] = {"embedding": network if "/" in network else network_file(folder, network).name, "size": 32}
    for key, value in changes.items():
        usual[key] = (usual.get(key) or {}) | value if isinstance(value, dict) and key != "methods" else value
    return write(folder, patients, **usual)


def frozen_tiles(folder, patients=24, network=RESNET, **changes):
    return _frozen(tile_study, folder, patients, network, changes)


def frozen_scans(folder, patients=16, network=RESNET, **changes):
    return _frozen(scan_study, folder, patients, network, changes)


def write_mixed(folder, patients, seed=0):
    """Writes tiles and a manifest. The outcomes rest equally on the patch's colour and on a column that is apart."""
    rng, names = np.random.default_rng(seed), [f"P{at:04}.png" for at in range(patients)]
    folder.mkdir(parents=True, exist_ok=True)
    brown, marker = rng.integers(2, size=patients), rng.normal(size=patients)
    for name, own in zip(names, brown, strict=True):
        Image.fromarray(tile(list(PATCHES)[own], rng)[0]).save(folder / name, compress_level=0)
    score = 1.5 * (2 * brown - 1 + marker)
    table = {
        "path": names,
        "marker": marker.clip(-6, 6).round(3),
        "ward": rng.choice(["a", "b"], patients),
        "ill": np.where(score + rng.logistic(size=patients) > 0, "yes", "no"),
        "amount": (score + rng.normal(size=patients)).round(3),
        "days": (100 * rng.exponential(np.exp(-score / 2))).round() + 1,
        "died": rng.choice(["no", "yes"], patients, p=[0.2, 0.8]),
    }
    table["grade"] = np.array(["low", "middle", "high"])[np.digitize(table["amount"], [-1, 1])]
    table["visits"] = rng.poisson(np.exp(score / 3))
    pd.DataFrame(table).to_csv(folder / "manifest.csv", index=False)
    return folder / "manifest.csv"


def mixed_study(folder, patients=120, **changes):
    if patients and not (folder / "mixed").exists():
        write_mixed(folder / "mixed", patients)
    data = {"label": "ill", "classes": ["no", "yes"], "columns": COLUMNS} | changes.pop("data", {})
    source, evaluation = {"path": "mixed/manifest.csv", "patient_pattern": None}, {"metric": None}
    usual = {"source": source, "simulate": {"holdout": None}, "evaluation": evaluation | changes.pop("evaluation", {})}
    return frozen_tiles(folder, 0, data=data, **usual | changes)


def mixed_network(folder, patients=120, model=(), preprocess=(), **changes):
    """The same data for a network that is fine-tuned."""
    network = {"type": "cnn", "l2": None, "name": RESNET, "weights": network_file(folder).name} | dict(model)
    usual = {"methods": {"fedavg": {}}, "training": {}, "preprocess": {"embedding": None} | dict(preprocess)}
    return mixed_study(folder, patients, model=network, **usual | changes)


def by_predictors(method="exact", **more):
    return {name: {"type": method, "preprocess": {"predictors": name}, **more} for name in ("image", "columns", "both")}
