"""A regression whose slopes are pooled from the sites' own fits. Only its other parameters are fitted from sums.

Slopes that are pooled one by one do not go with a pooled intercept, and the sites that have a fit of their own are
chosen by their outcomes. So the intercept is fitted to all sites' rows, with the slopes held where they are.
So is a slope that no site can give, such as that of a column which is constant at each.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Floats, Mask, State
from fedstudy.federation.state import TypedState
from fedstudy.models.regression.estimates import Estimates
from fedstudy.models.regression.regression import Regression
from fedstudy.models.summed import TrainingRows
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import counted

_NO_SITE = "no interval: the sites' own estimates could not be pooled, so it is fitted to all sites' rows"
_REFITTED = "no interval: it is fitted to all sites' rows, with the pooled slopes taken as known"


@dataclass(frozen=True)
class MetaAnalysis(TypedState):
    """One trial's slopes in the study's units, in the order of the model's estimands. NaN marks what is not known."""

    pooled: Floats  # [slope]
    pooled_covariance: Floats  # [slope, slope]
    tau: Floats  # [slope]: the SD of the sites' true slopes
    i_squared: Floats  # [slope]
    site_estimates: Floats  # [site, slope], for the sites that are pooled
    site_errors: Floats  # [site, slope]
    site_weights: Floats  # [site, slope]

    @property
    def sites(self) -> Floats:
        """The number of sites behind each slope."""
        return np.asarray(np.isfinite(self.site_estimates).sum(axis=0))

    @property
    def df(self) -> Floats:
        return np.where(self.sites > 1, self.sites - 1, np.inf)


class PooledSlopes(Regression):
    """It holds the slopes that are not NaN in the fitted preprocessing's `held_parameters` [predictor, column]."""

    sums_from: ClassVar[tuple[str, ...]] = (*Regression.sums_from, "held")

    def start(self, pipeline: Pipeline, preprocessing: State, sites: int) -> State:
        state = super().start(pipeline, preprocessing, sites)
        given = preprocessing.get("held_parameters", np.full_like(state["parameters"], np.nan))
        held = np.append(np.isfinite(given), np.zeros(len(state["extras"]), dtype=bool))
        return state | {"parameters": np.nan_to_num(given), "held": held}

    def summarise(self, state: State, rows: TrainingRows) -> State:
        sums, free = super().summarise(state, rows), ~state["held"]
        if free.all():
            return sums
        # Newton's method takes no step along what has no curvature.
        shapes = {(len(free),): free, (len(free), len(free)): np.outer(free, free)}
        return {name: part * shapes.get(part.shape, 1) for name, part in sums.items()}

    def update(self, state: State, sums: State) -> State:
        if self.firth and state["held"].any():  # the correction is for the sites' own fits
            return PooledSlopes.update(self.model_copy(update={"firth": False}), state, sums)
        return super().update(state, sums)

    def left_out(self, pipeline: Pipeline, preprocessing: State, state: State) -> Mask:
        """Marks the slopes that the preprocessing leaves no site anything to learn of."""
        found = Regression.estimates(self, pipeline, preprocessing, state, []).estimands
        return np.array([bool(one.obstacle) for one in found if one.kind == "slope"])

    def estimates(self, pipeline: Pipeline, preprocessing: State, state: State, sites: Sequence[str]) -> Estimates:
        if not (meta := MetaAnalysis.find(state)):
            return super().estimates(pipeline, preprocessing, state, sites)
        free = ~state["held"][:, None]
        state = state | {"unknown": state["unknown"] * free, "separation": state["separation"] * (free & free.T)}
        state["clustered"] = np.array(False)
        found = super().estimates(pipeline, preprocessing, state, sites)
        estimands, covariance = [one._replace(doubt=_REFITTED) for one in found.estimands], found.covariance * np.nan
        slopes, df = np.flatnonzero([one.kind == "slope" for one in estimands]), found.df.copy()
        for at, count in zip(slopes.tolist(), meta.sites, strict=True):
            own = found.estimands[at]
            note = "; ".join(filter(None, [f"pooled from {counted(int(count), 'site')}", own.note]))
            estimands[at] = own._replace(doubt="", note=note) if count else own._replace(doubt=_NO_SITE)
        covariance[np.ix_(slopes, slopes)], df[slopes] = meta.pooled_covariance, meta.df
        return Estimates(estimands, found.values, covariance, df, found.ratio, from_spread=True)

    def for_saving(self, states: State) -> State:
        saved = super().for_saving(states)
        return saved | {"std_errors": states["held_errors"]} if "held_errors" in states else saved
