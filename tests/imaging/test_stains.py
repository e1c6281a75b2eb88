"""Reinhard's normalisation, HED jitter, and augmented copies for embeddings."""

import numpy as np
import pytest
import torch
from consortium import Consortium
from frozen import VIT, frozen_scans, frozen_tiles, mixed_study
from images import tile_study
from sklearn.linear_model import LogisticRegression
from studies import rows

import fedstudy
from fedstudy.arrays import pick
from fedstudy.data.imaging.pictures.stains import LAB_MEANS, LAB_SDS, reinhard
from fedstudy.data.records import Part, Rows
from fedstudy.models.frozen.embedder import Embedder
from fedstudy.models.frozen.embeddings import embeddings_of
from fedstudy.preprocess.images.augment import Augment, Copy
from fedstudy.preprocess.images.augment_pictures import augmented_pictures
from fedstudy.preprocess.images.feature_steps import copied
from fedstudy.study.loading.load import load_study

# A fifth is nuclei. With a long tail of light pixels instead, some would be cut off at white.
AMOUNTS = np.random.default_rng(0).uniform([0.2, 0.5], [0.3, 0.6], (32, 32, 2))
AMOUNTS[::5] += [0.9, 0.6]
ATTENTION = {"model": {"type": "attention", "l2": None}, "methods": {"fedavg": {}}, "data": {"pool": "patient"}}
RUIFROK = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
RUIFROK /= np.linalg.norm(RUIFROK, axis=1, keepdims=True)


def stained(strengths=(1, 1), light=240):
    return np.rint(light * np.exp(-(AMOUNTS * strengths) @ RUIFROK[:2])).astype(np.uint8)


def lab(picture):
    """Equations 4 to 6 of Reinhard et al. 2001, with natural logarithms."""
    red, green, blue = picture.reshape(-1, 3).T.astype(float)
    long = np.log(0.3811 * red + 0.5783 * green + 0.0402 * blue)
    medium = np.log(0.1967 * red + 0.7244 * green + 0.0782 * blue)
    short = np.log(0.0241 * red + 0.1288 * green + 0.8444 * blue)
    return np.array([(long + medium + short) / 3**0.5, (long + medium - 2 * short) / 6**0.5, (long - medium) / 2**0.5])


def test_reinhard_gives_two_stainings_the_references_means_and_sds():
    pale, dark = stained((0.8, 0.9)), stained((1.3, 1.4), 220)
    for picture in (pale, dark):
        np.testing.assert_allclose(lab(reinhard(picture)).mean(axis=1), LAB_MEANS, atol=0.01)
        np.testing.assert_allclose(lab(reinhard(picture)).std(axis=1), LAB_SDS, rtol=0.03)
    assert np.abs(reinhard(pale) - reinhard(dark).astype(int)).mean() < 4 < 30 < np.abs(pale - dark.astype(int)).mean()


def test_reinhard_leaves_the_background_out_and_makes_no_tissue_of_noise():
    framed = np.pad(stained(), [(0, 32), (0, 0), (0, 0)], constant_values=245)
    assert (reinhard(framed)[:32] == reinhard(stained())).all() and (reinhard(framed)[32:] == 245).all()
    noise = np.random.default_rng(0).integers(2, size=(32, 32, 3), dtype=np.uint8)
    assert (reinhard(244 + noise) == 244 + noise).all() and reinhard(150 + noise).std(axis=(0, 1)).max() < 15


@pytest.mark.parametrize(("preset", "sigma"), [("hed-light", 0.05), ("hed-strong", 0.2)])
def test_hed_jitter_scales_and_moves_each_stain_within_tellezs_ranges(preset, sigma):
    amounts = np.array([[0.5, 0.5, 0.4], [0.9, 0.9, 0.8]])
    picture = (256 * np.exp(-amounts @ RUIFROK) - 1)[np.indices((4, 4)).sum(axis=0) % 2]
    found = augmented_pictures(
        torch.tensor(np.stack([picture] * 400)), Augment(preset=preset), np.random.default_rng(0)
    )
    changed = (-np.log((found.numpy() + 1) / 256) @ np.linalg.inv(RUIFROK)).reshape(400, -1, 3)
    factors = np.ptp(changed, axis=1) / np.ptp(amounts, axis=0)
    for drawn in (factors - 1, changed.min(axis=1) - factors * amounts[0]):
        np.testing.assert_allclose([-drawn.min(axis=0), drawn.max(axis=0)], sigma, rtol=0.04)
        assert abs(np.corrcoef(drawn.T)[0, 1]) < 0.2


def test_a_feature_that_only_a_few_copies_have_keeps_the_originals_values():
    rng, places = np.random.default_rng(0), np.arange(40)
    own = Rows(rng.normal(size=(40, 2)), places % 2, places, places, places // 20)
    features = rng.normal(size=(40, 2))
    features[4:20, 1] = 0
    found = copied(own, features, 2, 5, False)
    assert (found[:20, 1] == own.features[:20, 1]).all()
    assert (found[20:] == features[20:]).all() and (found[:, 0] == features[:, 0]).all()


@pytest.mark.slow
def test_copies_are_embedded_once_and_only_training_rows_have_them(tmp_path, monkeypatch):
    seen, embed = [], Embedder.of

    def counted(self, images, copy=None):
        seen.extend((image.entry.digest, copy) for image in images)
        return embed(self, images, copy)

    monkeypatch.setattr(Embedder, "of", counted)
    monkeypatch.setenv("FEDSTUDY_CACHE", str(tmp_path / "cache"))
    changes = {
        "model": {"l2": 3.0},
        "methods": {"exact": {}, "plain": {"type": "exact", "preprocess": {"copies": False}}},
    }
    study = frozen_tiles(tmp_path, 40, VIT, preprocess={"copies": ["hed-strong", "hed-strong"]}, **changes)
    results = fedstudy.run(study, tmp_path / "out")
    sites, each = Consortium(study), [Copy("hed-strong", 0), Copy("hed-strong", 1)]
    arm, fit = sites.variant.arms["exact"], sites.fit("exact").shared
    held_out = {image.entry.digest for image in sites.sites["holdout"].cohort.records.images}
    assert len(seen) == len(set(seen)) == 80 + 2 * 60 and not any(copy and key in held_out for key, copy in seen)

    trained = Rows.join([site.rows(sites.trials[0], Part.TRAIN) for site in sites.sites.values()])
    plain, *copies = (embeddings_of(trained.images, arm.preprocess, copy=copy) for copy in (None, *each))
    assert min(np.abs(copies[0] - other).mean() for other in (plain, copies[1])) > 0.01
    inputs = (np.vstack([plain, *copies]) - plain.mean(axis=0)) / plain.std(axis=0)
    expected = LogisticRegression(C=1 / 3, tol=1e-10, max_iter=5000).fit(inputs, np.tile(trained.labels, 3))
    images = sites.sites["holdout"].cohort.records.images
    tested = (embeddings_of(images, arm.preprocess) - plain.mean(axis=0)) / plain.std(axis=0)
    logits = fit.logits(arm.model, tested[None].astype(np.float32))[0]
    np.testing.assert_allclose(logits[:, 1] - logits[:, 0], expected.decision_function(tested), atol=2e-3)

    assert pick(fit.preprocessing, 0)["strata"].sum() == len(trained)
    counts = [
        rows(results.confusion, method=name, site="all").groupby("part")["count"].sum() for name in changes["methods"]
    ]
    assert counts[0].equals(counts[1])
    page = (results.folder / "report.html").read_text(encoding="utf-8")
    assert "2 augmented copies of each training picture, by “hed-strong”" in page


@pytest.mark.slow
def test_copies_are_refused_where_they_have_no_meaning(tmp_path):
    copies = {"copies": "hed-light"}
    for study, said in (
        (tile_study(tmp_path / "a", 2, preprocess=copies), "only for an embedding"),
        (mixed_study(tmp_path / "b", 2, preprocess=copies | {"predictors": "both"}), "columns once more"),
        (frozen_tiles(tmp_path / "e", 2, preprocess=copies, **ATTENTION), "attention cannot learn from copies"),
        (frozen_tiles(tmp_path / "c", 2, preprocess={"copies": ["extended"]}), "is not for 2D images"),
        (frozen_scans(tmp_path / "d", 0, preprocess={"copies": ["basic"]}), "not for 3D scans"),
    ):
        with pytest.raises(fedstudy.StudyError, match=said):
            load_study(study)
