"""Tests and degrees of freedom for estimates that Rubin's rules have pooled."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import fdtrc

from fedstudy.arrays import Floats

_LEAST_SHARE = 1e-4  # of the variance that is due to gaps, so that the degrees of freedom stay finite


@dataclass(frozen=True)
class Pooling:
    """How estimates varied over the completed sets. Both matrices are [estimand, estimand]."""

    total: Floats  # the covariance by Rubin's rules
    between: Floats  # that of the sets' estimates
    imputations: int
    complete_df: float  # the degrees of freedom that the fit would have without gaps

    @property
    def _added(self) -> Floats:
        return (1 + 1 / self.imputations) * self.between

    @property
    def _shares(self) -> Floats:
        """The share of each estimate's variance that is due to gaps."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray(np.diag(self._added) / np.diag(self.total))

    def _in_a_small_sample(self, df: Floats, share: Floats) -> Floats:
        """Applies the correction of Barnard and Rubin (1999), after which none exceeds `complete_df`."""
        # A parameter that was held in each fit has no variance within the sets, so its share is 1.
        known = np.maximum(1 - share, np.finfo(float).eps)
        observed = (self.complete_df + 1) / (self.complete_df + 3) * self.complete_df * known
        return np.asarray(1 / (1 / df + 1 / observed))

    @property
    def df(self) -> Floats:
        shares = np.fmax(self._shares, _LEAST_SHARE)
        return self._in_a_small_sample((self.imputations - 1) / shares**2, shares)

    @property
    def missing_information(self) -> Floats:
        """The fraction of each estimate's information that the gaps have lost."""
        return np.asarray(self._shares + (1 - self._shares) * 2 / (self.df + 3))

    @property
    def monte_carlo_errors(self) -> Floats:
        """The standard deviation of each pooled estimate over new draws."""
        return np.asarray(np.sqrt(np.diag(self.between) / self.imputations) + 0 * np.diag(self.total))

    def d1(self, values: Floats, places: Sequence[int]) -> tuple[float, int, float, float]:
        """Tests that these estimands are all 0, as Li, Raghunathan and Rubin (1991) do. Returns F, both df and p."""
        own, count = np.ix_(places, places), len(places)
        errors = np.sqrt(np.diag(self.total[own]))
        added, distances = self._added[own] / np.outer(errors, errors), values[places] / errors
        within = self.total[own] / np.outer(errors, errors) - added
        increase = max(float(np.trace(np.linalg.solve(within, added))) / count, _LEAST_SHARE**2)
        statistic = float(distances @ np.linalg.solve(within, distances)) / count / (1 + increase)
        draws = count * (self.imputations - 1)
        if draws > 4:
            large = 4 + (draws - 4) * (1 + (1 - 2 / draws) / increase) ** 2
        else:
            large = draws * (1 + 1 / count) * (1 + 1 / increase) ** 2 / 2
        df = float(self._in_a_small_sample(np.array(large), np.array(increase / (1 + increase))))
        return statistic, count, df, float(fdtrc(count, df, statistic))
