"""Keeps a regression with an intercept for each site right on average.

The mean of the sites' intercepts is too high where only the sites with a case have one, and is no mean of risks anyway.
So a new site gets the one intercept that fits all training rows best, given the slopes. They then expect as many cases
as they have. A site with no finite intercept gets that one too. It then expects cases that it does not have, so all
sites move by a second offset until the totals agree again. Where every site has an intercept, that offset is 0.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.federation.state import TypedState
from fedstudy.models.regression.derivatives import Likelihood

_MATRICES, _BY_SITE = ("hessian", "meat"), "_by_site"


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
        """Sums over rows of the slopes' columns. `likelihood` takes their linear predictors [row, predictor]."""
        (new, own), first, width = self.in_use(), len(self.site_shares), len(self.parameters)
        slopes = columns @ self.parameters[:, first:].T
        both = [likelihood(slopes + new), likelihood(slopes + own.T[sites])]
        return OffsetSums(
            np.array([one.scores[:, :width].sum(axis=0) for one in both]),
            np.array([one.curvatures[:, :width, :width].sum(axis=0) for one in both]),
        )


class Arrow:
    """The shape of the Hessian: a site's rows bear on the slopes, and on no intercept but its own.

    So a site fits as if there were one intercept, and sends only its own rows of a matrix that has a row and a column
    for every site. Whole matrices from all sites would cost the cube of their number.
    """

    def __init__(self, state: State) -> None:
        self._state, self.sites, parameters = state, len(state["site_shares"]), state["parameters"]
        places = np.arange(parameters.size).reshape(parameters.shape)
        self._size, self._intercepts = parameters.size + len(state["extras"]), places[:, : self.sites].T
        self._shared = np.append(places[:, self.sites :], np.arange(parameters.size, self._size))
        # These mark the intercepts among one site's parameters.
        self._is_own = (self._places(0)[:, None] == self._intercepts[0]).any(axis=1)

    def _places(self, site: int) -> Ints:
        """Returns where a site's parameters are among all."""
        return np.sort(np.append(self._intercepts[site], self._shared))

    def state_at(self, site: int) -> State:
        """Returns the state with only this site's intercept."""
        parameters = self._state["parameters"]
        own = {"parameters": np.hstack([parameters[:, [site]], parameters[:, self.sites :]]), "site_shares": np.ones(1)}
        if "step" in self._state:
            own["step"] = self._state["step"][self._places(site)]
        return self._state | own

    def packed(self, parts: Iterable[tuple[int, State]]) -> State:
        """Adds up sums that were made with each of these sites' `state_at`."""
        total: State = {"gradient": np.zeros(self._size)}
        for site, sums in parts:
            total["gradient"][self._places(site)] += sums.pop("gradient")
            for name in (name for name in _MATRICES if name in sums):
                rows = sums[name][self._is_own]
                total.setdefault(name + _BY_SITE, np.zeros((self.sites, *rows.shape)))[site] = rows
                sums[name] = sums[name][np.ix_(~self._is_own, ~self._is_own)]
            total |= {name: np.asarray(total.get(name, 0) + part) for name, part in sums.items()}
        return total

    def unpacked(self, sums: State) -> State:
        """Returns the sums with whole matrices."""
        sums, own, shared = dict(sums), self._intercepts[:, :, None], self._shared
        for name in (name for name in _MATRICES if name + _BY_SITE in sums):
            rows, whole = sums.pop(name + _BY_SITE), np.zeros((self._size, self._size))
            whole[np.ix_(shared, shared)], whole[own, own.mT] = sums[name], rows[..., self._is_own]
            whole[own, shared] = whole[shared, own] = rows[..., ~self._is_own]
            sums[name] = whole
        return sums


def site_shares(trains: Mask, finite: Mask) -> Floats:
    """Weighs the sites that train alike, and gives 0 to one whose intercept is not finite."""
    counted = trains & finite if (trains & finite).any() else trains | (not trains.any())
    return np.asarray(counted / counted.sum())
