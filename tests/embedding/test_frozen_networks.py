"""A frozen network gives the features that its own library gives, from every kind of source, and only once."""

import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from frozen import RESNET, VIT, frozen_scans, frozen_tiles, network_file
from images import read
from PIL import Image

from fedstudy import StudyError, load_study
from fedstudy.cores import using_jobs
from fedstudy.data.imaging.cache import rendered
from fedstudy.data.imaging.embedding_cache import store, stored
from fedstudy.data.readers.reader import read_source
from fedstudy.draft.demo.generated import write_tiles
from fedstudy.models.frozen.embedder import Embedder
from fedstudy.models.frozen.embeddings import embeddings_of
from fedstudy.models.frozen.slicing import as_pictures, as_slices, chosen_slices
from fedstudy.models.imaging.resnet3d import Resnet3d
from fedstudy.study.pinning import pinned


def settings_of(study, **changes):
    changes = {f"preprocess.{key}": value for key, value in changes.items()}
    return pinned(load_study(study, changes)).variants[0].arms["exact"].preprocess


def tiles(folder, patients=4):
    if not (folder / "tiles").exists():
        write_tiles(folder / "tiles", patients, 1)
    return read(folder / "tiles")[0].parsed.images


def scans(study):
    (variant,) = load_study(study).variants
    return read_source(variant.schema, variant.origin.source).parsed.images


def as_input(images, side, mean, std):
    each = [Image.open(one.files.image).resize((side, side), Image.Resampling.BICUBIC) for one in images]
    return torch.tensor((np.array(each) / 255 - mean) / std).permute(0, 3, 1, 2).float()


def by_timm(module, images, side):
    with torch.no_grad():
        return module.eval()(as_input(images, side, module.pretrained_cfg["mean"], module.pretrained_cfg["std"]))


@pytest.fixture
def embedded(monkeypatch):
    """Lists the images that go through a network."""
    seen, of = [], Embedder.of
    monkeypatch.setattr(
        Embedder, "of", lambda self, images, *copy: seen.extend(one.name for one in images) or of(self, images, *copy)
    )
    return seen


@pytest.mark.parametrize(("name", "sized"), [(RESNET, {}), (VIT, {"img_size": 32})])
def test_features_are_timms_own_pooled_output(tmp_path, name, sized):
    images, settings = tiles(tmp_path), settings_of(frozen_tiles(tmp_path, 0, name))
    overlay = {"file": str(network_file(tmp_path, name))}
    module = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=0, **sized)
    np.testing.assert_allclose(embeddings_of(images, settings), by_timm(module, images, 32), rtol=1e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k"])
def test_a_network_comes_from_the_hub_by_name(tmp_path, name):
    images, settings = tiles(tmp_path), settings_of(frozen_tiles(tmp_path, 0), embedding=name)
    expected = by_timm(timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0), images, 32)
    np.testing.assert_allclose(embeddings_of(images, settings), expected, rtol=1e-3, atol=1e-4)


def saved_by_transformers(folder, family, **more):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]} if family == "ResNet" else sizes
    sizes |= {} if family == "ResNet" else {"image_size": 48, "patch_size": 8}
    whole = getattr(transformers, f"{family}ForImageClassification")(getattr(transformers, f"{family}Config")(**sizes))
    whole.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.4] * 3, "image_std": [0.3] * 3}))
    config = json.loads((folder / "config.json").read_text()) | more
    (folder / "config.json").write_text(json.dumps(config))
    return whole.base_model.eval()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["ViT", "Dinov2", "ResNet"])
def test_a_network_of_transformers_gives_its_class_token_or_its_pool_and_runs_no_code(tmp_path, family):
    code = {"auto_map": {"AutoModel": "own.Model"}, "_attn_implementation": "owner/kernel"}
    module, images = saved_by_transformers(tmp_path / "network", family, **code), tiles(tmp_path)
    (tmp_path / "network/own.py").write_text("raise SystemExit")
    options = {"interpolate_pos_encoding": True} if family == "ViT" else {}
    with torch.no_grad():
        output = module(as_input(images, 32, 0.4, 0.3), **options)
    expected = output.pooler_output.flatten(1) if family == "ResNet" else output.last_hidden_state[:, 0]
    found = embeddings_of(images, settings_of(frozen_tiles(tmp_path, 0, "./network")))
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_a_folder_of_timms_a_pth_file_and_a_packed_file_give_the_same(tmp_path):
    study, images = frozen_tiles(tmp_path, 0), tiles(tmp_path)
    first, module = settings_of(study), timm.create_model(RESNET, checkpoint_path=network_file(tmp_path))
    timm.models._hub.save_for_hf(module, tmp_path / "folder", safe_serialization=True)
    torch.save(module.state_dict(), tmp_path / f"{RESNET}.pth")
    shutil.copy(images[0].among.cache / f"networks/{first.network.sha256}.safetensors", tmp_path / "any.safetensors")
    for name in ("folder", "folder/model.safetensors", f"{RESNET}.pth", "any.safetensors"):
        other = settings_of(study, embedding=str(tmp_path / name))
        assert np.array_equal(embeddings_of(images, other), embeddings_of(images, first))
    assert other.network == first.network


@pytest.mark.slow
def test_a_network_that_cannot_be_used_is_refused_with_the_cause(tmp_path):
    study, weights = frozen_tiles(tmp_path, 0), safetensors.torch.load_file(network_file(tmp_path))
    shutil.copy(network_file(tmp_path), tmp_path / "unnamed.safetensors")
    shutil.copy(network_file(tmp_path), tmp_path / "resnet18.a1_in1k.safetensors")
    (tmp_path / "cut").mkdir()
    safetensors.torch.save_file(
        {key: part for key, part in weights.items() if key != "bn1.bias"}, tmp_path / f"cut/{RESNET}.safetensors"
    )
    (tmp_path / "damaged.pth").write_bytes(b"not weights")
    torch.save(Resnet3d().backbone(0).module.state_dict(), tmp_path / "3d.pth")
    saved_by_transformers(tmp_path / "own", "ViT", model_type="its_own")
    saved_by_transformers(tmp_path / "deeper", "ViT", num_hidden_layers=3)
    causes = {
        "./absent": "no file or folder",
        "unnamed.safetensors": "does not say which network",
        "resnet18.a1_in1k.safetensors": "of another network",
        f"./cut/{RESNET}.safetensors": "of another network",
        "./deeper": "of another network",
        "damaged.pth": "is damaged",
        "3d.pth": "is for scans",
        "./own": "own code is never run",
        "./cut": "has no config.json",
        "resnet18.a1_in1": 'Did you mean "resnet18.a1_in1k"',
        "medicalnet-11": "no such ResNet",
    }
    for name, cause in causes.items():
        with pytest.raises(StudyError, match=cause):
            pinned(load_study(frozen_tiles(tmp_path, 0, preprocess={"embedding": name})))
    with pytest.raises(StudyError, match="could name a network on the Hub"):
        load_study(frozen_tiles(tmp_path, 0, "own/config.json"))
    pin = settings_of(study := frozen_tiles(tmp_path, 0)).network.model_dump() | {"sha256": "0" * 64}
    with pytest.raises(StudyError, match="The study pins 000000000000"):
        pinned(load_study(study, {"networks": {f"{RESNET}.safetensors": pin}}))


def test_an_image_is_embedded_once_and_no_other_image_or_core_changes_its_features(tmp_path, embedded):
    settings, images = settings_of(frozen_tiles(tmp_path, 0)), tiles(tmp_path)
    with using_jobs(2):
        together = embeddings_of(images, settings)
    (tmp_path / "alone/blue").mkdir(parents=True)
    shutil.copy(images[1].files.image, tmp_path / "alone/blue")
    assert np.array_equal(embeddings_of(read(tmp_path / "alone")[0].parsed.images, settings)[0], together[1])
    embedded.clear()
    Image.new("RGB", (40, 40), "red").save(tmp_path / "tiles/brown/Z.png")
    assert np.array_equal(embeddings_of(tiles(tmp_path), settings)[:4], together) and embedded == ["brown/Z.png"]
    for other in ({"size": 40}, {"normalise": "none"}, {"embedding": str(network_file(tmp_path / "other", seed=1))}):
        assert not np.allclose(embeddings_of(images, settings_of(tmp_path / "study.toml", **other)), together)


def test_an_image_that_has_gone_is_erased_and_a_damaged_cache_is_made_again(tmp_path, embedded):
    settings, images = settings_of(frozen_tiles(tmp_path, 0)), tiles(tmp_path)
    first, file = embeddings_of(images, settings), images[0].among.folder / ".embeddings"
    assert first[0].astype(np.float32).tobytes() in file.read_bytes()
    images[0].files.image.unlink()
    tiles(tmp_path)
    assert first[0].astype(np.float32).tobytes() not in file.read_bytes()
    content = file.read_bytes()
    for damaged, again in (
        (content.replace(first[1].astype(np.float32).tobytes()[:64], b"\7" * 64), 1),
        (b"?" * 999, 3),
    ):
        file.write_bytes(damaged)
        embedded.clear()
        assert np.array_equal(embeddings_of(tiles(tmp_path), settings), first[1:]) and len(embedded) == again


def test_writers_side_by_side_and_one_that_stops_lose_nothing(tmp_path):
    rows = {str(at): np.full(8, at, np.float32) for at in range(8)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: store(tmp_path, "recipe", {name: rows[name]}), rows))
    unfinished = sqlite3.connect(tmp_path / ".embeddings")
    unfinished.execute("DELETE FROM embeddings")
    unfinished.close()
    np.testing.assert_equal(stored(tmp_path, "recipe"), rows)


def test_slices_stand_for_equal_shares_of_the_mask_or_of_the_tissue():
    scan = np.full((4, 4, 5), np.nan)
    scan[:1, :2, 1], scan[:, :, 2], scan[:3, :2, 3] = 0.0, 0.5, 1.0  # areas of 2, 16 and 6
    places, weights = chosen_slices(scan, 12)
    assert places.tolist() == [1, 2, 3] and weights.tolist() == [1 / 12, 8 / 12, 3 / 12]
    assert chosen_slices(np.nan_to_num(scan), 11).places.tolist() == [2, 3]
    assert chosen_slices(np.zeros((2, 2, 3)), 1).places.tolist() == [1]


def test_a_slice_is_shown_as_radiologists_see_it_and_in_proportion():
    slices = torch.zeros(8, 2, 1)
    slices[6:, 1] = 1  # at the patient's right and front
    (picture,) = as_pictures(slices, (1, 2), 8)[:, 0]
    assert picture[2:4, :2].min() > 0.7 and picture.sum() == pytest.approx(4)
    assert as_slices(picture[None, None], (8, 2), (1, 2)).argmax() in (13, 15)


@pytest.mark.slow
def test_a_scan_has_the_mean_of_its_slices_or_the_pool_of_a_3d_network(tmp_path):
    study = frozen_scans(tmp_path, 2, preprocess={"slices": 1, "normalise": "none"})
    images, settings = scans(study), settings_of(study)
    scan = rendered(images, settings.rendering())[0].astype(np.float32)
    areas = np.isfinite(scan).sum(axis=(0, 1))
    middle = np.nan_to_num(scan[..., np.searchsorted(areas.cumsum(), areas.sum() / 2)])
    picture = as_pictures(torch.tensor(middle)[..., None], (1, 1), 32).expand(-1, 3, -1, -1)
    module = timm.create_model(RESNET, checkpoint_path=network_file(tmp_path)).eval()
    mean, std = (torch.tensor(module.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
    expected = module.forward_head(module.forward_features((picture - mean) / std), pre_logits=True).detach()
    np.testing.assert_allclose(embeddings_of(images[:1], settings), expected, rtol=1e-3, atol=1e-5)

    module = Resnet3d(dilated=True).backbone(0).module.eval()
    torch.save(
        {"state_dict": {f"module.{key}": part for key, part in module.state_dict().items()}}, tmp_path / "3d.pth"
    )
    settings = settings_of(study, embedding=str(tmp_path / "3d.pth"), size="largest", normalise="standard")
    standard = np.nan_to_num((scan - np.nanmean(scan)) / np.nanstd(scan))
    expected = module(torch.tensor(standard)[None, None]).detach()
    np.testing.assert_allclose(embeddings_of(images[:1], settings), expected, rtol=1e-3, atol=1e-4)
