"""A network on bags of images: its head is shown the mean of their embeddings."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedstudy.arrays import Ints
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.models.imaging.feed import Augmenting, fed
from fedstudy.models.imaging.image_module import ImageModule
from fedstudy.preprocess.images.pixels import Pixels

Embed = Callable[[Ints], Tensor]  # from rows to their embeddings


def of_every_image(pixels: Pixels, embed: Embed, at_once: int) -> Embed:
    """Returns the bags' means, given the embeddings of `pixels.unpacked`. It holds `at_once` images at a time."""
    places = pixels.unpacked[1]

    def mean(own: Ints) -> Tensor:
        stop_if_cancelled()
        sums = [embed(own[first : first + at_once]).sum(0) for first in range(0, len(own), at_once)]
        return torch.stack(sums).sum(0) / len(own)

    return lambda rows: torch.stack([mean(places[row]) for row in rows])


def through_backbone(module: ImageModule, pixels: Pixels, augmenting: Augmenting = None) -> Embed:
    """Returns the embeddings of `pixels.unpacked`, computed as they are asked for."""
    return lambda rows: module.embed(fed(module, pixels.unpacked[0].batch(rows), pixels.settings, augmenting))


def of_drawn_images(pixels: Pixels, embed: Embed, most: int, rng: np.random.Generator) -> Embed:
    """Returns the means of at most so many images of each bag, which are drawn afresh for each step of training."""
    places = pixels.unpacked[1]

    def means(rows: Ints) -> Tensor:
        drawn = [rng.permutation(places[row])[:most] for row in rows]
        # They pass as one batch, so that BatchNorm does not normalise each patient by their own images.
        embedded = embed(np.concatenate(drawn))
        return torch.stack([own.mean(0) for own in torch.split(embedded, list(map(len, drawn)))])

    return means
