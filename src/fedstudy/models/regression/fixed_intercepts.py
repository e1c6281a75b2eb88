"""Keeps a regression with an intercept for each site right on average.

The mean of the sites' intercepts is too high where only the sites with a case have one, and is no mean of risks anyway.
So a new site gets the one intercept that fits all training rows best, given the slopes. They then expect as many cases
as they have. A site with no finite intercept gets that one too. It then expects cases that it does not have, so all
sites move by a second offset until the totals agree again. Where every site has an intercept, that offset is 0.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.federation.state import TypedState
from fedstudy.models.regression.derivatives import Likelihood


@dataclass(frozen=True)
class OffsetSums(TypedState):
    """The derivatives by the two offsets, which are found in the regression's own passes."""

    offsets_gradient: Floats  # [offset, linear predictor]
    offsets_hessian: Floats  # [offset, linear predictor, linear predictor]

    def step(self) -> tuple[Floats, float]:
        """Returns Newton's step, cut short because a long one would overshoot, and twice the gain that it promises."""
        step = (np.linalg.pinv(self.offsets_hessian) @ self.offsets_gradient[..., None])[..., 0]
        return np.clip(step, -1, 1), float((step * self.offsets_gradient).sum())


@dataclass(frozen=True)
class SiteIntercepts(TypedState):
    """The arrays that decide each site's intercept."""

    parameters: Floats  # [linear predictor, column]
    site_shares: Floats  # [site]
    offsets: Floats | None = None  # [(a new site's, the training sites'), linear predictor]; a saved model has none

    def in_use(self) -> tuple[Floats, Floats]:
        """Returns a new site's intercepts [..., predictor], and the training sites' [..., predictor, site]."""
        shares = self.site_shares[..., None, :]
        own = self.parameters[..., : shares.shape[-1]]
        anywhere, at_sites = np.zeros((2, 1)) if self.offsets is None else np.moveaxis(self.offsets, -2, 0)
        new = (own * shares).sum(axis=-1) + anywhere
        return new, np.where(shares > 0, own, new[..., None]) + at_sites[..., None]

    def sums(self, columns: Floats, sites: Ints, likelihood: Callable[[Floats], Likelihood]) -> OffsetSums:
        """Sums over the rows of a design matrix. `likelihood` takes their linear predictors [row, predictor]."""
        (new, own), first, width = self.in_use(), len(self.site_shares), len(self.parameters)
        slopes = columns[:, first:] @ self.parameters[:, first:].T
        both = [likelihood(slopes + new), likelihood(slopes + own.T[sites])]
        return OffsetSums(
            np.array([one.scores[:, :width].sum(axis=0) for one in both]),
            np.array([one.curvatures[:, :width, :width].sum(axis=0) for one in both]),
        )


def site_shares(trains: Mask, finite: Mask) -> Floats:
    """Weighs the sites that train alike, and gives 0 to one whose intercept is not finite."""
    counted = trains & finite if (trains & finite).any() else trains | (not trains.any())
    return np.asarray(counted / counted.sum())
