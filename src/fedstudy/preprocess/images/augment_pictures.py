"""Augments pictures, a whole batch at once."""

import numpy as np
import torch
from torch import Tensor

from fedstudy.data.imaging.pictures.stains import REFERENCE
from fedstudy.preprocess.images.augment import Augment

SHIFT = 0.1  # of the side
STAIN = 0.2  # each stain's strength is multiplied by 1 plus or minus up to this
STAIN_OFFSET = 0.05  # and moved by up to this optical density

# Haematoxylin, eosin, and what neither explains.
_STAINS = np.column_stack([REFERENCE, np.cross(*REFERENCE.T) / np.linalg.norm(np.cross(*REFERENCE.T))])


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
    if augment.preset == "histology":
        source = np.where(((rng.random((count, 1)) < 0.5) & chosen())[..., None], source.mT, source)
    moved = pictures.reshape(-1, 3)[torch.from_numpy(np.ascontiguousarray(source)).to(pictures.device)].float()
    if augment.preset != "histology":
        return moved
    jittered = chosen()
    factors, offsets = (rng.uniform(-most, most, (count, 3)) * jittered for most in (STAIN, STAIN_OFFSET))
    mixing = (_STAINS * (1 + factors)[:, None]) @ np.linalg.inv(_STAINS)
    mix, add = (torch.tensor(array).to(moved) for array in (mixing.mT, (offsets @ _STAINS.T)[:, None]))
    density = torch.baddbmm(add, -((moved + 1) / 256).log().flatten(1, 2), mix)
    return ((-density).exp() * 256 - 1).clamp(0, 255).view_as(moved)
