"""A regression's standard errors, and the three reasons for which a term can have none."""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Array, Floats, Mask
from fedstudy.federation.state import TypedState

_COLLINEAR = 1e-10  # times the largest eigenvalue, with columns on one scale
_FLAT = 1e-15  # a curvature this small, against the first pass's, is only rounding


@dataclass(frozen=True)
class Uncertainty(TypedState):
    """One trial's matrices [parameter, parameter]. Each method takes contrasts [term, parameter] and returns [term]."""

    basis: Floats  # whitens the directions that the rows determine; its other columns are zero
    unknown: Floats  # its columns span the directions that the rows do not determine
    inverse: Floats  # inverts the Hessian, without any penalty
    covariance: Floats  # the ordinary one, or the cluster-robust one
    separation: Floats  # the part of `inverse` along which no estimate is finite
    collapsed: Floats  # the part of `inverse` along which the patients' scores do not vary
    dispersion: Array  # what `inverse` is multiplied by to give the ordinary covariance, such as a residual variance

    @staticmethod
    def none(size: int) -> "Uncertainty":
        square = np.zeros((size, size))
        return Uncertainty(square, square, square, square, square, square, np.array(1.0))

    @property
    def rank(self) -> int:
        """The number of directions that the rows determine."""
        return int(self.basis.any(axis=0).sum())

    def std_errors(self, contrasts: Floats) -> Floats:
        return np.sqrt(_variances(contrasts, self.covariance))

    def is_undetermined(self, contrasts: Floats) -> Mask:
        """Marks the terms that are collinear with others, or do not vary."""
        unknown, known = (((contrasts @ directions) ** 2).sum(axis=1) for directions in (self.unknown, self.basis))
        return np.asarray(unknown > 1e-8 * known)

    def is_infinite(self, contrasts: Floats) -> Mask:
        """Marks the terms that separation leaves with no finite estimate."""
        return _variances(contrasts, self.separation) > 0.01 * _variances(contrasts, self.inverse)

    def is_collapsed(self, contrasts: Floats) -> Mask:
        """Marks the terms whose cluster-robust variance cannot be believed.

        The scores of a level's patients add up to 0. So one patient's are 0, and two patients' can nearly be.
        """
        plain = _variances(contrasts, self.inverse)
        lone = _variances(contrasts, self.collapsed) > 0.01 * plain
        return np.asarray(lone | (_variances(contrasts, self.covariance) < 0.1 * self.dispersion * plain))


def directions(hessian: Floats) -> tuple[Floats, Floats]:
    """Returns `basis` and `unknown` from the first pass's Hessian, in which every row weighs about the same."""
    varies = np.diag(hessian) > 0
    scale = np.sqrt(np.where(varies, np.diag(hessian), 1))
    values, vectors = np.linalg.eigh(hessian / np.outer(scale, scale))
    known, vectors = values > _COLLINEAR * values.max(initial=0), vectors / scale[:, None]
    # Rounding would give an input that is all zeros a tiny variance, which could then pass for separation.
    return vectors * np.outer(varies, known) / np.sqrt(np.where(known, values, 1)), vectors * ~known


def inverse_root(hessian: Floats, basis: Floats) -> Floats:
    """Returns a matrix that, times its own transpose, is the Hessian's inverse within the basis."""
    basis = basis[:, basis.any(axis=0)]
    curvatures, axes = np.linalg.eigh(basis.T @ hessian @ basis)
    root: Floats = basis @ axes / np.sqrt(np.maximum(curvatures, _FLAT))
    # Beside large curvatures, a skewed input's small one has few right digits. Once all are near 1, it has them all.
    curved = curvatures > 100 * _FLAT
    curvatures, axes = np.linalg.eigh(root[:, curved].T @ hessian @ root[:, curved])
    root[:, curved] = root[:, curved] @ axes / np.sqrt(np.maximum(curvatures, 0.1))
    return root


def _variances(contrasts: Floats, covariance: Floats) -> Floats:
    return np.asarray(np.maximum(((contrasts @ covariance) * contrasts).sum(axis=1), 0))
