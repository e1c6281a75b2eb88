"""Tries stain normalisation and augmentation on slides that were never seen, with a frozen network and a ridge.

    python benchmarks/stains.py MANIFEST [--folds 3] [--always SLIDE]... [--network NAME] [--size 112]

MANIFEST has the columns `path`, `label` and `slide`. The slides are dealt into folds as by unseen_groups.py. The tiles,
their copies and the network are fedstudy's. To save time, the network runs on batches in bfloat16, and the ridge is
scikit-learn's on all training slides, which `exact` equals.
"""

import argparse
import tempfile
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression

from fedstudy import load_study
from fedstudy.models.frozen.embedder import Embedder
from fedstudy.models.frozen.packed_network import kept_at
from fedstudy.preprocess.images.pixels import Pixels
from fedstudy.results.sites_told_apart import sites_told_apart
from fedstudy.testing.simulated_sites import SimulatedSites

SETTINGS = {
    "as they are": {},
    "macenko": {"normalise": "macenko"},
    "reinhard": {"normalise": "reinhard"},
    "a hed-light copy": {"copies": ["hed-light"]},
    "a hed-strong copy": {"copies": ["hed-strong"]},
    "both copies": {"copies": ["hed-light", "hed-strong"]},
}
PENALTIES = (10, 100)


def study_of(given):
    return {
        "name": "Stains",
        "data": {"kind": "image", "classes": sorted(set(pd.read_csv(given.manifest, dtype=str)["label"]))},
        "source": {"path": str(given.manifest.absolute())},
        "simulate": {"by": "slide"},
        "preprocess": {"size": given.size, "embedding": given.network},
        "model": {"type": "logistic", "l2": 10.0},
        "methods": {name: {"type": "local", "preprocess": own} for name, own in SETTINGS.items()},
    }


def embedded(images, settings, copy):
    embedder = Embedder(settings, kept_at(images[0].among.cache, settings.network.sha256))
    pixels, module, found = Pixels.to_embed(images, settings), deepcopy(embedder.module).bfloat16(), []
    for rows in np.array_split(np.arange(len(images)), len(images) // 16 + 1):
        views = (embedder.views(pixels.one(row), copy and copy.augmenting(images[row].entry.digest)) for row in rows)
        with torch.no_grad():
            found.append(module(torch.cat([view.inputs for view in views]).bfloat16()).float().cpu().numpy())
    return np.concatenate(found)


def right(features, copies, labels, out, l2):
    """Whether each tile that is left out gets its class. Features are scaled by the training tiles, without copies."""
    centre, spread = features[~out].mean(axis=0), features[~out].std(axis=0)
    trained = (np.vstack([own[~out] for own in (features, *copies)]) - centre) / spread
    model = LogisticRegression(C=1 / l2, max_iter=2_000).fit(trained, np.tile(labels[~out], 1 + len(copies)))
    return model.predict((features[out] - centre) / spread) == labels[out]


def main(given, work):
    sites = SimulatedSites(load_study(study_of(given)), work)
    records = {name: site.cohort.records for name, site in sites.sites.items()}
    images, labels = (np.concatenate([getattr(own, part) for own in records.values()]) for part in ("images", "labels"))
    slides, dealt = np.repeat(list(records), list(map(len, records.values()))), sorted(set(records) - set(given.always))
    known = {}
    print(f"| Setting | l2 | Accuracy of {np.isin(slides, dealt).sum():,} | {' | '.join(dealt)} |")
    for name, arm in sites.variant.arms.items():
        wanted = [(arm.preprocess.normalise, copy) for copy in (None, *arm.preprocess.each_copy)]
        known |= {key: embedded(images, arm.preprocess, key[1]) for key in wanted if key not in known}
        features, *copies = map(known.get, wanted)
        for l2 in PENALTIES:
            scored = np.full(len(labels), np.nan)
            for out in (np.isin(slides, dealt[fold :: given.folds]) for fold in range(given.folds)):
                scored[out] = right(features, copies, labels, out, l2)
            by_slide = " | ".join(f"{scored[slides == slide].mean():.3f}" for slide in dealt)
            print(f"| {name} | {l2} | {np.nanmean(scored):.3f} | {by_slide} |", flush=True)
    for name, found in sites_told_apart(sites.summary, sites.federation).items():
        share = np.mean([one.right / one.tested for one in found.values()])
        print(f"{name}: the slide is told for {share:.3f} of tiles, where chance is {1 / len(found):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--folds", type=int, default=3)
    parser.add_argument("--always", action="append", default=[], metavar="SLIDE")
    parser.add_argument("--network", default="vit_small_patch14_dinov2.lvd142m")
    parser.add_argument("--size", type=int, default=112)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
