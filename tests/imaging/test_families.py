"""Each of timm's families is explained where its evidence lies, or is refused before training."""

import shutil

import numpy as np
import pytest
import timm
import torch
from images import command, tile_study

import fedstudy
from fedstudy.explain.pictures.heat_maps import heat_maps
from fedstudy.models.imaging.cnn import Cnn
from fedstudy.models.imaging.image_scoring import scoring_module

AWKWARD = [
    "xcit_nano_12_p8_224", "cait_xxs24_224", "convit_tiny", "pit_ti_224", "mvitv2_tiny", "tnt_s_patch16_224",
    "volo_d1_224", "hiera_tiny_224", "deit_tiny_distilled_patch16_224",
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", AWKWARD)
def test_a_change_in_the_picture_shows_at_its_own_place_in_every_map(name):
    network, outputs = Cnn(name=name, weights="random"), []
    module = scoring_module(network, network.start(64, 1, np.random.default_rng(0)))
    pictures = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0)).repeat(2, 1, 1, 1)
    maps = heat_maps(module, pictures[:1], 1).maps
    assert all(one.shape == (64, 64) and np.isfinite(one).all() and one.any() for one in maps.values())

    pictures[1, :, :16, 32:48] *= -4
    for end in module.ends[:-1]:
        module.backbone.get_submodule(end).register_forward_hook(lambda layer, given, output: outputs.append(output))
    with torch.no_grad():
        outputs.append(module.last_output(pictures))
    placed = [module.as_map(one[0] if isinstance(one, tuple) else one) for one in outputs]
    fine = [one for one in placed if one.shape[-1] >= 4 and len(one) == 2]
    assert fine
    for before, after in fine:
        change = (after - before).abs().mean(dim=0)
        y, x = (np.array(divmod(int(change.argmax()), len(change))) + 0.5) / len(change)
        assert y < 0.4 and 0.37 < x < 0.9


@pytest.mark.slow
@pytest.mark.parametrize("name", ["coat_tiny", "crossvit_tiny_240", "efficientvim_m1"])
def test_a_network_that_ends_in_several_maps_is_refused(name):
    (problem,) = Cnn(name=name, weights="random").unbuildable(224, 1)
    assert problem.cause == f"{name} does not end in one map of features."


@pytest.mark.slow
def test_a_volo_that_the_first_release_saved_gives_the_same_output():
    network, pictures = Cnn(name="volo_d1_224", weights="random"), torch.randn(2, 3, 64, 64)
    weights = network.start(64, 1, np.random.default_rng(0))
    # It read 17 tokens of 384 channels as 16 of 408.
    weights["head.out.weight"] = np.random.default_rng(0).normal(size=(1, 408)).astype(np.float32)
    theirs = timm.create_model("volo_d1_224", num_classes=0, img_size=64).eval()
    own = {key[9:]: torch.tensor(part) for key, part in weights.items() if key.startswith("backbone.")}
    theirs.load_state_dict(own, strict=False)
    with torch.no_grad():
        means = theirs.forward_features(pictures).mT.reshape(2, 408, 16).mean(dim=2).numpy()
        ours = scoring_module(network, weights)(pictures).numpy()
    np.testing.assert_allclose(ours, means @ weights["head.out.weight"].T + weights["head.out.bias"], atol=1e-3)


@pytest.mark.slow
def test_the_methods_text_names_grad_cam_only_where_it_ran(tmp_path):
    study = tile_study(
        tmp_path, 12, 1, preprocess={"size": 224}, simulate={"sites": 2}, explain={"methods": ["gradcam"]}
    )
    folder = fedstudy.run(study, tmp_path / "out").folder
    assert "drawn by Grad-CAM on the network’s last feature map." in (folder / "report.html").read_text(
        encoding="utf-8"
    )
    # As at a hub, which has no galleries to ask.
    shutil.rmtree(folder / "pictures")
    command("report", folder)
    assert "under seven cells across, by XGrad-CAM" in (folder / "report.html").read_text(encoding="utf-8")
