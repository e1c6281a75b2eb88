"""Augments scans. Zoom, rotation and translation are one affine map, so a scan is interpolated once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from fedstudy.arrays import Floats
from fedstudy.preprocess.images.augment import Augment

DEGREES = 45
MOST_MOVED = 0.2  # of a side. The presets were made for boxes of 100 voxels, and would empty a small one
BIAS_DEGREE, BIAS = 3, 0.1
GAMMA = (0.8, 1.5)


class Strengths(NamedTuple):
    shift: float  # of the intensities, in SDs
    noise: float
    zoom: float
    translation: float  # voxels
    contrast: bool = False  # a bias field, then gamma


STRENGTHS = {
    "basic": Strengths(0.05, 0.1, 0.1, 5),
    "strong": Strengths(0.2, 0.15, 0.2, 20),
    "extended": Strengths(0.2, 0.15, 0.2, 20, contrast=True),
}


def augmented_scans(scans: Tensor, spacing: Sequence[float], augment: Augment, rng: np.random.Generator) -> Tensor:
    """Takes and returns normalised scans [row, 1, x, y, z]. The caller seeds torch's generator for the noise."""
    strengths, count, over = STRENGTHS[augment.preset], len(scans), (1, 2, 3, 4)

    def drawn(low: float, high: float, each: int = 1, idle: float = 0) -> Floats:
        return np.where(rng.random((count, 1)) < augment.probability, rng.uniform(low, high, (count, each)), idle)

    def by_scan(values: Floats) -> Tensor:
        return torch.tensor(values).to(scans).view(-1, 1, 1, 1, 1)

    scans = scans + by_scan(drawn(-strengths.shift, strengths.shift)) * scans.std(over, keepdim=True)
    scans.addcmul_(torch.randn_like(scans), by_scan(drawn(strengths.noise, strengths.noise)))
    scans = warped(
        scans,
        spacing,
        zooms=drawn(1 - strengths.zoom, 1 + strengths.zoom, idle=1),
        degrees=drawn(-DEGREES, DEGREES, 3),
        moves=drawn(-1, 1, 3) * np.minimum(strengths.translation, MOST_MOVED * np.array(scans.shape[2:])),
    )
    if not strengths.contrast:
        return scans
    terms = np.indices((BIAS_DEGREE + 1,) * 3).sum(axis=0) <= BIAS_DEGREE
    scans *= bias_fields(drawn(0, BIAS, terms.size).reshape(count, *terms.shape) * terms, scans)
    low, high = scans.amin(over, keepdim=True), scans.amax(over, keepdim=True)
    return scans.sub_(low).div_(high - low + 1e-7).pow_(by_scan(drawn(*GAMMA, idle=1))).mul_(high - low).add_(low)


def warped(scans: Tensor, spacing: Sequence[float], zooms: Floats, degrees: Floats, moves: Floats) -> Tensor:
    """Zooms, turns and moves scans. Turns are in millimetres, so that uneven voxels do not shear a tumour."""
    half = np.array(scans.shape[2:]) / 2
    millimetres = half * spacing
    # This maps each new voxel back to where it comes from, on axes that run from -1 to 1.
    back = Rotation.from_euler("xyz", degrees, degrees=True).inv().as_matrix() / zooms[..., None]
    back = back * millimetres / millimetres[:, None]
    # grid_sample takes the last axis first.
    theta = np.concatenate([back[:, ::-1, ::-1], (-back @ (moves / half)[..., None])[:, ::-1]], axis=2)
    # The grid is a sum of one term for each axis, which is ten times quicker than affine_grid's product.
    x, y, z = (
        torch.tensor(((np.arange(side) + 0.5) / side * 2 - 1)[:, None] * theta[:, None, :, 2 - axis]).to(scans)
        for axis, side in enumerate(scans.shape[2:])
    )
    plane = x[:, :, None] + y[:, None] + torch.tensor(theta[:, None, None, :, 3]).to(scans)
    grid = plane.tile(z.shape[1]).add_(z.flatten(1)[:, None, None]).view(len(scans), *scans.shape[2:], 3)
    return functional.grid_sample(scans, grid, align_corners=False)


def bias_fields(coefficients: Floats, scans: Tensor) -> Tensor:
    """Returns the exponential of Legendre polynomials, from coefficients [row, degree in x, in y, in z]."""
    bases = (np.polynomial.legendre.legvander(np.linspace(-1, 1, side), BIAS_DEGREE) for side in scans.shape[2:])
    parts = [torch.tensor(part).to(scans) for part in (coefficients, *bases)]
    return torch.einsum("nijk,xi,yj,zk->nxyz", *parts).exp_()[:, None]
