"""FedBN, FedPer and Ditto on pictures and scans."""

import numpy as np
import pytest
import torch
from consortium import Consortium
from frozen import VIT, mixed_study
from images import TINY, scan_study, tile_study
from PIL import Image
from scipy import ndimage
from studies import one

import fedstudy
from fedstudy.arrays import pick
from fedstudy.data.records import Part
from fedstudy.methods.method import first_weights
from fedstudy.preprocess.images.pixels import Pixels
from fedstudy.study.loading.load import load_study
from fedstudy.testing.eavesdropper import opened

pytestmark = pytest.mark.slow

RATE, ROUNDS, MU = 0.01, 2, 5.0
FULL_BATCH = {"optimizer": "sgd", "batch_size": 100, "learning_rate": RATE, "precision": "float32"}
SCANNERS = {"north": (1.0, 0), "south": (0.5, 60), "west": (1.4, -50)}  # each one's gain and offset


def descended(network, weights, pictures, labels, towards=None):
    """Two steps on all of a site's pictures."""
    module = network.module(weights).train()
    inputs = ((torch.tensor(pictures) / 255 - module.mean) / module.std).permute(0, 3, 1, 2).contiguous()
    optimiser = torch.optim.SGD(module.parameters(), RATE)
    for _ in range(2):
        for layer in (own for own in module.modules() if isinstance(own, torch.nn.BatchNorm2d)):
            layer.momentum = None  # a plain mean, as over the first ten batches
        logits = module.head(module.backbone.forward_features(inputs).mean((2, 3)))[:, 0]
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor(labels).float())
        for name, own in module.named_parameters() if towards else ():
            loss = loss + MU / 2 * (own - torch.tensor(towards[name])).square().sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return {name: own.numpy() for name, own in module.state_dict().items()}


def pictures_of(sites, site, arm):
    rows = sites.training_rows(site)
    return Pixels(rows.images, arm.preprocess).batch(slice(None)), rows.labels


@pytest.mark.parametrize("method", ["fedbn", "fedper", "ditto"])
def test_each_sites_network_is_that_of_a_plain_torch_loop(tmp_path, method):
    changes = {
        "methods": {method: {"mu": MU} if method == "ditto" else {}},
        "training": FULL_BATCH | {"rounds": ROUNDS, "local_epochs": 2},
        "simulate": {"sites": 2, "holdout": None, "histogram_shift": [0, 5]},
    }
    sites = Consortium(tile_study(tmp_path, 20, preprocess={"size": 64}, **changes))
    arm, names = sites.variant.arms[method], list(sites.sites)
    shared = start = pick(first_weights(arm, sites.variant.schema, 0, sites.trials), 0)
    norms = {name.removesuffix("running_mean") for name in start if name.endswith("running_mean")}
    kept = {
        "fedbn": [name for name in start if name.startswith(tuple(norms))],
        "fedper": ["head.out.weight", "head.out.bias"],
        "ditto": list(start),
    }[method]
    data, own = {site: pictures_of(sites, site, arm) for site in names}, dict.fromkeys(names, start)
    floats = [name for name in start if start[name].dtype == np.float32]
    for _ in range(ROUNDS):
        mine = {site: shared | {name: own[site][name] for name in kept} for site in names}
        towards = shared if method == "ditto" else None
        own = {site: descended(arm.model, mine[site], *data[site], towards) for site in names}
        sent = [descended(arm.model, shared, *data[site]) if towards else own[site] for site in names]
        sizes = [len(data[site][1]) for site in names]
        shared = shared | {
            name: np.average([each[name] for each in sent], 0, sizes).astype(np.float32) for name in floats
        }

    replies = []
    sites.tap(lambda _, request, reply: replies.append((opened(request)[0], opened(reply)[1])))
    found = sites.predictors(method)
    for site in names:
        for name in floats:
            expected = (own[site] if name in kept else shared)[name]
            np.testing.assert_allclose(found[site].weights[name][0], expected, atol=2e-4, rtol=2e-3, err_msg=name)
    assert max(np.abs(own["site1"][name] - own["site2"][name]).max() for name in set(kept) & set(floats)) > 2e-3
    assert np.abs(shared["head.out.weight"] - start["head.out.weight"]).max() > 2e-3
    arrays = {name for kind, reply in replies if kind == "TrainWithOwn" for name in reply["arrays"]}
    assert arrays == {*start, "share"} - set(kept if method != "ditto" else ())


@pytest.mark.parametrize("name", ["test_vit", "test_efficientnet_gn"])
def test_without_batchnorm_a_site_keeps_its_scales_shifts_and_its_pictures_statistics(tmp_path, name):
    simulate = {"sites": 2, "holdout": None, "histogram_shift": [0, 5]}
    sites = Consortium(tile_study(tmp_path, 12, model={"name": name}, methods={"fedbn": {}}, simulate=simulate))
    arm, found = sites.variant.arms["fedbn"], sites.predictors("fedbn")
    first, second = (pick(found[site].weights, 0) for site in sites.sites)
    layers = arm.model.module(first).named_modules()
    norms = [name for name, layer in layers if isinstance(layer, torch.nn.LayerNorm | torch.nn.GroupNorm)]
    own = {name for name in first if (first[name] != second[name]).any()}
    assert norms and own == {"mean", "std", *(f"{name}.{part}" for name in norms for part in ("weight", "bias"))}
    pictures = pictures_of(sites, "site2", arm)[0] / 255
    np.testing.assert_allclose(
        [second["mean"], second["std"]], [pictures.mean((0, 1, 2)), pictures.std((0, 1, 2))], 1e-5
    )


def test_scans_keep_only_the_batchnorm_of_stages_that_train(tmp_path):
    changes = {"methods": {"fedbn": {}}, "model": {"weights": "random", "freeze": -2}, "preprocess": {"spacing": 5}}
    found = Consortium(scan_study(tmp_path, 8, simulate={"holdout": None}, **changes)).predictors("fedbn")
    first, second = found["site1"].weights, found["site2"].weights
    own = {name for name in first if (first[name] != second[name]).any()}
    statistics = {name for name in first if name.endswith("running_mean")}
    assert own & statistics and statistics - own and all(first[name].ndim == 2 for name in own)
    assert {name.rpartition(".")[0] for name in own} <= {name.rpartition(".")[0] for name in statistics}


def test_fedbn_is_refused_where_every_stage_is_frozen(tmp_path):
    with pytest.raises(fedstudy.StudyError, match="no normalisation layer to train"):
        load_study(tile_study(tmp_path, 2, methods={"fedbn": {}}, model={"freeze": 4}))


def scanned(folder, seed):
    """Generates three hospitals' pictures, in which a case has a brighter lesion. Only the scanners differ."""
    rng, (y, x) = np.random.default_rng(seed), np.indices((32, 32))
    for site, (gain, offset) in SCANNERS.items():
        for number in range(120):
            home = folder / site / ("blue", "brown")[number % 2]
            home.mkdir(parents=True, exist_ok=True)
            lesion = np.hypot(y - rng.uniform(10, 22), x - rng.uniform(10, 22)) < 7
            tissue = 100 + 40 * ndimage.gaussian_filter(rng.normal(size=(32, 32)), 1.5)
            picture = (tissue + lesion * rng.normal(30 + 30 * (number % 2), 6)) * gain + offset
            Image.fromarray(picture.clip(0, 255).astype(np.uint8)).save(home / f"P{number}.png")
    changes = {
        "sites": {site: {"path": site} for site in SCANNERS},
        # Each arm trains until its validation loss stops falling, so that neither is cut short.
        "training": {"rounds": 30, "local_epochs": 1, "patience": 4, "batch_size": 16, "precision": "float32"},
        "methods": {"fedavg": {}, "fedbn": {}},
        "evaluation": {"test": 0.33, "validation": 0.17, "reference": "fedavg"},
    }
    return tile_study(folder, 0, source=None, simulate=None, privacy=None, seed=seed, **changes)


@pytest.mark.parametrize("seed", range(2))
def test_on_sites_with_their_own_scanners_contrast_fedbn_beats_fedavg_and_the_report_says_so(tmp_path, seed):
    results = fedstudy.run(scanned(tmp_path, seed), tmp_path / "out")
    accuracy = results.summary.query("site == 'mean' and metric == 'accuracy'").set_index("method")["mean"]
    assert one(results.comparisons, site="mean")["verdict"] == "better" and accuracy["fedbn"] > 0.85
    page = (results.folder / "report.html").read_text(encoding="utf-8")
    assert "Arm fedbn beat arm fedavg." in page and "FedBN, in which each site keeps" in page
    assert one(results.site_signal, site="mean")["share"] > 0.95
    model = fedstudy.load_model(results.folder / "models/main/fedbn/south")
    assert (model.predict(tmp_path / "south")["predicted"] == np.repeat(["blue", "brown"], 60)).mean() > 0.85


@pytest.mark.parametrize("predictors", ["image", "both"])
def test_on_embeddings_each_site_standardises_the_features_by_its_own_rows(tmp_path, predictors):
    changes = {"model": {"type": "mlp", "l2": None}, "training": {"rounds": 1}, "privacy": None}
    changes |= {"methods": {"fedbn": {}}, "simulate": {"holdout": None, "histogram_shift": [0, 5, 8]}}
    sites = Consortium(mixed_study(tmp_path, 90, network=VIT, preprocess={"predictors": predictors}, **changes))
    pipeline, found = sites.variant.arms["fedbn"].pipeline(sites.variant.schema), sites.predictors("fedbn")
    features, weight = pipeline.features, pipeline.features ** (-0.5 if predictors == "both" else 0)
    for name, site in sites.sites.items():
        own, shared = (
            pipeline.inputs(site, found[whose].preprocessing, sites.trials, Part.TRAIN).features[0]
            for whose in (name, "shared")
        )
        np.testing.assert_allclose(own[:, -features:].mean(axis=0), 0, atol=1e-5)
        np.testing.assert_allclose(own[:, -features:].std(axis=0), weight, rtol=1e-4)
        assert np.abs(shared[:, -features:].mean(axis=0)).max() > 0.2 * weight
        if predictors == "both":
            assert [own[:, 0].mean(), own[:, 0].std()] == pytest.approx([0, 1], abs=1e-5)
            np.testing.assert_array_equal(own[:, 1:3], shared[:, 1:3])


def test_columns_beside_a_network_are_standardised_at_each_site_too(tmp_path):
    changes = {"model": TINY | {"l2": None}, "training": {"rounds": 1, "local_epochs": 1}, "methods": {"fedbn": {}}}
    sites = Consortium(mixed_study(tmp_path, 30, preprocess={"predictors": "both", "embedding": None}, **changes))
    for site, own in sites.predictors("fedbn").items():
        if site != "shared":
            assert own.preprocessing["centre"][0, 0] == pytest.approx(sites.training_rows(site).features[:, 0].mean())
