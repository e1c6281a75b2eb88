"""Pools one trial's slopes over the sites."""

import numpy as np

from fedstudy.arrays import Floats, Ints
from fedstudy.evaluation.comparison.random_effects import RandomEffects
from fedstudy.models.mixed.pooled_slopes import MetaAnalysis


def pool(estimates: Floats, covariances: Floats, blocks: Ints) -> MetaAnalysis:
    """Pools estimates [site, slope], with covariances [site, slope, slope] that are 0 where a site has no estimate.

    A slope that is alone in its block is an ordinary meta-analysis. A spline's pieces are so correlated that pooling
    each with its own weights would bend the curve. So a block is first turned into combinations that are uncorrelated
    at a typical site, and those are pooled, from the sites that have the whole block.
    """
    errors = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))
    pooled, tau, i_squared = np.full((3, len(blocks)), np.nan)
    weights, deviations = np.full(estimates.shape, np.nan), np.zeros((len(blocks), *estimates.shape))
    for block in np.unique(blocks):
        slopes = np.flatnonzero(blocks == block)
        sites = np.flatnonzero(errors[:, slopes].all(axis=1))
        if not len(sites):
            continue
        own = covariances[np.ix_(sites, slopes, slopes)]
        back = _typical_root(own, errors[np.ix_(sites, slopes)])
        turn = np.linalg.inv(back)
        variances = np.diagonal(turn @ own @ turn.T, axis1=1, axis2=2)
        fits = list(map(RandomEffects, turn @ estimates[np.ix_(sites, slopes)].T, variances.T))
        pooled[slopes] = back @ [fit.mean for fit in fits]
        between, within = (back**2 @ each for each in np.array([(fit.tau**2, fit.within) for fit in fits]).T)
        tau[slopes], i_squared[slopes] = np.sqrt(between), between / (between + within)
        shares = back**2 / (back**2).sum(axis=1, keepdims=True)
        weights[np.ix_(sites, slopes)] = (shares @ [fit.weights for fit in fits]).T
        if len(sites) > 1:
            deviations[slopes[:, None], sites, 0] = back @ [fit.deviations for fit in fits]
        else:
            deviations[np.ix_(slopes, sites, slopes)] = back[:, None]
    flat, used = deviations.reshape(len(blocks), -1), np.isfinite(weights)
    covariance = np.where(np.isnan(pooled + pooled[:, None]), np.nan, flat @ flat.T)
    return MetaAnalysis(pooled, covariance, tau, i_squared, *np.where(used, [estimates, errors, weights], np.nan))


def _typical_root(covariances: Floats, errors: Floats) -> Floats:
    """Returns a triangular root of the covariance that has the sites' mean information."""
    scale = np.outer(errors.min(axis=0), errors.min(axis=0))
    typical = np.linalg.pinv(np.linalg.pinv(covariances / scale, hermitian=True).mean(axis=0), hermitian=True)
    # Errors that are robust can be singular at a site with few patients.
    return np.asarray(errors.min(axis=0)[:, None] * np.linalg.cholesky(typical + 1e-12 * np.diag(np.diag(typical))))
