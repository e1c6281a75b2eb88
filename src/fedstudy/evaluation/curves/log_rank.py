"""The log-rank test, stratified by site: each site compares its own patients, and only sums over all times leave."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import chdtrc

from fedstudy.arrays import Floats, Ints
from fedstudy.federation.state import TypedState
from fedstudy.outcomes.survival.survival_outcome import ENTRY, TIME
from fedstudy.preprocess.follow_up.risk_sets import RiskSets


@dataclass(frozen=True)
class LogRankSums(TypedState):
    excess: Floats  # [cause, level]: the events, less those expected if the levels did not differ
    covariance: Floats  # [cause, level, level]

    @classmethod
    def at_a_site(cls, labels: Ints, values: Floats, places: Ints, causes: int, levels: int) -> Self:
        """Compares the levels in `places` [row]. A row at -1 is in none."""
        labels, values, members = labels[places >= 0], values[places >= 0], np.eye(levels)[places[places >= 0]]
        sums = cls(np.zeros((causes, levels)), np.zeros((causes, levels, levels)))
        for cause in range(causes):
            events, ones = labels == cause + 1, np.ones(len(labels))
            sets = RiskSets.at(np.unique(values[events, TIME]), values[:, TIME], values[:, ENTRY], events)
            at_risk, counts = sets.at_risk(ones), sets.of_events(ones)
            shares = sets.columns_at_risk(ones, members) / at_risk[:, None]
            spread = counts * (at_risk - counts) / np.maximum(at_risk - 1, 1)
            sums.excess[cause] = members[events].sum(axis=0) - counts @ shares
            sums.covariance[cause] = np.diag(spread @ shares) - shares.T * spread @ shares
        return sums

    def test(self, cause: int) -> tuple[float, int, float]:
        """Returns chi-square, its degrees of freedom and p. It has none if no two levels are ever at risk together."""
        values, vectors = np.linalg.eigh(self.covariance[cause])
        known = values > 1e-9 * max(values.max(initial=0), 1)
        df = int(known.sum())
        chi_square = float(((self.excess[cause] @ vectors[:, known]) ** 2 / values[known]).sum()) if df else np.nan
        return chi_square, df, float(chdtrc(df, chi_square))
