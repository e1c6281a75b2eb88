"""Backbones, their weights, frozen stages and cached embeddings."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from captum.attr import LayerGradCam, LayerGradientXActivation
from consortium import Consortium, flat
from images import TINY, scan_study, tile_study
from monai.networks.nets import resnet10, resnet18
from PIL import Image
from safetensors.torch import save_file
from torch.nn import functional

import fedstudy
from fedstudy.arrays import pick, stack
from fedstudy.data.records import Part
from fedstudy.explain.pictures.explainer import Explainer
from fedstudy.explain.pictures.heat_maps import cells_of, heat_maps
from fedstudy.methods.method import first_weights
from fedstudy.methods.network.site_training import SiteTraining
from fedstudy.models.imaging.cnn import Cnn
from fedstudy.models.imaging.convolutions import mixed_precision
from fedstudy.models.imaging.feed import fed
from fedstudy.models.imaging.image_scoring import embeddings, scoring_module
from fedstudy.models.imaging.resnet3d import Resnet3d
from fedstudy.models.imaging.timm_backbone import ALIASES
from fedstudy.models.neural.mlp import Mlp
from fedstudy.models.neural.network import Start
from fedstudy.models.predictor import Predictor
from fedstudy.models.training import Training
from fedstudy.preprocess.inputs import Inputs
from fedstudy.problems import StudyError
from fedstudy.runner.planning.plan import plan_file

RNG = np.random.default_rng


def start_of(sites, arm="fedavg"):
    return first_weights(sites.variant.arms[arm], sites.variant.schema, 0, sites.trials)


def moved(before, after):
    """The backbone's layers, and the head, of which any number changed."""
    changed = [name.removeprefix("backbone.") for name in before if (before[name] != after[name]).any()]
    return {name.split(".")[0] for name in changed}


@pytest.mark.parametrize("name", [*ALIASES, "test_vit", "test_convnext"])
@pytest.mark.slow
def test_each_network_trains_a_step_and_explains_a_picture(tmp_path, name):
    size = {"inception_v3": 75, "test_vit": 64}.get(name, 32)
    changes = {"preprocess": {"size": size}, "training": {"learning_rate": 1e-4}, "simulate": {"sites": 2}}
    sites = Consortium(tile_study(tmp_path, 8, 1, model={"name": name, "head": [16], "dropout": 0.2}, **changes))
    arm, fitted, before = sites.variant.arms["fedavg"], sites.run("fedavg").shared_preprocessing(), start_of(sites)
    rows = SiteTraining(sites.sites["site1"], arm, sites.trials, fitted)
    trainer = rows.trainer(Start(before, arm.training))
    assert np.isfinite(rows.epoch(trainer, 0, np.array([True]))).all()
    after = trainer.weights()
    assert "head" in moved(before, after) and len(moved(before, after)) > 1

    explainer = Explainer(arm.model, Predictor(preprocessing=fitted, weights=after), rows.inputs.pixels[0], None)
    for found in explainer.explain(0, 1, ["gradcam", "hirescam", "lime"], samples=4):
        assert found.evidence.shape == (size, size) and np.isfinite(found.evidence).all() and found.evidence.any()


@pytest.mark.slow
def test_pretrained_weights_and_their_normalisation_are_timms(tmp_path):
    sites = Consortium(
        tile_study(tmp_path, model={"name": "resnet18.a1_in1k", "weights": "pretrained"}, preprocess={"size": 64})
    )
    arm, weights = sites.variant.arms["fedavg"], start_of(sites)
    inputs = arm.pipeline(sites.variant.schema).inputs(sites.sites["holdout"], {}, sites.trials, Part.TEST)
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    prepared = timm.data.create_transform(
        64, crop_pct=1, mean=theirs.pretrained_cfg["mean"], std=theirs.pretrained_cfg["std"]
    )
    features = theirs(torch.stack([prepared(Image.open(image.files.image)) for image in inputs.pixels[0].images]))
    expected = features.detach().numpy() @ weights["head.out.weight"][0].T + weights["head.out.bias"][0]
    np.testing.assert_allclose(arm.model.outputs_for(weights, inputs)[0], expected, atol=1e-4)


@pytest.mark.slow
def test_weights_that_cannot_be_fetched_are_named_with_the_remedy(tmp_path):
    study = tile_study(tmp_path, model={"weights": "pretrained"})
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    command = [sys.executable, "-m", "fedstudy", "run", study, "--out", tmp_path / "out"]
    done = subprocess.run(command, env=offline, capture_output=True, text=True, check=False)
    assert done.returncode == 2 and "cannot be fetched" in done.stderr and 'or use "random"' in done.stderr
    assert "Traceback" not in done.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize("suffix", ["safetensors", "pth"])
def test_a_weights_file_is_loaded_whole_and_its_path_is_not_in_the_study(tmp_path, suffix):
    theirs = timm.create_model("test_resnet", num_classes=7).state_dict()
    (save_file if suffix == "safetensors" else torch.save)(theirs, tmp_path / f"own.{suffix}")
    sites = Consortium(tile_study(tmp_path, model={"weights": f"own.{suffix}"}))
    ours = pick(start_of(sites), 0)
    assert all((ours[f"backbone.{name}"] == part.numpy()).all() for name, part in theirs.items() if "fc." not in name)
    assert tmp_path.name not in str(sites.variant.resolved())


@pytest.mark.parametrize(
    ("saved", "named", "words"),
    [
        ("wide_resnet50_2", "resnet50", "another shape"),
        ("resnet34", "resnet18", "also has"),
        ("resnet18", "resnet34", "lacks"),
    ],
)
@pytest.mark.slow
def test_another_networks_weights_are_refused(tmp_path, saved, named, words):
    torch.save(timm.create_model(saved).state_dict(), tmp_path / "w.pth")
    with pytest.raises(StudyError, match=f"w.pth is of another network: it .*{words}"):
        Cnn(name=named, weights=str(tmp_path / "w.pth")).trained_backbone(32)


def test_nothing_in_a_checkpoint_is_run(tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save({"state_dict": Toucher()}, tmp_path / "w.pth")
    with pytest.raises(StudyError, match="holds more than tensors"):
        plan_file(tile_study(tmp_path, model={"weights": "w.pth"}), {})
    assert not (tmp_path / "touched").exists()


def test_padded_shortcuts_give_monais_output_and_the_true_gradient():
    ours = Resnet3d(depth=18).backbone(0).module.layer2[0].double().eval()
    theirs = resnet18(n_input_channels=1, shortcut_type="A").layer2[0].double().eval()
    theirs.load_state_dict(ours.state_dict())
    maps = torch.tensor(RNG(0).normal(size=(1, 64, 3, 4, 5)), requires_grad=True)
    torch.testing.assert_close(ours(maps), theirs(maps))
    assert torch.autograd.gradcheck(ours, maps, fast_mode=True)


def medicalnet(state, scans):
    """The last map of MedicalNet's ResNet-10, as its paper and source lay it out."""

    def layer(maps, conv, norm, stride=1, dilation=1):
        weight = state[f"{conv}.weight"]
        maps = functional.conv3d(maps, weight, None, stride, weight.shape[-1] // 2 * dilation, dilation)
        return functional.batch_norm(
            maps, *(state[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        )

    maps = functional.max_pool3d(layer(scans, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, stride, dilation in ((1, 1, 1), (2, 2, 1), (3, 1, 2), (4, 1, 4)):
        at = f"layer{stage}.0"
        short = layer(maps, f"{at}.downsample.0", f"{at}.downsample.1", stride) if stage > 1 else maps
        inner = layer(maps, f"{at}.conv1", f"{at}.bn1", stride, dilation).relu()
        maps = (layer(inner, f"{at}.conv2", f"{at}.bn2", 1, dilation) + short).relu()
    return maps


@pytest.mark.parametrize("depth", [18, 50])
def test_the_deeper_networks_are_dilated_too(depth):
    backbone = Resnet3d(depth=depth, weights="medicalnet").backbone(0)
    with torch.no_grad():
        assert backbone.run(backbone.module.eval(), torch.zeros(1, 1, 16, 24, 16)).shape[2:] == (2, 3, 2)
    assert {block.conv2.dilation for block in backbone.module.layer4} == {(4, 4, 4)}


@pytest.mark.slow
def test_a_scan_model_of_the_first_release_keeps_its_layout_and_risks(tmp_path):
    torch.save(Resnet3d().backbone(0).module.state_dict(), tmp_path / "w.pth")
    study = scan_study(tmp_path, model={"weights": "w.pth", "dilated": False, "freeze": 4})
    folder, scans = fedstudy.run(study, tmp_path / "out").folder / "models/main/fedavg", tmp_path / "phantoms"
    saved = fedstudy.load_model(folder)
    risks, card = saved.predict_proba(scans / "manifest.csv"), json.loads((folder / "model.json").read_text())
    del card["model"]["dilated"]
    old = {key: value for key, value in card.items() if key not in ("digest", "digests")} | {"format": 1}
    (folder / "model.json").write_text(json.dumps(old))
    np.testing.assert_array_equal(fedstudy.load_model(folder).predict_proba(scans / "manifest.csv"), risks)


def test_a_checkpoint_with_medicalnets_layout_loads(tmp_path):
    theirs = resnet10(n_input_channels=1, conv1_t_stride=2, feed_forward=False, bias_downsample=False).eval()
    # Saved from DataParallel, with the head that segments.
    state = {f"module.{name}": part for name, part in theirs.state_dict().items()}
    torch.save(
        {"state_dict": state | {"module.conv_seg.0.weight": torch.ones(2)}}, tmp_path / "resnet_10_23dataset.pth"
    )
    network = Resnet3d(weights=str(tmp_path / "resnet_10_23dataset.pth"))
    ours, scans = scoring_module(network, network.start(0, 3, RNG(0))), torch.randn(1, 1, 16, 40, 16)
    torch.testing.assert_close(ours.last_output(scans), medicalnet(theirs.state_dict(), scans), atol=1e-4, rtol=1e-4)
    strided = Resnet3d(weights=network.weights, dilated=False)
    ours = scoring_module(strided, strided.start(0, 3, RNG(0)))
    torch.testing.assert_close(ours.embed(scans), theirs(scans), atol=1e-4, rtol=1e-4)
    with pytest.raises(StudyError, match="is of another network"):
        network.model_copy(update={"depth": 18}).trained_backbone(0)


@pytest.mark.parametrize(
    ("freeze", "trained"),
    [(2, {"layer3", "layer4"}), (-1, {"conv1", "bn1", "layer1", "layer2", "layer3"}), ("all", set())],
)
@pytest.mark.parametrize("kind", ["pictures", "scans"])
@pytest.mark.slow
def test_frozen_stages_do_not_move_batchnorm_statistics_included(tmp_path, kind, freeze, trained):
    write = tile_study if kind == "pictures" else scan_study
    sites = Consortium(
        write(tmp_path, 12, model={"freeze": freeze}, training={"optimizer": "adamw"}, methods={"pooled": {}})
    )
    before, after = start_of(sites, "pooled"), sites.weights("pooled")
    assert moved(before, after) == trained | {"head"}
    assert (
        not trained
        or (before["backbone.layer3.0.bn1.running_mean"] != after["backbone.layer3.0.bn1.running_mean"]).any()
    )


def test_a_frozen_backbone_sees_each_image_once_and_sends_only_its_head(tmp_path):
    changes = {"training": {"rounds": 3, "local_epochs": 2}, "methods": {"fedavg": {}, "pooled": {}}}
    sites, seen, sizes = Consortium(tile_study(tmp_path, model={"freeze": 4}, **changes)), set(), []
    passes = []

    def count(layer, given):
        if isinstance(layer, torch.nn.Conv2d) and layer.in_channels == 3 and given[0].any():
            own = {one.numpy().tobytes() for one in given[0]}
            passes.append(len(own))
            seen.update(own)

    sites.tap(lambda site, request, reply: sizes.append(len(reply)))
    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        weights = sites.weights("fedavg")
        sites.fit("pooled")
    assert sum(passes) == len(seen) == 36 and max(sizes) < 10_000

    arm = sites.variant.arms["fedavg"]
    inputs = arm.pipeline(sites.variant.schema).inputs(sites.sites["site1"], {}, sites.trials, Part.TRAIN)
    afresh = arm.model.model_copy(update={"freeze": 0}).outputs_for(weights, inputs)
    np.testing.assert_allclose(arm.model.outputs_for(weights, inputs), afresh, atol=1e-5)


def test_training_is_what_plain_torch_does_with_the_same_batches(tmp_path):
    changes = {"training": {"rounds": 2, "precision": "float32", "batch_size": 100}, "methods": {"local": {}}}
    sites = Consortium(tile_study(tmp_path, **changes))
    arm, rows = sites.variant.arms["local"], sites.training_rows("site1")
    module = arm.model.module(pick(start_of(sites, "local"), 0))
    small = [Image.open(image.files.image).resize((32, 32), Image.Resampling.BICUBIC) for image in rows.images]
    pictures = ((torch.tensor(np.array(small)) / 255 - module.mean) / module.std).permute(0, 3, 1, 2).contiguous()
    optimiser, losses = torch.optim.Adam(module.parameters(), 0.003), []
    for _ in range(2):
        optimiser.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            module(pictures)[:, 0], torch.tensor(rows.labels).float()
        )
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    np.testing.assert_allclose(sites.fit("local").history["site1"]["train/loss"][:, 0], losses, rtol=1e-3)
    ours = pick(sites.weights("local", "site1"), 0)
    close = [np.abs(ours[name] - part.numpy()).ravel() < 1e-4 for name, part in module.state_dict().items()]
    # Adam makes a whole step of a gradient that is only rounding.
    assert np.concatenate(close).mean() > 0.99


def training_rows(sites):
    arm = sites.variant.arms["fedavg"]
    return SiteTraining(sites.sites["site1"], arm, sites.trials, sites.run("fedavg").shared_preprocessing())


@pytest.mark.parametrize(
    "settings",
    [{"optimizer": "sgd", "weight_decay": 0.1, "loss": "hinge"}, {"optimizer": "adamw", "lr_decay": 0.5}, {}],
    ids=str,
)
def test_a_head_moves_as_a_compiled_perceptron_does_under_fedproxs_and_scaffolds_terms(tmp_path, settings):
    sites = Consortium(tile_study(tmp_path, model={"freeze": 4}))
    rows, weights, training = training_rows(sites), start_of(sites), Training(learning_rate=0.05, **settings)
    names, size = {"head.out.weight": "0.weight", "head.out.bias": "0.bias"}, rows.inputs.sizes.item()
    offset = {name: RNG(0).normal(size=weights[name].shape).astype(np.float32) for name in names}
    features = embeddings(scoring_module(rows.recipe.model, pick(weights, 0)), rows.inputs.pixels[0])(np.arange(size))
    table = Inputs(features.numpy()[None], rows.inputs.labels, rows.inputs.sizes)

    def renamed(state):
        return {other: state[name] for name, other in names.items()}

    ours = rows.recipe.model.trainer(Start(weights, training, pull=3, offset=offset))
    compiled = Mlp(hidden=[]).trainer(Start(renamed(weights), training, pull=3, offset=renamed(offset)))
    for epoch in range(4):
        losses = [
            trainer.epoch(inputs, np.array([[0.5, 2]]), epoch, [RNG(0)], np.array([True]))
            for trainer, inputs in ((ours, rows.inputs), (compiled, table))
        ]
        np.testing.assert_allclose(*losses, rtol=1e-4)
    np.testing.assert_allclose(flat(renamed(ours.weights())), flat(compiled.weights()), atol=1e-5)


def test_an_image_trainer_carries_on_exactly_where_another_stopped(tmp_path):
    sites = Consortium(tile_study(tmp_path))
    rows, active = training_rows(sites), np.array([True])
    whole, first = (rows.trainer(Start(start_of(sites), rows.recipe.training)) for _ in range(2))
    for trainer in (whole, first):
        rows.epoch(trainer, 0, active)
    second = rows.trainer(Start(first.weights(), rows.recipe.training, first.optimiser()))
    for trainer in (whole, second):
        rows.epoch(trainer, 1, active)
    assert not moved(whole.weights(), second.weights()) and moved(first.weights(), second.weights())


@pytest.mark.parametrize("shape", [(3, 32, 1, 1), (3, 32, 2, 2, 2), (3, 32, 1, 5, 4), (3, 32, 4, 4)])
def test_mixed_precision_gives_true_gradients_on_the_smallest_maps(shape):
    for stride in (1, 2):
        layer, maps = (
            (torch.nn.Conv2d if len(shape) == 4 else torch.nn.Conv3d)(32, 64, 3, stride, 1),
            torch.randn(shape),
        )
        (exact,) = torch.autograd.grad(layer(maps).square().sum(), layer.weight)
        with mixed_precision(torch.device("cpu")):
            output = layer(maps)
        (mixed,) = torch.autograd.grad(output.float().square().sum(), layer.weight)
        assert (mixed - exact).norm() < 0.02 * exact.norm()
        # A small 3D map goes through a matrix product, which has no such fault.
        assert output.dtype == (torch.float32 if shape[2:] == (1, 1) else torch.bfloat16)


@pytest.mark.parametrize("side", [2, 4, 6, 10])
def test_mixed_precision_gives_true_gradients_of_dilated_layers(side):
    layer, maps = torch.nn.Conv3d(32, 32, 3, padding=4, dilation=4), torch.randn(2, 32, side, side, side)
    (exact,) = torch.autograd.grad(layer(maps).square().sum(), layer.weight)
    with mixed_precision(torch.device("cpu")):
        output = layer(maps)
    (mixed,) = torch.autograd.grad(output.float().square().sum(), layer.weight)
    assert (mixed - exact).norm() < 0.02 * exact.norm()


def test_running_statistics_are_the_images_own_after_a_few_steps(tmp_path):
    sites = Consortium(tile_study(tmp_path, training={"learning_rate": 1e-9, "precision": "float32", "batch_size": 4}))
    arm, weights = sites.variant.arms["fedavg"], pick(sites.weights("fedavg"), 0)
    module, images = (
        scoring_module(arm.model, weights),
        np.concatenate([sites.training_rows(f"site{at}").images for at in (1, 2, 3)]),
    )
    pixels = arm.pipeline(sites.variant.schema).pixels({}, images)
    maps = module.backbone.conv1(fed(module, pixels.batch(slice(None)), arm.preprocess)).detach()
    np.testing.assert_allclose(weights["backbone.bn1.running_mean"], maps.mean(dim=(0, 2, 3)), atol=0.01)
    np.testing.assert_allclose(weights["backbone.bn1.running_var"], maps.var(dim=(0, 2, 3)), rtol=0.25)


def test_a_lone_small_picture_can_be_trained_on(tmp_path):
    sites = Consortium(tile_study(tmp_path, training={"batch_size": 1}))
    assert "layer4" in moved(start_of(sites), sites.weights("fedavg"))


@pytest.mark.parametrize(("size", "layer"), [(224, "layer4"), (64, "layer2")])
def test_the_maps_are_captums_at_each_cells_own_centre(size, layer):
    network = Cnn(**TINY)
    module, picture = scoring_module(network, network.start(size, 3, RNG(0))), torch.randn(1, 3, size, size)

    def score(pictures):
        logits = module(pictures)
        return logits[:, 2] - logits.mean(dim=1)

    target = module.backbone.get_submodule(layer)
    hirescam = LayerGradientXActivation(score, target).attribute(picture)[0].sum(dim=0).detach().numpy()
    close = partial(np.testing.assert_allclose, atol=np.abs(hirescam).max() * 1e-3)
    ours = cells_of(module, picture, 2).maps
    assert np.abs(hirescam).max() > 1e-6
    close(ours["hirescam"], hirescam)
    # With this, Grad-CAM has the sign of the evidence as a whole, on any map.
    close(ours["gradcam"].sum(), hirescam.sum())
    if layer == "layer4":
        gradcam = LayerGradCam(score, target).attribute(picture)[0, 0].detach().numpy()
        close(heat_maps(module, picture, 2).maps["gradcam"][::32, ::32], gradcam)


def test_each_trial_starts_from_weights_of_its_own_and_torchs_generator_is_left_alone():
    network, state = Cnn(**TINY), torch.get_rng_state()
    first, again, other = (stack([network.start(32, 1, RNG(seed))]) for seed in (0, 0, 1))
    assert not moved(first, again) and {"conv1", "head"} <= moved(first, other)
    assert (torch.get_rng_state() == state).all()
