"""A regression's standard errors, and the three reasons for which a term can have none."""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Array, Floats, Mask
from fedstudy.federation.state import TypedState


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


def _variances(contrasts: Floats, covariance: Floats) -> Floats:
    return np.asarray(np.maximum(((contrasts @ covariance) * contrasts).sum(axis=1), 0))
