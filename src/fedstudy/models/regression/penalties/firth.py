"""Firth's correction, which adds half the log determinant of the information to the log-likelihood.

Each step takes two passes at one point. The first gives the information. In the second, sites are sent a root of its
inverse, and add the correction's gradient. A site can take its own part from that information, so the disclosure rules
then hold for all sites but any one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fedstudy.arrays import Array, Floats, Mask
from fedstudy.federation.state import TypedState
from fedstudy.models.regression.derivatives import Derivatives, Point
from fedstudy.models.regression.uncertainty import directions, inverse_root

_NUDGE = 1e-5  # central differences over this have about ten right digits


@dataclass(frozen=True)
class Firth(TypedState):
    """What a site is told. `firth_root` is empty in a fit without the correction."""

    firth_root: Floats  # [parameter, parameter]: times its own transpose, it is the information's inverse
    firth_asks: Array  # whether this is the second pass

    @staticmethod
    def idle(parameters: int) -> "Firth":
        return Firth(np.zeros((parameters, parameters)), np.array(False))

    def by_rows(self, point: Point, columns: Floats, curvatures: Callable[[Floats, Floats], Floats]) -> Floats:
        """Returns a site's part of the gradient. `curvatures` is the likelihood's, by linear predictors and extras."""
        linear, first = columns @ point.parameters.T, len(point.parameters)
        own, extras = np.split(self.firth_root, [point.parameters.size])
        # How each row's arguments move along each direction of the root: [row, argument, direction].
        through = (columns @ own.reshape(*point.parameters.shape, -1)).transpose(1, 0, 2)
        moves = np.concatenate([through, np.broadcast_to(extras, (len(columns), *extras.shape))], axis=1)
        variances, scores = moves @ moves.mT, np.zeros(moves.shape[:2])
        for at, nudge in enumerate(_NUDGE * np.eye(moves.shape[1])):
            up, down = (curvatures(linear + one[:first], point.extras + one[first:]) for one in (nudge, -nudge))
            scores[:, at] = ((up - down) * variances).sum(axis=(1, 2)) / (4 * _NUDGE)
        return point.gradient(columns, scores)

    def by_hessians(self, point: Point, hessian: Callable[[Point], Floats]) -> Floats:
        """Returns the same for any likelihood, from the site's observed Hessian at two points for each parameter."""
        gradient = np.zeros(len(self.firth_root))
        for axis in self.firth_root.T[self.firth_root.any(axis=0)]:
            change = hessian(point.moved(_NUDGE * axis)) - hessian(point.moved(-_NUDGE * axis))
            gradient += change @ axis / (4 * _NUDGE)
        return gradient


@dataclass(frozen=True)
class FirthFit(Firth):
    """What the coordinator keeps."""

    corrected: Mask  # [parameter]: whether its information counts. That of a dispersion does not
    firth_basis: Floats  # whitens the first pass's information

    @staticmethod
    def start(corrected: Mask) -> "FirthFit":
        idle = Firth.idle(len(corrected))
        return FirthFit(idle.firth_root, idle.firth_asks, corrected, idle.firth_root)

    def with_basis(self, hessian: Floats) -> "FirthFit":
        return replace(self, firth_basis=directions(hessian * np.outer(self.corrected, self.corrected))[0])

    def asking(self, hessian: Floats) -> "FirthFit":
        root = inverse_root(hessian, self.firth_basis)
        root = np.pad(root, [(0, 0), (0, len(root) - root.shape[1])])
        return replace(self, firth_root=root, firth_asks=np.array(True))

    def added(self, sums: Derivatives, gradient: Floats) -> Derivatives:
        """Returns the derivatives of the corrected likelihood. Its Hessian stays the information."""
        basis = self.firth_basis[:, self.firth_basis.any(axis=0)]
        curvatures = np.maximum(np.linalg.eigvalsh(basis.T @ sums.hessian @ basis), 1e-300)
        loss = np.array(sums.loss - np.log(curvatures).sum() / 2)
        return replace(sums, loss=loss, gradient=sums.gradient + gradient * self.corrected)
