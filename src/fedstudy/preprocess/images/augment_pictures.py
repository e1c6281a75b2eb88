"""Augments pictures, a whole batch at once."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedstudy.arrays import Floats
from fedstudy.data.imaging.pictures.stains import REFERENCE
from fedstudy.preprocess.images.augment import Augment

SHIFT = 0.1  # of the side

# Columns of optical density. Ruifrok and Johnston's are for haematoxylin, eosin and DAB.
_HED = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]]).T
# Haematoxylin, eosin, and what neither explains.
_HE = np.column_stack([REFERENCE, np.cross(*REFERENCE.T)])


class Jitter(NamedTuple):
    """How each stain's amount changes, as in Tellez et al. 2018."""

    stains: Floats
    factor: float  # it is multiplied by 1 plus or minus up to this
    offset: float  # and moved by up to this optical density


JITTERS = {
    "histology": Jitter(_HE, 0.2, 0.05),
    "hed-light": Jitter(_HED, 0.05, 0.05),
    "hed-strong": Jitter(_HED, 0.2, 0.2),
}


def augmented_pictures(pictures: Tensor, augment: Augment, rng: np.random.Generator) -> Tensor:
    """Takes and returns pictures [row, y, x, colour] from 0 to 255."""
    count, side = len(pictures), pictures.shape[1]

    def chosen() -> np.ndarray:
        return rng.random((count, 1)) < augment.probability

    # Shifts, flips and quarter turns only choose which pixel goes where, so one look-up does them all.
    reach = round(SHIFT * side)
    places = np.arange(side) + (rng.integers(-reach, reach + 1, (2, count, 1)) * chosen())
    places = np.where(places < 0, -1 - places, np.where(places >= side, 2 * side - 1 - places, places))
    ys, xs = (np.where((rng.random((count, 1)) < 0.5) & chosen(), own[:, ::-1], own) for own in places)
    source = ys[:, :, None] * side + xs[:, None, :] + np.arange(count)[:, None, None] * side**2
    if jitter := JITTERS.get(augment.preset):
        source = np.where(((rng.random((count, 1)) < 0.5) & chosen())[..., None], source.mT, source)
    moved = pictures.reshape(-1, 3)[torch.from_numpy(np.ascontiguousarray(source)).to(pictures.device)].float()
    if not jitter:
        return moved
    jittered, stains = chosen(), jitter.stains / np.linalg.norm(jitter.stains, axis=0)
    factors, offsets = (rng.uniform(-most, most, (count, 3)) * jittered for most in (jitter.factor, jitter.offset))
    mixing = (stains * (1 + factors)[:, None]) @ np.linalg.inv(stains)
    mix, add = (torch.tensor(array).to(moved) for array in (mixing.mT, (offsets @ stains.T)[:, None]))
    density = torch.baddbmm(add, -((moved + 1) / 256).log().flatten(1, 2), mix)
    return ((-density).exp() * 256 - 1).clamp(0, 255).view_as(moved)
