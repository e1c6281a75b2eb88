"""Runs a frozen network on images. Each goes through alone, so that no other image can change its rounding."""

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedstudy.cores import side_by_side
from fedstudy.data.imaging.cache import Image
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.federation.computing import Work
from fedstudy.models.frozen.frozen_module import Frozen, built
from fedstudy.models.frozen.packed_network import KEY, read_packed
from fedstudy.models.frozen.slicing import as_pictures, chosen_slices
from fedstudy.models.imaging.device import device_for, keep_freed_memory
from fedstudy.models.imaging.feed import Augmenting, fed, normalised_scans
from fedstudy.preprocess.images.augment import Copy
from fedstudy.preprocess.images.pixels import Pixels
from fedstudy.preprocess.preprocess_settings import SLICES, Preprocess
from fedstudy.problems import Problem, StudyError

_MOST_VOXELS = 2_000_000  # larger scans would need too much memory side by side
_SLICES_AT_ONCE = 16


class Views(NamedTuple):
    """What a network is shown of one image: the picture, the scan, or some slices of it."""

    inputs: Tensor  # [view, channel, ...space]
    weights: Tensor  # [view]: its share of the image's features
    places: list[int] | None = None  # those of any slices


class Embedder:
    def __init__(self, settings: Preprocess, network: Path, work: Work = "embedding") -> None:
        """Raises StudyError unless the file holds the network that the settings pin."""
        assert settings.network
        self.settings, self._in_3d = settings, settings.network.sees_volumes
        self.module = frozen_on(device_of(settings, network, work), settings, network)
        if self.module.features != settings.network.features:
            raise StudyError(Problem(KEY, "The network has other features than [networks] says.", "Remove its pin."))

    def views(self, image: NDArray[Any], augmenting: Augmenting = None) -> Views:
        """Takes what `Pixels.one` gives."""
        module, settings = self.module, self.settings
        if not settings.spacing or self._in_3d:
            return Views(fed(module, image[None], settings, augmenting).contiguous(), module.mean.new_ones(1))
        places, weights = chosen_slices(image, settings.slices or SLICES)
        scan = normalised_scans(torch.from_numpy(image).to(module.mean.device)[None, None], settings)[0, 0]
        pictures = as_pictures(scan[..., places], tuple(settings.spacing), settings.side)
        if settings.normalise == "none":
            pictures = (pictures - module.mean[:, None, None]) / module.std[:, None, None]
        return Views(pictures, torch.tensor(weights).to(pictures), places.tolist())

    def features(self, image: NDArray[Any], augmenting: Augmenting = None) -> NDArray[np.float32]:
        """Returns the features of what `Pixels.one` gives. Slices have the mean of theirs."""
        with torch.no_grad():
            inputs, weights, _ = self.views(image, augmenting)
            each = torch.cat([self.module(some) for some in torch.split(inputs, _SLICES_AT_ONCE)])
            return np.asarray((each * weights[:, None]).sum(dim=0).cpu().numpy())

    def of(self, images: Sequence[Image], copy: Copy | None = None) -> NDArray[np.float32]:
        """Returns features [row, feature]. Each image has one thread, so the number of cores changes no number."""
        found, threads = np.empty((len(images), self.module.features), np.float32), torch.get_num_threads()
        pixels = Pixels.to_embed(np.array(images), self.settings)

        def embed(row: int) -> None:
            stop_if_cancelled()
            torch.set_num_threads(threads if row in large else 1)
            found[row] = self.features(pixels.one(row), copy.augmenting(images[row].entry.digest) if copy else None)

        shapes = (pixels.box or image.among.stack(pixels.rendering).shapes[image.slot] for image in images)
        large = {row for row, shape in enumerate(shapes) if self._in_3d and math.prod(shape) > _MOST_VOXELS}
        keep_freed_memory()
        try:
            side_by_side(embed, [row for row in range(len(images)) if row not in large], self.module.mean.is_cpu)
            for row in large:
                embed(row)
        finally:
            torch.set_num_threads(threads)
        if not np.isfinite(found).all():
            raise StudyError(Problem(KEY, "The network gives features that are not finite.", "Use another network."))
        return found


def device_of(settings: Preprocess, network: Path, work: Work = "embedding") -> torch.device:
    """Returns the first device that can do this work with the network."""
    assert settings.network
    digest, explains = settings.network.sha256, work == "explaining"
    space = (16, 16, 16) if settings.network.sees_volumes else (settings.side, settings.side)

    def rehearsal(where: torch.device) -> float:
        blank = torch.zeros(1, 1, *space, device=where, requires_grad=explains)
        with torch.set_grad_enabled(explains):
            total = frozen_on(where, settings, network)(blank).sum()
            return float(torch.autograd.grad(total, blank)[0].sum() if explains else total)

    return device_for(work, (digest, space), rehearsal)


def frozen_on(where: torch.device, settings: Preprocess, network: Path) -> Frozen:
    """Returns the pinned network from this file. The module is shared, and must not be changed."""
    assert settings.network
    return _module(network, settings.network.sha256, settings.side, where)


@lru_cache(maxsize=1)
def _module(network: Path, digest: str, side: int, where: torch.device) -> Frozen:
    if (packed := read_packed(network, digest)) is None:
        remedy = "Run the study again, or for a saved model copy its whole folder again."
        raise StudyError(Problem(str(network), "This network is missing or damaged.", remedy))
    return built(packed, side).to(where)
