"""The presets, against plain numpy, scipy and MONAI."""

from itertools import product

import numpy as np
import pytest
import torch
from monai.transforms import RandBiasField
from scipy import ndimage

from fedstudy.preprocess.images.augment import Augment
from fedstudy.preprocess.images.augment_pictures import augmented_pictures
from fedstudy.preprocess.images.augment_scans import augmented_scans, bias_fields, warped

PICTURE = np.random.default_rng(0).integers(256, size=(20, 20, 3), dtype=np.uint8)


def pictures(count=200, picture=PICTURE, **augment):
    batch = torch.from_numpy(np.stack([picture] * count))
    return augmented_pictures(batch, Augment(**augment), np.random.default_rng(1)).numpy()


def test_basic_is_a_shift_of_a_tenth_and_both_flips():
    padded = np.pad(PICTURE, [(2, 2), (2, 2), (0, 0)], mode="symmetric")
    every = {
        padded[y : y + 20, x : x + 20][::down, ::across].tobytes(): (y, x, down, across)
        for y, x, down, across in product(range(5), range(5), (1, -1), (1, -1))
    }
    drawn = np.array([every[one.astype(np.uint8).tobytes()] for one in pictures()])
    assert [len(set(column)) for column in drawn.T] == [5, 5, 2, 2]


def test_histology_also_turns_and_restains():
    stripes = np.broadcast_to(np.where(np.arange(20)[:, None] % 4 < 2, [120, 60, 150], [230, 150, 200]), (20, 20, 3))
    found = pictures(picture=stripes.astype(np.uint8), preset="histology")
    assert 70 < (np.ptp(found[:, 0], axis=1).max(axis=1) < 1).sum() < 130
    darkest = found.min(axis=(1, 2))
    np.testing.assert_allclose(darkest.mean(axis=0), [120, 60, 150], atol=3)
    assert darkest.std(axis=0).min() > 4


@pytest.mark.parametrize("preset", ["basic", "histology"])
def test_probability_0_changes_no_picture(preset):
    np.testing.assert_allclose(pictures(3, preset=preset, probability=0), np.stack([PICTURE] * 3), atol=0.01)


def blob(shape, centre):
    return np.exp(-((np.moveaxis(np.indices(shape), 0, -1) - centre) ** 2).sum(axis=-1) / 4).astype(np.float32)


def test_one_affine_zooms_turns_in_millimetres_and_moves():
    # 8 mm along x from the centre. Zoomed by 1.5 and turned a quarter about z, it is 12 mm along y: 6 voxels.
    scan = torch.from_numpy(blob((33, 25, 17), (24, 12, 8)))[None, None]
    moved = warped(scan, (1, 2, 3), np.array([[1.5]]), np.array([[0, 0, 90.0]]), np.array([[3.0, -1.0, 2.0]]))
    np.testing.assert_allclose(ndimage.center_of_mass(moved[0, 0].numpy()), (16 + 3, 12 + 6 - 1, 8 + 2), atol=0.1)


def test_the_bias_field_is_monais():
    terms = np.indices((4, 4, 4)).sum(axis=0) <= 3
    coefficients = np.random.default_rng(0).uniform(0, 0.1, terms.shape) * terms
    theirs = RandBiasField()._generate_random_field((9, 7, 5), 3, coefficients[terms].tolist())
    ours = bias_fields(coefficients[None], torch.zeros(1, 1, 9, 7, 5))
    np.testing.assert_allclose(ours[0, 0], np.exp(theirs), rtol=1e-5)


@pytest.mark.parametrize(("preset", "reach"), [("basic", 5), ("strong", 20), ("extended", 20)])
def test_each_preset_moves_a_scan_as_far_as_it_says_and_never_out_of_a_small_box(preset, reach):
    shape, centre = (101, 31, 15), (50, 15, 7)
    scans = torch.from_numpy(blob(shape, centre) * 1e4).expand(25, 1, *shape)
    found = augmented_scans(scans, (1, 1, 1), Augment(preset=preset), np.random.default_rng(0))
    peaks = np.array(np.unravel_index(found.flatten(1).argmax(dim=1).numpy(), shape)).T - centre
    np.testing.assert_allclose(np.abs(peaks).max(axis=0), [reach, min(reach, 6), 3], rtol=0.15)
    untouched = augmented_scans(scans[:2], (1, 1, 1), Augment(preset=preset, probability=0), np.random.default_rng(0))
    np.testing.assert_allclose(untouched, scans[:2], atol=0.1)


def test_each_step_has_the_given_probability():
    found = augmented_scans(
        torch.zeros(400, 1, 24, 24, 24), (1, 1, 1), Augment(probability=0.3), np.random.default_rng(0)
    )
    assert (found.flatten(1).std(dim=1) > 0).float().mean() == pytest.approx(0.3, abs=0.06)
    # Interpolation smooths the noise, so the roughest scan is one that was not moved.
    assert found.flatten(1).std(dim=1).max() == pytest.approx(0.1, rel=0.03)
