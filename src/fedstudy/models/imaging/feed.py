"""Turns cached images into what a network is shown, on its device."""

from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedstudy.models.imaging.image_module import ImageModule
from fedstudy.preprocess.images.augment import Augment
from fedstudy.preprocess.images.augment_pictures import augmented_pictures
from fedstudy.preprocess.images.augment_scans import augmented_scans
from fedstudy.preprocess.preprocess_settings import Preprocess

Augmenting = tuple[Augment, np.random.Generator] | None

_BLANK_SCAN = 32  # voxels


class Normalising(Protocol):
    """A module, with the mean and SD of the inputs that it was trained on, by channel."""

    mean: Tensor
    std: Tensor


def fed(module: Normalising, batch: NDArray[Any], settings: Preprocess, augmenting: Augmenting = None) -> Tensor:
    """Returns normalised images [row, channel, ...space] from what `Pixels.batch` gives."""
    images = torch.from_numpy(batch).to(module.mean.device)
    if settings.spacing:
        scans = normalised_scans(images[:, None], settings)
        return augmented_scans(scans, settings.rendering().spacing, *augmenting) if augmenting else scans
    pictures = (augmented_pictures(images, *augmenting) if augmenting else images.float()) / 255
    if settings.normalise == "standard":
        spread, mean = torch.std_mean(pictures, (1, 2, 3), keepdim=True)
        pictures = (pictures - mean) / spread.clamp_min(1 / 255)
    elif settings.normalise != "none":
        pictures = (pictures - module.mean) / module.std
    return pictures.permute(0, 3, 1, 2)


def blank(module: ImageModule, augment: Augment | None = None) -> Tensor:
    """Returns two images of no patient, fed by every step that real ones could take, to try a device on."""
    side, rng = int(module.width), np.random.default_rng(0)
    augmenting = (augment.model_copy(update={"probability": 1.0}), rng) if augment else None
    if side:
        return fed(
            module,
            rng.integers(256, size=(2, side, side, 3), dtype=np.uint8),
            Preprocess(normalise="standard"),
            augmenting,
        )
    scans = rng.random((2, *[_BLANK_SCAN] * 3), dtype=np.float32)
    return fed(module, scans, Preprocess(normalise="standard", spacing=[1.0] * 3), augmenting)


def blank_columns(module: ImageModule) -> Tensor | None:
    """Returns the columns of `blank`'s two rows, if the network is shown any."""
    return torch.zeros(2, module.columns.in_features) if module.columns else None


def normalised_scans(scans: Tensor, settings: Preprocess) -> Tensor:
    """Normalises each scan by its voxels inside the mask. Those outside, which are NaN, become 0."""
    if settings.normalise == "standard":
        over = (1, 2, 3, 4)
        scans = scans - scans.nanmean(over, keepdim=True)
        scans /= scans.square().nanmean(over, keepdim=True).sqrt().clamp_min(1e-3)
    return scans.nan_to_num()
