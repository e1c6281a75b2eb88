"""Low-rank adapters, and frozen weights that travel once."""

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from consortium import Consortium
from images import scan_study, tile_study
from safetensors.torch import save_file
from torch.nn import functional
from torch.nn.utils import parametrize

import fedstudy
from fedstudy.arrays import digest_of, pick, stack
from fedstudy.export.onnx_models import write_onnx
from fedstudy.federation.failure import SiteError
from fedstudy.methods.method import first_weights
from fedstudy.methods.network.frozen_weights import KeepFrozen
from fedstudy.methods.network.site_training import SiteTraining
from fedstudy.models.imaging.cnn import Cnn
from fedstudy.models.imaging.feed import fed
from fedstudy.models.imaging.resnet3d import Resnet3d
from fedstudy.models.neural.network import Start
from fedstudy.problems import StudyError
from fedstudy.study.loading.load import load_study

RNG = np.random.default_rng


def trained(folder, name="test_resnet", **sized):
    """Writes weights that stand in for trained ones, in which no layer is switched off, and returns [model]."""
    torch.manual_seed(0)
    state = timm.create_model(name, num_classes=0, **sized).state_dict()
    state |= {key: torch.rand_like(part) + 0.5 for key, part in state.items() if "bn" in key and key.endswith("weight")}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(state, folder / "trained.safetensors")
    return {"name": name, "weights": str(folder / "trained.safetensors")}


def moved_adapters(weights, seed):
    rng = RNG(seed)
    return weights | {
        name: rng.normal(0, 0.1, own.shape).astype("f4") for name, own in weights.items() if name.endswith(".up")
    }


class LowRank(torch.nn.Module):
    def __init__(self, up, down):
        super().__init__()
        self.up, self.down = torch.nn.Parameter(torch.tensor(up)), torch.tensor(down)

    def forward(self, weight):
        return weight + (self.up @ self.down).reshape(weight.shape)


def with_parametrize(name, weights, **sized):
    """timm's own network, with adapters by torch's parametrize. Returns its logits' function, and what trains."""
    theirs = timm.create_model(name, num_classes=0, **sized).eval().requires_grad_(False)
    own = {key.removeprefix("backbone."): torch.tensor(part) for key, part in weights.items() if "backbone." in key}
    theirs.load_state_dict(own, strict=False)
    learnt = {key: torch.tensor(weights[key], requires_grad=True) for key in ("head.out.weight", "head.out.bias")}
    for path, layer in list(theirs.named_modules()):
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            key = "adapters." + path.replace(".", "-")
            parametrize.register_parametrization(
                layer, "weight", change := LowRank(weights[f"{key}.up"], weights[f"{key}.down"])
            )
            learnt[f"{key}.up"] = change.up

    def logits(images):
        last = theirs.forward_features(images)
        pooled = last[:, theirs.num_prefix_tokens :].mean(1) if last.dim() == 3 else last.mean((2, 3))
        return functional.linear(pooled, learnt["head.out.weight"], learnt["head.out.bias"])

    return logits, learnt


@pytest.mark.parametrize(
    ("name", "sized"),
    [
        ("test_resnet", {}),
        ("test_vit", {"img_size": 32}),
        # Its attention reads a linear layer's weights, and never calls that layer.
        pytest.param("eva02_tiny_patch14_224", {"img_size": 28}, marks=pytest.mark.slow),
    ],
)
def test_outputs_and_gradients_are_those_of_torchs_parametrize(tmp_path, name, sized):
    network, side = Cnn(**trained(tmp_path, name, **sized), adapters=3), sized.get("img_size", 32)
    weights, images = moved_adapters(network.start(side, 3, RNG(0)), 1), torch.randn(4, 3, side, side)
    logits, learnt = with_parametrize(name, weights, **sized)
    learner, expected = network.learner(weights), logits(images)
    for module in (learner, network.module(weights).eval()):
        torch.testing.assert_close(module(images), expected, atol=1e-4, rtol=1e-4)
    for outputs in (learner(images), expected):
        outputs.square().sum().backward()
    ours = {key: own.grad for key, own in learner.named_parameters() if own.requires_grad}
    torch.testing.assert_close(ours, {key: own.grad for key, own in learnt.items()}, atol=1e-3, rtol=1e-3)
    assert all(own.any() for own in ours.values()) and set(weights) - network.still(weights) == {
        *ours,
        "mean",
        "std",
        "width",
    }


def test_adapters_start_as_no_change_and_their_average_is_that_of_the_networks(tmp_path):
    network = Cnn(**trained(tmp_path), adapters=2, freeze=1)
    start, plain = network.start(32, 1, RNG(0)), Cnn(**trained(tmp_path)).start(32, 1, RNG(0))

    def merged(weights):
        return {name: part.numpy() for name, part in network.module(weights).state_dict().items()}

    np.testing.assert_equal(merged(start), plain)
    one, other = moved_adapters(start, 1), moved_adapters(start, 2)
    ours, first, second = (
        merged({name: ((one[name] + 3 * other[name]) / 4).astype(start[name].dtype) for name in start}),
        merged(one),
        merged(other),
    )
    for name, array in ours.items():
        np.testing.assert_allclose(array, (first[name] + 3 * second[name]) / 4, atol=1e-6)
    assert {name.split(".")[1] for name in plain if (ours[name] != plain[name]).any()} == {"layer2", "layer3", "layer4"}


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"adapters": True}, "model.adapters: .* starts from random weights"),
        ({"adapters": 4, "weights": "pretrained", "freeze": 4}, "model.adapters: Every stage is frozen"),
        ({"adapters": 4, "weights": "pretrained", "batch_norm": "batch"}, "model.batch_norm: Behind adapters"),
        ({"head_start": "exact", "head": [8]}, "model.head_start: .* no hidden layer"),
    ],
)
def test_settings_with_no_meaning_are_refused(tmp_path, model, words):
    with pytest.raises(StudyError, match=words):
        load_study(tile_study(tmp_path, 0, model=model))


def test_an_arm_with_its_own_weights_gets_the_layout_that_they_were_trained_in(tmp_path):
    methods = {"fedavg": {}, "tuned": {"type": "fedavg", "model": {"weights": "medicalnet"}}}
    arms = load_study(scan_study(tmp_path, 0, methods=methods)).variants[0].arms
    assert [arm.model.dilated for arm in arms.values()] == [False, True]


def sizes_of(sites):
    sent, returned = [], []
    sites.tap(lambda site, request, reply: site == "site2" and (sent.append(len(request)), returned.append(len(reply))))
    return sent, returned


@pytest.mark.slow
def test_frozen_weights_reach_a_site_once_and_never_come_back(tmp_path):
    methods = {"fedavg": {}, "local": {}, "transfer": {"source": "site1"}, "incremental": {}, "ensemble": {"epochs": 1}}
    methods["scaffold"] = {"training": {"optimizer": "sgd"}}
    sites = Consortium(
        tile_study(tmp_path, model=trained(tmp_path) | {"adapters": 2}, methods=methods, training={"rounds": 2})
    )
    arm, (sent, returned) = sites.variant.arms["fedavg"], sizes_of(sites)
    start = first_weights(arm, sites.variant.schema, 0, sites.trials)
    still = arm.model.still(pick(start, 0))
    frozen, rest = (sum(own.nbytes for name, own in start.items() if (name in still) == part) for part in (True, False))
    for name in methods:
        for predictor in sites.predictors(name).values():
            for weights, _ in predictor.voters():
                changed = {key for key, own in start.items() if (own != weights[key]).any()}
                assert changed == set(start) - still - {"mean", "std", "width"}, name
    assert rest < frozen / 100 and sum(size > frozen for size in sent) == 1
    # SCAFFOLD adds a variate in float64, and each array has its name and shape.
    assert max(sorted(sent)[-2], *returned) < 4 * rest + 12_000


@pytest.mark.slow
def test_a_site_that_loses_the_frozen_weights_is_sent_them_again_and_takes_no_others(tmp_path):
    study = tile_study(tmp_path, model=trained(tmp_path) | {"adapters": 2}, training={"rounds": 3})
    whole, losses = fedstudy.run(study, tmp_path / "whole"), []

    def lose(event):
        if not losses and 0 < getattr(event, "done", 0) < 0.5:
            losses.append(max((tmp_path / "out").rglob("site2/*.safetensors"), key=lambda path: path.stat().st_size))
            losses[0].write_bytes(b"damaged")

    mended = fedstudy.run(study, tmp_path / "out", on_event=lose)
    saved = ((one.folder / "models/main/fedavg/weights.safetensors").read_bytes() for one in (whole, mended))
    assert losses and len(set(saved)) == 1

    sites, arrays = Consortium(study), {"backbone.conv1.0.weight": np.zeros((1, 5), "f4")}
    for digest in (digest_of(arrays), "0" * 64):
        with pytest.raises(SiteError, match="outside the study"):
            sites.federation.ask({"site1": KeepFrozen(arm="fedavg", digest=digest, arrays=arrays)})


@pytest.mark.parametrize("model", [{"adapters": 2}, pytest.param({"batch_norm": "frozen"}, marks=pytest.mark.slow)])
def test_each_patients_gradient_is_clipped_as_a_whole(tmp_path, model):
    changes = {"privacy": {"dp": {"epsilon": 8}}, "simulate": {"sites": 1}}
    changes["training"] = {"precision": "float32", "batch_size": 1}
    sites = Consortium(tile_study(tmp_path, 6, 3, model=trained(tmp_path) | model, **changes))
    arm, run = sites.variant.arms["fedavg"], sites.run("fedavg")
    rows = SiteTraining(sites.sites["site1"], arm, sites.trials, run.shared_preprocessing())
    weights = moved_adapters(pick(first_weights(arm, run.schema, 0, sites.trials), 0), 1)
    plain, pixels, gradients = arm.model.learner(weights).eval(), rows.inputs.pixels[0], []
    learnt = [own for own in plain.parameters() if own.requires_grad]
    logits = plain(fed(plain, pixels.batch(np.arange(4)), pixels.settings))[:, 0]
    losses = functional.binary_cross_entropy_with_logits(
        logits, torch.tensor(rows.inputs.labels[0, :4]).float(), reduction="none"
    )
    for loss in (losses[:3].mean(), losses[3]):
        gradients.append(torch.cat([own.flatten() for own in torch.autograd.grad(loss, learnt, retain_graph=True)]))
    norm = float(sum(own.norm() for own in gradients) / 2)
    trainer = arm.model.trainer(start := Start(stack([weights]), arm.training))
    with trainer.private_steps(rows.inputs, np.ones((1, 2)), 0, 0, RNG(0)) as steps:
        summed, _ = steps.clipped_sum(np.arange(4), np.array([3, 1]), norm)
        assert not steps.clipped_sum(np.arange(0), np.arange(0), norm)[0].any()
    np.testing.assert_allclose(summed, sum(own * min(1, norm / own.norm()) for own in gradients), atol=1e-4 * norm)

    rows.epoch(private := rows.trainer(start), 0, np.array([True]))
    changed = {name for name, own in private.weights().items() if (own[0] != weights[name]).any()}
    assert changed == {name for name, own in plain.named_parameters() if own.requires_grad}


@pytest.mark.slow
def test_a_3d_network_with_adapters_predicts_explains_and_exports(tmp_path):
    torch.save(Resnet3d().backbone(0).module.state_dict(), tmp_path / "w.pth")
    study = scan_study(
        tmp_path, model={"weights": "w.pth", "dilated": False, "adapters": 2}, explain={"methods": ["gradcam"]}
    )
    folder = fedstudy.run(study, tmp_path / "out").folder
    saved = fedstudy.load_model(folder / "models/main/fedavg")
    assert all(own.any() for name, own in saved.predictor.weights.items() if name.endswith(".up"))
    assert "adapters of rank 2" in (folder / "report.html").read_text(encoding="utf-8")
    assert list(folder.glob("pictures/main/holdout/*/*.nii.gz"))
    with saved.reading(manifest := tmp_path / "phantoms/manifest.csv", None) as reading:
        scans = saved.pixels(reading.parsed).batch(slice(None))
    write_onnx(saved, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (risks,) = session.run(["p_high"], {"pixels": scans})
    np.testing.assert_allclose(risks, saved.predict(manifest)["p_high"], atol=1e-4)
