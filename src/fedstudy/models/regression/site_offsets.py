"""Keeps a regression with an intercept for each site right on average.

The mean of the sites' intercepts is too high where only the sites with a case have one, and is no mean of risks anyway.
So a new site gets the one intercept under which all training rows expect as many of each class as they have. A site
that lacks a class gets that one too. It then expects cases that it does not have, so all sites move by a second offset
until the totals agree again. Where every site has every class, that offset is 0.

`offsets` are [anywhere or at the sites, class after the first]. They are found in the regression's own passes.
"""

import numpy as np

from fedstudy.arrays import Floats, Ints, State


def intercepts(state: State) -> tuple[Floats, Floats]:
    """[..., class] of a new site, and [..., class, site] of the training sites."""
    shares = state["site_shares"][..., None, :]
    own = state["parameters"][..., : shares.shape[-1]]
    anywhere, at_sites = np.moveaxis(state["offsets"], -2, 0) if "offsets" in state else np.zeros((2, 1))
    new = (own * shares).sum(axis=-1) + anywhere
    return new, np.where(shares > 0, own, new[..., None]) + at_sites[..., None]


def offset_sums(state: State, slopes: Floats, sites: Ints, truth: Floats) -> State:
    """`slopes` [row, class] are the logits without an intercept."""
    new, own = intercepts(state)
    logits = np.stack([slopes + new, slopes + own.T[sites]])
    risks = np.exp(logits - np.logaddexp(0, np.logaddexp.reduce(logits, axis=-1, keepdims=True)))
    expected = risks.sum(axis=1)
    return {
        "offsets_gradient": truth.sum(axis=0) - expected,
        "offsets_hessian": expected[..., None] * np.eye(risks.shape[-1]) - risks.mT @ risks,
    }


def offset_step(sums: State) -> tuple[Floats, float]:
    """Newton's step, and twice the gain that it promises. A long step would overshoot."""
    gradient = sums["offsets_gradient"]
    step = (np.linalg.pinv(sums["offsets_hessian"]) @ gradient[..., None])[..., 0]
    return np.clip(step, -1, 1), float((step * gradient).sum())
