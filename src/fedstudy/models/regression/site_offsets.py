"""Keeps a regression with an intercept for each site right on average.

The mean of the sites' intercepts is too high where only the sites with a case have one, and is no mean of risks anyway.
So a new site gets the one intercept under which all training rows expect as many of each class as they have. A site
that lacks a class gets that one too. It then expects cases that it does not have, so all sites move by a second offset
until the totals agree again. Where every site has every class, that offset is 0.
"""

from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Floats, Ints
from fedstudy.federation.state import TypedState


@dataclass(frozen=True)
class OffsetSums(TypedState):
    """The derivatives by the two offsets, which are found in the regression's own passes."""

    offsets_gradient: Floats  # [offset, class]
    offsets_hessian: Floats  # [offset, class, class]

    def step(self) -> tuple[Floats, float]:
        """Returns Newton's step, cut short because a long one would overshoot, and twice the gain that it promises."""
        step = (np.linalg.pinv(self.offsets_hessian) @ self.offsets_gradient[..., None])[..., 0]
        return np.clip(step, -1, 1), float((step * self.offsets_gradient).sum())


@dataclass(frozen=True)
class SiteIntercepts(TypedState):
    """The arrays that decide each site's intercept. Classes are those after the first."""

    parameters: Floats  # [class, column]
    site_shares: Floats  # [site]
    offsets: Floats | None = None  # [(a new site's, the training sites'), class]; a saved model has none

    def in_use(self) -> tuple[Floats, Floats]:
        """Returns a new site's intercepts [..., class], and the training sites' [..., class, site]."""
        shares = self.site_shares[..., None, :]
        own = self.parameters[..., : shares.shape[-1]]
        anywhere, at_sites = np.zeros((2, 1)) if self.offsets is None else np.moveaxis(self.offsets, -2, 0)
        new = (own * shares).sum(axis=-1) + anywhere
        return new, np.where(shares > 0, own, new[..., None]) + at_sites[..., None]

    def sums(self, columns: Floats, sites: Ints, truth: Floats) -> OffsetSums:
        """Sums over the rows of a design matrix. `truth` [row, class] marks each row's class."""
        (new, own), first = self.in_use(), len(self.site_shares)
        slopes = columns[:, first:] @ self.parameters[:, first:].T
        logits = np.stack([slopes + new, slopes + own.T[sites]])
        risks = np.exp(logits - np.logaddexp(0, np.logaddexp.reduce(logits, axis=-1, keepdims=True)))
        expected = risks.sum(axis=1)
        hessian = expected[..., None] * np.eye(risks.shape[-1]) - risks.mT @ risks
        return OffsetSums(truth.sum(axis=0) - expected, hessian)


def site_shares(counts: Floats) -> Floats:
    """Weighs the sites from their rows [site, class]. One that lacks a class has an infinite intercept, and gets 0."""
    rows, mixed = counts.sum(axis=1), counts.all(axis=1)
    counted = mixed if mixed.any() else (rows > 0) | (not rows.any())
    return np.asarray(counted / counted.sum())
