"""LIME for pictures (Ribeiro et al. 2016), which regresses the log odds on which superpixels are shown."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from skimage.segmentation import slic
from sklearn.linear_model import Ridge

from fedstudy.arrays import Floats, Ints, Mask

KEPT, COLOURED = 5, 10  # superpixels
_MOST_SUPERPIXELS, _LEAST_SIDE = 50, 8
_KERNEL_WIDTH = 0.25


class Lime(NamedTuple):
    superpixels: Ints  # [y, x]
    weights: Floats  # by superpixel

    @property
    def kept(self) -> Mask:
        """The pixels that speak most for the class."""
        first = np.argsort(-self.weights)[:KEPT]
        return np.isin(self.superpixels, first[self.weights[first] > 0])

    @property
    def evidence(self) -> Floats:
        """Each pixel's weight, or 0 outside the superpixels that matter most either way."""
        strongest = np.argsort(np.argsort(-np.abs(self.weights))) < COLOURED
        return np.asarray((self.weights * strongest)[self.superpixels])


def lime(
    picture: NDArray[np.uint8],
    log_odds: Callable[[NDArray[np.uint8]], Floats],
    samples: int,
    at_once: int,
    rng: np.random.Generator,
) -> Lime:
    wanted = int(np.clip((len(picture) // _LEAST_SIDE) ** 2, 4, _MOST_SUPERPIXELS))
    superpixels = slic(picture, n_segments=wanted, compactness=20, sigma=1, start_label=0)
    shown = rng.random((samples, superpixels.max() + 1)) < 0.5
    shown[0] = True
    # One colour hides them all. With each superpixel's own mean, an even patch would still be seen.
    blank = np.median(picture.reshape(-1, 3), axis=0).astype(np.uint8)
    blocks = (shown[first : first + at_once, superpixels, None] for first in range(0, samples, at_once))
    scores = np.concatenate([log_odds(np.where(block, picture, blank)) for block in blocks])
    distances = 1 - np.sqrt(shown.mean(axis=1))
    fit = Ridge(alpha=1).fit(shown, scores, sample_weight=np.exp(-((distances / _KERNEL_WIDTH) ** 2) / 2))
    return Lime(superpixels, fit.coef_)
