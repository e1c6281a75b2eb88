"""Stain normalisation for haematoxylin and eosin (Macenko et al. 2009), towards fixed reference stains."""

import numpy as np
from numpy.typing import NDArray

# The usual reference: each stain's optical density in red, green and blue, and its 99th percentile of concentration.
REFERENCE = np.array([[0.5626, 0.2159], [0.7201, 0.8012], [0.4062, 0.5581]])
STRONGEST = np.array([1.9705, 1.0308])
_LIGHT = 240.0
_FAINTEST = 0.15  # optical density
_LEAST_TISSUE = 0.1  # of the pixels
_LEAST_ANGLE = 0.02  # radians between the stains


def macenko(picture: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Normalises a tile's stains. One with too little tissue or one colour has no two stains, and is unchanged."""
    density = -np.log((picture.reshape(-1, 3) + 1.0) / _LIGHT)
    tissue = density[(density >= _FAINTEST).all(axis=1)]
    if len(tissue) < max(_LEAST_TISSUE * len(density), 10):
        return picture
    # About zero, not about the mean: both stains are directions from no stain at all.
    plane = np.linalg.eigh(tissue.T @ tissue)[1][:, :0:-1]
    plane = plane * np.where(plane[0] < 0, -1, 1)
    along, across = (tissue @ plane).T
    angles = np.percentile(np.arctan2(across, along), [1, 99])
    if angles[1] - angles[0] < _LEAST_ANGLE:
        return picture
    stains = plane @ np.array([np.cos(angles), np.sin(angles)])
    # Haematoxylin takes out more red.
    stains = stains[:, np.argsort(-stains[0])]
    amounts = density @ np.linalg.pinv(stains).T
    amounts *= STRONGEST / np.maximum(np.percentile(amounts, 99, axis=0), _FAINTEST)
    light = _LIGHT * np.exp(-np.maximum(amounts @ REFERENCE.T, -1)) - 1
    return np.asarray(np.rint(light.clip(0, 255)).reshape(picture.shape), dtype=np.uint8)
