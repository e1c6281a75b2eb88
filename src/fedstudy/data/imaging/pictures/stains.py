"""Stain normalisation for haematoxylin and eosin towards a fixed reference, so that it needs no other site's slides."""

import numpy as np
from numpy.typing import NDArray

# The usual reference: each stain's optical density in red, green and blue, and its 99th percentile of concentration.
REFERENCE = np.array([[0.5626, 0.2159], [0.7201, 0.8012], [0.4062, 0.5581]])
STRONGEST = np.array([1.9705, 1.0308])
# The means and SDs of slide TCGA-A2-A3XS, in Ruderman's l, alpha and beta with natural logarithms, as in HistomicsTK.
LAB_MEANS, LAB_SDS = np.array([[8.74108109, -0.12440419, 0.0444982], [0.6135447, 0.10989545, 0.0286032]])
_TO_CONES = np.array([[0.3811, 0.5783, 0.0402], [0.1967, 0.7244, 0.0782], [0.0241, 0.1288, 0.8444]])
_TO_LAB = np.array([[1, 1, 1], [1, 1, -2], [1, -1, 0]]) / np.sqrt([[3], [6], [2]])
_MOST_STRETCH = 10.0  # a tile of nearly one colour would otherwise turn into its noise
_LIGHT = 240.0
_FAINTEST = 0.15  # optical density
_LEAST_TISSUE = 0.1  # of the pixels
_LEAST_ANGLE = 0.02  # radians between the stains


def macenko(picture: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Normalises a tile's two stains (Macenko et al. 2009). One with too little tissue, or one colour, is unchanged."""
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


def reinhard(picture: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Gives a tile's tissue the reference's means and SDs of colour (Reinhard et al. 2001).

    The background stays as it is, or a tile's colour would depend on how much of it is tissue.
    """
    tissue = -np.log((picture + 1.0) / _LIGHT).mean(axis=-1) >= _FAINTEST
    if tissue.sum() < max(_LEAST_TISSUE * tissue.size, 10):
        return picture
    lab = np.log(np.maximum(picture[tissue] @ _TO_CONES.T, 1)) @ _TO_LAB.T
    lab = (lab - lab.mean(axis=0)) * LAB_SDS / np.maximum(lab.std(axis=0), LAB_SDS / _MOST_STRETCH) + LAB_MEANS
    normalised = picture.copy()
    normalised[tissue] = np.rint(np.exp(lab @ _TO_LAB) @ np.linalg.inv(_TO_CONES).T).clip(0, 255)
    return normalised


NORMALISERS = {"macenko": macenko, "reinhard": reinhard}
