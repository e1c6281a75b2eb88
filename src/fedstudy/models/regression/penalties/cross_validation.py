"""Chooses penalties by generalised cross-validation (Craven and Wahba), from a regression's own totals.

Leaving one patient out raises the loss by an amount that grows with their leverage. Here each patient has the mean
leverage, which follows from the Hessian. So no site sums a fold, whose few patients of a rare level it would show, and
no site is sent the Hessian's inverse or a path of fits, from which it could work out the other sites' sums.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedstudy.arrays import Floats, Mask
from fedstudy.models.regression.derivatives import Derivatives
from fedstudy.models.regression.penalties.elastic_net import Quadratic


class _Candidate(NamedTuple):
    l2: float
    l1: float
    rise: float  # in the training loss, against the present fit
    parameters: float  # the effective number of slopes
    optimism: float  # how much leaving out each patient in turn raises the loss, to the first order


def best_penalties(
    parameters: Floats, sums: Derivatives, penalised: Mask, l2: float | None, l1: float | None
) -> tuple[float, float]:
    """Returns `l2` and `l1`, with a choice for each that is None. The sums are those of a fit that has converged."""
    quadratic = Quadratic(parameters, sums.gradient, sums.hessian, penalised)
    meat = quadratic.curvature if sums.meat is None else quadratic.of_slopes(sums.meat)
    # The strongest ridge still leaves about one slope's worth, so that a weak signal keeps its order of patients.
    ridges = _sizes(np.trace(quadratic.curvature), 1e-3) if l2 is None else np.array([l2])
    if l1 == 0:
        candidates = list(_ridge_path(quadratic, meat, ridges))
    else:
        strongest = 1.3 * np.abs(quadratic.target).max(initial=0)
        lassos = _sizes(strongest, strongest / 1e4) if l1 is None else np.array([l1])
        paths = (_lasso_path(quadratic, meat, ridge, lassos) for ridge in ridges[:: 5 if l1 is None else 1])
        candidates = [one for path in paths for one in path]
    best = min(candidates, key=lambda one: _held_out_loss(one, sums, quadratic.free_rank))
    return best.l2, best.l1


def _sizes(most: float, least: float) -> Floats:
    """Returns ten sizes to a decade, the largest first. On a grid, rounding does not change the choice."""
    if most < 1e-6:
        return np.ones(1)
    top, bottom = np.floor(10 * np.log10([most, min(least, most / 1e3)]))
    return np.asarray(10 ** (np.arange(top, bottom - 1, -1) / 10))


def _ridge_path(quadratic: Quadratic, meat: Floats, ridges: Floats) -> Iterator[_Candidate]:
    curvatures, axes = np.linalg.eigh(quadratic.curvature)
    curvatures, pulls, spreads = np.maximum(curvatures, 0), axes.T @ quadratic.target, (meat @ axes * axes).sum(axis=0)
    for l2 in ridges.tolist():
        held = curvatures + l2
        rise = quadratic.rise(axes @ (pulls / held))
        yield _Candidate(l2, 0.0, rise, (curvatures / held).sum(), (spreads / held).sum())


def _lasso_path(quadratic: Quadratic, meat: Floats, l2: float, lassos: Floats) -> Iterator[_Candidate]:
    slopes = np.zeros(len(meat))
    for l1 in lassos.tolist():
        slopes = quadratic.slopes(l2, l1, slopes)
        active = np.ix_(slopes != 0, slopes != 0)
        inverse = np.linalg.inv(quadratic.held(l2)[active])
        parameters, optimism = ((inverse * matrix[active]).sum() for matrix in (quadratic.curvature, meat))
        yield _Candidate(float(l2), l1, quadratic.rise(slopes), parameters, optimism)


def _held_out_loss(one: _Candidate, sums: Derivatives, unpenalised: int) -> float:
    """Returns the loss on patients who were left out in turn, up to a constant."""
    kept = 1 - (one.parameters + unpenalised) / max(float(sums.patients), 1)
    if kept <= 0:
        return np.inf
    if sums.pearson is None or sums.meat is not None:
        return one.rise + one.optimism / kept
    return (float(sums.pearson) / 2 + one.rise) / kept**2
